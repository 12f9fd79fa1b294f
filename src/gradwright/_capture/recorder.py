"""Appends nodes to the IR, and runs each on the example as it goes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from .._findings import codes
from .._findings.finding import NOWHERE, Finding, Location
from .._ir.effects import is_random, written
from .._ir.graph import Aten, Block, Call, Depends, Guard, Kind, Node, Prim, Value, values_in
from .._ir.interpret import Evaluator
from .._ir.passes.aliases import overwritten_inputs
from .._ir.primitives import PRIMITIVES
from .._ir.program import UNHANDLED
from .._objects.state import TensorBackup
from .._objects.trees import is_sequence
from .._torch_private.library import is_torchs_own
from .._torch_private.operators import Overload, schema
from .errors import facts_of
from .examples import Examples
from .policy import Fork, Outdated, Policy
from .sequences import SymList, SymSeq
from .steady import origins
from .surroundings import active_modes
from .symbols import ACTIVE, NAMELESS, Maybe, Sym, Symbolic, plain_number
from .tensors.foreign import WriteWatch

if TYPE_CHECKING:
    from .tensors.tape import Tape

MAX_NODES = 50_000
_KEEPING_INT = ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", "min", "max")
_RETURN_KINDS = {
    "Tensor": Kind.TENSOR,
    "List[Tensor]": Kind.TENSORS,
    "bool": Kind.BOOL,
    "int": Kind.INT,
    "float": Kind.FLOAT,
    "ScalarType": Kind.DTYPE,
}


class Refused(BaseException):
    """Capture can't go on. The reason is among the recorder's findings."""


@dataclass(eq=False)
class Scope:
    """A block that is being recorded."""

    block: Block
    fork: Fork | None = None
    known: dict[Any, Any] = field(default_factory=dict)
    guarded: set[Value] = field(default_factory=set)
    # Conditions whose outcome is known here, because they led here or have been guarded.
    decided: dict[Value, bool] = field(default_factory=dict)
    # Set while the block runs on values that would not have led into it: what to restore afterwards.
    undo: list[TensorBackup] | None = None


class Recorder:
    """Tensors are recognised by identity. Operators run on each value's example, never on a tensor of the user's."""

    # A Function's own use of autograd. A model's is recorded as it is.
    tape: "Tape | None" = None

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        # That of the model whose call of a Function this one records.
        self.outer = ACTIVE.get(None)
        self.scopes = [Scope(Block())]
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.grad_mode: bool | None = None
        # The flags that hold the grad mode of the caller.
        self.callers_modes: set[Value] = set()
        # On while the user's code runs as it is, so that its tensor operations are told from our own.
        self.watching = False
        # Tensors that were made from constants alone.
        self.constants: set[Value] = set()
        # Whether an operator may be given the packed weights of a quantised layer, as a constant.
        self.takes_packed_weights = False
        # Numbers that are recorded as floats, though in some calls Python has an int.
        self.int_or_float: set[Value] = set()
        self.examples = Examples()
        # For a tensor that an operator, a branch or a list has only handed on in the example: which it was before.
        self.same_in_example: dict[Value, Value] = {}
        self.locate: Callable[[], Location] = lambda: NOWHERE
        # Called before an optional tensor is fixed as in the example.
        self.before_fixing: Callable[[Maybe], None] = lambda optional: None
        self._homes: dict[Value, Scope] = {}
        self._negated: dict[Value, Sym] = {}
        # A model may leave this recording's symbols where a later one finds them.
        self.has_ended = False
        self._unwritten: list[tuple[torch.Tensor, Callable[[], BaseException]]] = []
        # The arrays that `lend` gave, each with whether it is of one of the `constants`.
        self.lent: list[tuple[Any, bool]] = []
        self._count = 0
        self._epoch = 0
        self._modes = active_modes()

    # What a Function's capture and a model's do differently.

    def lift(self, tensor: torch.Tensor) -> Value | None:
        """The value for a tensor that existed before the call, or None if this one did not."""
        raise NotImplementedError

    def import_value(self, value: Value) -> Value | None:
        """A stand-in for a value of a block that has been closed, if there can be one."""
        return None

    def is_steady(self, holder: Any) -> bool:
        """Whether a tensor or number should be the same in every call. If so, the caller fixes it. See `steady.py`."""
        value = self.arg(holder)
        if self.may_be_off_path or self._is_in_loop():
            return False
        found = origins(value, [scope.block for scope in self.scopes])
        return found is not None and self.stays(found)

    def stays(self, params: set[Value]) -> bool:
        return False

    def requires_grad(self, tensor: torch.Tensor) -> Any:
        return self.fact("requires_grad", tensor)

    def grad_enabled(self) -> Any:
        if self.grad_mode is not None:
            return self.grad_mode
        enabled = self.prim("grad_enabled", text="torch.is_grad_enabled()")
        self.callers_modes.add(enabled.value)
        return enabled

    def read_identity(self, what: str) -> None:
        """Called before `what` is read: something that belongs to one tensor object, and not to its data."""

    def read_attribute(self, name: str) -> None:
        """Called before an attribute is looked up that tensors don't usually have."""

    def use_autograd(self, create_graph: bool) -> None:
        """Called before the engine is run."""

    def differentiate_by(self, tensors: Sequence[torch.Tensor]) -> None:
        """Called before the gradients of `tensors` are asked for."""

    def add_hook(self, tensor: torch.Tensor, hook: Any) -> None:
        """`tensor.register_hook(hook)`."""
        self.refuse(codes.HOOK, "a gradient hook is Python code, which a shipped file can't carry")

    @contextlib.contextmanager
    def watch(self, on: bool) -> Iterator[None]:
        before, self.watching = self.watching, on
        try:
            yield
        finally:
            self.watching = before

    # Findings.

    def report(self, finding: Finding) -> None:
        self.findings.append(finding)

    def refuse(self, code: codes.Code, message: str, help: str = "") -> None:
        self.report(code(message, self.locate(), help=help))

    def stop(self, code: codes.Code, message: str, help: str = "") -> Refused:
        self.refuse(code, message, help)
        return Refused()

    def note(self, text: str) -> None:
        self.notes.append(f"{text} ({self.locate().brief})")

    def note_lost_handler(self) -> None:
        self.note(UNHANDLED)

    # Values.

    def define(self, value: Value, example: Any, text: str = "", scope: Scope | None = None) -> Any:
        """Give `value` its example, and return what the user's code is to hold in its place."""
        self._homes[value] = scope or self.scopes[-1]
        if value.kind is Kind.TENSOR:
            if example is None:
                example = torch.empty(0)
            if (same := self.known_value(example)) is not None:
                self.same_in_example[value] = self.same_in_example.get(same, same)
                # Such as `x.contiguous()`: the same tensor now, but perhaps not in another call.
                with torch.set_grad_enabled(bool(self.grad_mode) or torch.is_grad_enabled()):
                    example = torch.ops.aten.alias(example)
            value.dtype, value.shape = example.dtype, tuple(example.shape)
        self.examples[value] = example
        if value.kind in (Kind.TENSOR, Kind.DEVICE):
            self.bind(example, value)
            return example
        if value.kind in (Kind.INTS, Kind.TENSORS):
            return SymSeq(self, value, list(example), text or value.name or "a sequence")
        return Sym(self, value, example, text or value.name or NAMELESS)

    def bind(self, holder: Any, value: Value) -> None:
        self.examples.bind(holder, value)

    def parameter(self, value: Value, example: Any, scope: Scope | None = None) -> Any:
        scope = scope or self.scopes[0]
        scope.block.params.append(value)
        return self.define(value, example, scope=scope)

    def known_value(self, holder: Any) -> Value | None:
        return self.examples.value_of(holder)

    def arg(self, holder: Any) -> Any:
        """What the user's code holds, as an argument of a node."""
        kind = type(holder)
        if self.has_ended:
            raise Outdated
        if kind is SymList:
            return self.arg(holder.items)
        if kind is Sym or kind is SymSeq:
            return self.in_scope(holder.value) if holder.recorder is self else self.arg(holder.concrete())
        if issubclass(kind, Symbolic):
            return self.arg(holder.concrete())
        if is_sequence(holder):
            return tuple(map(self.arg, holder))
        value = self.known_value(holder)
        if value is None and isinstance(holder, torch.Tensor):
            value = self.lift(holder) or self._stray(holder)
        return plain_number(holder) if value is None else self.in_scope(value)

    def _stray(self, tensor: torch.Tensor) -> Value:
        if not self.findings:
            self.refuse(codes.ESCAPE, "this tensor was made by code that can't be recorded")
        value = Value(Kind.TENSOR)
        self.define(value, tensor, scope=self.scopes[0])
        return value

    def home(self, value: Value) -> Scope:
        return self._homes[value]

    def in_scope(self, value: Value) -> Value:
        home = self._homes[value]
        if len(self.scopes) > 1:
            # A loop runs on the examples again after its body has been recorded.
            self.examples.keep(value)
        if home in self.scopes:
            return value
        if home.fork is not None:
            raise self.policy.give_up(home.fork)
        imported = self.import_value(value)
        assert imported is not None
        return imported

    def example(self, holder: Any) -> Any:
        return Evaluator(self.examples).read(self.arg(holder))

    def keep_unwritten(self, tensor: torch.Tensor, otherwise: Callable[[], BaseException]) -> None:
        """If the memory of `tensor` is overwritten later, the result of `otherwise` is raised."""
        self._unwritten.append((self.example(tensor), otherwise))

    def share_with_numpy(self, tensor: torch.Tensor) -> None:
        self.keep_unwritten(tensor, lambda: self.stop(codes.ESCAPE, "this overwrites a tensor that NumPy has too"))

    def lend(self, tensor: torch.Tensor, force: bool = False) -> Any:
        """The NumPy view of a tensor whose values are fixed. Neither may be overwritten, or the other would change."""
        self.share_with_numpy(tensor)
        array = self.example(tensor).numpy(force=force)
        array.flags.writeable = False
        self.lent.append((array, self.arg(tensor) in self.constants))
        return array

    def name_of(self, tensor: torch.Tensor) -> str:
        return str(self.arg(tensor).name or "tensor")

    # Nodes.

    @property
    def speculating(self) -> bool:
        return any(scope.undo is not None for scope in self.scopes)

    @property
    def may_be_off_path(self) -> bool:
        """Whether eager might never get here with these values."""
        return self.speculating or (self.outer is not None and self.outer.may_be_off_path)

    def _before_write(self, tensor: torch.Tensor) -> None:
        for kept, otherwise in self._unwritten:
            if tensor.untyped_storage().data_ptr() == kept.untyped_storage().data_ptr():
                raise otherwise()
        for scope in reversed(self.scopes):
            if scope.undo is not None:
                scope.undo.append(TensorBackup(tensor))
                return

    def append(self, node: Node) -> None:
        self._count += 1
        if self._count > MAX_NODES:
            raise self.stop(codes.TOO_LARGE, f"this unrolls into more than {MAX_NODES:,} operations")
        self.scopes[-1].block.nodes.append(node)

    def run(self, node: Node) -> list[Any]:
        """Append `node`, and return its results on the example."""
        for mode in (mode for mode in active_modes() if mode not in self._modes):
            raise self.stop(codes.CONSTRUCT, f"this runs under {mode}, which can't be recorded")
        node.grad_mode = self.grad_mode
        evaluator = Evaluator(self.examples, self._before_write, 1000 if self.speculating else None)
        try:
            results = list(evaluator.node(node))
        except Exception as error:
            facts_of(error).depends_on_data = True
            raise
        self.append(node)
        if written(node) or (isinstance(node, Call) and any(map(overwritten_inputs, node.programs))):
            self.constants.clear()
        return results

    def prim(self, name: str, *holders: Any, text: str = "") -> Any:
        with self.watch(False):
            return self._prim(name, holders, text)

    def _prim(self, name: str, holders: tuple[Any, ...], text: str) -> Any:
        primitive, args = PRIMITIVES[name], self.arg(holders)
        operands = list(values_in(args))
        if primitive.stable and args and not operands and primitive.kind not in (Kind.INTS, Kind.TENSORS):
            return primitive.run(*args)
        if name == "not" and operands[0] in self._negated:
            return self._negated[operands[0]]
        key = (name, self._epoch, tuple(map(id, operands)), repr(_without_values(args)))
        for scope in reversed(self.scopes):
            if key in scope.known:
                return scope.known[key]
            if scope.fork is not None and scope.fork.is_loop:
                break
        node = Prim(args, [], self.locate(), name)
        (example,) = self.run(node)
        if primitive.writes and primitive.kind is None:
            return None
        kind = primitive.kind or operands[0].kind
        if name == "get":
            kind = Kind.INT if kind is Kind.INTS else Kind.TENSOR
        depends = max((value.depends for value in operands), default=Depends.TYPES)
        if name == "length" and operands[0].kind is Kind.INTS:
            depends = Depends.TYPES
        elif primitive.reads is not None:
            depends = Depends.TYPES if primitive.reads is Depends.TYPES else max(depends, primitive.reads)
        node.results.append(Value(kind, max(depends, Depends.SIZES) if kind is Kind.TENSOR else depends))
        holder = self.define(node.results[0], example, text)
        if name in _KEEPING_INT and self.int_or_float.intersection(operands):
            self.int_or_float.add(holder.value)
        if name in ("from_ints", "from_floats") and not operands and not self._is_in_loop():
            self.constants.update(node.results)
        if name == "not":
            self._negated[holder.value] = holders[0]
        if primitive.stable or (name == "get" and kind is Kind.INT):
            self.scopes[-1].known[key] = holder
        return holder

    def forget_facts(self) -> None:
        """From here on, no earlier result of a primitive is used again."""
        self._epoch += 1

    def fact(self, name: str, tensor: torch.Tensor, *more: Any) -> Any:
        """A primitive that reads a property of `tensor`."""
        words = {"dtype": "dtype", "sizes": "shape", "requires_grad": "requires_grad"}
        call = f"{'item' if name.startswith('item') else name}({', '.join(str(self.example(m)) for m in more)})"
        return self.prim(name, tensor, *more, text=f"{self.name_of(tensor)}.{words.get(name, call)}")

    def aten(self, op: Overload, holders: list[Any]) -> list[Any]:
        """Record `op` on one argument per formal, and return its results."""
        signature = schema(op)
        if not set(signature.returns) <= set(_RETURN_KINDS):
            raise self.stop(codes.CONSTRUCT, f"the result of {op} can't be recorded")
        node = Aten(self.arg(holders), [], self.locate(), op)
        self._check_promotion(node)
        watch = None if op.namespace == "aten" or is_torchs_own(op) else WriteWatch(node, self.example(holders))
        results = self.run(node)
        if watch is not None:
            node.fills = watch.filled([each for scope in self.scopes for each in scope.block.nodes])
            self.constants.clear()
        pairs = list(zip(signature.formals, holders, strict=True))
        targets = [holder for formal, holder in pairs if formal.written]
        if torch.Tag.inplace_view in op.tags or signature.name == "set_data" or any(f.is_out for f, _ in pairs):
            self.forget_facts()
        if targets and len(targets) == len(signature.returns) and (signature.name.endswith("_") or pairs[-1][0].is_out):
            return targets
        depends = Depends.SIZES
        sized = [v for v in values_in(node.args) if v.kind is not Kind.FLOAT]
        by_mask = signature.name != "index" or any(v.dtype is torch.bool for v in sized[1:])
        if (torch.Tag.dynamic_output_shape in op.tags and by_mask) or any(v.depends is Depends.DATA for v in sized):
            depends = Depends.DATA
        kinds = [_RETURN_KINDS[name] for name in signature.returns]
        node.results += [
            Value(kind, depends if kind in (Kind.TENSOR, Kind.TENSORS) else Depends.DATA) for kind in kinds
        ]
        is_constant = self.constants.issuperset(v for v in values_in(node.args) if v.kind is not Kind.DEVICE)
        if is_constant and not (self._is_in_loop() or is_random(node) or "empty" in op.name()):
            self.constants.update(node.results)
        text = f"{signature.name}(...)"
        made = [self.define(value, result, text) for value, result in zip(node.results, results, strict=False)]
        for value in node.results if len(self.scopes) == 1 else ():
            if value.kind is Kind.TENSOR:
                self.examples.release(value)
        return made

    def _is_in_loop(self) -> bool:
        return any(scope.fork is not None and scope.fork.is_loop for scope in self.scopes)

    def _check_promotion(self, node: Aten) -> None:
        values = list(values_in(node.args))
        if not self.int_or_float.intersection(values) or node.named.get("dtype") is not None:
            return
        if not any(value.dtype is not None and value.dtype.is_floating_point for value in values):
            message = "a number here is an int in some calls and a float in others, which decides the result's dtype"
            self.refuse(codes.CONSTRUCT, message, "Make it a float in every case, as in 1.0.")

    def guard(self, condition: Any, text: str, *, mirrors_raise: bool = False) -> None:
        """From here on, `condition` holds or the program has raised."""
        holds = self.arg(condition)
        if holds is True or any(holds in scope.guarded for scope in self.scopes):
            return
        where = self.locate()
        message = f"{text} ({where.quoted})"
        self.scopes[-1].guarded.add(holds)
        if isinstance(holds, Value):
            self.scopes[-1].decided.update(self._outcomes(holds, True))
        self.append(Guard((holds,), [], where, message, mirrors_raise))

    def decided(self, flag: Any) -> Any:
        """`flag` as a plain bool if the branch that we are in settles it, and otherwise as it is."""
        if type(flag) is not Sym:
            return flag
        return next((scope.decided[flag.value] for scope in self.scopes if flag.value in scope.decided), flag)

    def _outcomes(self, flag: Value, outcome: bool) -> dict[Value, bool]:
        return {flag: outcome} | ({self._negated[flag].value: not outcome} if flag in self._negated else {})

    def branch_scope(self, fork: Fork, condition: Sym, outcome: bool) -> Scope:
        return Scope(Block(), fork, decided=self._outcomes(condition.value, outcome))

    def optional(self, tensor: torch.Tensor, present: Any) -> Any:
        if type(present) is Sym and present.text == NAMELESS:
            present.text = f"`{self.name_of(tensor)} is not None`"
        return Maybe(tensor, present) if type(present) is Sym else tensor if present else None

    @contextlib.contextmanager
    def inside(self, scope: Scope, *, speculative: bool = False) -> Iterator[None]:
        """Record into `scope`. If `speculative`, the examples that get overwritten are restored afterwards."""
        scope.undo = [] if speculative else None
        if scope.fork is not None and scope.fork.is_loop:
            self.constants.clear()
        self.scopes.append(scope)
        try:
            yield
        finally:
            self.scopes.pop()
            for backup in reversed(scope.undo or []):
                backup.restore()
            scope.undo = None


def _without_values(arg: Any) -> Any:
    return tuple(map(_without_values, arg)) if isinstance(arg, tuple) else ... if isinstance(arg, Value) else arg
