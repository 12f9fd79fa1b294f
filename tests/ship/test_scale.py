"""Limits, and what grows with use. `benchmarks/scale.py` measures how time and memory grow with size."""

from pathlib import Path

import pytest
import torch
from support import function, line_of, rand, run_python

import gradwright as gw
from gradwright._capture import recorder
from gradwright._formats.exported.replay import replayer
from gradwright._objects.compare import difference


def test_a_function_that_would_unroll_without_end_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_NODES", 500)

    def forward(ctx, x):
        for step in range(10**9):
            x = x + {0: 1, 1: 2}[step % 2]
        return x

    fn = function(forward)
    with pytest.raises(gw.Unsupported, match="more than 500 operations") as caught:
        gw.compile(fn, backend="native")(rand(3))
    assert line_of(caught.value.findings[0]).startswith("x = x +")


def test_a_loop_that_an_exported_graph_would_unroll_too_far_is_refused(monkeypatch):
    monkeypatch.setattr(replayer, "MAX_STEPS", 30)

    def model(x):
        total = x[0]
        for row in x:
            total = total * row
        return total

    with pytest.raises(gw.Unsupported, match="more than 30 operations"):
        gw.export(model, torch.ones(100, 2))


def test_large_gradients_are_compared_with_no_temporary_of_their_size():
    # Those fragment the heap, until `ship` needs over 20 times the memory of the weights.
    expected = torch.full((4000, 2000), -2.0)
    actual = expected.clone()
    actual[3999, 1234] = 2
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        assert "1 of 8000000 elements differ" in str(difference({"gradients": actual}, {"gradients": expected}))
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < expected.nbytes / 10


@pytest.mark.slow
def test_a_million_calls_of_a_native_operator_leak_nothing():
    code = """
    import resource, torch, gradwright as gw
    from support import Spike
    spike, x, grad = gw.compile(Spike, backend="native"), torch.randn(8, requires_grad=True), torch.ones(8)

    def run(calls):
        for _ in range(calls // 100):
            y = x
            for _ in range(100):
                y = spike(y)
            y.backward(grad)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    before = run(20_000)
    print(run(1_000_000) - before)
    """
    # In kB. One small allocation for each call would be at least 16,000.
    assert int(run_python(code, cwd=Path(__file__).parent.parent)) < 2000


def test_a_recording_keeps_no_more_intermediates_than_eager():
    code = """
    import resource, torch, gradwright as gw

    class Long(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            for step in (1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0):
                x = (x * step + 1).sin()
            return x

        @staticmethod
        def backward(ctx, grad):
            return grad

    def peak_after(fn, size):
        fn(torch.ones(size, requires_grad=True)).sum().backward()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    before = peak_after(gw.compile(Long, backend="native"), 10)
    print((peak_after(gw.compile(Long, backend="native"), 10_000_000) - before) / 40e6)
    """
    # It has 30 intermediates of the input's size.
    assert float(run_python(code)) < 15
