"""Tensor code for the terms that carry a portable Function's gradient. TorchScript compiles these functions too."""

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
    return tensor.expand([0] + [-1] * tensor.dim())


def as_type_of(like: Tensor, tensor: Tensor) -> Tensor:
    """`tensor` in the dtype of `like`. A cast that changes nothing would still cost an exported graph two nodes."""
    return tensor if tensor.dtype == like.dtype else tensor.to(like.dtype)


def transposed(inputs: list[Tensor], grads: list[Tensor], dummies: list[Tensor]) -> list[Tensor]:
    """For each dummy gradient, a tensor that passes its gradient to `inputs` as backward passed the dummy to `grads`.

    A boolean tensor among `grads` stands for None.
    """
    outputs: list[Tensor] = []
    seeds: list[Tensor | None] = []
    zeros: list[Tensor] = []
    for index in range(len(inputs)):
        tensor, grad = inputs[index], grads[index]
        if tensor.requires_grad and grad.dtype != torch.bool:
            if grad.requires_grad:
                outputs.append(grad)
                seeds.append(as_type_of(grad, tensor).expand_as(grad))
            else:
                # Eager gives this input zeros, and not None.
                zeros.append(none_of(tensor).sum())
    terms = list(dummies)
    if len(outputs) > 0:
        found = torch.autograd.grad(outputs, dummies, seeds, create_graph=True, allow_unused=True)
        for index in range(len(dummies)):
            term = found[index]
            if term is not None:
                terms[index] = term
    if len(terms) > 1:
        # Eager runs backward with zeros for an output that isn't used.
        for other in terms:
            zeros.append(none_of(other).sum())
    for zero in zeros:
        terms = [each + as_type_of(each, zero) for each in terms]
    return terms


def _is_summed(dim: int, rank: int, dims: list[int]) -> bool:
    return len(dims) == 0 or dim in dims or dim - rank in dims


def summed_sizes(sizes: list[int], dims: list[int], keepdim: bool) -> list[int]:
    """The sizes of a sum over `dims`. None at all stands for every dimension."""
    left: list[int] = []
    found = 0
    for dim in range(len(sizes)):
        if not _is_summed(dim, len(sizes), dims):
            left.append(sizes[dim])
        else:
            found += 1
            if keepdim:
                left.append(1)
    if found < len(dims) and len(sizes) > 0:
        raise RuntimeError("a dimension of a sum in backward is out of range")
    return left


def summed_count(sizes: list[int], dims: list[int]) -> int:
    """How many elements go into each result of a sum over `dims`."""
    count = 1
    for dim in range(len(sizes)):
        if _is_summed(dim, len(sizes), dims):
            count *= sizes[dim]
    return count


def watching(anchor: Tensor, tensor: Tensor) -> Tensor:
    """A zero that keeps `tensor` for backward, as eager does, and gives it no gradient: that of a 0-norm is None.

    A backward that gets to `anchor` raises if `tensor` has been overwritten. And whatever is computed from this zero
    depends on `tensor` in autograd's eyes, so a second derivative by `tensor` alone doesn't pass it by.
    """
    zero: Tensor = torch.linalg.vector_norm(anchor * none_of(tensor), 0)
    return as_type_of(anchor, zero)


def dead_end(inputs: list[Tensor], like: Tensor) -> Tensor:
    """Zeros in the shape of `like`, whose backward raises if it has to reach one of `inputs`."""
    nothing = torch.cat([none_of(tensor).reshape(0).float() for tensor in inputs])
    # It has no derivative by its first argument, and `run_decompositions` leaves it alone.
    zero = torch.igamma(nothing, torch.ones_like(nothing)).sum()
    return as_type_of(like, zero).expand_as(like)


def tripwire(like: Tensor) -> Tensor:
    """Zeros in the shape of `like`, whose backward raises unless their gradient is zero.

    No other stock operator raises for some gradients only. An eigenvector is defined up to its phase, so `eigh` rejects
    a gradient that would turn it. Each element has its own weight, so that their gradients don't cancel.
    """
    zero = none_of(like).sum().float().reshape(1, 1)
    vector: Tensor = torch.linalg.eigh(torch.complex(zero, torch.zeros_like(zero)))[1]
    weights = torch.arange(like.numel(), dtype=torch.float32, device=like.device).reshape(like.size()).sin() + 2
    return (vector.imag.reshape(()) * 1e30 * weights).to(like.dtype)
