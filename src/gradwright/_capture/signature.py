"""Splits the arguments of a call into what may vary between calls and what a recording is specific to."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._ir.graph import Kind
from .._objects.trees import is_sequence, is_table, leaves, tree_map
from .._torch_private.functions import defines_setup_context


@dataclass(frozen=True)
class Hole:
    """In a template: the place of the `index`-th varying value."""

    index: int
    kind: Kind


def punch(tree: Any, kind_of: Callable[[Any], Kind | None], values: list[Any]) -> Any:
    """`tree` with a `Hole` for each leaf that has a kind. Those leaves are appended to `values`."""

    def visit(leaf: Any) -> Any:
        kind = kind_of(leaf)
        if kind is None:
            return leaf
        values.append(leaf)
        return Hole(len(values) - 1, kind)

    return tree_map(visit, tree)


def argument_template(args: Sequence[Any], kind_of: Callable[[Any], Kind | None], values: list[Any]) -> tuple[Any, ...]:
    """A Function's arguments with holes for tensors, for floats that stand alone, and for what `kind_of` picks."""

    def kind(leaf: Any) -> Kind | None:
        return Kind.TENSOR if isinstance(leaf, torch.Tensor) else kind_of(leaf)

    return tuple(punch(arg, (lambda _: Kind.FLOAT) if type(arg) is float else kind, values) for arg in args)


def fill(template: Any, values: Sequence[Any]) -> Any:
    return tree_map(lambda leaf: values[leaf.index] if type(leaf) is Hole else leaf, template)


def holes(template: Any) -> list[Hole]:
    return [leaf for leaf in leaves(template) if type(leaf) is Hole]


def is_plain(value: Any) -> bool:
    """Whether `value` is a constant that equality identifies."""
    return type(value) in (int, float, complex, bool, str, bytes, type(None), torch.dtype, torch.device, Hole)


def template_key(template: Any) -> Any:
    """Hashable, and equal for equal templates. Objects count by identity, so the template must be kept alive."""
    if is_sequence(template):
        return type(template), *map(template_key, template)
    if is_table(template):
        return type(template), *((key, template_key(value)) for key, value in template.items())
    if inspect.ismethod(template):
        return id(template.__self__), id(template.__func__)
    return (type(template), repr(template)) if is_plain(template) else id(template)


def positional_arguments(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments that `function.apply` passes on. With `setup_context`, it fills in the defaults."""
    modern = defines_setup_context(function)
    if not modern and not kwargs:
        return tuple(args)
    bound = inspect.signature(function.forward).bind(*([] if modern else [None]), *args, **kwargs)
    if modern:
        bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"{function.__name__}.apply() got arguments that it can't pass by position")
    return bound.args[0 if modern else 1 :]


def example_copy(tensor: torch.Tensor, requires_grad: bool | None = None) -> torch.Tensor:
    """A leaf with the same values and, where they are dense, the same strides."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad if requires_grad is None else requires_grad)


def own_attributes(values: Sequence[Any]) -> frozenset[str]:
    return frozenset(name for value in values if isinstance(value, torch.Tensor) for name in vars(value))


def is_ordinary(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def can_require_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
