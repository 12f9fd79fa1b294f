"""What is on disk survives a process that is killed, a full disk and a read-only folder."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import Clip, Net, Spike, assert_matches, function, rand, run_python

import gradwright as gw

TESTS = Path(__file__).parent.parent


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def path(tmp_path):
    """A native file of `Net()`."""
    gw.save(gw.script(Net(), rand(2, 4), backend="native"), tmp_path / "model.pt")
    return tmp_path / "model.pt"


KILL_AT_EACH_STEP = """
import itertools, multiprocessing, os, pathlib, shutil, signal, sys, torch, gradwright as gw
from support import Clip, Net

start = pathlib.Path(sys.argv[1])
scripted = gw.script(Net(Clip), torch.ones(2, 4))

def save(path, steps):
    def count(event, args):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and str(path.parent) in str(args[0]):
            if next(done) == steps:
                os.kill(os.getpid(), signal.SIGKILL)
    done = itertools.count()
    sys.addaudithook(count)
    gw.save(scripted, path)

for steps in itertools.count():
    path = shutil.copytree(start.parent, pathlib.Path(sys.argv[2], str(steps))) / start.name
    child = multiprocessing.get_context("fork").Process(target=save, args=(path, steps))
    child.start()
    child.join()
    if child.exitcode == 0:
        break
"""


def test_a_save_that_is_killed_at_any_step_leaves_a_pair_and_the_next_one_tidies(path, tmp_path_factory, monkeypatch):
    folder, scripted, kinds = tmp_path_factory.mktemp("killed"), gw.script(Net(Clip), rand(2, 4)), set()
    run_python(KILL_AT_EACH_STEP, path, folder, cwd=TESTS)
    assert len(os.listdir(folder)) > 20
    for left in folder.glob("*/model.pt"):
        kinds.add(next(line for line in gw._ship.files.RECORDS[gw.load(left)]["functions"])["name"])
        gw.save(scripted, left)
        assert sorted(os.listdir(left.parent)) == ["model.pt", "model.pt.ops"]
    assert kinds == {"Spike", "Clip"}


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_write_that_fails_names_the_cause_and_loses_nothing(tmp_path, monkeypatch, suffix, number):
    convert, path = gw.script if suffix == ".pt" else gw.export, tmp_path / f"model{suffix}"
    model = convert(Net(Clip), rand(2, 4))
    gw.save(model, path)
    before, calls = contents(tmp_path), []

    def fail(*args, **kwargs):
        calls.append(args)
        if len(calls) > 2 or number == errno.EROFS:
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync" if number == errno.ENOSPC else "mkdir", fail)
    with pytest.raises(gw.GradwrightError, match=f"can't write .*{os.strerror(number)}"):
        gw.save(model, path)
    assert contents(tmp_path) == before


def test_two_functions_of_one_name_and_one_path_shipped_twice(tmp_path):
    doubles = function(lambda ctx, x: x.clone(), lambda ctx, grad: grad.relu() * 2, name="Spike")
    models, loaded = [Net(doubles), Net(Spike)], []
    for model in models:
        gw.save(gw.script(model, rand(2, 4), backend="native"), tmp_path / "model.pt")
        loaded.append(gw.load(tmp_path / "model.pt"))
    for each, model in zip(loaded, models, strict=True):
        assert_matches(each, model, rand(3, 4))


ENDLESS = """
import pathlib, torch

class Settle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.clone()
        while (y != 0).any():
            y = y - y.sign()
        return x + y

    @staticmethod
    def backward(ctx, grad):
        return grad

def build():
    return lambda x: Settle.apply(x), (torch.tensor([1.0, 2.0], requires_grad=True),)

def slow():
    import gradwright._ship.verify.oracle as oracle
    oracle.MIN_PATIENCE, start = 600, oracle.deadline
    oracle.deadline = lambda seconds: (seconds and pathlib.Path("started").touch(), start(seconds))[1]
    return build()
"""


def test_ctrl_c_stops_a_verification_that_is_in_an_endless_loop(path):
    (path.parent / "endless.py").write_text(ENDLESS)
    before = path.read_bytes()
    command = [sys.executable, "-m", "gradwright", "ship", "endless.py:slow", "model.pt"]
    with subprocess.Popen(command, cwd=path.parent, stderr=subprocess.PIPE) as process:
        while not (path.parent / "started").exists() and process.poll() is None:
            time.sleep(0.1)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
        assert process.returncode == 130 and b"Traceback" not in errors, errors
    assert path.read_bytes() == before


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_a_loop_that_never_ends_on_other_values_does_not_stop_a_conversion(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("gradwright._ship.verify.oracle.MIN_PATIENCE", 0.2)
    (tmp_path / "endless.py").write_text(ENDLESS)
    scope = {}
    exec(compile(ENDLESS, tmp_path / "endless.py", "exec"), scope)
    converted = (gw.script if suffix == ".pt" else gw.export)(*scope["build"]())
    matched = gw._ship.files.RECORDS[converted]["verified"]["matched"]
    assert "the example" in matched and "perturbed values" not in matched
