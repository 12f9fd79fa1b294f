"""What a call returns belongs to autograd. A later call must not write into it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._contract import codes, source
from .._findings.finding import Finding
from .._torch_private.functions import backward_of, storage_id
from .mapping import leaves_at, noise, pull_back
from .outcome import same
from .subject import Subject

Results = list[tuple[Tensor, Tensor]]


def _call(subject: Subject, factor: float, stack: contextlib.ExitStack) -> tuple[Results, Results]:
    """The outputs and the gradients of one call, each beside a copy of what it held then."""
    leaves, grads = leaves_at([factor * x for x in subject.point]), []
    inputs = [leaf.clone() for leaf in leaves]
    for x in inputs:
        x.register_hook(lambda grad: None if grad is None else grads.append((grad, grad.clone())))
    outputs = subject.chosen(stack.enter_context(subject.calling(subject.arguments(inputs))))
    kept = [(output.detach(), output.detach().clone()) for output in outputs]
    pull_back(outputs, [factor * noise(output.to_dense(), 0) for output in outputs], leaves)
    return kept, grads


def _overwritten(first: Results, second: Results) -> bool:
    reused = {storage_id(tensor) for tensor, _ in second} - {None}
    return any(storage_id(tensor) in reused and not same([copy], [tensor]) for tensor, copy in first)


def judge(subject: Subject) -> Iterator[Finding]:
    methods: tuple[Any, ...] = subject.function.forward, backward_of(subject.function)
    found = [False, False]
    # The Function need not run on the second call's values.
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        found = list(map(_overwritten, _call(subject, 1.0, stack), _call(subject, 0.7, stack)))
    for method, name, overwritten in zip(methods, ("forward", "backward"), found, strict=True):
        if overwritten:
            yield codes.SHARED_STATE(
                f"{subject.name}.{name} returns a buffer that it uses again, so the next call overwrites this result",
                source.at(method, source.return_that_ran(method, None)),
                help="Return a new tensor, or a clone of the buffer.",
            )
