"""The `forward` that is exported for another engine, which takes and returns flat tensors and overwrites nothing."""

from dataclasses import replace
from typing import Any

import torch

from ..._findings import codes
from ..._findings.errors import Unsupported
from ..._objects.trees import tensors_in
from ..._torch_private import tracing as private
from ..exported.forward import Forward
from ..exported.members import state_refusal
from ..exported.replay.attempts import unexportable
from ..exported.replay.numbers import hold, is_symbolic
from ..loaded.layout import Layout
from .stateless import Writes


class EngineForward(Forward):
    """The engine checks ranks and dtypes itself, and has neither autograd nor state."""

    runs_in_torch = False

    def result(self, leaf: Any, value: Any) -> Any:
        return hold(value).tensor if is_symbolic(value) or type(value) in (int, float, bool) else value

    def returned(self, output: Any, inputs: list[Any], tensors: list[torch.Tensor]) -> Any:
        return tuple(tensors_in(output))

    def finish(self, program: torch.export.ExportedProgram, arguments: dict[str, Any], layout: Layout) -> Layout:
        notes, tensors = self.replayer.notes, tensors_in(self.examples)
        if notes.asks_identity and len(set(map(id, tensors))) < len(tensors):
            reason = "the model asks whether two inputs are one tensor, and an engine's inputs never are"
            raise unexportable(reason, self.where, "Ship a wrapper that takes that tensor once.")
        overwritten = self._take_out_writes(program)
        return replace(
            layout, overwritten=overwritten, asks_layout=notes.asks_layout, asks_identity=notes.asks_identity
        )

    def _take_out_writes(self, program: torch.export.ExportedProgram) -> list[list[int]]:
        """Returns the position of each overwritten input, with that of the output that replaces it.

        Raises if the caller, or a later call, would miss a write.
        """
        writes, members = Writes(program, len(self.stores)), self.members
        params = {node: param for (node, _), (param, _) in zip(writes.pairs, self.stores, strict=True)}
        if kept := [members.paths[params[node]] for node in writes.that_matter()]:
            raise state_refusal(members.model, kept, "this format has no state")
        inputs = [name for name, value in private.input_examples(program).items() if isinstance(value, torch.Tensor)]
        overwritten = []
        for node, value in writes.pairs:
            if node.name in inputs:
                if (output := writes.output_with(value)) is None:
                    message = f"this overwrites the input `{node.name}`, which an ONNX engine can't do"
                    advice = f"Return `{node.name}` too, or give the model `{node.name}.clone()` in a wrapper."
                    raise Unsupported(codes.SIDE_EFFECT(message, self.written_at[params[node]], help=advice))
                overwritten.append([inputs.index(node.name), output])
        writes.erase()
        return overwritten
