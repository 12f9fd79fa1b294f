"""Keeps the arguments of real calls of Functions, so that `check` can run each distinct call again."""

import inspect
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from .._findings.finding import Location
from .._objects.functions import backward_of
from .._objects.state.slots import content
from .._objects.trees import leaves, tensors_in, tree_map
from .._torch_private import functions as private
from .._torch_private import registered
from .call import is_differentiable
from .never_runs import has_real_backward

# For one Function: how many calls are looked at, and how many distinct ones are kept.
_MOST_CALLS, _MOST_DISTINCT = 1024, 4
_OPTIONS = (bool, int, str, type(None), torch.dtype)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(eq=False)
class Recorded:
    """One call."""

    function: Any
    # Equal for calls that would take the same way through the same code.
    key: tuple[Hashable, ...]
    # For an operator of `torch.library`, `args` and `keywords` are the operator's own.
    operator: registered.Registration | None
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    # By the id of a copy: the user's tensor, where the Function may also reach that in another way, and its version.
    originals: dict[int, tuple[torch.Tensor, int]]
    called_at: Location | None
    in_graph: bool
    # Whether it takes a tensor that can't be copied or moved, such as a sharded one.
    is_exotic: bool

    def arguments(self) -> tuple[Any, ...]:
        """The copies, but the user's own tensor where that is still fit for use. A parameter may have trained since."""

        def chosen(value: Any) -> Any:
            original, version = self.originals.get(id(value), (None, 0))
            if original is None or original.shape != value.shape or original.requires_grad != value.requires_grad:
                return value
            if private.version(original) != version and not isinstance(original, torch.nn.Parameter):
                return value
            has_memory = original.layout is torch.strided and original.untyped_storage().nbytes() > 0
            return original if has_memory and original.detach().isfinite().all() else value

        return tuple(tree_map(chosen, self.args))


def _kind(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.dim(), value.requires_grad
    if type(value) is types.FunctionType:
        # Code objects compare equal across files.
        return value.__code__.co_filename, value.__code__
    return value if type(value) in _OPTIONS else type(value)


def _code_of(function: Any) -> Hashable:
    """Equal for the classes that one factory makes from the same options, as some do in every forward."""
    if registered.is_generated(function):
        return function.__name__, function.forward
    methods = [inspect.unwrap(getattr(m, "__func__", m)) for m in (function.forward, backward_of(function))]
    cells = [cell for method in methods for cell in getattr(method, "__closure__", None) or ()]
    return function.__qualname__, *map(_kind, methods), *(_kind(content(cell)) for cell in cells)


class Recorder:
    """`observing` shows it each call. `caller` gives the user's line that is running."""

    def __init__(self, caller: Callable[[], Location | None], skips: Callable[[], bool] = bool) -> None:
        self._caller, self._skips = caller, skips
        self._counts: dict[str, int] = {}
        self._kept: dict[Hashable, dict[Hashable, Recorded]] = {}

    def wants(self, function: type) -> bool:
        if function.__module__.partition(".")[0] in ("torch", "gradwright") and not registered.is_generated(function):
            return False
        count = self._counts[function.__qualname__] = self._counts.get(function.__qualname__, 0) + 1
        return count <= _MOST_CALLS

    def begins(self, ctx: Any, args: tuple[Any, ...]) -> Recorded | None:
        """Before forward, which may overwrite the arguments. None for a call that is like an earlier one."""
        function, in_graph = private.function_behind(ctx), private.is_recording(ctx)
        operator, keywords = None, dict[str, Any]()
        if registered.is_generated(function):
            operator = registered.registration_of(function)
            if str(getattr(operator.backward, "__module__", "")).partition(".")[0] == "torch":
                return None
            args, keywords = registered.operator_arguments(operator.operator, args)
        code, items = _code_of(function), leaves((args, keywords))
        key = code, in_graph, tuple(map(_kind, items))
        alike = [call for call in self._kept.get(code, {}).values() if call.in_graph == in_graph]
        is_new = len(alike) < _MOST_DISTINCT and all(call.key != key for call in alike)
        if not is_new or not any(map(is_differentiable, items)) or self._skips():
            return None
        tensors = {id(tensor): tensor for tensor in tensors_in(args)}
        if any(type(t) not in _PLAIN or t.is_meta or t.is_nested for t in tensors.values()):
            return Recorded(function, key, operator, (), {}, {}, self._caller(), in_graph, True)
        with torch.inference_mode(False):
            copies = {n: t.detach().clone().requires_grad_(in_graph and t.requires_grad) for n, t in tensors.items()}
        has_code = any(callable(item) for item in items)
        originals = {
            id(copies[n]): (t, private.version(t))
            for n, t in tensors.items()
            if t.requires_grad and (has_code or isinstance(t, torch.nn.Parameter))
        }
        copied = tree_map(lambda value: copies.get(id(value), value), args)
        return Recorded(function, key, operator, copied, keywords, originals, self._caller(), in_graph, False)

    def ended(self, call: Recorded) -> None:
        """After a forward that didn't raise."""
        kept = self._kept.setdefault(call.key[0], {})
        kept.setdefault(call.key, call)
        # A closure may hold a count of the calls, which makes each look like other code.
        if sum(next(iter(calls.values())).function is call.function for calls in self._kept.values()) > _MOST_DISTINCT:
            del self._kept[call.key[0]]

    def calls(self) -> list[Recorded]:
        """A call outside a graph stands in only for a Function that has a backward and no other call."""
        found: list[Recorded] = []
        for kept in self._kept.values():
            calls = list(kept.values())
            in_graph = [call for call in calls if call.in_graph]
            found += in_graph or (calls if has_real_backward(calls[0].function) else [])
        return found
