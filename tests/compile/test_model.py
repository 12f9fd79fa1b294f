import concurrent.futures
import copy
import functools
import inspect
import io
import pickle
import sys
import threading
import warnings

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support import Clip, Net, Spike, assert_equal, assert_matches, function, rand
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import gradwright as gw

SETTINGS = {"gain": 1.0}
spike = Spike.apply


class Sloped(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, slope=2.0):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = inputs[1]
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.sigmoid(ctx.saved_tensors[0] * ctx.slope) * SETTINGS["gain"], None


class WithTangent(Sloped):
    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent * 7


class Annealed(nn.Module):
    def __init__(self, act=Sloped):
        super().__init__()
        self.linear, self.act, self.slope = nn.Linear(4, 4), act, 1.0

    def forward(self, x):
        return self.act.apply(self.linear(x), self.slope)


class WithoutAlias(Net):
    def forward(self, x):
        return self.second(Spike.apply(self.first(x)))


# In an older torch, even stock torch.compile breaks the graph at an `apply` that is kept in an attribute.
OneGraph = Net if torch.__version__ >= "2.13" else WithoutAlias


class Decorated(OneGraph):
    @gw.compile(backend="native")
    def forward(self, x):
        return super().forward(x)


@gw.compile
def decorated(x, *, gain=1.0):
    """Fires."""
    return spike(x) * gain


def served(compiled):
    return {function.__name__: op.backend for function, op in compiled.compiled_functions.items()}


def python_calls(function, run):
    """How often `run()` enters the Function's own forward or backward."""
    own, calls = (function.forward.__code__, function.backward.__code__), []
    sys.setprofile(lambda frame, event, _: calls.append(1) if event == "call" and frame.f_code in own else None)
    try:
        run()
    finally:
        sys.setprofile(None)
    return len(calls)


def step(model, x):
    """The output and all gradients, by `backward()`, which a reentrant checkpoint needs."""
    torch.manual_seed(0)
    x = x.detach().clone().requires_grad_()
    model.zero_grad()
    output = model(x)
    output.float().square().sum().backward()
    return output, x.grad, [parameter.grad for parameter in model.parameters()]


def closed_over():
    alias = Spike.apply
    return lambda x: alias(x)


class Aliased(nn.Module):
    on_class, static = Spike.apply, staticmethod(Spike.apply)

    def __init__(self, way):
        super().__init__()
        self.way, self.own, self.closure = way, Spike.apply, closed_over()
        self.in_dict, self.in_list = {"act": Spike.apply}, [Spike.apply]

    def forward(self, x):
        others = {"direct": Spike.apply, "global": spike, "in_dict": self.in_dict["act"], "in_list": self.in_list[0]}
        return (others.get(self.way) or getattr(self, self.way))(x)


@pytest.mark.parametrize("way", ["direct", "global", "own", "closure", "on_class", "static", "in_dict", "in_list"])
def test_every_spelling_of_apply_is_compiled(way):
    model = Aliased(way)
    compiled = gw.compile(model)
    assert_matches(compiled, model, rand(5), order=2)
    assert served(compiled) == {"Spike": "native"}
    assert python_calls(Spike, lambda: step(compiled, rand(3))) == 0
    assert python_calls(Spike, lambda: step(model, rand(3))) == 2


def test_the_model_still_recognises_its_aliases():
    held = (Spike.apply,)

    def model(x):
        return held[0] == Spike.apply, spike == held[0], {held[0]: 1}.get(spike), pickle.loads(pickle.dumps(spike))

    assert gw.compile(model)(rand(1)) == model(rand(1))


def test_a_function_with_its_own_apply():
    class Scaled(Spike):
        @classmethod
        def apply(cls, x, *, limit=100.0):
            return super().apply(x.clamp(max=limit) * 2) + (x > limit)

    model, op = (lambda x: Scaled.apply(x)), gw.compile(Scaled)
    compiled = gw.compile(model)
    for x in (rand(6), rand(6, scale=500)):
        assert_matches(compiled, model, x)
        assert_matches(op, model, x)
    assert served(compiled) == {"Scaled": "native"} and op.backend == "native"


