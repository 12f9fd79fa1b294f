"""The chain rule over expressions.

The derivatives of elementwise operators are the compiler's own, from `_ir/derive/rules.py`. Those that it writes for
one shape are written here again for any, and so are those that it leaves to autograd.
"""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ..._ir.derive.rules import RULES
from ..._ir.typed.builder import Untyped
from .expressions import Expression, NotDerived
from .spelling import Step

T = Any
Grads = dict[str, T]
# Arithmetic, and the commonest functions.
_ELEMENTWISE = re.compile(r"[-+*/ ().\d{}e]+|\{\}\.(abs|exp|log|sqrt|square|sin|cos|tanh|sigmoid|relu)\(\)")


def _of_its_shape(tensor: T) -> T:
    """The plainest tensor with that shape, so that nothing is computed only to be measured."""
    while not tensor.is_users:
        operands = [each for each in tensor.operands if _is_tensor(each)]
        if (
            len(operands) != 1
            or operands[0].value.shape != tensor.value.shape
            or not _ELEMENTWISE.fullmatch(tensor.template)
        ):
            break
        tensor = operands[0]
    return tensor


def _with_dims(reduced: T, self: T, dim: Any = None, keepdim: bool = False) -> T:
    """The result of a reduction, or its gradient, so that it broadcasts against the input."""
    dims = dim if isinstance(dim, tuple) else () if dim is None else (dim,)
    if keepdim or len(dims) in (0, self.value.dim()):
        return reduced
    if len(dims) > 1:
        dims = tuple(sorted(each % self.value.dim() for each in dims))
    for each in dims:
        reduced = reduced.unsqueeze(each)
    return reduced


def _sum(grad: T, self: T, dim: Any = None, keepdim: bool = False, **others: Any) -> Grads:
    return {"self": _with_dims(grad, self, dim, keepdim).expand_as(_of_its_shape(self))}


def _mean(grad: T, self: T, dim: Any = None, keepdim: bool = False, **others: Any) -> Grads:
    sizes = [self.table.make("{}.shape[{}]", _of_its_shape(self), each) for each in dim or ()] or [
        _of_its_shape(self).numel()
    ]
    return {"self": (_with_dims(grad, self, dim, keepdim) / math.prod(sizes)).expand_as(_of_its_shape(self))}


def _logsumexp(grad: T, self: T, result: T, dim: Any, keepdim: bool) -> Grads:
    return {"self": _with_dims(grad, self, dim, keepdim) * (self - _with_dims(result, self, dim, keepdim)).exp()}


def _norm(grad: T, self: T, result: T, dim: Any = None, keepdim: bool = False, **named: Any) -> Grads:
    if named.get("ord", named.get("p")) not in (2, None):
        raise Untyped("another norm")
    return {"self": self * _with_dims(grad / result, self, dim, keepdim)}


def _product(grad: T, self: T, **named: Any) -> Grads:
    key = "other" if "other" in named else "mat2"
    if min(self.value.dim(), named[key].value.dim()) < 2:
        raise Untyped("a vector")
    return {"self": grad @ _transposed(named[key]), key: _transposed(self) @ grad}


def _transposed(matrix: T) -> T:
    undone = matrix.template in ("{}.t()", "{}.mT", "{}.transpose((-1), (-2))", "{}.transpose((-2), (-1))")
    return matrix.operands[0] if undone else matrix.mT


def _linear(grad: T, input: T, weight: T, **others: Any) -> Grads:
    rows = [each if each.value.dim() == 2 else each.flatten(0, -2) for each in (grad, input)]
    return {"input": grad @ weight, "weight": rows[0].mT @ rows[1], "bias": grad}


def _pow(grad: T, self: T, exponent: T, result: T) -> Grads:
    logarithm = self.log() if _is_tensor(self) else result.table.make("math.log({})", self)
    return {"self": grad * (exponent * self ** (exponent - 1)), "exponent": grad * result * logarithm}


def _reshaped(grad: T, self: T, **others: Any) -> Grads:
    return {"self": grad.reshape_as(_of_its_shape(self))}


def _same(grad: T, **others: Any) -> Grads:
    return {"self": grad}


