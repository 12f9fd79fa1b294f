"""A compiled region behaves as eager does, in everything that a user can see."""

import contextlib
import copy
import dataclasses
import gc
import logging
import math
import weakref

import pytest
import torch
from support import Spike, assert_equal, rand
from torch import nn

import gradwright as gw


class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay, self.threshold, self.membrane = nn.Parameter(torch.tensor(0.8)), 0.5, None

    def forward(self, current):
        self.membrane = self.membrane * self.decay + current
        spike = Spike.apply(self.membrane - self.threshold)
        self.charged, self.membrane = self.membrane, self.membrane * (1 - spike)
        return spike


class Spiking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(2, 2)
        self.hidden, self.last = Neuron(), Neuron()

    def forward(self, frames):
        self.hidden.membrane, self.last.membrane = (frames.new_zeros(frames.shape[1], 6) for _ in range(2))
        spikes = []
        for frame in frames:
            spikes.append(self.last(self.second(self.hidden(self.first(frame)))))
        return torch.stack(spikes)


def pair(make=Spiking):
    model = make()
    return gw.compile(copy.deepcopy(model)), model


def is_whole(compiled):
    return "the whole call: compiled as" in repr(compiled)


def recordings(compiled):
    (router,) = (
        cell.cell_contents for cell in type(compiled).__call__.__closure__ if hasattr(cell.cell_contents, "ops")
    )
    return sum(region._recordings for tree in router._trees.values() for region in tree.regions.values())


def outcome(run, model):
    torch.manual_seed(1)
    try:
        return run(model), [parameter.grad for parameter in model.parameters()], torch.rand(())
    except RuntimeError as error:
        return str(error)[:40]


def assert_alike(run, models=None, *, whole=True):
    compiled, model = models or pair()
    for _ in range(2):
        assert_equal(outcome(run, compiled), expected := outcome(run, model), rtol=1e-4, atol=1e-5)
    assert is_whole(compiled) == whole, repr(compiled)
    return expected


def trained(model, *shape):
    output = model(torch.randn(shape or (9, 3, 4)))
    output.square().sum().backward()
    return output


def test_the_layers_in_a_loop_over_time_take_all_its_steps_at_once():
    compiled, model = pair()
    assert_alike(lambda m: (trained(m), m.hidden.membrane, m.last.charged), (compiled, model))
    assert "with Spike" in repr(compiled)
    assert compiled.unused.weight.grad is None
    with torch.profiler.profile(acc_events=True) as profile:
        trained(compiled, 40, 3, 4)
    assert sum(event.count for event in profile.key_averages() if event.key in ("aten::mm", "aten::addmm")) <= 10


def test_other_sizes_need_no_recording():
    compiled, model = pair()
    assert_alike(trained, (compiled, model))
    before = recordings(compiled)
    for shape in ((4, 3, 4), (30, 200, 4), (5, 1, 4)):
        assert_alike(lambda m, shape=shape: trained(m, *shape), (compiled, model))
    assert recordings(compiled) == before
    assert_alike(lambda m: trained(m, 1, 3, 4), (compiled, model))


def gradient_of_state(model):
    loss = model(torch.randn(9, 3, 4)).sum() + model.last.membrane.sum()
    return torch.autograd.grad(loss, [model.hidden.charged, model.last.charged, model.last.membrane, model.first.bias])


def hooked_state(model):
    output = model(torch.randn(9, 3, 4))
    model.hidden.charged.register_hook(lambda grad: grad * 10)
    model.last.charged.retain_grad()
    output.sum().backward()
    return model.last.charged.grad


def second_derivative(model):
    frames = rand(9, 3, 4)
    (slope,) = torch.autograd.grad(model(frames).square().sum(), frames, create_graph=True)
    curvature = torch.autograd.grad(slope.square().sum(), model.hidden.charged, retain_graph=True)
    slope.square().sum().backward()
    return slope, curvature, frames.grad


def only_the_state(model):
    model(torch.randn(9, 3, 4))
    model.hidden.membrane.sum().backward()


def many_gradients(model):
    frames = rand(9, 1, 4)
    output = model(frames).sum((0, 1))
    return torch.autograd.grad(output, frames, torch.eye(6), is_grads_batched=True)


def twice_with_the_graph_kept(model):
    loss = model(torch.randn(9, 3, 4)).sum()
    loss.backward(retain_graph=True)
    loss.backward()


def infinite_at_the_end(model):
    frames = torch.randn(9, 3, 4)
    frames[-1, 0, 0] = math.inf
    model(frames.requires_grad_()).sum().backward()
    return frames.grad


