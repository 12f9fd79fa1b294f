"""The private APIs that tell what surrounds this thread's calls: modes, transforms, tracers and checkpoints."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

function_mode_active: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_tracing: Callable[[], bool] = torch._C._is_tracing
tracing_state: Callable[[], Any] = torch._C._get_tracing_state
autocast_active: Callable[[], bool] = torch._C._is_any_autocast_enabled
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
eval_frame_callback: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback

# Questions about the context of a call, whose answer is "no" wherever a shipped file runs.
CONTEXT_QUERIES = (
    torch._C._are_functorch_transforms_active,
    torch._C._functorch.is_legacy_batchedtensor,
    torch._C._is_tracing,
)


def inside_forward() -> bool:
    """Whether a Function's forward is running, which turns forward-mode differentiation off."""
    return not torch._C._is_fwd_grad_enabled()


def forward_mode_active() -> bool:
    """Whether any thread is inside `torch.autograd.forward_ad.dual_level`."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_observed() -> bool:
    """Whether PyTorch is tracing, compiling or transforming this thread's calls, or showing them to a mode."""
    return bool(
        function_mode_active() or dispatch_modes() or transforms_active() or is_tracing() or eval_frame_callback()
    )


def pack_hook() -> Any:
    """The innermost hook that this thread's saved tensors go through, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def wrap_recomputation(hook: Any, wrap: Callable[[Any], Any]) -> None:
    """If `hook` is the pack hook of a checkpoint, replace the function that its backward runs with `wrap` of it."""
    if getattr(hook, "__module__", None) == "torch.utils.checkpoint" and "frame" in hook.__code__.co_freevars:
        frame = hook.__closure__[hook.__code__.co_freevars.index("frame")].cell_contents
        frame.recompute_fn = wrap(frame.recompute_fn)


def is_reentrant_checkpoint(function: Any) -> bool:
    """Whether this is the Function behind `checkpoint(use_reentrant=True)`. Its first argument is what it runs."""
    return function is torch.utils.checkpoint.CheckpointFunction


def is_enabled(autocast: torch.autocast) -> bool:
    return bool(autocast._enabled)
