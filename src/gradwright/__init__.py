"""Check, debug and ship hand-written gradients in PyTorch.

PYTEST_DONT_REWRITE: otherwise pytest warns about our plug-in wherever this package was imported before it started.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from . import _pickles
from ._findings.errors import GradwrightError, Mismatch, Unsupported
from ._findings.finding import Finding
from ._report.report import Report
from ._support import changes_explained as _changes_explained
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from ._capture.named import op
    from ._check.check import check
    from ._compile.compile import compile
    from ._compile.op import Op
    from ._contract.late import Late
    from ._doctor.watch import watch
    from ._ship.files import load, save
    from ._ship.ship import export, script, ship
    from ._ship.shipment import Shipment

__all__ = [
    "Finding",
    "GradwrightError",
    "Late",
    "Mismatch",
    "Op",
    "Report",
    "Shipment",
    "Unsupported",
    "check",
    "compile",
    "export",
    "load",
    "op",
    "save",
    "script",
    "ship",
    "watch",
]

# Imported on first use, so that `gradwright --help` doesn't wait for torch.
_LAZY = {
    "Late": "._contract.late",
    "Op": "._compile.op",
    "Shipment": "._ship.shipment",
    "check": "._check.check",
    "compile": "._compile.fallback",
    "export": "._ship.ship",
    "load": "._ship.files",
    "op": "._capture.named",
    "save": "._ship.files",
    "script": "._ship.ship",
    "ship": "._ship.ship",
    "watch": "._doctor.watch",
}

_pickles.install()


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _changes_explained():
        return getattr(_import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
