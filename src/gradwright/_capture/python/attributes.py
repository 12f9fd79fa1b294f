"""Reading and writing attributes, items and variables, and Python's operators."""

import builtins
import inspect
import math
import operator
import types
from collections.abc import Sequence
from typing import Any

import torch

from ..._ir.errors import Anchor
from ..._ir.graph import Depends, Kind
from ..._ir.primitives import WHOLE_FLOATS, fits
from ..._objects.functions import in_torch, is_library, is_ours
from ..._objects.state import MISSING, Slot, declared_slots
from ..._objects.trees import leaves
from ..._torch_private.modules import TABLES, python_class
from ..bookkeeping import Write
from ..sequences import SymList, SymSeq
from ..symbols import DeviceType, Maybe, Sym, Symbolic, compute, concrete, convert, negate, usable
from ..tensors import functions
from ..tensors.binding import call
from ..text import Text, joined, later
from .machine import Frame, Machine

_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def python_method(value: Any, name: str) -> types.FunctionType | None:
    """The special method `name` of `value`, if it is the user's Python."""
    method = getattr(type(value), name, None)
    is_python = isinstance(method, types.FunctionType) and not is_ours(method.__code__)
    return method if is_python else None


def present(value: Any) -> Any:
    return value.concrete() if type(value) is Maybe else value


