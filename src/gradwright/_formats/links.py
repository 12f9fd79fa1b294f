"""Keeps a write to one model from reaching another that shares its `.ops` folder or its weights."""

import contextlib
import ctypes
import mmap
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from .manifest import folder_of

_CURRENT_FOLDER, _EXCHANGE = -100, 2


def _put_in_place_of(link: Path, folder: Path) -> None:
    """No rename puts a folder in the place of a link, but Linux can swap the two, on most file systems."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if swap is None or swap(_CURRENT_FOLDER, bytes(folder), _CURRENT_FOLDER, bytes(link), _EXCHANGE):
        link.unlink()
        folder.rename(link)


def unlink_folders(folder: Path, names: Collection[str], scratch: Path) -> None:
    """Where `folder`, or a folder in it that `names` lead through, is a symbolic link, a copy takes its place.

    The copy has those of the files `names` that there are. What the link led to is left as it is.
    """
    for number, link in enumerate(dict.fromkeys([folder, *((folder / name).parent for name in names)])):
        if not link.is_symlink():
            continue
        copy = scratch / f"copy{number}"
        copy.mkdir()
        for file in [folder / name for name in names]:
            if file.is_relative_to(link) and file.is_file():
                (copy / file.relative_to(link)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy / file.relative_to(link))
        _put_in_place_of(link, copy)


def _leads_through(model: Path, path: Path) -> bool:
    """Whether `model` is `path` or a chain of links to it, and so will be the new model too."""
    home = os.path.realpath(path.parent)
    for _ in range(40):
        if model.name == path.name and os.path.realpath(model.parent) == home:
            return True
        if not model.is_symlink():
            break
        model = model.parent / model.readlink()
    return False


def is_folder_borrowed(path: Path) -> bool:
    """Whether a model beside `path`, or the one that `path` is a link to, has a link to the `.ops` folder of `path`."""
    folder = os.path.realpath(folder_of(path))
    models = [Path(os.path.realpath(path)), *(other.with_suffix("") for other in path.parent.glob("?*.ops"))]
    return any(
        os.path.realpath(folder_of(model)) == folder and os.path.isfile(model) and not _leads_through(model, path)
        for model in models
    )


def is_named_by_a_model(weights: Path) -> bool:
    """Whether an ONNX file beside it needs this file. A copy or a hard link of a model keeps the old name."""
    for model in weights.parent.glob("*.onnx*"):
        if model.suffix != ".data" and os.path.isfile(model):
            with (
                contextlib.suppress(OSError, ValueError),
                model.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                if data.find(os.fsencode(weights.name)) >= 0:
                    return True
    return False
