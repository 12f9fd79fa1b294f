"""Decides what a call is: a tensor operation to record, Python to interpret, or code to run as it is."""

import collections
import functools
import inspect
import re
import types
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ..._contract.late import REFUSAL as LATE_REFUSAL
from ..._contract.late import Late
from ..._findings import codes
from ..._findings.finding import NOWHERE, defined_at
from ..._objects.functions import applied_function, in_torch, is_library, is_ours, uncompiled
from ..._objects.state import MISSING, python_random_state
from ..._objects.trees import leaves
from ..._objects.twins import with_state_of
from ..._torch_private.graphs import python_original
from ..._torch_private.library import is_compiled, is_functorch_query, operator_of, without_dynamo
from ..._torch_private.modules import HOOK_TABLES, module_parts, python_class
from ..._torch_private.operators import Overload, Packet, is_tensor_method, is_torch_builtin, operator_name, overloads
from ..named import NamedCallable, Naming, naming_of, op
from ..recorder import Refused
from ..regions import record_region
from ..signature import is_plain
from ..symbols import concrete
from ..tensors import binding, functions, leaving
from ..text import spelled
from ..world import home_of, is_impure
from . import stand_ins
from .attributes import Attributes, present, python_method
from .builtin_calls import HANDLERS, numpy_on_symbols
from .cached import call_cached, is_cached
from .extensions import through_extension
from .iterators import Consumer
from .operators import as_python
from .overrides import hand_over, overriders
from .source import Source, source_of

# C code that only moves objects about, or reaches tensors through their Python methods, where we see it.
_TRANSPARENT = frozenset(("builtins", "operator", "_operator", "itertools", "functools", "_functools", "collections"))
_TRANSPARENT |= {"_collections", "math", "_weakref", "weakref", "_abc", "types", "typing", "_typing"}
MUTATORS = frozenset(("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear"))
MUTATORS |= {"move_to_end", "sort", "reverse", "update", "setdefault", "add", "discard", "__setitem__", "__delitem__"}
# The names of C functions that only ask, such as `_cuda_isCurrentStreamCapturing`.
_TORCH_QUERY = re.compile(r"(^|_)(get|is|has|are|can|len|peek)(_|[A-Z])|^_log_api|^maybe_current_level$")
_ON_MODULES = (torch.nn.Module.__setattr__, torch.nn.Module.__delattr__, torch.nn.Module.register_buffer)
_TORCH_VALUES = (torch.device, torch.finfo, torch.iinfo, torch.promote_types, torch.can_cast)


def _naming_of_call(callee: Any) -> Naming | None:
    """A module's mark is for its `forward`: its hooks stay outside."""
    if type(callee) is types.MethodType:
        is_forward = callee.__func__ is getattr(type(callee.__self__), "forward", None)
        return (naming_of(callee.__self__) if is_forward else None) or naming_of(callee.__func__)
    return None if isinstance(callee, torch.nn.Module) else naming_of(callee)


