"""Each private API in _torch_private/functions.py still does what we rely on."""

import pytest
import torch
from support import function, rand
from torch.utils.checkpoint import checkpoint

from gradwright._torch_private import functions as private


def test_what_ctx_tells_during_forward():
    seen = []

    def forward(ctx, x, number, y):
        mask = x > 0
        ctx.mark_dirty(x.mul_(2))
        ctx.mark_non_differentiable(mask)
        ctx.save_for_backward(y)
        assert private.marked_dirty(ctx)[0] is x and private.marked_non_differentiable(ctx)[0] is mask
        assert private.to_be_saved(ctx)[0] is y and private.function_behind(ctx) is fn and vars(ctx) == {}
        seen.append((private.is_recording(ctx), private.expected_shapes(ctx)))
        return x, mask

    fn = function(forward)
    fn.apply(rand(2).clone(), 1, rand(3, 4))
    with torch.no_grad():
        fn.apply(rand(2), 1, rand(3))
    assert seen == [(True, {0: (2,), 2: (3, 4)}), (False, {})]


def test_peek_saved_neither_checks_nor_unpacks():
    fn, x = function(lambda ctx, x: ctx.save_for_backward(x, None) or x * 2), rand(2).clone()
    out = fn.apply(x)
    x.add_(1)
    assert private.peek_saved(out.grad_fn)[0] is x
    out.sum().backward()
    assert private.peek_saved(out.grad_fn) == []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: 1 / 0):
        out = fn.apply(x)
    assert private.peek_saved(out.grad_fn) == [None, None]


def test_views():
    x = torch.ones(4)
    assert private.base_of(x[1:]) is x and private.base_of(x.detach()) is None
    assert private.storage_id(x[1:]) == private.storage_id(x.detach()) != private.storage_id(x.clone())
    assert private.storage_id(x.to_sparse()) is None


@pytest.mark.parametrize("boxed", [False, True])
def test_apply_makes_ctx_and_then_looks_up_each_method(boxed):
    class Twice(torch.autograd.Function):
        boxed_grads_call = boxed

        @staticmethod
        def forward(x):
            private.next_setup_context.arm(Twice, noting("setup_context"))
            return x * 2

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, grad):
            # An older torch has no such option.
            return 2 * (grad[0] if isinstance(grad, list) else grad)

    def noting(name):
        return lambda real: lambda *args: events.append(name) or real(*args)

    events, apply = [], Twice.apply
    undo = private.hook_calls(
        lambda ctx: private.next_forward.arm(Twice, noting("forward")), lambda real, _: noting("backward")(real)
    )
    try:
        apply(rand(2)).sum().backward()
    finally:
        undo()
    assert events == ["forward", "setup_context", "backward"]


def test_a_class_can_be_patched_while_a_lookup_is_awaited():
    fn = function(abs)
    private.next_forward.arm(fn, lambda real: [real])
    fn.forward = staticmethod(len)
    assert fn.forward == [len] and fn.forward is len


@pytest.mark.filterwarnings("ignore")
def test_the_compiler_is_noticed_and_can_be_kept_out():
    def skipped(x):
        seen.append(private.is_plain_eager())
        return x.sin()

    seen, graphs = [], []
    for code in (skipped.__code__, private.is_plain_eager.__code__):
        private.never_compile(code, nor_callees=False)
    torch.compile(skipped, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    torch.func.grad(skipped)(torch.ones(()))
    torch.jit.trace(skipped, torch.ones(1), check_trace=False)
    with torch._subclasses.FakeTensorMode():
        skipped(torch.ones(1))
    skipped(torch.ones(1))
    assert seen == [False] * 4 + [True] and not graphs


def test_nodes_are_numbered_in_order():
    x, before = rand(1), private.next_node_number()
    y = x * 2
    assert private.node_number(y.grad_fn) == before == private.next_node_number() - 1
    assert private.node_number(y.grad_fn.next_functions[0][0]) == private.next_node_number()


def test_running_nodes_go_out_to_the_checkpoint():
    def backward(ctx, grad):
        seen.append(([type(node).__name__ for node in private.running_nodes()], private.backward_pass()))
        return grad

    fn, seen = function(lambda ctx, x: x * 1, backward), []
    fn.apply(rand(1)).backward()
    checkpoint(fn.apply, rand(1), use_reentrant=True).backward()
    assert [names for names, _ in seen] == [["CustomBackward"], ["CustomBackward", "CheckpointFunctionBackward"]]
    assert seen[0][1] != seen[1][1] and private.running_nodes() == []


def test_a_tensors_hooks_can_be_suspended():
    x, calls = rand(2), []
    x.register_hook(calls.append)
    with private.hooks_suspended(x):
        x.sum().backward()
    assert not calls
    x.sum().backward()
    assert len(calls) == 1
