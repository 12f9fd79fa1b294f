"""Elementwise operators, layouts and reductions inside kernels."""

import math
import os
import platform
from pathlib import Path

import pytest
import torch
from fusing import assert_same, from_text, left_to_aten, threads
from support import assert_equal, rand, recorded, run_python

EXACT = {"rtol": 0, "atol": 0}
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    1.5,
    -2.5,
    0.3,
    20.0,
    25.0,
    89.0,
    -104.0,
    6e4,
    1e-7,
    math.inf,
    -math.inf,
    math.nan,
]
ARITHMETIC = """
    x + y; x - c; c - x; x + 0.3; x * y; x * c; x * s; s * x; x + s; x / y; x / c; x / s; s / x; c / x; x ** 2; x.abs()
    x.sign(); x.round(); x.floor(); x.frac(); x.relu(); x.clamp(-c, 1.7); x.clamp(max=y); torch.maximum(x, y); x > c
    x <= s; x == 0.3; torch.where(x > y, x, c); x.masked_fill(y < 0, c); (x > y) * x; x.float(); x.double().to(x.dtype)
    F.hardtanh(x, -c, c); F.leaky_relu(x, c); torch.heaviside(x, y); (x * 1).mul_(c).add_(y.float()); x.half()
    x.bfloat16(); (x * 1).copy_(y); (x * 1).gt_(y); s * s + c; torch.full_like(x, c)
"""
TRANSCENDENTAL = """
    s.exp() * x; (x * 1).tanh_()
    x.exp(); x.exp2(); x.expm1(); x.log(); x.log2(); x.log10(); x.log1p(); x.sin(); x.cos(); x.tan(); x.tanh(); x.asin()
    x.acos(); x.atan(); x.erf(); x.erfc(); x.sigmoid(); F.silu(x); F.softplus(x); F.softplus(x, 0.3, 5); x.sqrt()
    x.rsqrt()
"""


def expressions(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def awkward(dtype):
    """For a 16-bit type, every value that there is."""
    if dtype.itemsize == 2:
        return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    spread = torch.randn(3000, dtype=dtype) * torch.logspace(-6, 3, 3000, dtype=dtype)
    return torch.cat([torch.tensor(SPECIAL * 20, dtype=dtype), spread])


def compare_each(text, dtype, **tolerance):
    parts = expressions(text)
    fn = from_text("x, y, s, c", f"return {', '.join(parts)}")
    x = awkward(dtype)
    args = x, x[torch.randperm(len(x))], torch.tensor(0.7), 0.3
    apply = recorded(fn, "native", x[:9], x[:9].clone(), *args[2:])
    assert left_to_aten(apply, *args) <= {"to", "view_as", *["erf"] * (dtype.itemsize == 2)}
    for part, actual, expected in zip(parts, apply(*args), fn.apply(*args), strict=True):
        # On Arm, eager's own erf is a short polynomial, which has no correct digits near zero.
        is_rough = part == "x.erf()" and dtype is torch.float32 and platform.machine() != "x86_64"
        limits = tolerance | {"atol": 1e-6} if is_rough else tolerance
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda m, p=part: f"{p}: {m}", **limits)


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_is_eagers_bit_for_bit(dtype):
    compare_each(ARITHMETIC, dtype, **EXACT)


@pytest.mark.parametrize("dtype", FLOATS)
def test_transcendental_functions_are_within_rounding_of_eagers(dtype):
    info = torch.finfo(dtype)
    compare_each(TRANSCENDENTAL, dtype, rtol=info.eps * (1 if dtype.itemsize == 2 else 3), atol=info.tiny)


def test_a_clamp_keeps_the_sign_of_a_zero():
    fn = from_text("x", "return 1 / x.clamp(min=0), 1 / x.relu(), 1 / x.clamp(-1, 0), 1 / F.hardtanh(x, 0, 1)")
    x = torch.tensor([-0.0, 0.0] * 32)
    for result in recorded(fn, "native", x)(x):
        assert result.tolist() == [-math.inf, math.inf] * 32


def test_a_number_that_does_not_fit_raises_as_in_eager():
    fn, x = from_text("x, c", "return (x * 2).masked_fill(x > 0, c)"), torch.randn(5).half()
    apply = recorded(fn, "native", x, 0.5)
    assert_same(apply, fn.apply, x, -math.inf)
    for call in (fn.apply, apply):
        with pytest.raises(RuntimeError, match="without overflow"):
            call(x, -1e9)


def channels_last(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last).requires_grad_()


