"""The script module that `gw.load` and `gw.script` return.

A stock one refuses hooks and new members. But it takes any attribute without a word, hands out copies of its lists,
and its deep copy passes gradients to the original.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..._objects.trees import tensors_in, tree_map
from ..._torch_private import modules as private
from ..._torch_private.modules import script_attributes
from ..archive import RECORDS
from ..loaded.guards import PLACE, Guarded, Place, absent_method, at, check_global_hooks, check_shared
from ..loaded.layout import LAYOUT, NON_PERSISTENT, Layout, ModuleLayout, read_layout
from ..loaded.records import with_records
from .lent import lend, taken_back

# A flag of a traced model. While it is off, the model's own code moves the non-persistent buffers after `.to()`.
MOVES_BUFFERS = "_gradwright_moves_buffers"


class _CheckedMethod:
    """A script method that first checks what its model shares."""

    def __init__(self, module: "LoadedScript", method: Any) -> None:
        self._module, self._method = module, method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        check_shared(self._module, vars(self._module)[PLACE].whole, differentiated=torch.is_grad_enabled())
        return self._method(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_method"), name)


class LoadedScript(Guarded, private.CompiledModule):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if vars(self)[PLACE].layout.children:
            check_global_hooks()
        output, whole = super().__call__(*args, **kwargs), vars(self)[PLACE].whole
        return with_records(output, whole.records) if whole is not None and whole.records else output

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if isinstance(value, torch.Tensor | torch.nn.Module):
            return value
        if isinstance(value, torch.ScriptMethod):
            whole = vars(self)[PLACE].whole
            if whole is None or not (whole.ties or whole.twins):
                return value
            # PyTorch has cached it, and the next look-up would not come here.
            del vars(self)[name]
            return _CheckedMethod(self, value)
        return lend(value, functools.partial(setattr, self, name))

    def __setattr__(self, name: str, value: Any) -> None:
        place = vars(self).get(PLACE)
        if place is not None and name == "training" and name in place.fixed:
            place.check_mode(value)
            return
        super().__setattr__(name, taken_back(value))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Behind `.to()`. A non-persistent buffer is a plain attribute here, since TorchScript has no such buffers."""
        for name, kind in vars(self)[PLACE].layout.tensors.items():
            if kind == NON_PERSISTENT and isinstance(tensor := getattr(self, name, None), torch.Tensor):
                setattr(self, name, fn(tensor))
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _saved(self, save: Callable[[], Any]) -> Any:
        if (whole := vars(self)[PLACE].whole) is not None:
            check_shared(self, whole, differentiated=False)
        _set_moves_buffers(self, False)
        try:
            return save()
        finally:
            _set_moves_buffers(self, True)

    def save(self, *args: Any, **kwargs: Any) -> Any:
        return self._saved(functools.partial(super().save, *args, **kwargs))

    def save_to_buffer(self, *args: Any, **kwargs: Any) -> Any:
        return self._saved(functools.partial(super().save_to_buffer, *args, **kwargs))

    def __copy__(self) -> Any:
        made = private.compiled_copy(self, deep=False)
        for name, child in self.named_children():
            setattr(made, name, child)
        _adopt(made, self, _python_attributes(self))
        return made

    def __deepcopy__(self, memo: dict[int, Any] | None) -> Any:
        return _fill_copy(private.compiled_copy(self, deep=True), self, {} if memo is None else memo)


def _set_moves_buffers(module: torch.nn.Module, flag: bool) -> None:
    if private.compiled(module).hasattr(MOVES_BUFFERS):
        private.compiled(module).setattr(MOVES_BUFFERS, flag)


def _python_attributes(module: torch.nn.Module) -> dict[str, Any]:
    found = {name: value for name, value in vars(module).items() if name not in private.SCRIPT_ATTRIBUTES}
    return {name: value for name, value in found.items() if not isinstance(value, torch.ScriptMethod)}


def _adopt(made: Any, original: torch.nn.Module, attributes: dict[str, Any]) -> None:
    made.__class__ = type(original)
    vars(made).update(attributes)
    if original in RECORDS:
        RECORDS[made] = RECORDS[original]


def _fill_copy(made: Any, original: Any, memo: dict[int, Any]) -> Any:
    """Gives the stock copy `made` tensors of its own, as `copy.deepcopy` of the eager model would."""
    memo[id(original)] = made

    def copied(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return copy.deepcopy(leaf, memo) if leaf.is_leaf else leaf.detach().clone()

    for name, value in script_attributes(original).items():
        if tensors_in(value):
            private.compiled(made).setattr(name, tree_map(copied, value))
    for name, child in private.tables(original)[2].items():
        if id(child) in memo:
            setattr(made, name, memo[id(child)])
        else:
            _fill_copy(getattr(made, name), child, memo)
    _adopt(made, original, copy.deepcopy(_python_attributes(original), memo))
    return made


def _layout_from(module: torch.nn.Module) -> ModuleLayout:
    """For a file without a layout."""
    return ModuleLayout("", children={name: _layout_from(child) for name, child in private.tables(module)[2].items()})


def _ties_in(root: torch.nn.Module) -> list[list[list[str]]]:
    groups: dict[int, tuple[torch.Tensor, list[list[str]]]] = {}
    for name, tensor in root.named_parameters(remove_duplicate=False):
        groups.setdefault(id(tensor), (tensor, []))[1].append(name.split("."))
    return [paths for _, paths in groups.values() if len(paths) > 1]


def _share(root: Any, layout: Layout) -> Layout:
    """Makes one again what TorchScript has made two. Returns `layout` with the ties that the file has a use for."""
    for first, *others in layout.twins:
        for *path, name in others:
            setattr(at(root, path), name, at(root, first))
    ties = [group for group in layout.ties if at(root, group[0]) is not None]
    for first, *others in ties:
        for *path, name in others:
            setattr(at(root, path), name, at(root, first))
    return replace(layout, ties=ties)


def _settle(module: Any, layout: ModuleLayout, path: tuple[str, ...], unsure: bool) -> None:
    if PLACE in vars(module):
        # It is registered twice.
        return
    for name, child in private.tables(module)[2].items():
        _settle(child, layout.children.get(name) or _layout_from(child), (*path, name), unsure)
    for _, tensor in private.tables(module)[0].items():
        # They are loaded as plain tensors, and `load_state_dict(assign=True)` would drop their `requires_grad`.
        if type(tensor) is torch.Tensor and tensor.is_leaf:
            tensor.__class__ = torch.nn.Parameter
    own = private.compiled_names(module)
    settable = {*script_attributes(module), *(name for name in layout.tensors if name in vars(module))}
    methods = own - settable if path else own - settable - {"forward"}
    fixed = {*layout.fixed, *methods} - settable | {*layout.read_by_functions}
    if "forward" not in own:
        vars(module)["forward"] = absent_method(path)
    module.__class__ = LoadedScript
    module.settle(Place(path, layout, frozenset(fixed), unsure), own)


def guarded(module: Any, traced: bool) -> LoadedScript:
    """`module` itself, changed into a `LoadedScript`. `traced` is what the record says, for a file without a layout."""
    stored = getattr(module, LAYOUT, None)
    if stored is None:
        layout = Layout(_layout_from(module), _ties_in(module) if traced else [])
    else:
        layout = _share(module, read_layout(stored))
    _set_moves_buffers(module, True)
    for name in [name for name, value in vars(module).items() if isinstance(value, torch.ScriptMethod)]:
        del vars(module)[name]
    _settle(module, layout.root, (), traced and stored is None)
    vars(module)[PLACE].whole = layout
    assert isinstance(module, LoadedScript)
    return module
