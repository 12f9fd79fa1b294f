"""The right backward as text: derived from a recording of forward, and then checked as the user's own was."""

import contextlib
import textwrap
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._capture.function import capture_function
from ..._capture.function_recording import Request
from ..._capture.signature import argument_template, fill
from ..._contract.call import as_tuple, is_differentiable
from ..._contract.observe import ForwardCall, observing
from ..._ir.graph import Block, Value
from ..._ir.passes.dead_code import prune
from ..._objects.functions import backward_of, parameter_names
from ..._torch_private.functions import defines_setup_context, to_be_saved
from .. import gradient
from ..subject import Subject
from ..watched import Watch, saved_names
from ..zeros import varied
from .expressions import GLOBALS, Expression, NotDerived, Table
from .rules import gradients
from .spelling import steps_of
from .writing import Lines, needed

_MOST_NODES, _MOST_LINES = 80, 20


class _Keeps(Watch):
    """What the user's forward leaves on ctx."""

    def forward_ended(self, call: ForwardCall) -> None:
        self.saved, self.attributes = to_be_saved(call.ctx), dict(vars(call.ctx))
        self.args = call.args


def _subclass(function: Any, **members: Any) -> Any:
    methods = {name: staticmethod(member) for name, member in members.items()}
    shared = {name: member for name, member in vars(function).items() if name == "_gradwright_arguments"}
    return type(function)(function.__name__, (function,), {**methods, **shared, "vjp": torch.autograd.Function.vjp})


def _is_equal(value: Any, other: Any) -> bool:
    if not (isinstance(value, torch.Tensor) and isinstance(other, torch.Tensor)):
        return type(value) is type(other) and isinstance(value, float | torch.Size) and value == other
    return value.shape == other.shape and value.dtype == other.dtype and torch.allclose(value, other, 1e-6, 0)


@dataclass
class _Draft:
    lines: list[str]
    # What forward must keep for it, if it doesn't yet: the positions of arguments to save, and of those to set on ctx.
    saves: list[int] | None = None
    sets: dict[str, int] = field(default_factory=dict)


