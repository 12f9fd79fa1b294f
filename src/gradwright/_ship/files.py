"""`gw.load` and `gw.save`."""

import errno
import json
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .._backends.python.call_text import check_importable
from .._findings import codes
from .._findings.errors import GradwrightError, Unsupported, summary
from .._formats import ops_folder
from .._formats.archive import FORMAT, HASHES, RECORD, Archive, read_archive, read_file
from .._formats.archive import RECORDS as RECORDS
from .._formats.atomic import atomic_write
from .._formats.loaded.layout import LAYOUT, Layout
from .._formats.table import EXPORTED, FORMATS, ONNX, TORCHSCRIPT, Format, Unstorable
from .._support import changes_explained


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


def serialised(model: Any, kind: Format, *weight_files: str) -> bytes:
    try:
        data: bytes = kind.files.save(model, *weight_files)
    except GradwrightError:
        raise
    except Exception as error:
        raise Unstorable(codes.FILE(f"saving it fails ({summary(error)})")) from error
    return data


def write(
    model: Any, path: Path, record_for: Callable[[Path], dict[str, Any] | None], layout: Layout | None = None
) -> None:
    """Writes `model` atomically, with its operators or weights.

    `record_for` is given a complete copy to examine, and returns the record that is then added to it. If it raises,
    `path` is left as it was. `layout` is for a format whose models don't carry their own.
    """
    kind, folder = FORMATS[path.suffix], {}
    weights = kind.files.weight_files(model, path) if kind is ONNX else {}
    data = serialised(model, kind, *weights)
    extras = {} if layout is None else {LAYOUT: layout.as_text()}
    if kind is not ONNX:
        archive = read_archive(data, path)
        check_importable(archive.python)
        if archive.operators:
            folder = ops_folder.contents(archive.operators)
            extras[HASHES] = json.dumps({"format": FORMAT, "sha256": ops_folder.hashes(folder)})
    with atomic_write(path.absolute(), data, folder, weights) as draft:
        if record := record_for(draft):
            extras[RECORD] = json.dumps(record)
        kind.files.add_extras(draft, extras)


def _guarded(data: bytes, archive: Archive, device: torch.device | None) -> Any:
    if archive.exported:
        return EXPORTED.files.load_guarded(data, device, archive.record is not None)
    from .._formats.torchscript.loaded import guarded

    return guarded(TORCHSCRIPT.files.load(data, device), (archive.record or {}).get("method") == "traced")


@changes_explained()
def load(path: str | os.PathLike[str], device: torch.device | str | None = None) -> Any:
    """Open a shipped file, with the native operators in the folder beside it, and return something to call.

    That is a script module for TorchScript, the program's module for `torch.export`, and a function of tensors for
    ONNX. Operators whose libraries this host or this torch can't use are rebuilt from their sources. Loading a model
    runs its code, so open only files that you trust.
    """
    source, device = _as_path(path), _as_device(device)
    if source.suffix == ONNX.suffix:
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


@changes_explained()
def save(loaded: Any, path: str | os.PathLike[str]) -> None:
    """Write a model from `load`, `script` or `export` as it is now, with its operators. The write is atomic."""
    from .._formats.exported.loaded import LoadedProgram, program_of

    exported = isinstance(loaded, torch.export.ExportedProgram | LoadedProgram)
    if not exported and not isinstance(loaded, torch.jit.ScriptModule):
        message = (
            f"gw.save takes a .pt or .pt2 model from gw.load, gw.script or gw.export, not a {type(loaded).__name__}"
        )
        raise GradwrightError(codes.USAGE(message, help="Use gw.ship(model, inputs, path)."))
    target, kind = target_path(path), EXPORTED if exported else TORCHSCRIPT
    if target.suffix != kind.suffix:
        message = f"can't write {target}: this is a {kind.title} model"
        raise Unsupported(codes.USAGE(message, help=f"End the name in {kind.suffix}, or ship the original again."))
    model = program_of(loaded) if isinstance(loaded, LoadedProgram) else loaded
    write(model, target, lambda draft: RECORDS.get(loaded))
