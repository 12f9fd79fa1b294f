"""Repeats a recording until its policy has settled."""

from collections.abc import Callable
from typing import TypeVar

from .policy import Policy, Restart

T = TypeVar("T")


def settled(policy: Policy, record: Callable[[], T]) -> T:
    """Each `Restart` has changed the policy in a way that can't be undone, so this ends."""
    while True:
        before = policy.learnt()
        try:
            return record()
        except Restart:
            if before == policy.learnt():
                raise RuntimeError("staging made no progress") from None
