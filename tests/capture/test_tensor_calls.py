"""Calls from Python reach the ATen operator that PyTorch's own argument parser would."""

import pytest
import torch
import torch.nn.functional as F
from support import ENGINES, assert_matches, function, rand, recorded


def indexing(x):
    order = x[0, 0].argsort()
    rows = torch.arange(x.size(0))
    return [
        x[1],
        x[-1, 1:, ::2],
        x[..., None, 0],
        x[None, ..., 1, None],
        x[:, None, -2:],
        x[..., order],
        x[rows, :, order[0]],
        x[rows, 0, rows * 0],
        x[[0, 1], [1, 0]],
        x[x > 0],
        x[x[:, 0, 0] > 0, 1],
        x[:, x[0] > 0],
        x[x.sum() > 0],
        x[: x.size(0) // 2],
    ]


def assignment(x):
    y = x.clone()
    y[0] = 1
    y[:, 1] = x[0, 0]
    y[..., 0] += 2
    y[y > 1] = 0.5
    y[x[:, 0, 0] > 0] = -1
    y[x < 0] = -x[x < 0]
    y[[0, 1], 0] = 7
    y[1, 1] = x[:1, :1, :]
    y[x.sum() > 1e9] = 3
    return [y]


def operators(x):
    mask, whole = x > 0, (x * 5).long()
    floats = [2 - x, 2 / x, 2**x, x**2, x // 0.3, x % 0.3, 5 % x, -x, +x, abs(x), x @ x.mT, torch.div(1, x), x > 1]
    return [*floats, ~mask, mask & (x < 1), mask | True, mask ^ mask, whole << 1, whole // 2, 7 - whole, whole / 2]


def conversions(x):
    casts = [x.double(), x.to(torch.int32), x.to(x.long()), x.type(torch.float64), x.type_as(x.double()), x.bool()]
    return [*casts, x.to("cpu", torch.float16), x.to(dtype=float), x.type("torch.DoubleTensor"), x.cpu(), x.data + 1]


def creation(x):
    n = x.size(0)
    literals = [torch.tensor([[1, 2], [3, n]]), torch.tensor(n / 2), torch.tensor([True, False]), torch.tensor([])]
    legacy = [torch.FloatTensor([1, 2]), x.new(n, 2).zero_(), x.new_tensor([0.5, n]), torch.as_tensor(1e300)]
    return [*literals, *legacy, torch.zeros(n, 2), torch.full((n,), 2), torch.eye(n), torch.linspace(0, 1, n)]


def signatures(x):
    values, indices = x.max(dim=1)
    reductions = [x.sum(), x.sum(1), x.sum((0, 1), True), x.mean(axis=0, keepdims=True), x.std(0), x.norm(), x.norm(1)]
    others = [x.where(x > 0, 2 * x), torch.where(x > 0, 1.0, x), x.add(x, alpha=2), x.view(-1, 2), x.permute(2, 0, 1)]
    out = torch.empty(0)
    torch.mul(x, x, out=out)
    return [*reductions, *others, values, indices, x.sort().values, out, *x.chunk(2, -1), *torch.where(x > 0)]


def functional(x):
    layers = [F.softmax(x, -1), F.pad(x, (1, 2)), F.normalize(x), F.layer_norm(x, x.shape[-1:]), F.max_pool1d(x, 2)]
    more = [F.gelu(x, approximate="tanh"), F.interpolate(x, scale_factor=2.0), F.mse_loss(x, x * 2), F.dropout(x)]
    return [*layers, *more, torch.einsum("abc,abd->cd", x, x), torch.linalg.norm(x), torch.special.erf(x)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("calls", [indexing, assignment, operators, conversions, creation, signatures, functional])
def test_calls(calls, engine):
    fn = function(lambda ctx, x: tuple(calls(x)), lambda ctx, *grads: None)
    assert_matches(recorded(fn, engine, rand(2, 3, 4)), fn.apply, rand(5, 4, 6))


@pytest.mark.parametrize("engine", ENGINES)
def test_elementwise_code_is_free_of_rank_and_dtype(engine):
    def forward(ctx, x):
        y = x.clone()
        y[x < 0] = 0
        return (y > 0.5).to(x.dtype) + y[..., None].squeeze(-1)

    fn = function(forward)
    apply = recorded(fn, engine, rand(3, 4))
    for x in (rand(), rand(0), rand(2, 3, 4, dtype=torch.float64), rand(5, dtype=torch.bfloat16)):
        assert_matches(apply, fn.apply, x)


def test_an_item_keeps_its_python_type_or_raises():
    fn = function(lambda ctx, x, n: x * n.item(), lambda ctx, grad: (grad, None))
    with pytest.raises(RuntimeError, match=r"n\.dtype is torch\.int64"):
        recorded(fn, "interpreter", rand(2), torch.tensor(2))(rand(2), torch.tensor(2.5))
