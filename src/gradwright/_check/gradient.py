"""Is the gradient right? One verdict for each input and output, and the findings that follow."""

import contextlib
import enum
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from .._contract import codes
from .._findings.finding import Finding, Location, defined_at
from .comparison import Comparison, Projection, Verdict
from .constraints import constraints
from .curves import area_beside_height
from .mapping import Mapping, noise
from .pair import Pair, flat, length
from .patterns import Diagnosis, Mistake
from .quantisers import moves_stairs
from .solvers import last_correction
from .subject import Subject
from .surrogates import Form, form_of, is_identity, says_straight_through
from .zeros import alternatives, responding_outputs

ON_PURPOSE = "If it differs on purpose, say so with"
_BY_NAME = "it passes the gradient straight through, as its name says"
# With more outputs than this, they are compared as one.
_MOST_OUTPUTS = 6
# No solver's tolerance excuses a larger relative error.
_LOOSEST = 0.1


def pairs(mapping: Mapping) -> list[Pair]:
    """Outputs apart, since one may be a surrogate or tiny. Then together, which is how a loss uses them."""
    results = mapping.values(mapping.point)
    used = [k for k, result in enumerate(results) if result.numel()]
    groups = [[k] for k in used] if len(used) <= _MOST_OUTPUTS else []
    if len(used) > 1:
        groups.append(used)
    return [Pair(mapping, i, group, results) for i, x in enumerate(mapping.point) if x.numel() for group in groups]


class _Outcome(enum.Enum):
    EXACT = enum.auto()
    # Right within a constraint, or within a solver's tolerance.
    LIMITED = enum.auto()
    # On purpose or not.
    DIFFERS = enum.auto()
    # Forward has no slope here. The gradient is zero too, or else is taken for a surrogate.
    ZERO = enum.auto()
    INJECTED = enum.auto()
    UNDECIDED = enum.auto()


@dataclass(frozen=True)
class _Result:
    pair: Pair
    outcome: _Outcome
    finding: Finding | None = None
    precision: float = 0.0


@dataclass
class Gradient:
    findings: list[Finding] = field(default_factory=list)
    # The pairs on which backward is the derivative, and how closely at worst.
    exact: list[Pair] = field(default_factory=list)
    precision: float = 0.0
    # Whether backward was found to differ from the derivative, on purpose or not.
    differs: bool = False
    # The inputs for which there was something to compare, and whether each comparison had an answer.
    compared: list[str] = field(default_factory=list)
    decided: bool = False
    # The positions of the arguments whose gradient was taken for a surrogate.
    surrogates: set[int] = field(default_factory=set)


def _title(subject: Subject, pair: Pair) -> str:
    several = len(pair.results) > 1 and len(pair.outputs) == 1
    through = f" through {subject.output_name(pair.outputs[0])}" if several else ""
    return f"{subject.name}'s gradient for {pair.name}{through}"


def _how_to_declare(pair: Pair) -> str:
    name = pair.name.partition("[")[0]
    return f'{ON_PURPOSE} gw.check(..., surrogate=("{name}",)), or --surrogate-for {name}.'


