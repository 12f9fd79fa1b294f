"""Exceptions from outside backward that end a run, and that we can say more about."""

import ast
import inspect
import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..._contract import codes as contract_codes
from ..._contract import misuse
from ..._contract.legacy import legacy
from ..._contract.source import code_of
from ..._findings.errors import GradwrightError, summary
from ..._findings.finding import Finding, Location, defined_at
from ..._objects.functions import backward_of
from ..._torch_private import autograd as private
from .. import codes
from ..evidence import holders, rewrite, source
from ..evidence.graph import operation
from ..evidence.sites import Site, places, raised_in
from ..probes.stamps import where
from ..run import Run
from ..untrained.cuts import Cuts, turned_off
from ..untrained.unregistered import in_container
from ..wording import with_code
from .functions import users_functions

_SHIP = 'Save it with gw.ship(model, inputs, "model.pt"), or use gw.script in place of torch.jit.script. '
_SHIP += "Both keep the custom gradient."


def _class_at(cls: type) -> Location | None:
    methods = (getattr(getattr(member, "__func__", member), "__code__", None) for member in vars(cls).values())
    code = next(filter(None, methods), None)
    named = source.statements([code.co_filename]) if code else ()
    found = [
        s
        for s in named
        if getattr(s.node, "name", None) == cls.__name__ and code and s.node.lineno <= code.co_firstlineno
    ]
    return found[-1].at() if found else None


