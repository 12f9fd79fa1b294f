"""A captured Function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._findings.finding import Location
from .graph import Block, Guard, Value, guards

# Starts the note on a handler that a recording leaves out. Where eager would run it, the recording raises.
UNHANDLED = "no error inside `try` or `with` needs its handler"
NO_BACKWARD = "gradwright: this file was shipped with order=0, and has no gradient through its Functions"


@dataclass(frozen=True, eq=False)
class Opaque:
    """A Function that was not recorded, and runs as the Python that it is."""

    # What its operators take to know which.
    call: str
    # From the inputs to the outputs, with autograd.
    run: Callable[[Sequence[Any]], list[Any]]
    # From the inputs to a tensor in the guessed shape of each output, and then of each overwritten input.
    shapes: Block


@dataclass(eq=False)
class Program:
    """Forward and backward of one Function, for one choice of its constant arguments.

    `forward` maps the inputs to the outputs, followed by the residuals. `backward` maps the residuals, followed by one
    gradient per output, to one gradient or None per input.
    """

    name: str
    location: Location
    forward: Block
    backward: Block
    # Per output.
    differentiable: tuple[bool, ...]
    # Per residual: whether it went through `save_for_backward`, rather than being kept on `ctx`.
    saved: tuple[bool, ...]
    # Inputs that autograd knows about. A tensor inside a list, or read from a global, is not one.
    tracked: frozenset[int]
    dirty: frozenset[int] = frozenset()
    # The `requires_grad` flags that the Function looked at, by input. The program holds for these values only.
    needs: tuple[tuple[int, bool], ...] = ()
    materialize_grads: bool = True
    once_differentiable: bool = False
    # Whether backward was left unrecorded. It then raises, and its results only say which inputs it is reached from.
    forward_only: bool = False
    # Where backward calls another Function, whose own backward is not recorded: second derivatives must raise.
    nested_call: Location | None = None
    notes: tuple[str, ...] = ()
    # Those of `notes` that are about a handler which was left out, in forward and in backward.
    lost_in_forward: tuple[str, ...] = ()
    lost_in_backward: tuple[str, ...] = ()
    # For one with a `nested_call`: the same with a `Call` in backward for each, if that could be recorded.
    with_calls: "Program | None" = None
    # With this, the blocks only call its operators.
    opaque: Opaque | None = None

    @property
    def inputs(self) -> list[Value]:
        return self.forward.params

    @property
    def outputs(self) -> list[Value]:
        return self.forward.results[: len(self.differentiable)]

    @property
    def residuals(self) -> list[Value]:
        return self.forward.results[len(self.differentiable) :]

    @property
    def residual_params(self) -> list[Value]:
        return self.backward.params[: len(self.saved)]

    @property
    def grad_params(self) -> list[Value]:
        return self.backward.params[len(self.saved) :]

    @property
    def guards(self) -> list[Guard]:
        return guards(self.forward) + guards(self.backward)

    @property
    def assumptions(self) -> list[str]:
        found = [guard.message for guard in self.guards] + list(self.notes)
        if self.nested_call:
            found.append(f"second derivatives raise, because backward calls a Function ({self.nested_call.brief})")
        return list(dict.fromkeys(found))
