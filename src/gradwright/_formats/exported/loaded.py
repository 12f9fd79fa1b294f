"""The module that `gw.load` makes of an exported program.

Its graph reads the tensors in the tree of modules, and runs none of their code. So each call first checks that the tree
is still one for which that gives eager's result.
"""

import copy
import warnings
from dataclasses import replace
from typing import Any

import torch

from ..._findings import codes
from ..._findings.errors import Unsupported
from ..._torch_private import modules as private
from ..archive import RECORDS
from ..loaded.guards import (
    PLACE,
    Guarded,
    Place,
    absent_method,
    at,
    broken,
    check_global_hooks,
    check_shared,
    is_same_value,
    named,
)
from ..loaded.layout import ATTRIBUTE, BUFFER, NON_PERSISTENT, NUMBER, PARAMETER, Layout, ModuleLayout
from ..loaded.records import with_records

aten = torch.ops.aten
_NUMBER_TYPES = {torch.bool: (bool,), torch.int64: (int,), torch.float64: (int, float)}


class _Exported(Guarded):
    def __setattr__(self, name: str, value: Any) -> None:
        if (place := vars(self).get(PLACE)) is not None:
            if name == "training":
                _check_mode(place, value)
            # The graph keeps a number in a tensor.
            held = vars(self).get(name) if place.layout.tensors.get(name) == NUMBER else None
            if isinstance(held, torch.Tensor) and type(value) in _NUMBER_TYPES.get(held.dtype, ()):
                value = held.new_tensor(value)
        super().__setattr__(name, value)


def _check_mode(place: Place, training: Any) -> None:
    if not place.layout.name:
        raise broken(f"{named(place.path)} stays in the mode that it was shipped in")
    place.check_mode(training)


class Part(_Exported):
    """A submodule: its tensors, without its code."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return absent_method(vars(self)[PLACE].path)()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is copied as any module is."""
        return object.__reduce_ex__(self, protocol)

    def _get_name(self) -> str:
        return str(vars(self)[PLACE].layout.name or "Module")


class Source:
    """What a loaded module was made from. Copies of the module share it."""

    def __init__(self, program: torch.export.ExportedProgram, stock: torch.fx.GraphModule) -> None:
        self.program = program
        # What PyTorch's own module has, besides the model's members.
        self.hooks = private.call_hooks(stock)
        self.internals = vars(stock).keys() - private.BARE_ATTRIBUTES
        self.helpers = {name for name, child in stock.named_children() if type(child) is not torch.nn.Module}
        # The names in each module. The graph has tensors of its own among them.
        self.members = {
            tuple(path.split(".") if path else ()): {name for table in private.tables(module) for name in table}
            for path, module in stock.named_modules()
        }
        # The shape and dtype of each tensor that the graph reads, by its module and name.
        self.needs: dict[tuple[str, ...], dict[str, tuple[torch.Size, torch.dtype]]] = {}
        for node in stock.graph.find_nodes(op="get_attr"):
            *path, name = str(node.target).split(".")
            if node.users and isinstance(tensor := at(stock, (*path, name)), torch.Tensor):
                self.needs.setdefault(tuple(path), {})[name] = tensor.shape, tensor.dtype

    def __deepcopy__(self, memo: Any) -> "Source":
        return self


class LoadedProgram(_Exported, torch.fx.GraphModule):
    _gradwright_source: Source

    def train(self, mode: bool = True) -> Any:
        raise NotImplementedError("a .pt2 file has one mode, so train() and eval() can't be called on it")

    def check_unchanged(self, *, calling: bool = True) -> None:
        place = vars(self)[PLACE]
        _check_module(self, place, self._gradwright_source)
        check_shared(self, place.whole, differentiated=calling and torch.is_grad_enabled())
        if calling and place.children:
            check_global_hooks()

    def with_records(self, output: Any) -> Any:
        return with_records(output, vars(self)[PLACE].whole.records)

    def assign_state(self, target: str, tensor: torch.Tensor) -> None:
        *path, name = target.split(".")
        setattr(at(self, path), name, tensor.clone())

    def _like(self) -> Any:
        with warnings.catch_warnings():
            # Torch warns about its own classes in the graph.
            warnings.simplefilter("ignore")
            made = private.graph_module_like(self, LoadedProgram, copy.deepcopy(self.graph))
        if self in RECORDS:
            RECORDS[made] = RECORDS[self]
        return made

    def __copy__(self) -> Any:
        return self._like()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        made = memo[id(self)] = self._like()
        source = self._gradwright_source
        memo.update({id(helper): helper for helper in (getattr(self, name) for name in source.helpers)})
        # A model that has run with gradients holds state with a history, which a copy can't share.
        for path, layout in vars(self)[PLACE].layout.walk():
            for tensor in (at(self, (*path, name)) for name in layout.tensors):
                if isinstance(tensor, torch.Tensor) and not tensor.is_leaf:
                    memo.setdefault(id(tensor), tensor.detach().clone())
        own = {name: value for name, value in vars(self).items() if name not in source.internals}
        vars(made).update(copy.deepcopy(own, memo))
        return made


