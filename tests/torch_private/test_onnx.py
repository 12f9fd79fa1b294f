"""The private APIs in `_torch_private/onnx.py` and `zero_sizes.py`. Each test fails when its API changes."""

import pytest
import sympy
import torch

from gradwright._formats.exported.program import quietly
from gradwright._torch_private import onnx as private
from gradwright._torch_private import zero_sizes
from gradwright._torch_private.tracing import any_size

aten = torch.ops.aten


def exported(function, x):
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    with quietly(), any_size():
        return torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])


def test_decisions_after_export_join_the_conditions_on_sizes():
    program = exported(lambda x: x * 2 if x.size(0) > 2 else x, torch.ones(4))
    fake = next(iter(program.graph.nodes)).meta["val"]
    with private.resumed(program):
        assert fake.sin().size(0) < 9 and fake.size(0) != 7
        with private.real_tensors():
            assert type(torch.ones(1)) is torch.Tensor
    symbol = private.formula(fake.size(0))
    assert private.size_guards(program) == [symbol > 2, symbol < 9]


def test_writes_are_removed():
    program = exported(lambda x: x.sin().add_(1), torch.ones(4))
    with quietly():
        assert aten.add.Tensor in [node.target for node in private.without_writes(program).graph.nodes]


def test_interception_and_decompositions():
    x, seen = torch.ones(2), []
    with private.Intercept(lambda op, args, kwargs: seen.append(op) or op(*args, **kwargs)):
        private.composition(aten.square.default)(x)
    assert seen == [aten.pow.Tensor_Scalar] and private.composition(aten.sin.default) is None
    assert private.decomposition(aten.hardswish.default)(x * 3).tolist() == [3, 3]
    assert private.decomposition(torch.ops.prims.neg.default)(x).tolist() == [-1, -1]
    assert private.storage_of(x[1:]) == private.storage_of(x) != private.storage_of(x + 1)


def test_the_table_of_torch_onnx():
    import onnx_ir as ir

    with quietly():
        function = private.stock_translation(aten.sin.default, 18)
    x = private.stock_value("x", ir.TensorType(ir.DataType.FLOAT), ir.Shape([2]), 18)
    result, (node,), functions = private.record_stock(function, [x], {}, 18)
    assert (node.op_type, node.outputs[0], functions) == ("Sin", result, [])


def test_only_autograd_passes_by_shortcuts():
    def model(x):
        private.pass_by_shortcuts()
        return x if x[x > 0].size(0) == 1 else -x

    with pytest.raises(Exception, match="data-dependent"):
        exported(model, torch.ones(4))


def test_sizes_at_zero():
    program = exported(lambda x: x * 2, torch.ones(4))
    size = next(iter(program.graph.nodes)).meta["val"].size(0)
    (symbol,) = zero_sizes.example_sizes(size)
    # While this is settled with no guard, `_tracing/empty.py` is needed.
    assert private.formula(size > 0) == sympy.true
    assert zero_sizes.example_sizes(size + 1) == {symbol: 4}
    assert [zero_sizes.value_at(number, {symbol: 0}) for number in (size, size - 1, size > 2)] == [0, -1, False]
    assert zero_sizes.is_never_zero(size + 1) and not zero_sizes.is_never_zero(size * 2)
