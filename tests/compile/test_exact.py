"""A compiled Function is eager in all that the code around it can see, or it raises."""

import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support import Spike, assert_equal, assert_matches, function, rand, recorded
from torch.utils.flop_counter import FlopCounterMode

import gradwright as gw
from gradwright._torch_private.modes import dispatch_modes
from gradwright._torch_private.nodes import hook_installer, running_node

CHANGED = "changed after the compiled forward"
NEGATED = staticmethod(lambda ctx, grad: -grad)


def rounding():
    return function(lambda ctx, x: x.round())


def gradient(output, x):
    return torch.autograd.grad(output.sum(), x, allow_unused=True)[0]


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("how", ["assigned", "on the base", "code", "mock"])
def test_a_backward_that_is_replaced_after_forward_raises_once(how, backend):
    base = function(lambda ctx, x: x.round(), lambda ctx, grad: grad * 1)
    fn, x = type("Derived", (base,), {}), rand(2)
    op = gw.compile(fn, backend=backend)
    y = op(x)
    if how == "code":
        base.backward.__code__ = NEGATED.__func__.__code__
    else:
        replacement = mock.Mock(side_effect=NEGATED.__func__) if how == "mock" else NEGATED
        (base if how == "on the base" else fn).backward = replacement
    with pytest.raises(gw.Unsupported, match=CHANGED):
        gradient(y, x)
    assert gradient(op(x), x).tolist() == [-1, -1]


def test_a_replaced_backward_that_does_not_run_or_is_back_is_no_error():
    fn, x = rounding(), rand(2)
    op = gw.compile(fn)
    y = op(x)
    with mock.patch.object(fn, "backward", NEGATED):
        assert gradient(y * 3, y).tolist() == [3, 3]
    assert gradient(op(x), x).tolist() == [1, 1] and op.backend == "native"


def test_a_decorated_class_can_be_derived_from_and_mocked():
    op, x = gw.compile(type("Derived", (rounding(),), {})), rand(2)

    class Negated(op):
        backward = NEGATED

    with mock.patch.object(op, "backward", NEGATED):
        assert gradient(op(x), x).tolist() == gradient(Negated.apply(x), x).tolist() == [-1, -1]
    assert gradient(op(x), x).tolist() == [1, 1]


def test_a_replaced_backward_behind_an_overwritten_view():
    def forward(ctx, gain, x):
        ctx.mark_dirty(x)
        return x.mul_(gain)

    fn, x = function(forward, lambda ctx, grad: (None, grad * 5)), rand(4)
    op = gw.compile(fn)

    def whole():
        op(2.0, (h := x * 1)[:2])
        return h

    assert gradient(whole(), x).tolist() == [5, 5, 1, 1] and op.backend == "native"
    h, fn.backward = whole(), staticmethod(lambda ctx, grad: (None, grad))
    with pytest.raises(gw.Unsupported, match=CHANGED):
        gradient(h, x)


@pytest.mark.parametrize("on_the_node", [False, True])
def test_a_value_that_a_hook_sets_for_backward_is_noticed(on_the_node):
    box, x = {"gain": 1.0}, rand(2)
    y = gw.compile(function(lambda ctx, x: x * 1, lambda ctx, grad: grad * box["gain"]))(x)
    (y.grad_fn.register_prehook if on_the_node else y.register_hook)(lambda grad: box.update(gain=2.0))
    with pytest.raises(gw.Unsupported, match=CHANGED):
        gradient(y, x)


def test_the_private_apis_of_nodes():
    seen, y = [], rand(2) * 2
    hook_installer(lambda grad: seen.append(running_node()))(y.grad_fn)
    y.sum().backward()
    assert seen == [y.grad_fn] and not dispatch_modes()
    with FlopCounterMode(display=False):
        assert dispatch_modes() == 1


def gain_on_ctx(ctx, x):
    ctx.gain = 1.0
    return x * 2


def set_gain(y):
    y.grad_fn.gain = 3.0


