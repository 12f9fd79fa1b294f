"""Names of submodules, parameters and buffers that PyTorch's own files can't hold.

TorchScript and `torch.fx` paste such a name into the code that they generate. We can't rename it: it is a key of the
state_dict.
"""

import keyword
import re
from collections.abc import Callable
from typing import Any

from ..._findings import codes
from ..._findings.errors import Unsupported
from ..._findings.finding import Finding, method_at
from ..._objects.members import modules_of, tensors_of


def _first(model: Any, test: Callable[[str], object], why: str, advice: str, *, persistent: bool) -> Finding | None:
    paths = [*dict(modules_of(model)), *tensors_of(model, persistent=persistent)]
    path = next((path for path in paths if path and test(path[-1])), None)
    if path is None:
        return None
    where = f" in {'.'.join(path[:-1])}" if path[:-1] else ""
    return codes.SIGNATURE(f"the name {path[-1]!r}{where} {why}", method_at(model, "__init__"), help=advice)


def check_quotable(model: Any) -> None:
    """Refuses a name that would end the string which PyTorch puts it in, and go on as code."""
    why = "has a double quote, a backslash or a line break, which PyTorch can't write to a .pt or .pt2 file"
    if finding := _first(model, re.compile(r'["\\\n\r\0]').search, why, "Rename it.", persistent=True):
        raise Unsupported(finding)


def keyword_name(model: Any) -> Finding | None:
    why = "is a Python keyword, which PyTorch can't write to a .pt or .pt2 file"
    return _first(model, keyword.iskeyword, why, "Rename it.", persistent=False)


def non_ascii_name(model: Any) -> Finding | None:
    why = "has letters outside ASCII, which TorchScript can't save in the name of an attribute"
    advice = "Rename it, or ship to .pt2, which keeps such names."
    return _first(model, lambda name: not name.isascii(), why, advice, persistent=False)
