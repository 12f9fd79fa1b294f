"""A gradient hook, as the backward of a Function that changes nothing."""

from collections.abc import Callable
from typing import Any

import torch

from .._findings import codes
from .._findings.finding import Finding, defined_at
from .._ir.facts import data_read_by
from .._ir.graph import Aten, Block, Call, Node, Prim, Value, free_values, values_in, walk
from .._ir.passes.aliases import sources
from .._ir.passes.linearity import Nonlinear, gradient_degrees
from .._ir.program import Program
from .._torch_private.operators import is_composite, schema
from .recorder import Recorder, Scope

# Capture records this file as it does the user's code.
PART_OF_THE_MODEL = True


class Hook(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, hook: Callable[..., Any]) -> torch.Tensor:
        ctx.hook = hook
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        changed = ctx.hook(grad)
        return grad if changed is None else changed, None


_HERE = defined_at(Hook.forward)


def _is_hook(node: Node) -> bool:
    return isinstance(node, Call) and node.programs[0].location == _HERE


def bypasses(block: Block) -> list[Finding]:
    """Where `block` asks for the gradient of a hooked tensor itself. It would get that from before the hook."""
    calls = [node for node in walk(block) if _is_hook(node)]
    hooked, found = {value for call in calls for value in call.results}, []
    for node in (node for node in walk(block) if isinstance(node, Prim) and hooked):
        asked = {"gradients": node.args[1:2], "has_grad": node.args, "grad_of": node.args}.get(node.name, ())
        if hooked.intersection(values_in(asked)):
            found.append(codes.HOOK("a file can't carry a hook on a tensor whose gradient is read here", node.location))
    return found


def is_linear(program: Program) -> bool:
    try:
        gradient_degrees(program)
    except Nonlinear:
        return False
    return True


def obstacle(recorder: Recorder, value: Value) -> str | None:
    """Why a hook on `value` would see gradients that don't pass through the later uses of `value`, if it would."""
    home = recorder.home(value)
    inner = recorder.scopes[recorder.scopes.index(home) + 1 :]
    if not all(_only_asks_for_gradient(recorder, scope, value) for scope in inner):
        return "only some calls register it"
    nodes = home.block.nodes
    position = next((index for index, node in enumerate(nodes) if value in node.results), None)
    if position is None:
        return "its tensor also gets gradients from outside this call"
    maker = nodes[position]
    if _is_hook(maker):
        return "its tensor has a hook already"
    if recorder.grad_mode != maker.grad_mode:
        return "it is registered in another grad mode than its tensor was made in"
    is_view = isinstance(maker, Aten) and schema(maker.op).formals[0].aliased and not is_composite(maker.op)
    if maker.blocks or (isinstance(maker, Aten | Prim) and sources(maker) and not is_view):
        return "its tensor may be another one, as the result of `.to()` or `.contiguous()` may"
    later = [*nodes[position + 1 :], *(node for scope in inner for node in scope.block.nodes)]
    if any(value in (*data_read_by(node), *free_values(node)) for node in later if not _asks_for_gradient(node)):
        return "its tensor has been used before it is registered"
    return None


def _asks_for_gradient(node: Any) -> bool:
    return isinstance(node, Prim) and node.name == "requires_grad"


def _only_asks_for_gradient(recorder: Recorder, scope: Scope, value: Value) -> bool:
    """Whether `scope` is the body of `if tensor.requires_grad:`. Where that is false, a hook changes nothing."""
    questions = [node for node in recorder.home(value).block.nodes if _asks_for_gradient(node) and value in node.args]
    return any(scope.decided.get(node.results[0]) for node in questions)
