"""Booleans and integers carry no gradient, so a Function that returns nothing else never has its backward called."""

import ast
from collections.abc import Iterator
from typing import Any

import torch

from .._findings.finding import Finding
from .._objects.functions import backward_of, has_backward
from . import codes, source
from .call import ForwardCall, is_differentiable


def has_real_backward(function: Any) -> bool:
    """False for one that only raises or returns None: its author expects no gradient."""
    backward = backward_of(function)
    if not has_backward(function) or not source.nodes(backward):
        return has_backward(function)
    values = [inner for node in source.returns(backward) for inner in ast.walk(node)]
    placeholders = ("ctx", "len", "range", "tuple", "_")
    return any(isinstance(node, ast.Name) and node.id not in placeholders for node in values)


def judge(call: ForwardCall) -> Iterator[Finding]:
    dtypes = [str(output.dtype) for output in call.outputs if isinstance(output, torch.Tensor)]
    if dtypes and not any(map(is_differentiable, call.outputs)) and has_real_backward(call.function):
        forward = call.function.forward
        name = next((name for name, tensor in call.named_inputs() if tensor.requires_grad), "x")
        yield codes.NEVER_RUNS(
            f"{call.function.__name__}.forward returns only {' and '.join(dict.fromkeys(dtypes))}, which carries no "
            "gradient, so backward never runs",
            source.at(forward, source.return_that_ran(forward, call.last_line)),
            help=f"Return floating-point values: add .to({name}.dtype) to the result.",
        )
