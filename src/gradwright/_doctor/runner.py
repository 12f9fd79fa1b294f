"""`gradwright doctor`: runs a script under watch, and writes the report however the script ends."""

import argparse
import contextlib
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from .._findings import codes
from .._findings.errors import GradwrightError, summary
from .._report.files import check_destination, write_text
from . import script
from .attendant import Attendant
from .ledger import Ledger, Stop, tell
from .settings import Settings
from .wording import count

_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


def _target(options: argparse.Namespace) -> tuple[str, list[str]]:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    usage = "Run it as: gradwright doctor [options] train.py [args], or gradwright doctor [options] -m package.module"
    if not command:
        raise GradwrightError(codes.USAGE("there is no script to run", help=usage))
    target = command[0]
    if target in _LAUNCHERS:
        advice = "Put the doctor inside it: torchrun --nproc-per-node 2 -m gradwright doctor train.py"
        raise GradwrightError(codes.USAGE(f"{target} trains in other processes, which this would not see", help=advice))
    if not options.module and not os.path.exists(target):
        raise GradwrightError(codes.USAGE(f"there is no file {target}", help=usage))
    if not options.module and target.endswith(".ipynb"):
        advice = "Put `with gw.watch():` around the training in the notebook."
        raise GradwrightError(codes.USAGE(f"{target} is a notebook, not a script", help=advice))
    if options.deep_from is not None and options.deep_from < 1:
        raise GradwrightError(codes.USAGE(f"steps count from 1, and --deep-from is {options.deep_from}"))
    for path in filter(None, (options.json, options.html)):
        if path.exists() and not options.module and path.samefile(target):
            raise GradwrightError(codes.USAGE(f"the report would overwrite {target}", help=usage))
        check_destination(path)
    return target, command[1:]


class _Command:
    def __init__(self, options: argparse.Namespace, target: str) -> None:
        packages = (target.partition(".")[0], "__main__") if options.module else ()
        deep_from = 1 if options.deep else options.deep_from
        settings = Settings(deep_from, options.check, tuple(options.ignore), options.stop, packages)
        self._ledger = Ledger(target, settings)
        self._attendant = Attendant(self._ledger, settings)
        # The script may change the working directory.
        self._json, self._html = (path and path.absolute() for path in (options.json, options.html))
        self._unwritten = False
        # So that there is a report even after os._exit or SIGKILL.
        self._ledger.on_change = lambda: self._write(self._json, self._ledger.report.to_json, quietly=True)

    @property
    def _is_one_rank(self) -> bool:
        """Whether a launcher has started this process. One that starts the other ranks itself speaks for them all."""
        return self._ledger.rank is not None and not self._attendant.workers.has_scripts

    def _write(self, path: Path | None, text: Callable[[], str], *, quietly: bool = False) -> None:
        if path is None:
            return
        if self._is_one_rank:
            path = path.with_name(f"{path.stem}.rank{self._ledger.rank}{path.suffix}")
        try:
            write_text(path, text())
        except Exception as error:
            if not quietly:
                self._unwritten = True
                tell(str(error) if isinstance(error, GradwrightError) else f"can't write {path}: {summary(error)}")

    def _save(self) -> None:
        self._ledger.publish()
        self._write(self._json, self._ledger.report.to_json)
        self._write(self._html, self._ledger.report.to_html)

    def _finish(self, *, crashed: bool = False, in_haste: bool = False) -> None:
        self._attendant.finish(in_haste=in_haste)
        self._save()
        self._ledger.show_the_unseen()
        report = self._ledger.report
        severities = [finding.severity for finding in report.findings]
        counts = [count(severities.count(word), word) for word in ("error", "warning", "note") if word in severities]
        first = report.findings[0] if counts else None
        start = f". Start with {first.code} at {first.cause.brief}" if first and first.cause and not report.ok else ""
        if crashed and report.ok:
            start = ". The script failed with the error above, which the doctor can't explain"
        tell(f"gradwright doctor: {', '.join(counts) or 'nothing found'} in {report._scope()}{start}")

    def _terminated(self, number: int, frame: FrameType | None) -> None:
        if signal.getsignal(number) != self._terminated:
            # The script's own handler has called ours, as the one from before it. It decides how the run ends.
            return
        signal.signal(number, signal.SIG_DFL)
        try:
            self._finish(in_haste=True)
        finally:
            os.kill(os.getpid(), number)

    def _forked(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._terminated:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def run(self, target: str, arguments: list[str], is_module: bool) -> int:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminated)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._forked)
        # If the run is killed, an earlier run's findings must not pass for its own.
        self._ledger.publish()
        failure: BaseException | None = None
        with self._attendant.attending(scripts=True):
            try:
                script.execute(target, arguments, is_module=is_module)
            except BaseException as error:
                failure = error
            if self._attendant.is_forked:
                return script.status_of(failure)
            status = 1 if isinstance(failure, Stop) else script.status_of(failure)
            if isinstance(failure, Stop):
                tell("gradwright doctor: --stop has ended the run")
            else:
                self._attendant.crashed(failure)
            with contextlib.suppress(KeyboardInterrupt):
                # As Python does next: wait for the script's threads, which may be the ones that train.
                threading._shutdown()  # type: ignore[attr-defined]
                self._attendant.workers.join()
        self._finish(crashed=isinstance(failure, Exception), in_haste=isinstance(failure, KeyboardInterrupt))
        if failure is None and not self._ledger.report._steps and self._ledger.report.ok:
            tell("No backward pass was seen. If another program trains, put the doctor or `with gw.watch():` in that.")
        if self._is_one_rank:
            # A launcher kills all ranks when one fails, perhaps while another is saving the model.
            return status
        return 1 if self._unwritten or not self._ledger.report.ok else status


def run_command(options: argparse.Namespace) -> int:
    target, arguments = _target(options)
    return _Command(options, target).run(target, arguments, options.module)
