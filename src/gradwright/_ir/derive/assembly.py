"""What the units of straight-line code and of loops have in common."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..._findings.finding import Location
from ..builder import substituted
from ..graph import Aten, Block, Kind, Node, Value
from ..typed.builder import Dims, Typed, Untyped, is_tensor
from ..typed.nodes import Inlined
from ..units import MAX_OPERANDS, Derivative, Unit
from .residuals import free_in


@dataclass(frozen=True)
class Setting:
    """What is known about the code around a unit."""

    typed: Typed
    dims: ChainMap[Value, Dims]
    # The tensors that need a gradient.
    active: Collection[Value]
    # Whether nothing can overwrite a tensor before backward, and whether the user can get at it.
    is_private: Callable[[Value], bool]
    is_exposed: Callable[[Value], bool]

    def builder(self, where: Location) -> Typed:
        return self.typed.unchecked(self.dims, where)


def without_autograd(nodes: Iterable[Node], renamed: dict[Value, Any]) -> list[Node]:
    """`nodes` for a run with gradients off. `renamed` is applied to them, and gains the results that are left out."""
    kept = []
    for node in nodes:
        args = substituted(node.args, renamed)
        if isinstance(node, Aten) and node.name in ("detach", "alias"):
            renamed[node.results[0]] = args[0]
        else:
            kept.append(replace(node, args=args, grad_mode=None))
    return kept


def with_calls(nodes: Iterable[Node]) -> list[Node]:
    return [node.as_call() if isinstance(node, Inlined) else node for node in nodes]


def tokens(count: int) -> list[Value]:
    return [Value(Kind.TENSOR, name="token") for _ in range(count)]


@dataclass(frozen=True)
class Draft:
    """One output's backward, before the residuals of all are known."""

    nodes: list[Node]
    grad: Value
    grads: dict[Value, Value]
    follows: frozenset[int] = frozenset()
    spends: frozenset[int] = frozenset()


def assembled(
    setting: Setting,
    source: Sequence[Node],
    plain: Block,
    forward: Block,
    residuals: list[Value],
    drafts: Sequence[Draft | None],
    held: Collection[Value],
) -> Unit:
    """`source` are the nodes that the unit stands for, and `residuals` are backward's names for those of `forward`.

    The blocks have no inputs among their parameters yet. They are whatever the blocks read.
    """
    passed = [
        value
        for draft in filter(None, drafts)
        for value in free_in(draft.nodes, draft.grads.values())
        if not is_tensor(value)
    ]
    passed = list(dict.fromkeys(passed))
    read = [*free_in(plain.nodes, plain.results), *free_in(forward.nodes, forward.results), *passed]
    inputs = [value for value in dict.fromkeys(read) if value not in plain.params]
    if max(len(inputs), len(drafts)) > MAX_OPERANDS:
        raise Untyped("it has too many inputs")

    def derivative(draft: Draft) -> Derivative:
        block = Block([*residuals, *passed, draft.grad], draft.nodes, [draft.grads.get(value) for value in inputs])
        return Derivative(block, draft.follows, draft.spends)

    calls = [node for node in source if isinstance(node, Inlined)]
    return Unit(
        "Fused" + (calls[-1].programs[0].name if calls else ""),
        source[-1].location,
        Block([*inputs, *plain.params], plain.nodes, plain.results),
        Block(inputs, forward.nodes, [*forward.results, *passed]),
        tuple(derivative(draft) if draft else None for draft in drafts),
        frozenset(index for index, value in enumerate(inputs) if value in setting.active),
        frozenset(index for index, value in enumerate(inputs) if value in held or not is_tensor(value)),
        setting.typed.device,
    )
