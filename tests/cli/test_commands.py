import json
import os
import subprocess
import sys

import pytest
import torch
from support import run_python

import gradwright as gw

MODEL = """
import torch

class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round() / x.dim()

    @staticmethod
    def backward(ctx, grad):
        return grad

def build():
    return lambda x: Round.apply(x) * 2, (torch.randn(3, requires_grad=True),)

def leaks():
    return lambda x: torch.tensor(x.tolist()), (torch.randn(3),)

def broken():
    return 1 / 0

class Negate(Round):
    @staticmethod
    def forward(ctx, x):
        return -x

def surrogate():
    return Round, (torch.randn(3),)

def wrong():
    return Negate.apply, (torch.randn(3),)

def three():
    return 1, 2, 3

def exits():
    raise SystemExit(0)

def alone():
    return torch.nn.ReLU()
"""


@pytest.fixture
def gradwright(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)

    def run(*arguments):
        command = [sys.executable, "-m", "gradwright", *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env={**os.environ, "NO_COLOR": "1"}
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.mark.parametrize(("target", "backend"), [("model.py:build", "portable"), ("model:build", "native")])
def test_ship_and_inspect(gradwright, tmp_path, target, backend):
    shipped = gradwright("ship", target, "out.pt", "--backend", backend)
    assert shipped.returncode == 0 and "Verifying in a fresh process" in shipped.stderr
    for text in (f"Round: {backend}", "assumes: x.dim() is 1 (model.py:7", "on cpu only", 'torch::jit::load("out.pt")'):
        assert text in shipped.stdout
    inspected = gradwright("inspect", "out.pt")
    assert inspected.returncode == 0 and set(shipped.stdout.splitlines()) <= set(inspected.stdout.splitlines())
    lines = shipped.stdout.partition("nothing but torch:\n")[2].partition("Load it in C++")[0].splitlines()
    code = "\n".join(["import json, torch", *(line[2:] for line in lines), "print(model(torch.tensor([1.2])).item())"])
    assert run_python(code, cwd=tmp_path, without_gradwright=True) == "2.0\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["ship", "model.py:leaks", "out.pt"], 1, "return lambda x: torch.tensor(x.tolist())"),
        (["ship", "model.py:broken", "out.pt"], 1, "return 1 / 0"),
        (["ship", "model.py:alone", "out.pt"], 2, "returned a ReLU"),
        (["ship", "model.py:three", "out.pt"], 2, "of length 3, not a pair"),
        (["ship", "model.py:exits", "out.pt"], 1, "raised SystemExit"),
        (["check", "model.py:exits"], 1, 'if __name__ == "__main__"'),
        (["check", "model.py:Round"], 2, "Round is a class"),
        (["check", "./model:wrong"], 2, "there is no module"),
        (["check", "model.py:wrong", "--json", "model.py"], 2, "would overwrite"),
        (["doctor", "--json", "model.py", "-m", "this"], 2, "would overwrite"),
        (["ship", "model.py:nothing", "out.pt"], 2, "has no function nothing"),
        (["ship", "nothing.py:build", "out.pt"], 2, "there is no file"),
        (["ship", "no.such:build", "out.pt"], 2, "there is no module"),
        (["ship", "model.py", "out.pt"], 2, "doesn't name a function"),
        (["inspect", "model.py"], 1, "is not a TorchScript or torch.export model"),
        (["check", "model.py:alone"], 2, "returns (function, args)"),
        (["check", "model.py:wrong", "--surrogate-for", "y"], 2, "names y, which no forward takes"),
        (["check", "model.py:wrong", "--html", "no/such.html"], 1, "there is no folder"),
        (["explain", "GW999"], 2, "there is no code GW999"),
        ([], 2, "usage"),
    ],
)
def test_failures(gradwright, tmp_path, arguments, status, message):
    done = gradwright(*arguments)
    assert done.returncode == status and message in done.stderr
    assert not (tmp_path / "out.pt").exists() and (tmp_path / "model.py").read_text() == MODEL


def test_files_that_can_not_be_run_as_they_are_named(gradwright, tmp_path):
    (tmp_path / "pack").mkdir()
    files = {"pack/__init__.py": "", "pack/net.py": "from . import other", "my-model.py": MODEL, "cells.ipynb": "{}"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert "package.module:build" in gradwright("ship", "pack/net.py:build", "out.pt").stderr
    assert "Rename the file" in gradwright("ship", "my-model.py:build", "out.pt", "--backend", "python").stderr
    assert "is a notebook" in gradwright("doctor", "cells.ipynb").stderr


def test_inspect_goes_by_what_is_in_a_file(gradwright, tmp_path):
    gw.ship(torch.nn.ReLU(), torch.ones(2), tmp_path / "out.pt")
    (tmp_path / "out.pt").rename(tmp_path / "out.pt2")
    text = gradwright("inspect", "out.pt2").stdout
    assert text.startswith("out.pt2: TorchScript") and "torch.jit.load" in text
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    assert "only what torch.save wrote" in gradwright("inspect", "weights.pt").stderr


def test_arguments_in_the_wrong_place():
    with pytest.raises(gw.GradwrightError, match="`path` is a Tensor"):
        gw.ship(torch.nn.ReLU(), "out.pt", torch.ones(2))
    with pytest.raises(gw.GradwrightError, match="kwargs="):
        gw.script(torch.nn.ReLU(), {"input": torch.ones(2)})


def test_check(gradwright, tmp_path):
    done = gradwright("check", "model.py:surrogate", "--json", "out.json", "--html", "out.html")
    assert done.returncode == 0 and "Where it works" in done.stdout and "Round: no problems found" in done.stdout
    kinds = {finding["kind"] for finding in json.loads((tmp_path / "out.json").read_text())["findings"]}
    assert kinds == {"surrogate", "compatibility"} and "numerical slope" in (tmp_path / "out.html").read_text()
    done = gradwright("check", "model.py:wrong")
    assert done.returncode == 1 and "has the wrong sign" in done.stdout


def test_explain_does_not_import_torch():
    code = "import sys, gradwright._cli as cli; cli.main(['explain', 'gw201']); print('torch' in sys.modules)"
    output = run_python(code)
    assert output.startswith("GW201: An output is kept on ctx") and "Wrong:" in output and output.endswith("False\n")


def test_help_and_inspect_do_not_import_torch():
    code = "import sys, gradwright, gradwright._cli, gradwright._ship.inspect; print('torch' in sys.modules)"
    assert run_python(code) == "False\n"
