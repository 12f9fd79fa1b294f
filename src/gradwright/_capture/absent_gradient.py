"""Finds the Functions whose backward makes a gradient out of none.

After `set_materialize_grads(False)`, backward gets None if the layer after it gave none. For a single output, backward
is recorded with a gradient, and generated code answers None with None.
"""

from typing import Any

import torch

from .._objects.state import neutral_context, preserved
from .._objects.trees import tensors_in
from .._torch_private.apply import intercept_apply, stock_apply
from .._torch_private.modes import pack_hook
from .function import Captured
from .function_recording import Request
from .signature import can_require_grad, example_copy, fill


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> None:
        return None


def answers_absent_gradient(request: Request, captured: Captured) -> bool:
    """Whether the Function has a gradient in a case where its recording has none."""
    if all(program.materialize_grads or sum(program.differentiable) != 1 for program in captured.programs):
        return False
    hooked = pack_hook() is not None
    with neutral_context(own_hooks=hooked), intercept_apply(None), preserved(captured.lifted):
        values, sources = list(request.examples), []
        for index, value in enumerate(values):
            if isinstance(value, torch.Tensor):
                leaf = example_copy(value, index in request.tracked and can_require_grad(value))
                values[index] = leaf.clone()
                if leaf.requires_grad:
                    sources.append(leaf)
        try:
            outputs = tensors_in(stock_apply(request.function)(*fill(request.template, values)))
            ends = [stock_apply(_NoGradient)(output) for output in outputs if output.requires_grad]
            return any(grad is not None for grad in torch.autograd.grad(ends, sources, allow_unused=True))
        except Exception:
            # Most such Functions expect a gradient, and raise.
            return False
