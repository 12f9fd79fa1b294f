"""Where a stored value can lose its graph, so that nothing which should train loses its gradient.

A `.detach()` in the statement that stores the value acts each time that statement runs, and for every caller. So it
goes there only if none of those values feeds the loss of its own step. Otherwise the fix goes after the backward, in
the user's loop, where the step is over.
"""

import ast
import re
from collections.abc import Collection
from typing import Any

import torch

from ..evidence import flow, holders, rewrite, source
from ..evidence.holders import Holder
from ..evidence.resets import Reset, resets_in
from ..evidence.sites import Stack
from ..evidence.source import Statement, Store
from ..run import Pass, Run
from ..wording import with_code

# More statements than this don't read as one line.
_MOST_PATHS = 4
_IN_THE_LOOP = "Do that after each backward. Where it is stored, .detach() could also cut gradients within a step."


def _same_call(one: Stack, other: Stack) -> bool:
    """Outside a deep step only the innermost frame is known."""
    return bool(one and other) and all(a is b for a, b in zip(one, other, strict=False))


def _is_grad_of(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "grad" and ast.unparse(node.value) == name


def _root(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _package(reset: Reset) -> str:
    return reset.function.__module__.partition(".")[0]


def _last_backward(run: Run, backward: Pass) -> Statement | None:
    """The user's statement after which a step needs its graph no more."""
    own = source.statement_at(backward.stack[0] if backward.stack else None)
    if own is None or not own.calls("backward") or hasattr(own.node, "body"):
        return None
    later = [
        other
        for other in source.statements([own.file])
        if other.node.lineno > own.node.lineno
        and (other.function, other.loop) == (own.function, own.loop)
        and other.calls("backward", "grad")
    ]
    if not later:
        return own
    return later[-1] if later[-1].around == own.around and not hasattr(later[-1].node, "body") else None


class _Loop:
    """The user's training loop, as it is at a backward."""

    def __init__(self, run: Run, backward: Pass) -> None:
        self._run, self._end = run, _last_backward(run, backward)
        frames = list(run.user.frames())[:1]
        self._scope = frames[0].f_code.co_name if frames else None
        variables = {holder.name for holder, _ in holders.roots(frames)}
        # What a line of the loop can name, unlike a variable in a closure.
        self._found = [(h, v) for h, v in run.look(frames) if _root(h.base) in variables and "<" not in h.base]
        attached = {holder for holder, _ in holders.graphs(self._found)}
        self._states = [(h, t) for h, t in holders.tensors(self._found) if h in attached and "[...]" not in h.path]

    def _like(self, holder: Holder) -> list[Holder]:
        """`holder` as the loop names it, and the same attribute of other objects."""
        same = [h for h, _ in self._states if (h.name, h.keys) == (holder.name, holder.keys)]
        return same if holder.scope is None else [h for h in same if h.scope == self._scope == holder.scope]

    def _after_backward(self, code: str) -> str | None:
        return rewrite.edit(rewrite.AFTER, self._end, code) if self._end and code else None

    def detach(self, *holders: Holder) -> str | None:
        lines: list[str] = []
        for holder in holders:
            if not (same := self._like(holder)):
                return None
            if all(isinstance(key, str) for key in holder.keys):
                lines += [f"{h.path} = {h.path}.detach()" for h in same]
            elif len(holder.keys) == 1 and isinstance(holder.keys[0], int):
                lines += [f"{h.base} = {rewrite.without_graph(h.base, True)}" for h in same]
            else:
                return None
        lines = list(dict.fromkeys(lines))
        return self._after_backward("; ".join(lines)) if len(lines) <= _MOST_PATHS else None

    def reset(self, holder: Holder) -> str | None:
        """The advice for state whose owner has a method that resets it."""
        resets = resets_in(self._found, self._states)
        own = next((resets[h.path] for h in self._like(holder) if h.path in resets), None)
        if own is None or self._is_called(own):
            return None
        # The other layers of a network have the same trouble. A meter of the user's, with a reset of its own, has not.
        is_library = not self._run.user.owns_file(own.function.__code__.co_filename, own.function.__module__)
        alike = [
            reset
            for reset in {reset.path: reset for reset in resets.values()}.values()
            if reset.function is own.function or (is_library and _package(reset) == _package(own))
        ]
        advice = (
            f"Reset the state after each backward, with {type(own.owner).__name__}'s own {own.method}(). If its values "
            "should last into the next step, as in truncated backpropagation, detach it there instead."
        )
        return with_code(advice, self._after_backward(self._calls(alike)))

    def _is_called(self, reset: Reset) -> bool:
        """Whether the loop already resets the model, less often. Its state is then meant to last between steps."""
        root = _root(reset.path)
        for statement in source.statements([self._end.file] if self._end else []):
            names = [source.last_name(n.func) or "" for n in statement.expressions() if isinstance(n, ast.Call)]
            over_model = statement.loop is not None and root in ast.unparse(getattr(statement.loop, "iter", ast.Pass()))
            resets = any("reset" in name for name in names) and (statement.mentions(root) or over_model)
            if resets and self._end is not None and self._end.loop is not None and not self._is_inside(statement):
                return True
        return False

    def _is_inside(self, statement: Statement) -> bool:
        """Whether `statement` runs in each step, or is in a method. A reset there has only missed this state."""
        assert self._end is not None
        if statement.function is not self._end.function:
            return any(isinstance(node, ast.ClassDef) for node in statement.around)
        conditional = any(isinstance(node, ast.If) and node not in self._end.around for node in statement.around)
        return self._end.loop in statement.around and not conditional

    def _calls(self, resets: list[Reset]) -> str:
        if len(resets) <= _MOST_PATHS:
            return "; ".join(f"{reset.path}.{reset.method}()" for reset in resets)
        method, owners = resets[0].method, {id(reset.owner) for reset in resets}
        for holder, model in self._found:
            layers: list[Any] = list(model.modules()) if issubclass(type(model), torch.nn.Module) else []
            if {id(layer) for layer in layers if hasattr(type(layer), method)} == owners:
                return f'[m.{method}() for m in {holder.path}.modules() if hasattr(type(m), "{method}")]'
        return "; ".join(f"{reset.path}.{reset.method}()" for reset in resets)


def own_reset(run: Run, backward: Pass, holder: Holder | None) -> str | None:
    """Advice to call the reset method of the object that holds the state, if it has one."""
    return _Loop(run, backward).reset(holder) if holder is not None else None


def after_backward(run: Run, backward: Pass, states: Collection[Holder]) -> str | None:
    """One line that detaches them all, where the step is over."""
    return _Loop(run, backward).detach(*states)


def _only_for_later_steps(run: Run, backward: Pass, store: Store, made: Stack, in_loss: Collection[Stack]) -> bool:
    """Whether this step's graph shows that what the statement stores doesn't feed the loss of its own step."""
    statement = store.statement
    if any(_same_call(made, stack) or any(map(statement.covers, stack)) for stack in in_loss):
        return False
    if any(other.stack[:1] != backward.stack[:1] for other in run.passes):
        # It may feed another loss, unless it runs after the step's last backward or outside the loop.
        end = _last_backward(run, backward)
        if end is None or not statement.runs_in(backward.stack[:1]):
            return False
        is_outside = statement.loop is not end.loop and (statement.loop is None or statement.loop in end.around)
        return is_outside or statement.node.lineno > end.node.lineno
    # Outside the loop's own code, a value that was computed elsewhere is only one caller's.
    return statement.runs_in(backward.stack) or any(map(statement.covers, made))


def advice(
    run: Run,
    opening: str,
    backward: Pass | None,
    store: Store | None,
    holder: Holder | None,
    made: Stack,
    in_loss: Collection[Stack],
    *,
    is_carried: bool,
) -> str:
    """`opening` with the fix. The value was `made` there, and this step's loss was computed in the places `in_loss`.

    `is_carried` says that a later step's loss was seen to use it.
    """
    if store is not None:
        sites = {site for stack in in_loss for site in stack}
        unused = not is_carried and not flow.may_train(store, sites, run.user.files)
        harmless = unused or (backward is not None and _only_for_later_steps(run, backward, store, made, in_loss))
        if source.find(run.user.files, lambda s: any(_is_grad_of(n, store.name) for n in s.expressions())):
            # The tensor must go on getting a gradient, and must keep it until that is read.
            if harmless and store.value is not None and store.how == "assign":
                code = f"{store.name} = {store.name}.detach().requires_grad_()"
                return with_code(opening, rewrite.edit(rewrite.AFTER, store.statement, code))
            return f"{opening} Do that once for each step, after its gradient has been read."
        if harmless:
            return with_code(opening, rewrite.detached(store, holder.keys if holder else ()))
    if backward is None:
        return f"{opening} Training may use the line that stores it too, so do that where it is called."
    # A list that grows is cured by its entries, and not by its name.
    is_state = holder is not None and (store is None or store.how != "add")
    edit = _Loop(run, backward).detach(holder) if holder is not None and is_state else None
    return with_code(opening, edit) if edit else f"{opening} {_IN_THE_LOOP}"
