"""Branches and loops on sizes and values: one recording must serve inputs that take other paths."""

import math

import numpy as np
import pytest
import torch
from support import ENGINES, assert_matches, capture, function, rand, recorded

import gradwright as gw


def early_return(ctx, x):
    peak = x.abs().max()
    if peak > 10:
        return x / peak
    elif peak < 0.1:
        return x * 100
    return x + 1


def merged_variables(ctx, x):
    if x.sum() > 0 and x.size(0) > 2:
        scale, parts = 2, [x, x * 2]
    else:
        scale, parts = 0.5, [x.sin(), x]
    return parts[0] * scale + parts[1]


def in_place_in_one_branch(ctx, x):
    y = x.clone()
    if not x.abs().max() < 5:
        y.mul_(0.1)
    return y


def optional_tensor(ctx, x):
    mask = x > 1 if x.abs().max() > 5 else None
    return x * 2 if mask is None else x.masked_fill(mask, 0)


def chained_comparison(ctx, x):
    return x * (3.0 if 1 < x.abs().max().item() < 10 else 1.0)


def time_loop(ctx, x):
    state, steps = torch.zeros_like(x[0]), []
    for t in range(x.shape[0]):
        state = state * 0.5 + x[t] * (t + 1)
        steps.append(state)
    return torch.stack(steps)


def accumulator_that_starts_as_a_number(ctx, x):
    total = 0.0
    for row in x:
        total = total + row
    return total.expand_as(x).clone()


def state_that_starts_as_none(ctx, x):
    state = None
    for row in x.unbind(0):
        state = row if state is None else state * row.tanh()
    return state.expand_as(x).clone()


def writes_rows(ctx, x):
    out = torch.empty_like(x)
    for t in reversed(range(len(x))):
        out[t] = x[t] * t
    return out


def comprehension(ctx, x):
    return torch.cat([(a * b).unsqueeze(0) for a, b in zip(x, x.flip(0), strict=False)])


def stepped_range(ctx, x):
    y = x.clone()
    for t in range(x.size(0) - 1, 0, -2):
        y[t] += y[t - 1]
    return y


def nested_loops(ctx, x):
    y = x.clone()
    for i in range(x.size(0)):
        for j in range(i):
            if x[j].sum() < 0:
                continue
            y[i] += x[j]
    return y


def swapped_variables(ctx, x):
    a, b = x, x * 0.5
    for _ in range(x.size(0)):
        a, b = b, a
    return a - 2 * b


def list_of_states(ctx, x):
    states = [x[0] * 0, x[0] * 0]
    for row in x:
        for layer in range(2):
            row = states[layer] = (states[layer] + row).tanh()
    return x * states[1]


def converges(ctx, x):
    count = 0
    while x.abs().max() > 0.5:
        x = x / 2
        count += 1
    return x * count


def breaks_out(ctx, x):
    for _ in range(10):
        if x.abs().max() < 1:
            break
        x = x / 2
    else:
        x = x + 100
    return x.clone()


def returns_from_loop(ctx, x):
    for step in range(50):
        if x.abs().max() < 1:
            return x + step
        x = x / 2
    raise RuntimeError("no convergence")


def uses_its_last_iterate(ctx, x):
    for _ in range(100):
        new = x / 2
        if (new - x).abs().max() < 0.1:
            break
        x = new
    return new


def endless_loop(ctx, x):
    while True:
        x = x / 3
        if x.abs().max() < 1:
            return x


def scalar_arithmetic(ctx, x):
    n = x.numel()
    whole = -n // 4 + n % -5 + max(n, 7) + abs(3 - n) + n**2 + round(n / 4) + math.floor(-n / 7) + int(-n / 7)
    return x * whole + math.sqrt(n) + math.log(n, 2) + (n / 3) % 2 + (-n / 3) // 2 + 2.0**-n + min(1.0, n / 10)


def shapes(ctx, x):
    flat = x.reshape(x.shape[:-1] + (1, x.shape[-1]))
    return flat.view(x.shape) * (2 if x.shape == (3, 4) else 1) + torch.ones(x.shape, dtype=x.dtype, device=x.device)


def sums_over_time(ctx, x):
    steps = []
    for row in x:
        steps += [row * 2]
    return x + sum(steps) + sum(row.sin() for row in x)


def numpy_on_sizes(ctx, x):
    return x / np.sqrt(x.numel()) + np.prod(x.shape[1:])


def power_of_two_scale(ctx, x):
    return x / 2 ** math.ceil(math.log2(x.abs().max().item())) + min(x.sum(), x.max())


