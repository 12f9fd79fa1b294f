"""The call of a Function that runs as Python, in a graph that is differentiated when it runs."""

from typing import Any

import torch

from ..._ir.graph import Kind
from ..._ir.program import Opaque
from ..._objects.trees import tensors_in
from ..._torch_private.tracing import quiet_no_grad
from .replay.attempts import unexportable
from .replay.calls import Applied, CallSite
from .replay.numbers import hold


def _as_tensor(kind: Kind, value: Any) -> Any:
    if kind is Kind.INTS:
        return torch.stack([hold(size).tensor for size in value]) if value else torch.zeros(0, dtype=torch.int64)
    if kind in (Kind.DTYPE, Kind.DEVICE):
        return torch.zeros((), **{kind.value: value})
    return value if kind is Kind.TENSOR else hold(value).tensor


def python_call(site: CallSite, opaque: Opaque) -> Applied:
    program = site.program
    if site.replayer.autograd_runs and any(tensor.requires_grad for tensor in tensors_in(site.args)):
        reason = f"the model differentiates through {program.name}, which runs as Python"
        raise unexportable(reason, site.node.location, "Ship to .pt.")
    args = [_as_tensor(value.kind, arg) for value, arg in zip(program.inputs, site.args, strict=True)]
    like, count = site.evaluate(opaque.shapes, site.inputs), len(program.outputs)
    with quiet_no_grad():
        results = torch.ops.gradwright_python.forward.default(opaque.call, like, args, [], 0)
    return Applied(results[:count], results[count : len(like)])