def output_overwritten(model):
    model(torch.randn(9, 3, 4)).mul_(2).sum().backward()


@pytest.mark.parametrize(
    "run",
    [
        gradient_of_state,
        hooked_state,
        second_derivative,
        only_the_state,
        many_gradients,
        twice_with_the_graph_kept,
        infinite_at_the_end,
        output_overwritten,
    ],
)
def test_what_a_user_can_do_with_the_graph(run):
    assert not isinstance(assert_alike(run), str)


def twice(model):
    loss = model(torch.randn(9, 3, 4)).sum()
    loss.backward()
    model.last.membrane.sum().backward()


def parameter_overwritten(model):
    loss = model(torch.randn(9, 3, 4)).sum()
    with torch.no_grad():
        model.hidden.decay.mul_(1)
    loss.backward()


def state_overwritten(model):
    model(torch.randn(9, 3, 4))
    model.last.charged.detach().zero_()
    model.last.membrane.sum().backward()


@pytest.mark.parametrize("run", [twice, parameter_overwritten, state_overwritten])
def test_eagers_errors(run):
    assert isinstance(assert_alike(run), str)


def quantised(x, scale, shift):
    return (Spike.apply(x + shift) + x).clamp(-1, 1) * scale


def test_an_input_that_eager_does_not_save_may_be_overwritten():
    found = []
    for call in (compiled := gw.compile(quantised), quantised):
        torch.manual_seed(0)
        leaf, scale, shift = rand(50), rand(), torch.randn(50)
        output = call(x := leaf * 1, scale, shift)
        x.zero_(), shift.zero_()
        found.append(torch.autograd.grad(output.sum(), (leaf, scale)))
    assert_equal(*found)
    assert is_whole(compiled)


def test_a_second_derivative_after_that_is_refused():
    leaf = rand(50)
    output = gw.compile(quantised)(x := leaf * 1, rand(), torch.randn(50))
    x.zero_()
    with pytest.raises(RuntimeError, match="has been overwritten since forward"):
        torch.autograd.grad(output.sum(), leaf, create_graph=True)


def test_results_that_share_nothing_saved_have_a_backward_each():
    def both(x):
        shared = (x + 1) - 2 + x
        return shared.sin() * 2 + 1, shared.cos() * 2 + 1

    compiled, x = gw.compile(both), rand(5)
    for output in compiled(x):
        output.sum().backward()
    assert_equal(x.grad, 4 * ((2 * x - 1).cos() - (2 * x - 1).sin()))
    assert is_whole(compiled)


class _GivesNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def test_an_absent_gradient_is_zeros_behind_a_function_only():
    def gated(x, y):
        return Spike.apply(x * 2) * y + y

    x, y = rand(5), rand(5)
    _GivesNone.apply(gw.compile(gated)(x, y)).sum().backward()
    assert y.grad is None and x.grad.tolist() == [0] * 5


def test_it_keeps_no_more_than_eager_and_frees_it_in_backward():
    def held(model):
        """The bytes that a call leaves allocated, before its backward and after."""
        found = []
        for goes_back in (False, True):
            with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
                loss = model(frames).sum()
                found.append(goes_back and loss.backward())
            found[-1] = sum(event.self_cpu_memory_usage for event in profile.key_averages())
            del loss
            trained(model)
        return found

    (compiled, model), frames = pair(), torch.randn(40, 500, 4)
    for each in (compiled, model):
        # Then eager keeps the least.
        each.hidden.decay.requires_grad_(False), each.last.decay.requires_grad_(False)
    trained(compiled), trained(model)
    (before, after), (eagers, _) = held(compiled), held(model)
    assert before <= eagers and after < before / 10
    first = weakref.ref(compiled)
    del compiled
    gc.collect()
    assert first() is None


class Observed(nn.Module):
    """It draws, overwrites a buffer and counts, and only then looks at its data."""

    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.ones(4)), 0
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        x = nn.functional.dropout(x, 0.2, self.training)
        self.peak.mul_(0.5).add_(x.detach().abs().max())
        self.calls += 1
        kind = "wide" if x.abs().max() > 50 else "narrow"
        return Spike.apply(x * self.weight / self.peak.clone()) * {"wide": 2, "narrow": 3}[kind]


def test_a_call_that_leaves_the_recorded_path_starts_over():
    models = pair(Observed)
    for scale in (1, 100, 1, 100):
        assert_alike(lambda m, scale=scale: (m(torch.randn(8, 4) * scale), m.peak, m.calls), models)
    assert models[0].calls == 8


