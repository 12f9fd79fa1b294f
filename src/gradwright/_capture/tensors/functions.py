"""Torch functions, tensor methods and tensor attributes, by name. Most are the ATen operator of that name."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._findings import codes
from ..._ir.graph import Kind
from ..._torch_private.operators import overloads
from ..recorder import Recorder
from ..sequences import SymIter
from ..symbols import DeviceType, concrete, convert, number_kind, plain_number
from . import autograd, creation, leaving
from .binding import call, item, no_overload, try_call
from .indexing import get_item, set_item

Handler = Callable[..., Any]
MAX_LISTED = 64

_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"long": torch.int64, "int": torch.int32, "short": torch.int16, "char": torch.int8, "byte": torch.uint8}
_CASTS |= {"bool": torch.bool, "cfloat": torch.complex64, "cdouble": torch.complex128}
_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "div": "div", "floordiv": "floor_divide"}
_OPERATORS |= {"mod": "remainder", "pow": "pow", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or"}
_OPERATORS |= {"xor": "bitwise_xor", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_RENAMED = {f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs")}
_RENAMED |= {"__invert__": "bitwise_not", "__pos__": "positive", "ndimension": "dim", "nelement": "numel"}
_RENAMED |= {f"__{name}__": op for name, op in _OPERATORS.items()}
_RENAMED |= {f"__i{name}__": f"{op}_" for name, op in _OPERATORS.items() if name != "matmul"}
_REFLECTED = {f"__r{name}__": op for name, op in _OPERATORS.items()}
_LEAVING = leaving.ADDRESSES | leaving.VALUES
# TorchScript passes a bool to these as an int, which would change the dtype of the result.
_KEEPING_BOOL = frozenset(("add", "mul", "bitwise_and", "bitwise_or", "bitwise_xor"))
_HOOKS = frozenset(("register_hook", "register_post_accumulate_grad_hook"))
_DEVICE_FLAGS = {f"is_{name}": name for name in ("cpu", "cuda", "mps", "xpu", "meta", "xla")}
_LAYOUT_FACTS = frozenset(("is_sparse", "is_sparse_csr", "is_quantized", "is_nested", "is_mkldnn", "layout"))
_VIEWS = {"T": "numpy_T", "mT": "mT", "H": "matrix_H", "mH": "mH", "real": "real", "imag": "imag"}


def _size(recorder: Recorder, tensor: torch.Tensor, dim: Any = None) -> Any:
    return recorder.fact("sizes", tensor) if dim is None else recorder.fact("size", tensor, dim)


def rows(recorder: Recorder, tensor: torch.Tensor) -> SymIter:
    return SymIter(recorder.fact("size", tensor, 0), lambda index: call(recorder, "select", tensor, 0, index))


def _stride(recorder: Recorder, tensor: torch.Tensor, dim: Any = None) -> Any:
    if dim is None:
        return tuple(recorder.fact("stride", tensor, d) for d in range(recorder.fact("dim", tensor)))
    return recorder.fact("stride", tensor, dim)


def _is_contiguous(recorder: Recorder, tensor: torch.Tensor, memory_format: Any = torch.contiguous_format) -> Any:
    rank = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format)
    if rank is not None and int(recorder.fact("dim", tensor)) != rank:
        return False
    if rank is not None:
        tensor = call(recorder, "movedim", tensor, 1, -1)
    return recorder.fact("is_contiguous", tensor)


def _nonzero(recorder: Recorder, tensor: torch.Tensor, as_tuple: bool = False) -> Any:
    return call(recorder, "nonzero_numpy" if as_tuple else "nonzero", tensor)


def _element_size(recorder: Recorder, tensor: torch.Tensor) -> Any:
    return recorder.fact("dtype", tensor).concrete().itemsize


def _text(recorder: Recorder, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> str:
    recorder.refuse(codes.ESCAPE, "a tensor's values are turned into text here")
    return ""


def _is_few_integers(example: torch.Tensor) -> bool:
    """Such as the sizes of a split. Any other list is taken to be data, which would leave PyTorch for good."""
    return example.dtype in (torch.int32, torch.int64) and example.numel() <= MAX_LISTED


def _integers(recorder: Recorder, tensor: torch.Tensor) -> Any:
    if int(recorder.fact("dim", tensor)) == 0:
        return item(recorder, tensor)
    return [_integers(recorder, row) for row in rows(recorder, tensor)]


def _fact(name: str) -> Handler:
    return lambda recorder, tensor: recorder.fact(name, tensor)


# Handled here even where PyTorch implements them in Python.
HANDLERS: dict[str, Handler] = {
    **{name: _fact(name) for name in ("numel", "is_floating_point", "is_complex")},
    **{name: functools.partial(creation.to, dtype=dtype) for name, dtype in _CASTS.items()},
    "dim": lambda recorder, tensor: int(recorder.fact("dim", tensor)),
    "size": _size,
    "stride": _stride,
    "is_contiguous": _is_contiguous,
    "element_size": _element_size,
    "item": item,
    "nonzero": _nonzero,
    "to": creation.to,
    "type": creation.legacy_type,
    "cpu": functools.partial(creation.to, device="cpu"),
    "cuda": lambda recorder, tensor, device="cuda", **options: creation.to(recorder, tensor, device, **options),
    "tensor": creation.tensor,
    "as_tensor": creation.as_tensor,
    "asarray": creation.as_tensor,
    "from_numpy": creation.as_tensor,
    "new_tensor": creation.new_tensor,
    "new": lambda r, tensor, *args: creation.legacy_new(r, r.fact("dtype", tensor), r.fact("device", tensor), *args),
    "backward": autograd.backward,
    "retain_grad": autograd.retain_grad,
    "requires_grad_": autograd.set_requires_grad,
    "__getitem__": get_item,
    "__setitem__": set_item,
    "__len__": lambda recorder, tensor: recorder.fact("size", tensor, 0),
    "__iter__": lambda recorder, tensor: iter(rows(recorder, tensor)),
    "__bool__": _fact("item_bool"),
    "is_nonzero": _fact("item_bool"),
    "__float__": _fact("item_float"),
    "__int__": _fact("item_int"),
    "__index__": lambda recorder, tensor: convert(item(recorder, tensor), Kind.INT),
    "__hash__": lambda recorder, tensor: id(tensor),
    "__repr__": _text,
    "__format__": _text,
    "__deepcopy__": lambda recorder, tensor, memo: creation.from_data(recorder, tensor),
}


def is_handled(name: str) -> bool:
    return name in HANDLERS or name in _RENAMED or name in _REFLECTED or name in _LEAVING or name in _HOOKS


def _number_first(recorder: Recorder, name: str, number: Any, tensor: torch.Tensor, **kwargs: Any) -> Any:
    """Operators that have no overload for a number on the left."""
    if name in ("add", "mul", "multiply") and not kwargs:
        return call(recorder, name, tensor, number)
    if name in ("sub", "subtract") and not kwargs:
        return call(recorder, "rsub", tensor, number)
    recorder.fact("dtype", tensor).concrete()
    dtype = torch.result_type(recorder.example(number), recorder.example(tensor))
    return call(recorder, name, call(recorder, "scalar_tensor", number, dtype=dtype), tensor, **kwargs)


def _fixed_as_it_is(recorder: Recorder, tensor: torch.Tensor) -> bool:
    """Guards the values of a tensor that follows from the model's weights. False for any other."""
    example = recorder.example(tensor).detach()
    if example.numel() > creation.MAX_LITERAL or example.isnan().any() or not recorder.is_steady(tensor):
        return False
    concrete([recorder.fact("dtype", tensor), recorder.fact("sizes", tensor)])
    fixed = creation.from_data(recorder, example.flatten().tolist(), example.dtype, recorder.fact("device", tensor))
    same = recorder.fact(
        "item_bool",
        call(recorder, "all", call(recorder, "eq", call(recorder, "reshape", tensor, (example.numel(),)), fixed)),
    )
    recorder.guard(same, "the weights behind this tensor keep their values, since its data leaves PyTorch")
    return True


