"""Eager PyTorch's answers to the trials, and the verdict on a converted model's."""

import contextlib
import re
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._capture.traces import Example
from ..._findings import codes
from ..._findings.errors import GradwrightError, Mismatch, Unsupported, summary
from ..._findings.finding import Finding, blame, method_at
from ..._formats import trial_runner
from ..._formats.table import Format, Unstorable
from ..._ir.graph import GUARD_PREFIX
from ..._objects.compare import difference
from ..._objects.deadline import MIN_PATIENCE, SLOWDOWN, TooSlow, deadline
from ..._objects.members import tensors_of
from ..._objects.state import neutral_context, preserved
from ..._objects.trees import tensors_in, tree_map
from ..shipment import Verification
from .answers import Answer
from .fresh import fresh_process
from .interface import Interface
from .trials import Trial, trials_for

_Calls = Iterable[dict[str, Any]]
# Eager's answers are kept up to this many bytes in all. For a larger model they are computed again.
ROOM = 256 << 20
# How torch.export and ONNX Runtime reject a size.
_STOCK_GUARDS = re.compile(
    r"(Guard failed: |Runtime assertion failed for expression )(?P<condition>.*)"
    r"|Expected input at|Trying to flatten user inputs|Got invalid dimensions for input|Invalid rank for input"
    r"|view size is not compatible"
)

# How the portable form of a second derivative raises.
_TRIPWIRE = "linalg_eigh_backward: The eigenvectors in the complex case"


class _OtherValues(Mismatch):
    """A tensor has the right shape and dtype, and other values. Rounding could be the cause."""


def check_runs(model: Any, example: Example, outside: list[torch.Tensor]) -> None:
    """Raises if the model itself fails on `example`."""
    args, kwargs = trial_runner.copies((example.args, example.kwargs))
    try:
        with preserved(model, outside):
            example.callee(model)(*args, **kwargs)
    except Exception as error:
        where = blame(error) or method_at(model, example.method)
        raise GradwrightError(codes.EAGER_FAILS(f"the model fails on its example: {summary(error)}", where)) from error


