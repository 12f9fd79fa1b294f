"""The findings for a `zero_grad` that is missing or misplaced. The run shows the mistake, and the source its line."""

import ast
from collections.abc import Collection, Sequence

from ..._findings.finding import Finding
from ..._torch_private.autograd import in_backward
from .. import codes
from ..evidence import rewrite, source
from ..evidence.sites import place, places
from ..evidence.source import Statement
from ..run import Pass, Run
from ..training import Optimiser
from ..wording import count, listed, with_code


def _clearings(run: Run) -> list[Statement]:
    simple = (statement for statement in source.statements(run.user.files) if not hasattr(statement.node, "body"))
    return [statement for statement in simple if statement.mentions("zero_grad")]


def _own(statements: list[Statement], optimiser: Optimiser) -> list[Statement]:
    return [statement for statement in statements if statement.mentions(optimiser.name.rpartition(".")[2])]


def _beside(statements: list[Statement], other: Statement | None) -> list[Statement]:
    return [s for s in statements if other is not None and (s.file, s.function) == (other.file, other.function)]


def _line_of(record: Pass) -> Statement | None:
    return source.statement_at(next(iter(record.stack), None))


def _after_step(optimiser: Optimiser) -> str | None:
    step = source.statement_at(optimiser.last.stack[0]) if optimiser.last and optimiser.last.stack else None
    calls = step.calls("step") if step is not None and not hasattr(step.node, "body") else []
    if step is None or len(calls) != 1 or not isinstance(calls[0].func, ast.Attribute):
        return None
    # A scaler is given the optimizer.
    owner = calls[0].args[0] if calls[0].args else calls[0].func.value
    is_it = not calls[0].args or source.last_name(owner) == optimiser.name.rpartition(".")[2]
    return rewrite.edit(rewrite.AFTER, step, f"{ast.unparse(owner)}.zero_grad()") if is_it else None


def _misplaced(run: Run, optimiser: Optimiser, backward: Statement | None) -> tuple[Statement, str] | None:
    """The call that was meant to clear these gradients, and why it doesn't."""
    every = _clearings(run)
    near = _beside(every, backward)
    if bare := [s for s in every if isinstance(s.node, ast.Expr) and not s.calls("zero_grad")]:
        return bare[0], "this lacks its parentheses"
    if backward is None:
        return None
    for statement in _own(near, optimiser) or (near if len(run.training.optimisers) == 1 else ()):
        if backward.loop is not None and backward.loop not in statement.around:
            return statement, "this is outside the loop"
        if any(isinstance(node, ast.If) and node not in backward.around for node in statement.around):
            return statement, "this doesn't run for every update"
    earlier = [statement for statement in near if statement.node.lineno < backward.node.lineno]
    texts = [ast.unparse(statement.node) for statement in near]
    if earlier and not _own(every, optimiser):
        is_copy = texts.count(ast.unparse(earlier[-1].node)) > 1
        if is_copy or len(run.training.optimisers) == 1:
            return earlier[-1], "this clears other parameters"
    return None


def not_cleared(run: Run, optimiser: Optimiser, stale: Collection[int]) -> Finding:
    """`stale` has the ids of the parameters whose gradients an earlier update has applied too."""
    graded = [parameter for parameter in optimiser.parameters if parameter.grad is not None]
    names = [run.training.name_of(parameter) for parameter in graded if id(parameter) in stale]
    which = "the gradients" if len(names) == len(graded) else f"the gradients of {listed(names)}"
    stepped = optimiser.last.stack if optimiser.last else ()
    own = [p for p in run.passes if p.accumulates and optimiser.last and p.sequence <= optimiser.last.sequence]
    # An optimizer that steps in a hook is cleared there.
    record = own[-1] if own and not in_backward() else None
    statement, reason = _misplaced(run, optimiser, _line_of(record) if record else None) or (None, "")
    cause = statement.at() if statement else (record and record.at()) or place(stepped)
    added = record.at("this adds to them") if record and statement else None
    return codes.NOT_CLEARED(
        f"{which} are not cleared between the updates of {optimiser.title}, so each update applies the earlier ones "
        f"again{': ' + reason if reason else ''}",
        cause,
        related=places(cause, added, place(stepped, "this applies their sum")),
        help=with_code("Clear them once for each update.", _after_step(optimiser)),
    )


def of_another_loss(run: Run, optimiser: Optimiser, other: Optimiser, stranger: Pass, own: Pass) -> Finding:
    clearings = _own(_beside(_clearings(run), _line_of(own)), optimiser)
    cause = clearings[0].at() if len(clearings) == 1 else own.at()
    return codes.NOT_CLEARED(
        f"{optimiser.title} also applies the gradient of the loss that trains {other.title}: that loss passes through "
        "its parameters, and they are not cleared after it",
        cause,
        related=places(cause, stranger.at("this adds to them on its way"), own.at("this is their own loss")),
        help=f"Call the zero_grad() of {optimiser.title} after the other loss's backward(), and before its own.",
    )


def _steps_by_count(optimiser: Optimiser, backward: Statement) -> bool:
    """Whether the update comes after so many passes. One that is skipped for a spike in the loss does not."""
    step = source.statement_at(optimiser.last.stack[0]) if optimiser.last and optimiser.last.stack else None
    if step is None or step.function is not backward.function:
        return False
    tests = (node.test for node in step.around if isinstance(node, ast.If) and node not in backward.around)
    return step.loop is not backward.loop or any(isinstance(node, ast.Mod) for test in tests for node in ast.walk(test))


def thrown_away(run: Run, optimiser: Optimiser, lost: Sequence[Pass], kept: Pass, untouched: bool) -> Finding | None:
    """None if the script or a library may read the gradients before it clears them."""
    readers = ("grad", "register_hook", "register_full_backward_hook", "register_post_accumulate_grad_hook")
    nodes = (node for statement in source.statements(run.user.files) for node in statement.expressions())
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    is_rescaled = any(name.startswith(("clip_grad", "unscale_")) or name == "scale" for name in names)
    is_stock = type(optimiser.reference()).__module__.startswith("torch.optim")
    backward = _line_of(lost[0])
    if names.intersection(readers) or not (is_stock and (untouched or is_rescaled)):
        return None
    if backward is None or not backward.calls("backward"):
        return None
    near, same_line = _beside(_clearings(run), backward), lost[0].stack == kept.stack
    between = [s for s in near if (s.loop is backward.loop if same_line else s.node.lineno > backward.node.lineno)]
    if not between or (same_line and not _steps_by_count(optimiser, backward)):
        return None
    what = f"{len(lost)} of every {count(len(lost) + 1, 'backward call')}" if same_line else "another backward()"
    return codes.NOT_APPLIED(
        f"this line clears the gradients of {what} before {optimiser.title} has applied them",
        between[0].at(),
        related=places(None, lost[0].at("this computes them")),
        help="To add gradients up, call zero_grad() only after step(). If that backward() has no use, remove it.",
    )
