"""Builds ONNX nodes, with arithmetic that reads like PyTorch's."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import onnx
import torch
from onnx import TensorProto, helper

from ..._ir.graph import GUARD_PREFIX
from ..._torch_private.tracing import example_of, is_certain
from .floats import Floats

# The one that onnxscript's table is written for.
OPSET = 18
# The first in which a function has the types of its values.
IR_VERSION = 10
TYPES = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}
END = 2**63 - 1


class Lacking(Exception):
    """ONNX can't express something. `operator` names the ATen operator in the exported graph that needed it."""

    operator = ""
    # The call that it lies in, as a `Named`.
    inside: Any = None


def onnx_type(dtype: torch.dtype) -> Any:
    if dtype not in TYPES:
        raise Lacking(f"it computes in {str(dtype).removeprefix('torch.')}")
    return TYPES[dtype]


def wide(dtype: torch.dtype) -> torch.dtype:
    """What to compute a `dtype` in. ATen widens narrow floats too, and ONNX Runtime has few narrow kernels."""
    if dtype in (torch.float64, torch.int32):
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int64


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def tensor_proto(values: Any, dtype: torch.dtype) -> TensorProto:
    """From a number, nested lists of numbers, or an array. This uses no torch operator, since tensors are fake here."""
    with numpy.errstate(all="ignore"):
        array = numpy.asarray(values).astype(helper.tensor_dtype_to_np_dtype(onnx_type(dtype)))
    return onnx.numpy_helper.from_array(array)


