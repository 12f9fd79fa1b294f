"""`gw.load` and `gw.save`."""

import contextlib
import errno
import importlib
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._backends.python.call_text import check_importable
from .._findings import codes
from .._findings.errors import GradwrightError, Unsupported, summary
from .._formats import ops_folder
from .._formats.archive import FORMAT, FORMATS, HASHES, RECORD, Archive, read_archive, read_file
from .._formats.archive import RECORDS as RECORDS
from .._formats.atomic import staged_write
from .._formats.loaded.layout import LAYOUT, Layout


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise GradwrightError(codes.USAGE(f"`path` is a {type(path).__name__}", help="Give the name of a file."))
    try:
        if b"\0" in os.fsencode(path):
            raise ValueError("it has a null character")
    except (ValueError, TypeError) as error:
        raise GradwrightError(codes.USAGE(f"`path` can't name a file: {error}", help="Choose another path.")) from None
    return Path(os.fsdecode(path))


def _as_device(device: Any) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        advice = 'Give a torch.device, or a name such as "cpu".'
        raise GradwrightError(codes.USAGE(f"`device` is {device!r}: {summary(error)}", help=advice)) from None


def _obstacle(target: Path) -> str | None:
    """Why `target` can't be written, as far as that shows without trying."""
    folder = target.absolute().parent
    try:
        if stat.S_ISDIR(target.stat().st_mode):
            return "it is a folder"
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            return error.strerror
    if not os.path.isdir(folder):
        return f"there is no folder {target.parent}"
    return None if os.access(folder, os.W_OK | os.X_OK) else f"the folder {folder} can't be written to"


def target_path(path: str | os.PathLike[str]) -> Path:
    """Checks what can be checked before any slow work."""
    target = _as_path(path)
    if target.suffix not in FORMATS:
        advice = "End the name in .pt for TorchScript, .pt2 for torch.export, or .onnx."
        raise GradwrightError(codes.USAGE(f"can't write {target}: its suffix names no format", help=advice))
    if reason := _obstacle(target):
        raise GradwrightError(codes.FILE(f"can't write {target}: {reason}", help="Choose another path."))
    return target


def _format(suffix: str) -> Any:
    """The module that reads and writes such files. Only TorchScript's may touch `torch.jit`."""
    name = {".pt": "torchscript.convert", ".pt2": "exported.files", ".onnx": "onnx.files"}[suffix]
    return importlib.import_module(f".._formats.{name}", __package__)


@contextlib.contextmanager
def writing(model: Any, record: dict[str, Any] | None, path: Path, layout: Layout | None = None) -> Iterator[Path]:
    """`layout` is for a format whose models don't carry their own."""
    files = _format(path.suffix)
    weights = files.weight_files(model, path) if path.suffix == ".onnx" else {}
    extras = {RECORD: json.dumps(record)} if record else {}
    if layout is not None:
        extras[LAYOUT] = layout.as_text()
    data = files.save(model, extras, *weights)
    archive = None if path.suffix == ".onnx" else read_archive(data, path)
    check_importable(archive.python if archive else ())
    folder = ops_folder.contents(archive.operators) if archive and archive.operators else {}
    if folder:
        # Only the saved model tells which operators it has, so it is saved again with their hashes.
        del data
        data = files.save(
            model, {**extras, HASHES: json.dumps({"format": FORMAT, "sha256": ops_folder.hashes(folder)})}
        )
    with staged_write(path.absolute(), data, folder, weights) as staged:
        yield staged


def _guarded(data: bytes, archive: Archive, device: torch.device | None) -> Any:
    if archive.exported:
        return _format(".pt2").load_guarded(data, device, archive.record is not None)
    from .._formats.torchscript.loaded import guarded

    return guarded(_format(".pt").load(data, device), (archive.record or {}).get("method") == "traced")


def load(path: str | os.PathLike[str], device: torch.device | str | None = None) -> Any:
    """Open a shipped file, with the native operators in the folder beside it, and return something to call.

    That is a script module for TorchScript, the program's module for `torch.export`, and a function of tensors for
    ONNX. Operators that were built for another torch version or CPU are rebuilt from their sources. Loading a model
    runs its code, so open only files that you trust.
    """
    source, device = _as_path(path), _as_device(device)
    if source.suffix == ".onnx":
        from .._formats.onnx.loaded import LoadedOnnx

        return LoadedOnnx(source, device)
    data = read_file(source)
    archive = read_archive(data, source)
    # A missing folder is an error even if this process happens to have the operators: the next one won't.
    if archive.operators:
        ops_folder.load_operators(source.absolute(), archive.operators, archive.hashes)
    if archive.python:
        from .._backends.python.operators import load_calls

        load_calls(archive.python)
    try:
        model = _guarded(data, archive, device)
    except GradwrightError:
        raise
    except Exception as error:
        advice = "Check the device, and that any other package whose operators it uses is imported."
        raise GradwrightError(codes.FILE(f"torch can't load {source}: {summary(error)}", help=advice)) from error
    if archive.record is not None:
        RECORDS[model] = archive.record
    return model


def save(loaded: Any, path: str | os.PathLike[str]) -> None:
    """Write a model from `load`, `script` or `export` as it is now, with its operators. The write is atomic."""
    from .._formats.exported.loaded import LoadedProgram, program_of

    exported = isinstance(loaded, torch.export.ExportedProgram | LoadedProgram)
    if not exported and not isinstance(loaded, torch.jit.ScriptModule):
        message = (
            f"gw.save takes a .pt or .pt2 model from gw.load, gw.script or gw.export, not a {type(loaded).__name__}"
        )
        raise GradwrightError(codes.USAGE(message, help="Use gw.ship(model, inputs, path)."))
    target, suffix = target_path(path), ".pt2" if exported else ".pt"
    if target.suffix != suffix:
        message = f"can't write {target}: this is a {FORMATS[suffix]} model"
        raise Unsupported(codes.USAGE(message, help=f"End the name in {suffix}, or ship the original again."))
    model = program_of(loaded) if isinstance(loaded, LoadedProgram) else loaded
    with writing(model, RECORDS.get(loaded), target):
        pass
