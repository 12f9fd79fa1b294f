"""Guards for what PyTorch's tracer gets wrong about empty tensors.

It takes the sizes of the inputs to be positive, and checks nothing. So `size == 0` is false to it, `max(size, 1)` is
`size`, and `x[1:]` has `size - 1` elements. Such a result is found by working it out again with sizes of 0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...._ir.graph import GUARD_PREFIX, Aten, Node, Prim
from ...._ir.primitives import PRIMITIVES
from ...._objects.trees import leaves, tree_map
from ...._torch_private.zero_sizes import example_sizes, is_never_zero, value_at
from .numbers import NUMBER_PRIMITIVES, Held, compute, hold, is_symbolic

if TYPE_CHECKING:
    from .replayer import Replayer

_TEXT = "no size is 0 where that changes this result"


def _with_zeros(numbers: Sequence[Any]) -> Iterator[dict[Any, int]]:
    """Values for the symbols in `numbers`: all at 0, and each at 0 among sizes of 1 and among the example's."""
    example = {symbol: size for number in numbers for symbol, size in example_sizes(number).items()}
    yield dict.fromkeys(example, 0)
    for symbol in example:
        yield {**dict.fromkeys(example, 1), symbol: 0}
        yield {**example, symbol: 0}


def _is_wrong_at_zero(python: Callable[..., Any], args: Sequence[Any], result: Any) -> bool:
    def is_wrong(sizes: dict[Any, int]) -> bool:
        try:
            return bool(python(*tree_map(lambda arg: value_at(arg, sizes), list(args))) != value_at(result, sizes))
        except (ArithmeticError, AssertionError, ValueError):
            # A division by zero has a guard of its own.
            return False

    return any(map(is_wrong, _with_zeros([*leaves(list(args)), result])))


def _computed_in_the_graph(name: str, args: Sequence[Any]) -> Any:
    if name != "same_ints":
        return compute(name, [hold(arg) for arg in args])
    return Held(torch.stack([hold(a).tensor == hold(b).tensor for a, b in zip(*args, strict=True)]).all())


def guard_against_empty(replayer: Replayer, node: Node, results: Sequence[Any]) -> None:
    """`node` has just been traced, and gave `results`."""
    if isinstance(node, Prim) and (node.name in NUMBER_PRIMITIVES or node.name == "same_ints"):
        args = replayer.read(node.args)
        given = leaves([args, results[0]])
        is_of_sizes = any(map(is_symbolic, given)) and not any(isinstance(number, Held) for number in given)
        if is_of_sizes and _is_wrong_at_zero(PRIMITIVES[node.name].run, args, results[0]):
            is_right = compute("eq", [_computed_in_the_graph(node.name, args), hold(results[0])])
            replayer.require(is_right, GUARD_PREFIX + replayer.assume(_TEXT, node))
    elif isinstance(node, Aten) and node.op is torch.ops.aten.slice.Tensor:
        whole, dim, *cut = replayer.read(node.args)
        size, left = (replayer.memory.at(ref.place).size(dim) for ref in (whole, results[0]))
        is_plain = not any(isinstance(number, Held) for number in cut) and not is_never_zero(size)
        if is_plain and _is_wrong_at_zero(lambda n, *cut: len(range(n)[slice(*cut)]), [size, *cut], left):
            replayer.require(Held(hold(size).tensor > 0), GUARD_PREFIX + replayer.assume(_TEXT, node))
