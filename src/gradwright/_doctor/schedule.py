"""How closely each step is watched.

Costs are counted in estimated microseconds, not read from a clock, so that two runs of a script are watched alike.
"""

import enum


class Depth(enum.IntEnum):
    # Stamps, the write log, the loss and gradient norms, and hooks on the nodes that can make a NaN.
    LIGHT = 0
    # Also each operation that can make a NaN, and hooks on all nodes.
    FOLLOW = 1
    # Every operation, whole stacks, fingerprints of saved tensors, and the way from each parameter to the loss.
    DEEP = 2


_LAST_EARLY_DEEP, _FIRST_LATE_DEEP = 8, 512
# Spent over the whole run.
_FOLLOW_ALLOWANCE = 150_000
# Spent within one step, such as on loading data or on validation, and on the graph itself.
_STEP_LIMIT_OFF_GRAPH, _STEP_LIMIT = 500_000, 3_000_000
_MOST_REQUESTS, _MOST_MODELS = 8, 6


class Schedule:
    def __init__(self, deep_from: int | None) -> None:
        self.deep_from = deep_from
        self.depth = Depth.DEEP
        self.forced = deep_from is not None and deep_from <= 1
        self._in_step = self._total = 0.0
        self._renewed = False
        self._requests, self._requested, self._deep_until = 0, False, 2
        self._models = self._model_until = 0
        # Whether the script has used an operation that can turn finite numbers into a NaN.
        self.hazards = False

    def spend(self, microseconds: float) -> None:
        self._in_step += microseconds

    def affords(self, *, on_graph: bool) -> bool:
        if self.depth is Depth.FOLLOW:
            return self._total + self._in_step < _FOLLOW_ALLOWANCE
        return self.forced or self._in_step < (_STEP_LIMIT if on_graph else _STEP_LIMIT_OFF_GRAPH)

    def renew(self) -> bool:
        """Gives the step its whole time again, the first time that it is asked."""
        if self._renewed:
            return False
        self._renewed, self._in_step = True, 0.0
        return True

    def request_deep(self) -> None:
        """After a symptom that the next step may show again."""
        if not self._requested and self._requests < _MOST_REQUESTS:
            self._requests, self._requested = self._requests + 1, True

    def new_model(self, step: int) -> None:
        """An optimizer was made after training began. Its first steps are watched as the run's first were."""
        if step > self._model_until and self._models < _MOST_MODELS:
            self._models, self._model_until = self._models + 1, step + 2

    def next_step(self, step: int, *, new_lines: bool) -> None:
        """`new_lines` is true if the last step ran code for the first time. The loop is watched deeply twice round."""
        self._total += self._in_step if self.depth is Depth.FOLLOW else 0
        self._in_step, self._renewed = 0.0, False
        if new_lines and step <= _LAST_EARLY_DEEP:
            self._deep_until = min(2 * (step - 1), _LAST_EARLY_DEEP)
        self.forced = self.deep_from is not None and step >= self.deep_from
        late = step >= _FIRST_LATE_DEEP and step & (step - 1) == 0
        if self.forced or self._requested or step <= max(self._deep_until, self._model_until) or late:
            self.depth = Depth.DEEP
        else:
            self.depth = Depth.FOLLOW if self.hazards and self._total < _FOLLOW_ALLOWANCE else Depth.LIGHT
        self._requested = False
