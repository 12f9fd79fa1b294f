"""What a refusal inside somebody else's package adds: the user's own line, and the option that gets past it."""

import types
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._findings.finding import Finding, Location
from .._findings.installed import is_installed
from .._objects.functions import in_torch, is_ours

# The functions that are running, from the outermost, each with its line.
Stack = Sequence[tuple[types.FunctionType, Location]]


def _can_be_named(target: Any) -> bool:
    return "<" not in target.__qualname__


def with_way_out(finding: Finding, stack: Stack, function: Any = None) -> Finding:
    """`function` is the Function that the finding lies in, if any."""
    if finding.cause is None or not is_installed(finding.cause.file) or finding.related:
        return finding
    stack = [(code, where) for code, where in stack if not is_ours(code.__code__) and not in_torch(code.__code__)]
    own = [where for _, where in stack if not is_installed(where.file)]
    related = (replace(own[-1], note="your code gets there from here"),) if own else ()
    targets = [
        target for target in (function, *(code for code, _ in reversed(stack))) if target and _can_be_named(target)
    ]
    if not targets:
        return replace(finding, related=related)
    option = f"replace={{{targets[0].__module__}.{targets[0].__qualname__}: twin}}"
    advice = f"To leave the package as it is, pass {option}, where `twin` computes the same with torch operations."
    return replace(finding, related=related, help=f"{finding.help}\n{advice}".strip())