class Attributes(Machine):
    def tensor_method(self, name: str, *args: Any) -> Any:
        return functions.call_function(self.recorder, name, args, {}, method=True)

    def number(self, value: Any, method: str = "item") -> Any:
        """`value`, or if that is a tensor, the number that its `method` gives."""
        value = present(value)
        return self.tensor_method(method, value) if isinstance(value, torch.Tensor) else value

    def outside_write(self, what: str) -> None:
        self.recorder.report(Write(what, self.location()).refusal())

    def pin_devices(self, values: Any) -> None:
        """Guard the type of each tensor's device among `values`, before code that we can't follow looks at it."""
        for leaf in leaves(values):
            if type(leaf) is torch.device and self.recorder.known_value(leaf) is not None:
                DeviceType(self.recorder, leaf).concrete()

    def text_of(self, function: Any, args: Sequence[Any]) -> Text | None:
        """`function(*args)` for one that makes text, if that can wait until something looks at it."""

        def make(*given: Any) -> Any:
            self.pin_devices(given)
            return self.natively(function, *concrete(given))

        return None if self.recorder.policy.concrete else later(make, args)

    # Variables.

    def check_bound(self, frame: Frame, name: str) -> Any:
        value = Slot(frame.cells[name]).read()
        if value is MISSING:
            kind = NameError if name in frame.function.__code__.co_freevars else UnboundLocalError
            raise kind(f"cannot access variable {name!r} where it is not associated with a value")
        return value

    def load_name(self, frame: Frame, name: str) -> Any:
        cell = frame.cells.get(name)
        if cell is not None:
            value = self.check_bound(frame, name)
            return self.world.read(cell, "", usable(value)) if cell in self.world else usable(value)
        scope = frame.function.__globals__
        if name in scope:
            return self.world.read(scope, name, usable(scope[name]), is_global=True)
        if not hasattr(builtins, name):
            raise NameError(f"name {name!r} is not defined")
        return getattr(builtins, name)

    def store_name(self, frame: Frame, name: str, value: Any) -> None:
        scope, is_global = frame.function.__globals__, name in frame.declared_global
        slot = Slot(scope, name) if is_global else Slot(frame.cells.setdefault(name, types.CellType()))
        if is_global and is_library(scope.get("__name__", "")):
            self.outside_write(f"`{name}`")
        elif not (is_global or slot.container in self.world):
            self.name_value(value, name)
            slot.write(value)
        elif self.may_change(slot.container, f"`{name}`"):
            self.world.note_stored(value)
            slot.write(value)

    # Attributes.

    def load_attribute(self, owner: Any, name: str) -> Any:
        owner = present(owner)
        member = getattr(type(owner), name, None)
        if isinstance(owner, torch.Tensor):
            if name == "__dict__" or not hasattr(torch.Tensor, name):
                self.recorder.read_attribute(name)
            if not inspect.isdatadescriptor(member) or name == "__dict__":
                return getattr(owner, name)
            value = functions.get_attribute(self.recorder, owner, name)
            return concrete(value) if self.recorder.policy.concrete else value
        if type(owner) is torch.device and self.recorder.known_value(owner) is not None:
            kind = DeviceType(self.recorder, owner)
            if name == "type" and not self.recorder.policy.concrete:
                return kind
            kind.concrete()
        if isinstance(owner, torch.nn.Module) and (state := self.read_state(owner, name)) is not MISSING:
            return usable(state)
        if isinstance(owner, torch.nn.Module) and (original := python_class(owner)) is not None:
            # Its source is that of the class that it was compiled from.
            method = inspect.getattr_static(original, name, None)
            if (
                type(method) is types.FunctionType and method is not getattr(torch.nn.Module, name, None)
            ) or name == "forward":
                return types.MethodType(original.forward if name == "forward" else method, owner)
        if isinstance(member, property) and (lazy := inspect.getattr_static(type(owner), name, member)) is not member:
            # It only poses as a property to its class, and leaves its value on the instance.
            member = None
            if name not in getattr(owner, "__dict__", ()) and (getter := python_method(lazy, "__get__")):
                return self.call(getter, [lazy, owner, type(owner)], {})
        if isinstance(member, property) and not isinstance(owner, Symbolic):
            return self.call(self.class_member(type(owner), name).fget, [owner], {})
        if type(owner) is super and (inherited := self._inherited(owner, name)) is not MISSING:
            return inherited
        if owner not in self.world:
            return usable(self.natively(getattr, owner, name))
        value = usable(self.natively(getattr, owner, name, MISSING))
        self.world.read(owner, name, value)
        return getattr(owner, name) if value is MISSING else value

    def class_member(self, cls: type, name: str) -> Any:
        """What Python looks up on the class, and not on the instance."""
        member = getattr(cls, name)
        return member if is_library(cls.__module__) else self.world.read(cls, name, member)

    def _inherited(self, proxy: Any, name: str) -> Any:
        """Logs the read of `super().name`. The result is its value if it is a property, and otherwise MISSING."""
        order = proxy.__self_class__.__mro__
        home = next((cls for cls in order[order.index(proxy.__thisclass__) + 1 :] if name in vars(cls)), None)
        if home is None:
            return MISSING
        member = self.class_member(home, name)
        is_bound = isinstance(member, property) and not isinstance(proxy.__self__, type)
        return self.call(member.fget, [proxy.__self__], {}) if is_bound else MISSING

    def store_attribute(self, owner: Any, name: str, value: Any) -> None:
        owner = present(owner)
        member = getattr(type(owner), name, None)
        if isinstance(owner, torch.Tensor):
            functions.set_attribute(self.recorder, owner, name, value)
        elif isinstance(member, property) and member.fset and value is not MISSING:
            self.call(member.fset, [owner, value], {})
        elif owner not in self.world:
            if not hasattr(owner, "__dict__"):
                self.unstage()
            self.name_value(value, name)
            self.natively(delattr, owner, name) if value is MISSING else self.natively(setattr, owner, name, value)
        else:
            setter = python_method(owner, "__delattr__" if value is MISSING else "__setattr__")
            if setter is None or (isinstance(owner, torch.nn.Module) and in_torch(setter.__code__)):
                self.store_plainly(owner, name, value)
            else:
                self.call(setter, [owner, name] if value is MISSING else [owner, name, value], {})

    def store_plainly(self, owner: Any, name: str, value: Any) -> None:
        """Sets or deletes an attribute of an object of the world, past any `__setattr__` of the user's."""
        if isinstance(owner, torch.nn.Module) and self.write_state(owner, name, value):
            return
        what = f"`{getattr(owner, '__name__', type(owner).__name__)}.{name}`"
        slot = _slot_of(owner, name, value)
        if slot is None or (value is MISSING and slot.read() is MISSING):
            self.outside_write(what)
        elif self.may_change(slot.container, what, name):
            if slot.member is not None:
                self.unstage()
            self.world.note_stored(value)
            slot.write(value)

    # Items.

    def load_item(self, owner: Any, index: Any) -> Any:
        owner = present(owner)
        if isinstance(owner, torch.Tensor):
            return self.tensor_method("__getitem__", owner, index)
        if (module := self.module_behind(owner, index)) is not None:
            state = self.read_state(module, index)
            return usable(owner[index] if state is MISSING else state)
        if method := python_method(owner, "__getitem__"):
            return self.call(method, [owner, index], {})
        if isinstance(index, torch.Tensor) and isinstance(owner, tuple | list):
            index = self.tensor_method("__index__", index)
        return usable(self.natively(operator.getitem, owner, index))

    def store_item(self, owner: Any, index: Any, value: Any) -> None:
        owner = present(owner)
        if isinstance(owner, torch.Tensor):
            self.tensor_method("__setitem__", owner, index, value)
            return
        if owner in self.world:
            if method := python_method(owner, "__delitem__" if value is MISSING else "__setitem__"):
                self.call(method, [owner, index] if value is MISSING else [owner, index, value], {})
                return
            if isinstance(owner, dict) and any(isinstance(leaf, Symbolic) for leaf in leaves(index)):
                # A key outlives the recording, and hashing fixes its value anyway. So it does a number made from it.
                is_from_sizes = type(value) is Sym and value.value.depends <= Depends.SIZES
                index, value = concrete(index), concrete(value) if is_from_sizes else value
            if (module := self.module_behind(owner, index)) is not None and self.write_state(module, index, value):
                return
            if not self.may_change(owner, f"this {type(owner).__name__}", index):
                return
            self.world.note_stored(value)
        if value is MISSING:
            self.natively(operator.delitem, owner, index)
        else:
            self.natively(operator.setitem, owner, index, value)

    # Operators.

    def truth(self, value: Any) -> Any:
        """`bool(value)`, which may be symbolic."""
        value = present(usable(value))
        if isinstance(value, torch.Tensor):
            return self.tensor_method("__bool__", value)
        if type(value) is Sym:
            return value.value.kind is Kind.DTYPE or self.recorder.decided(convert(value, Kind.BOOL))
        if type(value) is SymList or type(value) is SymSeq:
            return (value.items if type(value) is SymList else value).length() != 0
        return self.natively(bool, value)

    def identical(self, left: Any, right: Any) -> Any:
        """`left is right`, which may be symbolic."""
        for one, other in ((left, right), (right, left)):
            if type(one) is Maybe and other is None:
                return negate(self.recorder.decided(one.present))
            if type(one) is Sym and isinstance(one, bool | torch.dtype) and isinstance(other, one.__class__):
                return one == other
        left, right = present(left), present(right)
        if left is not right and isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
            # PyTorch's own layers only ask to pick a quicker way to the same result, as attention does.
            if self.frames and in_torch(self.frames[-1].function.__code__):
                return False
            # They may be one tensor in another call, or even in this one: `x.contiguous()` always gets a new stand-in.
            return self.recorder.prim("is_same", left, right, text="`is` between two tensors")
        if left is not None and right is not None:
            self.world.pinned.update({id(left): left, id(right): right})
        return left is right

    def unary(self, name: str, operand: Any) -> Any:
        operand = present(operand)
        if isinstance(operand, torch.Tensor):
            return self.tensor_method(f"__{name}__", operand)
        return self.natively(getattr(operator, name), operand)

    def binary(self, name: str, left: Any, right: Any, *, in_place: bool = False) -> Any:
        """`name` is as in the special method: "add" for `+`."""
        left, right = present(left), present(right)
        own = f"__i{name}__" if in_place and hasattr(type(left), f"__i{name}__") else f"__{name}__"
        reflected = f"__{_MIRRORED.get(name, 'r' + name)}__"
        if isinstance(left, torch.Tensor) and _is_operand(right):
            return self.tensor_method(own, left, right)
        if isinstance(right, torch.Tensor) and _is_operand(left):
            return self.tensor_method(reflected, right, left)
        if (
            name in ("eq", "ne")
            and (left is None or right is None)
            and torch.is_tensor(right if left is None else left)
        ):
            return name == "ne"
        changes_world = own != f"__{name}__" and left in self.world and not python_method(left, own)
        if changes_world and not self.may_change(left, f"this {type(left).__name__}"):
            return left
        if name == "add" and Text in (type(left), type(right)) and isinstance(left, str) and isinstance(right, str):
            return joined([left, right])
        if name == "mod" and type(left) is str and (text := self.text_of(operator.mod, [left, right])) is not None:
            return text
        if type(left) is type(right) is torch.device and None in map(self.recorder.known_value, (left, right)):
            self.pin_devices([left, right])
        if not isinstance(left, torch.Tensor) and python_method(left, own):
            return self._own_operator(name, own, reflected, left, right)
        if self.recorder.tape is None and _folds_wrongly(name, left, right):
            self.recorder.append(Anchor((True,), [], self.location(), "this never fails", True))
        if name == "mul" and not in_place and (repeated := self._repeated(left, right)) is not None:
            return repeated
        if type(left) is torch.Size and type(right) is SymSeq:
            left = tuple(left)
        return self.natively(getattr(operator, f"__i{name}__" if in_place else f"__{name}__"), left, right)

    def _repeated(self, items: Any, count: Any) -> SymList | None:
        """`[tensor] * size`, without fixing the size."""
        is_size = type(count) is Sym and count.value.kind is Kind.INT and count.value.depends is Depends.SIZES
        if not (is_size and self.is_shipping and type(items) is list and len(items) == 1):
            return None
        recorder, origin = self.recorder, self.location()
        if not isinstance(items[0], torch.Tensor) or recorder.policy.growing_lists.get(origin) is False:
            return None
        shape = (compute("max", count, 0),) + recorder.fact("sizes", items[0])  # noqa: RUF005
        rows = call(recorder, "expand", call(recorder, "unsqueeze", items[0], 0), shape)
        return SymList(recorder, origin, call(recorder, "unbind", rows, 0))

    def _own_operator(self, name: str, own: str, reflected: str, left: Any, right: Any) -> Any:
        """Python's order of asking the operands, where the method of the left one is the user's."""
        tries = [(left, f"__{name}__", right)]
        if name in _MIRRORED or type(left) is not type(right):
            differs = getattr(type(right), reflected, None) is not getattr(type(left), reflected, None)
            is_special = type(left) in type(right).__mro__[1:] and (name in _MIRRORED or differs)
            tries.insert(0 if is_special else 1, (right, reflected, left))
        if own != f"__{name}__":
            tries.insert(0, (left, own, right))
        for first, method, second in tries:
            if python_method(first, method) and not isinstance(first, torch.Tensor):
                result = self.call(self.class_member(type(first), method), [first, second], {})
            elif hasattr(type(first), method):
                result = self.natively(getattr(type(first), method), first, second)
            else:
                continue
            if result is not NotImplemented:
                return result
        if name in ("eq", "ne"):
            return (left is right) == (name == "eq")
        raise TypeError(f"unsupported operand types for {name}: {type(left).__name__!r} and {type(right).__name__!r}")


