"""What a region reads and writes beside its arguments: eager and compiled code have the same outcome."""

import array
import contextvars
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from support import Spike, assert_equal
from torch import nn
from torch.nn import functional

import gradwright as gw


def work(x):
    return (x * 2 + 1).tanh() * 3


def assert_as_eager(scenario, *, whole):
    """`scenario` takes what stands for `gw.compile`, and yields what the user sees."""
    made, outcomes = [], []
    for convert in (lambda model: model, lambda model: made.append(gw.compile(model)) or made[-1]):
        torch.manual_seed(0)
        outcomes.append([torch.as_tensor(value).detach().clone() for value in scenario(convert)])
    assert_equal(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-5)
    assert ("the whole call: compiled as" in repr(made[0])) == whole, repr(made[0])


class Resting(nn.Module):
    def __init__(self):
        super().__init__()
        self.v, self.rest = None, torch.full((4,), -0.5)

    def forward(self, x):
        self.v = self.v + (x - (self.v - self.rest)) * 0.5
        return Spike.apply(self.v)


class Clamping(nn.Module):
    def __setattr__(self, name, value):
        super().__setattr__(name, value.clamp(-5, 5) * 0.5 if name == "kept" else value)

    def forward(self, x):
        self.kept = work(x) + x
        return self.kept * 2 + 1


def test_a_state_that_starts_as_another_attribute_parts_from_it():
    def scenario(convert):
        model = convert(Resting())
        model.v = model.rest
        for _ in range(3):
            yield from (model(torch.randn(4)), model.v)

    assert_as_eager(scenario, whole=True)


def test_a_modules_own_setattr_runs_once():
    def scenario(convert):
        model = convert(Clamping())
        for scale in (0.1, 100):
            yield from (model(torch.randn(4) * scale), model.kept)

    assert_as_eager(scenario, whole=True)


def test_a_script_goes_through_a_modules_own_setattr():
    scripted, x = gw.script(Clamping(), (torch.full((4,), 0.1),)), torch.full((4,), 100.0)
    assert scripted(x).tolist() == [6.0] * 4


def test_a_parameter_that_is_put_into_the_dict_is_not_registered():
    class Keeping(nn.Module):
        def forward(self, x):
            self.__dict__["last"] = x
            return work(x)

    compiled = gw.compile(Keeping())
    for x in (torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True), nn.Parameter(torch.ones(4))):
        compiled(x)
    assert compiled.last is x
    assert not compiled.state_dict()


def test_an_int_stays_an_int():
    class Choosing(nn.Module):
        level = 0.25

        def forward(self, x):
            if x.sum() > 0:
                self.level = 0.5
            else:
                self.level = 1
            return work(x)

    compiled = gw.compile(Choosing())
    assert [(compiled(torch.full((4,), v)), repr(compiled.level))[1] for v in (1.0, -1.0, 1.0)] == ["0.5", "1", "0.5"]


@pytest.mark.parametrize("starts_whole", [False, True])
def test_a_write_to_a_view_counts_once_in_the_gradient(starts_whole):
    def scenario(convert):
        bias = torch.ones(4, requires_grad=True)
        shifted = convert(lambda x, y: work(x.add_(bias) + y))
        calls = [(torch.randn(3, 4), torch.randn(3, 4))] * starts_whole + [(torch.randn(8, 4)[:3], torch.randn(1, 4))]
        for x, y in calls:
            yield from torch.autograd.grad(shifted(x, y).sum(), bias)

    assert_as_eager(scenario, whole=starts_whole)


def cleared(x, total):
    y = work(x)
    total.zero_()
    return y


def test_a_tensor_that_is_cleared_is_first_read_under_its_other_name():
    assert_as_eager(lambda convert: [convert(cleared)(x := torch.randn(4), x)], whole=False)


def test_arrays_that_overlap_count_as_one_tensor():
    def scenario(convert):
        run, numbers = convert(lambda x, total: (total.add_(1), work(x))[1]), np.ones(6, dtype="float32")
        yield run(torch.randn(4), torch.randn(4))
        yield run(torch.from_numpy(numbers[:4]), torch.from_numpy(numbers[2:]))

    assert_as_eager(scenario, whole=True)


def test_a_reset_in_a_loop_comes_after_the_earlier_trips():
    def run(frames, total):
        y = frames[0]
        for frame in frames:
            if frame.sum() > 0:
                total.zero_()
            y = work(y + total) + total
        return y

    def scenario(convert):
        compiled, frames = convert(run), torch.tensor([-1.0] * 5 + [1.0])[:, None].repeat(1, 4)
        return [compiled(frames, torch.randn(4)) for _ in range(2)]

    assert_as_eager(scenario, whole=True)


def dropped_inside(frames):
    v, spikes = torch.zeros_like(frames[0]), []
    for frame in frames:
        v = v * 0.5 + functional.dropout(frame, 0.01)
        spikes.append(v.tanh())
    return torch.stack(spikes)


def dropped_after(frames):
    v, spikes = torch.zeros_like(frames[0]), []
    for frame in frames:
        v = (v * 0.5 + frame).tanh()
        spikes.append(v)
    return functional.dropout(torch.stack(spikes), 0.5)


@pytest.mark.parametrize("run", [dropped_inside, dropped_after])
def test_another_layout_gets_eagers_random_numbers(run):
    def scenario(convert):
        compiled = convert(run)
        yield compiled(torch.randn(5, 2, 3, 8, 8))
        yield compiled(torch.randn(5, 2, 8, 8, 3).permute(0, 1, 4, 2, 3))

    assert_as_eager(scenario, whole=True)


