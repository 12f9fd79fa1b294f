"""The folder `<model>.ops`: a model's native operators, built and as source, with a manifest and a CMake file."""

import contextlib
import hashlib
import json
import string
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._backends.native.cuda.embedding import cuda_files
from .._backends.native.libraries import build, cache, loading
from .._backends.native.libraries.build import BuildFailed
from .._backends.native.libraries.flags import FUNCTION_FLAGS, RUNTIME_FLAGS, SYSTEMS
from .._backends.native.libraries.library import Library, Runtime, target
from .._backends.native.libraries.upgrade import on_current_runtime
from .._findings import codes
from .._findings.errors import GradwrightError
from .manifest import FORMAT, MANIFEST, damage_to_libraries, entry_for, folder_of, read_manifest, read_sources


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: _sha256(data) for name, data in files.items() if name != MANIFEST}


def _cmake(libraries: list[Library]) -> str:
    """Only names that we made up go into it, and those are identifiers."""
    runtimes = dict.fromkeys(library.runtime for library in libraries)
    calls = [f"gradwright_runtime({r.name} {r.file_name})" for r in runtimes]
    calls += [f"gradwright_function({lib.stem} {lib.file_name} {lib.runtime.name})" for lib in libraries]
    template = (Path(__file__).parent / "ops.cmake").read_text("utf-8")
    flags = {"runtime_flags": " ".join(RUNTIME_FLAGS), "function_flags": " ".join(FUNCTION_FLAGS)}
    systems = [
        f'gradwright_system({each.name} "{each.own_name}" "{each.own_folder}" "{";".join(each.libraries)}")'
        for each in SYSTEMS.values()
    ]
    return _Template(template).substitute(systems="\n".join(systems), targets="\n".join(calls), **flags)


class _Template(string.Template):
    delimiter = "@@"


def contents(operators: Iterable[str]) -> dict[str, bytes]:
    """The files of the folder for these operators, which must be loaded in this process."""
    files: dict[str, bytes] = {}
    entries, found = [], []
    for operator in operators:
        loaded = loading.loaded(operator)
        if loaded is None:
            message = f"the sources of gradwright::{operator} are not known to this process"
            raise GradwrightError(codes.FILE(message, help="Open the model with gw.load, which reads them."))
        library, runtime = loaded.library, loaded.library.runtime
        found.append(library)
        files = {runtime.file_name: loaded.runtime_binary, **files, library.file_name: loaded.binary}
        files[f"{library.stem}.cpp"] = library.source.encode()
        files.update(cuda_files(library))
        files.update({f"{runtime.name}/{name}": text.encode() for name, text in runtime.files})
        entries.append(
            {
                "name": operator,
                "source": f"{library.stem}.cpp",
                "library": library.file_name,
                "runtime_sources": [f"{runtime.name}/{name}" for name, _ in runtime.files],
                "runtime_library": runtime.file_name,
                "built_for": target(),
            }
        )
    files["CMakeLists.txt"] = _cmake(found).encode()
    manifest = {
        "format": FORMAT,
        "libraries": [name for name in files if name.endswith(".so")],
        "operators": entries,
        "sha256": hashes(files),
    }
    return {**files, MANIFEST: json.dumps(manifest, indent=2).encode()}


def _unusable(folder: Path, expected: Mapping[str, str], entry: dict[str, Any]) -> str | None:
    """Why the entry's libraries must not be loaded, if so."""
    if entry["built_for"] != target():
        return f"{folder} was built for {entry['built_for']}"
    return damage_to_libraries(folder, expected, entry)


def _library(model: Path, expected: Mapping[str, str], entry: dict[str, Any]) -> Library:
    (_, source), *runtime = read_sources(model, expected, entry)
    return Library(entry["name"], source, Runtime(tuple(runtime)))


@contextlib.contextmanager
def _rebuilding(reason: str) -> Iterator[None]:
    """A build that fails says why it was needed."""
    try:
        yield
    except BuildFailed as failure:
        (finding,) = failure.findings
        raise BuildFailed(replace(finding, message=f"{reason}, and can't be built again: {finding.message}")) from None


def _is_cached(library: Library) -> bool:
    return all(cache.has(library.runtime.name, name) for name in (library.file_name, library.runtime.file_name))


def check_buildable(model: Path, expected: Mapping[str, str], entry: dict[str, Any]) -> str | None:
    """Why `load_operators` would build the entry's libraries anew, if so. Raises if it couldn't. It builds nothing."""
    library, reason = _library(model, expected, entry), _unusable(folder_of(model), expected, entry)
    if reason and not any(map(_is_cached, filter(None, (library, on_current_runtime(library))))):
        with _rebuilding(reason):
            build.compiler()
    return reason


def load_operators(model: Path, operators: Iterable[str], saved_with: Mapping[str, str] | None) -> None:
    """Define these operators. Libraries that are for something else, are damaged or don't open are built anew.

    `saved_with` are the hashes in the model file. The manifest's stand in for them in a file that has none.
    """
    folder = folder_of(model)
    manifest = read_manifest(model)
    expected = manifest["sha256"] if saved_with is None else saved_with
    for operator in operators:
        entry = entry_for(manifest, operator, model)
        library, reason = _library(model, expected, entry), _unusable(folder, expected, entry)
        if reason is None:
            try:
                loading.load(library, (folder / entry["runtime_library"], folder / entry["library"]))
                continue
            except loading.CannotOpen as error:
                reason = error.findings[0].message
        with _rebuilding(reason):
            loading.load_shipped(library)
