"""A float32 model has no float64 in its graph, and loses no more than rounding by that."""

import math

import onnx
import pytest
import torch
from fusing import define
from onnx_support import assert_like_eager, attributes, named_nodes, runner, translated
from support import function, rand
from torch.utils._pytree import tree_map

from gradwright._formats.onnx.graph import every_node
from gradwright._ir.graph import GUARD_PREFIX


def uses_float64(source):
    """By ONNX's own inference of types, and not by the test that `ship` makes."""
    model = onnx.load_model_from_string(source) if isinstance(source, bytes) else onnx.load(source)
    if "data_type: 11" in str(model):
        return True
    graphs = [onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model)).graph]
    graphs += [attribute.g for node in every_node(graphs[0].node) for attribute in node.attribute]
    return any(v.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for g in graphs for v in g.value_info)


def function_of(expression):
    """With a source to read, without which its sizes would be fixed."""
    return define(f"def Random(x):\n    return ({expression})\n", L=torch.linalg, math=math)


def narrow_runner(model, *example, **options):
    data = translated(model, example, **options)
    assert not uses_float64(data)
    return runner(data)


OPERATORS = """
x.log1p(), x.expm1(), x.log2(), x.log10(), x.atan2(x.flip(0) - 1), x.sinh(), x.cosh(), x.asinh(), (x + 1).acosh()
(x / 3).atanh(), x.hypot(x.flip(1)), x.logaddexp(x.flip(0)), x.erfc(), (x / 3).erfinv(), x.lgamma(), x.digamma()
F.softplus(x), F.logsigmoid(x), F.mish(x), F.elu(-x), x.var(1), x.std(), *torch.var_mean(x, 0)
x.cumsum(1), x[:3].cumprod(0), x.logcumsumexp(1), x.sort(1).values, x.topk(2).values, x.median(), x.frexp()[0]
x[0] + torch.arange(x.size(1)) * 0.25, torch.arange(-1, 1, 0.1) * x.sum(), torch.linspace(0, 1, 7) * x.sum()
F.interpolate(x[None], scale_factor=1.5, mode="linear"), F.layer_norm(x[:, :3], [3])
F.interpolate(x[None, None], scale_factor=0.7, mode="nearest-exact")
F.interpolate(x[None, None], (3, 4), mode="bilinear", antialias=True), F.avg_pool2d(x[None], 2)
L.solve(x @ x.t() / 50 + torch.eye(len(x)), x).sum(), L.cholesky(x[:2] @ x[:2].t() + torch.eye(2))
x / math.sqrt(x.size(1)), x * x.size(0) ** -0.5, x * (x.size(0) / (x.numel() - 1)), x * math.log(x.numel())
x / (x.max().item() + 1e-8), x * (127 / x.max().item()), x + int(x.max().item()), x * max(x.min().item(), 0.1)
F.scaled_dot_product_attention(x[None], x[None], x[None]), x * torch.tensor([0.1]), x.mean(0), F.normalize(x)
"""