class _Writer:
    def __init__(self, subject: Subject, wanted: Collection[int]) -> None:
        """`wanted` are the positions of the arguments whose gradient is to be written."""
        self._subject, self._wanted, table = subject, wanted, Table()
        backward, count = backward_of(subject.function), len(subject.args)
        with observing(keeps := _Keeps(subject.function), also=subject.function):
            results = subject.survey()
        self._saved, self._attributes, self._given = keeps.saved, keeps.attributes, keeps.args
        self.ctx, *grad_names = parameter_names(backward, 1 + len(results), 0)
        if not all(name.isidentifier() for name in (self.ctx, *grad_names)):
            self.ctx, grad_names = "ctx", [f"grad{index}" for index in range(len(results))]
        self._grad_names = grad_names

        examples: list[Any] = []
        args = [
            arg.clone().requires_grad_(i in subject.sources) if torch.is_tensor(arg) else arg
            for i, arg in enumerate(subject.args)
        ]
        template = argument_template(args, lambda leaf: None, examples)
        # The user's backward need not be recordable.
        captured = capture_function(
            Request(_subclass(subject.function, backward=lambda ctx, *grads: (None,) * count), template, examples)
        )
        program = captured.programs[0]
        block = prune(Block(program.inputs, program.forward.nodes, program.outputs))
        if captured.lifted or len(block.nodes) > _MOST_NODES:
            raise NotDerived
        self.arguments = {
            position: table.variable(subject.argument_names[position], subject.args[position])
            for position, given in enumerate(fill(template, program.inputs))
            if isinstance(given, Value)
        }
        known: dict[Value, Any] = {
            given: self.arguments[position]
            for position, given in enumerate(fill(template, program.inputs))
            if isinstance(given, Value)
        }
        for argument in self.arguments.values():
            argument.value = argument.value.clone() if torch.is_tensor(argument.value) else argument.value
        subject.reseed()
        steps = steps_of(block, known, table)
        self._forward = [each for each in known.values() if isinstance(each, Expression)]
        outputs = as_tuple(fill(captured.output_template, [known.get(output) for output in program.outputs]))
        self._incoming = [table.variable(grad_names[k], torch.ones_like(outputs[k].value)) for k in subject.outputs]
        seeds = [(outputs[k], grad) for k, grad in zip(subject.outputs, self._incoming, strict=True)]
        self._grads = gradients(steps, seeds, [self.arguments[position] for position in wanted])
        for value, grad in sorted(self._grads.items(), key=lambda item: item[0] not in self.arguments.values()):
            grad.label = grad.label or (f"grad_{value.label}" if value.is_users else "")

    def _which(self, value: Any) -> Expression | None:
        """What forward has kept as `value`. None if the example can't tell, as where a clamp has changed nothing."""
        given = [each for position, each in self.arguments.items() if self._given[position] is value]
        others = [each for each in self._forward if each not in self.arguments.values()]
        for group in (given, [] if isinstance(value, float) else others):
            if alike := [each for each in group if _is_equal(each.value, value)]:
                return alike[0] if len(alike) == 1 else None
        return None

    def _on_ctx(self) -> tuple[dict[Expression, int], dict[Expression, str]]:
        """The values that forward keeps already: by their place among the saved tensors, and by their attribute."""
        saved = {each: index for index, tensor in enumerate(self._saved) if (each := self._which(tensor)) is not None}
        kept = ((self._which(value), name) for name, value in self._attributes.items())
        return saved, {each: name for each, name in kept if each is not None and each not in saved}

    def draft(self, *, reuse: bool) -> _Draft | None:
        """With `reuse`, from the tensors that forward saves now, if those are enough."""
        subject, ctx = self._subject, self.ctx
        results = {p: self._grads[self.arguments[p]] for p in self._wanted if self.arguments[p] in self._grads}
        saved, attributes = self._on_ctx()
        if not reuse:
            saved, attributes = {}, {each: name for each, name in attributes.items() if isinstance(each.value, float)}
        used = needed(results.values(), {*saved, *attributes})
        missing = {p: each for p, each in self.arguments.items() if each in used and each not in {*saved, *attributes}}
        tensors = [p for p, each in missing.items() if torch.is_tensor(each.value)]
        if tensors and reuse:
            return None
        out, draft = Lines([ctx, *self._grad_names]), _Draft([])
        out.names.update((grad, grad.label) for grad in self._incoming)
        unpacked = []
        if not reuse:
            draft.saves, unpacked = tensors, [out.fresh(missing[p].label) for p in tensors]
            out.names.update(zip((missing[p] for p in tensors), unpacked, strict=True))
        elif any(each in used for each in saved):
            by_index = {index: each for each, index in saved.items()}
            for index, text in enumerate(saved_names(subject.function, len(self._saved))):
                each = by_index.get(index)
                unpacked.append(
                    out.fresh(text if text and text.isidentifier() else (each.label or "result") if each else "unused")
                )
                out.names.update({each: unpacked[-1]} if each else {})
        if unpacked:
            draft.lines.append(f"{', '.join(unpacked) if unpacked[1:] else f'({unpacked[0]},)'} = {ctx}.saved_tensors")
        draft.sets = {out.fresh(each.label): p for p, each in missing.items() if p not in tensors}
        out.names.update((each, f"{ctx}.{name}") for each, name in attributes.items())
        out.names.update((missing[p], f"{ctx}.{name}") for name, p in draft.sets.items())
        draft.lines += out.assignments(list(results.values()))
        # An input that is left out has a surrogate, which is the user's to keep.
        kept = set(subject.sources).difference(self._wanted)
        returned = (
            out.names[results[p]] if p in results else "..." if p in kept else "None" for p in range(len(subject.args))
        )
        draft.lines.append(f"return {', '.join(returned)}")
        return draft if len(draft.lines) <= _MOST_LINES else None

    def source(self, draft: _Draft) -> str:
        return f"def backward({', '.join((self.ctx, *self._grad_names))}):\n" + textwrap.indent(
            "\n".join(draft.lines), "    "
        )


