"""`state=`: tensors that a model keeps from call to call, as inputs and outputs."""

from typing import Any

import torch

from ..._objects.members import Path
from ..._objects.trees import as_outputs

# Capture records this file as it does the user's code.
PART_OF_THE_MODEL = True


class WithState(torch.nn.Module):
    """Takes the state after the model's positional arguments, and returns the new one after its outputs."""

    def __init__(self, model: torch.nn.Module, paths: list[Path]) -> None:
        super().__init__()
        self.model, self.paths = model, paths

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        count = len(args) - len(self.paths)
        places = [(_owner(self.model, path), path[-1]) for path in self.paths]
        before = [getattr(owner, name, None) for owner, name in places]
        for (owner, name), given in zip(places, args[count:], strict=True):
            setattr(owner, name, tuple([item.clone() for item in given]) if type(given) is tuple else given.clone())
        output = self.model(*args[:count], **kwargs)
        after = [getattr(owner, name) for owner, name in places]
        for (owner, name), value in zip(places, before, strict=True):
            setattr(owner, name, value)
        return (*as_outputs(output), *after)


def _owner(model: Any, path: Path) -> Any:
    for name in path[:-1]:
        model = getattr(model, name)
    return model


def unwrapped(model: Any) -> tuple[Any, int]:
    """The user's model, and how many names lead to it."""
    return (model.model, 1) if isinstance(model, WithState) else (model, 0)


def state_names(model: Any) -> list[str]:
    return [".".join(path) for path in model.paths] if isinstance(model, WithState) else []
