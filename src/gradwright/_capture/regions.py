"""Records one call of a `gw.op`, and tags its nodes with a `Region`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._ir.graph import Block, Depends, Guard, Kind, Node, Prim, Region, Value, uses, walk
from .._objects.trees import is_sequence, leaves
from .named import Naming
from .policy import Fork, Restart, Staging
from .recorder import Recorder, Refused
from .sequences import SymSeq
from .symbols import Maybe, Sym, plain_number

_Parameter = inspect.Parameter


def _arguments(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[str, Any, int | str | None]]:
    """Each argument's name and value, and the position or keyword that passes it. Defaults are included."""
    try:
        signature = inspect.signature(function)
        given = signature.bind(*range(len(args)), **{key: key for key in kwargs}).arguments
    except (TypeError, ValueError):
        return [*((f"argument{i}", arg, i) for i, arg in enumerate(args)), *((k, v, k) for k, v in kwargs.items())]
    found: list[tuple[str, Any, int | str | None]] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is _Parameter.VAR_POSITIONAL:
            found += [(f"{name}{number}", args[i], i) for number, i in enumerate(given.get(name, ()))]
        elif parameter.kind is _Parameter.VAR_KEYWORD:
            found += [(key, kwargs[key], key) for key in given.get(name, ())]
        elif name in given:
            found.append((name, kwargs[name] if given[name] == name else args[given[name]], given[name]))
        else:
            found.append((name, parameter.default, None if parameter.kind is _Parameter.POSITIONAL_ONLY else name))
    return found


def _is_attribute(value: Any) -> bool:
    if is_sequence(value):
        return all(map(_is_attribute, value))
    if type(value) is Sym or type(value) is SymSeq:
        return value.value.kind not in (Kind.TENSORS, Kind.DTYPE)
    return type(plain_number(value)) in (int, float, bool, str, type(None))


def _tensors(recorder: Recorder, tree: Any) -> list[Value]:
    found = leaves(list(tree.values()) if isinstance(tree, dict) else tree)
    return [recorder.arg(leaf) for leaf in found if isinstance(leaf, torch.Tensor)]


def _is_fixed(parameter: Value, nodes: list[Node], result: Any) -> bool:
    """Whether a guard, or a Python value among the results, rests on `parameter`."""
    derived = {parameter}
    for node in walk(Block(nodes=nodes)):
        if derived.intersection(uses(node)):
            if isinstance(node, Guard) and not node.mirrors_raise:
                return True
            derived.update(value for value in node.results if value.kind is not Kind.TENSOR)
    symbols = [leaf.present if type(leaf) is Maybe else leaf for leaf in leaves(result)]
    return any(type(symbol) in (Sym, SymSeq) and symbol.value in derived for symbol in symbols)


def record_region(
    recorder: Recorder,
    naming: Naming,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    call: Callable[[Any, Sequence[Any], dict[str, Any]], Any],
) -> Any:
    """`call(function, args, kwargs)`. If a float argument can't stay symbolic in it, capture starts over."""
    region, policy = Region(naming.name, naming.domain, recorder.locate()), recorder.policy
    args, kwargs = list(args), dict(kwargs)
    for name, value, place in _arguments(function, args, kwargs):
        if not _is_attribute(value):
            tensors = _tensors(recorder, value)
            region.inputs += tensors
            region.input_names += [name] if len(tensors) == 1 else [f"{name}{i}" for i in range(len(tensors))]
            continue
        region.attributes[name] = recorder.arg(value)
        if type(value) is float and place is not None and policy.level(Fork((naming, name))) is Staging.STAGED:
            parameter = region.parameters[name] = Value(Kind.FLOAT, Depends.TYPES, name)
            recorder.append(Prim((value,), [parameter], region.location, "float"))
            passed: Any = kwargs if isinstance(place, str) else args
            passed[place] = recorder.define(parameter, value)

    def start_over(names: list[str]) -> None:
        if names:
            policy.levels.update({Fork((naming, name)): Staging.FROZEN for name in names})
            raise Restart

    nodes = recorder.scopes[-1].block.nodes
    start, findings = len(nodes), len(recorder.findings)
    recorder.forget_facts()
    try:
        result = call(function, args, kwargs)
    except (Exception, Refused):
        start_over(list(region.parameters))
        raise
    finally:
        recorder.forget_facts()
    refused = len(recorder.findings) > findings
    start_over(
        [name for name, value in region.parameters.items() if refused or _is_fixed(value, nodes[start:], result)]
    )
    region.outputs += _tensors(recorder, result)
    for node in nodes[start:]:
        node.region = region
    return result
