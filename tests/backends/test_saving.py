"""Native code keeps less for backward than eager does, and nothing else changes."""

import functools

import pytest
import torch
from fusing import assert_same, from_text, threads
from support import Spike, assert_equal, function, observe, rand, recorded, run_python
from torch.utils.checkpoint import checkpoint

import gradwright as gw

COUNT = 4096
CLAMPED = from_text(
    "x, limit",
    "ctx.save_for_backward(x)\nctx.limit = limit\nreturn x.sign()",
    """
    (x,) = ctx.saved_tensors
    grad = grad.clone().view(x.shape)
    return grad * (x.abs() <= ctx.limit).to(x.dtype), None
    """,
)
ASSIGNED = from_text(
    "x, limit",
    "ctx.save_for_backward(x)\nctx.limit = limit\nreturn x.round()",
    """
    (x,) = ctx.saved_tensors
    grad = grad.clone()
    grad[x > ctx.limit] = 0
    grad[x < -ctx.limit] = 0
    return grad, None
    """,
)
KEPT_MASK = from_text("x, limit", "ctx.mask = x < limit\nreturn x * 2", "return grad * ctx.mask, None")
INTERMEDIATE = from_text(
    "x, limit", "ctx.save_for_backward(x * limit)\nreturn x * 2", "return grad * (ctx.saved_tensors[0] > 1), None"
)
LEVELS = from_text(
    "x, step",
    """
    level = (x / step).clamp(-3, 3)
    ctx.save_for_backward(x, step, level)
    return level.round() * step
    """,
    """
    x, step, level = ctx.saved_tensors
    return grad * x * level, (grad * level * step).sum(0)
    """,
)


