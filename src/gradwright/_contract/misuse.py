"""Slips in a Function that make PyTorch raise, with a message that doesn't lead to the line."""

import ast
import re
import traceback
from typing import Any

from .._findings.finding import Finding, Location, blame, defined_at
from .._objects.functions import backward_of, has_backward, in_torch
from .._torch_private.functions import is_once_differentiable
from . import codes, source


def _line(method: Any, pattern: str) -> Location | None:
    simple = (node for node in source.nodes(method) if isinstance(node, ast.Assign | ast.Expr))
    node = next((node for node in simple if re.search(pattern, ast.unparse(node))), None)
    return None if node is None else source.at(method, node)


# What PyTorch says, what that means inside a backward, and the way out.
_NESTED = (
    (
        "differentiated Tensors does not require grad",
        "asks for the gradient of a tensor that requires none, such as a frozen parameter or an input of integers",
        "Differentiate by only the tensors whose requires_grad is on, and return None in the places of the others. "
        "An input that was detached needs .requires_grad_() again.",
    ),
    (
        "does not require grad and does not have a grad_fn",
        "differentiates a result that has no graph",
        "Gradients are off inside backward. Recompute under `with torch.enable_grad():`, from inputs that have had "
        ".detach().requires_grad_(), and leave out the results that still require no gradient.",
    ),
    (
        "appears to not have been used in the graph",
        "asks for the gradient of a tensor that the recomputed result doesn't come from",
        "Differentiate by the very tensors that the recomputation was given. If one may go unused, as a parameter of "
        "a skipped layer does, pass allow_unused=True.",
    ),
)


def _nested_pass(function: Any, error: BaseException) -> Finding | None:
    """For an error of a pass that backward runs itself. PyTorch's words for it seem to be about the loss."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    code = source.code_of(backward_of(function))
    inside = frames[frames.index(code) :] if code in frames else []
    if not any(in_torch(inner) and inner.co_name in ("grad", "backward") for inner in inside):
        return None
    for text, meaning, advice in _NESTED:
        if text in str(error):
            return codes.RAISES(f"{function.__name__}.backward {meaning}", blame(error), help=advice)
    return None


def judge(function: Any, error: BaseException) -> Finding | None:
    name, text, backward = function.__name__, str(error), backward_of(function)
    if not has_backward(function) and "You must implement either the backward or vjp" in text:
        near = [member for key, member in vars(function).items() if "back" in key.lower() and "_" not in key[:1]]
        where = defined_at(near[0].__get__(None, function) if near else function.forward)
        return codes.RAISES(f"{name} has no method named backward", where, help="Write one, as a static method.")
    if "save_for_backward can only save variables" in text:
        return codes.RAISES(
            f"{name} gives save_for_backward something that isn't a tensor",
            _line(function.forward, "save_for_backward") or _line(function.setup_context, "save_for_backward"),
            help="Keep numbers and other values as attributes: ctx.factor = factor.",
        )
    if "it must override the setup_context staticmethod" in text:
        advice = "Take ctx out of forward, and fill it in a static setup_context(ctx, inputs, output)."
        return codes.RAISES(f"torch.func can't use {name}", defined_at(function.forward), help=advice)
    if not has_backward(function):
        return None
    if (nested := _nested_pass(function, error)) is not None:
        return nested
    if "@once_differentiable" in text and is_once_differentiable(backward):
        return codes.RAISES(
            f"{name}.backward is marked @once_differentiable, and its gradient is differentiated",
            defined_at(backward),
            help="Remove the mark, and write backward in torch operations on the saved inputs and outputs.",
        )
    if isinstance(error, TypeError) and re.search(r"\b(backward|vjp)\(\) (takes|missing)", text):
        return codes.RAISES(
            f"{name}.backward has the wrong number of parameters",
            defined_at(backward),
            help="It gets ctx and one gradient for each output of forward, even for a mask or an index.",
        )
    if "tuple" in text and (line := _line(backward, r"^\w+ = \w+\.saved_tensors$")):
        variable, _, value = (part.strip() for part in line.text.partition("="))
        return codes.RAISES(
            f"`{variable}` in {name}.backward is the whole tuple of saved tensors",
            line,
            help=f"Unpack it. Replace {line.brief} with:\n    ({variable},) = {value.partition('#')[0].strip()}",
        )
    return None
