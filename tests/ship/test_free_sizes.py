"""Sizes that stay free in an exported graph: through padding, loops over time and grouped products."""

import math

import pytest
import torch
from exported_support import assert_exports, assumptions, is_native, reloaded
from support import Spike, assert_equal, assert_matches, observe, rand, run_python
from torch import nn
from torch.export import Dim
from torch.nn import functional

import gradwright as gw


def windows(x):
    extra = math.ceil(x.size(1) / 4) * 4 - x.size(1)
    if extra > 0:
        x = functional.pad(x, (0, extra))
    return Spike.apply(x).cumsum(1)


@pytest.mark.parametrize("width", [6, 8])
def test_padding_under_an_if_serves_both_sides(width):
    assert_exports(windows, (rand(2, width),), (rand(3, 12),), (rand(3, 9),))


def test_padding_that_is_skipped_where_it_would_add_something_raises():
    def model(x):
        if x.size(0) > 2:
            x = functional.pad(x, (0, 1))
        return x * 2

    loaded = reloaded(gw.export(model, rand(3, 4)))
    assert_matches(loaded, model, rand(5, 4))
    with pytest.raises(RuntimeError, match="pad nothing"):
        loaded(rand(2, 4))


def test_either_of_two_sizes_may_decide():
    def model(x):
        return x * 2 if x.size(0) > 4 or x.size(1) > 4 else x.sum()

    assert_exports(model, (rand(5, 2),), (rand(2, 6),))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.readout = nn.Linear(4, 3), nn.Parameter(torch.ones(3))

    def forward(self, frames):
        level, spikes, extra = frames.new_zeros(frames.size(1), 3), [], frames.new_zeros(3)
        for frame in frames:
            level = 0.5 * level + self.cell(frame)
            spikes.append(Spike.apply(level))
            level, extra = level - spikes[-1].detach(), extra + self.readout
        return torch.stack(spikes, 1), level, extra


ANY_LENGTH = {"frames": {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}}


def test_a_loop_is_unrolled_in_a_portable_file_and_counted_as_the_user_would():
    program = gw.export(Recurrent(), rand(5, 2, 4))
    assert not is_native(program) and "this loop runs 5 times" in assumptions(program)


@pytest.mark.parametrize("options", [{"backend": "native"}, {"dynamic_shapes": ANY_LENGTH}])
def test_a_loop_with_its_gradient_stays_a_loop_on_demand(options):
    program = assert_exports(Recurrent(), (rand(5, 2, 4),), (rand(9, 3, 4),), (rand(2, 2, 4),), **options)
    assert is_native(program)


def test_such_a_loop_trains_in_a_fresh_process_and_gives_none_where_eager_does(tmp_path):
    model, x = Recurrent(), torch.randn(7, 2, 4)
    gw.ship(model, [(rand(5, 2, 4),), (rand(3, 2, 4),)], tmp_path / "model.pt2")
    torch.save(x, tmp_path / "x")
    code = """
        import torch, gradwright as gw
        model = gw.load("model.pt2")
        model(torch.load("x"))[0].sum().backward()
        torch.save([parameter.grad for parameter in model.parameters()], "grads")
    """
    run_python(code, cwd=tmp_path)
    model(x)[0].sum().backward()
    assert model.readout.grad is None
    assert_equal(torch.load(tmp_path / "grads"), [parameter.grad for parameter in model.parameters()])


def test_such_a_loop_has_no_second_derivative():
    loaded = reloaded(gw.export(Recurrent(), rand(5, 2, 4), backend="native"))
    with pytest.raises(RuntimeError, match="second derivative"):
        observe(loaded, (rand(5, 2, 4),), order=2)


def test_a_loop_stays_a_loop_in_onnx(tmp_path):
    model, x = Recurrent(), torch.randn(9, 3, 4)
    gw.ship(model, torch.randn(5, 2, 4), tmp_path / "model.onnx")
    assert_equal(gw.load(tmp_path / "model.onnx")(x), model(x))


def test_a_loop_past_the_limit_is_refused_before_it_is_unrolled():
    def model(x):
        for _ in range(20_000):
            x = x * 0.999 + 0.1
        return x

    with pytest.raises(gw.Unsupported, match="this loop runs 20,000 times"):
        gw.export(model, rand(3), backend="portable")


def test_ship_fixes_the_sizes_that_it_is_told_to(tmp_path):
    gw.ship(windows, rand(2, 8), tmp_path / "model.pt2", dynamic_shapes={"x": {0: Dim.DYNAMIC}})
    loaded = gw.load(tmp_path / "model.pt2")
    assert_matches(loaded, windows, rand(5, 8))
    with pytest.raises((AssertionError, RuntimeError), match="8"):
        loaded(rand(2, 12))


def experts(rows, matrices, counts):
    return functional.grouped_mm(rows, matrices, offs=counts.cumsum(0).int())


def test_a_grouped_product_in_float32(tmp_path):
    def model(rows, matrices, counts):
        # Its backward wants a dense gradient.
        return experts(rows, matrices, counts).tanh()

    example = rand(8, 4), rand(3, 4, 4), torch.tensor([3, 1, 4])
    assert_exports(model, example, (rand(6, 4), rand(3, 4, 4), torch.tensor([4, 0, 2])))


def test_two_guards_with_one_message_get_two_names_in_onnx(tmp_path):
    def model(x, y):
        return x.view(y.size(0), -1).sum(1) * (x.size(0) // y.size(0))

    gw.ship(model, (torch.randn(6), torch.randn(2)), tmp_path / "model.onnx")
    args = torch.randn(12), torch.randn(3)
    assert_equal(gw.load(tmp_path / "model.onnx")(*args), model(*args))


def test_padding_is_guarded_if_the_model_could_tell_a_copy():
    def model(x):
        rows = x.t()
        extra = -rows.size(0) % 8
        if extra > 0:
            rows = functional.pad(rows, (0, 0, 0, extra))
        return rows * 2 if rows.is_contiguous() else rows

    loaded = reloaded(gw.export(model, rand(4, 3)))
    with pytest.raises((AssertionError, RuntimeError)):
        loaded(rand(4, 8))