def _with_backward(subject: Subject, source: str, draft: _Draft) -> Subject:
    """The subject as it is once the user has made the change."""
    function, scope = subject.function, dict[str, Any](GLOBALS)
    exec(source, scope)

    def keep(ctx: Any, args: tuple[Any, ...]) -> None:
        if draft.saves is not None:
            ctx.save_for_backward(*(args[position] for position in draft.saves))
        vars(ctx).update((name, args[position]) for name, position in draft.sets.items())

    def forward(ctx: Any, *args: Any) -> Any:
        result = function.forward(ctx, *args)
        keep(ctx, args)
        return result

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        function.setup_context(ctx, inputs, output)
        keep(ctx, inputs)

    def backward(ctx: Any, *grads: Any) -> Any:
        return tuple(None if grad is ... else grad for grad in as_tuple(scope["backward"](ctx, *grads)))

    keeper = {"setup_context": setup_context} if defines_setup_context(function) else {"forward": forward}
    changed = subject.variant(subject.args)
    changed.function = _subclass(function, backward=backward, **keeper)
    return changed


def _is_right(changed: Subject, wanted: Collection[int], tolerance: float) -> bool:
    others = set(changed.sources).difference(wanted)
    # Off the example, since what forward saves was recognised by its values there.
    for subject in (changed.at([varied(x, 60 + index) for index, x in enumerate(changed.point)]), changed):
        found = gradient.judge(subject, others, tolerance)
        verified = {subject.sources[pair.source] for pair in found.exact}
        if (
            any(finding.severity != "note" for finding in found.findings)
            or not verified
            or (found.differs and not others)
        ):
            return False
    return True


def _introduction(subject: Subject, writer: _Writer, draft: _Draft) -> str:
    names, ctx = subject.argument_names, writer.ctx
    options = [
        f"{name}={arg!r}"
        for i, (name, arg) in enumerate(zip(names, subject.args, strict=True))
        if isinstance(arg, bool | int | str | tuple | None) and i not in writer.arguments
    ]
    text = "This backward is derived from forward" + (f" for {', '.join(options)}" if options else "")
    text += ", and passes the check on your example."
    unasked = [i for i, arg in enumerate(subject.args) if is_differentiable(arg) and i not in subject.sources]
    if unasked:
        text += f" It has None for {', '.join(f'`{names[i]}`' for i in unasked)}, which needed no gradient there."
    keeps = [f"{ctx}.{name} = {names[position]}" for name, position in draft.sets.items()]
    if draft.saves:
        keeps.insert(0, f"{ctx}.save_for_backward({', '.join(names[position] for position in draft.saves)})")
    if not keeps:
        return text
    method = "setup_context" if defines_setup_context(subject.function) else "forward"
    replaces = " in the place of what it saves now" if draft.saves else ""
    return (
        f"{text} It needs this at the start of {method}{replaces}:\n"
        + textwrap.indent("\n".join(keeps), "    ")
        + "\nAnd then:"
    )


def right_backward(subject: Subject, surrogates: Collection[int], tolerance: float) -> str | None:
    """The advice, with its code. None if forward can't be recorded, or if the result is long or fails the check."""
    wanted = [position for position in subject.sources if position not in surrogates]
    if len(subject.ties) or any(x.is_complex() for x in subject.point):
        return None
    # It is an offer. Whatever stands in its way, the finding is there without it.
    with contextlib.suppress(Exception):
        subject.state.restore()
        writer = _Writer(subject, wanted)
        for draft in filter(None, (writer.draft(reuse=reuse) for reuse in (True, False))):
            source = writer.source(draft)
            subject.state.restore()
            if _is_right(_with_backward(subject, source, draft), wanted, tolerance):
                return f"{_introduction(subject, writer, draft)}\n{textwrap.indent(source, '    ')}"
    return None
