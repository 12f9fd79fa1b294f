"""Tensors from Python data, and conversions between dtypes and devices."""

import sys
from typing import Any

import torch

from ..._findings import codes
from ..._ir.graph import Kind
from ..._objects.trees import is_sequence, leaves, tree_map
from ..recorder import Recorder
from ..sequences import SymIter, SymList, SymSeq
from ..signature import can_require_grad
from ..symbols import DeviceType, Sym, concrete, concrete_hint, convert, number_kind, plain_number
from .autograd import set_requires_grad
from .binding import as_dtype, call, item

MAX_LITERAL = 65_536


def _nested(recorder: Recorder, data: Any) -> Any:
    """`data` as nested lists of numbers."""
    if isinstance(data, torch.Tensor):
        return item(recorder, data)
    if is_sequence(data) or type(data) in (range, SymIter, SymSeq, SymList):
        return [_nested(recorder, part) for part in data]
    return plain_number(data)


def from_data(recorder: Recorder, data: Any, dtype: Any = None, device: Any = None) -> Any:
    """`torch.tensor(data)`."""
    if isinstance(data, torch.Tensor):
        return to(recorder, call(recorder, "detach", data), dtype=dtype, device=device, copy=True)
    if type(data).__module__ == "numpy":
        dtype = torch.as_tensor(data.copy()).dtype if dtype is None else dtype
        data = data.tolist()
    inner = [leaf for leaf in leaves(data) if isinstance(leaf, torch.Tensor)]
    if inner and dtype is None:
        for tensor in inner:
            recorder.fact("dtype", tensor).concrete()
        dtype = torch.tensor(recorder.example(data)).dtype
    data = _nested(recorder, data)
    numbers = leaves(data)
    if complex in map(type, numbers):
        pairs = tree_map(lambda number: [number.real, number.imag], concrete(data))
        made = call(recorder, "view_as_complex", from_data(recorder, pairs, torch.float64))
        return to(recorder, made, dtype=torch.tensor(1j).dtype if dtype is None else dtype, device=device)
    if len(numbers) > MAX_LITERAL or None in map(number_kind, numbers):
        raise recorder.stop(
            codes.CONSTRUCT,
            f"a tensor can be made only from numbers, and at most {MAX_LITERAL:,} of them",
            "Build the tensor once, outside, and keep it as a buffer or pass it as an argument.",
        )
    example = torch.tensor(concrete_hint(data))
    dtype = example.dtype if dtype is None else dtype
    if example.dim() == 0:
        # Straight to the dtype, a value out of its range would raise instead of becoming infinite.
        wide = torch.float64 if example.is_floating_point() else torch.int64
        made = call(recorder, "scalar_tensor", data, dtype=wide)
    else:
        kind = Kind.FLOAT if example.is_floating_point() else Kind.INT
        flat = recorder.prim(f"from_{kind.value}s", tuple(convert(number, kind) for number in numbers))
        made = call(recorder, "view", flat, tuple(example.shape))
    return to(recorder, made, dtype=dtype, device=device)


def complex_operand(recorder: Recorder, number: complex, beside: torch.Tensor) -> Any:
    """A tensor that combines with `beside` as `number` does. The IR has no complex numbers of its own."""
    is_real = can_require_grad(recorder.example(beside))
    least = torch.complex64 if is_real else torch.tensor(1j).dtype
    return from_data(recorder, number, call(recorder, "promote_types", recorder.fact("dtype", beside), least))


def with_grad(recorder: Recorder, tensor: Any, requires_grad: Any) -> Any:
    return set_requires_grad(recorder, tensor, requires_grad) if type(requires_grad) is Sym or requires_grad else tensor


def tensor(recorder: Recorder, data: Any, dtype: Any = None, device: Any = None, requires_grad: Any = False) -> Any:
    return with_grad(recorder, from_data(recorder, data, dtype, device), requires_grad)


def as_tensor(recorder: Recorder, data: Any, dtype: Any = None, device: Any = None) -> Any:
    if isinstance(data, torch.Tensor):
        return to(recorder, data, dtype=dtype, device=device)
    if type(data).__module__ != "numpy":
        return from_data(recorder, data, dtype, device)
    # Eager shares the array's memory, and we copy it.
    lenders = [
        is_constant for array, is_constant in recorder.lent if sys.modules["numpy"].may_share_memory(array, data)
    ]
    if not all(lenders):
        raise recorder.stop(codes.ESCAPE, "this tensor would share its memory with another, by way of NumPy")
    made = from_data(recorder, data, dtype, device)
    if lenders:
        recorder.share_with_numpy(made)
    return made


def new_tensor(
    recorder: Recorder, like: Any, data: Any, dtype: Any = None, device: Any = None, requires_grad: Any = False
) -> Any:
    dtype = recorder.fact("dtype", like) if dtype is None else dtype
    return tensor(recorder, data, dtype, recorder.fact("device", like) if device is None else device, requires_grad)


def legacy_new(recorder: Recorder, dtype: Any, device: Any, *args: Any) -> Any:
    """`torch.FloatTensor(...)` and `x.new(...)`, which take either sizes or data."""
    if len(args) == 1 and isinstance(args[0], torch.Tensor):
        return call(recorder, "alias", args[0])
    if len(args) == 1 and number_kind(args[0]) is None and not isinstance(args[0], torch.Size):
        return from_data(recorder, args[0], dtype, device)
    return call(recorder, "empty", *(args or (0,)), dtype=dtype, device=device)


def to(recorder: Recorder, self: Any, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.to`, in all its forms."""
    flags = ["non_blocking", "copy"]
    for arg in [*args, *([kwargs.pop("other")] if "other" in kwargs else [])]:
        if isinstance(arg, torch.Tensor):
            kwargs.update(dtype=recorder.fact("dtype", arg), device=recorder.fact("device", arg))
        elif isinstance(arg, bool):
            kwargs[flags.pop(0)] = arg
        elif arg is not None:
            kwargs["device" if as_dtype(arg) is None else "dtype"] = torch.device(arg) if type(arg) is int else arg
    options = {key: value for key, value in kwargs.items() if value is not None}
    if "dtype" in options and "device" not in options:
        return call(recorder, "to", self, options.pop("dtype"), **options)
    return call(recorder, "to", self, layout=None, **options)


def legacy_type(recorder: Recorder, self: Any, dtype: Any = None, non_blocking: Any = False) -> Any:
    """`Tensor.type`."""
    if dtype is None:
        recorder.fact("dtype", self).concrete()
        DeviceType(recorder, recorder.fact("device", self)).concrete()
        return recorder.example(self).type()
    if as_dtype(dtype) is not None:
        return to(recorder, self, dtype)
    probe = torch.empty(0).type(dtype)
    return to(recorder, self, probe.device.type, probe.dtype)
