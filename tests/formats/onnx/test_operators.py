"""Each operator against eager, on awkward values and at sizes other than the example's."""

import math

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx_support import assert_like_eager, runner, translated
from packaging.version import Version

INF, NAN = math.inf, math.nan
FLOATS = [torch.float32, torch.float64]
AWKWARD = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, 3, -3, 0.1, -0.3, 0.999, 1e-3, 1e-9, -1e-9, 1e-30, 6, -7.25]
AWKWARD += [8, 11.5, 20, -20, 50, -50, 200, -200, 1000, 1e10, -1e10, 1e30, INF, -INF, NAN]
INTEGERS = [0, 1, -1, 2, -2, 3, -3, 7, -7, 100, 2**31, -(2**31) - 5, 2**32 + 1, 2**53 + 1, -(2**62) - 1]


LACKING_IN_1_23 = """
cos; tan; asin; acos; atan; digamma; torch.atan2(a, b); x.lgamma()
"""


@pytest.fixture(autouse=True)
def without_what_the_engine_lacks(request):
    """They are in the table at the end of docs/onnx.md."""
    case = request.node.name.partition("[")[2][:-1]
    if Version(onnxruntime.__version__) < Version("1.24") and case in table(LACKING_IN_1_23):
        pytest.skip("this ONNX Runtime lacks the float64 cosine")


def operator(name):
    return next(getattr(owner, name) for owner in (torch, F, torch.special) if hasattr(owner, name))


def table(text):
    """One expression on each line, or several apart by semicolons."""
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def function_of(parameters, expression):
    return eval(f"lambda {parameters}: ({expression})", {"torch": torch, "F": F, "INF": INF, "L": torch.linalg})


def check(function, example, *others, vjp=False, **tolerance):
    run = runner(translated(function, example, vjp))
    for inputs in (example, *others):
        assert_like_eager(run, function, *inputs, vjp=vjp, **tolerance)


UNARY = """
abs neg reciprocal sqrt rsqrt sign floor ceil round trunc frac square exp exp2 expm1 log log2 log10 log1p sin cos tan
asin acos atan sinh cosh tanh asinh acosh atanh sigmoid erf erfc erfinv lgamma digamma isnan isinf isfinite signbit
logical_not nan_to_num relu relu6 elu selu celu leaky_relu silu mish softplus softsign hardtanh hardswish hardsigmoid
hardshrink softshrink tanhshrink logsigmoid logit gelu ndtr entr
"""


@pytest.mark.parametrize("name", UNARY.split())
def test_functions_of_one_tensor(name):
    function = operator(name)
    values = [v for v in AWKWARD if name != "gelu" or abs(v) != INF]
    values = values[:-1] if name == "signbit" else values
    inputs = tuple(torch.tensor(values, dtype=dtype) for dtype in FLOATS)
    # Small results need their digits too, except where eager itself gets them by cancellation.
    tolerance = {} if name in ("gelu", "ndtr", "tanhshrink", "logit", "elu", "selu", "celu") else {"atol": 1e-37}
    check(lambda a, b: (function(a), function(b)), inputs, [x[:0] for x in inputs], **tolerance)


BINARY = """
a + b; a - b; a * b; a / b; a // b; a % b; torch.fmod(a, b); torch.div(a, b, rounding_mode="trunc"); a ** b
torch.maximum(a, b); torch.minimum(a, b); torch.fmax(a, b); torch.fmin(a, b); a < b; a <= b; a == b; a != b; a >= b
torch.logical_xor(a, b); torch.where(a > 0, a, b); a.clamp(min=b); a.clamp(b, b + 1); torch.add(a, b, alpha=2)
"""
ONLY_FLOATS = """
torch.atan2(a, b); torch.hypot(a, b); torch.copysign(a, b); torch.logaddexp(a, b); torch.xlogy(a, b)
torch.heaviside(a, b); torch.isclose(a, b); a ** 2; a ** 0.5; a ** -1; a ** 1.7; 2.5 ** a; a * 0.1; 0.3 / a; a > 0.1
a.clamp(-0.3, 0.1); a.round(decimals=1); a.masked_fill(b > 0, 0.1); a.bool(); a.half().to(a.dtype); a // 0.1
a.bfloat16().to(a.dtype); (a.half() * b.half()).float(); a.float().double()
"""
ONLY_INTEGERS = """
a & b; a | b; a ^ b; ~a; a << 3; a >> 2; a.abs(); a.sign(); a.clamp(-2, 2**31); a.relu(); a // -3; a % 3; a.int() // 2
a.to(torch.int8) * 3; a.to(torch.uint8) + 200; (a > 0) + (b > 0); (a > 0) * b; a * 0.5; (a > 0) & (b > 0); a.sum()
a.amax(); a.min(); a.cumsum(0); a.sort(stable=True); a.argmax(); torch.where(a > 0, a > b, a < b)
"""


