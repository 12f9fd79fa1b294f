"""Memory that grows with no graph in it: hooks that are added in every step, and containers of plain tensors."""

import collections
import contextlib
import itertools
import sys
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.hooks import RemovableHandle

from ..._torch_private.autograd import hook_table
from ..._torch_private.functions import never_compile
from .. import codes
from ..evidence import holders, source, values
from ..evidence.holders import Holder
from ..evidence.sites import PACKAGE_FOLDER, Site
from ..probes.patching import patched
from ..run import Run
from ..wording import count, size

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
        # For each container: the step and the bytes of each census.
        self._sizes: dict[str, list[tuple[int, float]]] = {}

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
        """A census at each power of two, and half way between the early ones."""
        step = self._run.step
        if step < _FIRST_CENSUS or (step & (step - 1) and step != _FIRST_CENSUS * 3 // 2):
            return
        found = self._run.look()
        self._hook_names.update(_function_name(hook) for holder, hook in found if holder.name == holders.HOOK)
        groups: dict[str, list[tuple[Holder, int, int]]] = collections.defaultdict(list)
        for holder, tensor in holders.tensors(found):
            if holder.length > 1 and not tensor.requires_grad and values.is_readable(tensor):
                memory = values.memory_of(tensor)
                groups[holder.group].append((holder, memory.start, len(memory)))
        sizes = {}
        for name, members in groups.items():
            holder = members[-1][0]
            total = sum({start: length for _, start, length in members}.values()) * holders.sampling(holder.length)
            sizes[name] = [*self._sizes.get(name, ()), (step, total)][-3:]
            self._judge(holder, sizes[name])
        self._sizes = sizes

    def _judge(self, holder: Holder, sizes: list[tuple[int, float]]) -> None:
        if len(sizes) < 3:
            return
        early, late = ((b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(sizes))
        if not (early > 0 and late > 0.8 * early) or self._run.ledger.has("leak"):
            return
        store = source.store_of(holder, self._run.user.files, with_graph=False, growing=True)
        function = store.statement.function if store else None
        # A replay buffer or a history grows on purpose. What a layer or its hook stores is seldom meant to.
        activations = (function.name if function else "") in self._hook_names and late >= 1000
        if store is not None and (activations or late >= _NOTABLE_BYTES):
            message = f"`{store.name}` grows by about {size(late)} of tensors in each step, and is never emptied"
            advice = (
                "Keep only the latest, or a summary such as .mean().item(). A slice holds all of its base: .clone() it."
            )
            finding = codes.HELD_TENSORS(
                message, store.statement.at(), help=advice, severity="" if activations else "note"
            )
            self._run.ledger.add(finding, self._run.step, counted=False)
