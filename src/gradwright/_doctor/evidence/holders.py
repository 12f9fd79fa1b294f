"""What the user's variables hold, and by which names. The search runs none of their code."""

import collections
import inspect
import itertools
import queue
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, final

import torch

from ..._objects.state.slots import attributes_of
from ..._report.report import Report
from ..._torch_private import autograd as private
from ..._torch_private.modules import module_parts
from .sites import UserCode

# Of a longer container, only this many items at each end are looked at.
_ENDS = 48
_ATOMS = {int, float, bool, str, bytes, complex, type(None), range, torch.dtype, torch.device, torch.Size}
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)


@final
class Holder(NamedTuple):
    """A way to reach a value. `name` is the last variable or attribute on the way, and `keys` come after it."""

    # Up to and including `name`.
    base: str
    name: str
    # The function whose variable `name` is, or "<module>". None for an attribute.
    scope: str | None
    file: str
    keys: tuple[Any, ...] = ()
    # The length of the longest container among `keys`.
    length: int = 1
    # The nearest module attribute on the way that torch doesn't register.
    unregistered: "Holder | None" = None

    @property
    def path(self) -> str:
        if not self.keys:
            return self.base
        return self.base + "".join(f"[{key!r}]" if type(key) in _ATOMS else "[...]" for key in self.keys)

    @property
    def group(self) -> str:
        """The same for all items of a container, and for one attribute of all of them."""
        return re.sub(r"\[[^]]*\]", "[]", self.base)

    def item(self, key: Any, length: int) -> "Holder":
        keys = (*self.keys, key if type(key) in _ATOMS else ...)
        return Holder(self.base, self.name, self.scope, self.file, keys, max(self.length, length), self.unregistered)

    def attribute(self, name: str, file: str = "") -> "Holder":
        base = f"{self.path}[{name}]" if name.isdigit() else f"{self.path}.{name}"
        return Holder(base, name, None, file or self.file, (), self.length, self.unregistered)


def _variables(frame: types.FrameType) -> dict[str, Any]:
    table = frame.f_locals
    found = dict(table)
    # Before Python 3.13 that is a copy which stays on the frame, and would keep deleted tensors alive. Under a
    # debugger the copy is written back, so there it must stay whole.
    is_copy = type(table) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.gettrace() is None and frame.f_trace is None and sys.getrefcount(table) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            table.pop(name, None)
    return found


def _globals(table: dict[str, Any], file: str) -> Iterator[tuple[Holder, Any]]:
    # Names that start with _ include a notebook's history of outputs.
    for name, value in sorted(table.items(), key=lambda item: str(item[0]).startswith("_")):
        if isinstance(name, str) and not name.startswith("__") and name not in ("In", "Out", "exit", "quit"):
            yield Holder(name, name, "<module>", file), value


def locals_of(frames: Iterable[types.FrameType]) -> list[tuple[Holder, Any]]:
    found: list[tuple[Holder, Any]] = []
    for frame in frames:
        code = frame.f_code
        if code.co_name != "<module>":
            variables = _variables(frame).items()
            found += [(Holder(n, n, code.co_name, code.co_filename), v) for n, v in variables if n.isidentifier()]
    return found


def roots(frames: Iterable[types.FrameType]) -> list[tuple[Holder, Any]]:
    frames = list(frames)
    found = locals_of(frames)
    for frame in {id(frame.f_globals): frame for frame in frames}.values():
        found += _globals(frame.f_globals, frame.f_code.co_filename)
    return found


def _ends(items: Any, length: int) -> Iterable[tuple[int, Any]]:
    if length <= 2 * _ENDS or isinstance(items, set | frozenset):
        return list(enumerate(itertools.islice(items, 2 * _ENDS)))
    last = zip(range(length - 1, length - 1 - _ENDS, -1), reversed(items), strict=False)
    return [*enumerate(itertools.islice(items, _ENDS)), *reversed(list(last))]


def sampling(length: int) -> float:
    """For how many items of a container each one that was looked at stands."""
    return max(length / (2 * _ENDS), 1.0)


