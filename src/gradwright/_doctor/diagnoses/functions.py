"""Custom Functions in the real run. The rules for one call are in `_contract`, which `check` uses too."""

import ast
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from ..._contract import codes as contract_codes
from ..._contract.observe import ForwardCall
from ..._findings.finding import Finding
from ..._torch_private import autograd as private
from ..._torch_private.functions import defines_setup_context
from ..._torch_private.modes import inside_forward
from .. import codes
from ..evidence import rewrite, source
from ..evidence.sites import Site, place, places
from ..probes.stamps import Stamp, stamp_of
from ..run import Backward, Run
from ..wording import with_code

# The rules look at this many calls of a Function in a deep step, and at its first few whenever they come.
_CALLS = 4


def users_functions(base: Any = torch.autograd.Function) -> Iterator[Any]:
    for cls in base.__subclasses__():
        if cls.__module__.partition(".")[0] != "torch":
            yield cls
        yield from users_functions(cls)


class Functions:
    def __init__(self, run: Run, function_ran: Callable[[ForwardCall], None]) -> None:
        self._run, self._function_ran = run, function_ran
        self._calls: dict[tuple[str, str], int] = {}
        self._direct: dict[int, tuple[Stamp, Any]] = {}
        # The lines of a forward that was called directly.
        self.bypassed: set[Site] = set()

    def deep_step_begins(self) -> None:
        self._calls.clear()

    def wants(self, function: type) -> bool:
        key = (function.__module__, function.__qualname__)
        calls = self._calls[key] = self._calls.get(key, 0) + 1
        return calls <= _CALLS or self._run.schedule.forced

    def found(self, finding: Finding) -> None:
        # We see for ourselves whether anything overwrites such an input.
        if finding.code == contract_codes.INPUT_ON_CTX.number or self._run.in_other_tool():
            return
        if finding.code == contract_codes.SAVED_OVERWRITTEN.number and not self._run.retaining:
            # Only a second backward would read the overwritten tensor.
            finding = replace(finding, severity="note")
        theirs = finding.cause is not None and finding.cause.file not in self._run.user.files
        if theirs and not self._run.user.owns_file(finding.cause.file if finding.cause else "", ""):
            fatal = finding.code in (contract_codes.GRADIENT_COUNT.number, contract_codes.GRADIENT_SHAPE.number)
            used = places(None, place(self._run.user.stack(), "from your line here"))
            finding = replace(
                finding, severity=finding.severity if fatal else "note", related=(*finding.related, *used)
            )
        self._run.report(finding)

    def forward_ended(self, call: ForwardCall) -> None:
        if self._run.deep:
            self._function_ran(call)

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        return self._run.guarded()

    def line_made_node(self, frame: FrameType, stamp: Stamp) -> None:
        """A function named forward makes a node. In a Function that was applied, it would make none."""
        if inside_forward() or private.in_backward() or len(stamp.stack) < 2 or len(self._direct) >= 64:
            return
        if frame.f_code.co_varnames[:1] != ("self",):
            forwards = ((cls, vars(cls).get("forward")) for cls in users_functions())
            function = next(
                (c for c, f in forwards if getattr(getattr(f, "__func__", f), "__code__", None) is frame.f_code), None
            )
            if function is not None and not issubclass(function, torch.nn.Module):
                self._direct[id(stamp)] = (stamp, function)

    def backward_begins(self, backward: Backward) -> None:
        direct, self._direct = self._direct, {}
        for node in backward.graph.operations if direct else ():
            if id(stamp_of(node)) in direct:
                stamp, function = direct[id(stamp_of(node))]
                self.bypassed.add(stamp.stack[0])
                self._run.ledger.add(_bypassed(function, stamp.stack[1]), self._run.step, counted=False)


def _bypassed(function: Any, site: Site) -> Finding:
    name, statement = function.__name__, source.statement_at(site)
    calls, edit = statement.calls("forward") if statement else [], None
    # Without its keywords, the call would silently run with the defaults.
    if statement is not None and len(calls) == 1 and not calls[0].keywords:
        args = calls[0].args if defines_setup_context(function) else calls[0].args[1:]
        edit = rewrite.replaced(statement, calls[0], ast.unparse(ast.Call(ast.Name(f"{name}.apply"), args, [])))
    message = f"{name}.forward is called directly, so autograd differentiates its lines and {name}.backward never runs"
    return codes.BYPASSED(message, site.at(), help=with_code(f"Call {name}.apply.", edit))
