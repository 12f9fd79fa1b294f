"""From a model to ONNX."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..._capture.purpose import Purpose
from ..._capture.traces import Example
from ..._findings import codes
from ..._findings.errors import Unsupported, summary
from ..._findings.finding import Finding, Location, method_at
from ..._formats.exported.explicit_state import unwrapped
from ..._formats.exported.forward import Target
from ..._formats.exported.interface import assumed_inputs
from ..._formats.exported.program import quietly
from ..._formats.onnx import symbolic
from ..._formats.onnx.graph import Lacking
from ..._formats.onnx.marks import Marks
from ..._formats.onnx.model import Model, build, export
from ..._formats.onnx.operators import Random
from ..._formats.onnx.plugins import InPieces, plugins_of, with_plugins_in_graph
from ..._ir.effects import is_random
from ..._ir.graph import Aten, Block, Call, Node, walk
from ..._objects.state import preserved
from ..._report.progress import report
from .attempts import Attempts, Candidate
from .exported import Source

_OTHER_FORMATS = "Write it with other operators, or ship to .pt2 or .pt."
_UNVERIFIED = (
    "the engine has a plug-in for {}. That node was NOT verified: the rest of the graph was, in this process, with {}"
    " itself in its place"
)


def _operators(nodes: Sequence[Node]) -> Iterator[Aten]:
    """In forward, and then in the Functions that it calls."""
    every = list(walk(Block(nodes=list(nodes))))
    yield from (node for node in every if isinstance(node, Aten))
    for program in [program for node in every if isinstance(node, Call) for program in node.programs]:
        yield from _operators([*program.forward.nodes, *program.backward.nodes])


def _line_of(source: Source, lack: Lacking) -> Location:
    """The exported graph has no lines, and its operators may be parts or derivatives of the user's."""

    def words(name: str) -> set[str]:
        return set(re.findall(r"[a-z]+", name)) - {"backward", "native", "linalg", "special", "ex", "d"}

    def likeness(node: Aten) -> float:
        shared = len(words(node.name) & words(lack.operator)) / max(len(words(node.name) | words(lack.operator)), 1)
        return shared + 2 * is_random(node) if isinstance(lack, Random) else shared

    nodes = _operators(lack.inside.nodes if lack.inside else source.trace.block.nodes)
    best = max(nodes, key=likeness, default=None)
    if best is not None and likeness(best):
        return best.location
    return lack.inside.location if lack.inside else method_at(unwrapped(source.model)[0])


def _refusal(source: Source, lack: Lacking, besides: str = "") -> Unsupported:
    advice = "Pass the random numbers as an input, call eval() to switch dropout off, or ship to .pt2 or .pt."
    message = f"an ONNX file can't hold this: {lack}{besides}"
    return Unsupported(
        codes.CONSTRUCT(message, _line_of(source, lack), help=advice if isinstance(lack, Random) else _OTHER_FORMATS)
    )


def _unstorable(source: Source, reason: str) -> Finding:
    message = f"stock ONNX Runtime can't load the converted model: {reason}"
    advice = f"It has the most operators for float32. Otherwise: {_OTHER_FORMATS}"
    return codes.CONSTRUCT(message, method_at(unwrapped(source.model)[0]), help=advice)


def _notes(model: Model) -> Iterator[str]:
    """What some engines won't take."""
    if names := [function.name for function in model.proto.functions]:
        yield (
            f"it has named nodes ({', '.join(names)}). For an engine that can't open those, such as OpenVINO, ship with"
            " inline=True (--inline)"
        )
    if model.adds_float64:
        yield (
            "it computes in float64, which TensorRT and most accelerators lack. Either the model asks for that, or"
            " float32 can't stand in for a Python float: compute that number as a tensor, or with integers"
        )


