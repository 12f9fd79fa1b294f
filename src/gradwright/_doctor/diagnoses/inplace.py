"""A saved tensor that was overwritten before its backward, where torch notices."""

import ast
import re

import torch

from ..._contract.late_advice import ADVICE
from ..._findings.finding import Finding, Location
from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from .. import codes
from ..evidence import holders, rewrite, source, values
from ..evidence.graph import operation
from ..evidence.sites import Site, place, places
from ..probes.stamps import Stamp, made_at, stamp_of, where
from ..probes.writes import OPERATORS, Write
from ..run import Backward, Run
from ..training import Optimiser
from ..wording import with_code

MESSAGE = "has been modified by an inplace operation"


def failed_node(backward: Backward, failed: Stamp | None) -> tuple[Node, torch.Tensor | None] | None:
    """The node that raised, and the overwritten tensor. A write into a view keeps what it saved out of sight."""
    nodes = [node for node in reversed(backward.graph.operations) if failed is None or stamp_of(node) is failed]
    found = (
        (node, saved.tensor)
        for node in nodes
        for saved in private.saved_by(node)
        if private.is_overwritten(node, saved)
    )
    return next(found, (nodes[0], None) if nodes and failed is not None else None)


def name_of(run: Run, tensor: torch.Tensor | None, *sites: Site | None) -> tuple[str, str | None]:
    """For a message, and the bare variable if one of these lines mentions it."""
    lines = list(filter(None, map(source.statement_at, sites)))
    memory = values.memory_of(tensor) if values.is_readable(tensor) else range(0)
    held = [(h, t) for h, t in holders.tensors(run.look()) if values.is_readable(t) and t.data_ptr() in memory]
    for line in lines:
        for holder, _ in held:
            if line.mentions(holder.name):
                return f"`{holder.path}`", holder.name
    written = (store.name for line in lines[:1] for store in source.stores_in(line) if store.accumulates)
    name = next(written, None) or next((holder.path for holder, _ in held), None)
    return (f"`{name}`" if name else "a tensor"), None


def spelled(write: Write) -> str:
    """As the line has it. A function mode hears of `+=` as `add_`."""
    statement = source.statement_at(write.site)
    if statement is not None and isinstance(statement.node, ast.AugAssign):
        return ast.unparse(ast.AugAssign(ast.Name(""), statement.node.op, ast.Name(""))).strip()
    return OPERATORS.get(write.operation, write.operation)


def _writer(run: Run, tensor: torch.Tensor | None, error: str) -> Write | None:
    expected = re.search(r"expected version (\d+)", error)
    writes = run.writes.latest() if tensor is None else run.writes.into(tensor)
    return next((write for write in writes if expected and write.version == int(expected[1])), None)


def updated_since(run: Run, node: Node, tensor: torch.Tensor | None) -> tuple[Optimiser, torch.Tensor] | None:
    """The optimizer that has stepped since `node` was made, and its parameter in the memory of `tensor`."""
    if tensor is None or not values.is_readable(tensor):
        return None
    memory = values.memory_of(tensor)
    for optimiser in run.training.optimisers:
        if optimiser.last is not None and optimiser.last.sequence > private.sequence_number(node):
            for parameter in filter(values.is_readable, optimiser.parameters):
                if parameter.data_ptr() in memory:
                    return optimiser, parameter
    return None


def _stepped_early(run: Run, backward: Backward, node: Node, optimiser: Optimiser, parameter: torch.Tensor) -> Finding:
    assert optimiser.last is not None
    now, stack = backward.record, optimiser.last.stack
    callers = [site.at("from here") for site in stack[1:2] if site not in now.stack]
    return codes.STEPPED_EARLY(
        f"{optimiser.title} updates `{run.training.name_of(parameter)}` between the forward pass that saved it and "
        f"the backward of step {now.step}",
        place(stack) or now.at(),
        related=places(
            None, *callers, where(node, f"{operation(node)} saved it here"), now.at("this needs the old value")
        ),
        help="Compute this loss after that step(), or call both backward() before either step(). "
        "If this loss shouldn't train that parameter, detach the tensor that leads to it.",
    )


def _graph_writer(backward: Backward, node: Node, error: str) -> Location | None:
    """Where the log has nothing: an in-place operation on a node's result is a newer node that uses that result."""
    graph = backward.graph
    for producer in (node, *graph.children[node]):
        for parent in graph.parents[producer]:
            statement = source.statement_at(next(iter(made_at(parent)), None))
            newer = private.sequence_number(parent) > private.sequence_number(node)
            if newer and statement and re.search(r"\binplace=True|_\(|\bout=", ast.unparse(statement.node)):
                return where(parent)
            if newer and f"of {parent.name().partition('Backward')[0]}" in error and parent.name() != node.name():
                return where(parent)
    return None


