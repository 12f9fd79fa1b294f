"""Gives this process CUDA devices in host memory, and a driver that runs kernels on the CPU. There is no way back.

gradwright is told nothing. It compiles with the real NVRTC, and launches as it would on a GPU.
"""

import ctypes
import hashlib
import subprocess
import traceback
from pathlib import Path

import nvrtc
import torch

from gradwright._backends.native.libraries import build, cache

HERE = Path(__file__).parent
_FLAGS = ["-std=c++20", "-shared", "-fPIC", "-w", "-pipe", "-ffp-contract=off"]
# A load or store that a GPU would refuse ends the process.
_CHECKS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error", "-fno-strict-aliasing"]
_Builder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


def _built(source, *flags):
    name = f"lib{hashlib.sha256(repr((source, flags, torch.__version__)).encode()).hexdigest()[:16]}.so"

    def make(folder):
        (folder / "source.cpp").write_text(source, "utf-8")
        subprocess.run([*build.compiler(), *_FLAGS, "source.cpp", *flags, "-o", name], cwd=folder, check=True)

    return str(cache.entry("gradwright_runtime_stand_in", name, make))


class _Variables:
    """The numbers that a library exports."""

    def __init__(self, library):
        vars(self)["library"] = library

    def __getattr__(self, name):
        return ctypes.c_long.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_long.in_dll(self.library, name).value = value


class StandIn:
    def __init__(self, *, with_driver=True, with_nvrtc=True):
        # The runtime would look for it under this name on torch 2.10.
        flags = [*build._torch_flags(), "-ltorch_cpu", "-lc10", "-Wl,-soname,libtorch_cuda.so"]
        self.device = _Variables(ctypes.CDLL(_built((HERE / "device.cpp").read_text("utf-8"), *flags)))
        torch.cuda._lazy_init = lambda: None
        # Pairs of a kernel's text and what to put in its place, to plant a fault.
        self.faults = []
        # The source of each variant that has been loaded.
        self.sources = []
        self._builder = _Builder(self._build)
        if with_driver:
            path = _built((HERE / "driver.cpp").read_text("utf-8"), "-Wl,-soname,libcuda.so.1")
            self.driver = _Variables(ctypes.CDLL(path))
            self.driver.build = ctypes.cast(self._builder, ctypes.c_void_p).value
        # Beside torch, the runtime must find it on its own.
        if with_nvrtc and nvrtc.find().parents[3] != Path(torch.__file__).parents[1]:
            ctypes.CDLL(str(nvrtc.find()))

    def set_stream(self, device, stream):
        self.device.library.set_stream(device, ctypes.c_long(stream))

    def _build(self, entry):
        try:
            source = (cache.folder() / "gradwright_runtime_cuda" / f"{entry.decode()}.cubin.cu").read_text("utf-8")
            self.sources.append(source)
            for right, wrong in self.faults:
                source = source.replace(right, wrong)
            launcher = (
                'extern "C" [[gnu::visibility("default")]] bool run(void* argument, unsigned blocks, bool reversed)'
            )
            launcher += f" {{ return emulator::run({entry.decode()}, argument, blocks, reversed); }}"
            text = "\n".join([(HERE / "emulator.h").read_text("utf-8"), source, launcher])
            library = ctypes.CDLL(_built(text, "-fvisibility=hidden", *_CHECKS))
            return ctypes.cast(library.run, ctypes.c_void_p).value
        except Exception:
            traceback.print_exc()
            return None
