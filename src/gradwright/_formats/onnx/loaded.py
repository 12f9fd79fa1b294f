"""The function that `gw.load` makes of an `.onnx` file."""

from pathlib import Path
from typing import Any

import torch

from ..._findings import codes
from ..._findings.errors import GradwrightError
from ..._ir.graph import GUARD_PREFIX
from ..._objects.state import MISSING
from ..archive import RECORD, record_from
from ..loaded.guards import Place
from ..loaded.layout import LAYOUT, Layout, ModuleLayout, read_layout
from . import extra
from .integrity import check_intact
from .session import open_session


class LoadedOnnx:
    """A function of tensors, by position or by name. It returns a tensor, or a tuple of several."""

    _path: Path
    _session: Any
    _names: list[str]
    _layout: Layout
    _place: Place

    def __init__(self, path: Path, device: torch.device | None) -> None:
        extra.require("onnxruntime")
        if device is not None and device.type != "cpu":
            advice = "Open it with onnxruntime.InferenceSession, and the provider for that device."
            raise GradwrightError(codes.USAGE("gw.load runs an ONNX file on the CPU only", help=advice))
        check_intact(path)
        session = open_session(path)
        try:
            entries = session.get_modelmeta().custom_metadata_map
            names = [given.name for given in session.get_inputs()]
        except UnicodeError as error:
            raise GradwrightError(codes.FILE(f"{path} is damaged: {error}", help="Copy it again.")) from None
        record = record_from(entries[RECORD], path) if RECORD in entries else None
        layout = read_layout(entries[LAYOUT]) if LAYOUT in entries else Layout(ModuleLayout(""))
        root = layout.root
        fixed = frozenset([*root.fixed, *root.tensors, *root.children])
        place = Place((), root, fixed, unsure=record is not None and LAYOUT not in entries)
        vars(self).update(_path=path, _session=session, _names=names, _layout=layout, _place=place)
        vars(self).update(__name__=path.stem, training=root.training)
        for name, value in root.values.items():
            vars(self).setdefault(name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        names = self._names
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            raise TypeError(f"{self._path.name} takes the tensors ({', '.join(names)})")
        given = {name: torch.as_tensor(value) for name, value in [*zip(names, args, strict=False), *kwargs.items()]}
        if self._layout.asks_layout and not all(tensor.is_contiguous() for tensor in given.values()):
            raise RuntimeError(f"{GUARD_PREFIX}the inputs are contiguous")
        if self._layout.asks_identity and len(set(map(id, given.values()))) < len(given):
            raise RuntimeError(f"{GUARD_PREFIX}the inputs are different tensors")
        feeds = {name: tensor.detach().cpu().numpy() for name, tensor in given.items()}
        try:
            outputs = tuple(torch.from_numpy(output) for output in self._session.run(None, feeds))
        except Exception as error:
            raise RuntimeError(str(error)) from None
        for position, source in self._layout.overwritten:
            given[names[position]].detach().copy_(outputs[source])
        return outputs[0] if len(outputs) == 1 else outputs

    def __setattr__(self, name: str, value: Any) -> None:
        self._place.check_set(name, value)
        if name == "training":
            self._place.check_mode(value)
        if name not in vars(self):
            self._place.warn_if_unsure(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._place.check_set(name, MISSING)
        super().__delattr__(name)

    def __deepcopy__(self, memo: Any) -> "LoadedOnnx":
        """It has no state, as a plain function has none."""
        return self

    def __reduce__(self) -> Any:
        message = "a loaded ONNX model can't be pickled"
        raise GradwrightError(codes.USAGE(message, help="Copy its file, and call gw.load where you need it."))

    def __copy__(self) -> "LoadedOnnx":
        return self
