"""The optimizers and parameters of a run, and where each came from. It keeps none of them alive."""

import collections
import contextlib
import functools
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook as on_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_parameter
from torch.utils.weak import WeakIdKeyDictionary

from .._findings.finding import Location
from .._torch_private.functions import never_compile, next_node_number
from .._torch_private.modules import module_parts
from .._torch_private.training import gathered_twin, is_sharded
from .evidence import holders, source, values
from .evidence.holders import Holder
from .evidence.sites import Stack, UserCode, all_frames, place
from .history import layers, natural_order
from .probes.patching import Noticed, patched


@dataclass(frozen=True)
class Update:
    """One call of an optimizer's `step`."""

    # Counts the updates of all optimizers.
    number: int
    sequence: int
    stack: Stack
    step: int


@dataclass(eq=False)
class Optimiser:
    reference: "weakref.ref[torch.optim.Optimizer]"
    kind: str
    number: int
    made_at: Location | None
    made_in_step: int
    name: str = ""
    updates: int = 0
    # The latest updates in a row that found no gradient at all.
    empty_updates: int = 0
    last: Update | None = None
    previous: Update | None = None
    # The norm of all its parameters when they first had a gradient, and the largest sampled since.
    first_norm: float | None = None
    peak_norm: float = 0.0

    @property
    def groups(self) -> list[dict[str, Any]]:
        optimizer = self.reference()
        return [] if optimizer is None else list(vars(optimizer).get("param_groups", ()))

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.groups for parameter in group["params"]]

    @property
    def title(self) -> str:
        return f"`{self.name}`" if self.name else f"the {self.kind} optimizer"

    @property
    def rate(self) -> float | None:
        rates = [float(group["lr"]) for group in self.groups if isinstance(group.get("lr"), int | float | torch.Tensor)]
        return max(rates, default=None)

    def norm(self) -> float:
        """Of its finite parameters."""
        parts = [part for part in map(values.dense_part, self.parameters) if part is not None]
        return math.hypot(*filter(math.isfinite, values.norms(parts)))


@dataclass(frozen=True)
class Birth:
    stack: Stack
    step: int
    # How many optimizers there were by then.
    optimisers: int
    # False if a library made it, which may have loaded trained weights into it.
    by_user: bool


@dataclass
class _ModuleFacts:
    births: dict[str, Birth] = field(default_factory=dict)
    loaded: bool = False


@dataclass(eq=False)
class Leaf:
    """A tensor that gradients flow into."""

    reference: "weakref.ref[torch.Tensor]"
    name: str = ""
    layer: str = ""
    # Whether it has had a gradient other than zero: after a backward, and at an optimizer's step.
    fed: bool = False
    trained: bool = False
    # From the start, as for the forbidden transitions of a CRF.
    has_infinities: bool = False
    # Whether `autograd.grad` has differentiated by it, as by the coordinates of a physics-informed network.
    is_input: bool = False
    # Whether it belongs to an earlier model of the run, which a NaN has ruined.
    written_off: bool = False
    # For a shard of FSDP: the whole parameter, which stands for it in graphs.
    whole: "weakref.ref[torch.Tensor] | None" = None


