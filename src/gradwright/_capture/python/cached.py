"""Calls of a function that `functools.lru_cache` wraps. Eager gets what the cache holds, which may be stale."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from ..._findings import codes
from ..._ir.effects import is_random
from ..._ir.graph import Block, Depends, Kind, Prim, used_in, values_in, walk
from ..._ir.passes.aliases import Aliases
from ..._objects.state import MISSING
from ..._objects.trees import leaves, tensors_in, tree_map
from ..policy import Fork
from ..sequences import SymSeq
from ..signature import is_plain
from ..symbols import Sym, concrete
from .attributes import Attributes

_WAS_EMPTY: ContextVar[dict[Any, bool]] = ContextVar("was_empty")


def is_cached(function: Any) -> bool:
    return hasattr(function, "cache_info") and hasattr(function, "__wrapped__")


@contextlib.contextmanager
def caches_kept_empty() -> Iterator[None]:
    """A cache that capture finds empty in here is cleared at the end. Its entries would outlast the user's changes."""
    was_empty: dict[Any, bool] = {}
    token = _WAS_EMPTY.set(was_empty)
    try:
        yield
    finally:
        _WAS_EMPTY.reset(token)
        for function in filter(was_empty.get, was_empty):
            function.cache_clear()


def call_cached(m: Attributes, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    _WAS_EMPTY.get({}).setdefault(function, not function.cache_info().currsize)
    if function.cache_info().maxsize == 0:
        return m.call(function.__wrapped__, args, kwargs)
    tensors = tensors_in([args, kwargs])
    if any(tensor not in m.world for tensor in tensors):
        m.unstage()
    if any(_is_new(m, tensor) for tensor in tensors):
        return _first_call(m, function, args, kwargs)
    if any(tensor not in m.world or tensor.requires_grad for tensor in tensors):
        message = "this memoised function knows a tensor by its identity, so a later call may get an earlier result"
        m.recorder.refuse(codes.IMPURE, message, "Call it without the cache, through its `__wrapped__`.")
        return m.call(function.__wrapped__, args, kwargs)
    if m.is_shipping and not tensors and (result := _for_any_size(m, function, args, kwargs)) is not MISSING:
        return result
    m.pin_devices([args, kwargs])
    m.world.pinned.update({id(leaf): leaf for leaf in leaves([args, kwargs])})
    with_grad = torch.is_grad_enabled() if m.recorder.grad_mode is None else m.recorder.grad_mode
    call = functools.partial(function, *concrete(args), **concrete(kwargs))
    with torch.set_grad_enabled(with_grad):
        result = call()
    # The cache may be cleared, or drop this result for others.
    m.world.ask(functools.partial(_held, call, with_grad), result)
    return result


def _for_any_size(m: Attributes, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The function's own result, where the cache would fix a size. MISSING if that can't stand for the cache's.

    It can if it is computed from the arguments alone, and if the cache holds the same for the example.
    """
    recorder, fork = m.recorder, Fork(function)
    if recorder.policy.is_frozen(fork) or not any(type(leaf) in (Sym, SymSeq) for leaf in leaves([args, kwargs])):
        return MISSING
    nodes, members, findings = recorder.scopes[-1].block.nodes, recorder.scopes[0].block.params, len(recorder.findings)
    count, member_count = len(nodes), len(members)
    result = m.call(function.__wrapped__, args, kwargs)
    made = list(walk(Block(nodes=nodes[count:])))
    own = {value for node in made for value in node.results}
    own.update(leaf.value for leaf in leaves([args, kwargs]) if type(leaf) in (Sym, SymSeq))
    own.update(param for node in made for block in node.blocks for param in block.params)
    read = [*values_in([node.args for node in made]), *(leaf.value for leaf in leaves(result) if type(leaf) is Sym)]
    # A fact about the arguments that was recorded earlier, such as a shape's first size, is used again.
    for node in (node for scope in recorder.scopes for node in scope.block.nodes if isinstance(node, Prim)):
        operands = list(values_in(node.args))
        own.update(node.results if operands and own.issuperset(operands) else ())
    reads_more = any(v not in own and (v.kind is Kind.TENSOR or v.depends is Depends.DATA) for v in read)
    is_pure = not (reads_more or any(map(is_random, made)) or len(members) > member_count)
    if is_pure and len(recorder.findings) == findings:
        example_args, example_kwargs, example = _on_the_example(m, [args, kwargs, result])
        with recorder.watch(False):
            cached = _held(functools.partial(function, *example_args, **example_kwargs), False)
        if _is_same(example, cached):
            for tensor in tensors_in(result):
                recorder.keep_unwritten(tensor, functools.partial(recorder.policy.give_up, fork))
            return result
    raise recorder.policy.give_up(fork)


def _on_the_example(m: Attributes, tree: Any) -> Any:
    def example(leaf: Any) -> Any:
        if type(leaf) is SymSeq:
            return leaf.__class__(leaf.example)
        return leaf.example if type(leaf) is Sym else m.recorder.example(leaf) if torch.is_tensor(leaf) else leaf

    return tree_map(example, tree)


def _is_same(first: Any, second: Any) -> bool:
    pairs = list(itertools.zip_longest(leaves(first), leaves(second), fillvalue=MISSING))
    return all(
        torch.is_tensor(b) and a.dtype is b.dtype and torch.equal(a, b)
        if torch.is_tensor(a)
        else a is b or (is_plain(a) and is_plain(b) and a == b)
        for a, b in pairs
    )


def _held(call: Any, with_grad: bool) -> Any:
    try:
        with torch.set_grad_enabled(with_grad):
            return call()
    except Exception:
        return MISSING


def _is_new(m: Attributes, tensor: torch.Tensor) -> bool:
    """Whether each call of the recorded code makes `tensor` anew, so that no earlier call can have cached it."""
    if tensor in m.world:
        return False
    value, root = m.recorder.arg(tensor), m.recorder.scopes[0].block
    made = {result for node in walk(root) for result in node.results}
    given = [each for each in (value, *used_in(root)) if each not in made]
    return value not in given and not Aliases(root).overlap(value, given)


def _first_call(m: Attributes, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The arguments include a new tensor, so the cache can only hold a result from this same run."""
    given = concrete([*args, *kwargs.items()])
    key = function, *(id(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(given))
    if key not in m.memoised:
        m.memoised[key] = m.call(function.__wrapped__, args, kwargs), given
    return m.memoised[key][0]