_OWN: dict[str, Callable[..., Grads]] = {
    "sum": _sum,
    "mean": _mean,
    "logsumexp": _logsumexp,
    "linear": _linear,
    "pow": _pow,
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    **dict.fromkeys(("mm", "bmm", "matmul"), _product),
    **dict.fromkeys(("view", "reshape", "flatten", "squeeze", "unsqueeze", "view_as", "reshape_as"), _reshaped),
    **dict.fromkeys(("expand", "expand_as", "to", "type_as"), _same),
    "t": lambda grad, **others: {"self": grad.t()},
    "mT": lambda grad, **others: {"self": grad.mT},
    "transpose": lambda grad, dim0, dim1, **others: {"self": grad.transpose(dim0, dim1)},
    "flip": lambda grad, dims, **others: {"self": grad.flip(dims)},
    "cumsum": lambda grad, dim, **others: {"self": grad.flip(dim).cumsum(dim).flip(dim)},
    "softmax": lambda grad, result, dim, **others: {"self": result * (grad - (grad * result).sum(dim, keepdim=True))},
    "log_softmax": lambda grad, result, dim, **others: {"self": grad - result.exp() * grad.sum(dim, keepdim=True)},
    "softplus": lambda grad, self, beta, **others: {"self": grad * (beta * self).sigmoid()},
    "sinh": lambda grad, self, **others: {"self": grad * self.cosh()},
    "cosh": lambda grad, self, **others: {"self": grad * self.sinh()},
    "relu": lambda grad, self, **others: {"self": grad * (self > 0)},
}
# The compiler's rules for these count the dimensions of the example.
_FOR_ONE_SHAPE = ("amax", "amin")
# These have no slope.
_FLAT = ("round", "floor", "ceil", "trunc", "sign", "sgn")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Expression) and isinstance(value.value, torch.Tensor)


def _by_autograd(step: Step, grad: Expression, active: Collection[Expression]) -> list[tuple[Expression, T]]:
    """One line that asks PyTorch, for an operator with no rule."""
    result, terms = step.result, []
    for operand in dict.fromkeys(each for each in result.operands if each in active):
        others = [each for each in result.operands if each is not operand]
        body = result.template.format(*("v" if each is operand else "{}" for each in result.operands))
        terms.append(
            (operand, result.table.make(f"torch.func.vjp(lambda v: {body}, {{}})[1]({{}})[0]", *others, operand, grad))
        )
    return terms


def _terms(step: Step, grad: Expression, active: Collection[Expression]) -> list[tuple[Expression, T]]:
    rule = _OWN.get(step.name) or (None if step.name in _FOR_ONE_SHAPE else next(iter(RULES.get(step.name, ())), None))
    try:
        found = rule(grad=grad, result=step.result, **step.named) if rule else None
    except (Untyped, TypeError, ValueError):
        found = None
    if found is None:
        return _by_autograd(step, grad, active)
    return [
        (arg, found[name]) for name, arg in step.named.items() if _is_tensor(arg) and arg in active and name in found
    ]


def _operands(step: Step) -> list[Expression]:
    groups = (arg if isinstance(arg, tuple) else (arg,) for arg in step.named.values())
    return [item for group in groups for item in group if isinstance(item, Expression)]


def _summed_to(term: T, target: Expression, may_broadcast: bool) -> Expression:
    shape, own = target.value.shape, term.value.shape
    # A size of 1 may be broadcast in another call.
    if shape == own and not (may_broadcast and 1 in shape):
        return term  # type: ignore[no-any-return]
    return term.sum() if not shape else term.sum_to_size(_of_its_shape(target).shape)  # type: ignore[no-any-return]


def gradients(
    steps: Sequence[Step], seeds: Sequence[tuple[Expression, Expression]], inputs: Collection[Expression]
) -> dict[Expression, Expression]:
    """The gradient of each value between `inputs` and the outputs. `seeds` pair the outputs with theirs."""
    active, flowing = set(inputs), []
    for step in steps:
        is_flat = step.name in _FLAT or step.name.endswith("_like") or step.name.startswith("new_")
        # Forward may compute one thing twice.
        if is_flat or active.isdisjoint(_operands(step)) or step.result in active:
            continue
        if not _is_tensor(step.result):
            raise NotDerived
        if step.result.value.is_floating_point():
            active.add(step.result)
            flowing.append(step)
    grads: dict[Expression, T] = {}

    def add(terms: Sequence[tuple[Expression, T]], may_broadcast: bool = False) -> None:
        for target, term in terms:
            summed = _summed_to(term, target, may_broadcast)
            grads[target] = grads[target] + summed if target in grads else summed

    add(seeds)
    for step in reversed(flowing):
        if step.result in grads:
            add(_terms(step, grads[step.result], active), sum(map(_is_tensor, _operands(step))) > 1)
    return grads
