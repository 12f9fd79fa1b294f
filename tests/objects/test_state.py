"""Snapshots see, and put back, each kind of ordinary state."""

import array
import collections
import dataclasses
import pathlib
import random
import subprocess
import sys

import numpy
import pytest
import torch

import gradwright as gw
from gradwright._objects.state import Snapshot, preserved, python_random_state


class Base:
    __slots__ = ("__hidden", "calls", "unset")

    def __init__(self):
        self.calls, self.__hidden = 0, [1]

    def hidden(self):
        return self.__hidden


class Derived(Base):
    __slots__ = ("__dict__", "tensor")


@dataclasses.dataclass(slots=True, frozen=True)
class Frozen:
    scale: float
    log: list


def test_slots_are_seen_and_restored():
    value, frozen = Derived(), Frozen(2.0, [])
    value.tensor = torch.zeros(2)
    with preserved(value, frozen):
        snapshot = Snapshot().add(value)
        value.unset = 1
        del value.calls
        assert {slot.key for slot, _ in snapshot.changes()} == {"calls", "unset"}
        value.hidden().append(2)
        value.tensor += 1
        frozen.log.append(1)
        object.__setattr__(frozen, "scale", 3.0)
    assert (value.calls, value.hidden(), value.tensor.tolist()) == (0, [1], [0, 0])
    assert not hasattr(value, "unset")
    assert frozen == Frozen(2.0, [])


def test_a_cache_in_a_library_object_is_no_change():
    path = pathlib.PurePath("a", "b")
    snapshot = Snapshot().add(path)
    str(path), hash(path)
    assert not snapshot.changes()


def bump(values):
    values[0] += 1
    return int(values[0])


@pytest.mark.parametrize(
    ("make", "advance"),
    [
        (lambda: bytearray(2), bump),
        (lambda: memoryview(bytearray(2)), bump),
        (lambda: array.array("i", [1, 2]), bump),
        (lambda: numpy.zeros(2), bump),
        (lambda: numpy.ma.array([1, 2], mask=[False, True]), bump),
        (lambda: numpy.array([1, [2]], dtype=object), bump),
        (lambda: [3, 2, 1].pop, lambda pop: pop()),
        (lambda: random.Random(0), lambda generator: generator.gauss(0, 1)),
        (lambda: numpy.random.default_rng(0), lambda generator: generator.random()),
        (lambda: numpy.random.RandomState(0), lambda generator: generator.randn()),
        (lambda: numpy.random.RandomState(numpy.random.Philox(0)), lambda generator: generator.randn()),
        (torch.Generator, lambda generator: torch.rand((), generator=generator).item()),
    ],
)
def test_other_state_is_seen_and_restored(make, advance):
    value = make()
    snapshot = Snapshot().add(value)
    assert not snapshot.changes()
    first = advance(value)
    assert snapshot.changes()
    snapshot.restore()
    assert not snapshot.changes()
    assert advance(value) == first != advance(value)


def test_the_global_generators_are_no_state_of_an_object():
    snapshot = Snapshot().add([torch.default_generator, random.uniform, numpy.random.rand, random.SystemRandom()])
    with preserved():
        torch.rand(1), random.random(), numpy.random.rand()
        assert not snapshot.changes()


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_the_order_of_keys_is_restored(kind):
    table = kind(a=1, b=2, c=3)
    with preserved(table):
        del table["a"]
    assert list(table.items()) == [("a", 1), ("b", 2), ("c", 3)]


def test_a_tensor_keeps_its_place_in_autograd():
    weight, buffer = torch.ones(2, requires_grad=True), torch.zeros(2)
    with preserved(weight, buffer):
        buffer.add_(weight)
        weight.requires_grad_(False)
    assert (weight.requires_grad, buffer.requires_grad, buffer.tolist()) == (True, False, [0, 0])


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, config):
        config.calls += 1
        ctx.factor = 1 + numpy.random.rand()
        return ctx.factor * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * grad, None


def test_check_leaves_slots_and_another_bit_generator_alone():
    config, original = Base(), numpy.random.get_bit_generator()
    with preserved():
        numpy.random.set_bit_generator(numpy.random.PCG64(0))
        before = python_random_state()
        assert gw.check(Counting, (torch.randn(3, requires_grad=True), config)).ok
        assert python_random_state() == before
    assert config.calls == 0
    assert numpy.random.get_bit_generator() is original


def test_a_seed_does_not_outlive_the_block_that_imported_numpy_random():
    program = """
from gradwright._objects.state import preserved
with preserved():
    import numpy.random
    numpy.random.seed(0)
assert numpy.random.rand() != numpy.random.RandomState(0).rand()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
