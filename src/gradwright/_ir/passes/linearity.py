"""Decides whether a backward is a linear map of its incoming gradients.

This is read off the operators, since no numerical probe can tell: a clip at 1000 looks linear on any small example.
An operator that isn't in the tables below counts as nonlinear.
"""

import enum
from typing import Any

from ..._torch_private.operators import schema
from ..effects import written
from ..facts import asks_metadata, leaves_uninitialised, makes_zeros, name_of, shape_only_argument
from ..graph import Aten, Block, Guard, If, Kind, Loop, Node, Prim, Value, values_in
from ..program import Program
from .aliases import Aliases


class Degree(enum.Enum):
    ZERO = "zero"
    CONSTANT = "independent of the gradient"
    LINEAR = "linear in the gradient"
    # Constant in some elements, iterations or branches, and linear in others.
    MIXED = "mixed"


def _table(entries: dict[str, str]) -> dict[str, list[str]]:
    return {name: formals.split() for names, formals in entries.items() for name in names.split()}


# Linear in all of these arguments together, like a sum.
_ADDITIVE = _table(
    {
        """alias as_strided avg_pool1d avg_pool2d avg_pool3d broadcast_to chunk clone contiguous cumsum detach diag
        diag_embed diagonal expand expand_as fft_fft fft_ifft fft_irfft fft_rfft flatten flip gather index
        index_select mH mT matrix_H mean moveaxis movedim narrow neg negative numpy_T permute positive ravel repeat
        repeat_interleave reshape reshape_as roll rot90 select slice split split_with_sizes squeeze sum sum_to_size
        swapaxes swapdims t take take_along_dim tensor_split tile to trace transpose tril triu type_as unbind
        unflatten unfold unsqueeze view view_as conj resolve_conj im2col col2im pixel_shuffle pixel_unshuffle
        adaptive_avg_pool1d adaptive_avg_pool2d""": "self",
        "add sub subtract rsub where": "self other",
        "cat concat concatenate stack hstack vstack": "tensors",
        "masked_fill index_fill constant_pad_nd pad": "self value",
        "index_put": "self values",
        "index_add masked_scatter": "self source",
        "scatter scatter_add select_scatter slice_scatter": "self src value",
        "masked_select": "self",
        "lerp": "self end",
        "copy": "src",
        "fill": "value",
        "_softmax_backward_data _log_softmax_backward_data threshold_backward sigmoid_backward tanh_backward "
        "gelu_backward silu_backward convolution_backward": "grad_output",
        "linalg_solve linalg_solve_triangular linalg_lu_solve": "B",
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d": "input self",
        "cholesky_solve": "self",
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear": "bias",
        "addcmul addcdiv addmm baddbmm addmv": "self",
    }
)
# Linear in any one of these arguments, like a product. An operator in both tables adds its terms to its product.
_MULTIPLICATIVE = _table(
    {
        "mul multiply matmul outer inner kron tensordot linalg_cross cross": "self other",
        "div divide true_divide": "self",
        "mm bmm": "self mat2",
        "mv": "self vec",
        "dot": "self tensor",
        "ger": "self vec2",
        "einsum": "tensors",
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear": "input weight",
        "addcmul": "tensor1 tensor2",
        "addcdiv": "tensor1",
        "addmm": "mat1 mat2",
        "baddbmm": "batch1 batch2",
        "addmv": "mat vec",
    }
)
_FILLS = frozenset(("full", "full_like", "new_full", "scalar_tensor"))
_PASSED_ON = frozenset(("data", "get", "slice", "concat", "tensors"))


class Nonlinear(Exception):
    def __init__(self, node: Node | None) -> None:
        self.node = node


def _join(*degrees: Degree) -> Degree:
    """The degree of a sum, or of a choice."""
    found = set(degrees) - {Degree.ZERO}
    return Degree.ZERO if not found else found.pop() if len(found) == 1 else Degree.MIXED