def bytes_held(apply, x, *rest, layer=lambda x: x * 1):
    """For a call that another follows."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        # In an older torch, the `grad_fn` of a Function does not keep its node alive.
        node = apply(layer(x), *rest).sum().grad_fn
        apply(x, *rest)
    assert node is not None
    return sum(event.self_cpu_memory_usage for event in profile.events())


def after_a_layer(apply):
    return lambda x, *rest: apply(x * 1.5, *rest) ** 2


@pytest.mark.parametrize(("fn", "masks"), [(CLAMPED, 1), (ASSIGNED, 2), (KEPT_MASK, 1), (INTERMEDIATE, 1)])
def test_a_mask_is_kept_as_bits(fn, masks):
    apply = recorded(fn, "native", rand(3), 1.0)
    # The layer before keeps a number.
    assert 0 <= bytes_held(apply, rand(COUNT), 1.0) - masks * COUNT // 8 <= 8
    for x in (rand(COUNT + 77), rand(37, 41).T, rand(5), rand(600_000), rand(COUNT, dtype=torch.float64)):
        with threads(2):
            assert_same(after_a_layer(apply), after_a_layer(fn.apply), x, 0.7, order=2, rtol=0, atol=0)


def test_a_view_that_holds_its_base_alone_is_kept_as_bits():
    apply = recorded(CLAMPED, "native", rand(3), 1.0)
    assert bytes_held(apply, rand(64, 64), 1.0, layer=lambda x: x.neg().flatten()) == COUNT // 8


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ("ctx.save_for_backward(x)\nreturn x * 3", "return grad * (ctx.saved_tensors[0] > 0) * ctx.saved_tensors[0]"),
        ("ctx.x = x\nreturn x * 3", "return grad * (ctx.x > 0)"),
    ],
    ids=["the value is needed", "no version check"],
)
def test_what_cannot_be_dropped_is_kept(forward, backward):
    fn, x = from_text("x", forward, backward), rand(COUNT)
    apply = recorded(fn, "native", rand(3))
    assert bytes_held(apply, x) == bytes_held(fn.apply, x)
    assert_same(after_a_layer(apply), after_a_layer(fn.apply), x, order=2)


@pytest.mark.parametrize("dropped", [False, True])
def test_the_in_place_error_is_still_eagers(dropped):
    messages = []
    for apply in (CLAMPED.apply, recorded(CLAMPED, "native", rand(3), 1.0)):
        h = rand(COUNT) * 2
        y = apply(h, 1.0)
        if dropped:
            h.detach().add_(1)
            del h
        else:
            h.add_(1)
        apply(rand(COUNT), 1.0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation") as error:
            y.sum().backward()
        messages.append(str(error.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("fn", [CLAMPED, INTERMEDIATE])
def test_a_second_backward_still_raises(fn):
    h = rand(COUNT) * 2
    y = recorded(fn, "native", rand(3), 1.0)(h, 1.0).sum()
    assert_equal(torch.autograd.grad(y, h, retain_graph=True), torch.autograd.grad(y, h))
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(y, h)


def assign(t):
    t.data = t.data.sign()


# Each takes the input before the call, and gives a write to make after it.
WRITES = {
    "in place": lambda h: lambda: h.data.mul_(0.25),
    "assigned": lambda h: lambda: assign(h),
    "an earlier alias": lambda h: functools.partial(h.data.mul_, 0.25),
    "an earlier array": lambda h: functools.partial(h.detach().numpy().fill, 0.5),
    "the storage": lambda h: functools.partial(h.untyped_storage().fill_, 0),
    "the base": lambda h: functools.partial(assign if h._base is None else lambda t: t.data.zero_(), base_of(h)),
}


def base_of(t):
    return t if t._base is None else t._base


@pytest.mark.parametrize("calls_between", [0, 2])
@pytest.mark.parametrize("layer", [lambda x: x, lambda x: x * 2, lambda x: (x * 2)[:]], ids=["leaf", "new", "view"])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("fn", [CLAMPED, LEVELS], ids=["mask", "intermediate"])
def test_a_write_that_no_version_counter_sees_is_eagers(fn, write, layer, calls_between):
    def model(apply, x, step):
        h = layer(x)
        later = WRITES[write](h)
        y = apply(h, step)
        del h
        for _ in range(calls_between):
            apply(rand(64, 64) * 2, step)
        later()
        del later
        apply(rand(64, 64) * 2, step)
        return y

    args = rand(64, 64), 1.0 if fn is CLAMPED else (torch.rand(64) + 0.5).requires_grad_()
    ours, eager = (functools.partial(model, apply) for apply in (recorded(fn, "native", *args), fn.apply))
    assert_equal(observe(ours, args), observe(eager, args), rtol=1e-4, atol=1e-4)


def test_a_write_between_two_backwards_is_eagers():
    apply, h = recorded(CLAMPED, "native", rand(3), 1.0), rand(COUNT) * 2
    y = apply(h, 1.0).sum()
    assert torch.equal(torch.autograd.grad(y, h, retain_graph=True)[0], (h.abs() <= 1).float())
    h.data.zero_()
    assert torch.equal(torch.autograd.grad(y, h)[0], torch.ones(COUNT))


def test_a_shipped_model_that_writes_through_data_in_its_next_call(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.last = torch.zeros(COUNT)

        def forward(self, x):
            self.last.data.zero_()
            self.last = x * 2
            return CLAMPED.apply(self.last, 1.0)

    gw.ship(Model(), rand(COUNT), tmp_path / "model.pt", backend="native")
    code = f"""
    import sys, torch, gradwright as gw
    model, x = gw.load(sys.argv[1]), torch.full(({COUNT},), 3.0, requires_grad=True)
    first = model(x)
    model(x)
    print(torch.autograd.grad(first.sum(), x)[0].unique().tolist())
    """
    assert run_python(code, tmp_path / "model.pt").strip() == "[2.0]"


def test_hooks_get_what_the_function_saves():
    apply, h, seen = recorded(CLAMPED, "native", rand(3), 1.0), rand(COUNT) * 2, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: seen.append(tensor) or tensor, lambda tensor: tensor):
        apply(h, 1.0)
    assert len(seen) == 1 and torch.equal(seen[0], h)
    for reentrant in (False, True):
        x = rand(COUNT)
        checkpoint(lambda x: apply(x * 2, 1.0), x, use_reentrant=reentrant).sum().backward()
        assert torch.equal(x.grad, 2.0 * ((x * 2).abs() <= 1))


def test_a_mask_inside_another_function_keeps_its_source():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    fn = function(forward, lambda ctx, grad: grad * Spike.apply(ctx.saved_tensors[0]))
    h = rand(COUNT) * 2
    (grad,) = torch.autograd.grad(recorded(fn, "native", rand(3))(h).sum(), h, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad((grad + h).sum(), h)