QUANTISE = from_text(
    "x, step",
    """
    ctx.save_for_backward(x, step)
    return (x / step).clamp(-3, 3).round() * step
    """,
    """
    x, step = ctx.saved_tensors
    level = x / step
    return grad * (level.abs() < 3), (grad * (level.round() - level)).sum((0, 2, 3), keepdim=True) * 0.1
    """,
)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda: rand(2, 5, 3, 7),
        lambda: rand(5, 5, 37, 41),
        lambda: rand(40, 5, 20, 20),
        lambda: channels_last(2, 5, 3, 7),
        lambda: channels_last(40, 5, 20, 20),
        lambda: rand(9, 30, 5, 60).permute(3, 2, 1, 0),
        lambda: rand(9, 5, 30, 120)[..., ::2],
    ],
)
def test_broadcasts_and_channel_sums_are_fused_in_any_layout(make, count):
    x, step = make(), (torch.rand(1, 5, 1, 1) + 0.2).requires_grad_()
    apply = recorded(QUANTISE, "native", rand(2, 5, 3, 3), step)
    with threads(count):
        assert not left_to_aten(apply, x, step)
        assert_same(apply, QUANTISE.apply, x, step, rtol=1e-5, atol=1e-4)


def test_each_result_has_the_layout_that_eager_gives_it():
    fn = from_text("a, b", "return a * 2 + b, b.abs() * a, torch.rsub(a, b), a.masked_fill(b > 0, 1), (b * 1).add_(a)")
    apply = recorded(fn, "native", torch.randn(2, 3, 4, 5), torch.randn(2, 3, 4, 5))
    plain, last = torch.randn(4, 3, 9, 11), channels_last(4, 3, 9, 11).detach()
    for args in [(plain, last), (last, plain), (last, last), (torch.ones(()).expand_as(last), last)]:
        assert not left_to_aten(apply, *args)
        assert_same(apply, fn.apply, *args, **EXACT)


NORM = from_text(
    "x, weight",
    """
    centred = x - x.max(-1, keepdim=True)[0] + x.amin(-1, keepdim=True).tanh()
    scale = (centred.square().mean(-1, keepdim=True) + 1).rsqrt()
    ctx.save_for_backward(centred, weight, scale)
    return centred.exp() * scale * weight
    """,
    """
    centred, weight, scale = ctx.saved_tensors
    along = (grad * centred).sum(-1, keepdim=True) * scale
    return (grad * weight - along) * scale, (grad * centred).mean(0)
    """,
)


@pytest.mark.parametrize("dtype", FLOATS)
def test_row_reductions_are_fused_with_what_uses_them(dtype):
    apply = recorded(NORM, "native", rand(3, 4, dtype=dtype), rand(4, dtype=dtype))
    tolerance = dict.fromkeys(("rtol", "atol"), 30 * torch.finfo(dtype).eps)
    for rows, columns in [(1, 1), (1, 7), (500, 3), (70, 100), (65, 1500)]:
        x, weight = rand(rows, columns, dtype=dtype), rand(columns, dtype=dtype)
        assert not left_to_aten(apply, x, weight)
        with threads(2):
            assert_same(apply, NORM.apply, x, weight, **tolerance)


def test_row_reductions_of_what_the_kernel_was_not_made_for():
    apply = recorded(NORM, "native", rand(3, 4), rand(4))
    for x, weight in [
        (rand(9, 5).T, rand(9)),
        (rand(0, 4), rand(4)),
        (rand(5, 1), rand(1)),
        (rand(6, 8)[:, ::2], rand(4)),
    ]:
        assert_same(apply, NORM.apply, x, weight)


def test_nan_and_infinities_in_reductions():
    fn = from_text("x", "y = x * 2\nreturn y.amax(1, True), y.amin(1, True), y.sum(1, True), y.mean(0), y.sum()")
    x = torch.randn(7, 70)
    x[0, 3], x[1, 69], x[2, 5], x[2, 40], x[3, 8], x[4], x[5, 0] = (
        math.nan,
        -math.nan,
        math.inf,
        -math.inf,
        math.inf,
        -math.inf,
        -math.inf,
    )
    apply = recorded(fn, "native", torch.randn(2, 3))
    assert not left_to_aten(apply, x)
    assert_same(apply, fn.apply, x)


SUMS = from_text("x", "y = x.abs()\nreturn y.sum(), y.sum(0), y.sum(1), y.sum(1, keepdim=True)")


@pytest.mark.parametrize("shape", [(300_000, 3), (3, 300_000), (1000, 1000), (40, 2000)])
def test_sums_are_as_accurate_as_eagers(shape):
    x = torch.rand(shape) + 0.1
    for actual, eager, exact in zip(
        recorded(SUMS, "native", x[:2, :3])(x), SUMS.apply(x), SUMS.apply(x.double()), strict=True
    ):
        error, eagers = (((each - exact) / exact).abs().max() for each in (actual, eager))
        assert error <= max(1.5 * eagers, torch.finfo().eps)


def test_sums_do_not_depend_on_the_number_of_threads():
    x, results = torch.randn(700, 600), []
    apply = recorded(SUMS, "native", x[:2, :3])
    for count in (1, 2, 5, 2):
        with threads(count):
            results.append(apply(x))
    assert_equal(results[1:], results[:1] * 3, **EXACT)


