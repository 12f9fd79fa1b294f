"""The sources of the runtime and of one Function, and the names of what is built from them."""

import functools
import hashlib
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from ...._torch_private.operators import CXX11_ABI

# No flag here lets the compiler change a result: NaN, infinities and rounding stay as ATen has them.
FUNCTION_FLAGS = ("-O2", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fwrapv")
RUNTIME_FLAGS = ("-O2", "-ftree-vectorize", "-fopenmp-simd")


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
        return Runtime(tuple((p.name, p.read_text("utf-8")) for p in paths if p.suffix in (".h", ".inl", ".cpp")))

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.files).encode()).hexdigest()[:16]

    @property
    def name(self) -> str:
        return f"gradwright_runtime_{self.digest}"

    @property
    def file_name(self) -> str:
        return f"lib{self.name}_{_tag()}.so"


@dataclass(frozen=True)
class Library:
    """Loading it defines `gradwright::<operator>`. That name ends in a hash of the source and the runtime."""

    operator: str
    source: str
    runtime: Runtime

    @property
    def file_name(self) -> str:
        return f"lib{self.operator}_{_tag()}.so"
