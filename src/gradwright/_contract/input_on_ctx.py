"""An input kept on ctx escapes the version check, so a change to it before backward goes unnoticed."""

from collections.abc import Iterator

import torch

from .._findings.finding import Finding
from .._objects.functions import backward_of
from .._torch_private.functions import storage_id, to_be_saved
from . import codes, source
from .call import ForwardCall
from .kept import kept_tensors, stored_at
from .output_on_ctx import closes_cycle


def input_behind(call: ForwardCall, kept: torch.Tensor) -> str | None:
    """The name of the input whose memory `kept` shares."""
    inputs, storage = call.named_inputs(), storage_id(kept)
    same = [name for name, tensor in inputs if tensor is kept]
    sharing = [name for name, tensor in inputs if storage is not None and storage_id(tensor) == storage]
    return next(iter(same or sharing), None)


def is_also_saved(call: ForwardCall, kept: torch.Tensor) -> bool:
    """Then reading `ctx.saved_tensors` checks the version that both share."""
    saved = {storage_id(tensor) for tensor in to_be_saved(call.ctx) if isinstance(tensor, torch.Tensor)}
    code = source.code_of(backward_of(call.function))
    return storage_id(kept) in saved - {None} and code is not None and "saved_tensors" in code.co_names


def judge(call: ForwardCall) -> Iterator[Finding]:
    # What a function that was passed in closes over is the caller's, like a module's parameters.
    passed = [id(arg) for arg in call.args if callable(arg)]
    for name, tensor in kept_tensors(call.ctx, passed):
        argument = input_behind(call, tensor)
        if argument is not None and not closes_cycle(call, tensor) and not is_also_saved(call, tensor):
            what = "its input" if any(tensor is arg for arg in call.args) else "a view of its input"
            # A slope or a threshold, which is a tensor only by the way.
            is_setting = tensor.numel() == 1 and not dict(call.named_inputs())[argument].requires_grad
            yield codes.INPUT_ON_CTX(
                f"{call.function.__name__} keeps {what} {argument} as {name}. If {argument} is changed in place before "
                "backward, the gradient is wrong and nothing raises",
                stored_at(call.function, name),
                help=f"Use ctx.save_for_backward({argument}), and read it from ctx.saved_tensors in backward.",
                severity="note" if is_setting else "",
            )
