"""Decides, on every call of an `Op`, whether a recording still applies. It is generated, to keep that cheap."""

import array
import collections
import functools
import inspect
import operator
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from .._backends.portable.plan import always_raises
from .._capture.context import Context
from .._capture.function import Captured
from .._capture.identities import Identities
from .._capture.items import Items, item_of, picked
from .._capture.signature import Hole, is_plain
from .._capture.world import Read
from .._ir.graph import Depends, Kind
from .._ir.passes.floats import assumes_floats
from .._objects.functions import is_library
from .._objects.state import MISSING, Snapshot
from .._objects.state.slots import content, is_array
from .._objects.trees import is_sequence, is_table
from .._torch_private.apply import function_of
from .._torch_private.functions import base_of
from .._torch_private.nodes import hook_installer, running_node

# From the arguments to the values for the holes, or None if they don't fit.
Matcher = Callable[[tuple[Any, ...]], tuple[Any, ...] | None]
# Takes the arguments of a call before it runs. The result takes the call's output, and returns it.
Watch = Callable[[tuple[Any, ...]], Callable[[Any], Any]]


_DICT_VIEWS: tuple[type, ...] = (
    type({}.keys()),
    type({}.values()),
    type({}.items()),
    type(collections.OrderedDict().keys()),
)
# Capture sees every call of these. C code may call any other special method unseen.
_SEEN_METHODS = frozenset(("__init__", "__post_init__", "__call__", "__enter__", "__exit__", "__repr__", "__replace__"))
_SEEN_METHODS |= {"__eq__", "__hash__", "__getattr__", "__setattr__", "__delattr__", "__getstate__", "__setstate__"}


def _parts(value: Any) -> tuple[str, ...]:
    """The attributes that a call of `value` uses without naming them. Reloading a module in place changes the code."""
    kind = type(value)
    if kind is types.FunctionType and not is_library(value.__globals__.get("__name__", "")):
        return "__code__", "__defaults__", "__kwdefaults__"
    if kind is types.BuiltinMethodType and isinstance(value.__self__, dict | list):
        return ("__self__",)
    return {types.MethodType: ("__func__",), functools.partial: ("func", "args", "keywords")}.get(kind, ())


def _is_replaceable(value: Any) -> bool:
    """Whether `value` is no more than its type, its parts and its attributes."""
    kind: Any = type(value)
    if kind is types.FunctionType:
        return value.__name__ == "<lambda>" or "<locals>" in value.__qualname__
    if kind in (types.MethodType, types.CellType, types.SimpleNamespace, functools.partial):
        return True
    if kind.__new__ is not object.__new__ or is_library(str(kind.__module__)) or isinstance(value, torch.nn.Module):
        return False
    members = (item for cls in kind.__mro__ for item in vars(cls).items())
    return _SEEN_METHODS.issuperset(n for n, m in members if n.startswith("__") and type(m) is types.FunctionType)


def is_compared_by_identity(value: Any) -> bool:
    """Whether nothing inside `value` matters, other than through attributes whose reads are logged."""
    has_parts = inspect.isroutine(value) or isinstance(
        value, Mapping | list | collections.deque | set | functools.partial
    )
    return not (has_parts or type(value) in _DICT_VIEWS or _is_buffer(value))


def bytes_of(buffer: Any) -> bytes:
    return bytes(buffer) if isinstance(buffer, bytearray) else bytes(buffer.tobytes())


def _is_buffer(value: Any) -> bool:
    return isinstance(value, bytearray | array.array) or is_array(value)


def _users(reads: Iterable[Read]) -> list[Read]:
    """Capture also logs its look-ups on the class of its stand-in for `ctx`, which never changes."""
    return [read for read in reads if read.owner is not Context]


def _identity(read: Read) -> tuple[Any, ...]:
    """Each program may read other items of one container."""
    return id(read.owner), read.name, read.value if type(read.value) is Items else None


