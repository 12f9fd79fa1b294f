"""Eager PyTorch behind the signature of an exported file."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._capture.traces import Example
from ..._formats.trial_runner import plain
from ..._objects.state import preserved
from ..._objects.trees import as_outputs, as_recorded, leaves, tensors_in, tree_map
from .trials import Trial


@dataclass(frozen=True)
class Interface:
    """How an exported file is called."""

    # The module whose `state_dict` the file has.
    owner: Any
    vjp: bool
    # It takes and returns flat tensors, and overwrites nothing.
    is_flat: bool

    def serves(self, trial: Trial) -> bool:
        """A file without autograd computes the same in any grad mode, and for any `requires_grad` flags."""
        return not (self.vjp or self.is_flat) or (trial.grad == "on" and not trial.has_other_flags)

    def adapt(self, model: Any, trial: Trial) -> tuple["_Eager", Trial]:
        """What computes the file's results, and `trial` with the file's arguments."""
        eager, example = _Eager(self, model, trial.example), trial.example
        args, kwargs = plain((example.args, example.kwargs))
        if not (self.vjp or self.is_flat):
            return eager, replace(trial, example=Example(args, kwargs))
        generator, outputs = torch.Generator().manual_seed(1), []
        # If the model fails here, it does so again in the trial.
        with contextlib.suppress(Exception), preserved(model):
            outputs = _floats(eager.forward(leaves((args, kwargs)))[0]) if self.vjp else []
        args = (*args, *(torch.randn(output.shape, generator=generator).to(output) for output in outputs))
        if self.is_flat:
            args, kwargs = tuple(tensors_in((args, kwargs))), {}
        return eager, replace(trial, example=Example(args, kwargs), grad="no_grad")


def _floats(output: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]


class _Eager:
    def __init__(self, interface: Interface, model: Any, example: Example) -> None:
        self._interface, self._model, self._example = interface, model, example

    def __getattr__(self, name: str) -> Any:
        return getattr(self._interface.owner, name)

    def _arguments(self, given: list[Any]) -> tuple[Any, Any]:
        """The example's arguments, with their own types of tuples, and the tensors among `given`."""
        tensors = iter(tensors_in(given))
        args, kwargs = self._example.args, self._example.kwargs
        return tree_map(lambda leaf: next(tensors) if torch.is_tensor(leaf) else leaf, (args, kwargs))  # type: ignore[no-any-return]

    def forward(self, given: list[Any]) -> tuple[Any, list[torch.Tensor], list[torch.Tensor]]:
        """On copies with the example's `requires_grad` flags: the output, the leaves, and what the model got."""
        examples = tensors_in((self._example.args, self._example.kwargs))
        with torch.enable_grad():
            pairs = zip(tensors_in(given), examples, strict=True)
            sources = [tensor.detach().requires_grad_(example.requires_grad) for tensor, example in pairs]
            passed = [source.clone() for source in sources]
            args, kwargs = self._arguments(passed)
            return (
                as_recorded(self._model(*args, **kwargs)),
                [source for source in sources if source.requires_grad],
                passed,
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        interface, example = self._interface, self._example
        if not (interface.vjp or interface.is_flat):
            args, kwargs = self._arguments([args, kwargs])
            return self._model(*args, **kwargs)
        tensors, first = tensors_in((args, kwargs)), len(tensors_in(example.args))
        last = len(tensors) - len(tensors_in(example.kwargs))
        given, cotangents = tensors[:first] + tensors[last:], tensors[first:last]
        output, sources, passed = self.forward(given)
        if interface.vjp:
            with torch.enable_grad():
                pairs = zip(_floats(output), cotangents, strict=True)
                terms = [(tensor * cotangent).sum() for tensor, cotangent in pairs if tensor.requires_grad]
            grads: Any = map(torch.zeros_like, sources)
            if terms and sources:
                grads = torch.autograd.grad(terms, sources, retain_graph=True, materialize_grads=True)
            output = (*as_outputs(output), *grads)
        if interface.is_flat:
            numbers = {bool: torch.bool, int: torch.int64, float: torch.float64}
            flat = [torch.tensor(x, dtype=numbers[type(x)]) if type(x) in numbers else x for x in leaves(output)]
            return tuple(tensor.cpu() for tensor in tensors_in(flat))
        for tensor, after in zip(given, passed, strict=True):
            tensor.data.copy_(after)
        return output
