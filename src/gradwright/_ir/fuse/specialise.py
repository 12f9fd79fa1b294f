"""Rewrites a trace for the dtypes, ranks and `requires_grad` flags of its example. Sizes stay free.

Questions about shapes are answered from the sizes of the inputs, so that no tensor has to exist for them. Each operator
that a unit could hold becomes a `Known`. `calls.py` and `control.py` add Functions, branches and loops to this.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..builder import substituted
from ..derive.choice import rule_for
from ..effects import written
from ..facts import data_read_by, is_elementwise, name_of, stops_gradient
from ..graph import Aten, Block, Guard, Kind, Node, Prim, Value, values_in
from ..primitives import PRIMITIVES
from ..typed.builder import Typed, Untyped, is_float, is_tensor, key_of
from ..typed.nodes import Known
from ..typed.operators import (
    REDUCTIONS,
    RESHAPES,
    aten,
    changes_nothing,
    is_thin,
    is_view,
    reduced_axes,
    typed_node,
    with_defaults,
)
from .devices import Elsewhere
from .memory import Memory, shared

_LISTS = (Kind.INTS, Kind.TENSORS)
_OF_TYPES = ("dim", "dtype", "size", "sizes", "numel", "is_floating_point", "is_complex")


class Specialiser:
    def __init__(
        self, root: Block, examples: Sequence[Any], device: torch.device, *, grad_enabled: bool, is_certain: bool
    ) -> None:
        """With `is_certain`, the caller sees to it that the inputs have the examples' dtypes, ranks and flags."""
        given = dict(zip(root.params, examples, strict=True))
        tensors = {value: example for value, example in given.items() if is_tensor(value)}
        self.typed = Typed({value: example for value, example in given.items() if value not in tensors}, device)
        self.typed.certain.update(tensors if is_certain else ())
        self.root, self.memory, self.grad_enabled = root, Memory(root), grad_enabled
        self.elsewhere = Elsewhere(root, device, (v for v, example in tensors.items() if example.device != device))
        # The new value, constant or tuple for each value of the trace.
        self.renamed: dict[Value, Any] = {}
        # The tensors that should need a gradient, which each unit checks. And those that certainly need none.
        self.active = {value for value, example in tensors.items() if example.requires_grad}
        self.inert = {
            value
            for value in tensors.keys() - self.active
            if not is_float(value) or (is_certain and not self.memory.is_written(value))
        }
        # For a list of tensors: the one tensor whose rows they are.
        self.rows: dict[Value, Value] = {}
        # Whether only nodes that a unit can hold may be added, and whether they are those of a Function.
        self.is_strict = self.in_function = False

    def arg(self, arg: Any) -> Any:
        return self.typed.canonical(substituted(arg, self.renamed))

    def whole(self, original: Any) -> Any:
        """As `arg`, but a list is one value."""
        arg = self.arg(original)
        if not (isinstance(original, Value) and isinstance(arg, tuple)):
            return arg
        result = Value(original.kind)
        self.typed.nodes.append(Prim((arg,), [result], self.typed.where, original.kind.value))
        self.note_flags([result], self.active.intersection(values_in(arg)), False)
        return result

    @contextlib.contextmanager
    def strictly(self, body: list[Node], *, in_function: bool = False) -> Iterator[None]:
        before = self.is_strict, self.in_function
        self.is_strict, self.in_function = True, in_function
        try:
            with self.typed.diverted(body):
                yield
        finally:
            self.is_strict, self.in_function = before

    def is_enabled(self, node: Node) -> bool:
        return self.grad_enabled and node.grad_mode is not False and not self.in_function

    def has_callers_mode(self, node: Node) -> bool:
        return self.is_enabled(node) or not self.grad_enabled

    def is_volatile(self, node: Node) -> bool:
        values = [*values_in(node.args), *node.results]
        return not self.in_function and any(self.memory.is_volatile(value, node) for value in values)

    def note_flags(self, results: Sequence[Value], is_active: object, is_inert: object) -> None:
        for value in results:
            if is_tensor(value) and not is_float(value):
                self.inert.add(value)
            elif value.kind in (Kind.TENSOR, Kind.TENSORS) and (is_active or is_inert):
                (self.active if is_active else self.inert).add(value)

    def nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.typed.where = node.location
            self.node(node)

    def node(self, node: Node) -> None:
        if isinstance(node, Aten):
            self._operator(node)
        elif isinstance(node, Prim):
            self._primitive(node)
        elif isinstance(node, Guard) and (condition := self.arg(node.args[0])) is not True:
            self.typed.nodes.append(replace(node, args=(condition,), grad_mode=None, region=None))
            self.typed.equal.update({condition: True} if isinstance(condition, Value) else {})

    def keep(self, node: Node) -> None:
        """Adds `node` as it is, for autograd to deal with."""
        if self.is_strict:
            raise Untyped(f"{getattr(node, 'name', 'this')} isn't fused")
        args = tuple(map(self.arg if isinstance(node, Aten) else self.whole, node.args))
        is_written = any(map(self.memory.is_written, node.results))
        self.renamed.update(zip(node.results, self.add_plain(replace(node, args=args), is_written), strict=True))

    def add_plain(self, node: Node, is_written: bool = False) -> list[Value]:
        """As `keep`, for a node over new values. Its results are only patterns for those that are returned."""
        mode = node.grad_mode if self.grad_enabled else None
        node = replace(node, results=[replace(value) for value in node.results], grad_mode=mode, region=None)
        read = [value for value in data_read_by(node) if value.kind in (Kind.TENSOR, Kind.TENSORS)]
        # A view under `no_grad` still says that it requires a gradient.
        passes = (self.is_enabled(node) or bool(shared(node))) and not stops_gradient(node)
        is_active = passes and not self.active.isdisjoint(read)
        self.note_flags(node.results, is_active, not is_written and (not passes or self.inert.issuperset(read)))
        for value in written(node) if is_active and self.is_enabled(node) else ():
            while value not in self.active:
                self.active.add(value)
                maker = self.typed.makers.get(value)
                value = next(iter(shared(maker)), value) if maker else value
        if name_of(node) in ("requires_grad", "detach") and isinstance(node, Aten) and not node.results:
            (self.active.add if node.args[1:] == (True,) else self.active.discard)(node.args[0])
        self.typed.add(node)
        return node.results

    # Numbers.

    def _primitive(self, node: Prim) -> None:
        answer = self._answer(node, self.arg(node.args))
        if answer is NotImplemented:
            self.keep(node)
        else:
            self.renamed[node.results[0]] = answer

    def _answer(self, node: Prim, args: tuple[Any, ...]) -> Any:
        typed, name = self.typed, node.name
        if name in _OF_TYPES and not list(values_in(args[1:])):
            dims, dtype = typed.shape(args[0]), args[0].dtype
            if name == "size":
                return dims[args[1]] if -len(dims) <= args[1] < len(dims) else NotImplemented
            if name == "numel":
                return typed.product(dims)
            return {"dim": len(dims), "dtype": dtype, "sizes": dims}.get(name, getattr(dtype, name, None))
        if name == "device":
            return NotImplemented if self.elsewhere.has(node.args) else typed.device
        if name in ("autocast_enabled", "grad_enabled"):
            return name == "grad_enabled" and self.is_enabled(node)
        if name == "requires_grad" and not self.in_function and (args[0] in self.inert or args[0] in typed.certain):
            return args[0] in self.active if not self.memory.is_written(node.args[0]) else NotImplemented
        if name in ("ints", "tensors"):
            return args[0]
        if name == "length" and args[0] in self.rows:
            return typed.shape(self.rows[args[0]])[0]
        if args and isinstance(args[0], tuple):
            return self._of_list(name, args)
        is_number = all(v.kind not in (Kind.TENSOR, *_LISTS) for v in (*values_in(args), *node.results))
        is_pure = PRIMITIVES[name].stable and args and node.results
        return typed.number(name, *args, kind=node.results[0].kind) if is_number and is_pure else NotImplemented

    def _of_list(self, name: str, args: tuple[Any, ...]) -> Any:
        items, *more = args
        if name == "same_ints" and isinstance(more[0], tuple):
            same: Any = len(items) == len(more[0])
            for pair in zip(items, more[0], strict=False) if same else ():
                equal = self.typed.number("eq", *pair)
                same = equal if same is True else same if equal is True else self.typed.number("and", same, equal)
            return same
        if name in ("length", "get", "slice", "concat") and not any(isinstance(arg, Value) for arg in more):
            with contextlib.suppress(IndexError):
                return PRIMITIVES[name].run(*args)
        return NotImplemented

    # Operators.

    def _operator(self, node: Aten) -> None:
        args = self.arg(node.args)
        if self.elsewhere.has([node.args, node.results]):
            return self.keep(node)
        if not self.is_volatile(node) and len(node.results) == 1:
            try:
                with self.typed.attempt():
                    is_exposed = not self.in_function and self.memory.is_exposed(node.results[0])
                    is_returned = is_exposed and self.memory.is_returned(node.results[0])
                    self.renamed[node.results[0]] = self.simplified(replace(node, args=args), is_exposed, is_returned)
                return
            except Untyped:
                if self.is_strict:
                    raise
        self.keep(node)
        if (
            node.name == "unbind"
            and isinstance(args[1], int)
            and not self.is_volatile(node)
            and self.has_callers_mode(node)
        ):
            self.rows[self.renamed[node.results[0]]] = self.moved(args[0], args[1], 0)

    def op(self, op: Any, *args: Any, grad_mode: bool | None = None) -> Value:
        """Adds an operator of our own."""
        node = Aten(with_defaults(op, args), [Value(Kind.TENSOR)], self.typed.where, op, grad_mode=grad_mode)
        return self.simplified(node, False)

    def moved(self, tensor: Value, source: int, target: int) -> Value:
        order = list(range(len(self.typed.shape(tensor))))
        order.insert(target % len(order), order.pop(source))
        return self.op(aten.permute.default, tensor, tuple(order))

    def simplified(self, node: Aten, is_exposed: bool, is_returned: bool = True) -> Value:
        """Adds `node`, which is over new values. An exposed result stays a tensor of its own, with eager's history."""
        if (found := self._respelled(node, is_exposed)) is not None:
            return found
        typed, known = self.typed, typed_node(self.typed, node)
        read = [value for value in data_read_by(known) if is_tensor(value)]
        is_enabled, is_inert = self.is_enabled(node), self.in_function or self.inert.issuperset(read)
        known.grad_mode = None if is_enabled or is_inert or not self.grad_enabled else False
        # Whether its history is nothing to the user.
        is_unseen = is_inert or (is_enabled and not is_exposed)
        inner = typed.makers.get(read[0]) if known.name in RESHAPES else None
        if is_unseen and isinstance(inner, Known) and inner.name == "view":
            known = typed_node(typed, replace(known, args=(inner.args[0], known.args[1])))
        is_same = changes_nothing(typed, known) or (known.name == "detach" and is_inert)
        if is_same and (known.name == "to" or (is_unseen and not (is_exposed and is_returned))):
            source: Value = known.args[0]
            return source
        if (is_inert or not is_enabled) and (found := self._with_rows(known)) is not None:
            return found
        result = known.results[0]
        has_flow = is_float(result) and known.name != "detach" and not is_inert
        if has_flow and is_enabled and not self.active.isdisjoint(read):
            known.rule = rule_for(typed, known, self.active)
        is_product = known.name in ("linear", "mm") and not self.is_strict
        lacks_rule = (
            has_flow and known.rule is None and (not self.active.isdisjoint(read) if is_enabled else is_view(known))
        )
        if is_product or lacks_rule:
            if self.is_strict:
                raise Untyped(f"{known.name} has no rule")
            (plain,) = self.add_plain(
                Aten(known.args, known.results, known.location, known.op, grad_mode=known.grad_mode)
            )
            typed.dims[plain] = typed.shape(result)
            return plain
        self.note_flags([result], known.rule, not (has_flow and is_enabled))
        if result in self.inert and not (is_exposed or self.in_function):
            earlier: Value = typed.known.setdefault((known.op, key_of(known.args)), result)
            if earlier is not result:
                return earlier
        typed.add(known)
        return result

    def _respelled(self, node: Aten, is_exposed: bool) -> Value | None:
        """For an operator that a kernel can hold only as several others."""
        first, named, mode = node.args[0], node.named, node.grad_mode
        if (
            node.name == "stack"
            and first in self.rows
            and isinstance(named["dim"], int)
            and self.has_callers_mode(node)
        ):
            return self.op(aten.clone.default, self.moved(self.rows[first], 0, named["dim"]), torch.contiguous_format)
        # The parts would be rounded to a narrower dtype than the whole.
        tensors = list(filter(is_tensor, node.args))
        if not (tensors and is_float(tensors[0])) or any(tensor.dtype is not tensors[0].dtype for tensor in tensors):
            return None
        if node.name in ("add", "sub") and is_tensor(named["other"]) and key_of(named["alpha"]) != key_of(1):
            term = self.op(aten.mul.Scalar, named["other"], named["alpha"], grad_mode=mode)
        elif node.name == "addcmul":
            factor = self.op(aten.mul.Scalar, named["tensor1"], named["value"], grad_mode=mode)
            term = self.op(aten.mul.Tensor, factor, named["tensor2"], grad_mode=mode)
        else:
            return None
        op = aten.sub.Tensor if node.name == "sub" else aten.add.Tensor
        return self.simplified(replace(node, op=op, args=(first, term, 1)), is_exposed)

    def _with_rows(self, node: Known) -> Value | None:
        """A kernel can go on from a reduction only while the reduced dimensions are kept, so they are dropped late."""
        typed, dims = self.typed, self.typed.shape(node.results[0])
        if node.name in REDUCTIONS and node.named.get("keepdim") is False and dims:
            rank = len(typed.shape(node.args[0]))
            if reduced_axes(node.named, rank) != tuple(range(len(dims), rank)):
                return None
            args = tuple({**node.named, "keepdim": True}.values())
        elif is_elementwise(node) and dims:
            views = {arg: typed.makers.get(arg) for arg in node.args if is_tensor(arg) and arg.shape}
            bases = {
                view: maker.args[0]
                for view, maker in views.items()
                if isinstance(maker, Known) and maker.name == "view"
            }
            shapes = {typed.shape(base) for base in bases.values()}
            if len(bases) < len(views) or len(shapes) != 1 or any(typed.shape(view) != dims for view in views):
                return None
            (shape,) = shapes
            if len(shape) <= len(dims) or not is_thin(shape, dims):
                return None
            args = substituted(node.args, bases)
        else:
            return None
        return self.op(aten.view.default, self.op(node.op, *args, grad_mode=node.grad_mode), dims)
