"""The module that gets exported: the model's tree of parameters and buffers, with none of its code."""

import functools
from collections.abc import Collection, Iterable
from typing import Any

import torch

from ..._ir.text import identifier
from ..._objects.members import Path, identity
from ..._torch_private.modules import fill_module, module_parts


class _Mirror:
    def __init__(self, assigned: Collection[Path]) -> None:
        self.assigned = assigned
        # By module and name, so that a module which is registered twice has one copy of its state.
        self.buffers: dict[tuple[int, str], torch.Tensor] = {}

    def bare_copy(self, module: Any, path: Path, above: tuple[int, ...]) -> torch.nn.Module:
        name = type(module).__name__ if isinstance(module, torch.nn.Module) else getattr(module, "__name__", "model")
        copy: torch.nn.Module = type(identifier(name), (torch.nn.Module,), {})()
        if not isinstance(module, torch.nn.Module):
            return copy
        parts, above = module_parts(module), (*above, identity(module))
        parameters, buffers = {key: tensor for key, tensor in parts.parameters.items() if tensor is not None}, {}
        for key, tensor in parts.buffers.items():
            if tensor is not None and key not in parts.non_persistent:
                own = tensor.detach().clone() if (*path, key) in self.assigned else tensor
                buffers[key] = self.buffers.setdefault((identity(module), key), own)
        children = {
            key: self.bare_copy(child, (*path, key), above)
            for key, child in parts.children.items()
            if child is not None and identity(child) not in above
        }
        fill_module(copy, parameters, buffers, children)
        return copy


def mirror_of(model: Any, others: Iterable[tuple[Path, torch.Tensor]], assigned: Collection[Path]) -> torch.nn.Module:
    """It shares the tensors of the `state_dict`. Those of `others` that it lacks become buffers outside of that.

    The `assigned` buffers are copied, since the graph overwrites them where eager leaves the old tensor alone.
    """
    root = _Mirror(assigned).bare_copy(model, (), ())
    for path, tensor in others:
        owner = functools.reduce(getattr, path[:-1], root)
        if not hasattr(owner, path[-1]):
            owner.register_buffer(path[-1], tensor, persistent=False)
    return root
