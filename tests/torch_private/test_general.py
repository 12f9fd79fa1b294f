"""Each of these fails when the private API behind it changes."""

import pytest
import torch
from support import Spike, function, rand
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gradwright._torch_private import graphs, library
from gradwright._torch_private import operators as private_operators
from gradwright._torch_private.apply import (
    INTERCEPTS_ALIASES,
    RoutedApply,
    function_of,
    intercept_apply,
    is_intercepting,
    stock_apply,
)
from gradwright._torch_private.functions import (
    defines_setup_context,
    is_once_differentiable,
    set_version,
    tensor_hooks,
    version,
)
from gradwright._torch_private.graphs import (
    fence_operators,
    follow_operator,
    is_exported,
    load_with_graphs,
    python_original,
)
from gradwright._torch_private.modes import (
    CONTEXT_QUERIES,
    autocast_active,
    forward_mode_active,
    function_mode_active,
    inside_forward,
    is_enabled,
    is_observed,
    is_reentrant_checkpoint,
    pack_hook,
    transforms_active,
    wrap_recomputation,
)
from gradwright._torch_private.modules import (
    HOOK_TABLES,
    copy_module,
    fill_module,
    module_parts,
    python_class,
    script_attributes,
)
from gradwright._torch_private.operators import (
    ASSERTIONS,
    CXX11_ABI,
    direct_call,
    is_composite,
    is_tensor_method,
    is_torch_builtin,
    operator_name,
    overloads,
)

aten = torch.ops.aten


def test_schema():
    schema = private_operators.schema(aten.add.out)
    assert (schema.name, schema.overload, schema.returns) == ("add", "out", ("Tensor",))
    alpha, out = schema.formals[2:]
    assert (alpha.type, alpha.keyword_only, alpha.default, alpha.written) == ("number", True, 1, False)
    assert out.is_out and out.written and private_operators.schema(aten.view.default).formals[0].aliased
    types = [formal.type for formal in private_operators.schema(aten.zeros.default).formals]
    assert types[1:4] == ["Optional[ScalarType]", "Optional[Layout]", "Optional[Device]"]
    assert private_operators.schema(aten.conv2d.default).formals[3].length == 2
    assert private_operators.schema(aten.max.dim).return_names == ("values", "indices")


def test_operators():
    assert aten.add.Scalar in overloads("add") and aten.add.int not in overloads("add")
    assert overloads("no_such_operator") == ()
    assert operator_name(aten.add) == operator_name(aten.add.Tensor) == "aten::add"
    assert is_composite(aten.dropout.default) and not is_composite(aten.add.Tensor)
    assert direct_call(aten.neg.default)(torch.ones(())).item() == -1
    assert int(torch.compiled_with_cxx11_abi()) == CXX11_ABI


def test_torchs_c_functions():
    functions = [torch.add, nn.functional.linear, torch.linalg.norm, torch.special.erf, torch.fft.fft]
    assert all(map(is_torch_builtin, functions)) and not is_torch_builtin(len)
    assert is_tensor_method(torch.Tensor.add) and not is_tensor_method(torch.add)


def test_context():
    x, seen = torch.ones(1), []
    arguments = [(), (x,), ()]
    assert not any(query(*args) for query, args in zip(CONTEXT_QUERIES, arguments, strict=True))
    with torch.device("cpu"):
        assert function_mode_active()
    torch.vmap(lambda t: seen.append(transforms_active()) or t)(x)
    assert seen == [True] and not function_mode_active()
    for assertion in ASSERTIONS:
        with pytest.raises((AssertionError, RuntimeError, TypeError)):
            assertion(False, "message")


def test_versions_and_tensor_hooks():
    x = torch.ones(1).add_(1)
    assert version(x) == 1
    set_version(x, 7)
    assert version(x) == 7
    x.requires_grad_().register_hook(print)
    x.register_post_accumulate_grad_hook(repr)
    assert tensor_hooks(x) == ([print], [repr])


def test_modules():
    module = nn.Linear(1, 1)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    module.register_full_backward_hook(print)
    module.register_full_backward_pre_hook(len)
    module.register_forward_pre_hook(repr, with_kwargs=True)
    with nn.modules.module.register_module_forward_hook(str):
        parts = module_parts(module)
    assert (list(parts.parameters), list(parts.buffers), parts.non_persistent) == (
        ["weight", "bias"],
        ["scratch"],
        {"scratch"},
    )
    assert (parts.backward_hooks, parts.pre_hooks, parts.post_hooks) == ([print, len], [(repr, True)], [(str, False)])
    assert [len(getattr(module, table)) for table in HOOK_TABLES] == [1, 0, 1, 1]
    copy = copy_module(module, nn.Linear, {"child": nn.ReLU()})
    assert copy.weight is module.weight and len(list(copy.children())) == 1 and not list(module.children())
    empty = nn.Module()
    fill_module(empty, {"a": module.weight}, {"b": module.scratch}, {"c": module})
    assert list(empty.state_dict()) == ["a", "b", "c.weight", "c.bias"]