def test_it_trains_as_the_original_does():
    def losses(model):
        optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.linspace(-1, 1, 32).view(8, 4)
        for _ in range(5):
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    model = nn.Sequential(Net(), nn.BatchNorm1d(3), nn.Linear(3, 4), Net(Clip))
    expected, compiled = list(losses(copy.deepcopy(model))), gw.compile(model)
    assert list(losses(compiled)) == expected and expected[-1] < expected[0]
    assert served(compiled) == {"Spike": "native", "Clip": "native"} and model[1].num_batches_tracked == 5


def test_it_shares_everything_with_the_original():
    model = nn.Sequential(Annealed(), nn.BatchNorm1d(4))
    compiled = gw.compile(model)
    assert isinstance(compiled, nn.Sequential) and len(compiled) == 2 and compiled[0] is model[0]
    assert list(compiled.state_dict()) == list(model.state_dict()) and repr(compiled) == repr(model)
    assert list(nn.ModuleDict({"a": compiled}).state_dict()) == list(nn.ModuleDict({"a": model}).state_dict())
    assert all(a is b for a, b in zip(compiled.parameters(), model.parameters(), strict=True))
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    compiled.eval().double()
    compiled.note = "shared"
    assert not model.training and model[1].running_mean.dtype is torch.float64 and model.note == "shared"
    model.register_forward_hook(lambda module, args, output: Clip.apply(output) if module is model else None)
    assert_matches(compiled, model, rand(3, 4, dtype=torch.float64))
    assert served(compiled) == {"Sloped": "native", "Clip": "native"}


def test_the_original_and_pytorch_are_left_as_they_were():
    registry = []

    class Registered(Net):
        def __init_subclass__(cls):
            registry.append(cls)

    def state():
        owners = (model, Registered, *Spike.__mro__)
        return [(name, id(value)) for owner in owners for name, value in vars(owner).items()], id(spike)

    model, x = Registered(), rand(2, 4)
    before, random = state(), torch.get_rng_state()
    compiled = gw.compile(model)
    compiled(x)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compiled(torch.ones(2, 5))
    assert state() == before and type(model) is Registered and not registry
    assert torch.equal(torch.get_rng_state(), random) and python_calls(Spike, lambda: model(x)) == 1


def test_what_the_model_assigns_while_it_runs_is_kept():
    class Switching(Net):
        def forward(self, x):
            output, self.act = self.act(x), Clip.apply
            return output

    model, x = Switching(), rand(3)
    compiled = gw.compile(model)
    assert_equal([compiled(x), compiled(x), model(x)], [(x > 0).float(), x, x])
    assert model.act == Clip.apply


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_copies_and_pickles(duplicate):
    model, x = Annealed(), rand(3, 4)
    compiled = gw.compile(model)
    compiled(x)
    other = duplicate(compiled)
    assert_matches(other, model, x)
    assert served(other) == {"Sloped": "native"} and other.linear.weight is not model.linear.weight
    other.slope = 3.0
    assert model.slope == 1
    model.slope = 3.0
    assert_matches(other, model, x)
    assert duplicate(decorated) is decorated
    method = duplicate(gw.compile(model.forward))
    assert_equal(method(x), model(x))
    assert served(method) == {"Sloped": "native"}


def test_a_shallow_copy_and_a_replica_have_their_own_attributes():
    model, x = Annealed(), rand(3, 4)
    for other in (copy.copy(gw.compile(model)), type(gw.compile(model))()):
        other.slope, other.linear = 5.0, nn.Identity()
        assert_matches(other, lambda x: Sloped.apply(x, 5.0), x)
        assert_matches(copy.deepcopy(other), lambda x: Sloped.apply(x, 5.0), x)
        assert model.slope == 1


def test_functions_and_methods_can_be_decorated():
    x, model, plain = rand(2, 4), Decorated(), Net()
    plain.load_state_dict(model.state_dict())
    assert_matches(model, plain, x)
    assert_matches(pickle.loads(pickle.dumps(model)), plain, x)
    assert python_calls(Spike, lambda: step(model, x)) == 0
    assert_matches(decorated, lambda x, gain: Spike.apply(x) * gain, x, kwargs={"gain": 2.0})
    assert (served(decorated), decorated.__name__, decorated.__doc__) == ({"Spike": "native"}, "decorated", "Fires.")


