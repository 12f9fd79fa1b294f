"""`gw.op`: a mark on a function or module, which only capture reads.

Where it can, the mark goes on the thing itself or on an exact copy, so that nothing stands between it and its callers.
"""

import functools
import re
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._findings import codes
from .._findings.errors import GradwrightError
from .._objects.twins import twin_class, with_state_of
from .._pickles import as_call
from .._torch_private.apply import function_of

_MARK = "_gradwright_op"


@dataclass(frozen=True)
class Naming:
    """The type and domain of a named node."""

    name: str
    domain: str


def op(target: Any = None, /, *, name: str | None = None, domain: str = "gradwright") -> Any:
    """Make each call of a function or module one named node of an ONNX file. In PyTorch, nothing changes.

    It decorates a function or a subclass of `nn.Module`. Given a module, it returns one that shares all of its state.

    Args:
        target: Left out when this is a decorator with arguments.
        name: The node's type. By default, the name of the function or class.
        domain: The node's domain.
    """
    if name is not None:
        _check_name(name)
    if not isinstance(domain, str) or not re.fullmatch(r"[A-Za-z_][\w-]*(\.[\w-]+)*", domain, re.ASCII):
        raise _usage(f"{domain!r} can't be the domain of a node", 'Use a dotted name, as in domain="com.acme".')
    if f"{domain}.".startswith(("ai.onnx.", "com.microsoft.")):
        raise _usage(f"the domain {domain!r} has operators of its own", 'Use one of yours, as in domain="acme".')
    if target is None:
        return functools.partial(op, name=name, domain=domain)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(op(target.__func__, name=name, domain=domain))
    is_class = isinstance(target, type)
    if is_class and issubclass(target, torch.autograd.Function):
        advice = f"To give its node another name, use gw.op(name=...)({target.__name__}.apply)."
        raise _usage(f"{target.__name__} is a Function, which is one named node already", advice)
    if not callable(target) or (is_class and not issubclass(target, torch.nn.Module)):
        given = f"the class {target.__name__}" if is_class else f"a {type(target).__name__}"
        raise _usage(f"gw.op takes a function or a module, and got {given}", 'Give the name as in name="Blend".')
    if isinstance(target, torch.jit.ScriptModule):
        raise _usage("gw.op can't mark a script module", "Mark the Python module, or a function that calls this one.")
    if name is None:
        name = _check_name(getattr(function_of(target) or target, "__name__", type(target).__name__))
    return _marked(unnamed(target), Naming(name, domain))


def _usage(message: str, advice: str) -> GradwrightError:
    return GradwrightError(codes.USAGE(message, help=advice))


def _check_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        advice = 'Give one of ASCII letters, digits and underscores, as in gw.op(name="Blend").'
        raise _usage(f"{name!r} can't be the name of a node", advice)
    return name


def _is_published(target: Any) -> bool:
    """Whether others can have `target` by its name. What is being decorated is not there yet."""
    found: Any = sys.modules.get(target.__module__)
    for part in target.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is target


def _marked(target: Any, naming: Naming) -> Any:
    if isinstance(target, torch.nn.Module):
        return with_state_of(target, _marked_subclass(type(target), naming, target))
    if isinstance(target, type) and _is_published(target):
        return _marked_subclass(target, naming, None)
    if isinstance(target, type):
        setattr(target, _MARK, naming)
        return target
    if type(target) is not types.FunctionType or _is_published(target):
        # Pickle would look a copy up by its name, and find the original.
        return NamedCallable(target, naming)
    twin = types.FunctionType(target.__code__, target.__globals__, None, target.__defaults__, target.__closure__)
    for attribute in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
        setattr(twin, attribute, getattr(target, attribute))
    # With its code, since a decorator around this one may copy the mark.
    vars(twin).update(vars(target), **{_MARK: (naming, target.__code__)})
    return twin


class NamedCallable:
    """The result of `gw.op` for a callable that can't carry the mark itself."""

    def __init__(self, function: Callable[..., Any], naming: Naming) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.naming = function, naming

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and isinstance(self.function, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> tuple[Any, ...]:
        return _recipe(self.naming, self.function)


def _recipe(naming: Naming, target: Any) -> tuple[Any, ...]:
    return as_call("op", target, name=naming.name, domain=naming.domain)


def _marked_subclass(base: type, naming: Naming, original: torch.nn.Module | None) -> type:
    return twin_class(base, original, functools.partial(_recipe, naming), "_gradwright_unnamed", **{_MARK: naming})


def naming_of(callee: Any) -> Naming | None:
    """The mark on `callee`. A subclass doesn't inherit one, since it may compute something else."""
    kind = type(callee)
    if kind is types.FunctionType:
        naming, code = vars(callee).get(_MARK, (None, None))
        return naming if code is callee.__code__ else None
    mark: Naming | None = callee.naming if kind is NamedCallable else vars(kind).get(_MARK)
    return mark


def unnamed(callee: Any) -> Any:
    """What `gw.op` was given, if it made another kind of object from that. Otherwise `callee`."""
    if type(callee) is NamedCallable:
        return callee.function
    return callee._gradwright_unnamed if "_gradwright_unnamed" in vars(type(callee)) else callee
