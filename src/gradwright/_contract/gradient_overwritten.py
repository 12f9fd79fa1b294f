"""Backward doesn't own its incoming gradient: the engine hands the same tensor to every branch of an addition."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._findings.finding import Finding, Location
from .._objects.functions import backward_of, parameter_names
from . import codes


def watched(function: Any, grads: Sequence[Any]) -> dict[str, torch.Tensor]:
    named = zip(parameter_names(backward_of(function), len(grads), 1), grads, strict=True)
    return {name: grad for name, grad in named if isinstance(grad, torch.Tensor)}


def judge(function: Any, written: dict[str, Location]) -> Iterator[Finding]:
    for name, place in written.items():
        yield codes.GRADIENT_OVERWRITTEN(
            f"{function.__name__}.backward overwrites its incoming gradient {name}, which other branches of the graph "
            "may share",
            place,
            help=f"Start with {name} = {name}.clone(), or use an operation that returns a new tensor.",
        )
