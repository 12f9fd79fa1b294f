"""Makes a call's result again from its template and the values for the holes."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..._capture.signature import Hole
from ..._capture.traces import OptionalOutput
from ..._objects.trees import is_sequence, is_table, rebuild

Maker = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True, eq=False)
class Rebuilt:
    """In a template: an object that the call makes. None of its own code runs again, since the recording has."""

    kind: type
    # Those of a tuple or a dict.
    items: list[Any] | dict[Any, Any] | None
    attributes: dict[str, Any]


def _object(template: Rebuilt, items: Any, attributes: dict[str, Any]) -> Any:
    kind: Any = template.kind
    made = tuple.__new__(kind, items) if isinstance(items, list) else kind.__new__(kind)
    for key, item in items.items() if isinstance(items, dict) else ():
        (collections.OrderedDict if isinstance(made, collections.OrderedDict) else dict).__setitem__(made, key, item)
    for name, value in attributes.items():
        if hasattr(made, "__dict__") and not hasattr(getattr(kind, name, None), "__objclass__"):
            vars(made)[name] = value
        else:
            object.__setattr__(made, name, value)
    return made


def maker(template: Any, is_constant: Callable[[Any], bool]) -> Maker:
    """`is_constant` tells the containers that were there before the call, which are returned as they are."""
    if type(template) is Hole:
        return lambda values: values[template.index]
    if type(template) is OptionalOutput:
        tensor, present = maker(template.tensor, is_constant), maker(template.present, is_constant)
        return lambda values: tensor(values) if present(values) else None
    if type(template) is Rebuilt:
        items, attributes = maker(template.items, is_constant), maker(template.attributes, is_constant)
        return lambda values: _object(template, items(values), attributes(values))
    if is_sequence(template) and not is_constant(template):
        parts = [maker(item, is_constant) for item in template]
        return lambda values: rebuild(template, [part(values) for part in parts])
    if is_table(template) and not is_constant(template):
        named = {key: maker(item, is_constant) for key, item in template.items()}
        return lambda values: type(template)((key, part(values)) for key, part in named.items())
    return lambda values: template
