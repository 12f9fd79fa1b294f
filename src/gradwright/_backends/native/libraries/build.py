"""Compiles the runtime and each Function's library."""

import errno
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from ...._findings import codes
from ...._report.progress import report
from ...._torch_private.operators import CXX11_ABI
from . import cache
from .cache import BuildFailed as BuildFailed
from .library import FUNCTION_FLAGS, RUNTIME_FLAGS, Library, Runtime

_COMMON_FLAGS = ("-std=c++20", "-fPIC", "-shared", "-fvisibility=hidden", "-pipe", "-w")


def _compiler() -> list[str]:
    if not sys.platform.startswith("linux"):
        raise BuildFailed(codes.BUILD("native operators can be built on Linux only", help='Use backend="portable".'))
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if found := shutil.which(command[0]):
            return [os.path.abspath(found), *command[1:]]
    which = f"the C++ compiler {chosen[0]!r} that CXX names" if chosen else "a C++ compiler"
    raise BuildFailed(codes.BUILD(f"native operators need {which}, which was not found"))


def _compile(folder: Path, arguments: Iterable[str], name: str) -> None:
    command = [*_compiler(), *_COMMON_FLAGS, *arguments, f"-Wl,-soname,{name}", "-o", name]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if done.returncode and os.strerror(errno.ENOSPC) in done.stderr:
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}, there or in the folder for temporary files")
    if done.returncode or not (folder / name).exists():
        lines = done.stderr.strip().splitlines()
        detail = "".join(f"\n    {line}" for line in ([line for line in lines if "error" in line] or lines)[:8])
        raise BuildFailed(codes.BUILD(f"{command[0]} failed to build {name} (status {done.returncode}):{detail}"))


def _cached(runtime: Runtime, name: str, build: Callable[[Path], None]) -> Path:
    def with_sources(folder: Path) -> None:
        for file, text in runtime.files:
            (folder / file).write_text(text, "utf-8")
        build(folder)

    return cache.entry(runtime.name, name, with_sources)


def runtime_binary(runtime: Runtime) -> Path:
    def build(folder: Path) -> None:
        _compiler()
        report("Building the runtime (once per torch version; about half a minute)")
        home = Path(torch.__file__).parent
        headers = ["-isystem", str(home / "include"), f"-D_GLIBCXX_USE_CXX11_ABI={CXX11_ABI}"]
        # No path to libtorch is stored: whoever loads us has loaded it already.
        links = ["-L", str(home / "lib"), "-ltorch_cpu", "-lc10", "-ldl"]
        _compile(folder, [*RUNTIME_FLAGS, *headers, "runtime.cpp", *links], runtime.file_name)

    return _cached(runtime, runtime.file_name, build)


def function_binary(library: Library) -> Path:
    runtime = runtime_binary(library.runtime)

    def build(folder: Path) -> None:
        report(f"Compiling {library.operator}")
        (folder / "function.cpp").write_text(library.source, "utf-8")
        links = ["-L..", f"-l:{runtime.name}", "-Wl,-rpath,$ORIGIN"]
        _compile(folder, [*FUNCTION_FLAGS, "function.cpp", *links], library.file_name)

    return _cached(library.runtime, library.file_name, build)
