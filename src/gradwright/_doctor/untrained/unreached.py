"""Why a deep backward didn't reach a parameter that an optimizer has."""

import ast
import re
from dataclasses import replace

import torch

from ..._findings.finding import Finding
from .. import codes
from ..evidence import source
from ..evidence.sites import place, places
from ..run import Run
from ..training import Optimiser
from .cuts import Cut, Cuts
from .unregistered import SUBJECT, Unregistered


def _on_purpose(run: Run, cut: Cut, module: torch.nn.Module | None) -> bool:
    """A network that is pretrained or in eval mode may be frozen this way, and so may a loss's target."""
    if module is None or not (cut.how == "no_grad" or cut.operation == "detach"):
        return False
    statement = source.statement_at(next(iter(cut.stack), None))
    calls = (node for node in (statement.expressions() if statement else ()) if isinstance(node, ast.Call))
    losses = (call for call in calls if re.search("loss|criterion|kl_div|entropy", source.last_name(call.func) or ""))
    is_target = any(".detach()" in ast.unparse(argument) for call in losses for argument in call.args[1:2])
    return is_target or not module.training or run.training.was_loaded(module)


def _wrapping_line(run: Run) -> source.Statement | None:
    """No function mode hears of these two constructors."""

    def wraps(statement: source.Statement) -> bool:
        function = statement.function
        repeated = function.name == "forward" if function else any(isinstance(n, ast.For) for n in statement.around)
        return repeated and bool(statement.calls("Parameter", "Variable"))

    return source.find(run.user.files, wraps)


def reason(
    run: Run, cuts: Cuts, parameter: torch.Tensor, optimiser: Optimiser, survey: Unregistered, has_strays: bool
) -> tuple[Finding, bool]:
    """With whether it rests on evidence. `has_strays` is true if the loss reaches leaves that no optimizer has."""
    module, key = survey.module_of(parameter), id(parameter)
    parameter = run.training.in_graphs(parameter)
    built = optimiser.made_at and replace(optimiser.made_at, note=f"{optimiser.title} was built here")
    if (replaced := run.training.replaced.get(key)) and has_strays:
        in_function = replaced[0].code.co_name != "<module>"
        return codes.NOT_OPTIMISED(
            f"this line replaces parameters after {optimiser.title} was built: it keeps updating the old ones, "
            "and the new ones never train",
            place(replaced),
            related=places(None, place(replaced[1:], "called from here") if in_function else None, built),
            help="Build the optimizer after this line, or copy into the old parameter under torch.no_grad().",
        ), True
    if cut := cuts.guilty(parameter):
        freeze = "If that is on purpose, requires_grad_(False) says so."
        finding = cut.finding(SUBJECT, freeze)
        return replace(finding, severity="note") if _on_purpose(run, cut, module) else finding, True
    if has_strays and not any(map(run.training.is_fed, optimiser.parameters)):
        since = f" from step {run.step - optimiser.empty_updates} on" if run.step > 16 else ""
        return codes.NOT_OPTIMISED(
            f"{optimiser.title} trains nothing{since}: the loss comes from parameters that it doesn't have",
            optimiser.made_at,
            help="Build it from the model that is trained, after that has been made, copied, loaded or wrapped.",
        ), False
    for use in cuts.dropped:
        for site in use.stack if use.sources & cuts.bit(parameter) else ():
            statement = source.statement_at(site)
            bare = statement and isinstance(statement.node, ast.Expr) and not any(source.stores_in(statement))
            if bare and site.code.co_name == "forward":
                message = f"{SUBJECT}: this line throws its result away"
                return codes.CUT(message, site.at(), help="Assign the result, and go on with it."), True
    if has_strays and cuts.used & cuts.bit(parameter) and (wrapping := _wrapping_line(run)):
        message = f"{SUBJECT}: wrapping a result in a new Parameter or Variable starts a new graph"
        return codes.CUT(message, wrapping.at(), help="Use the result as it is, as in F.linear(x, weight)."), True
    used = (
        "what comes of that never reaches the loss"
        if cuts.used & cuts.bit(parameter)
        else "forward makes no use of that"
    )
    advice = "If that is a slip, look for a layer that is skipped, or for another that is used twice."
    return codes.CUT(f"{SUBJECT}: {used}", optimiser.made_at, help=advice, severity="note"), False
