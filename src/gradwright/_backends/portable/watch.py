"""Guards a portable call in eager training.

Portable code reads what backward needs during forward. Eager reads it later, and so sees any write in between.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._findings import codes
from ..._findings.errors import Unsupported
from ..._ir.facts import asks_metadata
from ..._ir.graph import Kind, Value, uses, walk
from ..._ir.passes.aliases import Aliases
from ..._ir.program import Program
from ..._objects.state import identical
from ..._torch_private.functions import version
from ..._torch_private.modes import autocast_active


def _exposed(program: Program) -> tuple[set[int], set[int]]:
    """By position among the inputs and then the outputs: the tensors whose version, and whose values, eager sees."""
    aliases, tensors = Aliases(program.forward), program.inputs + program.outputs
    nodes = [node for node in walk(program.backward) if not asks_metadata(node)]
    read = {value for node in nodes for value in uses(node)} | set(program.backward.results)

    def sharing(values: list[Value]) -> set[int]:
        return {i for i, value in enumerate(tensors) if value.kind is Kind.TENSOR and aliases.overlap(value, values)}

    saved = [value for value, is_saved in zip(program.residuals, program.saved, strict=True) if is_saved]
    # An output that views an input is a copy here.
    views = [output for output in program.outputs if aliases.overlap(output, program.inputs)]
    kept = [value for value, param in zip(program.residuals, program.residual_params, strict=True) if param in read]
    return sharing(saved + views), sharing(kept)


def watched(call: Callable[..., tuple[Any, ...]], programs: Sequence[Program]) -> Callable[..., tuple[Any, ...]]:
    """`call`, with a backward that raises after such a write."""
    found = [_exposed(program) for program in programs]
    by_version, by_value = (sorted(set().union(*side)) for side in zip(*found, strict=True))
    name, where, count = programs[0].name, programs[0].location, len(programs[0].inputs)

    # As `custom_bwd` does, which switches it off.
    asks_autocast = any(getattr(n, "name", "") == "autocast_enabled" for p in programs for n in walk(p.backward))

    def run(*values: Any) -> tuple[Any, ...]:
        outputs = call(*values)
        nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
        if not nodes:
            return outputs
        # An output's own node must not hold it. The detached one has its memory and its version.
        tensors = [*values[:count], *(output.detach() for output in outputs)]
        versions = [(tensors[index], version(tensors[index])) for index in by_version]
        copies = [(tensors[index], tensors[index].detach().clone()) for index in by_value]

        def check(*grads: Any) -> None:
            if asks_autocast and autocast_active():
                message = f"portable code can't run the backward of {name} under autocast"
                raise Unsupported(codes.NOT_PORTABLE(message, where, help="Call backward outside the autocast block."))
            bumped = any(version(tensor) != before for tensor, before in versions)
            if bumped or not all(_is_same(tensor, copy) for tensor, copy in copies):
                message = (
                    f"a tensor that {name} keeps or returns was modified by an inplace operation before backward, "
                    "and portable code has the old values"
                )
                raise Unsupported(codes.NOT_PORTABLE(message, where))

        for node in nodes:
            node.register_hook(check)
        return outputs

    return run if by_version or by_value or asks_autocast else call


def _is_same(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    return tensor.shape == copy.shape and identical(tensor, copy)
