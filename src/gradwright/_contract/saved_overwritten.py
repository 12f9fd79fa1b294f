"""What backward overwrites is gone for a second backward, and for everything else that holds the tensor."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._findings.finding import Finding, Location
from .._torch_private.functions import peek_saved
from . import codes
from .kept import kept_tensors


def watched(ctx: Any, lent: Iterable[int]) -> dict[str, torch.Tensor]:
    """`lent` has the ids of the objects that the caller passed. Backward may write to those, to report to them."""
    saved = {f"ctx.saved_tensors[{i}]": tensor for i, tensor in enumerate(peek_saved(ctx)) if tensor is not None}
    kept = dict(kept_tensors(ctx, lent))
    # An attribute of a tensor, such as `weight.main_grad`, is the caller's too.
    return saved | {name: tensor for name, tensor in kept.items() if name.rpartition(".")[0] not in kept}


def judge(function: Any, written: dict[str, Location]) -> Iterator[Finding]:
    for name, place in written.items():
        yield codes.SAVED_OVERWRITTEN(
            f"{function.__name__}.backward overwrites {name}, so a second backward, or anything else that holds that "
            "tensor, sees other values",
            place,
            help="Use an operation that returns a new tensor, or clone this one first.",
        )
