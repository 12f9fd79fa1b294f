"""Stops a compiled backward whose Python code, or a value that it reads, has changed since forward."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._findings import codes
from ..._findings.errors import Unsupported
from ..._torch_private.functions import version
from .watchlist import Watchlist


class LateCheck:
    """A hook for nodes of the graph. The collector can't see through those, so it must not hold the model."""

    def __init__(self, watchlist: Watchlist, functions: Sequence[Any], on_change: Callable[[], None]) -> None:
        """`on_change` is a method."""
        self._watchlist, self._on_change = watchlist, weakref.WeakMethod(on_change)
        self._names = ", ".join(f"{function.__name__}.backward" for function in functions)

    def __call__(self, *grads: Any) -> None:
        if self._watchlist.holds():
            return
        if (tell := self._on_change()) is not None:
            tell()
        message = f"{self._names}, or a value that it reads, was changed after the compiled forward ran"
        advice = "Keep what changes in a tensor and update that in place, or don't compile this model."
        raise Unsupported(codes.SIDE_EFFECT(message, help=advice))


class UnchangedCheck:
    """A hook like that, for the CPU tensors whose numbers went to a GPU. Eager's backward would read the tensors."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._versions = [(tensor.detach(), version(tensor)) for tensor in tensors if not tensor.is_inference()]

    def __call__(self, *grads: Any) -> None:
        if any(version(tensor) != old for tensor, old in self._versions):
            raise RuntimeError("a CPU tensor that backward needs has been modified by an inplace operation")
