"""Finds the tensors that forward uses and was not given, however it gets at them."""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._objects.state import TensorBackup
from .._objects.trees import tensors_in
from .subject import Subject
from .surroundings import is_initialised


class _Operands(torch.overrides.TorchFunctionMode):
    """Notes each operand that no operation made. What is done to one that `subject` knows nothing of is undone."""

    def __init__(self, subject: Subject, args: list[Any], undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._guarded, self._undo = subject.state.surroundings.tensors, undo
        self._seen = weakref.WeakValueDictionary({id(tensor): tensor for tensor in tensors_in(args)})
        self.found: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if id(tensor) not in self._seen and is_initialised(tensor):
                self._seen[id(tensor)] = tensor
                self.found.append(weakref.ref(tensor))
                if id(tensor) not in self._guarded:
                    self._undo.callback(TensorBackup(tensor).restore)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, RemovableHandle):
            self._undo.callback(result.remove)
        self._seen.update({id(tensor): tensor for tensor in tensors_in(result)})
        return result


def touched(subject: Subject) -> list[Tensor]:
    found: list[weakref.ref[Tensor]] = []
    inputs = [x.clone().requires_grad_() for x in subject.point]
    # A forward that fails has still shown what it reached until then.
    with contextlib.suppress(Exception), contextlib.ExitStack() as undo, subject.arguments(inputs) as args:
        mode = _Operands(subject, args, undo)
        found = mode.found
        with torch.no_grad(), mode, subject.calling(args):
            pass
    subject.state.restore()
    # Those that NumPy or an extension made during the run are gone by now.
    return [tensor for reference in found if (tensor := reference()) is not None]
