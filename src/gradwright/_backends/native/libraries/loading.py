"""Loads libraries into this process, and remembers them, so that a model that uses them can be saved again."""

import threading
from dataclasses import dataclass
from pathlib import Path

import torch

from ...._findings import codes
from ...._findings.errors import summary
from ...._torch_private.operators import Overload
from .build import BuildFailed, function_binary, runtime_binary
from .library import Library


@dataclass(frozen=True)
class Loaded:
    """The binaries are kept in memory, because the folder that they came from may be gone by the next save."""

    library: Library
    binary: bytes
    runtime_binary: bytes


_lock = threading.RLock()
_runtimes: dict[str, bytes] = {}
_loaded: dict[str, Loaded] = {}


def _open(path: Path) -> bytes:
    try:
        torch.ops.load_library(str(path))
        return path.read_bytes()
    except OSError as error:
        reason = summary(error.__cause__ or error)
        raise BuildFailed(
            codes.BUILD(f"can't load {path}: {reason}", help="Delete it, and it is built anew.")
        ) from None


def load(library: Library, binaries: tuple[Path, Path] | None = None) -> Overload:
    """Make the library's operator exist. `binaries`, the runtime's and its own, save building them."""
    with _lock:
        if library.operator not in _loaded:
            runtime, own = binaries or (runtime_binary(library.runtime), function_binary(library))
            if library.runtime.name not in _runtimes:
                _runtimes[library.runtime.name] = _open(runtime)
            _loaded[library.operator] = Loaded(library, _open(own), _runtimes[library.runtime.name])
    operator: Overload = getattr(torch.ops.gradwright, library.operator).default
    return operator


def loaded(operator: str) -> Loaded | None:
    return _loaded.get(operator)
