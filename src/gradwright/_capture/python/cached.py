"""Calls of a function that `functools.lru_cache` wraps. Eager gets what the cache holds, which may be stale."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._findings import codes
from ..._ir.graph import used_in, walk
from ..._ir.passes.aliases import Aliases
from ..._objects.state import MISSING
from ..._objects.trees import leaves, tensors_in
from ..symbols import concrete
from .attributes import Attributes


def is_cached(function: Any) -> bool:
    return hasattr(function, "cache_info") and hasattr(function, "__wrapped__")


def call_cached(m: Attributes, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
    m.pin_devices([args, kwargs])
    m.world.pinned.update({id(leaf): leaf for leaf in leaves([args, kwargs])})
    with_grad = torch.is_grad_enabled() if m.recorder.grad_mode is None else m.recorder.grad_mode
    call = functools.partial(function, *concrete(args), **concrete(kwargs))
    with torch.set_grad_enabled(with_grad):
        result = call()
    # The cache may be cleared, or drop this result for others.
    m.world.ask(functools.partial(_held, call, with_grad), result)
    return result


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
