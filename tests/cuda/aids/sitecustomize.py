"""Starts the stand-in device in each Python process that has `stand_in.environment()`."""

import atexit
import ctypes
import gc
import os

# As in tests/quick_processes.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

# Importing torch settles whether it has CUDA, so this comes first.
_device = ctypes.CDLL(os.environ["GRADWRIGHT_TEST_DEVICE"])

import stand_in  # noqa: E402

stand_in.running = stand_in.StandIn(_device, os.environ.get("GRADWRIGHT_TEST_WITHOUT"))
