"""An input's gradient must not depend on which other inputs need one, as it does with a slip in `needs_input_grad`."""

from collections.abc import Iterator

from .._contract import codes
from .._findings.errors import summary
from .._findings.finding import Finding
from .mapping import pull_back
from .outcome import same
from .raised import raised_at
from .subject import Subject

_MOST_INPUTS = 6
_HELP = "Index ctx.needs_input_grad by the argument's position, and save what each gradient needs on its own."


def judge(subject: Subject) -> Iterator[Finding]:
    if len(subject.point) < 2:
        return
    cotangents = subject.cotangents()
    expected = subject.pull(subject.point, cotangents)
    for index, name in enumerate(subject.names[:_MOST_INPUTS]):
        leaves = [x.detach().requires_grad_(i == index) for i, x in enumerate(subject.point)]
        when, line = f"when no input but {name} requires a gradient", subject.gradient_line(index)
        try:
            with subject.graph(leaves) as outputs:
                found = pull_back(outputs, cotangents, leaves)[index]
        except Exception as error:
            message = f"{subject.name} fails {when}: {summary(error)}"
            yield codes.RAISES(message, raised_at(error) or line, help=_HELP, severity="warning")
            return
        if not same([expected[index]], [found]) and same(expected, subject.pull(subject.point, cotangents)):
            what = "is None" if found is None else "changes"
            yield codes.WRONG_GRADIENT(f"{subject.name}'s gradient for {name} {what} {when}", line, help=_HELP)
