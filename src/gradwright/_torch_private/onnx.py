"""The private APIs behind the ONNX format: fake tensors, formulas of sizes, decompositions, and torch.onnx's table."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import TorchDispatchMode

from .changes import torch_release
from .older import recurrent_layers_of_any_length
from .operators import Overload, is_composite
from .tracing import _shape_environment, any_size

BRANCH, LOOP = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop
real_tensors: Callable[[], contextlib.AbstractContextManager[Any]] = unset_fake_temporarily


def keep_in_graphs(op: Overload) -> None:
    """Dead-code elimination leaves its calls alone."""
    torch.fx.node.has_side_effect(op)


def formula(number: Any) -> Any:
    """Of a symbolic integer, float or flag: its SymPy expression, in the symbols that are still free."""
    return number.node.expr


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _fake_mode(program: torch.export.ExportedProgram) -> Any:
    return torch._guards.detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])


@contextlib.contextmanager
def resumed(program: torch.export.ExportedProgram) -> Iterator[None]:
    """Operators run on the fake tensors of `program`, and what they assume of sizes joins its conditions."""
    mode = _fake_mode(program)
    with contextlib.ExitStack() as stack:
        for context in (any_size(), enable_python_dispatcher(), torch.no_grad()):
            stack.enter_context(context)
        if mode is not None:
            stack.enter_context(mode)
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def without_writes(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    with any_size():
        functional: torch.export.ExportedProgram = program.run_decompositions({})
    return functional


@contextlib.contextmanager
def any_length() -> Iterator[None]:
    """Export would unroll an LSTM or GRU to find its shapes, and so fix the length of the sequence."""
    if torch_release() < (2, 11):
        with recurrent_layers_of_any_length():
            yield
        return
    from torch.export import _patches

    with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
        yield


def pass_by_shortcuts() -> None:
    """For the trace in progress. Autograd's formulas ask whether a size is 1, to pick a layout.

    Where that depends on data, they get "no" instead of an error. Their general way is right for 1 too.
    """
    environment: Any = _shape_environment()
    evaluate = type(environment).evaluate_sym_node

    def lenient(node: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(environment, node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            relation = getattr(node.expr, "rel_op", "")
            if torch._C._current_graph_task_id() == -1 or relation not in ("==", "!=") or 1 not in node.expr.args:
                raise
            return relation == "!="

    environment.evaluate_sym_node = lenient


def size_guards(program: torch.export.ExportedProgram) -> list[Any]:
    """As formulas: all that has been assumed of sizes, except what the shapes of the inputs say."""
    mode = _fake_mode(program)
    if mode is None:
        return []
    environment = mode.shape_env
    assumed = [guard.expr for guard in environment.guards]
    assumed += [check.expr for check in environment.deferred_runtime_asserts.get(None, ())]
    found = [condition for condition in dict.fromkeys(map(environment.replace, assumed)) if condition.free_symbols]
    # As in `tidy`: that a size is not some other only picks a layout, and the graph checks a model's own.
    return [condition for condition in found if getattr(condition, "rel_op", "") != "!=" or 0 in condition.args]


class Intercept(TorchDispatchMode):
    """Hands each operator to `handle`, with its arguments and keywords."""

    def __init__(self, handle: Callable[[Overload, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.handle(func, args, kwargs or {})


def composition(op: Overload) -> Callable[..., Any] | None:
    """What a composite operator is defined as."""
    return op.decompose if is_composite(op) else None


def decomposition(op: Overload) -> Callable[..., Any] | None:
    """PyTorch's own version of `op` in other operators. Some of those are `prims`, which lead back to ATen."""
    found: Callable[..., Any] | None = getattr(op, "impl_aten", None) or torch._decomp.decomposition_table.get(op)
    return found


@functools.cache
def _registry(opset: int) -> Any:
    from torch.onnx._internal.exporter import _registration

    return _registration.ONNXRegistry.from_torchlib(opset)


def stock_translation(op: Overload, opset: int) -> Callable[..., Any] | None:
    """The function of onnxscript's that torch.onnx's exporter uses for `op`."""
    return next((entry.onnx_function for entry in _registry(opset).get_decomps(op) if not entry.is_complex), None)


def stock_value(name: str, dtype: Any, shape: Any, opset: int) -> Any:
    """An input for `record_stock`, from an `onnx_ir` type and shape."""
    import onnxscript
    from torch.onnx._internal.exporter import _tensors

    return _tensors.SymbolicTensor(onnxscript.values.Opset("", opset), name, shape, dtype)


def record_stock(function: Callable[..., Any], args: Any, kwargs: Any, opset: int) -> tuple[Any, list[Any], list[Any]]:
    """What a `stock_translation` returns, the `onnx_ir` nodes that it made, and the functions that those call."""
    import onnxscript
    from torch.onnx._internal.exporter import _building

    recorder = _building.OpRecorder(onnxscript.values.Opset("", opset), {})  # type: ignore[abstract]
    with onnxscript.evaluator.default_as(recorder):
        result = function(*args, **kwargs)
    return result, recorder.nodes, list(recorder.functions.values())