def _is_equivalent(module: Any, place: Place) -> bool:
    """Whether `module`, which isn't the one that was loaded, has the code and the settings of the original."""
    layout = place.layout
    if isinstance(module, Part):
        other = vars(module)[PLACE].layout
        is_alike = other.stock and other.name == layout.name
    else:
        is_alike = type(module) is getattr(torch.nn, layout.name, None) and "forward" not in vars(module)
    if not (layout.stock and is_alike):
        return False
    place.check_mode(module.training)
    return all(is_same_value(getattr(module, name, ...), value) for name, value in layout.values.items())


def _check_module(module: Any, place: Place, source: Source) -> None:
    parameters, buffers, children = private.tables(module)
    layout, path = place.layout, place.path
    if path and private.call_hooks(module):
        advice = "Register it on the whole model, or on the original's submodule before you ship."
        raise broken(f"{named(path)} has no hook: the file never calls a submodule", advice)
    for name, (shape, dtype) in source.needs.get(path, {}).items():
        tensor = parameters[name] if name in parameters else buffers.get(name, vars(module).get(name))
        if not isinstance(tensor, torch.Tensor) and isinstance(getattr(type(module), name, None), property):
            # It is parametrised, and each read may have an effect.
            continue
        if not isinstance(tensor, torch.Tensor) or tensor.shape != shape or tensor.dtype is not dtype:
            raise broken(f"{named((*path, name))} is {str(dtype).removeprefix('torch.')}{list(shape)}")
    for table in (parameters, buffers, children):
        for name, member in table.items():
            is_known = name in layout.tensors or name in layout.children or name in source.members.get(path, ())
            if not is_known and member is not None and (layout.listed or name in place.fixed):
                raise broken(f"{named(path)} has no member `{name}`")
    if layout.listed and [name for name in children if name in place.children] != list(place.children):
        raise broken(f"{named(path)} has the layers {', '.join(place.children)}, in that order")
    for name, inner in place.children.items():
        child = children.get(name)
        if child is None or (vars(child).get(PLACE) is not inner and not _is_equivalent(child, inner)):
            raise broken(f"{named(inner.path)} is the layer that was shipped")
        _check_module(child, inner, source)


def _layout_from(module: torch.nn.Module, skipped: set[str]) -> ModuleLayout:
    """For a file without a layout. Its modules have no name."""
    parameters, buffers, children = private.tables(module)
    tensors = dict.fromkeys(parameters, PARAMETER)
    tensors |= {name: NON_PERSISTENT if name in private.non_persistent(module) else BUFFER for name in buffers}
    inner = {name: _layout_from(child, set()) for name, child in children.items() if name not in skipped}
    is_container = any(name.isdigit() for name in (*parameters, *children))
    return ModuleLayout("", tensors=tensors, listed=is_container, children=inner)


def _arrange(module: torch.nn.Module, layout: ModuleLayout) -> None:
    """Gives the tree the original's modules, in their order, and each tensor its kind."""
    parameters, buffers, children = private.tables(module)
    vars(module)["training"] = layout.training
    for name, kind in layout.tensors.items():
        table = parameters if name in parameters else buffers if name in buffers else vars(module)
        if isinstance(table.get(name), torch.Tensor):
            home = parameters if kind == PARAMETER else vars(module) if kind in (ATTRIBUTE, NUMBER) else buffers
            home[name] = table.pop(name)
    for name, inner in layout.children.items():
        children[name] = children.pop(name, None) or torch.nn.Module()
        _arrange(children[name], inner)


def _share(root: torch.nn.Module, layout: Layout) -> None:
    for first, *others in layout.twins:
        for *path, name in others:
            private.tables(at(root, path))[2][name] = at(root, first)
    for first, *others in layout.ties:
        for *path, name in others if at(root, first) is not None else ():
            parameters, buffers, _ = private.tables(owner := at(root, path))
            table = parameters if name in parameters else buffers if name in buffers else vars(owner)
            table[name] = at(root, first)


