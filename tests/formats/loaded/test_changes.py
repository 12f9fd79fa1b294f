"""Whatever is done to a loaded model gives what it gives on the original, or raises."""

import copy
import io
import pickle

import pytest
import torch
from support import Spike, assert_equal, function, observe
from torch import nn
from torch.nn.utils import prune

import gradwright as gw
from gradwright._ship.files import RECORDS

KINDS = ("scripted", "traced", "exported")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature, self.gains, self.mode = 1.0, [1.0, 2.0], "soft"
        self.offset = torch.full((4,), 0.25)

    def forward(self, x):
        y = Spike.apply(x / self.temperature) * self.gains[1] + self.offset
        return y + x if self.mode == "soft" else y


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.gate = nn.Linear(4, 4), nn.BatchNorm1d(4), Gate()
        self.body = nn.Sequential(nn.Linear(4, 4, bias=False), nn.LeakyReLU(0.1))
        self.last, self.scale = nn.Linear(4, 4), 2.0
        self.epoch, self.title = 0, "first"
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(self.body(self.gate(self.norm(self.first(x))))) * self.scale


class Unscriptable(Model):
    def forward(self, x, *unused):
        return super().forward(x) + getattr(self, "shift", 0)


def build(kind):
    torch.manual_seed(0)
    return Unscriptable() if kind == "traced" else Model()


