"""Whether a program's guards can tell two values of a float argument apart."""

from ..effects import written
from ..facts import is_elementwise
from ..graph import Block, Guard, Kind, Value, guards, uses
from ..program import Program


def assumes_floats(program: Program) -> bool:
    """False only if no guard rests on a float argument, other than through the data of a tensor."""
    reached = {value for value in program.inputs if value.kind is Kind.FLOAT}
    if _reaches_guard(program.forward, reached):
        return True
    pairs = zip(program.residuals, program.residual_params, strict=True)
    reached.update([param for value, param in pairs if value in reached])
    if reached.intersection(program.outputs):
        reached.update(program.grad_params)
    return _reaches_guard(program.backward, reached)


def _reaches_guard(block: Block, reached: set[Value]) -> bool:
    """Adds to `reached` each number, and each tensor's shape, that may depend on one in it."""
    for node in block.nodes:
        sources = reached.intersection(uses(node))
        if is_elementwise(node):
            sources = {value for value in sources if value.kind is Kind.TENSOR}
        if not sources:
            continue
        if (isinstance(node, Guard) and not node.mirrors_raise) or any(map(guards, node.blocks)):
            return True
        reached.update(node.results, written(node))
    return False
