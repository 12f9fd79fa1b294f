"""What models keep and pass about, other than plain tensors and modules."""

import collections
import dataclasses

import pytest
import torch
from support import Net, Spike, assert_matches, rand
from torch import nn

import gradwright as gw
from gradwright._ship.files import RECORDS


class Scaled(collections.namedtuple("Scaled", "value scale signed")):
    def __new__(cls, value, scale, signed=True):
        return super().__new__(cls, value, torch.ones(1) if scale is None else scale, torch.tensor(signed))

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.cat:
            return function([item.value * item.scale for item in args[0]])
        plain = [arg.value * arg.scale if isinstance(arg, cls) else arg for arg in args]
        return function(*plain, **(kwargs or {}))

    def __radd__(self, other):
        return other + self.value


def test_an_object_that_takes_over_torch_functions():
    def model(x):
        scale = x.abs().max() if x.sum() > 0 else None
        if scale is None:
            scale = x.mean()
        scaled = Scaled(x, scale)
        y = torch.nn.functional.relu(scaled) if x.min() < 0 and scaled.signed.item() else torch.tanh(scaled)
        return y + x.mul(scaled), torch.cat([scaled, Scaled(x, None)])

    scripted = gw.script(model, rand(3))
    assert not RECORDS[scripted]["assumptions"]
    for x in (rand(4), rand(2).abs(), -rand(5).abs()):
        assert_matches(scripted, model, x)


class Recurrent(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.cell, self.hidden = nn.LSTMCell(3, 2), start

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        return Spike.apply(self.hidden[0]) + self.hidden[1]


@pytest.mark.parametrize("start", [None, (torch.ones(4, 2), torch.zeros(4, 2))])
def test_a_tuple_of_tensors_as_state(start):
    model, x = Recurrent(start), rand(4, 3)
    scripted = gw.script(model, x)
    assert model.hidden is start
    for _ in range(2):
        assert_matches(scripted, model, x)
        scripted.reset_state()
        model.hidden = start


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), 0

    def scaled(self, x):
        return x * self.calls if x.sum() > 0 else x

    def forward(self, x):
        self.calls += 1
        return self.scaled(self.layers(x) + x)


def test_a_script_submodule_in_a_traced_model(tmp_path):
    model = nn.Sequential(torch.jit.script(Counted()), Net())
    model[1].first = nn.Linear(3, 8)
    model.register_forward_hook(lambda module, args, output: output * 2)
    assert gw.ship(model, rand(4, 3), tmp_path / "model.pt").method == "traced"
    assert (model[0].calls, model[0].training, int(model[0].layers[1].num_batches_tracked)) == (0, True, 0)
    loaded = gw.load(tmp_path / "model.pt")
    assert_matches(loaded, model, rand(5, 3))
    assert_matches(loaded.eval(), model.eval(), rand(2, 3))


@dataclasses.dataclass
class Result:
    spikes: torch.Tensor
    rates: list


def test_a_dataclass_is_returned_as_a_named_tuple():
    def model(x):
        return Result(Spike.apply(x), [x.mean()])

    scripted = gw.script(model, rand(3))
    assert_matches(lambda x: scripted(x).spikes, lambda x: model(x).spikes, rand(5))
    assert_matches(lambda x: scripted(x).rates, lambda x: model(x).rates, rand(5))
