"""Reads the user's Python functions and autograd Functions, without running them."""

import inspect
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from .._findings.sources import PACKAGE_FOLDER, nested_codes
from .._torch_private.apply import function_of
from .._torch_private.functions import defines_setup_context
from .state.slots import content

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def in_torch(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_TORCH_FOLDER)


def is_ours(code: types.CodeType) -> bool:
    return code.co_filename.startswith(PACKAGE_FOLDER)


def is_library(module: str) -> bool:
    """Whether `module` is torch's, NumPy's or Python's, whose globals don't change under a running program."""
    top = module.partition(".")[0]
    return top in ("torch", "numpy") or top in sys.stdlib_module_names


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that `code` mentions, in its nested functions too. Not those that pytest adds."""
    return (name for inner in nested_codes(code) for name in inner.co_names if not name.startswith("@"))


def named_by(function: types.FunctionType) -> list[Any]:
    """The values that `function` may reach without being given them: the globals that it names, and its closure."""
    scope = function.__globals__
    named = [scope[name] for name in names_in(function.__code__) if name in scope]
    return [*named, *map(content, function.__closure__ or ())]


def unwrap_op(value: Any) -> Any:
    """The Function behind `value`, if that is an `Op`. Otherwise `value`."""
    return value._function if getattr(type(value), "_stands_for_function", False) else value


def applied_function(callee: Any) -> Any:
    """The Function that `callee` applies, if it is a Function's `apply`, an `Op`, or an `Op`'s `apply`. Else None."""
    if (function := function_of(callee)) is not None:
        return function
    if type(callee) is types.MethodType:
        callee = callee.__self__ if callee.__func__ is getattr(type(callee.__self__), "apply", None) else None
    function = unwrap_op(callee)
    return None if function is callee else function


def uncompiled(callee: Any) -> Any:
    """The module or function that `gw.compile` made `callee` from, or else `callee`."""
    if type(callee) is types.FunctionType:
        # A decorator around ours may have copied the attribute.
        return vars(callee).get("_gradwright_original", callee) if is_ours(callee.__code__) else callee
    return callee._gradwright_original if hasattr(type(callee), "_gradwright_original") else callee


def backward_of(function: Any) -> Any:
    """A Function's own `backward` or `vjp`. If it has neither, PyTorch's, which raises."""
    return function.vjp if function.backward is torch.autograd.Function.backward else function.backward


def has_backward(function: Any) -> bool:
    return backward_of(function) is not torch.autograd.Function.backward


def parameter_names(method: Any, count: int, skip: int) -> list[str]:
    """Names for `count` positional arguments, after the first `skip` parameters. Those of `*rest` are `rest[i]`."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    names: tuple[str, ...] = ()
    rest = "args"
    if code is not None:
        names, rest = code.co_varnames[: code.co_argcount], inspect.getargs(code).varargs or rest
    names = names[skip + inspect.ismethod(method) :]
    return [*names, *(f"{rest}[{i}]" for i in range(count - len(names)))][:count]


def argument_names(function: Any, count: int) -> list[str]:
    """The names that a Function's forward gives to the arguments of `apply`."""
    if (declared := vars(function).get("_gradwright_arguments")) is not None:
        return list(declared)
    return parameter_names(function.forward, count, 0 if defines_setup_context(function) else 1)
