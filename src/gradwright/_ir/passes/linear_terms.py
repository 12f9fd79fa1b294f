"""What every format needs to transpose a backward. TorchScript compiles these too."""

import torch
from torch import Tensor


def last_scattered(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`source`, with zeros for what a repeated index overwrites. Transposed twice, a scatter would add those up."""
    order = torch.arange(index.numel(), device=index.device).view(index.size())
    kept = torch.zeros_like(target, dtype=torch.int64).scatter_(dim, index, order).gather(dim, index) == order
    for axis in range(index.dim()):
        source = source.narrow(axis, 0, index.size(axis))
    return source.masked_fill(~kept, 0)


def last_put(target: Tensor, indices: list[Tensor | None], values: Tensor) -> Tensor:
    """As `last_scattered`, for `target[indices] = values`."""
    slots = torch.zeros_like(target, dtype=torch.int64)
    chosen = torch.ops.aten.index(slots, indices)
    order = torch.arange(chosen.numel(), device=target.device).view(chosen.size())
    kept = torch.ops.aten.index(torch.ops.aten.index_put_(slots, indices, order), indices) == order
    return torch.where(kept, values, torch.zeros_like(values))


def none_of(tensor: Tensor) -> Tensor:
    """No elements. Whatever is made of them sends a gradient of exact zeros back to `tensor`."""
    return tensor.unsqueeze(0).narrow(0, 0, 0)


def watching(anchor: Tensor, tensor: Tensor) -> Tensor:
    """A zero that keeps `tensor` for backward, as eager does, and gives it no gradient: that of a 0-norm is None.

    A backward that gets to `anchor` raises if `tensor` has been overwritten. And whatever is computed from this zero
    depends on `tensor` in autograd's eyes, so a second derivative by `tensor` alone doesn't pass it by.
    """
    zero: Tensor = torch.linalg.vector_norm(anchor * none_of(tensor), 0)
    return zero.to(anchor.dtype)


def tripwire(like: Tensor) -> Tensor:
    """Zeros in the shape of `like`, whose backward raises unless their gradient is zero.

    No other stock operator raises for some gradients only. An eigenvector is defined up to its phase, so `eigh` rejects
    a gradient that would turn it. Each element has its own weight, so that their gradients don't cancel.
    """
    zero = none_of(like).sum().float().reshape(1, 1)
    vector: Tensor = torch.linalg.eigh(torch.complex(zero, torch.zeros_like(zero)))[1]
    weights = torch.arange(like.numel(), dtype=torch.float32, device=like.device).reshape(like.size()).sin() + 2
    return (vector.imag.reshape(()) * 1e30 * weights).to(like.dtype)
