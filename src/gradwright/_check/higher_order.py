"""Second and higher derivatives: backward is itself a map, and is compared as forward was."""

import ast
from dataclasses import dataclass
from typing import Any

from .._contract import codes, source
from .._contract.kept import stored_at
from .._findings.errors import summary
from .._findings.finding import Finding, Location, defined_at
from .._objects.functions import backward_of
from .._torch_private.functions import defines_setup_context, is_once_differentiable
from .comparison import Comparison
from .gradient import pairs
from .mapping import Backward, Mapping
from .raised import raised_at
from .subject import Subject
from .watched import Held

_RECOMPUTE = (
    "In backward, recompute it from saved inputs or outputs. Or return it as one more output, and save that.\n"
    "If second derivatives are never needed, put @torch.autograd.function.once_differentiable on backward."
)
_USE_TORCH = (
    "Write backward with differentiable torch operations on saved inputs and outputs, or with another Function."
)


@dataclass(frozen=True)
class Obstacle:
    """Why a higher derivative is not right. It is `silent` if PyTorch gives a wrong number and no error."""

    reason: str
    cause: Location | None
    help: str
    silent: bool = False
    undecided: bool = False


def _once_differentiable(method: Any) -> bool:
    return method is not None and (
        is_once_differentiable(method) or _once_differentiable(getattr(method, "__wrapped__", None))
    )


def _blamed(subject: Subject, held: list[Held], name: str) -> Obstacle:
    function = subject.function
    for tensor in held:
        if tensor.cuts_graph:
            method = function.setup_context if defines_setup_context(function) else function.forward
            saves = (n for n in source.nodes(method) if isinstance(n, ast.Attribute) and n.attr == "save_for_backward")
            place = source.at(method, next(saves, None)) if tensor.saved else stored_at(function, tensor.name)
            return Obstacle(f"backward reads {tensor.name}, which has no graph back to {name}", place, _RECOMPUTE, True)
    reason = f"autograd doesn't see how backward really depends on {name}"
    return Obstacle(reason, defined_at(backward_of(function)), _USE_TORCH, True)


def obstacle(subject: Subject, held: list[Held], order: int, tolerance: float, quick: bool) -> Obstacle | None:
    backward = backward_of(subject.function)
    if _once_differentiable(backward):
        return Obstacle("backward is marked once_differentiable", defined_at(backward), _USE_TORCH)
    mapping: Mapping = subject
    undecided = None
    for _ in range(order - 1):
        try:
            mapping = Backward(mapping)
            values, grads = mapping.values(mapping.point), mapping.pull(mapping.point, mapping.cotangents())
        except Exception as error:
            return Obstacle(f"it raises {summary(error)}", raised_at(error) or defined_at(backward), _USE_TORCH)
        if all(value.isfinite().all() for value in values) and any(g is not None and g.isnan().any() for g in grads):
            advice = "Keep backward away from operations with no slope there, such as a square root of 0."
            return Obstacle("they are NaN on this example", defined_at(backward), advice)
        every = pairs(mapping)
        widest = max((len(pair.outputs) for pair in every), default=0)
        for pair in (pair for pair in every if not quick or len(pair.outputs) == widest):
            verdict = Comparison(pair, tolerance, quick=quick).verdict()
            if verdict.witness is not None:
                return _blamed(subject, held if pair.source < len(subject.point) else [], pair.name)
            # A backward that is linear, or doesn't read this input, rightly has no slope in it.
            if not (verdict.agrees or verdict.only_zeros):
                reason = f"backward has no steady slope in {pair.name}"
                undecided = Obstacle(reason, defined_at(backward), "Try other values.", undecided=True)
    return undecided


def finding(name: str, found: Obstacle, order: int) -> Finding | None:
    """With `order` 1, only what would go unnoticed is worth a note."""
    which = "second derivatives" if order <= 2 else f"derivatives up to order {order}"
    if found.undecided:
        message = f"{name}'s {which} could not be checked: {found.reason}"
        return codes.UNDECIDED(message, found.cause, help=found.help) if order > 1 else None
    message = f"{name}'s {which} are {'silently wrong' if found.silent else 'not available'}: {found.reason}"
    if order > 1:
        return codes.SECOND_ORDER(message, found.cause, help=found.help)
    return codes.SECOND_ORDER_NOTE(message, found.cause, help=found.help) if found.silent else None