def replace_weight(model):
    model.first.weight = nn.Parameter(torch.ones(6, 4))


def anneal(model):
    model.hidden.threshold *= 0.5


CHANGES = [
    replace_weight,
    anneal,
    lambda model: model.first.requires_grad_(False),
    lambda model: setattr(model, "second", nn.Tanh()),
    lambda model: model.last.register_forward_hook(lambda module, args, output: output * 2),
    lambda model: setattr(model.hidden, "forward", torch.relu),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_followed(change):
    models = pair()
    assert_alike(trained, models)
    for _ in range(2):
        for model in models:
            change(model)
        assert_alike(trained, models)


def test_a_hook_that_keeps_what_it_sees_leaves_the_rest_compiled():
    (compiled, model), seen = pair(), []
    for each in (compiled, model):
        each.hidden.register_forward_hook(lambda module, args, output: seen.append(output))
    for _ in range(2):
        assert_alike(trained, (compiled, model), whole=False)
    assert len(seen) == 2 * 4 * 9
    assert "last: compiled as" in repr(compiled) and "test_regions.py" in repr(compiled)
    assert not any("_compiled_call_impl" in vars(module) for module in compiled.modules())


@pytest.mark.parametrize("say", [print, logging.getLogger("regions").warning])
def test_a_message_is_said_once_for_each_call(say, capsys, caplog):
    def talking(x):
        say("hello")
        return (x * 2 + 1).tanh()

    compiled = gw.compile(talking)
    for _ in range(3):
        compiled(rand(3))
    assert (capsys.readouterr().out + caplog.text).count("hello") == 3


@dataclasses.dataclass(frozen=True)
class Result:
    values: torch.Tensor
    more: dict


def test_a_result_has_eagers_classes():
    def structured(x, *, gain=2.0):
        return Result((x * gain + 1).tanh(), {"count": x.shape[0], "same": x, "none": None})

    compiled, x = gw.compile(structured), rand(3)
    first, second = compiled(x, gain=3.0), compiled(x, gain=4.0)
    assert type(first) is Result and first.more is not second.more and is_whole(compiled)
    assert second.more["same"] is x and second.more["count"] == 3
    assert_equal(second.values, (x * 4 + 1).tanh())


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        torch.autograd.graph.save_on_cpu,
        lambda: torch.autocast("cpu", torch.bfloat16),
        contextlib.nullcontext,
    ],
)
def test_the_callers_modes(context):
    def run(model):
        with context():
            output = model(torch.randn(9, 3, 4))
        return output, output.requires_grad and output.sum().backward()

    models = pair()
    assert_alike(trained, models)
    assert_alike(run, models)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.back = nn.Conv1d(1, 2, 2), nn.Linear(6, 6)

    def forward(self, frames):
        state, total = torch.zeros(1), torch.zeros(frames.shape[1], 6)
        spike = torch.zeros_like(total)
        for t in range(frames.shape[0]):
            state = 0.7 * state + self.conv(frames[t].unsqueeze(1)).flatten(1) + self.back(spike)
            spike = Spike.apply(state)
            total += spike
        return total


def test_a_recurrent_weight_gets_its_gradient_in_one_product():
    compiled, model = pair(Recurrent)
    assert_alike(trained, (compiled, model))
    assert "not fused" not in repr(compiled)
    counts = []
    for each in (compiled, model):
        with torch.profiler.profile(acc_events=True) as profile:
            trained(each, 20, 3, 4)
        counts.append({event.key: event.count for event in profile.key_averages()})
    assert counts[0]["aten::mm"] <= 22 < counts[1]["aten::mm"] and counts[0]["aten::convolution_backward"] == 2


def test_a_region_whose_backward_is_always_differentiated_gives_up():
    compiled, x = gw.compile(lambda x: (x * x + 1).log().sum()), rand(4)
    for _ in range(20):
        (slope,) = torch.autograd.grad(compiled(x), x, create_graph=True)
    assert_equal(slope, 2 * x / (x * x + 1))
    assert "differentiated again" in repr(compiled)


def test_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        compiled, model = pair()
        wrapped = [nn.parallel.DistributedDataParallel(each, find_unused_parameters=True) for each in (compiled, model)]
        for _ in range(3):
            assert_equal(*(outcome(trained, each) for each in wrapped), rtol=1e-4, atol=1e-5)
        assert is_whole(compiled)
    finally:
        torch.distributed.destroy_process_group()