@pytest.mark.parametrize(("given", "message"), [(Net, "the class Net"), (3, "a int")])
def test_what_is_not_a_model_is_refused(given, message):
    with pytest.raises(gw.Unsupported, match=message):
        gw.compile(given)


def test_a_script_module_is_refused():
    with pytest.raises(gw.Unsupported, match="TorchScript"):
        gw.compile(torch.jit.script(nn.ReLU()))


def test_a_function_that_cannot_be_compiled_runs_as_it_is_with_one_warning():
    through_numpy = function(lambda ctx, x: torch.from_numpy(x.detach().numpy() * 2))
    model = nn.Sequential(Net(through_numpy), nn.Linear(3, 4), Net())
    compiled = gw.compile(model)
    with pytest.warns(UserWarning, match=r"(?s)runs Custom as it is.*test_model.py") as caught:
        assert_matches(compiled, model, rand(2, 4))
    assert len(caught) == 1 and "gradwright/_" not in caught[0].filename
    assert served(compiled) == {"Custom": "eager", "Spike": "native"}
    with pytest.raises(gw.Unsupported, match="numpy"):
        gw.compile(model, backend="native")(rand(2, 4))


def test_a_class_that_is_defined_in_every_call_is_given_up(monkeypatch):
    monkeypatch.setattr("gradwright._compile.router.MAX_RECORDINGS", 2)
    compiled = gw.compile(lambda x, gain: function(lambda ctx, x: x * gain).apply(x))
    with pytest.warns(UserWarning, match="Define it once") as caught:
        assert [compiled(torch.ones(()), gain).item() for gain in (2, 2, 3, 4)] == [2, 2, 3, 4]
    assert len(caught) == 1 and len(compiled.compiled_functions) == 2


def test_compiled_parts_and_backward_hooks_inside_a_compiled_model():
    plain, seen = nn.Sequential(Net(), nn.Linear(3, 4), Net(Clip)), []
    model = copy.deepcopy(plain)
    model[0], model[2].act = gw.compile(model[0]), gw.compile(Clip)
    model[1].register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0].shape))
    assert_matches(gw.compile(gw.compile(model)), plain, rand(2, 4))
    assert seen == [(2, 4)] * 3 and served(model[0]) == {"Spike": "native"} and model[2].act.backend == "native"


def test_threads():
    model, inputs = Net(), [rand(size, 4) for size in range(1, 5)]
    compiled, barrier = gw.compile(model), threading.Barrier(len(inputs))

    def work(call, x):
        barrier.wait(60)
        return [torch.autograd.grad(call(x).sum(), [x, model.first.weight]) for _ in range(20)]

    with concurrent.futures.ThreadPoolExecutor(len(inputs)) as pool:
        actual = list(pool.map(functools.partial(work, compiled), inputs))
        assert_equal(actual, list(pool.map(functools.partial(work, model), inputs)))
    assert served(compiled) == {"Spike": "native"} and python_calls(Spike, lambda: model(inputs[0])) == 1


