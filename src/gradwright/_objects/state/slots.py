"""The places in Python objects that can be assigned to."""

import array
import collections
import contextlib
import sys
import types
from dataclasses import dataclass
from typing import Any

from .randomness import generator_state, is_own_generator, set_generator_state

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "<missing>"})()
# What the slots of these packages' classes hold is no state of the user's: a Path's cached text, a symbol's recorder.
_NOT_THE_USERS = frozenset(("gradwright", "torch", "numpy", *sys.stdlib_module_names))
_LARGEST_ARRAY = 1 << 20


@dataclass(eq=False)
class Slot:
    """A place that can be read and written.

    With a `member`, it is the attribute `key` that a class declares in `__slots__`. Otherwise it is a key of a dict or
    class, or, with no key, the whole content of a cell, list, set, array or random generator.
    """

    container: Any
    key: Any = MISSING
    member: types.MemberDescriptorType | None = None

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.container), self.member or self.key

    def read(self) -> Any:
        if self.member is not None:
            try:
                return self.member.__get__(self.container)
            except AttributeError:
                return MISSING
        if self.key is MISSING:
            return content(self.container)
        if isinstance(self.container, type):
            return vars(self.container).get(self.key, MISSING)
        return dict.get(self.container, self.key, MISSING)

    def write(self, value: Any) -> None:
        container = self.container
        # The descriptor goes past `__setattr__`, which a frozen dataclass forbids.
        if self.member is not None and value is MISSING:
            with contextlib.suppress(AttributeError):
                self.member.__delete__(container)
        elif self.member is not None:
            self.member.__set__(container, value)
        elif isinstance(container, type):
            delattr(container, self.key) if value is MISSING else setattr(container, self.key, value)
        elif self.key is not MISSING and value is not MISSING:
            _builtin(container).__setitem__(container, self.key, value)
        elif self.key is not MISSING:
            with contextlib.suppress(KeyError):
                _builtin(container).__delitem__(container, self.key)
        else:
            _fill(container, value)


def declared_slots(value: Any) -> list[Slot]:
    """Each attribute, set or not, that the classes of `value` declare in `__slots__`."""
    return [
        Slot(value, name, member)
        for cls in type(value).__mro__
        if "__slots__" in vars(cls) and str(cls.__module__).partition(".")[0] not in _NOT_THE_USERS
        for name, member in vars(cls).items()
        if type(member) is types.MemberDescriptorType and member.__objclass__ is cls
    ]


def _builtin(table: dict[Any, Any]) -> Any:
    """The class that stores the items. A subclass's own methods may compute them, as a registry's do."""
    return collections.OrderedDict if issubclass(type(table), collections.OrderedDict) else dict


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.ndarray)


def has_content(value: Any) -> bool:
    """Whether `content` can copy `value`. It goes by the real type, since symbolic values claim another."""
    if issubclass(type(value), dict | list | set | collections.deque | types.CellType | bytearray | array.array):
        return True
    if is_array(value):
        return value.size <= _LARGEST_ARRAY and (value.dtype.kind == "O" or not value.dtype.hasobject)
    return is_own_generator(value)


def content(container: Any) -> Any:
    """A cell's value, or a shallow copy: a dict of a table, a tuple of objects, and bytes of anything else."""
    if isinstance(container, types.CellType):
        try:
            return container.cell_contents
        except ValueError:
            return MISSING
    if isinstance(container, type) or type(container) is dict:
        return dict(vars(container) if isinstance(container, type) else container)
    if isinstance(container, dict):
        return {key: dict.__getitem__(container, key) for key in _builtin(container).__iter__(container)}
    if isinstance(container, list | set | collections.deque):
        return tuple(container)
    if isinstance(container, bytearray | array.array):
        return bytes(container)
    if is_array(container):
        plain = sys.modules["numpy"].asarray(container)
        return tuple(plain.flat) if plain.dtype.hasobject else plain.tobytes()
    return generator_state(container)


def _fill(container: Any, value: Any) -> None:
    if isinstance(container, types.CellType):
        container.cell_contents = value
        if value is MISSING:
            del container.cell_contents
    elif isinstance(container, list | set | collections.deque):
        container.clear()
        container.update(value) if isinstance(container, set) else container.extend(value)
    elif isinstance(container, bytearray):
        container[:] = value
    elif isinstance(container, array.array):
        container[:] = array.array(container.typecode, value)
    elif is_array(container):
        numpy = sys.modules["numpy"]
        read = numpy.fromiter if container.dtype.hasobject else numpy.frombuffer
        numpy.asarray(container)[...] = read(value, container.dtype).reshape(container.shape)
    else:
        set_generator_state(container, value)


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots. No property or `__getattr__` of the user's runs."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    return found | {slot.key: held for slot in declared_slots(value) if (held := slot.read()) is not MISSING}
