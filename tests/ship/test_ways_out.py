"""`replace=` and `order=0`, and the refusals that offer them."""

import importlib
import sys

import numpy as np
import pytest
import torch
from exported_support import exported
from support import assert_equal, assert_matches, rand, run_python
from torch import nn

import gradwright as gw


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return torch.from_numpy(np.floor(x.detach().numpy()) * factor)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


class Twin(Kernel):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.floor() * factor


def plain_twin(x, factor):
    return (x.floor().detach() + (x - x.detach())) * factor


def helper(x):
    return Kernel.apply(x, 2.0)


class Layer(nn.Linear):
    def squash(self, x):
        return helper(x)

    def forward(self, x):
        return self.squash(super().forward(x))


class LayerTwin(nn.Linear):
    def forward(self, x):
        return plain_twin(nn.functional.linear(x, self.weight, self.bias), 2.0)


@pytest.mark.parametrize("convert", [gw.script, exported])
@pytest.mark.parametrize(
    "replace",
    [
        {Kernel: Twin},
        {Kernel: plain_twin},
        {helper: lambda x: plain_twin(x, 2.0)},
        {Layer.squash: lambda self, x: plain_twin(x, 2.0)},
        {Layer: LayerTwin},
    ],
)
def test_a_stand_in_is_recorded_in_place_of_its_original(replace, convert):
    model = nn.Sequential(Layer(4, 3))
    assert_matches(convert(model, rand(2, 4), replace=replace), model, rand(5, 4))


@pytest.mark.parametrize("wrong", [lambda x, factor: x * factor, lambda x, factor: x.floor() * factor + 0 * x])
def test_a_wrong_stand_in_is_a_mismatch(wrong, tmp_path):
    with pytest.raises(gw.Mismatch, match="stand-in"):
        gw.ship(helper, rand(4), tmp_path / "model.pt", replace={Kernel: wrong})
    assert not list(tmp_path.iterdir())


def test_a_stand_in_that_is_never_called_is_an_error():
    with pytest.raises(gw.GradwrightError, match="never call"):
        gw.script(lambda x: x * 2, rand(3), replace={Kernel: Twin})


@pytest.mark.parametrize("replace", [[Kernel], {"Kernel": Twin}, {Kernel: 3}])
def test_bad_stand_ins_get_a_clear_error(replace):
    with pytest.raises(gw.GradwrightError, match="replace"):
        gw.script(helper, rand(3), replace=replace)


class NumPyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(np.tanh(grad.numpy()))


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_order_0_needs_no_backward_and_has_none(suffix, tmp_path):
    model, x = nn.Linear(4, 2), torch.randn(5, 4)
    model.register_forward_hook(lambda module, args, output: NumPyBackward.apply(output))
    model.weight.register_hook(lambda grad: print(grad.numpy()))
    assert gw.ship(model, rand(2, 4), tmp_path / f"model{suffix}", order=0).verified.order == 0
    loaded = gw.load(tmp_path / f"model{suffix}")
    assert_equal(loaded(x), model(x))
    with pytest.raises(RuntimeError):
        loaded(x).sum().backward()


def test_a_refusal_in_a_package_names_the_callers_line_and_the_option(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    source = "import torch\ndef lookup(x):\n    return torch.from_numpy(x.detach().numpy() * 2)\n"
    (folder / "their_package.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "their_package", raising=False)
    package = importlib.import_module("their_package")

    def model(x):
        return package.lookup(x) + 1

    with pytest.raises(gw.Unsupported) as refusal:
        gw.ship(model, rand(3), tmp_path / "model.onnx")
    text = str(refusal.value)
    assert "return package.lookup(x) + 1" in text and "replace={their_package.lookup:" in text
    assert "python" not in refusal.value.findings[0].help


def test_the_command_takes_options_from_the_builder(tmp_path):
    source = """
import torch
def kernel(x):
    return torch.from_numpy(x.numpy() * 2)
def build():
    return (lambda x: kernel(x) + 1), (torch.ones(3),), {"replace": {kernel: lambda x: x * 2}, "order": 0}
"""
    (tmp_path / "model.py").write_text(source)
    run_python("from gradwright._cli import main; main()", "ship", "model.py:build", "model.pt", cwd=tmp_path)
    assert gw.load(tmp_path / "model.pt")(torch.ones(2)).tolist() == [3, 3]
