"""Tensors in a real model are often transposed or sliced, and the gradient of a sum is one number, expanded."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._contract import codes
from .._findings.errors import summary
from .._findings.finding import Finding, Location, defined_at
from .._objects.functions import backward_of
from .mapping import Gradients, noise
from .outcome import same
from .raised import raised_at
from .subject import Subject


def _transposed(tensor: Tensor) -> Tensor:
    dims = list(reversed(range(tensor.dim())))
    strides = torch.empty(tensor.shape[::-1], device="meta").stride()
    return tensor.new_empty_strided(tensor.shape, [strides[dim] for dim in dims]).copy_(tensor)


def _with_gaps(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, [2 * stride for stride in tensor.contiguous().stride()]).copy_(tensor)


class _Arranged(torch.autograd.Function):
    """Hands the gradient on as it is. The backward of `copy_` would refuse a sparse one."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        return change(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _run(subject: Subject, cotangents: Gradients, arrange: Callable[[int, Tensor], Tensor]) -> Gradients:
    with subject.running(subject.point, arrange=lambda i, t: arrange(i, t) if t.layout is torch.strided else t) as run:
        values = [output.detach().clone() for output in run.outputs]
        subject.reseed()
        return [*values, *run.pull_back(cotangents)]


def _trouble(run: Callable[[], Gradients], expected: Gradients | None) -> tuple[str, Location | None] | None:
    """What went wrong, and the line that raised, if one did."""
    try:
        found = run()
    except Exception as error:
        return f"fails ({summary(error)})", raised_at(error)
    return None if expected is None or same(expected, found) else ("silently gives other numbers", None)


def _inputs(subject: Subject, cotangents: Gradients, expected: Gradients | None) -> Iterator[Finding]:
    tensors = [i for i, arg in enumerate(subject.args) if isinstance(arg, Tensor) and arg.numel() > 1]

    def attempt(chosen: list[int], change: Callable[[Tensor], Tensor]) -> tuple[str, Location | None] | None:
        def arrange(position: int, tensor: Tensor) -> Tensor:
            apply: Callable[..., Tensor] = _Arranged.apply
            return apply(tensor, change) if position in chosen else tensor

        return _trouble(lambda: _run(subject, cotangents, arrange), expected)

    # A module's parameter is never a slice with gaps, and PyTorch's own batch norm counts on that.
    sliced = [i for i in tensors if i not in subject.ties.reached_slots()]
    for word, change, chosen in (("transposed", _transposed, tensors), ("a strided slice", _with_gaps, sliced)):
        if trouble := attempt(chosen, change):
            alone = ((i, found) for i in chosen if (found := attempt([i], change)))
            position, (what, line) = next(alone, ((chosen or tensors)[0], trouble))
            name = subject.argument_names[position]
            yield codes.LAYOUT(
                f"{subject.name} {what} when {name} is not contiguous, but {word}",
                line or defined_at(subject.function.forward),
                help=f"Use reshape in place of view, or start forward with {name} = {name}.contiguous().",
                severity="warning" if what.startswith("fails") else "",
            )
            return


def _gradients(subject: Subject, cotangents: list[Tensor], repeats: bool) -> Iterator[Finding]:
    def run(grads: Gradients) -> Gradients:
        return _run(subject, grads, lambda position, tensor: tensor)

    expanded = [noise(c.new_empty(()), 0).expand(c.shape) for c in cotangents]
    trials: list[tuple[str, Gradients, Gradients]] = [
        ("is expanded, as after .sum()", expanded, [c.contiguous() for c in expanded]),
        ("is transposed", [_transposed(c) for c in cotangents], cotangents),
    ]
    for words, grads, plain in trials:
        if trouble := _trouble(lambda grads=grads: run(grads), run(plain) if repeats else None):  # type: ignore[misc]
            yield codes.LAYOUT(
                f"{subject.name}.backward {trouble[0]} when its incoming gradient {words}",
                trouble[1] or defined_at(backward_of(subject.function)),
                help="Use reshape in place of view, or start backward with grad = grad.contiguous().",
            )
            return


def judge(subject: Subject, overwrites_gradient: bool) -> Iterator[Finding]:
    cotangents = subject.cotangents()
    expected, again = (_run(subject, cotangents, lambda position, tensor: tensor) for _ in range(2))
    # Random numbers are drawn in the order of memory, so another layout rightly gives other values.
    with subject.running(subject.point, seed=1) as run:
        random = not same(expected[: len(cotangents)], run.outputs)
    repeats = same(expected, again) and not _draws_in_backward(subject, cotangents, expected)
    yield from _inputs(subject, cotangents, expected if repeats and not random else None)
    if not overwrites_gradient:
        yield from _gradients(subject, cotangents, repeats)


def _draws_in_backward(subject: Subject, cotangents: Gradients, expected: Gradients) -> bool:
    with subject.running(subject.point) as run:
        subject.reseed(1)
        return not same(expected[len(cotangents) :], run.pull_back(cotangents))
