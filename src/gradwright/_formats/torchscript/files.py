"""Reads and writes `.pt` archives."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..archive import add_extras as add_extras


@contextmanager
def quietly() -> Iterator[None]:
    """`torch.jit` warns that it is deprecated, and about attributes that it doesn't need."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def save(module: Any) -> bytes:
    buffer = io.BytesIO()
    with quietly():
        torch.jit.save(module, buffer)
    return buffer.getvalue()


def load(data: bytes, device: torch.device | None = None) -> Any:
    with quietly():
        return torch.jit.load(io.BytesIO(data), map_location=device)
