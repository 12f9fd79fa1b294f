"""Gradient hooks that are plain tensor code go into the file."""

import pytest
import torch
from support import Spike, assert_equal, assert_matches, rand
from torch import nn

import gradwright as gw


def on_an_intermediate(x):
    hidden = x * 2
    if hidden.requires_grad:
        hidden.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return Spike.apply(hidden) + hidden.sin()


def masked():
    model, mask = nn.Linear(4, 3), torch.rand(3, 4) > 0.5
    model.weight.register_hook(lambda grad: grad * mask)
    return model


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
@pytest.mark.parametrize("build", [lambda: on_an_intermediate, masked])
def test_a_hook_is_carried(build, suffix, tmp_path):
    model = build()
    gw.ship(model, rand(2, 4), tmp_path / f"model{suffix}")
    assert_matches(gw.load(tmp_path / f"model{suffix}"), model, rand(5, 4))


@pytest.mark.parametrize("convert", [gw.script, gw.export])
def test_a_result_that_would_share_the_hooked_parameter_is_refused(convert):
    with pytest.raises(gw.Unsupported, match="run its hook twice"):
        convert(masked(), rand(2, 4))


def test_a_hook_on_a_parameter_must_be_linear_since_eager_gives_it_the_sum_over_all_calls(tmp_path):
    model = nn.Linear(4, 3)
    model.weight.register_hook(lambda grad: grad.clamp(-1, 1))
    with pytest.raises(gw.Unsupported, match="isn't linear"):
        gw.ship(model, rand(2, 4), tmp_path / "model.pt")


def test_a_hook_with_an_effect_is_refused():
    seen = []

    def model(x):
        hidden = x * 2
        hidden.register_hook(seen.append)
        return hidden.sin()

    with pytest.raises(gw.Unsupported, match="GW104"):
        gw.script(model, rand(3))


def test_a_hook_on_a_parameter_is_no_obstacle_where_it_gets_no_gradient(tmp_path):
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    model.weight.register_hook(lambda grad: print(grad.numpy()))
    gw.ship(model, torch.randn(2, 4), tmp_path / "model.onnx")
    assert_equal(gw.load(tmp_path / "model.onnx")(x), model(x))


def test_the_hooks_of_a_parameter_run_in_their_order(tmp_path):
    model = masked()
    model.weight.register_hook(lambda grad: grad - grad.mean())
    gw.ship(model, rand(2, 4), tmp_path / "model.pt")
    assert_matches(gw.load(tmp_path / "model.pt"), model, rand(5, 4))


def hooked_twice(x):
    hidden = x * 2
    hidden.register_hook(lambda grad: grad * 2)
    hidden.register_hook(lambda grad: grad.clamp(-1, 1))
    return hidden * hidden


def hooked_under_no_grad(x):
    hidden = x * 2
    with torch.no_grad():
        hidden.register_hook(lambda grad: grad * 2)
    return torch.where(x > -9, x, hidden)


def differentiated_by_the_hooked(x):
    hidden = x * 2
    hidden.register_hook(lambda grad: grad.clamp(-1, 1))
    return torch.autograd.grad((hidden * hidden).sum(), hidden, create_graph=True)[0]


@pytest.mark.parametrize("model", [hooked_twice, hooked_under_no_grad, differentiated_by_the_hooked])
def test_a_hook_that_only_the_example_could_not_tell_from_eagers_is_refused(model):
    with pytest.raises(gw.Unsupported, match="GW104"):
        gw.script(model, rand(3, scale=0.001))
