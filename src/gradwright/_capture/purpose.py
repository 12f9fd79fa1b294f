"""What a model is recorded for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Purpose:
    """What the file will be asked for. Whatever concerns only the rest is no obstacle."""

    # Whether it gives gradients. If not, each Function's backward is left unrecorded, and raises.
    gradients: bool = True
    # Whether it gives second derivatives.
    twice: bool = True
    # Whether autograd runs it, so that its parameters get gradients and a user can ask for one that it lacks.
    autograd: bool = True
    # Whether PyTorch runs it, so that it could call a Function's Python.
    in_torch: bool = True
    # Whether it follows `train()` and `eval()`.
    modes: bool = True
    # Whether the result has the model's own parameters, and so the hooks that are on them.
    shares_parameters: bool = False
    # For a Function, function, method or module class: what is recorded in its place.
    stand_ins: Mapping[Any, Any] = field(default_factory=dict)