class Tests:
    """The conditions of a matcher, as Python source.

    No text of the user's goes into the source: every name and value is passed in as a constant.

    An object among the arguments that is `replaceable` may be replaced by one that gives the same answers to `reads`.
    So a config or a lambda that is made anew for each call is recorded once.
    """

    def __init__(self, examples: Sequence[Any], reads: Sequence[Read], replaceable: Collection[int]) -> None:
        self.examples, self.replaceable = examples, replaceable
        self.fixed_sizes = self.fixed_floats = False
        self.reads = list({_identity(read): read for read in _users(reads)}.values())
        self.tests: list[str] = []
        self.constants: dict[str, Any] = {"MISSING": MISSING}
        self.holes: dict[int, str] = {}
        # The name and the example of each object that may be replaced.
        self.replaced: list[tuple[str, Any]] = []
        self._open: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def arguments(self, template: tuple[Any, ...]) -> None:
        self.tests.append(f"len(args) == {len(template)}")
        for position, arg in enumerate(template):
            self.fits(f"args[{position}]", arg)

    def outside(self) -> None:
        """The examples' own objects are tested too, since the Function may also have reached them by a global."""
        self.replaceable = ()
        for read in self.reads:
            self.read(self.constant(read.owner), read)

    def build(self, results: Iterable[str]) -> Matcher:
        source = f"lambda args: ({''.join(f'{r}, ' for r in results)}) if {' and '.join(self.tests)} else None"
        made: Matcher = eval(source, self.constants)
        return made

    def fits(self, name: str, template: Any, seen: tuple[int, ...] = ()) -> None:
        add, constant = self.tests.append, self.constant
        inner = (*seen, id(template))
        if type(template) is Hole:
            self.hole(name, template)
        elif type(template) is Items:
            add(f"type({name}) is {constant(template.kind)}")
            for key, item in template.parts.items():
                self.fits(f"{constant(item_of)}({name}, {constant(key)})", item, inner)
        elif id(template) in seen:
            add(f"{name} is {self._open.get(id(template)) or constant(template)}")
        elif is_sequence(template) or is_table(template):
            # Its items are looked up one by one, so it gets a name.
            items = f"i{len(self.tests)}"
            add(f"type({items} := {name}) is {constant(type(template))} and len({items}) == {len(template)}")
            if is_table(template):
                add(f"list({items}) == {constant(list(template))}")
            for key, item in template.items() if is_table(template) else enumerate(template):
                self.fits(f"{items}[{constant(key)}]", item, inner)
        elif type(template) is float and template == 0:
            add(f"type({name}) is float and repr({name}) == {constant(repr(template))}")
        elif template is None:
            add(f"{name} is None")
        elif (is_plain(template) and template == template) or _is_plain_slice(template):
            add(f"type({name}) is {constant(type(template))} and {name} == {constant(template)}")
        elif function_of(template) is not None:
            add(f"{constant(function_of)}({name}) is {constant(function_of(template))}")
        elif id(template) in self.replaceable and _is_replaceable(template):
            self.replacement(name, template, inner)
        elif inspect.isroutine(template) or type(template) is functools.partial:
            equal = f"type({name}) is {constant(type(template))} and {name} == {constant(template)}"
            add(f"{name} is {constant(template)}" if type(template) is types.FunctionType else equal)
            for part in _parts(template):
                self.fits(f"{constant(template)}.{part}", getattr(template, part), inner)
        elif isinstance(template, Mapping | list | collections.deque):
            add(f"{name} is {constant(template)}")
            kind = dict if isinstance(template, Mapping) else list
            self.fits(f"{constant(kind)}({name})", kind(template), inner)
        elif type(template) in _DICT_VIEWS:
            add(f"type({name}) is {constant(type(template))}")
            self.fits(f"list({name})", list(template), inner)
        elif isinstance(template, set):
            add(f"{name} == {constant(set(template))}")
        elif _is_buffer(template):
            add(f"{name} is {constant(template)} and {constant(bytes_of)}({name}) == {constant(bytes_of(template))}")
        else:
            add(f"{name} is {constant(template)}")

    def replacement(self, name: str, template: Any, seen: tuple[int, ...]) -> None:
        own = self._open[id(template)] = f"o{len(self.tests)}"
        self.tests.append(f"type({own} := {name}) is {self.constant(type(template))}")
        self.replaced.append((own, template))
        parts = _parts(template)
        if type(template) is types.FunctionType:
            self.tests.append(f"{own}.__globals__ is {self.constant(template.__globals__)}")
            parts = ("__code__", "__defaults__", "__kwdefaults__", "__closure__")
        for part in (*parts, *(["__self__"] if type(template) is types.MethodType else [])):
            self.fits(f"{own}.{part}", getattr(template, part), seen)
        for read in self.reads:
            if read.owner is template:
                self.read(own, read, seen)
        del self._open[id(template)]

    def hole(self, name: str, hole: Hole) -> None:
        example, add, constant = self.examples[hole.index], self.tests.append, self.constant
        value = self.holes[hole.index] = f"v{hole.index}"
        if hole.kind is not Kind.TENSOR:
            add(f"type({value} := {name}) is {constant(type(example))}")
            if self.fixed_floats:
                self.tests.append(f"{value} == {constant(example)}")
            return
        kinds = (
            (torch.Tensor, torch.nn.Parameter)
            if type(example) is torch.nn.Parameter
            else (type(example), torch.nn.Parameter)
        )
        add(f"type({value} := {name}) in {constant(kinds)} and {value}.dtype is {constant(example.dtype)}")
        add(f"{value}.shape == {constant(example.shape)}" if self.fixed_sizes else f"{value}.ndim == {example.ndim}")
        add(f"{value}.layout is {constant(example.layout)} and {value}.is_nested is {example.is_nested}")
        add(f"{value}.is_cpu" if example.is_cpu else f"{value}.device == {constant(example.device)}")

    def same_tensors(self, names: Mapping[int, str], identities: Identities) -> None:
        """`names` are those of the tensors among the arguments, by their holes."""
        self.tests += [f"{names[index]} is {self.constant(tensor)}" for index, tensor in identities.shared.items()]
        self.tests += [f"{names[index]} is {names[first]}" for index, first in identities.repeats.items()]
        others = [name for index, name in names.items() if index not in {*identities.shared, *identities.repeats}]
        if identities.matter and others:
            outside = {id(tensor): tensor for tensor in identities.outside}
            ids = ", ".join(f"id({name})" for name in others)
            self.tests.append(f"len({{{ids}, *{self.constant(outside)}}}) == {len(others) + len(outside)}")

    def read(self, owner: str, read: Read, seen: tuple[int, ...] = ()) -> None:
        name = self.constant(read.name)
        if read.is_global:
            found = f"{owner}.get({name}, MISSING)"
        else:
            found = f"getattr({owner}, {name}, MISSING)" if read.name else f"{self.constant(content)}({owner})"
        self.fits(found, read.value, seen)


