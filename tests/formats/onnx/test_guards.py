"""What a file assumes is checked when it runs, and what ONNX can't hold is refused."""

import contextlib

import onnxruntime
import pytest
import torch
from onnx_support import assert_like_eager, runner
from support import line_of, rand

import gradwright as gw
from gradwright._ir.graph import GUARD_PREFIX


def failure(run, *inputs):
    with pytest.raises(Exception, match="ONNXRuntimeError") as caught:
        run(*inputs)
    return str(caught.value)


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_sizes_that_must_be_equal(ship, level):
    def model(x, y):
        return x + y if x.size(0) == y.size(0) else x - y

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    run = runner(ship(model, (torch.randn(3), torch.randn(3))).path, options)
    assert_like_eager(run, model, torch.randn(5), torch.randn(5))
    assert_like_eager(run, model, torch.randn(0), torch.randn(0))
    for size in (1, 4):
        assert f"{GUARD_PREFIX}y.size(0) == x.size(0)" in failure(run, torch.randn(5), torch.randn(size))


class BySize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if x.size(0) == 7:
            return x * 7
        return x * 2 if x.size(0) > 2 else x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad


def test_a_decision_on_sizes_inside_a_function(ship):
    shipment = ship(lambda x: BySize.apply(x), torch.randn(4))
    run = runner(shipment.path)
    assert_like_eager(run, BySize.apply, torch.randn(9))
    assert "x.size(0) > 2" in shipment.assumptions
    assert f"{GUARD_PREFIX}x.size(0) > 2" in failure(run, torch.randn(2))
    assert "if x.size(0) == 7" in failure(run, torch.randn(7)).partition(GUARD_PREFIX)[2]


def test_conditions_on_sizes_outlast_the_removal_of_writes(ship):
    def model(x):
        return torch.nn.functional.pad(BySize.apply(x), (1, 1), "circular")

    run = runner(ship(model, rand(4, 3, 5), vjp=True).path)
    assert_like_eager(run, model, rand(5, 2, 6), vjp=True)
    assert f"{GUARD_PREFIX}x.size(0) > 2" in failure(run, torch.randn(2, 3, 5), torch.randn(2, 3, 7))


def test_an_export_that_fails_prints_nothing(ship, capfd):
    def model(x):
        return torch.nn.functional.interpolate(x, None, 1.7, "bicubic", recompute_scale_factor=True)

    with contextlib.suppress(gw.Unsupported):
        ship(model, rand(2, 3, 4, 4), vjp=True)
    assert capfd.readouterr() == ("", "")


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if (x < 0).any():
            raise ValueError("a negative number has no root")
        return x.sqrt()

    @staticmethod
    def backward(ctx, grad):
        return grad


def unused_root(x):
    Root.apply(x)
    return x + 1


@pytest.mark.parametrize("model", [lambda x: Root.apply(Root.apply(x)), unused_root])
def test_what_eager_raises_is_raised(ship, model):
    run = runner(ship(model, torch.rand(4)).path)
    assert_like_eager(run, model, torch.rand(6))
    assert "the code raises ValueError (test_guards.py:" in failure(run, torch.tensor([1.0, -1.0]))


def test_a_guard_in_a_branch_fails_only_if_that_is_taken(ship):
    def model(x):
        if x.sum() > 0:
            x = torch.linalg.inv(x)
        return x * 2

    run = runner(ship(model, torch.eye(3)).path)
    assert_like_eager(run, model, -torch.ones(2, 2))
    assert_like_eager(run, model, torch.eye(4) * 2)
    assert "singular" in failure(run, torch.ones(2, 2))


def test_a_batch_of_one_passes_through_attention(ship):
    model = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    assert_like_eager(runner(ship(model, rand(3, 5, 4), vjp=True).path), model, rand(1, 6, 4), vjp=True)


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x * 2
        return y + torch.rand_like(y)

    @staticmethod
    def backward(ctx, grad):
        return grad


def dropped(x):
    y = x.exp()
    return torch.nn.functional.dropout(y, training=True)


def filled(x):
    noise = torch.empty_like(x).normal_()
    return x + noise


def spectrum(x):
    square = x @ x.t()
    return torch.linalg.eigvalsh(square) + 1


def fourier(x):
    waves = torch.fft.rfft(x)
    return waves.abs()


@pytest.mark.parametrize(
    ("model", "reason", "line"),
    [
        (lambda x: Noisy.apply(x), "random numbers", "torch.rand_like(y)"),
        (dropped, "random numbers", "dropout(y"),
        (filled, "random numbers", "normal_()"),
        (spectrum, "ONNX has nothing like", "eigvalsh(square)"),
        (fourier, "complex64", "rfft(x)"),
    ],
)
def test_refusals_name_the_line_and_a_way_out(ship, tmp_path, model, reason, line):
    with pytest.raises(gw.Unsupported) as caught:
        ship(model, torch.randn(3, 4))
    (finding,) = caught.value.findings
    assert reason in finding.message and line in line_of(finding) and ".pt2" in finding.help
    assert not list(tmp_path.iterdir())


def test_back_ends(ship):
    assert ship(lambda x: Root.apply(x), torch.rand(3), backend="native").functions[0].backend == "portable"
    with pytest.raises(gw.Unsupported, match="can't run a Function's Python"):
        ship(lambda x: Root.apply(x), torch.rand(3), backend="python")


def test_what_an_engine_takes_for_granted_is_checked_on_tensors(ship):
    def model(a, b):
        return a * 2 if a is b else a - b * (2 if b.is_contiguous() else 3)

    x, y = rand(2, 2), rand(2, 2)
    loaded = gw.load(ship(model, (x, y)).path)
    torch.testing.assert_close(loaded(x, y), model(x, y))
    with pytest.raises(RuntimeError, match="the inputs are different tensors"):
        loaded(x, x)
    with pytest.raises(RuntimeError, match="the inputs are contiguous"):
        loaded(x, y.t())
    with pytest.raises(gw.Unsupported, match="asks whether two inputs are one tensor"):
        ship(model, (x, x))
