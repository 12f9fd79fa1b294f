"""Tensors as the IR has them, with views and writes, on top of a graph in which nothing is overwritten.

PyTorch's own rewriting of writes loses gradients, and can't reach into loops and branches.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...._findings.finding import Location
from .flow import NEVER, Flow
from .numbers import Held, is_symbolic

aten = torch.ops.aten
# Views with all the elements, in the same order.
_RESHAPES = frozenset(("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze"))
_RESHAPES |= {"unsqueeze", "alias", "contiguous", "to", "type_as"}


class Content(NamedTuple):
    tensor: torch.Tensor
    flow: Flow


class Keeper(NamedTuple):
    """An operator or Function whose backward may have saved a piece of memory."""

    is_saved: Callable[[], bool]
    # It has a backward only if one of these requires a gradient.
    flowing: Sequence[torch.Tensor]
    # The tensor that it was given, or None for a result.
    operand: "Ref | None"


@dataclass(eq=False)
class Cell:
    """A piece of memory."""

    # Why a write to it would be wrong, if it would.
    frozen: str = ""
    # Whether its values were asked for, and not only its shape.
    read: bool = False
    written_at: Location | None = None
    # Whether autograd saw any of the writes.
    recorded: bool = False
    keepers: list[Keeper] = field(default_factory=list)
    # Whether it has been overwritten after a backward had saved it.
    was_kept: bool = False
    # For an input or member of the model: its bit in a `Flow`, and the tensor itself if writes go straight into that.
    own: int = 0
    home: torch.Tensor | None = None
    # Whether they can't: one of them has a gradient, or lies in a branch or loop.
    needs_copy: bool = False


@dataclass(frozen=True, eq=False)
class View:
    """One step from a tensor to a view of it.

    `apply` makes the view from its base. `args` are the operator's other arguments.
    """

    name: str
    apply: Callable[[torch.Tensor], torch.Tensor]
    args: Sequence[Any] = ()

    def undo(self, base: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """`base`, with `values` in this view of it."""
        if self.name in _RESHAPES:
            return values.reshape(base.shape)
        if self.name in ("t", "transpose"):
            return self.apply(values)
        if self.name in ("select", "slice") and not any(isinstance(arg, Held) for arg in self.args):
            return getattr(aten, f"{self.name}_scatter")(base, values, *self.args)  # type: ignore[no-any-return]
        places = self.apply(torch.arange(base.numel(), device=base.device).reshape(base.shape))
        return base.flatten().scatter(0, places.flatten(), values.flatten()).reshape(base.shape)


@dataclass(frozen=True, eq=False)
class Place:
    """Where a tensor's values are. A `cut` one has no gradient, like a result of `detach`."""

    cell: Cell
    views: tuple[View, ...] = ()
    cut: bool = False
    # False for a result of `.data`, through which a write leaves the version as it is.
    versioned: bool = True


@dataclass(eq=False)
class Ref:
    """A tensor of the IR. Operators such as `squeeze_` move it to another place."""

    place: Place
    # Where it was written with values that have a gradient, though it is cut. In eager it has that gradient since.
    regained: Location | None = None


@dataclass
class Memory:
    contents: dict[Cell, Content] = field(default_factory=dict)
    # By cell and view: the cell's tensor when the view was made, and the view.
    _made: dict[tuple[Cell, View], tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def new(self, tensor: torch.Tensor, flow: Flow = NEVER) -> Ref:
        cell = Cell()
        self.contents[cell] = Content(tensor, flow if tensor.is_floating_point() or tensor.is_complex() else NEVER)
        return Ref(Place(cell))

    def view(self, base: Place, view: View, made: torch.Tensor, *, cut: bool) -> Ref:
        self._made[base.cell, view] = self.contents[base.cell].tensor, made
        return Ref(Place(base.cell, (*base.views, view), base.cut or cut, base.versioned))

    def values(self, cell: Cell, views: Sequence[View] = ()) -> torch.Tensor:
        """With the gradient of the cell."""
        tensor = self.contents[cell].tensor
        if not views:
            return tensor
        key = cell, views[-1]
        if key not in self._made or self._made[key][0] is not tensor:
            self._made[key] = tensor, views[-1].apply(self.values(cell, views[:-1]))
        return self._made[key][1]

    def at(self, place: Place) -> torch.Tensor:
        """For its shape and dtype."""
        return self.values(place.cell, place.views)

    def after_write(self, place: Place, values: torch.Tensor) -> torch.Tensor:
        """What the cell would hold with `values` at `place`."""
        for count in reversed(range(len(place.views))):
            values = place.views[count].undo(self.values(place.cell, place.views[:count]), values)
        return values

    def forget_views(self, cell: Cell) -> None:
        """For when the cell's tensor has been given other memory."""
        self._made = {key: made for key, made in self._made.items() if key[0] is not cell}

    def fork(self) -> "Memory":
        """For one side of a branch, or the body of a loop."""
        return Memory(dict(self.contents))

    def changed(self, since: "Memory") -> list[Cell]:
        return [cell for cell, content in since.contents.items() if self.contents[cell] is not content]


def parts_of(value: Any) -> Iterator[Cell | torch.Tensor | torch.SymInt | torch.SymBool]:
    """All that a graph needs from outside to use `value`."""
    if isinstance(value, Ref):
        yield value.place.cell
        yield from parts_of([view.args for view in value.place.views])
    elif isinstance(value, Held):
        yield value.tensor
    elif isinstance(value, torch.Tensor) or is_symbolic(value):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from parts_of(item)
