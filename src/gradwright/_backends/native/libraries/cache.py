"""The folder of built libraries. Any number of processes may use it at once, and one may be killed at any point.

An entry is `<runtime>/<library>.so`, with the hash of its bytes in `<library>.so.sha256`. The runtime adds
CUDA's kernels itself, as `runtime/cuda_cubins.inl` describes.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs

from ...._findings import codes
from ...._findings.errors import GradwrightError

DEFAULT_LIMIT_MB = 500
# Another process may be about to load, or link against, an entry that was used this recently.
IN_USE_SECONDS = 600
_RUNTIMES = "gradwright_runtime_*"


class BuildFailed(GradwrightError):
    """The compiler is missing, or failed."""


def folder() -> Path:
    return Path(os.environ.get("GRADWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("gradwright")).absolute()


def limit() -> int:
    """In bytes."""
    text = os.environ.get("GRADWRIGHT_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        message = f"GRADWRIGHT_CACHE_MB is {text!r}"
        raise GradwrightError(codes.USAGE(message, help="Set it to a whole number of megabytes."))
    return int(text) * 10**6


def entries() -> list[tuple[Path, os.stat_result]]:
    """The libraries, the one that was used longest ago first."""
    found = []
    for path in (*folder().glob(f"{_RUNTIMES}/lib*.so"), *folder().glob(f"{_RUNTIMES}/*.cubin")):
        with contextlib.suppress(FileNotFoundError):
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime)


def clear() -> None:
    """Only what we put there goes: the folder may be one that holds other things too."""
    try:
        for runtime in folder().glob(_RUNTIMES):
            shutil.rmtree(runtime)
    except OSError as error:
        raise GradwrightError(codes.FILE(f"can't clear {folder()}: {error}", help="Check who owns it.")) from None


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _is_intact(path: Path) -> bool:
    """Loading a truncated library would crash the process."""
    try:
        return _beside(path, "sha256").read_bytes() == _digest(path).encode()
    except FileNotFoundError:
        return False


def _check_private(path: Path) -> None:
    """Whoever can put a library into `path` can run code as us."""
    if os.name != "posix" or not path.exists():
        return
    own, above = path.stat(), path.parent.stat()
    planted = above.st_mode & stat.S_IWOTH and own.st_uid not in (os.getuid(), 0)
    if own.st_mode & stat.S_IWOTH or planted:
        advice = "Set GRADWRIGHT_CACHE_DIR to a folder that others can't write to."
        raise BuildFailed(codes.BUILD(f"any user could have put libraries into the cache folder {path}", help=advice))


def _prune() -> None:
    found = entries()
    excess = sum(status.st_size for _, status in found) - limit()
    for path, status in found:
        if excess <= 0 or status.st_mtime > time.time() - IN_USE_SECONDS:
            return
        excess -= status.st_size
        for file in (path, *(_beside(path, suffix) for suffix in ("sha256", "lock", "sha1", "cu"))):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            path.parent.rmdir()


def _add(path: Path, build: Callable[[Path], None]) -> None:
    # Slow to import, and not needed for what is cached.
    import filelock

    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with filelock.FileLock(_beside(path, "lock")):
        if _is_intact(path):
            return
        # A build that was killed left its folder, and perhaps a compiler that still writes there.
        for stale in path.parent.glob(f"{path.name}.build*"):
            shutil.rmtree(stale, ignore_errors=True)
        scratch = _beside(path, f"build{os.getpid()}")
        scratch.mkdir()
        try:
            build(scratch)
            _beside(path, "sha256").write_text(_digest(scratch / path.name))
            os.replace(scratch / path.name, path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    _prune()


def discard(path: Path) -> None:
    """The library counts as damaged from now on. It stays until it is replaced, since another process may be at it."""
    with contextlib.suppress(OSError):
        _beside(path, "sha256").unlink()


def has(runtime: str, name: str) -> bool:
    return (folder() / runtime / name).exists()


def entry(runtime: str, name: str, build: Callable[[Path], None]) -> Path:
    """The library `name`. If it is missing or damaged, `build` makes it, in the empty folder that it is given."""
    path = folder() / runtime / name
    try:
        _check_private(path.parent)
        if not _is_intact(path):
            _add(path, build)
    except OSError as error:
        advice = "Set GRADWRIGHT_CACHE_DIR to a folder that you can write to, and that has room."
        raise BuildFailed(
            codes.BUILD(f"can't build {name} in the cache folder {folder()}: {error}", help=advice)
        ) from None
    # A cache may be read-only.
    with contextlib.suppress(OSError):
        os.utime(path)
    return path
