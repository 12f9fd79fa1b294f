"""Works out the layout of a model that is being converted."""

import inspect
import types
from collections.abc import Sequence
from typing import Any

import torch

from ..._capture.traces import Trace
from ..._ir.passes.aliases import Aliases
from ..._objects.functions import is_library
from ..._objects.members import Path, has_mode, identity, modules_of, places_of, whole_name
from ..._torch_private.modules import BARE_ATTRIBUTES, TABLES, module_parts, script_attributes
from .layout import ATTRIBUTE, BUFFER, NON_PERSISTENT, NUMBER, PARAMETER, Layout, ModuleLayout
from .state_dicts import survey_state_dict

_COMMON = BARE_ATTRIBUTES | set(dir(torch.nn.Module))
# The ways of going over a module's members, and those of them that go over its submodules' too.
_DEEP_LISTINGS = {"modules", "parameters", "buffers", "named_modules", "named_parameters", "named_buffers"}
_LISTINGS = {*_DEEP_LISTINGS, *TABLES, "children", "named_children"}


def _own_functions(module: torch.nn.Module) -> dict[str, types.FunctionType]:
    """The methods that its class has from outside torch."""
    bases = [base for base in reversed(type(module).__mro__) if not is_library(base.__module__)]
    return {name: member for base in bases for name, member in vars(base).items() if inspect.isfunction(member)}


def _attribute_names(module: torch.nn.Module) -> list[str]:
    names = {*vars(module), *dir(type(module)), *script_attributes(module)}
    if has_mode(module):
        # A class with its own `__getattr__` may list more.
        names.update(dir(module))
    parts = module_parts(module)
    names.update(parts.parameters, parts.buffers, parts.children)
    return sorted(name for name in names - _COMMON if not name.startswith("__"))


def _is_storable(value: Any, *, text: bool) -> bool:
    if type(value) is tuple:
        return all(_is_storable(item, text=text) for item in value)
    return type(value) in (bool, int, float, type(None)) or (text and type(value) is str)


def tensor_kinds(module: torch.nn.Module) -> dict[str, tuple[str, torch.Tensor]]:
    parts = module_parts(module)
    found = {name: (PARAMETER, value) for name, value in parts.parameters.items()}
    for name, value in parts.buffers.items():
        found[name] = NON_PERSISTENT if name in parts.non_persistent else BUFFER, value
    found |= {name: (ATTRIBUTE, value) for name, value in vars(module).items()}
    return {name: pair for name, pair in found.items() if isinstance(pair[1], torch.Tensor)}


def _changed_members(trace: Trace) -> list[Path]:
    """What a call assigns or overwrites."""
    aliases, params = Aliases(trace.block), trace.block.params[len(trace.input_examples) :]
    pairs = zip(trace.members, params, strict=True)
    return [*trace.writes, *(path for path, param in pairs if type(path) is tuple and aliases.is_written(param))]


