"""`gw.check`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from .._contract import codes
from .._contract.call import is_differentiable
from .._findings.codes import USAGE
from .._findings.errors import GradwrightError
from .._findings.finding import method_at
from .._findings.ignoring import Ignored
from .._objects.functions import uncompiled, unwrap_op
from .._report.report import by_severity
from .._support import changes_explained, require_torch
from .._torch_private.registered import is_operator
from .calls import CallsReport, check_call, record
from .declared import Declared
from .function import check_function
from .report import NOT_CHECKED, CheckReport


def _function_of(given: Any) -> Any:
    """None for a model."""
    owner = getattr(given, "__self__", given) if getattr(given, "__name__", "") == "apply" else given
    owner = unwrap_op(owner)
    owner = type(owner) if isinstance(owner, torch.autograd.Function) else owner
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return owner
    if isinstance(given, type) or not callable(given):
        what = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
        advice = "Pass a subclass of torch.autograd.Function, a module, any other callable, or an operator."
        raise GradwrightError(USAGE(f"gw.check takes a Function or a model, and got {what}", help=advice))
    return None


def _one_function(function: Any, args: tuple[Any, ...], declared: Declared, order: int) -> CheckReport:
    if not any(map(is_differentiable, args)):
        advice = "Autograd follows only floating-point and complex tensors that are arguments themselves."
        raise GradwrightError(USAGE("no argument can have a gradient", help=advice))
    if any(isinstance(arg, torch.Tensor) and (arg.is_meta or arg.is_nested) for arg in args):
        raise GradwrightError(USAGE("an argument is a meta or nested tensor", help="Pass ordinary tensors."))
    positions = declared.positions(function, len(args))
    declared.raise_for_unknown()
    return check_function(function, args, positions, order)


def _model(model: Any, args: tuple[Any, ...], declared: Declared, order: int) -> CheckReport | CallsReport:
    name = str(model) if is_operator(model) else getattr(model, "__name__", type(model).__name__)
    checked = [check_call(call, declared, order) for call in record(model, args, name)]
    declared.raise_for_unknown()
    nothing = codes.UNDECIDED(
        f"nothing was checked: on this example, {name} runs no Function, and no operator with a backward in Python",
        method_at(model),
        help="Calls inside TorchScript, torch.compile or torch.func are not seen.",
        severity="note",
    )
    is_one = is_operator(model) and len(checked) == 1
    report = checked[0].report if is_one else CallsReport(checked, name, [] if checked else [nothing])
    if is_operator(model) and report.ok and all(each.report._scope() == NOT_CHECKED for each in checked):
        # Whoever passes an operator expects it to have a backward that can be checked.
        report.findings = [replace(finding, severity="warning") for finding in report.findings]
    return report


@changes_explained()
def check(
    function: Any,
    args: Any,
    *,
    surrogate: bool | str | Iterable[str] = False,
    order: int = 1,
    ignore: str | Iterable[str] = (),
) -> CheckReport | CallsReport:
    """Run a Function on copies of `args`, and report whether its gradient is right and it keeps autograd's rules.

    Args:
        function: A subclass of `torch.autograd.Function`, its `apply`, an `Op`, or an operator of `torch.library`. Or a
            module or other callable: then each Function that it calls is checked, with the arguments that it really
            gets. It is left as it was.
        args: A tuple of positional arguments, or a lone tensor. The tensors that require a gradient are checked. If
            none does, those for which backward returns one are.
        surrogate: Declares that backward differs from the derivative on purpose: for every input, or for the
            parameters of forward that it names.
        order: The highest derivative that must be right.
        ignore: Codes whose findings become notes.

    Raises:
        GradwrightError: For wrong usage, and for a model that fails on `args`. A fault in a Function is a finding.
    """
    require_torch("check")
    single = _function_of(function)
    if not isinstance(args, torch.Tensor | tuple | list):
        raise GradwrightError(USAGE(f"`args` is a {type(args).__name__}", help="Pass a tuple of positional arguments."))
    given = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    if type(order) is not int or order < 1:
        raise GradwrightError(USAGE(f"`order` is {order!r}", help="Give the highest derivative, from 1 up."))
    declared, ignored = Declared(surrogate), Ignored(ignore)
    report: CheckReport | CallsReport
    if single is None:
        report = _model(uncompiled(function), given, declared, order)
    else:
        report = _one_function(single, given, declared, order)
    report.findings = by_severity(map(ignored.applied, report.findings))
    return report
