"""Replaces a model file with its `.ops` folder or its weights so that what is on disk can always be loaded."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .._findings import codes
from .._findings.errors import GradwrightError
from .links import is_folder_borrowed, is_named_by_a_model, unlink_folders
from .manifest import MANIFEST, folder_of, read_manifest
from .onnx.integrity import WEIGHTS_SUFFIX
from .writers import exclusive, scratch_folder


def _write(path: Path, data: bytes | Iterable[bytes | memoryview]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines([data] if isinstance(data, bytes) else data)
        file.flush()
        os.fsync(file.fileno())


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    entries = {entry["name"]: entry for entry in (*old["operators"], *new["operators"])}
    libraries = list(dict.fromkeys(old["libraries"] + new["libraries"]))
    return {**new, "libraries": libraries, "operators": list(entries.values()), "sha256": old["sha256"] | new["sha256"]}


def _commit(draft: Path, path: Path, files: dict[str, bytes], scratch: Path) -> None:
    """Add the new operators, list old and new, swap the model, and only then drop the old operators."""
    source, folder = folder_of(draft), folder_of(path)
    try:
        old = read_manifest(path)
    except GradwrightError:
        old = None
    if files or old:
        unlink_folders(folder, {MANIFEST, *files, *(old["sha256"] if old else ())}, scratch)
    keeps_old = old is not None and is_folder_borrowed(path)
    for name in files.keys() - {MANIFEST}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(source / name, folder / name)
    if files:
        new = json.loads(files[MANIFEST])
        _write(source / "both.json", json.dumps(_merged(old, new) if old else new, indent=2).encode())
        os.replace(source / "both.json", folder / MANIFEST)
    if path.is_file():
        shutil.copymode(path, draft)
    os.replace(draft, path)
    if keeps_old:
        return
    if files:
        os.replace(source / MANIFEST, folder / MANIFEST)
    # Anything that the old manifest doesn't list is the user's, and stays.
    for name in [name for name in (MANIFEST, *old["sha256"]) if name not in files] if old else ():
        (folder / name).unlink(missing_ok=True)
        for parent in ((folder / name).parent, folder):
            with contextlib.suppress(OSError):
                parent.rmdir()


def _drop_old_weights(path: Path, current: Collection[str]) -> None:
    for name in os.listdir(path.parent):
        is_old = name not in current and re.fullmatch(re.escape(path.name) + WEIGHTS_SUFFIX, name)
        if is_old and not is_named_by_a_model(path.with_name(name)):
            path.with_name(name).unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_write(
    path: Path,
    model: bytes,
    operator_files: dict[str, bytes],
    weight_files: Mapping[str, Iterable[bytes | memoryview]] | None = None,
) -> Iterator[Path]:
    """Yields a copy to examine and complete. It takes the place of `path` only if the block ends without an error.

    A link is replaced, and what it led to is left alone. `weight_files` go beside it, and are named
    `<its name>.<16 hex digits of a hash>.data`.
    """
    weight_files = weight_files or {}
    try:
        with scratch_folder(path.parent) as scratch:
            # A folder of its own, which has nothing else that the model's name could clash with.
            draft = Path(scratch, "new", path.name)
            _write(draft, model)
            for name, data in operator_files.items():
                _write(folder_of(draft) / name, data)
            for name, chunks in weight_files.items():
                _write(draft.with_name(name), chunks)
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            with exclusive(scratch):
                for name in weight_files:
                    os.replace(draft.with_name(name), path.with_name(name))
                _commit(draft, path, operator_files, scratch)
                if path.suffix == ".onnx":
                    _drop_old_weights(path, weight_files)
    except OSError as error:
        advice = "Check that the folder exists, can be written to, and has room."
        raise GradwrightError(codes.FILE(f"can't write {path}: {error.strerror or error}", help=advice)) from None
