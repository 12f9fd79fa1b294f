"""Results that have names, as those of Hugging Face's models do. A file returns a plain dict in their place."""

from collections.abc import Sequence
from typing import Any

from ..._objects.trees import is_sequence, rebuild
from ..._pickles import as_call
from ..._torch_private.modules import register_container


class Record(dict[str, Any]):
    """A dict whose values can also be had as attributes, and by position. Any other of its `fields` is None."""

    __slots__ = ("_fields",)

    def __init__(self, items: Any = (), fields: Sequence[str] = ()) -> None:
        super().__init__(items)
        self._fields = tuple(fields)

    def __getattr__(self, name: str) -> Any:
        if name in self or (name != "_fields" and name in self._fields):
            return self.get(name)
        raise AttributeError(f"this result has no {name!r}, only {', '.join(map(repr, self))}")

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return as_call("Record", dict(self), self._fields)


register_container(
    Record,
    lambda record: (list(record.values()), (list(record), record._fields)),
    lambda values, context: Record(zip(context[0], values, strict=True), context[1]),
)


def with_records(output: Any, records: Sequence[Sequence[str]]) -> Any:
    """`output`, with a `Record` for each dict whose keys are among the fields of one of `records`."""
    if is_sequence(output):
        return rebuild(output, [with_records(item, records) for item in output])
    if type(output) is not dict:
        return output
    items = {key: with_records(item, records) for key, item in output.items()}
    fields = next((fields for fields in records if items.keys() <= set(fields)), None)
    return items if fields is None else Record(items, fields)
