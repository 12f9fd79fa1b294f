"""The curves of a run, in a fixed amount of memory."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._report.plot import Curve, Mark, Plot

_MOST_POINTS, _MOST_CURVES = 128, 12


@dataclass(frozen=True, slots=True)
class Sample:
    step: int
    # By the line of the backward call, since a GAN has two.
    loss: Mapping[str, float]
    # By layer.
    gradients: Mapping[str, float]
    weights: Mapping[str, float]
    nodes: int


class History:
    """Keeps every step at first, and then thins out the closest."""

    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._gap, self._next = 1, 1

    def wants(self, step: int) -> bool:
        return step >= self._next

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)
        # An odd gap, so that steps which alternate between two losses both show.
        self._gap = max(self._gap, sample.step // 32 | 1)
        self._next = sample.step + self._gap
        if len(self._samples) > _MOST_POINTS:
            steps = [sample.step for sample in self._samples]
            del self._samples[min(range(1, _MOST_POINTS), key=lambda i: steps[i + 1] - steps[i - 1])]

    def _curves(self, part: str) -> tuple[Curve, ...]:
        points: dict[str, list[tuple[int, float]]] = {}
        for sample in list(self._samples):
            for label, value in getattr(sample, part).items():
                points.setdefault(label, []).append((sample.step, value))
        ordered = sorted(points.items(), key=lambda item: natural_order(item[0]))
        return tuple(Curve(label, [x for x, _ in row], [y for _, y in row]) for label, row in ordered)

    def plots(self, marks: Sequence[Mark]) -> list[Plot]:
        samples = list(self._samples)
        nodes = Curve("nodes", [sample.step for sample in samples], [sample.nodes for sample in samples])
        parts = [
            ("Loss", self._curves("loss"), True),
            ("Gradient norm by layer", self._curves("gradients"), True),
            ("Weight norm by layer", self._curves("weights"), True),
            ("Graph nodes alive", (nodes,) if samples else (), False),
        ]
        return [Plot(title, "step", curves[:_MOST_CURVES], tuple(marks), log) for title, curves, log in parts if curves]


def natural_order(name: str) -> list[str]:
    """Sorts `layers[2]` before `layers[10]`."""
    return ["".join(run).zfill(8) if digits else "".join(run) for digits, run in itertools.groupby(name, str.isdigit)]


def layers(names: Sequence[str]) -> list[str]:
    """For each parameter's name, the curve that it belongs to. Neighbouring layers share one if there are many."""
    labels = [name.removesuffix(".weight").removesuffix(".bias") for name in names]
    distinct = list(dict.fromkeys(labels))
    each = math.ceil(len(distinct) / _MOST_CURVES)
    if each <= 1:
        return labels
    groups = [distinct[start : start + each] for start in range(0, len(distinct), each)]
    merged = {
        label: group[0] + (f" and {len(group) - 1} more" if group[1:] else "") for group in groups for label in group
    }
    return [merged[label] for label in labels]


def by_layer(labels: Sequence[str], norms: Sequence[float]) -> dict[str, float]:
    found: dict[str, float] = {}
    for label, norm in zip(labels, norms, strict=True):
        found[label] = norm if math.isnan(norm) else math.hypot(found.get(label, 0.0), norm)
    return found
