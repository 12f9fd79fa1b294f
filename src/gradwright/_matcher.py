"""Decides, on every call of an `Op`, whether a recording still applies. It is generated, to keep that cheap."""

import collections
import functools
import inspect
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from ._capture.function import Captured
from ._capture.signature import Hole, is_plain
from ._capture.world import Read, is_library
from ._ir.graph import Depends, Kind
from ._state import MISSING, Snapshot
from ._torch_private import function_of
from ._trees import is_sequence

# From the arguments to the values for the holes, or None if they don't fit.
Matcher = Callable[[tuple[Any, ...]], tuple[Any, ...] | None]


class _Tests:
    """No text of the user's goes into the source: every name and value is passed in as a constant."""

    def __init__(self, examples: Sequence[Any], level: Depends) -> None:
        self.examples, self.level = examples, level
        self.tests: list[str] = []
        self.constants: dict[str, Any] = {"MISSING": MISSING}
        self.holes: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def fits(self, name: str, template: Any, seen: tuple[int, ...] = ()) -> None:
        add, constant = self.tests.append, self.constant
        if type(template) is Hole:
            self.hole(name, template)
        elif (is_sequence(template) or type(template) is dict) and id(template) not in seen:
            # Its items are looked up one by one, so it gets a name.
            items = f"i{len(self.tests)}"
            add(f"type({items} := {name}) is {constant(type(template))} and len({items}) == {len(template)}")
            if type(template) is dict:
                add(f"list({items}) == {constant(list(template))}")
            for key, item in template.items() if type(template) is dict else enumerate(template):
                self.fits(f"{items}[{constant(key)}]", item, (*seen, id(template)))
        elif is_plain(template) and template == template:
            add(f"type({name}) is {constant(type(template))} and {name} == {constant(template)}")
        elif function_of(template) is not None:
            add(f"{constant(function_of)}({name}) is {constant(function_of(template))}")
        elif inspect.isroutine(template) or type(template) is functools.partial:
            add(f"type({name}) is {constant(type(template))} and {name} == {constant(template)}")
            if id(template) not in seen:
                self.inside_callable(template, (*seen, id(template)))
        elif isinstance(template, Mapping | collections.deque) and id(template) not in seen:
            add(f"{name} is {constant(template)}")
            kind = dict if isinstance(template, Mapping) else list
            self.fits(f"{constant(kind)}({name})", kind(template), (*seen, id(template)))
        elif type(template) is set:
            add(f"{name} == {constant(set(template))}")
        elif type(template).__name__ == "ndarray":
            add(f"{name} is {constant(template)} and {name}.tobytes() == {constant(template.tobytes())}")
        else:
            add(f"{name} is {constant(template)}")

    def inside_callable(self, function: Any, seen: tuple[int, ...]) -> None:
        """What a call uses without reading it by name. A module that is reloaded in place gets new code this way."""
        function = getattr(function, "__func__", function)
        parts: tuple[str, ...] = ()
        if type(function) is functools.partial:
            parts = ("func", "args", "keywords")
        elif type(function) is types.FunctionType and not is_library(function.__globals__.get("__name__", "")):
            parts = ("__code__", *(part for part in ("__defaults__", "__kwdefaults__") if getattr(function, part)))
        elif isinstance(getattr(function, "__self__", None), dict | list):
            parts = ("__self__",)
        for part in parts:
            self.fits(f"{self.constant(function)}.{part}", getattr(function, part), seen)

    def hole(self, name: str, hole: Hole) -> None:
        example, add, constant = self.examples[hole.index], self.tests.append, self.constant
        value = self.holes[hole.index] = f"v{hole.index}"
        if hole.kind is not Kind.TENSOR:
            add(f"type({value} := {name}) is float")
            self.tests += [f"{value} == {constant(example)}"] * (self.level >= Depends.SCALARS)
            return
        kinds = (
            (torch.Tensor, torch.nn.Parameter)
            if type(example) is torch.nn.Parameter
            else (type(example), torch.nn.Parameter)
        )
        add(f"type({value} := {name}) in {constant(kinds)} and {value}.dtype is {constant(example.dtype)}")
        add(
            f"{value}.shape == {constant(example.shape)}"
            if self.level >= Depends.SIZES
            else f"{value}.ndim == {example.ndim}"
        )
        add(f"{value}.is_cpu" if example.is_cpu else f"{value}.device == {constant(example.device)}")

    def read(self, read: Read) -> None:
        owner, name = self.constant(read.owner), self.constant(read.name)
        if read.is_global:
            self.fits(f"{owner}.get({name}, MISSING)", read.value)
        else:
            self.fits(f"getattr({owner}, {name}, MISSING)" if read.name else f"{owner}.cell_contents", read.value)


def matcher(
    template: tuple[Any, ...],
    examples: Sequence[Any],
    level: Depends,
    reads: Sequence[Read],
    absent: Collection[str] = (),
) -> Matcher:
    """Accepts arguments like `examples` in what guards of this `level` can see, while all of `reads` still hold.

    No tensor among them may have an attribute in `absent`.
    """
    tests = _Tests(examples, level)
    tests.tests.append(f"{tests.constant(torch.get_default_dtype)}() is {tests.constant(torch.get_default_dtype())}")
    for position, arg in enumerate(template):
        tests.fits(f"args[{position}]", arg)
    for read in {(id(read.owner), read.name): read for read in reads}.values():
        tests.read(read)
    tensors = [name for index, name in tests.holes.items() if isinstance(examples[index], torch.Tensor)]
    tests.tests += [f"not hasattr({name}, {tests.constant(attribute)})" for name in tensors for attribute in absent]
    values = "".join(f"{tests.holes[index]}, " for index in sorted(tests.holes))
    source = f"lambda args: ({values}) if {' and '.join([f'len(args) == {len(template)}', *tests.tests])} else None"
    made: Matcher = eval(source, tests.constants)
    return made


def late_watch(captured: Captured, count: int, on_change: Callable[[], None]) -> Callable[[tuple[Any, ...], Any], Any]:
    """Generated code has the values that backward reads as they were at forward. This calls `on_change` if, when
    backward runs, they no longer are. `count` is the number of arguments.
    """
    unchanged = matcher((), (), Depends.TYPES, captured.late_reads)
    positions = sorted(position for position in captured.kept_arguments if position < count)

    def watch(args: tuple[Any, ...], output: Any) -> Any:
        snapshot = Snapshot().add(*(args[position] for position in positions)) if positions else None

        def check(grads: Any) -> None:
            if unchanged(()) is None or (snapshot is not None and snapshot.changes()):
                on_change()

        for tensor in output if type(output) is tuple else (output,):
            if getattr(tensor, "grad_fn", None) is not None:
                tensor.grad_fn.register_prehook(check)
        return output

    return watch
