"""Whole models through TorchScript: scripted where it can compile them, and traced where it can't."""

import collections
import copy
import io
import logging
from typing import NamedTuple

import pytest
import torch
from support import Clip, Net, Spike, assert_equal, assert_matches, function, observe, rand
from torch import nn

import gradwright as gw
from gradwright._ship.files import RECORDS
from gradwright._torch_private.apply import INTERCEPTS_ALIASES

spike = Spike.apply
both = pytest.mark.parametrize("backend", ["portable", "native"])


def converted(model, inputs, method=None, **options):
    """Saved and loaded with stock torch, so that it shares nothing with `model`."""
    scripted, buffer = gw.script(model, inputs, **options), io.BytesIO()
    assert method in (None, RECORDS[scripted]["method"])
    torch.jit.save(scripted, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


class Untraceable(nn.Module):
    """Makes any model one that TorchScript can't compile."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return self.inner(*args)


def routes(make):
    return pytest.mark.parametrize(
        ("make", "method"), [(make, "scripted"), (lambda: Untraceable(make()), "traced")], ids=["scripted", "traced"]
    )


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, mode):
        ctx.gain = gain
        return x / x.dim() if mode == "rank" else x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain, None, None


def helper(x, gain: float):
    return Scale.apply(x, gain, "round")


class Aliases(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.gain = Net(), 0.5

    def forward(self, x):
        h = self.net(spike(x)) + helper(x, self.gain)[:, :3]
        for _ in range(x.size(0)):
            h = Scale.apply(h, 2.0, "rank") + Scale.apply(h.sum(), 1.0, "rank")
        return h


@both
@routes(Aliases)
def test_every_way_to_reach_apply(make, method, backend):
    model = make()
    assert_matches(converted(model, rand(2, 4), method, backend=backend), model, rand(5, 4))


def test_a_scripted_model_keeps_its_attributes():
    model = Aliases()
    loaded = converted(model, rand(2, 4), "scripted")
    loaded.gain = model.gain = 3.0
    assert_matches(loaded, model, rand(2, 4))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.calls = nn.BatchNorm1d(4), nn.Dropout(), 0
        self.register_buffer("threshold", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        spikes = Spike.apply(self.drop(self.norm(x)) - self.threshold)
        self.threshold = self.threshold * 0.9 + spikes.detach().mean(0) / self.calls
        return spikes


@routes(Stateful)
def test_state_and_modes(make, method):
    model = make()
    loaded = converted(model, rand(6, 4), method)
    for training in (True, False, True):
        assert_matches(loaded.train(training), model.train(training), rand(5, 4))
        assert_equal(dict(loaded.state_dict()), dict(model.state_dict()))


def test_a_mix_of_modes_that_was_not_traced_raises():
    loaded = converted(Untraceable(Stateful()), rand(6, 4))
    loaded.inner.norm.eval()
    with pytest.raises(torch.jit.Error, match=r"assuming that .* mode"):
        loaded(rand(6, 4))


@pytest.mark.parametrize("start", [None, 0.0])
def test_state_that_becomes_a_tensor(start):
    class Neuron(nn.Module):
        def __init__(self):
            super().__init__()
            self.voltage = start

        def forward(self, x):
            self.voltage = x if self.voltage is None else self.voltage * 0.5 + x
            self.last = Spike.apply(self.voltage)
            return self.last

        @torch.jit.export
        def reset(self):
            self.voltage = start

    def run(model, x):
        model.reset()
        return [model(step) for step in x]

    model = Neuron()
    loaded = converted(model, rand(3), "traced")
    assert model.voltage is start and not hasattr(model, "last")
    assert_matches(lambda x: run(loaded, x), lambda x: run(model, x), rand(4, 5))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.second, self.first = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.first.weight = self.second.weight
        self.second.bias.requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(1))
        self.register_buffer("offset", torch.ones(4))

    def forward(self, x):
        return self.second(Spike.apply(self.first(x) + self.offset + torch.zeros(4, device=x.device, dtype=x.dtype)))


@both
@routes(Tied)
def test_parameters_stay_as_they_were(make, method, backend):
    model = make()
    loaded = converted(model, rand(2, 4), method, backend=backend)
    assert list(loaded.state_dict()) == list(model.state_dict())
    assert [(n, p.requires_grad) for n, p in loaded.named_parameters()] == [
        (n, p.requires_grad) for n, p in model.named_parameters()
    ]
    assert_matches(loaded.double(), model.double(), rand(3, 4, dtype=torch.float64))


def test_a_non_persistent_buffer_stays_out_of_the_state_dict_and_still_moves():
    model = Tied()
    model.register_buffer("offset", torch.ones(4), persistent=False)
    loaded = converted(model, rand(2, 4))
    assert list(loaded.state_dict()) == list(model.state_dict())
    assert_matches(loaded.to(torch.bfloat16), model.bfloat16(), rand(3, 4, dtype=torch.bfloat16))


class StraightThrough(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            doubled = x * 2
        return Spike.apply(x) + (x.round() - x).detach() + doubled * (x * 2)


@both
@pytest.mark.parametrize("wrap", [lambda model: model, Untraceable])
def test_freezing_and_optimising_keep_the_gradient(wrap, backend):
    model = wrap(StraightThrough()).eval()
    loaded = converted(model, rand(3), backend=backend)
    assert_matches(loaded, model, rand(5))
    assert_matches(torch.jit.freeze(loaded), model, rand(5))


def test_two_equal_calls_are_not_merged():
    def model(x):
        return Clip.apply(x) + Clip.apply(x)

    assert_matches(converted(model, rand(3)), model, rand(50))


@routes(Net)
def test_autocast_raises(make, method):
    loaded = converted(make(), rand(2, 4), method)
    for _ in range(3):
        loaded(rand(2, 4))
    with torch.autocast("cpu"), pytest.raises(torch.jit.Error, match="autocast is off"):
        loaded(rand(2, 4))


class Result(NamedTuple):
    spikes: torch.Tensor
    count: int


def test_structures_and_keywords():
    def model(pair, table, *, gain=1.0, mode="plain", mask=None):
        total = Spike.apply(pair[0]) + pair[1] * table["b"][0] * gain
        return {"result": Result(total, total.size(0)), "parts": [total, total * 2]}, mode, mask

    args, kwargs = ((rand(3), rand(3)), {"b": [rand(3)]}), {"gain": 2.0, "mode": "plain"}
    loaded = converted(model, args, "traced", kwargs=kwargs)
    other = (rand(5), rand(5)), {"b": [rand(5)]}
    assert_matches(loaded, model, *other, kwargs={"gain": 3.0})
    table, mode, mask = loaded(*other)
    assert (list(table), table["result"].count, type(table["parts"]), mode, mask) == (
        ["result", "parts"],
        5,
        list,
        "plain",
        None,
    )
    with pytest.raises(torch.jit.Error, match="`mode` is 'plain'"):
        loaded(*other, mode="other")
    with pytest.raises(torch.jit.Error, match="has 1 items"):
        loaded(other[0], {"b": [rand(5), rand(5)]})


def test_several_examples_reach_several_paths():
    steps = {1: Spike.apply, 2: Clip.apply}

    def model(x, bias=None):
        y = steps[x.dim()](x)
        return y if bias is None else y + bias

    loaded = converted(model, [(rand(3),), (rand(3, 2),), (rand(3), rand(3))], "traced")
    for args in [(rand(5),), (rand(4, 4),), (rand(2), rand(2))]:
        assert_matches(loaded, model, *args)
    with pytest.raises(torch.jit.Error, match="assuming that"):
        loaded(rand(2, 2, 2))


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(4, 2), nn.Linear(2, 4)

    def forward(self, x):
        return Spike.apply(self.down(x))

    @torch.jit.export
    def decode(self, z):
        return Clip.apply(self.up(z))


def test_exported_methods():
    model = Codec()
    loaded = converted(model, [(rand(3, 4),), (rand(3, 2),)], "scripted")
    assert_matches(loaded.decode, model.decode, rand(5, 2))
    with pytest.raises(gw.Unsupported, match="no example fits the exported method decode"):
        gw.script(model, rand(3, 4))


@both
def test_a_model_that_differentiates_itself(backend):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    sine = function(forward, lambda ctx, grad: grad * ctx.saved_tensors[0].cos())

    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(3, 5)

        def forward(self, positions):
            with torch.enable_grad():
                positions.requires_grad_(True)
                energy = sine.apply(self.linear(positions)).sum()
                (slope,) = torch.autograd.grad(energy, positions, create_graph=self.training)
            return energy, -slope

    model = Forces()
    loaded = converted(model, torch.randn(4, 3), "traced", backend=backend)
    assert_matches(loaded, model, rand(7, 3))
    with torch.no_grad():
        assert_equal(loaded.eval()(torch.ones(2, 3)), model.eval()(torch.ones(2, 3)))
        assert not torch.is_grad_enabled()


def test_a_hybrid_of_function_and_module():
    class Gate(Spike, nn.Module):
        def __call__(self, x):
            return self.apply(x)

    class Saliency(nn.Module):
        def __init__(self):
            super().__init__()
            with pytest.warns(DeprecationWarning):
                self.gate = Gate()

        def forward(self, x):
            x.requires_grad_(True)
            self.gate(x).sum().backward()
            return x.grad

    x = torch.randn(9)
    assert_equal(converted(Saliency(), torch.randn(4))(x.clone()), (1 - x.abs()).clamp(min=0))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.LSTM(4, 3, batch_first=True), (2, 5, 4)),
        (lambda: nn.GRUCell(4, 3), (2, 4)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), (2, 5, 4)),
        (
            lambda: nn.Sequential(nn.Conv2d(4, 2, 1), nn.GroupNorm(1, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            (2, 4, 3, 3),
        ),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), (2, 4)),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 3)), (2, 4)),
        (lambda: nn.Sequential(collections.OrderedDict({"odd-name": nn.Linear(4, 3), "1st": nn.Tanh()})), (2, 4)),
    ],
    ids=["lstm", "gru-cell", "transformer", "conv", "parametrized", "hooked", "names"],
)
def test_stock_layers_can_be_traced(layer, shape):
    model = Untraceable(layer())
    loaded = converted(model, rand(*shape), "traced")
    assert list(loaded.state_dict()) == list(model.state_dict())
    assert_matches(loaded, model, rand(7, *shape[1:]))


def test_a_decorator_is_not_dropped():
    class Model(nn.Module):
        @torch.no_grad()
        def scale(self, x):
            return x.abs().max()

        def forward(self, x):
            return Spike.apply(x) + x / self.scale(x)

    assert_matches(converted(Model(), rand(3), "traced"), Model(), rand(5))


def test_a_function_that_reads_the_models_tensor():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("feedback", torch.randn(4, 4))
            self.align = function(lambda ctx, x: x * 2, lambda ctx, grad: grad @ self.feedback).apply

        def forward(self, x):
            return self.align(x)

    model = Model()
    loaded = converted(model, rand(2, 4))
    model.feedback.normal_()
    loaded.load_state_dict(model.state_dict())
    assert_matches(loaded, model, rand(3, 4))


def test_auto_goes_native_when_portable_would_differ():
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.clone()

    late = function(forward, lambda ctx, grad: (grad * ctx.gain, None))

    def model(x):
        gain = torch.ones_like(x)
        y = late.apply(x, gain)
        if x.abs().max() > 1000:
            gain.mul_(3)
        return y

    scripted = gw.script(model, rand(3))
    assert [f["backend"] for f in RECORDS[scripted]["functions"]] == ["native"]
    assert_matches(scripted, model, rand(4, scale=1e6))
    with pytest.raises(gw.Unsupported, match="this overwrites a tensor"):
        gw.script(model, rand(3), backend="portable")


@routes(Stateful)
def test_the_users_world_is_left_as_it_was(make, method):
    model, x = make(), rand(6, 4)
    pending = model(x).sum()
    twin = copy.deepcopy(model)
    classes = [dict(vars(cls)) for cls in (Stateful, Spike, torch.autograd.function._SingleLevelFunction)]
    state, values = torch.get_rng_state(), x.detach().clone()
    scripted = gw.script(model, x)
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(x, values) and x.grad is None
    assert [dict(vars(cls)) for cls in (Stateful, Spike, torch.autograd.function._SingleLevelFunction)] == classes
    assert all(p.grad is None for p in model.parameters())
    assert all(a is b for a, b in zip(scripted.parameters(), model.parameters(), strict=True))
    pending.backward()
    assert_equal(observe(model, (x,)), observe(twin, (x,)))


def test_a_compiled_function_ships_like_the_original():
    op = gw.compile(Spike)

    def model(x):
        return op(x) + op.apply(x * 2)

    assert_matches(converted(model, rand(3)), model, rand(5))


def test_the_default_dtype_at_shipping_stays_in_the_file():
    def forward(ctx, x):
        ramp = torch.arange(x.size(0)) / 3 + torch.ones(x.shape) / 7 + torch.tensor(0.1)
        return x * ramp + (x > 0) * 0.1 + torch.where(x > 1, 0.3, 0.7)

    fn, x = function(forward), rand(5, dtype=torch.float64)
    torch.set_default_dtype(torch.float64)
    try:
        loaded, expected = converted(lambda x: fn.apply(x), rand(3)), fn.apply(x)
        assert torch.get_default_dtype() is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(loaded(x), expected)


def test_a_gradient_that_may_be_none():
    def model(x, *unused):
        return x * 2 if x.grad is None else x + x.grad

    loaded, x = converted(model, rand(3)), rand(4)
    assert_equal(loaded(x), x * 2)
    x.grad = torch.ones(4)
    with pytest.raises(torch.jit.Error, match="assuming that"):
        loaded(x)


@pytest.mark.parametrize("call", ["Spike.apply(x)", "spike(x)"])
def test_a_function_called_by_code_without_source_is_never_dropped(call):
    model = eval(f"lambda x: {call} + x", {"Spike": Spike, "spike": spike})
    if call == "spike(x)" and not INTERCEPTS_ALIASES:
        with pytest.raises(gw.Unsupported, match="through an alias"):
            gw.script(model, rand(3))
    else:
        assert_matches(converted(model, rand(3)), model, rand(5))


class Ties(nn.Module):
    def forward(self, x):
        level = torch.min(torch.relu(x * 2 - 1) + 0.5, x * 0 + 1.5) * 3
        return nn.functional.hardtanh(level / 4.5 - x * 0) * torch.max(Spike.apply(x), Spike.apply(x * 2)) + level


@routes(Ties)
def test_the_optimiser_never_swaps_in_its_own_derivatives(make, method):
    model = make()
    loaded, x = converted(model, rand(3), method), torch.tensor([1.0, 0.5, 0.25], requires_grad=True)
    assert_matches(loaded, model, x)
    assert_matches(torch.jit.freeze(loaded.eval()), model, x)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Twice(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.net = layer, nn.Sequential(layer)

    def forward(self, x):
        return self.net(Spike.apply(x)) if x.abs().max() > 1000 else self.layer(x)


def test_a_module_that_is_registered_twice_stays_one():
    model = Twice(nn.Linear(4, 4))
    scripted = gw.script(model, rand(2, 4))
    assert getattr(scripted.net, "0").weight is scripted.layer.weight is model.layer.weight
    model = Twice(Counter())
    loaded = converted(model, rand(3))
    for x in (rand(3), rand(3, scale=1e6), rand(3)):
        assert_matches(loaded, model, x)


def test_a_property_with_effects_leaves_the_model_alone():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))
    before = copy.deepcopy(model.state_dict())
    gw.script(model, rand(2, 4))
    assert_equal(dict(model.state_dict()), dict(before), rtol=0, atol=0)


def test_an_input_that_is_not_saved_may_be_overwritten():
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    fn = function(forward, lambda ctx, grad: grad * ctx.saved_tensors[0])

    def model(x):
        h = x * 2
        return fn.apply(h) + h.mul_(3)

    assert_matches(converted(model, rand(3), backend="portable"), model, rand(4))


def test_a_container_that_changes_before_backward_is_refused():
    def forward(ctx, x, box):
        ctx.box = box
        return x.clone()

    fn = function(forward, lambda ctx, grad: (grad * ctx.box["gain"], None))

    def model(x):
        box = {"gain": torch.ones_like(x)}
        y = fn.apply(x, box)
        box["gain"] = 1 + (x > 1000).float()
        return y

    with pytest.raises(gw.Unsupported, match="changes after the call"):
        gw.script(model, rand(3))


def test_one_tensor_passed_twice_is_recognised():
    def model(query, key, *unused):
        return Spike.apply(query) * (2 if query is key else 3)

    x = rand(3)
    loaded = converted(model, (x, x), "traced")
    assert_equal([loaded(x, x), loaded(x, x * 1)], [model(x, x), model(x, x * 1)])


def test_logging_is_left_out():
    def model(x):
        logging.getLogger("a new logger").debug("%s", x)
        return Spike.apply(x)

    assert_matches(converted(model, rand(3)), model, rand(4))