def _settle(module: Any, layout: ModuleLayout, path: tuple[str, ...], unsure: bool) -> Place:
    if PLACE in vars(module):
        # It is registered twice.
        place: Place = vars(module)[PLACE]
        return place
    parameters, buffers, children = private.tables(module)
    held = {name for name in layout.tensors if isinstance(getattr(module, name, None), torch.Tensor)}
    place = Place(path, layout, frozenset(layout.fixed) - held, unsure)
    place.children = {
        name: _settle(children[name], inner, (*path, name), unsure) for name, inner in layout.children.items()
    }
    if path:
        module.__class__ = Part
    module.settle(place, {*parameters, *buffers, *children})
    return place


def _target_of(node: torch.fx.Node) -> Any:
    """The attribute that a copy writes to, if any."""
    target: Any = node.args[0]
    while target.target in (aten.view.dtype, aten.copy_.default):
        target = target.args[0]
    return target.target if target.op == "get_attr" else None


def _call(function: Any, *args: Any) -> None:
    """A graph has no node for calling an attribute that isn't a module."""
    function(*args)


def _assign_anew(graph: torch.fx.Graph, targets: set[str]) -> None:
    """A stock graph can only copy the new state into the old tensor, which the caller may still hold."""
    last = {_target_of(node): node for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    for target, node in last.items():
        if target in targets:
            with graph.inserting_before(node):
                assign = graph.create_node("get_attr", "assign_state")
                graph.call_function(_call, (assign, target, node.args[1]))
            node.replace_all_uses_with(node.args[1])
            graph.erase_node(node)


def _checked_first(body: list[str]) -> list[str]:
    return ["self.check_unchanged()\n", *body]


def _returning_records(body: list[str]) -> list[str]:
    """The checks, and the last statement with names for its results."""
    last = max(index for index, line in enumerate(body) if line.startswith("return "))
    return _checked_first([*body[:last], f"return self.with_records({body[last].removeprefix('return ').strip()})\n"])


def guarded(
    program: torch.export.ExportedProgram, stock: torch.fx.GraphModule, layout: Layout, unsure: bool
) -> LoadedProgram:
    """`stock` is the program's own module, and is used up. `layout` has only ties if the file has none of its own."""
    source = Source(program, stock)
    if not layout.root.name:
        layout = replace(layout, root=_layout_from(stock, source.helpers))
    graph = stock.graph
    _assign_anew(graph, {".".join((*path, name)) for path, module in layout.root.walk() for name in module.assigned})
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    graph.on_generate_code(lambda _: _returning_records if layout.records else _checked_first)
    module: LoadedProgram = private.graph_module_like(stock, LoadedProgram, graph)
    del vars(module)["train"], vars(module)["eval"]
    source.internals -= {name for name, value in vars(module).items() if isinstance(value, torch.Tensor)}
    vars(module)["_gradwright_source"] = source
    _arrange(module, layout.root)
    children = private.tables(module)[2]
    children.update({name: children.pop(name) for name in sorted(source.helpers)})
    _share(module, layout)
    _settle(module, layout.root, (), unsure).whole = layout
    return module


def program_of(module: LoadedProgram) -> torch.export.ExportedProgram:
    """The module's program, with the tensors that the module has now. Raises if a file would compute something else."""
    module.check_unchanged(calling=False)
    source = module._gradwright_source
    program = source.program
    if private.call_hooks(module) != source.hooks or "forward" in vars(module):
        message = "a file can't hold the hook, or the `forward`, that was put on the loaded model"
        raise Unsupported(codes.USAGE(message, help="Remove it while you save."))
    known = {*program.state_dict, *program.constants}
    for path, layout in vars(module)[PLACE].layout.walk():
        known.update(".".join((*path, name)) for name in layout.tensors)
    for name, _ in (*module.named_parameters(), *module.named_buffers()):
        if name not in known:
            message = f"a .pt2 file keeps the tensors that it was shipped with, and `{name}` has been added"
            raise Unsupported(codes.USAGE(message, help="Remove it, or keep the state_dict() instead."))
    for table in (program.state_dict, program.constants):
        for name, old in table.items():
            if isinstance(old, torch.Tensor):
                table[name] = _as_stored(name, at(module, name.split(".")), old)
    return program


def _as_stored(name: str, tensor: Any, old: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        message = f"a .pt2 file keeps the tensors that it was shipped with, and `{name}` has been removed"
        raise Unsupported(codes.USAGE(message, help="Put it back, or keep the state_dict() instead."))
    if isinstance(old, torch.nn.Parameter):
        return tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Parameter(tensor.detach(), False)
    return tensor if tensor.is_leaf and not isinstance(tensor, torch.nn.Parameter) else tensor.detach()
