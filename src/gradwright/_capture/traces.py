"""What the recording of a model takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .._findings.finding import Finding
from .._ir.graph import Block, Call, Kind
from .._objects.members import Path
from .bookkeeping import Leftovers
from .function import Captured, capture_function
from .function_recording import Request
from .purpose import Purpose
from .signature import (
    Hole,
)


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    method: str = "forward"
    # What is called, if that is not the model or one of its methods.
    function: Any = None

    def callee(self, model: Any) -> Any:
        if self.function is not None:
            return self.function
        return model if self.method == "forward" else getattr(model, self.method)


@dataclass(frozen=True)
class State:
    """An attribute that the model assigns to. If `optional`, it holds either a tensor or the constant `empty`."""

    kind: Kind
    optional: bool = False
    empty: Any = None


@dataclass(eq=False)
class Use:
    """A call of a Function, with the shapes and numbers of its example."""

    captured: Captured
    examples: list[Any]


@dataclass
class Knowledge:
    """What all the recordings of one model share."""

    capture: Callable[[Request], Captured] = capture_function
    purpose: Purpose = field(default_factory=Purpose)
    # The keys of the stand-ins that have been met.
    replaced: set[Any] = field(default_factory=set)
    states: dict[Path, State] = field(default_factory=dict)
    # The length of each attribute that holds a tuple of tensors. Its items are among `states`.
    tuples: dict[Path, int] = field(default_factory=dict)
    functions: dict[Any, list[Use]] = field(default_factory=dict)


@dataclass(eq=False)
class Trace:
    """The recording of one call of a model.

    `block` takes the holes of `inputs` followed by `members`, and gives the holes of `outputs` and of `writes`.
    """

    example: Example
    inputs: Any = None
    input_examples: list[Any] = field(default_factory=list)
    block: Block = field(default_factory=Block)
    # An attribute of the model by its path, or a tensor from elsewhere.
    members: list[Path | torch.Tensor] = field(default_factory=list)
    outputs: Any = None
    writes: dict[Path, Any] = field(default_factory=dict)
    # It holds for these `training` flags, and for these optional attributes being set or not.
    training: dict[Path, bool] = field(default_factory=dict)
    filled: dict[Path, bool] = field(default_factory=dict)
    # The attributes of each module that were asked for, even absent ones, and whether unseen code may have read more.
    reads: dict[Path, set[str]] = field(default_factory=dict)
    ran_unseen: bool = False
    # The tensors in the optional attributes afterwards.
    next_seeds: dict[Path, torch.Tensor] = field(default_factory=dict)
    uses: dict[Call, Use] = field(default_factory=dict)
    # The fields of each result that is both a dict and a dataclass.
    records: list[list[str]] = field(default_factory=list)
    differentiates: bool = False
    # Whether it differs from the model's source, by a hook or a stand-in, so that only the trace can be shipped.
    departs: bool = False
    # The Python state that the call leaves behind.
    left: Leftovers = field(default_factory=Leftovers)
    # Whether it ended in an exception, as it does on an example that is meant for another method.
    raised: bool = False
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # Those of `findings` that lie in a Function, and so hold however the model itself is converted.
    function_findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class OptionalOutput:
    """In a template of outputs: a tensor if the flag is set, and None otherwise."""

    tensor: Hole
    present: Hole
