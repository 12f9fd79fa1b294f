"""The operators in the namespace `gradwright_python`, which importing this module registers.

`apply` is the Function itself, aliases and overwrites included. TorchScript calls that. Tracers need operators that are
functional and have known shapes, so they get `forward`, which works on copies, and `backward`. What passes between
those two is a token: a tensor that keeps the Function's own graph alive.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ..._capture.signature import Hole, fill, holes, template_key
from ..._ir.graph import GUARD_PREFIX
from ..._objects.state import identical
from ..._objects.trees import as_outputs
from ..._torch_private.apply import intercept_apply, stock_apply
from ..._torch_private.library import below_autograd, is_traced
from .calls import PythonCall, from_tensor, known, load

_library = torch.library.Library("gradwright_python", "DEF")
_library.define("apply(str call, Tensor[] args) -> Tensor[]", alias_analysis="CONSERVATIVE")
# The results are the outputs, the new values of the overwritten arguments, and the token. `like` has their guessed
# shapes. `needs` is empty unless `backward` will follow. `site` keeps a compiler from merging two equal calls.
_library.define(
    "forward(str call, Tensor[] like, Tensor[] args, bool[] needs, int site) -> Tensor[]",
    tags=(torch.Tag.nondeterministic_seeded,),
)
# For a gradient of None, `backward` gives zeros. `strict_backward` raises, unless the example had None there too.
for _name in ("backward", "strict_backward"):
    _library.define(
        f"{_name}(str call, Tensor token, Tensor[] args, Tensor?[] grads) -> Tensor[]",
        tags=(torch.Tag.nondeterministic_seeded,),
    )
FORWARD: Any = torch.ops.gradwright_python.forward.default
BACKWARD: Any = torch.ops.gradwright_python.backward.default
_STRICT_BACKWARD: Any = torch.ops.gradwright_python.strict_backward.default
# The Function may write a log or count its calls, so a compiler must not drop a call whose results are unused.
torch.fx.node.has_side_effect(FORWARD)

# By token: the leaves and the outputs of a call.
_graphs: dict[int, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
_tokens = itertools.count(1)


def load_calls(texts: Sequence[str]) -> None:
    """Makes the operators ready for a file's calls, or raises."""
    for text in texts:
        load(text)


def _broken(call: PythonCall, assumption: str) -> RuntimeError:
    return RuntimeError(f"{GUARD_PREFIX}{call.function.__name__} {assumption}")


def run(call: PythonCall, values: Sequence[Any]) -> list[torch.Tensor]:
    """The Function's tensors, given the values for its holes."""
    with intercept_apply(None):
        returned = as_outputs(stock_apply(call.function)(*fill(call.template, values)))
    expected = as_outputs(call.outputs)
    if len(returned) != len(expected):
        raise _broken(call, f"returns {len(expected)} values")
    for position, (got, wanted) in enumerate(zip(returned, expected, strict=True)):
        if not (isinstance(got, torch.Tensor) if type(wanted) is Hole else template_key(got) == template_key(wanted)):
            raise _broken(call, f"returns {'a tensor' if type(wanted) is Hole else repr(wanted)} as output {position}")
    return [got for got in returned if isinstance(got, torch.Tensor)]


def _apply(text: str, args: list[torch.Tensor]) -> list[torch.Tensor]:
    call = known(text)
    return run(call, [from_tensor(hole.kind, args[hole.index]) for hole in holes(call.template)])


def _on_copies(text: str, like: list[torch.Tensor], args: list[torch.Tensor]) -> list[torch.Tensor]:
    call = known(text)
    made = {id(arg): arg.clone() for arg in args}
    copies = [made[id(arg)] for arg in args]
    results = _apply(text, copies) + [copies[index] for index in call.overwritten]
    written = {id(copies[index]) for index in call.overwritten}
    if not all(id(copy) in written or identical(copy, arg) for copy, arg in zip(copies, args, strict=True)):
        raise _broken(call, "overwrites only the inputs that it overwrote on the example")
    for position, (result, guess) in enumerate(zip(results, like, strict=True)):
        if result.shape != guess.shape or result.dtype is not guess.dtype or result.device != guess.device:
            wanted, got = (f"{t.dtype}{list(t.shape)} on {t.device}" for t in (guess, result))
            raise _broken(call, f"returns {wanted} as tensor {position}, as guessed from the example, and not {got}")
    return results


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _forward(text: str, like: list[torch.Tensor], args: list[torch.Tensor], needs: list[bool], site: int) -> list[Any]:
    if not any(needs):
        return [*map(_fresh, _on_copies(text, like, args)), torch.tensor(0, device="cpu")]
    # This also brings autograd back, which a compiled graph has switched off.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [arg.detach().clone().requires_grad_(need) for arg, need in zip(args, needs, strict=True)]
        results = _on_copies(text, like, leaves)
    number = next(_tokens)
    token, _graphs[number] = torch.tensor(number, device="cpu"), (leaves, results)
    weakref.finalize(token.untyped_storage(), _graphs.pop, number)
    return [*(_fresh(result.detach()) for result in results), token]


