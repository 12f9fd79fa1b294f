"""An output kept on ctx is a cycle: the output holds its graph node, which is ctx, which holds the output."""

from collections.abc import Iterator

import torch

from .._findings.finding import Finding
from .._findings.text import in_bytes
from .._torch_private import functions as private
from . import codes
from .call import ForwardCall, is_differentiable
from .kept import kept_tensors, size_of, stored_at


def closes_cycle(call: ForwardCall, kept: torch.Tensor) -> bool:
    """`out.detach()` shares the memory but not the graph, and an input that is returned unchanged gets a new view."""
    dirty = private.marked_dirty(call.ctx)
    exempt = [*private.marked_non_differentiable(call.ctx), *(a for a in call.args if all(a is not d for d in dirty))]
    return any(
        (kept is output or private.base_of(kept) is output) and all(output is not other for other in exempt)
        for output in call.outputs
        if is_differentiable(output)
    )


def judge(call: ForwardCall) -> Iterator[Finding]:
    for name, tensor in kept_tensors(call.ctx):
        if closes_cycle(call, tensor):
            yield codes.OUTPUT_ON_CTX(
                f"{call.function.__name__} keeps its own output as {name}. That is a reference cycle, which holds "
                f"{in_bytes(size_of(tensor))} and the graph behind it after each call",
                stored_at(call.function, name),
                help="Pass the output to ctx.save_for_backward(...), and read it from ctx.saved_tensors in backward.",
            )
