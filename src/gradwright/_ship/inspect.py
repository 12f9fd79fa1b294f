"""`gradwright inspect`: what is inside a file, and what loading it needs. None of the file's code is run."""

import contextlib
import importlib.util
import platform
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._backends.python.call_text import described
from .._findings import codes
from .._findings.errors import GradwrightError
from .._findings.text import printable
from .._formats.archive import Archive, read_archive, read_file
from .._formats.manifest import damage_to_libraries, entry_for, folder_of, read_manifest, read_sources
from .._formats.onnx.describe import read_contents
from .._formats.onnx.integrity import check_intact
from .._formats.onnx.session import open_session
from .._formats.table import EXPORTED, ONNX, TORCHSCRIPT, Format
from .shipment import description, from_record, loading_lines


def _recorded(path: Path, kind: Format, record: dict[str, Any] | None) -> list[str]:
    if record is None:
        return [f"{path}: {kind.title}, with no record of how it was shipped"]
    try:
        return description(from_record(path, record), kind)
    except (LookupError, TypeError) as error:
        raise GradwrightError(codes.FILE(f"the record in {path} is damaged: {error}", help="Copy it again.")) from None


def _describe_onnx(path: Path) -> Iterator[str]:
    contents = read_contents(path)
    yield from _recorded(path, ONNX, contents.record)
    if contents.nodes:
        yield from ("", "Named nodes:")
    for signature, count in contents.nodes.items():
        yield printable(f"  {signature}, {count} times" if count > 1 else f"  {signature}")
    yield ""
    yield from (printable(f"Keep the file {name} beside it.") for name in contents.weight_files)
    check_intact(path)
    with contextlib.suppress(ImportError):
        open_session(path, optimised=False)
    yield from loading_lines(path, ONNX, False)


def _seems_built_for_this_host(entry: dict[str, Any]) -> bool:
    """A quick answer that doesn't import torch. Without torch, this is no host that would load it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return True
    # The metadata of PyPI's wheels lacks the end of the version, such as "+cu130".
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["__version__"]
    return str(entry["built_for"]).startswith(f"torch {version}, {sys.platform} {platform.machine()},")


def _describe_operators(path: Path, archive: Archive) -> Iterator[str]:
    manifest = read_manifest(path)
    expected = manifest["sha256"] if archive.hashes is None else archive.hashes
    for operator in archive.operators:
        entry = entry_for(manifest, operator, path)
        yield f"  gradwright::{operator}, built for {entry['built_for']}"
        read_sources(path, expected, entry)
        if damage_to_libraries(folder_of(path), expected, entry) or not _seems_built_for_this_host(entry):
            # This imports torch.
            from .._formats.ops_folder import check_buildable

            if reason := check_buildable(path, expected, entry):
                yield f"    {reason}. Only gradwright.load can load it here, by building it again."


def describe_file(path: Path) -> Iterator[str]:
    """What `gw.load` would refuse raises, after all that the file itself says."""
    if path.suffix == ".onnx":
        yield from _describe_onnx(path)
        return
    archive = read_archive(read_file(path), path)
    kind = EXPORTED if archive.exported else TORCHSCRIPT
    yield from _recorded(path, kind, archive.record)
    if archive.operators:
        yield from ("", "Native operators:")
        yield from map(printable, _describe_operators(path, archive))
    if archive.python:
        yield from ("", "Python operators, whose modules are imported when it is loaded:")
        names = dict.fromkeys(f"  {call['module']}.{call['name']}" for call in map(described, archive.python))
        yield from map(printable, names)
    yield from ("", *loading_lines(path, kind, bool(archive.operators), bool(archive.python)))
