"""The regions of one compiled model: the whole call, and if that can't be recorded, its submodules."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..._objects.functions import is_library, named_by
from ..._objects.members import modules_of
from ..._objects.state import MISSING
from ..._torch_private.modes import autocast_active, forward_mode_active, is_observed, pack_hook
from ..._torch_private.modules import call_plainly, call_route, is_torch_compiled, module_parts, set_call_route
from .budget import Budget
from .region import Region


class _Running(threading.local):
    # The tree whose parts may serve this thread's calls.
    tree: "Tree | None" = None


_running = _Running()


def _is_plain_call() -> bool:
    """Whether nothing is watching the operators, the saved tensors or the graph."""
    return not (
        is_observed() or autocast_active() or forward_mode_active() or pack_hook() or torch.is_anomaly_enabled()
    )


def _modules_behind(function: Any) -> torch.nn.Module:
    owner = getattr(function, "__self__", function)
    if isinstance(owner, torch.nn.Module):
        return owner
    named = named_by(function) if type(function) is types.FunctionType else []
    return torch.nn.ModuleList([each for each in named if isinstance(each, torch.nn.Module)])


def _may_be_a_region(module: torch.nn.Module) -> bool:
    is_stock_layer = is_library(type(module).__module__) and not module_parts(module).children
    return not (is_stock_layer or isinstance(module, torch.jit.ScriptModule))


class _Route:
    """Takes the calls of one submodule. With slots, it isn't taken for a part of the model's state."""

    __slots__ = ("region", "tree")

    def __init__(self, tree: "Tree", region: Region) -> None:
        self.tree, self.region = tree, region

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.region.model
        if is_dynamo_compiling() or _running.tree is not self.tree:
            return call_plainly(module, *args, **kwargs)
        return self.tree.serve(self.region, functools.partial(call_plainly, module), args, kwargs)


class Tree:
    def __init__(self, function: Callable[..., Any], on_plan: Callable[[Any], None], with_cuda: bool) -> None:
        self.budget, self.model, self.on_plan = Budget(), _modules_behind(function), on_plan
        self.root = Region(function, self.model, self.budget, with_cuda)
        self._parts: dict[str, Region] | None = None
        self._routes: list[tuple[torch.nn.Module, Any]] = []
        self._users, self._lock = 0, threading.Lock()

    def call(self, otherwise: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`otherwise` makes a call that the whole region doesn't serve."""
        # A plan would keep a module among the arguments alive.
        if any(isinstance(arg, torch.nn.Module) for arg in (*args, *kwargs.values())):
            return otherwise(*args, **kwargs)
        return self.serve(self.root, otherwise, args, kwargs)

    def serve(
        self, region: Region, otherwise: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        before, _running.tree = _running.tree, None
        try:
            may_serve = (region.plans or not region.is_closed) and _is_plain_call()
            if may_serve and (output := region.serve(args, kwargs)) is not MISSING:
                self.on_plan(region.plans[0] if region.plans else None)
                return output
            if region.is_closed and not region.has_nothing:
                _running.tree = self
                with self._routed() if region is self.root else contextlib.nullcontext():
                    return otherwise(*args, **kwargs)
            return otherwise(*args, **kwargs)
        finally:
            _running.tree = before

    def _find_parts(self) -> dict[str, Region]:
        modules = list(modules_of(self.model))
        # Its replicas would copy our route to the original.
        if any(isinstance(module, torch.nn.DataParallel) for _, module in modules):
            return {}
        taken = [path for path, module in modules if call_route(module) or is_torch_compiled(module)]
        return {
            ".".join(path): Region(
                types.MethodType(torch.nn.Module.__call__, module), module, self.budget, self.root.with_cuda
            )
            for path, module in modules
            if path and _may_be_a_region(module) and not any(path[: len(start)] == start for start in taken)
        }

    @contextlib.contextmanager
    def _routed(self) -> Iterator[None]:
        """While any thread is in here, the calls of the submodules come to us."""
        with self._lock:
            if self._parts is None:
                self._parts = self._find_parts()
                self._routes = [(r.model, _Route(self, r)) for r in self._parts.values()]
            self._users += 1
            for module, route in self._routes if self._users == 1 else ():
                if call_route(module) is None:
                    set_call_route(module, route)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                for module, route in self._routes if self._users == 0 else ():
                    if call_route(module) is route:
                        set_call_route(module, None)

    @property
    def regions(self) -> dict[str, Region]:
        """By the name of the submodule. That of the whole is empty."""
        return {"": self.root, **(self._parts or {})}
