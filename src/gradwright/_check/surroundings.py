"""The user's tensors that a Function reaches by itself: through a module, a closure, a global or any other object.

They can't be replaced where they are held, since that may be anywhere. So for the length of a run, the user's own
Python object stands for a tensor of ours. Whoever holds it sees that one, and the real tensor is out of reach.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._contract.call import is_differentiable
from .._torch_private.modules import script_attributes
from .._torch_private.swapping import can_swap, swapped
from .mapping import noise

_COMPLEX = {torch.float64: torch.complex128, torch.float32: torch.complex64}

# A tensor of the user's, and the one that it stands for.
Loan = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Setting:
    """How a run's tensors differ from the user's."""

    dtype: torch.dtype | None = None
    # Whether `dtype` is also the default for new tensors.
    is_default: bool = False
    # Whether every tensor in the surroundings is cast, and not only parameters and buffers.
    casts_all: bool = False
    # Whether tensors in the surroundings that are all zeros get other values.
    fills_zeros: bool = False


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or not is_differentiable(tensor):
        return tensor
    return tensor.to(_COMPLEX[dtype] if tensor.is_complex() else dtype)


def is_blank(value: Any) -> bool:
    """Whether `value` is a dense floating-point tensor of zeros."""
    return is_differentiable(value) and value.layout is torch.strided and not value.is_meta and not value.any()


def zeros_and_ones(like: Tensor) -> Tensor:
    """Values that suit a weight and a mask alike. The first is a one."""
    values = (noise(like.real, 30) > 0).to(like.dtype).contiguous()
    values.view(-1)[:1] = 1
    return values


class Surroundings:
    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        # The ids of the parameters and buffers.
        self.in_modules: set[int] = set()
        self._swappable: list[Tensor] = []
        self._in_scripts: list[tuple[torch.nn.Module, str, Tensor]] = []
        # Converted values last from run to run, as the user's own do: a Function may keep state in them.
        self._converted: dict[tuple[Setting, int], Tensor] = {}

    def add(self, objects: Iterable[Any]) -> None:
        """Take in the tensors and modules among `objects`."""
        for value in objects:
            if issubclass(type(value), torch.nn.Module) and "_modules" in vars(value):
                self.in_modules.update(map(id, (*value.parameters(recurse=False), *value.buffers(recurse=False))))
                attributes = script_attributes(value).items()
                self._in_scripts += [(value, name, item) for name, item in attributes if isinstance(item, Tensor)]
            elif issubclass(type(value), Tensor) and id(value) not in self.tensors and is_initialised(value):
                self.tensors[id(value)] = value
                if isinstance(value, torch.nn.Parameter):
                    self.in_modules.add(id(value))
                if is_differentiable(value) and can_swap(value):
                    self._swappable.append(value)

    def reset(self) -> None:
        self._converted.clear()

    def _values(self, tensor: Tensor, setting: Setting) -> Tensor:
        key = setting, id(tensor)
        if key not in self._converted:
            values = tensor.detach()
            if setting.fills_zeros and is_blank(values):
                values = 0.1 * noise(values, 31) if isinstance(tensor, torch.nn.Parameter) else zeros_and_ones(values)
            is_cast = setting.casts_all or id(tensor) in self.in_modules
            self._converted[key] = cast(values, setting.dtype if is_cast else None)
        return self._converted[key]

    @contextlib.contextmanager
    def lent(self, given: Sequence[Loan], setting: Setting) -> Iterator[None]:
        """Makes the `given` loans. Any other tensor that is converted, or could get a gradient, stands for a leaf."""
        loans, taken = list(given), {id(tensor) for tensor, _ in given}
        for tensor in self._swappable:
            if id(tensor) not in taken:
                values = self._values(tensor, setting)
                if (tensor.requires_grad or setting.fills_zeros or values.dtype != tensor.dtype) and can_swap(tensor):
                    loans.append((tensor, values.detach().requires_grad_(tensor.requires_grad)))
        if not loans:
            yield
            return
        try:
            with swapped(loans):
                self._update_scripts()
                yield
        finally:
            self._update_scripts()

    def _update_scripts(self) -> None:
        """A script module holds tensors, and not their Python objects."""
        for module, name, tensor in self._in_scripts:
            setattr(module, name, tensor)


def is_initialised(tensor: Tensor) -> bool:
    """Whether `tensor` has a shape and values that can be copied."""
    return not torch.nn.parameter.is_lazy(tensor) and not tensor.is_nested
