"""The state of random generators: the global ones, and those that objects keep for themselves."""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch


def is_own_generator(value: Any) -> bool:
    """Whether `value` is a random generator other than the global ones, which `random_state_preserved` looks after."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, torch.Generator):
        return not any(value is default for default in (torch.default_generator, *torch.cuda.default_generators))
    if issubclass(kind, random.Random):
        return value is not getattr(random.getstate, "__self__", None)
    if numpy is not None and issubclass(kind, numpy.RandomState | numpy.BitGenerator):
        return value is not getattr(numpy.get_state, "__self__", None) and value is not numpy.get_bit_generator()
    return False


def generator_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().tolist())
    if isinstance(generator, random.Random):
        # SystemRandom's own method raises.
        return pickle.dumps(random.Random.getstate(generator))
    if isinstance(generator, sys.modules["numpy.random"].RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.state)


def set_generator_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        random.Random.setstate(generator, pickle.loads(state))
    elif isinstance(generator, sys.modules["numpy.random"].RandomState):
        generator.set_state(pickle.loads(state))
    else:
        generator.state = pickle.loads(state)


def python_random_state() -> tuple[Any, bytes | None]:
    """The state of Python's and NumPy's global generators, in a form that `==` compares."""
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), None if numpy is None else pickle.dumps(numpy.get_state(legacy=False))


@contextlib.contextmanager
def random_state_preserved() -> Iterator[None]:
    python_state, numpy_state = python_random_state()
    bits = None if numpy_state is None else sys.modules["numpy.random"].get_bit_generator()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        numpy = sys.modules.get("numpy.random")
        if numpy is not None and numpy_state is not None:
            numpy.set_bit_generator(bits)
            numpy.set_state(pickle.loads(numpy_state))
        elif numpy is not None:
            # It was imported meanwhile, so the user has not seeded it, and must not be left with a seed of ours.
            numpy.seed()
