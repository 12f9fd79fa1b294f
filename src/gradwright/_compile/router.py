"""Runs a model so that each Function that it applies is served by an `Op`."""

import collections
import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._backends.choice import uses_cuda
from .._findings.text import neutral
from .._torch_private.apply import INTERCEPTS_ALIASES, intercept_apply
from .._torch_private.modes import is_observed, is_reentrant_checkpoint, pack_hook, wrap_recomputation
from .aliases import Aliases
from .op import MAX_RECORDINGS, Op, first_level_outside
from .regions.description import description
from .regions.tree import Tree


class Router:
    """The Ops of one compiled model."""

    def __init__(self, model: Any, backend: str) -> None:
        self.backend = backend
        self.ops: dict[type, Op] = {}
        self._aliases = Aliases(model)
        self._namesakes: collections.Counter[tuple[str, str]] = collections.Counter()
        self._lock = threading.Lock()
        self._trees: dict[Any, Tree] = {}
        self._noted: Any = None

    def enter(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As `run`, but in regions where it can be. `call` is the model, or one of a few callables that last."""
        if self.backend == "portable":
            return self.run(call, *args, **kwargs)
        key = id(call) if isinstance(call, torch.nn.Module) else id(getattr(call, "__func__", call))
        tree = self._trees.get(key) or self._trees.setdefault(key, Tree(call, self._note_plan, uses_cuda(self.backend)))
        return tree.call(functools.partial(self.run, call), args, kwargs)

    def _note_plan(self, plan: Any) -> None:
        """The Functions in a region have their `Op` too, which says how they were served."""
        if plan is not None and plan is not self._noted:
            self._noted, source = plan, "\n".join(dict.fromkeys(each.source for each in plan.code.libraries.values()))
            for op in filter(None, (self.ops.get(function) or self._add(function) for function in plan.functions)):
                op._note_served_in_region(source)

    def description(self) -> str:
        return description(self._trees.values())

    def run(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`call(*args, **kwargs)`, with this thread's Functions compiled."""
        self._noted = None
        if is_observed():
            return call(*args, **kwargs)
        handler = functools.partial(self._on_apply, pack_hook())
        aliases = contextlib.nullcontext() if INTERCEPTS_ALIASES else self._aliases.intercepted(args)
        with intercept_apply(handler), aliases:
            return call(*args, **kwargs)

    def _on_apply(
        self, outer_hook: Any, real: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if is_observed():
            return real(*args, **kwargs)
        op = self.ops.get(function)
        if op is None and is_reentrant_checkpoint(function):
            return real(self._resumed(args[0]), *args[1:], **kwargs)
        if op is None and (op := self._add(function)) is None:
            return real(*args, **kwargs)
        # A checkpoint that began inside the model runs that part of it again, after `run` has returned.
        if (hook := pack_hook()) is not outer_hook:
            wrap_recomputation(hook, self._resumed)
        return op._serve(real, args, kwargs)

    def _resumed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        is_resumed = type(call) is functools.partial and call.func == self.run
        return call if is_resumed else functools.partial(self.run, call)

    def _add(self, function: Any) -> Op | None:
        # PyTorch's own are plumbing: for module hooks, collectives and torch.func.
        if function.__module__.startswith("torch.") and function.forward.__module__.startswith("torch."):
            return None
        if not issubclass(function, torch.autograd.Function):
            return None
        name = function.__module__, function.__qualname__
        with self._lock:
            if function not in self.ops:
                self._namesakes[name] += 1
                if self._namesakes[name] <= MAX_RECORDINGS:
                    self.ops[function] = Op(function, self.backend)
                elif self._namesakes[name] == MAX_RECORDINGS + 1:
                    reason = f"its class has been defined {MAX_RECORDINGS} times. Define it once, outside forward."
                    message = f"gradwright runs {function.__name__} as it is: {reason}"
                    warnings.warn(neutral(message), stacklevel=first_level_outside())
            return self.ops.get(function)
