"""An input's gradient must not depend on which other inputs need one, as it does with a slip in `needs_input_grad`."""

import contextlib
from collections.abc import Iterator

from .._contract import codes
from .._findings.errors import summary
from .._findings.finding import Finding
from .mapping import Gradients
from .outcome import same
from .raised import raised_at
from .subject import Subject

_HELP = "Index ctx.needs_input_grad by the argument's position, and save what each gradient needs on its own."


def _alone(subject: Subject, trainable: set[int], cotangents: Gradients) -> Gradients:
    with subject.running(subject.point, frozen=set(range(len(subject.point))) - trainable) as run:
        return run.pull_back(cotangents)


def judge(subject: Subject) -> Iterator[Finding]:
    if len(subject.point) < 2:
        return
    cotangents = subject.cotangents()
    expected = subject.pull(subject.point, cotangents)
    reached = subject.ties.reached_slots()
    parameters = {index for index, position in enumerate(subject.sources) if position in reached}
    for index, name in enumerate(subject.names):
        when, line = f"when no input but {name} requires a gradient", subject.gradient_line(index)
        try:
            found = _alone(subject, {index}, cotangents)[index]
        except Exception as error:
            # A module's parameters are passed because they are trainable, so backward may count on that.
            if parameters - {index}:
                with contextlib.suppress(Exception):
                    _alone(subject, {index, *parameters}, cotangents)
                    continue
            message = f"{subject.name} fails {when}: {summary(error)}"
            yield codes.RAISES(message, raised_at(error) or line, help=_HELP, severity="warning")
            return
        changed = [found if k == index else grad for k, grad in enumerate(expected)]
        if not same(expected, changed) and same(expected, subject.pull(subject.point, cotangents)):
            what = "is None" if found is None else "changes"
            yield codes.WRONG_GRADIENT(f"{subject.name}'s gradient for {name} {what} {when}", line, help=_HELP)