def _slot_of(owner: Any, name: str, value: Any) -> Slot | None:
    """Where an attribute is kept, if setting it to `value` does no more than put that there."""
    if isinstance(owner, type | types.ModuleType):
        is_module = isinstance(owner, types.ModuleType)
        if is_library(owner.__name__ if is_module else owner.__module__):
            return None
        return Slot(vars(owner) if is_module else owner, name)
    if inspect.isdatadescriptor(inspect.getattr_static(type(owner), name, None)):
        return next((slot for slot in declared_slots(owner) if slot.key == name), None)
    if isinstance(owner, torch.nn.Module):
        parameters, buffers, children = (vars(owner).get(table, ()) for table in TABLES)
        is_member = isinstance(value, torch.nn.Module | torch.nn.Parameter) or name in parameters or name in children
        if is_member or name == "training" or isinstance(owner, torch.jit.ScriptModule):
            return None
        if name in buffers:
            return Slot(buffers, name) if isinstance(value, torch.Tensor | None) else None
    return Slot(vars(owner), name) if type(getattr(owner, "__dict__", None)) is dict else None


def _folds_wrongly(name: str, left: Any, right: Any) -> bool:
    """Whether TorchScript's compiler would get another result than Python, if these are constants in the source."""
    if type(left) not in (int, float) or type(right) not in (int, float) or not right:
        return False
    if type(left) is type(right) is int:
        if name in ("floordiv", "mod"):
            return abs(left) >= WHOLE_FLOATS
        is_growing = name in ("add", "sub", "mul") or (name == "lshift" and right > 0)
        return is_growing and not fits(getattr(operator, name)(left, right))
    if name not in ("floordiv", "mod") or not math.isfinite(left / right):
        return False
    naive = math.floor(left / right) if name == "floordiv" else math.fmod(right + math.fmod(left, right), right)
    return not math.isclose(naive, getattr(operator, name)(left, right), rel_tol=1e-12)


def _is_operand(value: Any) -> bool:
    return isinstance(value, torch.Tensor | int | float | complex) or type(value).__module__ == "numpy"
