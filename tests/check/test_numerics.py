"""Right gradients, written by autograd itself, must pass. With a fault planted in them they must not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradwright as gw


def wrapped(forward, fault=None):
    """A Function whose backward is autograd's, with `fault` applied to the first gradient."""

    class Wrapped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(torch.get_rng_state(), *inputs)
            return forward(*inputs)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, *grads):
            with torch.enable_grad(), torch.random.fork_rng([]):
                torch.set_rng_state(ctx.saved_tensors[0])
                inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors[1:]]
                outputs = forward(*inputs)
                outputs = outputs if isinstance(outputs, tuple) else (outputs,)
                pairs = zip(outputs, grads, strict=True)
                total = sum((y * g.conj()).real.sum() for y, g in pairs if y.requires_grad)
                first, *rest = torch.autograd.grad(total, inputs)
            return fault(first) if fault else first, *rest

    return Wrapped


def zero_one(grad):
    values = grad.flatten().clone()
    values[values.abs().argmax()] = 0
    return values.view(grad.shape)


FAULTS = {"0.1%": lambda grad: grad * 1.001, "sign": torch.neg, "one element": zero_one}


def normal(*shape, scale=1.0, shift=0.0, dtype=torch.float32):
    return lambda: (torch.randn(shape or (4, 5), dtype=dtype) * scale + shift,)


def both(first, second):
    return lambda: (*first(), *second())


def ties():
    return (torch.randint(-1, 2, (5, 7)).float(),)


def definite():
    root = torch.randn(4, 4)
    return (root @ root.T + torch.eye(4),)


def ill_conditioned():
    left, right = (torch.linalg.qr(torch.randn(5, 5, dtype=torch.float64)).Q for _ in range(2))
    return (left * torch.logspace(0, -6, 5) @ right,)


def decades():
    return (torch.logspace(-9, 6, 16),)


def bisected_root(x):
    low, high = torch.zeros_like(x), torch.full_like(x, 4)
    for _ in range(26):
        middle = (low + high) / 2
        low, high = torch.where(middle**3 < x, middle, low), torch.where(middle**3 < x, high, middle)
    slope = x / (3 * low.detach() ** 2)
    return low + (slope - slope.detach())


def single(forward):
    def run(*inputs):
        assert all(x.dtype == torch.float32 for x in inputs)
        return forward(*inputs)

    return run


