"""Puts a kernel's CUDA source into the C++ of its library, and reads it out again for a `.ops` folder."""

import re

from ...._findings.text import Lines
from ..body import NAME
from ..libraries.library import CUDA_HEADER, Library
from ..syntax import literal, string
from .kernels import CudaKernel

_DESCRIPTION = re.compile(r'^const gw::CudaKernel (\w+) = \{\n.*\n  \.source =\n((?:    ".*\n)+)', re.MULTILINE)


def description(kernel: CudaKernel, name: str, where: str) -> str:
    """`where` is for the warning that drops it."""
    out, lines = Lines("  "), kernel.source.replace(NAME, name).splitlines()
    with out.nested(f"const gw::CudaKernel {name} = {{", "};"):
        out.add(f".where = {string(where)},", ".source =")
        out.add(*(f'  {string(line)[:-1]}\\n"' for line in lines))
        out.lines[-1] += ","
        out.add(f".exact = {{{', '.join(map(literal, kernel.exact))}}},")
        out.add(f".holds_under_autocast = {literal(kernel.holds_under_autocast)},")
    return str(out)


def cuda_files(library: Library) -> dict[str, bytes]:
    """By their names in the folder, where the runtime's sources lie beside them."""
    include, files = f'#include "{library.runtime.name}/{CUDA_HEADER}"\n\n'.encode(), {}
    for name, literals in _DESCRIPTION.findall(library.source):
        escaped = "".join(re.findall(r'"(.*)"', literals))
        files[f"{library.stem}_{name}.cu"] = include + escaped.encode().decode("unicode_escape").encode("latin-1")
    return files