class _Search:
    def __init__(self, user: UserCode) -> None:
        self._user = user
        self._files: dict[str, str] = {}

    def _file_of(self, module: Any) -> str:
        """The file of a module, by its name, if that is the user's."""
        if not isinstance(module, str):
            return ""
        if module not in self._files:
            loaded = sys.modules.get(module)
            file = vars(loaded).get("__file__", "<cell>") if isinstance(loaded, types.ModuleType) else None
            self._files[module] = file if isinstance(file, str) and self._user.owns_file(file, module) else ""
        return self._files[module]

    def children(self, holder: Holder, value: Any) -> Iterator[tuple[Holder, Any]]:
        kind = type(value)
        if issubclass(kind, dict):
            length = dict.__len__(value)
            yield from ((holder.item(key, length), item) for _, (key, item) in _ends(dict.items(value), length))
        elif issubclass(kind, _SEQUENCES):
            base = next(base for base in _SEQUENCES if issubclass(kind, base))
            items = value if kind is base else list(base.__iter__(value))
            yield from ((holder.item(index, len(items)), item) for index, item in _ends(items, len(items)))
        elif issubclass(kind, queue.Queue):
            yield from self.children(holder, vars(value).get("queue", ()))
        elif issubclass(kind, torch.nn.Module):
            yield from self._members(holder, value)
        elif issubclass(kind, types.ModuleType):
            if file := self._file_of(vars(value).get("__name__")):
                yield from _globals(vars(value), file)
        elif kind is types.FunctionType:
            yield from self._closure(value)
        elif kind is types.MethodType:
            yield holder.attribute("__self__"), value.__self__
        elif issubclass(kind, type):
            if file := self._file_of(vars(value).get("__module__")):
                yield from ((holder.attribute(n, file), v) for n, v in vars(value).items() if not n.startswith("__"))
        elif not issubclass(kind, torch.optim.Optimizer | Report):
            file = self._file_of(str(kind.__module__))
            yield from ((holder.attribute(str(n), file), v) for n, v in attributes_of(value).items())

    def _closure(self, function: types.FunctionType) -> Iterator[tuple[Holder, Any]]:
        code = function.__code__
        if code.co_filename not in self._user.files and not self._file_of(function.__module__):
            return
        outer = function.__qualname__.rpartition(".<locals>.")[0].rpartition(".")[2]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                yield Holder(name, name, outer, code.co_filename), cell.cell_contents
            except ValueError:
                continue
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        yield from ((Holder(name, name, code.co_name, code.co_filename), value) for name, value in defaults)

    def _members(self, holder: Holder, module: torch.nn.Module) -> Iterator[tuple[Holder, Any]]:
        file, parts = self._file_of(type(module).__module__), module_parts(module)
        for name, value in (*parts.parameters.items(), *parts.buffers.items(), *parts.children.items()):
            if value is not None:
                yield holder.attribute(name, file), value
        for name, value in vars(module).items():
            if name not in _MODULE_INTERNALS and type(value) not in _ATOMS:
                plain = holder.attribute(name, file)
                yield plain._replace(unregistered=plain), value
        for hook, _ in (*parts.pre_hooks, *parts.post_hooks):
            yield holder.attribute("<hook>"), hook


_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


def search(user: UserCode, starts: Iterable[tuple[Holder, Any]], most: int = 20_000) -> list[tuple[Holder, Any]]:
    """What can be reached from `starts`, the nearest first. A tensor is listed once for each holder."""
    finder, pending = _Search(user), collections.deque(starts)
    found: list[tuple[Holder, Any]] = []
    seen: set[int] = set()
    while pending and len(found) < most:
        holder, value = pending.popleft()
        kind = type(value)
        if kind in _ATOMS or (id(value) in seen and not issubclass(kind, torch.Tensor)):
            continue
        found.append((holder, value))
        if id(value) not in seen:
            seen.add(id(value))
            try:
                pending += finder.children(holder, value)
            except RuntimeError:
                # Another thread changed the container.
                continue
    return found


def tensors(found: Iterable[tuple[Holder, Any]]) -> list[tuple[Holder, torch.Tensor]]:
    return [(holder, value) for holder, value in found if type(value) in (torch.Tensor, torch.nn.Parameter)]


def graphs(found: Iterable[tuple[Holder, Any]]) -> list[tuple[Holder, private.Node]]:
    nodes = ((holder, private.node_of(tensor)) for holder, tensor in tensors(found) if tensor.requires_grad)
    return [(holder, node) for holder, node in nodes if node is not None]
