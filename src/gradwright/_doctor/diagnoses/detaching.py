"""Where a `.detach()` can go, so that a stored value loses its graph and its own step loses nothing."""

import ast
from collections.abc import Collection

from ..evidence import holders, rewrite, source
from ..evidence.holders import Holder
from ..evidence.sites import Stack
from ..evidence.source import Store
from ..run import Pass, Run


def _same_call(one: Stack, other: Stack) -> bool:
    """Outside a deep step only the innermost frame is known."""
    return bool(one and other) and all(a is b for a, b in zip(one, other, strict=False))


def _is_grad_of(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "grad" and ast.unparse(node.value) == name


def _after_backward(run: Run, backward: Pass, holder: Holder) -> str | None:
    frame = next(run.user.frames(), None)
    statement = source.statement_at(backward.stack[0] if backward.stack else None)
    if frame is None or statement is None or not statement.calls("backward"):
        return None
    if len(holder.keys) > 1 or any(not isinstance(key, int) for key in holder.keys):
        return None
    same = [h for h, _ in holders.graphs(run.look([frame])) if (h.name, h.keys) == (holder.name, holder.keys)]
    in_reach = holder.scope is None or any(h.scope == frame.f_code.co_name for h in same)
    paths = list(dict.fromkeys(h.base for h in same))
    if not (in_reach and 0 < len(paths) <= 4):
        return None
    lines = [f"{path} = {rewrite.without_graph(path, bool(holder.keys))}" for path in paths]
    return rewrite.edit(rewrite.AFTER, statement, "; ".join(lines))


def edit(
    run: Run, backward: Pass, store: Store, holder: Holder | None, made: Stack, in_loss: Collection[Stack]
) -> str | None:
    """The stored value was `made` there, and `in_loss` are the places that this step's loss was computed in."""
    keys = holder.keys if holder else ()
    reads_grad = source.find(run.user.files, lambda s: any(_is_grad_of(n, store.name) for n in s.expressions()))
    if reads_grad and store.value is not None and store.how == "assign":
        return rewrite.edit(rewrite.AFTER, store.statement, f"{store.name} = {store.name}.detach().requires_grad_()")
    feeds_loss = any(_same_call(made, stack) for stack in in_loss)
    if feeds_loss and store.how in ("write", "item") and not keys:
        return rewrite.edit(rewrite.BEFORE, store.statement, f"{store.name} = {store.name}.detach().clone()")
    if feeds_loss and store.how in ("assign", "unpack", "update"):
        # State may be read again within its step, so it must keep its graph until the backward.
        later = _after_backward(run, backward, holder) if holder else None
        if later or not isinstance(store.value, ast.Name):
            return later
    return rewrite.detached(store, keys)
