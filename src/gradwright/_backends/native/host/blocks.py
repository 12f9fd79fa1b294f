"""Writes forward or backward as a C++ function."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from ...._findings.finding import Location
from ...._findings.text import Lines
from ...._ir.effects import has_effect
from ...._ir.graph import Aten, Block, Call, Guard, If, Kind, Loop, Node, Prim, Value, uses, values_in
from ...._ir.passes.aliases import Aliases
from ...._ir.primitives import MATH
from ...._ir.text import Names
from ...._torch_private.operators import schema
from ..cuda.rounding import named_devices
from ..fusion.gather import schedule
from ..fusion.groups import Group
from ..fusion.stages import Plan
from ..fusion.sweeps import NOTE_TRIP, Sweep
from ..syntax import SCALAR_TYPES, UNBOX, literal, source_comment, string
from .declarations import Declarations

_INFIX = {"add": "+", "sub": "-", "and": "&&", "or": "||"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# Any other primitive is the runtime's function of its name.
_PRIMITIVES = {name: f"{{}} {sign} {{}}" for name, sign in _INFIX.items()}
_PRIMITIVES |= {name: f"__builtin_{name}({{}})" for name in MATH}
_PRIMITIVES |= {name: f"gw::py::{name}({{}}, {{}})" for name in ("truediv", "mul", "floordiv", "mod", "min", "max")}
_PRIMITIVES |= {
    "neg": "-{}",
    "not": "!{}",
    "abs": "gw::py::abs({})",
    "pow": "__builtin_pow({}, {})",
    "float": "double({})",
    "floor": "gw::py::to_int(__builtin_floor({}))",
    "ceil": "gw::py::to_int(__builtin_ceil({}))",
    "round": "gw::py::to_int(__builtin_rint({}))",
    "int": "gw::py::to_int({})",
    "ints": "{}",
    "tensors": "{}",
}
_LISTS = {"int": "ints", "SymInt": "ints", "float": "floats", "bool": "bools", "Tensor": "tensors"}
_LISTS |= {"Optional[Tensor]": "optional_tensors", "number": "scalars"}
_LIST_PRIMITIVES = {"ints": "int", "from_ints": "int", "tensors": "Tensor", "from_floats": "float"}
_LIST_PRIMITIVES["transposed"] = "Tensor"
_GRADIENTS = ["Tensor", "Tensor", "Optional[Tensor]", "", ""]


def _reads(item: Node | Group) -> list[Value]:
    return [value for node in item.nodes for value in uses(node)] if isinstance(item, Group) else list(uses(item))


def _always_runs(item: Node | Group) -> bool:
    if isinstance(item, Group):
        return item.sweep is not None and has_effect(item.sweep.loop)
    return has_effect(item)


def _fused(arguments: list[str]) -> str:
    return f"gw::fused({', '.join(arguments)})"


def _not_all(tests: list[str]) -> str:
    return f"!({' && '.join(tests)})" if len(tests) > 1 else f"!{tests[0]}"


class _Demand:
    """Which gradients need each value and each item. Whatever has an effect is needed by all."""

    def __init__(self, items: Sequence[Node | Group] = (), results: Sequence[Any] = ()) -> None:
        self.everything = frozenset(index for index, result in enumerate(results) if result is not None)
        self.needers: dict[Value | Node | Group, frozenset[int]] = {}
        for index, result in enumerate(results):
            self._add(values_in(result), frozenset((index,)))
        for item in reversed(items):
            needers = self._note(item, self.everything)
            if isinstance(item, Group):
                for node in reversed(item.nodes):
                    self._note(node, needers)
            # A kernel takes all its inputs, whichever of its results are wanted.
            own = item.defined if isinstance(item, Group) else ()
            self._add((value for value in _reads(item) if value not in own), needers)

    def _add(self, values: Iterable[Value], needers: frozenset[int]) -> None:
        for value in values:
            self.needers[value] = self.needers.get(value, frozenset()) | needers

    def _note(self, item: Node | Group, around: frozenset[int]) -> frozenset[int]:
        wanted = frozenset().union(*(self.needers.get(value, ()) for value in item.results))
        needers = self.needers[item] = around if _always_runs(item) else wanted
        if isinstance(item, Node):
            self._add(uses(item), needers)
        return needers

    def test(self, subject: Value | Node | Group, around: Group | None = None) -> str:
        """The condition under which it is needed. Empty if that is whenever `around` it is."""
        needers = self.needers.get(subject, frozenset())
        if needers == (self.needers.get(around, self.everything) if around else self.everything):
            return ""
        return " || ".join(f"needed[{i}]" for i in sorted(needers))


class FunctionWriter:
    def __init__(self, block: Block, declarations: Declarations, *, is_rare: bool = False) -> None:
        """One that `is_rare` gets no kernels."""
        self.root, self.declarations, self.is_rare = block, declarations, is_rare
        self.aliases, self.names, self.out = Aliases(block), Names(), Lines("  ")
        self.declared: set[Value] = set()
        self.location: Location | None = None
        self.demand, self.trips = _Demand(), ""

    def write(self, name: str, *, is_backward: bool) -> str:
        needed = ", const bool* needed" if is_backward else ""
        start = "" if self.declarations.is_optimised else "GW_RARE "
        with self.out.nested(f"{start}void {name}(const gw::Value* in, gw::Value* out{needed}) {{", "}"):
            for index, value in enumerate(self.root.params):
                kind = f"const {SCALAR_TYPES.get(value.kind, 'gw::Value&')}"
                self.out.add(f"{kind} {self.names[value]} = {self.unboxed(value, f'in[{index}]')};")
            items = self.scheduled(self.root)
            if is_backward:
                self.demand = _Demand(items, self.root.results)
            self.items(items, self.root.results)
            for index, result in enumerate(self.root.results):
                if result is not None:
                    self.out.add(f"out[{index}] = {self.arg(result)};")
        return str(self.out)

    def scheduled(self, block: Block) -> Sequence[Node | Group]:
        return block.nodes if self.is_rare else schedule(block, self.aliases)

    def unboxed(self, value: Value, expression: str) -> str:
        return f"{expression}.{UNBOX[value.kind]}()" if value.kind in UNBOX else expression

    def arg(self, arg: Any, element: str = "") -> str:
        if isinstance(arg, tuple):
            return f"gw::{_LISTS[element]}({{{', '.join(map(self.arg, arg))}}})"
        return self.names[arg] if isinstance(arg, Value) else literal(arg)

    def declare(self, values: Sequence[Value]) -> None:
        for value in values:
            if value not in self.declared:
                self.declared.add(value)
                self.out.add(f"{SCALAR_TYPES.get(value.kind, 'gw::Value')} {self.names[value]}{{}};")

    def assign(self, value: Value, expression: str) -> None:
        kind = "" if value in self.declared else f"{SCALAR_TYPES.get(value.kind, 'gw::Value')} "
        self.declared.add(value)
        self.out.add(f"{kind}{self.names[value]} = {expression};")

    def items(self, items: Sequence[Node | Group], kept: list[Any], around: Group | None = None) -> None:
        """Write `items`, freeing each of their tensors after its last use unless it is among `kept`."""
        last_use = {value: index for index, item in enumerate(items) for value in (*item.results, *_reads(item))}
        freed: dict[int, list[Value]] = {}
        for value in (value for item in items for value in item.results):
            if value.kind in (Kind.TENSOR, Kind.TENSORS) and value not in kept:
                freed.setdefault(last_use[value], []).append(value)
        for index, item in enumerate(items):
            test = self.demand.test(item, around)
            with contextlib.ExitStack() as scopes:
                mode = (item.nodes[0] if isinstance(item, Group) else item).grad_mode
                sets_mode = (
                    mode is not None
                    and around is None
                    and (isinstance(item, Group | Aten) or has_effect(item))
                    and not isinstance(item, Guard)
                )
                if test or sets_mode:
                    self.declare(item.results)
                    scopes.enter_context(self.out.nested(f"if ({test}) {{" if test else "{", "}"))
                    self.out.add(
                        *(["gw::EnableGrad enable_grad;" if mode else "gw::NoGrad no_grad;"] if sets_mode else [])
                    )
                self.group(item) if isinstance(item, Group) else self.node(item)
            if index in freed and index + 1 < len(items):
                self.out.add(" = ".join([*(self.names[value] for value in freed[index]), "{};"]))

    def block(self, block: Block, targets: Sequence[Value]) -> None:
        self.items(self.scheduled(block), block.results)
        pairs = [(t, r) for t, r in zip(targets, block.results, strict=True) if t is not r]
        # A loop's variables may trade places.
        copies = {r: Value(r.kind, name="previous") for _, r in pairs if any(r is t for t, _ in pairs)}
        for source, copy in copies.items():
            self.assign(copy, self.names[source])
        for target, result in pairs:
            self.assign(target, self.arg(copies.get(result, result)))

    def group(self, group: Group) -> None:
        plan = Plan(group)
        kernel = self.declarations.kernel(plan)
        self.declare(group.results)
        if kernel is None:
            return self.items(group.nodes, group.results, group)
        lists = [
            [f"&{self.names[given.tensor]}" for given in plan.inputs],
            [f"double({self.names[value]})" for value in plan.numbers],
            [self.destination(output.tensor, group) for output in plan.outputs],
        ]
        arguments = [kernel, *(f"{{{', '.join(items)}}}" for items in lists)]
        for value in group.results:
            if value in group.dtypes:
                self.assign(value, literal(group.dtypes[value]))
        if group.sweep:
            arguments.append(f"&{self.count_trips(group.sweep, plan)}")
        tests, self.location = [self.condition(value, dtype) for value, dtype in group.conditions], None
        if self.declarations.for_cuda:
            return self.on_either_device(plan, arguments)
        tests += [*(self.is_cpu(device) for device in group.devices if device.type != "cpu"), _fused(arguments)]
        with self.out.nested(f"if ({_not_all(tests)}) {{", "}"):
            self.items(group.nodes, group.results, group)

    def on_either_device(self, plan: Plan, arguments: list[str]) -> None:
        """A CUDA kernel that has yet to prove itself runs, and then leaves the call to ATen and is compared with it."""
        group, attempt = plan.group, self.names.fresh("attempt")
        tests = [self.condition(value, dtype) for value, dtype in group.conditions if value.kind is not Kind.DEVICE]
        # `type_as` takes the device of a tensor.
        named = [value for value, _ in group.conditions if value.kind in (Kind.DEVICE, Kind.TENSOR)]
        on_cpu = " && ".join([*map(self.is_cpu, [*named, *group.devices]), _fused(arguments)])
        devices = ", ".join(map(self.device, [*named, *named_devices(group)]))
        tests.append(f"({on_cpu} || {attempt}.fused({{{devices}}}, {', '.join(arguments)}))")
        start = f"gw::CudaAttempt {attempt}({self.declarations.cuda_kernel(plan)})"
        with self.out.nested(f"if ({start}; {_not_all(tests)}) {{", "}"):
            self.items(group.nodes, group.results, group)
            self.out.add(f"{attempt}.compare();")

    def device(self, named: Any) -> str:
        is_tensor = isinstance(named, Value) and named.kind is Kind.TENSOR
        return f"gw::device({self.arg(named)})" if is_tensor else self.arg(named)

    def is_cpu(self, named: Any) -> str:
        return f'gw::device_is({self.device(named)}, "cpu")'

    def condition(self, value: Value, dtype: Any) -> str:
        name = self.names[value]
        if value.kind is Kind.DEVICE:
            return self.is_cpu(value)
        return f"{f'gw::dtype({name})' if value.kind is Kind.TENSOR else name} == {literal(dtype)}"

    def destination(self, value: Value, group: Group) -> str:
        if value not in group.results:
            return "nullptr"
        test = self.demand.test(value, group)
        return f"{test} ? &{self.names[value]} : nullptr" if test else f"&{self.names[value]}"

    def count_trips(self, sweep: Sweep, plan: Plan) -> str:
        """Runs the numbers of the loop ahead of its kernel. Returns the name of what they are noted in."""
        self.trips, declared = self.names.fresh("trips"), set(self.declared)
        self.out.add(f"gw::Trips {self.trips};")
        with self.out.nested("{", "}"):
            self.node(sweep.counting_loop([given.part.index for given in plan.inputs if given.part], plan.trip_numbers))
        self.declared = declared
        return self.trips

    def node(self, node: Node) -> None:
        if node.location != self.location:
            self.location = node.location
            self.out.add(source_comment(node.location))
        if isinstance(node, Aten):
            self.aten(node)
        elif isinstance(node, Prim) and node.name == NOTE_TRIP:
            self.out.add(f"{self.trips}.add({{{', '.join(f'double({self.arg(a)})' for a in node.args)}}});")
        elif isinstance(node, Prim):
            self.primitive(node)
        elif isinstance(node, Call):
            self.call(node)
        elif isinstance(node, Guard):
            self.out.add(f"gw::guard({self.arg(node.args[0])}, {string(node.failure)});")
        elif isinstance(node, If):
            self.declare(node.results)
            with self.out.nested(f"if ({self.arg(node.args[0])}) {{"):
                self.block(node.then, node.results)
            with self.out.nested("} else {", "}"):
                self.block(node.orelse, node.results)
        else:
            assert isinstance(node, Loop)
            for result, param, first in zip(node.results, node.body.params, node.args, strict=True):
                self.names.assign(param, self.names[result])
                self.assign(result, self.arg(first))
                self.declared.add(param)
            with self.out.nested(f"while ({self.names[node.results[0]]}) {{", "}"):
                self.block(node.body, node.body.params)

    def call(self, node: Call) -> None:
        callees, chosen = self.declarations.callees, ""
        for program in reversed(node.programs):
            name = callees.setdefault(program, f"callee{len(callees)}")
            tests = [f"{'!' * (not flag)}gw::requires_grad({self.arg(node.args[i])})" for i, flag in program.needs]
            chosen = f"{' && '.join(tests)} ? {name} : {chosen}" if tests and chosen else name
        self.assign(node.results[0], f"gw::call({chosen}, {{{', '.join(map(self.arg, node.args))}}})")

    def aten(self, node: Aten) -> None:
        elements = [formal.type.removeprefix("Optional[").partition("[")[2] for formal in schema(node.op).formals]
        elements = ["Optional[Tensor]" if e.startswith("Optional") else e.rstrip("]") for e in elements]
        call = f"{self.declarations.operator(node.op)}({{{', '.join(map(self.arg, node.args, elements))}}})"
        if len(node.results) == 1:
            self.assign(node.results[0], self.unboxed(node.results[0], call))
        elif node.results:
            self.declare(node.results)
            with self.out.nested("{", "}"):
                self.out.add(f"gw::Value results = {call};")
                for index, value in enumerate(node.results):
                    self.assign(value, self.unboxed(value, f"gw::get(results, {index})"))
        else:
            self.out.add(f"{call};")

    def primitive(self, node: Prim) -> None:
        is_autograd = node.name in ("gradients", "pulled_back")
        elements = _GRADIENTS if is_autograd else [_LIST_PRIMITIVES.get(node.name, "")] * len(node.args)
        args = list(map(self.arg, node.args, elements))
        if node.name in ("mul", "floordiv", "mod", "min", "max") and node.results[0].kind is Kind.INT:
            args = [
                text if isinstance(arg, Value) else f"int64_t{{{text}}}"
                for arg, text in zip(node.args, args, strict=True)
            ]
        template = _PRIMITIVES.get(node.name)
        call = template.format(*args) if template else f"gw::{node.name}({', '.join(args)})"
        if node.results:
            self.assign(node.results[0], self.unboxed(node.results[0], call) if node.name == "get" else call)
        else:
            self.out.add(f"{call};")
