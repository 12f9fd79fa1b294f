"""NumPy and lists on values that follow from the weights alone."""

import numpy as np
import pytest
import torch
from support import assert_matches, rand, run_python
from torch import nn

import gradwright as gw


def nearest_power_of_two(scale):
    return torch.from_numpy(np.ldexp(1.0, np.frexp(scale.numpy())[1])).float()


class Rescale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.step = nearest_power_of_two(scale / 4)
        return (x / ctx.step).round() * ctx.step

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.step, None


class Layer(nn.Linear):
    def __init__(self, scale_of=lambda layer, x: layer.weight.detach().abs().amax(1), *, in_function=True):
        super().__init__(4, 3)
        self.scale_of, self.in_function = scale_of, in_function
        self.register_buffer("calls", torch.ones(3))

    def forward(self, x):
        y, scale = super().forward(x), self.scale_of(self, x)
        return Rescale.apply(y, scale) if self.in_function else y * nearest_power_of_two(scale) + max(scale.tolist())


@pytest.mark.parametrize("name", ["model.pt", "model.pt2"])
@pytest.mark.parametrize("in_function", [True, False])
def test_the_file_holds_until_the_weights_change(name, in_function, tmp_path):
    model = nn.Sequential(Layer(in_function=in_function), nn.Linear(3, 4), Layer(in_function=in_function)).eval()
    model[2].weight.data *= 9
    shipment = gw.ship(model, rand(5, 4), tmp_path / name)
    assert "the weights behind this tensor keep their values" in str(shipment)
    assert_matches(gw.load(tmp_path / name), model, rand(7, 4))
    code = """
        import sys, pytest, torch, gradwright as gw
        model, x = gw.load(sys.argv[1]), torch.ones(2, 4)
        weights = dict(model.named_parameters())
        weights["1.weight"].data *= 2
        model(x)
        weights["2.weight"].data *= 2
        with pytest.raises(Exception, match="the weights behind this tensor keep their values"):
            model(x)
    """
    run_python(code, name, cwd=tmp_path)


def through_a_view(layer, x):
    scale = layer.calls.clone()
    scale[:1].add_(x.detach().abs().max())
    return scale


def counting(layer, x):
    scale = layer.calls * 1
    return nearest_power_of_two(scale) + layer.calls.add_(1) * 0


CHANGING = {
    "the input": lambda layer, x: layer.calls * x.detach().abs().max(),
    "its size": lambda layer, x: layer.calls * len(x),
    "a write through a view": through_a_view,
    "random numbers": lambda layer, x: layer.calls + torch.rand(3),
    "a buffer that each call changes": counting,
}


@pytest.mark.parametrize("name", CHANGING)
@pytest.mark.parametrize("in_function", [True, False])
def test_values_that_change_from_call_to_call_are_refused(name, in_function, tmp_path):
    with pytest.raises(gw.Unsupported, match="GW101"):
        gw.ship(Layer(CHANGING[name], in_function=in_function).eval(), rand(5, 4), tmp_path / "model.pt")


def test_weights_that_are_being_trained_are_refused(tmp_path):
    with pytest.raises(gw.Unsupported, match=r'(?s)GW101.*backend="python"'):
        gw.ship(Layer(), rand(5, 4), tmp_path / "model.pt")


@pytest.mark.filterwarnings("ignore:gradwright runs Rescale as it is")
def test_a_compiled_model_follows_its_weights():
    model = Layer().eval()
    compiled = gw.compile(model)
    for _ in range(3):
        assert_matches(compiled, model, rand(5, 4))
        model.weight.data *= 3


def test_a_tensor_that_shares_a_buffers_memory_through_numpy_is_refused():
    def raised_to_the_input(layer, x):
        top = torch.from_numpy(layer.calls.numpy())
        return top.copy_(top.maximum(x.detach().max() / 100))

    with pytest.raises(gw.Unsupported, match="share its memory with another"):
        gw.script(Layer(raised_to_the_input).eval(), rand(5, 4))


def test_numpy_by_force_and_a_list_of_nothing():
    def scale_of(layer, x):
        return torch.tensor(layer.bias.numpy(force=True) ** 2 + 1 + len(layer.weight[:0].tolist()))

    model = Layer(scale_of).eval()
    assert_matches(gw.script(model, rand(5, 4)), model, rand(7, 4))
