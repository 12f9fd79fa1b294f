"""The verifier, tested with planted faults."""

import copy

import pytest
import torch
import torch.utils.checkpoint
from support import Net, function, rand

import gradwright as gw
from gradwright._capture.traces import Example
from gradwright._objects.compare import difference
from gradwright._ship.verify.oracle import Oracle


class Faulty(Net):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        y = super().forward(x) + x.sum(-1, keepdim=True)
        return y if self.fault is None else self.fault(self, x, y)


def with_backward(backward):
    return lambda model, x, y: function(lambda ctx, y: y.clone(), backward).apply(y)


FAULTS = {
    "the example.*outputs": lambda model, x, y: y * 1.001,
    "the example.*gradients": with_backward(lambda ctx, grad: grad * 1.001),
    "the example.*float64": lambda model, x, y: y.double(),
    "the example.*state": lambda model, x, y: (model.second.bias.data.add_(1), y)[1],
    "the example.*arguments": lambda model, x, y: (x.data.zero_(), y)[1],
    "no_grad": lambda model, x, y: y + (not torch.is_grad_enabled()),
    "eval": lambda model, x, y: y + (not model.training),
    "16 times": lambda model, x, y: y + (x.abs().max() > 10),
    "other sizes": lambda model, x, y: y + (len(x) != 2),
    "other sizes.*raises": lambda model, x, y: y.view(2, 3),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_is_caught(message):
    model = Faulty()
    oracle = Oracle(model, [Example((rand(2, 4),), {})], 1, [])
    assert not oracle.verify_here(lambda: copy.deepcopy(model)).guarded
    model.fault = FAULTS[message]
    with pytest.raises(gw.Mismatch, match=message):
        oracle.verify_here(lambda: copy.deepcopy(model))


def test_a_guard_that_stops_a_trial_is_reported(tmp_path):
    shipment = gw.ship(lambda x: x * {3: 2.0, 4: 3.0}[len(x)], rand(3), tmp_path / "model.pt")
    (assumption,) = shipment.assumptions
    assert assumption.startswith("x.size(0) is 3 (test_verification.py")
    assert shipment.verified.guarded == (f"other sizes: [4] (it assumes that {assumption})",)


def test_rounding_noise_is_no_difference_but_nan_is():
    expected = {"gradients": [torch.tensor([1e-8]), torch.tensor([3.0])]}
    assert difference({"gradients": [torch.tensor([-2e-8]), torch.tensor([3.0])]}, expected) is None
    assert "nan instead of 3" in str(
        difference({"gradients": [torch.tensor([1e-8]), torch.tensor([torch.nan])]}, expected)
    )


def test_a_trial_on_which_eager_never_ends_is_dropped(monkeypatch):
    monkeypatch.setattr("gradwright._ship.verify.oracle.MIN_PATIENCE", 0.2)

    def model(x):
        while x.abs().max() > 10:
            x = -x
        return x * 2

    labels = [answer.trial.label for answer in Oracle(model, [Example((torch.ones(3),), {})], 1, []).answers]
    assert "perturbed values" in labels and "values 16 times as large" not in labels


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.unused = torch.nn.Parameter(torch.ones(300_000)), torch.nn.Parameter(torch.ones(2))
        self.factor, self.gives_zeros = torch.ones(300_000), False

    def forward(self, x):
        weight = function(lambda ctx, w: w.clone(), lambda ctx, grad: grad * self.factor).apply(self.weight)
        return weight * x.sum() + (0 * self.unused.sum() if self.gives_zeros else 0)


@pytest.mark.parametrize("room", [0, 1 << 30], ids=["asked again", "kept"])
def test_every_element_is_compared_and_none_is_not_zero(room, monkeypatch):
    monkeypatch.setattr("gradwright._ship.verify.oracle.ROOM", room)
    model, one_wrong, zeros = Wide(), Wide(), Wide()
    one_wrong.factor[123_457], zeros.gives_zeros = -1, True
    oracle = Oracle(model, [Example((torch.ones(2),), {})], 1, [])
    assert oracle.verify_here(Wide).order == 1
    with pytest.raises(gw.Mismatch, match="1 of 300000 elements differ"):
        oracle.verify_here(lambda: one_wrong)
    with pytest.raises(gw.Mismatch, match=r"unused.*a tensor instead of None"):
        oracle.verify_here(lambda: zeros)


def test_a_file_is_compared_in_a_fresh_process_with_answers_that_are_not_kept(monkeypatch, tmp_path):
    monkeypatch.setattr("gradwright._ship.verify.oracle.ROOM", 0)
    model = Net()
    assert "after eval()" in gw.ship(model, rand(2, 4), tmp_path / "model.pt").verified.matched
    with pytest.raises(gw.Mismatch, match="outputs"):
        Oracle(Net(), [Example((rand(2, 4),), {})], 1, []).verify_fresh(tmp_path / "model.pt")


def test_a_backward_that_rejects_autograd_grad_is_compared_through_backward():
    def model(x, slope=2):
        return torch.utils.checkpoint.checkpoint(lambda x: x.sin() + (slope - 2) * (x - x.data), x, use_reentrant=True)

    oracle = Oracle(model, [Example((rand(3),), {})], 1, [])
    assert oracle.verify_here(lambda: model).order == 1
    with pytest.raises(gw.Mismatch, match="gradients"):
        oracle.verify_here(lambda: lambda x: model(x, slope=3))


def test_gradients_that_eager_cannot_give_are_not_reported_as_equal():
    def model(x):
        return x.sigmoid().add_(1)

    oracle = Oracle(model, [Example((rand(3),), {})], 1, [])
    verified = oracle.verify_here(lambda: model)
    assert verified.order == 0
    assert "the example (no gradients, since eager raises there)" in verified.matched
    with pytest.raises(gw.Mismatch, match="gives gradients, where eager's backward raises"):
        oracle.verify_here(lambda: lambda x: x.sigmoid() + 1)
