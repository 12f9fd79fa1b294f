"""The formats that we write. This module doesn't import torch."""

import importlib
from dataclasses import dataclass
from typing import Any

from .._findings.errors import Unsupported


@dataclass(frozen=True)
class Format:
    """One kind of file, which a path's suffix picks."""

    suffix: str
    title: str
    package: str

    @property
    def files(self) -> Any:
        """The module with its `save(model) -> bytes` and `add_extras(path, extras)`.

        It is imported on use, so that the other formats don't need `torch.jit` or the onnx package.
        """
        return importlib.import_module(f".{self.package}.files", __package__)


TORCHSCRIPT = Format(".pt", "TorchScript", "torchscript")
EXPORTED = Format(".pt2", "torch.export", "exported")
ONNX = Format(".onnx", "ONNX", "onnx")
FORMATS = {each.suffix: each for each in (TORCHSCRIPT, EXPORTED, ONNX)}


class Unstorable(Unsupported):
    """PyTorch or ONNX can't save a converted model, or can't load what it saved."""