def test_a_reduction_of_less_than_the_whole_loop_is_left_to_aten():
    fn = from_text("a, b", "return (a * 2).sum(0), a + b, a - (b * 2).sum(1, keepdim=True)")
    apply = recorded(fn, "native", torch.randn(3, 4), torch.randn(3, 4))
    for shapes in [((1, 4), (3, 4)), ((3, 4), (3, 1)), ((2, 3, 4), (2, 3, 4))]:
        assert_same(apply, fn.apply, *map(torch.randn, shapes))


def test_an_unwanted_result_of_a_kernel_is_left_out():
    x, step = rand(2, 5, 3, 3), torch.rand(1, 5, 1, 1) + 0.2
    apply = recorded(QUANTISE, "native", x, step.clone().requires_grad_())
    assert_same(apply, QUANTISE.apply, x, step)
    assert_same(apply, QUANTISE.apply, x.detach(), step.requires_grad_())


@pytest.mark.parametrize("cast", ["y.to(x.dtype)", "y.type_as(x)", "y.float().view(-1)"])
def test_a_cast_that_changes_nothing_gives_the_same_tensor(cast):
    fn = from_text(
        "x",
        f"y = torch.sigmoid(x.float())\nctx.save_for_backward(y)\nreturn {cast}",
        "(y,) = ctx.saved_tensors\nreturn grad * y * (1 - y)",
    )
    x = rand(5)
    apply = recorded(fn, "native", x)
    assert_same(lambda x: apply(x) * x, lambda x: fn.apply(x) * x, x, order=2)
    y = apply(x)
    y.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_a_loop_carries_one_tensor_under_two_names():
    fn = from_text("x", "u = v = x[0] * 1\nfor t in range(len(x)):\n    v = v + x[t]\n    u = v.float()\nreturn u, v")
    x = torch.ones(3, 4)
    u, v = recorded(fn, "native", x)(x)
    u.add_(1)
    assert v.tolist() == [5.0] * 4


def test_an_update_of_running_statistics_stays_after_an_earlier_read():
    fn = from_text("x, mean, var", "return mean * 2 + torch.batch_norm_update_stats(x, mean, var, 0.5)[0]")
    x, mean, var = torch.ones(4, 2), torch.zeros(2), torch.ones(2)
    assert recorded(fn, "native", x, mean.clone(), var.clone())(x, mean, var).tolist() == [1.0, 1.0]
    assert mean.tolist() == [0.5, 0.5]


def test_the_layout_where_an_expanded_operand_is_converted():
    fn, a, b = from_text("a, b", "return a + b"), torch.ones(3).expand(4, 3), torch.ones(3, 4).double().t()
    assert_same(recorded(fn, "native", a, b), fn.apply, a, b)


def test_a_view_sees_a_later_write():
    fn = from_text("x", "y = x * 2\nview = y.t()\nbefore = view + 1\ny.add_(5)\nreturn before, view * 3, y.sum(0)")
    assert_same(recorded(fn, "native", torch.randn(3, 3)), fn.apply, torch.randn(4, 4))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other architectures have one build of each kernel")
@pytest.mark.parametrize("capability", ["default", "avx2", "avx512"])
def test_each_instruction_set(capability):
    order = ["DEFAULT", "AVX2", "AVX512"]
    if order.index(capability.upper()) > order.index(torch.backends.cpu.get_cpu_capability()):
        pytest.skip("this CPU doesn't have it")
    code = """
        import ctypes, sys, torch
        sys.path[:0] = [".", "backends"]
        import test_kernels as tests, test_saving
        from gradwright._backends.native.libraries import build, library

        torch.manual_seed(0)
        for dtype in (torch.float32, torch.float16):
            tests.test_arithmetic_is_eagers_bit_for_bit(dtype)
            tests.test_transcendental_functions_are_within_rounding_of_eagers(dtype)
        tests.test_row_reductions_are_fused_with_what_uses_them(torch.float32)
        tests.test_results_that_outgrow_the_cache()
        tests.test_nan_and_infinities_in_reductions()
        test_saving.test_a_mask_is_kept_as_bits(test_saving.CLAMPED, 1)
        runtime = ctypes.CDLL(build.runtime_binary(library.Runtime.current()))
        print(ctypes.c_int8.in_dll(runtime, "_ZN2gw4abi33isaE").value)
    """
    chosen = run_python(code, cwd=Path(__file__).parent.parent, env={**os.environ, "ATEN_CPU_CAPABILITY": capability})
    assert order[int(chosen)] == capability.upper()


def test_results_that_outgrow_the_cache():
    fn = from_text(
        "x, weight",
        """
        out, v = torch.empty_like(x), torch.zeros_like(x[0])
        for t in range(len(x)):
            v = v * 0.5 + x[t]
            out[t] = v
        return out, x * weight, x > 0
        """,
    )
    apply = recorded(fn, "native", torch.randn(3, 2, 5), torch.randn(5))
    # Odd sizes, so that tiles begin and end inside cache lines.
    args = torch.randn(3, 4099, 1001), torch.randn(1001)
    with threads(2):
        assert all(map(torch.equal, apply(*args), fn.apply(*args)))
