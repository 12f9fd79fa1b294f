"""One tensor that a Function reaches in more than one way.

It may be passed twice, be passed beside a view of it, or be passed and also held by a module. Copying each on its own
would move one and not the others. So one argument supplies the values, and each run rebuilds the rest from it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._contract.call import is_differentiable
from .._torch_private.functions import base_of, storage_id
from .surroundings import Loan


def is_dense(value: Any) -> bool:
    if not is_differentiable(value) or value.layout is not torch.strided:
        return False
    return storage_id(value) is not None


def addresses(tensor: Tensor) -> Tensor:
    """Where each element lies in its storage."""
    found = torch.tensor(tensor.storage_offset())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        found = found[..., None] + stride * torch.arange(size)
    return found.reshape(-1)


def _span(shape: Sequence[int], strides: Sequence[int], offset: int) -> range:
    return range(offset, offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors in one storage have an element in common."""
    first, second = (_span(t.shape, t.stride(), int(t.storage_offset())) for t in (a, b))
    if first.stop <= second.start or second.stop <= first.start:
        return False
    return bool(torch.isin(addresses(a), addresses(b)).any())


def _is_expanded(tensor: Tensor) -> bool:
    """Such a tensor can't be written."""
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tensors that read the same storage in the same way."""
    return storage_id(tensor), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def root_of(tensor: Tensor) -> Tensor:
    """The tensor that autograd knows this one to be a view of, or else itself."""
    base = base_of(tensor)
    is_view = base is not None and tensor.grad_fn is not None and _memory(base) == _memory(tensor)
    return base if base is not None and is_view and not _is_expanded(base) else tensor


def _families(tensors: Sequence[Any]) -> list[list[Tensor]]:
    """The distinct objects among `tensors`, with each tensor and its views in one list."""
    families: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if is_dense(tensor) and tensor.numel():
            families[id(root_of(tensor))][id(tensor)] = tensor
    return [list(family.values()) for family in families.values()]


@dataclass(eq=False)
class _Member:
    """One Python object in a tie."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    # Where it is an argument.
    positions: list[int]
    # The user's object, if the Function reaches that by itself.
    original: Tensor | None
    is_trainable_leaf: bool
    # The position that holds its values, if it supplies them.
    slot: int | None = None
    # The member that it is a differentiable view of.
    base: "_Member | None" = None


class _Tie:
    """Tensors in one piece of memory. A member with neither slot nor base shares it behind autograd's back."""

    def __init__(self, members: list[_Member], like: Tensor) -> None:
        self.members, self._start, self._memory = members, min(member.offset for member in members), None
        if len(members) > 1:
            stop = max(_span(member.shape, member.strides, member.offset).stop for member in members)
            self._memory = like.detach().as_strided((stop - self._start,), (1,), self._start).clone()

    def build(self, args: list[Any], keeps_leaves: bool) -> dict[_Member, Tensor]:
        suppliers = {member: args[member.slot] for member in self.members if member.slot is not None}
        memory = None if self._memory is None else self._memory.to(next(iter(suppliers.values())).dtype, copy=True)

        def view(of: Tensor, member: _Member) -> Tensor:
            return of.as_strided(member.shape, member.strides, member.offset - self._start)

        built = {}
        for member, value in suppliers.items():
            if value.shape != member.shape:
                raise ValueError("a tensor that is reached in two ways can't change its shape")
            # Through `.data` it is no view to autograd, so it has a history of its own.
            built[member] = value if memory is None else view(memory, member).data.copy_(value)
            if keeps_leaves and member.is_trainable_leaf:
                built[member] = built[member].detach().requires_grad_(value.requires_grad)
        for member in self.members:
            if member.base is not None:
                built[member] = view(built[member.base], member)
            elif member.slot is None and memory is not None:
                built[member] = view(memory, member).data.requires_grad_(member.is_trainable_leaf)
        return built


@dataclass
class _Group:
    """A tie while it is put together. It has the user's tensors, which a tie must not keep alive."""

    suppliers: list[Tensor] = field(default_factory=list)
    members: list[_Member] = field(default_factory=list)

    def shares_memory(self, tensor: Tensor) -> bool:
        first = self.suppliers[0]
        return _memory(first) == _memory(tensor) and not _is_expanded(first)

    def has_room_for(self, supplier: Tensor) -> bool:
        """Two tensors that supply the same place are two variables to autograd, so they can't be tied."""
        return not _is_expanded(supplier) and not any(overlap(supplier, other) for other in self.suppliers)

    def is_reached_twice(self) -> bool:
        return len(self.members) > 1 or len(self.members[0].positions) > 1 or self.members[0].original is not None


