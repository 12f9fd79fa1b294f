"""Where ONNX's operators and eager's kernels part: bad indices, integers, size-dependent shortcuts, inf and NaN."""

import math

import pytest
import torch
import torch.nn.functional as F
from onnx_support import assert_like_eager, eager, runner, translated

from gradwright._ir.graph import GUARD_PREFIX

INF, NAN = math.inf, math.nan


def table(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def function_of(parameters, expression):
    return eval(f"lambda {parameters}: ({expression})", {"torch": torch, "F": F, "L": torch.linalg})


def randn(*sizes, dtype=torch.float32):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(sum(sizes)), dtype=dtype)


def assert_both_raise(run, function, *inputs):
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        function(*inputs)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(*inputs)


def assert_guarded(run, *inputs):
    with pytest.raises(Exception, match=GUARD_PREFIX):
        run(*inputs)


# `x` has the shape (4, 4), and `i` has four indices.
WRAPPING = "x[i]; x[i, i]; x[0].take(i); x.index_fill(0, i, 2); x.index_put((i,), x[0]); x[0].put(i, x[1], True)"
NOT_WRAPPING = """
F.embedding(i, x); x.index_select(1, i); x.gather(1, i[:, None]); x.scatter(1, i[:, None], 2); x.index_add(0, i, x)
x.scatter_add(1, i[:, None], x); x.scatter_reduce(1, i[:, None], x, "amax"); x.index_copy(0, i, x); F.one_hot(i, 4)
F.cross_entropy(x, i); F.nll_loss(x[None], i[None]); F.multi_margin_loss(x, i)
F.max_unpool1d(x[:1], i[None], 1); F.max_unpool3d(x[None, :1, None], i[None, None, None], 1)
torch.searchsorted(x[0], x[1], sorter=i)
"""


@pytest.mark.parametrize("expression", table(WRAPPING) + table(NOT_WRAPPING))
def test_an_index_wraps_only_where_it_does_in_eager(expression):
    function, x = function_of("x, i", expression), randn(4, 4)
    run = runner(translated(function, (x, torch.tensor([2, 0, 3, 1]))))
    assert_like_eager(run, function, x, torch.tensor([1, 3, 0, 2]))
    for index in (-5, 4):
        assert_both_raise(run, function, x, torch.tensor([1, index, 0, 2]))
    (assert_like_eager if expression in WRAPPING else assert_both_raise)(run, function, x, torch.tensor([1, -1, 0, 2]))


@pytest.mark.parametrize(
    ("expression", "good", "bad"),
    [
        ("torch.bincount(a)", [1, 2], [-1, 2]),
        ("torch.repeat_interleave(a)", [1, 2], [-1, 2]),
        ("F.binary_cross_entropy(a, a.flip(0))", [0.0, 0.5], [1.5, 0.5]),
        ("torch.cholesky_inverse(a)", [[1.0, 0], [2, 3]], [[1.0, 0], [2, 0]]),
        ("F.multilabel_margin_loss(a.float(), a)", [1, -1, 0], [1, -1, -2]),
        ("7 // a", [1, -2], [1, 0]),
        ("7 % a", [1, -2], [1, 0]),
        ("a.fmod(a)", [1, -2], [1, 0]),
        ("a.div(a, rounding_mode='trunc')", [1, -2], [1, 0]),
        ("a[a[0]]", [-2, 0], [-3, 0]),
    ],
)
def test_values_that_eager_rejects(expression, good, bad):
    function, good = function_of("a", expression), torch.tensor(good)
    run = runner(translated(function, (good,)))
    assert_like_eager(run, function, good)
    assert_both_raise(run, function, torch.tensor(bad))


@pytest.mark.parametrize(
    "expression",
    table("""
a.index_add(1, torch.arange(3), b); a.slice_scatter(b); a.select_scatter(b[:, 0], 1, 0); a.index_put((b > 0,), a.sum())
"""),
)
def test_shapes_that_eager_does_not_broadcast(expression):
    function = function_of("a, b", expression)
    run = runner(translated(function, (randn(4, 3), randn(4, 3))))
    assert_like_eager(run, function, randn(5, 3), randn(5, 3) + 1)
    assert_both_raise(run, function, randn(4, 3), randn(1, 3))


@pytest.mark.parametrize(
    "expression",
    table("""
x.max(); x.amin(-1); x.norm(torch.inf); F.max_pool2d(x, 3, 1, 1); F.interpolate(x, (2, 2)); x.narrow(3, 0, 1).sum()
F.conv_transpose3d(x[None], x.new_ones(2, 1, 3, 3, 3), stride=2); F.adaptive_avg_pool2d(x, 2)
"""),
)
def test_an_empty_dimension_that_eager_rejects(expression):
    function = function_of("x", expression)
    assert_both_raise(runner(translated(function, (randn(2, 3, 4, 5),))), function, randn(2, 3, 4, 0))


