"""One forward and backward on the arguments as they were given, under the rules that the doctor applies too."""

import ast
from dataclasses import dataclass, field
from typing import Any

import torch

from .._contract import codes, misuse, source
from .._contract.call import is_differentiable
from .._contract.input_on_ctx import input_behind, is_also_saved
from .._contract.kept import kept_tensors, size_of, stored_at
from .._contract.late import has_late
from .._contract.late_advice import ADVICE
from .._contract.never_runs import has_real_backward
from .._contract.observe import ForwardCall, observing
from .._contract.output_on_ctx import closes_cycle
from .._findings.errors import GradwrightError, summary
from .._findings.finding import Finding, defined_at
from .._findings.text import in_bytes
from .._torch_private import functions as private
from .._torch_private.functions import defines_setup_context
from .isolation import Quiet
from .mapping import noise
from .raised import raised_at
from .subject import Subject


@dataclass(frozen=True)
class Held:
    """A tensor that a call keeps for its backward."""

    name: str
    saved: bool
    # "input", "output" or "intermediate".
    role: str
    bytes: int
    verdict: str
    # Whether it has real values, as a mask hasn't, and yet a second derivative can't pass through it.
    cuts_graph: bool
    eps: float


def saved_names(function: Any, count: int) -> list[str | None]:
    """The source of each argument of `save_for_backward`, where that is known."""
    method = function.setup_context if defines_setup_context(function) else function.forward
    for node in source.nodes(method):
        args = node.args if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".save_for_backward") else []
        if len(args) == count and not any(isinstance(arg, ast.Starred) for arg in args):
            return [ast.unparse(arg) for arg in args]
    return [None] * count


def _storages(values: tuple[Any, ...]) -> set[int | None]:
    return {private.storage_id(value) for value in values if isinstance(value, torch.Tensor)} - {None}


def _held(call: ForwardCall, name: str, tensor: torch.Tensor, saved: bool) -> Held:
    own = any(tensor is other for other in (*call.args, *call.outputs))
    if closes_cycle(call, tensor):
        role, verdict = "output", "leaks: use save_for_backward"
    elif input_behind(call, tensor):
        unnoticed = "a change in place goes unnoticed: use save_for_backward"
        role, verdict = "input", "safe, since it is saved too" if is_also_saved(call, tensor) else unnoticed
    elif not own and private.storage_id(tensor) in _storages(call.outputs):
        role, verdict = "intermediate", "no leak, but a change to the output in place goes unnoticed"
    else:
        role, verdict = "output" if own else "intermediate", "safe, but checkpointing and offloading miss it"
    real = is_differentiable(tensor) and tensor.layout is torch.strided and bool(tensor.real.float().frac().any())
    eps = torch.finfo(tensor.dtype).eps if real else 0.0
    return Held(name, saved, role, size_of(tensor), "right" if saved else verdict, real and not own, eps)


