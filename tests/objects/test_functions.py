import torch
from support import function

from gradwright._objects.functions import backward_of, has_backward


def test_a_backward_may_be_called_vjp():
    class Vjp(torch.autograd.Function):
        vjp = staticmethod(print)

    assert backward_of(Vjp) is print and backward_of(function(abs, len)) is len
    assert has_backward(Vjp) and not has_backward(torch.autograd.Function)
