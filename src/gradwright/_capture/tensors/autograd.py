"""Autograd that a model uses inside its forward, or a Function inside itself."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._findings import codes
from ..._ir.graph import Kind
from ..recorder import Recorder
from ..symbols import number_kind, usable
from .binding import call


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
    """`torch.autograd.grad`. In a model, an unused input raises, whatever `allow_unused` says."""
    # Often `torch.is_grad_enabled()`. Across a cut, it decides the mode of other nodes.
    is_open = number_kind(create_graph) is Kind.BOOL and not (recorder.tape and recorder.tape.cuts)
    create = create_graph if is_open else bool(create_graph)
    recorder.use_autograd(create is not False)
    if is_grads_batched:
        raise recorder.stop(codes.CONSTRUCT, "is_grads_batched can't be recorded", "Loop over the batch.")
    outputs, inputs = _several(outputs), _several(inputs)
    recorder.differentiate_by(inputs)
    retain = (
        create
        if retain_graph is None
        else retain_graph
        if number_kind(retain_graph) is Kind.BOOL
        else bool(retain_graph)
    )
    call_args = outputs, inputs, _seeds(grad_outputs, outputs), retain, create
    if recorder.tape is None or not (recorder.tape.cuts or allow_unused or materialize_grads):
        found = recorder.prim("gradients", *call_args)
        return tuple(found[index] for index in range(len(inputs)))
    pairs = list(zip(inputs, recorder.tape.gradients(*call_args), strict=True))
    if not (allow_unused or materialize_grads) and any(grad is None for _, grad in pairs):
        raise RuntimeError("one of the differentiated tensors is not used in the graph")
    return tuple(call(recorder, "zeros_like", t) if grad is None and materialize_grads else grad for t, grad in pairs)


def backward(
    recorder: Recorder,
    tensors: Any,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    **more: Any,
) -> None:
    """`Tensor.backward` and `torch.autograd.backward`."""
    recorder.use_autograd(bool(create_graph))
    outputs, inputs = _several(tensors), None if more.get("inputs") is None else _several(more["inputs"])
    seeds = _seeds(more.get("grad_tensors", gradient), outputs)
    retain = bool(create_graph if retain_graph is None else retain_graph)
    if recorder.tape is not None:
        recorder.tape.backward(outputs, inputs, seeds, retain, bool(create_graph))
    elif inputs is None:
        recorder.prim("backward", outputs, seeds, retain, bool(create_graph))
    else:
        raise recorder.stop(codes.CONSTRUCT, "backward(inputs=...) can't be recorded", "Use torch.autograd.grad.")


def set_requires_grad(recorder: Recorder, tensor: torch.Tensor, requires_grad: Any = True) -> Any:
    """`Tensor.requires_grad_`."""
    call(recorder, "requires_grad_", tensor, requires_grad)
    if recorder.tape is not None:
        recorder.tape.declare(tensor, requires_grad)
    return tensor


def retain_grad(recorder: Recorder, tensor: torch.Tensor) -> None:
    if recorder.tape is None:
        call(recorder, "retain_grad", tensor)
    else:
        recorder.tape.leaves[recorder.tape.key(tensor)] = tensor
        recorder.tape.grads.setdefault(recorder.tape.key(tensor), None)


def _own_leaf(recorder: Recorder, tensor: torch.Tensor) -> Any:
    assert recorder.tape is not None
    value = recorder.tape.key(tensor)
    if value in recorder.tape.grads:
        return value
    example = recorder.example(tensor)
    if example.is_leaf and not example.requires_grad and value not in recorder.tape.forward.block.params:
        recorder.tape.grads[value] = None
        return value
    message = "inside a Function, .grad can be recorded only for a leaf that the Function has made"
    raise recorder.stop(codes.CONSTRUCT, message, "Take x.detach().requires_grad_(), or use torch.autograd.grad.")


def set_grad(recorder: Recorder, tensor: torch.Tensor, grad: Any) -> None:
    """`Tensor.grad = grad`, in a Function."""
    assert recorder.tape is not None
    recorder.tape.grads[_own_leaf(recorder, tensor)] = grad


def grad_of(recorder: Recorder, tensor: torch.Tensor) -> Any:
    """`Tensor.grad`."""
    if recorder.tape is not None:
        return usable(recorder.tape.grads[_own_leaf(recorder, tensor)])
    return recorder.prim("grad_of", tensor) if recorder.fact("has_grad", tensor) else None
