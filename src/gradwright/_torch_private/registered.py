"""The private parts of `torch.library.register_autograd`, which makes a Function for each operator that it is given."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._library.utils import fill_defaults
from torch.utils._pytree import tree_unflatten


@dataclass(frozen=True)
class Registration:
    """An operator, and what its author gave PyTorch for it."""

    operator: Any
    # The names of its positional arguments.
    names: tuple[str, ...]
    backward: Any
    setup_context: Any
    # The Python function that computes it, if that is known.
    kernel: Any


def is_operator(value: Any) -> bool:
    return isinstance(value, CustomOpDef | torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def is_generated(function: type) -> bool:
    return function.__name__.startswith("GeneratedBackwardFor_")


def registration_of(function: Any) -> Registration:
    """For a Function that `is_generated`. One with lists of tensors wraps the plain forward."""
    variables = inspect.getclosurevars(function.forward).nonlocals
    if "orig_forward" in variables:
        variables = inspect.getclosurevars(variables["orig_forward"]).nonlocals
    operator, info = variables["op"], variables["info"]
    names = tuple(argument.name for argument in operator._schema.arguments if not argument.kwarg_only)
    return Registration(operator, names, info._backward_fn, info._setup_context_fn, getattr(info, "_init_fn", None))


def operator_arguments(operator: Any, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The operator's own arguments, with their defaults, from those of its generated Function."""
    if hasattr(args[-1], "input_spec"):
        args = tree_unflatten(list(args[:-1]), args[-1].input_spec)
    positional, keywords = fill_defaults(operator._schema, args[:-1], args[-1].keyword_only_args)
    return tuple(positional), dict(keywords)
