"""The user's Function on copies of the user's arguments."""

import contextlib
import copy
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._contract import source
from .._contract.call import as_tuple, is_differentiable
from .._findings.finding import Location
from .._late import Late
from .._torch_private.functions import backward_of
from .._trees import leaves, tensors_in, tree_map
from .isolation import State
from .mapping import Mapping, Tensors, leaves_at

_COMPLEX = {torch.float64: torch.complex128, torch.float32: torch.complex64}


class _Standing(Late):
    """Stands in for the user's Late, and serves its value to every forward."""

    def __init__(self, original: Late) -> None:
        super().__init__()
        self._original = original
        self.dtype: torch.dtype | None = None

    def get(self) -> Tensor:
        value = self._latest()
        value = self._original._latest() if value is None else value
        return self._original.get() if value is None else _cast(value, self.dtype).clone()


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or not is_differentiable(tensor):
        return tensor
    return tensor.to(_COMPLEX[dtype] if tensor.is_complex() else dtype)


def _converted(value: Any, dtype: torch.dtype | None) -> Any:
    if isinstance(value, Tensor):
        return _cast(value.detach(), dtype).clone()
    if isinstance(value, Late):
        standing = _Standing(value._original if isinstance(value, _Standing) else value)
        standing.dtype = dtype
        return standing
    if isinstance(value, torch.nn.Module) and dtype is not None:
        return copy.deepcopy(value).to(dtype)
    return value


class Subject(Mapping):
    """Every run starts from the same random state, and gets tensors of its own that it may overwrite."""

    def __init__(
        self,
        function: Any,
        args: tuple[Any, ...],
        sources: list[int],
        state: State,
        dtype: torch.dtype | None = None,
        default_dtype: torch.dtype | None = None,
    ) -> None:
        self.function, self.name, self.sources, self.state = function, function.__name__, sources, state
        self.args = tuple(tree_map(lambda value: _converted(value, dtype), arg) for arg in args)
        self.argument_names = source.argument_names(function, len(args))
        self.point, self.names = [self.args[i] for i in sources], [self.argument_names[i] for i in sources]
        self._default_dtype = default_dtype
        # A module is copied to change its dtype, and the copy has state of its own.
        modules = [leaf for leaf in leaves(self.args) if isinstance(leaf, torch.nn.Module) and dtype is not None]
        self._copies = [State(function, modules)] if modules else []
        self._on_gpu = any(tensor.is_cuda for tensor in tensors_in(self.args))
        # The positions of the outputs that carry a gradient. `survey` finds them.
        self.outputs: list[int] = []
        # For a forward whose result depends on earlier calls.
        self.restores = False

    def variant(self, args: tuple[Any, ...], dtype: torch.dtype | None = None, default: bool = False) -> "Subject":
        default_dtype = dtype if default else self._default_dtype
        other = Subject(self.function, args, self.sources, self.state, dtype, default_dtype)
        other.outputs, other.restores = self.outputs, self.restores
        return other

    def survey(self) -> tuple[Any, ...]:
        """Run forward, to learn which outputs carry a gradient. Returns all of them."""
        with self.running(leaves_at(self.point)) as results:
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

    def arguments(self, inputs: Tensors) -> list[Any]:
        """The arguments of `apply`, with `inputs` as the ones that are differentiated."""
        given = dict(zip(self.sources, inputs, strict=True))
        return [
            given[i] if i in given else tree_map(lambda v: v.clone() if isinstance(v, Tensor) else v, arg)
            for i, arg in enumerate(self.args)
        ]

    @contextlib.contextmanager
    def calling(self, args: list[Any], seed: int = 0) -> Iterator[tuple[Any, ...]]:
        """All that `apply` returns. On exit its ctx is emptied, so that a Function which leaks doesn't fill memory."""
        before, results = torch.get_default_dtype(), ()
        try:
            if self._default_dtype is not None:
                torch.set_default_dtype(self._default_dtype)
            self.reseed(seed)
            results = as_tuple(self.function.apply(*args))
            yield results
        finally:
            torch.set_default_dtype(before)
            if (ctx := context_of(results)) is not None:
                vars(ctx).clear()

    def running(
        self, leaves: Tensors, arrange: Callable[[int, Tensor], Tensor] = lambda position, tensor: tensor
    ) -> contextlib.AbstractContextManager[tuple[Any, ...]]:
        for state in (*self._copies, self.state) if self.restores else ():
            state.restore()
        # Autograd doesn't let a leaf be overwritten.
        args = self.arguments([leaf.clone() for leaf in leaves])
        return self.calling([arrange(i, arg) if isinstance(arg, Tensor) else arg for i, arg in enumerate(args)])

    def chosen(self, results: tuple[Any, ...]) -> list[Tensor]:
        return [results[position] for position in self.outputs]

    @contextlib.contextmanager
    def graph(self, leaves: Tensors) -> Iterator[list[Tensor]]:
        with self.running(leaves) as results:
            yield self.chosen(results)

    def values(self, point: Tensors) -> list[Tensor]:
        # The copies still require a gradient, since forward may ask.
        with torch.no_grad(), self.running(point, self._tracked) as results:
            return [output.detach().to_dense().clone() for output in self.chosen(results)]

    def _tracked(self, position: int, tensor: Tensor) -> Tensor:
        return tensor.requires_grad_() if position in self.sources else tensor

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


def in_best_precision(subject: Subject) -> Subject:
    """The first of these on which forward and backward run: float64, float64 as the default too, float32, as given."""
    for dtype, default in ((torch.float64, False), (torch.float64, True), (torch.float32, False)):
        with contextlib.suppress(Exception):
            candidate = subject.variant(subject.args, dtype, default)
            candidate.pull(candidate.point, candidate.cotangents())
            return candidate
    return subject
