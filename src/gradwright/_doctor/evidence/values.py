"""Reading the user's tensors without changing them."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch

from ..._torch_private import autograd as private
from ..._torch_private.training import local_part

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
_WEIGHED = 1 << 12
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def tensors_among(values: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    for value in values:
        if type(value) in _PLAIN:
            yield value
        # A long list of numbers isn't worth a pass.
        elif depth and isinstance(value, tuple | list) and (len(value) < 64 or type(value[0]) not in (int, float)):
            yield from tensors_among(value, depth - 1)


def is_readable(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether `value` is an ordinary dense tensor whose memory is there. Sharding frees that of a live tensor."""
    if type(value) not in _PLAIN or value.is_nested or value.is_quantized:
        return False
    if not (value.is_cpu or (value.is_cuda and not torch.cuda.is_current_stream_capturing()) or value.is_mps):
        return False
    try:
        # Other layouts have no address. With no memory, the address is just the offset.
        return bool(value.data_ptr() > 16 * value.storage_offset())
    except RuntimeError:
        return False


def is_float(value: Any) -> TypeGuard[torch.Tensor]:
    return type(value) in _PLAIN and value.dtype in _FLOATS and is_readable(value)


def is_finite(value: Any) -> bool:
    """True also for what can't hold a NaN, or can't be read."""
    value = value if type(value) in _PLAIN else local_part(value)
    if not is_float(value):
        return True
    tensor = value.detach()
    # A sum is many times faster than isfinite, but can overflow.
    total = (tensor.sum(dtype=torch.float32) if tensor.element_size() == 2 else tensor.sum()).item()
    return total - total == 0 or bool(tensor.isfinite().all())


def worst(tensor: torch.Tensor) -> str:
    """ "NaN", "inf" or "-inf", for a tensor that isn't finite."""
    tensor = local_part(tensor).detach()
    return "NaN" if tensor.isnan().any() else "inf" if tensor.is_complex() or tensor.isposinf().any() else "-inf"


def largest(tensor: torch.Tensor) -> float:
    """The largest finite magnitude."""
    return float(tensor.detach().abs().nan_to_num(0.0, 0.0).max()) if is_float(tensor) else 0.0


def dense_part(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The numbers of a dense, sparse or sharded tensor, if they can be read."""
    if type(tensor) not in _PLAIN:
        tensor = local_part(tensor)
    elif tensor is not None and tensor.is_sparse:
        tensor = private.sparse_values(tensor)
    return tensor if is_float(tensor) else None


def norms(tensors: Sequence[torch.Tensor]) -> list[float]:
    """Each tensor's norm. It is NaN or inf only if an element is."""
    if not tensors:
        return []
    with torch.no_grad() if any(tensor.requires_grad for tensor in tensors) else contextlib.nullcontext():
        results = private.norms(tensors)
        together = not tensors[0].is_cpu and len({result.device for result in results}) == 1
        found: list[float] = torch.stack(list(results)).tolist() if together else [r.item() for r in results]
        if not math.isfinite(sum(found)):
            for index, tensor in enumerate(tensors):
                if found[index] == math.inf and is_finite(tensor):
                    scale = largest(tensor)
                    found[index] = scale * float(torch.linalg.vector_norm((tensor / scale).abs().float()))
    return found


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    return torch.arange(_WEIGHED, device=device) * 2654435762 + 1


def fingerprint(tensor: torch.Tensor) -> int:
    """A number that changes with the tensor's bytes. In a small tensor, it also changes with their order."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = tensor.view(_BITS[tensor.element_size()])
    if bits.numel() <= _WEIGHED:
        return int((bits.reshape(-1) * _weights(bits.device)[: bits.numel()]).sum())
    # Overflow loses an even number of changed signs, so they are counted from a sample.
    return hash((int(bits.sum(dtype=bits.dtype)), fingerprint(bits.reshape(-1)[:: bits.numel() // _WEIGHED + 1])))


def memory_of(tensor: torch.Tensor) -> range:
    """The addresses of the whole storage."""
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
