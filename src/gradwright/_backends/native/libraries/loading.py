"""Loads libraries into this process, and remembers them, so that a model that uses them can be saved again."""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from ...._findings import codes
from ...._findings.errors import summary
from ...._torch_private.operators import Overload
from . import cache
from .build import BuildFailed, Rejected, function_binary, runtime_binary
from .library import Library
from .upgrade import on_current_runtime


@dataclass(frozen=True)
class Loaded:
    """The binaries are kept in memory, because the folder that they came from may be gone by the next save."""

    library: Library
    binary: bytes
    runtime_binary: bytes


_lock = threading.RLock()
_runtimes: dict[str, bytes] = {}
_loaded: dict[str, Loaded] = {}


class CannotOpen(BuildFailed):
    """The system's loader refuses a library, as it does one that needs a newer C library than this host has."""


def _open(path: Path) -> bytes:
    try:
        torch.ops.load_library(str(path))
        return path.read_bytes()
    except OSError as error:
        message = f"can't load {path}: {summary(error.__cause__ or error)}"
        raise CannotOpen(codes.BUILD(message, help="Set CXX to a compiler that builds for this host.")) from None


def _open_built(build: Callable[[], Path]) -> bytes:
    """Another host, or another compiler, may have filled the cache with what doesn't load here."""
    path = build()
    try:
        return _open(path)
    except CannotOpen:
        cache.discard(path)
    return _open(build())


def load(library: Library, binaries: tuple[Path, Path] | None = None) -> Overload:
    """Make the library's operator exist. `binaries`, the runtime's and its own, save building them."""
    runtime = library.runtime
    with _lock:
        if library.operator not in _loaded:
            if runtime.name not in _runtimes:
                _runtimes[runtime.name] = (
                    _open(binaries[0]) if binaries else _open_built(lambda: runtime_binary(runtime))
                )
            own = _open(binaries[1]) if binaries else _open_built(lambda: function_binary(library))
            _loaded[library.operator] = Loaded(library, own, _runtimes[runtime.name])
    operator: Overload = getattr(torch.ops.gradwright, library.operator).default
    return operator


def load_all(libraries: Iterable[Library]) -> None:
    """As `load` for each, with the builds side by side."""
    missing = sorted({each for each in libraries if each.operator not in _loaded}, key=lambda each: -len(each.source))
    for runtime in {library.runtime for library in missing}:
        runtime_binary(runtime)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(function_binary, missing))
    for library in missing:
        load(library)


def load_shipped(library: Library) -> None:
    """Build and load a library from a model's folder: on its own runtime, or else on this release's."""
    moved = on_current_runtime(library)
    # If that has been built, the library's own runtime has failed before.
    if moved is None or not cache.has(moved.runtime.name, moved.file_name):
        try:
            load(library)
            return
        except (Rejected, CannotOpen):
            if moved is None:
                raise
    load(moved)


def loaded(operator: str) -> Loaded | None:
    return _loaded.get(operator)
