"""The nodes that can raise, and the marks that keep their errors from getting lost."""

from dataclasses import dataclass

import torch

from .._findings.finding import Location
from .graph import GUARD_PREFIX, Aten, Depends, Guard, Node, Prim, Value, values_in
from .primitives import DIVISIONS, PARTIAL_MATH, WHOLE

# Operators whose names start like these raise on some values of their tensors.
_CHECKING = tuple(
    """index gather scatter take put embedding one_hot masked_scatter bincount repeat_interleave nll_loss cross_entropy
    binary_cross_entropy ctc_loss multi_margin_loss multinomial bernoulli poisson quantile nanquantile histc histogram
    max_unpool cholesky inverse pinverse svd matrix_power linalg_cholesky linalg_inv linalg_solve linalg_lu_factor
    linalg_ldl_factor linalg_tensor linalg_eig linalg_svd linalg_pinv linalg_lstsq linalg_matrix_power
    linalg_matrix_rank linalg_cond""".split()  # noqa: SIM905
)
_DIVIDING = ("floor_divide", "remainder", "fmod", "div", "divide")


class Mirror(Guard):
    """Raises where an operation on numbers does in Python. It is part of that operation, and no use of its result."""


class Anchor(Guard):
    """Always holds. It keeps an operation that may raise, and that nothing else reads, from being removed.

    TorchScript's compiler would lose such an operation in the user's own source.
    """


@dataclass(frozen=True)
class Protected(Location):
    """The line of a node whose errors eager would handle. The recording has no handler, and assumes it isn't needed."""

    assumption: str = ""

    @property
    def failure(self) -> str:
        return GUARD_PREFIX + self.assumption


def divides_integers(node: Aten) -> bool:
    if node.name.removesuffix("_") not in _DIVIDING or node.named.get("rounding_mode", "floor") is None:
        return False
    is_true_division = node.name.startswith("div") and "rounding_mode" not in node.named
    dtypes = [value.dtype for value in values_in(node.args[:2]) if value.dtype is not None]
    is_whole = not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return is_whole and not is_true_division and isinstance(node.args[1], Value)


def checks_values(node: Node) -> bool:
    """Whether `node` raises on some values, for sizes and dtypes on which it otherwise works."""
    if isinstance(node, Prim):
        if node.name in DIVISIONS:
            return isinstance(node.args[1], Value)
        is_free = any(value.depends in (Depends.SCALARS, Depends.DATA) for value in values_in(node.args))
        return is_free and (node.name in WHOLE or node.name in PARTIAL_MATH)
    if not isinstance(node, Aten):
        return False
    if node.name in ("index", "index_put"):
        return any(index.dtype is not torch.bool for index in values_in(node.args[1]))
    if node.name.endswith("_ex"):
        return node.named.get("check_errors") is not False
    if node.name == "repeat_interleave":
        return getattr(node.named["repeats"], "dtype", None) is not None
    return node.name.startswith(_CHECKING) or divides_integers(node)
