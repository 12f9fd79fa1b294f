"""The libraries that a file needs for the operators that are neither PyTorch's nor ours."""

import mmap
import os
import sys
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES

from ..._capture.model import CapturedModel
from ..._ir.graph import Aten, walk
from ..._torch_private.library import is_torchs_own, loaded_libraries

# `gw::` in a symbol. Our own libraries have the names of the operators that they call.
_OUR_NAMESPACE = b"_ZN2gw"


def _operators(captured: CapturedModel) -> list[str]:
    programs = [program for use in captured.uses for program in use.captured.programs if program.opaque is None]
    blocks = [*(t.block for t in captured.traces), *(block for p in programs for block in (p.forward, p.backward))]
    nodes = (node for block in blocks for node in walk(block) if isinstance(node, Aten))
    return list(
        dict.fromkeys(node.name for node in nodes if node.op.namespace != "aten" and not is_torchs_own(node.op))
    )


def _candidates() -> Iterator[str]:
    yield from loaded_libraries()
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    yield from (file for file in files if isinstance(file, str) and file.endswith(tuple(EXTENSION_SUFFIXES)))


def _names(path: str, operator: str) -> bool:
    """PyTorch doesn't say which library has registered an operator. That one has the parts of its name as text."""
    namespace, _, name = operator.partition("::")
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(_OUR_NAMESPACE) < 0 and all(data.find(word.encode()) >= 0 for word in (namespace, name))
    except (OSError, ValueError):
        return False


def needed_libraries(captured: CapturedModel) -> tuple[list[str], list[str]]:
    """Their paths, and what the user is told of each."""
    found: dict[str | None, list[str]] = {}
    for operator in _operators(captured):
        found.setdefault(next((path for path in _candidates() if _names(path, operator)), None), []).append(operator)
    notes = [
        f"{os.path.basename(path) if path else 'a library'} is loaded before the file, for {', '.join(operators)}"
        for path, operators in found.items()
    ]
    return [path for path in found if path], notes
