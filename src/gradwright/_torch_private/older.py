"""Stand-ins for what the tracer of an older torch lacks. Each is in place only while we export."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses import fake_impls
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .changes import torch_release

aten = torch.ops.aten
# Whether `linalg.solve` factors the transpose of a contiguous matrix. Its backward counts on that choice.
SOLVE_TRANSPOSES = torch_release() < (2, 11)
# Whether the backward of `det` has a way of its own for a single element.
DET_HAS_SHORTCUT = torch_release() >= (2, 12)


@contextlib.contextmanager
def _entered(table: dict[Any, Any], key: Any, value: Any) -> Iterator[None]:
    """Only this entry is put back afterwards, since torch may add others meanwhile."""
    before, table[key] = table[key], value
    try:
        yield
    finally:
        table[key] = before


def _place(index: Any, size: Any) -> Any:
    """Where a bound of a slice lies, or None if its sign is unknown."""
    if statically_known_true(index >= sys.maxsize):
        return size
    if statically_known_true(index >= 0):
        return index if statically_known_true(index <= size) else torch.sym_min(index, size)
    if statically_known_true(index < 0):
        return size + index if statically_known_true(-index <= size) else torch.sym_max(size + index, 0)
    return None


def _slice(
    stock: Callable[..., Any],
    mode: Any,
    op: Any,
    x: Any,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Any:
    size = x.size(dim)
    first, last = _place(0 if start is None else start, size), size if end is None else _place(end, size)
    if first is None or last is None:
        return stock(mode, op, x, dim, start, end, step)
    span = last - first if statically_known_true(first <= last) else torch.sym_max(last - first, 0)
    sizes, strides = list(x.shape), list(x.stride())
    sizes[dim], strides[dim] = (span + step - 1) // step, strides[dim] * step
    return x.as_strided(sizes, strides, x.storage_offset() + first * x.stride(dim))


def _unique(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    values, *others = stock(*args, **kwargs)
    return values, *(other.new_empty(other.shape, dtype=torch.int64) for other in others)


def _diagonal(x: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:
    dims = [dim % x.dim() for dim in (dim1, dim2)]
    rows, columns = x.size(dim1) - max(-offset, 0), x.size(dim2) - max(offset, 0)
    others = [dim for dim in range(x.dim()) if dim not in dims]
    sizes = [*map(x.size, others), torch.sym_max(torch.sym_min(rows, columns), 0)]
    strides = [*map(x.stride, others), x.stride(dim1) + x.stride(dim2)]
    return x.as_strided(sizes, strides, x.storage_offset() + abs(offset) * x.stride(dim2 if offset > 0 else dim1))


@contextlib.contextmanager
def tracer_mended() -> Iterator[None]:
    """For the operators that an older torch traces wrongly, or by asking about sizes which then can't be free."""
    release, table = torch_release(), fake_impls.op_implementations_dict
    with contextlib.ExitStack() as stack:
        if release < (2, 13):
            # Pooling would ask whether a size is even.
            stack.enter_context(_entered(vars(torch._meta_registrations), "div_rtn", operator.floordiv))
        if release < (2, 12):
            # Indices and counts would have the dtype of the values.
            for op in (aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default):
                stack.enter_context(_entered(table, op, functools.partial(_unique, table[op])))
            # The length of `x[:3]` would count as depending on data.
            sliced = functools.partial(_slice, table[aten.slice.Tensor])
            stack.enter_context(_entered(table, aten.slice.Tensor, sliced))
        if release < (2, 11):
            # It would ask whether the diagonal is empty.
            stack.enter_context(_entered(torch._decomp.decomposition_table, aten.diagonal.default, _diagonal))
        yield


@torch.fx.node.has_side_effect
def _assert_factored(info: torch.Tensor, name: str, *, is_matrix: bool) -> None:
    reason = "not positive-definite" if "cholesky" in name else "singular"
    aten._assert_async.msg(~info.bool().any(), f"{name}: the matrix is {reason}")


def keep_checks(graph: torch.fx.Graph) -> None:
    """For a graph that will be traced again. An older torch drops the check of a factorisation as dead code."""
    if torch_release() < (2, 13):
        for node in list(graph.nodes):
            if node.target is aten._linalg_check_errors.default:
                node.target = _assert_factored


def _recurrent(unrolled: Callable[..., Any], x: torch.Tensor, state: Any, *settings: Any) -> Any:
    """The shapes that an LSTM or GRU gives. A tracer that looks inside gets the real thing."""
    if proxy_tensor.get_proxy_mode() is not None or not isinstance(x, torch._subclasses.FakeTensor):
        return unrolled(x, state, *settings)
    states, (*_, both_ways, batch_first) = state if isinstance(state, list | tuple) else [state], settings
    x = x.transpose(0, 1) if batch_first else x
    output = x.new_empty([x.size(0), x.size(1), states[0].size(-1) * (2 if both_ways else 1)])
    return output.transpose(0, 1) if batch_first else output, *(each.new_empty(each.shape) for each in states)


@contextlib.contextmanager
def recurrent_layers_of_any_length() -> Iterator[None]:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    with contextlib.ExitStack() as stack:
        for op in (aten.lstm.input, aten.gru.input):
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(_entered(op.py_kernels, key, functools.partial(_recurrent, op.py_kernels[key])))
            op._dispatch_cache.clear()
        yield
