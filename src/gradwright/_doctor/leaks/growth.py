"""Memory that grows with no graph in it: hooks that are added in every step, and containers of plain tensors."""

import ast
import collections
import contextlib
import re
import sys
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..._findings.sources import PACKAGE_FOLDER
from ..._findings.text import in_bytes
from ..._torch_private.autograd import hook_table
from ..._torch_private.functions import never_compile
from ..._torch_private.modules import module_parts
from .. import codes
from ..evidence import holders, source, values
from ..evidence.holders import Holder
from ..evidence.sites import Site
from ..probes.patching import patched
from ..run import Run
from ..wording import count

_MANY_HOOKS = 12
_FIRST_CENSUS = 16
_NOTABLE_BYTES = 64_000


@dataclass
class _Hooks:
    """Those that one line has put on one module, tensor or optimizer."""

    table: "weakref.ref[Any]"
    # By step.
    keys: dict[int, int] = field(default_factory=dict)


def _function_name(hook: Any) -> str:
    return hook.__name__ if type(hook) in (types.FunctionType, types.MethodType) else "__call__"


class MemoryGrowth:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._hooks: dict[tuple[Site, int], _Hooks] = {}
        self._hook_names: set[str] = {"forward"}
        self._census = _FIRST_CENSUS
        # For each container: the step of the last census, and its length and bytes then.
        self._sizes: dict[str, tuple[int, int, float]] = {}

    def _hook_added(self, handle: RemovableHandle, site: Site) -> None:
        run, table = self._run, hook_table(handle)
        key = (site, id(table))
        if key not in self._hooks:
            self._hooks[key] = _Hooks(weakref.ref(table, lambda _: self._hooks.pop(key, None)))
        hooks = self._hooks[key]
        if len(hooks.keys) > _MANY_HOOKS:
            return
        hooks.keys = {step: number for step, number in hooks.keys.items() if number in table} | {run.step: handle.id}
        if len(hooks.keys) > _MANY_HOOKS:
            message = (
                f"this line adds a hook in every step and none is removed: {count(len(table), 'hook')} now run on "
                "each call, and each keeps all that it refers to alive"
            )
            advice = "Register it once, before the loop, or call .remove() on the handle that it returns."
            run.report(codes.PILED_HOOKS(message, site.at(), help=advice))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        real = RemovableHandle.__init__

        def __init__(handle: RemovableHandle, *args: Any, **kwargs: Any) -> None:
            real(handle, *args, **kwargs)
            caller = sys._getframe(1).f_back
            if caller is not None and not caller.f_code.co_filename.startswith(PACKAGE_FOLDER):
                with self._run.guarded():
                    site = self._run.user.innermost(caller)
                    if site is not None and type(hook_table(handle)) is not dict:
                        self._hook_added(handle, site)

        never_compile(__init__.__code__, nor_callees=True)
        with patched(RemovableHandle, "__init__", __init__):
            yield

    def step_ended(self) -> None:
        step = self._run.step
        if step != self._census:
            return
        self._census *= 2 if step == _FIRST_CENSUS else 8
        found = self._run.look()
        for parts in (module_parts(value) for _, value in found if issubclass(type(value), torch.nn.Module)):
            self._hook_names.update(_function_name(hook) for hook, _ in (*parts.pre_hooks, *parts.post_hooks))
        groups: dict[str, list[tuple[Holder, int, int]]] = collections.defaultdict(list)
        for holder, tensor in holders.tensors(found):
            if holder.length > 1 and not tensor.requires_grad and values.is_readable(tensor):
                memory = values.memory_of(tensor)
                groups[holder.group].append((holder, memory.start, len(memory)))
        sizes = {}
        for name, members in groups.items():
            holder = members[-1][0]
            total = sum({start: length for _, start, length in members}.values()) * holders.sampling(holder.length)
            sizes[name] = (step, holder.length, total)
            then, length, old = self._sizes.get(name, sizes[name])
            if holder.length - length >= step - then > 0 and not self._run.ledger.has("leak"):
                self._judge(holder, (total - old) / (step - then))
        self._sizes = sizes

    def _is_emptied(self, name: str) -> bool:
        """Whether any line may shrink or renew the container, at the end of an epoch say."""
        stores: list[source.Store] = []
        for statement in source.statements(self._run.user.files):
            simple = not hasattr(statement.node, "body") and statement.mentions(name)
            if simple and re.search(r"^del |\.(clear|pop\w*|remove)\(|maxlen|\[:\] = ", ast.unparse(statement.node)):
                return True
            if isinstance(statement.node, ast.If | ast.While) and statement.mentions(name) and statement.calls("len"):
                return True
            stores += (
                s for s in source.stores_in(statement) if s.how == "assign" and source.last_name(s.target) == name
            )
        in_loop = any(isinstance(node, ast.For | ast.While) for store in stores for node in store.statement.around)
        return in_loop or len(stores) > 1

    def _judge(self, holder: Holder, per_step: float) -> None:
        store = (
            source.store_of(holder, self._run.user.files, with_graph=False, growing=True) if per_step >= 1000 else None
        )
        if store is None or self._is_emptied(holder.name):
            return
        # A replay buffer or a history grows on purpose. What a layer or its hook stores is seldom meant to.
        function = store.statement.function
        activations = function is not None and function.name in self._hook_names
        if activations or per_step >= _NOTABLE_BYTES:
            finding = codes.HELD_TENSORS(
                f"`{store.name}` grows by about {in_bytes(per_step)} of tensors in each step, and is never emptied",
                store.statement.at(),
                help="Keep only the latest, or a summary such as .mean().item(). Clone a slice: it holds its base.",
                severity="" if activations else "note",
            )
            self._run.ledger.add(finding, self._run.step, counted=False)
