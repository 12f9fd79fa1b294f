"""The checksums of an `.onnx` file and of its weights. Checking them needs neither torch nor the onnx package."""

import hashlib
import os
import re
from pathlib import Path

from ..._findings import codes
from ..._findings.errors import GradwrightError
from ..archive import read_file

# The metadata entry with the hash of the whole file, as it is with BLANK for that hash.
CHECKSUM = "gradwright.sha256"
BLANK = "0" * 64
# As protobuf spells that entry's key, and the start of its value.
_ENTRY = bytes([0x0A, len(CHECKSUM)]) + CHECKSUM.encode() + bytes([0x12, len(BLANK)])
# The end of the name of a file of weights, which has the start of their hash.
WEIGHTS_SUFFIX = r"\.([0-9a-f]{16})\.data"
# A tensor's entry `location`, up to the length of its value.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


def signed(data: bytes) -> bytes:
    """`data` is a model whose checksum is BLANK."""
    start, view = data.rindex(_ENTRY) + len(_ENTRY), memoryview(data)
    return b"".join([view[:start], hashlib.sha256(data).hexdigest().encode(), view[start + len(BLANK) :]])


def _check_model(data: bytes, path: Path) -> None:
    if (found := data.rfind(_ENTRY)) < 0:
        return
    start, view = found + len(_ENTRY), memoryview(data)
    digest = hashlib.sha256()
    for part in (view[:start], BLANK.encode(), view[start + len(BLANK) :]):
        digest.update(part)
    if digest.hexdigest().encode() != data[start : start + len(BLANK)]:
        advice = f"Copy it again. If you changed it on purpose, delete the entry {CHECKSUM} from its metadata_props."
        raise GradwrightError(codes.FILE(f"{path} is damaged, or was edited: its checksum is wrong", help=advice))


def weights_named_in(data: bytes) -> list[str]:
    """The files of weights that we wrote for a model, or for the one that it is a copy of."""
    names = []
    for match in _LOCATION.finditer(data):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
        names.append(os.fsdecode(data[match.end() : match.end() + length]))
    return [name for name in dict.fromkeys(names) if re.fullmatch(rf"[^/\0]+{WEIGHTS_SUFFIX}", name)]


def _check_weights(path: Path) -> None:
    digest, advice = hashlib.sha256(), "Copy the model again, with its file of weights."
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    except OSError as error:
        raise GradwrightError(codes.FILE(f"can't read the weights in {path}: {error.strerror}", help=advice)) from None
    if not path.name.endswith(f".{digest.hexdigest()[:16]}.data"):
        raise GradwrightError(codes.FILE(f"the weights in {path} are damaged: their checksum is wrong", help=advice))


def check_intact(path: Path) -> None:
    """A model without a checksum passes: something else wrote it, or its owner has edited it."""
    data = read_file(path)
    _check_model(data, path)
    for name in weights_named_in(data):
        _check_weights(path.with_name(name))
