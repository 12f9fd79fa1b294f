"""Small pieces of the doctor's messages."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    quoted = [f"`{name}`" for name in names]
    if len(quoted) > 3:
        quoted[2:] = [f"{len(quoted) - 2} more"]
    return " and ".join(filter(None, (", ".join(quoted[:-1]), *quoted[-1:])))


def with_code(advice: str, edit: str | None) -> str:
    """`edit` comes from `rewrite`, which gives None for a line that it can't rewrite safely."""
    return f"{advice} {edit}" if edit else advice
