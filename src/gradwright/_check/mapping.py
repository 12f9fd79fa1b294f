"""A differentiable map from tensors to tensors: a Function on its example, or the backward of another such map."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
Gradients = Sequence[Tensor | None]


class _Seed(torch.autograd.Function):
    """A scalar whose backward hands each output its cotangent, strides and all.

    `grad_outputs` would do, but its first use imports SymPy, which takes longer than a whole check.
    """

    @staticmethod
    def forward(ctx: Any, *pairs: Tensor) -> Tensor:
        ctx.cotangents = pairs[len(pairs) // 2 :]
        return torch.zeros((), dtype=torch.float32, device=pairs[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # Backward may overwrite what it is given. A copy would lose gaps and overlaps, so those go as they are.
        copies = [c.clone() if c.is_contiguous() else c for c in ctx.cotangents]
        return *copies, *[None] * len(copies)


def seeded(outputs: Tensors, cotangents: Gradients) -> Tensor | None:
    """What to differentiate, for these cotangents. An output whose cotangent is None goes unused."""
    used = [(o, c) for o, c in zip(outputs, cotangents, strict=True) if c is not None and o.requires_grad]
    apply: Callable[..., Tensor] = _Seed.apply
    return apply(*(o for o, _ in used), *(c for _, c in used)) if used else None


def leaves_at(point: Tensors) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in point]


@dataclass(frozen=True)
class Run:
    """A forward whose graph is alive. `outputs` are the `results` that carry a gradient to `leaves`."""

    leaves: list[Tensor]
    outputs: list[Tensor]
    results: tuple[Any, ...] = ()

    def pull_back(self, cotangents: Gradients, *, retain: bool = False) -> list[Tensor | None]:
        # `backward`, because a Function that checkpoints refuses `autograd.grad`.
        if (root := seeded(self.outputs, cotangents)) is not None:
            root.backward(retain_graph=retain)
        grads = [leaf.grad for leaf in self.leaves]
        for leaf in self.leaves:
            leaf.grad = None
        return [None if grad is None else grad.detach().to_dense() for grad in grads]


def noise(like: Tensor, seed: int) -> Tensor:
    """Random signs, and sizes from 0.5 to 1.5: no element is so small that a fault could hide behind it."""
    real = torch.view_as_real(like.resolve_conj()) if like.is_complex() else like
    uniform = torch.empty(real.shape, dtype=torch.float32, device="cpu")
    uniform.uniform_(-1, 1, generator=torch.Generator().manual_seed(seed))
    values = uniform.add_(torch.full_like(uniform, 0.5).copysign_(uniform)).to(real.device, real.dtype)
    return torch.view_as_complex(values) if like.is_complex() else values


class Mapping:
    """A function of tensors, with its backward.

    `point` has the example's value of each input that is differentiated, and `names` their names.
    """

    point: list[Tensor]
    names: list[str]

    def running(self, point: Tensors) -> contextlib.AbstractContextManager[Run]:
        raise NotImplementedError

    def values(self, point: Tensors) -> list[Tensor]:
        raise NotImplementedError

    def output_name(self, index: int) -> str:
        return f"output {index}"

    def pull(self, point: Tensors, cotangents: Gradients) -> list[Tensor | None]:
        with self.running(point) as run:
            return run.pull_back(cotangents)

    def cotangents(self, seed: int = 0) -> list[Tensor]:
        return [noise(output, seed + index) for index, output in enumerate(self.values(self.point))]


class Backward(Mapping):
    """The gradients of `inner`, as a map from its inputs and its cotangents."""

    def __init__(self, inner: Mapping) -> None:
        self._inner, self._count = inner, len(inner.point)
        self.point = [*inner.point, *inner.cotangents()]
        self.names = [*inner.names, *["the incoming gradient"] * (len(self.point) - self._count)]

    def _filled(self, grads: Gradients) -> list[Tensor]:
        return [torch.zeros_like(x) if g is None else g for x, g in zip(self._inner.point, grads, strict=True)]

    def values(self, point: Tensors) -> list[Tensor]:
        return self._filled(self._inner.pull(point[: self._count], point[self._count :]))

    @contextlib.contextmanager
    def running(self, point: Tensors) -> Iterator[Run]:
        cotangents = leaves_at(point[self._count :])
        with self._inner.running(point[: self._count]) as run:
            grads: Gradients = [None] * self._count
            if (root := seeded(run.outputs, cotangents)) is not None:
                grads = torch.autograd.grad(root, run.leaves, create_graph=True, allow_unused=True)
            yield Run([*run.leaves, *cotangents], self._filled(grads))
