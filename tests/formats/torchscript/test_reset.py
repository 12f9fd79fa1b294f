"""`reset_state()` on a converted model."""

import pytest
import torch
from support import Net, Spike, assert_equal, rand
from torch import nn

import gradwright as gw
from gradwright._ship.files import RECORDS


class Neuron(nn.Module):
    last: torch.Tensor | None

    def __init__(self):
        super().__init__()
        self.norm, self.steps, self.batches, self.last = nn.BatchNorm1d(3), 0, 0, None
        self.register_buffer("potential", torch.zeros(3))
        self.register_buffer("trace", torch.ones(3))

    def forward(self, x):
        if self.training:
            self.batches += 1
        self.steps += 1
        self.potential = self.potential * 0.5 + self.norm(x).mean(0) + x[0]
        self.trace.mul_(0.9)
        last = self.last
        self.last = x
        return Spike.apply(self.potential) + self.potential * self.trace * self.steps + (x if last is None else last)


@pytest.mark.parametrize("method", ["scripted", "traced"])
def test_it_resets_the_stream_and_keeps_what_was_learnt(method, tmp_path):
    model, x = Neuron(), rand(4, 3)
    if method == "traced":
        model.register_forward_hook(lambda module, args, output: None)
    gw.save(gw.script(model, x), tmp_path / "model.pt")
    loaded, x = gw.load(tmp_path / "model.pt").double(), x.double()
    assert RECORDS[loaded]["method"] == method
    assert "when trace held more than zeros" in RECORDS[loaded]["assumptions"][-1]
    assert_equal([loaded(x), loaded(x)], [model.double()(x), model(x)])
    fresh = Neuron().double().eval()
    fresh.norm.load_state_dict(model.norm.state_dict())
    loaded.eval().reset_state()
    assert_equal([loaded(x), loaded(x * 2), loaded.batches], [fresh(x), fresh(x * 2), 2])
    assert list(loaded.state_dict()) == list(model.state_dict())


def test_a_model_without_such_state_has_no_such_method():
    assert not hasattr(gw.script(nn.Sequential(Net(), nn.BatchNorm1d(3)), rand(5, 4)), "reset_state")
