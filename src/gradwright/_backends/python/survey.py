"""Runs a Function on its example, to learn what its operators have to declare."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._capture.function import FunctionRefused
from ..._capture.function_recording import Request
from ..._capture.signature import Hole, can_require_grad, example_copy, fill, is_ordinary, is_plain
from ..._capture.symbols import ACTIVE
from ..._capture.tensors.leaving import ADDRESSES, stop_at_address
from ..._contract.late import REFUSAL, has_late
from ..._findings import codes
from ..._findings.errors import summary
from ..._findings.finding import blame, defined_at
from ..._ir.graph import Kind
from ..._objects.deadline import MIN_PATIENCE, SLOWDOWN, TooSlow, deadline
from ..._objects.state import Snapshot, identical, neutral_context, preserved
from ..._objects.trees import as_outputs, leaves, tensors_in
from ..._torch_private.apply import intercept_apply, stock_apply
from ..._torch_private.functions import storage_id, version
from ..._torch_private.modes import pack_hook
from .calls import PythonCall, pickled, register
from .shapes import Size, guess, variations


@dataclass(frozen=True)
class Survey:
    text: str
    call: PythonCall
    # The example's outputs, followed by the overwritten inputs, and a guess at the shape of each.
    results: list[torch.Tensor]
    sizes: list[tuple[Size, ...]]
    # For each of those, a device or the input whose device it has.
    devices: list[torch.device | int]
    # By output: the input that it is, if that was marked dirty, and those that it shares memory with.
    dirty: dict[int, int]
    views: dict[int, list[int]]


class _NoAddresses(TorchFunctionMode):
    """Keeps a C kernel from running in a branch that the model's example doesn't take. A guard then excludes it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ADDRESSES:
            raise stop_at_address(ACTIVE.get(), f"{func.__name__}()")
        return func(*args, **(kwargs or {}))


def _in_untaken_branch() -> bool:
    recorder = ACTIVE.get(None)
    scopes = recorder.scopes if recorder else []
    return any(scope.undo is not None and scope.fork is not None and not scope.fork.is_loop for scope in scopes)


def _run(request: Request, examples: Sequence[Any]) -> tuple[list[Any], Any]:
    """The values that the Function got, which are copies, and what it returned."""
    values = [
        example_copy(value, index in request.tracked and can_require_grad(value)).clone()
        if isinstance(value, torch.Tensor)
        else torch.Size(value)
        if isinstance(value, list)
        else value
        for index, value in enumerate(examples)
    ]
    args = fill(request.template, values)
    before = Snapshot().add(args)
    with _NoAddresses() if _in_untaken_branch() else contextlib.nullcontext():
        returned = stock_apply(request.function)(*args)
    if before.changes():
        message = f"{request.function.__name__} changes an object among its arguments, of which it would get a copy"
        raise FunctionRefused(codes.SIDE_EFFECT(message, defined_at(request.function.forward)))
    return values, returned


def _check_arguments(request: Request) -> None:
    name, where = request.function.__name__, defined_at(request.function.forward)
    if has_late(request.template):
        raise FunctionRefused(codes.CONSTRUCT(REFUSAL[0], where, help=REFUSAL[1]))
    if request.attributes or not all(map(is_ordinary, tensors_in(list(request.examples)))):
        message = f"{name} gets a tensor that isn't a plain dense one, or that has attributes of its own"
        raise FunctionRefused(codes.SIGNATURE(message, where))
    for position, arg in enumerate(request.template, 1):
        try:
            pickled(arg)
        except Exception as error:
            message = f"argument {position} of {name} can't be stored in a file ({summary(error)})"
            advice = "Pass tensors as arguments of their own, and define functions and classes at a module's top level."
            raise FunctionRefused(codes.SIGNATURE(message, where, help=advice)) from None


