"""Modes and checkpoints that a model enters, and what torch.compile leaves behind in a process."""

import contextlib
import contextvars
import functools

import pytest
import torch
from support import Net, Spike, assert_equal, assert_matches, function, observe, rand
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import gradwright as gw
from gradwright._capture.surroundings import active_modes
from gradwright._torch_private.modes import pack_hook


class Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 1.001 if function is torch.ops.aten.tanh.default else result


class Overriding(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 1.001 if function is torch.tanh else result


MODES = {
    "autocast": lambda: torch.autocast("cpu"),
    "inference mode": torch.inference_mode,
    "TorchDispatchMode": Dispatching,
    "Overriding": Overriding,
    "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float),
}


@contextlib.contextmanager
def entering(name):
    with MODES[name]():
        yield


class Entering(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.net, self.side, self.name = Net(), nn.Linear(4, 3), name

    def forward(self, x):
        # This way, Python runs the generator and we don't read it.
        with contextlib.ExitStack() as stack:
            stack.enter_context(entering(self.name))
            side = torch.tanh(self.side(x)).float()
        return self.net(x) + side * 0.01


@pytest.mark.parametrize("name", MODES)
def test_a_compiled_model_follows_a_mode_that_a_generator_enters(name):
    model, args = Entering(name), (rand(5, 4),)
    compiled = gw.compile(model)
    for _ in range(2):
        assert_equal(observe(compiled, args), observe(model, args), rtol=1e-6, atol=1e-7)
    assert name in repr(compiled).partition("gradwright:")[2]
    assert (active_modes(), pack_hook()) == ([], None)


@pytest.mark.parametrize("name", ["autocast", "Overriding"])
def test_ship_names_the_mode_and_the_line(name, tmp_path):
    with pytest.raises(gw.Unsupported, match=f"(?s){name}, which can't be recorded.*side = torch.tanh"):
        gw.ship(Entering(name), rand(5, 4), tmp_path / "model.pt")
    assert active_modes() == []


class Checkpointed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.net, self.options = Net(), options

    def forward(self, x):
        return checkpoint(self.net, x, use_reentrant=False, **self.options)


def test_a_compiled_checkpoint_still_runs_its_forward_again():
    model, calls = Checkpointed(), []
    compiled, x = gw.compile(model), rand(5, 4)
    compiled(x)
    loss = compiled(x).sum()
    model.net.register_forward_pre_hook(lambda *_: calls.append(1))
    loss.backward()
    assert calls == [1]


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)


@pytest.mark.parametrize("options", [{}, {"context_fn": SELECTIVE}], ids=["plain", "selective"])
def test_a_checkpoint_is_shipped_as_what_it_computes(options, tmp_path):
    model = Checkpointed(**options)
    shipment = gw.ship(model, rand(5, 4), tmp_path / "model.pt")
    assert any("checkpointed code keeps its activations" in text for text in shipment.assumptions)
    assert_matches(gw.load(tmp_path / "model.pt"), model, rand(7, 4))


def test_a_checkpoint_with_contexts_of_its_own_is_refused(tmp_path):
    model = Checkpointed(context_fn=lambda: (Overriding(), Overriding()))
    with pytest.raises(gw.Unsupported, match="context_fn may change"):
        gw.ship(model, rand(5, 4), tmp_path / "model.pt")


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), Net(), nn.Linear(3, 1)])

    def forward(self, x):
        for layer in self.layers[:2]:
            x = layer(x)
        return x


def test_a_model_that_makes_a_module_ships_after_torch_compile_has_run(tmp_path):
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    model = Sliced()
    gw.ship(model, rand(5, 4), tmp_path / "model.pt")
    assert_matches(gw.load(tmp_path / "model.pt"), model, rand(7, 4))


@contextlib.contextmanager
def frozen(wanted, log):
    log.append("in")
    try:
        if wanted:
            with torch.no_grad():
                yield 2
        else:
            yield 3
    except KeyError:
        log.append("caught")
    finally:
        log.append("out")


class Freezing(nn.Linear):
    def side(self, x, log):
        with frozen(x.shape[1] > 3, log) as factor:
            return super().forward(x).tanh() * factor

    def forward(self, x):
        log = []
        y = self.side(x, log)
        with frozen(False, log) as factor:
            y = y + Spike.apply(super().forward(x) * factor + 1) * 2
            raise KeyError
        return y * len(log)


def test_a_contextmanager_that_turns_gradients_off(tmp_path):
    model = Freezing(4, 3)
    gw.ship(model, rand(5, 4), tmp_path / "model.pt")
    compiled = gw.compile(model)
    for made in (gw.load(tmp_path / "model.pt"), compiled):
        assert_matches(made, model, rand(7, 4))
    assert "the whole call: compiled as" in repr(compiled)


@contextlib.contextmanager
def full_precision():
    with torch.autocast("cpu", enabled=False):
        yield


SCALE = contextvars.ContextVar("scale", default=1.0)


@contextlib.contextmanager
def tripled():
    token = SCALE.set(3 * SCALE.get())
    yield
    SCALE.reset(token)


@contextlib.contextmanager
def flushed():
    torch.set_flush_denormal(True)
    yield
    torch.set_flush_denormal(False)


def under(context, work):
    def forward(ctx, x):
        with context():
            return work(x)

    return function(forward, lambda ctx, grad: grad)


def test_a_function_whose_generator_turns_autocast_off():
    fn, x = under(full_precision, lambda x: x @ x), rand(4, 4)
    op = gw.compile(fn)
    op(x)
    with torch.autocast("cpu"):
        assert_equal(op(x), x.detach().double().matrix_power(2).float(), rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore:gradwright runs")
def test_a_function_whose_generator_sets_a_context_variable():
    op = gw.compile(under(tripled, lambda x: x * SCALE.get() + 1))
    assert op(torch.ones(1)).item() == 4
    with tripled():
        assert op(torch.ones(1)).item() == 10


def test_a_generator_that_changes_a_setting():
    def model(x):
        with flushed():
            y = x * 1e-10
        return (y > 0).float() + 1

    compiled = gw.compile(model)
    compiled(torch.ones(1))
    assert_equal(compiled(torch.full((1,), 1e-30)), model(torch.full((1,), 1e-30)))
    with pytest.raises(gw.Unsupported, match="set_flush_denormal"):
        gw.script(model, torch.ones(1))


def test_a_choice_of_attention_kernel():
    def model(x):
        x = (x * 2 + 1).tanh() * x + x
        with sdpa_kernel(SDPBackend.MATH):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    assert_matches(gw.compile(model), model, rand(1, 2, 4, 8), order=2, rtol=1e-3, atol=1e-3)
    assert_matches(gw.script(model, rand(1, 2, 4, 8)), model, rand(1, 2, 5, 8), rtol=1e-3, atol=1e-3)
