"""Reads `manifest.json` in a model's `.ops` folder, and checks the files that it lists. None of this needs torch."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._findings import codes
from .._findings.errors import GradwrightError

FORMAT = 1
MANIFEST = "manifest.json"
# A file in the folder or one level down, and never above it.
_NAME = re.compile(r"(\w+/)?\w[\w.]*", re.ASCII)


def folder_of(model: Path) -> Path:
    return model.with_name(f"{model.name}.ops")


def _check(manifest: Any) -> None:
    lists = [
        manifest["libraries"],
        manifest["operators"],
        *(entry["runtime_sources"] for entry in manifest["operators"]),
    ]
    texts = [*manifest["sha256"].values(), *(entry["built_for"] for entry in manifest["operators"])]
    if not all(type(item) is list for item in lists) or not all(type(item) is str for item in texts):
        raise TypeError("a value in it has the wrong type")
    names = [*manifest["libraries"], *manifest["sha256"]]
    for entry in manifest["operators"]:
        names += [entry["name"], entry["source"], entry["library"], entry["runtime_library"], *entry["runtime_sources"]]
    if not all(map(_NAME.fullmatch, names)):
        raise ValueError("it names a file outside the folder")


def read_manifest(model: Path) -> dict[str, Any]:
    folder = folder_of(model)
    path = folder / MANIFEST
    if not os.path.isdir(folder):
        advice = "Copy it from beside the shipped file. A model from gw.script gets one when gw.save writes it."
        raise GradwrightError(
            codes.FILE(f"{model.name} needs native operators, and their folder {folder} is missing", help=advice)
        )
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if manifest["format"] > FORMAT:
            message = f"{path} has format {manifest['format']}, and this gradwright reads up to {FORMAT}"
            raise GradwrightError(codes.FILE(message, help="Upgrade gradwright."))
        _check(manifest)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        message = f"can't read {path}: {type(error).__name__}: {error}"
        raise GradwrightError(codes.FILE(message, help="Copy the folder again.")) from None
    return manifest


def entry_for(manifest: dict[str, Any], operator: str, model: Path) -> dict[str, Any]:
    entries: list[dict[str, Any]] = [entry for entry in manifest["operators"] if entry["name"] == operator]
    if not entries:
        message = f"{folder_of(model)} doesn't have gradwright::{operator}, which {model.name} needs"
        raise GradwrightError(codes.FILE(message, help="The folder belongs to another model. Copy the two together."))
    return entries[0]


def _intact(folder: Path, expected: Mapping[str, str], name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        data = (folder / name).read_bytes()
        if hashlib.sha256(data).hexdigest() == expected.get(name):
            return data
    return None


def read_sources(model: Path, expected: Mapping[str, str], entry: dict[str, Any]) -> list[tuple[str, str]]:
    """The name and text of the operator's source, and then of the runtime's. `expected` are the files' hashes."""
    folder, texts = folder_of(model), []
    for name in (entry["source"], *entry["runtime_sources"]):
        if (data := _intact(folder, expected, name)) is None:
            message = f"{folder / name} is missing, damaged, or not the file that {model.name} was saved with"
            raise GradwrightError(codes.FILE(message, help="Copy the model and its folder again."))
        texts.append((name.rpartition("/")[2], data.decode(errors="replace")))
    return texts


def damage_to_libraries(folder: Path, expected: Mapping[str, str], entry: dict[str, Any]) -> str | None:
    """Why the entry's libraries must not be loaded on any host, if so."""
    for name in (entry["runtime_library"], entry["library"]):
        if _intact(folder, expected, name) is None:
            return f"{folder / name} is missing, damaged, or not the library that the model was saved with"
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            return f"{folder / name} is a link that leads out of the folder"
    return None
