import collections
import copy
import os
import pickle
import warnings

import pytest
import torch
from fusing import from_text
from support import Spike, assert_equal, assert_matches, function, rand, run_python
from torch.utils.checkpoint import checkpoint

import gradwright as gw
from gradwright._compile import op as _op

SETTINGS = {"slope": 1.0}


@gw.compile
class Leaky(torch.autograd.Function):
    leak = 0.1

    @staticmethod
    def forward(x, gain, mode="hard"):
        return x.relu() * gain if mode == "hard" else x * gain

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        return torch.where(ctx.saved_tensors[0] > 0, grad, grad * Leaky.leak) * SETTINGS["slope"], None, None


def gradient(op, *args):
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    return torch.autograd.grad(op(x, *args).sum(), x)[0].tolist()


@pytest.mark.parametrize("backend", ["auto", "native", "portable"])
def test_it_compiles_again_for_arguments_that_it_has_not_met(backend):
    op = gw.compile(Spike, backend=backend)
    assert (op.backend, op.source) == (None, "")
    for x in (rand(3), rand(2, 5, dtype=torch.float64), rand(), torch.randn(4)):
        assert_matches(op.apply, Spike.apply, x)
        assert op.backend == backend.replace("auto", "native")
    assert "aten" in op.source


def test_defaults_keywords_and_strings():
    x = rand(5)
    assert_equal(Leaky.apply(x, 2.0), x.relu() * 2)
    assert_equal(Leaky(x, mode="soft", gain=2.0), x * 2)
    assert Leaky.backend == "native"


def test_a_changing_float_causes_no_new_recording():
    op, x = gw.compile(Leaky), rand(3)
    for step in range(5):
        assert_equal(op(x, step / 4), x.relu() * step / 4)
    assert op._recordings == 1


def test_a_changed_global_or_attribute_is_never_served_stale(monkeypatch):
    assert gradient(Leaky, 1.0) == pytest.approx([0.1, 1])
    monkeypatch.setitem(SETTINGS, "slope", 2.0)
    assert gradient(Leaky, 1.0) == pytest.approx([0.2, 2])
    monkeypatch.setattr(Leaky, "leak", 0.25)
    assert gradient(Leaky, 1.0) == [0.5, 2] and Leaky.backend == "native"


def test_a_changed_config_object_closure_or_tensor_is_seen():
    class Config:
        slope = 1.0

    config, scale, table = Config(), 1.0, torch.ones(2)

    def forward(ctx, x, config):
        ctx.config = config
        return x.clone()

    op = gw.compile(function(forward, lambda ctx, grad: (grad * ctx.config.slope * scale * table, None)))
    assert gradient(op, config) == [1, 1]
    config.slope, scale = 2.0, 3.0
    table[0] = 5
    assert gradient(op, config) == [30, 6] and op.backend == "native"


def test_a_size_that_had_to_be_fixed_makes_another_recording():
    fn = function(lambda ctx, x: x.clone(), lambda ctx, grad: grad * (1.0, 2.0, 3.0)[grad.size(0)])
    op = gw.compile(fn)
    for size in (1, 2, 1):
        assert_matches(op, fn.apply, rand(size))
        assert op.backend == "native"


def test_what_cannot_be_compiled_runs_as_it_is_with_one_warning():
    fn = function(lambda ctx, x: torch.from_numpy(x.detach().numpy() * 2))
    op = gw.compile(fn)
    with pytest.warns(UserWarning, match=r"(?s)runs Custom as it is.*numpy") as caught:
        assert_matches(op, fn.apply, rand(3))
        assert_matches(op, fn.apply, rand(3, 2))
    assert (len(caught), op.backend) == (1, "eager")
    with pytest.raises(gw.Unsupported):
        gw.compile(fn, backend="native")(rand(3))


def test_the_users_own_exception_comes_through():
    def forward(ctx, x):
        if (x < 0).any():
            raise ValueError("negative")
        return x.sqrt()

    op = gw.compile(function(forward))
    for _ in range(2):
        with pytest.raises(ValueError, match="negative"):
            op(-torch.ones(2))
        assert op(torch.ones(2)).tolist() == [1, 1] and op.backend == "native"


