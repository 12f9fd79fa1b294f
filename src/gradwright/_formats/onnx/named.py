"""The named nodes: their attributes, and the functions that are their bodies."""

import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import AttributeProto, helper

from ..._ir.text import identifier
from ..._objects.trees import is_sequence
from .floats import rounded
from .graph import OPSET, Graph, Tensor, described, every_node, finished, rename, tensor_proto, unique
from .marks import Named

# A FLOAT attribute has 32 bits. Where a body computes in float64, one more attribute with this ending has all 64.
EXACT = "_float64"


def _attribute(name: str, value: Any) -> AttributeProto | None:
    if isinstance(value, str | torch.dtype):
        return helper.make_attribute(name, str(value).encode(errors="backslashreplace"))
    items = list(value) if is_sequence(value) else [value]
    if all(isinstance(item, int) and -(2**63) <= item < 2**63 for item in items):
        kind, items = AttributeProto.INTS, [int(item) for item in items]
    elif all(isinstance(item, int | float) for item in items):
        kind, items = AttributeProto.FLOATS, [rounded(float(item)) for item in items]
    else:
        return None if value is None else _attribute(name, repr(value))
    return (
        helper.make_attribute(name, items, attr_type=kind)
        if is_sequence(value)
        else helper.make_attribute(name, *items)
    )


def _referring(g: Graph, field: str, name: str, kind: Any, dtype: torch.dtype) -> Tensor:
    (value,) = g.node("Constant", [], [dtype])
    g.scope.nodes[-1].attribute.append(AttributeProto(name=field, ref_attr_name=name, type=kind))
    return value


def _exact_name(named: Named, name: str) -> str:
    return unique(name + EXACT, set(named.attributes))


def read_float(g: Graph, named: Named, name: str) -> Tensor:
    """In a body: the attribute, with all its 64 bits unless someone has changed it since."""
    short = _referring(g, "value_float", name, AttributeProto.FLOAT, torch.float32)
    exact = _referring(g, "value", _exact_name(named, name), AttributeProto.TENSOR, torch.float64)
    double = g.where(exact.to(torch.float32).eq(short), exact, short)
    g.floats.note_attribute(double, short, named.attributes[name])
    return double


class Derived:
    """The numbers that a body works out from its attributes, as Python has them. Float32 alone would move a kink.

    Each is one more attribute: the values that it was worked out from, and then the result. The body computes the
    result itself if those have been edited since, or if the attribute is left out.
    """

    def __init__(self, g: Graph, named: Named) -> None:
        self._g, self._taken = g, set(named.attributes)
        self.defaults: list[AttributeProto] = []
        self.given: list[AttributeProto] = []

    def __call__(self, sources: Sequence[tuple[Tensor, float]], result: float, edited: Tensor, needed: bool) -> Tensor:
        g, name = self._g, unique(f"derived{len(self.defaults)}", self._taken)
        self.defaults.append(helper.make_attribute(name, [math.nan] * (len(sources) + 1)))
        if needed:
            self.given.append(helper.make_attribute(name, [*(rounded(x) for _, x in sources), rounded(result)]))
        stored = _referring(g, "value_floats", name, AttributeProto.FLOATS, torch.float32)
        unedited = functools.reduce(operator.and_, (stored.take(i).eq(x) for i, (x, _) in enumerate(sources)))
        return g.where(unedited, stored.take(len(sources)), edited)


def imports(nodes: Sequence[onnx.NodeProto]) -> list[onnx.OperatorSetIdProto]:
    domains = sorted({node.domain for node in every_node(nodes)} | {""})
    return [helper.make_opsetid(domain, 1 if domain else OPSET) for domain in domains]


def _fingerprint(function: onnx.FunctionProto) -> bytes:
    """The same for bodies that differ only in the order of their nodes."""
    values = {name: name.encode() for name in function.input}
    for node in function.node:
        inner = list(every_node([node]))
        names = [name for each in inner for name in each.input]
        names += [value.name for each in inner for attribute in each.attribute for value in attribute.g.output]
        attributes = [attribute.SerializeToString() for attribute in node.attribute]
        parts = node.domain, node.op_type, node.name, len(node.output), attributes, [values.get(n) for n in names]
        values |= {name: hashlib.sha256(repr((parts, i)).encode()).digest() for i, name in enumerate(node.output)}
    head = onnx.FunctionProto()
    head.CopyFrom(function)
    del head.node[:]
    return b"".join([head.SerializeToString(), *(values[name] for name in function.output)])


class Library:
    """The bodies of a model. Calls with equal bodies share one, and any other gets a number after its name.

    They are not overloads, because ONNX Runtime 1.23 silently runs one body for all of those.
    """

    def __init__(self) -> None:
        self.functions: dict[bytes, onnx.FunctionProto] = {}

    def define(
        self,
        named: Named,
        body: Graph,
        params: Sequence[tuple[str, Tensor]],
        results: Sequence[Tensor],
        derived: Derived,
    ) -> onnx.FunctionProto:
        taken: set[str] = set()
        inputs = {tensor.name: unique(identifier(name, "input"), taken) for name, tensor in params}
        outputs = [unique("output" if len(results) == 1 else f"output{i}", taken) for i in range(len(results))]
        nodes = finished(body, results, outputs)
        rename(nodes, inputs)
        typed = zip([*inputs.values(), *outputs], [*(tensor for _, tensor in params), *results], strict=True)
        unknown = tensor_proto(math.nan, torch.float64)
        defaults = [helper.make_attribute(_exact_name(named, name), unknown) for name in named.floats]
        read = {attribute.ref_attr_name for node in every_node(nodes) for attribute in node.attribute}
        function = helper.make_function(
            named.domain,
            identifier(named.name, "Function") if named.function else named.name,
            list(inputs.values()),
            outputs,
            nodes,
            imports(nodes),
            [name for name, value in named.attributes.items() if value is not None],
            [default for default in (*defaults, *derived.defaults) if default.name in read],
            value_info=[described(Tensor(body, name, tensor.dtype)) for name, tensor in typed],
        )
        key = _fingerprint(function)
        if key not in self.functions:
            names = {other.name for other in self.functions.values() if other.domain == function.domain}
            numbered = (function.name + (f"_{number}" if number > 1 else "") for number in itertools.count(1))
            function.name = next(name for name in numbered if name not in names)
            self.functions[key] = function
        return self.functions[key]

    def used_by(self, nodes: Sequence[onnx.NodeProto]) -> list[onnx.FunctionProto]:
        called = {(node.domain, node.op_type) for node in every_node(nodes)}
        found = []
        for function in reversed(self.functions.values()):
            if (function.domain, function.name) in called:
                found.append(function)
                called.update((node.domain, node.op_type) for node in every_node(function.node))
        return found[::-1]


def call_named(
    g: Graph,
    named: Named,
    function: onnx.FunctionProto,
    inputs: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
    derived: Derived,
) -> list[Tensor]:
    outputs = g.node(function.name, inputs, dtypes, domain=function.domain)
    node = g.scope.nodes[-1]
    node.name = function.name + outputs[0].name
    node.attribute.extend(found for pair in named.attributes.items() if (found := _attribute(*pair)) is not None)
    extras = [
        helper.make_attribute(_exact_name(named, name), tensor_proto(number, torch.float64))
        for name in named.floats
        if not math.isnan(number := named.attributes[name]) and rounded(number) != number
    ]
    read = {default.name for default in function.attribute_proto}
    node.attribute.extend(extra for extra in (*extras, *derived.given) if extra.name in read)
    return outputs
