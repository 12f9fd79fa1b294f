"""The private tables of modules: plain ones, script modules, and those of exported programs."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from . import HOOK_TABLES

# The class of a loaded script module.
CompiledModule = torch.jit._script.RecursiveScriptModule
_STATE_DICT_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")
_LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_STATE_DICT_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
_LOAD_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
# The names through which code can go over all the members of a module.
TABLES = ("_parameters", "_buffers", "_modules")
# What every module has on its instance.
BARE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
SCRIPT_ATTRIBUTES = BARE_ATTRIBUTES | {"_c", "_concrete_type", "_initializing"}


def tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The parameters, buffers and children themselves, and not copies."""
    own = vars(module)
    return own["_parameters"], own["_buffers"], own["_modules"]


def non_persistent(module: torch.nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def call_hooks(module: torch.nn.Module) -> list[int]:
    """The ids of the module's own forward and backward hooks."""
    own = vars(module)
    return [key for table in HOOK_TABLES for key in own[table]]


def global_hooks() -> list[Callable[..., Any]]:
    """The forward and backward hooks that run for every module."""
    shared = vars(torch.nn.modules.module)
    return [hook for table in HOOK_TABLES for hook in shared[f"_global{table}"].values()]


def customises_state_dict(module: torch.nn.Module) -> bool:
    """Whether code other than `torch.nn`'s own has a say in saving or loading the module's tensors."""
    methods = [getattr(type(module), name) for name in (*_STATE_DICT_METHODS, *_LOAD_METHODS)]
    if any(not str(getattr(method, "__module__", "")).startswith("torch.") for method in methods):
        return True
    return any(vars(module).get(table) for table in (*_STATE_DICT_HOOKS, *_LOAD_HOOKS))


def compiled(module: torch.nn.Module) -> Any:
    """The C++ object behind a script module, which has `hasattr`, `getattr` and `setattr`."""
    return vars(module)["_c"]


def compiled_copy(module: torch.nn.Module, *, deep: bool) -> Any:
    """Stock PyTorch's copy of a script module. A deep one has clones of the tensors, which autograd would record."""
    with torch.no_grad():
        made = copy.deepcopy(compiled(module)) if deep else copy.copy(compiled(module))
    return torch.jit._recursive.wrap_cpp_module(made)


def compiled_names(module: torch.nn.Module) -> set[str]:
    """The attributes, constants and methods that a script module has of its own."""
    kind = vars(module)["_concrete_type"]
    return {*kind.get_attributes(), *kind.get_constants(), *compiled(module)._method_names()}


def graph_module_like(module: torch.fx.GraphModule, cls: type[torch.fx.GraphModule], graph: torch.fx.Graph) -> Any:
    """A graph module of the class `cls` that runs `graph`, with the very attributes and tables of `module`."""
    made = cls.__new__(cls)
    type(made).__name__ = type(module).__name__
    vars(made).update(vars(module))
    made.graph = graph
    return made
