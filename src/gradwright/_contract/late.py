"""`gw.Late`: a value that backward reads, and that is set after forward.

Nothing tells a Late when it is passed to `apply`. But graph nodes are numbered in the order of their making, so a
`set` notes the next number, and `get` asks for the number of the node that is running. That pairs each forward with
the first `set` after it.
"""

import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from .._findings.errors import GradwrightError
from .._findings.finding import Location
from .._objects.trees import leaves
from .._pickles import as_call
from .._torch_private import functions as private
from .._torch_private.modes import inside_forward
from . import codes

# What `ship` and `compile` say, and the way out.
REFUSAL = (
    "a gw.Late is set from Python after forward, which generated code can't carry",
    "Keep this Function in eager PyTorch. To ship the model for inference, call its forward computation directly.",
)
_ONE_EACH = "Give each call of apply a gw.Late() of its own, and set it once."


@dataclass(eq=False)
class _Value:
    tensor: torch.Tensor
    # The numbers of the nodes that were made since the `set` before.
    nodes: range
    holders: int = 0
    # The number of the node that has read it, and what tells apart two readers inside one checkpoint.
    owner: int | None = None
    reading: tuple[int, int] = (-1, -1)
    node: "weakref.ref[Any] | None" = None

    @property
    def finished(self) -> bool:
        return self.node is not None and self.node() is None


def _misuse(message: str, advice: str) -> GradwrightError:
    caller = sys._getframe(1)
    while caller.f_back is not None and caller.f_globals is globals():
        caller = caller.f_back
    return GradwrightError(
        codes.LATE_MISUSED(message, Location(caller.f_code.co_filename, caller.f_lineno), help=advice)
    )


class Late:
    """A tensor that a Function's backward needs, and that exists only after its forward.

    Pass it to `apply` and keep it on `ctx`. Call `set` after that forward, and `get` in backward. One Late can serve
    step after step, but each forward needs its own `set`.
    """

    def __init__(self) -> None:
        self._values: list[_Value] = []
        self._from_backward: _Value | None = None

    def set(self, value: torch.Tensor) -> None:
        """Keep a copy of `value`, with no graph, for the latest forward."""
        if not isinstance(value, torch.Tensor):
            raise _misuse(f"Late.set takes a tensor, and got a {type(value).__name__}", "Use torch.as_tensor(value).")
        copy = value.detach().clone()
        if running := private.running_nodes():
            # A hook, or another backward. This may be the engine's thread, which numbers its nodes apart.
            self._from_backward = _Value(copy, range(private.node_number(running[-1]) + 1))
            return
        alive = [old for old in self._values if not old.finished]
        last = self._values[-1] if self._values else None
        # Each ctx that keeps this Late holds a reference to it, which bounds the values that can still be asked for.
        new = _Value(copy, range(last.nodes.stop if last else 0, private.next_node_number()), sys.getrefcount(self))
        if last is not None and not new.nodes:
            new.nodes, last.nodes = last.nodes, range(0)
        elif last is not None and new.holders == last.holders and len(alive) == len(self._values):
            # No graph has taken or dropped this Late since the last `set`. If that value was read, this one may be for
            # a second backward. If not, this may correct it or belong to an evaluation, so we serve neither.
            last.nodes = range(0)
            new.nodes = new.nodes if last.owner is None else range(last.owner, new.nodes.stop)
        self._values = [*[old for old in alive if old.nodes or old.node][-new.holders :], new]
        self._from_backward = None

    def get(self) -> torch.Tensor:
        """In backward, the value that was set after this call's forward. Elsewhere, the latest value."""
        running = private.running_nodes()
        if not running:
            latest = self._latest()
            if latest is None or inside_forward():
                raise _misuse("this Late is read before it is set", "Set it after forward, and read it in backward.")
            return latest
        # A checkpoint runs forward again, and only its own node dates from the first run.
        number, reading = private.node_number(running[-1]), (private.backward_pass(), private.node_number(running[0]))
        value = next((v for v in (*self._values, self._from_backward) if v is not None and number in v.nodes), None)
        if value is None and self._values and number < self._values[-1].nodes.stop:
            raise _misuse("this Late was set again before the backward that needs its earlier value", _ONE_EACH)
        if value is None:
            raise _misuse(
                "this Late is read in backward before it is set"
                + (", since this call's forward" if self._values else ""),
                "Call late.set(tensor) after each forward, and before its backward.",
            )
        if value.owner not in (None, number) or (value.reading[0] == reading[0] and value.reading != reading):
            raise _misuse("this Late was set once for two forwards, and each needs its own set", _ONE_EACH)
        value.owner, value.reading = number, reading
        if isinstance(running[-1], torch.autograd.function.BackwardCFunction):
            value.node = weakref.ref(running[-1])
        return value.tensor

    def _latest(self) -> torch.Tensor | None:
        value = self._from_backward or next(reversed(self._values), None)
        return None if value is None else value.tensor

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty: the values belong to graphs, which aren't copied."""
        return as_call("Late") if type(self) is Late else (type(self), ())

    def __repr__(self) -> str:
        return f"<gradwright.Late, {'not set' if self._latest() is None else 'set'}>"


def has_late(args: Any) -> bool:
    return any(type(leaf) is Late for leaf in leaves(args))


for _method in (Late.set, Late.get):
    private.never_compile(_method.__code__, nor_callees=True)
