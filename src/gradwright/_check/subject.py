"""The user's Function on copies of the user's arguments."""

import contextlib
import dataclasses
import random
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from .._contract import source
from .._contract.call import as_tuple
from .._contract.late import Late
from .._findings.finding import Location
from .._objects.functions import argument_names, backward_of
from .._objects.trees import tensors_in, tree_map
from .isolation import State
from .mapping import Mapping, Run, Tensors, leaves_at
from .outcome import same
from .surroundings import Setting, cast
from .ties import Joined, Ties

# Given an argument's position and its tensor, returns the tensor to pass.
Arrangement = Callable[[int, Tensor], Tensor]

_AS_GIVEN = Setting()
_PRECISIONS = (
    Setting(torch.float64),
    Setting(torch.float64, is_default=True),
    Setting(torch.float64, casts_all=True),
    Setting(torch.float64, is_default=True, casts_all=True),
    Setting(torch.float32),
)


class _Standing(Late):
    """Stands in for the user's Late, and serves its value to every forward."""

    def __init__(self, original: Late) -> None:
        super().__init__()
        self._original = original
        self.dtype: torch.dtype | None = None

    def get(self) -> Tensor:
        value = self._latest()
        value = self._original._latest() if value is None else value
        return self._original.get() if value is None else cast(value, self.dtype).clone()


def _unchanged(position: int, tensor: Tensor) -> Tensor:
    return tensor


