"""A C++ extension that only calls ATen is recorded through. One that reads memory or hides a backward is not."""

import subprocess
import sys

import pytest
import torch
from support import assert_equal
from torch import nn
from torch.utils.cpp_extension import load_inline

import gradwright as gw

SOURCE = """
#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>
using at::Tensor;
namespace autograd = torch::autograd;

std::vector<Tensor> gate(Tensor x, Tensor weight, double gain) {
  auto halves = at::mm(x, weight).chunk(2, 1);
  auto open = at::sigmoid(halves[0] * gain);
  return {open * halves[1], open};
}
std::vector<Tensor> gate_backward(Tensor grad, Tensor x, Tensor weight, Tensor open) {
  auto both = at::cat({grad / weight.size(1), grad * open}, 1);
  return {both.mm(weight.t()), x.t().mm(both)};
}
void halve(Tensor x) { x.mul_(0.5); }
Tensor by_size(Tensor x) { return x.sym_size(0) > 5 ? x * 2 : x * 3; }
Tensor peek(Tensor x) { return x * *static_cast<const float*>(x.const_data_ptr()); }
int64_t address(Tensor x) { return reinterpret_cast<int64_t>(x.const_data_ptr()); }
struct Reverse : autograd::Function<Reverse> {
  static Tensor forward(autograd::AutogradContext*, Tensor x) { return x * 1; }
  static autograd::variable_list backward(autograd::AutogradContext*, autograd::variable_list grads) {
    return {-grads[0]};
  }
};
Tensor reverse(Tensor x) { return Reverse::apply(x); }

PYBIND11_MODULE(gates, m) {
  m.def("gate", &gate).def("gate_backward", &gate_backward).def("halve", &halve).def("by_size", &by_size);
  m.def("peek", &peek).def("address", &address).def("reverse", &reverse);
}
"""
SERVE = """
import sys, torch
path, data = sys.argv[1:]
model = torch.jit.load(path) if path.endswith(".pt") else torch.export.load(path).module()
x, expected = torch.load(data)
torch.testing.assert_close((y := model(x), *torch.autograd.grad(y.sum(), [x, model.weight])), expected)
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gates(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("gates"))
    return load_inline("gates", SOURCE, build_directory=folder, no_implicit_headers=True)


def gated(gates):
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            y, opening = gates.gate(x, weight, 2.0)
            ctx.save_for_backward(x, weight, opening)
            return y

        @staticmethod
        def backward(ctx, grad):
            return tuple(gates.gate_backward(grad, *ctx.saved_tensors))

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 6))

        def forward(self, x):
            y = Gate.apply(x, self.weight) + 1
            gates.halve(y)
            return y

    return Gated()


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_the_file_has_the_extensions_gradient_and_does_not_need_it(gates, tmp_path, suffix):
    model, path = gated(gates), tmp_path / f"model{suffix}"
    gw.ship(model, (torch.randn(4, 4, requires_grad=True),), path)
    # A graph that asks about strides takes contiguous inputs only.
    x = (torch.randn(4, 9).t() if suffix == ".pt" else torch.randn(9, 4)).requires_grad_()
    expected = (y := model(x), *torch.autograd.grad(y.sum(), [x, model.weight]))
    torch.save((x, expected), tmp_path / "data")
    subprocess.run([sys.executable, "-c", SERVE, path, tmp_path / "data"], check=True)


def test_a_branch_on_a_size_is_guarded(gates):
    scripted = gw.script(lambda x: gates.by_size(x), (torch.ones(3),))
    assert_equal(scripted(torch.ones(5)), torch.full((5,), 3.0))
    with pytest.raises(torch.jit.Error):
        scripted(torch.ones(6))


@pytest.mark.parametrize("name", ["peek", "address", "reverse"])
def test_other_code_is_refused(gates, name):
    function = getattr(gates, name)
    with pytest.raises(gw.Unsupported, match=rf"{name}\(\) takes a tensor's data"):
        gw.script(lambda x: function(x), (torch.ones(3, requires_grad=True),))
