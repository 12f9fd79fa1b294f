"""Gradients that an optimizer has, and doesn't apply."""

import ast
import re
from dataclasses import replace

from ..._findings.finding import Finding
from .. import codes
from ..evidence import source
from ..evidence.sites import place, places
from ..run import Run
from ..training import Optimiser
from .unregistered import SUBJECT


def never_stepped(run: Run, optimiser: Optimiser) -> Finding:
    bare = source.find(
        run.user.files, lambda s: isinstance(s.node, ast.Expr) and source.last_name(s.node.value) == "step"
    )
    cause = bare.at() if bare else run.passes[-1].at() if run.passes else None
    return codes.NOT_APPLIED(
        f"{SUBJECT}: there are gradients, but the step() of {optimiser.title} is never called",
        cause,
        related=places(cause, optimiser.made_at and replace(optimiser.made_at, note="built here")),
        help="Add the parentheses." if bare else "Call step() after backward().",
    )


def zero_rate(run: Run, optimiser: Optimiser) -> Finding:
    scheduler = source.find(
        run.user.files,
        lambda s: any(re.search(r"LR$|schedul", source.last_name(n) or "") for n in s.expressions()),
    )
    return codes.NOT_APPLIED(
        f"{SUBJECT}: the learning rate of {optimiser.title} is 0 in every step",
        scheduler.at() if scheduler else optimiser.made_at,
        help="A warm-up that starts at 0 needs its scheduler's step() after each update.",
    )


def cleared(run: Run, optimiser: Optimiser) -> Finding:
    stack, backward = run.user.stack(), run.passes[-1].stack if run.passes else ()
    after = {site.code.co_filename: site.line for site in backward[::-1]}
    calls = [s for s in source.statements(run.user.files) if s.calls("zero_grad", "zero_")]
    clearing = next((s for s in calls if s.node.lineno > after.get(s.file, 1e9)), next(iter(calls), None))
    return codes.NOT_APPLIED(
        f"{SUBJECT}: the gradients are cleared between backward() and the step() of {optimiser.title}",
        clearing.at() if clearing else place(stack),
        related=places(None, place(backward, "this computes it"), place(stack, "this finds nothing")),
        help="Call zero_grad() before backward(), or after step().",
    )