def pairs(values, dtype):
    grid = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2)
    return grid[:, 0].clone(), grid[:, 1].clone()


@pytest.mark.parametrize("expression", table(BINARY) + table(ONLY_FLOATS))
def test_floats_in_pairs(expression):
    function = function_of("a, b", expression)
    # Eager's vectorised remainder is NaN where the quotient overflows, and its scalar one is not.
    values = [v for v in AWKWARD if v not in (1e-30, 1e30) or expression not in ("a % b", "torch.fmod(a, b)")]
    values = values[:-1] if "copysign" in expression else values
    check(lambda a, b, c, d: (function(a, b), function(c, d)), (*pairs(values, FLOATS[0]), *pairs(values, FLOATS[1])))


@pytest.mark.parametrize("expression", table(BINARY) + table(ONLY_INTEGERS))
def test_integers_in_pairs(expression):
    a, b = pairs(INTEGERS, torch.int64)
    check(function_of("a, b", expression), (a[b != 0], b[b != 0]))


def rows(dtype):
    values = [[1, 3, 3, -2, 1], [NAN, 1, NAN, 5, INF], [2, INF, NAN, 0, 1], [-INF] * 5, [0, INF, 2, -INF, INF]]
    return torch.tensor([*values, [0, -INF, 4, 0, 4], [0] * 5], dtype=dtype)


REDUCTIONS = """
x.sum(); x.sum(1); x.mean(0); x.mean((0, 1), True); x.prod(1); x.any(1); x.all(0); x.all(); x.cumsum(1); x.cumprod(1)
x.logsumexp(1); x.softmax(1); x.log_softmax(-1); x.norm(dim=1); x.norm(1, 0); x.nansum(1); x.sort(1, True)
x.sort(dim=0, stable=True); x.argsort(-1); x.cummax(1); x.cummin(0); x.flip(0, 1); x.roll(2, 1); x.roll(-3); x.triu(1)
x.tril(); x.diagonal(1); x.t().reshape(-1); x.repeat(2, 1, 3); x[x > 0]; x.nonzero(); x.masked_select(x < 2); x[:, ::2]
torch.cat([x, x.float()], 1); F.pad(x, (1, 2, 0, 1), value=0.1); x.count_nonzero(1); x @ x.t(); x.logcumsumexp(1)
torch.diag_embed(x); x.index_put((x > 1,), x.new_tensor(0.1)); x.masked_scatter(x > 1, x.flip(1)); x.diff(dim=1)
"""
NOT_EMPTY = """
x.max(); x.amax(1); x.amin(0); x.max(1); x.min(0, True); x.argmax(1); x.argmin(); x.aminmax(dim=1); x.median(1)
x.topk(1).values; x.kthvalue(1).values; x.norm(INF, 1); F.normalize(x); x[-1]; x.unfold(1, 1, 2); x.trace()
F.max_pool1d(x, 3, 2, 1, return_indices=True); F.max_pool2d(x[None], 2, 1, 1); F.avg_pool1d(x, 2, 1, 1)
F.max_pool2d(x[None], 2, 2, 1, ceil_mode=True, return_indices=True); F.adaptive_avg_pool1d(x, 3); x.var(1, correction=0)
torch.zeros_like(x).scatter_reduce(1, torch.zeros_like(x).long(), x, "amax", include_self=False)
torch.bucketize(x, x.new_tensor([0, 1, 1, 3])); torch.searchsorted(x.new_tensor([0, 1, 1, 3]), x, right=True)
"""


