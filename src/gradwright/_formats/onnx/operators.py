"""One ATen operator in ONNX: by a rule of ours, through other operators, or by onnxscript's table."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._findings.errors import summary
from ..._objects.trees import leaves, tree_map
from ..._torch_private import onnx as private
from ..._torch_private.operators import Overload, schema
from ..exported.replay.operators import overwritten
from . import stock
from .graph import Graph, Lacking, Tensor, onnx_type, raw_bytes, tensor_proto
from .rules import CONDITIONS, DECOMPOSITIONS, RULES
from .rules.indexing import written_through
from .sizes import note_number, note_sizes

# ONNX has these as operators of its own, where PyTorch's decompositions would fix a size.
_STOCK_FIRST = frozenset(("lstm", "gru"))
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


class Random(Lacking):
    pass


def constant(g: Graph, tensor: torch.Tensor) -> Tensor:
    proto = tensor_proto([], tensor.dtype)
    with private.real_tensors():
        proto.dims[:], proto.raw_data = tensor.shape, bytes(raw_bytes(tensor))
    return g.op("Constant", dtype=tensor.dtype, value=proto)


def standing_for(result: Any, out: Any) -> Any:
    """`result`, with the structure, dtypes and fake tensors of `out`."""
    found = iter(leaves(result))

    def attach(fake: Any) -> Any:
        value = next(found, None)
        if isinstance(value, Tensor) and isinstance(fake, torch.Tensor):
            value = replace(value.to(fake.dtype), fake=fake)
            note_sizes(value)
            return value
        if isinstance(value, Tensor) and isinstance(fake, _SYMBOLIC):
            note_number(fake, value)
        elif isinstance(value, _SYMBOLIC):
            return value
        return None if isinstance(fake, torch.Tensor) else fake

    return tree_map(attach, out)


class _Expansion:
    """Runs PyTorch code on fake tensors, and translates the operators that it calls."""

    def __init__(self, g: Graph, active: frozenset[Overload]) -> None:
        self.g, self.active = g, active
        self.values: dict[int, Tensor] = {}

    def _fake(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.values[id(value.fake)] = value
            return value.fake
        return value

    def _value(self, fake: Any) -> Any:
        if not isinstance(fake, torch.Tensor):
            return fake
        if type(fake) is torch.Tensor:
            return replace(constant(self.g, fake), fake=fake)
        if id(fake) not in self.values:
            raise Lacking("PyTorch computes it from a tensor that the graph doesn't have")
        return self.values[id(fake)]

    def _overwrite(self, op: Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = in_order(op, args, kwargs)
        targets = [arg for formal, arg in zip(schema(op).formals, given, strict=True) if formal.written]
        if op in self.active or len(targets) != 1:
            raise Lacking(f"ONNX has nothing like {schema(op).name}")
        inner = _Expansion(self.g, self.active | {op})
        inner.values = self.values
        with private.Intercept(inner.handle):
            (new,), _ = overwritten(op, given)
        value = self._value(new)
        if torch.Tag.inplace_view in op.tags:
            op(*args, **kwargs)
        else:
            memory = private.storage_of(targets[0])
            shared = [old for old in self.values.values() if private.storage_of(old.fake) == memory]
            if len(shared) > 1:
                self.values.update({id(x.fake): x for x in written_through(shared, replace(value, fake=targets[0]))})
        return self._fake(replace(value, fake=targets[0]))

    def handle(self, op: Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if writes(op):
            _refuse_random(op)
            return self._overwrite(op, args, kwargs)
        out = op(*args, **kwargs)
        if op.namespace == "prim" or schema(op).name.startswith(("sym_", "is_")):
            return out
        given, keywords = tree_map(self._value, (list(args), kwargs))
        tree_map(self._fake, call(self.g, op, given, keywords, out, self.active))
        return out

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map(self._fake, (list(args), kwargs))
        with private.Intercept(self.handle):
            result = function(*args, **kwargs)
        return tree_map(self._value, result)


def writes(op: Any) -> bool:
    return isinstance(op, Overload) and any(formal.written for formal in schema(op).formals)


def in_order(op: Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of the schema."""
    return [*args, *(kwargs.get(formal.name, formal.default) for formal in schema(op).formals[len(args) :])]


def _refuse_random(op: Overload) -> None:
    if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in schema(op).name:
        raise Random("it draws random numbers, and another engine would draw other ones")


def _lookup(table: dict[str, Any], op: Overload) -> Any:
    own = schema(op)
    return table.get(f"{own.name}.{own.overload}") or table.get(own.name)


def call(
    g: Graph,
    op: Overload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    out: Any,
    active: frozenset[Overload] = frozenset(),
) -> Any:
    """`out` are the fake results. `active` are the operators that are being decomposed, and lead here."""
    for fake in leaves(out):
        if isinstance(fake, torch.Tensor):
            onnx_type(fake.dtype)
    if writes(op):
        raise Lacking(f"{schema(op).name} overwrites a tensor")
    if condition := _lookup(CONDITIONS, op):
        condition(g, schema(op).name, *in_order(op, args, kwargs))
    if (rule := _lookup(RULES, op)) and (result := rule(g, out, *in_order(op, args, kwargs))) is not NotImplemented:
        return standing_for(result, out)
    ways: list[Callable[[], Any]] = []
    expand, composite = _Expansion(g, active | {op}).run, private.composition(op)
    if composite is None:
        _refuse_random(op)
    if op not in active:
        if own := _lookup(DECOMPOSITIONS, op):
            ways.append(functools.partial(expand, own, in_order(op, args, kwargs), {}))
        for found in filter(None, (composite, private.decomposition(op))):
            ways.append(functools.partial(expand, found, args, kwargs))
    first = schema(op).name in _STOCK_FIRST and args[0].dtype is torch.float32
    ways.insert(0 if first else len(ways), functools.partial(stock.translate, g, op, args, kwargs, out))
    failure = None
    for way in ways:
        checks, assumptions = list(g.scope.checks), dict(g.assumptions)
        try:
            if (result := way()) is not NotImplemented:
                return standing_for(result, out)
        except Random:
            raise
        except Exception as error:
            failure = failure or error
        g.scope.checks, g.assumptions = checks, assumptions
    if isinstance(failure, Lacking):
        raise failure
    reason = "" if failure is None else f" for these arguments ({summary(failure)})"
    raise Lacking(f"ONNX has nothing like {schema(op).name}{reason}") from failure
