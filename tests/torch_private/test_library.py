"""Each of these fails when the private API behind it changes."""

import torch

from gradwright._torch_private import library

CPU, OWN = torch.device("cpu"), torch.library.Library("gradwright_private", "FRAGMENT")


def doubled(x):
    return x * 2


OWN.define("composite(Tensor x) -> Tensor")
OWN.impl("composite", doubled, "CompositeImplicitAutograd")
OWN.define("on_cpu(Tensor x) -> Tensor")
OWN.impl("on_cpu", doubled, "CPU")


def tripled(x: torch.Tensor) -> torch.Tensor:
    return x * 3


def backward(ctx, grad):
    return grad


custom = torch.library.custom_op("gradwright_private::custom", tripled, mutates_args=())
custom.register_autograd(backward)
COMPOSITE, ON_CPU, CUSTOM = (
    getattr(torch.ops.gradwright_private, n).default for n in ("composite", "on_cpu", "custom")
)


def test_the_python_kernel_of_an_operator():
    x = torch.ones(1)
    assert library.python_kernel(COMPOSITE, [x], {}, CPU, with_autograd=True).__code__ is doubled.__code__
    assert library.python_kernel(CUSTOM, [x], {}, CPU, with_autograd=False) is tripled
    assert library.python_kernel(torch.ops.aten.neg.default, [x], {}, CPU, with_autograd=True) is None


def test_the_parts_of_a_custom_operator():
    assert (library.operator_of(custom), library.operator_of(tripled)) == (CUSTOM, None)
    assert (library.autograd_parts(CUSTOM), library.autograd_parts(COMPOSITE)) == ((None, backward), None)


def test_where_the_kernels_of_an_operator_are():
    assert [library.depends_on_device(op) for op in (COMPOSITE, ON_CPU)] == [False, True]
    assert [library.has_own_autograd(op, CPU) for op in (COMPOSITE, ON_CPU)] == [True, False]
    quantised = torch.ops.quantized.linear_dynamic.default
    assert [library.is_compiled(op) for op in (quantised, COMPOSITE, CUSTOM)] == [True, False, False]
    assert [library.is_torchs_own(op) for op in (quantised, COMPOSITE)] == [True, False]


def test_the_wrappers_of_the_compiler():
    assert library.without_dynamo(torch.compile(doubled)) is doubled
    assert library.without_dynamo(torch.compiler.disable(doubled)) is doubled
    assert library.without_dynamo(doubled) is doubled


def test_nothing_is_compiled_while_we_ship():
    graphs = []
    compiled = torch.compile(tripled, backend=lambda graph, _: graphs.append(graph) or graph)
    with library.never_compiling():
        assert compiled(torch.ones(1)).item() == 3
    assert not graphs


def test_the_questions_about_functorch():
    assert library.is_functorch_query(torch._C._functorch.is_batchedtensor) and not library.is_functorch_query(len)


def test_the_compilers_wrappers_of_module():
    torch.compile(doubled, backend="eager")(torch.ones(1))
    for method in (torch.nn.Module.__init__, torch.nn.Module.__setstate__):
        assert method.__module__ == "torch._dynamo.mutation_guard"
        assert library.without_dynamo(method).__module__ == "torch.nn.modules.module"
