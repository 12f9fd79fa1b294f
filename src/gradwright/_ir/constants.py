"""Constants as ATen's boxed calls and TorchScript see them."""

from typing import Any

import torch

_ENUMS = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}


def encoded(constant: Any) -> Any:
    """Dtypes, layouts and memory formats become their numbers. Anything else stays."""
    if isinstance(constant, torch.dtype):
        return torch.ops.prim.dtype(torch.empty(0, dtype=constant, device="meta"))
    return _ENUMS[constant] if isinstance(constant, torch.layout | torch.memory_format) else constant