@pytest.mark.parametrize("expression", table(REDUCTIONS) + table(NOT_EMPTY))
def test_ties_nans_and_sizes(expression):
    function, (single, double) = function_of("x", expression), map(rows, FLOATS)
    cuts = [(slice(1), slice(None)), (slice(None), slice(1)), (slice(2, 5), slice(1, 4))]
    cuts += [(slice(0), slice(None)), (slice(None), slice(0))] * (expression in table(REDUCTIONS))
    cuts = [cut for cut in cuts if "diff" not in expression or cut[1] != slice(0)]
    others = [(single[cut].contiguous(), double[cut].contiguous()) for cut in cuts]
    check(lambda a, b: (function(a), function(b)), (single, double), *others)


# `x` is an image of four channels, `w` has the shape (6, 2, 3, 2), and `i` holds indices below 4.
LAYERS = """
F.conv2d(x, w, w[:, 0, 0, 0], (2, 3), (1, 2), (2, 1), 2); F.conv2d(x[:, :2], w, padding=1)
F.conv_transpose2d(x, w[:4], None, (2, 3), (1, 0), (1, 2), 2); F.conv1d(x[:, :, 0], w[..., 0], stride=2, groups=2)
F.conv3d(x[:, :2, None], w[:, :, None], stride=2, padding=1); F.max_pool2d(x, 2)
F.max_pool2d(x, 3, 2, 1, ceil_mode=True); F.max_pool2d(x, 2, 1, dilation=2); F.avg_pool2d(x, 2)
F.avg_pool2d(x, 3, 2, 1, True, False); F.avg_pool2d(x, 3, 2, 1, True); F.adaptive_avg_pool2d(x, (3, 2))
F.adaptive_avg_pool2d(x, 1); F.adaptive_max_pool2d(x, (3, 2)); F.unfold(x, 2, 1, 1, 2); F.interpolate(x, scale_factor=2)
F.interpolate(x, (5, 11)); F.interpolate(x, scale_factor=1.5, mode="bilinear")
F.interpolate(x, (5, 11), mode="bilinear", align_corners=True); F.interpolate(x, (9, 4), mode="bicubic")
F.interpolate(x, (5, 11), mode="nearest-exact"); F.pad(x, (1, 2, 2, 0), "reflect"); F.pad(x, (1, 2, 2, 0), "replicate")
F.pad(x, (1, -2, 2, 0)); F.pad(x[0], (1, 2), "circular"); F.pixel_shuffle(x, 2); F.glu(x, 1); F.prelu(x, w[0, 0, 0, :1])
F.layer_norm(x.movedim(1, -1), [4], w[:4, 0, 0, 0], w[:4, 1, 0, 0]); F.group_norm(x, 2, w[:4, 0, 0, 0], w[:4, 1, 0, 0])
F.batch_norm(x, None, None, w[:4, 0, 0, 0], w[:4, 1, 0, 0], True); F.instance_norm(x); F.rms_norm(x.movedim(1, -1), [4])
F.batch_norm(x, w[:4, 0, 0, 0].detach(), w[:4, 1, 0, 0].detach().exp(), w[:4, 0, 1, 0]); x.softmax(1); x.log_softmax(-1)
F.gelu(x); F.gelu(x, approximate="tanh"); F.silu(x); F.mish(x); F.elu(x); F.softplus(x); F.logsigmoid(x); F.hardswish(x)
F.leaky_relu(x); F.hardtanh(x); x.relu(); x.tanh(); x.sigmoid(); x * (1.702 * x).sigmoid(); x.lgamma(); x.erf(); x.abs()
x[:, i]; x[0, i, :, i]; x[:, i, i]; x[:, :, i[:, None], i]; x.index_select(1, i); x.index_add(1, i, x[:, i] ** 2)
x[x > 0]; x.gather(1, i[None, :, None, None]); x.scatter_add(1, x[:, i].argsort(0), x[:, i]); x.index_fill(1, i, 0.1)
x[..., 1:-1:2]; F.embedding(i, w.flatten(1), padding_idx=1); x[0, :, 0, 0].index_put((i,), w[0, 0, 0, 0], True)
x.unfold(3, 3, 2); F.one_hot(i, 4) * x.sum(); torch.bincount(i) * x.sum(); x[:, :3].repeat_interleave(2, 1)
x.split([1, 3], 1); x.unbind(1); x.sort(-1).values; x.topk(2).values; x.cumsum(2); x.amax((2, 3)); x.max(1).values
x.std(1); torch.var_mean(x, (0, 2)); x.norm(dim=1); x.logsumexp(1); x.diagonal(1, 2, 3); x.roll(1, 2); x.tril()
x.prod(1); x.cumprod(1); x.median(); x.clamp(-0.3, 0.1); (x @ x.mT) * 0.1; (x * 0.1) @ x.mT / 3
torch.einsum("bchw,ocij->bohw", x[:, :2], w); F.linear(x.movedim(1, -1), w.view(-1, 4))
F.scaled_dot_product_attention(x, x, x, is_causal=True); F.cross_entropy(x[0, :, 0, :1].t().expand(len(i), 4), i)
F.mse_loss(x, x.flip(0)); F.smooth_l1_loss(x, x.flip(1)); F.binary_cross_entropy_with_logits(x, x.flip(1).sigmoid())
F.cosine_similarity(x, x.flip(1)); torch.cdist(x[0, 0], x[0, 1]); L.cross(x[:, :3], x[:, 1:], dim=1)
x.lerp(x.flip(1), 0.3)
"""


