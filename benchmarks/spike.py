"""Times forward + backward of a spike surrogate, four ways, interleaved in one run; and the time to compile.

python benchmarks/spike.py [--threads N]
"""

import argparse
import os
import platform
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import gradwright as gw

HERE = Path(__file__).resolve().parent
CASES = [("256", 256, 1), ("chain of 100 x 256", 256, 100), ("65,536", 65_536, 1), ("4 M", 1 << 22, 1)]
ROUNDS, SECONDS_PER_ROUND = 21, 0.03


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 0.3 * (1 - x.abs()).clamp(min=0)


def hand_written(folder):
    home, library = Path(torch.__file__).parent, folder / "hand_written.so"
    flags = [
        "-std=c++20",
        "-O3",
        "-shared",
        "-fPIC",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]
    paths = ["-isystem", home / "include", "-L", home / "lib", "-ltorch_cpu", "-lc10", "-o", library]
    subprocess.run([*shlex.split(os.environ.get("CXX", "c++")), *flags, HERE / "hand_written.cpp", *paths], check=True)
    torch.ops.load_library(library)
    return torch.ops.hand_written.spike.default


def step(apply, x, seed, calls):
    y = x
    for _ in range(calls):
        y = apply(y)
    return y, torch.autograd.grad(y, x, seed)[0]


def time_case(contenders, size, calls):
    """The median seconds per step of each contender. They take turns, so a busy machine slows them alike."""
    x, seed = torch.randn(size, requires_grad=True), torch.randn(size)
    repeats, times = {}, {name: [] for name in contenders}
    for name, apply in contenders.items():
        # A chain's gradient is zero after two spikes, so one call is checked as well.
        for count in (1, calls):
            torch.testing.assert_close(step(apply, x, seed, count), step(Spike.apply, x, seed, count))
        start = time.perf_counter()
        for _ in range(3):
            step(apply, x, seed, calls)
        repeats[name] = max(2, int(3 * SECONDS_PER_ROUND / (time.perf_counter() - start)))
    for _ in range(ROUNDS):
        for name, apply in contenders.items():
            start = time.perf_counter()
            for _ in range(repeats[name]):
                step(apply, x, seed, calls)
            times[name].append((time.perf_counter() - start) / repeats[name])
    return {name: statistics.median(samples) for name, samples in times.items()}


def first_call():
    """In a new process: the seconds to import the compiler, and from `gw.compile` to the first result."""
    x = torch.randn(256, requires_grad=True)
    start = time.perf_counter()
    compile_function = gw.compile
    imported = time.perf_counter()
    compile_function(Spike, backend="native")(x)
    print(imported - start, time.perf_counter() - imported)


def time_builds(folder):
    cache = folder / "cache"

    def run(forget):
        for library in cache.glob("*/libSpike_*.so") if forget else ():
            library.unlink()
        environment = {**os.environ, "GRADWRIGHT_CACHE_DIR": str(cache)}
        printed = subprocess.check_output([sys.executable, __file__, "--first-call"], env=environment)
        return [float(number) for number in printed.split()]

    print("\n| first call in a process | seconds |\n|---|---|")
    for label, forget, runs in [("empty cache", True, 1), ("new Function", True, 7), ("known Function", False, 7)]:
        imports, calls = zip(*(run(forget) for _ in range(runs)), strict=True)
        print(f"| {label} | {statistics.median(calls):.2f} |")
    print(f"| importing the compiler, before any of these | {statistics.median(imports):.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--no-builds", action="store_true", help="skip timing the compiler")
    parser.add_argument("--first-call", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_call:
        return first_call()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as scratch:
        contenders = {
            "eager": Spike.apply,
            "hand-written C++": hand_written(Path(scratch)),
            "torch.compile": torch.compile(lambda x: Spike.apply(x), fullgraph=True, dynamic=False),
            "gradwright native": gw.compile(Spike, backend="native").apply,
        }
        print(f"torch {torch.__version__}, {platform.machine()}, {options.threads} thread(s). Speed-up over eager:\n")
        print(
            "| elements | eager time | " + " | ".join(list(contenders)[1:]) + " |\n|" + "---|" * (len(contenders) + 1)
        )
        for label, size, calls in CASES:
            eager, *others = time_case(contenders, size, calls).values()
            print(f"| {label} | {eager * 1e6:,.0f} µs | " + " | ".join(f"{eager / t:.1f}x" for t in others) + " |")
        if not options.no_builds:
            time_builds(Path(scratch))


if __name__ == "__main__":
    main()
