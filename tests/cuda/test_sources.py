"""The CUDA source itself: what NVIDIA's compilers make of it, and how a shipped file carries it."""

import json
import re
import shutil
import subprocess

import nvrtc
import pytest
import torch
from backends.test_kernels import ARITHMETIC, NORM, TRANSCENDENTAL, expressions
from backends.test_sweeps import FUSED, NEURON
from fusing import from_text
from support import Clip, Net, Spike, capture, rand

import gradwright as gw
from gradwright._backends.choice import lower
from gradwright._backends.native.cuda.embedding import cuda_files
from gradwright._backends.native.host.generate import generate
from gradwright._backends.native.libraries.library import CUDA_HEADER, Runtime

needs_nvrtc = pytest.mark.skipif(not nvrtc.find(), reason="it needs nvidia-cuda-nvrtc")


def kernels(fn, *args):
    files = cuda_files(generate(capture(fn, *args).programs[0], for_cuda=True))
    return [text.decode().partition("\n")[2] for text in files.values()]


def ptx(kernel, architecture=90):
    return nvrtc.ptx(dict(Runtime.current().files)[CUDA_HEADER] + kernel, architecture)


def of_expressions(text, dtype):
    fn, x = from_text("x, y, s, c", f"return {', '.join(expressions(text))}"), torch.ones(3, dtype=dtype)
    return kernels(fn, x, x + 1, torch.tensor(0.7), 0.3)


@needs_nvrtc
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_product_or_sum_is_left_for_the_assembler_to_merge(dtype):
    (kernel,) = of_expressions(
        "x * y + x; c - x * x; x ** 3 + 1; x / c + y; x.frac() * 2; F.leaky_relu(x, c) + y", dtype
    )
    instructions = set(re.findall(r"\b(?:fma|mad|add|sub|mul)[.\w]*\.f(?:32|64)", ptx(kernel)))
    assert {name.rpartition(".")[0] for name in instructions} == {"add.rn", "sub.rn", "mul.rn"}


@needs_nvrtc
@pytest.mark.parametrize(
    ("dtype", "architecture"),
    [(torch.bfloat16, 75), pytest.param(torch.float64, 120, marks=pytest.mark.slow)],
)
def test_every_operator_compiles_for_old_and_new_gpus(dtype, architecture):
    for kernel in of_expressions(ARITHMETIC.rstrip() + TRANSCENDENTAL, dtype):
        assert f".target sm_{architecture}" in ptx(kernel, architecture)


@needs_nvrtc
def test_a_loop_keeps_its_state_in_registers():
    for fn, *args in [
        (NEURON, rand(3, 4), torch.rand(4)),
        (from_text("x, table", FUSED["a table"]), *torch.ones(2, 4)),
    ]:
        loops = [kernel for kernel in kernels(fn, *args) if "launch.trips" in kernel]
        assert loops
        assert all(".local" not in ptx(kernel) for kernel in loops)


def test_only_a_named_native_back_end_gets_cuda_source():
    programs = capture(Clip, rand(3)).programs
    found = {backend: lower(programs, backend, 1).parts[0][1] for backend in ("auto", "native")}
    assert "Cuda" not in found["auto"].source
    assert cuda_files(found["native"])


def test_the_users_text_stays_text():
    comment = r'# é "*/ )header" ??/ \x41 %s {x}' + " \\"
    (kernel,) = kernels(from_text("x", f"return x * 2 + 1  {comment}"), torch.ones(3))
    assert [line.strip()[:2] for line in kernel.splitlines() if "é" in line] == ["//"]
    assert comment.rstrip(" \\") + "\n" in kernel


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.weight = Net(Spike), torch.nn.Parameter(torch.rand(3))

    def forward(self, x):
        return NORM.apply(self.net(x), self.weight)


def test_a_shipped_folder_has_each_kernel_as_a_file_that_nvcc_builds(tmp_path):
    gw.ship(Everything(), (torch.randn(5, 4),), tmp_path / "net.pt", backend="native")
    folder = tmp_path / "net.pt.ops"
    files = {path.name: path.read_bytes() for path in folder.glob("*.cu")}
    assert len(files) == sum(path.read_text("utf-8").count("const gw::CudaKernel") for path in folder.glob("*.cpp")) > 0
    assert files.keys() <= json.loads((folder / "manifest.json").read_text("utf-8"))["sha256"].keys()
    gw.save(gw.load(tmp_path / "net.pt"), tmp_path / "again.pt")
    assert {path.name: path.read_bytes() for path in (tmp_path / "again.pt.ops").glob("*.cu")} == files
    if not shutil.which("nvcc"):
        pytest.skip("the rest needs nvcc")
    for name in files:
        subprocess.run(["nvcc", "-cubin", "-arch=sm_90", folder / name, "-o", "kernel.cubin"], cwd=tmp_path, check=True)
        assert (tmp_path / "kernel.cubin").read_bytes().startswith(b"\x7fELF")
