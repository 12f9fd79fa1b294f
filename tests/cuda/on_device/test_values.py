"""The kernels give eager's values, gradients and layouts. One that its trial drops fails here, by its warning."""

import math

import pytest
import torch
from backends.test_kernel_properties import Writer
from backends.test_kernels import (
    ARITHMETIC,
    NORM,
    QUANTISE,
    SUMS,
    TRANSCENDENTAL,
    awkward,
    channels_last,
    expressions,
)
from backends.test_sweeps import BATCHED, FUSED, NEURON
from fusing import assert_same, from_text, left_to_aten
from on_cuda import EXACT, FINISHING, FLOATS, assert_fused, cuda, few, needs_gpu
from support import assert_equal, observe, rand, recorded


def compare_each(text, dtype, **tolerance):
    parts = expressions(text)
    fn, x = from_text("x, y, s, c", f"return {', '.join(parts)}"), awkward(dtype)
    args = cuda(x, x[torch.randperm(len(x))], torch.tensor(0.7), 1.1)
    apply = recorded(fn, "native", args[0][:9], args[1][:9], *args[2:])
    left_over = {"to", "view_as", *["erf"] * (dtype.itemsize == 2)}
    assert (left := left_to_aten(apply, *args)) <= left_over, left
    for part, actual, expected in zip(parts, apply(*args), fn.apply(*args), strict=True):
        torch.testing.assert_close(
            actual.cpu(), expected.cpu(), equal_nan=True, msg=lambda m, p=part: f"{p}: {m}", **tolerance
        )


@pytest.mark.parametrize("dtype", few(FLOATS, [torch.float32, torch.float16]))
def test_arithmetic_is_eagers_bit_for_bit(dtype):
    compare_each(
        ARITHMETIC + "x * y + x; x / 3; x.clamp(max=float('inf')); x.where(y > 0, float('nan'))", dtype, **EXACT
    )


@pytest.mark.parametrize("dtype", few(FLOATS, [torch.float32]))
def test_transcendental_functions_are_within_rounding_of_eagers(dtype):
    info = torch.finfo(dtype)
    compare_each(TRANSCENDENTAL, dtype, rtol=info.eps * (1 if dtype.itemsize == 2 else 4), atol=info.tiny)


MIXED = """
    x.to(torch.int8); (x * 2).long(); i * 0.5; x * i; ~b & (x > 0); b + b; b * True; torch.where(b, b, x > 1); b / 1.1
    x ** 3; x ** -2; x.isnan(); x * 2**40; b.half() + 1; torch.logical_and(x, i); x.to(torch.bool); -x.sign()
"""


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_integers_and_masks(dtype):
    fn, x = from_text("x, i, b", f"return {', '.join(expressions(MIXED))}"), torch.randn(64) * 9
    args = cuda(x, torch.randint(5, (64,), dtype=dtype), torch.randn(64) > 0)
    assert_fused(recorded(fn, "native", *args), fn.apply, *args, **EXACT)


LAYOUTS = {
    "odd": lambda: rand(3, 5, 3, 7),
    "packed": lambda: rand(40, 5, 20, 20),
    "channels last": lambda: channels_last(9, 5, 6, 6),
    "permuted": lambda: rand(9, 3, 5, 60).permute(3, 2, 1, 0),
    "gaps": lambda: rand(3, 5, 3, 24)[..., ::2],
    "out of line": lambda: rand(3, 5, 3, 20)[..., 1:17],
    "one number": lambda: rand(1, 5, 1, 1),
}


