"""Compiles the model's own source with TorchScript, with each `apply` resolved to a generated function.

Nothing of the user's is changed. TorchScript gets shadows instead: shallow copies of the modules, subclasses of their
classes, and copies of the functions whose globals and closures lead to other shadows.
"""

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._capture.function import Captured
from ..._capture.named import NamedCallable, unnamed
from ..._capture.python.source import is_edited, source_of
from ..._capture.signature import holes
from ..._capture.traces import Use
from ..._findings.text import Lines
from ..._ir.text import identifier
from ..._objects.functions import applied_function, in_torch, is_library, named_by, names_in
from ..._objects.members import modules_of
from ..._objects.state import MISSING, Slot
from ..._torch_private.modules import copy_module, module_parts
from ..loaded.layout import LAYOUT
from .reset import Reset
from .source import Inexpressible, Namespace
from .variants import Variant, as_int_list, expression, parameter_type, write_variants

# TorchScript would silently ignore a class's own version of these.
_BYPASSED = ("__call__", "__getattr__", "__getattribute__", "__setattr__", "train", "eval")


def define_apply(uses: Sequence[Use], callees: Mapping[Captured, str], space: Namespace) -> tuple[Any, list[str]]:
    """A function that takes what `apply` takes at any of `uses`, and what it assumes about those arguments."""
    function = uses[0].captured.function
    templates = [list(map(as_int_list, use.captured.template)) for use in uses]
    if any(use.captured.identities.matter for use in uses):
        raise Inexpressible(f"{function.__name__} depends on which of its arguments are one tensor")
    if any(use.captured.identities.outside for use in uses) or len(set(map(len, templates))) > 1:
        raise Inexpressible(f"{function.__name__} reads a tensor that it isn't given, or takes varying arguments")
    declared = [parameter_type(column, space) for column in zip(*templates, strict=True)]
    name, out, variants = space.unique(identifier(function.__name__)), Lines("    "), []
    for use, template in zip(uses, templates, strict=True):

        def body(values: dict[int, str], captured: Captured = use.captured) -> None:
            out.add(f"outputs = {callees[captured]}({', '.join(values[index] for index in sorted(values))})")
            results = [f"outputs[{hole.index}]" for hole in holes(captured.output_template)]
            out.add(f"result = {expression(captured.output_template, results, space)}")

        variants.append(Variant(callees[use.captured], use.examples, body))
        for position, arg in enumerate(template):
            variants[-1].match(f"argument{position}", f"argument {position + 1}", arg, declared[position])
    with out.nested(f"def {name}({', '.join(f'argument{i}: {kind}' for i, kind in enumerate(declared))}):"):
        assumptions = write_variants(out, variants, f"{function.__name__}.apply's ")
    return space.define(name, str(out)), assumptions


def _check_unedited(value: Any, seen: set[int]) -> None:
    """TorchScript also compiles properties and plain classes from their files, with all that they call."""
    if id(value) in seen:
        return
    seen.add(id(value))
    reached: list[Any] = []
    if isinstance(value, types.FunctionType) and not in_torch(value.__code__):
        if is_edited(value):
            raise Inexpressible(f"the file of {value.__qualname__} has changed since it was imported")
        reached = named_by(value)
    elif isinstance(value, property | staticmethod | classmethod):
        reached = [getattr(value, name, None) for name in ("fget", "fset", "__func__")]
    elif isinstance(value, type) and not issubclass(value, torch.nn.Module | torch.autograd.Function):
        bases = [base for base in value.__mro__ if not is_library(base.__module__)]
        reached = [member for base in bases for member in vars(base).values()]
    for member in reached:
        _check_unedited(member, seen)


