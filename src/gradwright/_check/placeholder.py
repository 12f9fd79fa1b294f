"""A blank tensor that only backward reads is there to be filled in after forward. `gw.Late` is made for that."""

import contextlib
from collections.abc import Iterator

from .._contract import codes
from .._contract.call import is_differentiable
from .._contract.late_advice import ADVICE
from .._findings.finding import Finding, defined_at
from .mapping import noise
from .outcome import same
from .subject import Subject


def judge(subject: Subject) -> Iterator[Finding]:
    for position, arg in enumerate(subject.args):
        if position in subject.sources or not is_differentiable(arg) or arg.is_sparse or arg.any():
            continue
        filled = subject.variant(tuple(noise(a, 0) if i == position else a for i, a in enumerate(subject.args)))
        only_backward = False
        with contextlib.suppress(Exception):
            point, cotangents = subject.point, subject.cotangents()
            unread = same(subject.values(point), filled.values(point))
            only_backward = unread and not same(subject.pull(point, cotangents), filled.pull(point, cotangents))
        if only_backward:
            yield codes.PLACEHOLDER(
                f"{subject.argument_names[position]} looks like a placeholder: it is all zeros, and only "
                f"{subject.name}.backward reads it. Filling it in after forward trips the in-place check, or may leak",
                defined_at(subject.function.forward),
                help=ADVICE,
            )
