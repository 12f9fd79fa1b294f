"""One input and some outputs of a mapping, as a map between flat float64 vectors."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from .mapping import Mapping

_SAMPLE = 4096


def flat(tensor: Tensor) -> Tensor:
    """A complex number is two real ones. PyTorch's complex gradients are then the ordinary real ones."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.detach().to("cpu", torch.float64).reshape(-1)


def shaped(vector: Tensor, like: Tensor) -> Tensor:
    if like.is_complex():
        return torch.view_as_complex(vector.reshape(*like.shape, 2).contiguous()).to(like)
    return vector.reshape(like.shape).to(like)


def typical(values: Tensor) -> float:
    """The size of the larger elements, which neither a few huge ones nor many zeros disturb. 0 if there are none."""
    sizes = values[:: len(values) // _SAMPLE | 1].abs()
    sizes = sizes[(sizes > 0) & (sizes < math.inf)]
    if not len(sizes):
        return float(values.abs().nan_to_num(0.0, 0.0).max()) if len(values) else 0.0
    return float(sizes.kthvalue(max(int(0.9 * len(sizes)), 1)).values)


def length(values: Tensor) -> float:
    """The 2-norm, also where the squares would overflow or vanish."""
    if 1e-140 < (plain := float(values.norm())) < 1e140:
        return plain
    largest = float(values.abs().max()) if len(values) else 0.0
    return largest * float((values / largest).norm()) if 0 < largest < math.inf else largest


def element(name: str, tensor: Tensor, index: int) -> str:
    """`x[1, 2]`, for an index into `flat(tensor)`."""
    index, part = (index // 2, (".real", ".imag")[index % 2]) if tensor.is_complex() else (index, "")
    place = []
    for size in reversed(tensor.shape):
        index, position = divmod(index, size)
        place.append(str(position))
    return f"{name}[{', '.join(reversed(place))}]{part}" if place else name + part


class Pair:
    def __init__(self, mapping: Mapping, source: int, outputs: Sequence[int], results: Sequence[Tensor]) -> None:
        """`results` are all the outputs on the example."""
        self.mapping, self.source, self.outputs, self.results = mapping, source, outputs, results
        self.like, self.name = mapping.point[source], mapping.names[source]
        self.x = flat(self.like)
        self._sizes = [results[k].numel() * (1 + results[k].is_complex()) for k in outputs]
        self.size = sum(self._sizes)
        self.input_eps = torch.finfo(self.like.dtype).eps
        self.eps = max(torch.finfo(tensor.dtype).eps for tensor in (self.like, *(results[k] for k in outputs)))

    def point(self, x: Tensor) -> list[Tensor]:
        return [shaped(x, old) if i == self.source else old for i, old in enumerate(self.mapping.point)]

    def joined(self, results: Sequence[Tensor]) -> Tensor:
        parts = [flat(results[k]) for k in self.outputs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def value(self, x: Tensor) -> Tensor:
        """NaN where `x` is outside the domain, or gives outputs of other sizes."""
        try:
            found = self.joined(self.mapping.values(self.point(x)))
        except Exception:
            found = None
        return found if found is not None and len(found) == self.size else x.new_full((self.size,), math.nan)

    def output_element(self, index: int) -> str:
        """`output[1, 2]` or `outputs[0][1, 2]`, for an index into `value`."""
        for k, size in zip(self.outputs, self._sizes, strict=True):
            if index < size:
                name = self.mapping.output_name(k).removeprefix("the ")
                return element(re.sub(r" (\d+)", r"s[\1]", name), self.results[k], index)
            index -= size
        raise IndexError(index)

    def cotangents(self, weights: Tensor) -> list[Tensor]:
        parts = dict(zip(self.outputs, weights.split(self._sizes), strict=True))
        return [shaped(parts[k], r) if k in parts else torch.zeros_like(r) for k, r in enumerate(self.results)]

    def gradient(self, x: Tensor, weights: Tensor) -> Tensor:
        """What backward gives for these weights on the outputs. NaN if it raises."""
        try:
            grad = self.mapping.pull(self.point(x), self.cotangents(weights))[self.source]
        except Exception:
            return torch.full_like(x, math.nan)
        return torch.zeros_like(x) if grad is None else flat(grad)
