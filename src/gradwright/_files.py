"""`gw.load` and `gw.save`."""

import contextlib
import json
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ._findings import codes
from ._findings.errors import GradwrightError, Unsupported, summary
from ._formats import ops_folder
from ._formats.archive import RECORD, read_archive, read_file
from ._formats.staging import staged_write
from ._formats.torchscript import convert

# What each loaded or scripted model says about itself, for when it is saved again.
RECORDS: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def target_path(path: str | os.PathLike[str]) -> Path:
    """Checks what can be checked before any slow work."""
    target = Path(path)
    if target.suffix != ".pt":
        error = Unsupported if target.suffix in (".pt2", ".onnx") else GradwrightError
        raise error(
            codes.USAGE(f"can't write {target}: this version writes TorchScript only", help="End the name in .pt.")
        )
    if target.is_dir() or not target.absolute().parent.is_dir():
        reason = "it is a folder" if target.is_dir() else f"there is no folder {target.parent}"
        raise GradwrightError(codes.FILE(f"can't write {target}: {reason}", help="Choose another path."))
    return target


@contextlib.contextmanager
def writing(module: Any, record: dict[str, Any] | None, path: Path) -> Iterator[Path]:
    data = convert.save(module, {RECORD: json.dumps(record)} if record else None)
    operators = read_archive(data, path).operators
    with staged_write(path.absolute(), data, ops_folder.contents(operators) if operators else {}) as staged:
        yield staged


def load(path: str | os.PathLike[str], device: torch.device | str | None = None) -> torch.jit.ScriptModule:
    """Open a shipped file, with the native operators in the folder beside it.

    Operators that were built for another torch version or CPU are rebuilt from their sources. Loading a model runs
    its code, so open only files that you trust.
    """
    source = Path(path)
    data = read_file(source)
    archive = read_archive(data, source)
    # A missing folder is an error even if this process happens to have the operators: the next one won't.
    if archive.operators:
        ops_folder.load_operators(source.absolute(), archive.operators)
    try:
        module: torch.jit.ScriptModule = convert.load(data, device)
    except (RuntimeError, ValueError, AssertionError) as error:
        advice = "Check the device, and that any other package whose operators it uses is imported."
        raise GradwrightError(codes.FILE(f"torch can't load {source}: {summary(error)}", help=advice)) from error
    if archive.record is not None:
        RECORDS[module] = archive.record
    return module


def save(loaded: torch.jit.ScriptModule, path: str | os.PathLike[str]) -> None:
    """Write a model from `load` or `script` as it is now, with its operators. The write is atomic."""
    if not isinstance(loaded, torch.jit.ScriptModule):
        message = f"gw.save takes a model from gw.load or gw.script, not a {type(loaded).__name__}"
        raise GradwrightError(codes.USAGE(message, help="Use gw.ship(model, inputs, path)."))
    with writing(loaded, RECORDS.get(loaded), target_path(path)):
        pass
