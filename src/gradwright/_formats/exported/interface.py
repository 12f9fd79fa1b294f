"""The inputs of an exported program: their names, the sizes that it is traced for, and what it assumes of them."""

import inspect
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..._capture.traces import Example
from ..._ir.text import identifier
from ..._objects.members import tensors_of
from ..._objects.state import preserved
from ..._objects.trees import as_recorded, tensors_in, tree_map
from ..._torch_private import tracing as private
from .explicit_state import state_names, unwrapped


def argument_names(model: Any, example: Example, cotangents: int) -> list[str]:
    """For the positional arguments. They are the user's where those can be."""
    inner, states = unwrapped(model)[0], state_names(model)
    parameters = inspect.signature(getattr(inner, "forward", inner)).parameters.values()
    own = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    wanted = [own[i] if i < len(own) else f"input{i}" for i in range(len(example.args) - len(states))]
    names: list[str] = []
    for name in [*wanted, *states, *(f"cotangent{index}" for index in range(cotangents))]:
        name = identifier(name, "state" if name in states else "input")
        while name in (*names, *example.kwargs, "self"):
            name += "_"
        names.append(name)
    return names


def eager_output(model: Any, example: Example, *, backward: bool = False) -> Any:
    """With `backward`, that runs too, but gives no parameter a gradient."""

    def copy(leaf: Any) -> Any:
        return leaf.detach().requires_grad_(leaf.requires_grad).clone() if torch.is_tensor(leaf) else leaf

    args, kwargs = tree_map(copy, (example.args, example.kwargs))
    with preserved(model):
        output = as_recorded(model(*args, **kwargs))
        terms = [tensor.sum().real for tensor in tensors_in(output) if tensor.requires_grad and backward]
        sources = [t for t in (*tensors_in((args, kwargs)), *tensors_of(model).values()) if t.requires_grad]
        if terms and sources:
            torch.autograd.grad(terms, sources, allow_unused=True)
        return output


def _grown(example: Example, ranks: set[int], size: int) -> Example:
    """In each tensor, the dimensions of size 1 are counted, and those whose number is in `ranks` get `size`."""

    def grow(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        ones = [dim for dim, old in enumerate(leaf.shape) if old == 1]
        shape = [size if dim in ones and ones.index(dim) in ranks else old for dim, old in enumerate(leaf.shape)]
        return leaf.detach().expand(shape).clone().requires_grad_(leaf.requires_grad)

    args, kwargs = tree_map(grow, (example.args, example.kwargs))
    return replace(example, args=args, kwargs=kwargs)


def sized_examples(model: Any, example: Example) -> Iterator[Example]:
    """The examples to trace on, the most general first. A size of 1 would be fixed, since it broadcasts."""
    tensors = tensors_in((example.args, example.kwargs))
    taken = {size for tensor in (*tensors, *tensors_of(model).values()) for size in tensor.shape}
    size = next(n for n in itertools.count(2) if n not in taken)
    ranks: set[int] = set()
    for rank in range(max((list(tensor.shape).count(1) for tensor in tensors), default=0)):
        try:
            eager_output(model, _grown(example, {*ranks, rank}, size), backward=True)
        except Exception:
            continue
        ranks.add(rank)
    if ranks:
        yield _grown(example, ranks, size)
    yield example


def every_size(named: dict[str, Any], integers: bool) -> dict[str, Any]:
    """`dynamic_shapes` that leave free whatever can be."""
    auto = torch.export.Dim.AUTO

    def free(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return {dim: auto for dim, size in enumerate(leaf.shape) if size > 1}
        return auto if integers and type(leaf) is int else None

    return {name: tree_map(free, value) for name, value in named.items()}


def assumed_inputs(program: torch.export.ExportedProgram) -> list[str]:
    """In words. Sizes that are free have letters, and equal letters stand for equal sizes."""
    letters: dict[str, str] = {}

    def spelled(size: Any) -> str:
        return re.sub(
            r"\bs\d+", lambda m: letters.setdefault(m[0], f"n{len(letters) + 1}"), str(private.formula_of(size))
        )

    found = []
    for name, value in private.input_examples(program).items():
        if isinstance(value, torch.Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            found.append(f"`{name}` is {dtype}[{', '.join(map(spelled, value.shape))}]")
        elif not isinstance(value, torch.SymInt) or isinstance(private.formula_of(value), int):
            found.append(f"`{name}` is {value!r}")
    size = r"L\S*\.size\(\)\[\d+\]"
    tensors = {name: value for name, value in private.input_examples(program).items() if torch.is_tensor(value)}
    sizes = {f"L[{name!r}].size()[{d}]": n for name, tensor in tensors.items() for d, n in enumerate(tensor.shape)}
    fixed = {text for text, number in sizes.items() if not re.search("[a-z]", str(private.formula_of(number)))}
    for condition in private.size_conditions(program):
        shown = re.fullmatch(rf"{size} == (\d+|{size})|.* >= 0", condition)
        if not shown and not fixed.issuperset(re.findall(r"L\['\w+'\][^ ]*?\.size\(\)\[\d+\]", condition) or [""]):
            found.append(re.sub(r"\.size\(\)\[(\d+)\]", r".size(\1)", re.sub(r"\bL\['(\w+)'\]", r"\1", condition)))
    return found
