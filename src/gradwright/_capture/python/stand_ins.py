"""Built-in functions written in Python, so that the interpreter can stage their loops and branches."""

from typing import Any


def total(items: Any, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def smaller(first: Any, second: Any) -> Any:
    return second if second < first else first


def larger(first: Any, second: Any) -> Any:
    return second if second > first else first
