"""`pytest --gradwright` and the marker, in a pytest of their own. And code whose asserts pytest has rewritten."""

import os
import re
import subprocess
import sys

import pytest
import torch
from support import rand

import gradwright as gw

PLUGIN = "gradwright._pytest_plugin"
TESTS = """
import unittest
import pytest, torch


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * grad * ctx.saved_tensors[0] ** 2, None


def nan():
    torch.zeros(1, requires_grad=True).sqrt().backward()


def overwritten():
    x = torch.ones(2, requires_grad=True).exp()
    x += 1
    x.sum().backward()


def test_healthy():
    Cube.apply(torch.randn(3, requires_grad=True), 3).sum().backward()


@pytest.mark.gradwright
def test_marked_wrong_gradient():
    Cube.apply(torch.randn(3, requires_grad=True), 2)


@pytest.mark.gradwright(check=False)
def test_not_checked():
    Cube.apply(torch.randn(3, requires_grad=True), 2)


def test_nan():
    nan()


@pytest.mark.gradwright(ignore="GW321")
def test_ignored():
    nan()


def test_crash():
    overwritten()


def test_raises():
    with pytest.raises(RuntimeError):
        overwritten()
    with pytest.raises(ValueError):
        nan()
        raise ValueError


def test_caught():
    try:
        overwritten()
    except RuntimeError:
        pass


def test_after_raises():
    with pytest.raises(ValueError):
        nan()
        raise ValueError
    nan()


@pytest.mark.xfail(strict=True)
def test_known():
    nan()


@pytest.mark.gradwright(chekc=False)
def test_misspelt():
    pass


class TestCase(unittest.TestCase):
    def test_unittest(self):
        nan()

    def test_assert_raises(self):
        self.assertRaises(RuntimeError, overwritten)
"""


def run_pytest(folder, text, *arguments):
    """The plug-in is named, and no other is loaded, so it makes no difference whether its entry point is installed."""
    (folder / "test_it.py").write_text(text)
    command = [sys.executable, "-m", "pytest", "-p", PLUGIN, "-v", "--strict-markers", *arguments]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    return done, dict(re.findall(r"(?m)^test_it.py::\S*test_(\w+) (PASSED|FAILED|XFAIL)", done.stdout))


def test_findings_fail_their_test_and_show_under_its_name(tmp_path):
    done, outcomes = run_pytest(tmp_path, TESTS, "--gradwright")
    failed = {"marked_wrong_gradient", "nan", "crash", "after_raises", "misspelt", "unittest"}
    assert {name for name, outcome in outcomes.items() if outcome == "FAILED"} == failed, done.stdout
    assert (len(outcomes), outcomes["known"], done.returncode) == (13, "XFAIL", 1)
    parts = re.split(r"(?m)^_+ \S*test_(\w+) _+$", done.stdout.partition("short test summary")[0])
    shown = {name: re.findall(r"error\[(GW\d+)", text) for name, text in zip(parts[1::2], parts[2::2], strict=True)}
    codes = {"marked_wrong_gradient": ["GW216"], "crash": ["GW311"], "misspelt": ["GW113"]}
    assert shown == {name: codes.get(name, ["GW321"]) for name in failed}


def test_without_the_flag_only_marked_tests_are_watched(tmp_path):
    _, outcomes = run_pytest(tmp_path, TESTS, "-k", "nan or marked or healthy", "-o", "gradwright_ignore=GW205")
    assert outcomes == {"healthy": "PASSED", "marked_wrong_gradient": "FAILED", "nan": "PASSED"}


def test_it_costs_nothing_unless_it_is_asked_for(tmp_path):
    text = "import sys\ndef test_idle():\n    assert not {'torch', 'gradwright._doctor'} & sys.modules.keys()\n"
    assert run_pytest(tmp_path, text)[1] == {"idle": "PASSED"}
    assert "no code GW9" in run_pytest(tmp_path, text, "-o", "gradwright_ignore=GW9")[0].stderr


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.dim() == 1, "a vector"
        assert (x > 0).all()
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, grad):
        return grad / (2 * ctx.saved_tensors[0])


class Rooted(torch.nn.Linear):
    def forward(self, x):
        assert x.shape[-1] == self.in_features
        return Root.apply(super().forward(x).exp()) if x.sum() > 0 else x[:2]


def test_rewritten_asserts_are_compiled():
    assert "@pytest_ar" in Root.forward.__code__.co_names
    op, x = gw.compile(Root, backend="portable"), rand(3).detach().exp().requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(op(x).sum(), x)[0], 0.5 / x.sqrt())
    assert op.backend == "portable"


def test_rewritten_asserts_are_shipped(tmp_path):
    model = Rooted(3, 2)
    gw.ship(model, (torch.ones(3),), tmp_path / "model.pt")
    loaded = torch.jit.load(tmp_path / "model.pt")
    for x in (torch.rand(3), -torch.rand(3)):
        torch.testing.assert_close(loaded(x), model(x))
    with pytest.raises((RuntimeError, torch.jit.Error)):
        loaded(torch.ones(2, 3))