class Watch(Quiet):
    """Listens to the calls of one Function."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self.findings: list[Finding] = []
        self.held: list[Held] = []

    def wants(self, function: type) -> bool:
        return function is self._function

    def found(self, finding: Finding) -> None:
        self.findings.append(finding)

    def forward_ended(self, call: ForwardCall) -> None:
        if private.is_recording(call.ctx):
            saved = private.to_be_saved(call.ctx)
            texts = enumerate(saved_names(call.function, len(saved)))
            named = zip(
                (f"saved {text}" if text else f"ctx.saved_tensors[{i}]" for i, text in texts), saved, strict=True
            )
            self.held = [_held(call, name, t, True) for name, t in named if isinstance(t, torch.Tensor)]
            self.held += [_held(call, name, tensor, False) for name, tensor in kept_tensors(call.ctx)]


@dataclass
class Watched:
    findings: list[Finding]
    held: list[Held]
    # None if forward or backward raised, or if no output carries a gradient.
    grads: list[torch.Tensor | None] | None = field(default=None, repr=False)


def _failure(subject: Subject, error: Exception, method: str, keeps: bool) -> Finding:
    function = subject.function
    if (slip := misuse.judge(function, error)) is not None:
        return slip
    where = raised_at(error) or defined_at(getattr(function, method))
    if isinstance(error, GradwrightError) and error.findings[0].code == codes.LATE_MISUSED.number:
        advice = "Give the Late an example value first, with late.set(tensor). The check serves it to every backward."
        return codes.UNDECIDED(f"{subject.name}.backward could not be checked: its Late is not set", where, help=advice)
    # An attribute or key that isn't there yet, of an object which the caller would have filled in.
    late = keeps and (isinstance(error, AttributeError | LookupError) or "NoneType" in str(error))
    advice = ADVICE if late else f"Make {subject.name}.apply(*args) and its backward run on these arguments."
    return codes.RAISES(f"{subject.name}.{method} fails on the example: {summary(error)}", where, help=advice)


def _no_gradient(subject: Subject, results: tuple[Any, ...]) -> Finding:
    forward = subject.function.forward
    line = source.at(forward, source.return_that_ran(forward, None))
    if any(isinstance(result, list | dict) for result in results):
        message = f"{subject.name}.forward returns its tensors in a list or dict, where autograd doesn't see them"
        return codes.NEVER_RUNS(message, line, help="Return a tensor, or a flat tuple of tensors.")
    if any(map(is_differentiable, results)) and has_real_backward(subject.function):
        message = f"{subject.name} marks every output as non-differentiable, so backward never runs"
        return codes.NEVER_RUNS(message, line, help="Leave the outputs that need a gradient unmarked.")
    return codes.UNDECIDED(f"no output of {subject.name} carries a gradient", line, severity="note")


def writes_elsewhere(subject: Subject) -> list[Finding]:
    """A clamp or a masked fill through `.data` or NumPy may change nothing on the example, and so go unseen."""
    args = tuple(100 * arg if i in subject.sources else arg for i, arg in enumerate(subject.args))
    writes = {code.number for code in (codes.UNDECLARED_WRITE, codes.GRADIENT_OVERWRITTEN, codes.SAVED_OVERWRITTEN)}
    return [finding for finding in watch(subject.variant(args)).findings if finding.code in writes]


def watch(subject: Subject) -> Watched:
    listener, method = Watch(subject.function), "forward"
    result = Watched(listener.findings, [])
    try:
        results = subject.survey()
        with observing(listener, also=subject.function), subject.running(subject.point) as run:
            method, result.held = "backward", listener.held
            if run.outputs:
                result.grads = run.pull_back([noise(y.to_dense(), 0) for y in run.outputs])
            elif not any(finding.code == codes.NEVER_RUNS.number for finding in result.findings):
                result.findings.append(_no_gradient(subject, results))
    except Exception as error:
        if not {codes.GRADIENT_COUNT.number, codes.GRADIENT_SHAPE.number} & {f.code for f in result.findings}:
            plain = (bool, int, float, str, type(None), torch.Tensor)
            keeps = any(not h.saved and h.role == "input" for h in result.held)
            keeps |= not has_late(subject.args) and any(not isinstance(arg, plain) for arg in subject.args)
            result.findings.insert(0, _failure(subject, error, method, keeps and method == "backward"))
    if loose := [held for held in result.held if not held.saved and held.role == "intermediate"]:
        names, size = ", ".join(held.name for held in loose[:4]), in_bytes(sum(held.bytes for held in loose))
        if len(loose) > 4:
            names += " and more"
        message = (
            f"{subject.name} keeps {names} ({size}) as a plain attribute. That is no "
            "fault, but checkpointing and offloading miss it, and it outlives backward"
        )
        advice = "Pass it to ctx.save_for_backward if memory matters."
        result.findings.append(
            codes.INTERMEDIATE_ON_CTX(message, stored_at(subject.function, loose[0].name), help=advice)
        )
    return result
