"""A NaN from inside compiled code. No operation can be watched there, but the compiler has told us what it holds."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from ..._findings.finding import Finding, Location
from ..._torch_private import autograd as private
from ..._torch_private import training as compiler
from .. import codes
from ..evidence.graph import Graph
from ..evidence.sites import place, places
from ..probes.operations import plain_name
from ..probes.patching import Noticed, once_imported, patched
from ..probes.stamps import made_at
from ..run import Run
from .origin import HAZARDS, ROWS, Origin

_MOST_FUNCTIONS, _MOST_SHOWN = 256, 4
_COMMAND = (
    "run once with TORCH_COMPILE_DISABLE=1 in the environment, as in: TORCH_COMPILE_DISABLE=1 gradwright doctor ..."
)


def _is_hazard(name: str, args: tuple[Any, ...]) -> bool:
    if name in ("div", "pow") and len(args) > 1 and isinstance(args[1], int | float):
        return name == "pow" and args[1] < 1
    # A softmax fails only on a row that is all masked, and nearly every model has one.
    return name in HAZARDS and name not in (*ROWS, "normalize", "var")


class CompiledCode:
    def __init__(self, run: Run) -> None:
        self._run = run
        # By the file and first line of a compiled function: the lines in it that can make a NaN, with the operation.
        self._hazards: dict[tuple[str, int], dict[Location, None]] = {}

    def _traced(self, graph: Any, method: str) -> None:
        with self._run.guarded():
            code = compiler.compiled_function(graph)
            if len(self._hazards) < _MOST_FUNCTIONS:
                lines = self._hazards.setdefault((code.co_filename, code.co_firstlineno), {})
                for spelling, args, frames in compiler.traced_operations(graph):
                    own = [frame for frame in frames if self._run.user.owns_file(frame[0], "")]
                    if own and _is_hazard(plain_name(spelling), args):
                        lines[Location(*own[0], plain_name(spelling))] = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        module, name, method = compiler.GRAPH_HANDED_OVER

        def patch() -> None:
            owner = getattr(sys.modules[module], name)
            stack.enter_context(patched(owner, method, Noticed(owner, method, self._traced)))

        with contextlib.ExitStack() as stack, once_imported(module, patch):
            yield

    def finding(self, origin: Origin, graph: Graph, reaches: str) -> Finding | None:
        """For a NaN or inf whose origin is unknown. None if the graph has no compiled code."""
        nodes = [node for node in graph.operations if compiler.is_compiled(node)]
        if not nodes:
            return None
        blamed = [node for node in nodes if made_at(node)[:1] == origin.stack[:1]] or nodes
        keys = ((s.code.co_filename, s.code.co_firstlineno) for node in blamed for s in made_at(node)[:1])
        lines = list(dict.fromkeys(line for key in keys for line in self._hazards.get(key, ())))
        entry = made_at(min(blamed, key=private.sequence_number))
        ending = f"and it reaches {reaches} in step {self._run.step}"
        if not lines:
            message = f"{origin.what} comes out of compiled code, {ending}"
            return codes.UNTRACED(message, place(entry), help=f"To find the operation that made it, {_COMMAND}")
        first, *others = lines
        which = "the first of several operations" if others else "the only operation"
        suspects = (Location(line.file, line.line, f"so can this {line.note}") for line in others[:_MOST_SHOWN])
        return codes.UNTRACED(
            f"{origin.what} comes out of compiled code, {ending}. This {first.note} is {which} in there that can make "
            "one from ordinary numbers",
            Location(first.file, first.line),
            related=places(None, *suspects),
            help=f"To be sure, and to see the operands and the fix, {_COMMAND}",
        )