def _is_plain_slice(value: Any) -> bool:
    return type(value) is slice and all(type(n) in (int, type(None)) for n in (value.start, value.stop, value.step))


def matcher(template: tuple[Any, ...], examples: Sequence[Any], captured: Captured | None = None) -> Matcher:
    """Accepts arguments like `examples` in all that the guards of `captured` can see, while its reads still hold."""
    tests = Tests(examples, captured.reads, captured.replaceable) if captured else Tests(examples, (), ())
    if captured:
        tests.fixed_sizes = captured.specific_to >= Depends.SIZES or any(map(always_raises, captured.programs))
        tests.fixed_floats = captured.specific_to >= Depends.SCALARS and any(map(assumes_floats, captured.programs))
    tests.tests.append(f"{tests.constant(torch.get_default_dtype)}() is {tests.constant(torch.get_default_dtype())}")
    tests.arguments(template)
    tests.outside()
    if captured:
        tensors = {index: name for index, name in tests.holes.items() if isinstance(examples[index], torch.Tensor)}
        tests.same_tensors(tensors, captured.identities)
        for attribute in captured.absent:
            tests.tests += [f"not hasattr({name}, {tests.constant(attribute)})" for name in tensors.values()]
    return tests.build(tests.holes[index] for index in sorted(tests.holes))


def on_nodes(install: Callable[[Any], Any], captured: Captured) -> Callable[[Any], Any]:
    """A function that calls `install` on the autograd nodes behind a call's output, and returns that output."""
    marks_dirty = any(program.dirty for program in captured.programs)

    def attach(output: Any) -> Any:
        for tensor in output if type(output) is tuple else (output,):
            # The node of a view that was overwritten hangs on the view's base.
            if marks_dirty and torch.is_tensor(tensor) and (base := base_of(tensor)) is not None:
                tensor = base
            if (node := getattr(tensor, "grad_fn", None)) is not None:
                install(node)
        return output

    return attach


def is_backward(read: Read) -> bool:
    """Autograd looks these up when it runs them."""
    is_function = isinstance(read.owner, type) and issubclass(read.owner, torch.autograd.Function)
    return is_function and read.name in ("backward", "vjp")


def late_watch(
    captured: Captured, template: tuple[Any, ...], examples: Sequence[Any], on_change: Callable[[], None]
) -> Watch:
    """Generated code has backward, and the values that it reads, as they were at forward.

    The result calls `on_change` if they have changed when backward runs.
    """
    finder = Tests(examples, captured.reads, captured.replaceable)
    finder.arguments(template)
    late_owners = {id(read.owner) for read in captured.late_reads}
    replaced = {name: example for name, example in finder.replaced if id(example) in late_owners}
    owners_in = finder.build(replaced) if replaced else lambda args: ()
    tests = Tests((), [*captured.late_reads, *filter(is_backward, captured.reads)], captured.replaceable)
    tests.arguments(tuple(replaced.values()))
    tests.outside()
    unchanged = tests.build(())
    parts = [(position, part) for position, part in captured.kept_items if position < len(template)]

    def watch(args: tuple[Any, ...]) -> Callable[[Any], Any]:
        def kept() -> list[Any]:
            return [item for position, part in parts for item in picked(args[position], part)]

        owners, before = owners_in(args), kept()
        snapshot = Snapshot().add(*before) if parts else None

        def check(*grads: Any) -> None:
            is_changed = snapshot is not None and (snapshot.changes() or any(map(operator.is_not, kept(), before)))
            if is_changed or owners is None or unchanged(owners) is None:
                on_change()

        # After the node, since any hook that runs before it may set a value for it.
        return on_nodes(lambda node: node.register_hook(check), captured)

    if replaced or parts:
        return watch
    same_for_all = watch(()) if _users(captured.late_reads) else _backward_watch(unchanged, captured, on_change)
    return lambda args: same_for_all


def _backward_watch(unchanged: Matcher, captured: Captured, on_change: Callable[[], None]) -> Callable[[Any], Any]:
    """For a backward that reads nothing from outside. That is most of them, so this takes the cheapest hook."""

    def confirm(grads: Any) -> None:
        if unchanged(()) is None:
            on_change()

    def check(grad: Any) -> None:
        # This also runs where only the output's own gradient is wanted, and a pre-hook doesn't.
        if unchanged(()) is None:
            running_node().register_prehook(confirm)

    return on_nodes(hook_installer(check), captured)