@pytest.mark.parametrize("expression", OPERATORS.strip().splitlines(), ids=lambda text: text[:24])
def test_operators_and_their_gradients(expression):
    def given(*sizes):
        return (torch.rand(sizes) * 2 + 0.1).requires_grad_()

    model = function_of(expression)
    run = narrow_runner(model, given(4, 5), vjp=True)
    assert_like_eager(run, model, given(6, 10), vjp=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("expression", "values"),
    [
        ("x.cumsum(0)", [0.1] * 50_000),
        ("x.cumsum(0)", [1e8, 1.0, 1.0, -1e8, 1e-3]),
        ("x.cumprod(0)", [1e-30, 1e30, 1e30, 1e-30, 0.0, 1e38, 1e38]),
        ("x.var(), x.std()", [1e6 + n % 7 / 8 for n in range(5000)]),
        ("x.std(), x.var()", [0.1] * 777),
        ("x.std()", [3e38, 1e38, 2e38]),
        ("x.std()", [3e-30, 1e-30, 2e-30]),
        ("x.sort(stable=True), x.sort(stable=True, descending=True)", [math.nan, math.inf, 3.4028235e38] * 3),
        ("x.log2()", [2.0**n for n in range(-149, 128)]),
        ("torch.arange(-1, 1, 0.1)[:16] + x[0]", [0.0, 0.0]),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_where_plain_float32_would_lose_digits(expression, values):
    model = function_of(expression)

    def precise(x):
        return tree_map(lambda y: y.float() if y.is_floating_point() else y, model(x.double()))

    run, tolerance = narrow_runner(model, torch.rand(4)), 1e-7 if "arange" in expression else 0
    assert_like_eager(run, precise, torch.tensor(values), rtol=2e-6, atol=tolerance)


@pytest.mark.parametrize("share", [0.7, 0.1, 0.29, 1.1, 1 / 3, 2.5, -0.55])
def test_a_share_of_a_size_is_pythons(share):
    """`int(90 * 0.7)` is 62."""

    def model(x):
        product, zero = len(x) * share, x.sum()
        return zero + int(product), zero + math.floor(product), zero + math.ceil(product)

    run = narrow_runner(model, torch.zeros(7, 2, dtype=torch.int64))
    for n in [*range(0, 3000, 10), *range(3, 99, 3), 1700, 2**24 + 1]:
        assert_like_eager(run, model, torch.zeros(n, 2 if n < 3000 else 0, dtype=torch.int64))


def test_an_element_is_compared_and_subtracted_as_in_python():
    def model(x):
        number = x[0].item()
        tests = (number > 0.1, number >= 0.1, number < 0.7, number <= 0.7, number == 0.1, number == 0.5)
        return *(x * test for test in tests), x * 0 + (number - 0.1)

    run, near = narrow_runner(model, torch.rand(2)), torch.tensor([0.1, 0.7, 0.5])
    for value in torch.cat([near, near.nextafter(near * 2), near.nextafter(near * 0)]):
        assert_like_eager(run, model, value.expand(2).clone(), rtol=1e-6, atol=0)


def test_a_python_float_that_leaves_the_range_of_float32_raises():
    def model(x):
        return x / math.sqrt(x[0].item() * x[1].item())

    run = narrow_runner(model, torch.rand(2))
    assert_like_eager(run, model, torch.tensor([1e18, 1e19]))
    for size in (1e30, 1e-30):
        with pytest.raises(Exception, match=f"{GUARD_PREFIX}.*range of float32"):
            run(torch.tensor([size, size]))


def test_numbers_from_attributes_are_exact_and_follow_an_edit(ship):
    def forward(ctx, x, decay):
        return x * (1 - decay) + (x > math.pi / 2 * decay) if decay < 1 else x

    apply = function(forward).apply
    path = ship(lambda x: apply(x, 0.999999999), rand(3)).path
    assert not uses_float64(path)
    x = torch.tensor([-1e9, 1.0, math.pi / 2, 2.0])
    assert_like_eager(runner(path), lambda x: apply(x, 0.999999999), x, rtol=0, atol=0)
    assert attributes(*named_nodes(path))["decay"] == 1
    model = onnx.load(path)
    (decay,) = [a for node in model.graph.node for a in node.attribute if a.name == "decay"]
    decay.f = 0.5
    assert_like_eager(runner(model.SerializeToString()), lambda x: apply(x, 0.5), x)


@pytest.mark.parametrize(
    "expression", ["(x.double() * 0.1).sum(0).float()", "x * int(math.sqrt(x.numel()))", "x * (1 - 0.999 ** len(x))"]
)
def test_float64_stays_where_float32_could_be_wrong_and_ship_says_so(ship, expression):
    model = function_of(expression)
    shipment = ship(model, torch.rand(3, 4))
    assert uses_float64(shipment.path) and "note: it computes in float64" in str(shipment)
    assert_like_eager(runner(shipment.path), model, torch.rand(7, 7))


def test_a_float64_model_gets_no_such_note(ship):
    assert ship(lambda x: x * 0.1, torch.rand(3).double()).notes == ship(lambda x: x * 0.1, torch.rand(3)).notes == ()


def test_inlining_removes_the_float64_at_the_border_of_a_node(ship):
    def forward(ctx, x, scale, share):
        return x * scale + int(share * len(x))

    apply = function(forward).apply

    def model(x):
        return apply(x, 1 / math.sqrt(len(x)), 0.7)

    assert uses_float64(ship(model, torch.rand(5)).path)
    path = ship(model, torch.rand(5), inline=True).path
    assert not uses_float64(path)
    assert_like_eager(runner(path), model, torch.rand(90))