def test_a_side_that_is_not_taken_raises_nothing():
    def model(x, n):
        if (x > 0).any():
            x = x * x[x > 0].amax() * (6 // n)
        return x * 2

    run = runner(translated(model, (randn(5).requires_grad_(), torch.tensor(2)), vjp=True))
    assert_like_eager(run, model, -randn(4).abs().requires_grad_(), torch.tensor(0), vjp=True)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        run(torch.ones(4), torch.tensor(0), torch.ones(4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum() + (7 if x.size(0) == 0 else 0),
        lambda x: x.sum() + (1 if x.numel() > 0 else 5),
        lambda x: (x.sum() + 1) / max(len(x), 1),
        lambda x: x.sum() + 1 if x.shape == (0, x.size(1)) else x.sum(),
        lambda x: x.sum() + x[1:].size(0),
        lambda x: x.sum() + x[:1].numel(),
    ],
)
def test_a_result_that_holds_only_for_sizes_above_zero_is_guarded(function):
    run = runner(translated(function, (randn(4, 3),)))
    assert_like_eager(run, function, randn(1, 3))
    assert_guarded(run, randn(0, 3))


def test_other_arithmetic_on_sizes_takes_an_empty_tensor():
    def function(x):
        return x[::2].sum() + x[:5].size(0) + max(x.size(0), 2) // 2, x.median()

    assert_like_eager(runner(translated(function, (randn(8, 3),))), function, randn(0, 3))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_the_least_integer_by_minus_one(dtype):
    least = torch.iinfo(dtype).min
    a, b = torch.tensor([least, least, 7], dtype=dtype), torch.tensor([-1, 2, -1], dtype=dtype)
    function = function_of("a, b", "a % b, a.fmod(b), a // b, a.div(b, rounding_mode='trunc'), a // -1")
    # Some of these end eager's own process.
    quotients = [least, least // 2, -7]
    expected = [[0, 0, 0], [0, 0, 0], quotients, quotients, [least, least, -7]]
    assert [y.tolist() for y in runner(translated(function, (b, b.clone())))(a, b)] == expected


@pytest.mark.parametrize(
    "expression",
    table("""
a.prod(); a.prod(0, True); a.cumprod(1); a @ a.t(); a**5; F.max_pool2d(a[None], 2, 1, 1, return_indices=True)
torch.searchsorted(a[0].sort().values, 2**53 + 1); a.to(torch.uint8) // 300; a.to(torch.int8) % a[0, 0]
"""),
)
def test_integers_keep_all_their_bits(expression):
    function = function_of("a", expression)
    a = torch.tensor([[2**20 + 3, 2**53, 2**53 + 1], [2**20 + 5, -(2**62) - 1, 2**63 - 1]])
    assert_like_eager(runner(translated(function, (a % 7 + 1,))), function, a)


def test_a_product_of_no_integers_is_one():
    run = runner(translated(lambda a: a.prod(1), (torch.ones(2, 3).long(),)))
    assert run(torch.ones(2, 0).long())[0].tolist() == [1, 1]


@pytest.mark.parametrize("keeps_size", [True, False])
@pytest.mark.parametrize(
    ("mode", "rank", "antialias"),
    [
        *[("nearest", rank, False) for rank in (1, 2, 3)],
        *[("nearest-exact", 2, False), ("linear", 1, False), ("trilinear", 3, False)],
        *[(mode, 2, antialias) for mode in ("bilinear", "bicubic") for antialias in (False, True)],
    ],
)
def test_interpolation_at_the_sizes_where_eager_takes_shortcuts(mode, rank, antialias, keeps_size):
    scale = 1.05 if keeps_size else 2.1 if "nearest" in mode else 0.6

    def function(x):
        return F.interpolate(x, scale_factor=scale, mode=mode, antialias=antialias)

    def image(*sizes):
        return randn(1, 2, *[5, *sizes][-rank:], dtype=torch.float64)

    run = runner(translated(function, (image(30, 40).requires_grad_(),), vjp=True))
    for sizes in [(8, 8), (16, 16), (4, 21), (130, 8), (130, 16)]:
        x = image(*sizes)
        assert_like_eager(run, function, x.clone().requires_grad_(), vjp=True)
        if not antialias:
            x[..., 3] = INF
            assert_like_eager(run, function, x.requires_grad_(), vjp=True)


def test_nearest_interpolation_of_channels_that_are_last_in_memory():
    function = function_of("x", "F.interpolate(x.permute(0, 3, 1, 2), scale_factor=1.05)")
    run = runner(translated(function, (randn(2, 30, 40, 5),)))
    for channels in (3, 4):
        assert_like_eager(run, function, randn(2, 130, 16, channels))


def with_extremes(*sizes):
    """Tensors in which a few elements are not finite."""
    for places in ({}, {1: INF}, {-1: -INF}, {2: NAN}, {0: INF, 5: -INF, 7: 0}):
        x = randn(*sizes, dtype=torch.float64)
        for place, value in places.items():
            x.view(-1)[place] = value
        yield x


# `x` has the shape (3, 4), and `i` has three indices.
WITH_GRADIENTS = """
x.max(); x.min(); x.median(); x.prod(); x.prod(1); x.softmax(1); F.cross_entropy(x, i, reduction="none")
F.nll_loss(x, i, ignore_index=1); F.smooth_l1_loss(x, x.new_ones(3, 4)); F.soft_margin_loss(x, x.new_ones(3, 4))
F.multi_margin_loss(x, i, p=2); F.multi_margin_loss(x, i, reduction="none"); F.layer_norm(x, [4])
F.multilabel_margin_loss(x, F.pad(i[:, None], (0, 3), value=-1)); torch.cdist(x, x.detach()[:2] + 1, 1)
torch.cdist(x, x.detach() * 2, 3); L.det(x[:, :1, None])
"""


@pytest.mark.parametrize("expression", table(WITH_GRADIENTS))
def test_inf_and_nan_in_values_and_gradients(expression):
    function, i = function_of("x, i", expression), torch.tensor([2, 0, 1])
    run = runner(translated(function, (randn(3, 4).double().requires_grad_(), i), vjp=True))
    for x in with_extremes(3, 4):
        assert_like_eager(run, function, x.requires_grad_(), i, vjp=True)
    for extreme in (INF, NAN):
        x = randn(3, 4).double().requires_grad_()
        cotangent = eager(function, (x, i), vjp=True)[0][-1].contiguous()
        cotangent.view(-1)[0] = extreme
        (expected,) = torch.autograd.grad(function(x, i), x, cotangent)
        torch.testing.assert_close(run(x, i, cotangent)[-1], expected, equal_nan=True)


# `x` has the shape (2, 3, 4, 2), and `y` is like it and finite.
VALUES_ONLY = """
x.angle(); torch.var_mean(x, (2, 3)); torch.native_layer_norm(x, [2], None, None, 1e-5); F.pdist(x.flatten(0, 2))
F.batch_norm(y, None, None, x.flatten()[:3], None, True); F.group_norm(y, 1, x.flatten()[:3]); torch.cdist(x, y, 0)
F.batch_norm(y, y.flatten()[:3], y[0, :, 0, 0].exp(), x.flatten()[:3]); x.unique(return_counts=True)
torch.cdist(x.view(-1, 1), y.view(-1, 1), 2).isnan()
F.scaled_dot_product_attention(y, x[:, :, [0, 2, 3, 1]], y, is_causal=True)
"""


@pytest.mark.parametrize("expression", table(VALUES_ONLY))
def test_inf_and_nan_in_values(expression):
    function, y = function_of("x, y", expression), randn(2, 3, 4, 2).double().flip(0)
    run = runner(translated(function, (y + 1, y)))
    for x in with_extremes(2, 3, 4, 2):
        assert_like_eager(run, function, x, y)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(mode, padding):
    def function(x, grid):
        return [F.grid_sample(x, grid, mode, padding, corners) for corners in (False, True)]

    x, grid = randn(2, 3, 4, 5).double(), randn(2, 6, 3, 2).double()
    run = runner(translated(function, (x, grid)))
    for other in with_extremes(1, 2, 3, 2):
        assert_like_eager(run, function, other, grid[:1])
    for other in with_extremes(2, 2, 3, 2):
        assert_like_eager(run, function, x, other)
        assert_like_eager(run, function, x[:, :, :2], other)


def test_a_singular_float32_matrix_raises_however_it_rounds():
    generator, run = torch.Generator().manual_seed(0), runner(translated(lambda a: a.inverse(), (torch.eye(3),)))
    for size in [2, 3, 4, 5] * 10:
        left, right = (torch.randint(-3, 4, (size, size - 1), generator=generator).float() for _ in range(2))
        with pytest.raises(Exception, match="singular"):
            run(left @ right.t())
    assert_like_eager(run, torch.inverse, torch.tensor([[2**-60, 2**-60], [1, 1 + 2**-20]]))


def test_factorisations_that_fail_without_raising():
    function = function_of("a", "L.cholesky_ex(a), L.lu_factor_ex(a)")
    good = torch.eye(4, dtype=torch.float64) * 5 + torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
    run = runner(translated(function, (good,)))
    for value in (-1, NAN):
        assert_like_eager(run, function, good.index_put((torch.tensor(2), torch.tensor(2)), good.new_tensor(value)))


@pytest.mark.parametrize("expression", table("x.view(torch.int32); x.signbit(); torch.copysign(x.new_ones(()), x)"))
def test_the_sign_and_the_bits_of_a_nan_are_guarded(ship, expression):
    shipment = ship(function_of("x", expression), randn(3))
    assert any("NaN" in text for text in shipment.assumptions)
    assert_guarded(runner(shipment.path), torch.tensor([1, -NAN]))


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_what_onnx_runtime_gets_wrong_in_recurrent_layers_is_guarded(layer):
    run = runner(translated(layer(4, 3), (randn(5, 2, 4),)))
    assert_guarded(run, randn(5, 2, 4).index_fill(0, torch.tensor(1), NAN))
    assert_guarded(run, randn(5, 0, 4))
