"""Brings a Function's source from an earlier release to today's runtime, for a torch that its own can't be built for.

Generated code knows torch only through `gradwright.h`. A change to that header which older sources don't compile
against needs a new `abi` number there, and an entry here. An entry may drop what only saves time or memory.
"""

import re

from .library import Library, Runtime

# By the last `abi` number that had it: a pattern, and what replaces it.
_EDITS = (
    # Kernels had another form. The ATen calls beside them remain.
    (1, r"^(GW_LOOP void \w+\(|const gw::Kernel \w+ = ).*\n(.*\n)*?\};?\n", ""),
    (1, r"^( *if \(!.*)gw::fused\(\w+(, \{[^{}]*\})*\)", r"\1false"),
    # The version that keeps less for backward had other rules.
    (2, r"^const gw::Function lean = \{\n(.*\n)*?\};\n", ""),
    (2, r"^  \.(lean|unless_leaves) = .*\n", ""),
)


def _abi(runtime: Runtime) -> int | None:
    found = re.search(r"namespace gw::inline abi(\d+)", dict(runtime.files).get("gradwright.h", ""))
    return int(found[1]) if found else None


def on_current_runtime(library: Library) -> Library | None:
    """The same operator. None if it is on that runtime already, or on one from a later release."""
    current = Runtime.current()
    own, ours = _abi(library.runtime), _abi(current)
    if library.runtime == current or own is None or ours is None or own > ours:
        return None
    source = library.source
    for last, pattern, replacement in _EDITS:
        if own <= last:
            source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
    return Library(library.operator, source, current)
