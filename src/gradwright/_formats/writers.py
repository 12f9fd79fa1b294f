"""Lets several processes write to one folder, also from hosts that don't see each other's `flock`.

A writer's scratch folder is named after its host and process. Only that host can tell that the process is gone, so the
others leave the folder alone until it is too old to be in use.
"""

import contextlib
import hashlib
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".gradwright-"
# Those of earlier versions have no host and process.
_SCRATCH = re.compile(rf"{re.escape(_PREFIX)}(?:(?P<host>[0-9a-f]{{12}})-(?P<process>\d{{1,9}})-)?\w{{8}}", re.ASCII)
_LOCK = f"{_PREFIX}lock"
ABANDONED_SECONDS = 7 * 24 * 3600
# A writer holds the lock for a few renames. One that holds it for this long has been killed.
LOCK_SECONDS = 60.0


def _host() -> str:
    """The same for two processes only if they see the same process ids, which rules out another container or boot."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def _has_ended(scratch_name: str) -> bool:
    """Whether its writer is known to be gone."""
    match = _SCRATCH.fullmatch(scratch_name)
    # On Windows, the signal 0 is Ctrl-C.
    if match is None or match["host"] != _host() or sys.platform == "win32":
        return False
    try:
        os.kill(int(match["process"]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`. Those that killed writers have left there are removed."""
    scratch = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{_host()}-{os.getpid()}-", dir=parent))
    try:
        # By the file system's clock, which all hosts share.
        now = scratch.stat().st_mtime
        for other in [other for other in parent.glob(f"{_PREFIX}*") if _SCRATCH.fullmatch(other.name)]:
            with contextlib.suppress(OSError):
                if _has_ended(other.name) or now - other.stat().st_mtime > ABANDONED_SECONDS:
                    shutil.rmtree(other)
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _locked_on_this_host(folder: Path) -> Iterator[None]:
    """Keeps two of its processes from both breaking a lock that was left behind, and then each other's."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems have no such locks.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _holder(lock: Path) -> str | None:
    try:
        return lock.read_text("ascii", errors="replace")
    except (FileNotFoundError, PermissionError):
        return None


def _create(lock: Path, name: str) -> bool:
    try:
        file = lock.open("x", encoding="ascii")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(name)
    except OSError:
        lock.unlink(missing_ok=True)
        raise
    return True


def _take(lock: Path, name: str) -> None:
    seen, since = None, time.monotonic()
    while True:
        if _create(lock, name):
            return
        if (holder := _holder(lock)) != seen:
            seen, since = holder, time.monotonic()
        if _has_ended(holder or "") or time.monotonic() - since > LOCK_SECONDS:
            lock.unlink(missing_ok=True)
        else:
            time.sleep(0.02)


@contextlib.contextmanager
def exclusive(scratch: Path) -> Iterator[None]:
    """Locks the folder that `scratch` is in. Creating a file succeeds for one writer only, on any file system."""
    lock = scratch.with_name(_LOCK)
    with _locked_on_this_host(scratch.parent):
        try:
            _take(lock, scratch.name)
            yield
        finally:
            if _holder(lock) == scratch.name:
                lock.unlink(missing_ok=True)
