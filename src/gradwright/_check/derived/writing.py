"""Lays the expressions for the gradients out as the lines of a backward."""

import builtins
import collections
import keyword
import re
from collections.abc import Collection, Iterable, Sequence

from .expressions import GLOBALS, Expression, text_of

# In characters: a repeated expression up to the first is written out each time, and one beyond the second is named.
_SHORT, _LONG = 16, 70


def needed(results: Iterable[Expression], given: Collection[Expression]) -> list[Expression]:
    """All that must be computed or read for `results`, operands first. Nothing behind `given` is."""
    found: dict[Expression, None] = {}
    pending = [(result, False) for result in reversed(list(results))]
    while pending:
        expression, is_ready = pending.pop()
        if is_ready or expression in given:
            found[expression] = None
        elif expression not in found:
            pending += [(expression, True), *((operand, False) for operand in reversed(expression.operands))]
    return list(found)


class Lines:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {*GLOBALS, *vars(builtins), "v", *taken} - {"input"}
        self.names: dict[Expression, str] = {}

    def fresh(self, wanted: str) -> str:
        stem = re.sub(r"\W+", "_", wanted).strip("_")
        stem = stem if stem.isidentifier() and not keyword.iskeyword(stem) else "term"
        name = next(name for number in range(1, 1000) if (name := stem + str(number) * (number > 1)) not in self._taken)
        self._taken.add(name)
        return name

    def assignments(self, results: Sequence[Expression]) -> list[str]:
        """Each result gets a name, and so does what forward has named, what is used twice, and what is long."""
        order = [each for each in needed(results, self.names) if each not in self.names]
        uses = collections.Counter(operand for each in order for operand in each.operands)
        lines = []
        for each in order:
            text = text_of(each, self.names)
            is_worth_a_line = each.is_users or len(text) > (_SHORT if uses[each] > 1 else _LONG)
            if each in results or is_worth_a_line:
                self.names[each] = self.fresh(each.label or "term")
                lines.append(f"{self.names[each]} = {text}")
        return lines
