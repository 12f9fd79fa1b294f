"""Eager PyTorch's answer to one trial: all that each call gave."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import torch

from ..._formats import trial_runner as probe
from ..._objects.members import set_mode
from ..._objects.state import preserved
from ..._objects.trees import tensors_in
from .interface import Interface
from .trials import Trial


class Answer:
    """What eager gave in one trial.

    The calls are kept if they take at most `room` bytes. Otherwise eager runs again whenever they are needed.

    `outside` are the tensors that the model reads from elsewhere, and `members` the paths of those to compare.
    """

    def __init__(
        self,
        model: Any,
        outside: list[torch.Tensor],
        trial: Trial,
        interface: Interface | None,
        order: int,
        members: list[tuple[str, ...]],
        room: int,
    ) -> None:
        self.trial, self._model, self._outside = trial, model, outside
        self._eager: Any
        with self._set_up():
            self._eager, adapted = interface.adapt(model, trial) if interface else (model, trial)
        # The trial as the file is to be given it.
        self.data = adapted.as_data(order, members)
        self._kept: list[dict[str, Any]] | None = None
        self.size = 0
        # Of the first call: whether it gave outputs, how many orders of derivatives, and what it raised after those.
        self.runs, self.order, self.error = False, 0, ""
        self._ask(room)
        if self.runs and self.error and not self.order:
            # Some backwards work under `backward()` only, as that of a reentrant checkpoint does.
            self.data["accumulate"] = True
            self._ask(room)

    @contextlib.contextmanager
    def _set_up(self) -> Iterator[None]:
        with preserved(self._model, self._outside):
            if self.trial.training is not None:
                set_mode(self._model, self.trial.training)
            yield

    def _ask(self, room: int) -> None:
        kept, size = [], 0
        with contextlib.closing(self.run(self.data)) as calls:
            for number, seen in enumerate(calls):
                if number == 0:
                    self.runs, self.error = "outputs" in seen, seen.get("error", "")
                    self.order = sum(key.endswith("gradients") for key in seen)
                size += sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(seen))
                if size <= room:
                    kept.append(seen)
        self._kept, self.size = (kept, size) if size <= room else (None, 0)

    def run(self, data: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """Eager's calls for other `data`. The model is as it was once this is closed."""
        with self._set_up():
            yield from probe.observe(self._eager, data)

    def calls(self) -> Generator[dict[str, Any], None, None]:
        yield from self.run(self.data) if self._kept is None else self._kept
