"""Streams, devices, graphs and autocast, and what makes the runtime trust a kernel or drop it."""

import contextlib

import pytest
import torch
from backends.test_kernels import QUANTISE
from fusing import assert_same, from_text, left_to_aten
from on_cuda import EXACT, FINISHING, assert_fused, cuda, few, moved, needs_gpu
from support import Spike, assert_equal, rand, recorded

import gradwright as gw


def step(apply, seed, *args):
    output = apply(*args)
    return output.detach(), *torch.autograd.grad(output, args, seed)


def test_only_the_native_back_end_has_kernels():
    (x,) = cuda(rand(8))
    auto, native = gw.compile(Spike), gw.compile(Spike, backend="native")
    assert_fused(native, Spike.apply, x, **EXACT)
    assert_same(auto, Spike.apply, x, **EXACT)
    assert (auto.backend, native.backend) == ("eager", "native")


def test_a_second_derivative():
    fn = from_text("x", "ctx.save_for_backward(x)\nreturn x * x * x", "return 3 * grad * ctx.saved_tensors[0] ** 2")
    assert_same(gw.compile(fn, backend="native"), fn.apply, *cuda(rand(8)), order=2)


def test_backward_has_a_context_and_the_stream_of_forward(stand_in):
    apply, (x, seed) = gw.compile(Spike, backend="native"), cuda(rand(8), torch.randn(8))
    step(apply, seed, x)
    stand_in.set_stream(0, 7)
    output = apply(x)
    assert stand_in.driver.last_stream == 7
    stand_in.set_stream(0, 3)
    before, stand_in.driver.last_stream = stand_in.driver.launches, 0
    output.backward(seed)
    assert (stand_in.driver.launches, stand_in.driver.last_stream) == (before + 1, 7)


def test_a_kernel_runs_on_the_device_of_its_tensors(stand_in):
    apply = gw.compile(Spike, backend="native")
    for index in (1, 0, 1):
        assert_fused(apply, Spike.apply, moved(rand(8), f"cuda:{index}"), **EXACT)
        assert stand_in.driver.last_device == index


def test_tensors_on_two_devices_are_left_to_aten(stand_in):
    fn, (x,) = from_text("x, y", "return x * y + 1"), cuda(torch.randn(8))
    apply = recorded(fn, "native", x, x + 1)
    with pytest.raises(RuntimeError, match="same device"):
        apply(x, x.to("cuda:1"))
    assert_same(recorded(fn, "native", x, torch.tensor(2.0)), fn.apply, x, torch.tensor(2.0))


MOVES = ["to('cpu', torch.float64)", "type_as(y)", "to(y.device, torch.float64)"]


@pytest.mark.parametrize("cast", few(MOVES, MOVES[:2]))
def test_a_move_to_another_device_is_not_fused_away(cast):
    fn, y = from_text("x, y", f"return (x * 2).{cast} + 1"), torch.ones(3).double()
    for args in [(*cuda(torch.ones(3)), y), (torch.ones(3), *cuda(y))]:
        assert_same(gw.compile(fn, backend="native"), fn.apply, *args)


def test_a_cast_that_names_the_tensors_own_device_is_fused():
    fn = from_text("x", "return (x > 0).to(x.device, x.dtype) + (x < 1).to('cuda', torch.float32)")
    assert_fused(gw.compile(fn, backend="native"), fn.apply, *cuda(torch.randn(8)), **EXACT)


def test_a_number_in_a_cpu_tensor_is_fused_as_long_as_it_stays_a_number():
    (x,) = cuda(torch.randn(64).half())
    fn = from_text("x", "return (x * 1).mul_(0.3) + torch.tensor(0.1, device=x.device), torch.div(3, x)")
    assert_fused(recorded(fn, "native", x), fn.apply, x, **EXACT)
    fn = from_text("x", "number = torch.tensor(0.3).double() * 2\nreturn x * number + 1, number")
    assert_same(recorded(fn, "native", x), fn.apply, x, **EXACT)


def quantiser():
    args = cuda(torch.randn(40, 5, 20, 20), rand(40, 5, 20, 20), (torch.rand(1, 5, 1, 1) + 0.2).requires_grad_())
    return gw.compile(QUANTISE, backend="native"), args


def test_nothing_waits_for_the_device_after_the_first_call(stand_in):
    apply, args = quantiser()
    step(apply, *args)
    waits, launches = stand_in.device.waits, stand_in.driver.launches
    step(apply, *args)
    assert stand_in.device.waits == waits
    assert stand_in.driver.launches > launches


