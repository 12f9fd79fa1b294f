"""For the tests that need a CUDA device, real or stand-in. Eager on that device is the oracle."""

import os

import pytest
import torch
from fusing import assert_same, left_to_aten
from torch.utils._pytree import tree_map

IS_REAL = os.environ.get("GRADWRIGHT_TEST_DEVICE") == "gpu"
EXACT = {"rtol": 0, "atol": 0}
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
# What a sum's last step runs: it adds up the teams' totals.
FINISHING = {"sum", "div_", "div", "to", "_to_copy", "copy_", "fill_", "resize_"}

needs_gpu = pytest.mark.skipif(not IS_REAL, reason="it needs a real GPU")


def few(items, quick):
    """On the stand-in each variant is compiled twice, so only the `quick` ones are part of `make test`."""
    return [pytest.param(item, marks=() if item in quick else pytest.mark.slow) for item in items]


def moved(tensor, device="cuda:0"):
    """Keeps the strides and the offset."""
    memory = tensor.detach().new_empty(0).set_(tensor.untyped_storage()).to(device)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).requires_grad_(
        tensor.requires_grad
    )


def cuda(*args):
    return tree_map(lambda arg: moved(arg) if torch.is_tensor(arg) else arg, args)


def assert_fused(apply, eager, *args, leaving=frozenset(), **tolerance):
    """The first call is the kernels' trial, and the second is theirs alone."""
    for _ in range(2):
        assert_same(apply, eager, *args, **tolerance)
    # Its own gradient has another layout than that of `assert_same`, and so a trial too.
    left_to_aten(apply, *args)
    assert (left := left_to_aten(apply, *args)) <= leaving, left
