"""Guesses the sizes of a Function's results from those of its arguments, by trying it on other sizes."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._objects.trees import tree_map

# An argument and one of its dimensions. For an integer, the dimension is None.
Factor = tuple[int, int | None]
MAX_VARIATIONS = 12


@dataclass(frozen=True)
class Size:
    """A guess at one size of a result: `scale * product(factors) // divisor + offset`."""

    factors: tuple[Factor, ...] = ()
    scale: int = 1
    divisor: int = 1
    offset: int = 0
    # False if no formula fits all the trials, so that this is merely the example's size.
    fits: bool = True

    def of(self, read: Callable[[Factor], Any], compute: Callable[[str, Any, Any], Any] | None = None) -> Any:
        """`compute` takes the name of an operation on integers, and its operands."""
        compute = compute or (lambda name, a, b: getattr(operator, name)(a, b))
        if not self.factors:
            return self.offset
        size = read(self.factors[0])
        for factor in self.factors[1:]:
            size = compute("mul", size, read(factor))
        for name, operand, neutral in (("mul", self.scale, 1), ("floordiv", self.divisor, 1), ("add", self.offset, 0)):
            size = size if operand == neutral else compute(name, size, operand)
        return size


def reader(values: Sequence[Any]) -> Callable[[Factor], Any]:
    return lambda factor: values[factor[0]] if factor[1] is None else values[factor[0]].shape[factor[1]]


def _dimensions(values: Sequence[Any]) -> list[Factor]:
    return [(i, dim) for i, value in enumerate(values) if isinstance(value, torch.Tensor) for dim in range(value.dim())]


def variations(values: Sequence[Any]) -> Iterator[list[Any]]:
    """Equal sizes often have to stay equal. So they grow all together, then by position, and then one by one."""
    generator, read = torch.Generator().manual_seed(0), reader(values)
    dimensions = [factor for factor in _dimensions(values) if read(factor)]
    groups = [({other for other in dimensions if read(other) == read(factor)}, 1) for factor in dimensions]
    groups += [({other for other in groups[i][0] if other[1] == factor[1]}, 2) for i, factor in enumerate(dimensions)]
    groups += [({factor}, 4) for factor in dimensions]
    distinct = dict.fromkeys((frozenset(group), step) for group, step in groups)
    for group, step in itertools.islice(distinct, MAX_VARIATIONS):
        old = read(next(iter(group)))
        # An integer that equals the size may be that size.
        grown = tree_map(lambda v, old=old, step=step: v + step if type(v) is int and v == old else v, list(values))  # type: ignore[misc]
        for index, dim in group:
            size = grown[index].shape[dim]
            repeated = torch.arange(size + step, device=grown[index].device) % size
            grown[index] = grown[index].detach().index_select(dim, repeated)
        for index in {index for index, _ in group if grown[index].is_floating_point()}:
            # Repeated rows would make a matrix singular.
            grown[index] = grown[index] * (1 - torch.rand(grown[index].shape, generator=generator) / 10).to(
                grown[index]
            )
        yield grown


def _candidates(values: Sequence[Any], dim: int, size: int) -> Iterator[Size]:
    """The likeliest first. Not all of them give `size`."""
    read, dimensions = reader(values), sorted(_dimensions(values), key=lambda factor: factor[1] != dim)
    integers: list[Factor] = [(index, None) for index, value in enumerate(values) if type(value) is int]
    if size == 1:
        yield Size(offset=1)
    yield from (Size((factor,)) for factor in dimensions + integers)
    yield Size(offset=size)
    for factor, (scale, divisor) in itertools.product(dimensions + integers, ((1, 1), (1, 2), (2, 1), (3, 1), (4, 1))):
        yield Size((factor,), scale, divisor, size - scale * read(factor) // divisor)
    for count in (2, 3):
        yield from map(Size, itertools.combinations(dimensions, count))


def guess(trials: Sequence[tuple[Sequence[Any], torch.Size]]) -> tuple[Size, ...]:
    """From arguments and the shape that they gave, the example first."""
    values, shape = trials[0]
    alike = [(reader(given), got) for given, got in trials if len(got) == len(shape)]
    return tuple(
        next(
            (
                size
                for size in _candidates(values, dim, length)
                if all(size.of(read) == got[dim] for read, got in alike)
            ),
            Size(offset=length, fits=False),
        )
        for dim, length in enumerate(shape)
    )
