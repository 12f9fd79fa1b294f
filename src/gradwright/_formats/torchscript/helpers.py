"""Functions that generated TorchScript calls. They are compiled into the shipped file."""

import torch
from torch import Tensor

from ..._ir.linear_terms import dead_end as dead_end
from ..._ir.linear_terms import last_put as last_put
from ..._ir.linear_terms import last_scattered as last_scattered
from ..._ir.linear_terms import none_of as none_of
from ..._ir.linear_terms import summed_count as summed_count
from ..._ir.linear_terms import summed_sizes as summed_sizes
from ..._ir.linear_terms import transposed as transposed
from ..._ir.linear_terms import tripwire, watching


def guard(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def _is_autocast(empty: Tensor) -> bool:
    # Under autocast, TorchScript crashes on `is_autocast_enabled`. So this looks at the effect.
    return torch.mm(empty, empty).dtype != torch.float32


def refuse_autocast(tensors: list[Tensor]) -> None:
    """TorchScript has an autocast of its own, which picks other dtypes than eager's."""
    enabled = _is_autocast(torch.zeros([0, 0], dtype=torch.float32))
    for tensor in tensors:
        if not tensor.is_cpu:
            enabled = enabled or _is_autocast(tensor.new_zeros([0, 0], dtype=torch.float32))
    guard(not enabled, "gradwright: this was converted assuming that autocast is off")


def refuse_transforms(tensors: list[Tensor]) -> None:
    """Raises under the kinds of differentiation that would pass the Function by, and find no derivative."""
    for tensor in tensors:
        if tensor.is_floating_point():
            nothing = none_of(tensor)
            # This operator has no forward-mode derivative.
            count = torch.heaviside(nothing, nothing).numel()
            if torch.is_grad_enabled() and not tensor.requires_grad:
                # An outer `torch.func.grad` may follow it all the same. This weight must not need a gradient.
                zero = nothing.sum().float().reshape(1)
                count += torch.nn.functional.nll_loss(torch.zeros_like(zero), zero.long().reshape(()), zero).dim()
            # Without a use, they would be optimised away.
            guard(count == 0, "an empty tensor has elements")


def absent() -> Tensor:
    """Stands for None. No gradient is boolean."""
    return torch.empty([0], dtype=torch.bool)


def mask_fill(tensor: Tensor, mask: Tensor, value: Tensor) -> None:
    """`tensor[mask] = value`."""
    if mask.dtype == torch.bool and (mask.dim() == 0 or mask.size() == tensor.size()):
        tensor.masked_fill_(mask, value)
    else:
        tensor.index_put_([mask], value)


def gradients(
    outputs: list[Tensor], inputs: list[Tensor], seeds: list[Tensor | None], retain: bool, create: bool
) -> list[Tensor]:
    found: list[Tensor] = []
    for grad in torch.autograd.grad(outputs, inputs, seeds, retain, create):
        assert grad is not None
        found.append(grad)
    return found


def has_grad(tensor: Tensor) -> bool:
    # Where Python has None, TorchScript has an undefined tensor. Its optimiser fails on most other questions about one.
    return tensor.grad.numel() == tensor.numel()  # type: ignore[union-attr]


def follow(tensor: Tensor, anchor: Tensor, anchor_dtype: int) -> Tensor:
    """Repeat on `tensor` what `.to()` has done to `anchor`. It would not reach an attribute that isn't a buffer."""
    recast = tensor.is_floating_point() and anchor.dtype != anchor_dtype  # type: ignore[comparison-overlap]
    return tensor.to(anchor.device, anchor.dtype if recast else tensor.dtype)


def curvature(slope: Tensor, tensor: Tensor, output: Tensor) -> Tensor:
    """The derivative of an elementwise `slope`, which was computed from `tensor` and `output`. Absent if unusable."""
    total = torch.zeros_like(tensor)
    if slope.size() != tensor.size() or output.size() != tensor.size():
        return absent()
    if slope.requires_grad:
        found = torch.autograd.grad([slope.sum()], [tensor, output], allow_unused=True)
        direct, through_output = found[0], found[1]
        if direct is not None:
            total = total + direct
        if through_output is not None:
            total = total + through_output * slope.detach()
    # Anything but a finite number would spoil the first derivative too.
    return total if bool(torch.isfinite(total).all()) else absent()


def bend(term: Tensor, tensor: Tensor, curve: Tensor) -> Tensor:
    """`term`, with `curve` as its second derivative and the first unchanged. A third derivative raises."""
    if curve.dtype == torch.bool:
        return term
    step = tensor.clone()
    step.detach().zero_()
    return term + step * step * (curve / 2 + tripwire(step))


def with_values(term: Tensor, output: Tensor) -> Tensor:
    """The values and layout of `output`, and the gradient of `term`.

    Adding a term that is worth zero would not do: `inf - inf` is NaN.
    """
    result = torch.empty_like(output).copy_(term)
    result.detach().copy_(output)
    return result


def broadcast_sizes(first: list[int], second: list[int]) -> list[int]:
    """If the two don't broadcast, the operator that is then applied to them raises."""
    if first == second:
        return first
    sizes: list[int] = []
    for back in range(max(len(first), len(second)), 0, -1):
        size = first[-back] if back <= len(first) else 1
        sizes.append(second[-back] if size == 1 and back <= len(second) else size)
    return sizes


def expanded(term: Tensor, size: list[int]) -> Tensor:
    return term if list(term.size()) == size else term.expand(size)


def reduced(term: Tensor, size: list[int]) -> Tensor:
    """The transpose of a broadcast from `size`."""
    return term if list(term.size()) == size else term.sum_to_size(size)


def if_shared(saved: Tensor, source: Tensor, tensor: Tensor) -> list[Tensor]:
    """`tensor` if forward has saved the memory of `source`, which stood for it there. A cast may have made a copy."""
    same = saved.as_strided([0], [1], 0).is_set_to(source.as_strided([0], [1], 0))
    return [tensor] if same else []


def carrying(term: Tensor, output: Tensor, once: bool, watched: list[Tensor]) -> Tensor:
    """As `with_values`. Backward raises if one of `watched` is overwritten. With `once`, its derivative does."""
    if not term.requires_grad:
        # The inputs that need a gradient get None. The output has a history all the same.
        term = torch.zeros_like(term).requires_grad_()
    if not once and len(watched) == 0:
        return with_values(term, output)
    rows = term if term.dim() > 0 else term.unsqueeze(0)
    parts = rows.split_with_sizes([rows.size(0), 0])
    nothing = parts[1]
    for tensor in watched:
        nothing = nothing + watching(parts[1].sum(), tensor)
    if once:
        # Of the stock operators without a second derivative, this is the cheapest.
        nothing = torch.nn.functional.hardsigmoid(nothing)
    result = torch.cat([parts[0], nothing])
    if result.size() == output.size() and result.stride() == output.stride() and result.dtype == output.dtype:
        # Nothing else has this tensor, so it can take the values itself.
        result.detach().copy_(output)
    else:
        result = with_values(result if term.dim() > 0 else result.squeeze(0), output)
    return result


def watch_own(outputs: list[Tensor]) -> None:
    """Backward will raise if one of `outputs` is overwritten: this changes nothing, and keeps its result."""
    for output in outputs:
        torch.nn.functional.leaky_relu(output, 1.0, inplace=True)
