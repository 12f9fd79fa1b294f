"""Forward mode: a `jvp` must give the same derivative as backward, where backward is right."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._contract import codes, source
from .._findings.errors import summary
from .._findings.finding import Finding, defined_at
from .mapping import Tensors, noise
from .pair import Pair, length, shaped
from .raised import raised_at
from .slopes import Point
from .subject import Subject


def has_jvp(function: Any) -> bool:
    return function.jvp is not torch.autograd.Function.jvp


def push(subject: Subject, point: Tensors, tangents: Tensors) -> list[Tensor]:
    with forward_ad.dual_level(), torch.no_grad():
        duals = [forward_ad.make_dual(x.clone(), t.clone()) for x, t in zip(point, tangents, strict=True)]
        with subject.arguments(duals) as args, subject.calling(args) as results:
            unpacked = [forward_ad.unpack_dual(output) for output in subject.chosen(results)]
            return [torch.zeros_like(y) if tangent is None else tangent.clone() for y, tangent in unpacked]


def _difference(pair: Pair, tolerance: float) -> str | None:
    subject = pair.mapping
    assert isinstance(subject, Subject)
    example = Point(pair, pair.x)
    site = Point(pair, pair.x + example.moved(1))
    slope = site.best_slope(site.direction(1))
    tangents = [shaped(slope.direction, x) if x is pair.like else torch.zeros_like(x) for x in subject.point]
    found = pair.joined(push(subject, pair.point(site.x), tangents))
    allowed = 20 * slope.error + max(tolerance, 4 * pair.eps) * slope.value.abs().clamp(min=slope.size)
    wrong = slope.trusted & ~((found - slope.value).abs() <= allowed)
    if not wrong.any():
        return None
    # Backward is known to be right, and has none of the noise of a numerical slope.
    weights = noise(found, 2).abs() * (found - slope.value).nan_to_num(1.0).sign() * wrong
    terms = pair.gradient(site.x, weights) * slope.direction
    if abs(float(weights @ found.where(wrong, 0) - terms.sum())) <= tolerance * length(terms):
        return None
    index = int(((found - slope.value).abs().nan_to_num(torch.inf) * wrong).nan_to_num(0.0).argmax())
    given, true = float(found[index]), float(slope.value[index])
    return f"along one direction, the slope of {pair.output_element(index)} is {true:.6g}, and jvp gives {given:.6g}"


def judge(subject: Subject, exact: list[Pair], tolerance: float) -> Iterator[Finding]:
    if not has_jvp(subject.function):
        return
    jvp = subject.function.jvp
    try:
        push(subject, subject.point, [noise(x, 0) for x in subject.point])
        # Outputs are compared together only where there are too many to take apart.
        apart = {pair.source for pair in exact if len(pair.outputs) == 1}
        chosen = [pair for pair in exact if len(pair.outputs) == 1 or pair.source not in apart]
        differences = [(pair, _difference(pair, tolerance)) for pair in chosen]
    except NotImplementedError as error:
        message = f"{subject.name}.jvp was not checked: it raises {summary(error)}"
        yield codes.UNDECIDED(message, raised_at(error) or defined_at(jvp), severity="note")
        return
    except Exception as error:
        yield codes.RAISES(f"{subject.name}.jvp fails: {summary(error)}", raised_at(error) or defined_at(jvp))
        return
    for pair, difference in differences:
        if difference:
            yield codes.WRONG_JVP(
                f"{subject.name}.jvp is wrong for a change in {pair.name}: {difference}",
                source.at(jvp, source.return_that_ran(jvp, None)),
                help="Return the sum, over the inputs, of each one's derivative applied to its tangent.",
            )