def call_function(recorder: Recorder, name: str, args: Sequence[Any], kwargs: dict[str, Any], *, method: bool) -> Any:
    """Record `torch.name(*args)`, or with `method`, `args[0].name(*args[1:])`."""
    args = [plain_number(arg) for arg in args]
    if name == "register_hook":
        return recorder.add_hook(*args, **kwargs)
    if name in _HOOKS:
        recorder.refuse(codes.HOOK, "a gradient hook is Python code, which a shipped file can't carry")
        return None
    if name in ("tolist", "numpy", "__array__") and len(args) == 1:
        is_constant = recorder.arg(args[0]) in recorder.constants
        if name == "tolist" and not is_constant and _is_few_integers(recorder.example(args[0])):
            return _integers(recorder, args[0])
        if is_constant or _fixed_as_it_is(recorder, args[0]):
            return recorder.example(args[0]).tolist() if name == "tolist" else recorder.lend(args[0], **kwargs)
    if name not in HANDLERS and complex in map(type, args) and (tensors := list(filter(torch.is_tensor, args))):
        args = [creation.complex_operand(recorder, a, tensors[-1]) if type(a) is complex else a for a in args]
    if name in leaving.ADDRESSES:
        raise leaving.stop_at_address(recorder, f"{name}()")
    if name in leaving.VALUES:
        recorder.refuse(codes.ESCAPE, f"{name}() takes a tensor's data out of PyTorch")
        return leaving.call_outside(recorder, getattr(torch.Tensor, name), args, kwargs)
    if name in ("__rtruediv__", "__rdiv__"):
        return call(recorder, "mul", call(recorder, "reciprocal", args[0]), args[1])
    if name in _REFLECTED:
        name, args = _REFLECTED[name], args[::-1]
    name = _RENAMED.get(name, name)
    if name in HANDLERS:
        return HANDLERS[name](recorder, *args, **kwargs)
    if name == "where" and method and len(args) > 1:
        args[:2] = args[1], args[0]
    elif name == "where" and method:
        kwargs["self"] = args.pop()
    elif name == "copy_" and len(args) > 1 and number_kind(args[1]):
        name, args = "fill_", args[:2]
    elif name.rstrip("_") in ("add", "sub") and len(args) == 3:
        kwargs["alpha"] = args.pop(1)
    elif name.rstrip("_") in ("addcmul", "addcdiv") and len(args) == 4:
        kwargs["value"] = args.pop(1)
    elif name.rstrip("_") in _KEEPING_BOOL and len(args) == 2 and number_kind(args[1]) is Kind.BOOL:
        args[1] = call(recorder, "scalar_tensor", args[1], dtype=torch.bool)
    elif name in ("mul_", "multiply_") and len(args) == 2 and number_kind(args[1]) is Kind.FLOAT:
        # Unlike the Python method, the overload for a number rounds it to the tensor's dtype first.
        args[1] = call(recorder, "scalar_tensor", args[1], dtype=torch.float64)
    elif name == "full" and number_kind(kwargs.get("fill_value", args[-1] if args else None)) is Kind.BOOL:
        kwargs = {"dtype": torch.bool, **{key: value for key, value in kwargs.items() if value is not None}}
    if (
        name == "where"
        and torch.get_default_dtype() is not torch.float32
        and {*map(number_kind, args[1:])} == {Kind.FLOAT}
    ):
        args[1] = call(recorder, "scalar_tensor", args[1])
    requires_grad = kwargs.pop("requires_grad", False)
    results = try_call(recorder, overloads(name), args, kwargs)
    if results is not None:
        return creation.with_grad(recorder, results[0], requires_grad)
    if len(args) == 2 and number_kind(args[0]) and isinstance(args[1], torch.Tensor):
        return _number_first(recorder, name, *args, **kwargs)
    if len(args) == 2 and number_kind(args[0]) is Kind.INT and number_kind(args[1]):
        first = call(recorder, "scalar_tensor", args[0], dtype=torch.int64)
        return call(recorder, name, first, args[1], **kwargs)
    raise no_overload(recorder, name, args, kwargs)


