"""`gw.compile(Function, backend="python")`: the Function as it is, and one opaque operator to `torch.compile`."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._backends.python import operators
from .._backends.python.calls import as_tensor
from .._backends.python.shapes import reader
from .._backends.python.survey import Survey, survey
from .._capture.function import FunctionRefused
from .._capture.function_recording import Request
from .._capture.signature import Hole, argument_template, holes, positional_arguments, template_key
from .._findings import codes
from .._findings.errors import Unsupported
from .._ir.graph import Kind
from .._objects.trees import tree_map
from .._pickles import pickled
from .._torch_private.apply import intercept_apply
from .._torch_private.library import outside_tracing
from .._torch_private.modes import is_observed
from .._torch_private.tracing import example_of
from .op import Op

_OPS: weakref.WeakValueDictionary[int, "PythonOp"] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


class PythonOp(Op):
    """Unlike `Op` it has a `__dict__`, without which torch.compile would take the Function's for its own."""

    def __init__(self, function: type[torch.autograd.Function]) -> None:
        super().__init__(function, "python")
        # `Op` passes other attributes on to the Function.
        vars(self).update(_number=next(_numbers), _first=[], _surveys={})
        _OPS[self._number] = self

    @property
    def backend(self) -> str:
        return "python"

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return self._as_python(args, kwargs)
        if kwargs or not _fits_a_graph(args):
            return _outside_the_graph(self, args, kwargs)
        tensors = _in_the_graph(self._number, *args)
        layout = _latest_layout(self._number)
        if not layout:
            return tensors[0]
        return tuple(tensors[index] if index >= 0 else constant for index, constant in layout)

    __call__ = apply

    def _as_python(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._first and not kwargs and _fits_a_graph(args) and not is_observed():
            self._first.append(tree_map(lambda leaf: leaf.detach().clone() if torch.is_tensor(leaf) else leaf, args))
        # A compiled model around this Op would try to generate code.
        with intercept_apply(None):
            return self._function.apply(*args, **kwargs)

    def _survey(self, template: tuple[Any, ...], values: list[Any]) -> Survey:
        """While it is traced there are no values. So it runs on made-up ones, or else on its first call's."""
        outlines = [(v.dtype, v.device, *map(example_of, v.shape)) if torch.is_tensor(v) else None for v in values]
        key = template_key(template), *outlines, *(example_of(v) for v in values if isinstance(v, torch.SymInt))
        if key not in self._surveys:
            with outside_tracing():
                self._surveys[key] = self._first_survey(template, values)
        found: Survey = self._surveys[key]
        vars(self)["_latest"] = found.call.outputs
        return found

    def _first_survey(self, template: tuple[Any, ...], values: list[Any]) -> Survey:
        failure = None
        for examples in itertools.chain(_made_up(values), self._first_values(template, values)):
            try:
                return survey(Request(self._function, template, examples))
            except FunctionRefused as refusal:
                if refusal.findings[0].code != codes.EAGER_FAILS.number:
                    raise
                failure = refusal.findings[0]
        assert failure is not None
        message = f"the shapes of the results can't be found, since on made-up values {failure.message}"
        raise Unsupported(codes.SIGNATURE(message, failure.cause, help="Call it once before torch.compile does."))

    def _first_values(self, template: tuple[Any, ...], values: list[Any]) -> Iterator[list[Any]]:
        for first in self._first:
            found: list[Any] = []
            own = argument_template(positional_arguments(self._function, first, {}), lambda leaf: None, found)
            types = [[(v.dtype, v.dim()) for v in side if torch.is_tensor(v)] for side in (found, values)]
            if template_key(own) == template_key(template) and types[0] == types[1]:
                yield found

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled(self, self._function, "python")


def _fits_a_graph(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(_fits_a_graph(item) for item in value)
    return value is None or isinstance(value, torch.Tensor | int | float | str | torch.dtype | torch.device)


def _made_up(values: list[Any]) -> Iterator[list[Any]]:
    """Values in (0, 1) first, and then with each square matrix made positive definite."""
    generator = torch.Generator().manual_seed(0)

    def real(value: Any, definite: bool) -> Any:
        if not isinstance(value, torch.Tensor):
            return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value
        shape = [example_of(size) for size in value.shape]
        made = torch.rand(shape, generator=generator) * 0.8 + 0.1
        if definite and len(shape) > 1 and shape[-1] == shape[-2]:
            made = made @ made.mT + torch.eye(shape[-1])
        return made.to(value.device, value.dtype)

    yield from ([real(value, definite) for value in values] for definite in (False, True))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(op: PythonOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._as_python(args, kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _latest_layout(number: int) -> tuple[tuple[int, Any], ...]:
    """A graph has only tensors. For each output just traced: its index among those, or -1 and the constant."""
    outputs = _OPS[number]._latest
    if type(outputs) is Hole:
        return ()
    return tuple((output.index, None) if type(output) is Hole else (-1, output) for output in outputs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_the_graph(number: int, *args: Any) -> tuple[torch.Tensor, ...]:
    op = _OPS[number]
    values: list[Any] = []
    symbols = {torch.SymInt: Kind.INT, torch.SymFloat: Kind.FLOAT}
    complete = positional_arguments(op._function, args, {})
    template = argument_template(complete, lambda leaf: symbols.get(type(leaf)), values)
    found = op._survey(template, values)
    if not all(size.fits for sizes in found.sizes for size in sizes):
        # Asking for a size makes the graph specific to it.
        for value in values:
            list(map(int, getattr(value, "shape", ())))
    like = []
    for result, sizes, source in zip(found.results, found.sizes, found.devices, strict=True):
        device = source if isinstance(source, torch.device) else values[source].device
        like.append(
            torch.zeros((), dtype=result.dtype, device=device).expand([size.of(reader(values)) for size in sizes])
        )
    tensors = [as_tensor(hole.kind, values[hole.index]) for hole in holes(template)]
    tracked = Request(op._function, template, values).tracked
    tensors = [tensor if index in tracked else tensor.detach() for index, tensor in enumerate(tensors)]
    *results, _ = operators.FORWARD(found.text, like, tensors, [], next(_numbers))
    count = len(found.call.differentiable)
    for index, changed in zip(found.call.overwritten, results[count:], strict=True):
        position = next((n for n, dirty in found.dirty.items() if dirty == index), None)
        with torch.no_grad() if position is None else contextlib.nullcontext():
            values[index].copy_(changed if position is None else results[position])
        if position is not None:
            results[position] = values[index]
    return tuple(results[:count])