GENERAL = [
    sums_over_time,
    numpy_on_sizes,
    power_of_two_scale,
    early_return,
    merged_variables,
    in_place_in_one_branch,
    optional_tensor,
    chained_comparison,
    time_loop,
    accumulator_that_starts_as_a_number,
    state_that_starts_as_none,
    writes_rows,
    comprehension,
    stepped_range,
    nested_loops,
    swapped_variables,
    list_of_states,
    converges,
    breaks_out,
    returns_from_loop,
    uses_its_last_iterate,
    endless_loop,
    scalar_arithmetic,
    shapes,
]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("forward", GENERAL)
def test_one_recording_serves_other_paths(forward, engine):
    fn = function(forward)
    apply = recorded(fn, engine, rand(3, 4))
    for x in (rand(3, 4), rand(1, 2), rand(6, 5, scale=30), rand(4, 3, scale=0.01), rand(2, 2, scale=1e6)):
        assert_matches(apply, fn.apply, x)


@pytest.mark.parametrize("engine", ENGINES)
def test_backward_follows_what_forward_put_on_ctx(engine):
    def forward(ctx, x):
        ctx.large = bool(x.abs().max() > 5)
        if ctx.large:
            ctx.scale = x.abs().max()
        else:
            ctx.scale = x.new_ones(())
        return x.clone()

    def backward(ctx, grad):
        return grad / ctx.scale if ctx.large else None

    fn = function(forward, backward)
    apply = recorded(fn, engine, rand(3))
    assert_matches(apply, fn.apply, rand(5, scale=100))
    x = rand(3)
    assert torch.autograd.grad(apply(x).sum(), x, allow_unused=True) == (None,)


@pytest.mark.parametrize("engine", ENGINES)
def test_what_cannot_be_staged_is_guarded(engine):
    def forward(ctx, x):
        name = "large" if x.abs().max() > 5 else "small"
        return x * {"large": 1.0, "small": 2.0}[name]

    fn = function(forward)
    apply = recorded(fn, engine, rand(3))
    assert_matches(apply, fn.apply, rand(7))
    with pytest.raises(Exception, match=r"assuming that .* is False \(test_staging.py:\d+: name = "):
        apply(rand(3, scale=100))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_loop_that_cannot_be_staged_guards_its_count(engine):
    def forward(ctx, x):
        for t in range(x.size(0)):
            x = x * (1.0, 2.0, 3.0, 4.0)[t]
        return x

    fn = function(forward)
    apply = recorded(fn, engine, rand(3, 2))
    assert_matches(apply, fn.apply, rand(3, 5))
    with pytest.raises(Exception, match=r"assuming that x.size\(0\) is 3"):
        apply(rand(4, 2))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_raise_is_kept_and_is_no_assumption(engine):
    def forward(ctx, x):
        if (x < -100).any():
            raise ValueError(f"too small: {x.min()}")
        assert x.size(0) < 10, f"too long: {x.shape}"
        return x.clone()

    fn = function(forward)
    assert capture(fn, rand(3)).programs[0].assumptions == []
    apply = recorded(fn, engine, rand(3))
    with pytest.raises(Exception, match="raises ValueError"):
        apply(torch.tensor([-1000.0]))
    with pytest.raises(Exception, match="assertion failed"):
        apply(rand(10))


def test_an_unsupported_branch_that_is_not_taken_becomes_a_guard():
    def forward(ctx, x):
        if x.is_cuda or x.isnan().any():
            return torch.from_numpy(x.numpy() * 0)
        return x * 2

    (assumption,) = capture(function(forward), rand(3)).programs[0].assumptions
    assert "x.is_cuda or x.isnan().any()" in assumption


def test_the_device_stays_open():
    def forward(ctx, x):
        dtype = torch.float32 if x.device.type == "mps" else torch.float64
        return (x.to(dtype) + torch.arange(x.size(0), device=x.device)).to(x)

    for engine in ENGINES:
        assert recorded(function(forward), engine, rand(3))(torch.empty(5, device="meta")).is_meta


def test_a_choice_between_two_lists_is_guarded():
    def forward(ctx, x):
        first, second = [x], [x]
        chosen = first if x.abs().max() > 100 else second
        chosen[0] = x * 2
        return first[0] + 0

    with pytest.raises(RuntimeError, match="assuming that"):
        recorded(function(forward), "interpreter", rand(3))(rand(3, scale=1e6))


def test_a_number_whose_type_decides_a_dtype_is_refused():
    with pytest.raises(gw.Unsupported, match="an int in some calls"):
        capture(function(lambda ctx, x: x.long() * (1 if x.sum() > 0 else 0.5)), rand(3))


def test_a_legacy_type_check_guards_the_dtype():
    fn = function(lambda ctx, x: x * (2 if isinstance(x, torch.DoubleTensor) else 1))
    with pytest.raises(RuntimeError, match=r"dtype is torch\.float32"):
        recorded(fn, "interpreter", rand(3))(rand(3, dtype=torch.float64))
