"""What the loaded models of all formats share: attributes that are constants, and tensors that must stay one."""

import functools
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..._findings import codes
from ..._findings.errors import Unsupported
from ..._objects.state import MISSING
from ..._torch_private.modules import global_hooks
from .layout import Layout, ModuleLayout
from .state_dicts import check_saving, rename_loaded, rename_saved

SHIP_AGAIN = "Make the change on the original model, and ship that again."
# The attribute of a loaded module that holds its `Place`.
PLACE = "_gradwright_place"


def named(path: Collection[str]) -> str:
    return f"`{'.'.join(path)}`" if path else "the model"


def broken(assumption: str, advice: str = SHIP_AGAIN) -> Unsupported:
    return Unsupported(codes.USAGE(f"this model was converted assuming that {assumption}", help=advice))


def is_same_value(value: Any, stored: Any) -> bool:
    """`stored` is a number, a flag, text, None or a tuple of those."""
    if type(stored) is tuple:
        return type(value) is tuple and len(value) == len(stored) and all(map(is_same_value, value, stored))
    return type(value) is type(stored) and bool(value == stored or repr(value) == repr(stored))


@dataclass(eq=False)
class Place:
    """A module's place in a loaded model. It is not changed after loading, so copies of the module share it."""

    path: tuple[str, ...]
    layout: ModuleLayout
    # The attributes that the file has as constants.
    fixed: frozenset[str]
    # Set for a file that doesn't say which attributes those are.
    unsure: bool = False
    # Only the root has this.
    whole: Layout | None = None
    children: dict[str, "Place"] = field(default_factory=dict)

    def __deepcopy__(self, memo: Any) -> "Place":
        return self

    def check_set(self, name: str, value: Any) -> None:
        """`value` is MISSING for a deletion."""
        if name in self.fixed or (name == "forward" and self.path):
            stored = self.layout.values.get(name, MISSING)
            if stored is MISSING:
                raise broken(f"{named((*self.path, name))} stays as it was")
            if not is_same_value(value, stored):
                raise broken(f"{named((*self.path, name))} is {stored!r}")

    def warn_if_unsure(self, name: str) -> None:
        """For an attribute that the loaded module doesn't have."""
        if self.unsure and not name.startswith("_"):
            message = (
                f"setting {named((*self.path, name))} has no effect on what this model computes. Its file is from a "
                "gradwright that didn't list the attributes that the original read. Ship it again to have them checked."
            )
            warnings.warn(message, stacklevel=3)

    def check_mode(self, training: Any) -> None:
        if self.layout.reads_mode and training != self.layout.training:
            raise broken(f"{named(self.path)} is in {'training' if self.layout.training else 'evaluation'} mode")


def _refuse_call(path: tuple[str, ...], *args: Any, **kwargs: Any) -> None:
    message = f"{named(path)} can't be called on a loaded model: the file doesn't have its code"
    advice = "Call the whole model. To a .pt file, methods of the root that are marked @torch.jit.export are shipped."
    raise Unsupported(codes.USAGE(message, help=advice))


def absent_method(path: tuple[str, ...]) -> Any:
    return functools.partial(_refuse_call, path)


def at(root: Any, path: Collection[str]) -> Any:
    """None where the path ends early."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, root)


class Guarded(torch.nn.Module):
    """A module of a loaded model, in any format."""

    def settle(self, place: Place, taken: Collection[str]) -> None:
        """Starts guarding. `taken` are the names that the module has for other things.

        Code that finds its modules by `hasattr(module, "temperature")` or `hasattr(module, "reset")` would pass over
        these in silence, so they have the original's names too.
        """
        shown = {name: absent_method((*place.path, name)) for name in place.layout.methods} | place.layout.values
        for name, value in shown.items():
            if name not in taken and not hasattr(type(self), name):
                vars(self).setdefault(name, value)
        vars(self)[PLACE] = place

    def __setattr__(self, name: str, value: Any) -> None:
        if (place := vars(self).get(PLACE)) is not None:
            place.check_set(name, value)
            if name in place.fixed:
                return
            if place.unsure and not hasattr(self, name):
                place.warn_if_unsure(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if (place := vars(self).get(PLACE)) is not None:
            place.check_set(name, MISSING)
        super().__delattr__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        message = "a loaded model can't be pickled"
        raise Unsupported(codes.USAGE(message, help="Write it with gw.save, or keep its state_dict()."))

    def _state_dict_rules(self) -> Any:
        whole = vars(self)[PLACE].whole
        rules = whole and whole.state_dict
        for name, shipped in rules.counters.items() if rules and rules.omitted else ():
            if (counter := at(self, name.split("."))) is not None and counter != shipped:
                return replace(rules, keys=None)
        return rules

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if not (rules := self._state_dict_rules()):
            return super().state_dict(*args, **kwargs)
        check_saving(rules)
        entries = super().state_dict(*args, **kwargs)
        rename_saved(rules, entries, args[1] if len(args) > 1 else kwargs.get("prefix", ""))
        return entries

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """PyTorch gives this a copy of the dict, and takes the children's entries from it afterwards."""
        if rules := self._state_dict_rules():
            rename_loaded(rules, state_dict, prefix, super().state_dict(keep_vars=True))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _stands_for(first: Any, other: Any, differentiated: bool) -> bool:
    """Whether reading `first` in place of `other` changes nothing."""
    if not (isinstance(first, torch.Tensor) and isinstance(other, torch.Tensor)):
        return False
    if differentiated and (first.requires_grad or other.requires_grad):
        return False
    same_memory = (first.data_ptr(), first.shape, first.stride()) == (other.data_ptr(), other.shape, other.stride())
    return same_memory or torch.equal(first, other.to(first))


def check_shared(root: torch.nn.Module, layout: Layout, *, differentiated: bool) -> None:
    """A recording reads a tensor or module that has several names by the first of them."""
    for first, *others in layout.twins:
        for other in others:
            if at(root, other) is not at(root, first):
                raise broken(f"{named(other)} and {named(first)} are one module")
    for first, *others in layout.ties:
        tensor = at(root, first)
        for other in others:
            if (alias := at(root, other)) is not tensor and not _stands_for(tensor, alias, differentiated):
                advice = "Give both names one tensor. Or untie them in the original model, and ship that again."
                raise broken(f"{named(other)} is tied to {named(first)}", advice)


def check_global_hooks() -> None:
    """For a model with submodules, which are never called. The hooks of torch's profilers, and ours, only look."""
    for hook in global_hooks():
        if str(getattr(hook, "__module__", "")).partition(".")[0] not in ("torch", "gradwright"):
            advice = "Remove the hook while this model runs, or use the original model."
            raise broken("no hook is registered for all modules: it would not run for the submodules", advice)
