"""Gives a process CUDA devices in host memory, and a driver that runs kernels on the CPU.

gradwright is told nothing. It compiles with the real NVRTC, and launches as it would on a GPU.
Run this file with pytest's arguments to run some of the tests in on_device/.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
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
# This process's, if it has one.
running = None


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


def _clone(storage):
    """This build's own constructor of storages knows no CUDA."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _restore(storage, location):
    """For `torch.load`, which would ask whether CUDA is available."""
    if location.startswith("cuda"):
        return torch.empty(0, dtype=torch.uint8).set_(storage).to(location).untyped_storage()


def environment():
    """For a process that is to have the stand-in."""
    # It is loaded before torch, and conda's torch needs conda's C++ library.
    folders = [*build._torch_folders()[1], Path(sys.prefix, "lib")]
    flags = [*build._torch_flags(), *(f"-Wl,-rpath,{folder}" for folder in folders)]
    # The runtime looks for it under this name on torch 2.10.
    flags += ["-ltorch_cpu", "-lc10", "-Wl,-soname,libtorch_cuda.so"]
    device = _built((HERE / "device.cpp").read_text("utf-8"), *flags)
    path = os.pathsep.join([str(HERE), str(HERE.parents[1]), os.environ.get("PYTHONPATH", "")])
    return os.environ | {"GRADWRIGHT_TEST_DEVICE": device, "PYTHONPATH": path}


class StandIn:
    def __init__(self, device, without=None):
        """It can be `without` a "driver" or "nvrtc"."""
        self.device = _Variables(device)
        torch.cuda._lazy_init = lambda: None
        torch.serialization.register_package(0, lambda storage: None, _restore)
        torch.cuda.is_current_stream_capturing = lambda: without != "driver" and bool(self.driver.capturing)
        torch.UntypedStorage.clone = _clone
        # Pairs of a kernel's text and what to put in its place, to plant a fault.
        self.faults = []
        self._builder = _Builder(self._build)
        if without != "driver":
            path = _built((HERE / "driver.cpp").read_text("utf-8"), "-Wl,-soname,libcuda.so.1")
            self.driver = _Variables(ctypes.CDLL(path))
            self.driver.build = ctypes.cast(self._builder, ctypes.c_void_p).value
        if without == "nvrtc":
            # None is old enough for this driver.
            self.driver.release = 10000
        # Beside torch, the runtime must find it on its own.
        if nvrtc.find().parents[3] != Path(torch.__file__).parents[1]:
            ctypes.CDLL(str(nvrtc.find()))

    def set_stream(self, device, stream):
        self.device.library.set_stream(device, ctypes.c_long(stream))

    def _build(self, entry):
        try:
            source = (cache.folder() / "gradwright_runtime_cuda" / f"{entry.decode()}.cubin.cu").read_text("utf-8")
            for right, wrong in self.faults:
                source = source.replace(right, wrong)
            text = "\n".join([(HERE / "emulator.h").read_text("utf-8"), source, f"EXPORT({entry.decode()})"])
            library = ctypes.CDLL(_built(text, "-fvisibility=hidden", *_CHECKS))
            return ctypes.cast(library.run, ctypes.c_void_p).value
        except Exception:
            traceback.print_exc()
            return None


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, "-m", "pytest", *sys.argv[1:]], environment())
