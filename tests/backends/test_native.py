import gc
import math
import threading
import weakref

import pytest
import torch
from fusing import aten_calls, threads
from support import Spike, assert_equal, assert_matches, capture, function, rand, recorded

from gradwright._backends.native.host.generate import generate
from gradwright._backends.native.libraries import loading


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.clamp_(min=0))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return torch.where(ctx.saved_tensors[0] > 0, grad, grad * 0.1)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength, ctx.shape = strength, x.shape
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return (grad * -ctx.strength).view(ctx.shape), None


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        level = x / step
        ctx.inside = level.abs() < 3
        ctx.save_for_backward(level)
        return level.clamp(-3, 3).round() * step, level.argmax(-1)

    @staticmethod
    def backward(ctx, grad, _):
        (level,) = ctx.saved_tensors
        return grad * ctx.inside, (grad * (level.round() - level)).sum(0)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.result = x.exp()
        return ctx.result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.result


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(5, 7),
        torch.randn(5, 7).T,
        torch.randn(6, 8)[::2, 1:5],
        torch.randn(7).expand(3, 7),
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    ],
    ids=["contiguous", "transposed", "sliced", "expanded", "channels-last"],
)
def test_elementwise_runs_are_fused(x):
    apply = recorded(Spike, "native", rand(3, 4))
    x = x.detach().requires_grad_()
    assert not aten_calls(lambda: apply(x).sum().backward()) & {"aten::gt", "aten::abs", "aten::clamp", "aten::mul"}
    assert_matches(apply, Spike.apply, x, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_another_dtype_goes_through_aten(dtype):
    apply, x = recorded(Spike, "native", rand(3)), rand(9, dtype=dtype)
    assert "aten::gt" in aten_calls(lambda: apply(x))
    assert_matches(apply, Spike.apply, x, rtol=0, atol=0)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_large_broadcast_inputs_on_several_threads(count):
    with threads(count):
        apply = recorded(Quantise, "native", rand(3, 4), rand(4))
        assert_matches(apply, Quantise.apply, rand(1201, 342)[:, ::2], rand(171), rtol=1e-5, atol=1e-4)


def test_a_modified_saved_tensor_raises_eagers_error():
    messages = []
    for apply in (Spike.apply, recorded(Spike, "native", rand(3))):
        h = rand(3).clone()
        y = apply(h)
        h.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation") as error:
            y.sum().backward()
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_a_second_backward_raises_unless_the_graph_is_retained():
    x = rand(3)
    y = recorded(Spike, "native", x)(x).sum()
    assert y.grad_fn.next_functions[0][0].name() == "SpikeBackward"
    y.backward(retain_graph=True)
    y.backward()
    assert_equal(x.grad, 2 * (1 - x.abs()).clamp(min=0))
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_a_dirty_input_is_overwritten_and_carries_the_gradient():
    def use(apply):
        def model(x):
            h = x * 2
            apply(h[1:])
            return h + 1

        return model

    assert_matches(use(recorded(Dirty, "native", rand(3))), use(Dirty.apply), rand(5, 2))


def test_an_output_that_is_a_view_stays_one():
    x = rand(3)
    apply = recorded(Reverse, "native", x, 0.5)
    assert apply(x, 0.5).data_ptr() == x.data_ptr()
    assert_matches(apply, Reverse.apply, rand(2, 2), 2.0)


def test_an_output_kept_on_ctx_has_its_derivative_and_is_freed():
    apply = recorded(Exp, "native", rand(3))
    assert_matches(apply, Exp.apply, rand(4), order=2)
    y = apply(rand(4))
    storage = weakref.ref(y.untyped_storage())
    del y
    gc.collect()
    assert storage() is None


def test_gradients_that_are_not_materialised():
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    def backward(ctx, first, second):
        if second is None:
            return first * 7
        return second if first is None else first + second

    fn = function(forward, backward)
    apply = recorded(fn, "native", rand(3))
    for part in (0, 1, slice(None)):
        assert_matches(lambda x, p=part: apply(x)[p], lambda x, p=part: fn.apply(x)[p], rand(4))


def test_a_gradient_that_is_not_needed_is_not_computed():
    # In another dtype than the kernels', so that the sum would be seen.
    apply = recorded(Quantise, "native", rand(3, 4), rand(4))
    y = apply(rand(3, 4, dtype=torch.float64), torch.ones(4))[0]
    assert "aten::sum" not in aten_calls(lambda: y.backward(torch.ones_like(y)))


def test_calls_from_several_threads():
    apply, results = recorded(Spike, "native", rand(3)), []

    def work(x):
        for _ in range(200):
            (grad,) = torch.autograd.grad(apply(x).sum(), x)
        results.append(torch.equal(grad, (1 - x.abs()).clamp(min=0)))

    workers = [threading.Thread(target=work, args=(rand(100),)) for _ in range(4)]
    for thread in workers:
        thread.start()
    for thread in workers:
        thread.join()
    assert results == [True] * 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("fn", "args"),
    [(Spike, (rand(3, 4),)), (Reverse, (rand(3, 4), 0.5)), (Quantise, (rand(3, 4), rand(4))), (Exp, (rand(3),))],
    ids=["spike", "view", "residuals", "output"],
)
def test_operators_pass_opcheck(fn, args):
    library = generate(capture(fn, *args).programs[0])
    forward_name = f"{library.operator}_forward"
    for operator in (loading.load(library), getattr(torch.ops.gradwright, forward_name).default):
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore")
def test_the_backward_operator_passes_opcheck():
    library = generate(capture(Spike, rand(3)).programs[0])
    loading.load(library)
    backward = getattr(torch.ops.gradwright, f"{library.operator}_backward").default
    x = torch.randn(3)
    assert set(torch.library.opcheck(backward, ([x], [torch.randn(3)], [x], [True])).values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fn", [Spike, Dirty])
def test_the_gradient_survives_export_and_decomposition(fn):
    operator = loading.load(generate(capture(fn, rand(3)).programs[0]))

    class Model(torch.nn.Module):
        def forward(self, x):
            return operator(x * 2) + 1

    exported = torch.export.export(Model(), (torch.randn(4),)).run_decompositions().module()
    assert_matches(exported, lambda x: fn.apply(x * 2) + 1, rand(4))


def test_users_text_stays_text():
    def forward(ctx, größe):
        assert größe.dim() > 0, '??/ */ " \\'  # \
        return größe * math.inf

    fn = function(forward, name='Ünï"code */\n#error no')
    assert_matches(recorded(fn, "native", rand(3)), fn.apply, rand(4))


def test_generated_code_says_where_each_line_came_from():
    source = generate(capture(Spike, rand(3)).programs[0]).source
    assert "return grad * (1 - x.abs()).clamp(min=0)" in source and "// support.py:" in source
    assert __file__.rpartition("/tests/")[0] not in source


def test_an_in_place_product_rounds_as_eager_does():
    fn = function(lambda ctx, x: x.clone().mul_(0.3))
    assert_matches(recorded(fn, "native", rand(3)), fn.apply, rand(999, dtype=torch.bfloat16), rtol=0, atol=0)
