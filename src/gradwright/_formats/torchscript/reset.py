"""`reset_state()`, the method that a model which keeps state between calls gets beside its own."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._capture.model import CapturedModel
from ..._capture.streaming import stream_state
from ..._findings.text import Lines
from ..._ir.graph import Kind
from ..._objects.members import Path, attribute_of, modules_of, places_of
from ..._torch_private.modules import module_parts
from ..loaded.layout import Layout
from ..loaded.survey import layout_of
from .source import Namespace, literal

RESET = "reset_state"


@dataclass
class Reset:
    """What to add to the root module. It is the layout alone if the model has no such state, or uses the name."""

    layout: Layout
    methods: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, torch.Tensor] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def access(path: Path) -> str:
    return functools.reduce(lambda owner, name: f"getattr({owner}, {literal(name)})", path, "self")


def define_reset(model: Any, captured: CapturedModel, space: Namespace) -> Reset:
    paths, layout = stream_state(model, captured), layout_of(model, captured.traces)
    if not paths or hasattr(model, RESET) or not all(path[-1].isidentifier() for path in paths):
        return Reset(layout)
    modules, places = dict(modules_of(model)), places_of(model)
    reset, out, running = Reset(layout), Lines("    "), []
    with out.nested(f"def {RESET}(self) -> None:"):
        for number, path in enumerate(paths):
            value, state = attribute_of(modules[path[:-1]], path[-1]), captured.states.get(path)
            if isinstance(value, torch.Tensor):
                reset.attributes[f"_initial{number}"] = value.detach().clone()
                text = f"self._initial{number}.clone()"
                if path[-1] in module_parts(modules[path[:-1]]).buffers and not (state and state.optional):
                    # `.to()` doesn't reach a plain attribute, such as this copy.
                    text += f".to({access(path)})"
                if value.any():
                    running.append(path)
            else:
                assert state is not None
                text = literal(None if state.optional else float(value) if state.kind is Kind.FLOAT else value)
            out.add(f"value{number} = {text}")
            # TorchScript makes two modules of one that is registered twice.
            for copy, place in enumerate(places[path[:-1]]):
                owner = f"owner{number}_{copy}"
                out.add(f"{owner} = {access(place)}", f"{owner}.{path[-1]} = value{number}")
    reset.methods[RESET] = torch.jit.export(space.define(RESET, str(out)))
    note = f"{RESET}() puts {_listed(paths)} back as at conversion"
    reset.notes.append(f"{note}, when {_listed(running)} held more than zeros" if running else note)
    return reset


def _listed(paths: list[Path]) -> str:
    return ", ".join(".".join(path) for path in paths[:6]) + (f" and {len(paths) - 6} more" if len(paths) > 6 else "")
