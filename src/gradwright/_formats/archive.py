"""What a `.pt` or `.pt2` file says about itself. It is read without torch and without running any of it."""

import io
import json
import pickletools
import re
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._backends.python.call_text import PATTERN
from .._findings import codes
from .._findings.errors import GradwrightError

FORMAT = 1
RECORD = "gradwright.json"
HASHES = "gradwright_ops.json"
# What each loaded or converted model says about itself, for when it is saved again.
RECORDS: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_OPERATOR = re.compile(
    r"\bops\.gradwright\.(\w+_[0-9a-f]{16})(?:\(|_(?:shaped|forward|backward)\.|\.default)", re.ASCII
)
_CODE = re.compile(r"code/.*\.py|models/.*\.json")
_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, LookupError, TypeError, EOFError, RuntimeError, OverflowError)


@dataclass(frozen=True)
class Archive:
    operators: tuple[str, ...]
    # None for a file that stock PyTorch saved.
    record: dict[str, Any] | None
    exported: bool
    # The calls of the `python` back end.
    python: tuple[str, ...] = ()
    # Of the files in the `.ops` folder. None for a model that was saved without them.
    hashes: dict[str, str] | None = None


def _needed(archive: zipfile.ZipFile, members: dict[str, str]) -> Iterator[str]:
    """The members that PyTorch will look for. The pickles are only scanned."""
    if "models/model.json" in members:
        yield "archive_format"
        for kind in ("weights", "constants"):
            if (index := f"data/{kind}/model_{kind}_config.json") in members:
                entries = json.loads(archive.read(members[index]))["config"].values()
                yield from (f"data/{kind}/{entry['path_name']}" for entry in entries)
            elif f"data/{kind}/model.pt" not in members:
                yield index
        return
    for kind in ("data", "constants"):
        yield f"{kind}.pkl"
        if f"{kind}.pkl" in members:
            steps = pickletools.genops(archive.read(members[f"{kind}.pkl"]))
            storages = sum(step.name == "BINPERSID" for step, _, _ in steps)
            yield from (f"{kind}/{number}" for number in range(storages))


def read_archive(data: bytes, path: Path) -> Archive:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            code = [archive.read(name).decode() for key, name in members.items() if _CODE.fullmatch(key)]
            extras = (members.get(f"extra/{name}") for name in (RECORD, HASHES))
            record, hashed = (None if name is None else json.loads(archive.read(name)) for name in extras)
            # PyTorch doesn't compare the checksums, and would load damaged weights.
            if damaged := archive.testzip():
                raise ValueError(f"the checksum of {damaged!r} is wrong")
            # A damaged length in the directory can hide the members after it, and ours are the last.
            count_at = data.rindex(b"PK\x05\x06") + 10
            if int.from_bytes(data[count_at : count_at + 2], "little") not in (len(archive.infolist()), 0xFFFF):
                raise ValueError("its directory doesn't list every member")
            if not code:
                raise ValueError(
                    "it holds only what torch.save wrote" if "data.pkl" in members else "it holds no model"
                )
            if missing := [name for name in _needed(archive, members) if name not in members]:
                raise ValueError(f"it lacks {missing[0]!r}")
        newer = any(extra is not None and extra["format"] > FORMAT for extra in (record, hashed))
        hashes = None if hashed is None or newer else dict(hashed["sha256"])
    except _DAMAGE as error:
        advice = "Give a file that gradwright, torch.jit.save or torch.export.save wrote. If it was one, copy it again."
        raise GradwrightError(
            codes.FILE(f"{path} is not a TorchScript or torch.export model, or is damaged: {error}", help=advice)
        ) from None
    if newer:
        raise GradwrightError(codes.FILE(f"{path} was written by a newer gradwright", help="Upgrade gradwright."))
    operators = tuple(dict.fromkeys(name for text in code for name in _OPERATOR.findall(text)))
    python = tuple(dict.fromkeys(call for text in code for call in PATTERN.findall(text)))
    return Archive(operators, record, "models/model.json" in members, python, hashes)


def add_extras(path: Path, extras: dict[str, str]) -> None:
    """Appends small files of ours to an archive that PyTorch wrote. What it has already stays byte for byte."""
    with zipfile.ZipFile(path, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        for name, text in extras.items():
            # With the date that ZipInfo has by default, equal models give equal files.
            archive.writestr(zipfile.ZipInfo(f"{root}/extra/{name}"), text)


def record_from(text: str, path: Path) -> dict[str, Any]:
    """The record in the metadata of an ONNX file."""
    try:
        record: dict[str, Any] = json.loads(text)
        if record["format"] <= FORMAT:
            return record
    except _DAMAGE as error:
        raise GradwrightError(codes.FILE(f"the record in {path} is damaged: {error}", help="Copy it again.")) from None
    raise GradwrightError(codes.FILE(f"{path} was written by a newer gradwright", help="Upgrade gradwright."))


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise GradwrightError(codes.FILE(f"can't read {path}: {error.strerror}", help="Check the path.")) from None
