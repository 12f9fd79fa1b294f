"""The interpreter against CPython, on generated programs. GRADWRIGHT_EXAMPLES=5000 makes it search longer."""

import importlib.util
import os
import warnings

import programs
import pytest
import torch

from gradwright._capture.attempts import settled
from gradwright._capture.policy import Policy
from gradwright._capture.python.interpreter import Interpreter
from gradwright._capture.recorder import Recorder, Refused
from gradwright._capture.world import World
from gradwright._ir.graph import Kind, Value
from gradwright._ir.interpret import Evaluator, GuardFailed
from gradwright._ir.passes.dead_code import prune

COUNT = int(os.environ.get("GRADWRIGHT_EXAMPLES", "150"))
FIRST = int(os.environ.get("GRADWRIGHT_FIRST_SEED", "0"))
EXAMPLE = torch.tensor([2, 0, 3])
OTHERS = [torch.tensor(values) for values in ([2, 0, 3], [0, 1, 1], [3, 2, 0], [1], [2, 5], [4, 1, 0, 2])]
ENTRY = """

def entry(x, noting):
    world = World(noting)
    try:
        result = main(world, x)
    except (Exception, Abort) as error:
        if not noting:
            raise
        result = type(error).__name__
    return (result, world.log) if noting else x.sum() * 0 + result + 17 * world.count
"""


def load(path, source):
    path.write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")

    def each(symbolic):
        for seed in range(FIRST, FIRST + COUNT):
            source = programs.program(seed, symbolic=symbolic)
            module = load(folder / f"program_{symbolic}_{seed}.py", programs.PRELUDE + "\n\n" + source + ENTRY)
            yield f"seed {seed}:\n{source}", module

    return each


class ConstantsOnly(Recorder):
    def lift(self, tensor):
        return None


def interpreted(entry, noting):
    """What `entry` returns on the example, and its recording."""
    policy = Policy()

    def record():
        recorder = ConstantsOnly(policy)
        machine = Interpreter(recorder, World())
        with machine.running():
            result = machine.call(entry, [recorder.parameter(Value(Kind.TENSOR), EXAMPLE.clone()), noting], {})
            block = recorder.scopes[0].block
            block.results = [] if noting else [recorder.arg(result)]
        if recorder.findings:
            raise Refused
        return result, prune(block)

    return settled(policy, record)


def comparable(outcome):
    """Whether an unbound variable counts as local depends on the version of Python."""
    result, log = outcome
    return [str(item).replace("UnboundLocalError", "NameError") for item in (*log, result)]


def test_each_step_happens_as_in_cpython(entries):
    for description, module in entries(symbolic=False):
        expected = comparable(module.entry(EXAMPLE.clone(), True))
        assert comparable(interpreted(module.entry, True)[0]) == expected, description


def test_a_recording_gives_cpythons_result_on_other_inputs_or_raises(entries):
    served = 0
    for description, module in entries(symbolic=True):

        def eager(x, module=module):
            try:
                return module.entry(x.clone(), False).item()
            except (Exception, module.Abort):
                return "raises"

        if eager(EXAMPLE) == "raises":
            continue
        try:
            block = interpreted(module.entry, False)[1]
        except Refused:
            continue
        for x in OTHERS:
            try:
                (result,) = Evaluator().block(block, [x.clone()])
            except (GuardFailed, IndexError, ZeroDivisionError):
                assert x is not OTHERS[0], description
            else:
                assert result.item() == eager(x), f"for {x}, {description}"
                served += not torch.equal(x, EXAMPLE)
    assert served > COUNT
