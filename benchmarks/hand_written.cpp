// The spike of spike.py as the PyTorch tutorial would have you write it: a C++ Function over ATen.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Spike : torch::autograd::Function<Spike> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x) {
    ctx->save_for_backward({x});
    return (x > 0).to(x.scalar_type());
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    at::Tensor x = ctx->get_saved_variables()[0];
    return {grads[0] * 0.3 * at::rsub(x.abs(), 1).clamp_min(0)};
  }
};

TORCH_LIBRARY(hand_written, library) {
  library.def("spike", [](const at::Tensor& x) { return Spike::apply(x); });
}