def _pull_back(text: str, token: torch.Tensor, grads: Sequence[Any]) -> list[Any]:
    call, (leaves, results) = known(text), _graphs[int(token)]
    pairs = [(r, grad) for r, grad in zip(results, grads, strict=False) if grad is not None and r.requires_grad]
    sources = [leaf for leaf in leaves if leaf.requires_grad]
    if not pairs:
        return [None] * len(leaves)
    with torch.inference_mode(False):
        # A backward may overwrite its gradient.
        outputs, seeds = [result for result, _ in pairs], [grad.detach().clone() for _, grad in pairs]
        found = iter(torch.autograd.grad(outputs, sources, seeds, retain_graph=True, allow_unused=True))
    given = [next(found) if leaf.requires_grad else None for leaf in leaves]
    if any(given[index] is not None for index in call.without_gradient):
        raise _broken(call, "has no gradient for the inputs that it had none for on the example")
    return given


def _as_tensors(args: list[torch.Tensor], found: list[Any]) -> list[torch.Tensor]:
    return [arg.new_zeros(arg.shape) if grad is None else _fresh(grad) for arg, grad in zip(args, found, strict=True)]


def _backward(text: str, token: torch.Tensor, args: list[torch.Tensor], grads: list[Any]) -> list[torch.Tensor]:
    return _as_tensors(args, _pull_back(text, token, grads))


def _strict_backward(text: str, token: torch.Tensor, args: list[torch.Tensor], grads: list[Any]) -> list[torch.Tensor]:
    """For gradients that go on to autograd. An optimizer steps on zeros, and not on None."""
    call, (leaves, _) = known(text), _graphs[int(token)]
    found = _pull_back(text, token, grads)
    for index, (leaf, grad) in enumerate(zip(leaves, found, strict=True)):
        if grad is None and leaf.requires_grad and index not in call.without_gradient:
            raise _broken(call, "has a gradient for each input that it had one for on the example")
    return _as_tensors(args, found)


class _Tracked(torch.autograd.Function):
    """The autograd of the operator `forward`, which calls the operator `backward`."""

    @staticmethod
    def forward(ctx: Any, text: str, like: list[torch.Tensor], site: int, *args: torch.Tensor) -> tuple[Any, ...]:
        results = FORWARD(text, like, list(args), list(ctx.needs_input_grad[3:]), site)
        call = known(text)
        flows = [*call.differentiable, *[False] * (len(call.overwritten) + 1)]
        ctx.mark_non_differentiable(*[result for result, on in zip(results, flows, strict=True) if not on])
        ctx.set_materialize_grads(False)
        # Only their shapes are read, and they may be overwritten by then.
        ctx.save_for_backward(results[-1], *(_outline(arg) for arg in args))
        ctx.text = text
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        call, (token, *args) = known(ctx.text), ctx.saved_tensors
        found = _STRICT_BACKWARD(ctx.text, token, args, list(grads[: len(call.differentiable)]))
        wanted = [need and i not in call.without_gradient for i, need in enumerate(ctx.needs_input_grad[3:])]
        return None, None, None, *(grad if on else None for grad, on in zip(found, wanted, strict=True))


def _outline(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_zeros(()).expand(tensor.shape)


class _Final(torch.autograd.Function):
    """The autograd of the operator `backward`, whose own derivative is out of a tracer's reach."""

    @staticmethod
    def forward(ctx: Any, text: str, token: torch.Tensor, count: int, *tensors: Any) -> tuple[Any, ...]:
        ctx.name = known(text).function.__name__
        return tuple(BACKWARD(text, token, list(tensors[:count]), list(tensors[count:])))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError(f"{ctx.name} runs as Python, and has no second derivative in this graph")


def _records(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _forward_autograd(text: str, like: list[Any], args: list[Any], needs: list[bool], site: int) -> list[Any]:
    traced = is_traced(args)
    if _records(args) and (traced or any(needs)):
        return list(_Tracked.apply(text, like, site, *args))  # type: ignore[no-untyped-call]
    if not traced:
        # Autograd sees the Function itself here, to any order.
        return _forward(text, like, args, needs, site)
    with below_autograd():
        return list(FORWARD(text, like, args, needs, site))


def _backward_autograd(text: str, token: torch.Tensor, args: list[Any], grads: list[Any]) -> list[Any]:
    if _records([*args, *grads]):
        return list(_Final.apply(text, token, len(args), *args, *grads))  # type: ignore[no-untyped-call]
    with below_autograd():
        return list(BACKWARD(text, token, args, grads))


def _forward_shapes(text: str, like: list[Any], args: list[Any], needs: list[bool], site: int) -> list[Any]:
    return [*(guess.new_empty(guess.shape) for guess in like), torch.empty((), dtype=torch.int64, device="cpu")]


def _backward_shapes(text: str, token: torch.Tensor, args: list[Any], grads: list[Any]) -> list[Any]:
    return [arg.new_empty(arg.shape) for arg in args]


_library.impl("apply", _apply, "CompositeImplicitAutograd")
for _name, _kernel, _autograd, _shapes in (
    ("forward", _forward, _forward_autograd, _forward_shapes),
    ("backward", _backward, _backward_autograd, _backward_shapes),
    ("strict_backward", _strict_backward, torch.library.fallthrough_kernel, _backward_shapes),
):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    _library.impl(_name, _autograd, "Autograd")
    torch.library.register_fake(f"gradwright_python::{_name}", _shapes, lib=_library)
