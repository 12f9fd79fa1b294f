"""Writes `.onnx` files."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .integrity import BLANK, CHECKSUM, signed

if TYPE_CHECKING:
    from .model import Model

# A file can't be larger than 2 GiB. Weights beyond this many bytes go to a second one.
INLINE_BYTES = 2_000_000_000
# Those up to this size stay, since shape inference may read them.
_SMALL_BYTES = 1024
_PAGE = 4096


def _external(model: "Model") -> dict[str, torch.Tensor]:
    if model.proto.ByteSize() + sum(tensor.nbytes for tensor in model.weights.values()) <= INLINE_BYTES:
        return {}
    return {name: tensor for name, tensor in model.weights.items() if tensor.nbytes > _SMALL_BYTES}


def _chunks(tensors: dict[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """Each starts on a page, so that it can be mapped."""
    from .graph import raw_bytes

    for tensor in tensors.values():
        yield raw_bytes(tensor)
        yield bytes(-tensor.nbytes % _PAGE)


def weight_files(model: "Model", path: Path) -> dict[str, Iterator[bytes | memoryview]]:
    """The file that goes beside `path`, if any. Its content is in its name, so it can be added beside an old one."""
    external, digest = _external(model), hashlib.sha256()
    for chunk in _chunks(external):
        digest.update(chunk)
    return {f"{path.name}.{digest.hexdigest()[:16]}.data": _chunks(external)} if external else {}


def save(model: "Model", weight_file: str = "") -> bytes:
    """`weight_file` is the name from `weight_files`."""
    import onnx

    from .graph import onnx_type, raw_bytes

    proto, external, offset = onnx.ModelProto(), _external(model), 0
    proto.CopyFrom(model.proto)
    for name, tensor in model.weights.items():
        stored = proto.graph.initializer.add(name=name, data_type=onnx_type(tensor.dtype), dims=tensor.shape)
        if name in external:
            stored.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": weight_file, "offset": offset, "length": tensor.nbytes}.items():
                stored.external_data.add(key=key, value=str(value))
            offset += tensor.nbytes + -tensor.nbytes % _PAGE
        else:
            stored.raw_data = bytes(raw_bytes(tensor))
    data: bytes = proto.SerializeToString()
    return data


def add_extras(path: Path, extras: dict[str, str]) -> None:
    """Adds metadata and the checksum to a saved model. Protobuf merges two messages that follow each other."""
    import onnx

    entries = onnx.ModelProto()
    onnx.helper.set_model_props(entries, {**extras, CHECKSUM: BLANK})
    path.write_bytes(signed(path.read_bytes() + entries.SerializeToString()))
