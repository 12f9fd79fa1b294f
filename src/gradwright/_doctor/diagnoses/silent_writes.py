"""A saved tensor whose bytes change while its version doesn't, so that the gradient is wrong with no error."""

import ast
import collections
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._contract import codes as contract_codes
from ..._contract.call import ForwardCall
from ..._contract.kept import kept_tensors, stored_at
from ..._contract.late_advice import ADVICE
from ..._findings.finding import Finding, Location
from ..._objects.functions import backward_of
from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from ..._torch_private.functions import next_node_number, version
from ..._torch_private.modes import inside_forward
from .. import codes
from ..evidence import rewrite, source, values
from ..evidence.graph import operation
from ..evidence.sites import place, places
from ..probes.lines import LineWatch
from ..probes.operations import Operation
from ..probes.stamps import made_at, stamp_of, where
from ..probes.writes import Write
from ..run import Backward, Run
from ..wording import with_code
from .inplace import name_of, spelled, updated_since

_KEY, _UNREAD = "gradwright.fingerprints", "gradwright.unread"
# Of the nodes that one line makes in one step, as in a loop over time, only the first few are fingerprinted.
_PER_LINE = 6
_NORMS = ("batch_norm", "instance_norm")
_TRAINING = ("training", "use_input_stats")


@dataclass(frozen=True)
class _Print:
    value: int
    version: int
    # An argument that a Function kept for backward and didn't read in forward.
    placeholder: bool = False


@dataclass(frozen=True)
class _FirstWrite:
    """A line's first write, outside a deep step, and the memory as it was."""

    write: Write
    sequence: int
    size: int
    value: int


def _is_raced(tensor: torch.Tensor) -> bool:
    """Whether it is a weight in shared memory, which other processes update at any time, as in Hogwild."""
    return tensor.requires_grad and tensor.is_cpu and tensor.is_shared()


def _kept(node: Node) -> dict[str, torch.Tensor]:
    """What backward will read, by name."""
    function = private.function_class(node)
    if function is not None and function.__module__.startswith("torch."):
        return {}
    saved = private.saved_by(node)
    # In training, a norm layer saves its running statistics and never reads them.
    if saved and private.saved_setting(node, "training") and "norm" in operation(node):
        saved = [item for item in saved if not item.name.startswith("running_")]
    found = {f"{item.name} {index}": item.tensor for index, item in enumerate(saved)}
    if function is not None:
        reads = getattr(getattr(backward_of(function), "__code__", None), "co_names", ())
        attributes = ((name, tensor) for name, tensor in kept_tensors(node) if name.count(".") == 1)
        found.update((name, tensor) for name, tensor in attributes if name[4:].partition("[")[0] in reads)
    return {name: tensor for name, tensor in found.items() if values.is_readable(tensor) and not _is_raced(tensor)}


