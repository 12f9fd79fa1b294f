"""Compares two runs that should give the same tensors."""

import torch

from .mapping import Gradients
from .pair import flat, length


def _largest(tensors: Gradients) -> float:
    return max(length(flat(tensor.to_dense()).nan_to_num(0.0, 0.0, 0.0)) for tensor in tensors if tensor is not None)


def same(first: Gradients, second: Gradients) -> bool:
    """Loosely, since another layout or another run may sum in another order."""
    for a, b in zip(first, second, strict=True):
        if a is None or b is None:
            if any(tensor is not None and tensor.any() for tensor in (a, b)):
                return False
            continue
        if a.shape != b.shape:
            return False
        if a.layout is b.layout is torch.strided and torch.equal(a, b):
            continue
        tolerance = max(max(torch.finfo(tensor.dtype).eps for tensor in (a, b)) ** 0.5, 1e-5)
        x, y = flat(a.to_dense()), flat(b.to_dense())
        finite = x.isfinite()
        if not torch.equal(finite, y.isfinite()):
            return False
        excess = length((x - y).where(finite, 0)) - tolerance * length(x.where(finite, 0))
        # The floor is for a gradient that is nothing but rounding error. Where all tensors are tiny, it must be too.
        if excess > 0 and excess > tolerance**2 * 10 * min(_largest([*first, *second]), 1):
            return False
    return True
