"""Nested containers: tuples of any kind, lists, dicts and ordered dicts. Anything else is a leaf."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch


def rebuild(like: Any, items: Iterable[Any]) -> Any:
    """A tuple or list of the same type as `like`."""
    kind = type(like)
    if hasattr(kind, "_fields"):
        # A subclass's own `__new__` may check or convert the items, which could be stand-ins.
        return tuple.__new__(kind, items)
    return tuple(items) if kind is torch.Size else kind(list(items))


def is_sequence(value: Any) -> bool:
    """Looks at the real type: symbolic values answer `isinstance` for the type that they stand for."""
    return type(value) is list or issubclass(type(value), tuple)


def is_table(value: Any) -> bool:
    """Whether `value` is a dict that holds nothing but its items, in their order."""
    return type(value) is dict or (type(value) is collections.OrderedDict and not vars(value))


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    if is_sequence(tree):
        items = [tree_map(function, item) for item in tree]
        unchanged = type(tree) is not list and all(new is old for new, old in zip(items, tree, strict=True))
        return tree if unchanged else rebuild(tree, items)
    if is_table(tree):
        return type(tree)((key, tree_map(function, item)) for key, item in tree.items())
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []

    def visit(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    tree_map(visit, tree)
    return found


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def as_outputs(output: Any) -> tuple[Any, ...]:
    """A model's result, as something that more results can be appended to."""
    return tuple(output) if isinstance(output, tuple | list) else (output,)


def plain_containers(tree: Any) -> Any:
    """`tree` without named tuples, and without the user's own subclasses of dict."""
    if isinstance(tree, dict):
        kind = type(tree) if is_table(tree) else dict
        return kind((key, plain_containers(item)) for key, item in tree.items())
    return (list if type(tree) is list else tuple)(map(plain_containers, tree)) if is_sequence(tree) else tree


def is_holder(value: Any) -> bool:
    """Whether `value` is an object with attributes, such as a cache of keys and values, and no tensor or code."""
    return type(value).__dictoffset__ != 0 and not callable(value) and not issubclass(type(value), torch.Tensor)


def held_tensors(holder: Any) -> tuple[Any, ...]:
    """The tensors in an object's attributes, at any depth and in their order."""
    found = [held_tensors(leaf) if is_holder(leaf) else leaf for leaf in leaves(list(vars(holder).values()))]
    return tuple(tensors_in(found))


def as_recorded(output: Any) -> Any:
    """A model's result as a file returns it: in plain containers, with a tuple for a dataclass or another object."""

    def opened(leaf: Any) -> Any:
        if not dataclasses.is_dataclass(type(leaf)):
            return held_tensors(leaf) if is_holder(leaf) else leaf
        return as_recorded(tuple(getattr(leaf, field.name) for field in dataclasses.fields(leaf)))

    return tree_map(opened, plain_containers(output))
