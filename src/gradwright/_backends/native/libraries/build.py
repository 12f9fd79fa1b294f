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
from ...._findings.finding import Finding
from ...._report.progress import report
from ...._support import TorchChanged, changed
from ...._torch_private.changes import is_tested_torch
from ...._torch_private.operators import CXX11_ABI
from . import cache
from .cache import BuildFailed as BuildFailed
from .flags import FUNCTION_FLAGS, RUNTIME_FLAGS, SYSTEMS, System
from .library import Library, Runtime

# For each runtime and compiler, why an untested torch has failed it. Each try would take many seconds.
_rejections: dict[tuple[Runtime, tuple[str, ...]], Finding] = {}


class Rejected(BuildFailed):
    """The compiler ran, and failed."""


class RuntimeOutdated(Rejected, TorchChanged):
    """Our runtime doesn't compile against a torch that it was never tested with."""


def _system() -> System:
    if sys.platform not in SYSTEMS:
        message = "native operators can be built on Linux and macOS only"
        raise BuildFailed(codes.BUILD(message, help='Use backend="portable".'))
    return SYSTEMS[sys.platform]


def compiler() -> list[str]:
    """The command. Raises if nothing can be built on this host."""
    _system()
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if found := shutil.which(command[0]):
            return [os.path.abspath(found), *command[1:]]
    which = f"the C++ compiler {chosen[0]!r} that CXX names" if chosen else "a C++ compiler"
    raise BuildFailed(codes.BUILD(f"native operators need {which}, which was not found"))


def _compile(folder: Path, arguments: Iterable[str], name: str) -> None:
    command = [*compiler(), *arguments, "-o", name]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if done.returncode and os.strerror(errno.ENOSPC) in done.stderr:
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}, there or in the folder for temporary files")
    if done.returncode or not (folder / name).exists():
        lines = done.stderr.strip().splitlines()
        detail = "".join(f"\n    {line}" for line in ([line for line in lines if "error" in line] or lines)[:8])
        raise Rejected(codes.BUILD(f"{command[0]} failed to build {name} (status {done.returncode}):{detail}"))


def _cached(runtime: Runtime, name: str, build: Callable[[Path], None]) -> Path:
    def with_sources(folder: Path) -> None:
        for file, text in runtime.files:
            (folder / file).write_text(text, "utf-8")
        build(folder)

    return cache.entry(runtime.name, name, with_sources)


def _torch_folders() -> tuple[list[str], list[str]]:
    """Of its headers, and of its libraries."""
    home = Path(torch.__file__).parent
    if (home / "include" / "ATen").is_dir():
        return [str(home / "include")], [str(home / "lib")]
    # Conda keeps them outside the package, and says so here. This imports setuptools, and looks for a GPU.
    from torch.utils import cpp_extension

    # The compiler searches its own folders anyway, and breaks if one of them comes too early.
    return [path for path in cpp_extension.include_paths() if path != "/usr/include"], cpp_extension.library_paths()


def _torch_flags() -> list[str]:
    headers, libraries = _torch_folders()
    folders = [*(f"-isystem{path}" for path in headers), *(f"-L{path}" for path in libraries)]
    return [*folders, f"-D_GLIBCXX_USE_CXX11_ABI={CXX11_ABI}"]


def runtime_arguments(runtime: Runtime, system: System) -> list[str]:
    """For a compiler that runs beside the sources. No path to libtorch is stored: whoever loads us has loaded it."""
    links = [f"-l{name}" for name in ("torch_cpu", "c10", *system.libraries)]
    return [*RUNTIME_FLAGS, *_torch_flags(), "runtime.cpp", *links, *system.link_flags(runtime.file_name)]


def function_arguments(library: Library, runtime: Path, system: System) -> list[str]:
    return [*FUNCTION_FLAGS, "function.cpp", str(runtime), *system.link_flags(library.file_name)]


def runtime_binary(runtime: Runtime) -> Path:
    def build(folder: Path) -> None:
        attempt = runtime, tuple(compiler())
        if attempt not in _rejections:
            report("Building the runtime (once per torch version; about half a minute)")
            try:
                return _compile(folder, runtime_arguments(runtime, _system()), runtime.file_name)
            except Rejected as error:
                if runtime != Runtime.current() or is_tested_torch():
                    raise
                _rejections[attempt] = changed(error.findings[0].message)
        raise RuntimeOutdated(_rejections[attempt])

    return _cached(runtime, runtime.file_name, build)


def function_binary(library: Library) -> Path:
    runtime = runtime_binary(library.runtime)

    def build(folder: Path) -> None:
        report(f"Compiling {library.operator}")
        (folder / "function.cpp").write_text(library.source, "utf-8")
        _compile(folder, function_arguments(library, Path("..", runtime.name), _system()), library.file_name)

    return _cached(library.runtime, library.file_name, build)
