"""Builds a script module from a model's traces: a bare copy of its tree of modules, with generated methods."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from ..._capture.function import Captured
from ..._capture.model import CapturedModel
from ..._capture.signature import is_plain
from ..._capture.traces import Trace
from ..._findings.text import Lines
from ..._ir.graph import Kind, Value
from ..._ir.text import Names, block_text, identifier
from ..._objects.members import Path, attribute_of, has_mode, identity, modules_of, places_of, tensors_of
from ..._torch_private.modules import fill_module, module_parts
from ..loaded.layout import LAYOUT
from .blocks import BlockWriter
from .fused import define_fused
from .loaded import MOVES_BUFFERS
from .reset import Reset, access
from .source import MODULE, Inexpressible, Namespace, assuming, literal, tuple_of, union
from .variants import Variant, expression, parameter_type, type_of, write_variants

_Parameter = inspect.Parameter


def _dotted(path: Path) -> str:
    return ".".join(path) or "the model"


def _spelled(name: str) -> str:
    """TorchScript can't save a parameter whose name has letters outside ASCII."""
    return "".join(c if c.isascii() else f"u{ord(c):04x}" for c in name)


def _arguments(signature: inspect.Signature, trace: Trace) -> dict[str, Any]:
    """The trace's arguments by name, with `*args` and `**kwargs` spread out."""
    args, kwargs = trace.inputs
    found = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        kind = signature.parameters[name].kind
        if kind is _Parameter.VAR_POSITIONAL:
            found.update({f"{name}{index}": item for index, item in enumerate(value)})
        else:
            found.update(value if kind is _Parameter.VAR_KEYWORD else {name: value})
    return found


