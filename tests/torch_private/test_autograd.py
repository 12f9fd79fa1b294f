"""Each of these fails when the private API behind it changes."""

import contextlib
import importlib
from unittest import mock

import pytest
import torch
from support import Spike, function, rand
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from gradwright._doctor.probes.operations import Operations
from gradwright._torch_private import autograd as private
from gradwright._torch_private.functions import next_node_number


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


def test_every_backward_goes_through_the_engine_call():
    x = rand(2)
    with mock.patch.object(*private.ENGINE_CALL, wraps=getattr(*private.ENGINE_CALL)) as engine:
        x.sum().backward(retain_graph=True)
        torch.autograd.grad(x.sum(), x, create_graph=True, retain_graph=False)
    seen = [(*call.args[2:4], call.kwargs["accumulate_grad"]) for call in engine.call_args_list]
    assert seen == [(True, False, True), (False, True, False)]


@pytest.mark.filterwarnings("ignore:Error detected", "ignore:Anomaly")
def test_a_node_keeps_its_stack_and_iterates_it_when_it_fails():
    class Stack(list):
        def __iter__(self):
            read.append(self)
            return super().__iter__()

    def failure():
        with pytest.raises(RuntimeError) as caught:
            rand(2).exp().mul_(2).sum().backward()
        return str(caught.value)

    read, stack = [], Stack()
    with mock.patch.object(*private.STACK_FORMATTER, lambda: stack), torch.autograd.detect_anomaly(check_nan=False):
        assert private.stack_of(rand(2).exp().grad_fn) is stack
        assert failure().endswith(private.ANOMALY_HINT)
    assert read[0] is stack
    assert failure().endswith(private.PLAIN_HINT)


def test_compiled_code_announces_itself():
    module, name = importlib.import_module(private.COMPILED_ENTRY[0]), private.COMPILED_ENTRY[1]
    with mock.patch.object(module, name, wraps=getattr(module, name)) as entry:
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert entry.call_args_list[0].args[0] is not None


def test_nodes():
    x, number = rand(2), next_node_number()
    node = x.exp().grad_fn
    leaf = node.next_functions[0][0]
    assert private.sequence_number(node) == number < private.sequence_number(leaf)
    assert (private.is_leaf_node(leaf), private.is_leaf_node(node)) == (True, False)
    assert (private.function_class(Spike.apply(x).grad_fn), private.function_class(node)) == (Spike, None)
    assert private.saved_setting((x**3).grad_fn, "exponent") == 3
    assert private.saved_setting((x**x).grad_fn, "exponent") is None


def test_asking_for_a_views_node_makes_none():
    base = rand(4) * 2
    view = base[:2]
    assert private.node_of(view) is view.grad_fn
    base.add_(1)
    number = next_node_number()
    assert private.node_of(view) is base.grad_fn
    assert next_node_number() == number


def test_saved_tensors_are_read_unchecked():
    y = rand(2).exp()
    (saved,) = private.saved_by(y.grad_fn)
    assert (saved.name, private.is_overwritten(y.grad_fn, saved)) == ("result", False)
    y.detach().add_(1)
    assert private.is_overwritten(y.grad_fn, saved) and torch.equal(private.saved_by(y.grad_fn)[0].tensor, y)
    for z in (rand(2).exp(), Spike.apply(rand(2))):
        assert len(private.saved_by(z.grad_fn)) == 1
        z.sum().backward()
        assert private.saved_by(z.grad_fn) == []
    with torch.autograd.graph.save_on_cpu():
        packed = rand(2).exp()
    assert private.saved_by(packed.grad_fn) == []


def test_contexts():
    seen, x = [], rand(2)

    def look(value):
        seen.append((private.is_recording(), private.in_backward()))
        return value * 2

    x.register_hook(look)
    look(x).sum().backward()
    torch.func.vmap(look)(torch.ones(2))
    with FlopCounterMode(display=False):
        look(x)
    assert seen == [(False, False), (False, True), (True, False), (True, False)]


def test_function_modes():
    mode = Counting()
    private.set_function_modes([mode])
    with contextlib.ExitStack() as stack:
        stack.callback(private.set_function_modes, [])
        with private.without_torch_function():
            torch.ones(1)
        torch.ones(1)
        assert (private.function_modes(), mode.calls, private.default_device_mode()) == ([mode], 1, None)
        torch.set_default_device("cpu")
        stack.callback(torch.set_default_device, None)
        assert private.function_modes() == [private.default_device_mode(), mode]


def test_a_stand_in_scripts_as_the_built_in():
    def has(values):
        raise NotImplementedError

    def ask(x):
        return has((x,))

    undo = private.script_as(has, torch.overrides.has_torch_function)
    assert torch.jit.script(ask)(torch.ones(1)) is False
    undo()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_small_helpers():
    assert [norm.item() for norm in private.norms([torch.tensor([3.0, 4.0]), torch.zeros(1)])] == [5, 0]
    twice = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,), check_invariants=True)
    assert private.sparse_values(twice).tolist() == [1, 2]
    layer = torch.nn.Identity()
    handle = layer.register_forward_hook(print)
    assert private.hook_table(handle) == {handle.id: print}


def test_the_profiler_can_be_paused():
    with torch.autograd.profiler.profile() as profile:
        private.pause_profiler(True)
        torch.ones(1).sin()
        private.pause_profiler(False)
        torch.ones(1).cos()
    assert {"aten::sin", "aten::cos"} & {event.name for event in profile.function_events} == {"aten::cos"}


def test_the_doctors_mode_stays_off_the_stack_while_dynamo_compiles():
    mode, seen = Operations(None, contextlib.nullcontext), []

    def backend(graph, inputs):
        mode.switch(True)
        seen.append((private.in_compiler(), private.function_modes()))
        mode.switch(False)
        return graph

    assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)) == 2
    assert seen == [(True, [])] and not private.in_compiler()


def test_a_ctx_can_be_read_after_its_output_is_gone():
    ctx = function(lambda ctx, x: x * 2).apply(rand(2)).grad_fn
    with private.dead_nodes_readable():
        assert ctx.name() == "CustomBackward" and not private.stack_of(ctx)
    assert "metadata" not in vars(torch.autograd.function.BackwardCFunction)
