"""What was shipped, and what was verified about it. The same record is stored inside the file."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .._findings.text import printable
from .._formats.archive import FORMAT
from .._formats.table import FORMATS, ONNX, TORCHSCRIPT, Format
from .._pickles import as_fields
from .._version import __version__


@dataclass(frozen=True)
class ShippedFunction:
    """One Function of a shipped model."""

    name: str
    backend: str
    assumptions: tuple[str, ...]

    __reduce__ = as_fields


@dataclass(frozen=True)
class Verification:
    """What was compared with eager. In the `matched` trials the file equalled it, and in the `guarded` it raised."""

    order: int
    devices: tuple[str, ...]
    torch: str
    matched: tuple[str, ...]
    guarded: tuple[str, ...]

    __reduce__ = as_fields


@dataclass(frozen=True)
class Shipment:
    """The result of `gw.ship`. `assumptions` are the model's own; each of `functions` has its own too."""

    path: Path
    # "scripted" or "traced" for TorchScript, and "exported" for the other formats.
    method: str
    functions: tuple[ShippedFunction, ...]
    assumptions: tuple[str, ...]
    verified: Verification
    # The names of the inputs and outputs, where they are not the model's own.
    signature: str = ""
    # What may keep some engines from opening the file.
    notes: tuple[str, ...] = ()

    __reduce__ = as_fields

    def __str__(self) -> str:
        native = any(function.backend == "native" for function in self.functions)
        python = any(function.backend == "python" for function in self.functions)
        kind = FORMATS.get(self.path.suffix, TORCHSCRIPT)
        return "\n".join([*description(self, kind), "", *loading_lines(self.path, kind, native, python)])


def to_record(shipment: Shipment) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(shipment).items() if name != "path"}
    return {"format": FORMAT, "gradwright": __version__, **fields}


def from_record(path: Path, record: dict[str, Any]) -> Shipment:
    functions = tuple(ShippedFunction(f["name"], f["backend"], tuple(f["assumptions"])) for f in record["functions"])
    seen = record["verified"]
    verified = Verification(
        seen["order"], tuple(seen["devices"]), seen["torch"], tuple(seen["matched"]), tuple(seen["guarded"])
    )
    signature, notes = record.get("signature", ""), tuple(record.get("notes", ()))
    return Shipment(path, record["method"], functions, tuple(record["assumptions"]), verified, signature, notes)


def description(shipment: Shipment, kind: Format) -> list[str]:
    verified, method = shipment.verified, "" if shipment.method == "exported" else f", {shipment.method}"
    lines = [f"{shipment.path}: {kind.title}{method}"]
    if shipment.signature:
        lines.append(f"  {shipment.signature}")
    lines += [f"  assumes: {text}" for text in shipment.assumptions]
    for function in shipment.functions:
        lines += [f"  {function.name}: {function.backend}", *(f"    assumes: {text}" for text in function.assumptions)]
    if not shipment.functions:
        lines.append("  The examples reach no torch.autograd.Function.")
    lines += [f"  note: {text}" for text in shipment.notes]
    what = {0: "outputs", 1: "outputs and gradients"}.get(
        verified.order, f"outputs and derivatives up to order {verified.order}"
    )
    devices = " and ".join(verified.devices)
    lines += ["", f"Verified against eager: {what}, with torch {verified.torch}, on {devices} only"]
    lines += [f"  equal: {trial}" for trial in verified.matched]
    lines += [f"  raises: {trial}" for trial in verified.guarded]
    return [printable(line) for line in lines]


def _cpp_string(path: str) -> str:
    spelled = (c if c.isprintable() and c not in '"\\' else "".join(f"\\{b:03o}" for b in os.fsencode(c)) for c in path)
    return f'"{"".join(spelled)}"'


def loading_lines(path: Path, kind: Format, native: bool, imports: bool = False) -> list[str]:
    python, cpp = repr(str(path)), _cpp_string(str(path))
    if kind is ONNX:
        return [
            "Load it in Python, or in any other ONNX engine:",
            f"  session = onnxruntime.InferenceSession({python})",
        ]
    if imports:
        return [
            "Load it in Python, with gradwright and the Functions' own code. C++ and stock torch can't:",
            f"  model = gradwright.load({python})",
        ]
    scripted = kind is TORCHSCRIPT
    stock = f"  model = torch.jit.load({python})" if scripted else f"  model = torch.export.load({python}).module()"
    if not native:
        in_cpp = ["Load it in C++:", f"  auto model = torch::jit::load({cpp});"]
        return ["Load it in Python, with nothing but torch:", stock, *(in_cpp if scripted else ())]
    folder = f"{path}.ops/"
    in_cpp = [
        'Load it in C++, for each name under "libraries" in the manifest:',
        f"  dlopen((std::string({_cpp_string(folder)}) + name).c_str(), RTLD_NOW);",
        f"  auto model = torch::jit::load({cpp});",
    ]
    return [
        f"Keep the folder {printable(folder)} beside it. Load it in Python:",
        f"  model = gradwright.load({python})",
        "or with nothing but torch:",
        f"  for name in json.load(open({folder + 'manifest.json'!r}))['libraries']:",
        f"      torch.ops.load_library({folder!r} + name)",
        stock,
        *(in_cpp if scripted else ()),
    ]
