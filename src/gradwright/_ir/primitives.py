"""The operations of the IR that are not ATen operators, and their meaning in Python."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import linear_terms
from .graph import Depends, Kind


@dataclass(frozen=True)
class Primitive:
    run: Callable[..., Any]
    # None where the operands decide, or where there is no result.
    kind: Kind | None = None
    # What the result depends on, over and above what the operands do.
    reads: Depends | None = None
    # Whether two calls with the same operands have the same result.
    stable: bool = True
    # Whether it overwrites its first argument, or has another effect.
    writes: bool = False


def _mask_fill(tensor: torch.Tensor, mask: torch.Tensor, value: Any) -> None:
    tensor[mask] = value


def _pulled_back(outputs: list[torch.Tensor], inputs: list[torch.Tensor], seeds: list[Any]) -> list[Any]:
    """As `_gradients`, where an output may have no seed or no graph, and an input may get None."""
    pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[1] is not None and pair[0].requires_grad]
    ends, given = [end for end, _ in pairs], [seed for _, seed in pairs]
    return list(torch.autograd.grad(ends, inputs, given, allow_unused=True)) if pairs else [None] * len(inputs)


def _gradients(
    outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], seeds: Sequence[Any], retain: bool, create: bool
) -> list[torch.Tensor]:
    return list(torch.autograd.grad(outputs, inputs, seeds, retain, create))


def _backward(outputs: Sequence[torch.Tensor], seeds: Sequence[Any], retain: bool, create: bool) -> None:
    torch.autograd.backward(outputs, seeds, retain, create)


def _in_64_bits(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*operands: Any) -> Any:
        result = function(*operands)
        if type(result) is int and not fits(result):
            raise OverflowError("an integer needs more than 64 bits")
        return result

    return run


def fits(number: int) -> bool:
    return -INT_LIMIT <= number < INT_LIMIT


INT_LIMIT = 2**63
# Floats hold every integer up to here.
WHOLE_FLOATS = 2**53
# From a float to an int.
WHOLE: dict[str, Callable[[float], int]] = {"int": int, "floor": math.floor, "ceil": math.ceil, "round": round}
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "neg", "abs")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
MATH: tuple[str, ...] = ("sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "atan", "erf")
MATH += ("expm1", "sinh", "cosh", "asin", "acos")
# These raise on some operands.
DIVISIONS = ("truediv", "floordiv", "mod")
PARTIAL_MATH = frozenset((*MATH, "pow")) - {"tanh", "atan", "erf"}

PRIMITIVES: dict[str, Primitive] = {
    # Numbers. The operands of one operation have one kind, and an integer has 64 bits.
    **{name: Primitive(_in_64_bits(getattr(operator, name))) for name in _ARITHMETIC},
    **{name: Primitive(_in_64_bits(function), Kind.INT) for name, function in WHOLE.items()},
    **{name: Primitive(getattr(operator, name), Kind.BOOL) for name in COMPARISONS},
    **{name: Primitive(getattr(math, name), Kind.FLOAT) for name in MATH},
    "truediv": Primitive(operator.truediv, Kind.FLOAT),
    "pow": Primitive(math.pow, Kind.FLOAT),
    "min": Primitive(min),
    "max": Primitive(max),
    "not": Primitive(operator.not_, Kind.BOOL),
    "and": Primitive(operator.and_, Kind.BOOL),
    "or": Primitive(operator.or_, Kind.BOOL),
    "float": Primitive(float, Kind.FLOAT),
    # Facts about tensors.
    "dim": Primitive(torch.Tensor.dim, Kind.INT, Depends.TYPES),
    "dtype": Primitive(lambda t: t.dtype, Kind.DTYPE, Depends.TYPES),
    "device": Primitive(lambda t: t.device, Kind.DEVICE, Depends.TYPES),
    "device_is": Primitive(lambda device, name: device.type == name, Kind.BOOL),
    "is_floating_point": Primitive(torch.is_floating_point, Kind.BOOL, Depends.TYPES),
    "is_complex": Primitive(torch.is_complex, Kind.BOOL, Depends.TYPES),
    "size": Primitive(torch.Tensor.size, Kind.INT, Depends.SIZES),
    "sizes": Primitive(lambda t: list(t.shape), Kind.INTS, Depends.SIZES),
    "numel": Primitive(torch.Tensor.numel, Kind.INT, Depends.SIZES),
    "stride": Primitive(torch.Tensor.stride, Kind.INT, Depends.DATA),
    "is_contiguous": Primitive(torch.Tensor.is_contiguous, Kind.BOOL, Depends.DATA),
    "is_same": Primitive(operator.is_, Kind.BOOL, Depends.DATA),
    "is_present": Primitive(lambda t: t is not None, Kind.BOOL, Depends.DATA),
    "requires_grad": Primitive(lambda t: t.requires_grad, Kind.BOOL, Depends.DATA, stable=False),
    "item_float": Primitive(lambda t: float(t.item()), Kind.FLOAT, Depends.DATA, stable=False),
    "item_int": Primitive(lambda t: int(t.item()), Kind.INT, Depends.DATA, stable=False),
    "item_bool": Primitive(bool, Kind.BOOL, Depends.DATA, stable=False),
    # Facts about the calling thread.
    "grad_enabled": Primitive(torch.is_grad_enabled, Kind.BOOL, Depends.DATA, stable=False),
    "autocast_enabled": Primitive(
        lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"), Kind.BOOL
    ),
    # Lists, which are never changed in place.
    "ints": Primitive(list, Kind.INTS),
    "tensors": Primitive(list, Kind.TENSORS),
    "length": Primitive(len, Kind.INT),
    "get": Primitive(operator.getitem, stable=False),
    "slice": Primitive(lambda items, start, stop: items[start:stop]),
    "concat": Primitive(operator.add),
    "same_ints": Primitive(operator.eq, Kind.BOOL),
    # Tensors. `absent` stands where one side of an `if` has None.
    "absent": Primitive(lambda: None, Kind.TENSOR, stable=False),
    "data": Primitive(lambda t: t.data, Kind.TENSOR, stable=False),
    "from_floats": Primitive(lambda items: torch.tensor(items, dtype=torch.float64), Kind.TENSOR, stable=False),
    "from_ints": Primitive(lambda items: torch.tensor(items, dtype=torch.int64), Kind.TENSOR, stable=False),
    "mask_fill_": Primitive(_mask_fill, stable=False, writes=True),
    # In a unit's loop: the tensor, with the history of the token if there is one and the loop doesn't go on.
    "rejoined": Primitive(lambda tensor, token, goes_on: tensor, Kind.TENSOR, stable=False),
    # There too: writes the tensor's values of this trip into it, if there is a stack of those.
    "restore_": Primitive(lambda tensor, stack, trip: None, stable=False, writes=True),
    # The transposition of a backward.
    "transposed": Primitive(linear_terms.transposed, Kind.TENSORS, stable=False, writes=True),
    "dead_end": Primitive(linear_terms.dead_end, Kind.TENSOR),
    "last_scattered": Primitive(linear_terms.last_scattered, Kind.TENSOR),
    "last_put": Primitive(linear_terms.last_put, Kind.TENSOR),
    "expanded": Primitive(torch.Tensor.expand, Kind.TENSOR),
    "reduced": Primitive(torch.Tensor.sum_to_size, Kind.TENSOR),
    "broadcast_sizes": Primitive(lambda first, second: list(torch.broadcast_shapes(first, second)), Kind.INTS),
    "summed_sizes": Primitive(linear_terms.summed_sizes, Kind.INTS),
    "summed_count": Primitive(linear_terms.summed_count, Kind.INT),
    # Autograd, in a model. The first two may also be in a backward.
    "gradients": Primitive(_gradients, Kind.TENSORS, stable=False, writes=True),
    "pulled_back": Primitive(_pulled_back, Kind.TENSORS, stable=False, writes=True),
    "backward": Primitive(_backward, stable=False, writes=True),
    "has_grad": Primitive(lambda t: t.grad is not None, Kind.BOOL, Depends.DATA, stable=False),
    "grad_of": Primitive(lambda t: t.grad, Kind.TENSOR, stable=False),
}
