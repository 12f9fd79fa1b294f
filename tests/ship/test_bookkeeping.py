"""Python state that a call writes is no obstacle, unless a later call could tell."""

import collections
import functools
import threading

import pytest
import torch
from exported_support import exported
from support import Spike, assert_matches, line_of, rand
from torch import nn

import gradwright as gw

SETTINGS, LOCAL, CALLS = {"scale": 1.0}, threading.local(), []


class Memo(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.cache = nn.Parameter(torch.randn(4)), {}

    def forward(self, x):
        if "table" not in self.cache:
            self.cache["table"] = [0.5, 2.0]
        return Spike.apply(x * self.weight) * self.cache["table"][1]


def scaled(x):
    return x * SETTINGS["scale"]


def puts_back(x):
    before, SETTINGS["scale"] = SETTINGS["scale"], 3.0
    try:
        return Spike.apply(scaled(x))
    finally:
        SETTINGS["scale"] = before


def writes_before_reading(x):
    LOCAL.factor = 2.0
    return Spike.apply(x) * LOCAL.factor


class Rebinds(nn.Linear):
    def forward(self, x):
        self.register_buffer("offset", torch.ones(x.shape[0], 1), persistent=False)
        return super().forward(x) + self.offset


@functools.lru_cache
def stride_for(width):
    return width // 2 + 1


def memoised_on_a_size(x):
    return Spike.apply(x) * stride_for(x.shape[0])


@pytest.mark.parametrize("convert", [gw.script, exported])
@pytest.mark.parametrize(
    "build", [Memo, lambda: puts_back, lambda: writes_before_reading, lambda: Rebinds(4, 2), lambda: memoised_on_a_size]
)
def test_it_ships_with_free_sizes(build, convert):
    model = build()
    assert_matches(convert(model, rand(3, 4)), model, rand(8, 4))


def test_shipping_leaves_the_books_as_they_were():
    model = Memo()
    gw.script(model, rand(3, 4))
    gw.script(puts_back, rand(3))
    assert (model.cache, SETTINGS) == ({}, {"scale": 1.0})


def test_a_counter_that_a_later_call_reads_is_refused():
    def model(x):
        CALLS.append(1)
        return x * len(CALLS)

    with pytest.raises(gw.Unsupported, match="GW102") as refusal:
        gw.script(model, rand(3))
    assert "CALLS.append(1)" in line_of(refusal.value.findings[0]) and not CALLS


class CachesItsWeight(Memo):
    def forward(self, x):
        if "double" not in self.cache:
            self.cache["double"] = self.weight.detach() * 2
        return x * self.cache["double"]


class CachesASize(Memo):
    def forward(self, x):
        if "rows" not in self.cache:
            self.cache["rows"] = x.shape[0]
        return x / self.cache["rows"]


@pytest.mark.parametrize("kind", [CachesItsWeight, CachesASize])
def test_a_cache_never_freezes_a_weight_or_a_size(kind):
    with pytest.raises(gw.Unsupported, match="GW102"):
        gw.script(kind(), rand(3, 4))


class KeepsStateInADict(nn.Module):
    def __init__(self):
        super().__init__()
        self.__dict__["memories"] = {"level": torch.zeros(3)}

    def __getattr__(self, name):
        memories = self.__dict__.get("memories", {})
        return memories[name] if name in memories else super().__getattr__(name)

    def forward(self, x):
        self.memories["level"] = self.level + x.detach()
        return self.level * 2


def test_state_in_a_dict_that_serves_attributes_is_carried():
    loaded = gw.script(KeepsStateInADict(), torch.ones(3))
    assert [loaded(torch.ones(3))[0].item() for _ in range(3)] == [2, 4, 6]


class ResetsByShape(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("level", torch.zeros(0), persistent=False)

    def forward(self, x):
        self.level = torch.zeros_like(self.level).detach_()
        for _ in range(2):
            drive = super().forward(x)
            if self.level.shape != drive.shape:
                self.level = torch.zeros_like(drive)
            self.level = 0.5 * self.level + drive
        return Spike.apply(self.level)


def test_state_that_each_call_resets_is_no_state():
    model = ResetsByShape()
    assert_matches(exported(model, rand(3, 4)), model, rand(5, 4))


def test_an_onnx_file_leaves_out_a_buffer_that_is_only_written(tmp_path):
    class Keeps(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x).detach()
            return self.last * 2

    model, x = Keeps(4, 2), torch.randn(5, 4)
    model.register_buffer("last", torch.zeros(0))
    gw.ship(model, torch.randn(3, 4), tmp_path / "model.onnx")
    torch.testing.assert_close(gw.load(tmp_path / "model.onnx")(x), model(x))


class Registry(collections.OrderedDict):
    def __getitem__(self, key):
        return super().__getitem__(key)()


ACTIVATIONS = Registry(smooth=nn.Tanh)


def test_a_dict_that_computes_its_items_is_left_as_it_was():
    def model(x):
        return ACTIVATIONS["smooth"](x)

    assert_matches(gw.script(model, rand(3)), model, rand(4))
    assert dict.get(ACTIVATIONS, "smooth") is nn.Tanh


class Windows(nn.Module):
    window = 2

    def forward(self, x):
        if x.size(1) < self.window:
            self.window = x.size(1)
        extra = -x.size(1) % self.window
        padded = nn.functional.pad(x, (0, extra)).cumsum(1)
        return (padded[:, : x.size(1)] if extra > 0 else padded) + x


def test_a_number_that_only_other_sizes_would_change_is_no_state():
    model = Windows()
    loaded = exported(model, rand(3, 4))
    assert_matches(loaded, model, rand(2, 6))
    loaded.window.fill_(3)
    with pytest.raises(RuntimeError, match="`window` stays 2"):
        loaded(rand(2, 6))


def test_a_reset_in_place_of_state_that_has_a_graph():
    class Resets(nn.Linear):
        def forward(self, x):
            self.level.zero_().detach_()
            self.level = self.level + super().forward(x).sum(0)
            return self.level * 2

    model = Resets(4, 2)
    model.level = torch.zeros(2)
    model(rand(3, 4))
    assert_matches(gw.script(model, rand(3, 4)), model, rand(5, 4))


def test_a_memo_by_size_is_guarded():
    factors, seen = {}, set()

    def model(x):
        seen.add(tuple(x.shape))
        if x.shape[0] not in factors:
            factors[x.shape[0]] = x.shape[0] ** -0.5
        return x * factors[x.shape[0]]

    loaded = gw.script(model, rand(4))
    assert (factors, seen) == ({}, set()) and loaded(torch.ones(4)).tolist() == [0.5] * 4
    with pytest.raises(Exception, match="assuming"):
        loaded(rand(9))


def test_the_order_of_a_dict_is_state():
    queue = dict(zip("abcdefg", [2, 1, 1, 1, 1, 1, 1], strict=True))

    def model(x):
        first = next(iter(queue))
        queue[first] = queue.pop(first)
        return x * next(iter(queue.values()))

    with pytest.raises(gw.Unsupported, match="GW102"):
        gw.script(model, rand(3))
    assert list(queue) == list("abcdefg")


def test_a_memoised_method_keeps_its_first_answer_and_its_cache_stays_empty():
    class Counts(nn.Module):
        calls = 0

        @functools.lru_cache  # noqa: B019
        def factor(self, size):
            return size * (1 if self.calls < 5 else 2)

        def forward(self, x):
            self.calls += 1
            return x * self.factor(x.shape[0])

    loaded = gw.script(Counts(), torch.ones(3))
    assert Counts.factor.cache_info().currsize == 0
    assert [loaded(torch.ones(3))[0].item() for _ in range(8)] == [3] * 8


@functools.lru_cache
def count_of(shape):
    return shape[0] * shape[1]


def test_a_memoised_function_of_a_shape_that_depends_on_values():
    def model(x):
        kept = x[x[:, 0] > -9]
        shape = kept.shape
        return kept / shape[0] * count_of(shape)

    assert_matches(gw.script(model, rand(3, 4)), model, rand(5, 2))
