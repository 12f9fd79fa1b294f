"""Calls of registered operators that are not ATen's. Each takes the machine first."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._ir.graph import Kind
from ..._objects.functions import in_torch
from ..._objects.trees import tensors_in
from ..._torch_private import library
from ..._torch_private.operators import Overload, operator_name, schema
from ..signature import is_plain
from ..symbols import DeviceType, concrete, convert, number_kind
from ..tensors import binding
from .attributes import Attributes

_NUMBERS = {"int": Kind.INT, "SymInt": Kind.INT, "float": Kind.FLOAT}


def as_python(m: Attributes, op: Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of `op` through the Python that it was defined by, or NotImplemented."""
    formals = schema(op).formals
    values = binding.arrange(formals, args, kwargs)
    if values is None:
        return NotImplemented
    given = {f.name: _as_dispatched(f.default if v is f else v, f.type) for f, v in zip(formals, values, strict=True)}
    positional = [given[formal.name] for formal in formals if not formal.keyword_only]
    keywords = {formal.name: given[formal.name] for formal in formals if formal.keyword_only}
    tensors = tensors_in([positional, keywords])
    if not tensors or library.is_compiled(op):
        return NotImplemented
    device = m.recorder.example(tensors[0]).device
    if library.depends_on_device(op):
        DeviceType(m.recorder, m.recorder.fact("device", tensors[0])).concrete()
    examples = m.recorder.example(positional), {key: m.recorder.example(value) for key, value in keywords.items()}
    kernel = library.python_kernel(op, *examples, device, with_autograd=True)
    if kernel is not None and in_torch(kernel.__code__) and (parts := library.autograd_parts(op)) is not None:
        forward = library.python_kernel(op, *examples, device, with_autograd=False)
        if forward is None or keywords or any(f.written or "List[Tensor]" in f.type for f in formals):
            return NotImplemented
        name = operator_name(op).replace("::", "_")
        return m.apply_function(m.world.add(_as_function(name, forward, *parts)), positional, {})
    # In a Function's forward, a kernel has no gradient to give.
    gives_gradient = library.has_own_autograd(op, device) or m.recorder.grad_enabled() is False
    if kernel is None or in_torch(kernel.__code__) or not gives_gradient:
        return NotImplemented
    # PyTorch leaves out the arguments that have their defaults, so the kernel's own apply.
    pairs = [(formal, given[formal.name]) for formal in formals]
    unset = {f.name for f, value in pairs if f.has_default and is_plain(value) and concrete(value) == f.default}
    while positional and formals[len(positional) - 1].name in unset:
        positional.pop()
    return m.call(m.world.add(kernel), positional, {key: v for key, v in keywords.items() if key not in unset})


def _as_dispatched(value: Any, formal: str) -> Any:
    """A kernel gets a list for any sequence, and each number with the type that the schema has."""
    if isinstance(value, tuple | list):
        return [_as_dispatched(item, formal) for item in value]
    kind = _NUMBERS.get(formal.rpartition("[")[2].rstrip("]"))
    return convert(value, kind) if kind and number_kind(value) else value


@functools.cache
def _as_function(name: str, forward: Any, setup_context: Any, backward: Any) -> Any:
    """A `torch.library.custom_op` has the parts of a Function."""
    members = {"forward": forward, "setup_context": setup_context or _keep_nothing, "backward": backward}
    methods = {key: staticmethod(member) for key, member in members.items() if member is not None}
    return type(name, (torch.autograd.Function,), methods)


def _keep_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    pass
