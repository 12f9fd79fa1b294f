"""The private APIs through which regions take a module's calls, and tell who else is compiling."""

import copy

import torch
from torch import nn

from gradwright._torch_private import library, modes, modules


def test_a_route_takes_the_calls_and_is_not_copied():
    module, x = nn.Identity(), torch.ones(1)
    module.register_forward_hook(lambda module, args, output: output + 1)
    modules.set_call_route(module, route := lambda x: "routed")
    assert module(x) == "routed" and modules.call_route(module) is route
    assert modules.call_plainly(module, x) == copy.deepcopy(module)(x) == 2
    modules.set_call_route(module, None)
    assert module(x) == 2 and modules.call_route(module) is None


def test_what_torch_compile_has_made_is_recognised():
    module = nn.Identity()
    assert modules.is_torch_compiled(torch.compile(module, backend="eager")) and not modules.is_torch_compiled(module)
    module.compile(backend="eager")
    assert library.is_compiled_by_dynamo(modules.call_route(module))
    assert library.is_compiled_by_dynamo(torch.compile(lambda x: x, backend="eager"))
    assert not library.is_compiled_by_dynamo(torch.compiler.disable(lambda x: x))


def test_there_is_a_tracing_state_only_in_a_trace():
    seen = [modes.tracing_state()]
    torch.jit.trace(lambda x: (seen.append(modes.tracing_state()), x + 1)[1], torch.ones(1), check_trace=False)
    assert [bool(state) for state in seen] == [False, True]
