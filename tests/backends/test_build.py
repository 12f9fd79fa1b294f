import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import Spike, capture, rand

import gradwright as gw
from gradwright._backends.native import build
from gradwright._backends.native.generate import generate


@pytest.fixture
def library():
    return generate(capture(Spike, rand(3)).programs[0])


@pytest.fixture
def cache(tmp_path, monkeypatch, library):
    """A new cache that has the runtime and no Function."""
    runtime, folder = build.runtime_binary(library.runtime), tmp_path / "a cache"
    (folder / runtime.parent.name).mkdir(parents=True)
    shutil.copy(runtime, folder / runtime.parent.name)
    monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(folder))
    return folder


def compiler(folder, body):
    path = folder / "compiler"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_a_missing_compiler_says_what_to_install(cache, library, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(gw.GradwrightError, match=r"(?s)not found.*apt install g\+\+"):
        build.function_binary(library)


def test_a_failing_compiler_is_quoted_and_leaves_nothing(cache, library, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", compiler(tmp_path, "echo 'error: no such option' >&2; exit 1"))
    with pytest.raises(gw.GradwrightError, match=r"(?s)no such option.*Install a C\+\+20 compiler"):
        build.function_binary(library)
    assert not list(cache.glob("*/libSpike*.so"))


def test_a_cache_that_cannot_be_made_is_named(library, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(gw.GradwrightError, match="Set GRADWRIGHT_CACHE_DIR"):
        build.function_binary(library)


def test_portable_needs_no_compiler(cache, monkeypatch):
    monkeypatch.setenv("CXX", "none")
    assert gw.script(lambda x: Spike.apply(x), rand(3))(torch.ones(2)).tolist() == [1, 1]


def test_racing_processes_share_one_build(cache, tmp_path):
    log = tmp_path / "builds"
    real = shutil.which(os.environ.get("CXX", "c++"))
    env = {**os.environ, "CXX": compiler(tmp_path, f'echo build >> "{log}"; sleep 2; exec "{real}" "$@"')}
    code = "import torch, support, gradwright as gw; print(gw.compile(support.Spike, backend='native')(torch.ones(2)))"
    tests = Path(__file__).parent.parent
    racers = [
        subprocess.Popen([sys.executable, "-c", code], cwd=tests, env=env, stdout=subprocess.PIPE) for _ in range(4)
    ]
    assert [racer.communicate()[0] for racer in racers] == [b"tensor([1., 1.])\n"] * 4
    assert log.read_text() == "build\n"
