"""Writes a function that checks its arguments against several recordings and runs the one that fits."""

import functools
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._capture.signature import Hole
from ..._capture.traces import OptionalOutput
from ..._findings.text import Lines
from ..._ir.graph import NUMBERS, Kind
from ..._ir.text import identifier
from ..._objects.trees import is_sequence, is_table
from .source import TYPES, Inexpressible, Namespace, assuming, literal, tuple_of, union


def type_of(template: Any, space: Namespace) -> str:
    if type(template) is Hole:
        return TYPES[template.kind]
    if type(template) is OptionalOutput:
        return "Optional[Tensor]"
    if type(template) is list:
        return f"List[{union([type_of(item, space) for item in template] or ['Tensor'])}]"
    if is_table(template):
        keys = union([type_of(key, space) for key in template] or ["str"])
        return f"Dict[{keys}, {union([type_of(item, space) for item in template.values()] or ['Tensor'])}]"
    if is_sequence(template):
        types = [union([type_of(item, space)]) for item in template]
        return (
            _named_tuple(template, types, space)
            if hasattr(template, "_fields")
            else f"Tuple[{', '.join(types) or '()'}]"
        )
    literal(template)
    plain = {type(None): "None", torch.dtype: "int", torch.device: "torch.device"}
    return plain.get(type(template), type(template).__name__)


def _named_tuple(template: Any, types: list[str], space: Namespace) -> str:
    key = repr((type(template).__name__, template._fields, types))
    if key not in space.names:
        name = space.names[key] = space.unique(identifier(type(template).__name__))
        fields = [(field, eval(text, space.names)) for field, text in zip(template._fields, types, strict=True)]
        space.names[name] = typing.NamedTuple(name, fields)
        space.names[name].__module__ = space.names["__name__"]
    return str(space.names[key])


def expression(template: Any, values: Sequence[str], space: Namespace) -> str:
    """Builds what `template` describes from the expressions for its holes."""
    if type(template) is Hole:
        return values[template.index]
    if type(template) is OptionalOutput:
        return f"({values[template.tensor.index]} if {values[template.present.index]} else None)"
    if is_table(template):
        pairs = ", ".join(f"{literal(key)}: {expression(item, values, space)}" for key, item in template.items())
        return f"annotate({type_of(template, space)}, {{{pairs}}})"
    if not is_sequence(template):
        return literal(template)
    items = [expression(item, values, space) for item in template]
    if type(template) is list:
        return f"annotate({type_of(template, space)}, [{', '.join(items)}])"
    return (type_of(template, space) if hasattr(template, "_fields") else "") + tuple_of(items)


@dataclass
class Variant:
    """One recording. `body` writes its statements, given an expression for each hole."""

    # Equal for recordings with the same code.
    code: Any
    examples: Sequence[Any]
    body: Callable[[dict[int, str]], None]
    # What must hold for it to be right, each as a test and in words.
    conditions: list[tuple[str, str]] = field(default_factory=list)
    holes: dict[int, str] = field(default_factory=dict)

    def match(self, name: str, words: str, template: Any, declared: str) -> None:
        """Require the value `name`, of the type `declared`, to fit `template`."""
        if template is None:
            self.conditions.append((f"{name} is None", f"{words} is None"))
            return
        if declared.startswith("Optional["):
            self.conditions.append((f"{name} is not None", f"{words} is not None"))
            name = f"torch.ops.prim.unchecked_unwrap_optional({name})"
        if type(template) is Hole:
            self.holes[template.index] = name
        elif is_sequence(template) or is_table(template):
            if type(template) is list or is_table(template) or "List[" in declared[:14]:
                self.conditions.append((f"len({name}) == {len(template)}", f"{words} has {len(template)} items"))
            for key, item in template.items() if is_table(template) else enumerate(template):
                if is_table(template):
                    self.conditions.append((f"{literal(key)} in {name}", f"{words} has the key {key!r}"))
                siblings = template.values() if is_table(template) else template if type(template) is list else ()
                inner = "Optional[" if any(sibling is None for sibling in siblings) else ""
                self.match(f"{name}[{literal(key)}]", f"{words}[{key!r}]", item, inner)
        else:
            self.conditions.append((f"{name} == {literal(template)}", f"{words} is {template!r}"))

    def facts(self) -> list[str]:
        """Tests that the example passes, the most telling first."""
        tensors = {name: e for i, name in self.holes.items() if isinstance(e := self.examples[i], torch.Tensor)}
        found = [f"{name}.dim() == {example.dim()}" for name, example in tensors.items()]
        found += [f"{name}.dtype == {literal(example.dtype)}" for name, example in tensors.items()]
        found += [f"{name} == {literal(e)}" for i, name in self.holes.items() if type(e := self.examples[i]) in NUMBERS]
        found += [f"len({name}) == {len(e)}" for i, name in self.holes.items() if type(e := self.examples[i]) is list]
        return found + [f"{name}.size({d}) == {n}" for name, e in tensors.items() for d, n in enumerate(e.shape)]


