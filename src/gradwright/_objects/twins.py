"""A twin of a module: an instance of a subclass of ours that has the module's own `__dict__`.

So the two can't drift apart in parameters, modes, hooks or plain attributes, and `isinstance`, indexing and the
module's other methods still work. `gw.compile` and `gw.op` both return one.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch


class _Twin:
    """The first base of each twin's class."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        """Keeps the module's own hook from running, which might enter our class in a registry."""


def with_state_of(module: torch.nn.Module, cls: type) -> torch.nn.Module:
    twin: torch.nn.Module = object.__new__(cls)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def twin_class(
    base: type, original: torch.nn.Module | None, recipe: Callable[[Any], tuple[Any, ...]], plain_name: str, **own: Any
) -> type:
    """A subclass of `base` with the members in `own`, whose property `plain_name` gives the module behind a twin.

    `recipe` takes such a module, and returns the function and arguments that make a twin of it, as `__reduce__` does.
    """

    def plain(self: Any) -> Any:
        # The methods that a module keeps as attributes are bound to the original. DataParallel makes other instances.
        return original if original is not None and vars(self) is vars(original) else with_state_of(self, base)

    def remade(module: Any) -> Any:
        make, args = recipe(module)
        return make(*args)

    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": lambda self, protocol: recipe(plain(self)),
        "__copy__": lambda self: remade(copy.copy(plain(self))),
        "__deepcopy__": lambda self, memo: remade(copy.deepcopy(plain(self), memo)),
        plain_name: property(plain),
        **own,
    }
    # Past the metaclass, for the same reason as `__init_subclass__`.
    return type.__new__(type(base), base.__name__, (base,) if issubclass(base, _Twin) else (_Twin, base), members)
