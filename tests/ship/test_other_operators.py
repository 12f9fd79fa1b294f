"""Operators outside ATen: the user's own in Python and C++, PyTorch's quantised ones, and plug-ins for ONNX."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from exported_support import exported
from support import Spike, assert_equal, assert_matches, rand, run_python
from torch import nn
from torch.utils.cpp_extension import load_inline

import gradwright as gw

LIBRARY = torch.library.Library("gradwright_tests", "FRAGMENT")
LIBRARY.define("blend(Tensor x, float weight=0.25) -> Tensor")
LIBRARY.impl("blend", lambda x, weight=0.25: Spike.apply(x) * weight + x, "CompositeImplicitAutograd")


@torch.library.custom_op("gradwright_tests::floor", mutates_args=())
def floor(x: torch.Tensor) -> torch.Tensor:
    return x.floor()


floor.register_autograd(lambda ctx, grad: grad * 0.5)


def registered(x):
    return torch.ops.gradwright_tests.blend(floor(x * 3)) + torch.ops.gradwright_tests.blend(x, 2.0)


@pytest.mark.parametrize("convert", [gw.script, exported])
def test_operators_with_python_kernels_are_recorded_through(convert):
    assert_matches(convert(registered, rand(3)), registered, rand(2))


def test_their_file_needs_no_registration(tmp_path):
    gw.ship(registered, rand(3), tmp_path / "model.pt")
    code = """
        import torch
        x = torch.tensor([2.5], requires_grad=True)
        torch.jit.load("model.pt")(x).backward()
        print(x.grad)
    """
    assert run_python(code, cwd=tmp_path, without_gradwright=True) == "tensor([2.5000])\n"


KERNEL = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>
void scaled(at::Tensor x, double factor, at::Tensor out) {
  for (int64_t i = 0; i < out.numel(); ++i) out.data_ptr<float>()[i] = x.data_ptr<float>()[i] * factor;
}
TORCH_LIBRARY(lattice, m) { m.def("scaled", scaled); }
"""


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.zeros_like(x)
        torch.ops.lattice.scaled(x, 2.0, out)
        return out + 1

    @staticmethod
    def backward(ctx, grad):
        out = torch.zeros_like(grad)
        torch.ops.lattice.scaled(grad.contiguous(), -3.0, out)
        return out * 2


@pytest.mark.slow
def test_a_compiled_operator_that_fills_an_argument_stays_a_call(tmp_path):
    options = {"no_implicit_headers": True, "is_python_module": False, "extra_cflags": ["-O0"]}
    load_inline("lattice", KERNEL, build_directory=str(tmp_path), **options)
    shipment = gw.ship(lambda x: Scaled.apply(x), rand(3), tmp_path / "model.pt")
    assert "lattice.so is loaded before the file, for lattice::scaled" in shipment.assumptions
    code = """
        import torch, gradwright as gw
        torch.ops.load_library("./lattice.so")
        x = torch.ones(2, requires_grad=True)
        y = gw.load("model.pt")(x)
        y.sum().backward()
        print(y.tolist(), x.grad.tolist())
    """
    assert run_python(code, cwd=tmp_path) == "[3.0, 3.0] [-6.0, -6.0]\n"


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 3)

    def forward(self, x, **unused):
        return Spike.apply(self.mix(x)) + self.mix(x)


def test_packed_int8_weights_go_into_a_pt_file(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, x = torch.ao.quantization.quantize_dynamic(Encoder().eval(), {nn.Linear}), torch.randn(5, 4)
    gw.ship(model, torch.randn(2, 4), tmp_path / "model.pt")
    assert_equal(torch.jit.load(tmp_path / "model.pt")(x), model(x))
    with pytest.raises(gw.Unsupported):
        gw.export(model, x)


class Rolled(torch.autograd.Function):
    @staticmethod
    def symbolic(g, x, steps):
        return g.op("plugins::Roll", x, steps_i=steps)

    @staticmethod
    def forward(ctx, x, steps):
        return torch.from_numpy(np.roll(x.detach().numpy(), steps, 1))


class Detector(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return Rolled.apply(Rolled.apply(hidden, 1).relu(), 2) + hidden


def test_a_kernel_with_a_symbolic_becomes_its_plugin_node(tmp_path):
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class Roll(OpRun):
        op_domain = "plugins"

        def _run(self, x, steps):
            return (np.roll(x, steps, 1),)

    model, x = Detector(4, 5), torch.randn(3, 4)
    shipment = gw.ship(model, torch.randn(2, 4), tmp_path / "model.onnx")
    assert "plugins::Roll. That node was NOT verified" in str(shipment)
    proto = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(proto)
    assert [node.op_type for node in proto.graph.node if node.domain] == ["Roll", "Roll"]
    (output,) = ReferenceEvaluator(proto, new_ops=[Roll]).run(None, {"x": x.numpy()})
    assert_equal(torch.from_numpy(output), model(x))


def test_the_graph_around_a_plugin_is_really_compared(tmp_path, monkeypatch):
    from gradwright._formats.onnx import plugins

    start = plugins.InPieces.__init__

    def with_a_fault(self, model):
        model.weights = {name: tensor + 1 for name, tensor in model.weights.items()}
        start(self, model)

    monkeypatch.setattr(plugins.InPieces, "__init__", with_a_fault)
    with pytest.raises(gw.Mismatch):
        gw.ship(Detector(4, 5), torch.randn(2, 4), tmp_path / "model.onnx")


def test_a_kernel_gets_a_float_where_its_schema_has_one():
    def model(x):
        return torch.ops.gradwright_tests.blend(x, 2)

    assert_equal(gw.script(model, rand(3))(torch.arange(3)), model(torch.arange(3)))
