"""State, tied weights and a class's own `state_dict`, in a loaded model."""

import copy
import shutil
from pathlib import Path

import onnxruntime
import pytest
import torch
from exported_support import assumptions, reloaded
from support import Spike, assert_equal, function, line_of, run_python
from torch import nn

import gradwright as gw

SAMPLES = Path(__file__).parents[2] / "stored" / "samples"


def loaded_from(model, x, path, **options):
    gw.save((gw.script if path.suffix == ".pt" else gw.export)(model, x, **options), path)
    return gw.load(path)


class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("potential", torch.zeros(2))
        self.register_buffer("total", torch.zeros(2))
        self.trace, self.steps = torch.ones(2), 0

    def forward(self, x):
        self.steps += 1
        self.total += x.detach()
        self.trace.mul_(0.5)
        self.potential, self.trace = self.potential * 0.9 + x, self.trace + x.detach()
        return Spike.apply(self.potential - 1) * self.steps + self.trace

    def reset(self):
        self.potential = torch.zeros(2)


def episodes(model):
    rest, start, seen = torch.zeros(2), torch.ones(2), []
    for _ in range(2):
        x = torch.tensor([0.6, 1.2], requires_grad=True)
        model.potential, model.trace, model.steps = rest, start, 0
        for _ in range(3):
            seen += [model(x), model.potential, model.total]
        seen.append(torch.autograd.grad(seen[-3].sum(), x))
    return seen, rest, start, int(model.steps), model.state_dict()


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_state_that_is_assigned_leaves_the_old_tensor_alone(suffix, tmp_path):
    path = tmp_path / f"model{suffix}"
    loaded, model = loaded_from(nn.Sequential(Neuron()), torch.randn(2), path), nn.Sequential(Neuron())
    for each in (loaded, model):
        each(torch.ones(2, requires_grad=True))
    assert_equal(copy.deepcopy(loaded)(torch.ones(2)), loaded(torch.ones(2)))
    with pytest.raises(gw.Unsupported, match=r"`0\.reset` can't be called"):
        [module.reset() for module in loaded.modules() if hasattr(module, "reset")]
    loaded, model = loaded_from(Neuron(), torch.randn(2), path), Neuron()
    assert_equal(episodes(loaded), episodes(model))
    gw.save(loaded, path)
    assert_equal(gw.load(path)(torch.ones(2)), model(torch.ones(2)))


def test_an_exported_program_overwrites_only_what_eager_overwrites():
    model = Neuron()
    gw.export(model, torch.randn(2)).module()(torch.ones(2))
    assert (model.potential.tolist(), model.total.tolist()) == ([0, 0], [1, 1])


def test_state_of_another_shape_raises(tmp_path):
    loaded = loaded_from(Neuron(), torch.randn(2), tmp_path / "model.pt2")
    loaded.potential = torch.zeros(3, 2)
    with pytest.raises(gw.Unsupported, match=r"`potential` is float32\[2\]"):
        loaded(torch.ones(2))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight, self.again = self.embedding.weight, self.head

    def forward(self, tokens):
        return self.again(Spike.apply(self.embedding(tokens)))


STEP = """
def step(model):
    model(torch.tensor([1, 2, 4])).square().sum().backward()
    for parameter in model.parameters():
        parameter.data.mul_(0.9).sub_(parameter.grad)
    return [name for name, _ in model.named_parameters()], sorted(model.state_dict().items())
"""


def test_a_tied_weight_is_one_parameter_under_any_loader(tmp_path):
    model, path, scope = Tied(), tmp_path / "model.pt2", {"torch": torch}
    exec(STEP, scope)
    loaded = loaded_from(model, torch.tensor([1, 2]), path)
    assert loaded.head.weight is loaded.embedding.weight and list(loaded.state_dict()) == list(model.state_dict())
    gw.save(loaded, path)
    code = f"import torch\n{STEP}\ntorch.save(step(torch.export.load('model.pt2').module()), 'seen')"
    run_python(code, cwd=tmp_path, without_gradwright=True)
    expected = scope["step"](model)
    assert_equal((torch.load(tmp_path / "seen"), scope["step"](loaded)), (expected, expected))


