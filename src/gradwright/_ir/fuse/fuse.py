"""From a model's trace to the same computation with units in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._findings.finding import Location
from ..graph import Block
from ..passes.dead_code import prune
from .control import Control
from .devices import with_numbers_moved
from .in_place import out_of_place
from .partition import Partition, without_spare_copies

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Fusion:
    block: Block
    # For each loop or stretch of code that no unit could take: the line, and why.
    reasons: dict[Location, str]
    # The positions of the inputs that eager's backward may read, where ours reads a copy.
    copied: list[int]


def fuse(
    block: Block,
    examples: Sequence[Any],
    *,
    device: torch.device = _CPU,
    grad_enabled: bool = True,
    is_certain: bool = True,
) -> Fusion:
    """The result holds on `device` with autocast off, in this grad mode. `examples` are for the block's parameters.

    With `is_certain`, it also takes for granted that they have the examples' dtypes, ranks and `requires_grad` flags.
    Whatever else it assumes has a guard. No input that the block overwrites may share its memory with another.
    """
    pairs = zip(block.params, examples, strict=True)
    on_cpu = {value: example for value, example in pairs if torch.is_tensor(example) and example.is_cpu}
    numbers = [value for value, t in on_cpu.items() if t.is_floating_point() and not (t.dim() or t.requires_grad)]
    moved, copied = with_numbers_moved(out_of_place(block, under_autograd=grad_enabled), device, on_cpu, numbers)
    s = Control(
        moved,
        examples,
        device,
        grad_enabled=grad_enabled,
        is_certain=is_certain,
    )
    typed = s.specialised()
    without_spare_copies(typed)
    return Fusion(
        prune(Partition(s, typed).block(typed)),
        s.reasons,
        [i for i, param in enumerate(block.params) if param in copied],
    )