def _output_template(request: Request, returned: Any) -> Any:
    template: list[Any] = []
    for output in as_outputs(returned) if isinstance(returned, tuple) else (returned,):
        if isinstance(output, torch.Tensor) and is_ordinary(output):
            template.append(Hole(sum(type(item) is Hole for item in template), Kind.TENSOR))
        elif all(map(is_plain, leaves(output))):
            template.append(output)
        else:
            message = f"{request.function.__name__}.forward returns a {type(output).__name__}"
            advice = "Return a dense tensor, or a flat tuple of those."
            raise FunctionRefused(codes.SIGNATURE(message, defined_at(request.function.forward), help=advice))
    if Hole not in map(type, template):
        message = f"{request.function.__name__}.forward returns no tensor"
        raise FunctionRefused(codes.SIGNATURE(message, defined_at(request.function.forward)))
    return tuple(template) if isinstance(returned, tuple) else template[0]


def _without_gradient(request: Request) -> tuple[int, ...]:
    """The inputs that get None from backward."""
    leaves = {index: example_copy(request.examples[index], True) for index in _differentiable(request)}
    values = [leaves.get(index, value) for index, value in enumerate(request.examples)]
    values = [value.clone() if isinstance(value, torch.Tensor) else value for value in values]
    try:
        outputs = tensors_in(stock_apply(request.function)(*fill(request.template, values)))
        total = sum(output.sum().real for output in outputs if output.requires_grad)
        grads = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)  # type: ignore[arg-type]
    except Exception:
        # Then so does the operator's backward.
        return ()
    return tuple(index for index, grad in zip(leaves, grads, strict=True) if grad is None)


def _differentiable(request: Request) -> list[int]:
    return [index for index in request.tracked if can_require_grad(request.examples[index])]


def survey(request: Request) -> Survey:
    """Raises `FunctionRefused`."""
    _check_arguments(request)
    name, where = request.function.__name__, defined_at(request.function.forward)
    hooked = pack_hook() is not None
    with neutral_context(own_hooks=hooked), intercept_apply(None), preserved(request.template):
        arguments, start = Snapshot().add(request.template), time.monotonic()
        try:
            values, returned = _run(request, request.examples)
        except FunctionRefused:
            raise
        except Exception as error:
            message = f"{name} fails in eager: {summary(error)}"
            raise FunctionRefused(codes.EAGER_FAILS(message, blame(error) or where)) from error
        patience = max(MIN_PATIENCE, SLOWDOWN * (time.monotonic() - start))
        template, outputs = _output_template(request, returned), tensors_in(returned)
        without_gradient = _without_gradient(request)
        if arguments.changes():
            message = f"the backward of {name} changes an object among its arguments, of which it would get a copy"
            raise FunctionRefused(codes.SIDE_EFFECT(message, where))
        tensors = {index: value for index, value in enumerate(values) if isinstance(value, torch.Tensor)}
        dirty = {n: index for n, output in enumerate(outputs) for index, t in tensors.items() if output is t}
        dirty = {n: index for n, index in dirty.items() if version(tensors[index])}
        overwritten = [i for i, t in tensors.items() if version(t) or not identical(t, request.examples[i])]
        results = outputs + [values[index] for index in overwritten]
        trials = [(request.examples, results)]
        for examples in variations(request.examples):
            with contextlib.suppress(Exception, TooSlow), deadline(patience):
                values, returned = _run(request, examples)
                if len(others := tensors_in(returned)) == len(outputs):
                    trials.append((examples, others + [values[index] for index in overwritten]))
    differentiable = tuple(output.requires_grad for output in outputs)
    call = PythonCall(
        request.function, request.template, template, tuple(overwritten), without_gradient, differentiable
    )
    sizes = [guess([(given, got[n].shape) for given, got in trials]) for n in range(len(results))]
    views = {
        n: [i for i, t in tensors.items() if storage_id(t) == storage_id(output)] for n, output in enumerate(outputs)
    }
    devices = [next((i for i, t in tensors.items() if t.device == r.device), r.device) for r in results]
    return Survey(register(call), call, [r.detach().to("meta") for r in results], sizes, devices, dirty, views)
