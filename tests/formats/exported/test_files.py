"""`.pt2` files: shipping, loading, training and saving again."""

import inspect
import zipfile
from pathlib import Path

import package_models
import pytest
import torch
from exported_support import assert_exports, assumptions, reloaded
from support import Clip, Net, Spike, assert_equal, observe, rand, run_python
from torch import nn

import gradwright as gw
from gradwright._ship.inspect import describe_file


def train(model, batches):
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.002), []
    for x in batches:
        outputs = model(x)
        loss = sum((part - 0.5).square().mean() for part in outputs)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return losses


def trained_elsewhere(path, batches):
    """In a process without gradwright, or the packages that the model came from."""
    torch.save(batches, path.with_name("batches"))
    code = f"""import glob, json, sys, torch\n{inspect.getsource(train)}
sys.modules["snntorch"] = sys.modules["brevitas"] = None
for manifest in glob.glob("*.ops/manifest.json"):
    for name in json.load(open(manifest))["libraries"]:
        torch.ops.load_library("{path.name}.ops/" + name)
torch.save(train(torch.export.load("{path.name}").module(), torch.load("batches")), "losses")"""
    run_python(code, cwd=path.parent, without_gradwright=True)
    return torch.load(path.with_name("losses"))


def tied():
    model = nn.Sequential(Net(Spike), nn.Linear(3, 4), Net(Clip))
    model[2].first.weight = model[0].first.weight
    model[1].bias.requires_grad_(False)
    return model, (torch.randn(3, 4),)


@pytest.mark.parametrize(
    "build", [tied, package_models.leaky_sequence, pytest.param(package_models.quantised, marks=pytest.mark.slow)]
)
def test_a_loaded_file_trains_to_eager_s_losses(build, tmp_path):
    model, (x,) = build()
    gw.ship(model, x, tmp_path / "model.pt2")
    batch = 1 if build is package_models.leaky_sequence else 0
    batches = [torch.randn(*x.shape[:batch], size, *x.shape[batch + 1 :]) * 3 for size in (4, 4, 7, 1, 4, 2)]
    assert_equal(trained_elsewhere(tmp_path / "model.pt2", batches), train(model, batches))


def test_load_train_save_and_inspect(tmp_path):
    model, (x,) = tied()
    gw.save(gw.export(model, x), tmp_path / "first.pt2")
    loaded = gw.load(tmp_path / "first.pt2", device="cpu")
    assert list(loaded.state_dict()) == list(model.state_dict())
    flags = [[(name, p.requires_grad) for name, p in each.named_parameters()] for each in (loaded, model)]
    assert flags[0] == flags[1]
    assert_equal(train(loaded, [x] * 2), train(model, [x] * 2))
    gw.save(loaded, tmp_path / "second.pt2")
    assert_equal(observe(gw.load(tmp_path / "second.pt2"), (x,)), observe(model, (x,)))
    text = "\n".join(describe_file(tmp_path / "second.pt2"))
    for part in ("torch.export", "`input` is float32[n1, 4]", "Spike: portable", "Clip: native", "gradwright::Clip_"):
        assert part in text
    with pytest.raises(gw.Unsupported, match=r"End the name in \.pt2"):
        gw.save(loaded, tmp_path / "third.pt")
    with pytest.raises(NotImplementedError):
        loaded.eval()


def test_the_file_holds_neither_the_example_nor_a_path(tmp_path):
    gw.save(gw.export(Net(), torch.full((2, 4), 1234.5)), tmp_path / "model.pt2")
    assert not torch.export.load(tmp_path / "model.pt2").example_inputs[0][0].any()
    with zipfile.ZipFile(tmp_path / "model.pt2") as archive:
        texts = [archive.read(name) for name in archive.namelist()]
    for folder in (Path(gw.__file__).parent, Path(__file__).parents[2], Path(torch.__file__).parent):
        assert not any(str(folder).encode() in text for text in texts)


def test_structures_keywords_and_given_dynamic_shapes():
    def model(pair, count, *, gain=1.0, mode="plain"):
        total = Spike.apply(pair[0]) + pair[1]["b"] * gain + count
        return {"total": total, "rows": total.size(0), "peak": total.max().item(), "parts": [total * 2, None]}

    program = gw.export(model, ((rand(3), {"b": rand(3)}), 2), kwargs={"gain": 2.0, "mode": "plain"})
    args, kwargs = ((rand(5), {"b": rand(5)}), 7), {"gain": 2.0, "mode": "plain"}
    assert_equal(observe(reloaded(program), args, kwargs=kwargs), observe(model, args, kwargs=kwargs))
    assert "`gain` is 2.0" in assumptions(program)
    with pytest.raises(AssertionError, match="gain"):
        reloaded(program)(*args, gain=3.0, mode="plain")
    shapes = {"x": {0: torch.export.Dim("batch", max=8)}}
    program = assert_exports(Net(), (rand(3, 4),), (rand(8, 4),), dynamic_shapes=shapes)
    with pytest.raises(AssertionError, match="Guard failed"):
        reloaded(program)(rand(9, 4))


def test_nothing_of_torchscript_is_used(tmp_path):
    code = """
    import sys, torch, gradwright as gw
    class Sign(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sign())
        backward = staticmethod(lambda ctx, grad: grad)
    def forbidden(*args, **kwargs):
        raise SystemExit("torch.jit was used")
    torch.jit.trace = torch.jit.save = torch.jit.load = forbidden
    gw.save(gw.export(lambda x: Sign.apply(x), torch.ones(2, 4)), "model.pt2")
    gw.load("model.pt2")(torch.ones(3, 4))
    print([name for name in sys.modules if name.startswith("gradwright") and "script" in name])
    """
    assert run_python(code, cwd=tmp_path) == "[]\n"
