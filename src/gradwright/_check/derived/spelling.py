"""A recorded forward as expressions: each node of the IR in the words that a person would use for it."""

from dataclasses import dataclass
from typing import Any

import torch

from ..._ir.graph import Aten, Block, Guard, Prim, Value
from ..._ir.primitives import MATH
from ..._torch_private.operators import schema
from .expressions import ARITHMETIC, ORDERINGS, Expression, NotDerived, Table, binary

_SYMBOLS = ARITHMETIC | ORDERINGS | {"div": "/", "mm": "@", "bmm": "@", "eq": "==", "ne": "!="}
_SYMBOLS |= {"bitwise_and": "&", "bitwise_or": "|", "__and__": "&", "__or__": "|", "floordiv": "//", "mod": "%"}
_PRIMITIVES = {
    **{name: f"math.{name}({{}})" for name in (*MATH, "floor", "ceil")},
    **{name: f"{name}({{}})" for name in ("abs", "int", "round")},
    **{name: f"{{}}.{name}()" for name in ("dim", "numel")},
    **{name: f"{{}}.{name}" for name in ("dtype", "device")},
    **dict.fromkeys(("item_float", "item_int"), "{}.item()"),
    **{"size": "{}.shape[{}]", "sizes": "{}.shape", "get": "{}[{}]", "slice": "{}[{}:{}]", "length": "len({})"},
    **{"min": "min({}, {})", "max": "max({}, {})", "concat": "[*{}, *{}]", "neg": "-{}"},
}
# These give their operand's values. Inside forward, even `detach` cuts nothing off.
_SAME = {"alias", "clone", "contiguous", "detach", "data", "float", "ints", "tensors"}


@dataclass(frozen=True)
class Step:
    """One operator of forward, with its arguments by their names in its schema."""

    name: str
    named: dict[str, Any]
    result: Expression


def _indexed(name: str, named: dict[str, Any], table: Table) -> Expression:
    dim = named["dim"]
    bounds = [named["index"]] if name == "select" else [named["start"], named["end"]]
    bounds = [None if bound == 2**63 - 1 else bound for bound in bounds]
    bounds += [named["step"]] if named.get("step", 1) != 1 else []
    index = ":".join("" if bound is None else "{}" for bound in bounds)
    before, after = (":, " * dim, "") if dim >= 0 else ("..., ", ", :" * (-1 - dim))
    return table.make(f"{{}}[{before}{index}{after}]", named["self"], *(b for b in bounds if b is not None))


def spelled(node: Aten, name: str, named: dict[str, Any], table: Table) -> Any:
    formals = schema(node.op).formals
    given = {
        f.name: named[f.name]
        for f in formals
        if isinstance(named[f.name], Expression) or not _is_default(f, named[f.name])
    }
    values = list(given.values())
    if name in _SAME:
        return values[0]
    if name in _SYMBOLS and len(values) == 2:
        return binary(_SYMBOLS[name], *values)
    if name == "rsub" and len(values) == 2:
        return binary("-", *reversed(values))
    if name == "neg":
        return -values[0]
    if name in ("select", "slice") and isinstance(named["dim"], int):
        return _indexed(name, named, table)
    count = next(
        (
            i
            for i, f in enumerate(formals)
            if f.name not in given or f.keyword_only or (i and type(named[f.name]) is bool)
        ),
        len(formals),
    )
    args, kwargs = tuple(values[:count]), dict(list(given.items())[count:])
    args = tuple(
        a[0] if f.name == "dim" and isinstance(a, tuple) and len(a) == 1 else a
        for f, a in zip(formals, args, strict=False)
    )
    if formals[0].name == "self" and isinstance(args[0], Expression) and hasattr(torch.Tensor, name):
        return table.call(f"{{}}.{name}", args[:1], args[1:], kwargs)
    space, _, short = name.partition("_")
    if space in ("linalg", "special"):
        return table.call(f"torch.{space}.{short}", (), args, kwargs)
    home = (
        "torch"
        if hasattr(torch, name)
        else "torch.nn.functional"
        if hasattr(torch.nn.functional, name)
        else "torch.ops.aten"
    )
    return table.call(f"{home}.{name}", (), args, kwargs)


def _is_default(formal: Any, value: Any) -> bool:
    default = tuple(formal.default) if isinstance(formal.default, list) else formal.default
    return (
        formal.has_default
        and not any(isinstance(item, Expression) for item in (value if isinstance(value, tuple) else ()))
        and value == default
    )


def steps_of(block: Block, known: dict[Value, Any], table: Table) -> list[Step]:
    """`known` has the inputs, and gains the rest. Only straight-line code is taken."""

    def read(arg: Any) -> Any:
        return known[arg] if isinstance(arg, Value) else tuple(map(read, arg)) if isinstance(arg, tuple | list) else arg

    steps = []
    for node in block.nodes:
        if isinstance(node, Guard):
            continue
        args = read(node.args)
        targets: list[Any] = list(node.results)
        if isinstance(node, Prim):
            result = _primitive(node.name, args, table)
        elif isinstance(node, Aten):
            # An operator that works in place gives its target a new value. The check shows if another name saw that.
            name, targets = node.name if targets else node.name.removesuffix("_"), targets or [node.args[0]]
            named = dict(zip(node.named, args, strict=True))
            result = spelled(node, name, named, table)
            if name not in _SAME:
                steps.append(Step(name, named, result))
        else:
            raise NotDerived
        parts = [result] if len(targets) == 1 else [table.make("{}[{}]", result, i) for i in range(len(targets))]
        for target, part in zip(targets, parts, strict=True):
            known[target] = part
            if isinstance(part, Expression) and target.name.isidentifier() and not part.label:
                part.label, part.is_users = target.name, True
    for step in steps:
        if isinstance(step.result, Expression) and step.name not in _SYMBOLS:
            step.result.label = step.result.label or step.name
    return steps


def _primitive(name: str, args: tuple[Any, ...], table: Table) -> Any:
    if name in _SAME:
        return args[0]
    if name in _SYMBOLS:
        return binary(_SYMBOLS[name], *args)
    if name not in _PRIMITIVES:
        raise NotDerived
    return table.make(_PRIMITIVES[name], *args)
