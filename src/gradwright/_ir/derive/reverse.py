"""Takes gradients backwards through typed nodes: by an operator's rule, and by a Function's own backward."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from ..builder import substituted
from ..graph import Node, Value
from ..typed.builder import Typed, Untyped, is_tensor
from ..typed.nodes import Inlined, Known
from ..typed.operators import apply, aten
from ..typed.tracing import traced, untraced


def flows(node: Node, active: Collection[Value]) -> list[Value]:
    """The arguments that get a gradient when the result of `node` has one."""
    if isinstance(node, Inlined):
        return [arg for arg, grad in zip(node.args, node.backward.results, strict=False) if grad is not None]
    has_rule = isinstance(node, Known) and node.rule is not None
    return [arg for arg in node.args if is_tensor(arg) and arg in active] if has_rule else []


def reached(nodes: Sequence[Node], seeds: Iterable[Value], active: Collection[Value]) -> set[Value]:
    """The values that get a gradient when `seeds` have one."""
    found = set(seeds)
    for node in reversed(nodes):
        if node.results[0] in found:
            found.update(flows(node, active))
    return found


def saved_by(node: Node) -> list[Value]:
    """What eager saves for the backward of `node`."""
    if isinstance(node, Inlined):
        return node.saved
    assert isinstance(node, Known) and node.rule is not None
    named = {**node.named, "result": node.results[0]}
    return [named[name] for name in sorted(node.rule.saved)]


def is_spent(node: Node) -> bool:
    """Whether eager refuses to go backwards through `node` twice."""
    return (
        bool(node.saved)
        if isinstance(node, Inlined)
        else isinstance(node, Known) and bool(node.rule and node.rule.is_spent)
    )


def opened(nodes: Iterable[Node]) -> list[Node]:
    """`nodes`, with each Function's forward in the place of its call."""
    return [each for node in nodes for each in (node.forward if isinstance(node, Inlined) else [node])]


def summed_to(typed: Typed, grad: Value, value: Value) -> Value:
    """`grad` in the shape and dtype of `value`, as autograd makes it."""
    dims, own = typed.shape(value), typed.shape(grad)
    padded = (1,) * (len(own) - len(dims)) + dims
    if len(own) < len(dims) or any(
        dim != 1 and typed.hint(dim) != typed.hint(size) for dim, size in zip(padded, own, strict=True)
    ):
        raise Untyped("a gradient has the wrong shape")
    if own and not dims:
        grad = apply(typed, aten.sum.default, grad)
    else:
        axes = tuple(axis for axis, size in enumerate(own) if padded[axis] == 1 and size != 1)
        grad = apply(typed, aten.sum.dim_IntList, grad, axes, True) if axes else grad
        grad = apply(typed, aten.view.default, grad, dims) if len(own) > len(dims) else grad
    return apply(typed, aten.to.dtype, grad, value.dtype)


def added(typed: Typed, total: Value | None, term: Value) -> Value:
    return term if total is None else apply(typed, aten.add.Tensor, total, term)


def pulled_back(
    typed: Typed, node: Node, grad: Value, active: Collection[Value], renamed: dict[Value, Value]
) -> list[tuple[Value, Value]]:
    """Pairs of an argument of `node` and a term of its gradient. Each value of forward is read through `renamed`."""
    typed.where = node.location
    if isinstance(node, Inlined):
        inner: dict[Value, Any] = {**renamed, node.backward.params[0]: grad}
        for each in node.backward.nodes:
            assert isinstance(each, Known)
            typed.where = each.location
            inner[each.results[0]] = apply(typed, each.op, *substituted(each.args, inner))
        terms = substituted(node.backward.results, inner)
        return [(arg, term) for arg, term in zip(node.args, terms, strict=False) if term is not None]
    assert isinstance(node, Known) and node.rule is not None
    named = {**node.named, "result": node.results[0]}
    given = {name: traced(typed, substituted(arg, renamed)) for name, arg in named.items()}
    found = node.rule.function(grad=traced(typed, grad), **given)
    return [(arg, untraced(found[name])) for name, arg in node.named.items() if is_tensor(arg) and arg in active]


def reverse(
    typed: Typed,
    nodes: Sequence[Node],
    grads: dict[Value, Value],
    active: Collection[Value],
    renamed: dict[Value, Value],
    filtered: Callable[[Node, Value, Value], Value | None] = lambda node, value, term: term,
) -> None:
    """Adds to `grads` the gradient of each value of `nodes` that it leads to.

    `filtered` sees each term that a node gives to a value, and returns what is to be added, if anything.
    """
    for node in reversed(nodes):
        if node.results[0] in grads:
            for value, term in pulled_back(typed, node, grads[node.results[0]], active, renamed):
                if (kept := filtered(node, value, term)) is not None:
                    grads[value] = added(typed, grads.get(value), summed_to(typed, kept, value))