class Remembering(torch.nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.call = apply

    def forward(self, x):
        y = self.call(x)
        self.node = y.grad_fn
        return y

    def correct(self):
        self.node.gain = 3.0


def in_a_helper(apply, x):
    set_gain(y := apply(x))
    return y


def in_another_method(apply, x):
    model = Remembering(apply)
    y = model(x)
    model.correct()
    return y


def by_name(apply, x):
    y = apply(x)
    return y * (3 * getattr(y.grad_fn, "gain", 0))


@pytest.mark.parametrize("use", [in_a_helper, in_another_method, by_name])
def test_code_that_takes_the_node_for_the_ctx_gets_the_function(use):
    op, x = gw.compile(function(gain_on_ctx, lambda ctx, grad: grad * ctx.gain)), rand(2)
    with pytest.warns(UserWarning, match="grad_fn as its ctx"):
        assert torch.autograd.grad(use(op, x).sum(), x)[0].tolist() == [3, 3]


def test_other_uses_of_the_node_are_compiled_and_are_eagers():
    fn = function(lambda ctx, factor, x, w: x * w * factor, lambda ctx, grad: (None, grad * 2, grad * 3))
    op, x, w = gw.compile(fn), rand(2), rand(2)
    for apply in (fn.apply, op):
        y = apply(2.0, x, w)
        assert y.grad_fn is not None and y.grad_fn.name() == "CustomBackward" and len(y.grad_fn.next_functions) == 2
        y.grad_fn.register_hook(lambda given, _: (given[0] * 10, given[1]))
        assert [grad.tolist() for grad in torch.autograd.grad(y.sum(), (x, w))] == [[20, 20], [3, 3]]
    assert op.backend == "native"


def output_on_ctx(ctx, x):
    ctx.y = x * 2
    return ctx.y


def test_an_output_on_ctx_whose_data_is_assigned():
    op, x = gw.compile(function(output_on_ctx, lambda ctx, grad: grad * ctx.y)), rand(2)
    y = op(x)
    y.data = torch.tensor([5.0, 6.0])
    total = y.sum()
    assert torch.autograd.grad(total, x, retain_graph=True)[0].tolist() == [5, 6]
    del y
    with pytest.raises(RuntimeError, match=r"\.data is not assigned"):
        gradient(total, x)
    assert_equal(gradient(op(x).sum(), x), x * 2)


class Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def unmaterialised(count):
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return x * 2, (x * 3 if count == 2 else None)

    return forward


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("penalty", [False, True])
def test_a_backward_that_gets_no_gradient_at_all(count, penalty):
    def backward(ctx, grad, _):
        if grad is None:
            return ctx.saved_tensors[0] * 7 if penalty else None
        return grad * 2

    op, x = gw.compile(function(unmaterialised(count), backward)), rand(2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_equal(gradient(Blocked.apply(op(x)[0]), x), x * 7 if penalty else None)
    assert op.backend == ("eager" if penalty and count == 1 else "native")


def test_none_stays_none_under_a_dispatch_mode():
    fn, x = function(lambda ctx, x: x * 2, lambda ctx, grad: grad if grad.sum() < 0 else None), rand(2)
    op, shipped = gw.compile(fn), recorded(fn, "native", x)
    op(x)
    with FlopCounterMode(display=False):
        assert gradient(op(x), x) is None
        with pytest.raises(RuntimeError, match="its backward returned None"):
            gradient(shipped(x), x)


def test_a_sparse_tensor_is_not_served_by_a_dense_recording():
    op, x = gw.compile(function(lambda ctx, x: x * (2 if x.is_sparse else 3))), torch.ones(2)
    assert op(x).tolist() == [3, 3]
    with pytest.warns(UserWarning, match="as it is"):
        assert op(x.to_sparse()).to_dense().tolist() == [2, 2]


@pytest.mark.parametrize("backend", ["native", "portable"])
def test_a_backward_in_forward_mode_or_batched(backend):
    op, x, seeds = gw.compile(Spike, backend=backend), rand(5), torch.randn(2, 5)

    def seen(y):
        (batched,) = torch.autograd.grad(y, x, seeds, retain_graph=True, is_grads_batched=True)
        with forward_ad.dual_level():
            return batched, forward_ad.unpack_dual(torch.autograd.grad(y, x, forward_ad.make_dual(*seeds))[0])

    assert_equal(seen(op(x)), seen(Spike.apply(x)))


def test_one_tensor_as_two_arguments_of_which_one_is_overwritten():
    def forward(ctx, a, b):
        before = b * 2
        a.add_(1)
        return before + b * 3 + a

    fn = function(forward, lambda ctx, grad: (None, None))
    op = gw.compile(fn, backend="native")
    op(torch.ones(2000), torch.ones(2000))
    for second in (lambda t: t, lambda t: t.view(-1)):
        ours, eager = torch.ones(2000), torch.ones(2000)
        assert_equal(op(ours, second(ours)), fn.apply(eager, second(eager)))


WRITES = {
    "in place": lambda h: h.mul_(2),
    "through data": lambda h: h.data.mul_(2),
    "assigned": lambda h: setattr(h, "data", h.data * 2),
}


@pytest.mark.parametrize("write", WRITES)
def test_portable_code_raises_after_a_write_that_eager_would_see(write):
    op, x = gw.compile(Spike, backend="portable"), rand(3)
    y = op(h := x * 1)
    WRITES[write](h)
    with pytest.raises(gw.Unsupported, match="modified by an inplace operation"):
        gradient(y, x)
    assert_matches(lambda x: op(x).mul_(2), lambda x: Spike.apply(x).mul_(2), x)


@pytest.mark.parametrize("backend", ["native", "portable"])
def test_a_backward_that_switches_autocast_off_raises_under_it(backend):
    forward = torch.amp.custom_fwd(lambda ctx, x: x * 2, device_type="cpu")
    backward = torch.amp.custom_bwd(lambda ctx, grad: grad @ torch.ones(2, 2), device_type="cpu")
    x = rand(2, 2)
    y = gw.compile(function(forward, backward), backend=backend)(x)
    with torch.autocast("cpu"), pytest.raises((RuntimeError, gw.Unsupported), match="autocast"):
        gradient(y, x)


def test_portable_code_holds_no_output():
    op = gw.compile(function(output_on_ctx, lambda ctx, grad: grad * ctx.y), backend="portable")
    output = weakref.ref(op(rand(2)))
    gc.collect()
    assert output() is None


def test_an_operator_that_takes_a_list_of_numbers():
    fn = function(lambda ctx, x, step: torch.gradient(x, spacing=[2, step])[1], lambda ctx, grad: (grad, None))
    op = gw.compile(fn, backend="native")
    for step in (0.5, 3.0):
        assert_matches(op, fn.apply, rand(4, 5), step)


def test_a_fault_in_code_generation_is_a_refusal(monkeypatch):
    def backward(ctx, grad):
        return grad * 2 if ctx.needs_input_grad[1] else grad * 3, None

    fn, x = function(lambda ctx, x, w: x.mul(w), backward), rand(2)
    op = gw.compile(fn)
    op(x, rand(2))
    monkeypatch.setattr("gradwright._backends.native.host.generate.lean", mock.Mock(side_effect=KeyError("odd")))
    for each in (op, gw.compile(fn)):
        with pytest.warns(UserWarning, match="KeyError: 'odd'"):
            assert gradient(each(x, torch.ones(2)), x).tolist() == [3, 3]
    with pytest.raises(gw.Unsupported, match="KeyError: 'odd'"):
        gw.compile(fn, backend="native")(x, x)
    with pytest.raises(gw.Unsupported, match="KeyError: 'odd'"):
        gw.script(lambda x: fn.apply(x, x), x, backend="native")


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
@pytest.mark.parametrize(
    "call",
    [
        lambda: gw.compile(Spike()),
        lambda: gw.compile(torch.nn.Linear),
        lambda: gw.compile("native"),
        lambda: gw.compile(torch.ones(2)),
        lambda: gw.compile([Spike]),
        lambda: gw.compile(Spike, backend=None),
        lambda: gw.compile(Spike, backend=["native"]),
        lambda: gw.compile(backend="inductor"),
    ],
)
def test_wrong_arguments(call):
    with pytest.raises(gw.GradwrightError, match="GW113"):
        call()


def compiled_by_torch(call):
    torch.compiler.reset()
    return torch.compile(call, backend="aot_eager", fullgraph=True)


def test_python_under_torch_compile_raises_where_it_would_turn_none_into_zeros():
    fn = function(lambda ctx, x: x * 2, lambda ctx, grad: grad if grad.sum() > 0 else None)
    op, x = gw.compile(fn, backend="python"), rand(2)
    fast = compiled_by_torch(lambda x: op(x))
    assert gradient(fast(x), x).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="has a gradient for each input"):
        gradient(-fast(x), x)


def test_python_under_torch_compile_runs_a_call_whose_result_is_unused():
    calls = []
    op, x = gw.compile(function(lambda ctx, x: calls.append(1) or x * 2), backend="python"), rand(2)
    fast = compiled_by_torch(lambda x: (op(x), x + 1)[1])
    fast(x)
    calls.clear()
    fast(x)
    assert calls == [1]