def _binary(name: str, *, flipped: bool = False, dtype: torch.dtype | None = None) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        operands = (self, self.graph.value(other, self.dtype))
        return self.graph.op(name, *(operands[::-1] if flipped else operands), dtype=dtype)

    return method


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. The other operand of its arithmetic is converted to its dtype."""

    graph: Graph
    name: str
    dtype: torch.dtype
    # The fake tensor that it stands for. The steps inside one rule have none.
    fake: Any = None

    __add__ = __radd__ = _binary("Add")
    __mul__ = __rmul__ = _binary("Mul")
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", flipped=True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", flipped=True)
    __lt__, __le__ = _binary("Less", dtype=torch.bool), _binary("LessOrEqual", dtype=torch.bool)
    __gt__, __ge__ = _binary("Greater", dtype=torch.bool), _binary("GreaterOrEqual", dtype=torch.bool)
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")
    eq = _binary("Equal", dtype=torch.bool)

    def __truediv__(self, other: Any) -> Tensor:
        """Integers are rounded towards zero. Dividing one by zero gives a number that means nothing."""
        g, divisor = self.graph, self.graph.value(other, self.dtype)
        if self.dtype.is_floating_point or divisor.integer not in (None, 0, -1):
            return self.op("Div", divisor)
        # The processor traps on a divisor of zero, and on the least integer by -1. That would end the process.
        traps = divisor.eq(0) | divisor.eq(-1)
        return g.where(traps, -self, self.op("Div", g.where(traps, 1, divisor)))

    def __rtruediv__(self, other: Any) -> Tensor:
        return self.graph.value(other, self.dtype) / self

    def __neg__(self) -> Tensor:
        return self.op("Neg")

    def __invert__(self) -> Tensor:
        return self.op("Not")

    def __abs__(self) -> Tensor:
        return self.op("Abs")

    def __bool__(self) -> bool:
        raise TypeError("the value of a tensor isn't known while the graph is built")

    @property
    def shape(self) -> list[Any]:
        return list(self.fake.shape)

    @property
    def rank(self) -> int:
        return len(self.fake.shape)

    @property
    def integer(self) -> int | None:
        """Its value, if it is one constant integer."""
        return self.graph.integers.get(self.name)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def op(self, name: str, *others: Tensor | None, **settings: Any) -> Tensor:
        return self.graph.op(name, self, *others, **settings)

    def to(self, dtype: torch.dtype) -> Tensor:
        if dtype is self.dtype:
            return self
        if self.integer is not None:
            return Tensor(self.graph, self.graph.value(self.integer, dtype).name, dtype, self.fake)
        return Tensor(self.graph, self.op("Cast", dtype=dtype, to=onnx_type(dtype)).name, dtype, self.fake)

    def widened(self) -> Tensor:
        return self.to(wide(self.dtype))

    def maximum(self, other: Any) -> Tensor:
        return self._extreme("Max", other)

    def minimum(self, other: Any) -> Tensor:
        return self._extreme("Min", other)

    def _extreme(self, name: str, other: Any) -> Tensor:
        other = self.graph.value(other, self.dtype)
        if self.dtype is torch.int64:
            # ONNX Runtime 1.23 has a Max and a Min that are wrong beyond 32 bits.
            return self.graph.where(self > other if name == "Max" else self < other, self, other)
        return self.op(name, other)

    def isnan(self) -> Tensor:
        return self.op("IsNaN", dtype=torch.bool)

    def isinf(self) -> Tensor:
        return self.widened().op("IsInf", dtype=torch.bool)

    def isfinite(self) -> Tensor:
        return abs(self.widened()) < math.inf

    def sizes(self, start: int = 0, end: int | None = None) -> Tensor:
        sizes = self.op("Shape", dtype=torch.int64, start=start or None, end=end)
        self.graph.vectors.add(sizes.name)
        return sizes

    def size(self, dim: int) -> Tensor:
        return self.sizes().take(dim)

    def numel(self) -> Tensor:
        return self.op("Size", dtype=torch.int64)

    def reshape(self, *sizes: Any) -> Tensor:
        return self.op("Reshape", self.graph.ints(sizes), allowzero=1)

    def flatten(self) -> Tensor:
        return self if self.name in self.graph.vectors else self.op("Reshape", self.graph.ints([-1]))

    def expand(self, *sizes: Any) -> Tensor:
        if self.dtype is torch.bfloat16:
            return self.widened().expand(*sizes).to(self.dtype)
        return self.op("Expand", self.graph.ints(sizes))

    def unsqueeze(self, *dims: int) -> Tensor:
        return self.op("Unsqueeze", self.graph.ints(dims)) if dims else self

    def squeeze(self, *dims: int) -> Tensor:
        return self.op("Squeeze", self.graph.ints(dims)) if dims else self

    def permute(self, order: Iterable[int]) -> Tensor:
        order = list(order)
        return self if order == sorted(order) else self.op("Transpose", perm=order)

    def slice(self, dim: int, start: Any = 0, end: Any = END, step: Any = 1) -> Tensor:
        return self.op("Slice", *(self.graph.ints([number]) for number in (start, end, dim, step)))

    def take(self, index: Any, dim: int = 0) -> Tensor:
        return self.op("Gather", self.graph.value(index, torch.int64), axis=dim)

    def reduce(self, name: str, dims: Sequence[int] | None = None, keep: bool = False) -> Tensor:
        """Over every dimension for None, and over none for an empty list. `dims` must not be negative."""
        if dims is not None and not dims:
            return self
        return self.op(f"Reduce{name}", None if dims is None else self.graph.ints(dims), keepdims=int(keep))

    def any(self, dims: Sequence[int] | None = None, keep: bool = False) -> Tensor:
        return self.to(torch.bool).to(torch.float32).reduce("Sum", dims, keep) > 0

    def all(self) -> Tensor:
        return ~(~self).any()


@dataclass
class Scope:
    """The nodes of one graph. It sees the values of those around it."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    # The result of each node by its operator, inputs and attributes, so that none is made twice.
    made: ChainMap[Any, Tensor] = field(default_factory=ChainMap)
    # By formula: how to get a symbolic size or number.
    known: ChainMap[Any, Callable[[], Tensor]] = field(default_factory=ChainMap)
    # A zero from each guard.
    checks: list[Tensor] = field(default_factory=list)
    # In a branch or loop: a flag that is true whenever it runs, but isn't a constant.
    entered: Tensor | None = None


