"""Which gradients the user has declared to be surrogates."""

from collections.abc import Iterable
from typing import Any

from .._findings.codes import USAGE
from .._findings.errors import GradwrightError
from .._objects.functions import argument_names


class Declared:
    """The `surrogate` option: True for every input, or names such as `x`, `Spike.x` and `Spike`."""

    def __init__(self, given: Any = False) -> None:
        names = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else None
        if not isinstance(given, bool) and (names is None or not all(isinstance(name, str) for name in names)):
            advice = "Give True, False, or names of forward's parameters."
            raise GradwrightError(USAGE(f"`surrogate` is {given!r}", help=advice))
        self._all, self._names = given is True, set(names or ())
        self._met: dict[str, None] = {}

    def positions(self, function: Any, count: int) -> set[int]:
        """Among the `count` arguments of a call."""
        found = set()
        for position, name in enumerate(argument_names(function, count)):
            own = dict.fromkeys((name.partition("[")[0], name))
            spellings = [*own, *(f"{function.__name__}.{each}" for each in own), function.__name__]
            self._met.update(dict.fromkeys(spellings))
            if self._all or self._names.intersection(spellings):
                found.add(position)
        return found

    def raise_for_unknown(self) -> None:
        """Once `positions` has been asked about every call. A misspelt name would declare nothing."""
        if unknown := sorted(self._names.difference(self._met)):
            advice = f"The names are {', '.join(name for name in self._met if '.' not in name) or 'none'}."
            raise GradwrightError(USAGE(f"`surrogate` names {unknown[0]}, which no forward takes", help=advice))