class Oracle:
    """Eager PyTorch's answers to every trial, against which converted models are judged.

    `outside` are the tensors that the model reads from elsewhere, and might change.

    `interface` says how an exported file is called. Without one, the file is called as the model is.
    TorchScript's optimiser would take most of the time on a `large` model, so there it runs on the examples only.
    """

    def __init__(
        self,
        model: Any,
        examples: list[Example],
        order: int,
        outside: list[torch.Tensor],
        interface: Interface | None = None,
        large: bool = False,
    ) -> None:
        owner = interface.owner if interface else model
        self.order, self.where, self.exported = order, method_at(owner), interface is not None
        members = tensors_of(owner, persistent=True)
        tensors = [*members.values(), *tensors_in([(example.args, example.kwargs) for example in examples])]
        self.devices = tuple(sorted({tensor.device.type for tensor in tensors})) or ("cpu",)
        self.answers: list[Answer] = []
        self.differed_at_one = False
        # By the message of a guard: what to tell the user if an example itself breaks it.
        self.refusals: dict[str, Finding] = {}
        start, patience, room = time.monotonic(), MIN_PATIENCE, ROOM
        paths = [] if interface and interface.is_flat else list(members)
        # Another engine's tanh reaches 1 at other values than ATen's, and large ones would tie differently.
        scale = 4 if interface and interface.is_flat else 16
        for trial in trials_for(examples, isinstance(model, torch.nn.Module) and not interface, self.exported, scale):
            if interface and not interface.serves(trial):
                continue
            began = time.monotonic()
            try:
                with deadline(None if trial.required else patience):
                    answer = Answer(model, outside, trial, interface, order, paths, room)
            except TooSlow:
                continue
            if trial.required:
                patience = max(patience, SLOWDOWN * (time.monotonic() - began))
            if answer.runs:
                answer.data["optimised"] = trial.required or not large
                self.answers.append(answer)
                room -= answer.size
            elif trial.required:
                check_runs(model, trial.example, outside)
                raise GradwrightError(codes.EAGER_FAILS(f"the model fails on its example: {answer.error}", self.where))
            if trial.required and answer.error:
                # Eager can't differentiate this far either, so there is nothing to compare with.
                self.order = min(self.order, answer.order)
        self.seconds = time.monotonic() - start

    def _mismatch(self, trial: Trial, problem: str, kind: type[Mismatch] = Mismatch) -> Mismatch:
        message = f"the converted model differs from eager ({trial.label}): {problem}"
        several = self.exported and trial.required and trial.is_of_further_example
        advice = "An exported file holds the recording of the first example. Ship a file for each, or to .pt."
        return kind(codes.MISMATCH(message, self.where, help=advice if several else ""))

    def _compare(self, answer: Answer, actual: _Calls) -> str | None:
        """The guard that stopped the trial, if one did. Raises `Mismatch` on any other difference."""
        trial = answer.trial
        with contextlib.closing(answer.calls()) as expected:
            for number, (wanted, got) in enumerate(zip(expected, actual, strict=False), 1):
                shared = [key for key in wanted if key in got and key != "error"]
                if problem := difference({key: got[key] for key in shared}, {key: wanted[key] for key in shared}):
                    text = f"{problem}, in call {number}" if number > 1 else str(problem)
                    raise self._mismatch(trial, text, _OtherValues if problem.in_values else Mismatch)
                if trial.required and number == 1 and "gradients" in got and "gradients" not in wanted:
                    raise self._mismatch(trial, f"it gives gradients, where eager's backward raises {wanted['error']}")
                if "error" in got and "error" not in wanted:
                    guard = self._guard_in(got["error"])
                    if guard in self.refusals and trial.required:
                        raise Unsupported(self.refusals[guard])
                    if guard is None or (trial.required and number == 1):
                        raise self._mismatch(trial, f"it raises {got['error']}")
                    return guard
        return None

    def _guard_in(self, error: str) -> str | None:
        """What was assumed, if a guard raised this."""
        if GUARD_PREFIX in error:
            # ONNX Runtime goes on after the name of the node.
            return re.sub(r"( \[\d+\])?(_token_\d+)?' Status Message: .*", "", error.rpartition(GUARD_PREFIX)[2])
        if _TRIPWIRE in error:
            return "the incoming gradient is finite"
        stock = self.exported and _STOCK_GUARDS.search(error)
        return (stock["condition"] or "the inputs have the listed shapes") if stock else None

    def _is_unsteady(self, answer: Answer) -> bool:
        """Whether rounding decides a made-up trial: eager differs from itself when the last bits of its inputs do."""
        generator = torch.Generator().manual_seed(0)

        def jittered(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or leaf.dtype not in (torch.float32, torch.float64):
                return leaf
            noise = (torch.rand(leaf.shape, generator=generator).to(leaf) - 0.5) * (32 * torch.finfo(leaf.dtype).eps)
            return (leaf.detach() * (1 + noise)).requires_grad_(leaf.requires_grad)

        if answer.trial.required:
            return False
        args, kwargs = tree_map(jittered, (answer.data["args"], answer.data["kwargs"]))
        again = list(answer.run({**answer.data, "args": args, "kwargs": kwargs}))
        before = list(answer.calls())
        return len(again) != len(before) or any(map(difference, again, before))

    def _label(self, answer: Answer) -> str:
        """The trial, and what was not compared in it."""
        if not answer.error:
            return answer.trial.label
        missing = f"derivatives of order {answer.order + 1}" if answer.order else "gradients"
        return f"{answer.trial.label} (no {missing}, since eager raises there)"

    def _verdict(self, calls_for: Callable[[Answer], _Calls]) -> Verification:
        matched, guarded = [], []
        for answer in self.answers:
            actual = iter(calls_for(answer))
            try:
                guard = self._compare(answer, actual)
            except Mismatch as mismatch:
                if not (self.exported and isinstance(mismatch, _OtherValues) and self._is_unsteady(answer)):
                    self.differed_at_one |= answer.trial.has_size_one
                    raise Mismatch(*mismatch.findings) from None
            else:
                if guard is None:
                    matched.append(self._label(answer))
                else:
                    guarded.append(f"{answer.trial.label} (it assumes that {guard})")
            # A fresh process gets to the next trial only through the rest of this one.
            for _ in actual:
                pass
        return Verification(self.order, self.devices, str(torch.__version__), tuple(matched), tuple(guarded))

    def verify_here(self, load: Callable[[], Any]) -> Verification:
        """Try the model in this process."""
        with preserved():
            return self._verdict(lambda answer: trial_runner.observe_file(load, answer.data))

    def verify_saved(self, kind: Format, source: str | bytes) -> Verification:
        """Try a saved model in this process. `source` is its path or its bytes."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                load = trial_runner.loader(kind.suffix, source)
            except Exception as error:
                raise Unstorable(codes.FILE(f"loading it fails ({trial_runner.why_unloadable(error)})")) from error
            return self.verify_here(load)

    def verify_fresh(self, path: Path, libraries: Sequence[str] = ()) -> Verification:
        """Try the file in a new process, which first loads `libraries`."""
        trials = [answer.data for answer in self.answers]
        with (
            neutral_context(own_hooks=False),
            fresh_process(path, trials, 120 + 100 * self.seconds, libraries) as next_trial,
        ):
            return self._verdict(lambda _: next_trial())
