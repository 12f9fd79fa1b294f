"""With `set_materialize_grads(False)`, the gradient of an output that the loss doesn't use arrives as None."""

from collections.abc import Iterator

import torch

from .._contract import codes
from .._findings.errors import summary
from .._findings.finding import Finding, defined_at
from .._objects.functions import backward_of
from .outcome import same
from .raised import raised_at
from .subject import Subject

_HELP = "Treat a gradient that is None as zeros, or remove ctx.set_materialize_grads(False)."


def judge(subject: Subject) -> Iterator[Finding]:
    cotangents, line = subject.cotangents(), defined_at(backward_of(subject.function))
    for used in range(len(cotangents)) if len(cotangents) > 1 else ():
        when = f"when only {subject.output_name(used)} is used"
        alone = [c if k == used else None for k, c in enumerate(cotangents)]
        expected = subject.pull(
            subject.point, [c if k == used else torch.zeros_like(c) for k, c in enumerate(cotangents)]
        )
        try:
            found = subject.pull(subject.point, alone)
        except Exception as error:
            message = f"{subject.name}.backward fails {when}: {summary(error)}"
            yield codes.RAISES(message, raised_at(error) or line, help=_HELP, severity="warning")
            return
        if not same(expected, found) and same(found, subject.pull(subject.point, alone)):
            yield codes.WRONG_GRADIENT(f"{subject.name}'s gradient is wrong {when}", line, help=_HELP)
            return
