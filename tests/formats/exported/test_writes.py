"""Views, in-place operators and state, in a graph that overwrites nothing until its end."""

import copy
import dataclasses

import pytest
import torch
from exported_support import assert_exports, assumptions, exported, reloaded
from support import Spike, assert_equal, function, line_of, observe, rand
from torch import nn

import gradwright as gw


def through_views(x):
    y = x * 1
    row, tail = y[0], y.t()[1:]
    row.mul_(x[1])
    tail[:, -1] = 5
    y.diagonal().add_(1)
    y.view(-1)[::2] += 2
    return y, row * 1, tail.sum()


def through_parts(x):
    y = x.clone()
    first = y.narrow(1, 1, 2)
    first.sin_()
    y[y > 0] = 0.5
    y[x[:, 0] < 0] = 2
    y[torch.tensor([0, 1])] = x[0]
    return y + first.sum()


def unseen_by_autograd(x):
    y, z, w = x * 2, x * 3, x * 4
    y.data.copy_(y.round())
    with torch.no_grad():
        z[0].clamp_(-0.1, 0.1)
        scale = x.abs().mean()
    w.data = w.data.sign()
    return y * z * w * scale + x.detach()


def changing_shape(x):
    y = (x * 2).unsqueeze_(0).transpose_(0, 2)
    out = x.new_empty(0)
    torch.add(x.detach(), 1, out=out)
    return y * y, out


def overwriting_an_input(x):
    with torch.no_grad():
        x[0] = 0
    return x * x


def selecting_by_mask(x):
    y = torch.zeros_like(x)
    y[x > 0] = x[x > 0].sqrt()
    return y, x[x < 0].sum()


@pytest.mark.parametrize("model", [through_views, through_parts, unseen_by_autograd, changing_shape, selecting_by_mask])
def test_writes_and_their_gradients(model):
    assert_exports(model, (rand(3, 4),), (rand(5, 6),))


def test_an_input_that_eager_overwrites_is_overwritten():
    loaded, x = exported(overwriting_an_input, rand(3)), rand(4)
    assert_equal(observe(loaded, (x,)), observe(overwriting_an_input, (x,)))


def test_a_write_that_a_function_would_see_is_refused():
    def forward(ctx, x):
        ctx.x = x
        return x * 2

    fn = function(forward, lambda ctx, grad: grad * ctx.x)

    def model(x):
        hidden = x * 1
        y = fn.apply(hidden)
        hidden.add_(1)
        return y

    with pytest.raises(gw.Unsupported, match="keeps on ctx") as caught:
        gw.export(model, rand(3))
    assert line_of(caught.value.findings[0]) == "hidden.add_(1)"


class Neuron(nn.Module):
    def __init__(self, voltage):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 3), nn.BatchNorm1d(3)
        self.voltage, self.calls = voltage, 0

    def forward(self, x):
        self.calls += 1
        current = self.norm(self.linear(x)) * (2 if self.calls > 4 else 1)
        self.voltage = current if self.voltage is None else self.voltage * 0.9 + current
        return Spike.apply(self.voltage) + self.voltage


def stream(model, frames):
    outputs = [model(frame) for frame in frames]
    return outputs, torch.autograd.grad(sum(outputs).sum(), list(model.parameters())), model.state_dict()


def test_state_of_a_steady_shape_is_kept_with_its_gradient():
    model, frames = Neuron(torch.zeros(5, 3)), torch.randn(6, 5, 4)
    loaded = exported(model, frames[0])
    assert model.calls == 0
    assert_equal(stream(loaded, frames), stream(model, frames), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("start", [None, torch.zeros(3)])
def test_state_that_changes_its_shape_is_refused_with_the_way_out(start):
    with pytest.raises(gw.Unsupported, match=r"Pass state=\['voltage'\]"):
        gw.export(Neuron(start), torch.randn(5, 4))


def test_explicit_state_streams_at_any_batch_size():
    model = Neuron(None).eval()
    program = gw.export(model, torch.randn(5, 4), state=["voltage"])
    assert list(program.state_dict) == [*dict(model.named_parameters()), *dict(model.named_buffers())]
    loaded, eager, voltage = reloaded(program), copy.deepcopy(model), torch.zeros(2, 3)
    for frame in torch.randn(6, 2, 4):
        output, voltage = loaded(frame, voltage)
        assert_equal((output, voltage), (eager(frame), eager.voltage))


@pytest.mark.parametrize("state", ["voltage", ["missing"], ["linear.weight"], ["calls"], ["voltage", "voltage"]])
def test_wrong_names_of_state(state):
    with pytest.raises(gw.GradwrightError, match=r'state=\["neuron.voltage"\]'):
        gw.export(Neuron(None), torch.randn(5, 4), state=state)


class Scratch(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(0)

    def forward(self, x):
        start = torch.zeros_like(self.last if self.last.shape == x.shape else x)
        self.last = Spike.apply(x + start)
        return self.last


def test_state_whose_values_are_never_read_is_left_out():
    program = assert_exports(Scratch(), (rand(3),), (rand(5),))
    assert "last" not in assumptions(program)


@dataclasses.dataclass
class Step:
    spikes: torch.Tensor
    voltage: torch.Tensor


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.LSTMCell(4, 3), None

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        return Spike.apply(self.hidden[0])


def test_a_tuple_as_explicit_state():
    model = Cell()
    with pytest.raises(gw.Unsupported, match=r"Pass state=\['hidden'\]"):
        gw.export(model, torch.randn(5, 4))
    loaded, hidden = exported(model, torch.randn(5, 4), state=["hidden"]), (torch.zeros(2, 3), torch.zeros(2, 3))
    for frame in torch.randn(3, 2, 4):
        output, hidden = loaded(frame, hidden)
        assert_equal((output, hidden), (model(frame), model.hidden))


def test_a_dataclass_of_outputs_with_vjp():
    loaded = exported(lambda x: Step(Spike.apply(x), x * 3), rand(3), vjp=True)
    results = loaded(torch.tensor([0.5, -2.0]), torch.ones(2), torch.ones(2))
    assert [result.tolist() for result in results] == [[1, 0], [1.5, -6], [3.5, 3]]


class Binary(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.weight, self.change = nn.Parameter(torch.randn(4) * 3), change

    def forward(self, x):
        self.change(self.weight.data)
        return Spike.apply(x * self.weight) + self.weight


def test_onnx_takes_a_weight_that_is_clamped_but_not_one_that_decays(tmp_path):
    model, x = Binary(lambda weight: weight.clamp_(-1, 1)), torch.randn(2, 4)
    gw.ship(model, x, tmp_path / "model.onnx")
    assert_equal(gw.load(tmp_path / "model.onnx")(x), model(x))
    with pytest.raises(gw.Unsupported, match="keeps `weight` from call to call"):
        gw.ship(Binary(lambda weight: weight.mul_(0.999999)), x, tmp_path / "model.onnx")
