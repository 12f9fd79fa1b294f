import copy
import gc
import weakref

import pytest
import torch
from support import rand
from torch.utils.checkpoint import checkpoint

import gradwright as gw


class Feedback(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, late):
        ctx.late = late
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.late.get(), None


def plain(x, late):
    return Feedback.apply(x * 1, late).relu().sum()


RUNS = {
    "plain": plain,
    "checkpoint": lambda x, late: checkpoint(plain, x, late, use_reentrant=False),
    "reentrant checkpoint": lambda x, late: checkpoint(plain, x, late, use_reentrant=True),
}
each_run = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)


def one():
    return torch.ones(1, requires_grad=True)


def full(value):
    return torch.full((1,), float(value))


@each_run
def test_step_after_step(run):
    late = gw.Late()
    for step in range(4):
        x = one()
        loss = run(x, late)
        late.set(full(step))
        loss.backward()
        assert x.grad == step


@each_run
def test_read_before_set(run):
    with pytest.raises(gw.GradwrightError, match="before it is set") as caught:
        run(one(), gw.Late()).backward()
    assert caught.value.findings[0].cause.text == "return grad * ctx.late.get(), None"


@each_run
@pytest.mark.parametrize("read", [True, False])
def test_the_last_steps_value_is_never_served(run, read):
    late = gw.Late()
    loss = run(one(), late)
    late.set(full(1))
    if read:
        loss.backward()
    with pytest.raises(gw.GradwrightError, match="before it is set, since this call's forward"):
        run(one(), late).backward()


@each_run
@pytest.mark.parametrize("order", ["together", "in order", "reversed"])
def test_accumulation_pairs_each_forward_with_its_own_set(run, order):
    late = gw.Late()
    for _ in range(3):
        xs, losses = [one() for _ in range(20)], []
        for index, x in enumerate(xs):
            losses.append(run(x, late))
            late.set(full(index))
        for loss in {"together": [sum(losses)], "in order": losses, "reversed": losses[::-1]}[order]:
            loss.backward()
        assert [x.grad.item() for x in xs] == list(range(20))


@each_run
def test_one_set_does_not_serve_two_forwards(run):
    late = gw.Late()
    loss = run(one(), late) + run(one(), late)
    late.set(full(1))
    with pytest.raises(gw.GradwrightError, match="each needs its own set"):
        loss.backward()


def test_an_evaluation_in_between_does_not_change_the_value():
    late, x = gw.Late(), one()
    loss = plain(x, late)
    late.set(full(1))
    with torch.no_grad():
        plain(one(), late)
    late.set(full(2))
    with pytest.raises(gw.GradwrightError, match="set again"):
        loss.backward()


def test_a_retained_graph_reads_the_same_value_or_a_new_one():
    late, x = gw.Late(), one()
    loss = plain(x, late)
    late.set(full(2))
    assert [torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)] == [2, 2]
    late.set(x * 5)
    assert torch.autograd.grad(loss, x)[0] == 5


def test_set_by_a_hook_during_backward():
    late = gw.Late()
    for step in range(1, 3):
        x = one()
        out = plain(x, late) * 1
        out.register_hook(lambda grad: late.set(grad * 10))
        (out * step).backward()
        assert x.grad == 10 * step * step
    with pytest.raises(gw.GradwrightError, match="before it is set"):
        plain(one(), late).backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_set_inside_a_checkpoint(reentrant):
    def block(x):
        out = Feedback.apply(x, late).relu()
        late.set(out * 3)
        return out.sum()

    late, xs = gw.Late(), [full(1).requires_grad_(), full(2).requires_grad_()]
    sum(checkpoint(block, x, use_reentrant=reentrant) for x in xs).backward()
    assert [x.grad for x in xs] == [3, 6]


def test_keeps_a_copy_and_no_graph():
    late, x = gw.Late(), one()
    loss, value = plain(x, late), Feedback.apply(full(3).requires_grad_(), None)
    late.set(value)
    node = weakref.ref(value.grad_fn)
    value.detach().zero_()
    del value
    assert node() is None and late.get() == 3
    loss.backward()
    assert x.grad == 3


@pytest.mark.parametrize("training", [True, False])
def test_memory_is_flat_over_a_thousand_steps(training):
    late, x, copies = gw.Late(), rand(8), []
    gc.disable()
    try:
        for _ in range(1000):
            with torch.set_grad_enabled(training):
                loss = plain(x, late)
            late.set(loss * x)
            copies.append(weakref.ref(late.get()))
            if training:
                loss.backward()
        assert sum(reference() is not None for reference in copies) <= 2
    finally:
        gc.enable()


def test_bad_use():
    with pytest.raises(gw.GradwrightError, match="takes a tensor, and got a float"):
        gw.Late().set(1.0)
    with pytest.raises(gw.GradwrightError, match="before it is set"):
        gw.Late().get()


def test_a_model_that_holds_one_can_be_copied():
    late = gw.Late()
    loss = plain(one(), late)
    late.set(full(1))
    loss.backward()
    assert "not set" in repr(copy.deepcopy(late))


@pytest.mark.filterwarnings("ignore")
def test_torch_compile_does_not_bake_in_a_value():
    late, compiled = gw.Late(), torch.compile(plain, backend="aot_eager")
    late.set(full(7))
    for step in range(3):
        x = one()
        loss = compiled(x, late)
        late.set(full(step))
        loss.backward()
        assert x.grad == step


def test_compile_runs_the_function_as_it_is():
    op = gw.compile(Feedback)
    with pytest.warns(UserWarning, match="gw.Late"):
        op(one(), gw.Late())
    for step in range(3):
        late, x = gw.Late(), one()
        out = op(x, late)
        late.set(full(step))
        out.backward()
        assert x.grad == step and op.backend == "eager"


class Holder:
    late = gw.Late()


class ThroughAnObject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * Holder.late.get()


@pytest.mark.parametrize("model", [lambda x: Feedback.apply(x, Holder.late), lambda x: ThroughAnObject.apply(x)])
def test_ship_refuses(model, tmp_path):
    Holder.late.set(full(1))
    with pytest.raises(gw.Unsupported, match=r"gw\.Late"):
        gw.ship(model, one(), tmp_path / "model.pt")
