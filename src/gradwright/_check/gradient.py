"""Is the gradient right? One verdict for each input and output, and the findings that follow."""

import math
from dataclasses import dataclass, field

import torch

from .._contract import codes
from .._findings.finding import Finding, Location, defined_at
from .comparison import Comparison, Projection, Verdict
from .constraints import constraints
from .mapping import Mapping, noise
from .pair import Pair, flat, length
from .patterns import Diagnosis, Mistake
from .quantisers import moves_stairs
from .solvers import last_correction
from .subject import Subject
from .surrogates import Form, form_of, is_identity

_DECLARE = "If it differs on purpose, say so with gw.check(..., surrogate=True), or --surrogate."
# With more outputs than this, they are compared as one.
_MOST_OUTPUTS = 6
# No solver's tolerance excuses a larger relative error.
_LOOSEST = 0.1


def pairs(mapping: Mapping) -> list[Pair]:
    """Outputs apart, since one may be a surrogate or tiny. Then together, which is how a loss uses them."""
    results = mapping.values(mapping.point)
    used = [k for k, result in enumerate(results) if result.numel()]
    groups = [[k] for k in used] if len(used) <= _MOST_OUTPUTS else []
    groups += [used] * (len(used) > 1)
    return [Pair(mapping, i, group, results) for i, x in enumerate(mapping.point) if x.numel() for group in groups]


@dataclass
class Gradient:
    findings: list[Finding] = field(default_factory=list)
    # The pairs on which backward is the derivative, and how closely at worst.
    exact: list[Pair] = field(default_factory=list)
    precision: float = 0.0
    # Whether backward was found to differ from the derivative, on purpose or not.
    differs: bool = False


