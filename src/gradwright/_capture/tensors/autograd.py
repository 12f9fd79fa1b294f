"""A model's own use of autograd, inside its forward."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._findings import codes
from ..recorder import Recorder


def _several(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, torch.Tensor) else tuple(value)


def _seeds(given: Any, outputs: Sequence[Any]) -> tuple[Any, ...]:
    return (None,) * len(outputs) if given is None else _several(given)


def grad(
    recorder: Recorder,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    only_inputs: Any = True,
    allow_unused: Any = None,
    is_grads_batched: Any = False,
    materialize_grads: Any = False,
) -> tuple[Any, ...]:
    """`torch.autograd.grad`. An unused input raises when the file runs, whatever `allow_unused` says."""
    recorder.use_autograd("torch.autograd.grad", bool(create_graph))
    if is_grads_batched:
        raise recorder.stop(codes.CONSTRUCT, "is_grads_batched can't be recorded", "Loop over the batch.")
    outputs, inputs = _several(outputs), _several(inputs)
    retain = bool(create_graph if retain_graph is None else retain_graph)
    found = recorder.prim("gradients", outputs, inputs, _seeds(grad_outputs, outputs), retain, bool(create_graph))
    return tuple(found[index] for index in range(len(inputs)))


def backward(
    recorder: Recorder,
    tensors: Any,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    **more: Any,
) -> None:
    """`Tensor.backward` and `torch.autograd.backward`."""
    recorder.use_autograd("backward()", bool(create_graph))
    if more.get("inputs") is not None:
        raise recorder.stop(codes.CONSTRUCT, "backward(inputs=...) can't be recorded", "Use torch.autograd.grad.")
    outputs = _several(tensors)
    retain = bool(create_graph if retain_graph is None else retain_graph)
    recorder.prim("backward", outputs, _seeds(more.get("grad_tensors", gradient), outputs), retain, bool(create_graph))


def grad_of(recorder: Recorder, tensor: torch.Tensor) -> Any:
    """`Tensor.grad`."""
    recorder.use_autograd(".grad")
    return recorder.prim("grad_of", tensor) if recorder.fact("has_grad", tensor) else None
