"""Takes the watch along into the processes that a script starts, and brings their findings back."""

import contextlib
import functools
import importlib
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from .._findings.errors import drop_own_frame
from .._findings.sources import PACKAGE_FOLDER
from .evidence.sites import UserCode
from .ledger import Summary
from .probes.patching import patched
from .settings import Settings

# The workers of these modules load data, compile or serve objects. They don't train.
_HELPERS = ("torch.utils.data", "torchdata", "torch._inductor", "multiprocessing.managers")
# These wait for more work until Python shuts their pool down.
_POOLS = ("multiprocessing", "concurrent", "joblib", "loky")
# In seconds: how long a script that has trained may take to end after the one that started it.
_PATIENCE = 30
# The other side. It is imported by name, since it starts a watch and a watch imports this.
_WORKER = f"{__package__}.worker"
_BOOTSTRAP = (
    f"import sys; sys.path.insert(0, sys.argv[1]); from {_WORKER} import main; del sys.path[0]; sys.exit(main())"
)


@dataclass
class _Watched:
    """Stands in for the `run` of a process, and goes along with it through a fork or a pickle."""

    process: BaseProcess
    settings: Settings
    folder: str

    def __call__(self) -> None:
        del vars(self.process)["run"]
        importlib.import_module(_WORKER).run_watched(self.process.run, self.settings, self.folder)


class Workers:
    def __init__(self, settings: Settings, user: UserCode, folder: str | None) -> None:
        self._settings, self._user, self._folder = settings, user, folder
        self._collects, self._active = folder is None, False
        self._scripts: list[subprocess.Popen[Any]] = []
        self._processes: weakref.WeakSet[BaseProcess] = weakref.WeakSet()
        self.has_scripts = False

    def _shared_folder(self) -> str:
        if self._folder is None:
            self._folder = tempfile.mkdtemp(prefix="gradwright-")
        return self._folder

    def _starter(self, real: Any) -> Any:
        @functools.wraps(real)
        def start(process: BaseProcess) -> None:
            home = str(getattr(vars(process).get("_target"), "__module__", ""))
            watched = self._active and not home.startswith(_HELPERS) and "run" not in vars(process)
            if watched:
                with contextlib.suppress(OSError):
                    vars(process)["run"] = _Watched(process, self._settings, self._shared_folder())
            try:
                real(process)
            except BaseException as error:
                drop_own_frame(error)
                raise
            finally:
                if watched:
                    vars(process).pop("run", None)
            if watched and not home.startswith(_POOLS):
                self._processes.add(process)

        return start

    def _script_in(self, command: Any, options: dict[str, Any]) -> int | None:
        """The position of `script.py` or `-m`, if the command has this Python run the user's code."""
        if not isinstance(command, list | tuple) or options.get("shell") or options.get("executable"):
            return None
        words = [os.fsdecode(word) if isinstance(word, str | bytes | os.PathLike) else "" for word in command]
        position = 1 + (words[1:2] == ["-u"])
        if words[:1] != [sys.executable] or len(words) <= position:
            return None
        if words[position] == "-m":
            main = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "")
            return (
                position if words[position + 1 : position + 2] in ([main], [main.removesuffix(".__main__")]) else None
            )
        file = os.path.abspath(os.path.join(os.fsdecode(options.get("cwd") or ""), words[position]))
        return position if file.endswith(".py") and os.path.isfile(file) and self._user.owns_file(file, "") else None

    def _opener(self, real: Any) -> Any:
        @functools.wraps(real)
        def __init__(process: Any, args: Any, *more: Any, **options: Any) -> None:
            command, position = args, self._script_in(args, options) if self._active and not more else None
            if position is not None:
                # What the script reads from a worker's standard error must not have our findings in it.
                orders = json.dumps([astuple(self._settings), self._shared_folder(), options.get("stderr") is not None])
                home = str(Path(PACKAGE_FOLDER).parent)
                command = [*args[:position], "-c", _BOOTSTRAP, home, orders, *args[position:]]
            try:
                real(process, command, *more, **options)
            except BaseException as error:
                drop_own_frame(error)
                raise
            if position is not None:
                process.args, self.has_scripts = args, True
                self._scripts = [*(other for other in self._scripts if other.returncode is None), process]

        return __init__

    @contextlib.contextmanager
    def installed(self, *, scripts: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(BaseProcess, "start", self._starter(BaseProcess.start)))
            if scripts:
                stack.enter_context(patched(subprocess.Popen, "__init__", self._opener(subprocess.Popen.__init__)))
            self._active = True
            stack.callback(setattr, self, "_active", False)
            yield

    def join(self) -> None:
        """Waits for the processes that Python would wait for at its exit."""
        for process in multiprocessing.active_children():
            if process in self._processes and not process.daemon:
                process.join()

    def _read(self) -> dict[str, Summary]:
        """By the id of the process. The folder is ours, and no other user can write to it."""
        files = sorted(Path(self._shared_folder()).glob("*.report"), key=lambda file: int(file.stem))
        return {file.stem: pickle.loads(file.read_bytes()) for file in files}

    def _is_awaited(self, found: dict[str, Summary]) -> bool:
        """Lightning's other ranks end about when the first does, and nothing waits for them."""
        running = (found.get(str(script.pid)) for script in self._scripts if script.poll() is None)
        return any(summary is not None and not summary.is_final for summary in running)

    def summaries(self, *, in_haste: bool) -> list[Summary]:
        """Once, at the end. Only the first process gets any."""
        if self._folder is None or not self._collects:
            return []
        try:
            end = time.monotonic() + (0 if in_haste else _PATIENCE)
            while self._is_awaited(found := self._read()) and time.monotonic() < end:
                time.sleep(0.05)
            return list(found.values())
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None
