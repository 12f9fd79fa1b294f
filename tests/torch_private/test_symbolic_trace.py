"""The private APIs through which an extension is traced."""

import pytest
import torch

from gradwright._torch_private.symbolic_trace import tracer


def test_a_trace_tells_its_condition_its_writes_and_its_grad_mode():
    def run(x, y):
        with torch.no_grad():
            return x + 1 if x.size(0) > 3 else y.mul_(2)

    trace = tracer()(run, [torch.ones(3), torch.ones(3)])
    holds = [eval(trace.condition, {"L": {"t0": torch.ones(size), "t1": torch.ones(7)}}) for size in (2, 4)]
    assert (holds, trace.overwritten, trace.switches_gradients_off) == ([True, False], [1], True)
    assert not tracer()(torch.relu, [torch.ones(3)]).switches_gradients_off


def test_an_address_is_not_handed_out():
    with pytest.raises(RuntimeError, match="data pointer"):
        tracer()(lambda x: x + x.data_ptr(), [torch.ones(3)])
