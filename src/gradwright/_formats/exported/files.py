"""Reads and writes `.pt2` archives."""

import io
import zipfile
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from ..archive import add_extras as add_extras
from ..loaded.layout import LAYOUT, Layout, ModuleLayout, read_layout
from .loaded import LoadedProgram, guarded
from .program import quietly


def save(program: torch.export.ExportedProgram) -> bytes:
    buffer = io.BytesIO()
    with quietly():
        torch.export.save(program, buffer)
    parameters = [tensor for tensor in program.state_dict.values() if isinstance(tensor, torch.nn.Parameter)]
    has_ties = len(set(map(id, parameters))) < len(parameters)
    return _with_weights_together(buffer, program) if has_ties else buffer.getvalue()


def _with_weights_together(saved: io.BytesIO, program: torch.export.ExportedProgram) -> bytes:
    """The archive with all its weights in one member, which is the older of the two forms that PyTorch reads.

    From the newer one it makes a parameter for each name of a tied weight. An optimiser would update that memory twice,
    and `.to()` would untie it.
    """
    buffer, weights = io.BytesIO(), io.BytesIO()
    torch.save(program.state_dict, weights)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(buffer, "w") as new:
        root = old.namelist()[0].partition("/")[0]
        for name in old.namelist():
            if not name.startswith(f"{root}/data/weights/"):
                new.writestr(zipfile.ZipInfo(name), old.read(name))
        new.writestr(zipfile.ZipInfo(f"{root}/data/weights/model.pt"), weights.getbuffer())
    return buffer.getvalue()


def _ties_in(program: torch.export.ExportedProgram) -> list[list[list[str]]]:
    """For a file without a layout. A tied weight is several parameters in one memory, of which the graph uses one."""
    groups: dict[Any, list[list[str]]] = {}
    for name, tensor in program.state_dict.items():
        if tensor.numel() and tensor.layout is torch.strided:
            key = tensor.data_ptr(), tensor.device, tensor.shape, tensor.stride(), tensor.dtype, type(tensor)
            groups.setdefault(key, []).append(name.split("."))
    return [names for names in groups.values() if len(names) > 1]


def _moved(program: torch.export.ExportedProgram, device: Any) -> torch.export.ExportedProgram:
    """The graph names a device wherever it makes a tensor, so `.to()` would not do."""
    flags = {name: tensor.requires_grad for name, tensor in program.state_dict.items()}
    program = move_to_device_pass(program, device)
    # That makes every parameter trainable.
    for name, flag in flags.items():
        program.state_dict[name].requires_grad_(flag)
    return program


def load_guarded(data: bytes, device: Any, is_ours: bool) -> LoadedProgram:
    """`is_ours` says that the file has a record."""
    with quietly():
        program = torch.export.load(io.BytesIO(data))
        stored = program.graph_module.meta.get("custom", {}).get(LAYOUT)
        layout = Layout(ModuleLayout(""), _ties_in(program)) if stored is None else read_layout(stored)
        if device is not None:
            program = _moved(program, device)
        return guarded(program, program.module(), layout, is_ours and stored is None)
