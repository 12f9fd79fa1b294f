"""What a call returns belongs to autograd. A later call must not write into it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._contract import codes, source
from .._findings.finding import Finding
from .._objects.functions import backward_of
from .._torch_private.functions import storage_id
from .mapping import noise
from .outcome import same
from .subject import Subject

Results = list[tuple[Tensor, Tensor]]


def _call(subject: Subject, factor: float) -> tuple[Results, Results]:
    """The outputs and the gradients of one call, each beside a copy of what it held then."""
    grads: Results = []
    with subject.running([factor * x for x in subject.point], afresh=False) as run:
        for leaf in run.leaves:
            leaf.register_hook(lambda grad: None if grad is None else grads.append((grad, grad.clone())))
        kept = [(output.detach(), output.detach().clone()) for output in run.outputs]
        run.pull_back([factor * noise(output.to_dense(), 0) for output in run.outputs])
    return kept, grads


def _overwritten(first: Results, second: Results) -> bool:
    reused = {storage_id(tensor) for tensor, _ in second} - {None}
    return any(storage_id(tensor) in reused and not same([copy], [tensor]) for tensor, copy in first)


def judge(subject: Subject) -> Iterator[Finding]:
    methods: tuple[Any, ...] = subject.function.forward, backward_of(subject.function)
    found = [False, False]
    # The Function need not run on the second call's values.
    with contextlib.suppress(Exception):
        found = list(map(_overwritten, _call(subject, 1.0), _call(subject, 0.7)))
    for method, name, overwritten in zip(methods, ("forward", "backward"), found, strict=True):
        if overwritten:
            yield codes.SHARED_STATE(
                f"{subject.name}.{name} returns a buffer that it uses again, so the next call overwrites this result",
                source.at(method, source.return_that_ran(method, None)),
                help="Return a new tensor, or a clone of the buffer.",
            )
