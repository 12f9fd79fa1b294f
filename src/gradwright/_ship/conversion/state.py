"""Checks the names in `state=`, and adds examples of that state to the model's."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._capture.traces import Example
from ..._findings import codes
from ..._findings.errors import GradwrightError
from ..._findings.finding import method_at
from ..._formats.exported.explicit_state import WithState
from ..._formats.trial_runner import copies
from ..._objects.members import Path
from ..._objects.state import preserved
from ..._objects.trees import tree_map
from ..verify.oracle import check_runs


def _warmed(model: Any, example: Example, paths: list[Path], requires_grad: bool) -> Example:
    """`example`, followed by the state that one call leaves."""
    check_runs(model, example, [])
    with preserved(model):
        args, kwargs = copies((example.args, example.kwargs))
        model(*args, **kwargs)
        found = [functools.reduce(lambda owner, name: getattr(owner, name, None), path, model) for path in paths]
        for path, held in zip(paths, found, strict=True):
            if not all(type(item) is torch.Tensor for item in (held if type(held) is tuple else [held])):
                message = f"`{'.'.join(path)}` is not a buffer or a tensor attribute after a call of the model"
                advice = 'Name state as the state_dict would, as in state=["neuron.voltage"].'
                raise GradwrightError(codes.USAGE(message, method_at(model), help=advice))
        state = tree_map(lambda t: t.detach().clone().requires_grad_(requires_grad and t.is_floating_point()), found)
    return replace(example, args=(*example.args, *state))


def with_state(model: Any, examples: list[Example], names: Sequence[str], vjp: bool) -> tuple[Any, list[Example]]:
    if not names:
        return model, examples
    if not isinstance(model, torch.nn.Module):
        raise GradwrightError(codes.USAGE("`state` names attributes of a module", help="Pass an nn.Module."))
    paths = [tuple(name.split(".")) for name in names]
    return WithState(model, paths), [_warmed(model, example, paths, vjp) for example in examples]