class _Analysis:
    def __init__(self, block: Block) -> None:
        self.aliases = Aliases(block)
        self.degrees: dict[Value, Degree] = {}

    def each(self, arg: Any) -> list[Degree]:
        if isinstance(arg, tuple):
            return [degree for item in arg for degree in self.each(item)]
        if isinstance(arg, Value):
            return [self.degrees.get(arg, Degree.CONSTANT)]
        return [Degree.ZERO if arg is None or arg == 0 else Degree.CONSTANT]

    def of(self, arg: Any) -> Degree:
        return _join(*self.each(arg))

    def varies(self, arg: Any) -> bool:
        return any(degree in (Degree.LINEAR, Degree.MIXED) for degree in self.each(arg))

    def block(self, block: Block) -> list[Degree]:
        for node in block.nodes:
            if isinstance(node, If):
                self.branch(node)
            elif isinstance(node, Loop):
                self.loop(node)
            elif not isinstance(node, Guard):
                self.record(node, self.aten(node) if isinstance(node, Aten) else self.primitive(node))
        return [self.of(result) for result in block.results]

    def record(self, node: Node, degree: Degree) -> None:
        self.degrees.update(dict.fromkeys(node.results, degree))
        for target in written(node):
            for other, before in self.degrees.items():
                if self.aliases.overlap(other, [target]):
                    self.degrees[other] = _join(before, degree)
            self.degrees[target] = degree

    def merge(self, other: dict[Value, Degree]) -> None:
        for value, degree in other.items():
            self.degrees[value] = _join(degree, self.degrees.get(value, degree))

    def branch(self, node: If) -> None:
        before = dict(self.degrees)
        then = self.block(node.then)
        after, self.degrees = self.degrees, before
        orelse = self.block(node.orelse)
        self.merge(after)
        self.degrees.update(zip(node.results, map(_join, then, orelse), strict=True))

    def loop(self, node: Loop) -> None:
        self.degrees.update(zip(node.body.params, map(self.of, node.args), strict=True))
        while True:
            before = dict(self.degrees)
            self.merge(dict(zip(node.body.params, self.block(node.body), strict=True)))
            self.merge(before)
            if self.degrees == before:
                break
        self.degrees.update(zip(node.results, map(self.of, node.body.params), strict=True))

    def primitive(self, node: Node) -> Degree:
        assert isinstance(node, Prim)
        if node.name == "absent":
            return Degree.ZERO
        if node.name in _PASSED_ON:
            return self.of(node.args if node.name == "concat" else node.args[0])
        if node.name == "mask_fill_" and not self.varies(node.args[1]):
            return self.checked(node, _join(self.of(node.args[0]), self.of(node.args[2])))
        if not asks_metadata(node) and self.varies(node.args):
            raise Nonlinear(node)
        return Degree.CONSTANT

    def checked(self, node: Node, degree: Degree) -> Degree:
        if degree is Degree.MIXED:
            raise Nonlinear(node)
        return degree

    def aten(self, node: Aten) -> Degree:
        name, args = name_of(node), node.named
        if makes_zeros(node) or leaves_uninitialised(node):
            return Degree.ZERO
        if name in _FILLS:
            return self.of(args.get("fill_value", args.get("s")))
        if unread := shape_only_argument(node):
            del args[unread]
        terms = [formal for formal in _ADDITIVE.get(name, ()) if formal in args]
        factors = _MULTIPLICATIVE.get(name, [])
        if not self.varies(tuple(args.values())):
            all_zero = terms and not factors and all(self.of(args[formal]) is Degree.ZERO for formal in terms)
            return Degree.ZERO if all_zero else Degree.CONSTANT
        others = tuple(arg for formal, arg in args.items() if formal not in terms + factors)
        # Autograd has no derivative for `out=`, and none through integers.
        stays_real = all(v.dtype is None or v.dtype.is_floating_point for v in values_in([node.results, written(node)]))
        options = (args.get("rounding_mode"), args.get("reduce"), *(f.is_out for f in schema(node.op).formals))
        if self.varies(others) or not stays_real or any(options):
            raise Nonlinear(node)
        parts = [self.of(args[formal]) for formal in terms]
        if factors:
            varying = [d for formal in factors for d in self.each(args[formal]) if d in (Degree.LINEAR, Degree.MIXED)]
            in_a_list = any(v.kind is Kind.TENSORS for formal in factors for v in values_in(args[formal]))
            if len(varying) > 1 or in_a_list:
                raise Nonlinear(node)
            parts.append(varying[0] if varying else Degree.CONSTANT)
        return self.checked(node, _join(*parts))


def gradient_degrees(program: Program) -> list[Degree]:
    """The degree of each gradient that backward returns: ZERO or LINEAR. Raises `Nonlinear` otherwise."""
    analysis = _Analysis(program.backward)
    for param, differentiable in zip(program.grad_params, program.differentiable, strict=True):
        analysis.degrees[param] = Degree.LINEAR if differentiable else Degree.ZERO
    degrees = analysis.block(program.backward)
    if any(degree not in (Degree.ZERO, Degree.LINEAR) for degree in degrees):
        raise Nonlinear(None)
    return degrees
