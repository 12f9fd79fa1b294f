"""The check of the calls that a model, a training run or a test was seen to make."""

import contextlib
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._contract import codes
from .._contract.call import is_differentiable
from .._contract.observe import observing
from .._contract.recorder import Recorded, Recorder
from .._findings.codes import EAGER_FAILS, USAGE
from .._findings.errors import GradwrightError, summary
from .._findings.finding import Finding, Location, blame, defined_at, method_at
from .._findings.sources import lines_of
from .._objects.functions import argument_names, in_torch, is_ours, named_by
from .._objects.state import Snapshot, neutral_context, preserved
from .._objects.trees import tensors_in, tree_map
from .._report.plot import Plot
from .._report.report import Report, by_severity
from .._report.table import Table
from . import operators
from .declared import Declared
from .function import check_function
from .isolation import Quiet
from .report import NOT_CHECKED, CheckReport


@dataclass(frozen=True)
class Checked:
    """One call and its report."""

    call: Recorded
    arguments: str
    report: CheckReport

    @property
    def findings(self) -> list[Finding]:
        at = self.call.called_at
        called = (replace(at, note="called here"),) if at else ()
        return [replace(finding, related=(*finding.related, *called)) for finding in self.report._listed()]


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value) if isinstance(value, bool | int | float | str | None) else type(value).__name__


def not_checked(call: Recorded, reason: str) -> Checked:
    name = operators.name_of(call.operator) if call.operator else call.function.__name__
    line = call.called_at if call.operator else defined_at(call.function.forward)
    finding = codes.UNDECIDED(f"{name} was not checked: {reason}", line, severity="note")
    return Checked(call, "", CheckReport([finding], name, [], NOT_CHECKED, None))


def check_call(call: Recorded, declared: Declared, order: int) -> Checked:
    if call.is_exotic:
        return not_checked(call, "it is given a tensor subclass, or a meta or nested tensor")
    function, args = call.function, call.arguments()
    if call.operator is not None:
        if call.operator.backward is None:
            return not_checked(call, "it has no registered backward")
        function, args = operators.as_function(call.operator, args, call.keywords)
    named = zip(argument_names(function, len(args)), args, strict=True)
    arguments = ", ".join(f"{name}={_described(arg)}" for name, arg in named)
    try:
        return Checked(call, arguments, check_function(function, args, declared.positions(function, len(args)), order))
    except GradwrightError as error:
        return not_checked(call, error.findings[0].message)


class CallsReport(Report):
    """The report of `check` for a model: the findings of all its Functions, and a table of them."""

    def __init__(self, checked: list[Checked], subject: str, more: Iterable[Finding] = ()) -> None:
        seen: set[tuple[Any, ...]] = set()
        findings = list(more)
        for each in checked:
            # One mistake shows in each call of its Function, with other numbers.
            new = [f for f in each.findings if (each.report._subject, f.code, f.severity, f.cause) not in seen]
            seen.update((each.report._subject, f.code, f.severity, f.cause) for f in new)
            findings += new
        super().__init__(by_severity(findings), subject=subject)
        self._checked = checked

    def compatibility(self) -> list[Finding]:
        """As for one Function, for each of them. The notes become part of this report."""
        reports = {each.report._subject: each.report for each in reversed(self._checked)}
        notes = [
            replace(note, message=f"{name}: {note.message}")
            for name, report in reversed(reports.items())
            for note in report.compatibility()
        ]
        self.findings += [note for note in notes if note not in self.findings]
        return notes

    def _listed(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.code != codes.COMPATIBILITY.number]

    def _facts(self) -> dict[str, Any]:
        calls = [{"function": c.report._subject, "arguments": c.arguments, **c.report._facts()} for c in self._checked]
        return {"checked": self._scope(), "calls": calls}

    def _tables(self) -> list[Table]:
        rows = tuple(
            (c.report._subject, at.brief if (at := c.call.called_at) else "", f"{c.arguments}: {c.report._scope()}")
            for c in self._checked
        )
        works = [
            replace(table, title=f"{table.title}: {each.report._subject}")
            for each in self._checked
            for table in each.report._where_it_works()
        ]
        return [Table("Calls", ("Function", "Called at", "What was checked"), rows), *works] if rows else []

    def _plots(self) -> list[Plot]:
        reports = {each.report._subject: each.report for each in reversed(self._checked)}
        return [replace(p, title=f"{name}: {p.title}") for name, r in reversed(reports.items()) for p in r._plots()]

    def _scope(self) -> str:
        names = dict.fromkeys(c.report._subject for c in self._checked if c.report._scope() != NOT_CHECKED)
        return f"checked {', '.join(names)}" if names else "no Function was checked"


def _caller() -> Location | None:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not _record.__code__:
        if not (is_ours(frame.f_code) or in_torch(frame.f_code)):
            lines_of(frame.f_code, frame.f_globals)
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


@contextlib.contextmanager
def _modules_preserved(roots: list[Any]) -> Iterator[None]:
    """Also puts back each module that is called and isn't among `roots`, as one that a helper finds in a global."""
    known, thread = [Snapshot().add(*roots)], threading.get_ident()

    def preserve(module: torch.nn.Module, args: Any) -> None:
        if threading.get_ident() == thread and not any(module in each for each in known):
            known.append(Snapshot().add(module))
            if not any(map(torch.nn.parameter.is_lazy, known[-1].tensors)):
                stack.enter_context(preserved(module))

    with contextlib.ExitStack() as stack, torch.nn.modules.module.register_module_forward_pre_hook(preserve):
        yield


def _record(model: Any, inputs: tuple[Any, ...], roots: list[Any], *, in_graph: bool) -> list[Recorded]:
    """Runs the model once, on copies of its inputs, and puts back all that it changes."""

    copies: dict[int, torch.Tensor] = {}

    def copied(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):
            return value
        leaf = value.detach().clone().requires_grad_(value.requires_grad or (in_graph and is_differentiable(value)))
        return copies.setdefault(id(value), leaf if value.is_leaf and value.requires_grad else leaf.clone())

    recorder = Recorder(_caller)
    watching = observing(Quiet(), recorder=recorder)
    with neutral_context(own_hooks=False), preserved(*roots), _modules_preserved(roots), watching:
        model(*tree_map(copied, inputs))
    return recorder.calls()


def _unasked(call: Recorded) -> Recorded:
    """As if no argument had required a gradient, so that those are checked for which backward returns one."""
    return replace(call, args=tree_map(lambda arg: arg.detach() if isinstance(arg, torch.Tensor) else arg, call.args))


def record(model: Any, inputs: tuple[Any, ...], name: str) -> list[Recorded]:
    roots = [model, inputs, *(named_by(model) if isinstance(model, types.FunctionType) else ())]
    if any(map(torch.nn.parameter.is_lazy, Snapshot().add(*roots).tensors)):
        message = f"{name} has a lazy module with no weights yet"
        raise GradwrightError(USAGE(message, help="Run that module once before the check."))
    try:
        calls = _record(model, inputs, roots, in_graph=False)
        if calls or any(tensor.requires_grad for tensor in tensors_in(inputs)):
            return calls
        # An operator's backward comes into play only in a graph.
        return list(map(_unasked, _record(model, inputs, roots, in_graph=True)))
    except Exception as error:
        message = f"{name} fails on the example: {summary(error)}"
        raise GradwrightError(EAGER_FAILS(message, blame(error) or method_at(model))) from error