def get_attribute(recorder: Recorder, tensor: torch.Tensor, name: str) -> Any:
    """One of the properties that all tensors have."""
    if name in ("dtype", "device"):
        return recorder.fact(name, tensor)
    if name in _VIEWS:
        return call(recorder, _VIEWS[name], tensor)
    if name in _DEVICE_FLAGS:
        return DeviceType(recorder, recorder.fact("device", tensor)) == _DEVICE_FLAGS[name]
    if name in _LAYOUT_FACTS or name == "__class__":
        return getattr(tensor, name)
    readers: dict[str, Handler] = {
        "shape": _size,
        "ndim": HANDLERS["dim"],
        "itemsize": _element_size,
        "grad": autograd.grad_of,
        "data": lambda recorder, tensor: recorder.prim("data", tensor),
        "requires_grad": lambda recorder, tensor: recorder.requires_grad(tensor),
    }
    if name in readers:
        return readers[name](recorder, tensor)
    if name in leaving.ADDRESSES:
        raise leaving.stop_at_address(recorder, f".{name}")
    code = codes.HOOK if name == "grad_fn" else codes.CONSTRUCT
    recorder.refuse(code, f"a tensor's .{name} can't be recorded")
    return getattr(recorder.example(tensor), name)


def set_attribute(recorder: Recorder, tensor: torch.Tensor, name: str, value: Any) -> None:
    if name == "requires_grad":
        autograd.set_requires_grad(recorder, tensor, value)
    elif name == "grad" and recorder.tape is not None:
        autograd.set_grad(recorder, tensor, value)
    elif name == "data":
        call(recorder, "set_data", tensor, value)
    else:
        recorder.refuse(
            codes.SIDE_EFFECT,
            f"the attribute .{name} that is set on a tensor here would be lost",
            "Return the value instead.",
        )
