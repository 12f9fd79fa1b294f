"""Tries a new plan on its example, before it serves any call. This catches faults of our own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._capture.signature import example_copy
from ..._capture.traces import Trace
from ..._findings import codes
from ..._findings.errors import Unsupported
from ..._ir.interpret import Evaluator
from ..._objects.members import attribute_of
from ..._objects.state import MISSING, Snapshot, TensorBackup, random_state_preserved
from ..._objects.state.slots import attributes_of
from ..._objects.trees import leaves
from .matching import memory_order
from .plan import Plan

# By norm, and loose: a last bit can flip a spike.
_TOLERANCE = 0.02


def _layout(tensor: torch.Tensor) -> list[int]:
    return [dim for dim in memory_order(tensor) if tensor.size(dim) > 1] if tensor.layout is torch.strided else []


def _flat(value: Any, depth: int = 4) -> list[Any]:
    """The tensors and numbers in a result."""
    found = []
    for leaf in leaves(list(value.values()) if isinstance(value, dict) else value):
        if isinstance(leaf, torch.Tensor):
            found += [leaf.detach().clone(), leaf.requires_grad, _layout(leaf)]
        elif isinstance(leaf, int | float | str | None) or leaf is MISSING:
            found.append(leaf)
        elif depth and not callable(leaf):
            found += _flat(leaf if isinstance(leaf, dict) else attributes_of(leaf), depth - 1)
    return found


def _norm(tensor: torch.Tensor) -> float:
    return float(tensor.to_dense().abs().double().nan_to_num(0.0, 0.0).norm())


def _agree(got: Sequence[Any], expected: Sequence[Any]) -> bool:
    largest = max((_norm(each) for each in expected if torch.is_tensor(each) and each.is_floating_point()), default=0)

    def agrees(a: Any, b: Any) -> bool:
        if not (torch.is_tensor(a) and torch.is_tensor(b)):
            return type(a) is type(b) and (abs(a - b) <= _TOLERANCE * abs(b) if type(a) is float and a != b else a == b)
        if (a.shape, a.dtype) != (b.shape, b.dtype) or not torch.equal(
            a.to_dense().isfinite(), b.to_dense().isfinite()
        ):
            return False
        return _norm(a != b if a.dtype is torch.bool else a - b) <= _TOLERANCE * _norm(b) + 1e-5 * largest

    return len(got) == len(expected) and all(map(agrees, got, expected))


def _gradients(run: Callable[[list[Any]], Sequence[Any]], examples: Sequence[Any]) -> list[Any]:
    """On copies, so that no hook of the user's sees them."""
    values = [example_copy(each) if torch.is_tensor(each) else each for each in examples]
    sources = [value for value in values if torch.is_tensor(value) and value.requires_grad]
    values = [
        value.clone() if torch.is_tensor(each) and not each.is_leaf else value
        for value, each in zip(values, examples, strict=True)
    ]
    with random_state_preserved():
        ends = [end for end in leaves(list(run(values))) if torch.is_tensor(end) and end.requires_grad]
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(end.shape, dtype=end.dtype, generator=generator).to(end.device) for end in ends]
    return list(torch.autograd.grad(ends, sources, seeds, allow_unused=True)) if ends and sources else []


def _outcome(plan: Plan, trace: Trace, model: Any, call: Callable[[], Any]) -> list[Any]:
    """What a call returns, and the state that it leaves. All is then put back."""
    snapshot = Snapshot().add(model, trace.example.function)
    backups = [TensorBackup(plan.examples[index]) for index in plan.written]
    try:
        with random_state_preserved():
            output = call()
            states = [attribute_of(module, name, MISSING) for module, name in plan.places.values()]
            return _flat([output, states, [backup.tensor for backup in backups], torch.rand(())])
    finally:
        snapshot.restore()
        for backup in backups:
            backup.restore()


def try_out(plan: Plan, trace: Trace, model: Any) -> None:
    """Raises `Unsupported` if its results aren't eager's, or its gradients not those of the trace under autograd."""
    example, values = trace.example, plan.examples
    if plan.is_aliased(values):
        raise Unsupported(codes.CONSTRUCT("it overwrites a tensor that it also has under another name"))
    if plan.grad_enabled:
        expected = _gradients(lambda copies: Evaluator().outermost(trace.block, copies), values)
        if not _agree(_gradients(plan.run, values), expected):
            raise Unsupported(codes.MISMATCH("its derived backward gives other gradients than autograd"))
    expected = _outcome(plan, trace, model, lambda: example.function(*example.args, **example.kwargs))
    if not _agree(_outcome(plan, trace, model, lambda: plan.finish(plan.run(values), values)), expected):
        raise Unsupported(codes.MISMATCH("its recording gives other results than eager"))