@pytest.mark.parametrize("name", few(LAYOUTS, ["channels last", "out of line"]))
def test_broadcasts_and_channel_sums_in_any_layout(name):
    x, step = cuda(LAYOUTS[name](), (torch.rand(1, 5, 1, 1) + 0.2).requires_grad_())
    apply = recorded(QUANTISE, "native", *cuda(rand(2, 5, 3, 3)), step)
    assert_fused(apply, QUANTISE.apply, x, step, leaving=FINISHING, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", few(FLOATS, [torch.bfloat16]))
def test_row_reductions_with_teams_of_every_size(dtype):
    apply = recorded(NORM, "native", *cuda(rand(3, 4, dtype=dtype), rand(4, dtype=dtype)))
    tolerance = dict.fromkeys(("rtol", "atol"), 30 * torch.finfo(dtype).eps)
    for rows, columns in [(300, 3), (21, 101), (7, 501), (3, 4096)]:
        args = cuda(rand(rows, columns, dtype=dtype), rand(columns, dtype=dtype))
        assert_fused(apply, NORM.apply, *args, leaving=FINISHING, **tolerance)


def test_nan_and_infinities_in_reductions():
    fn = from_text("x", "y = x * 2\nreturn y.amax(1, True), y.amin(1, True), y.sum(1, True), y.mean(0), y.sum()")
    x = torch.randn(7, 70)
    x[0, 3], x[1, 69], x[2, 5], x[2, 40], x[4] = math.nan, math.nan, math.inf, -math.inf, -math.inf
    assert_fused(recorded(fn, "native", *cuda(x)), fn.apply, *cuda(x), leaving=FINISHING)


@pytest.mark.parametrize("total", few(["y.sum()", "y.sum(0)", "y.mean(1)"], ["y.sum()", "y.sum(0)"]))
def test_sums_are_accurate_and_the_same_from_the_first_call_on(total):
    fn = from_text("x", f"y = x.abs()\nreturn {total}")
    apply = recorded(fn, "native", *cuda(torch.ones(2, 3)))
    for shape in [(20_000, 4), (4, 20_000)]:
        (x,) = cuda(torch.rand(shape) + 0.1)
        first, *later = (apply(x).cpu() for _ in range(3))
        assert all(torch.equal(first, each) for each in later)
        torch.testing.assert_close(first.double(), fn.apply(x.cpu().double()), rtol=3 * torch.finfo().eps, atol=0)


def test_the_order_in_which_threads_run_changes_nothing(stand_in):
    (x,) = cuda(torch.randn(5, 4096))
    apply = recorded(SUMS, "native", x)
    forwards, stand_in.driver.reversed = apply(x), 1
    assert_equal(apply(x), forwards, **EXACT)


@pytest.mark.parametrize("dtype", few(FLOATS, [torch.float16]))
def test_a_neurons_time_loop_is_one_kernel(dtype):
    apply = recorded(NEURON, "native", *cuda(rand(3, 2, 4, dtype=dtype), torch.rand(4, dtype=dtype)))
    for shape in [(7, 3, 5), (600, 2, 3), (5, 9, 300)]:
        args = cuda(rand(*shape, dtype=dtype), torch.rand(shape[-1], dtype=dtype))
        assert_fused(apply, NEURON.apply, *args, leaving={"zeros", "zero_", "fill_"}, **EXACT)


@pytest.mark.slow
def test_a_time_loop_over_so_many_neurons_that_threads_take_packs():
    args = cuda(rand(3, 1024, 1024), torch.rand(1024))
    apply = recorded(NEURON, "native", *cuda(rand(3, 2, 4), torch.rand(4)))
    assert_fused(apply, NEURON.apply, *args, leaving={"zeros", "zero_", "fill_"}, **EXACT)


LOOPS = FUSED | BATCHED
LOOPS["wraps round"] = "v = x[0] * 1\nfor t in range(len(x)):\n    v = v * x[t - 1] + x[t]\nreturn v"


@pytest.mark.parametrize("name", few(LOOPS, ["batch first", "reads the last store", "a table", "wraps round"]))
def test_loops(name):
    fn = from_text("x, table", LOOPS[name])
    apply = recorded(fn, "native", *cuda(torch.randn(3, 4, 5), torch.randn(4)))
    assert_fused(apply, fn.apply, *cuda(torch.randn(9, 11, 13), torch.randn(6)), leaving=FINISHING)


def test_a_loop_whose_numbers_outgrow_a_kernels_argument():
    fn = from_text("x", "v = x[0] * 1\nfor t in range(len(x)):\n    v = v + x[t] * (t + 0.5)\nreturn v")
    apply = recorded(fn, "native", *cuda(torch.randn(3, 5)))
    assert_fused(apply, fn.apply, *cuda(torch.randn(400, 5)), **EXACT)
    assert_same(apply, fn.apply, *cuda(torch.randn(520, 5)), **EXACT)


def test_offsets_beyond_32_bits():
    fn, far = from_text("x", "return x * 0.5 + 1"), 2**32 + 8
    # The stand-in's memory costs nothing until it is touched.
    x = torch.empty(far + 8, dtype=torch.uint8, device="cuda:0").as_strided((2, 8), (far, 1))
    x.copy_(torch.arange(16).view(2, 8))
    apply = recorded(fn, "native", x.clone())
    assert not left_to_aten(apply, x)
    assert apply(x).flatten().tolist() == [i * 0.5 + 1 for i in range(16)]


@needs_gpu
def test_more_elements_than_32_bits_count():
    fn, x = from_text("x", "return (x > 3) & (x < 6)"), torch.zeros(2**31 + 64, dtype=torch.half, device="cuda")
    x[-3:] = 5
    apply = recorded(fn, "native", x[:8])
    assert not left_to_aten(apply, x)
    assert apply(x)[-4:].tolist() == [False, True, True, True]


@pytest.mark.parametrize("seed", few(range(12), [1]))
@pytest.mark.parametrize("form", ["straight", "looping"])
def test_random_functions(form, seed):
    writer = Writer(seed)
    forward, backward = getattr(writer, form)()
    print(forward, backward, sep="\n\n")
    fn, dtype = from_text("a, b, c", forward, backward), writer.random.choice([torch.float32, torch.float64])
    shapes = [(2, 3, 4), writer.random.choice([(2, 3, 4), (1, 1, 4)])]
    example = cuda(*(torch.ones(shape, dtype=dtype, requires_grad=bool(backward)) for shape in shapes), 2.0)
    try:
        observe(fn.apply, example)
    except (RuntimeError, IndexError):
        pytest.skip("eager rejects this Function")
    apply = recorded(fn, "native", *example)
    for shape in [(3, 5, 7), (4, 3, 200)]:
        special = writer.random.choice([(), (), (math.nan, math.inf, -math.inf)])
        args = cuda(*(writer.tensor(shape, dtype, special).requires_grad_(bool(backward)) for _ in range(2)), -1.0)
        try:
            observe(fn.apply, args)
        except RuntimeError:
            continue
        for _ in range(2):
            assert_same(apply, fn.apply, *args)
