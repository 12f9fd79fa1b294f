"""Each Function and each `gw.op` is one node, with attributes that its body reads."""

import onnx
import pytest
import torch
from onnx_support import assert_like_eager, attributes, named_nodes, runner
from support import Spike, rand

import gradwright as gw


class Window(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha, power, closed, kind):
        inside = x.abs() <= 1 / alpha if closed else x.abs() < 1 / alpha
        ctx.save_for_backward(inside)
        ctx.alpha = alpha
        return inside * (x**power if kind == "power" else x.flatten().sum()) * alpha

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * ctx.alpha, None, None, None, None


def window(x, alpha=0.3):
    return Window.apply(x, alpha, 2, True, "power")


def operators(function):
    return {node.op_type for node in function.node}


def test_a_function_is_one_node_with_its_scalars_as_attributes(ship):
    path = ship(window, rand(3, 4), vjp=True).path
    onnx.checker.check_model(path, full_check=True)
    (node,), (function,) = named_nodes(path), onnx.load(path).functions
    assert (node.domain, node.op_type, list(function.input), len(node.output)) == ("gradwright", "Window", ["x"], 1)
    found = attributes(node)
    derived = [found.pop(name) for name in list(found) if name.startswith("derived")]
    assert derived == [torch.tensor([0.3, 1 / 0.3]).tolist()]
    assert found == {"alpha": pytest.approx(0.3), "power": 2, "closed": 1, "kind": b"power"}
    assert {inner.domain for inner in function.node} == {""}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_floats_keep_all_their_bits(ship, dtype):
    run = runner(ship(window, rand(3, dtype=dtype), vjp=True).path)
    kink = torch.tensor([1 / 0.3, -1 / 0.3], dtype=dtype)
    x = torch.cat([kink, kink.nextafter(kink * 2), kink.nextafter(kink / 2)]).requires_grad_()
    assert_like_eager(run, window, x, vjp=True, rtol=0, atol=0)


def test_the_body_reads_its_attribute(ship):
    model = onnx.load(ship(window, torch.randn(3)).path)
    (alpha,) = [a for node in model.graph.node for a in node.attribute if a.name == "alpha"]
    alpha.f = 2.0
    assert_like_eager(runner(model.SerializeToString()), lambda x: window(x, 2.0), torch.linspace(-1, 1, 9))


def test_calls_share_a_body_where_they_can(ship):
    def model(x, y):
        return window(x, 0.5) + window(x[0], 0.7), window(y), Window.apply(x, 0.5, 2, False, "sum")

    path = ship(model, (rand(3, 4), rand(5, dtype=torch.float64)), vjp=True).path
    assert [node.op_type for node in named_nodes(path)] == ["Window", "Window", "Window_2", "Window_3"]
    assert_like_eager(runner(path), model, rand(2, 6), rand(1, dtype=torch.float64), vjp=True)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right, shape):
        return (left * right).reshape(shape), left.argmax()

    @staticmethod
    def backward(ctx, grad, _):
        return None, None, None


def test_repeated_inputs_sizes_and_unused_outputs_stay_in_the_signature(ship):
    def model(x):
        return Product.apply(x, x, (x.size(1), x.size(0)))[0]

    path = ship(model, torch.randn(3, 4)).path
    (function,) = onnx.load(path).functions
    assert (list(function.input), len(function.output)) == (["left", "right", "shape0", "shape1"], 2)
    assert {"left", "right"} <= {name for node in function.node for name in node.input}
    assert_like_eager(runner(path), model, torch.randn(5, 2))


def test_a_node_inside_a_loop(ship):
    def model(x):
        total = x[0]
        for row in x:
            total = total + window(row)
        return total

    path = ship(model, torch.randn(3, 4)).path
    (loop,) = [node for node in onnx.load(path).graph.node if node.op_type == "Loop"]
    assert [node.op_type for node in attributes(loop)["body"].node if node.domain] == ["Window"]
    assert_like_eager(runner(path), model, torch.randn(8, 2))


@gw.op(name="Blend", domain="acme")
def blend(first, second, weight=0.3, squash=True):
    mixed = first * weight + second * (1 - weight)
    return mixed.tanh() if squash else mixed