class Crash:
    def __init__(self, run: Run, cuts: Cuts, error: BaseException) -> None:
        self._run, self._cuts, self._error, self._text = run, cuts, error, str(error)
        self._raised = raised_in(error)
        self.frames = [frame for frame, _ in self._raised]
        self._users = [(frame, site) for frame, site in self._raised if run.user.owns(frame)]
        self._site: Site | None = self._users[0][1] if self._users else None
        self._here = self._site.at() if self._site else None

    def diagnose(self) -> Finding | None:
        rules: dict[str, Callable[[], Finding | None]] = {
            "Legacy autograd function": self._legacy,
            "does not require grad and does not have a grad_fn": self._no_graph,
            "differentiated Tensors does not require grad": self._input_without_graph,
            "does not require grad$": self._no_graph,
            "appears to not have been used in the graph": self._unused,
            "leaf Variable that requires grad is being used in an in-place": self._leaf_written,
            "is a view and .* modified inplace": self._view_written,
            "can't optimize a non-leaf Tensor": self._not_leaf,
            "optimizer got an empty parameter list": self._no_parameters,
            "NoneType": self._no_grad_attribute,
        }
        rule = next((rule for pattern, rule in rules.items() if re.search(pattern, self._text)), None)
        # PyTorch has the same words for a pass that a Function's backward runs itself.
        nested = self._in_function() if self._in_backward() else None
        return nested or (rule() if rule else None) or self._in_function() or self._not_scriptable()

    def _library_locals(self) -> list[Any]:
        frames = list(itertools.takewhile(lambda frame: not self._run.user.owns(frame), self.frames))
        return [value for _, value in holders.search(self._run.user, holders.locals_of(frames))]

    def _look(self) -> list[tuple[holders.Holder, Any]]:
        return self._run.look([frame for frame, _ in self._users])

    def _legacy(self) -> Finding | None:
        function = next((type(v) for v in self._library_locals() if issubclass(type(v), torch.autograd.Function)), None)
        if function is None:
            return None
        finding = legacy(function) or contract_codes.LEGACY(
            f"{function.__name__} is called as an object, which PyTorch no longer allows",
            self._here,
            help=f"Call {function.__name__}.apply(x), not {function.__name__}()(x).",
        )
        called = self._here and replace(self._here, note="called as an object here")
        return replace(finding, related=places(finding.cause, called if finding.cause != self._here else None))

    def _in_backward(self) -> list[Any]:
        """The Functions whose backward the exception came through."""
        running = {frame.f_code for frame in self.frames}
        return [function for function in users_functions() if code_of(backward_of(function)) in running]

    def _in_function(self) -> Finding | None:
        """Torch's frames say which Function it was. For some errors there is none, and the text must do."""
        values = self._library_locals()
        named = [private.function_class(value) or value for value in values]
        in_backward = self._in_backward()
        suspects = [f for f in users_functions() if any(f is value for value in named) or f in in_backward]
        suspects = suspects or [f for f in users_functions() if defined_at(f.forward).file in self._run.user.files]
        finding = next(filter(None, (misuse.judge(function, self._error) for function in reversed(suspects))), None)
        if finding is None and in_backward and not isinstance(self._error, GradwrightError):
            message = f"{in_backward[-1].__name__}.backward fails in step {self._run.step} with {summary(self._error)}"
            return contract_codes.RAISES(message, self._here, help="gw.check runs a Function alone, on one example.")
        return finding

    def _not_scriptable(self) -> Finding | None:
        exported = re.search(r"Could not export Python function call '(\w+)'", self._text)
        in_jit = any(str(frame.f_globals.get("__name__")).startswith("torch.jit") for frame in self.frames)
        if not (exported or in_jit):
            return None
        saved = self._here and replace(self._here, note="TorchScript fails here")
        objects = {value if inspect.isclass(value) else type(value) for value in self._library_locals()}
        for function in users_functions():
            name = function.__name__
            if issubclass(function, torch.nn.Module) and function in objects:
                message = f"{name} is both a Function and a Module, which TorchScript can't take"
                return codes.NOT_SCRIPTABLE(message, _class_at(function), related=places(None, saved), help=_SHIP)
            if re.search(rf"\b{re.escape(name)}\b", self._text):
                lines = [
                    Location(file, int(line)) for file, line in re.findall(r'File "(.+?)", line (\d+)', self._text)
                ]
                lines += [Location(file, int(line)) for file, line in re.findall(r"(?m)^(.+?)\((\d+)\): ", self._text)]
                used = next((line for line in lines if line.file in self._run.user.files), None)
                message = f"TorchScript can't save {name}, since it is a Python Function"
                return codes.NOT_SCRIPTABLE(
                    message, used or _class_at(function), related=places(None, saved), help=_SHIP
                )
        return None

    def _no_graph(self) -> Finding | None:
        run, tensors = self._run, [value for value in self._library_locals() if type(value) is torch.Tensor]
        cut = next(
            (cut for tensor in tensors if not tensor.requires_grad for cut in self._cuts.through(tensor)[-1:]), None
        )
        subject = f"the loss of step {run.step} has no graph"
        if cut is not None:
            return replace(cut.finding(subject), severity="error")
        switch = turned_off(run.user.files) if run.gradients_were_off else None
        if switch is not None:
            advice = "Use it in a `with` block, so that it ends."
            return codes.CUT(
                f"{subject}: gradients were turned off and never on again", switch, help=advice, severity="error"
            )
        if run.deep and (cut := self._cuts.guilty()):
            return replace(cut.finding(subject), severity="error")
        parameters = [t for _, t in holders.tensors(self._look()) if isinstance(t, torch.nn.Parameter)]
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            frozen = source.find(
                run.user.files,
                lambda s: (
                    re.search(r"requires_grad(_\(| = )False", ast.unparse(s.node)) and not hasattr(s.node, "body")
                ),
            )
            return codes.CUT(
                f"{subject}: every parameter is frozen",
                frozen.at() if frozen else self._here,
                help="Leave requires_grad on for the part that should train.",
                severity="error",
            )
        advice = "Give the tensor that you differentiate by requires_grad before the forward pass."
        advice += "" if run.deep else f" If one has it, {run.rerun(run.step)} to find where the graph is cut."
        return codes.CUT(
            f"{subject}: nothing that it comes from requires a gradient", self._here, help=advice, severity="error"
        )

    def _input_without_graph(self) -> Finding | None:
        if not any(type(value) is torch.Tensor and value.requires_grad for value in self._library_locals()):
            return self._no_graph()
        return codes.CUT(
            "autograd.grad is asked to differentiate by a tensor that requires no gradient",
            self._here,
            help="Call .requires_grad_() on it before the forward pass, or leave it out, as for a frozen parameter.",
            severity="error",
        )

    def _unused(self) -> Finding | None:
        cut = self._cuts.guilty() if self._run.deep else None
        subject = "an input of autograd.grad isn't part of the output's graph"
        return cut and replace(cut.finding(subject), severity="error")

    def _leaf_written(self) -> Finding:
        return codes.FORBIDDEN_WRITE(
            "this line overwrites a leaf that requires a gradient, while gradients are on",
            self._here,
            help="If it is an update or a first value, put it under `with torch.no_grad():`. If the tensor only "
            "collects results, make it without requires_grad=True.",
        )

    def _view_written(self) -> Finding:
        advice = (
            "It comes from split, chunk, unbind or a Function that returns its input. Clone it, or make a new tensor."
        )
        message = "a view is overwritten, of a kind that autograd can't follow"
        return codes.FORBIDDEN_WRITE(message, self._here, help=with_code(advice, rewrite.out_of_place(self._site)))

    def _not_leaf(self) -> Finding | None:
        tensors = [v for v in self._library_locals() if type(v) is torch.Tensor and private.node_of(v) is not None]
        return self._derived(tensors[0], "the optimizer is given") if tensors else None

    def _derived(self, tensor: torch.Tensor, what: str) -> Finding:
        node = private.node_of(tensor)
        return codes.NOT_OPTIMISED(
            f"{what} the result of {operation(node)}, and only a leaf gets a .grad",
            where(node) or self._here,
            related=places(None, self._here and replace(self._here, note="it fails here")),
            help="Compute the first value, and then call .requires_grad_() or nn.Parameter on it. "
            "Update it in place, under torch.no_grad().",
            severity="error",
        )

    def _no_parameters(self) -> Finding | None:
        hidden = (h.unregistered for h, t in holders.tensors(self._look()) if isinstance(t, torch.nn.Parameter))
        attribute = next(filter(None, hidden), None)
        return attribute and replace(
            in_container(self._run, attribute, (), "the optimizer gets nothing"), severity="error"
        )

    def _no_grad_attribute(self) -> Finding | None:
        """Arithmetic on a `.grad` that is None."""
        statement = source.statement_at(self._site)
        nodes = statement.expressions() if statement else ()
        names = {source.last_name(n.value) for n in nodes if isinstance(n, ast.Attribute) and n.attr == "grad"}
        for holder, tensor in holders.tensors(self._look()) if names else ():
            if holder.name in names and private.node_of(tensor) is not None:
                return self._derived(tensor, f"`{holder.path}` is")
            if holder.name in names and tensor.grad is None and (cut := self._cuts.guilty(tensor)):
                return replace(cut.finding(f"`{holder.path}` has no .grad"), severity="error")
        return None
