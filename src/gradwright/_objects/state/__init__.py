"""Python, tensor and random state: to notice a change, and to put things back."""

from .contexts import neutral_context, preserved
from .randomness import is_own_generator, python_random_state, random_state_preserved
from .slots import MISSING, Slot, declared_slots
from .snapshot import Snapshot
from .tensors import TensorBackup, identical

__all__ = [
    "MISSING",
    "Slot",
    "Snapshot",
    "TensorBackup",
    "declared_slots",
    "identical",
    "is_own_generator",
    "neutral_context",
    "preserved",
    "python_random_state",
    "random_state_preserved",
]
