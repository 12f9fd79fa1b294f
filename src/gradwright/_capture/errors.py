"""What a recording knows about an exception that is passing through the user's code."""

from dataclasses import dataclass

from .._findings.finding import Location
from .advice import Stack


@dataclass
class ErrorFacts:
    """The user's handlers must get the exception itself, so these travel on it."""

    raised_at: Location | None = None
    stack: Stack = ()
    # Whether a `raise` or `assert` of the user's raised it.
    by_statement: bool = False
    # Whether a tensor operation raised it, and so might not on other values.
    depends_on_data: bool = False


def facts_of(error: BaseException) -> ErrorFacts:
    facts: ErrorFacts = vars(error).setdefault("_gradwright_facts", ErrorFacts())
    return facts
