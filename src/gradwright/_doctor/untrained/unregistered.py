"""Why no optimizer has a tensor that gets gradients. Often that is on purpose, so each reason needs evidence."""

import ast
import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from ..._findings.finding import Finding
from ..._torch_private import autograd as private
from ..._torch_private.modules import module_parts
from .. import codes
from ..evidence import holders, rewrite, source
from ..evidence.graph import Graph, leaves, operation
from ..evidence.holders import Holder
from ..evidence.sites import Stack, place, places
from ..probes.stamps import made_at
from ..run import Run
from ..training import Optimiser
from ..wording import with_code

SUBJECT = "{subject}"
_FEW = 8
_ARITHMETIC = {
    "mul",
    "div",
    "add",
    "sub",
    "rsub",
    "neg",
    "exp",
    "pow",
    "softplus",
    "sigmoid",
    "abs",
    "select",
    "unbind",
}


def in_container(run: Run, attribute: Holder, birth: Stack, subject: str) -> Finding:
    """`attribute` is a list or dict of a module."""
    store = source.store_of(attribute, run.user.files, with_graph=False)
    value, edit = store and store.value, None
    if store is not None and isinstance(value, ast.List | ast.ListComp | ast.Dict | ast.DictComp):
        kind = "Parameter" if "Parameter(" in ast.unparse(value) else "Module"
        wrapper = f"torch.nn.{kind}{'List' if isinstance(value, ast.List | ast.ListComp) else 'Dict'}"
        edit = rewrite.replaced(store.statement, value, f"{wrapper}({ast.unparse(value)})")
    return codes.NOT_OPTIMISED(
        f"{subject}: parameters() doesn't look into `{store.name if store else attribute.base}`, a plain container",
        store.statement.at() if store else place(birth),
        help=with_code("Use nn.ModuleList, nn.ModuleDict or nn.ParameterList.", edit),
    )


