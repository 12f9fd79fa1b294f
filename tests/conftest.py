import gc
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import Spike, capture, rand

from gradwright._backends.native.host.generate import generate
from gradwright._backends.native.libraries import build


def pytest_configure():
    gc.set_threshold(100_000)
    paths = [str(Path(__file__).with_name("quick_processes")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # Inductor would build a header and a probe for each instruction set, which pays off only after many kernels.
    os.environ |= {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0", "TORCHINDUCTOR_VEC_ISA_OK": "1"}
    # A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Otherwise each full collection would walk through all the libraries that the tests import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def library():
    return generate(capture(Spike, rand(3)).programs[0])


@pytest.fixture
def cache(tmp_path, monkeypatch, library):
    """A new cache that has the runtime and no Function."""
    runtime, folder = build.runtime_binary(library.runtime), tmp_path / "a cache"
    (folder / runtime.parent.name).mkdir(parents=True)
    for file in (runtime, f"{runtime}.sha256"):
        shutil.copy(file, folder / runtime.parent.name)
    monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def compiler(tmp_path):
    """Makes a shell script to stand for the compiler. In it, `$REAL` is the real one."""

    def make(body):
        path = tmp_path / "compiler"
        path.write_text(f'#!/bin/sh\nREAL="{shutil.which("c++")}"\n{body}\n')
        path.chmod(0o755)
        return str(path)

    return make
