"""A C kernel that takes addresses never runs on memory or values that eager would not have given it."""

import ctypes

import numpy as np
import pytest
import torch
from support import assert_matches, function, line_of, rand

import gradwright as gw

# 40 MB. The allocator unmaps so large a block when it is freed, and a stale address then ends the process.
LARGE = 10_000_000
ADDRESS_OF = {
    "data_ptr": lambda t: t.data_ptr(),
    "unbound": lambda t: next(map(torch.Tensor.data_ptr, [t])),
    "untyped_storage": lambda t: t.untyped_storage().data_ptr(),
    "storage": lambda t: t.storage().data_ptr(),
    "dlpack": lambda t: torch.from_dlpack(t.detach().__dlpack__()).data_ptr(),
    "numpy": lambda t: t.detach().numpy().ctypes.data,
    "array": lambda t: t.detach().__array__().__array_interface__["data"][0],
    "asarray": lambda t: np.asarray(t.detach()).ctypes.data,
    "private": torch._C._data_address,
    "without source": eval("lambda t: t.data_ptr()"),
    "numpy without source": eval("lambda t: t.detach().numpy().ctypes.data"),
}
if hasattr(torch.Tensor, "const_data_ptr"):
    ADDRESS_OF["const_data_ptr"] = lambda t: t.const_data_ptr()
pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")


def copied(x, address_of):
    x = x.contiguous()
    out = torch.empty_like(x)
    ctypes.memmove(address_of(out), address_of(x), x.numel() * 4)
    return out


def kernel(address_of, side="forward"):
    if side == "forward":
        return function(lambda ctx, x: copied(x, address_of), lambda ctx, grad: grad * 2)
    return function(lambda ctx, x: x * 2, lambda ctx, grad: copied(grad, address_of))


@pytest.mark.parametrize("side", ["forward", "backward"])
@pytest.mark.parametrize("name", ADDRESS_OF)
def test_the_function_is_refused_or_runs_as_it_is(name, side):
    fn = kernel(ADDRESS_OF[name], side)
    with pytest.raises(gw.Unsupported) as refusal:
        gw.script(lambda x: fn.apply(x), rand(5))
    finding = refusal.value.findings[0]
    assert finding.code == "GW101" and finding.cause.file in (__file__, "<string>")
    op = gw.compile(fn)
    with pytest.warns(UserWarning, match="as it is"):
        assert_matches(op, fn.apply, rand(5))


@pytest.mark.parametrize("name", ["data_ptr", "numpy", "asarray"])
def test_a_large_tensor_does_not_end_the_process(name):
    x = torch.ones(LARGE)
    with pytest.warns(UserWarning, match="as it is"):
        assert torch.equal(gw.compile(kernel(ADDRESS_OF[name]))(x), x)


@pytest.mark.parametrize("name", ["_cdata", "__cuda_array_interface__"])
def test_an_attribute_that_is_an_address(name):
    fn = function(lambda ctx, x: x * (1 + hasattr(x, name)))
    with pytest.raises(gw.Unsupported, match="hands a tensor's memory"):
        gw.compile(fn, backend="native")(rand(3))


def test_a_kernel_in_the_model_is_refused_at_its_line():
    with pytest.raises(gw.Unsupported) as refusal:
        gw.export(lambda x: copied(x, ADDRESS_OF["data_ptr"]) + 1, rand(5))
    assert "t.data_ptr()" in line_of(refusal.value.findings[0])


def far_lookup(x, address_of):
    """Reads 4 GB before the table, unless `x` is large."""
    out = torch.empty_like(x)
    ctypes.memmove(address_of(out), address_of(x) - (0 if x.sum() > 100 else 2**32), x.numel() * 4)
    return out


@pytest.mark.parametrize("name", ["data_ptr", "numpy", "asarray", "numpy without source"])
def test_a_kernel_in_an_untaken_branch_does_not_run(name):
    def guarded(x):
        return far_lookup(x, ADDRESS_OF[name]) if x.sum() > 100 else x * 2

    fn, large = function(lambda ctx, x: guarded(x)), torch.full((3,), 99.0)
    op = gw.compile(fn)
    assert_matches(op, fn.apply, rand(3))
    assert op.backend == "native" and torch.equal(op(large), large)
    scripted = gw.script(guarded, rand(3))
    with pytest.raises(Exception, match="converted assuming"):
        scripted(large)


@pytest.mark.parametrize(("name", "backend"), [("data_ptr", "auto"), ("numpy", "auto"), ("data_ptr", "python")])
def test_a_function_in_an_untaken_branch_of_the_model_does_not_run(name, backend):
    fn = function(lambda ctx, x: far_lookup(x, ADDRESS_OF[name]))

    def model(x):
        return fn.apply(x) if x.sum() > 100 else x * 2

    assert_matches(gw.script(model, rand(3), backend=backend), model, rand(4))


def test_the_python_back_end_runs_the_kernel():
    fn = kernel(ADDRESS_OF["data_ptr"])

    def model(x):
        return fn.apply(x + 1)

    assert_matches(gw.script(model, rand(5), backend="python"), model, rand(7))
    assert_matches(gw.export(model, rand(5), backend="python").module(), model, rand(7))
