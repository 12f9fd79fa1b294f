"""The backward that `check` writes. Each is pasted into a Function as the advice says, and compared with autograd."""

import math
import re
import textwrap

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import function, rand

import gradwright as gw


def gate(ctx, x, gain):
    ctx.save_for_backward(x, gain)
    squashed = x.tanh()
    return squashed * gain


def saves_its_result(ctx, x, beta):
    out = torch.sigmoid(beta * x)
    ctx.save_for_backward(out)
    ctx.beta = beta
    return out


def normalise(ctx, x, eps):
    centred = x - x.mean(-1, keepdim=True)
    scale = (centred.pow(2).mean(-1, keepdim=True) + eps).rsqrt()
    return centred * scale


def affine(ctx, x, weight, bias):
    ctx.save_for_backward(x, weight)
    out = x.mm(weight.t())
    out += bias
    return out


def attention(ctx, query, key):
    return (query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5).softmax(-1)


def two_outputs(ctx, x, y):
    return (x * y).sum(0), F.softplus(x) / y.exp()


def no_rule(ctx, x):
    return F.gelu(x)[:, 1:] * 2


def clamped(ctx, x, power):
    return torch.where(x > 0, x.clamp(max=1).abs() ** power, -x * x)


CASES = {
    gate: [(4, 3), (3,)],
    saves_its_result: [(5,), 2.0],
    normalise: [(4, 6), 1e-3],
    affine: [(5, 3), (2, 3), (2,)],
    attention: [(2, 3, 4), (2, 5, 4)],
    two_outputs: [(4, 3), (4, 3)],
    no_rule: [(3, 4)],
    clamped: [(12,), 3],
}


def arguments(specs, more=0):
    """With `more`, other sizes and other floats."""
    return [
        rand(*(size + more for size in spec), dtype=torch.float64)
        if isinstance(spec, tuple)
        else spec + more * isinstance(spec, float)
        for spec in specs
    ]


def advice(forward, args, **options):
    def backward(ctx, *grads):
        return tuple(torch.ones_like(arg) if torch.is_tensor(arg) else None for arg in args)

    if forward is not two_outputs:
        return gw.check(function(forward, lambda ctx, grad: backward(ctx)), args, **options).findings[0].help
    return gw.check(function(forward, backward), args, **options).findings[0].help


def pasted(forward, text):
    before, _, code = text.partition("    def backward")
    scope = {"torch": torch, "math": math}
    exec(textwrap.dedent(f"    def backward{code}"), scope)

    def with_additions(ctx, *args):
        result = forward(ctx, *args)
        for line in re.findall(r"(?m)^    (ctx.*)", before):
            exec(line, dict(zip(forward.__code__.co_varnames, (ctx, *args), strict=False)))
        return result

    return function(with_additions, scope["backward"])


@pytest.mark.parametrize("forward", CASES)
def test_the_written_backward_is_right_for_other_sizes_and_values(forward):
    mended = pasted(forward, advice(forward, arguments(CASES[forward])))
    assert torch.autograd.gradcheck(mended.apply, arguments(CASES[forward], 1))


def test_it_reads_as_the_user_would_write_it():
    assert advice(gate, arguments(CASES[gate])).endswith(
        """This backward is derived from forward, and passes the check on your example.
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        squashed = x.tanh()
        grad_x = grad * gain * (1 - squashed ** 2)
        grad_gain = (grad * squashed).sum_to_size(gain.shape)
        return grad_x, grad_gain"""
    )
    assert "derived from forward for power=3" in advice(clamped, arguments(CASES[clamped]))


def test_a_declared_surrogate_is_left_to_the_user():
    assert advice(gate, arguments(CASES[gate]), surrogate=("x",)).endswith("return ..., grad_gain")


def through_numpy(ctx, x):
    return torch.from_numpy(np.sin(x.detach().numpy()))


def written_through_a_view(ctx, x):
    out = x.sin()
    out[0].mul_(3)
    return out


@pytest.mark.parametrize("forward", [through_numpy, written_through_a_view])
def test_nothing_is_offered_that_has_not_passed_the_check(forward):
    assert "def backward" not in advice(forward, arguments([(3, 2)]))


def saves_a_clamp(ctx, x):
    y = x.clamp(-50, 50)
    ctx.save_for_backward(y)
    return y * y


def saves_a_product(ctx, x, alpha):
    scaled = alpha * x
    ctx.save_for_backward(scaled)
    return scaled.sin()


def centres(ctx, x):
    return x - x.square().mean(0, keepdim=True)


@pytest.mark.parametrize(
    ("forward", "example", "other"),
    [
        (saves_a_clamp, [(4,)], [torch.tensor([60.0, 2.0])]),
        (saves_a_product, [(4,), 1.0], [torch.tensor([0.3, 2.0]), 3.0]),
        (centres, [(1, 3)], [torch.arange(6.0).view(2, 3)]),
    ],
)
def test_a_coincidence_of_the_example_is_not_written_into_the_backward(forward, example, other):
    args = [arg.double().requires_grad_() if torch.is_tensor(arg) else arg for arg in other]
    assert torch.autograd.gradcheck(pasted(forward, advice(forward, arguments(example))).apply, args)


def test_an_input_whose_gradient_is_left_out_is_named():
    x, weight, bias = arguments(CASES[affine])
    assert "It has None for `x`" in advice(affine, [x.detach(), weight, bias])
