"""Blocks in which the user's code runs and leaves no trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .randomness import random_state_preserved
from .snapshot import Snapshot
from .tensors import TensorBackup


@contextlib.contextmanager
def preserved(*roots: Any) -> Iterator[None]:
    """On exit, all that can be reached from `roots` is as it was, and so are the random generators."""
    snapshot = Snapshot().add(*roots)
    backups = [TensorBackup(t) for t in snapshot.tensors if not torch.nn.parameter.is_lazy(t)]
    try:
        with random_state_preserved():
            yield
    finally:
        snapshot.restore()
        for backup in backups:
            backup.restore()


@contextlib.contextmanager
def neutral_context(*, own_hooks: bool = True) -> Iterator[None]:
    """Sets the caller's modes aside.

    With `own_hooks`, that includes the hooks of a checkpoint, which counts the tensors that are saved under it. It
    costs the check of their versions.
    """
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with (
        random_state_preserved(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False) if torch.cuda.is_available() else contextlib.nullcontext(),
        hooks if own_hooks else contextlib.nullcontext(),
    ):
        yield
