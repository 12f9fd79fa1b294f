"""Runs the trials on a file in a new process, and reads what each call gave as soon as it is there."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from ..._findings import codes
from ..._findings.errors import Mismatch
from ..._formats import trial_runner
from ..._formats.archive import read_archive, read_file
from ..._formats.table import Unstorable


def _start(
    path: Path, trials: Sequence[dict[str, Any]], libraries: Sequence[str], folder: Path, errors: IO[bytes]
) -> subprocess.Popen[bytes]:
    runs_python = path.suffix != ".onnx" and read_archive(read_file(path), path).python
    job = {
        "trials": [trial_runner.plain(data) for data in trials],
        "libraries": list(libraries),
        "threads": torch.get_num_threads(),
        "imports": [os.path.abspath(entry) for entry in sys.path] if runs_python else [],
    }
    torch.save(job, folder / "trials")
    # Run by path, the runner would have its own folder on sys.path.
    code = Path(trial_runner.__file__).read_text("utf-8")
    # The child may have to find torch where we did.
    home = str(Path(torch.__file__).parent.parent)
    return subprocess.Popen(
        [sys.executable, "-c", code, str(path), str(folder / "trials"), str(folder / "call")],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), home]))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=errors,
        bufsize=0,
    )


@contextlib.contextmanager
def fresh_process(
    path: Path, trials: Sequence[dict[str, Any]], seconds: float, libraries: Sequence[str] = ()
) -> Iterator[Callable[[], Iterator[dict[str, Any]]]]:
    """Gives a function that yields the calls of the next trial. The process starts in an empty folder.

    It waits after each call until that has been read, so only one call's gradients are ever on disk.
    """
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryFile() as errors,
        _start(path, trials, libraries, Path(scratch), errors) as child,
    ):
        too_slow = threading.Event()

        def give_up() -> None:
            too_slow.set()
            child.kill()

        def failure() -> Mismatch | Unstorable:
            status = child.wait()
            if too_slow.is_set():
                return Mismatch(codes.MISMATCH(f"a fresh process didn't finish the trials in {seconds:.0f} s"))
            errors.seek(0)
            lines = errors.read().decode(errors="replace").strip().splitlines() or [f"it ended with status {status}"]
            if status == trial_runner.UNLOADABLE:
                return Unstorable(codes.FILE(f"loading it fails ({lines[-1]})"))
            message = f"a fresh process can't run the file: {lines[-1]}"
            return Mismatch(codes.MISMATCH(message, help="Check its environment."))

        def calls() -> Iterator[dict[str, Any]]:
            assert child.stdin is not None and child.stdout is not None
            # Any other line is something that the model has printed.
            for line in child.stdout:
                if line.endswith(trial_runner.TRIAL_DONE):
                    return
                if line.endswith(trial_runner.CALL_DONE):
                    seen = torch.load(Path(scratch, "call"), weights_only=True)
                    with contextlib.suppress(BrokenPipeError):
                        child.stdin.write(b"\n")
                    yield seen
            raise failure()

        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            yield calls
        finally:
            timer.cancel()
            child.kill()