def test_another_thread_is_not_affected():
    def model(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(python_calls, Spike, lambda: spike(x)).result()

    compiled = gw.compile(model)
    assert compiled(rand(2)) == 1 and served(compiled) == {}


def amp_forward(ctx, x):
    ctx.save_for_backward(x)
    return x @ x.T @ x + torch.rand_like(x)


def floor_forward(ctx, x):
    ctx.save_for_backward(y := x @ x.T @ x)
    return y


@pytest.mark.parametrize(
    ("fn", "backend"),
    [
        (Spike, "native"),
        (function(lambda ctx, x: x @ x.T @ x), "native"),
        (function(floor_forward, lambda ctx, g: g * torch.finfo(ctx.saved_tensors[0].dtype).eps), "eager"),
        (
            function(
                torch.amp.custom_fwd(amp_forward, device_type="cpu", cast_inputs=torch.float32),
                torch.amp.custom_bwd(lambda ctx, g: g * ctx.saved_tensors[0], device_type="cpu"),
            ),
            "eager",
        ),
    ],
)
def test_autocast(fn, backend):
    model, x = nn.Sequential(nn.Sequential(Net(fn), nn.Linear(3, 4))), rand(8, 4)
    model[0][0].first = nn.Identity()
    model[0][0].second = nn.Linear(4, 3)
    compiled = gw.compile(model)
    for enabled in (True, False, True):
        under = torch.autocast("cpu", enabled=enabled)
        results = [step(_Wrapped(call, under), x) for call in (compiled, model)]
        assert_equal(*results, rtol=0, atol=0)
        assert list(served(compiled).values()) == [backend if enabled else "native"]


class _Wrapped(nn.Module):
    def __init__(self, model, decorator):
        super().__init__()
        self.model, self.decorator = model, decorator

    def forward(self, x):
        return self.decorator(lambda x: self.model(x))(x)


def checkpointed(**options):
    return lambda call: lambda x: checkpoint(call, x, **options)


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mask = torch.rand_like(x) > 0.3
        ctx.save_for_backward(x, mask)
        return x * mask

    @staticmethod
    def backward(ctx, grad):
        x, mask = ctx.saved_tensors
        return grad * mask * x.abs()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("place", ["inside", "outside", "nested"])
def test_activation_checkpointing(reentrant, place):
    blocks, x = nn.Sequential(Net(Noisy), nn.Linear(3, 4), Net(Noisy)), rand(5, 4)
    wrap = functools.partial(_Wrapped, decorator=checkpointed(use_reentrant=reentrant))
    if place == "outside":
        compiled = wrap(gw.compile(blocks))
    else:
        compiled = gw.compile(wrap(blocks if place == "inside" else nn.Sequential(wrap(blocks[0]), *blocks[1:])))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs")
        for _ in range(3):
            assert_equal(step(compiled, x), step(blocks, x), rtol=0, atol=0)
        assert python_calls(Noisy, lambda: step(compiled, x)) == 0


def test_a_checkpoint_may_recompute_with_the_function_itself():
    """Generated code drops a saved tensor that backward ignores, and that would shift the checkpoint's others."""

    def forward(ctx, x):
        ctx.save_for_backward(x + 1)
        return x * 2

    unread = function(forward)
    for fn, backend in ((unread, "eager"), (Spike, "native")):
        model, x = (lambda x, fn=fn: fn.apply(x).sin()), rand(4)
        compiled = gw.compile(model)
        runs = iter([compiled, model])
        output = checkpoint(lambda x, runs=runs: next(runs)(x), x, use_reentrant=False)
        assert_equal(torch.autograd.grad(output.sum(), x), torch.autograd.grad(model(x).sum(), x))
        assert list(served(compiled).values()) == [backend]


def test_selective_checkpointing():
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    model, x = Net(), rand(5, 4)
    compiled = gw.compile(_Wrapped(model, checkpointed(use_reentrant=False, context_fn=contexts)))
    assert_equal(step(compiled, x), step(model, x))


@pytest.fixture
def dynamo():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        yield functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    torch.compiler.reset()


def test_torch_compile_with_one_graph(dynamo):
    model, x = OneGraph(), rand(3, 4)
    compiled = gw.compile(model)
    compiled(x)
    for outer in (compiled, nn.Sequential(compiled)):
        assert_equal(step(dynamo(outer), x), step(model, x))
    method = Decorated()
    assert_equal(step(dynamo(method), x), step(method, x))
    assert_matches(dynamo(decorated), Spike.apply, x)


def test_torch_compile_inside_a_compiled_model(dynamo):
    plain, x = nn.Sequential(OneGraph(), nn.Linear(3, 4), Annealed(WithTangent), Net(Clip)), rand(3, 4)
    # A Function with a `jvp` breaks the graph.
    compiled = gw.compile(nn.Sequential(dynamo(plain[0]), plain[1], dynamo(plain[2], fullgraph=False), plain[3]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute")
        assert_equal(step(compiled, x), step(plain, x))
        assert served(compiled) == {"Clip": "native"}
        assert_equal(step(dynamo(gw.compile(plain), fullgraph=False), x), step(plain, x))


def tangent_of(call, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


TRANSFORMS = {
    "grad": lambda call, x: torch.func.grad(lambda x: call(x).sum())(x),
    "vmap": lambda call, x: torch.vmap(call)(x),
    "jacrev": lambda call, x: torch.func.jacrev(call)(x),
    "jvp": lambda call, x: torch.func.jvp(call, (x,), (torch.ones_like(x),)),
    "dual": tangent_of,
    "vectorised": lambda call, x: torch.autograd.functional.jacobian(call, x, vectorize=True),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_and_forward_mode_behave_as_in_the_original(name, backend):
    transform, model, x = TRANSFORMS[name], Annealed(WithTangent), torch.randn(3, 4)
    compiled = gw.compile(model, backend=backend)
    inside = gw.compile(lambda x: (model(x), transform(model, x))[1], backend=backend)
    compiled(x)
    assert_equal([transform(compiled, x), inside(x)], [transform(model, x)] * 2)


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_transforms_fail_as_in_the_original(backend):
    compiled, x = gw.compile(Net(), backend=backend), torch.randn(3, 4)
    compiled(x)
    with pytest.raises(RuntimeError, match="must override the setup_context"):
        TRANSFORMS["grad"](compiled, x)
    with pytest.raises(NotImplementedError, match="must implement the jvp"):
        tangent_of(compiled, x)


def test_functional_call():
    model, x = Annealed(), rand(3, 4)
    weights = {name: torch.ones_like(parameter) for name, parameter in model.named_parameters()}
    calls = [functools.partial(torch.func.functional_call, m, weights) for m in (gw.compile(model), model)]
    assert_matches(*calls, x)


def test_an_annealed_float_causes_one_new_recording_at_most():
    model, x = Annealed(), rand(3, 4)
    compiled = gw.compile(model)
    for model.slope in (1.0, 3.0):
        step(compiled, x)
    for model.slope in (0.5, 2.0, 25.0):
        assert python_calls(Sloped, lambda: step(compiled, x)) == 0
        assert_matches(compiled, model, x)


def test_a_changed_global_is_seen(monkeypatch):
    model, x = Annealed(), rand(3, 4)
    compiled = gw.compile(model)
    for gain in (1.0, 3.0):
        monkeypatch.setitem(SETTINGS, "gain", gain)
        assert_matches(compiled, model, x)
        assert served(compiled) == {"Sloped": "native"}


def test_a_backward_that_calls_an_alias_is_not_taken_for_changed():
    def backward(ctx, grad):
        with torch.no_grad():
            return spike(grad)

    model = Net(function(lambda ctx, x: x.clone(), backward))
    compiled = gw.compile(model)
    assert_matches(compiled, model, rand(3, 4))
    assert served(compiled) == {"Custom": "native"}


@pytest.mark.parametrize(
    "device", ["meta", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_off_the_cpu_auto_keeps_the_function(device):
    compiled = gw.compile(Net())
    compiled(rand(2, 4))
    compiled.to(device)
    assert python_calls(Spike, lambda: step(compiled, torch.ones(2, 4, device=device))) == 2
    assert served(compiled) == {"Spike": "eager"}


def test_shipping(tmp_path):
    model, x = Net(), rand(5, 4)
    compiled, method = gw.compile(model), Decorated()
    shipment = gw.ship(compiled, rand(2, 4), tmp_path / "model.pt")
    assert (shipment.method, [f.name for f in shipment.functions]) == ("scripted", ["Spike"])
    assert_matches(gw.load(tmp_path / "model.pt"), model, x)
    assert gw.script(compiled, rand(2, 4)).first.weight is model.first.weight
    assert_matches(gw.script(method, rand(2, 4)), method, x)
    assert_matches(
        gw.script(lambda x: decorated(x) + compiled.forward(x).sum(), rand(2, 4)),
        lambda x: spike(x) + model(x).sum(),
        x,
    )
    with pytest.raises(gw.Unsupported, match=r"`0` is a result of gw\.compile"):
        gw.script(nn.Sequential(compiled), x)
