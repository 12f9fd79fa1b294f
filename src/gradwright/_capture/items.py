"""Tells which items of a dict or list a backward reads, so that a change to the others is no alarm.

A container counts as read whole once any expression has it as its value, unless that expression only picks an item
from it or gives it a name.
"""

import ast
import types
from collections.abc import MutableMapping, MutableSequence, MutableSet, Sequence
from dataclasses import dataclass
from typing import Any

from .._objects.state import MISSING
from .nested import NestedCalls


@dataclass(frozen=True, eq=False)
class Items:
    """The part of a container that is read: by key, an item or the `Items` of that item."""

    kind: type
    parts: dict[Any, Any]


def item_of(container: Any, key: Any) -> Any:
    try:
        return container[key] if type(container) in (dict, list) else MISSING
    except (LookupError, TypeError):
        return MISSING


def picked(container: Any, part: Any) -> list[Any]:
    """What `container` has in the places that `part` names."""
    if type(part) is not Items:
        return [container]
    return [found for key, inner in part.parts.items() for found in picked(item_of(container, key), inner)]


def _is_container(value: Any) -> bool:
    """Whether its items can be replaced. By the real type, since symbolic values claim another."""
    return issubclass(type(value), MutableMapping | MutableSequence | MutableSet) or type(value).__name__ == "ndarray"


def _containers(value: Any) -> list[Any]:
    """Those among `value` and its items, at any depth."""
    seen, pending = {}, [value]
    while pending:
        if id(item := pending.pop()) not in seen:
            seen[id(item)] = item
            if issubclass(type(item), dict | list | tuple):
                pending.extend(item.values() if isinstance(item, dict) else item)
    return list(filter(_is_container, seen.values()))


class ItemReads(NestedCalls):
    def follow_items(self) -> None:
        """Start anew, as backward begins."""
        # By `id`. The containers are kept, so that no other object gets that `id`.
        self._keys: dict[int, tuple[Any, set[Any]]] = {}
        self._whole: dict[int, Any] = {}
        self._only_picking: set[ast.expr] = set()
        self._calls_a_function = False

    def leads_to_read(self, value: Any) -> bool:
        """Whether backward has used `value`, or a container inside it, which forward may have left on `ctx`."""
        return any(id(part) in self._keys or id(part) in self._whole for part in _containers(value))

    def part_read(self, value: Any, around: tuple[int, ...] = ()) -> Any:
        """The `Items` of `value`, or `value` itself if all of it may have been read."""
        is_whole = id(value) in self._whole or id(value) in self.world.pinned or self._calls_a_function
        if is_whole or type(value) not in (dict, list) or id(value) in around or not self.leads_to_read(value):
            return value
        keys = set(self._keys[id(value)][1]) if id(value) in self._keys else set()
        pairs = value.items() if type(value) is dict else enumerate(value)
        keys.update(key for key, item in pairs if self.leads_to_read(item))
        return Items(type(value), {key: self.part_read(item_of(value, key), (*around, id(value))) for key in keys})

    def _note(self, container: Any, key: Any) -> None:
        if type(container) in (dict, list) and type(key) in (str, int):
            self._keys.setdefault(id(container), (container, set()))[1].add(key)
        else:
            self._whole[id(container)] = container

    def evaluate(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Subscript):
            self._only_picking.add(node.value)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "get":
            self._only_picking.add(node.func.value)
        value = super().evaluate(node)
        if _is_container(value) and not (type(value) in (dict, list) and node in self._only_picking):
            self._whole[id(value)] = value
        return value

    def _Assign(self, node: ast.Assign) -> Any:
        if all(isinstance(target, ast.Name) for target in node.targets):
            self._only_picking.add(node.value)
        return super()._Assign(node)

    def load_item(self, owner: Any, index: Any) -> Any:
        if type(owner) in (dict, list):
            self._note(owner, index)
        return super().load_item(owner, index)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        owner = function.__self__ if type(function) is types.BuiltinMethodType else None
        if type(owner) is dict and function.__name__ == "get" and args:
            self._note(owner, args[0])
        return super().call(function, args, kwargs)

    def apply_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # Another recording may find out what that one reads.
        self._calls_a_function = True
        return super().apply_function(function, args, kwargs)