@dataclass
class Joined:
    """The arguments of one run. They are valid once `loans` are made."""

    args: list[Any]
    loans: list[Loan] = field(default_factory=list)
    # By slot, each tensor that has become a leaf of its own, and so gets the gradient.
    leaves: dict[int, Tensor] = field(default_factory=dict)


class Ties:
    """The ties among `args`, and with the tensors that the Function has `reached` by itself.

    With `all_aliases`, tensors are tied wherever they share memory. Otherwise only to a reached tensor that is the same
    one to autograd.
    """

    def __init__(self, args: Sequence[Any] = (), reached: Sequence[Tensor] = (), *, all_aliases: bool = False) -> None:
        self._reached = {id(tensor) for tensor in reached}
        self._positions: dict[int, list[int]] = defaultdict(list)
        for position, arg in enumerate(args):
            self._positions[id(arg)].append(position)
        groups: list[_Group] = []
        # Arguments come first, and of them those with a gradient, since the first to claim a place supplies it.
        for family in _families([*sorted(filter(is_dense, args), key=lambda arg: not arg.requires_grad), *reached]):
            beside = [group for group in groups if all_aliases and group.shares_memory(family[0])]
            if not any(self._positions[id(tensor)] for tensor in family):
                if beside:
                    beside[0].members += map(self._member, family)
            elif all_aliases or any(id(tensor) in self._reached for tensor in family):
                supplier = family[0] if len(family) == 1 else root_of(family[0])
                if (group := next((group for group in beside if group.has_room_for(supplier)), None)) is None:
                    groups.append(group := _Group())
                group.suppliers.append(supplier)
                group.members += self._supplied_by(supplier, family)
        self._ties = [_Tie(group.members, group.suppliers[0]) for group in groups if group.is_reached_twice()]
        self._members = [member for tie in self._ties for member in tie.members]
        self._lent = {id(member.original) for member in self._members if member.original is not None}

    def _supplied_by(self, supplier: Tensor, family: list[Tensor]) -> list[_Member]:
        head = self._member(supplier)
        views = [self._member(tensor) for tensor in family if tensor is not supplier]
        # A base that is no argument takes the slot of its first view.
        head.slot = min(head.positions or [position for view in views for position in view.positions])
        for view in views:
            view.base = head
        return [head, *views]

    def _member(self, tensor: Tensor) -> _Member:
        original = tensor if id(tensor) in self._reached else None
        is_leaf = original is not None and tensor.is_leaf and tensor.requires_grad
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return _Member(*place, self._positions[id(tensor)], original, is_leaf)

    def __len__(self) -> int:
        """The number of ways in which tied tensors are reached."""
        return sum(len(member.positions) + (member.original is not None) for member in self._members)

    def lends(self, tensor: Tensor) -> bool:
        """Whether this object of the user's stands for a tied tensor during a run."""
        return id(tensor) in self._lent

    def reached_slots(self) -> set[int]:
        """The slots of the tensors that the Function also reaches by itself."""
        ties = [tie for tie in self._ties if any(member.original is not None for member in tie.members)]
        return {member.slot for tie in ties for member in tie.members if member.slot is not None}

    def base_slots(self) -> set[int]:
        """The slots that hold the base of their argument, and not the argument."""
        return {member.slot for member in self._members if member.slot is not None and not member.positions}

    def supplies(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """`args` with each tie's values in their slots, and None for an argument that is rebuilt from another."""
        bases, slots = self.base_slots(), {member.slot for member in self._members}
        rebuilt = {position for member in self._members for position in member.positions} - slots
        return tuple(None if i in rebuilt else root_of(arg) if i in bases else arg for i, arg in enumerate(args))

    def join(self, supplies: list[Any], *, keeps_leaves: bool) -> Joined:
        """The reverse of `supplies`. With `keeps_leaves`, a parameter is a leaf again, and cut off from its slot."""
        joined = Joined(list(supplies))
        for tie in self._ties:
            with torch.enable_grad():
                built = tie.build(supplies, keeps_leaves)
            for member, tensor in built.items():
                if member.original is not None:
                    joined.loans.append((member.original, tensor))
                seen_as = tensor if member.original is None else member.original
                for position in member.positions:
                    joined.args[position] = seen_as
                if keeps_leaves and member.is_trainable_leaf and member.slot is not None:
                    joined.leaves[member.slot] = seen_as
        return joined