class Graph:
    """A model's graph or a function's body. `evaluate` gives the value of a symbolic number."""

    def __init__(self, evaluate: Callable[[Graph, Any], Tensor], prefix: str = "_") -> None:
        self.scope = self.root = Scope()
        self.evaluate = evaluate
        # The names of values that are known to have one dimension.
        self.vectors: set[str] = set()
        # The values that are one constant integer, by name.
        self.integers: dict[str, int] = {}
        # What the guards from `assume` check.
        self.assumptions: dict[str, None] = {}
        self._taken: Callable[[], Tensor] | None = None
        self._names = (f"{prefix}{number}" for number in itertools.count())
        # How often each message has named a guard. Two nodes of one graph can't have the same name.
        self.guard_names: Counter[str] = Counter()
        self.floats = Floats(self)

    def fresh(self, dtype: torch.dtype) -> Tensor:
        return Tensor(self, next(self._names), dtype)

    def node(
        self, operator: str, inputs: Sequence[Tensor | None], dtypes: Sequence[torch.dtype], /, **settings: Any
    ) -> list[Tensor]:
        """`settings` are those of `onnx.helper.make_node`."""
        outputs, names = [self.fresh(dtype) for dtype in dtypes], ["" if x is None else x.name for x in inputs]
        while names and not names[-1]:
            names.pop()
        self.scope.nodes.append(helper.make_node(operator, names, [output.name for output in outputs], **settings))
        return outputs

    def op(self, operator: str, /, *inputs: Any, dtype: torch.dtype | None = None, **attributes: Any) -> Tensor:
        texts = [(k, v.SerializeToString() if isinstance(v, TensorProto) else repr(v)) for k, v in attributes.items()]
        key = operator, *(None if x is None else x.name for x in inputs), *texts
        if key not in self.scope.made:
            dtype = dtype or inputs[0].dtype
            result = None if dtype is torch.float64 else self.floats.instead_of(operator, inputs, dtype)
            (self.scope.made[key],) = self.node(operator, inputs, [dtype], **attributes) if result is None else [result]
            if dtype is torch.float64:
                self.floats.note(self.scope.made[key], operator, inputs, attributes)
        return self.scope.made[key]

    def value(self, given: Any, dtype: torch.dtype) -> Tensor:
        """From a tensor, a symbolic number or constants."""
        if isinstance(given, torch.SymInt | torch.SymFloat | torch.SymBool):
            number, given = given, self.evaluate(self, given)
            if isinstance(number, torch.SymInt) and example_of(number) is not None:
                self.floats.note_size(given, is_certain(number >= 0))
            if dtype is torch.float64 and given.dtype is not dtype:
                self.floats.note_scalar(given.to(dtype), given)
        if isinstance(given, Tensor):
            return given.to(dtype)
        proto = tensor_proto(given, dtype)
        constant = self.op("Constant", dtype=dtype, value=proto)
        if isinstance(given, int) and not dtype.is_floating_point:
            self.integers[constant.name] = int(onnx.numpy_helper.to_array(proto))
        return constant

    def ints(self, items: Iterable[Any]) -> Tensor:
        """A vector of integers. A tensor among `items` gives all of its elements."""
        parts = []
        for plain, group in itertools.groupby(items, lambda item: isinstance(item, int)):
            if plain:
                parts.append(self.value(list(group), torch.int64))
            else:
                parts += [self.value(item, torch.int64).flatten() for item in group]
        return self.concat(parts, 0) if parts else self.value([], torch.int64)

    def concat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        return self.op("Concat", *tensors, axis=dim) if len(tensors) > 1 else tensors[0]

    def arange(self, end: Any) -> Tensor:
        return self.op("Range", *(self.value(number, torch.int64) for number in (0, end, 1)))

    def full(self, sizes: Iterable[Any], number: Any, dtype: torch.dtype) -> Tensor:
        sizes = list(sizes)
        return self.value(number, dtype).expand(*sizes) if sizes else self.value(number, dtype)

    def where(self, condition: Tensor, then: Any, orelse: Any, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or (then if isinstance(then, Tensor) else orelse).dtype
        sides = [
            self.value(side, dtype).to(torch.uint8 if dtype is torch.bool else wide(dtype)) for side in (then, orelse)
        ]
        return self.op("Where", condition, *sides, dtype=sides[0].dtype).to(dtype)

    def require(self, condition: Tensor, message: str) -> None:
        """A guard: an index that is out of range unless `condition` holds. The error quotes the node's name.

        OpenVINO checks the indices of `GatherElements`, and not those of `Gather`.
        """
        failed = ~condition.to(torch.bool).reshape(1)
        # An optimiser would evaluate a constant that fails, even in a branch that is never taken.
        failed = failed if self.scope.entered is None else failed & self.scope.entered
        failed = failed if self._taken is None else failed & self._taken()
        text = " ".join(message.split()).encode(errors="replace").decode()
        self.guard_names[text] += 1
        name = text if self.guard_names[text] == 1 else f"{text} [{self.guard_names[text]}]"
        inputs = [self.value([0], torch.int64), failed.to(torch.int64)]
        self.scope.checks += self.node("GatherElements", inputs, [torch.int64], name=name)

    def assume(self, condition: Tensor, text: str) -> None:
        """A guard against what eager would compute, and the file can't."""
        self.assumptions[text] = None
        self.require(condition, GUARD_PREFIX + text)

    @contextlib.contextmanager
    def only_if(self, taken: Callable[[], Tensor] | None) -> Iterator[None]:
        """The guards that are made inside pass where `taken` gives false. It is called only if there are any."""
        scope, before = self.scope, self._taken

        def flag() -> Tensor:
            assert taken is not None
            inner, self.scope = self.scope, scope
            try:
                return taken()
            finally:
                self.scope = inner

        self._taken = None if taken is None else flag
        try:
            yield
        finally:
            self._taken = before

    def checked(self, tensor: Tensor) -> Tensor:
        """`tensor`, once the guards so far have passed."""
        checks = self.scope.checks
        if not checks:
            return tensor
        checks[:] = [sum(checks[1:], checks[0])]
        return tensor.unsqueeze(0).take(checks[0].reshape())

    def subgraph(
        self, params: Sequence[Tensor], build: Callable[..., Sequence[Tensor]], entered: Callable[[], Tensor]
    ) -> onnx.GraphProto:
        outer = self.scope
        self.scope = Scope(made=outer.made.new_child(), known=outer.known.new_child())
        try:
            self.scope.entered = entered()
            results = [self.node("Identity", [self.checked(x)], [x.dtype])[0] for x in build(*params)]
            nodes = pruned(self.scope.nodes, [result.name for result in results])
        finally:
            self.scope = outer
        inputs = [described(param, [] if number < 2 else None) for number, param in enumerate(params)]
        return helper.make_graph(nodes, next(self._names), inputs, [described(result) for result in results])

    def loop(
        self, count: Any, carried: Sequence[Tensor], body: Callable[..., Sequence[Tensor]], running: Any = None
    ) -> list[Tensor]:
        """`body` maps the step's number and `carried` to their next values. With `running`, a flag comes first."""
        params = [self.fresh(dtype) for dtype in (torch.int64, torch.bool, *(x.dtype for x in carried))]

        def step(number: Tensor, flag: Tensor, *values: Tensor) -> list[Tensor]:
            return [*([flag] if running is None else []), *body(number, *values)]

        graph = self.subgraph(params, step, lambda: params[1])
        limit = None if count is None else self.value(count, torch.int64)
        # Values that a guard rejects might keep the loop from ending.
        start = self.checked(self.value(True if running is None else running, torch.bool))
        return self.node("Loop", [limit, start, *carried], [x.dtype for x in carried], body=graph)


def described(tensor: Tensor, shape: Sequence[Any] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, onnx_type(tensor.dtype), shape)


def every_node(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """At any depth."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from every_node(attribute.g.node)


def has_float64(nodes: Iterable[onnx.NodeProto]) -> bool:
    """Whether any of these makes one, from a constant or from another type."""
    return any(
        TensorProto.DOUBLE in (attribute.t.data_type, attribute.name == "to" and attribute.i)
        for node in every_node(nodes)
        for attribute in node.attribute
    )


def pruned(nodes: Sequence[onnx.NodeProto], results: Iterable[str]) -> list[onnx.NodeProto]:
    live, kept = set(results), []
    for node in reversed(nodes):
        if live.intersection(node.output):
            kept.append(node)
            live.update(name for inner in every_node([node]) for name in inner.input)
    return kept[::-1]


def rename(nodes: Iterable[onnx.NodeProto], names: dict[str, str]) -> None:
    for node in every_node(nodes):
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]


def finished(graph: Graph, results: Sequence[Tensor], names: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes that compute `results`, which get `names` and wait for the guards."""
    results = [graph.checked(result) for result in results]
    free, chosen = {name for node in graph.scope.nodes for name in node.output}, {}
    for result, name in zip(results, names, strict=True):
        own = result if result.name in free else graph.node("Identity", [result], [result.dtype])[0]
        free.discard(own.name)
        chosen[own.name] = name
    nodes = pruned(graph.scope.nodes, chosen)
    rename(nodes, chosen)
    return nodes


def unique(wanted: str, taken: set[str]) -> str:
    while wanted in taken:
        wanted += "_"
    taken.add(wanted)
    return wanted
