"""Makes up the calls that a converted model is tried on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._capture.traces import Example
from ..._objects.trees import tensors_in, tree_map

MAX_SIZES = 4


@dataclass(frozen=True)
class Trial:
    """A few calls of a model with the same arguments, in one mode."""

    label: str
    example: Example
    # A guard may refuse any trial but these.
    required: bool = False
    grad: str = "on"
    training: bool | None = None
    # Two calls show state. TorchScript optimises a graph only after it has run it twice.
    calls: int = 2
    has_size_one: bool = False
    # Whether other inputs need a gradient than in the example.
    has_other_flags: bool = False
    is_of_further_example: bool = False

    def as_data(self, order: int, members: list[tuple[str, ...]]) -> dict[str, Any]:
        inputs = (self.example.args, self.example.kwargs)
        # A tensor that is passed twice stays one tensor.
        plain = {id(tensor): tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors_in(inputs)}
        args, kwargs = tree_map(lambda leaf: plain.get(id(leaf), leaf), inputs)
        settings = {"method": self.example.method, "grad": self.grad, "training": self.training, "calls": self.calls}
        settings |= {"accumulate": False, "optimised": True}
        leaves = [tensor.is_leaf for tensor in tensors_in(inputs)]
        return {"args": args, "kwargs": kwargs, "leaves": leaves, "order": order, "members": members, **settings}


def _changed(example: Example, change: Callable[[torch.Tensor], torch.Tensor], all_need_grad: bool = False) -> Example:
    def visit(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        made = change(leaf.detach()).requires_grad_(leaf.requires_grad or (all_need_grad and leaf.is_floating_point()))
        return made if leaf.is_leaf else made.clone()

    args, kwargs = tree_map(visit, (example.args, example.kwargs))
    return replace(example, args=args, kwargs=kwargs)


def _frozen(example: Example, tensor: torch.Tensor) -> Example:
    args, kwargs = tree_map(lambda leaf: leaf.detach() if leaf is tensor else leaf, (example.args, example.kwargs))
    return replace(example, args=args, kwargs=kwargs)


def _variations(example: Example, has_modes: bool, exported: bool, scale: int) -> Iterator[Trial]:
    generator = torch.Generator().manual_seed(0)

    def perturbed(scale: float, shift: float) -> Callable[[torch.Tensor], torch.Tensor]:
        def change(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor.clone()
            factor, offset = torch.rand((2, *tensor.shape), generator=generator).to(tensor)
            return torch.add(tensor * (scale * (0.75 + factor / 2)), offset, alpha=shift)

        return change

    def resized(size: int, first_only: bool, to_one: bool) -> Callable[[torch.Tensor], torch.Tensor]:
        def change(tensor: torch.Tensor) -> torch.Tensor:
            for dim in range(min(tensor.dim(), 1) if first_only else tensor.dim()):
                if tensor.size(dim) == size:
                    first = tensor.narrow(dim, 0, 1)
                    tensor = first if to_one else torch.cat([tensor, first], dim)
            return perturbed(1, 0)(tensor)

        return change

    yield Trial("the example", example, required=True, calls=3)
    yield Trial("under no_grad", example, grad="no_grad")
    yield Trial("in inference mode", example, grad="inference", calls=1)
    if has_modes:
        yield Trial("after train()", example, training=True)
        yield Trial("after eval()", example, training=False)
    tensors = tensors_in((example.args, example.kwargs))
    if any(tensor.is_floating_point() for tensor in tensors):
        yield Trial("perturbed values", _changed(example, perturbed(1, 0.1)))
        yield Trial(f"values {scale} times as large", _changed(example, perturbed(scale, 0)))
    if any(tensor.is_floating_point() and not tensor.requires_grad for tensor in tensors):
        yield Trial(
            "gradients for every input", _changed(example, torch.clone, all_need_grad=True), has_other_flags=True
        )
    if exported and sum(tensor.requires_grad for tensor in tensors) > 1:
        for number, tensor in enumerate([tensor for tensor in tensors if tensor.requires_grad][:MAX_SIZES], 1):
            yield Trial(f"no gradient for input {number}", _frozen(example, tensor), calls=1, has_other_flags=True)
    shapes = set()
    sizes = [size for size in dict.fromkeys(size for tensor in tensors for size in tensor.shape) if size][:MAX_SIZES]
    changes = [(size, True, False) for size in sizes[:1]] + [(size, False, False) for size in sizes]
    for change in changes + [(size, False, True) for size in sizes if exported and size > 1]:
        other = _changed(example, resized(*change))
        label = ", ".join(str(list(tensor.shape)) for tensor in tensors_in((other.args, other.kwargs))[:6])
        if label not in shapes:
            shapes.add(label)
            yield Trial(f"other sizes: {label}", other, has_size_one=change[2])


def trials_for(examples: list[Example], has_modes: bool, exported: bool = False, scale: int = 16) -> list[Trial]:
    """An `exported` graph was traced for some sizes and `requires_grad` flags, so it gets more trials of those."""
    found = []
    for number, example in enumerate(examples, 1):
        prefix = f"{example.method}, example {number}: " if len(examples) > 1 else ""
        found += [
            replace(trial, label=prefix + trial.label, is_of_further_example=number > 1)
            for trial in _variations(example, has_modes, exported, scale)
        ]
    return found
