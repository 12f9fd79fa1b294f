"""Each fails when the private API behind one of `_torch_private.tracing` changes."""

import io

import pytest
import torch

from gradwright._formats.exported.program import quietly
from gradwright._torch_private import flags, tracing


def export(forward, *shape):
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: forward(x)})()
    with quietly(), tracing.any_size():
        sizes = dict.fromkeys(range(len(shape)), torch.export.Dim.AUTO)
        return torch.export.export(module, (torch.ones(shape),), dynamic_shapes=[sizes])


def test_assertions_raise():
    with pytest.raises(RuntimeError, match="our words"):
        tracing.assert_true(torch.tensor(False), "our words")
    with pytest.raises(RuntimeError, match="dtype mismatch"):
        tracing.assert_metadata(torch.ones(1), dtype=torch.int64)


def test_reducing_segments_has_one_derivative():
    nothing = torch.ones(0, requires_grad=True)
    zero = tracing.reduce_segments(nothing, "sum", offsets=torch.zeros(2, dtype=torch.int64), unsafe=True)
    (grad,) = torch.autograd.grad(zero.sum(), nothing, create_graph=True)
    assert zero.tolist() == [0]
    with pytest.raises(RuntimeError, match="_segment_reduce_backward"):
        grad.sum().backward()


def test_symbolic_sizes_and_their_conditions():
    def forward(x):
        rows, columns = x.shape
        assert (tracing.example_of(rows + 1), tracing.formula_of(rows).is_symbol) == (4, True)
        assert tracing.is_certain(rows >= 0) and not tracing.is_certain(rows >= 2)
        assert tracing.is_inequality(rows != 1) and not tracing.is_inequality(rows == 3)
        assert tracing.shares_memory(x[0], x) and not tracing.shares_memory(x + 1, x)
        with tracing.unguarded():
            assert columns > 4
        assert rows != 1
        tracing.require_size(rows >= 2)
        assert [str(condition) for condition in tracing.conditions_on(x.shape)] == [f"{rows} >= 2"]
        return x.new_ones(torch.sym_sum([rows, columns, 1]))

    program = export(forward, 3, 5)
    assert sorted(tracing.size_conditions(program)) == ["L['x'].size()[0] != 1", "L['x'].size()[0] >= 2"]
    tracing.tidy(program)
    assert tracing.size_conditions(program) == ["L['x'].size()[0] >= 2"]
    assert list(tracing.input_examples(program)) == ["x"]
    with quietly():
        torch.export.save(program, io.BytesIO())
        assert program.module()(torch.ones(7, 1)).shape == (9,)


def test_a_subgraph_sees_autograd_and_leaves_no_trace():
    def forward(x):
        def slope():
            with torch.enable_grad():
                leaf = x.detach().requires_grad_()
                return torch.autograd.grad(leaf.exp().sum(), leaf)[0]

        with tracing.unrecorded():
            x.cos()
        with tracing.quiet_no_grad():
            assert not torch.is_grad_enabled()
            return tracing.subgraph(slope, [x])(x)

    program = export(forward, 3)
    assert "cos" not in program.graph_module.code and "grad_enabled" not in program.graph_module.code
    torch.testing.assert_close(program.module()(torch.arange(4.0)), torch.arange(4.0).exp())


def test_branch_and_loop():
    def forward(x):
        (x,) = tracing.branch(x.sum() > 0, lambda x: (x + 1,), lambda x: (1 - x,), [x])
        return tracing.loop(lambda x: x.sum() < 20, lambda x: (x * 2,), [x], [])[0]

    assert export(forward, 3).module()(-torch.ones(2)).tolist() == [16, 16]


def test_portable_kernels_are_put_back():
    with tracing.portable_kernels():
        assert not torch.backends.mkldnn.enabled and not torch.backends.cuda.flash_sdp_enabled()
    assert torch.backends.mkldnn.enabled and torch.backends.cuda.flash_sdp_enabled()


def test_a_view_can_have_a_version_of_its_own():
    x = torch.ones(2, requires_grad=True)
    saved = torch.ones(2)
    y = x * saved
    tracing.with_own_version(saved).mul_(3)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [3, 3]


def saved_and_loaded(program):
    torch.export.save(program, buffer := io.BytesIO())
    return torch.export.load(io.BytesIO(buffer.getvalue())).module()


def test_a_program_keeps_added_conditions():
    program = export(lambda x: x * 2, 2, 3)
    ((name, _),) = tracing.named_leaves({"x": torch.ones(1)})
    tracing.add_input_conditions(program, [f"{name}.is_contiguous()"])
    loaded = saved_and_loaded(program)
    assert loaded(torch.ones(3, 2)).sum() == 12
    with pytest.raises(AssertionError, match="is_contiguous"):
        loaded(torch.ones(2, 3).t())


def test_a_program_can_ask_for_the_flags_of_autograd():
    program = export(lambda x: torch.stack([flags.requires_grad(x, False), flags.grad_enabled()]), 2)
    flags.spell_out(program.graph)
    loaded = saved_and_loaded(program)
    assert loaded(torch.ones(2, requires_grad=True)).tolist() == [True, True]
    with torch.no_grad():
        assert loaded(torch.ones(2)).tolist() == [False, False]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:3].reshape(-1) + 1,
        lambda x: x[-4:-1:2, 1:] * 2,
        lambda x: x.diagonal(1) * 2,
        lambda x: torch.nn.functional.avg_pool2d(x[None], 2),
    ],
    ids=["first three", "from the end", "diagonal", "pooling"],
)
def test_shapes_stay_formulas_on_every_release(function):
    program = export(function, 7, 9)
    tracing.tidy(program)
    for x in (torch.randn(8, 6), torch.randn(2, 5)):
        assert torch.equal(program.module()(x), function(x))
