"""`gw.load` and `inspect` refuse the same damaged files, and every wrong argument gets our error."""

import shutil
import zipfile
from pathlib import Path

import onnx
import pytest
import torch
from support import Clip, Net, rand

import gradwright as gw
from gradwright._backends.native.libraries import loading
from gradwright._cli import main
from gradwright._formats.onnx import files


def assert_both_refuse(path, message, capsys):
    with pytest.raises(gw.GradwrightError, match=message):
        gw.load(path)
    assert main(["inspect", str(path)]) == 1 and "error[GW11" in capsys.readouterr().err


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, model, x = tmp_path_factory.mktemp("shipped"), torch.nn.Linear(40, 30), torch.randn(2, 40)
    gw.save(gw.script(Net(Clip), rand(2, 4)), folder / "model.pt")
    gw.save(gw.export(model, x), folder / "model.pt2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "INLINE_BYTES", 2000)
        gw.ship(model, x, folder / "model.onnx")
    return folder, x, model(x)


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "copy")


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)


def test_a_flipped_bit_anywhere_in_an_onnx_file_is_refused_or_harmless(originals, folder):
    path, (_, x, expected), refused = folder / "model.onnx", originals, 0
    positions = range(0, path.stat().st_size, 3)
    for position in positions:
        flip(path, position)
        try:
            torch.testing.assert_close(gw.load(path)(x), expected)
        except gw.GradwrightError:
            refused += 1
        flip(path, position)
    # Only damage to the name of the checksum gets by.
    assert refused >= len(positions) - 7


@pytest.mark.parametrize("damage", [lambda path: flip(path, 100), lambda path: path.write_bytes(b""), Path.unlink])
def test_damaged_weights_beside_an_onnx_file(folder, damage, capsys):
    damage(*folder.glob("*.data"))
    assert_both_refuse(folder / "model.onnx", "the weights in", capsys)


def test_an_edited_onnx_file_loads_once_its_checksum_is_deleted(originals, folder, capsys):
    path, (_, x, expected) = folder / "model.onnx", originals
    onnx.save(onnx.load(path, load_external_data=False), path)
    torch.testing.assert_close(gw.load(path)(x), expected)
    model = onnx.load(path)
    model.doc_string = "edited"
    onnx.save(model, path)
    assert_both_refuse(path, "delete the entry gradwright.sha256", capsys)
    model.metadata_props.remove(next(entry for entry in model.metadata_props if entry.key == "gradwright.sha256"))
    onnx.save(model, path)
    torch.testing.assert_close(gw.load(path)(x), expected)
    assert main(["inspect", str(path)]) == 0
    model.graph.node[-1].domain = "acme"
    model.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    onnx.save(model, path)
    assert_both_refuse(path, "can't load", capsys)


@pytest.mark.parametrize("pattern", ["Clip*.cpp", "*/gradwright.h", "libClip*.so", "*runtime*.so", "manifest.json"])
def test_a_file_that_is_missing_from_the_folder(folder, pattern, capsys, monkeypatch):
    monkeypatch.setattr(loading, "_loaded", {})
    monkeypatch.setenv("CXX", "none")
    monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(folder / "empty"))
    (file,) = (folder / "model.pt.ops").glob(pattern)
    file.unlink()
    assert_both_refuse(folder / "model.pt", file.name, capsys)


def test_inspect_passes_a_library_that_load_would_build_again_and_says_so(folder, capsys):
    next(folder.glob("*.ops/libClip*.so")).unlink()
    assert main(["inspect", str(folder / "model.pt")]) == 0 and "building it again" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "member"), [("model.pt", "/data/1"), ("model.pt2", "/weight_0")])
def test_a_member_that_is_missing_from_an_archive(originals, folder, name, member, capsys):
    with zipfile.ZipFile(originals[0] / name) as whole, zipfile.ZipFile(folder / name, "w") as part:
        for each in [each for each in whole.namelist() if not each.endswith(member)]:
            part.writestr(each, whole.read(each))
    assert_both_refuse(folder / name, "it lacks", capsys)


def never_run(x):
    pytest.fail("the model has run")


WRONG_CALLS = {
    "gw.script(never_run, x, kwargs=[1])": "`kwargs` is a list",
    "gw.script(never_run, x, kwargs={1: x})": "a key that is no name",
    "gw.script(never_run, x, backend=['native'])": "`backend` is a list",
    "gw.export(never_run, x, state=3)": "`state` is 3",
    "gw.export(never_run, x, vjp='no')": "`vjp` is a str",
    "gw.export(never_run, x, dynamic_shapes=True)": "`dynamic_shapes` is a bool",
    "gw.export(torch.relu, x)": "parameters of relu",
    "gw.script(gw.load('model.pt2'), x)": "module of an exported program",
    "gw.script(never_run, x.to('meta'))": "an input is on the meta device",
    "gw.export(Net().to('meta'), x)": "`first.weight` is on the meta device",
    "gw.ship(never_run, x, 'm' * 300 + '.pt')": "too long",
    "gw.ship(never_run, x, 'a\\0.pt')": "null character",
    "gw.ship(never_run, x, 'model.pt/model.pt')": "there is no folder",
    "gw.load('m' * 300 + '.onnx')": "too long",
    "gw.load('\\ud800.pt')": "can't name a file",
    "gw.load('model.onnx', 'tpu:x')": "`device` is 'tpu:x'",
    "gw.load('model.pt', 1.5)": "`device` is 1.5",
    "gw.save(None, 'other.pt')": "not a NoneType",
}


@pytest.mark.parametrize("call", WRONG_CALLS)
def test_a_wrong_argument_is_named(originals, call, monkeypatch):
    monkeypatch.chdir(originals[0])
    with pytest.raises(gw.GradwrightError, match=WRONG_CALLS[call]):
        eval(call, globals(), {"x": torch.ones(2, 4)})


@pytest.mark.parametrize("option", [["--order", "-1"], ["--backend", "fast"], ["--state", "a", "--state", "a"]])
def test_the_command_checks_its_options_before_it_imports_the_model(option, tmp_path, capsys):
    assert main(["ship", "absent.py:build", str(tmp_path / "model.pt2"), *option]) == 2
    assert "absent.py" not in capsys.readouterr().err
