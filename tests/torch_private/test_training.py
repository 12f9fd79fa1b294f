"""Each of these fails when PyTorch changes what `_torch_private/training.py` or `registered.py` counts on.

Sharding needs a process group, so `tests/doctor/test_daily.py` tests that part in a process of its own.
"""

import importlib

import torch

from gradwright._torch_private import registered, training


def test_a_node_knows_its_result():
    x = torch.ones(2, 3, dtype=torch.float64, requires_grad=True)
    assert [training.result_size(y.grad_fn) for y in (x.sin(), x.sum(), x.unbind()[0])] == [6, 1, None]
    assert training.result_dtype(x.float().grad_fn) is torch.float32
    assert not training.is_sharded(x) and training.local_part(x) is x and training.gathered_twin(x) is None


def test_dynamo_hands_over_a_graph_with_its_lines(monkeypatch):
    module, name, method = training.GRAPH_HANDED_OVER
    owner = getattr(importlib.import_module(module), name)
    real, seen = getattr(owner, method), []

    def handed_over(graph, *args):
        seen.append((training.compiled_function(graph), list(training.traced_operations(graph))))
        return real(graph, *args)

    def root(x):
        return x.sqrt()

    monkeypatch.setattr(owner, method, handed_over)
    result = torch.compile(root, backend="aot_eager")(torch.ones(2, requires_grad=True))
    ((code, ((operation, _, frames),)),) = seen
    assert (code, operation, frames[0]) == (root.__code__, "sqrt", (__file__, code.co_firstlineno + 1))
    assert training.is_compiled(result.grad_fn)


def test_an_operator_gets_a_function_that_leads_back_to_it():
    def kernel(x: torch.Tensor, times: int = 2) -> torch.Tensor:
        return x * times

    def backward(ctx, grad):
        return grad, None

    operator = torch.library.custom_op("gradwright_private::times", kernel, mutates_args=())
    operator.register_autograd(backward)
    function = operator(torch.ones(1, requires_grad=True)).grad_fn._forward_cls
    found = registered.registration_of(function)
    assert registered.is_generated(function) and registered.is_operator(operator)
    assert (found.names, found.backward, found.kernel) == (("x", "times"), backward, kernel)
