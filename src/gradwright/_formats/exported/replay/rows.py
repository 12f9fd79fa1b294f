"""The lists that a loop fills, in a graph."""

from dataclasses import dataclass

import torch

from .memory import Ref


@dataclass(frozen=True, eq=False)
class Rows:
    """A list of tensors whose length is a free size, as one tensor with a row for each."""

    stacked: Ref


def joined(name: str, stacked: torch.Tensor, dim: int) -> torch.Tensor:
    """`torch.stack` or `torch.cat` of the rows of `stacked`."""
    dim %= stacked.dim() - (name == "cat")
    moved = stacked.movedim(0, dim).clone(memory_format=torch.contiguous_format)
    return moved.flatten(dim, dim + 1) if name == "cat" else moved
