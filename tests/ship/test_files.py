"""Shipped files, in fresh processes."""

import collections
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from support import Clip, Net, Spike, assert_equal, assert_matches, rand, run_python

import gradwright as gw
from gradwright._ship.verify.oracle import Oracle

SAMPLES = Path(__file__).parents[1] / "stored" / "samples"
STOCK_LOAD = """
    import json, os, sys, torch
    path = sys.argv[1]
    if os.path.exists(path + ".ops"):
        for name in json.load(open(path + ".ops/manifest.json"))["libraries"]:
            torch.ops.load_library(os.path.join(path + ".ops", name))
    x = torch.linspace(-1, 1, 20).view(5, 4).requires_grad_()
    torch.jit.load(path)(x).square().sum().backward()
    print(json.dumps(x.grad.tolist()))
"""
GW_LOAD = """
    import json, sys, torch, gradwright as gw
    x = torch.linspace(-1, 1, 20).view(5, 4).requires_grad_()
    gw.load(sys.argv[1])(x).square().sum().backward()
    print(json.dumps(x.grad.tolist()))
"""


def eager_gradient(model):
    x = torch.linspace(-1, 1, 20).view(5, 4).requires_grad_()
    return torch.autograd.grad(model(x).square().sum(), x)[0]


def tensor(text):
    return torch.tensor(json.loads(text))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = Net(), tmp_path_factory.mktemp("shipped")
    gw.ship(model, rand(2, 4), folder / "model.pt", backend="native")
    return model, folder


@pytest.fixture
def native(original, tmp_path):
    """A model, and a copy of its native file."""
    model, folder = original
    return model, shutil.copytree(folder, tmp_path / "copy") / "model.pt"


@pytest.mark.parametrize(("fn", "backend"), [(Spike, "portable"), (Clip, "native")])
def test_a_moved_file_needs_only_torch(tmp_path, fn, backend):
    model, folder = Net(fn), tmp_path / 'it\'s "here" é'
    folder.mkdir()
    shipment = gw.ship(model, rand(2, 4), folder / "a model.pt")
    assert shipment.path == folder / "a model.pt"
    assert [(f.name, f.backend) for f in shipment.functions] == [(fn.__name__, backend)]
    assert shipment.verified.devices == ("cpu",) and "other sizes: [3, 4]" in shipment.verified.matched
    assert sorted(os.listdir(folder)) == ["a model.pt", "a model.pt.ops"][: 1 + (backend == "native")]
    moved = folder.rename(tmp_path / "moved") / "a model.pt"
    assert_equal(tensor(run_python(STOCK_LOAD, moved, without_gradwright=True)), eager_gradient(model))


@pytest.mark.parametrize("backend", ["portable", pytest.param("native", marks=pytest.mark.slow)])
def test_resuming_equals_an_uninterrupted_run(tmp_path, backend):
    steps = """
    import torch
    def train(model, first, last):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(first, last):
            torch.manual_seed(step)
            optimizer.zero_grad()
            model(torch.randn(6, 4)).square().mean().backward()
            optimizer.step()
    """
    resume = """
    import sys, gradwright as gw
    model = gw.load(sys.argv[1])
    train(model, int(sys.argv[3]), int(sys.argv[4]))
    gw.save(model, sys.argv[2])
    """
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.2), Net())
    gw.ship(model, rand(3, 4), tmp_path / "0.pt", backend=backend)
    run_python(steps + resume, tmp_path / "0.pt", tmp_path / "1.pt", 0, 4)
    shutil.rmtree(tmp_path / "0.pt.ops", ignore_errors=True)
    run_python(steps + resume, tmp_path / "1.pt", tmp_path / "1.pt", 4, 8)
    scope = {}
    exec(steps.replace("\n    ", "\n"), scope)
    scope["train"](model, 0, 8)
    assert_equal(dict(gw.load(tmp_path / "1.pt").state_dict()), dict(model.state_dict()))


def test_a_missing_folder_is_named(native):
    _, path = native
    shutil.rmtree(f"{path}.ops")
    with pytest.raises(gw.GradwrightError, match=r"model\.pt\.ops is missing"):
        gw.load(path)


def test_another_models_folder_is_named(native):
    _, path = native
    gw.save(gw.script(Net(Clip), rand(2, 4)), path.with_name("other.pt"))
    path.with_name("other.pt").replace(path)
    with pytest.raises(gw.GradwrightError, match=r"model\.pt\.ops doesn't have gradwright::Clip"):
        gw.load(path)


@pytest.mark.parametrize("damage", ["another torch", "truncated library"])
def test_libraries_that_do_not_fit_are_rebuilt(native, damage):
    model, path = native
    manifest_path = Path(f"{path}.ops/manifest.json")
    manifest = json.loads(manifest_path.read_text())
    (manifest_path.parent / manifest["libraries"][-1]).write_bytes(b"\x7fELF")
    if damage == "another torch":
        manifest["operators"][0]["built_for"] = "torch 1.0"
        manifest_path.write_text(json.dumps(manifest))
    assert_equal(tensor(run_python(GW_LOAD, path)), eager_gradient(model))


