"""Calls that capture can't follow: memoised functions, and code that is refused."""

import ctypes
import datetime
import functools
import os

import pytest
import torch
from support import assert_matches, capture, function, rand, recorded

import gradwright as gw


@pytest.mark.parametrize("make", [float, torch.tensor])
def test_a_cleared_cache_is_noticed(make):
    settings = {"gain": 2.0}
    gain = functools.cache(lambda: make(settings["gain"]))
    op = gw.compile(function(lambda ctx, x: x * gain()), backend="portable")
    assert op(torch.ones(1)).item() == 2
    settings["gain"] = 3.0
    assert op(torch.ones(1)).item() == 2
    gain.cache_clear()
    assert (op(torch.ones(1)).item(), op.backend) == (3, "portable")


def test_a_cache_that_holds_nothing_is_seen_through():
    noise = functools.lru_cache(maxsize=0)(lambda: torch.rand(3))
    fn = function(lambda ctx, x: x + noise())
    apply = recorded(fn, "interpreter", rand(3))
    assert not torch.equal(apply(torch.ones(3)), apply(torch.ones(3)))


def test_a_cache_that_knows_an_input_by_identity_is_refused():
    doubled = functools.cache(lambda x: x * 2)
    op, x = gw.compile(function(lambda ctx, x: doubled(x.contiguous()) + 0)), torch.ones(1)
    with pytest.warns(UserWarning, match="by its identity"):
        op(x)
    assert op(x.add_(1)).item() == 2


def test_a_cache_on_a_new_tensor_holds_within_the_call():
    doubled = functools.cache(lambda x: x * 2)

    def forward(ctx, x):
        y = x + 1
        return doubled(y) + doubled(y.clamp_(max=100))

    fn = function(forward)
    assert_matches(recorded(fn, "interpreter", rand(3)), fn.apply, rand(5, scale=1000))


def test_clearing_a_cache_is_refused_and_not_done():
    table = functools.cache(lambda: 2.0)

    def forward(ctx, x):
        gain = table()
        table.cache_clear()
        return x * gain

    with pytest.raises(gw.Unsupported, match="this cache"):
        capture(function(forward), rand(3))
    assert table.cache_info().currsize == 1


seen = []


@torch.library.custom_op("gradwright_tests::fill_with_ones", mutates_args=["x"])
def fill_with_ones(x: torch.Tensor) -> None:
    seen.append(x.tolist())
    x.fill_(1)


def test_a_kernel_gets_only_what_eager_would_give_it():
    def forward(ctx, x):
        y = torch.zeros_like(x)
        if x.numel() > 100:
            torch.ops.gradwright_tests.fill_with_ones(y - 1)
        for _ in range(x.size(0)):
            torch.ops.gradwright_tests.fill_with_ones(y)
        return y

    with pytest.raises(gw.Unsupported, match="not one of PyTorch's own"):
        capture(function(forward), rand(2))
    assert seen[-2:] == [[0, 0], [1, 1]] and [-1, -1] not in seen


def test_the_side_not_taken_touches_no_file(tmp_path):
    path = tmp_path / "checkpoint"
    path.write_text("weights")
    name = str(path)

    def forward(ctx, x):
        if x.isnan().any():
            os.remove(name)
        return x.clone()

    assert capture(function(forward), rand(2)).programs[0].assumptions
    assert path.exists()


class MethodDef(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


def test_a_function_that_is_bound_to_a_capsule_is_no_builtin():
    """As pybind11 2 makes them. This one reads a tensor where no mode sees it."""

    @ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)
    def code(capsule, tensor):
        with torch._C.DisableTorchFunction():
            return float(tensor.detach().abs().max() > 100)

    one_argument = 8
    definition = MethodDef(b"is_large", ctypes.cast(code, ctypes.c_void_p), one_argument, None)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    is_large = make(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(definition), datetime.datetime_CAPI, "ext"
    )
    compiled = gw.compile(lambda x: ((x * 2 + 1) * 3 + 1) * is_large(x))
    assert [compiled(torch.full((1,), value)).item() for value in (1.0, 1.0, 200.0)] == [0, 0, 1204]
