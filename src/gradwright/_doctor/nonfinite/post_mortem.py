"""Finds where a NaN or inf was born from what its graph has saved, in a step that nobody followed."""

from typing import Any

import torch

from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from ..._torch_private.training import is_compiled, result_dtype
from ..evidence import values
from ..evidence.graph import VIEWS, Graph, children, operation
from ..probes.stamps import made_at
from ..run import Run
from .data import data_origin, suspects
from .origin import Origin, classify, operand_values
from .trails import Trails

# These don't save their result, but all that is needed to compute it again.
_RECOMPUTED = (
    *("log", "log2", "log10", "log1p", "acos", "asin", "acosh", "atanh", "sinh", "cosh", "logit", "erfinv", "lgamma"),
    *("pow", "div", "mul", "xlogy"),
)
# These save no result, and can overflow from finite operands. Those after them only pass an inf on.
_ENLARGING = {"mm", "addmm", "bmm", "baddbmm", "convolution", "sum", "cumsum", "mse_loss", "to_copy"}
_PASSING = {"clone", "neg", "mean", "mul", "div", *VIEWS}
_OPERANDS = ("self", "other", "exponent")


def saved_operands(node: Node) -> list[Any]:
    """Its first operands, as far as they are saved. A root is worked out from its result."""
    saved = {item.name: item.tensor for item in private.saved_by(node)}
    name = operation(node)
    if "self" not in saved and "result" in saved and name in ("sqrt", "rsqrt") and values.is_float(saved["result"]):
        return [saved["result"].detach() ** (2 if name == "sqrt" else -2)]
    operands = [saved.get(key, private.saved_setting(node, key)) for key in _OPERANDS]
    return [value for value in operands if value is not None] or [t for key, t in saved.items() if key != "result"]


def _result(node: Node, saved: dict[str, torch.Tensor]) -> torch.Tensor | None:
    name, operands = operation(node), saved_operands(node)
    if "result" in saved:
        return saved["result"]
    if name == "div" and len(operands) == 1 and values.is_readable(operands[0]):
        # The dividend isn't saved, so only a zero divisor tells anything.
        return None if operands[0].detach().ne(0).all() else operands[0].detach().reciprocal()
    arity = 2 if name in ("pow", "div", "mul", "xlogy") else 1
    if name in _RECOMPUTED and len(operands) == arity and private.function_class(node) is None:
        result: torch.Tensor = getattr(torch, name)(*(v.detach() if torch.is_tensor(v) else v for v in operands))
        return result
    empty = name == "mean" and private.saved_setting(node, "self_sym_numel") == 0
    ignored = (
        "total_weight" in saved and private.saved_setting(node, "reduction") == 1 and not saved["total_weight"].any()
    )
    return torch.tensor(torch.nan) if empty or ignored else None


def _overflow(run: Run, tensor: torch.Tensor) -> Origin | None:
    """For an inf with nothing bad in the graph behind it: the last operation that can have made the numbers grow."""
    node = private.node_of(tensor) if values.is_float(tensor) and values.worst(tensor) != "NaN" else None
    while node is not None and operation(node) in _PASSING and len(children(node)) == 1:
        node = children(node)[0]
    if node is None or operation(node) not in _ENLARGING:
        return None
    if operation(node) == "to_copy" and tensor.dtype != torch.float16:
        below = children(node)[0]
        node = below if operation(below) in _ENLARGING else None
    if node is None or not all(values.is_finite(saved.tensor) for saved in private.saved_by(node)):
        return None
    dtype = str(result_dtype(node)).removeprefix("torch.")
    return Origin(values.worst(tensor), "overflow", operation(node), made_at(node), run.step, dtype=dtype)


class _Search:
    def __init__(self, run: Run, trails: Trails) -> None:
        self._run, self._trails = run, trails

    def blame(self, node: Node, inherited: Origin | None) -> Origin | None:
        """The origin of what isn't finite in this node's result, given that of its inputs."""
        run, name, stack = self._run, operation(node), made_at(node)
        saved = {item.name: item.tensor for item in private.saved_by(node) if values.is_readable(item.tensor)}
        if is_compiled(node):
            bad = next((tensor for tensor in saved.values() if not values.is_finite(tensor)), None)
            return inherited or (None if bad is None else Origin(values.worst(bad), "unknown", name, stack, run.step))
        result = _result(node, saved)
        if result is not None and values.is_finite(result):
            return None
        what = None if result is None else values.worst(result)
        if inherited is not None and not (inherited.what == "-inf" and what == "NaN"):
            return inherited
        for key, tensor in saved.items():
            if not key.startswith("result") and not values.is_finite(tensor) and inherited is None:
                kind = values.worst(tensor)
                if known := self._trails.known(tensor):
                    return known
                if tensor.requires_grad:
                    return _overflow(run, tensor) or Origin(kind, "unknown", name, stack, run.step)
                if kind != "-inf" or name in ("addmm", "mm", "convolution"):
                    return data_origin(run, tensor, stack, certain=False)
        if result is None or what is None:
            return None
        if "result" in saved and name not in (
            "sqrt",
            "rsqrt",
            "exp",
            "softmax",
            "log_softmax",
            "reciprocal",
            "std",
            "pow",
        ):
            # Its input isn't saved, and may have been as bad.
            return Origin(what, "unknown", name, stack, run.step)
        operands = saved_operands(node)
        text, numbers = operand_values(name, operands, result)
        if "result" in saved and "self" not in saved:
            text, numbers = (" of a negative number" if name in ("sqrt", "rsqrt") and what == "NaN" else ""), []
            if what == "NaN" and name in ("exp", "reciprocal"):
                return Origin(what, "unknown", name, stack, run.step)
        elif name == "div" and len(operands) == 1:
            text = " by zero"
        elif not operands or name.startswith("nll_loss"):
            text = " of nothing"
        reason = classify(name, what, numbers, result.dtype)
        dtype = str(result.dtype).removeprefix("torch.")
        return Origin(what, reason, name, stack, run.step, text, parent=inherited, dtype=dtype, numbers=numbers)


def origin_in(run: Run, trails: Trails, graph: Graph, tensor: torch.Tensor) -> Origin:
    """Of `tensor`, whose graph this is."""
    search = _Search(run, trails)
    blamed: dict[Node, Origin | None] = {}
    for node in graph.operations:
        inputs = filter(None, map(blamed.get, graph.children[node]))
        # A NaN explains more than an inf, and anything more than "unknown".
        inherited = min(inputs, key=lambda origin: (origin.reason == "unknown", origin.what != "NaN"), default=None)
        blamed[node] = search.blame(node, inherited)
    origin = next(filter(None, map(blamed.get, graph.roots)), None)
    stack = origin.stack if origin else made_at(graph.roots[0]) if graph.roots else ()
    if origin is None or origin.reason == "unknown" or (origin.what == "NaN" and not origin.operands):
        # Addition saves nothing, so bad targets often leave no mark in the graph.
        data = [t for _, t in suspects(run.look()) if t.dim()]
        if data:
            return trails.known(data[0]) or data_origin(run, data[0], stack, certain=False)
    return origin or _overflow(run, tensor) or Origin(values.worst(tensor), "unknown", "the loss", stack, run.step)