def _advice(write: Write, node: Node, variable: str | None, name: str, tensor: torch.Tensor | None) -> str:
    saver = next(iter(made_at(node)), None)
    copy = rewrite.with_method(source.statement_at(saver), variable, "clone()") if variable else None
    if private.function_class(node) and tensor is not None and not tensor.requires_grad:
        return f"If backward should see the old value, save a clone. {ADVICE}"
    if write.operation in ("embedding", "embedding_bag"):
        return with_code("max_norm rescales the weight in each lookup. Look up first, or use a copy before.", copy)
    plain = rewrite.out_of_place(write.site) if not _is_state(write) else None
    if plain and write.into_view:
        advice = "It is a view, so this also changes its base. If that is meant, .clone() the base first. If not:"
        return with_code(advice, plain)
    if plain:
        return with_code("Make a new tensor instead.", plain)
    if (
        any(saved.name == "result" for saved in private.saved_by(node))
        and write.operation.strip("_") != write.operation
    ):
        return f"{operation(node)} needs its own result. Put .clone() after it, and write into the copy."
    if write.operation == "__setitem__" and not copy:
        return f"Collect the pieces in a list and torch.stack them, or read from {name} with .clone()."
    if write.operation.strip("_") == write.operation:
        return "Give this call inplace=False, and no out=."
    return with_code("Write after the backward, or let the earlier line use a copy.", copy)


def _is_layer(node: ast.AST, operation: str) -> bool:
    return (
        isinstance(node, ast.Call)
        and source.last_name(node.func) in dir(torch.nn)
        and ((source.last_name(node.func) or "").lower() == operation.replace("_", ""))
    )


def _inplace_layer(run: Run, write: Write, saver: Node) -> tuple[source.Statement, ast.expr] | None:
    """The `True` in the constructor of the layer that made the write, if the source leaves no doubt which."""
    line, found = source.statement_at(write.site), []
    for statement in source.statements(run.user.files):
        calls = sorted(
            (n for n in statement.expressions() if isinstance(n, ast.Call)), key=lambda n: (n.lineno, n.col_offset)
        )
        named = any(line and line.mentions(source.last_name(s.target) or "") for s in source.stores_in(statement))
        for index, call in enumerate(calls):
            flags = [v for v in (*call.args, *(k.value for k in call.keywords)) if getattr(v, "value", None) is True]
            if flags and _is_layer(call, write.operation):
                follows = index > 0 and _is_layer(calls[index - 1], operation(saver))
                found.append(((named, follows), statement, flags[0]))
    best = [item for item in found if item[0] == max(rank for rank, _, _ in found)]
    return best[0][1:] if len(best) == 1 and not (line and line.calls(write.operation)) else None


def _drops_result(line: source.Statement | None, made: source.Statement) -> bool:
    """Whether `line` only calls the layer that the statement `made` stores. It is then there for its write."""
    call = line.node.value if line is not None and isinstance(line.node, ast.Expr) else None
    names = {source.last_name(store.target) for store in source.stores_in(made)}
    return isinstance(call, ast.Call) and source.last_name(call.func) in names


def _is_state(write: Write) -> bool:
    """Whether the write is to an attribute or under no_grad, where a new tensor wouldn't take the old one's place."""
    statement = source.statement_at(write.site)
    stores = list(source.stores_in(statement)) if statement else []
    return any(isinstance(store.target, ast.Attribute) for store in stores) or bool(source.gradients_off((write.site,)))


def overwritten(run: Run, backward: Backward, node: Node, tensor: torch.Tensor | None, error: str) -> Finding:
    now, write = backward.record, _writer(run, tensor, error)
    if write is None and (stepped := updated_since(run, node, tensor)):
        return _stepped_early(run, backward, node, *stepped)
    saver = next(iter(made_at(node)), None)
    name, _ = name_of(run, tensor, write and write.site, saver)
    _, variable = name_of(run, tensor, saver)
    saved = f"which {operation(node)} had saved for the backward of step {now.step}"
    if write is None:
        guess = _graph_writer(backward, node, error)
        return codes.OVERWRITTEN(
            f"{'this line probably' if guess else 'something after this line'} overwrites {name}, {saved}",
            guess or where(node) or now.at(),
            related=places(None, where(node, "saved here") if guess else None),
            help="No in-place call in Python made it. Look for TorchScript, or a backward that adds to a saved .grad."
            if run.deep
            else f"Look for inplace=True, out= or TorchScript. To be sure of the line, {run.rerun(now.step)}.",
        )
    if layer := _inplace_layer(run, write, node):
        statement, flag = layer
        dropped = _drops_result(source.statement_at(write.site), statement)
        advice = "Let it make a new tensor, and use that result." if dropped else "Let it make a new tensor."
        return codes.OVERWRITTEN(
            f"this layer overwrites {name}, {saved}",
            Location(statement.file, flag.lineno),
            related=places(None, write.site.at("it runs here"), where(node, "saved here")),
            help=with_code(advice, None if dropped else rewrite.replaced(statement, flag, "False")),
        )
    return codes.OVERWRITTEN(
        f"{spelled(write)} overwrites {name}, {saved}",
        write.site.at(),
        related=places(None, where(node, "saved here")),
        help=_advice(write, node, variable, name, tensor),
    )
