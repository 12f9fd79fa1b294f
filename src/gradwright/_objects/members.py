"""The modules and tensors of a model, by where they are in it."""

from collections.abc import Iterator
from typing import Any

import torch

from .._findings import codes
from .._findings.finding import NOWHERE, Finding, defined_at
from .._torch_private.modules import module_parts, script_attributes

Path = tuple[str, ...]
_ITEM = "_tuple_item"


def identity(module: torch.nn.Module) -> int:
    """A result of `gw.op` has the attributes of its original, so the two are one module."""
    return id(vars(module))


def modules_of(model: Any, path: Path = (), seen: set[int] | None = None) -> Iterator[tuple[Path, torch.nn.Module]]:
    """Like `named_modules`, but also for a plain function, and for a module whose `__init__` never ran."""
    seen = set() if seen is None else seen
    if isinstance(model, torch.nn.Module) and identity(model) not in seen:
        seen.add(identity(model))
        yield path, model
        for name, child in module_parts(model).children.items():
            yield from modules_of(child, (*path, name), seen)


def places_of(model: Any) -> dict[Path, list[Path]]:
    """For each path of `modules_of`, every path that leads to the same module."""
    modules = dict(modules_of(model))
    first = {identity(module): path for path, module in modules.items()}
    places: dict[Path, list[Path]] = {path: [] for path in modules}

    def visit(module: Any, path: Path, above: tuple[int, ...]) -> None:
        places[first[identity(module)]].append(path)
        for name, child in module_parts(module).children.items():
            if child is not None and id(child) not in above:
                visit(child, (*path, name), (*above, id(child)))

    if modules:
        visit(model, (), (id(model),))
    return places


def tensors_of(model: Any, *, persistent: bool = False) -> dict[Path, torch.Tensor]:
    """Parameters, buffers and plain tensor attributes, or with `persistent` those of the state_dict.

    A tensor in two places is listed at the first.
    """
    found: dict[int, tuple[Path, torch.Tensor]] = {}
    for registered in (True,) if persistent else (True, False):
        for path, module in modules_of(model):
            parts = module_parts(module)
            for name, value in ({**parts.parameters, **parts.buffers} if registered else vars(module)).items():
                if isinstance(value, torch.Tensor) and not (persistent and name in parts.non_persistent):
                    found.setdefault(id(value), ((*path, name), value))
    return dict(found.values())


def item_name(name: str, index: int) -> str:
    """A tuple of tensors that the model assigns to is kept as one attribute for each item."""
    return f"{name}{_ITEM}{index}"


def whole_name(name: str) -> str:
    """The attribute that an `item_name` is a part of. Any other name stays."""
    whole, found, index = name.rpartition(_ITEM)
    return whole if found and index.isdigit() else name


def attribute_of(module: Any, name: str, default: Any = None) -> Any:
    """`getattr`, which also takes an `item_name`. Where the attribute is no tuple, it stands for each of its items."""
    whole, found, index = name.rpartition(_ITEM)
    if not (found and index.isdigit()):
        return getattr(module, name, default)
    value = getattr(module, whole, default)
    return value[int(index)] if type(value) is tuple else value


def has_mode(module: torch.nn.Module) -> bool:
    """False for a module whose `__init__` never ran."""
    return "training" in vars(module) or "training" in script_attributes(module)


def registered_hooks(model: Any) -> list[Finding]:
    """The backward hooks of the model's modules. A run wouldn't show them all: a hook can be idle."""
    hooks = [(path, hook) for path, module in modules_of(model) for hook in module_parts(module).backward_hooks]
    findings = []
    for path, hook in hooks:
        where = defined_at(hook)
        message = f"the gradient hook on `{'.'.join(path) or 'the model'}` is Python code, which a file can't carry"
        findings.append(codes.HOOK(message, defined_at(model.forward) if where == NOWHERE else where))
    return findings


def set_mode(model: Any, training: bool) -> None:
    """`model.train(training)`, where that works."""
    modules = [module for _, module in modules_of(model)]
    if modules and all(map(has_mode, modules)):
        model.train(training)
        return
    for module in modules:
        if has_mode(module):
            module.training = training
