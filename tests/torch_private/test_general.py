"""Each of these fails when the private API behind it changes."""

import pytest
import torch
from support import Spike, function, rand
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gradwright import _torch_private as private
from gradwright._torch_private import graphs, library

aten = torch.ops.aten


def test_schema():
    schema = private.schema(aten.add.out)
    assert (schema.name, schema.overload, schema.returns) == ("add", "out", ("Tensor",))
    alpha, out = schema.formals[2:]
    assert (alpha.type, alpha.keyword_only, alpha.default, alpha.written) == ("number", True, 1, False)
    assert out.is_out and out.written and private.schema(aten.view.default).formals[0].aliased
    types = [formal.type for formal in private.schema(aten.zeros.default).formals]
    assert types[1:4] == ["Optional[ScalarType]", "Optional[Layout]", "Optional[Device]"]
    assert private.schema(aten.conv2d.default).formals[3].length == 2
    assert private.schema(aten.max.dim).return_names == ("values", "indices")


def test_operators():
    assert aten.add.Scalar in private.overloads("add") and aten.add.int not in private.overloads("add")
    assert private.overloads("no_such_operator") == ()
    assert private.operator_name(aten.add) == private.operator_name(aten.add.Tensor) == "aten::add"
    assert private.is_composite(aten.dropout.default) and not private.is_composite(aten.add.Tensor)
    assert private.direct_call(aten.neg.default)(torch.ones(())).item() == -1
    assert int(torch.compiled_with_cxx11_abi()) == private.CXX11_ABI


def test_torchs_c_functions():
    functions = [torch.add, nn.functional.linear, torch.linalg.norm, torch.special.erf, torch.fft.fft]
    assert all(map(private.is_torch_builtin, functions)) and not private.is_torch_builtin(len)
    assert private.is_tensor_method(torch.Tensor.add) and not private.is_tensor_method(torch.add)


def test_context():
    x, seen = torch.ones(1), []
    arguments = [(), (x,), ()]
    assert not any(query(*args) for query, args in zip(private.CONTEXT_QUERIES, arguments, strict=True))
    with torch.device("cpu"):
        assert private.function_mode_active()
    torch.vmap(lambda t: seen.append(private.transforms_active()) or t)(x)
    assert seen == [True] and not private.function_mode_active()
    for assertion in private.ASSERTIONS:
        with pytest.raises((AssertionError, RuntimeError, TypeError)):
            assertion(False, "message")


def test_versions_and_tensor_hooks():
    x = torch.ones(1).add_(1)
    assert private.version(x) == 1
    private.set_version(x, 7)
    assert private.version(x) == 7
    x.requires_grad_().register_hook(print)
    x.register_post_accumulate_grad_hook(repr)
    assert private.tensor_hooks(x) == [print, repr]


def test_modules():
    module = nn.Linear(1, 1)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    module.register_full_backward_hook(print)
    module.register_full_backward_pre_hook(len)
    module.register_forward_pre_hook(repr, with_kwargs=True)
    with nn.modules.module.register_module_forward_hook(str):
        parts = private.module_parts(module)
    assert (list(parts.parameters), list(parts.buffers), parts.non_persistent) == (
        ["weight", "bias"],
        ["scratch"],
        {"scratch"},
    )
    assert (parts.backward_hooks, parts.pre_hooks, parts.post_hooks) == ([print, len], [(repr, True)], [(str, False)])
    assert [len(getattr(module, table)) for table in private.HOOK_TABLES] == [1, 0, 1, 1]
    copy = private.copy_module(module, nn.Linear, {"child": nn.ReLU()})
    assert copy.weight is module.weight and len(list(copy.children())) == 1 and not list(module.children())
    empty = nn.Module()
    private.fill_module(empty, {"a": module.weight}, {"b": module.scratch}, {"c": module})
    assert list(empty.state_dict()) == ["a", "b", "c.weight", "c.bias"]