class _Shadows:
    def __init__(self, applies: Mapping[Any, Callable[..., Any]]) -> None:
        self.applies = applies
        self.made: dict[int, tuple[Any, Any]] = {}
        self.unedited: set[int] = set()

    def of(self, value: Any, names: set[str], seen: tuple[Any, ...] = ()) -> Any:
        """`names` are the attributes that the code in question could ask `value` for."""
        value = unnamed(value)
        function = applied_function(value)
        if function is not None and (inspect.isroutine(value) or "apply" not in names):
            return self.applies.get(function, value)
        if isinstance(value, types.FunctionType):
            return self.function(value)
        _check_unedited(value, self.unedited)
        function = function or (value if isinstance(value, type) and value in self.applies else None)
        if function is None and (type(value) is not types.ModuleType or is_library(value.__name__) or value in seen):
            return value
        proxy = types.ModuleType((function or value).__name__)
        for name in names:
            member = getattr(function, name, MISSING) if function else vars(value).get(name, MISSING)
            if member is not MISSING and not name.startswith("__"):
                setattr(proxy, name, self.of(member, names, (*seen, value)))
        return proxy

    def function(self, function: types.FunctionType) -> Any:
        if in_torch(function.__code__) and is_library(function.__module__ or ""):
            return function
        # TorchScript compiles the source that it finds: it would drop a decorator, and trust an edited file.
        if hasattr(function, "__wrapped__") or source_of(function) is None or is_edited(function):
            return None
        if id(function) not in self.made:
            scope, cells = dict(function.__globals__), tuple(types.CellType() for _ in function.__closure__ or ())
            copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
            for attribute in ("__kwdefaults__", "__annotations__", "__module__", "__qualname__"):
                setattr(copy, attribute, getattr(function, attribute))
            vars(copy).update(vars(function))
            self.made[id(function)] = function, copy
            names = set(names_in(function.__code__))
            scope.update({name: self.of(scope[name], names) for name in names if name in scope})
            for cell, original in zip(cells, function.__closure__ or (), strict=True):
                Slot(cell).write(self.of(Slot(original).read(), names))
        return self.made[id(function)][1]

    def cls(self, cls: type[torch.nn.Module]) -> type[torch.nn.Module]:
        if id(cls) not in self.made:
            members: dict[str, Any] = {}
            for base in reversed(cls.__mro__):
                own = {} if is_library(base.__module__) else vars(base)
                if overridden := [name for name in _BYPASSED if name in own]:
                    raise Inexpressible(f"{base.__name__} defines {overridden[0]}")
                members = {name: member for name, member in members.items() if name not in vars(base)}
                members.update(
                    {name: m for name, member in own.items() if (m := self.member(name, member)) is not member}
                )
            namespace = {**members, "__module__": cls.__module__, "__annotations__": inspect.get_annotations(cls)}
            self.made[id(cls)] = cls, type(cls.__name__, (cls,), namespace) if members else cls
        shadow: type[torch.nn.Module] = self.made[id(cls)][1]
        return shadow

    def member(self, name: str, member: Any) -> Any:
        if name.startswith("__"):
            return member
        if isinstance(member, property):
            _check_unedited(member, self.unedited)
        if isinstance(member, staticmethod):
            return staticmethod(self.of(member.__func__, set()))
        return self.of(member, set()) if callable(member) and not isinstance(member, type) else member

    def module(self, module: torch.nn.Module) -> torch.nn.Module:
        if isinstance(module, torch.jit.ScriptModule):
            return module
        module = unnamed(module)
        parts = module_parts(module)
        if parts.pre_hooks or parts.post_hooks or "forward" in vars(module):
            raise Inexpressible("TorchScript runs forward hooks only when it is called from Python")
        if parts.non_persistent:
            raise Inexpressible("TorchScript would add a non-persistent buffer to the state_dict")
        children = {name: self.module(child) for name, child in parts.children.items() if child is not None}
        copy = copy_module(module, self.cls(type(module)), {**parts.children, **children})
        for name, value in vars(module).items():
            _check_unedited(type(value), self.unedited)
            if isinstance(value, types.FunctionType | NamedCallable) or applied_function(value) is not None:
                vars(copy)[name] = self.of(value, set())
        return copy


def script_model(model: Any, applies: Mapping[Any, Callable[..., Any]], reset: Reset) -> Any:
    """`applies` has the function that stands for each Function's `apply`."""
    shadows, model = _Shadows(applies), unnamed(model)
    if not isinstance(model, torch.nn.Module):
        if not isinstance(model, types.FunctionType) or (shadow := shadows.function(model)) is None:
            raise Inexpressible("TorchScript needs a module, or a plain function with its source")
        return torch.jit.script(shadow)
    if any(isinstance(module, torch.autograd.Function) for _, module in modules_of(model)):
        raise Inexpressible("a module is also a Function")
    root = shadows.module(model)
    if root is model:
        # It is a script module already.
        return model
    if reset.methods:
        cls = type(root)
        members = {**reset.methods, "__module__": cls.__module__, "__annotations__": inspect.get_annotations(cls)}
        root = copy_module(root, type(cls.__name__, (cls,), members), module_parts(root).children)
    # Scripted code reads each name of a tied tensor for itself.
    vars(root).update(reset.attributes, **{LAYOUT: replace(reset.layout, ties=[]).as_text()})
    return torch.jit.script(root)
