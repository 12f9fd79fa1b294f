"""Runs a Function on its example, as it is or as it was recorded, so that the two can be compared."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._ir.graph import Kind
from .._objects.state import preserved
from .._torch_private.functions import hooks_suspended
from .function_recording import Request
from .identities import Identities
from .signature import holes

# In place of the gradients, where backward raises.
RAISES = "raises"


def can_arrange(flags: dict[int, bool], identities: Identities) -> bool:
    """Whether the arguments can be given these `requires_grad` flags. That of a computed tensor can't be turned off."""
    return all(tensor.is_leaf or flags.get(index, True) for index, tensor in identities.shared.items())


@contextlib.contextmanager
def _borrowed(tensor: torch.Tensor, requires_grad: bool) -> Iterator[None]:
    """The user's own tensor with another flag, and without its hooks."""
    before = tensor.requires_grad
    with hooks_suspended(tensor):
        try:
            if requires_grad != before:
                tensor.requires_grad_(requires_grad)
            yield
        finally:
            if requires_grad != before:
                tensor.requires_grad_(before)


def observe(
    run: Callable[[list[Any]], Any], request: Request, flags: dict[int, bool], identities: Identities
) -> dict[str, Any]:
    """The outputs of `run`, its arguments afterwards, and their gradients. `run` takes a value for each hole."""
    values, sources = list(request.examples), []
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserved(identities.outside))
        for hole in holes(request.template):
            index = hole.index
            if index in identities.repeats:
                values[index] = values[identities.repeats[index]]
            elif index in identities.shared:
                # No copy can stand in, since the Function has its own way to this one.
                values[index] = tensor = identities.shared[index]
                stack.enter_context(_borrowed(tensor, flags.get(index, tensor.requires_grad)))
                sources.append(tensor)
            elif hole.kind is Kind.TENSOR:
                source = values[index].clone() if values[index].is_inference() else values[index]
                sources.append(source.detach().requires_grad_(flags.get(index, False)))
                values[index] = sources[-1].clone()
            elif hole.kind is Kind.INTS:
                values[index] = torch.Size(values[index])
        output = run(values)
        outputs = output if isinstance(output, tuple) else (output,)

        def kept(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            # The user's own tensors are about to be put back. Otherwise a copy would only cost memory.
            return value.detach().clone() if identities.outside else value.detach()

        return {
            "outputs": list(map(kept, outputs)),
            "arguments": list(map(kept, [*values, *identities.lifted])),
            "gradients": _gradients(_needing_grad(outputs), _needing_grad(sources)) if request.needs_backward else None,
        }


def _needing_grad(values: Any) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]


def _gradients(outputs: list[torch.Tensor], sources: list[torch.Tensor]) -> Any:
    if not outputs:
        return None
    generator = torch.Generator().manual_seed(0)
    # Passing the weights to autograd as `grad_outputs` would import SymPy, which takes longer than all of capture.
    wide = [output.float() if output.itemsize == 1 else output for output in outputs]
    terms = [(output * torch.randn(output.shape, generator=generator).to(output)).sum().real for output in wide]
    try:
        return torch.autograd.grad(terms, sources, allow_unused=True)
    except Exception:
        return RAISES