def test_functions():
    class Modern(torch.autograd.Function):
        setup_context = staticmethod(print)

    assert private.defines_setup_context(Modern) and not private.defines_setup_context(Spike)
    wrapped = torch.autograd.function.once_differentiable(Spike.backward)
    assert private.is_once_differentiable(wrapped) and not private.is_once_differentiable(Spike.backward)
    alias = Spike.apply
    with private.intercept_apply(lambda real, cls, args, kwargs: (cls, real(*args))):
        assert Spike.apply(rand(1))[0] is Spike and private.function_of(Spike.apply) is Spike
        assert (alias(rand(1))[0] is Spike) == private.INTERCEPTS_ALIASES
    assert private.function_of(alias) is Spike and private.function_of(Spike.forward) is None
    assert function(lambda ctx: torch.tensor(private.inside_forward())).apply() and not private.inside_forward()
    assert torch.is_tensor(alias(rand(1)))


def test_routes():
    class Own(Spike):
        apply = classmethod(lambda cls, x: None)

    before, routed = dict(vars(torch.autograd.Function)), private.RoutedApply(Spike)
    assert routed == vars(torch._C._FunctionBase)["apply"].__get__(None, Spike) and private.function_of(routed) is Spike
    assert private.stock_apply(Own)(torch.ones(())).item() == 1 and private.function_of(Own.apply) is None
    with private.intercept_apply(lambda real, cls, args, kwargs: cls):
        assert routed(rand(1)) is Spike and private.is_intercepting()
        with private.intercept_apply(None):
            assert torch.is_tensor(Spike.apply(rand(1))) and not private.is_intercepting()
    assert torch.is_tensor(routed(rand(1))) and dict(vars(torch.autograd.Function)) == before


@pytest.mark.parametrize(
    ("query", "context"),
    [
        (private.autocast_active, lambda: torch.autocast("cpu")),
        (private.forward_mode_active, torch.autograd.forward_ad.dual_level),
        (private.is_observed, lambda: torch.device("cpu")),
        (private.is_observed, lambda: FlopCounterMode(display=False)),
        (private.pack_hook, torch.autograd.graph.save_on_cpu),
    ],
)
def test_modes(query, context):
    with context():
        assert query()
    assert not query()


def test_checkpoints():
    seen = []

    def body(x):
        private.wrap_recomputation(private.pack_hook(), lambda call: lambda *args: seen.append("again") or call(*args))
        return x.sin()

    checkpoint(body, rand(), use_reentrant=False).backward()
    assert seen == ["again"]
    with private.intercept_apply(lambda real, cls, args, kwargs: (private.is_reentrant_checkpoint(cls), args[0])):
        assert checkpoint(body, rand(), use_reentrant=True) == (True, body)


def detached(x):
    return x.detach()


def test_torchscript():
    scripted = torch.jit.script(detached)
    assert private.python_original(scripted) is detached
    loaded, found = private.load_with_graphs(scripted.save_to_buffer())
    (graph,) = found.values()
    private.fence_operators(graph)
    private.follow_operator(graph, "aten::detach", "prim::data")
    assert "ops.prim.data(torch.detach(x))" in loaded.code and "is_grad_enabled" in loaded.code
    assert len(private.load_with_graphs(torch.jit.script(nn.ReLU()).save_to_buffer())[1]) == 2
    assert private.is_exported(torch.jit.export(lambda self: None)) and not private.is_exported(detached)


def test_script_modules():
    original = torch.nn.Linear(2, 3)
    scripted = torch.jit.script(original)
    assert (private.python_class(scripted), private.python_class(original)) == (torch.nn.Linear, None)
    assert private.python_class(torch.jit.trace(original, torch.ones(2))) is None
    attributes = private.script_attributes(scripted)
    assert attributes["weight"] is original.weight and attributes["training"]
    assert private.script_attributes(original) == {}


def test_autocast_objects():
    assert [private.is_enabled(torch.autocast("cpu", enabled=flag)) for flag in (True, False)] == [True, False]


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

    loaded, found = private.load_with_graphs(torch.jit.script(scaled).save_to_buffer())
    (graph,) = found.values()
    nodes = {node.kind(): node for node in graphs.nodes_of(graph)}
    assert graphs.constant_list(next(nodes["aten::tensor"].inputs())) == [[1.0, 2.0]]
    node = nodes["prim::abs"]
    graphs.insert_after(graph, node)
    graphs.replace_node(node, [graphs.inline(graph, torch.jit.script(halved).graph, list(node.inputs()))])
    graphs.insert_at_end(graph)
    assert loaded(torch.ones(1), -4.0).tolist() == [[-2, -4]]
