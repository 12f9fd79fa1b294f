"""What printing a compiled model says about its regions."""

from collections.abc import Iterable

from ..._findings.finding import Location
from ..._findings.text import neutral
from .region import Region
from .tree import Tree


def _count(number: int, word: str) -> str:
    return f"{number} {word}{'s' * (number != 1)}"


def _reason(where: Location | None, text: str) -> str:
    return f"{where.brief}: {text}" if where else text


def _lines(name: str, region: Region) -> list[str]:
    lines = []
    for plan in region.plans[:1]:
        functions = "".join(f", with {function.__name__}" for function in plan.functions[:1])
        functions += "".join(f", {function.__name__}" for function in plan.functions[1:])
        parts = f"{_count(len(plan.units), 'fused unit')} and {_count(plan.operators, 'plain operator')}"
        lines.append(f"{name}: compiled as {parts}{functions}")
        lines += [f"  not fused: {_reason(where, text)}" for where, text in plan.reasons.items()]
    if region.refusal is not None:
        start = "  some calls run as they are" if lines else f"{name}: not compiled as a whole"
        lines.append(f"{start}: {_reason(region.refusal.cause, region.refusal.message)}")
    return lines


def description(trees: Iterable[Tree]) -> str:
    """Empty before the first call."""
    regions = [pair for tree in trees for pair in tree.regions.items()]
    lines = [line for name, region in regions for line in _lines(name or "the whole call", region)]
    return neutral("".join(f"\n{line}" for line in ["gradwright:", *(f"  {line}" for line in lines)])) if lines else ""
