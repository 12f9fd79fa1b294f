"""Backups of tensors."""

import contextlib

import torch

from ..._torch_private.functions import set_version, version


class TensorBackup:
    """A tensor's memory, values, version, gradient and `requires_grad`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.memory, self.version = tensor, tensor.data, version(tensor)
        self.values = tensor.detach().clone()
        self.was_leaf, self.requires_grad = tensor.is_leaf, tensor.requires_grad
        self.grad = tensor.grad if tensor.is_leaf else None
        self.grad_values = None if self.grad is None else self.grad.detach().clone()

    def restore(self) -> None:
        tensor = self.tensor
        # A view that was made under `no_grad` and has a new version raises when it is asked about its history.
        set_version(tensor, self.version)
        if self.was_leaf and not tensor.is_leaf:
            # A write in place has joined it to a graph. A view can't leave that.
            with contextlib.suppress(RuntimeError):
                tensor.detach_()
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = self.memory
            # One that was detached in place stays so. As a leaf with a gradient, it could no longer be overwritten.
            if self.was_leaf and tensor.is_leaf and tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
            # An expanded tensor can't be written, so it is enough to find it unchanged.
            if tensor.layout is torch.strided and not identical(self.memory, self.values):
                self.memory.copy_(self.values)
        set_version(tensor, self.version)
        if tensor.is_leaf:
            tensor.grad = self.grad
            if self.grad is not None and self.grad_values is not None:
                self.grad.data.copy_(self.grad_values)


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.is_meta or torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
