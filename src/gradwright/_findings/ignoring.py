"""Findings that a project has chosen to live with, by their code or by a comment on their line."""

import functools
import io
import re
import tokenize
from collections.abc import Iterable
from dataclasses import replace

from . import codes
from .errors import GradwrightError
from .explain import all_codes
from .finding import Finding, Location
from .sources import lines_in

_COMMENT = re.compile(r"#\s*gradwright:\s*ignore(?:\s*\[([^]]*)\]|\s*(?:#|$))")
_EVERY_CODE = "*"


def _split(text: str) -> list[str]:
    return text.upper().replace(",", " ").split()


@functools.lru_cache(maxsize=64)
def _comments(text: str) -> dict[int, set[str]]:
    """By line, the codes that are ignored there. A comment counts for every line of its statement."""
    found: dict[int, set[str]] = {}
    named: set[str] = set()
    first = 0
    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT:
                if first and (match := _COMMENT.search(token.string)):
                    named.update([_EVERY_CODE] if match[1] is None else _split(match[1]))
            elif token.type == tokenize.NEWLINE:
                found.update(dict.fromkeys(range(first, token.start[0] + 1) if named else (), named))
                named, first = set(), 0
            elif token.string.strip() and not first:
                first = token.start[0]
    except (tokenize.TokenError, SyntaxError):
        pass
    return found


def _ignored_at(place: Location) -> set[str]:
    text = "".join(lines_in(place.file))
    return _comments(text).get(place.line, set()) if "gradwright:" in text else set()


class Ignored:
    """The codes that an `ignore` option names. Comments count whatever it names."""

    def __init__(self, given: str | Iterable[str] = ()) -> None:
        items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        self.codes = frozenset(code for item in items for code in _split(str(item)))
        if self.codes and (unknown := sorted(self.codes.difference(all_codes()))):
            advice = "Give codes as findings show them, such as GW341."
            raise GradwrightError(codes.USAGE(f"there is no code {unknown[0]} to ignore", help=advice))

    def covers(self, finding: Finding) -> bool:
        """The comment may be on any line that the finding shows, since its cause can lie in someone else's package."""
        places = filter(None, (finding.cause, *finding.related))
        return finding.code in self.codes or any({finding.code, _EVERY_CODE} & _ignored_at(place) for place in places)

    def applied(self, finding: Finding) -> Finding:
        return as_note(finding, "ignored") if self.covers(finding) else finding


def as_note(finding: Finding, reason: str) -> Finding:
    if finding.severity == "note":
        return finding
    return replace(finding, severity="note", message=f"{finding.message} ({finding.severity}, {reason})")
