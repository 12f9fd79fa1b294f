"""NVIDIA's real compiler, from its wheel."""

import ctypes
import functools
import sys
from pathlib import Path


def find():
    """None if the wheel isn't installed."""
    found = (path for folder in sys.path for path in sorted(Path(folder).glob("nvidia/*/lib/libnvrtc.so.*")))
    return next(found, None)


@functools.cache
def _library():
    for path in find().parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(path))
    return ctypes.CDLL(str(find()))


def ptx(source, architecture):
    """It also goes on to machine code, so that the assembler checks what is written inline."""
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None) == 0
    options = [b"--std=c++17", b"--gpu-architecture=sm_%d" % architecture]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    what = "ProgramLog" if failed else "PTX"
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    getattr(nvrtc, f"nvrtcGet{what}")(program, text := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, text.value.decode()
    return text.value.decode()
