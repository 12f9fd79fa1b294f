"""Each private API in _torch_private/swapping.py still does what we rely on."""

import pytest
import torch

from gradwright._torch_private.swapping import can_swap, swapped


def test_a_parameter_stands_for_another_tensor_and_comes_back():
    parameter, calls = torch.nn.Parameter(torch.ones(2)), []
    parameter.register_hook(calls.append)
    parameter.register_post_accumulate_grad_hook(calls.append)
    pending = parameter.square().sum()
    assert can_swap(parameter)
    with swapped([(parameter, torch.full((3,), 2.0, dtype=torch.float64, requires_grad=True))]):
        parameter.square().sum().backward()
        assert type(parameter) is torch.nn.Parameter and parameter.grad.tolist() == [4, 4, 4]
    assert (parameter.dtype, parameter.grad, calls) == (torch.float32, None, [])
    pending.backward()
    assert parameter.grad.tolist() == [2, 2] and len(calls) == 2


def test_nothing_is_swapped_under_a_profiler():
    with torch.autograd.profiler.profile():
        assert not can_swap(torch.ones(2))


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_weak_reference_that_appears_in_the_block_loses_nothing(is_leaf):
    leaf = torch.ones(2, requires_grad=True)
    tensor = leaf if is_leaf else leaf.clone()
    with swapped([(tensor, torch.zeros(3, dtype=torch.float64, requires_grad=True))]):
        reference = torch._C._WeakTensorRef(tensor)
    assert not can_swap(tensor) and not reference.expired()
    assert (tensor.tolist(), tensor.dtype, tensor.is_leaf, tensor._version) == ([1, 1], torch.float32, is_leaf, 0)
    (3 * tensor).sum().backward()
    assert leaf.grad.tolist() == [3, 3]
