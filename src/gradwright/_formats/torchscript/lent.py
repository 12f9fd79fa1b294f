"""Lists, dicts and objects of a script module, as Python sees them.

PyTorch hands out a copy, so `model.gains[0] = 2` would be lost. These copies store themselves again after a change.
"""

import functools
from collections.abc import Callable
from typing import Any

# The methods that change one.
_CHANGES: dict[type, str] = {
    list: "__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove reverse sort",
    dict: "__setitem__ __delitem__ __ior__ clear pop popitem setdefault update",
}


class _Lent:
    __slots__ = ()
    _stock: type

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles are plain."""
        plain = taken_back(self)
        if type(plain) in (list, dict):
            return type(plain), (plain,)
        return object.__new__, (type(plain),), vars(plain)


def _storing(method: Callable[..., Any]) -> Callable[..., Any]:
    def change(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        self._store()
        return result

    return change


@functools.cache
def _lent_class(stock: Any) -> Any:
    changes = _CHANGES.get(stock, "__setattr__ __delattr__").split()
    members = {name: _storing(getattr(stock, name)) for name in changes}
    return type(stock.__name__, (_Lent, stock), {**members, "__slots__": ("_store",), "_stock": stock})


def _is_script_object(value: Any) -> bool:
    """Whether it is an instance of a user's class that TorchScript has compiled."""
    return type(value).__module__.partition(".")[0] not in ("builtins", "torch") and hasattr(value, "__dict__")


def _watched(value: Any, store: Callable[[], None]) -> Any:
    if type(value) is tuple:
        return tuple(_watched(item, store) for item in value)
    if type(value) is list:
        made = _lent_class(list)(_watched(item, store) for item in value)
    elif type(value) is dict:
        made = _lent_class(dict)({key: _watched(item, store) for key, item in value.items()})
    elif _is_script_object(value) and type(value).__bases__ == (object,):
        made = object.__new__(_lent_class(value.__class__))
        vars(made).update({name: _watched(item, store) for name, item in vars(value).items()})
    else:
        return value
    object.__setattr__(made, "_store", store)
    return made


def lend(value: Any, store: Callable[[Any], None]) -> Any:
    """`value`, which calls `store` with all of itself whenever a part of it is changed."""
    lent = _watched(value, lambda: store(lent))
    return lent


def taken_back(value: Any) -> Any:
    """The plain value behind a result of `lend`, which may be inside a tuple. Any other stays the same object."""
    if type(value) is tuple:
        return tuple(map(taken_back, value))
    if not isinstance(value, _Lent):
        return value
    if isinstance(value, list):
        return [taken_back(item) for item in value]
    if isinstance(value, dict):
        return {key: taken_back(item) for key, item in value.items()}
    plain: Any = object.__new__(value._stock)
    vars(plain).update({name: taken_back(item) for name, item in vars(value).items()})
    return plain