class Unregistered:
    """The findings have SUBJECT where the names of the tensors belong."""

    def __init__(self, run: Run, found: list[tuple[Holder, Any]], graph: Graph) -> None:
        self._run, self._found, self._owners, self._graph = run, found, run.training.owners(), graph
        reached = {self._owners[id(leaf)] for leaf in leaves(graph.children) if id(leaf) in self._owners}
        # With several models in one run, the optimizer that this loss trains.
        self._optimiser = min(reached, key=lambda optimiser: optimiser.number, default=None)
        self._modules = [(h, m) for h, m in found if issubclass(type(m), torch.nn.Module) and "training" in vars(m)]
        self._homes = {id(p): (m, name) for _, m in self._modules for name, p in module_parts(m).parameters.items()}
        self._holders: dict[int, list[Holder]] = {}
        for holder, tensor in holders.tensors(found):
            self._holders.setdefault(id(tensor), []).append(holder)

    def module_of(self, leaf: torch.Tensor) -> torch.nn.Module | None:
        return self._homes[id(leaf)][0] if id(leaf) in self._homes else None

    def _derived(self, leaf: torch.Tensor) -> Finding | None:
        """`nn.Parameter(...).to(...)` is a plain tensor with the parameter hidden behind it."""
        for holder, node in holders.graphs(self._found):
            graph = Graph([node], 8)
            if holder.unregistered and [t for t in leaves(graph.children) if t is leaf] and len(graph.operations) <= 4:
                store = source.store_of(holder, self._run.user.files, made_at(node))
                return codes.NOT_OPTIMISED(
                    f"`{store.name if store else holder.path}` never trains: it is the result of an operation on a "
                    "Parameter, and so a plain tensor that the module doesn't register",
                    store.statement.at() if store else place(made_at(node)),
                    help=with_code("Make the Parameter last.", store and rewrite.parameter_last(store)),
                )
        return None

    def reason(self, leaf: torch.Tensor) -> Finding | None:
        run, held = self._run, self._holders.get(id(leaf), [])
        module, name = self._homes.get(id(leaf), (None, ""))
        birth = run.training.birth(module, name) if module is not None else None
        if not held:
            return self._derived(leaf)
        registered = module is not None and self._shares_model(leaf, self._owners)
        attribute = next((h.unregistered for h in held if h.unregistered), None)
        if attribute is not None and not registered and all(h.unregistered or h.scope for h in held):
            if any(h.keys or h.base != attribute.base for h in held if h.unregistered):
                hidden_on_purpose = module is not None and not module.training
                return (
                    None if hidden_on_purpose else in_container(run, attribute, birth.stack if birth else (), SUBJECT)
                )
            return self._plain_tensor(attribute)
        if module is None:
            return self._loose(leaf, held)
        if birth is None or not run.training.optimisers:
            return None
        # One that repeats another's parameters was probably copied from it.
        copies = [o for o in run.training.optimisers if self._repeats(o)]
        optimiser = copies[-1] if copies else self._optimiser or run.training.optimisers[0]
        late = [
            o
            for o in run.training.optimisers
            if o.number <= birth.optimisers and self._shares_model(leaf, map(id, o.parameters))
        ]
        if late:
            return codes.NOT_OPTIMISED(
                f"{SUBJECT}: this line ran after {late[0].title} was built, which has only the earlier parameters",
                place(birth.stack),
                related=places(None, late[0].made_at and replace(late[0].made_at, note="the optimizer was built here")),
                help="Make the layer in __init__, build the optimizer after it, or call add_param_group.",
            )
        built = optimiser.made_at
        if registered and run.step > 16 and built and "requires_grad" in built.text:
            return codes.NOT_OPTIMISED(
                f"{SUBJECT}: {optimiser.title} has only the parameters that required a gradient when it was built",
                built,
                help="After unfreezing, call add_param_group. Or give it all parameters: it skips frozen ones.",
            )
        is_fresh = birth.by_user and module.training and not run.training.was_loaded(module)
        untrained = is_fresh and (not registered or self._is_the_only_kind_left_out(leaf))
        return codes.NOT_OPTIMISED(
            f"{SUBJECT}: there is a gradient in each step, but no optimizer to apply it",
            optimiser.made_at,
            related=places(None, place(birth.stack, "made here")),
            help="Give an optimizer these parameters. If they should stay fixed, requires_grad_(False) saves time.",
            severity="" if untrained and self._trains_modules() else "note",
        )

    def _is_the_only_kind_left_out(self, leaf: torch.Tensor) -> bool:
        """Whether all the model's layers train, and only bare parameters don't. Then no part of it is held fixed."""
        in_layers = {key for key, (module, _) in self._homes.items() if type(module).__module__.startswith("torch.")}
        in_layers -= {key for key, (module, _) in self._homes.items() if "Parameter" in type(module).__name__}
        model = max((ids for ids in self._models if id(leaf) in ids), key=len)
        layers = model & in_layers
        return id(leaf) not in in_layers and bool(layers) and layers <= self._owners.keys()

    def _is_a_coefficient(self, leaf: torch.Tensor) -> bool:
        """Whether a plain tensor is a few numbers that scale or shift, and no input or starting state of a network."""
        node = next((n for n in self._graph.children if private.is_leaf_node(n) and n.variable is leaf), None)
        users = {operation(user) for user in self._graph.parents.get(node, ())}
        return leaf.dim() <= 1 and leaf.numel() <= _FEW and bool(users) and users <= _ARITHMETIC

    def _loose(self, leaf: torch.Tensor, held: list[Holder]) -> Finding | None:
        """For a parameter of no module: a variable, or an attribute of any other object."""
        run, optimiser = self._run, self._optimiser
        if optimiser is None or run.training.leaf(leaf).is_input:
            return None
        if not isinstance(leaf, torch.nn.Parameter) and not self._is_a_coefficient(leaf):
            return None
        names = {holder.name for holder in held}
        nodes = (node for statement in source.statements(run.user.files) for node in statement.expressions())
        # Its gradient may be what the script is after, or be applied by hand later.
        if any(isinstance(n, ast.Attribute) and n.attr == "grad" and source.last_name(n.value) in names for n in nodes):
            return None
        stores = (source.store_of(holder, run.user.files, with_graph=False) for holder in held)
        store = next((store for store in stores if store is not None and store.how == "assign"), None)
        if store is None or (store.statement.loop is not None and store.statement.loop in self._loops()):
            return None
        return codes.NOT_OPTIMISED(
            f"{SUBJECT}: there is a gradient in each step, but no optimizer to apply it",
            optimiser.made_at or store.statement.at(),
            related=places(None, store.statement.at("made here") if optimiser.made_at else None),
            help=f"Add it to the parameters of {optimiser.title}. If it should stay fixed, make it without a gradient.",
        )

    def _loops(self) -> list[ast.stmt | None]:
        """The innermost loop of each running function. What is made in one is new in each step."""
        return [statement.loop for statement in filter(None, map(source.statement_at, self._run.user.stack()))]

    def _repeats(self, optimiser: Optimiser) -> bool:
        own = list(map(id, optimiser.parameters))
        return any(
            o.number < optimiser.number and list(map(id, o.parameters)) == own for o in self._run.training.optimisers
        )

    def _trains_modules(self) -> bool:
        """Whether the optimizers train modules at all. If they train an input, the network is fixed on purpose."""
        return any(key in self._homes for key in self._owners)

    @functools.cached_property
    def _models(self) -> list[set[int]]:
        return [{id(parameter) for parameter in module.parameters()} for _, module in self._modules]

    def _shares_model(self, leaf: torch.Tensor, parameters: Iterable[int]) -> bool:
        """Whether `leaf` is part of a model that has one of these too."""
        theirs = set(parameters)
        return any(id(leaf) in ids and not ids.isdisjoint(theirs) for ids in self._models)

    def _plain_tensor(self, attribute: Holder) -> Finding | None:
        store = source.store_of(attribute, self._run.user.files, with_graph=False)
        function = store.statement.function if store else None
        if store is None or store.value is None or function is None or function.name != "__init__":
            return None
        edit = rewrite.replaced(store.statement, store.value, f"torch.nn.Parameter({ast.unparse(store.value)})")
        return codes.NOT_OPTIMISED(
            f"{SUBJECT}: it requires a gradient, but is no nn.Parameter, so parameters() leaves it out",
            store.statement.at(),
            help=with_code("Make it a Parameter, or a buffer with no gradient if it is a constant.", edit),
        )
