"""The user's code behind `stored/samples/`. The pickles name it, so it must stay as it is."""

import torch
from support import Net, Spike

import gradwright as gw


def blend(x):
    return Spike.apply(x) * 0.25 + x


@gw.compile
def decorated_blend(x):
    return blend(x)


@gw.compile
class DecoratedSpike(Spike):
    pass


def net():
    torch.manual_seed(0)
    return Net()


def callables():
    """Each kind of callable that gradwright makes, with the plain one that it equals."""
    return {
        "compiled model": (gw.compile(net(), backend="native"), net()),
        "named model": (gw.op(name="Net", domain="acme")(net()), net()),
        "compiled and named model": (gw.compile(gw.op(net())), net()),
        "compiled Function": (gw.compile(Spike), Spike.apply),
        "python operator": (gw.compile(Spike, backend="python"), Spike.apply),
        "compiled function": (gw.compile(blend), blend),
        "named function": (gw.op(blend, name="Blend"), blend),
        "decorated function": (decorated_blend, blend),
        "decorated Function": (DecoratedSpike, Spike.apply),
    }


class Bounded(torch.autograd.Function):
    """Its backward needs only a mask, so its generated code has a version that keeps less."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * (x.abs() <= 0.5)
