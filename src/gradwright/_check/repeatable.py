"""Under `retain_graph`, a second backward must give what the first gave."""

import ast
from collections.abc import Iterator

from .._contract import codes, source
from .._findings.errors import summary
from .._findings.finding import Finding, Location, defined_at
from .._objects.functions import backward_of, parameter_names
from .._torch_private.functions import clears_saved_tensors
from .outcome import same
from .raised import raised_at
from .subject import Subject


def _change_to_ctx(backward: object) -> Location:
    ctx = parameter_names(backward, 1, 0)[0]
    for node in source.nodes(backward):
        if any(ast.unparse(target).startswith(f"{ctx}.") for target in getattr(node, "targets", source.targets(node))):
            return source.at(backward, node)
    return source.first_write(backward)


def judge(subject: Subject) -> Iterator[Finding]:
    if clears_saved_tensors(subject.function):
        return
    backward, cotangents = backward_of(subject.function), subject.cotangents()
    advice = "Leave ctx, and what it holds, as backward found it."
    with subject.running(subject.point) as run:
        subject.reseed()
        first = run.pull_back(cotangents, retain=True)
        try:
            subject.reseed()
            second = run.pull_back(cotangents)
        except Exception as error:
            message = f"a second backward through {subject.name}, under retain_graph, fails: {summary(error)}"
            yield codes.NOT_REPEATABLE(
                message, raised_at(error) or defined_at(backward), help=advice, severity="warning"
            )
            return
    # A backward that differs from run to run anyway has some other reason.
    if not same(first, second) and same(*(subject.pull(subject.point, cotangents) for _ in range(2))):
        message = f"a second backward through {subject.name}, under retain_graph, gives another gradient than the first"
        yield codes.NOT_REPEATABLE(message, _change_to_ctx(backward), help=advice)
