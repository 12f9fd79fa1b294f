"""Shipped files in a C++ program, and a `.ops` folder built with nothing but CMake and torch."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from support import Clip, Net, Spike, assert_equal, rand

import gradwright as gw

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"


def build(source, folder):
    cmake = shutil.which("cmake", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))
    configure = ["-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}"]
    # Conda's libtorch needs the C++ library that lies beside it.
    libraries = next(Path(torch.__file__).with_name("lib").glob("libc10.*")).resolve().parent
    configure.append(f"-DCMAKE_EXE_LINKER_FLAGS=-L{libraries} -Wl,-rpath,{libraries}")
    for arguments in (configure, ["--build", folder]):
        done = subprocess.run([cmake, *arguments], capture_output=True, text=True)
        if done.returncode and "CUDA cannot be found" in done.stderr:
            pytest.skip("this build of torch has CMake files that need the CUDA toolkit")
        assert done.returncode == 0, done.stdout + done.stderr
    return folder


def assert_host_matches(host, path, model):
    lines = subprocess.check_output([host, path, "5", "4"], text=True).splitlines()
    printed = {label: torch.tensor(list(map(float, rest.split()))) for label, rest in (x.split(":") for x in lines)}
    x = torch.linspace(-1, 1, 20).view(5, 4).requires_grad_()
    model.zero_grad()
    output = model(x)
    output.square().sum().backward()
    expected = {"output": output, "input.grad": x.grad, **{f"{n}.grad": p.grad for n, p in model.named_parameters()}}
    assert list(printed) == list(expected)
    assert_equal(list(printed.values()), [tensor.flatten() for tensor in expected.values()], rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return build(EXAMPLE, tmp_path_factory.mktemp("host")) / "host"


def test_the_example_host(host, tmp_path):
    for fn, backend in ((Spike, "portable"), (Clip, "native")):
        model, path = Net(fn), tmp_path / f"{backend}.pt"
        gw.ship(model, rand(2, 4), path, backend=backend)
        assert_host_matches(host, path, model)


@pytest.mark.slow
def test_the_folders_own_build(host, tmp_path):
    model, path = Net(Clip), tmp_path / "model.pt"
    gw.ship(model, rand(2, 4), path, backend="native")
    folder = Path(f"{path}.ops")
    libraries = json.loads((folder / "manifest.json").read_text())["libraries"]
    for name in libraries:
        (folder / name).unlink()
    built = build(folder, tmp_path / "rebuilt")
    for name in libraries:
        (built / name).rename(folder / name)
    assert_host_matches(host, path, model)