def test_the_first_call_may_come_under_any_mode():
    x = rand(4, 4)
    with torch.inference_mode():
        assert_equal(gw.compile(Spike)(x * 1), Spike.apply(x))
    op = gw.compile(Spike)
    assert_matches(lambda x: checkpoint(lambda t: op(t * t), x, use_reentrant=False), lambda x: Spike.apply(x * x), x)
    product = function(lambda ctx, x: x @ x)
    with torch.autocast("cpu"):
        assert_matches(gw.compile(product), product.apply, x)


def test_transforms_get_the_original():
    Leaky(rand(2), 1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert torch.func.grad(lambda x: Leaky(x, 1.0).sum())(torch.tensor([-1.0, 1.0])).tolist() == pytest.approx(
            [0.1, 1]
        )


def test_compiling_draws_no_random_numbers():
    fn = function(lambda ctx, x: x + torch.rand_like(x))
    assert_matches(gw.compile(fn), fn.apply, rand(3))


def test_copies_and_pickles():
    assert pickle.loads(pickle.dumps(Leaky)) is Leaky
    for op in (copy.deepcopy(gw.compile(Spike)), pickle.loads(pickle.dumps(gw.compile(Spike)))):
        assert_matches(op, Spike.apply, rand(3))


def test_a_changed_default_dtype_is_seen():
    fn = function(lambda ctx, x: torch.tensor([0.1]) + x.long())
    op, x = gw.compile(fn), rand(3)
    assert op(x).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(op(x), fn.apply(x)) and op.backend == "native"
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "forward",
    [
        lambda ctx, x: x * getattr(x, "gain", 1),
        lambda ctx, x: x * (2 if isinstance(x, torch.nn.Parameter) else 1),
    ],
)
def test_what_belongs_to_one_tensor_object_is_not_compiled_away(forward):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.gain = 2
    with pytest.warns(UserWarning, match="as it is"):
        assert gw.compile(function(forward))(weight).tolist() == [2, 2]


@pytest.mark.parametrize("config", [collections.OrderedDict({0: 1.0}), collections.deque([1.0])])
def test_any_container_is_compared_by_its_contents(config):
    op, x = gw.compile(function(lambda ctx, x: x * config[0])), torch.ones(1)
    assert op(x).item() == 1
    config[0] = 3.0
    assert op(x).item() == 3 and op.backend == "native"


def test_the_environment_is_read_anew(monkeypatch):
    op = gw.compile(function(lambda ctx, x: x * float(os.environ.get("GAIN", "1"))))
    assert op(torch.ones(1)).item() == 1
    monkeypatch.setenv("GAIN", "3")
    assert op(torch.ones(1)).item() == 3


@pytest.mark.parametrize("passed", [True, False])
def test_a_value_that_changes_before_backward_raises_once(passed):
    def forward(ctx, x, given):
        ctx.given = given
        return x.clone()

    box = {"gain": 1.0}
    op = gw.compile(function(forward, lambda ctx, grad: (grad * (ctx.given or box)["gain"], None)))

    def step(gain):
        x = rand(1)
        y = op(x, box if passed else None)
        box["gain"] = gain
        return torch.autograd.grad(y, x)[0].item()

    assert step(1.0) == 1 and op.backend == "native"
    with pytest.raises(gw.Unsupported, match="changed after the compiled forward"):
        step(5.0)
    assert step(7.0) == 7 and op.backend == "eager"


def test_one_tensor_passed_twice_is_recognised():
    op, x = gw.compile(function(lambda ctx, a, b: a * (2 if a is b else 3), lambda ctx, g: (g, g))), torch.ones(1)
    assert (op(x, x.clone()).item(), op(x, x).item(), op.backend) == (3, 2, "native")


def test_an_integer_that_overflows_is_left_to_python():
    fn = function(lambda ctx, x: x + x.numel() ** 4 / 1e20)
    op = gw.compile(fn)
    for size in (2, 100_000):
        assert_matches(op, fn.apply, rand(size))


