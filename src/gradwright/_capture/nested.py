"""A Function's calls of other Functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._findings import codes
from .._findings.finding import Location
from .._ir.graph import Call, Kind, Value
from .._ir.program import Program
from .._objects.functions import backward_of, has_backward
from .._torch_private.functions import defines_setup_context, is_once_differentiable
from .context import Context, Needs
from .python.attributes import present
from .python.interpreter import Interpreter
from .sequences import SymSeq
from .signature import argument_template, can_require_grad, fill, is_plain, positional_arguments
from .symbols import Sym, negate, usable
from .tensors.binding import call
from .world import Read

# Given a Function, a template and its examples: what the Function reads if it is transparent, and otherwise None.
Prover = Callable[[Any, tuple[Any, ...], list[Any]], list[Read] | None]


def several(value: Any) -> tuple[Any, ...]:
    return tuple(map(usable, value)) if isinstance(value, tuple) else (value,)


class NestedCalls(Interpreter):
    prove: Prover
    # If set, a call that would be a `nested_call` is recorded as a `Call` of these programs, with this output template.
    programs_of: Callable[[Any, tuple[Any, ...], list[Any]], tuple[tuple[Program, ...], Any]] | None = None
    # Whether this is a backward that `create_graph` would record.
    may_differentiate = False
    # The first call whose own backward a second derivative would need, and not get.
    nested_call: Location | None = None
    first_cut: Location | None = None

    def run_forward(self, function: Any, context: Context, args: Sequence[Any]) -> Any:
        if not defines_setup_context(function):
            return self.call(self.load_attribute(function, "forward"), [context, *args], {})
        output = self.call(self.load_attribute(function, "forward"), args, {})
        self.call(self.load_attribute(function, "setup_context"), [context, tuple(args), output], {})
        return output

    def run_backward(self, function: Any, context: Context, grads: Sequence[Any], count: int) -> tuple[Any, ...]:
        """One gradient for each of `count` arguments."""
        backward = backward_of(function)
        if is_once_differentiable(backward):
            owner = [backward.__self__] if hasattr(backward, "__self__") else []
            given = several(self.call(backward.__wrapped__, [*owner, context, *grads], {}))
        else:
            given = several(self.call(backward, [context, *grads], {}))
        if len(given) < count or any(present(extra) is not None for extra in given[count:]):
            raise RuntimeError(f"backward returned {len(given)} gradients for {count} inputs")
        return given[:count]

    def apply_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """With gradients off, another Function is only its forward."""
        recorder, mode = self.recorder, self.recorder.grad_mode
        args = positional_arguments(function, args, kwargs)
        is_live = (self.may_differentiate if mode is None else mode) and any(
            can_require_grad(present(arg)) for arg in args
        )
        transparent = is_live and has_backward(function) and self._is_transparent(function, args)
        if is_live and mode is None and not transparent and self.programs_of is not None and has_backward(function):
            return self._as_call(function, args)
        context = Context(
            Needs(len(args), lambda i: torch.is_tensor(args[i]) and bool(recorder.requires_grad(args[i])))
        )
        recorder.grad_mode = mode if transparent else False
        try:
            output = self.run_forward(function, context, args)
        finally:
            recorder.grad_mode = mode
        if transparent or not is_live:
            return output
        if mode:
            return self._cut(function, context, list(map(present, args)), output)
        self.nested_call = self.nested_call or self.location()
        return output

    def _is_transparent(self, function: Any, args: Sequence[Any]) -> bool:
        if not all(isinstance(arg, torch.Tensor | float) or is_plain(arg) for arg in args):
            return False
        holders: list[Any] = []
        template = argument_template(args, lambda leaf: Kind.FLOAT if type(leaf) is Sym else None, holders)
        reads = self.prove(function, template, self.recorder.example(holders))
        if reads is None:
            return False
        for read in reads:
            self.world.read(read.owner, read.name, read.value, is_global=read.is_global)
        for tensor in filter(torch.is_tensor, holders):
            self.recorder.guard(
                negate(self.recorder.fact("is_complex", tensor)), "a Function inside another gets no complex numbers"
            )
        return True

    def _as_call(self, function: Any, args: Sequence[Any]) -> Any:
        assert self.programs_of is not None
        recorder, holders = self.recorder, []  # type: ignore[var-annotated]
        template = argument_template(
            list(map(present, args)), lambda leaf: leaf.value.kind if type(leaf) in (Sym, SymSeq) else None, holders
        )
        programs, outputs = self.programs_of(function, template, recorder.example(holders))
        node = Call(recorder.arg(holders), [], self.location(), programs)
        examples = recorder.run(node)
        node.results = [Value(Kind.TENSOR, output.depends) for output in programs[0].outputs]
        return fill(outputs, [recorder.define(*pair) for pair in zip(node.results, examples, strict=True)])

    def _cut(self, function: Any, context: Context, args: list[Any], returned: Any) -> Any:
        recorder, tape = self.recorder, self.recorder.tape
        assert tape is not None
        if context.dirty_tensors:
            message = f"{function.__name__} overwrites its input, inside another Function that differentiates it"
            raise recorder.stop(codes.CONSTRUCT, message, "Have it return a new tensor.")
        self.first_cut = self.first_cut or self.location()
        for name in ("backward", "vjp"):
            self.world.read(function, name, getattr(function, name))
        outputs = list(map(present, several(returned)))
        marked = list(map(id, context.non_differentiable))
        flowing = [i for i, output in enumerate(outputs) if can_require_grad(output) and id(output) not in marked]
        sources = [i for i, arg in enumerate(args) if can_require_grad(arg)]
        once = is_once_differentiable(backward_of(function))

        def pull(found: list[Any]) -> list[Any]:
            if once and recorder.grad_mode:
                raise recorder.stop(codes.CONSTRUCT, f"{function.__name__} is once_differentiable, under create_graph")
            grads: list[Any] = [None] * len(outputs)
            for index, grad in zip(flowing, found, strict=True):
                grads[index] = grad
            for index, output in enumerate(outputs):
                if grads[index] is None and torch.is_tensor(output) and context.materialize_grads:
                    grads[index] = call(recorder, "zeros_like", output)
            given = self.run_backward(function, context, grads, len(args))
            return [present(given[index]) for index in sources]

        raw = [outputs[index] for index in flowing]
        made = tape.cut([args[index] for index in sources], raw, pull)
        for index, tensor in zip(flowing, made, strict=True):
            outputs[index] = tensor
        # A saved output is part of the graph, unless it is an input too.
        swapped = {id(old): new for old, new in zip(raw, made, strict=True)} | {id(arg): arg for arg in args}
        context.unpack_saved = lambda: tuple(swapped.get(id(tensor), tensor) for tensor in context.to_save)
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]
