"""The file itself: loading, inspecting, its weights, and a kernel in place of a node."""

import sys
from pathlib import Path

import onnx
import pytest
import torch
from onnx_support import assert_like_eager, runner
from support import Net, rand, run_python

import gradwright as gw
from gradwright._formats.onnx import files
from gradwright._ship.inspect import describe_file
from gradwright._ship.verify.oracle import Oracle

ROOT = Path(__file__).parents[3]
SAMPLE = ROOT / "tests/stored/samples/onnx-1.onnx"


def test_a_file_runs_with_nothing_but_onnx_runtime(tmp_path, capfd):
    model, path, x = Net(), tmp_path / "net.onnx", torch.randn(2, 4)
    random = torch.get_rng_state()
    shipment = gw.ship(model, torch.ones(5, 4, requires_grad=True), path, vjp=True)
    assert torch.equal(random, torch.get_rng_state()) and capfd.readouterr() == ("", "")
    assert shipment.signature == "(x, cotangent0) -> (output, grad_x)"
    assert str(ROOT).encode() not in path.read_bytes() and str(tmp_path).encode() not in path.read_bytes()
    code = f"""
        import sys, numpy, onnxruntime
        feeds = {{"x": numpy.float32({x.tolist()}), "cotangent0": numpy.ones((2, 3), "float32")}}
        print(*onnxruntime.InferenceSession(sys.argv[1]).run(["grad_x"], feeds)[0].flat)
    """
    found = torch.tensor([float(word) for word in run_python(code, path, without_gradwright=True).split()])
    torch.testing.assert_close(found, torch.autograd.grad(model(x.requires_grad_()).sum(), x)[0].flatten())


def test_the_stored_sample_still_opens():
    """It holds `Scale.apply(x, 0.1) + bias`, with a bias of (1, 2) and a backward that negates."""
    load = gw.load(SAMPLE)
    output, grad = load(torch.tensor([[10.0, 20.0]]), cotangent0=torch.tensor([[1.0, 3.0]]))
    assert (output.tolist(), grad.tolist()) == ([[2, 4]], [[-1, -3]])
    with pytest.raises(TypeError, match=r"takes the tensors \(x, cotangent0\)"):
        load(torch.ones(1, 2))
    with pytest.raises(RuntimeError, match="assuming that cotangent0"):
        load(torch.ones(1, 2), torch.ones(3, 2))


def test_inspect_prints_signatures_and_runs_nothing():
    code = """
        import sys
        sys.modules["torch"] = sys.modules["onnxruntime"] = None
        from gradwright._cli import main
        sys.argv[1:] = ["inspect", sys.argv[1]]
        main()
    """
    text = run_python(code, SAMPLE)
    assert "gradwright::Scale(x: float32, factor=0.1) -> (output: float32)" in text
    assert "(x, cotangent0) -> (output, grad_x)" in text and "Scale: portable" in text


def test_damaged_and_newer_files(tmp_path):
    path, model = tmp_path / "model.onnx", onnx.load(SAMPLE)
    for data in (b"", SAMPLE.read_bytes()[:300]):
        path.write_bytes(data)
        with pytest.raises(gw.GradwrightError, match="damaged"):
            list(describe_file(path))
        with pytest.raises(gw.GradwrightError, match="can't load"):
            gw.load(path)
    onnx.helper.set_model_props(model, {"gradwright.json": '{"format": 2}'})
    onnx.save(model, path)
    with pytest.raises(gw.GradwrightError, match="newer"):
        list(describe_file(path))


def test_large_weights_go_beside_the_file(ship, tmp_path, monkeypatch):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(40, 30), torch.nn.Linear(30, 20))

    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def fail(self, path, libraries):
        raise gw.Mismatch()

    monkeypatch.setattr(files, "INLINE_BYTES", 2000)
    for model in (build(), build()):
        path = ship(model, rand(2, 40)).path
        (weights,) = contents().keys() - {path.name}
        assert f"Keep the file {weights} beside it." in describe_file(path) and path.stat().st_size < 4800
        assert_like_eager(runner(path), model, rand(3, 40))
    before = contents()
    with monkeypatch.context() as patch, pytest.raises(gw.Mismatch):
        patch.setattr(Oracle, "verify_fresh", fail)
        ship(build(), rand(2, 40))
    assert contents() == before
    monkeypatch.setattr(files, "INLINE_BYTES", 10**6)
    ship(build(), rand(2, 40))
    assert list(contents()) == ["model.onnx"]


def test_inputs_keep_clear_of_other_names(ship):
    class Clash(torch.nn.Linear):
        def forward(self, weight, output, scale):
            return weight, {"sum": (super().forward(output) + weight) * scale}, weight

    model = Clash(3, 3)
    shipment = ship(model, (torch.randn(3), torch.randn(3), 2.5))
    assert shipment.signature == "(weight, output) -> (output0, output1, output2)"
    assert_like_eager(runner(shipment.path), lambda a, b: model(a, b, 2.5), torch.randn(3), torch.randn(3))


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(gw.GradwrightError, match=r'pip install "gradwright\[onnx\]"'):
        gw.ship(lambda x: pytest.fail("the model has run"), torch.ones(2), tmp_path / "model.onnx")


def test_a_custom_kernel_replaces_the_node(tmp_path):
    code = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    assert run_python(code, ROOT / "examples/onnx_kernel/replace.py", tmp_path / "spiking.onnx").splitlines() == [
        "body: equal to eager, and the kernel's calls are []",
        "kernel: equal to eager, and the kernel's calls are [((7, 8), 0.25)]",
    ]
