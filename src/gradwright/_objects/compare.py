"""Whether results equal eager PyTorch's to rounding."""

from dataclasses import dataclass
from typing import Any

import torch

from .trees import tensors_in

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_PART = 1 << 18


@dataclass(frozen=True)
class Difference:
    """Where two results differ, and how."""

    where: str
    how: str
    # Whether the two are tensors of one shape and dtype, so that rounding could be the cause.
    in_values: bool = False

    def __str__(self) -> str:
        return f"{self.where}: {self.how}"


def _parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """All the elements, in pieces whose temporaries cost no memory to speak of."""
    return torch.split(tensor.detach().to_dense().reshape(-1), _PART)


def _magnitude(tensor: torch.Tensor) -> float:
    if tensor.is_meta or not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    return max(float(part.abs().nan_to_num(0.0, 0.0).max()) for part in _parts(tensor))


def _tensors_differ(actual: torch.Tensor, expected: torch.Tensor, path: str, largest: float) -> Difference | None:
    if actual.dtype != expected.dtype or actual.shape != expected.shape:
        return Difference(path, f"{actual.dtype}{list(actual.shape)} instead of {expected.dtype}{list(expected.shape)}")
    actual, expected = actual.detach().to_dense(), expected.detach().to_dense()
    if expected.is_meta or torch.equal(actual, expected):
        return None
    tolerance = _TOLERANCES.get(expected.real.dtype)
    # A sum that cancels keeps the rounding error of its terms. So small elements borrow some slack from the largest,
    # and a gradient that is nothing but rounding error from the largest beside it.
    slack = tolerance * (_magnitude(expected) / 10 + largest / 100) if tolerance else 0.0
    count, first = 0, ""
    for got, wanted in zip(_parts(actual), _parts(expected), strict=True):
        wrong = ~torch.isclose(got, wanted, tolerance, slack, equal_nan=True) if tolerance else got != wanted
        if wrong.any():
            count += int(wrong.sum())
            first = first or f"{got[wrong][0].item():.6g} instead of {wanted[wrong][0].item():.6g}"
    if not count:
        return None
    return Difference(path, f"{count} of {expected.numel()} elements differ, such as {first}", in_values=True)


def _first_difference(actual: Any, expected: Any, path: str, largest: float) -> Difference | None:
    if isinstance(actual, dict) and isinstance(expected, dict) and actual.keys() == expected.keys():
        pairs = [(f"{path}[{key!r}]", actual[key], expected[key]) for key in expected]
    elif isinstance(actual, tuple | list) and isinstance(expected, tuple | list) and len(actual) == len(expected):
        pairs = [(f"{path}[{i}]", a, b) for i, (a, b) in enumerate(zip(actual, expected, strict=True))]
    else:
        if isinstance(actual, float) and isinstance(expected, float):
            actual, expected = torch.tensor(actual), torch.tensor(expected)
        if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
            return _tensors_differ(actual, expected, path, largest)
        if any(isinstance(side, torch.Tensor | dict | tuple | list) for side in (actual, expected)):
            return Difference(path, f"{_outline(actual)} instead of {_outline(expected)}")
        return None if actual == expected else Difference(path, f"{actual!r} instead of {expected!r}")
    return next(filter(None, (_first_difference(a, b, where, largest) for where, a, b in pairs)), None)


def difference(actual: dict[str, Any], expected: dict[str, Any]) -> Difference | None:
    """The first difference between two records of a call, if there is one.

    A record has nested tensors and plain values under keys such as "outputs", "gradients" and "order-2 gradients".
    """
    if actual.keys() != expected.keys():
        return Difference("the call", f"{_outline(actual)} instead of {_outline(expected)}")
    for key, wanted in expected.items():
        gradients = tensors_in(wanted) if key.rpartition(" ")[2] == "gradients" else []
        if found := _first_difference(actual[key], wanted, key, max(map(_magnitude, gradients), default=0.0)):
            return found
    return None


def _outline(value: Any) -> str:
    if isinstance(value, dict):
        return f"the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"{len(value)} items"
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)