def test_a_view_of_another_layout_raises():
    compiled = gw.compile(lambda x: work(x.view(-1).view(x.shape)))
    compiled(torch.ones(3, 4))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        compiled(torch.ones(4, 3).t())


def test_a_loops_last_state_shares_its_memory_with_its_detached_twin():
    def run(frames):
        v = detached = torch.zeros_like(frames[0])
        for frame in frames:
            v = (v * 0.5 + frame).tanh()
            detached = v.detach()
        return v, detached

    v, detached = gw.compile(run)(torch.randn(5, 4, requires_grad=True))
    assert v.data_ptr() == detached.data_ptr()


class Numbers(list):
    pass


@pytest.mark.parametrize("make", [Numbers, bytearray, lambda items: array.array("i", items), np.ma.array])
def test_a_changed_item_of_any_container_is_seen(make):
    def scenario(convert):
        items = make([1, 2])
        scaled = convert(lambda x: work(x) * float(items[0]))
        for value in (1, 1, 3):
            items[0] = value
            yield scaled(torch.randn(4))

    assert_as_eager(scenario, whole=True)


def test_a_module_in_an_attribute_and_the_target_of_a_weak_reference_are_watched():
    class Settings:
        shift = 1.0

    def scenario(convert):
        holder, settings = types.SimpleNamespace(), Settings()
        reference = weakref.ref(settings)
        run = convert(lambda x: work(x) * holder.config.scale + reference().shift)
        for scale, shift in ((1, 1.0), (2, 1.0), (2, 5.0)):
            if not hasattr(holder, "config") or holder.config.scale != scale:
                holder.config = types.ModuleType("config")
            holder.config.scale, settings.shift = scale, shift
            yield run(torch.randn(4))

    assert_as_eager(scenario, whole=True)


def test_a_patched_function_of_torch_is_called(monkeypatch):
    compiled, x = gw.compile(lambda x: work(functional.relu(x))), -torch.ones(4)
    compiled(x)
    monkeypatch.setattr(functional, "relu", lambda x: x)
    assert_equal(compiled(x), work(x))


def test_files_and_context_variables_are_written_once_in_each_call(tmp_path):
    path, count = tmp_path / "ones.bin", contextvars.ContextVar("count", default=0)
    saving = gw.compile(lambda x: (np.ones(2).tofile(path), work(x)))
    counting = gw.compile(lambda x: (count.set(count.get() + 1), work(x))[1])
    for calls in (1, 2, 3):
        saving(torch.ones(4)), counting(torch.ones(4))
        assert count.get() == calls
        path.unlink()


def test_a_late_change_is_caught_through_an_overwritten_argument():
    scale = [1.0]

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * scale[0])

    x, total = torch.ones(3, requires_grad=True), torch.zeros(3)
    gw.compile(lambda x, total: total.add_(work(Scaled.apply(x))).detach())(x, total)
    scale[0] = 5.0
    with pytest.raises(gw.Unsupported, match="changed after the compiled forward"):
        total.sum().backward()


def test_a_model_with_state_is_freed_and_so_are_its_old_states():
    model = nn.Sequential(nn.Linear(4, 4), Resting())
    compiled, states = gw.compile(model), []
    model[1].v = torch.zeros(4)
    for _ in range(4):
        states.append(weakref.ref(model[1].v))
        compiled(torch.randn(4))
    assert "the whole call: compiled as" in repr(compiled)
    model[1].v = torch.zeros(4, requires_grad=True)
    compiled(torch.randn(4))
    gc.collect()
    assert [state() for state in states] == [None] * 4
    layer = weakref.ref(model[0])
    del model, compiled
    gc.collect()
    assert layer() is None


def test_a_reset_of_modules_outside_the_model_and_of_their_buffers_is_kept():
    class Resetting(nn.Module):
        def __init__(self, others):
            super().__init__()
            self.others, self.mode = others, None
            self.register_buffer("total", torch.ones(4))

        def forward(self, x):
            for other in self.others:
                other.v = torch.zeros(4)
            for _, buffer in self.named_buffers():
                buffer.zero_()
            self.mode = "running"
            return work(x + self.total).detach().requires_grad_()

    def scenario(convert):
        model = convert(Resetting([other := Resting()]))
        for _ in range(3):
            other.v, model.mode = torch.ones(4), None
            model.total += 1
            output = model(torch.randn(4))
            yield from (output, output.requires_grad, other.v, model.total, model.mode == "running")

    assert_as_eager(scenario, whole=True)


def test_state_that_a_setter_keeps_in_a_table_needs_no_new_recordings():
    class Remembering(Resting):
        def __init__(self):
            super().__init__()
            del self.v
            self.memories = {"v": torch.zeros(4)}

        def __getattr__(self, name):
            return self.memories[name] if name == "v" else super().__getattr__(name)

        def __setattr__(self, name, value):
            if name in self.__dict__.get("memories", ()):
                self.memories[name] = value
            else:
                super().__setattr__(name, value)

    def scenario(convert):
        model = convert(Remembering())
        for _ in range(8):
            yield from (model(torch.randn(4)), model.memories["v"], "v" in vars(model))

    assert_as_eager(scenario, whole=True)


def test_a_parameter_that_is_kept_past_setattr_is_not_registered():
    class Model(nn.Linear):
        def forward(self, x):
            object.__setattr__(self, "last", self.weight)
            return work(super().forward(x))

    def scenario(convert):
        model = Model(3, 3)
        call = convert(model)
        for _ in range(3):
            yield call(torch.ones(2, 3))
            yield len(model.state_dict())
            yield model.last is model.weight

    assert_as_eager(scenario, whole=True)
