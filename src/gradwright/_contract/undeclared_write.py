"""An input that forward overwrites must be marked dirty, or its history no longer describes its values."""

from collections.abc import Iterator
from typing import Any

import torch

from .._findings.finding import Finding, Location
from .._objects.functions import argument_names
from .._torch_private import functions as private
from . import codes
from .call import ForwardCall


def watched(function: Any, args: tuple[Any, ...]) -> dict[str, torch.Tensor]:
    """Only inputs with a history. Updating a buffer, as batch norm does, is no fault."""
    named = zip(argument_names(function, len(args)), args, strict=True)
    return {name: arg for name, arg in named if isinstance(arg, torch.Tensor) and arg.requires_grad}


def judge(call: ForwardCall, written: dict[str, Location]) -> Iterator[Finding]:
    # Views of one buffer share a version, so a declared write shows on all of them.
    declared = {private.storage_id(tensor) for tensor in private.marked_dirty(call.ctx)}
    for name, tensor in call.named_inputs():
        if name in written and private.storage_id(tensor) not in declared:
            yield codes.UNDECLARED_WRITE(
                f"{call.function.__name__}.forward overwrites its input {name} without ctx.mark_dirty, so whatever "
                f"else uses {name} gets a wrong value or gradient",
                written[name],
                help=f"Work on {name}.clone(). To work in place, call ctx.mark_dirty({name}) and return {name}.",
            )
