"""ONNX files in stock ONNX Runtime, against eager PyTorch."""

import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

from gradwright._capture.traces import Example
from gradwright._formats.exported.forward import Target
from gradwright._formats.exported.program import quietly
from gradwright._formats.onnx import files
from gradwright._formats.onnx.marks import Marks
from gradwright._formats.onnx.model import build, export
from gradwright._formats.table import ONNX
from gradwright._ship.conversion.exported import Source
from gradwright._ship.ship import Options


def runner(source, options=None):
    """A function of tensors, with ONNX Runtime's default optimisations."""
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(source if isinstance(source, bytes) else str(source), options)

    def run(*tensors):
        feeds = {given.name: t.detach().numpy() for given, t in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feeds)]

    return run


def translated(model, example, vjp=False, inline=False):
    """The bytes of a file that has not been verified, so that a test sees the fault and not a refusal."""
    source = Source(model, [Example(example, {})], 1, Target(vjp=vjp), Options(vjp=vjp).purpose(ONNX), is_flat=True)
    marks = Marks(source.trace, general=not inline)
    exported = export(model, source.trace, source.examples[0], source.target, marks)
    with quietly():
        data = files.save(build(exported, marks.calls, frozenset(), inline))
    onnx.checker.check_model(data)
    return data


def eager(model, inputs, vjp=False):
    """What the file takes, and what it should return."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    outputs = tree_leaves(model(*(x.clone() for x in leaves)))
    if not vjp:
        return inputs, [output.detach() for output in outputs]
    floats, generator = [y for y in outputs if y.is_floating_point()], torch.Generator().manual_seed(1)
    cotangents = [torch.randn(y.shape, generator=generator).to(y) for y in floats]
    pairs = [(y, c) for y, c in zip(floats, cotangents, strict=True) if y.requires_grad]
    sources = [x for x in leaves if x.requires_grad]
    grads = torch.autograd.grad([y for y, _ in pairs], sources, [c for _, c in pairs], materialize_grads=True)
    return (*inputs, *cotangents), [x.detach() for x in (*outputs, *grads)]


def assert_like_eager(run, model, *inputs, vjp=False, **tolerance):
    given, expected = eager(model, inputs, vjp)
    actual = run(*given)
    assert len(actual) == len(expected)
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        limit = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3}.get(wanted.dtype, 0)
        limits = {"rtol": limit, "atol": limit} | (tolerance if limit else {})
        shapes = [list(x.shape) for x in inputs]
        torch.testing.assert_close(got, wanted, equal_nan=True, msg=f"result {number}, {shapes}: {{}}".format, **limits)


def named_nodes(path):
    return [node for node in onnx.load(path).graph.node if node.domain]


def attributes(node):
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
