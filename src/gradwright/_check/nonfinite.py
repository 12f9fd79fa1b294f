"""A gradient that is NaN or infinite where forward is finite."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._contract import codes
from .._contract.call import is_differentiable
from .._findings.finding import Finding, Location
from .._objects.functions import backward_of
from .._objects.trees import tensors_in
from .mapping import Tensors, noise
from .pair import Pair, element, flat, length
from .subject import Subject, context_of

_HELP = "Make the operand safe first, with clamp or torch.where. Multiplying by a mask afterwards keeps a NaN."


class _FirstNonfinite(torch.overrides.TorchFunctionMode):
    """Notes the first line that makes a NaN, and the first that makes an infinity, out of operands with none."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[Callable[[Tensor], Tensor], Location] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def shows(test: Callable[[Tensor], Tensor], values: Any) -> bool:
            return any(test(tensor).any() for tensor in tensors_in(values) if is_differentiable(tensor))

        tests = [test for test in (torch.isnan, torch.isinf) if test not in self.lines and not shows(test, args)]
        result = func(*args, **(kwargs or {}))
        frame: Any = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
            frame = frame.f_back
        for test in tests:
            if "empty" not in getattr(func, "__name__", "") and shows(test, result):
                self.lines[test] = Location(frame.f_code.co_filename, frame.f_lineno)
        return result


def _origin(subject: Subject, point: Tensors, is_nan: bool) -> Location | None:
    mode = _FirstNonfinite()
    # Directly, because the engine would run backward outside the mode.
    with contextlib.suppress(Exception), subject.running(point) as run:
        grads = [noise(result, 0) if is_differentiable(result) else None for result in run.results]
        with torch.no_grad(), mode:
            backward_of(subject.function)(context_of(run.results), *grads)
    return mode.lines.get(torch.isnan if is_nan else torch.isinf)


def _is_vertical(pair: Pair, index: int) -> bool:
    """Whether the slope really is unbounded there, as that of a square root is at 0."""
    y, scale = pair.value(pair.x), float(pair.x[index].abs().clamp(min=1))
    for sign in (1, -1):
        slopes = []
        for step in (1e-2, 1e-5):
            x = pair.x.clone()
            x[index] += sign * step * scale
            slopes.append(length((pair.value(x) - y)[y.isfinite()]) / step)
        if slopes[1] > 1.5 * slopes[0]:
            return True
    return False


def _at(subject: Subject, point: Tensors, probing: bool) -> Iterator[Finding]:
    results = subject.values(point)
    all_finite = all(bool(result.isfinite().all()) for result in results)
    grads = subject.pull(point, [noise(result, 0) * result.isfinite() for result in results])
    for source, (x, grad) in enumerate(zip(point, grads, strict=True)):
        if grad is None or grad.isfinite().all():
            continue
        # Where forward itself is not finite, only an elementwise Function shows which gradients are excused.
        if not all_finite and any(result.shape != x.shape for result in results):
            continue
        for result in results if not all_finite else ():
            grad = grad.where(result.isfinite(), 0)
        values = flat(grad)
        is_nan = bool(values.isnan().any())
        bad = values.isnan() if is_nan else values.isinf()
        if not bad.any() or (probing and not is_nan):
            continue
        index, name = int(bad.byte().argmax()), subject.names[source]
        place = f"{element(name, x, index)} = {float(flat(x)[index]) + 0.0:.6g}"
        message = (
            f"{subject.name}'s gradient for {name} is {'NaN' if is_nan else 'infinite'} where forward is finite: "
            f"in {int(bad.sum())} of {len(bad)} elements, such as at {place}"
        )
        cause = _origin(subject, point, is_nan) or subject.gradient_line(source)
        if probing:
            yield codes.NONFINITE(f"{message}, a value that is not in the example", cause, help=_HELP, severity="note")
        elif not is_nan and _is_vertical(Pair(subject, source, range(len(results)), results), index):
            yield codes.NONFINITE(f"{message}. So is the true slope", cause, help=_HELP, severity="note")
        else:
            yield codes.NONFINITE(message, cause, help=_HELP)


def judge(subject: Subject) -> list[Finding]:
    """On the example it is an error. At zero and at large values, which the Function may never meet, it is a note."""
    found = list(_at(subject, subject.point, probing=False))
    for factor in (0, 100):
        with contextlib.suppress(Exception):
            found = found or list(_at(subject, [factor * x for x in subject.point], probing=True))[:1]
    return found
