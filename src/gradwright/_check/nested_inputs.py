"""Autograd doesn't look inside a list or dict, so a tensor that is passed in one gets no gradient."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._contract import codes
from .._findings.finding import Finding, defined_at
from .._objects.trees import tensors_in, tree_map
from .mapping import Run, leaves_at, noise
from .outcome import same
from .subject import Subject


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _is_left_out(subject: Subject, position: int, given: Any) -> bool:
    """Whether the output depends on those tensors, and backward doesn't fill in their `.grad` by itself."""

    def moved(value: Any) -> Any:
        if subject.ties.lends(value):
            return value
        wanted = isinstance(value, Tensor) and value.requires_grad
        return (value.detach() + 0.1 * noise(value.detach(), 0).abs()).requires_grad_() if wanted else _copied(value)

    leaves, before, cotangents = leaves_at(subject.point), subject.values(subject.point), subject.cotangents()
    changed = tree_map(moved, given)
    loose = [tensor for tensor in tensors_in(changed) if tensor.requires_grad and not subject.ties.lends(tensor)]
    with subject.arguments([leaf.clone() for leaf in leaves], keeps_leaves=True) as args:
        args[position] = changed
        with subject.calling(args) as results:
            matters = not same(before, subject.chosen(results))
            Run(leaves, subject.chosen(results)).pull_back(cotangents)
    return matters and bool(loose) and all(tensor.grad is None for tensor in loose)


def judge(subject: Subject, given: tuple[Any, ...]) -> Iterator[Finding]:
    """`given` are the user's arguments, which say what requires a gradient."""
    for position, (name, arg) in enumerate(zip(subject.argument_names, given, strict=True)):
        if isinstance(arg, Tensor) or not any(tensor.requires_grad for tensor in tensors_in(arg)):
            continue
        left_out = False
        with contextlib.suppress(Exception):
            left_out = _is_left_out(subject, position, arg)
        if left_out:
            yield codes.WRONG_GRADIENT(
                f"the tensors inside {name} get no gradient from {subject.name}, though the output depends on them: "
                f"autograd doesn't look inside a {type(arg).__name__}",
                defined_at(subject.function.forward),
                help="Pass each one as an argument of its own, as in apply(x, *tensors). Detach it if it needs none.",
                severity="warning",
            )
