"""The sources of the runtime and of one Function, and the names of what is built from them."""

import functools
import hashlib
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from ...._torch_private.operators import CXX11_ABI

# Stands for the operator's name in a source, until that name has been worked out from it.
UNNAMED = "\0"
# What every CUDA kernel includes.
CUDA_HEADER = "gradwright_cuda.h"


@functools.cache
def target() -> str:
    """What a built library is specific to."""
    return f"torch {torch.__version__}, {sys.platform} {platform.machine()}, C++11 ABI {CXX11_ABI}"


def _tag() -> str:
    return hashlib.sha256(target().encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Runtime:
    # Names and texts. `runtime.cpp` includes the others.
    files: tuple[tuple[str, str], ...]

    @staticmethod
    @functools.cache
    def current() -> "Runtime":
        paths = sorted((Path(__file__).parents[1] / "runtime").iterdir())
        files = {path.name: path.read_text("utf-8") for path in paths if path.suffix in (".h", ".inl", ".cpp")}
        # The runtime hands that header to NVRTC, so it needs it as a string.
        files["cuda_header.inl"] = f'R"header({files[CUDA_HEADER]})header"\n'
        return Runtime(tuple(files.items()))

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.files).encode()).hexdigest()[:16]

    @property
    def name(self) -> str:
        return f"gradwright_runtime_{self.digest}"

    @property
    def file_name(self) -> str:
        return f"lib{self.name}_{_tag()}.so"

    def digest_with(self, unnamed_source: str) -> str:
        return hashlib.sha256(f"{self.digest}{unnamed_source}".encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Library:
    """Loading it defines `gradwright::<operator>`. That name ends in a hash of the source and the runtime."""

    operator: str
    source: str
    runtime: Runtime

    @functools.cached_property
    def stem(self) -> str:
        """For its files. It is the operator's name, with one more hash if the source has moved to another runtime."""
        digest = self.runtime.digest_with(self.source.replace(self.operator, UNNAMED))
        return self.operator if self.operator.endswith(digest) else f"{self.operator}_{digest}"

    @property
    def file_name(self) -> str:
        return f"lib{self.stem}_{_tag()}.so"