class _Builder:
    def __init__(
        self, model: Any, captured: CapturedModel, callees: Mapping[Captured, str], space: Namespace, fuses: bool
    ) -> None:
        self.model, self.captured, self.callees, self.space, self.fuses = model, captured, callees, space, fuses
        self.modules, self.places = dict(modules_of(model)), places_of(model)
        self.assumptions: list[str] = []
        # Tensors that the model reads from elsewhere, and packed weights, as attributes of the root.
        self.outside: dict[int, tuple[str, Any]] = {}
        # The plain attributes that the traces use.
        self.attributes: set[Path] = set(captured.states)
        moved = tensors_of(model, persistent=True).items()
        self.anchor = next(((path, tensor) for path, tensor in moved if tensor.is_floating_point()), None)

    def _is_non_persistent(self, path: Path) -> bool:
        return path[-1] in module_parts(self.modules[path[:-1]]).non_persistent

    def _store(self, out: Lines, names: Names, path: Path, value: str) -> None:
        if not path[-1].isidentifier():
            raise Inexpressible(f"the attribute {path[-1]!r} can't be assigned")
        # TorchScript makes two modules of one that is registered twice.
        for place in self.places[path[:-1]]:
            owner = names.fresh("owner")
            out.add(f"{owner} = {access(place)}", f"{owner}.{path[-1]} = {value}")

    def _follow(self, out: Lines, names: Names, name: str, source: Path, trace: Trace) -> None:
        """A stock loader's `.to()` doesn't reach a non-persistent buffer, so this repeats what it did to another one.

        Without any such tensor, only an input of another dtype shows that it may have been called.
        """
        pairs = zip(trace.block.params, trace.input_examples, strict=False)
        floats = [(names[param], e.dtype) for param, e in pairs if torch.is_tensor(e) and e.is_floating_point()]
        if self.anchor is not None:
            with out.nested(f"if not self.{MOVES_BUFFERS}:"):
                out.add(f"{name} = helpers.follow({name}, {access(self.anchor[0])}, {literal(self.anchor[1].dtype)})")
                self._store(out, names, source, name)
        elif floats and attribute_of(self.modules[source[:-1]], source[-1]).is_floating_point():
            given, dtype = floats[0]
            text = f"the input is {str(dtype).removeprefix('torch.')}, or gw.load opened the file, "
            text += "whose .to() moves non-persistent buffers"
            test = f"self.{MOVES_BUFFERS} or {given}.dtype == {literal(dtype)} or {given}.dtype == {name}.dtype"
            out.add(f"helpers.guard({test}, {assuming(text)})")
            self.assumptions.append(text)

    def _literal(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor | torch.ScriptObject):
            return literal(value)
        return f"self.{self.outside.setdefault(id(value), (f'_outside{len(self.outside)}', value))[0]}"

    def _read_member(self, out: Lines, names: Names, name: str, source: Path | torch.Tensor, trace: Trace) -> None:
        if isinstance(source, torch.Tensor):
            out.add(f"{name} = {self._literal(source)}")
            return
        self.attributes.add(source)
        out.add(f"{name} = {access(source)}")
        if source in self.captured.states and self.captured.states[source].optional:
            # Unless the trace is specific to its being set, the value is not read.
            out.add(f"{name} = {name} if {name} is not None else helpers.absent()")
        elif self._is_non_persistent(source):
            self._follow(out, names, name, source, trace)

    def _examples(self, trace: Trace) -> list[Any]:
        """For the parameters of the trace's block. Of a tensor, only `requires_grad` counts."""
        held = [m if type(m) is not tuple else attribute_of(self.modules[m[:-1]], m[-1]) for m in trace.members]
        pairs = zip(trace.block.params, [*trace.input_examples, *held], strict=True)
        return [
            torch.empty(0) if param.kind is Kind.TENSOR and not torch.is_tensor(each) else each for param, each in pairs
        ]

    def _body(self, out: Lines, names: Names, trace: Trace, returns: str, values: dict[int, str]) -> None:
        params = trace.block.params
        out.add(*(f"{names[params[index]]} = {text}" for index, text in values.items()))
        for param, source in zip(params[len(values) :], trace.members, strict=True):
            self._read_member(out, names, names[param], source, trace)
        callees = {use.captured.programs: self.callees[use.captured] for use in trace.uses.values()}
        writer = BlockWriter(out, names, lambda call: callees[call.programs])
        writer.literal = self._literal
        writer.refuse_autocast(params)
        results = [writer.arg(result) for result in trace.block.results]
        if fused := self.fuses and define_fused(
            trace.block, self._examples(trace), lambda call: callees[call.programs], self.space
        ):
            quick, own = names.fresh("quick"), [Value(result.kind) for result in trace.block.results]
            results = [names[value] for value in own]
            out.add(f"{quick} = {fused}({', '.join(names[param] for param in params)})")
            with out.nested(f"if {quick} is not None:"):
                out.add(f"{tuple_of(results)} = {quick}")
            with out.nested("else:"):
                writer.nodes(trace.block)
                writer.assign(own, trace.block.results)
        else:
            writer.nodes(trace.block)
        for path, template in trace.writes.items():
            self._store(out, names, path, expression(template, results, self.space))
        out.add(f"result = annotate({returns}, {expression(trace.outputs, results, self.space)})")

    def _parameters(
        self, signature: inspect.Signature, given: list[dict[str, Any]]
    ) -> tuple[list[str], dict[str, str]]:
        """The text of each parameter, and its type. Defaults are filled into `given`."""
        used = dict.fromkeys(name for arguments in given for name in arguments)
        spread = [name for name in used if name not in signature.parameters]
        declared: dict[str, str] = {}
        defaults: dict[str, str] = {}
        keyword_only: list[str] = []
        skipped = False
        for name, parameter in signature.parameters.items():
            default = parameter.default
            members = [name] if name in used or type(default) in (int, float, bool, str, type(None)) else []
            if parameter.kind is _Parameter.VAR_POSITIONAL:
                members = [extra for extra in spread if extra.removeprefix(name).isdigit()]
            elif parameter.kind is _Parameter.VAR_KEYWORD:
                members = [extra for extra in spread if extra not in declared]
            for member in members:
                if not member.isidentifier() or member in ("self", "result", *self.space.names):
                    raise Inexpressible(f"a parameter can't be called {member!r}")
                if any(member not in arguments for arguments in given) and not is_plain(default):
                    raise Inexpressible(f"only some examples pass `{member}`")
                templates = [arguments.setdefault(member, default) for arguments in given]
                declared[member] = parameter_type([*templates, *([None] if default is None else [])], self.space)
                if skipped:
                    keyword_only.append(member)
                elif default is None or (is_plain(default) and type_of(default, self.space) == declared[member]):
                    defaults[member] = f" = {literal(default)}"
                else:
                    # No parameter without a default may follow one that has it.
                    defaults = {}
            # Past a parameter that is left out, a position would mean something else than in eager.
            skipped |= not members or parameter.kind is _Parameter.VAR_POSITIONAL
        texts = {name: f"{_spelled(name)}: {kind}{defaults.get(name, '')}" for name, kind in declared.items()}
        last = [texts.pop(name) for name in keyword_only]
        return [*texts.values(), *(["*"] if last else []), *last], declared

    def method(self, name: str) -> Any:
        traces = [trace for trace in self.captured.traces if trace.example.method == name]
        signature = inspect.signature(getattr(self.model, name, self.model))
        given = [_arguments(signature, trace) for trace in traces]
        texts, declared = self._parameters(signature, given)
        returns = union(type_of(trace.outputs, self.space) for trace in traces)
        out, names, variants = Lines("    "), Names(map(_spelled, declared)), []
        for member in (member for member in declared if not member.isascii()):
            if any(member in trace.inputs[1] for trace in traces):
                raise Inexpressible(f"`{member}` is passed by a keyword with letters outside ASCII")
            self.assumptions.append(f"`{member}` is passed by position, or as `{_spelled(member)}`")
        for trace, arguments in zip(traces, given, strict=True):
            code = (
                block_text(trace.block),
                repr((trace.outputs, trace.writes)),
                [m if type(m) is tuple else id(m) for m in trace.members],
            )
            variants.append(
                Variant(code, trace.input_examples, functools.partial(self._body, out, names, trace, returns))
            )
            for member in declared:
                variants[-1].match(_spelled(member), f"`{member}`", arguments[member], declared[member])
        # A flag that changes nothing in any trace need not be tested.
        modal = len({repr(variant.code) for variant in variants}) > 1 or len({repr(t.training) for t in traces}) == 1
        modal |= self.captured.lacks_a_mode
        for trace, variant in zip(traces, variants, strict=True):
            for flag, words in ((True, "in training mode"), (False, "in evaluation mode")):
                paths = [p for path, on in trace.training.items() if on is flag and modal for p in self.places[path]]
                if paths:
                    test = " and ".join(f"{'' if flag else 'not '}{access(path)}.training" for path in paths)
                    others = f" and {len(paths) - 1} more are" if len(paths) > 1 else " is"
                    variant.conditions.append((test, f"{_dotted(paths[0])}{others} {words}"))
            for path, filled in trace.filled.items():
                words = f"{_dotted(path)} is {'set' if filled else 'as at the start'}"
                variant.conditions.append((f"{access(path)} is {'not ' if filled else ''}None", words))
        with out.nested(f"def {name}({', '.join(['self', *texts])}) -> {returns}:"):
            self.assumptions += write_variants(out, variants, "")
        return self.space.define(name, str(out))

    def mirror(self, path: Path, module: Any, methods: dict[str, Any], made: dict[int, Any]) -> torch.nn.Module:
        is_module = isinstance(module, torch.nn.Module)
        name = identifier(type(module).__name__ if is_module else getattr(module, "__name__", "model"))
        states = {key[-1]: state for key, state in self.captured.states.items() if key[:-1] == path}
        annotations = {key: torch.Tensor | None for key, state in states.items() if state.optional}
        copy = type(name, (torch.nn.Module,), {**methods, "__module__": MODULE, "__annotations__": annotations})()
        if not is_module:
            return copy  # type: ignore[no-any-return]
        made[identity(module)] = copy
        parts = module_parts(module)
        copy.training = module.training if has_mode(module) else True
        children = {
            key: made[identity(child)] if identity(child) in made else self.mirror((*path, key), child, {}, made)
            for key, child in parts.children.items()
            if child is not None
        }
        parameters = {key: tensor for key, tensor in parts.parameters.items() if tensor is not None}
        buffers = {key: t for key, t in parts.buffers.items() if t is not None and key not in parts.non_persistent}
        fill_module(copy, parameters, buffers, children)
        for key in sorted(a[-1] for a in self.attributes if a[:-1] == path and a[-1] not in {**parameters, **buffers}):
            value, state = attribute_of(module, key), states.get(key)
            if isinstance(value, torch.Tensor):
                value = value if value.is_leaf else value.detach()
            elif state is not None:
                value = None if state.optional else float(value) if state.kind is Kind.FLOAT else value
            vars(copy)[key] = value
        return copy  # type: ignore[no-any-return]


def trace_model(
    model: Any, captured: CapturedModel, callees: Mapping[Captured, str], reset: Reset, space: Namespace, *, fuses: bool
) -> tuple[torch.jit.ScriptModule, list[str]]:
    """The module, and what its methods assume about their arguments and its modes."""
    builder = _Builder(model, captured, callees, space, fuses)
    names = dict.fromkeys(trace.example.method for trace in captured.traces)
    methods = {name: builder.method(name) for name in names}
    methods = {name: method if name == "forward" else torch.jit.export(method) for name, method in methods.items()}
    root = builder.mirror((), model, methods | reset.methods, {})
    vars(root).update(builder.outside.values(), **reset.attributes)
    vars(root).update({LAYOUT: reset.layout.as_text(), MOVES_BUFFERS: False})
    return torch.jit.script(root), builder.assumptions
