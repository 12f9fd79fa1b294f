"""The private APIs that let one Python tensor stand for another for a while."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .functions import set_version, version

# These tables belong to the Python object, so a swap doesn't move them.
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def can_swap(tensor: Tensor) -> bool:
    """False for a subclass that wraps other tensors, and while C++ has a weak reference, as after `retain_grad`."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    # A profiler that records shapes takes a weak reference to each operand, so the way back would be closed.
    if torch._C._autograd._profiler_enabled():
        return False
    # Autocast has a weak reference to each weight that it has cast.
    torch.clear_autocast_cache()
    other = torch.empty(0)
    try:
        torch._C._swap_tensor_impl(tensor, other)
    except RuntimeError:
        return False
    torch._C._swap_tensor_impl(tensor, other)
    return True


@contextlib.contextmanager
def swapped(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """In the block, the first object of each pair is the second tensor: its memory, dtype, version and graph.

    What the first was, with its gradient and hooks, waits untouched in the second object, which must not be used.
    `torch.utils.swap_tensors` would refuse a tensor that is in a graph, or else spoil that graph.
    """
    done = []
    try:
        torch.clear_autocast_cache()
        for tensor, other in pairs:
            hooks = [getattr(tensor, name) for name in _HOOK_TABLES]
            torch._C._swap_tensor_impl(tensor, other)
            done.append((tensor, other, hooks))
            for name in _HOOK_TABLES:
                setattr(tensor, name, None)
        yield
    finally:
        torch.clear_autocast_cache()
        for tensor, other, hooks in reversed(done):
            for name, table in zip(_HOOK_TABLES, hooks, strict=True):
                setattr(tensor, name, table)
            try:
                torch._C._swap_tensor_impl(tensor, other)
            except RuntimeError:
                _imitate(tensor, other)


def _imitate(tensor: Tensor, original: Tensor) -> None:
    """For a tensor that can't be swapped back, because C++ now has a weak reference to it."""
    tensor.grad = None
    with contextlib.suppress(RuntimeError):
        tensor.detach_()
    tensor.data = original.data
    if tensor.is_leaf and original.is_leaf:
        tensor.requires_grad_(original.requires_grad).grad = original.grad
    elif tensor.is_leaf:
        # The two share their memory, so this only joins the graph.
        with torch.enable_grad():
            tensor.copy_(original)
    set_version(tensor, version(original))
