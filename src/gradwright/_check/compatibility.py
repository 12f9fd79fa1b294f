"""Where a Function works, found by trying it there."""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._contract.call import as_tuple
from .._findings.errors import GradwrightError, summary
from .._findings.finding import Location, blame
from .._report.progress import report
from .._torch_private.functions import defines_setup_context
from .higher_order import Obstacle
from .jvp import has_jvp, push
from .mapping import Gradients, Run, leaves_at, noise
from .outcome import same
from .subject import Subject

_SETUP_CONTEXT = "Take ctx out of forward, and save things in a static setup_context(ctx, inputs, output)."
_TORCH_ONLY = "Use only torch operations in forward and backward: no NumPy, .item() or branch on a tensor's values."


@dataclass(frozen=True)
class Row:
    feature: str
    # "yes", "no" or "unknown".
    works: str
    reason: str = ""
    change: str = ""
    cause: Location | None = None


class _Differs(Exception):
    pass


class _Trials:
    def __init__(self, subject: Subject) -> None:
        subject.state.restore()
        self._subject, self._cotangents = subject, subject.cotangents()
        self._expected = self._through(subject.function.apply)
        self._random = not same(self._expected, self._through(subject.function.apply, seed=1))

    def _outputs(self, loans: contextlib.ExitStack, *inputs: Tensor) -> list[Tensor]:
        """Forward under a transform. Backward comes after it returns, so the caller ends the loans."""
        args = loans.enter_context(self._subject.arguments([x.clone() for x in inputs]))
        return self._subject.chosen(as_tuple(self._subject.function.apply(*args)))

    def _through(self, apply: Callable[..., Any], seed: int = 0) -> Gradients:
        self._subject.state.restore()
        with self._subject.running(self._subject.point, seed=seed, apply=apply) as run:
            return [*(output.detach().clone() for output in run.outputs), *run.pull_back(self._cotangents)]

    def _expect(self, found: Gradients, expected: Gradients) -> None:
        if not self._random and not same(expected, found):
            raise _Differs

    def grad(self) -> None:
        def loss(*inputs: Tensor) -> Any:
            outputs = self._outputs(loans, *inputs)
            return sum((y * u.conj()).sum().real for y, u in zip(outputs, self._cotangents, strict=True))

        point = self._subject.point
        self._subject.state.restore()
        with contextlib.ExitStack() as loans:
            found = torch.func.grad(loss, tuple(range(len(point))))(*point)
        self._expect(found, self._expected[-len(point) :])

    def vmap(self) -> None:
        def forward(*inputs: Tensor) -> list[Tensor]:
            with contextlib.ExitStack() as loans:
                return self._outputs(loans, *inputs)

        self._subject.state.restore()
        # With two equal examples, a rule that mixes them up would pass.
        batch = [torch.stack([0.9 * x, x]) for x in self._subject.point]
        outputs = torch.func.vmap(forward, randomness="different")(*batch)
        self._expect([output[1] for output in outputs], self._expected[: len(outputs)])

    def forward_mode(self) -> None:
        push(self._subject, self._subject.point, [noise(x, 0) for x in self._subject.point])

    def autocast(self) -> None:
        """As after a linear layer: the first input arrives in low precision, and backward runs outside the region."""
        device = self._subject.point[0].device.type
        low = torch.get_autocast_dtype(device)
        for lowered in (False, True):
            leaves = leaves_at([x.float() if x.is_floating_point() else x for x in self._subject.point])
            first = leaves[0].to(low) if lowered and leaves[0].is_floating_point() else leaves[0]
            setting = dataclasses.replace(self._subject.setting, dtype=torch.float32)
            single = self._subject.variant(self._subject.args, setting)
            with single.arguments([x.clone() for x in (first, *leaves[1:])], keeps_leaves=True) as args:
                with torch.autocast(device):
                    outputs = single.chosen(as_tuple(single.function.apply(*args)))
                Run(leaves, outputs).pull_back([noise(output, 0) for output in outputs])

    def compile(self) -> None:
        function = self._subject.function

        def call(*args: Any) -> Any:
            return function.apply(*args)

        # torch.compile counts recompilations for each code object, and gives up on one after a few.
        fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
        self._expect(self._through(torch.compile(fresh, fullgraph=True, backend="aot_eager")), self._expected)

    def backend(self, name: str) -> None:
        from .._compile.op import Op

        op = Op(self._subject.function, name)
        self._expect(self._through(op), self._expected)
        if op.backend != name:
            raise RuntimeError("this call fell back on the Function itself")


def _row(feature: str, trial: Callable[[], None], change: str, missing: str = "") -> Row:
    """`missing` is a reason that is known without trying."""
    if missing:
        return Row(feature, "no", missing, change)
    report(f"Trying {feature}")
    try:
        trial()
    except _Differs:
        return Row(feature, "no", "it gives other numbers", change)
    except GradwrightError as error:
        first = error.findings[0]
        works = "unknown" if first.kind == "build" else "no"
        return Row(feature, works, first.message.partition("\n")[0], first.help or change, first.cause)
    except Exception as error:
        return Row(feature, "no", summary(error)[:160], change, blame(error))
    return Row(feature, "yes")


def rows(subject: Subject, second: Obstacle | None) -> Iterator[Row]:
    if second is None:
        yield Row("double backward", "yes")
    else:
        reason = ("silently wrong: " if second.silent else "") + second.reason
        works = "unknown" if second.undecided else "no"
        yield Row("double backward", works, reason, second.help.partition("\n")[0], second.cause)
    function, trials = subject.function, _Trials(subject)
    old_style = "" if defines_setup_context(function) else "no setup_context"
    yield _row("torch.func.grad", trials.grad, _SETUP_CONTEXT if old_style else _TORCH_ONLY, old_style)
    has_rule = function.generate_vmap_rule or function.vmap is not torch.autograd.Function.vmap
    needs = ([_SETUP_CONTEXT] if old_style else []) + (
        ["Set generate_vmap_rule = True on the class."] if not has_rule else []
    )
    missing = old_style or ("" if has_rule else "no vmap rule")
    yield _row("torch.func.vmap", trials.vmap, " ".join(needs) or "Write a static vmap method.", missing)
    advice = "Write a static jvp(ctx, *tangents), and keep its tensors with ctx.save_for_forward."
    yield _row("forward mode", trials.forward_mode, advice, "" if has_jvp(function) else "no jvp")
    device = subject.point[0].device.type
    advice = (
        f'Put @torch.amp.custom_fwd(device_type="{device}", cast_inputs=torch.float32) on forward, and '
        f'@torch.amp.custom_bwd(device_type="{device}") on backward.'
    )
    yield _row("autocast", trials.autocast, advice)
    advice = "Make forward and backward static methods." if inspect.ismethod(function.forward) else _TORCH_ONLY
    advice = "Compile a subclass without jvp, or allow a graph break." if has_jvp(function) else advice
    yield _row("torch.compile", trials.compile, advice)
    yield _row("portable back end", lambda: trials.backend("portable"), 'Use backend="native".')
    yield _row("native back end", lambda: trials.backend("native"), _TORCH_ONLY)
