"""The model's own tensors and state in an exported graph, which can keep state only by overwriting a buffer."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._capture.signature import Hole
from ..._capture.traces import OptionalOutput, Trace
from ..._findings import codes
from ..._findings.errors import Unsupported
from ..._findings.finding import method_at
from ..._ir.graph import Block, Kind, Value, used_in
from ..._ir.passes.dead_code import prune
from ..._objects.members import Path, attribute_of, tensors_of, whole_name
from ..._objects.trees import leaves
from ..._torch_private.tracing import is_certain
from .explicit_state import unwrapped
from .replay.numbers import DTYPES
from .shape_only import shapes_that_cannot_matter

_NUMBER_TYPES = {Kind.INT: int, Kind.FLOAT: float, Kind.BOOL: bool}


def state_refusal(model: Any, paths: list[Path], reason: str) -> Unsupported:
    names = list(dict.fromkeys(".".join((*path[:-1], whole_name(path[-1]))) for path in paths))
    message = f"the model keeps {', '.join(f'`{name}`' for name in names)} from call to call, and {reason}"
    advice = f"Pass state={names!r}, which turns such tensors into inputs and outputs. Or ship to .pt."
    return Unsupported(codes.SIDE_EFFECT(message, method_at(unwrapped(model)[0]), help=advice))


def _output_holes(template: Any) -> list[Hole]:
    found = [(leaf.tensor, leaf.present) if type(leaf) is OptionalOutput else leaf for leaf in leaves(template)]
    return [leaf for leaf in leaves(found) if type(leaf) is Hole]


class Members:
    """Paths here are those in the file."""

    def __init__(self, model: Any, trace: Trace) -> None:
        inner, depth = unwrapped(model)
        self.model, self.trace = model, trace
        params = trace.block.params[len(trace.input_examples) :]
        self.paths: dict[Value, Path] = {}
        self.starts: dict[Value, Any] = {}
        for index, (param, source) in enumerate(zip(params, trace.members, strict=True)):
            is_path = isinstance(source, tuple)
            self.paths[param] = source[depth:] if isinstance(source, tuple) else (f"_outside{index}",)
            self.starts[param] = functools.reduce(attribute_of, self.paths[param], inner) if is_path else source
        self.persistent = set(tensors_of(inner, persistent=True))
        by_path = {path: param for param, path in self.paths.items()}
        results = trace.block.results
        writes = {path[depth:]: template for path, template in trace.writes.items()}
        filled = {path[depth:]: flag for path, flag in trace.filled.items()}
        # An attribute that is put back as it was is no state.
        for path, template in list(writes.items()):
            restored = type(template) is Hole and results[template.index] is by_path.get(path)
            if restored or (template is None and filled.get(path) is False):
                del writes[path]
        stored = {template.index for template in trace.writes.values() if type(template) is Hole}
        stored -= {template.index for template in writes.values() if type(template) is Hole}
        block = prune(Block(params, trace.block.nodes, [r for i, r in enumerate(results) if i not in stored]))
        self.read = set(used_in(block))
        # The attributes that the model assigns to and that matter: what it assigns, by the parameter that reads it.
        self.assigned: dict[Value, Any] = {}
        unfit = []
        for path, template in writes.items():
            if path in filled or path in self.persistent or by_path.get(path) in self.read:
                if path in by_path and template is not None:
                    self.assigned[by_path[path]] = template
                else:
                    unfit.append(path)
        if unfit:
            raise state_refusal(model, unfit, "an exported graph can't have a tensor in some calls and not in others")
        # What is assigned but can't matter: its path, its new value, and the shapes which that must have.
        self.dropped: list[tuple[Path, Any, list[tuple[int | None, ...]]]] = []
        self._drop_what_cannot_matter()

    def _drop_what_cannot_matter(self) -> None:
        """Such an attribute keeps its first value, under a name that nobody will take for the state."""
        block, trace = self.trace.block, self.trace
        for param in [param for param in self.assigned if self.paths[param] not in self.persistent]:
            templates = [template for other, template in self.assigned.items() if other is not param]
            results = [block.results[hole.index] for hole in _output_holes([trace.outputs, templates])]
            shapes = shapes_that_cannot_matter(prune(Block(block.params, block.nodes, results)), param)
            if param.kind is Kind.TENSOR and shapes is not None:
                self.dropped.append((self.paths[param], self.assigned.pop(param), shapes))
                *owner, name = self.paths[param]
                self.paths[param] = (*owner, f"_first_{name}")

    def wrongly_dropped(self, value_of: Callable[[Any], torch.Tensor]) -> list[Path]:
        """While the trace is exported: the dropped attributes whose new shape may matter after all."""

        def fits(tensor: torch.Tensor, shape: tuple[int | None, ...]) -> bool:
            pairs = zip(tensor.shape, shape, strict=False)
            return tensor.dim() == len(shape) and all(size is None or is_certain(own == size) for own, size in pairs)

        return [path for path, new, shapes in self.dropped if not all(fits(value_of(new), shape) for shape in shapes)]

    def assigned_paths(self) -> set[Path]:
        return {self.paths[param] for param in self.assigned}

    def buffers(self) -> list[tuple[Path, torch.Tensor]]:
        """What the graph needs beside the `state_dict`. These are copies, since the graph may overwrite them."""
        found = []
        for param, start in self.starts.items():
            if self.paths[param] in self.persistent or not (param in self.read or param in self.assigned):
                continue
            if param.kind is Kind.TENSOR:
                found.append((self.paths[param], start.detach().clone()))
            elif param in self.assigned:
                found.append((self.paths[param], torch.tensor(start, dtype=DTYPES[_NUMBER_TYPES[param.kind]])))
        return found

    def fetch(self, mirror: torch.nn.Module) -> dict[Value, Any]:
        """While `mirror` is exported: a fake tensor for each member that has one there, and a number for the others."""
        found = {}
        for param, path in self.paths.items():
            owner = functools.reduce(getattr, path[:-1], mirror)
            number = None if param.kind is Kind.TENSOR else _NUMBER_TYPES[param.kind](self.starts[param])
            found[param] = getattr(owner, path[-1], number)
        return found