class SilentWrites:
    def __init__(self, run: Run, lines: LineWatch) -> None:
        self._run, self._lines = run, lines
        self._counts: collections.Counter[int] = collections.Counter()
        self._read: set[int] = set()
        self._first_writes: list[_FirstWrite] = []

    def step_ended(self) -> None:
        self._counts.clear()
        self._read.clear()
        self._first_writes.clear()

    def node_made(self, node: Node) -> None:
        self._counts[id(stamp_of(node))] += 1
        if self._counts[id(stamp_of(node))] > _PER_LINE and not self._run.schedule.forced:
            return
        # Of a Function, only a call whose forward we saw tells a placeholder from a value.
        if private.function_class(node) is None or _KEY in node.metadata:
            self._remember(node, node.metadata.pop(_UNREAD, ()))

    def _remember(self, node: Node, unread: Collection[int]) -> None:
        prints = node.metadata.setdefault(_KEY, {})
        for name, tensor in _kept(node).items():
            if name not in prints:
                prints[name] = _Print(values.fingerprint(tensor), version(tensor), tensor.data_ptr() in unread)
                self._run.schedule.spend(20 + tensor.numel() / 3000)
                storage = tensor.untyped_storage()
                if tensor.is_cpu and not storage.resizable() and not storage.is_shared():
                    self._lines.add(tensor)

    def function_ran(self, call: ForwardCall) -> None:
        """What it keeps on ctx can change before the next operation shows us its node."""
        if call.ctx.next_functions:
            given = {t.data_ptr() for _, t in call.named_inputs() if values.is_readable(t) and not t.requires_grad}
            unread = call.ctx.metadata[_UNREAD] = given - self._read
            self._remember(call.ctx, unread)
        self._read.clear()

    def operation_ran(self, op: Operation) -> None:
        """Logs the writes that torch doesn't count."""
        if inside_forward():
            self._read.update(tensor.data_ptr() for tensor in op.inputs if values.is_readable(tensor))
        written = []
        if op.name in _NORMS and any(flag is True for flag in (*op.args[5:6], *map(op.kwargs.get, _TRAINING))):
            written = [t for t in op.inputs[1:] if t.dim() == 1 and not isinstance(t, torch.nn.Parameter)]
        elif op.spelling == "set_data":
            written = op.inputs[:1]
        elif op.name in ("numpy", "array") and op.inputs and values.is_readable(op.inputs[0]):
            self._lines.add(op.inputs[0])
        site = self._run.user.innermost(op.frame) if written else None
        for tensor in filter(values.is_readable, written) if site else ():
            assert site is not None
            self._run.writes.add(Write(tensor.data_ptr(), None, site, op.name))

    def first_write(self, tensor: torch.Tensor, write: Write) -> None:
        """A line that first runs late, such as logging in every hundredth step, is met by no deep step."""
        run = self._run
        if run.deep:
            write.site.writes = sys.maxsize
        elif run.stamps.forward_start is not None and len(self._first_writes) < 16:
            with run.guarded():
                if values.is_readable(tensor) and tensor.is_contiguous():
                    size, value = tensor.numel() * tensor.element_size(), values.fingerprint(tensor)
                    self._first_writes.append(_FirstWrite(write, next_node_number(), size, value))

    def arm(self, backward: Backward) -> None:
        """Compare as each node runs: some never do, and sharding restores a layer's weights only then."""
        if self._run.deep:
            for node in backward.graph.operations:
                if prints := node.metadata.pop(_KEY, None):
                    self._compare_at(node, prints, backward)
                    # What a Function's own backward overwrites is for its rules to judge.
                    if backward.record.retains and private.function_class(node) is None:
                        node.metadata[_KEY] = prints
        elif self._first_writes:
            for node in backward.graph.operations:
                self._compare_first_writes(node, backward)

    def _compare_first_writes(self, node: Node, backward: Backward) -> None:
        for name, tensor in _kept(node).items():
            for first in self._first_writes:
                same = tensor.data_ptr() == first.write.address and tensor.numel() * tensor.element_size() == first.size
                if same and tensor.is_contiguous() and private.sequence_number(node) < first.sequence:
                    blank = first.value == 0 and private.function_class(node) is not None
                    self._compare_at(node, {name: _Print(first.value, version(tensor), blank)}, backward)

    def _compare_at(self, node: Node, prints: dict[str, _Print], backward: Backward) -> None:
        found: list[Finding] = []

        def before(grads: Any) -> None:
            with self._run.guarded():
                for name, tensor in _kept(node).items():
                    old = prints.get(name)
                    noticed = old is None or (old.version != version(tensor) and not name.startswith("ctx."))
                    if old and not noticed and old.value != values.fingerprint(tensor):
                        found.append(self._finding(node, name, tensor, old))

        def after(*grads: Any) -> None:
            # Only now is it certain that torch raises no error of its own.
            with self._run.guarded():
                for finding in found:
                    # Most steps aren't looked at, so a count of repeats would mislead.
                    self._run.ledger.add(finding, self._run.step, counted=False)

        backward.handles += [node.register_prehook(before), node.register_hook(after)]

    def _finding(self, node: Node, slot: str, tensor: torch.Tensor, old: _Print) -> Finding:
        run, function, saver = self._run, private.function_class(node), next(iter(made_at(node)), None)
        write = next(iter(run.writes.into(tensor)), None)
        name, _ = name_of(run, tensor, write and write.site, saver)
        on_ctx = slot.startswith("ctx.")
        stored = stored_at(function, slot) if on_ctx else None
        kept = f"{operation(node)} kept as {slot}" if on_ctx else f"{operation(node)} had saved for backward"
        saved_here = replace(stored, note="kept here") if stored else where(node, "saved here")
        if old.placeholder:
            message = f"{name}, which {kept}, is filled in between forward and backward"
            return contract_codes.PLACEHOLDER(message, write.site.at() if write else saved_here, help=ADVICE)
        cause, how, advice = self._writer(node, tensor, write)
        if on_ctx:
            advice = f"Keep a clone in {slot}, or use ctx.save_for_backward, which raises when this happens."
        message = (
            f"{how} changes {name}, which {kept}. PyTorch doesn't notice, so the gradient of step {run.step} is wrong"
        )
        return codes.SILENT_WRITE(message, cause or saved_here, related=places(None, cause and saved_here), help=advice)

    def _writer(self, node: Node, tensor: torch.Tensor, write: Write | None) -> tuple[Location | None, str, str]:
        run, saver = self._run, next(iter(made_at(node)), None)
        optimiser, _ = updated_since(run, node, tensor) or (None, None)
        if optimiser and optimiser.last:
            advice = "Call backward() before this step(), or compute the loss again after it."
            return place(optimiser.last.stack), f"the step of {optimiser.title}", advice
        variable = name_of(run, tensor, saver)[1]
        copy = rewrite.with_method(source.statement_at(saver), variable, "clone()") if variable else None
        if write is None:
            return None, "something after this line, outside PyTorch,", with_code("Let this line use a copy.", copy)
        if write.operation == "numpy":
            advice = "torch.from_numpy, torch.as_tensor and .numpy() share memory. Give the graph a copy."
            return write.site.at(), "a write through NumPy", with_code(advice, copy)
        if write.operation in _NORMS:
            advice = "Run the pass in training mode first, or call backward() on the pass in eval mode before it."
            return write.site.at(), "a norm layer in training mode", advice
        how = "assigning .data" if write.operation == "set_data" else spelled(write)
        statement = source.statement_at(write.site)
        # As a statement of its own, the write is what the line is for.
        edit = (
            rewrite.out_of_place(write.site)
            if statement and not isinstance(statement.node, ast.Expr | ast.AugAssign)
            else None
        )
        advice = ".data hides a write from autograd. Write after the backward, or make a new tensor."
        return write.site.at(), how, with_code(advice, edit)