class Subject(Mapping):
    """Every run starts from the same random state, and gets tensors of its own that it may overwrite.

    `args` are as `Ties.supplies` gives them, and `sources` are the positions that are differentiated.
    """

    def __init__(
        self,
        function: Any,
        args: tuple[Any, ...],
        sources: list[int],
        state: State,
        ties: Ties,
        setting: Setting = _AS_GIVEN,
    ) -> None:
        self.function, self.name, self.sources, self.state = function, function.__name__, sources, state
        self.ties, self.setting = ties, setting
        self.args = tuple(self._copied(arg, self._converted) for arg in args)
        names, bases = argument_names(function, len(args)), ties.base_slots()
        self.argument_names = [f"the base of {name}" if i in bases else name for i, name in enumerate(names)]
        self.point, self.names = [self.args[i] for i in sources], [self.argument_names[i] for i in sources]
        self._on_gpu = any(tensor.is_cuda for tensor in tensors_in(self.args))
        # The positions of the outputs that carry a gradient. `survey` finds them.
        self.outputs: list[int] = []
        # For a forward whose result depends on earlier calls.
        self.restores = False

    def _converted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return cast(value.detach(), self.setting.dtype).clone()
        if isinstance(value, Late):
            standing = _Standing(value._original if isinstance(value, _Standing) else value)
            standing.dtype = self.setting.dtype
            return standing
        return value

    def _copied(self, arg: Any, copy: Callable[[Any], Any]) -> Any:
        """Inside a list or dict, a tied tensor stays the user's object, which each run lends."""
        if isinstance(arg, Tensor):
            return copy(arg)
        return tree_map(lambda leaf: leaf if self.ties.lends(leaf) else copy(leaf), arg)

    def variant(self, args: tuple[Any, ...], setting: Setting | None = None) -> "Subject":
        other = Subject(self.function, args, self.sources, self.state, self.ties, setting or self.setting)
        other.outputs, other.restores = self.outputs, self.restores
        return other

    def at(self, point: Tensors) -> "Subject":
        """The subject with `point` as its example."""
        given = dict(zip(self.sources, point, strict=True))
        return self.variant(tuple(given.get(i, arg) for i, arg in enumerate(self.args)))

    def survey(self) -> tuple[Any, ...]:
        """Run forward, to learn which outputs carry a gradient. Returns all of them."""
        self._start_afresh()
        inputs = [x.clone() for x in leaves_at(self.point)]
        with self.arguments(inputs, keeps_leaves=True) as args, self.calling(args) as results:
            self.outputs = [i for i, result in enumerate(results) if getattr(result, "requires_grad", False)]
            return results

    def reseed(self, seed: int = 0) -> None:
        torch.default_generator.manual_seed(seed)
        if self._on_gpu:
            torch.cuda.manual_seed_all(seed)
        random.seed(seed)
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed(seed)
        self.state.rewind_generators()

    def _start_afresh(self) -> None:
        if self.restores:
            self.state.restore()

    def _joined(self, inputs: Tensors, arrange: Arrangement, keeps_leaves: bool) -> Joined:
        given = dict(zip(self.sources, inputs, strict=True))
        args = [
            given[i] if i in given else self._copied(arg, lambda v: v.clone() if isinstance(v, Tensor) else v)
            for i, arg in enumerate(self.args)
        ]
        args = [arrange(i, arg) if isinstance(arg, Tensor) else arg for i, arg in enumerate(args)]
        return self.ties.join(args, keeps_leaves=keeps_leaves)

    @contextlib.contextmanager
    def arguments(self, inputs: Tensors, *, keeps_leaves: bool = False) -> Iterator[list[Any]]:
        """The arguments of `apply`, with `inputs` as the ones that are differentiated.

        Forward and backward must both run in the block, since the user's tensors are lent only there. For the same
        reason `inputs` must not be used in it, nor the state restored.
        """
        joined = self._joined(inputs, _unchanged, keeps_leaves)
        with self.state.surroundings.lent(joined.loans, self.setting):
            yield joined.args

    @contextlib.contextmanager
    def calling(self, args: list[Any], seed: int = 0, apply: Any = None) -> Iterator[tuple[Any, ...]]:
        """All that `apply` returns. On exit its ctx is emptied, so that a Function which leaks doesn't fill memory."""
        before, results = torch.get_default_dtype(), ()
        try:
            if self.setting.is_default and self.setting.dtype is not None:
                torch.set_default_dtype(self.setting.dtype)
            self.reseed(seed)
            results = as_tuple((self.function.apply if apply is None else apply)(*args))
            yield results
        finally:
            torch.set_default_dtype(before)
            if (ctx := context_of(results)) is not None:
                vars(ctx).clear()

    @contextlib.contextmanager
    def running(
        self,
        point: Tensors,
        *,
        arrange: Arrangement = _unchanged,
        frozen: Collection[int] = (),
        seed: int = 0,
        apply: Any = None,
        afresh: bool = True,
    ) -> Iterator[Run]:
        """Forward at `point`. The inputs whose index is in `frozen` require no gradient.

        Unless `afresh`, it finds what the call before it left behind.
        """
        if afresh:
            self._start_afresh()
        leaves = [x.detach().requires_grad_(index not in frozen) for index, x in enumerate(point)]
        # Autograd doesn't let a leaf be overwritten.
        joined = self._joined([leaf.clone() for leaf in leaves], arrange, keeps_leaves=True)
        leaves = [joined.leaves.get(position, leaf) for position, leaf in zip(self.sources, leaves, strict=True)]
        with (
            self.state.surroundings.lent(joined.loans, self.setting),
            self.calling(joined.args, seed, apply) as results,
        ):
            yield Run(leaves, self.chosen(results), results)

    def chosen(self, results: tuple[Any, ...]) -> list[Tensor]:
        return [results[position] for position in self.outputs]

    def values(self, point: Tensors) -> list[Tensor]:
        self._start_afresh()
        # The copies still require a gradient, since forward may ask.
        inputs = [x.detach().clone().requires_grad_() for x in point]
        with self.arguments(inputs, keeps_leaves=True) as args, torch.no_grad(), self.calling(args) as results:
            return [output.detach().to_dense().clone() for output in self.chosen(results)]

    def gradient_line(self, index: int) -> Location:
        """Where backward computes the gradient of source `index`."""
        backward = backward_of(self.function)
        returned = source.return_that_ran(backward, None, len(self.args))
        return source.computed_at(backward, returned, self.sources[index])

    def output_name(self, index: int) -> str:
        return f"output {self.outputs[index]}" if len(self.outputs) > 1 else "the output"


def context_of(results: tuple[Any, ...]) -> Any:
    nodes = (result.grad_fn for result in results if isinstance(result, Tensor))
    return next((node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)), None)


def _first_values(subject: Subject) -> list[Tensor]:
    subject.state.restore()
    return subject.values(subject.point)


def in_best_precision(subject: Subject) -> Subject:
    """The subject in the first of `_PRECISIONS` in which forward and backward run, or else as it is."""
    for setting in _PRECISIONS:
        subject.state.restore()
        try:
            candidate = subject.variant(
                subject.args, dataclasses.replace(setting, fills_zeros=subject.setting.fills_zeros)
            )
            candidate.pull(candidate.point, candidate.cotangents())
            # An extension that reads a global buffer through a pointer doesn't raise when its dtype changes.
            if not setting.casts_all or same(_first_values(subject), _first_values(candidate)):
                return candidate
        except Exception:
            continue
        finally:
            subject.state.restore()
    return subject
