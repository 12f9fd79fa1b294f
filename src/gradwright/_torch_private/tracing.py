"""The private APIs behind `torch.export`: nested traces, symbolic sizes, and the operators for control flow."""

import contextlib
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental import _config, proxy_tensor, symbolic_shapes
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree
from torch.utils._sympy import interp, reference

from . import flags, older

aten = torch.ops.aten
# Raises `message` unless a tensor of one element is true.
assert_true: Callable[[torch.Tensor, str], None] = aten._assert_async.msg
# Raises unless a tensor has `dtype`.
assert_metadata: Callable[..., None] = aten._assert_tensor_metadata.default
# Its backward has no derivative, and `run_decompositions` leaves it alone.
reduce_segments: Callable[..., torch.Tensor] = aten.segment_reduce.default
shares_memory: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
is_certain: Callable[[Any], bool] = symbolic_shapes.statically_known_true
# Takes a condition on sizes, which the program will check.
require_size: Callable[[Any], None] = torch._check
_VIEWS = (aten.view.default, aten._unsafe_view.default)


def assert_viewable(tensor: torch.Tensor, shape: Sequence[Any]) -> None:
    """Raises if `reshape` would copy. The assertion keeps the view from being dropped as unused."""
    assert_metadata(aten.view.default(tensor, shape), dtype=tensor.dtype)