complex_normal = normal(3, 3, dtype=torch.complex64)
CASES = {
    "tanh": (torch.tanh, normal()),
    "scalar": (torch.exp, lambda: (torch.tensor(0.3),)),
    "relu at kinks": (torch.relu, ties),
    "abs at zero": (torch.abs, lambda: (torch.zeros(6),)),
    "slight kinks": (lambda x: F.leaky_relu(x, 0.97), lambda: (torch.zeros(40),)),
    "l1 at kinks": (lambda x: x.abs().sum(), ties),
    "kinks of both signs": (lambda x: (x.relu() * torch.linspace(-1, 1, 7)).sum(), ties),
    "max at ties": (lambda x: x.max(1).values, ties),
    "median at ties": (lambda x: x.median(), lambda: (torch.ones(7),)),
    "sort at ties": (lambda x: tuple(x.sort(1)), ties),
    "jumps": (lambda x: x.floor() + x**2, ties),
    "dropout": (lambda x: F.dropout(x, 0.4), normal()),
    "noise": (lambda x: (x + torch.randn_like(x)).sigmoid(), normal()),
    "softmax": (lambda x: x.softmax(1), normal()),
    "peaked softmax": (lambda x: x.softmax(1), normal(8, 9, scale=10)),
    "masked softmax": (lambda x: x.log_softmax(1), lambda: (torch.randn(4, 5).fill_diagonal_(-torch.inf),)),
    "layer norm": (lambda x, w: F.layer_norm(x, (5,), w), both(normal(), normal(5))),
    "matmul": (torch.matmul, both(normal(), normal(5, 3))),
    "one of many": (lambda x: x[3, 4] ** 2, normal(20, 20, shift=4)),
    "large": (torch.square, normal(scale=1e12)),
    "large and fast": (lambda x: x + x.sin(), normal(scale=1e5)),
    "tiny": (lambda x: x**3, normal(scale=1e-10)),
    "tiny and slow": (torch.exp, normal(scale=1e-12)),
    "tiny output": (lambda x: 1e-20 * x.sin(), normal()),
    "offset output": (lambda x: x.sin() + 1e7, normal()),
    "fast": (lambda x: (1e5 * x).sin(), normal()),
    "log over decades": (torch.log, decades),
    "sum of logs over decades": (lambda x: x.log().sum(), decades),
    "near a boundary": (torch.acos, lambda: (torch.tensor([0.999999, -0.5, 0.1]),)),
    "ill-conditioned": (torch.linalg.inv, ill_conditioned),
    "cholesky": (torch.linalg.cholesky, definite),
    "triangular by chance": (lambda a: a @ a, lambda: (torch.randn(4, 4).tril(),)),
    "eigenvalues": (torch.linalg.eigvalsh, definite),
    "complex": (lambda a, b: (a @ b).exp(), both(complex_normal, complex_normal)),
    "complex to real": (torch.abs, complex_normal),
    "real to complex": (torch.fft.rfft, normal()),
    "outputs of two scales": (lambda x: (1e-9 * x.sin(), 1e3 * x.cos().sum(), x > 0), normal()),
    "many outputs": (lambda x: tuple(x.sin().unbind()), normal(9, 2)),
    "data-dependent size": (lambda x: x[x > 0] ** 2, normal()),
    "float32 only": (single(torch.tanh), normal()),
    "float32 only, reduced": (single(lambda x: x.logsumexp(1)), normal()),
    "float32 only, with kinks": (single(lambda x: x.relu() * x.cos()), normal(50, 50)),
    "float32 inside": (lambda x: x.float().sigmoid().to(x.dtype) * x, normal()),
    "float32 inside, to a scalar": (lambda x: x.float().tanh().sum().to(x.dtype), normal()),
    "float32 constant": (lambda x: x @ torch.eye(5).roll(1, 0), normal()),
    "half given": (torch.sin, normal(dtype=torch.bfloat16)),
    "bisection": (bisected_root, normal(scale=0.3, shift=3)),
}


def checked(name, fault=None, seed=0):
    forward, make = CASES[name]
    torch.manual_seed(seed)
    return gw.check(wrapped(forward, fault), tuple(x.requires_grad_() for x in make()))


@pytest.mark.parametrize("name", CASES)
def test_right_gradients_pass(name):
    report = checked(name)
    assert report.ok and "surrogate" not in {finding.kind for finding in report.findings}, report


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", CASES)
def test_planted_faults_are_found(name, fault):
    report = checked(name, FAULTS[fault])
    assert [f for f in report.findings if f.kind == "wrong-gradient" and f.severity == "error"], report


def test_one_small_element_among_many():
    def dent(grad):
        grad = grad.clone()
        grad[123, 45] *= 1.01
        return grad

    report = gw.check(wrapped(lambda x: x.sin() + 2 * x, dent), torch.randn(300, 300))
    assert "at inputs[0][123, 45]" in report.findings[0].message, report


def test_a_gradient_that_is_zero_to_rounding():
    assert gw.check(wrapped(lambda x: x.softmax(1).sum()), torch.randn(4, 5)).ok
    assert not gw.check(wrapped(lambda x: x.softmax(1).sum(), lambda grad: grad + 1e-3), torch.randn(4, 5)).ok


def test_numpy_inside():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, slip):
            noise = np.random.rand()
            ctx.slope = slip * noise * np.cos(x.detach().numpy())
            return torch.from_numpy(noise * np.sin(x.detach().numpy()))

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.from_numpy(ctx.slope), None

    assert gw.check(Sine, (torch.randn(5), 1.0)).ok
    assert "1.001 times" in gw.check(Sine, (torch.randn(5), 1.001)).findings[0].message


def test_what_cannot_be_decided_does_not_pass():
    unseeded = wrapped(lambda x: x * np.random.default_rng().random())
    drowned = wrapped(single(lambda x: x + 3e6), torch.neg)
    for function in (unseeded, drowned):
        report = gw.check(function, torch.randn(4, 5))
        assert not report.ok and report.findings[0].kind in ("undecided", "wrong-gradient"), report