def write_variants(out: Lines, variants: Sequence[Variant], subject: str) -> list[str]:
    """Each body must assign `result`, which is returned. This function returns what the arguments are assumed to be.

    Only the conditions make a variant right. Among variants with equal conditions, the one whose example the arguments
    resemble is the best guess, and its own guards check the rest.
    """
    groups: dict[tuple[tuple[str, str], ...], list[Variant]] = {}
    for variant in variants:
        groups.setdefault(tuple(variant.conditions), []).append(variant)
    options = [" and ".join(words for _, words in conditions) for conditions in groups]
    assumption = "" if "" in options else f"{subject}{', or '.join(options)}"
    arms: list[tuple[list[str], Callable[[], None]]] = []
    for conditions, group in groups.items():
        arms.append(([test for test, _ in conditions], functools.partial(_write_group, out, group)))
    last_tests, last_body = arms.pop()

    def guarded() -> None:
        if last_tests:
            out.add(f"helpers.guard({' and '.join(last_tests)}, {assuming(assumption or subject + options[-1])})")
        last_body()

    _write_chain(out, [*arms, ([], guarded)])
    out.add("return result")
    return [assumption] if assumption else []


def _write_chain(out: Lines, arms: Sequence[tuple[list[str], Callable[[], None]]]) -> None:
    """An `if` statement that ends at the first arm without tests. Early returns beside `with` crash TorchScript."""
    for position, (tests, body) in enumerate(arms):
        if not tests and not position:
            return body()
        opening = f"{'elif' if position else 'if'} {' and '.join(dict.fromkeys(tests))}:" if tests else "else:"
        with out.nested(opening):
            body()
        if not tests:
            return None
    return None


def _write_group(out: Lines, group: list[Variant]) -> None:
    arms: list[tuple[list[str], Callable[[], None]]] = []
    for position, variant in enumerate(group):
        own = variant.facts()
        rivals = [other.facts() for other in group[position + 1 :] if other.code != variant.code]
        tests = [fact for facts in rivals if (fact := next((f for f in own if f not in facts), None))]
        if any(".size(" in test for test in tests):
            tests = [fact for fact in own if ".dim()" in fact] + tests
        arms.append((tests, functools.partial(variant.body, variant.holes)))
    _write_chain(out, arms)


def parameter_type(templates: Sequence[Any], space: Namespace) -> str:
    """The one type that all of `templates` have."""
    declared = union(type_of(template, space) for template in templates)
    if "Union[" in declared:
        raise Inexpressible(f"an argument would need the type {declared}")
    return declared


def as_int_list(template: Any) -> Any:
    """TorchScript has one type for a shape, a list of integers and a tuple of them, if we let it convert."""
    is_int = lambda item: type(item) is int or (type(item) is Hole and item.kind is Kind.INT)  # noqa: E731
    return list(template) if is_sequence(template) and template and all(map(is_int, template)) else template