@pytest.mark.parametrize("vjp", [False, True])
def test_an_op_from_a_function(ship, vjp):
    def model(x, y):
        return blend(blend(x, y), x.exp(), weight=0.6) * 2

    path = ship(model, (rand(3, 4), rand(3, 4)), vjp=vjp).path
    (function,) = onnx.load(path).functions
    assert (function.domain, function.name, list(function.input)) == ("acme", "Blend", ["first", "second"])
    assert [attributes(node)["weight"] for node in named_nodes(path)] == pytest.approx([0.3, 0.6])
    assert_like_eager(runner(path), model, rand(5, 2), rand(5, 2), vjp=vjp)


@gw.op
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        return Spike.apply(self.linear(x)) + x.sin()


@pytest.mark.parametrize("vjp", [False, True])
def test_an_op_from_a_module_takes_its_weights_and_keeps_the_nodes_inside(ship, vjp):
    model = torch.nn.Sequential(Block(), Block())
    path = ship(model, rand(3, 4), vjp=vjp).path
    nodes, functions = named_nodes(path), {function.name: function for function in onnx.load(path).functions}
    assert [(n.op_type, *n.input[1:]) for n in nodes] == [
        ("Block", f"{i}.linear.weight", f"{i}.linear.bias") for i in "01"
    ]
    assert "Spike" in operators(functions["Block"]) and len(onnx.load(path).functions) == 2
    assert_like_eager(runner(path), model, rand(6, 4), vjp=vjp)


@gw.op
class Leak(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(4))

    def forward(self, x):
        self.level = self.level * 0.5 + x
        return self.level > 1


def test_an_op_returns_its_state_after_its_results(ship):
    path = ship(torch.nn.Sequential(Leak()), torch.randn(4), state=["0.level"]).path
    (node,) = named_nodes(path)
    assert len(node.output) == 2
    fired, level = runner(path)(torch.ones(4), torch.arange(4.0))
    assert (fired.tolist(), level.tolist()) == ([False, True, True, True], [1, 1.5, 2, 2.5])


def with_symbolic(symbolic, rounded):
    class Leaky(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, slope):
            return rounded(torch.where(x > 0, x, x * slope))

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    Leaky.symbolic = staticmethod(symbolic)
    return lambda x: Leaky.apply(x, 0.25)


def through_complex(x):
    """ONNX can't hold this."""
    return torch.complex(x, x).real.round()


def right(g, x, slope):
    return g.op("Round", g.op("LeakyRelu", x, alpha_f=slope)).setType(x.type())


def wrong_at_ties(g, x, slope):
    return g.op("Floor", g.op("Add", g.op("LeakyRelu", x, alpha_f=slope), g.op("Constant", value_t=torch.tensor(0.5))))


def wrong_at_one_value(g, x, slope):
    return g.op("Where", g.op("Equal", x, torch.tensor(77.25)), x, right(g, x, slope))


def test_the_body_comes_from_forward_where_onnx_can_hold_that(ship):
    model = with_symbolic(wrong_at_one_value, torch.round)
    assert_like_eager(runner(ship(model, rand(3, 4)).path), model, torch.tensor([[77.25, -2.5]]))


def test_a_symbolic_stands_in_for_a_forward_that_onnx_cannot_hold(ship):
    model = with_symbolic(right, through_complex)
    shipment = ship(model, rand(3, 4), vjp=True)
    assert any("its own `symbolic`" in text for text in shipment.functions[0].assumptions), shipment
    assert "LeakyRelu" in operators(*onnx.load(shipment.path).functions)
    assert_like_eager(runner(shipment.path), model, torch.tensor([[0.5, 2.5, -2, -6]], requires_grad=True), vjp=True)


@pytest.mark.parametrize(
    ("symbolic", "reason"),
    [
        (wrong_at_ties, "it differs from forward"),
        (lambda g, x, slope: g.op("acme::Leaky", x), "stock ONNX Runtime has no acme::Leaky"),
        (lambda g, x, slope: g.op("NoSuchOperator", x), "NoSuchOperator"),
        (lambda g, x, slope: x.node(), "it raises AttributeError"),
    ],
)
def test_a_symbolic_that_does_not_verify_is_refused(ship, symbolic, reason):
    with pytest.raises(gw.Unsupported, match=f"complex64, and the Function's `symbolic` can't stand in: .*{reason}"):
        ship(with_symbolic(symbolic, through_complex), rand(3, 4))