class _Judge:
    def __init__(self, subject: Subject, declared: bool, tolerance: float) -> None:
        self._subject, self._declared, self._tolerance = subject, declared, tolerance
        self.result = Gradient()
        self._pairs = pairs(subject)
        self._forms = {pair: form_of(pair) for pair in self._pairs}
        self._stepped: set[int] = set()

    def run(self) -> Gradient:
        settled: set[int] = set()
        # Steps first: a surrogate for one output changes how we read the others.
        for pair in sorted(self._pairs, key=lambda pair: (len(pair.outputs), self._forms[pair] is Form.SLOPED)):
            if len(pair.outputs) > 1 and pair.source in settled:
                continue
            finding = self._sloped(pair) if self._forms[pair] is Form.SLOPED else self._flat(pair)
            if finding is not None:
                settled.add(pair.source)
                self.result.findings.append(finding)
        return self.result

    def _title(self, pair: Pair) -> str:
        several = len(pair.results) > 1 and len(pair.outputs) == 1
        through = f" through {self._subject.output_name(pair.outputs[0])}" if several else ""
        return f"{self._subject.name}'s gradient for {pair.name}{through}"

    def _line(self, pair: Pair) -> Location:
        return self._subject.gradient_line(pair.source)

    def _surrogate(self, pair: Pair, reason: str) -> Finding:
        self.result.differs = True
        return codes.SURROGATE(f"{self._title(pair)} is a surrogate: {reason}", self._line(pair))

    def _wrong(self, pair: Pair, mistake: Mistake) -> Finding:
        self.result.differs = True
        advice = f"{mistake.help}\n{_DECLARE}"
        return codes.WRONG_GRADIENT(f"{self._title(pair)} {mistake.what}", self._line(pair), help=advice)

    def _flat(self, pair: Pair) -> Finding | None:
        form, y = self._forms[pair], pair.joined(pair.results)
        gradient = pair.gradient(pair.x, noise(y, 0)).nan_to_num(0.0, 1.0, -1.0)
        # A gradient that cancels to zero keeps its rounding error.
        if (
            length(gradient * pair.x.nan_to_num(0.0, 0.0, 0.0).abs().clamp(min=1))
            <= 100 * pair.eps * length(y)
            < math.inf
        ):
            gradient = torch.zeros_like(gradient) if form is not Form.STEPS else gradient
        if not gradient.any():
            if form is not Form.PLATEAU:
                return None
            message = f"{self._title(pair)} is zero, and rightly, but forward is flat on this example and not elsewhere"
            return codes.UNDECIDED(message, self._line(pair), help="Check other values too.", severity="note")
        if self._declared:
            return self._surrogate(pair, "it was declared one")
        if form is Form.STEPS:
            self._stepped.add(pair.source)
            return self._surrogate(pair, f"forward is piecewise constant in {pair.name}")
        if form is Form.PLATEAU:
            return self._wrong(pair, Mistake("is not zero, but forward is flat here", "Mask the gradient there."))
        siblings = [other for other in self._pairs if other.outputs == pair.outputs]
        if all(self._forms[other] in (Form.STEPS, Form.CONSTANT) or is_identity(other) for other in siblings):
            return self._surrogate(pair, f"forward doesn't depend on {pair.name}")
        mistake = Mistake(f"is not zero, but that output doesn't depend on {pair.name}", "Return None or zeros for it.")
        return self._wrong(pair, mistake)

    def _sloped(self, pair: Pair) -> Finding | None:
        verdict = Comparison(pair, self._tolerance).verdict()
        if verdict.agrees:
            return self._agreed(pair, verdict)
        if verdict.witness is not None and (self._declared or is_identity(pair)):
            return self._surrogate(pair, "it was declared one" if self._declared else "forward is the identity")
        if verdict.witness is not None and (finding := self._loosely_solved(pair, verdict.witness)):
            return finding
        diagnosis = None if verdict.witness is None else Diagnosis(verdict.witness)
        # Symmetric changes can't tell a gradient from its transpose.
        for name, restrict in constraints(pair) if diagnosis is None or not diagnosis.transposed() else ():
            within = Comparison(pair, self._tolerance, restrict).verdict()
            if within.agrees:
                self.result.precision = max(self.result.precision, within.precision)
                message = f"{self._title(pair)} is right, but only for changes that keep {pair.name} {name}"
                return codes.UNDECIDED(message, self._line(pair), severity="note")
            if within.witness is not None and (diagnosis is None or not diagnosis.mistake.named):
                diagnosis = Diagnosis(within.witness, restrict)
        if diagnosis is None:
            return self._undecided(pair)
        mistake = diagnosis.mistake
        beside_stairs = any(self._forms[other] is Form.STEPS for other in self._pairs if other.outputs == pair.outputs)
        if (mistake.may_be_masked or not mistake.named) and moves_stairs(pair, beside_stairs):
            return self._surrogate(pair, f"forward is piecewise constant, but for a scale that {pair.name} sets")
        if pair.source in self._stepped and not mistake.named:
            self.result.differs = True
            message = f"{self._title(pair)} {mistake.what}. That may come from the surrogate of another output"
            return codes.UNDECIDED(message, self._line(pair), help=_DECLARE)
        return self._wrong(pair, mistake)

    def _loosely_solved(self, pair: Pair, witness: Projection) -> Finding | None:
        if abs(witness.residual) > _LOOSEST * witness.scale:
            return None
        # The slope of an iteration converges more slowly than its value.
        tolerance = min(50 * (correction := last_correction(pair)), _LOOSEST)
        if tolerance <= self._tolerance or not Comparison(pair, tolerance).verdict().agrees:
            return None
        self.result.precision = max(self.result.precision, tolerance)
        message = (
            f"{self._title(pair)} is verified only to {tolerance:.2%}: forward stops iterating while its output still "
            f"moves by {correction:.0e}"
        )
        return codes.UNDECIDED(message, self._line(pair), help="Check it with a tighter tolerance.", severity="note")

    def _agreed(self, pair: Pair, verdict: Verdict) -> Finding | None:
        self.result.exact.append(pair)
        self.result.precision = max(self.result.precision, verdict.precision)
        if verdict.precision > 1e-3:
            limit = f"only to {verdict.precision:.1%}: the numbers are too coarse to show a smaller error"
        elif verdict.lost > 0.25:
            limit = f"where it can be, but {verdict.lost:.0%} of the elements have no finite, smooth slope"
        else:
            return None
        severity = "warning" if verdict.precision > 0.05 and pair.eps < 1e-6 else "note"
        return codes.UNDECIDED(f"{self._title(pair)} is verified {limit}", self._line(pair), severity=severity)

    def _undecided(self, pair: Pair) -> Finding:
        return codes.UNDECIDED(
            f"{self._title(pair)} could not be checked: no step gives forward a steady slope near this example",
            defined_at(self._subject.function.forward),
            help="Try values inside the domain and away from kinks, and let forward run in float64.",
            severity="note" if self._declared else "",
        )


def _repeats(subject: Subject) -> bool:
    first, second = (subject.values(subject.point) for _ in range(2))
    for a, b in zip(map(flat, first), map(flat, second), strict=True):
        if a.shape != b.shape or length((a - b).nan_to_num(0.0)) > 1e-6 * length(a.nan_to_num(0.0, 0.0, 0.0)):
            return False
    return True


def judge(subject: Subject, declared: bool, tolerance: float) -> Gradient:
    if not pairs(subject):
        message = f"{subject.name}'s gradient could not be checked: the inputs or the outputs have no elements"
        line = defined_at(subject.function.forward)
        # An empty input has only one possible gradient.
        severity = "warning" if any(x.numel() for x in subject.point) else "note"
        return Gradient([codes.UNDECIDED(message, line, help="Give a larger example.", severity=severity)])
    subject.restores = not _repeats(subject)
    if subject.restores and not _repeats(subject):
        finding = codes.UNDECIDED(
            f"{subject.name}'s gradient could not be checked: forward gives other results each time, though the random "
            "generators were reset",
            defined_at(subject.function.forward),
            help="Draw from torch's generator or one that is passed in, or pass the noise as an argument.",
            severity="note" if declared else "",
        )
        return Gradient([finding], differs=True)
    return _Judge(subject, declared, tolerance).run()