def stored(model, x, folder, kind):
    path = folder / ("model.pt2" if kind == "exported" else "model.pt")
    converted = gw.export(model, x) if kind == "exported" else gw.script(model, x)
    assert RECORDS[converted]["method"] == kind
    gw.save(converted, path)
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {kind: stored(build(kind), torch.randn(5, 4), tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


def weight(*shape):
    return nn.Parameter(torch.linspace(-1, 1, torch.Size(shape).numel()).reshape(shape))


def seeded(layer, *args, **kwargs):
    torch.manual_seed(1)
    return layer(*args, **kwargs)


def linear(model):
    return getattr(model.body, "0")


def other_weights(model):
    return {key: tensor * 2 for key, tensor in model.state_dict().items()}


def retie(model):
    model.first.weight = model.last.weight = weight(4, 4)


def anneal(model):
    for module in model.modules():
        if hasattr(module, "temperature"):
            module.temperature *= 0.5


def prune_for_good(model):
    prune.remove(prune.l1_unstructured(linear(model), "weight", 0.5), "weight")


def assign_and_retie(model):
    model.load_state_dict(other_weights(model), assign=True)
    model.last.weight = model.first.weight


ALL, NONE = "scripted traced exported", ""
# Each change, with the kinds of file in which it takes effect. In the others it raises.
CHANGES = {
    "m.scale = 3.0": "scripted",
    "m.scale = 2.0": ALL,
    "m.epoch, m.title = m.epoch + 1, 'second'": ALL,
    "del m.scale": NONE,
    "m.gate.temperature = 0.1": "scripted",
    "anneal(m)": "scripted",
    "m.gate.mode = 'hard'": "scripted",
    "m.gate.gains = [1.0, 5.0]": "scripted",
    "m.gate.gains[1] = 5.0": "scripted",
    "m.gate.gains.reverse()": "scripted",
    "m.gate.offset = torch.ones(4)": ALL,
    "m.gate.offset += 1": ALL,
    "m.gate.forward = lambda x: x": NONE,
    "m.norm.eps = 0.5": NONE,
    "getattr(m.body, '1').negative_slope = 0.5": NONE,
    "m.note, m.gate.note = 'mine', [1]": ALL,
    "m.norm.eval()": "scripted traced",
    "m.norm.training = False": "scripted traced",
    "m.norm.train()": ALL,
    "m.first.eval()": ALL,
    "m.gate.register_forward_hook(lambda module, args, y: y * 2)": NONE,
    "m.gate.register_forward_pre_hook(lambda module, args: args[0] * 2)": NONE,
    "m.gate.register_full_backward_hook(lambda module, given, grads: (given[0] * 2,))": NONE,
    "m.gate.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 2,))": NONE,
    "m.gate.register_forward_hook(print).remove()": "exported",
    "m.register_forward_hook(lambda module, args, y: y * 2)": "exported",
    "m.first.bias.register_hook(lambda grad: grad * 2)": ALL,
    "m.gate = nn.Identity()": NONE,
    "m._modules['gate'] = nn.Identity()": NONE,
    "m.gate = copy.deepcopy(m.gate)": ALL,
    "m.norm = nn.BatchNorm1d(4)": "exported",
    "m.norm = nn.BatchNorm1d(4, eps=0.5)": NONE,
    "m.norm = nn.BatchNorm1d(4).eval()": NONE,
    "setattr(m.body, '0', seeded(nn.Linear, 4, 4, bias=False))": "exported",
    "setattr(m.body, '0', seeded(nn.Linear, 4, 4))": NONE,
    "setattr(m.body, '1', nn.Tanh())": NONE,
    "m.last = seeded(nn.Linear, 4, 4)": NONE,
    "m.body.add_module('2', nn.Tanh())": NONE,
    "delattr(m.body, '1')": NONE,
    "m.criterion = nn.MSELoss()": "exported",
    "m.register_buffer('step', torch.zeros(()))": "exported",
    "m.first.bias = weight(4)": ALL,
    "m.first.bias = None": NONE,
    "linear(m).bias = weight(4)": NONE,
    "linear(m).register_parameter('bias', weight(4))": NONE,
    "m.last.weight = weight(4, 4)": "scripted",
    "m.first.weight = weight(4, 4)": "scripted",
    "retie(m)": ALL,
    "m.norm.running_var = torch.full((4,), 3.0)": ALL,
    "m.first.weight.requires_grad_(False)": ALL,
    "nn.utils.parametrize.register_parametrization(linear(m), 'weight', Doubled())": "exported",
    "nn.utils.parametrizations.weight_norm(linear(m))": "exported",
    "nn.utils.parametrize.register_parametrization(m.last, 'weight', Doubled())": NONE,
    "prune.l1_unstructured(linear(m), 'weight', 0.5)": NONE,
    "prune_for_good(m)": "exported",
    "m.load_state_dict(other_weights(m))": ALL,
    "m.load_state_dict(other_weights(m), assign=True)": "scripted",
    "assign_and_retie(m)": ALL,
    "m.half().float()": ALL,
}


def outcome(model):
    x = torch.linspace(-2, 2, 24).reshape(6, 4).sin().requires_grad_()
    return observe(model, (x,)), list(model.state_dict()), dict(model.state_dict())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_or_raises(files, kind, change):
    def changed(model):
        exec(change, globals(), {"m": model})
        return outcome(model)

    if kind in CHANGES[change]:
        assert_equal(changed(gw.load(files[kind])), changed(build(kind)))
    else:
        loaded = gw.load(files[kind])
        with pytest.raises((gw.Unsupported, AttributeError, KeyError, RuntimeError, ValueError, torch.jit.Error)):
            changed(loaded)


@pytest.mark.parametrize("kind", ["traced", "exported"])
def test_the_error_names_what_was_assumed(files, kind):
    loaded = gw.load(files[kind])
    with pytest.raises(gw.Unsupported, match=r"`gate.temperature` is 1\.0"):
        loaded.gate.temperature = 0.1
    with pytest.raises(gw.Unsupported, match="`gate` can't be called"):
        loaded.gate(torch.ones(4))
    assert_equal(outcome(loaded), outcome(build(kind)))
    loaded.last.weight = weight(4, 4)
    with pytest.raises(gw.Unsupported, match=r"`last\.weight` is tied to `first\.weight`"):
        loaded.forward(torch.randn(5, 4))
    with pytest.raises(gw.Unsupported, match="is tied"):
        gw.save(loaded, files[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_weights_that_were_assigned_apart_serve_for_inference(files, kind):
    models, x = (gw.load(files[kind]), build(kind)), torch.randn(5, 4)
    for model in models:
        model.load_state_dict(other_weights(model), assign=True)
    with torch.no_grad():
        assert_equal(*[model(x) for model in models])


@pytest.mark.parametrize("kind", KINDS)
def test_a_hook_for_all_modules_raises_and_a_profiler_does_not(files, kind):
    loaded, x = gw.load(files[kind]), torch.randn(5, 4)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: None):  # noqa: SIM117
        with pytest.raises(gw.Unsupported, match="no hook is registered for all modules"):
            loaded(x)
    with torch.utils.module_tracker.ModuleTracker():
        assert_equal(loaded(x), build(kind)(x))


@pytest.mark.parametrize("kind", KINDS)
def test_a_deep_copy_is_a_model_of_its_own(files, kind, tmp_path):
    loaded, eager = gw.load(files[kind]), build(kind)
    loaded.note = ["mine"]
    clone = copy.deepcopy(loaded)
    assert clone.note == ["mine"] and clone.note is not loaded.note and clone.last.weight is clone.first.weight
    for model in (clone, eager):
        model(torch.ones(3, 4).cumsum(0)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert all(parameter.grad is None for parameter in loaded.parameters())
    gw.save(clone, tmp_path / files[kind].name)
    again, expected = gw.load(tmp_path / files[kind].name), outcome(eager)
    assert_equal((outcome(clone), outcome(again), outcome(loaded)), (expected, expected, outcome(build(kind))))
    assert RECORDS[again] == RECORDS[loaded]
    with pytest.raises((gw.Unsupported, AttributeError)):
        clone.norm.eps = 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_a_shallow_copy_shares_the_tensors_and_the_guards(files, kind):
    loaded = gw.load(files[kind])
    clone = copy.copy(loaded)
    assert clone.first.weight is loaded.first.weight
    assert_equal(outcome(clone), outcome(build(kind)))
    with pytest.raises((gw.Unsupported, AttributeError)):
        del clone.scale


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dump", [pickle.dumps, lambda model: torch.save(model, io.BytesIO())])
def test_pickling_points_to_save(files, kind, dump):
    with pytest.raises(gw.Unsupported, match=r"gw\.save"):
        dump(gw.load(files[kind]))


@pytest.mark.parametrize(
    "change",
    [
        "m.register_forward_hook(lambda module, args, y: y * 2)",
        "m.gate.register_forward_hook(lambda module, args, y: y * 2)",
        "m.register_buffer('step', torch.zeros(()))",
        "nn.utils.parametrize.register_parametrization(linear(m), 'weight', Doubled())",
        "m.double()",
    ],
)
def test_a_change_that_a_file_cannot_hold_is_not_dropped_by_save(files, change, tmp_path):
    loaded = gw.load(files["exported"])
    exec(change, globals(), {"m": loaded})
    with pytest.raises(gw.Unsupported):
        gw.save(loaded, tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_the_result_of_script_is_guarded_too():
    scripted = gw.script(build("traced"), torch.randn(5, 4))
    assert isinstance(scripted, torch.jit.ScriptModule)
    with pytest.raises(gw.Unsupported, match=r"`scale` is 2\.0"):
        scripted.scale = 3.0
    with pytest.raises(gw.Unsupported, match="`shift` stays as it was"):
        scripted.shift = 1


class Settings:
    def __init__(self):
        self.gain = 2.0


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings, self.table, self.slope, self.act = Settings(), {"a": [1.0]}, 3.0, Spike.apply
        self.leak = function(lambda ctx, x: x * self.slope).apply

    def forward(self, x):
        return self.leak(self.act(x) + x) * self.settings.gain * self.table["a"][0]


def test_what_a_scripted_model_has_compiled_in_or_only_lends(tmp_path):
    model, x = Configured(), torch.randn(3)
    loaded = gw.load(stored(model, x, tmp_path, "scripted"))
    for name, value in (("act", torch.tanh), ("slope", 1.0)):
        with pytest.raises(gw.Unsupported, match=f"`{name}`"):
            setattr(loaded, name, value)
    loaded.settings.gain = model.settings.gain = 5.0
    loaded.table["a"][0] = model.table["a"][0] = 4.0
    assert_equal(loaded(x), model(x))
    assert type(copy.deepcopy(loaded.table)) is dict and pickle.loads(pickle.dumps(loaded.table)) == {"a": [4.0]}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3)

    def forward(self, x):
        return self.lstm(x)[0]


def test_a_recurrent_layer_takes_new_weights(tmp_path):
    model = Recurrent()
    loaded = copy.deepcopy(gw.load(stored(model, torch.randn(5, 4), tmp_path, "traced")))
    assert_equal(outcome(loaded), outcome(model))
    for each in (loaded, model):
        each.load_state_dict(other_weights(each), assign=True)
    assert_equal(outcome(loaded), outcome(model))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gate = nn.Linear(4, 4), Gate()
        self.net = nn.Sequential(self.layer, self.gate)

    def forward(self, x):
        return self.net(self.gate(self.layer(x)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_module_with_two_names_stays_one(kind, tmp_path):
    model = Twice()
    if kind == "traced":
        model.register_forward_hook(lambda module, args, y: None)
    path = stored(model, torch.randn(5, 4), tmp_path, kind)
    loaded = copy.deepcopy(gw.load(path))
    for each in (loaded, model):
        linear = getattr(each.net, "0")
        linear.weight, each.gate.offset = weight(4, 4), torch.ones(4)
    gw.save(loaded, path)
    assert_equal((outcome(loaded), outcome(gw.load(path))), (outcome(model), outcome(model)))


class Table(nn.Module):
    def __init__(self, anchored):
        super().__init__()
        self.register_buffer("table", torch.tensor([1 / 3, 2 / 3]), persistent=False)
        self.plain, self.norm = torch.tensor([0.5, 0.25]), nn.LayerNorm(2) if anchored else nn.Identity()

    def forward(self, x):
        return Spike.apply(x) * self.table, self.table / 7, self.plain / 7


@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize("change", ["m.double()", "m.half()", "m.norm.double()", "m.half().float()"])
def test_to_moves_non_persistent_buffers_and_no_plain_attribute(anchored, change, tmp_path):
    model, x = Table(anchored), torch.randn(2)
    loaded = gw.load(stored(model, x, tmp_path, "traced"))
    for each in (loaded, model):
        exec(change, {"m": each})
    assert_equal(loaded(x.to(model.table)), model(x.to(model.table)), rtol=0, atol=0)


def test_under_the_stock_loader_such_a_buffer_follows_or_raises(tmp_path):
    x = torch.randn(2).double()
    gw.save(gw.load(stored(Table(True), x.float(), tmp_path, "traced")), tmp_path / "again.pt")
    assert_equal(torch.jit.load(tmp_path / "again.pt").double()(x), Table(True).double()(x))
    with pytest.raises(torch.jit.Error, match="moves non-persistent buffers"):
        torch.jit.load(stored(Table(False), x.float(), tmp_path, "traced")).double()(x)


def test_an_exported_model_keeps_its_dtypes(tmp_path):
    loaded = gw.load(stored(Table(False), torch.randn(2), tmp_path, "exported")).double()
    with pytest.raises(gw.Unsupported, match=r"`table` is float32\[2\]"):
        loaded(torch.randn(2))


def test_an_onnx_function_refuses_the_originals_attributes(tmp_path):
    model, x = build("exported").eval(), torch.randn(5, 4)
    gw.ship(model, x, tmp_path / "model.onnx")
    loaded = gw.load(tmp_path / "model.onnx")
    for name, value in (("scale", 3.0), ("gate", nn.Identity())):
        with pytest.raises(gw.Unsupported, match=f"`{name}`"):
            setattr(loaded, name, value)
    loaded.note = "mine"
    assert_equal(copy.deepcopy(loaded)(x), model(x))