class _Export:
    """One export, which may be translated several times: without and with each Function's own `symbolic`."""

    def __init__(self, source: Source, example: Example, general: bool, inline: bool) -> None:
        self.source, self.marks, self.inline = source, Marks(source.trace, general), inline
        self.exported = export(source.model, source.trace, example, source.target, self.marks)
        self.inputs = assumed_inputs(self.exported.program)

    def _translated(self, own_bodies: frozenset[Any]) -> Model:
        """Raises `Lacking`."""
        report("Translating to ONNX")
        try:
            with quietly(), preserved() if own_bodies else contextlib.nullcontext():
                model = build(self.exported, self.marks.calls, own_bodies, self.inline)
                symbolic.check(model.served)
        except Lacking:
            raise
        except Exception as error:
            raise Lacking(f"its translation fails ({summary(error)})") from error
        return model

    def _with_best_bodies(self) -> Model:
        """No trials can show that a `symbolic` equals forward, so it stands in only for one that ONNX can't hold."""
        lacks: dict[Any, Lacking] = {}
        while True:
            try:
                return self._translated(frozenset(lacks))
            except Lacking as lack:
                function = lack.inside.function if lack.inside else None
                if function not in lacks and hasattr(function, "symbolic"):
                    lacks[function] = lack
                elif lacks and (function is None or function in lacks):
                    first = lacks.get(function) or list(lacks.values())[-1]
                    besides = f", and the Function's `symbolic` can't stand in: {lack}"
                    raise _refusal(self.source, first, besides) from lack
                else:
                    raise _refusal(self.source, lack) from lack

    def candidate(self) -> Candidate:
        model, exported = self._with_best_bodies(), self.exported
        for call in self.marks.calls:
            notes = []
            for served in (served for served in model.served if served.named is call):
                notes.append("the node's body is its own `symbolic`, since ONNX can't hold forward")
                notes += [_UNVERIFIED.format(name, call.name) for name in plugins_of(served)]
            has_floats = any(type(value) is float for value in call.attributes.values())
            if has_floats and not self.marks.general and not self.inline:
                notes.append(f"the body of {call.name} has its floats as constants, and doesn't read those attributes")
            exported.notes.assumptions.update(dict.fromkeys((call.call, note) for note in notes))
        # Translation may have assumed more of the sizes.
        shapes = [text for text in assumed_inputs(exported.program) if text.startswith("`")]
        others = [text for text in exported.assumptions if text not in self.inputs]
        exported = replace(
            exported,
            assumptions=[*shapes, *model.conditions, *others, *exported.notes.of(None)],
            inputs=[value.name for value in model.proto.graph.input],
            outputs=[value.name for value in model.proto.graph.output],
        )
        candidate = self.source.candidate(model, exported, {}, functools.partial(_unstorable, self.source))
        if any(map(plugins_of, model.served)):
            try:
                candidate.result, candidate.in_pieces = with_plugins_in_graph(model), InPieces(model)
            except Lacking as lack:
                raise _refusal(self.source, lack) from lack
        if self.inline:
            candidate.result = model.inlined(model.proto.functions)
        candidate.notes = list(_notes(candidate.result))
        return candidate


def to_onnx(
    model: Any, examples: list[Example], target: Target, purpose: Purpose, attempts: Attempts, inline: bool
) -> None:
    """Tries the most general sizes first, and nodes that read their floats before those that have them fixed.

    Every back end gives the same file: ONNX has no autograd, so stock operators carry any backward.
    """
    source = Source(model, examples, 1, target, purpose, is_flat=True)
    nodes = list(walk(source.trace.block))
    has_floats = any(node.region and node.region.parameters for node in nodes) or any(
        type(arg) is float for use in source.trace.uses.values() for arg in use.examples
    )

    def candidate(example: Example, general: bool) -> Candidate:
        return _Export(source, example, general, inline).candidate()

    for example in source.sized_examples():
        for general in (False,) if inline else (True, False) if has_floats else (True,):
            way = "exported" if general or inline else "exported, with fixed floats"
            if attempts.succeeds(way, functools.partial(candidate, example, general)):
                return