class Training:
    def __init__(
        self, user: UserCode, step: Callable[[], int], guarded: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> None:
        self._user, self._step, self._guarded = user, step, guarded
        self._optimisers: dict[int, Optimiser] = {}
        self._made, self._updates = 0, itertools.count(1)
        self._made_in: collections.deque[int] = collections.deque(maxlen=256)
        self.last_update = 0
        self._modules: Any = WeakIdKeyDictionary()
        self.leaves: dict[int, Leaf] = {}
        # By the id of a parameter that an optimizer holds: the line that put another in its place.
        self.replaced: dict[int, Stack] = {}
        # Called when the model may have changed under its optimizer.
        self.on_change: Callable[[], None] = lambda: None
        self.on_optimiser: Callable[[], None] = lambda: None
        self.on_birth: Callable[[Stack], None] = lambda stack: None
        # Set by GradScaler for the step that it scales.
        self.scaler: weakref.ref[Any] | None = None

    @property
    def optimisers(self) -> list[Optimiser]:
        return list(self._optimisers.values())

    def optimiser(self, optimizer: torch.optim.Optimizer, made_at: Location | None = None) -> Optimiser:
        key = id(optimizer)
        if key not in self._optimisers:
            self._made += 1
            reference = weakref.ref(optimizer, lambda _: self._optimisers.pop(key, None))
            self._optimisers[key] = Optimiser(reference, type(optimizer).__name__, self._made, made_at, self._step())
            self._made_in.append(self._step())
            self.on_optimiser()
        return self._optimisers[key]

    @property
    def made(self) -> int:
        """How many optimizers there have been."""
        return self._made

    def first_optimiser_after(self, step: int) -> int | None:
        """The first later step in which an optimizer was made."""
        return next((made for made in self._made_in if made > step), None)

    def owners(self) -> dict[int, Optimiser]:
        """By the id of a parameter."""
        return {id(parameter): optimiser for optimiser in self.optimisers for parameter in optimiser.parameters}

    def updating(self, optimiser: Optimiser, step: int) -> None:
        self.last_update = next(self._updates)
        optimiser.updates += 1
        optimiser.previous = optimiser.last
        optimiser.last = Update(self.last_update, next_node_number(), self._user.stack(), step)

    def birth(self, module: torch.nn.Module, name: str) -> Birth | None:
        """None for a copy, and for a parameter from before the watch."""
        facts: _ModuleFacts | None = self._modules.get(module)
        return facts.births.get(name) if facts else None

    def was_loaded(self, module: torch.nn.Module) -> bool:
        return module in self._modules and self._modules[module].loaded

    def add_leaves(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether any was new."""
        new = [tensor for tensor in tensors if id(tensor) not in self.leaves]
        for tensor in new:
            forget = functools.partial(lambda key, _: self.leaves.pop(key, None), id(tensor))
            self.leaves[id(tensor)] = Leaf(weakref.ref(tensor, forget), has_infinities=not values.is_finite(tensor))
        return bool(new)

    def leaf(self, tensor: torch.Tensor) -> Leaf:
        if id(tensor) not in self.leaves:
            self.add_leaves([tensor])
        return self.leaves[id(tensor)]

    def in_graphs(self, parameter: torch.Tensor) -> torch.Tensor:
        """The leaf that stands for an optimizer's parameter in graphs."""
        leaf = self.leaves.get(id(parameter))
        whole = leaf.whole() if leaf is not None and leaf.whole is not None else None
        return parameter if whole is None else whole

    def graph_owners(self) -> dict[int, Optimiser]:
        """By the id of a leaf of graphs."""
        return {id(self.in_graphs(p)): optimiser for optimiser in self.optimisers for p in optimiser.parameters}

    def is_fed(self, parameter: torch.Tensor) -> bool:
        leaf = self.leaf(parameter)
        return leaf.fed or leaf.trained

    def forget_tensors(self) -> None:
        self.leaves.clear()

    def start_afresh(self, parameters: Iterable[torch.Tensor]) -> None:
        """They have trained so far, and may not from here on."""
        for parameter in parameters:
            leaf = self.leaf(parameter)
            leaf.fed = leaf.trained = False
        self.on_change()

    def name_of(self, tensor: torch.Tensor) -> str:
        leaf = self.leaves.get(id(tensor))
        return leaf.name if leaf and leaf.name else f"a {values.describe(tensor)} parameter"

    def learn_names(self, found: list[tuple[Holder, Any]]) -> None:
        for holder, value in found:
            if issubclass(type(value), torch.optim.Optimizer):
                optimiser = self.optimiser(value)
                optimiser.name = optimiser.name or holder.path
                if optimiser.made_at is None:
                    store = source.store_of(holder, self._user.files, with_graph=False)
                    optimiser.made_at = store and store.statement.at()
                self.add_leaves(parameter for parameter in optimiser.parameters if parameter.requires_grad)
            elif (twins := gathered_twin(value)) is not None:
                self.leaf(twins[0]).whole = weakref.ref(twins[1])
        wholes = {id(leaf.whole()): leaf for leaf in list(self.leaves.values()) if leaf.whole is not None}
        tensors = [*holders.tensors(found), *(item for item in found if is_sharded(item[1]))]
        # A loop variable such as `p` is a worse name than an attribute.
        for holder, tensor in sorted(tensors, key=lambda item: (item[0].scope is not None, "__" in item[0].path)):
            leaf = wholes.get(id(tensor)) or self.leaves.get(id(tensor))
            if leaf is not None and not leaf.name:
                leaf.name = holder.path
        named = sorted(
            (leaf for leaf in list(self.leaves.values()) if leaf.name), key=lambda leaf: natural_order(leaf.name)
        )
        for leaf, layer in zip(named, layers([leaf.name for leaf in named]), strict=True):
            leaf.layer = layer

    def _note_replaced(self, old: Iterable[torch.Tensor]) -> None:
        owners = self.owners()
        held = [parameter for parameter in old if id(parameter) in owners]
        self.replaced.update(dict.fromkeys(map(id, held), self._user.stack()))
        if held and self.last_update:
            self.start_afresh(held)

    def _parameter_set(self, module: torch.nn.Module, name: str, parameter: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        with self._guarded():
            packages = (
                "" if self._user.owns(frame) else str(frame.f_globals.get("__name__")).partition(".")[0]
                for frame in all_frames(sys._getframe(1))
            )
            by_user = next((package for package in packages if package != "torch"), None) == ""
            facts = self._modules.setdefault(module, _ModuleFacts())
            facts.births[name] = Birth(self._user.stack(), self._step(), self._made, by_user)
            self.on_birth(facts.births[name].stack)
            old = module_parts(module).parameters.get(name) if self._optimisers else None
            if old is not None and old is not parameter:
                self._note_replaced([old])

    def _module_set(self, module: torch.nn.Module, name: str, child: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and self._optimisers:
            with self._guarded():
                old = module_parts(module).children.get(name)
                if old is not None and old is not child:
                    self._note_replaced(old.parameters())

    def _loading(self, module: torch.nn.Module, name: str) -> None:
        with self._guarded():
            for part in module.modules():
                self._modules.setdefault(part, _ModuleFacts()).loaded = True

    def _unfreezing(self, module: torch.nn.Module, name: str) -> None:
        if self.last_update:
            self.on_change()

    def _adding_group(self, optimizer: torch.optim.Optimizer, name: str) -> None:
        with self._guarded():
            # Outside the `__init__` of an optimizer of the user's own.
            stack = tuple(itertools.dropwhile(lambda site: self._constructs(site, optimizer), self._user.stack()))
            self.optimiser(optimizer, place(stack))

    @staticmethod
    def _constructs(site: Any, optimizer: torch.optim.Optimizer) -> bool:
        return any(getattr(vars(cls).get("__init__"), "__code__", None) is site.code for cls in type(optimizer).__mro__)

    def _scaling(self, scaler: Any, name: str) -> None:
        with self._guarded():
            self.scaler = weakref.ref(scaler) if scaler.is_enabled() else None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        for hook in (Training._parameter_set, Training._module_set):
            never_compile(hook.__code__, nor_callees=True)
        notices: list[tuple[type, str, Callable[[Any, str], None]]] = [
            (torch.nn.Module, "load_state_dict", self._loading),
            (torch.nn.Module, "requires_grad_", self._unfreezing),
            (torch.optim.Optimizer, "add_param_group", self._adding_group),
            (torch.amp.GradScaler, "scale", self._scaling),
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(on_parameter(self._parameter_set).remove)
            stack.callback(on_module(self._module_set).remove)
            for owner, name, notice in notices:
                stack.enter_context(patched(owner, name, Noticed(owner, name, notice)))
            yield
