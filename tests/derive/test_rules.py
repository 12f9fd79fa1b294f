"""Each rule against autograd, at ties, kinks, inf and NaN."""

import math

import pytest
import torch
from deriving import Derived, assert_like_eager
from torch.nn import functional

from gradwright._ir.derive import choice
from gradwright._ir.derive.rules import RULES

SPECIAL = [-math.inf, -3.0, -1.0, -0.5, -0.0, 0.0, 0.25, 0.5, 1.0, 2.0, 30.0, 1e30, math.inf, math.nan, 1e-30, 0.75]
UNARY = """abs absolute acos arccos arcsin arctan asin atan ceil clone cos erf erfc exp exp2 expm1 floor frac log log10
log1p log2 neg negative reciprocal relu round rsqrt sgn sigmoid sign sin sqrt square tan tanh trunc""".split()  # noqa: SIM905
BINARY = "add div divide max maximum min minimum mul multiply pow rsub sub subtract true_divide".split()  # noqa: SIM905
CASES = {
    "alpha": lambda x, y: torch.add(x, y, alpha=3) + torch.sub(x, y, alpha=0.5),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2),
    "with numbers": lambda x, y: (2 - x) / 3 + 4 / y,
    "floor division": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "powers": lambda x, y: x**2 + y**3,
    "more powers": lambda x, y: x**0.5 + y**-1.5,
    "powers 0 and 1": lambda x, y: x**0 + y**1,
    "of a number": lambda x, y: 2**x,
    "special_expit": lambda x, y: torch.special.expit(x),
    "silu": lambda x, y: functional.silu(x),
    "softplus": lambda x, y: functional.softplus(x, 2.0, 4.0),
    "leaky_relu": lambda x, y: functional.leaky_relu(x, 0.1),
    "hardtanh": lambda x, y: functional.hardtanh(x, -0.5, 1.0),
    "clamp clip": lambda x, y: x.clamp(-0.5, 1.0) + y.clip(0, 0),
    "clamp_min clamp_max": lambda x, y: x.clamp_min(0.5) + y.clamp_max(0.5),
    "one bound": lambda x, y: x.clamp(min=0) + y.clamp(max=1),
    "where": lambda x, y: torch.where(x > y, x, y) + torch.where(x < 0, y, 2.0),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 2.0),
    "to": lambda x, y: (x.double() * y).float(),
    "amax amin": lambda x, y: x.amax(0) + y.amin((0, 1), keepdim=True),
    "ties": lambda x, y: x.clamp(-1, 1).amax(1, True) * y.nan_to_num().detach() + y.max() * 0,
    "of all": lambda x, y: x.max() + y.min(),
    "sum mean": lambda x, y: x.sum(0) + y.mean(-1, keepdim=True) + x.mean() + y.sum(),
    "view reshape": lambda x, y: (x.view(-1, 4) * 2).reshape(2, -1).flatten().unsqueeze(1).squeeze(1),
    "permute contiguous": lambda x, y: (x.t() + y.permute(1, 0)).transpose(0, 1).contiguous(),
    "expand alias": lambda x, y: x.sum(1, keepdim=True).expand_as(y) * y[...],
}


def grid(dtype=torch.float32):
    values = torch.tensor(SPECIAL, dtype=dtype)
    return [each.clone().requires_grad_() for each in torch.meshgrid(values, values, indexing="ij")]


def check(function, *args):
    def padded(*given):
        # Enough around it to be worth a unit.
        return (function(*given) * 1.0).neg().neg()

    derived = Derived(padded, *args)
    assert_like_eager(derived, padded, *args, rtol=1e-4, atol=1e-6)
    return derived


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_tensor(name):
    operator = getattr(torch, name)
    assert check(lambda x: operator(x), grid()[0]).operators == []


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_tensors(name):
    operator, (x, y) = getattr(torch, name), grid(torch.float64)
    for other in (y, y.detach(), y[0].detach().requires_grad_()):
        assert check(lambda x, y: operator(x, y), x, other).operators == []


@pytest.mark.parametrize("name", CASES)
def test_another_operator(name):
    assert set(check(CASES[name], *grid()).operators) <= {"nan_to_num", "detach"}
    check(CASES[name], *(torch.randint(-2, 3, (4, 8)).float().requires_grad_() for _ in range(2)))


def test_bounds_that_are_tensors():
    values = torch.tensor([-1.0, 0.0, 1.0, math.nan])
    args = [each.clone().requires_grad_() for each in torch.meshgrid(values, values, values, indexing="ij")]
    check(lambda x, low, high: x.clamp(low, high) + x.clamp(min=low) + x.clamp(max=high), *args)


def test_every_rule_is_tested():
    assert set(RULES) - {*UNARY, *BINARY, *" ".join(CASES).split()} == {"linear"}


def test_an_operator_with_no_rule_goes_through_autograd():
    derived = check(lambda x: torch.lgamma(x * 2 + 1), torch.rand(5).requires_grad_())
    assert "lgamma" in derived.operators


def test_a_rule_that_disagrees_with_this_torch_is_not_used(monkeypatch):
    monkeypatch.setitem(RULES, "relu", [lambda grad, self, result: {"self": grad * (self >= 0)}])
    choice._tried.cache_clear()
    try:
        assert "relu" in check(lambda x: x.relu(), grid()[0]).operators
    finally:
        choice._tried.cache_clear()


def test_a_number_that_is_an_argument_stays_free():
    def scaled(x, factor, bound):
        return (x * factor).clamp(-bound, bound) / factor + x**factor

    derived = Derived(scaled, torch.rand(6).requires_grad_(), 2.0, 1.0)
    assert_like_eager(derived, scaled, torch.rand(9).requires_grad_(), 3.0, 0.5)