class _Survey:
    """Collects the layout of `model`. `depth` names lead from the traced module to `model`."""

    def __init__(self, model: Any, traces: Sequence[Trace], depth: int) -> None:
        self.modules = dict(modules_of(model))
        self.paths = {identity(module): path for path, module in self.modules.items()}
        self.assigned = {path[depth:] for trace in traces for path in trace.writes}
        changing = {path[depth:-1] for trace in traces for path in _changed_members(trace)}
        # The modules that keep state, and have code of their own which may depend on it.
        self.stateful = {path for path in changing if _own_functions(self.modules[path])}
        self.modal = {path[depth:] for trace in traces for path in trace.training}
        self.ran_unseen = any(trace.ran_unseen for trace in traces)
        self.reads: dict[Path, set[str]] = {}
        for trace in traces:
            for path, names in trace.reads.items():
                self.reads.setdefault(path[depth:], set()).update(names)
        reads = [read for trace in traces for use in trace.uses.values() for read in use.captured.reads]
        self.function_reads = {(identity(r.owner), r.name) for r in reads if isinstance(r.owner, torch.nn.Module)}

    def _read_names(self, module: torch.nn.Module) -> set[str]:
        """The attributes of `module` that the model may have asked for, or whose setting may run code."""
        read, names = self.reads.get(self.paths[identity(module)], set()), _attribute_names(module)
        has_own_access = not {"__getattr__", "__getattribute__", "__setattr__"}.isdisjoint(_own_functions(module))
        if self.ran_unseen or "__dict__" in read or has_own_access or is_library(type(module).__module__):
            return {*read, *names}
        members = {name: inspect.getattr_static(module, name, None) for name in names}
        return {*read, *(name for name, member in members.items() if callable(member) or hasattr(member, "__get__"))}

    def module(self, module: torch.nn.Module, above: tuple[int, ...] = (), listed: bool = False) -> ModuleLayout:
        path, parts, above = self.paths[identity(module)], module_parts(module), (*above, identity(module))
        is_torchs = type(module).__module__.startswith("torch.nn.")
        assigned = sorted(member[-1] for member in self.assigned if member[:-1] == path)
        tensors = {name: kind for name, (kind, _) in tensor_kinds(module).items()}
        for name in assigned:
            is_number = type(inspect.getattr_static(module, name, None)) in (bool, int, float)
            tensors.setdefault(name, NUMBER if is_number else ATTRIBUTE)
        read = self._read_names(module)
        by_functions = sorted(name for owner, name in self.function_reads if owner == identity(module))
        listed = listed or not read.isdisjoint(_DEEP_LISTINGS)
        children = {
            name: self.module(child, above, listed)
            for name, child in parts.children.items()
            if child is not None and identity(child) not in above
        }
        members = {*children, *(name for name, kind in tensors.items() if kind in (PARAMETER, BUFFER)), *assigned}
        # A tuple that the model assigns is in the file as its items.
        tuples = {whole_name(name) for name in assigned} - {*assigned}
        fixed = sorted(({*read, *by_functions, *tuples} - members) - _COMMON)
        held = {**parts.parameters, **parts.buffers, **parts.children}
        held |= {name: inspect.getattr_static(module, name, held.get(name, ...)) for name in _attribute_names(module)}
        # Text stays out of the file, since it may be a path or a secret. That of torch's layers is a setting.
        values = {
            name: value
            for name, value in held.items()
            if name not in members and name not in tuples and _is_storable(value, text=is_torchs)
        }
        methods = [name for name in _own_functions(module) if name not in _COMMON and not name.startswith("_")]
        has_own_train = not {"train", "eval"}.isdisjoint(_own_functions(module))
        is_described = vars(module).keys() <= {*BARE_ATTRIBUTES, *values} and not parts.pre_hooks + parts.post_hooks
        return ModuleLayout(
            name=type(module).__name__,
            training=module.training if has_mode(module) else True,
            reads_mode=path in self.modal or has_own_train or "training" in by_functions,
            fixed=fixed,
            values=values,
            read_by_functions=[name for name in by_functions if name in fixed],
            methods=methods if path in self.stateful else [],
            tensors=tensors,
            assigned=assigned,
            listed=listed or not read.isdisjoint(_LISTINGS) or hasattr(type(module), "__len__"),
            stock=is_torchs and is_described,
            children=children,
        )

    def ties(self) -> list[list[list[str]]]:
        """The tensor that the recording reads comes first, as in `tensors_of`. State parts at its first assignment."""
        places = [
            (kind == ATTRIBUTE, (*path, name), tensor)
            for path, module in self.modules.items()
            for name, (kind, tensor) in tensor_kinds(module).items()
        ]
        groups: dict[int, list[Path]] = {}
        for _, path, tensor in sorted(places, key=lambda place: place[0]):
            if path not in self.assigned:
                groups.setdefault(id(tensor), []).append(path)
        return [[list(path) for path in group] for group in groups.values() if len(group) > 1]


def layout_of(model: Any, traces: Sequence[Trace], depth: int = 0) -> Layout:
    """`depth` names lead from the module that was traced to `model`."""
    records = [list(fields) for fields in dict.fromkeys(tuple(each) for trace in traces for each in trace.records)]
    if not isinstance(model, torch.nn.Module):
        return Layout(ModuleLayout(getattr(model, "__name__", "model")), records=records)
    survey = _Survey(model, traces, depth)
    read = {member[depth:] for trace in traces for member in trace.members if isinstance(member, tuple)}
    twins = [[list(path) for path in paths] for paths in places_of(model).values() if len(paths) > 1]
    state_dict = survey_state_dict(model, survey.assigned, read)
    return Layout(survey.module(model), survey.ties(), twins, state_dict, records=records)