def test_loading_needs_no_compiler_and_no_cache(native, tmp_path):
    model, path = native
    env = {**os.environ, "CXX": "none", "GRADWRIGHT_CACHE_DIR": str(tmp_path / "empty")}
    assert_equal(tensor(run_python(GW_LOAD, path, env=env)), eager_gradient(model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:50], "can't read"),
        (lambda text: "[]", "can't read"),
        (lambda text: text.replace('"format": 1', '"format": 99'), "Upgrade"),
        (lambda text: text.replace('"library": "', '"library": "../'), "outside the folder"),
    ],
)
def test_a_bad_manifest(native, change, message):
    _, path = native
    manifest = Path(f"{path}.ops/manifest.json")
    manifest.write_text(change(manifest.read_text()))
    with pytest.raises(gw.GradwrightError, match=message):
        gw.load(path)


def test_a_bad_model_file(native):
    _, path = native
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(gw.GradwrightError, match="is damaged"):
        gw.load(path)
    with pytest.raises(gw.GradwrightError, match="can't read"):
        gw.load(path.with_name("nothing.pt"))


def test_a_failed_verification_leaves_the_old_file(native, monkeypatch):
    _, path = native
    before = contents(path.parent)

    def wrong_weights(self, staged, libraries):
        loaded = gw.load(staged)
        loaded.first.weight.data += 1
        gw.save(loaded, staged)
        return verify(self, staged)

    verify = Oracle.verify_fresh
    monkeypatch.setattr(Oracle, "verify_fresh", wrong_weights)
    with pytest.raises(gw.Mismatch, match="differs from eager"):
        gw.ship(Net(Clip), rand(2, 4), path)
    assert contents(path.parent) == before


def test_the_pair_on_disk_loads_wherever_a_save_is_cut_off(native, monkeypatch):
    old, path = native
    new = Net(Clip)
    scripted, replace, seen = gw.script(new, rand(2, 4)), os.replace, set()

    def checked_replace(source, target):
        replace(source, target)
        gradient = eager_gradient(gw.load(path))
        (which,) = [m for m in (old, new) if torch.allclose(gradient, eager_gradient(m), atol=1e-6)]
        seen.add(which)

    monkeypatch.setattr(os, "replace", checked_replace)
    gw.save(scripted, path)
    assert seen == {old, new}
    assert not list(path.parent.rglob("*Spike*"))


def test_portable_over_native_removes_only_our_files(native):
    model, path = native
    notes = Path(f"{path}.ops/notes.txt")
    notes.write_text("mine")
    gw.save(gw.script(model, rand(2, 4)), path)
    assert list(notes.parent.iterdir()) == [notes]
    assert_matches(gw.load(path), model, rand(3, 4))


def test_several_models_in_one_process(native, tmp_path):
    _, path = native
    gw.save(gw.script(Net(Clip), rand(2, 4)), tmp_path / "clip.pt")
    gw.save(gw.load(path), tmp_path / "again.pt")
    code = """
    import json, sys, torch
    for path in sys.argv[1:]:
        for name in json.load(open(path + ".ops/manifest.json"))["libraries"]:
            torch.ops.load_library(path + ".ops/" + name)
    print(*(torch.jit.load(path)(torch.ones(1, 4)).size(1) for path in sys.argv[1:]))
    """
    assert run_python(code, path, tmp_path / "clip.pt", tmp_path / "again.pt").split() == ["3"] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "model.txt"}, "End the name in .pt"),
        ({"path": "model.onnx", "order": 2}, "has no autograd"),
        ({"path": "missing/model.pt"}, "there is no folder"),
        ({"backend": "fast"}, "no back end 'fast'"),
        ({"order": -1}, "`order` is -1"),
        ({"vjp": True}, "vjp"),
        ({"inputs": [torch.ones(2, 4)]}, "a list of such tuples"),
        ({"inputs": (object(),)}, "an input is a object"),
        ({"model": Net}, "the class Net"),
    ],
)
def test_wrong_arguments(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gw.GradwrightError, match=message):
        gw.ship(**{"model": Net(), "inputs": rand(2, 4), "path": "model.pt", **arguments})
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["portable-1.zip", "native-1.zip", "portable-pt2-1.zip", "native-pt2-1.zip"])
def test_files_of_earlier_formats_still_open(name, tmp_path):
    """Each sample is `Net()` after `torch.manual_seed(0)`. The native ones have their sources, and no binaries."""
    shutil.unpack_archive(SAMPLES / name, tmp_path)
    path = tmp_path / ("model.pt2" if "pt2" in name else "model.pt")
    torch.manual_seed(0)
    expected = eager_gradient(Net())
    assert_equal(tensor(run_python(GW_LOAD, path)), expected)
    described = run_python("import sys, gradwright._cli as cli; cli.main(['inspect', sys.argv[1]])", path)
    assert f"Spike: {name.partition('-')[0]}" in described


@pytest.mark.parametrize("suffix", [".pt", ".pt2", ".onnx"])
def test_an_ordered_dict_is_an_input_like_a_dict(suffix, tmp_path):
    def model(features):
        _, first = features.copy().popitem(last=False)
        return Spike.apply(first) - features["fine"].sum()

    def features(size):
        return collections.OrderedDict(coarse=rand(size), fine=rand(size + 1))

    gw.ship(model, (features(3),), tmp_path / f"model{suffix}")
    loaded, given = gw.load(tmp_path / f"model{suffix}"), features(5)
    assert_equal(loaded(*given.values()) if suffix == ".onnx" else loaded(given), model(given))


def test_the_reason_of_each_failed_attempt_is_logged(caplog):
    with caplog.at_level("INFO", "gradwright"):
        gw.script(lambda x: Spike.apply(x), rand(3))
    (reason,) = [record.getMessage() for record in caplog.records if record.name == "gradwright"]
    assert reason.startswith("Converting (scripted) failed") and "TorchScript can't express this model" in reason
