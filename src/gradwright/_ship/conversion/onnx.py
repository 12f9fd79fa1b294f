"""From a model to ONNX."""

import contextlib
import functools
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from ..._capture.model_recording import Example
from ..._findings import codes
from ..._findings.errors import Mismatch, Unsupported, summary
from ..._findings.finding import Location, method_at
from ..._formats.atomic import staged_write
from ..._formats.exported.explicit_state import unwrapped
from ..._formats.exported.interface import assumed_inputs
from ..._formats.exported.program import Target, quietly
from ..._formats.onnx import files, symbolic
from ..._formats.onnx.graph import Lacking
from ..._formats.onnx.marks import Marks
from ..._formats.onnx.model import Model, build, export
from ..._formats.onnx.operators import Random
from ..._formats.trial_runner import onnx_loader
from ..._ir.effects import is_random
from ..._ir.graph import Aten, Block, Call, Node, walk
from ..._objects.state import preserved
from ..._report.progress import report
from ..shipment import Verification
from .common import Conversion
from .exported import Source, first_that_works

_CANNOT = "an ONNX file can't hold this: "
_OTHER_FORMATS = "Write it with other operators, or ship to .pt2 or .pt."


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


def _refusal(source: Source, lack: Lacking) -> Unsupported:
    advice = "Pass the random numbers as an input, call eval() to switch dropout off, or ship to .pt2 or .pt."
    message = f"{_CANNOT}{lack}"
    return Unsupported(
        codes.CONSTRUCT(message, _line_of(source, lack), help=advice if isinstance(lack, Random) else _OTHER_FORMATS)
    )


def _verify(source: Source, model: Model) -> Verification:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        beside = files.weight_files(model, path)
        with staged_write(path, files.save(model, None, *beside), {}, beside):
            pass
        try:
            onnx.checker.check_model(path)
            load = onnx_loader(str(path))
        except Exception as error:
            reason = str(error).replace(str(path), "the file").strip().partition("\n")[0]
            message = f"stock ONNX Runtime can't load the converted model: {reason}"
            where = method_at(unwrapped(source.model)[0])
            advice = f"It has the most operators for float32. Otherwise: {_OTHER_FORMATS}"
            raise Unsupported(codes.CONSTRUCT(message, where, help=advice)) from error
        return source.oracle.verify_here(load)


class _Attempt:
    """One export, which may be translated several times: with and without each Function's own `symbolic`."""

    def __init__(self, source: Source, example: Example, general: bool) -> None:
        self.source, self.marks = source, Marks(source.trace, general)
        report("Exporting")
        self.exported = export(source.model, source.trace, example, source.target, self.marks)
        self.inputs = assumed_inputs(self.exported.program)

    def _translated(self, own_bodies: frozenset[Any]) -> tuple[Model, Verification]:
        report("Translating to ONNX")
        try:
            with quietly(), preserved() if own_bodies else contextlib.nullcontext():
                model = build(self.exported, self.marks.calls, own_bodies)
                symbolic.check(model.served)
        except Lacking as lack:
            raise _refusal(self.source, lack) from lack
        except Exception as error:
            raise _refusal(self.source, Lacking(f"its translation fails ({summary(error)})")) from error
        report("Comparing with eager")
        self.source.oracle.refusals = self.exported.notes.refusals
        return model, _verify(self.source, model)

    def _with_best_bodies(self) -> tuple[Model, Verification]:
        """No trials can show that a `symbolic` equals forward, so it stands in only for one that ONNX can't hold."""
        own: frozenset[Any] = frozenset()
        refusals: list[Unsupported] = []
        while True:
            try:
                return self._translated(own)
            except (Unsupported, Mismatch) as error:
                lack = error.__cause__
                function = lack.inside.function if isinstance(lack, Lacking) and lack.inside else None
                if isinstance(error, Unsupported) and function not in own and hasattr(function, "symbolic"):
                    own |= {function}
                    refusals.append(error)
                elif refusals and (function is None or function in own):
                    first, reason = refusals[-1].findings[0], error.findings[0].message.removeprefix(_CANNOT)
                    message = f"{first.message}, and the Function's `symbolic` can't stand in: {reason}"
                    raise Unsupported(replace(first, message=message)) from error
                else:
                    raise

    def conversion(self) -> Conversion:
        model, verified = self._with_best_bodies()
        exported = self.exported
        for call in self.marks.calls:
            notes = []
            if any(call is served.named for served in model.served):
                notes.append("the node's body is its own `symbolic`, since ONNX can't hold forward")
            if not self.marks.general and any(type(value) is float for value in call.attributes.values()):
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
        return self.source.conversion(model, exported, verified, {})


def to_onnx(model: Any, examples: list[Example], backend: str, target: Target) -> Conversion:
    """Every `backend` gives the same file: ONNX has no autograd, so stock operators carry any backward."""
    source = Source(model, examples, 1, target)
    nodes = list(walk(source.trace.block))
    has_floats = any(node.region and node.region.parameters for node in nodes) or any(
        type(arg) is float for use in source.trace.uses.values() for arg in use.examples
    )

    def convert(example: Example, general: bool) -> Conversion:
        return _Attempt(source, example, general).conversion()

    def attempts() -> Iterator[Callable[[], Conversion]]:
        for example in source.sized_examples():
            for general in (True, False) if has_floats else (True,):
                yield functools.partial(convert, example, general)

    return first_that_works(attempts())
