"""Runs the units of a fused function in Python, so that their derived blocks are tested with no build."""

import torch
from support import assert_equal
from torch.utils._pytree import tree_leaves

from gradwright._capture.traces import Example
from gradwright._compile.regions.recording import new_knowledge, record
from gradwright._compile.regions.results import maker
from gradwright._ir.fuse.fuse import fuse
from gradwright._ir.graph import walk
from gradwright._ir.interpret import Evaluator
from gradwright._ir.units import Fused


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, backward, *reached):
        ctx.run = backward
        return output.clone()

    @staticmethod
    def backward(ctx, grad):
        return None, None, *ctx.run(grad)


class _Deriving(Evaluator):
    def _run(self, node):
        if not isinstance(node, Fused):
            return super()._run(node)
        unit, args = node.unit, self.read(node.args)
        flags = {index for index, arg in enumerate(args) if torch.is_tensor(arg) and arg.requires_grad}
        if flags != unit.tracked and not unit.is_inert:
            return super()._run(node)
        with torch.no_grad():
            results = Evaluator().block(unit.forward, [a.detach() if torch.is_tensor(a) else a for a in args])
        residuals = results[len(unit.derivatives) :]

        def attached(output, derivative):
            reached = [index for index, grad in enumerate(derivative.block.results) if grad is not None]

            def backward(grad):
                grads = Evaluator().block(derivative.block, [*residuals, grad])
                return [grads[index] for index in reached]

            return _Output.apply(output, backward, *(args[index] for index in reached))

        return [attached(out, each) if each else out for out, each in zip(results, unit.derivatives, strict=False)]


class Derived:
    """`function`, as fused on `example`."""

    def __init__(self, function, *example):
        trace = record(torch.nn.ModuleList(), Example(example, {}, function=function), new_knowledge()).trace
        self.members, self.result = trace.members, maker(trace.outputs, lambda value: False)
        fusion = fuse(trace.block, [*trace.input_examples, *trace.members])
        self.block, self.reasons = fusion.block, fusion.reasons
        self.units = [node.unit for node in walk(self.block) if isinstance(node, Fused)]
        self.operators = [node.name for node in walk(self.block) if hasattr(node, "op")]

    def __call__(self, *args):
        return self.result(_Deriving().block(self.block, [*args, *self.members]))


def gradients(call, args):
    """The outputs, whether each needs a gradient, and the gradients from each on its own. None stays None."""
    args = [a.detach().clone().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in args]
    sources = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
    with torch.random.fork_rng():
        outputs, found = [*tree_leaves(call(*args)), torch.rand(())], []
    generator = torch.Generator().manual_seed(1)
    for output in (output for output in outputs if output.requires_grad):
        seed = torch.randn(output.shape, generator=generator, dtype=output.dtype)
        found.append(torch.autograd.grad(output, sources, seed, retain_graph=True, allow_unused=True))
    return outputs, [output.requires_grad for output in outputs], found


def assert_like_eager(call, function, *args, **tolerance):
    assert_equal(gradients(call, args), gradients(function, args), **tolerance)
