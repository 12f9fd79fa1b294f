"""Python source for TorchScript: constants, types, and turning the text into functions."""

import itertools
import linecache
import math
import typing
from collections.abc import Iterable
from typing import Any

import torch

from ..._findings.text import printable
from ..._ir.constants import encoded
from ..._ir.graph import GUARD_PREFIX, Kind
from . import helpers, python_numbers

TYPES = {Kind.TENSOR: "Tensor", Kind.INT: "int", Kind.FLOAT: "float", Kind.BOOL: "bool", Kind.DTYPE: "int"}
TYPES |= {Kind.DEVICE: "torch.device", Kind.INTS: "List[int]", Kind.TENSORS: "List[Tensor]"}
MODULE = "shipped"
_numbers = itertools.count()


class Inexpressible(Exception):
    """TorchScript has no way to say this."""


def literal(constant: Any) -> str:
    constant = encoded(constant)
    if isinstance(constant, str):
        # Python parses this text, and hands TorchScript the string.
        text = "".join(c if c.isprintable() and c != "\\" else c.encode("unicode_escape").decode() for c in constant)
        return '"' + text.replace('"', '\\"') + '"'
    if isinstance(constant, torch.device):
        return f"torch.device({literal(str(constant))})"
    if isinstance(constant, float) and not math.isfinite(constant):
        return f'float("{constant}")'
    if type(constant) not in (int, float, bool, type(None)):
        raise Inexpressible(f"a {type(constant).__name__} is not a TorchScript constant")
    if constant == -(2**63) and type(constant) is int:
        return f"({constant + 1} - 1)"
    return f"({constant!r})" if repr(constant).startswith("-") else repr(constant)


def assuming(text: str) -> str:
    """The message of a guard, as a literal."""
    return literal(GUARD_PREFIX + printable(text))


def tuple_of(items: Iterable[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items).removesuffix(" ") + ")"


def union(types: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(types))
    others = [name for name in distinct if name != "None"]
    if len(others) < len(distinct):
        return f"Optional[{union(others or ['Tensor'])}]"
    return distinct[0] if len(distinct) == 1 else f"Union[{', '.join(distinct)}]"


class Namespace:
    """Generated functions, which can call one another."""

    def __init__(self) -> None:
        self.names: dict[str, Any] = {"__name__": MODULE, "torch": torch, "math": math, "helpers": helpers}
        self.names |= {name: getattr(typing, name) for name in ("Dict", "List", "Optional", "Tuple", "Union")}
        self.names |= {"Tensor": torch.Tensor, "aten": torch.ops.aten, "annotate": torch.jit.annotate}
        self.names["python_numbers"] = python_numbers
        self.sources: list[str] = []

    def unique(self, stem: str) -> str:
        return f"{stem}_{next(_numbers)}"

    def define(self, name: str, source: str) -> Any:
        """TorchScript reads a function's source through `linecache`, so the text is put there."""
        file = f"<gradwright {self.unique(name)}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec"), self.names)
        self.sources.append(source)
        return self.names[name]
