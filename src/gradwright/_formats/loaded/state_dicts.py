"""A class's own `state_dict` and `load_state_dict`. A file can't hold their code, only what that was seen to do."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..._findings import codes
from ..._findings.errors import Unsupported
from ..._ir.graph import NUMBERS
from ..._objects.members import Path, modules_of, places_of, tensors_of
from ..._objects.state import Snapshot, identical, preserved
from ..._torch_private.modules import customises_state_dict, module_parts
from .layout import StateDictLayout


def _every_tensor(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """What `state_dict` would have without any code of the user's."""
    modules, found = dict(modules_of(model)), {}
    for first, places in places_of(model).items():
        parts = module_parts(modules[first])
        for name, tensor in {**parts.parameters, **parts.buffers}.items():
            if tensor is not None and name not in parts.non_persistent:
                found.update({".".join((*place, name)): tensor for place in places})
    return found


def _memory(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return None
    return value.data_ptr(), value.dtype, value.shape, value.stride()


def _sources(saved: Mapping[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, str] | None:
    """For each key, the tensor that it is. None if any value is computed."""
    by_memory = {_memory(tensor): name for name, tensor in reversed(tensors.items()) if _memory(tensor)}
    found = {}
    for key, value in saved.items():
        source = key if key in tensors and _memory(value) == _memory(tensors[key]) else by_memory.get(_memory(value))
        if source is None:
            return None
        found[key] = source
    return found


def _contents(model: torch.nn.Module) -> dict[Path, Any]:
    """Its tensors and numbers."""
    found: dict[Path, Any] = {**tensors_of(model)}
    for path, module in modules_of(model):
        found.update({(*path, name): value for name, value in vars(module).items() if type(value) in NUMBERS})
    return found


def _is_equal(value: Any, expected: Any) -> bool:
    if isinstance(value, torch.Tensor) and isinstance(expected, torch.Tensor):
        return value.shape == expected.shape and identical(value, expected)
    return type(value) is type(expected) and value == expected


def _loads_plainly(
    model: torch.nn.Module, keys: dict[str, str], tensors: dict[str, torch.Tensor], read: Collection[Path]
) -> bool:
    """Whether loading other values puts each into its tensor, and changes nothing else.

    It may build a submodule anew, as quantisation libraries do, if that has the same numbers and the same tensors among
    those that the model may `read`.
    """
    snapshot, before = Snapshot().add(model), _contents(model)
    copies = {id(tensor): tensor.detach().clone() for tensor in (*snapshot.tensors, *tensors.values())}
    for number in {id(tensors[name]) for name in keys.values() if tensors[name].is_floating_point()}:
        copies[number].mul_(1.5).add_(0.25)
    takes_strict = "strict" in inspect.signature(model.load_state_dict).parameters
    options: dict[str, Any] = {"strict": False} if takes_strict else {}
    model.load_state_dict({key: copies[id(tensors[name])].clone() for key, name in keys.items()}, **options)
    after = _contents(model)
    if not all(isinstance(old, torch.nn.Module | type | int | float) for _, old in snapshot.changes()):
        return False
    saved = {*keys.values()}
    paths = [
        path for path, value in before.items() if type(value) in NUMBERS or path in read or ".".join(path) in saved
    ]
    return all(_is_equal(after.get(path), copies.get(id(before[path]), before[path])) for path in paths)


def survey_state_dict(
    model: torch.nn.Module, assigned: Collection[Path], read: Collection[Path]
) -> StateDictLayout | None:
    """`assigned` are the attributes that the model assigns to, and `read` the tensors and state that it uses."""
    owners = {path: module for path, module in modules_of(model) if customises_state_dict(module)}
    if not owners:
        return None
    tensors = _every_tensor(model)
    saved: Mapping[str, Any] = tensors
    keys, loads_plainly = None, False
    with preserved(model):
        try:
            saved = model.state_dict()
            keys = _sources(saved, tensors)
            loads_plainly = keys is not None and _loads_plainly(model, keys, tensors, read)
        except Exception:
            # What fails in eager will raise in the loaded model too.
            loads_plainly = False
    omitted = [name for name in tensors if name not in saved]
    if keys is not None and loads_plainly and not omitted and keys.keys() == tensors.keys():
        return None
    numbers = {".".join(path): getattr(owners[path[:-1]], path[-1], None) for path in assigned if path[:-1] in owners}
    counters = {name: value for name, value in sorted(numbers.items()) if type(value) in NUMBERS}
    if omitted and not loads_plainly:
        # Only a dict of every tensor could be loaded again.
        keys = None
    classes = list(dict.fromkeys(type(module).__name__ for module in owners.values()))
    return StateDictLayout(classes, keys, omitted, loads_plainly, counters)


def _refusal(rules: StateDictLayout, method: str, advice: str) -> Unsupported:
    message = f"{method}() runs code of {', '.join(rules.classes)} in the original, which the file doesn't have"
    return Unsupported(codes.USAGE(message, help=advice))


def check_saving(rules: StateDictLayout) -> None:
    """Where the original leaves tensors out, a dict of them all can't be mistaken for the original's."""
    if rules.keys is None and not rules.omitted:
        raise _refusal(rules, "state_dict", "Keep the model with gw.save, or read named_parameters().")


def rename_saved(rules: StateDictLayout, entries: dict[str, Any], prefix: str) -> None:
    """Turns the entries for all of the model's tensors into those that the original would give."""
    if rules.keys is not None:
        names = dict.fromkeys([*rules.keys.values(), *rules.omitted])
        tensors = {name: entries.pop(prefix + name) for name in names if prefix + name in entries}
        entries.update({prefix + key: tensors[name] for key, name in rules.keys.items() if name in tensors})


def rename_loaded(rules: StateDictLayout, entries: dict[str, Any], prefix: str, own: Mapping[str, Any]) -> None:
    """The reverse of `rename_saved`. The tensors that the original omits keep their `own` values."""
    if any(prefix + name in entries for name in rules.omitted):
        return
    if rules.keys is None or not rules.loads_plainly:
        raise _refusal(rules, "load_state_dict", "Load it into the original, and ship that again.")
    given = {name: entries.pop(prefix + key) for key, name in rules.keys.items() if prefix + key in entries}
    kept = {name: own[name] for name in rules.omitted if name not in rules.keys.values()}
    entries.update({prefix + name: tensor for name, tensor in (kept | given).items()})