def test_a_first_call_in_a_fresh_process():
    """Under a trace, and with an operator whose overloads PyTorch has not looked up yet."""
    code = """
    import torch, gradwright as gw
    from support import Spike, function
    spike = gw.compile(Spike)
    print(torch.jit.trace(lambda x: spike(x), torch.ones(1), check_trace=False)(-torch.ones(1)).item())
    ones = torch.ones(1, 1, 1, 1)
    op = gw.compile(function(lambda ctx, x: torch.nn.grad.conv2d_input((1, 1, 1, 1), x, x * 2)), backend="native")
    print(op(ones).item())
    """
    assert run_python(code, cwd=os.path.dirname(os.path.dirname(__file__))).split() == ["0.0", "2.0"]


def test_asking_a_tensor_for_an_attribute_that_it_lacks_compiles():
    op, x = gw.compile(function(lambda ctx, x: x * getattr(x, "gain", 1))), torch.ones(1)
    assert (op(x).item(), op.backend) == (1, "native")
    x.gain = 2
    with pytest.warns(UserWarning, match="as it is"):
        assert op(x).item() == 2


def rarely_nested(ctx, x):
    """The two sides leave values of different types, so only one is recorded."""
    ctx.gain = "large" if x.sum() > 100 else 2
    return x * (5 if ctx.gain == "large" else ctx.gain)


def test_values_that_take_another_path_are_served_by_the_function(monkeypatch):
    fn = function(rarely_nested, lambda ctx, grad: grad * (7 if ctx.gain == "large" else 3))
    op, small = gw.compile(fn), rand(3)
    for x, backend in ((small, "native"), (small.detach().add(99).requires_grad_(), "eager"), (small, "native")):
        assert_matches(op, fn.apply, x)
        assert op.backend == backend
    monkeypatch.setattr("gradwright._compile.op.MAX_RETRIES", 4)
    with pytest.warns(UserWarning, match="a path that was not recorded"):
        assert op(torch.full((3,), 99.0)).tolist() == [495] * 3
    assert_matches(op, fn.apply, small)
    assert op.backend == "eager"


def test_a_forward_that_cannot_run_twice_is_not_compiled_for_some_values_only():
    fn = function(lambda ctx, x: rarely_nested(ctx, x + torch.rand_like(x)))
    op = gw.compile(fn)
    with pytest.warns(UserWarning, match="for some values only"):
        assert_matches(op, fn.apply, rand(3))
    assert_matches(op, fn.apply, torch.full((3,), 99.0))


def test_only_a_backward_that_reads_outside_values_gets_a_costly_hook():
    def hooks(fn):
        node = gw.compile(fn, backend="native")(rand(3)).grad_fn
        return len(node.register_hook(lambda *grads: None).hooks_dict_ref()) - 1

    slope = 2.0
    assert hooks(Spike) == 0
    assert hooks(function(lambda ctx, x: x * 1, lambda ctx, grad: grad * slope)) == 1


def test_a_backward_that_raises_at_the_first_sizes_still_serves_others():
    fn = from_text("x, w", "ctx.mask = x > 1\nreturn x * w", "g = grad.clone()\ng[ctx.mask] = 0\nreturn g, None")
    op, x = gw.compile(fn, backend="native"), torch.ones(4, 5, requires_grad=True)
    op(torch.ones(1, 5, requires_grad=True), torch.ones(4, 5))
    op(x, torch.ones(4, 5)).sum().backward()
    assert x.grad.sum() == 20 and op.backend == "native"


def test_no_recording_is_made_while_costly_ones_have_not_been_used_again(monkeypatch):
    monkeypatch.setattr(_op, "MAX_UNREPAID_SECONDS", 1e-9)
    fast, served = gw.compile(Spike), []
    for x in (rand(3), rand(2, 3), rand(4), rand(2, 3)):
        assert_equal(fast(x), Spike.apply(x))
        served.append(fast.backend)
    assert served == ["native", "eager", "native", "native"]