class Calls(Attributes):
    # Whether the call of a `gw.op` gets a region here.
    names_calls = False

    def interpret(
        self,
        function: types.FunctionType,
        source: Source,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        consume: Consumer | None = None,
    ) -> Any:
        """With `consume`, a generator runs to its end at once, and hands its items to that."""
        raise NotImplementedError

    def interpret_stand_in(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        source = source_of(function)
        return (
            self.natively(function, *args, **kwargs)
            if source is None
            else self.interpret(function, source, args, kwargs)
        )

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (original := uncompiled(function)) is not function:
            return self.call(self.world.add(original), args, kwargs)
        if (original := without_dynamo(function)) is not function:
            return self.call(original if function in self.made else self.world.add(original), args, kwargs)
        if self.stand_ins and (original := self._replaced(function, args)) is not None:
            return self._call_stand_in(original, args, kwargs)
        if (naming := _naming_of_call(function)) is not None and self.names_calls:
            return self._call_named(naming, function, args, kwargs)
        if type(function) is NamedCallable:
            return self.call(self.world.add(function.function), args, kwargs)
        if (handler := HANDLERS.get(id(function))) is not None:
            result = handler(self, *args, **kwargs)
            return self._call_c(function, args, kwargs) if result is NotImplemented else result
        if (applied := applied_function(function)) is not None:
            return self.apply_function(applied, args, kwargs)
        kind = type(function)
        if str(kind.__module__).startswith("numpy") and not kwargs:
            result = numpy_on_symbols(self, getattr(function, "__name__", ""), args)
            if result is not NotImplemented:
                return result
        if kind is types.MethodType:
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if kind is functools.partial:
            return self.call(function.func, [*function.args, *args], {**function.keywords, **kwargs})
        if kind is types.FunctionType:
            return self._call_python(function, args, kwargs)
        if isinstance(getattr(function, "__self__", None), torch.Tensor):
            if overriders([*args, *kwargs.values()]):
                return self.call(getattr(torch.Tensor, function.__name__), [function.__self__, *args], kwargs)
            return self._call_tensor(function.__name__, [function.__self__, *args], kwargs, method=True)
        if is_tensor_method(function) or is_torch_builtin(function):
            if overriders(given := [*args, *kwargs.values()]):
                return hand_over(self, function, given, *args, **kwargs)
            return self._call_tensor(function.__name__, args, kwargs, method=is_tensor_method(function))
        if isinstance(function, Overload | Packet) or operator_of(function):
            return self._call_operator(operator_of(function) or function, args, kwargs)
        if isinstance(function, torch.jit.ScriptFunction) and python_original(function):
            return self.call(python_original(function), args, kwargs)
        if isinstance(function, type):
            return self._construct(function, args, kwargs)
        if is_cached(function):
            return call_cached(self, function, args, kwargs)
        if python_method(function, "__call__"):
            return self.call(self.class_member(kind, "__call__"), [function, *args], kwargs)
        return self._call_c(function, args, kwargs)

    def _replaced(self, function: Any, args: Sequence[Any]) -> Any:
        """The key in `stand_ins` that this is a call of, if any."""
        keys = [applied_function(function), function]
        if args and isinstance(args[0], torch.nn.Module) and function is getattr(type(args[0]), "forward", None):
            keys += type(args[0]).__mro__
            keys = [key for key in keys if not isinstance(key, type) or getattr(key, "forward", None) is function]
        return next((key for key in self.stand_ins if any(key is each for each in keys)), None)

    def _call_stand_in(self, original: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        every, stand_in = self.stand_ins, self.world.add(self.stand_ins[original])
        self.replaced.add(original)
        # It may call what it stands for.
        self.stand_ins = {key: value for key, value in every.items() if key is not original}
        try:
            if isinstance(stand_in, type) and issubclass(stand_in, torch.autograd.Function):
                return self.apply_function(stand_in, args, kwargs)
            if isinstance(stand_in, type) and issubclass(stand_in, torch.nn.Module):
                twin = self.world.add(with_state_of(args[0], stand_in))
                return self.call(stand_in.forward, [twin, *args[1:]], kwargs)
            return self.call(stand_in, args, kwargs)
        finally:
            self.stand_ins = every

    def _call_named(self, naming: Naming, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.names_calls = False
        try:
            return record_region(self.recorder, naming, function, args, kwargs, self.call)
        finally:
            self.names_calls = True

    def _call_tensor(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], *, method: bool) -> Any:
        result = functions.call_function(self.recorder, name, args, kwargs, method=method)
        return concrete(result) if self.recorder.policy.concrete else result

    def _call_operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        namespace, _, name = operator_name(op).partition("::")
        candidates = [op] if isinstance(op, Overload) else overloads(name, namespace)
        if namespace != "aten":
            for candidate in candidates[:1] if len(candidates) == 1 else ():
                if (result := as_python(self, candidate, args, kwargs)) is not NotImplemented:
                    return result
            if not (self.is_shipping and candidates and all(map(is_compiled, candidates))):
                why = f"{namespace}::{name} is not one of PyTorch's own operators"
                return self._opaque(op, args, kwargs, why)
            # Its kernel may trust its arguments.
            self._only_as_in_eager()
            if self.recorder.may_be_off_path:
                raise self.recorder.stop(codes.ESCAPE, f"{namespace}::{name} is called only on other values")
        results = binding.try_call(self.recorder, candidates, args, kwargs)
        if results is None:
            raise binding.no_overload(self.recorder, name, args, kwargs)
        return results[0]

    def _call_python(self, function: types.FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        if function in (Late.get, Late.set):
            raise self.recorder.stop(codes.CONSTRUCT, *LATE_REFUSAL)
        if function.__code__.co_filename == stand_ins.__file__:
            return self.interpret_stand_in(function, *args, **kwargs)
        if is_ours(function.__code__) and not function.__globals__.get("PART_OF_THE_MODEL"):
            result = function(*args, **kwargs)
            if function is op and type(result) is types.FunctionType and args[0] in self.made:
                self.made.add(result)
            return result
        if name == "__new__" and function.__globals__.get("__name__", "").startswith("namedtuple_"):
            return function(*args, **kwargs)
        if function is torch.nn.Module.__call__:
            return self._call_module(args[0], args[1:], kwargs)
        if function in _ON_MODULES and args[0] in self.world:
            return self._change_module(*bind_arguments(function, args, kwargs).values())
        if function is vars(torch.Tensor).get("__pow__") or function is vars(torch.Tensor).get("__ipow__"):
            return self._call_tensor(name, args, kwargs, method=True)
        if functions.is_handled(name) and getattr(torch.Tensor, name, None) is function:
            return self._call_tensor(name, args, kwargs, method=True)
        if is_impure(function):
            self._impure(function)
            return function(*concrete(args), **concrete(kwargs))
        if name.startswith("register_") and "backward" in name and in_torch(function.__code__):
            self.recorder.refuse(codes.HOOK, "a gradient hook is Python code, which a shipped file can't carry")
            return None
        source = None if home_of(function).partition(".")[0] in ("numpy", "copy", "inspect") else source_of(function)
        if source is not None:
            return self.interpret(function, source, args, kwargs)
        if not in_torch(function.__code__):
            self.suspect = self.location() if self.frames else defined_at(function)
        if function not in self.made and (impure := self.world.scan(function, list(args[:1]))) is not None:
            self._impure(impure)
        if home_of(function).startswith("numpy"):
            args, kwargs = concrete(args), concrete(kwargs)
        # Its `is None` would not see through a stand-in.
        args, kwargs = list(map(present, args)), {key: present(value) for key, value in kwargs.items()}
        before = python_random_state()
        result = self.natively(function, *args, **kwargs)
        if python_random_state() != before:
            self._impure(function)
        return result

    def _change_module(self, module: torch.nn.Module, name: str, value: Any = MISSING, persistent: Any = None) -> None:
        """One of `_ON_MODULES`. With `persistent`, it is `register_buffer`."""
        parts = module_parts(module)
        is_persistent = name in parts.buffers and name not in parts.non_persistent
        if persistent is not None and bool(persistent) != is_persistent:
            self.outside_write(f"the set of keys in the state_dict of {type(module).__name__}")
        else:
            self.store_plainly(module, name, value)

    def _impure(self, function: Any) -> None:
        name = getattr(function, "__name__", "this")
        self.recorder.refuse(codes.IMPURE, f"{name}() reads or changes state that can't be recorded")
        self._only_as_in_eager()

    def _call_module(self, module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        parts = module_parts(module)
        if isinstance(module, torch.jit.ScriptModule) and python_class(module) is None:
            return self._opaque(module, args, kwargs, "a loaded or traced script module has no Python source to record")
        for table in HOOK_TABLES if module in self.world else ():
            self.world.read(module, table, getattr(module, table, MISSING))
        args = tuple(args)
        for hook, with_kwargs in parts.pre_hooks:
            result = self.call(self.world.add(hook), [module, args, *([kwargs] if with_kwargs else [])], {})
            if result is not None:
                args, kwargs = result if with_kwargs else (result if isinstance(result, tuple) else (result,), kwargs)
        forward, naming = self.load_attribute(module, "forward"), naming_of(module)
        if naming is not None and self.names_calls:
            output = self._call_named(naming, forward, args, kwargs)
        else:
            output = self.call(forward, args, kwargs)
        for hook, with_kwargs in parts.post_hooks:
            result = self.call(self.world.add(hook), [module, args, *([kwargs] if with_kwargs else []), output], {})
            output = output if result is None else result
        return self.hooked_module(module, parts.backward_hooks, output) if parts.backward_hooks else output

    def hooked_module(self, module: torch.nn.Module, hooks: list[Any], output: Any) -> Any:
        """What a module with backward hooks returns."""
        for where in map(defined_at, hooks):
            message = f"a backward hook on {type(module).__name__} is Python code, which a shipped file can't carry"
            self.recorder.report(codes.HOOK(message, self.location() if where == NOWHERE else where))
        return output

    def _construct(self, cls: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        ordinary = type(cls).__call__ is type.__call__
        if ordinary and type(cls.__new__) is types.FunctionType and not is_library(home_of(cls.__new__)):
            made = self.call(self.class_member(cls, "__new__"), [cls, *args], kwargs)
            if isinstance(made, cls) and python_method(made, "__init__"):
                self.call(self.class_member(type(made), "__init__"), [made, *args], kwargs)
            return made
        plain = ordinary and cls.__new__ is object.__new__
        if not plain or not isinstance(cls.__init__, types.FunctionType) or is_impure(cls):
            if hasattr(cls, "_fields") or issubclass(cls, dict | BaseException):
                return self.natively(cls, *args, **kwargs)
            return self._call_c(cls, args, kwargs)
        instance = object.__new__(cls)
        self.call(self.class_member(cls, "__init__"), [instance, *args], kwargs)
        return instance

    def _call_c(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        home, name = home_of(function), getattr(function, "__name__", type(function).__name__)
        owner = getattr(function, "__self__", None)
        args = [present(arg) for arg in args]
        if not callable(function):
            raise TypeError(f"{function.__class__.__name__!r} object is not callable")
        if is_impure(function) or function in (eval, exec, globals, locals) or (function is vars and not args):
            self._impure(function)
            return function(*concrete(args), **concrete(kwargs))
        if type(function) is weakref.ref and (target := function()) is not None and function in self.world:
            return self.world.add(target)
        if is_cached(owner) and name == "cache_clear":
            return self.outside_write("this cache")
        if name in ("__setattr__", "__delattr__"):
            target, key, *value = [owner, *args] if type(function) is types.MethodWrapperType else args
            if target in self.world and not isinstance(target, torch.Tensor):
                return self.store_plainly(target, spelled(key), value[0] if value else MISSING)
        if isinstance(owner, dict) and name in ("get", "values", "items", "copy"):
            keys = [key for key in (args[:1] if name == "get" else owner) if self.module_behind(owner, key) is not None]
            if keys:
                function = getattr(owner | {key: self.load_item(owner, key) for key in keys if key in owner}, name)
        if name in MUTATORS and isinstance(owner, list | dict | set | collections.deque) and owner in self.world:
            if not self.may_change(owner, f"this {type(owner).__name__}"):
                return self.natively(getattr(owner.copy(), name), *args, **kwargs)
            if args and (name == "setdefault" or (name == "add" and isinstance(owner, set))):
                # A key outlives the recording, and hashing fixes its value anyway.
                args[0] = concrete(args[0])
            for arg in args:
                self.world.note_stored(arg)
        if home in _TRANSPARENT or isinstance(owner, tuple | list | dict):
            takes_text = function in (str, repr, format) or isinstance(owner, str)
            formats = function in (str, repr, format) or (type(owner) is str and name == "format")
            if formats and not kwargs and (text := self.text_of(function, args)) is not None:
                return text
            for arg in args:
                if type(arg) is types.FunctionType and arg not in self.made and self.world.scan(arg, []) is not None:
                    self._impure(arg)
            if takes_text:
                self.pin_devices(args)
            return self.natively(function, *(concrete(args) if takes_text else args), **kwargs)
        if is_functorch_query(function) and self.is_shipping:
            # Whether a tensor is inside `torch.func`, where a file's own operators take care of it.
            return function(*self.recorder.example(args))
        if any(isinstance(leaf, torch.Tensor) for leaf in leaves([args, kwargs])):
            is_extension = type(function) is types.BuiltinFunctionType and not is_library(function.__module__ or home)
            if (
                is_extension
                and self.is_shipping
                and (result := through_extension(self, function, args, kwargs)) is not NotImplemented
            ):
                return result
            return self._opaque(function, args, kwargs, f"{name}() takes a tensor's data out of PyTorch")
        if home.partition(".")[0] == "torch" and not (function in _TORCH_VALUES or _TORCH_QUERY.search(name)):
            raise self.recorder.stop(codes.CONSTRUCT, f"{name}() acts on PyTorch's global state, and can't be recorded")
        self.before_unknown_call(function)
        args, kwargs = concrete(args), concrete(kwargs)
        result = self.natively(function, *args, **kwargs)
        if home.partition(".")[0] == "torch" and _TORCH_QUERY.search(name) and "_log_" not in name and is_plain(result):
            self.world.ask(functools.partial(function, *args, **kwargs), result)
        return result

    def _opaque(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], why: str) -> Any:
        """Refuse the call, but make it if eager would, so that we can go on and find what else is wrong."""
        self.recorder.refuse(codes.ESCAPE, why)
        self._only_as_in_eager()
        return leaving.call_outside(self.recorder, function, args, kwargs)

    def _only_as_in_eager(self) -> None:
        """Called before code runs that can't be undone, and that may trust its arguments."""
        forks = [scope.fork for scope in self.recorder.scopes if scope.fork is not None and scope.undo is not None]
        if not all(fork.is_loop for fork in forks):
            raise Refused
        if forks:
            raise self.recorder.policy.give_up(forks[-1], entirely=True)


def bind_arguments(function: types.FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The function's parameters by name. Unlike `inspect.signature(function)`, this ignores `__wrapped__`."""
    code = function.__code__
    variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if not kwargs and len(args) == code.co_argcount and not code.co_kwonlyargcount and not variadic:
        return dict(zip(code.co_varnames, args, strict=False))
    bare = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    bound = inspect.signature(bare).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