def with_own_version(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as `.data` gives it: a write to the result leaves the version of `tensor` as it is."""
    return aten._unsafe_view.default(tensor, tensor.shape)  # type: ignore[no-any-return]


@contextlib.contextmanager
def any_size() -> Iterator[None]:
    """Without this, export takes every size to be at least 2, and doesn't check that when the program runs."""
    # Sizes then have `max` in them, and the tracer spells that with a function that export rejects.
    handlers = proxy_tensor._sympy_handlers()
    before, stock = dict(handlers), {"Max": torch.sym_max, "Min": torch.sym_min}
    handlers.update({kind: stock[kind.__name__] for kind in handlers if kind.__name__ in stock})
    try:
        with _config.patch(backed_size_oblivious=True), older.tracer_mended():  # type: ignore[attr-defined]
            yield
    finally:
        handlers.update(before)


def example_of(number: Any) -> Any:
    """The value of a symbolic size on the example, or None if it depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymBool) else number


def is_inequality(condition: Any) -> bool:
    """Whether a condition on sizes says that two differ. `tidy` drops those, so the graph must check them."""
    return isinstance(condition, torch.SymBool) and condition.node.expr.has(sympy.Ne, sympy.Not)


def length_of_formula(size: torch.SymInt) -> int:
    return sum(1 for _ in sympy.preorder_traversal(size.node.expr))


def formula_of(size: int | torch.SymInt) -> Any:
    """A size as an integer or a SymPy expression."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def size_conditions(program: torch.export.ExportedProgram) -> list[str]:
    """What the program checks about the sizes of its inputs, as Python. `L` is the table of its arguments."""
    return list(program._guards_code)


def add_input_conditions(program: torch.export.ExportedProgram, conditions: Sequence[str]) -> None:
    """Has the program check these too. They are written as those of `size_conditions` are."""
    program._guards_code = [*program._guards_code, *conditions]


def named_leaves(arguments: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each leaf of a program's arguments, with what a condition calls it."""
    return [(f"L{_pytree.keystr(path)}", leaf) for path, leaf in _pytree.tree_leaves_with_path(arguments)]


def _shape_environment() -> Any:
    return torch._guards.detect_fake_mode().shape_env  # type: ignore[union-attr]


def unguarded() -> contextlib.AbstractContextManager[Any]:
    """Decisions on sizes follow the example, and the program won't check them."""
    suppressed: contextlib.AbstractContextManager[Any] = _shape_environment().suppress_guards()
    return suppressed


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    """Export uses one to record changes of the grad mode."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def quiet_no_grad() -> Iterator[None]:
    """`no_grad` for the trace, but not for the graph that it makes."""
    before = torch.is_grad_enabled()
    with _without_function_modes():
        torch.set_grad_enabled(False)
    try:
        yield
    finally:
        with _without_function_modes():
            torch.set_grad_enabled(before)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Operators still run on fake tensors, but don't enter the graph that is being traced."""
    with (
        _without_function_modes(),
        proxy_tensor.disable_proxy_modes_tracing(),
        _shape_environment().ignore_fresh_unbacked_symbols(),
    ):
        yield


def subgraph(function: Callable[[], Any], inputs: Sequence[Any]) -> torch.fx.GraphModule:
    """The graph from `inputs` to what `function` returns, for a trace in progress. It sees what autograd runs.

    `inputs` are all the tensors and symbolic sizes from outside that `function` uses. It must overwrite none.
    """
    with unrecorded():
        module: torch.fx.GraphModule = proxy_tensor.make_fx(lambda *_: function())(*inputs)
    for node in module.graph.nodes:
        # Autograd detaches what it saves, and attaches it again in a way that no graph shows.
        if node.target is aten.detach.default:
            node.target = aten.alias.default
        # The strides may be others when the graph runs.
        elif node.target in _VIEWS and not any(user.target is assert_metadata for user in node.users):
            node.target = aten.reshape.default
    older.keep_checks(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def branch(condition: torch.Tensor, then: Any, orelse: Any, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
    """Both sides must have been traced already, which made their guards. This would add more, on strides."""
    with unguarded():
        results: Sequence[torch.Tensor] = torch.ops.higher_order.cond(condition, then, orelse, tuple(inputs))
    return results


def loop(condition: Any, body: Any, carried: Sequence[torch.Tensor], others: Sequence[Any]) -> Sequence[torch.Tensor]:
    """`condition` and `body` take `carried` followed by `others`. As for `branch`, they have been traced."""
    with unguarded():
        return torch.ops.higher_order.while_loop(condition, body, tuple(carried), tuple(others))  # type: ignore[no-any-return]


def input_examples(program: torch.export.ExportedProgram) -> dict[str, Any]:
    """The fake tensor or number behind each of the caller's inputs, by name."""
    names = {spec.arg.name for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"}
    return {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names}


@contextlib.contextmanager
def portable_kernels() -> Iterator[None]:
    """Keeps operators that exist only for one CPU library out of a trace that sees what autograd runs."""
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch._C._set_mkldnn_enabled(before)


def _only_against_one(left: Any, right: Any) -> bool:
    """Whether `left != right` says no more than that some sizes are not 1, as `8*a*b != 8*a` does."""
    ratio = sympy.cancel(left / right) if right != 0 else sympy.S.Zero
    return bool(right == 1 or (ratio.as_coeff_Mul()[0] == 1 and 1 in sympy.fraction(ratio)))


def _rules_out_one(condition: str) -> bool:
    names: dict[str, str] = {}
    text = re.sub(r"L\S*?\.size\(\)\[\d+\]", lambda size: names.setdefault(size[0], f"s{len(names)}"), condition)
    sides = text.split(" != ")
    is_plain = len(sides) == 2 and re.fullmatch(r"[s\d()*/+ -]*", "".join(sides))
    return bool(is_plain) and _only_against_one(*map(sympy.sympify, sides))


def conditions_on(sizes: Sequence[Any]) -> Iterator[torch.SymBool]:
    """What the trace so far has assumed of `sizes`, beyond that some are fixed, equal, or not 1."""
    environment = _shape_environment()
    known = {formula_of(size): size for size in sizes if isinstance(size, torch.SymInt)}
    for formula in dict.fromkeys(environment.replace(guard.expr) for guard in list(environment.guards)):
        if not formula.free_symbols or not formula.free_symbols <= known.keys():
            continue
        if isinstance(formula, sympy.Ne) and _only_against_one(*formula.args):
            continue
        condition = interp.sympy_interp(reference.PythonReferenceAnalysis, known, formula)
        if isinstance(condition, torch.SymBool):
            yield condition


def tidy(program: torch.export.ExportedProgram) -> None:
    """Drops what is unused, and the paths in stack traces. Spells out sums of sizes, which can't be saved.

    Also drops the conditions that a size is not 1. PyTorch makes those where it picks a memory layout or passes by a
    shortcut, and its general way is right for that size too. A model's own are checked in the graph.
    """
    program._guards_code = [text for text in program._guards_code if not _rules_out_one(text)]
    for module in program.graph_module.modules():
        graph: Any = module.graph
        for node in graph.find_nodes(op="call_function", target=torch.sym_sum):
            total, *terms = node.args if len(node.args) > 1 else node.args[0]
            for term in terms:
                values = [item.meta["val"] if isinstance(item, torch.fx.Node) else item for item in (total, term)]
                with graph.inserting_before(node):
                    total = graph.call_function(operator.add, (total, term))
                total.meta = {**node.meta, "val": values[0] + values[1]}
            node.replace_all_uses_with(total)
        graph.eliminate_dead_code()
        flags.spell_out(graph)
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)
        graph.owning_module.recompile()
