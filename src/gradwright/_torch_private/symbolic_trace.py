"""Runs compiled code on tensors that have no data and symbolic sizes, to see which operators it calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass(frozen=True)
class SymbolicTrace:
    # Its placeholders are the tensors, and it holds for contiguous ones.
    graph: Any
    # Python source that is true for the sizes that the graph holds for. It calls the first tensor `L['t0']`.
    condition: str
    overwritten: list[int]
    switches_gradients_off: bool


class _GradModes(TorchDispatchMode):
    was_off = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.was_off |= func.namespace == "aten" and not torch.is_grad_enabled()
        return func(*args, **(kwargs or {}))


def tracer() -> Callable[[Callable[..., Any], Sequence[torch.Tensor]], SymbolicTrace]:
    """Getting it imports much of PyTorch's compiler. It raises for code that reads a tensor's data."""
    import torch._dynamo
    from torch.fx.experimental.proxy_tensor import make_fx

    def trace(function: Callable[..., Any], examples: Sequence[torch.Tensor]) -> SymbolicTrace:
        fakes: list[Any] = []
        modes = _GradModes()  # type: ignore[no-untyped-call]

        def run(tensors: list[torch.Tensor]) -> Any:
            fakes.extend(tensors)
            with modes:
                return function(*tensors)

        given = [torch.empty(example.shape, dtype=example.dtype, device=example.device) for example in examples]
        with torch.enable_grad(), torch.fx.experimental._config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            graph = make_fx(run, tracing_mode="symbolic")(given).graph
        condition = fakes[0].fake_mode.shape_env.produce_guards_expression(fakes, ignore_static=False)
        overwritten = [index for index, fake in enumerate(fakes) if fake._version]
        return SymbolicTrace(graph, condition or "True", overwritten, modes.was_off)

    return trace
