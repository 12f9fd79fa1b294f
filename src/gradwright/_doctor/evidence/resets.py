"""The method by which an object resets its own state, found by reading its code and never by running it."""

import dis
import inspect
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..._torch_private.modules import module_parts
from .holders import Holder

# A method that uses one of these resets the weights too.
_INITIALISING = {"init", "parameters", "named_parameters", "reset_parameters"}


@dataclass(frozen=True)
class Reset:
    """A way to reset the state of `owner`, by calling `path.method()`."""

    path: str
    owner: Any
    method: str
    function: types.FunctionType


def _methods(kind: type) -> dict[str, types.FunctionType]:
    members = {name: member for cls in reversed(kind.__mro__) for name, member in vars(cls).items()}
    return {name: inspect.unwrap(member) for name, member in members.items() if type(member) is types.FunctionType}


def _instructions(kind: type, name: str) -> list[dis.Instruction]:
    """Those of a method, of the ones that it overrides, and of the object's other methods that they name."""
    names, found = [name], []
    for current in names:
        for member in (vars(cls).get(current) for cls in kind.__mro__ if cls is not torch.nn.Module):
            if type(member) is types.FunctionType:
                found += (steps := list(dis.get_instructions(inspect.unwrap(member))))
                names += {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")} - set(names)
    return found


def _replaces(steps: list[dis.Instruction], holder: Holder) -> bool:
    """Whether the code assigns to the state. Zeroing it in place would keep its graph."""
    stored = {step.argval for step in steps if step.opname in ("STORE_ATTR", "DELETE_ATTR")}
    if holder.name in stored or stored.intersection(holder.keys):
        return True
    named = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    writes_items = "clear" in named or any(step.opname == "STORE_SUBSCR" for step in steps)
    return bool(holder.keys) and holder.name in named and writes_items


def _touches_weights(steps: list[dis.Instruction], owner: Any) -> bool:
    named = {step.argval for step in steps if "ATTR" in step.opname or "METHOD" in step.opname}
    parameters = module_parts(owner).parameters if isinstance(owner, torch.nn.Module) else {}
    return bool(named & (_INITIALISING | parameters.keys()))


def _needs_no_arguments(function: types.FunctionType) -> bool:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def _is_per_batch(owner: Any, holder: Holder, state: torch.Tensor) -> bool:
    """False for what looks like a running statistic or a codebook, which is meant to last from step to step."""
    if isinstance(owner, torch.nn.Module):
        parts = module_parts(owner)
        if holder.name in parts.buffers and holder.name not in parts.non_persistent:
            return False
    return state.dim() >= 2 and state.shape[0] > 1


def resets_in(found: Iterable[tuple[Holder, Any]], states: Iterable[tuple[Holder, torch.Tensor]]) -> dict[str, Reset]:
    """By the path of a state, how its owner resets it. `found` is all that the user's variables hold."""
    objects = {holder.path: value for holder, value in found}
    resets = {}
    for holder, state in states:
        path = holder.base.removesuffix(f".{holder.name}")
        if holder.scope is not None or path not in objects or not _is_per_batch(objects[path], holder, state):
            continue
        owner = objects[path]
        for name, function in sorted(_methods(type(owner)).items(), key=lambda item: len(item[0])):
            if "reset" in name and not name.startswith("_") and _needs_no_arguments(function):
                steps = _instructions(type(owner), name)
                if _replaces(steps, holder) and not _touches_weights(steps, owner):
                    resets[holder.path] = Reset(path, owner, name, function)
                    break
    return resets
