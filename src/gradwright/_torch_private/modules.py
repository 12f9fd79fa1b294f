"""The private tables of modules: plain ones, script modules, and those of exported programs."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree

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


# The attributes of an `nn.Module` that hold the hooks of its calls.
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@dataclass(frozen=True)
class ModuleParts:
    """The tables inside an `nn.Module`. All are empty if its `__init__` never ran."""

    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, Any]
    non_persistent: set[str]
    backward_hooks: list[Any]
    # Each with whether it takes keyword arguments.
    pre_hooks: list[tuple[Any, bool]]
    post_hooks: list[tuple[Any, bool]]


def module_parts(module: torch.nn.Module) -> ModuleParts:
    own, shared = vars(module), torch.nn.modules.module

    def hooks(table: str) -> list[tuple[Any, bool]]:
        keyed = {**getattr(shared, f"_global{table}_with_kwargs", {}), **own.get(f"{table}_with_kwargs", {})}
        found = [*getattr(shared, f"_global{table}").items(), *own.get(table, {}).items()]
        return [(hook, key in keyed) for key, hook in found]

    return ModuleParts(
        dict(own.get("_parameters", {}).items()),
        dict(own.get("_buffers", {}).items()),
        dict(own.get("_modules", {}).items()),
        own.get("_non_persistent_buffers_set", set()),
        [hook for table in ("_backward_hooks", "_backward_pre_hooks") for hook, _ in hooks(table)],
        hooks("_forward_pre_hooks"),
        hooks("_forward_hooks"),
    )


def copy_module(module: torch.nn.Module, cls: type[torch.nn.Module], children: dict[str, Any]) -> torch.nn.Module:
    """A shallow copy of `module`, of another class and with other children."""
    copy = object.__new__(cls)
    vars(copy).update(vars(module), _modules=children)
    return copy


def fill_module(
    module: torch.nn.Module, parameters: dict[str, Any], buffers: dict[str, Any], children: dict[str, Any]
) -> None:
    """Register members without the checks on their names and types."""
    module._parameters.update(parameters)
    module._buffers.update(buffers)
    module._modules.update(children)


def python_class(module: torch.nn.Module) -> Any:
    """The class that `torch.jit.script` compiled into `module`. None for any other module, and for a loaded one."""
    kind = getattr(vars(module).get("_concrete_type"), "py_class", None)
    return kind if isinstance(kind, type) and not issubclass(kind, torch.jit.ScriptModule) else None


def script_attributes(module: Any) -> dict[str, Any]:
    """The attributes of a script module, which are not in its `__dict__`. Submodules are left out."""
    kind = vars(module).get("_concrete_type") if isinstance(module, torch.nn.Module) else None
    return {name: module._c.getattr(name) for name in kind.get_attributes()} if kind else {}


def register_container(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """Lets PyTorch's own tools, such as `DistributedDataParallel`, find the tensors in an instance of `cls`."""
    _pytree.register_pytree_node(cls, flatten, unflatten)


def call_route(module: torch.nn.Module) -> Any:
    """What takes the module's calls in the place of its hooks and `forward`, as after `module.compile()`. Or None."""
    return vars(module).get("_compiled_call_impl")


def set_call_route(module: torch.nn.Module, route: Any) -> None:
    """Copies and pickles of the module leave it out."""
    if route is None:
        del vars(module)["_compiled_call_impl"]
    else:
        vars(module)["_compiled_call_impl"] = route


def call_plainly(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the module's hooks and `forward`, past its route."""
    return module._call_impl(*args, **kwargs)


def is_torch_compiled(module: torch.nn.Module) -> bool:
    """Whether it is what `torch.compile` returns for a module. Asking its class would import the compiler."""
    return "_orig_mod" in vars(module).get("_modules", ())