class _Judge:
    def __init__(self, subject: Subject, declared: bool, tolerance: float) -> None:
        self._subject, self._declared, self._tolerance = subject, declared, tolerance
        self._pairs = pairs(subject)
        self._form = functools.cache(form_of)
        self._stepped: set[int] = set()

    def results(self, source: int) -> list[_Result]:
        found: list[_Result] = []
        own = [pair for pair in self._pairs if pair.source == source]
        # Steps first: a surrogate for one output changes how we read the others.
        for pair in sorted(own, key=lambda pair: (len(pair.outputs), self._form(pair) is Form.SLOPED)):
            if len(pair.outputs) == 1 or all(result.finding is None for result in found):
                found.append(self._sloped(pair) if self._form(pair) is Form.SLOPED else self._flat(pair))
        return found

    def _line(self, pair: Pair) -> Location:
        return self._subject.gradient_line(pair.source)

    def _surrogate(self, pair: Pair, reason: str, outcome: _Outcome = _Outcome.DIFFERS) -> _Result:
        finding = codes.SURROGATE(f"{_title(self._subject, pair)} is a surrogate: {reason}", self._line(pair))
        return _Result(pair, outcome, finding)

    def _wrong(self, pair: Pair, mistake: Mistake) -> _Result:
        advice = f"{mistake.help}\n{_how_to_declare(pair)}"
        finding = codes.WRONG_GRADIENT(f"{_title(self._subject, pair)} {mistake.what}", self._line(pair), help=advice)
        return _Result(pair, _Outcome.DIFFERS, finding)

    def _flat(self, pair: Pair) -> _Result:
        form, y = self._form(pair), pair.joined(pair.results)
        gradient = pair.gradient(pair.x, noise(y, 0))
        if gradient.isnan().all():
            return self._undecided(pair, "backward raises or gives NaN")
        gradient = gradient.nan_to_num(0.0, 1.0, -1.0)
        # A gradient that cancels to zero keeps its rounding error.
        if (
            length(gradient * pair.x.nan_to_num(0.0, 0.0, 0.0).abs().clamp(min=1))
            <= 100 * pair.eps * length(y)
            < math.inf
        ):
            gradient = torch.zeros_like(gradient) if form is not Form.STEPS else gradient
        if not gradient.any():
            return _Result(pair, _Outcome.ZERO)
        area = area_beside_height(self._subject, pair) if form is Form.STEPS else ""
        if self._declared:
            return self._surrogate(pair, f"it was declared one{area}")
        if form is Form.STEPS:
            self._stepped.add(pair.source)
            return self._surrogate(pair, f"forward is piecewise constant in {pair.name}{area}")
        if says_straight_through(self._subject.function, pair):
            return self._surrogate(pair, _BY_NAME)
        if form is Form.PLATEAU:
            return self._wrong(pair, Mistake("is not zero, but forward is flat here", "Mask the gradient there."))
        siblings = [other for other in self._pairs if other.outputs == pair.outputs]
        if all(self._form(other) in (Form.STEPS, Form.CONSTANT) or is_identity(other) for other in siblings):
            return self._surrogate(pair, f"forward doesn't depend on {pair.name}", _Outcome.INJECTED)
        mistake = Mistake(f"is not zero, but that output doesn't depend on {pair.name}", "Return None or zeros for it.")
        return self._wrong(pair, mistake)

    def _sloped(self, pair: Pair) -> _Result:
        verdict = Comparison(pair, self._tolerance).verdict()
        if verdict.agrees:
            return self._agreed(pair, verdict)
        if verdict.only_zeros:
            return _Result(pair, _Outcome.ZERO)
        if verdict.witness is not None and (self._declared or is_identity(pair)):
            return self._surrogate(pair, "it was declared one" if self._declared else "forward is the identity")
        if verdict.witness is not None and says_straight_through(self._subject.function, pair):
            return self._surrogate(pair, _BY_NAME)
        if verdict.witness is not None and (result := self._loosely_solved(pair, verdict.witness)):
            return result
        diagnosis = None if verdict.witness is None else Diagnosis(verdict.witness)
        # Symmetric changes can't tell a gradient from its transpose.
        for name, restrict in constraints(pair) if diagnosis is None or not diagnosis.transposed() else ():
            within = Comparison(pair, self._tolerance, restrict).verdict()
            if within.agrees:
                message = f"{_title(self._subject, pair)} is right, but only for changes that keep {pair.name} {name}"
                finding = codes.UNDECIDED(message, self._line(pair), severity="note")
                return _Result(pair, _Outcome.LIMITED, finding, within.precision)
            if within.witness is not None and (diagnosis is None or not diagnosis.mistake.named):
                diagnosis = Diagnosis(within.witness, restrict)
        if diagnosis is None:
            return self._undecided(pair, "no step gives forward a steady slope near this example")
        mistake = diagnosis.mistake
        beside_stairs = any(self._form(other) is Form.STEPS for other in self._pairs if other.outputs == pair.outputs)
        if (mistake.may_be_masked or not mistake.named) and moves_stairs(pair, beside_stairs):
            return self._surrogate(pair, f"forward is piecewise constant, but for a scale that {pair.name} sets")
        if pair.source in self._stepped and not mistake.named:
            message = (
                f"{_title(self._subject, pair)} {mistake.what}. That may come from the surrogate of another output"
            )
            finding = codes.UNDECIDED(message, self._line(pair), help=_how_to_declare(pair))
            return _Result(pair, _Outcome.DIFFERS, finding)
        return self._wrong(pair, mistake)

    def _loosely_solved(self, pair: Pair, witness: Projection) -> _Result | None:
        if abs(witness.residual) > _LOOSEST * witness.scale:
            return None
        # The slope of an iteration converges more slowly than its value.
        tolerance = min(50 * (correction := last_correction(pair)), _LOOSEST)
        if tolerance <= self._tolerance or not Comparison(pair, tolerance).verdict().agrees:
            return None
        message = (
            f"{_title(self._subject, pair)} is verified only to {tolerance:.2%}: forward stops iterating while its "
            f"output still moves by {correction:.0e}"
        )
        finding = codes.UNDECIDED(message, self._line(pair), help="Check it with a tighter tolerance.", severity="note")
        return _Result(pair, _Outcome.LIMITED, finding, tolerance)

    def _agreed(self, pair: Pair, verdict: Verdict) -> _Result:
        if verdict.precision > 1e-3:
            limit = f"only to {verdict.precision:.1%}: the numbers are too coarse to show a smaller error"
        elif verdict.lost > 0.25:
            limit = f"where it can be, but {verdict.lost:.0%} of the elements have no finite, smooth slope"
        else:
            return _Result(pair, _Outcome.EXACT, None, verdict.precision)
        severity = "warning" if verdict.precision > 0.05 and pair.eps < 1e-6 else "note"
        finding = codes.UNDECIDED(
            f"{_title(self._subject, pair)} is verified {limit}", self._line(pair), severity=severity
        )
        return _Result(pair, _Outcome.EXACT, finding, verdict.precision)

    def _undecided(self, pair: Pair, reason: str) -> _Result:
        finding = codes.UNDECIDED(
            f"{_title(self._subject, pair)} could not be checked: {reason}",
            defined_at(self._subject.function.forward),
            help="Try values inside the domain and away from kinks, and let forward run in float64.",
            severity="note" if self._declared else "",
        )
        return _Result(pair, _Outcome.UNDECIDED, finding)


