"""Facts about operators and primitives that several passes need. `effects.py` has what a node writes or draws."""

import torch

from .._torch_private.operators import schema
from .graph import Aten, Depends, Node, Prim, Value, values_in
from .primitives import PRIMITIVES

# These are elementwise, though PyTorch doesn't tag them so.
_UNTAGGED_ELEMENTWISE = frozenset(
    """absolute arccos arcsin arctan clone contiguous divide elu full_like gelu greater greater_equal hardtanh heaviside
    leaky_relu less less_equal mask_fill masked_fill multiply negative not_equal ones_like rsub silu softplus
    special_expit subtract to type_as where zeros_like""".split()  # noqa: SIM905
)
_ZEROS = frozenset(("zeros", "zeros_like", "new_zeros", "zero"))
_UNINITIALISED = frozenset(("empty", "empty_like", "new_empty"))


def name_of(node: Node) -> str:
    """The name of an operator or primitive, without the underscore of an in-place form. Empty for any other node."""
    return node.name.removesuffix("_") if isinstance(node, Aten | Prim) else ""


def asks_shape_or_type(node: Node) -> bool:
    """Whether `node` only asks a tensor for its sizes, rank, dtype or device."""
    return isinstance(node, Prim) and PRIMITIVES[node.name].reads in (Depends.TYPES, Depends.SIZES)


def asks_metadata(node: Node) -> bool:
    """Whether `node` asks a question that no element of a tensor can change the answer to."""
    return asks_shape_or_type(node) or (isinstance(node, Prim) and node.name in ("length", "is_contiguous"))


def shape_only_argument(node: Aten) -> str | None:
    """The name of the argument of which `node` takes only the shape, dtype or device, if it has one."""
    name = name_of(node)
    if name.endswith("_like") or name.startswith("new_") or name in ("copy", "fill"):
        return "self"
    return "other" if name in ("expand_as", "reshape_as", "view_as", "type_as") else None


def data_read_by(node: Node) -> list[Value]:
    """The arguments of `node` of which it needs more than the shape and type."""
    if isinstance(node, Aten):
        unread = shape_only_argument(node)
        pairs = zip(schema(node.op).formals, node.args, strict=True)
        return list(values_in([arg for formal, arg in pairs if formal.name != unread]))
    return [] if asks_shape_or_type(node) else list(values_in(node.args))


def is_elementwise(node: Node) -> bool:
    """Whether each element of the result depends only on the matching elements of the operands."""
    is_tagged = isinstance(node, Aten) and torch.Tag.pointwise in node.op.tags
    return is_tagged or name_of(node) in _UNTAGGED_ELEMENTWISE


def makes_zeros(node: Node) -> bool:
    return name_of(node) in _ZEROS


def leaves_uninitialised(node: Node) -> bool:
    return name_of(node) in _UNINITIALISED


def runs_autograd(node: Node) -> bool:
    """Whether `node` switches gradients on, makes a leaf or takes a derivative."""
    return bool(node.grad_mode) or (isinstance(node, Aten | Prim) and node.name in ("gradients", "requires_grad_"))


def stops_gradient(node: Node) -> bool:
    """Whether `node` gives the same tensor without its history."""
    return name_of(node) in ("detach", "data")


def changes_view(node: Node) -> bool:
    """Whether `node` gives a tensor another shape, memory or history in place."""
    return isinstance(node, Aten) and (node.name == "set_data" or torch.Tag.inplace_view in node.op.tags)