class Remembers(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.last, self.step = torch.zeros(0), step

    def forward(self, x):
        return Spike.apply(self.step(self, x))


def starts_anew(self, x):
    self.last = torch.zeros_like(self.last)
    if self.last.shape != x.shape:
        self.last = x.new_zeros(x.shape)
    self.last = self.last * 0.9 + x
    return self.last


def starts_anew_at_a_computed_shape(self, x):
    self.last, shape = torch.zeros_like(self.last), (x.size(0), 2)
    if not self.last.shape == shape:  # noqa: SIM201
        self.last = torch.zeros(shape)
    self.last = self.last + x[:, None] + len(list(self.parameters()))
    return self.last


def starts_anew_at_its_own_width(self, x):
    self.last = torch.zeros_like(self.last)
    if self.last.shape != x.shape:
        self.last = torch.zeros(x.size(0), 2)
    self.last = self.last + x[:, None]
    return self.last


def starts_anew_at_a_width_that_it_does_not_keep(self, x):
    self.last = torch.zeros_like(self.last)
    if self.last.shape != x.shape:
        self.last = torch.zeros(1)
    start, self.last = self.last, x[1:].detach()
    return (start + 1).sum() * x


def caches_the_first(self, x):
    if self.last.shape != x.shape:
        self.last = x.detach() * 2
    return self.last - x


def counts_in_its_shape(self, x):
    self.last = torch.zeros(self.last.size(0) + 1)
    return x if self.last.size(0) < 10 else -x


def keeps_the_last_batch_size(self, x):
    y = x if self.last.size(0) <= x.size(0) else -x
    self.last = x.detach()
    return y


@pytest.mark.parametrize("step", [starts_anew, starts_anew_at_a_computed_shape, starts_anew_at_its_own_width])
def test_state_that_cannot_matter_is_left_out(step, tmp_path):
    model = Remembers(step)
    # A model that goes over its members must take the file's own for granted.
    model.__class__ = type("Lists", (Remembers,), {"count": lambda self: len(list(self.buffers()))})
    loaded = loaded_from(model, torch.randn(3), tmp_path / "model.pt2")
    for x in (torch.randn(3), torch.randn(3), torch.randn(5)):
        assert_equal(loaded(x), model(x))
    assert "first one" not in assumptions(loaded) and not hasattr(loaded, "last")


@pytest.mark.parametrize(
    "step",
    [caches_the_first, counts_in_its_shape, keeps_the_last_batch_size, starts_anew_at_a_width_that_it_does_not_keep],
)
def test_state_whose_shape_can_matter_is_refused(step):
    with pytest.raises(gw.Unsupported, match=r"keeps `last` from call to call"):
        gw.export(Remembers(step), torch.randn(3))


class Constrained(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.weight, self.step = nn.Parameter(torch.tensor([-3.0, 0.5, 2.0])), step

    def forward(self, x):
        return self.step(self.weight, x)


def clamps_after_binarising(weight, x):
    y = Spike.apply(weight) * x
    weight.data.clamp_(-1, 1)
    return y


def clamps_after_a_rare_use(weight, x):
    y = torch.where(x > 1000, weight, x)
    weight.data.clamp_(-1, 1)
    return y


def grows_on_rare_inputs(weight, x):
    weight.data.add_((x.max() > 1000).float())
    return weight * x


def test_onnx_takes_a_write_that_provably_changes_no_later_call(tmp_path):
    model, x = Constrained(clamps_after_binarising), torch.randn(3)
    shipment = gw.ship(model, x, tmp_path / "model.onnx")
    assert not any("updated" in text for text in shipment.assumptions)
    assert_equal([gw.load(shipment.path)(x)] * 2, [model(x), model(x)])
    for step in (clamps_after_a_rare_use, grows_on_rare_inputs):
        with pytest.raises(gw.Unsupported, match="keeps `weight` from call to call"):
            gw.ship(Constrained(step), x, tmp_path / "model.onnx")


def integrates(x, potential):
    potential.mul_(0.9).add_(x)
    return Spike.apply(potential - 1)


def test_onnx_refuses_to_lose_a_write_to_an_input(tmp_path):
    with pytest.raises(gw.Unsupported, match="Return `potential` too") as caught:
        gw.ship(integrates, (torch.randn(2), torch.zeros(2)), tmp_path / "model.onnx")
    assert line_of(caught.value.findings[0]) == "potential.mul_(0.9).add_(x)"


def clamp_in_place(ctx, x):
    ctx.mark_dirty(x)
    return x.clamp_(max=1)


Clamp = function(clamp_in_place)


@pytest.mark.parametrize("returned", [lambda t: t, torch.clone, Clamp.apply], ids=["itself", "clone", "function"])
def test_an_overwritten_input_that_is_returned_is_overwritten_by_load(returned, tmp_path):
    def model(gain, x, potential):
        return integrates(x * gain, potential), returned(potential)

    path = gw.ship(model, (2.0, torch.randn(2), torch.zeros(2)), tmp_path / "model.onnx").path
    loaded, x, ours, eagers = gw.load(path), torch.tensor([0.2, 0.3]), torch.zeros(2), torch.zeros(2)
    for _ in range(3):
        assert_equal((loaded(x, potential=ours), ours), (model(2.0, x, eagers), eagers))
    assert [output.name for output in onnxruntime.InferenceSession(path).get_outputs()] == ["output0", "output1"]


class Saving(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("cache", torch.ones(3))

    def forward(self, x):
        return Spike.apply(self.layer(x)) * self.cache


class Renames(Saving):
    def state_dict(self, *args, **kwargs):
        entries = super().state_dict(*args, **kwargs)
        return {"w": entries["layer.weight"], "layer.bias": entries["layer.bias"]}

    def load_state_dict(self, entries):
        return self.layer.load_state_dict({"weight": entries["w"], "bias": entries["layer.bias"]})


class Transposes(Saving):
    def state_dict(self, *args, **kwargs):
        return {key: tensor.t() for key, tensor in super().state_dict(*args, **kwargs).items()}


class Recomputes(Saving):
    def _load_from_state_dict(self, entries, *args):
        entries["cache"] = entries["layer.bias"].abs()
        super()._load_from_state_dict(entries, *args)


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_a_classs_own_state_dict_is_followed_or_raises(suffix, tmp_path):
    model, x, path = Renames(), torch.randn(2, 3), tmp_path / f"model{suffix}"
    loaded, other = loaded_from(model, x, path), Renames()
    assert list(loaded.state_dict()) == ["w", "layer.bias"]
    loaded.load_state_dict(other.state_dict())
    assert_equal((loaded(x), dict(loaded.state_dict())), (other(x), other.state_dict()))
    with pytest.raises(gw.Unsupported, match=r"state_dict\(\) runs code of Transposes"):
        loaded_from(Transposes(), x, path).state_dict()
    loaded = loaded_from(Recomputes(), x, path)
    with pytest.raises(gw.Unsupported, match=r"load_state_dict\(\) runs code of Recomputes"):
        loaded.load_state_dict(loaded.state_dict())


class Calibrates(Saving):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.cache = self.cache + self.calls
        return super().forward(x)

    def _save_to_state_dict(self, *args):
        if self.calls:
            super()._save_to_state_dict(*args)


def test_keys_that_depend_on_a_counter_never_lose_a_tensor(tmp_path):
    model, x = Calibrates(), torch.randn(2, 3)
    loaded = loaded_from(model, x, tmp_path / "model.pt")
    for _ in range(2):
        assert_equal(
            (list(loaded.state_dict()), dict(loaded.state_dict())), (list(model.state_dict()), dict(model.state_dict()))
        )
        loaded.load_state_dict(loaded.state_dict())
        assert_equal(loaded(x), model(x))


def test_a_pt2_file_without_a_layout_guards_what_it_can(tmp_path):
    shutil.unpack_archive(SAMPLES / "portable-pt2-1.zip", tmp_path)
    loaded = gw.load(tmp_path / "model.pt2")
    with pytest.warns(UserWarning, match="setting `act` has no effect"):
        loaded.act = torch.tanh
    with pytest.raises(gw.Unsupported, match="`first` stays in the mode"):
        loaded.first.eval()
    expected = reloaded(torch.export.load(tmp_path / "model.pt2"))(torch.ones(2, 4))
    assert_equal(copy.deepcopy(loaded)(torch.ones(2, 4)), expected)
    loaded.second = nn.Identity()
    with pytest.raises(gw.Unsupported, match="`second` is the layer that was shipped"):
        loaded(torch.ones(2, 4))
