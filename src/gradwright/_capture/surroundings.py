"""The modes that change what an operator does. A generator that Python runs can enter one unseen, for its caller."""

import torch

from .._torch_private.autograd import function_modes
from .._torch_private.modes import autocast_active, dispatch_modes


def active_modes() -> list[str]:
    """This thread's, but for our own."""
    flags = {"autocast": autocast_active(), "inference mode": torch.is_inference_mode_enabled()}
    kinds = [type(mode) for mode in function_modes()]
    return [
        *(name for name, is_on in flags.items() if is_on),
        *["a TorchDispatchMode"] * dispatch_modes(),
        *(f"the mode {kind.__name__}" for kind in kinds if not kind.__module__.startswith("gradwright.")),
    ]
