"""A log of the latest in-place writes, each with the line that made it."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..._torch_private.autograd import without_torch_function
from ..._torch_private.functions import base_of, never_compile, version
from ..evidence import values
from ..evidence.sites import Site, UserCode
from .patching import Noticed, patched

OPERATORS = {
    "__iadd__": "+=",
    "__isub__": "-=",
    "__imul__": "*=",
    "__itruediv__": "/=",
    "__ifloordiv__": "//=",
    "__imod__": "%=",
    "__ipow__": "**=",
    "__iand__": "&=",
    "__ior__": "|=",
    "__ixor__": "^=",
    "__setitem__": "item assignment",
}
_NO_WRITE = {"requires_grad_", "share_memory_", "detach_", "rename_", "refine_names_"}
# The first few writes of each line are passed to `on_new`.
_NEW = 3


class Write(NamedTuple):
    address: int
    # The tensor's version before the write. None if torch didn't count the write.
    version: int | None
    site: Site
    operation: str
    into_view: bool = False


def writes_in_place(name: str) -> bool:
    return name in OPERATORS or (name.endswith("_") and not name.startswith("_") and name not in _NO_WRITE)


class WriteLog:
    def __init__(self, user: UserCode) -> None:
        self._user = user
        self._log: collections.deque[Write] = collections.deque(maxlen=4096)
        self.add = self._log.append
        # True while an optimizer updates. Its step is recorded as a whole.
        self.paused = False
        self.on_new: Callable[[torch.Tensor, Write], None] = lambda tensor, write: None
        self.on_any: Callable[[], None] = lambda: None

    def into(self, tensor: torch.Tensor) -> list[Write]:
        """The writes to any view of this tensor's memory, the latest first. Old ones may be to its last owner."""
        if not values.is_readable(tensor):
            return []
        memory = values.memory_of(tensor)
        return [write for write in reversed(list(self._log)) if write.address in memory]

    def latest(self) -> list[Write]:
        return list(self._log)[::-1]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        plain, innermost, caller = (torch.Tensor, torch.nn.Parameter), self._user.innermost, sys._getframe

        def notice(tensor: torch.Tensor, name: str) -> None:
            if self.paused or type(tensor) not in plain:
                return
            try:
                self.on_any()
                with without_torch_function():
                    site = innermost(caller(2))
                    if site is None:
                        return
                    write = Write(tensor.data_ptr(), version(tensor), site, name, base_of(tensor) is not None)
                self.add(write)
                if site.writes < _NEW:
                    site.writes += 1
                    self.on_new(tensor, write)
            except (RuntimeError, ValueError):
                # A sparse tensor, or one inside a transform, has no address.
                return

        never_compile(Noticed.__get__.__code__, nor_callees=True)
        with contextlib.ExitStack() as stack:
            for name in filter(writes_in_place, dir(torch.Tensor)):
                if callable(getattr(torch.Tensor, name)):
                    stack.enter_context(patched(torch.Tensor, name, Noticed(torch.Tensor, name, notice)))
            yield
