"""The operators whose results have sizes that we can tell, and the one spelling that each gets in typed IR."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._torch_private.operators import Overload, schema
from ..effects import has_effect
from ..errors import checks_values
from ..facts import is_elementwise, leaves_uninitialised
from ..graph import Aten, Kind, Node, Value, values_in
from ..interpret import call_aten
from .builder import Dims, Typed, Untyped, is_tensor
from .nodes import Inlined, Known

aten = torch.ops.aten
# Eager rounds the 16-bit types inside its own backward kernels, which a rule can't follow.
DTYPES = (torch.float32, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
REDUCTIONS = ("sum", "mean", "amax", "amin", "max", "min")
RESHAPES = ("view", "reshape")
_VIEWS = (*RESHAPES, "alias", "detach", "expand", "permute", "contiguous")
_EXAMPLES = {Kind.INT: 1, Kind.FLOAT: 1.0, Kind.BOOL: True}

# An operator, its arguments, and the dtype and sizes of its result.
Form = tuple[Overload, tuple[Any, ...], torch.dtype | None, Dims]
_FORMS: dict[str, Callable[[Typed, Aten], Form]] = {}


def _form(names: str) -> Callable[[Callable[[Typed, Aten], Form]], Any]:
    return lambda function: _FORMS.update(dict.fromkeys(names.split(), function)) or function


def is_view(node: Node) -> bool:
    """Whether the result of a typed node may share the memory of an argument."""
    if isinstance(node, Inlined):
        return base_of(node.results[0], {each.results[0]: each for each in node.forward}) in node.args
    return isinstance(node, Known) and node.name in _VIEWS


def base_of(value: Value, makers: dict[Value, Any]) -> Value:
    """The tensor whose memory `value` has, as far as `makers` of typed nodes shows."""
    while isinstance(node := makers.get(value), Known) and is_view(node):
        value = node.args[0]
    return value


def _axis(dim: Any, rank: int) -> int:
    if not isinstance(dim, int) or not -max(rank, 1) <= dim < max(rank, 1):
        raise Untyped("a dimension is computed, or out of range")
    return dim % max(rank, 1)


def _sizes(given: Any) -> tuple[Any, ...]:
    if not isinstance(given, tuple):
        raise Untyped("a shape's length is computed")
    return given


def broadcast(typed: Typed, shapes: list[Dims]) -> Dims:
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(dims)) + dims for dims in shapes), strict=True)
    return tuple(functools.reduce(typed.same, [dim for dim in column if dim != 1] or [1]) for column in columns)


@functools.cache
def _dtype_of(op: Overload, outline: tuple[tuple[Any, Any], ...]) -> torch.dtype:
    """Each item of `outline` is a tensor's dtype and whether it has dimensions, or a constant's type and value."""
    args = [
        torch.ones((1,) * value, dtype=kind, device="cpu") if isinstance(kind, torch.dtype) else value
        for kind, value in outline
    ]
    dtype: torch.dtype = call_aten(op, args).dtype
    return dtype


def _elementwise(typed: Typed, node: Aten) -> Form:
    tensors = [arg for arg in node.args if is_tensor(arg)]
    if not tensors or any(isinstance(arg, tuple) for arg in node.args):
        raise Untyped(f"{node.name} takes a list")
    dims = broadcast(typed, [typed.shape(tensor) for tensor in tensors])
    plain: list[Any] = [
        _EXAMPLES[arg.kind] if isinstance(arg, Value) and not is_tensor(arg) else arg for arg in node.args
    ]
    outline: Any = tuple((arg.dtype, bool(typed.shape(arg))) if is_tensor(arg) else (type(arg), arg) for arg in plain)
    try:
        return node.op, node.args, _dtype_of(node.op, outline), dims
    except (RuntimeError, TypeError) as error:
        raise Untyped(f"{node.name} fails on these dtypes") from error


@_form("to type_as")
def _conversion(typed: Typed, node: Aten) -> Form:
    named, tensor = node.named, node.args[0]
    dims, other = typed.shape(tensor), named.get("other")
    dtype = named.get("dtype") or tensor.dtype
    if other is not None:
        typed.shape(other)
        dtype = other.dtype
    stays = named.get("device") in (None, typed.device) and named.get("layout") in (None, torch.strided)
    if not stays or named.get("pin_memory") or named.get("memory_format") not in (None, torch.preserve_format):
        raise Untyped("a tensor is moved")
    if dtype is tensor.dtype and named.get("copy"):
        return aten.clone.default, (tensor, None), dtype, dims
    return aten.to.dtype, (tensor, dtype, False, False, None), dtype, dims


@_form("alias detach contiguous")
def _same_tensor(typed: Typed, node: Aten) -> Form:
    return node.op, node.args, node.args[0].dtype, typed.shape(node.args[0])


def is_thin(before: Dims, after: Dims) -> bool:
    """Whether a reshape only adds or drops dimensions of size 1."""
    return [dim for dim in before if dim != 1] == [dim for dim in after if dim != 1]


def _reshaped(typed: Typed, node: Aten, sizes: tuple[Any, ...]) -> Form:
    tensor = node.args[0]
    before = typed.shape(tensor)
    if typed.example(sizes).count(-1) == 1:
        position = typed.example(sizes).index(-1)
        typed.as_in_example(sizes[position], "a size")
        rest = typed.product([*sizes[:position], *sizes[position + 1 :]])
        sizes = (*sizes[:position], typed.number("floordiv", typed.product(before), rest), *sizes[position + 1 :])
    after = tuple(map(typed.size, sizes))
    if is_thin(typed.example(before), typed.example(after)):
        kept = iter(typed.same_dims(*(tuple(dim for dim in dims if dim != 1) for dims in (before, after))))
        after = tuple(dim if dim == 1 else next(kept) for dim in after)
        return aten.view.default, (tensor, after), tensor.dtype, after
    for dim in after:
        typed.assume(typed.number("ge", dim, 0), "a size isn't negative")
    typed.same(typed.product(before), typed.product(after))
    op = aten.view.default if node.name in ("view", "view_as", "unflatten") else aten.reshape.default
    return op, (tensor, after), tensor.dtype, after


@_form("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
def _reshape(typed: Typed, node: Aten) -> Form:
    dims, given = typed.shape(node.args[0]), node.args[1:]
    if node.name in RESHAPES:
        return _reshaped(typed, node, _sizes(given[0]))
    if node.name.endswith("_as"):
        return _reshaped(typed, node, typed.shape(given[0]))
    if node.name == "flatten":
        first, last = (_axis(dim, len(dims)) for dim in given[:2])
        return _reshaped(typed, node, (*dims[:first], typed.product(dims[first : last + 1]), *dims[last + 1 :]))
    if node.name == "squeeze":
        chosen = given[0] if given and isinstance(given[0], tuple) else given or range(len(dims))
        axes = {_axis(dim, len(dims)) for dim in chosen}
        for axis in axes if dims else ():
            typed.assume(dims[axis] == 1 or typed.number("ne", dims[axis], 1), "a squeezed size isn't 1")
        return _reshaped(typed, node, tuple(dim for i, dim in enumerate(dims) if i not in axes or dim != 1))
    axis, is_new = _axis(given[0], len(dims) + (node.name == "unsqueeze")), node.name == "unsqueeze"
    return _reshaped(typed, node, (*dims[:axis], *((1,) if is_new else _sizes(given[1])), *dims[axis + (not is_new) :]))


@_form("expand expand_as")
def _expand(typed: Typed, node: Aten) -> Form:
    tensor, given = node.args[:2]
    sizes = typed.shape(given) if is_tensor(given) else _sizes(given)
    own = (1,) * (len(sizes) - len(typed.shape(tensor))) + typed.shape(tensor)
    sizes = tuple(dim if size == -1 else typed.size(size) for dim, size in zip(own, sizes, strict=True))
    if any(size < 0 for size in typed.example(sizes)):
        raise Untyped("a size of -1 is computed")
    dims = tuple(size if dim == 1 else typed.same(dim, size) for dim, size in zip(own, sizes, strict=True))
    return aten.expand.default, (tensor, dims, False), tensor.dtype, dims


@_form("t transpose permute")
def _permute(typed: Typed, node: Aten) -> Form:
    tensor, dims = node.args[0], typed.shape(node.args[0])
    order = list(range(len(dims)))
    if node.name == "permute":
        order = [_axis(dim, len(dims)) for dim in _sizes(node.args[1])]
    elif dims:
        first, second = (_axis(dim, len(dims)) for dim in node.args[1:] or (0, -1))
        order[first], order[second] = second, first
    return aten.permute.default, (tensor, tuple(order)), tensor.dtype, tuple(dims[axis] for axis in order)


def reduced_axes(named: dict[str, Any], rank: int) -> tuple[int, ...]:
    given = named.get("dim") or range(rank)
    return tuple(sorted({_axis(dim, rank) for dim in given})) if rank else ()


@_form(" ".join(REDUCTIONS))
def _reduction(typed: Typed, node: Aten) -> Form:
    named, tensor = node.named, node.args[0]
    if "other" in named:
        return _elementwise(typed, node)
    dims = typed.shape(tensor)
    if named.get("dtype") or not tensor.dtype.is_floating_point or not isinstance(named.get("dim") or (), tuple):
        raise Untyped(f"{node.name} changes the dtype")
    axes, keepdim = reduced_axes(named, len(dims)), named.get("keepdim", False)
    left = tuple(1 if axis in axes else dim for axis, dim in enumerate(dims) if keepdim or axis not in axes)
    return node.op, node.args, tensor.dtype, left


@_form("linear")
def _linear(typed: Typed, node: Aten) -> Form:
    tensor, weight, bias = node.args
    dims, own = typed.shape(tensor), typed.shape(weight)
    if len(own) != 2 or not dims or weight.dtype is not tensor.dtype:
        raise Untyped("linear has an unusual weight")
    typed.same(dims[-1], own[1])
    if bias is not None:
        typed.same_dims(typed.shape(bias), own[:1])
    return node.op, node.args, tensor.dtype, (*dims[:-1], own[0])


@_form("mm")
def _product(typed: Typed, node: Aten) -> Form:
    (rows, inner), (other, columns) = map(typed.shape, node.args)
    typed.same(inner, other)
    return node.op, node.args, node.args[0].dtype, (rows, columns)


@_form("zeros ones full scalar_tensor")
def _factory(typed: Typed, node: Aten) -> Form:
    named = node.named
    dims = tuple(map(typed.size, _sizes(named.get("size", ()))))
    is_plain = (named.get("device") or torch.device("cpu")) == typed.device and named.get("layout") in (
        None,
        torch.strided,
    )
    if not is_plain or named.get("names") or named.get("pin_memory"):
        raise Untyped("a tensor is made elsewhere")
    dtype = named.get("dtype") or node.results[0].dtype
    args = tuple({**named, "dtype": dtype, **({"size": dims} if "size" in named else {})}.values())
    return node.op, args, dtype, dims


def typed_node(typed: Typed, node: Aten) -> Known:
    """`node` in its usual spelling, with a new result. It is not yet added to any block."""
    form = _FORMS.get(node.name) or (_elementwise if is_elementwise(node) else None)
    returns_self = form is _elementwise and schema(node.op).formals[0].aliased
    if form is None or returns_self or schema(node.op).returns != ("Tensor",) or has_effect(node):
        raise Untyped(f"{node.name} isn't fused")
    if checks_values(node) or leaves_uninitialised(node):
        raise Untyped(f"{node.name} may raise")
    for value in values_in(node.args):
        if value.dtype not in DTYPES if value.kind is Kind.TENSOR else value.kind not in _EXAMPLES:
            raise Untyped(f"{node.name} works on {value.dtype or value.kind.value}")
    op, args, dtype, dims = form(typed, node)
    if dtype not in DTYPES:
        raise Untyped(f"{node.name} gives {dtype}")
    return Known(args, [typed.tensor(dtype, dims, node.results[0].name)], node.location, op, grad_mode=node.grad_mode)


def changes_nothing(typed: Typed, node: Known) -> bool:
    """Whether `node` gives its argument again, but for the identity of the tensor."""
    tensor, result = node.args[0], node.results[0]
    if node.name == "permute":
        return list(node.args[1]) == sorted(node.args[1])
    if node.name in (*RESHAPES, "expand", "alias", "to"):
        return tensor.dtype is result.dtype and typed.shape(tensor) == typed.shape(result)
    return False


def with_defaults(op: Overload, args: tuple[Any, ...], **named: Any) -> tuple[Any, ...]:
    return args + tuple(named.get(formal.name, formal.default) for formal in schema(op).formals[len(args) :])


def apply(typed: Typed, op: Overload, *args: Any, **named: Any) -> Value:
    """Adds `op`, for code that is never differentiated. Missing arguments get their defaults."""
    node = typed_node(typed, Aten(with_defaults(op, args, **named), [Value(Kind.TENSOR)], typed.where, op))
    if changes_nothing(typed, node):
        given: Value = args[0]
        return given
    typed.add(node)
    return node.results[0]