def test_functions():
    class Modern(torch.autograd.Function):
        setup_context = staticmethod(print)

    assert defines_setup_context(Modern) and not defines_setup_context(Spike)
    wrapped = torch.autograd.function.once_differentiable(Spike.backward)
    assert is_once_differentiable(wrapped) and not is_once_differentiable(Spike.backward)
    alias = Spike.apply
    with intercept_apply(lambda real, cls, args, kwargs: (cls, real(*args))):
        assert Spike.apply(rand(1))[0] is Spike and function_of(Spike.apply) is Spike
        assert (alias(rand(1))[0] is Spike) == INTERCEPTS_ALIASES
    assert function_of(alias) is Spike and function_of(Spike.forward) is None
    assert function(lambda ctx: torch.tensor(inside_forward())).apply() and not inside_forward()
    assert torch.is_tensor(alias(rand(1)))


def test_routes():
    class Own(Spike):
        apply = classmethod(lambda cls, x: None)

    before, routed = dict(vars(torch.autograd.Function)), RoutedApply(Spike)
    assert routed == vars(torch._C._FunctionBase)["apply"].__get__(None, Spike) and function_of(routed) is Spike
    assert stock_apply(Own)(torch.ones(())).item() == 1 and function_of(Own.apply) is None
    with intercept_apply(lambda real, cls, args, kwargs: cls):
        assert routed(rand(1)) is Spike and is_intercepting()
        with intercept_apply(None):
            assert torch.is_tensor(Spike.apply(rand(1))) and not is_intercepting()
    assert torch.is_tensor(routed(rand(1))) and dict(vars(torch.autograd.Function)) == before


@pytest.mark.parametrize(
    ("query", "context"),
    [
        (autocast_active, lambda: torch.autocast("cpu")),
        (forward_mode_active, torch.autograd.forward_ad.dual_level),
        (is_observed, lambda: torch.device("cpu")),
        (is_observed, lambda: FlopCounterMode(display=False)),
        (pack_hook, torch.autograd.graph.save_on_cpu),
    ],
)
def test_modes(query, context):
    with context():
        assert query()
    assert not query()


def test_checkpoints():
    seen = []

    def body(x):
        wrap_recomputation(pack_hook(), lambda call: lambda *args: seen.append("again") or call(*args))
        return x.sin()

    checkpoint(body, rand(), use_reentrant=False).backward()
    assert seen == ["again"]
    with intercept_apply(lambda real, cls, args, kwargs: (is_reentrant_checkpoint(cls), args[0])):
        assert checkpoint(body, rand(), use_reentrant=True) == (True, body)


def detached(x):
    return x.detach()


def test_torchscript():
    scripted = torch.jit.script(detached)
    assert python_original(scripted) is detached
    loaded, found = load_with_graphs(scripted.save_to_buffer())
    (graph,) = found.values()
    fence_operators(graph)
    follow_operator(graph, "aten::detach", "prim::data")
    assert "ops.prim.data(torch.detach(x))" in loaded.code and "is_grad_enabled" in loaded.code
    assert len(load_with_graphs(torch.jit.script(nn.ReLU()).save_to_buffer())[1]) == 2
    assert is_exported(torch.jit.export(lambda self: None)) and not is_exported(detached)


def test_script_modules():
    original = torch.nn.Linear(2, 3)
    scripted = torch.jit.script(original)
    assert (python_class(scripted), python_class(original)) == (torch.nn.Linear, None)
    assert python_class(torch.jit.trace(original, torch.ones(2))) is None
    attributes = script_attributes(scripted)
    assert attributes["weight"] is original.weight and attributes["training"]
    assert script_attributes(original) == {}


def test_autocast_objects():
    assert [is_enabled(torch.autocast("cpu", enabled=flag)) for flag in (True, False)] == [True, False]


def test_operators_with_python_kernels():
    x = torch.ones(1, requires_grad=True)
    with library.below_autograd():
        assert not x.sin().requires_grad
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
        with library.outside_tracing():
            real = torch.ones(1)
    assert library.is_traced([x, fake]) and not library.is_traced([x, real])


def test_a_graph_can_be_edited():
    def halved(number: float) -> float:
        return number / 2

    def scaled(x: torch.Tensor, gain: float):
        return x * abs(gain) * torch.tensor([[1.0, 2.0]])

    loaded, found = load_with_graphs(torch.jit.script(scaled).save_to_buffer())
    (graph,) = found.values()
    nodes = {node.kind(): node for node in graphs.nodes_of(graph)}
    assert graphs.constant_list(next(nodes["aten::tensor"].inputs())) == [[1.0, 2.0]]
    node = nodes["prim::abs"]
    graphs.insert_after(graph, node)
    graphs.replace_node(node, [graphs.inline(graph, torch.jit.script(halved).graph, list(node.inputs()))])
    graphs.insert_at_end(graph)
    assert loaded(torch.ones(1), -4.0).tolist() == [[-2, -4]]
