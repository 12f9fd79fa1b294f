"""Interpolation as one operator of our own, in the exported graph.

PyTorch's tracer would replace it with a formula that lacks the shortcuts of eager's kernels, and so gives other numbers
at some sizes. `rules/resampling.py` translates this operator.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._torch_private.operators import Overload, overloads, schema
from ..._torch_private.tracing import is_certain
from ..exported.replay.gradients import attach
from ..exported.replay.kernels import has_gradient

NAMES = [
    *(f"upsample_nearest{count}d" for count in (1, 2, 3)),
    *(f"_upsample_nearest_exact{count}d" for count in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
]


def _result(x: torch.Tensor, sizes: Sequence[Any], *_: Any) -> torch.Tensor:
    """Channels that are last in memory stay so, which the next interpolation depends on."""
    if x.dim() > 3 and is_certain(x.stride(1) == 1):
        return x.new_empty([x.size(0), *sizes, x.size(1)]).movedim(-1, 1)
    return x.new_empty([*x.shape[:2], *sizes])


_LIBRARY = torch.library.Library("gradwright_onnx", "FRAGMENT")
# `name` is ATen's forward operator, and a scale of 0 stands for none.
_LIBRARY.define(
    "interpolate(Tensor x, SymInt[] sizes, bool backward, str name, bool corners, float[] scales) -> Tensor"
)
torch.library.register_fake("gradwright_onnx::interpolate", _result, lib=_LIBRARY)


def _linear_map(x: torch.Tensor, sizes: Sequence[Any], backward: bool, *settings: Any) -> torch.Tensor:
    """Each direction is the derivative of the other."""
    result: torch.Tensor = torch.ops.gradwright_onnx.interpolate(x.detach(), sizes, backward, *settings)
    if not has_gradient(x):
        return result
    return attach(
        [result], [x], lambda _, grads: [_linear_map(grads[0], x.shape[2:], not backward, *settings)], [True]
    )[0]


def _interpolate(op: Overload, x: torch.Tensor, sizes: Sequence[Any] | None, *rest: Any) -> torch.Tensor:
    name = schema(op).name
    corners, scales = (False, rest) if "nearest" in name else (rest[0], rest[1:])
    if schema(op).overload == "vec":
        scales = scales[0] or (None,) * (x.dim() - 2)
    if sizes is None:
        sizes = [torch.sym_int(size * scale) for size, scale in zip(x.shape[2:], scales, strict=True)]
    return _linear_map(x, sizes, False, name, corners, [scale or 0.0 for scale in scales])


INTERPOLATIONS: dict[Overload, Callable[..., Any]] = {
    op: functools.partial(_interpolate, op)
    for name in NAMES
    for op in overloads(name)
    if schema(op).overload in ("", "vec")
}