def _with_a_slope(subject: Subject, source: int, declared: bool, tolerance: float) -> list[_Result]:
    """The results for one input. Where forward has no slope on the example, they come from values where it has one."""
    results = _Judge(subject, declared, tolerance).results(source)
    others = alternatives(subject, source)
    while flat_ones := [result for result in results if result.outcome in (_Outcome.ZERO, _Outcome.INJECTED)]:
        if (other := next(others, None)) is None:
            break
        if responding_outputs(other, source).isdisjoint(k for result in flat_ones for k in result.pair.outputs):
            continue
        # The Function need not run there.
        with contextlib.suppress(Exception):
            there = {tuple(new.pair.outputs): new for new in _Judge(other, declared, tolerance).results(source)}
            for old in flat_ones:
                results[results.index(old)] = _better(subject, old, there.get(tuple(old.pair.outputs), old))
    return results


def _better(subject: Subject, old: _Result, new: _Result) -> _Result:
    if new.outcome not in (_Outcome.EXACT, _Outcome.LIMITED, _Outcome.DIFFERS):
        return old
    if new.finding is None or new.finding.code != codes.WRONG_GRADIENT.number:
        # A gradient that isn't zero where forward is flat stays a surrogate, however right it is elsewhere.
        if old.outcome is _Outcome.INJECTED:
            return old
        message = f"{_title(subject, new.pair)} is zero on this example, so it was verified at other values"
        note = codes.UNDECIDED(message, subject.gradient_line(new.pair.source), severity="note")
        return replace(new, finding=new.finding or note)
    when = f". The example hides that, since forward has no slope in {new.pair.name} there"
    return replace(new, finding=replace(new.finding, message=new.finding.message + when))


def _nothing_compared(subject: Subject, results: list[_Result], alone: bool) -> Finding:
    """For an input whose gradient was zero wherever it was tried. `alone` says that so was every other."""
    own = [result.pair for result in results]
    # Another example would show no more where zero is the true slope of stairs, or where backward's terms cancel.
    stairs = any(form_of(pair) is Form.STEPS for pair in own)
    cancels = any(pair.gradient(pair.x, noise(pair.joined(pair.results), 0)).any() for pair in own)
    reason = "is piecewise constant in it" if stairs else "doesn't depend on it, here or at the other values tried"
    return codes.UNDECIDED(
        f"nothing was verified of {subject.name}'s gradient for {own[0].name}: it is zero, and forward {reason}",
        subject.gradient_line(own[0].source),
        help="" if stairs else "If this input can affect the output, give an example in which it does.",
        severity="warning" if alone and not (stairs or cancels) else "note",
    )


def _repeats(subject: Subject) -> bool:
    first, second = (subject.values(subject.point) for _ in range(2))
    for a, b in zip(map(flat, first), map(flat, second), strict=True):
        if a.shape != b.shape or length((a - b).nan_to_num(0.0)) > 1e-6 * length(a.nan_to_num(0.0, 0.0, 0.0)):
            return False
    return True


def judge(subject: Subject, declared: Collection[int], tolerance: float) -> Gradient:
    """`declared` are the positions of the arguments whose gradient is a surrogate."""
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
            severity="note" if all(position in declared for position in subject.sources) else "",
        )
        return Gradient([finding], differs=True)
    results = [_with_a_slope(subject, i, position in declared, tolerance) for i, position in enumerate(subject.sources)]
    return _summary(subject, results)


def _summary(subject: Subject, by_source: list[list[_Result]]) -> Gradient:
    results = [result for own in by_source for result in own]
    outcomes = {result.outcome for result in results}
    gradient = Gradient(
        findings=[result.finding for result in results if result.finding is not None],
        exact=[result.pair for result in results if result.outcome is _Outcome.EXACT],
        precision=max(result.precision for result in results),
        differs=bool(outcomes & {_Outcome.DIFFERS, _Outcome.INJECTED}),
        decided=_Outcome.UNDECIDED not in outcomes,
    )
    for name, position, own in zip(subject.names, subject.sources, by_source, strict=True):
        if any(result.finding and result.finding.code == codes.SURROGATE.number for result in own):
            gradient.surrogates.add(position)
        if any(result.outcome not in (_Outcome.ZERO, _Outcome.UNDECIDED) for result in own):
            gradient.compared.append(name)
        elif own and all(result.outcome is _Outcome.ZERO for result in own):
            gradient.findings.append(_nothing_compared(subject, own, alone=outcomes == {_Outcome.ZERO}))
    return gradient