def test_no_trial_starts_while_a_graph_is_captured(stand_in):
    fn, (x,) = from_text("x", "return x * 3 + 0.125"), cuda(torch.randn(8))
    apply, stand_in.driver.capturing = recorded(fn, "native", x), 1
    waits = stand_in.device.waits
    assert left_to_aten(apply, x) >= {"mul", "add"}
    assert stand_in.device.waits == waits
    stand_in.driver.capturing = 0
    apply(x)
    stand_in.driver.capturing = 1
    assert not left_to_aten(apply, x)


@needs_gpu
@pytest.mark.parametrize("warm_ups", [0, 2])
def test_a_cuda_graph_replays_with_new_values(warm_ups):
    (apply, args), side, graph = quantiser(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for call in [QUANTISE.apply, *[apply] * warm_ups]:
            step(call, *args)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        results = step(apply, *args)
    with torch.no_grad():
        args[1].normal_()
    graph.replay()
    assert_equal(results, step(QUANTISE.apply, *args), rtol=1e-5, atol=1e-4)


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_side_stream_and_no_synchronisation():
    (apply, args), side = quantiser(), torch.cuda.Stream()
    step(apply, *args)
    side.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side), torch.no_grad():
            # A kernel on another stream would run before this is done.
            slow = torch.ones(4096, 4096, device="cuda")
            x = args[1] + (slow @ slow @ slow)[0, 0] * 0 + 1
            actual, expected = apply(x, args[2]), QUANTISE.apply(x, args[2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    side.synchronize()
    assert torch.equal(actual, expected)


@contextlib.contextmanager
def autocast():
    """`torch.autocast` turns itself off on the stand-in."""
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


UNDER_AUTOCAST = ["x.sigmoid() * 2", "x.exp() * 2", "x.square() + 1", "(x * 2).sum(0)"]


@pytest.mark.parametrize("result", few(UNDER_AUTOCAST, UNDER_AUTOCAST[:2]))
def test_autocast_widens_what_it_does_in_eager(result):
    fn, (x,) = from_text("x", f"return {result}"), cuda(torch.randn(4, 8).half())
    apply = recorded(fn, "native", x)
    assert_fused(apply, fn.apply, x, leaving=FINISHING)
    with autocast():
        assert_same(apply, fn.apply, x)
        assert (not left_to_aten(apply, x)) == (apply(x).dtype is torch.half)


FAULTS = {
    "a last bit": ("return x * 1.25 + y", "gw::add(", "(1 + 0x1p-23f) * gw::add("),
    "a routine": ("return (x * 1.5).exp() + y", "gw::exp(", "gw::exp2("),
    "a sum": ("return (x * 1.75 + y).sum(1)", "distance = 1;", "distance = 2;"),
    "a barrier": ("return x / (x * y).amax(1, keepdim=True)", "__syncthreads();", ""),
    "a store": ("for t in range(len(x)):\n    x[t] += y[t] * 2.25\nreturn y * 1", "port.step * trip", "0"),
    "no loading": ("return x * 2.5 + y", "GW_KERNEL(cuda0)", "#error\nGW_KERNEL(cuda0)"),
}


@pytest.mark.parametrize("name", few(FAULTS, ["a last bit", "a sum", "a barrier", "no loading"]))
def test_a_kernel_with_a_planted_fault_is_dropped_with_one_warning(name, stand_in, capfd):
    forward, *fault = FAULTS[name]
    fn, args = from_text("x, y", forward), cuda(torch.randn(4, 4096), torch.randn(4, 4096))
    apply = recorded(fn, "native", *(arg.clone() for arg in args))
    stand_in.faults.append(fault)
    for _ in range(3):
        assert_same(apply, fn.apply, *args, **EXACT)
        stand_in.faults.clear()
    assert capfd.readouterr().err.count("has dropped its CUDA kernel for <generated function") == 1


def test_a_result_that_is_all_rounding_error_raises_no_false_alarm():
    fn = from_text(
        "x", "y = x.exp()\ny = y / y.sum(-1, keepdim=True)\nreturn y.sum(-1, keepdim=True) - 1, (y - 1e-3).sum(1)"
    )
    (x,) = cuda(torch.randn(6, 1000))
    assert_fused(recorded(fn, "native", x), fn.apply, x, leaving=FINISHING, rtol=0, atol=1e-6)


def test_a_trial_overwrites_an_input_once():
    fn = from_text("x", "for t in range(1, len(x)):\n    x[t] += x[t - 1]\nctx.mark_dirty(x)\nreturn x")
    apply = recorded(fn, "native", *cuda(torch.ones(4, 3)))
    for mode in (torch.inference_mode, contextlib.nullcontext):
        with mode():
            assert apply(*cuda(torch.ones(4, 3)))[:, 0].tolist() == [1, 2, 3, 4]
