"""Runs the tests of on_device/ with no GPU. Each variant goes through the real NVRTC, and its source then runs here."""

import os
import subprocess
import sys
from pathlib import Path

import nvrtc
import pytest
import stand_in
import torch
from support import run_python

from gradwright._backends.native.libraries import cache as caching

pytestmark = [
    pytest.mark.skipif(torch.backends.cuda.is_built(), reason="the stand-in needs a torch that was built without CUDA"),
    pytest.mark.skipif(sys.platform != "linux" or not nvrtc.find(), reason="it needs nvidia-cuda-nvrtc"),
]
FILES = sorted(Path(__file__).with_name("on_device").glob("test_*.py"))


@pytest.mark.parametrize("chosen", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_on_the_stand_in(file, chosen):
    command = [sys.executable, "-m", "pytest", file, "-m", chosen, "-q", "--tb=short", "-p", "no:cacheprovider"]
    done = subprocess.run(command, env=stand_in.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


# It says whether a kernel has served its last call.
PROGRAM = """
    import torch
    from fusing import left_to_aten
    from support import Spike, recorded

    x = torch.tensor([-1.0, 2.0]).to("cuda:0")
    apply = recorded(Spike, "native", x)
    assert apply(x).tolist() == [0, 1]
    print("ATen" if left_to_aten(apply, x) else "kernel")
"""


def served_by(**variables):
    return run_python(PROGRAM, env=stand_in.environment() | variables).strip()


@pytest.mark.parametrize("missing", ["driver", pytest.param("nvrtc", marks=pytest.mark.slow)])
def test_aten_does_the_work_without(missing):
    assert served_by(GRADWRIGHT_TEST_WITHOUT=missing) == "ATen"


def test_cubins_are_cached_and_a_damaged_one_is_made_again(monkeypatch, tmp_path):
    environment, shared = stand_in.environment(), caching.folder()
    # The libraries that are built already are shared, and the cubins are not.
    for folder in set(shared.glob("gradwright_runtime_*")) - {shared / "gradwright_runtime_cuda"}:
        (tmp_path / folder.name).symlink_to(folder)
    monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(tmp_path))
    environment["GRADWRIGHT_CACHE_DIR"] = str(tmp_path)
    assert run_python(PROGRAM, env=environment).strip() == "kernel"
    (cubin,) = [path for path, _ in caching.entries() if path.suffix == ".cubin"]
    whole, inode = cubin.read_bytes(), os.stat(cubin).st_ino
    assert run_python(PROGRAM, env=environment).strip() == "kernel"
    assert os.stat(cubin).st_ino == inode
    cubin.write_bytes(whole[:100])
    assert run_python(PROGRAM, env=environment).strip() == "kernel"
    assert len(cubin.read_bytes()) == len(whole)