def layer_inputs(dtype, *sizes):
    generator = torch.Generator().manual_seed(sum(sizes))
    x, w = (torch.randn(s, generator=generator, dtype=dtype).requires_grad_() for s in (sizes, (6, 2, 3, 2)))
    return x, w, torch.tensor([3, 1, 0, 1, 3])


@pytest.mark.parametrize("expression", table(LAYERS))
def test_layers_and_their_gradients(expression):
    # Float32 has operators of its own only in these.
    for dtype in FLOATS if "conv" in expression or "max_pool" in expression else FLOATS[1:]:
        function = function_of("x, w, i", expression)
        inputs = [layer_inputs(dtype, *sizes) for sizes in ((3, 4, 7, 9), (2, 4, 10, 8), (1, 4, 6, 6))]
        check(function, *inputs, vjp=True)


# `a` is a batch of matrices, `p` one of positive definite ones, and `b` has two columns.
MATRICES = """
L.solve(a, b); L.solve(a[0], b[0, :, 0]); L.solve(a, b.mT, left=False); L.inv(a); L.det(a); L.slogdet(a); L.cholesky(p)
L.cholesky(p, upper=True); torch.cholesky_solve(b, L.cholesky(p)); torch.logdet(p); L.matrix_power(a, 3)
L.solve_triangular(p, b, upper=True); L.solve_triangular(p, b.mT, upper=False, left=False, unitriangular=True)
"""


@pytest.mark.parametrize("expression", table(MATRICES))
def test_linear_algebra_and_its_gradients(expression):
    def inputs(batch, size):
        generator = torch.Generator().manual_seed(size)
        a, b = (torch.randn(batch, size, n, generator=generator, dtype=torch.float64) for n in (size, 2))
        return tuple(x.requires_grad_() for x in (a, a @ a.mT + torch.eye(size), b))

    check(function_of("a, p, b", expression), inputs(3, 4), inputs(2, 6), vjp=True, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: torch.nn.LSTM(4, 3, batch_first=True),
        lambda: torch.nn.GRU(4, 3, bidirectional=True),
        lambda: torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ],
)
def test_modules(layer):
    check(layer().eval(), (torch.randn(2, 5, 4),), (torch.randn(3, 7, 4),))


@pytest.mark.parametrize(("real", "whole"), [(torch.float32, torch.int32), (torch.float16, torch.int16)])
def test_the_parts_of_a_float(real, whole):
    limits = torch.finfo(real)
    x = torch.tensor([*AWKWARD[:-1], limits.max, limits.tiny, limits.tiny / 8, 2 - limits.eps], dtype=real)

    def parts(x, bits):
        return x.view(whole), bits.view(real), (bits & -64).view(real), *x.frexp(), *x.double().frexp()

    check(parts, (x, x.view(whole).clone()), rtol=0, atol=0)


def test_an_operator_that_pytorch_computes_by_writing_through_views():
    check(lambda x: F.pad(x, (1, 2, 2, 0), "circular"), (torch.randn(2, 3, 4, 5),), (torch.randn(3, 2, 6, 4),))


def test_an_operator_from_the_table_of_onnxscript():
    check(lambda x: x.histc(4, -1, 2), (torch.randn(2, 3),), (rows(torch.float32),))
