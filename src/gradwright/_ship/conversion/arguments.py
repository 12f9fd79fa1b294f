"""Checks the arguments of `gw.ship`, `gw.script` and `gw.export`, before any slow work."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..._backends.choice import check_backend
from ..._capture.signature import is_ordinary
from ..._capture.traces import Example
from ..._findings import codes
from ..._findings.errors import GradwrightError, Unsupported
from ..._findings.finding import method_at
from ..._objects.functions import applied_function, uncompiled, unwrap_op
from ..._objects.members import modules_of, tensors_of
from ..._objects.trees import leaves

_NO_VALUES = "is on the meta device, and has no values to record or to compare with eager"


def model_as_written(model: Any) -> Any:
    """`model`, or its original if it is compiled."""
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise GradwrightError(codes.USAGE(f"the model is {given}", help="Pass an nn.Module or a function."))
    model = uncompiled(model)
    for path, module in modules_of(model):
        name = f"`{'.'.join(path)}`" if path else "the model"
        if uncompiled(module) is not module:
            message = f"{name} is a result of gw.compile, and can't be shipped as a part of another model"
            advice = "Put the original module in its place. gw.compile of the whole model can be shipped."
            raise Unsupported(codes.USAGE(message, method_at(uncompiled(module)), help=advice))
        if isinstance(module, torch.fx.GraphModule) and hasattr(module, "range_constraints"):
            advice = "Ship the original model. gw.save writes a loaded one again, in the same format."
            raise Unsupported(codes.USAGE(f"{name} is the module of an exported program", help=advice))
    for path, tensor in tensors_of(model).items():
        if tensor.is_meta:
            advice = "Give the model real weights first, as with load_state_dict(weights, assign=True)."
            raise Unsupported(codes.USAGE(f"`{'.'.join(path)}` {_NO_VALUES}", method_at(model), help=advice))
    try:
        if not isinstance(model, torch.jit.ScriptModule):
            inspect.signature(getattr(model, "forward", model))
    except (ValueError, TypeError):
        message = f"Python can't tell the parameters of {getattr(model, '__name__', 'the model')}"
        raise GradwrightError(
            codes.USAGE(message, help="Call it from a function of your own, and pass that.")
        ) from None
    return model


def examples_from(model: Any, inputs: Any, kwargs: Any) -> list[Example]:
    several = inputs if type(inputs) is list else [inputs]
    if not several or not all(
        isinstance(item, tuple) or (item is inputs and torch.is_tensor(item)) for item in several
    ):
        advice = "Pass a tuple of positional arguments, or a list of such tuples for several examples."
        if isinstance(inputs, dict):
            advice += " Keyword arguments go in `kwargs=`."
        given = "a list, but not of tuples" if type(inputs) is list else f"a {type(inputs).__name__}"
        raise GradwrightError(codes.USAGE(f"`inputs` is {given}", help=advice))
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(type(key) is str for key in kwargs)):
        given = "a dict with a key that is no name" if isinstance(kwargs, Mapping) else f"a {type(kwargs).__name__}"
        raise GradwrightError(codes.USAGE(f"`kwargs` is {given}", help='Give a dict, as in kwargs={"mask": mask}.'))
    examples = [Example((item,) if torch.is_tensor(item) else tuple(item), dict(kwargs or {})) for item in several]
    for leaf in leaves([(example.args, example.kwargs) for example in examples]):
        if not (is_ordinary(leaf) if torch.is_tensor(leaf) else type(leaf) in (int, float, bool, str, type(None))):
            where = method_at(model)
            raise Unsupported(codes.SIGNATURE(f"an input is a {type(leaf).__name__} that a file can't take", where))
        if torch.is_tensor(leaf) and leaf.is_meta:
            raise Unsupported(codes.USAGE(f"an input {_NO_VALUES}", help="Give an example with real values."))
    return examples


def check_options(backend: Any, order: Any, vjp: Any = False, state: Any = ()) -> None:
    if not isinstance(backend, str):
        raise GradwrightError(codes.USAGE(f"`backend` is a {type(backend).__name__}", help="Give a back end's name."))
    check_backend(backend)
    if type(order) is not int or order < 0:
        raise GradwrightError(
            codes.USAGE(f"`order` is {order!r}", help="Give the highest derivative, or 0 for inference only.")
        )
    if not isinstance(vjp, int | None):
        raise GradwrightError(codes.USAGE(f"`vjp` is a {type(vjp).__name__}", help="Give True or False."))
    state = () if state is None else state
    is_collection = isinstance(state, Collection) and not isinstance(state, str | torch.Tensor)
    if not is_collection or not all(isinstance(name, str) for name in state) or len(set(state)) < len(state):
        advice = 'Give a list of different names, as in state=["neuron.voltage"].'
        raise GradwrightError(codes.USAGE(f"`state` is {state!r}", help=advice))


def stand_ins_from(given: Any) -> dict[Any, Any]:
    """`replace`, with each Function as its class, and each method as its plain function."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(map(callable, (*given, *given.values()))):
        advice = "Map each Function, function, method or module class to its stand-in, as in replace={Kernel: twin}."
        raise GradwrightError(codes.USAGE("`replace` is not a dict of things that can be called", help=advice))
    found = {}
    for original, stand_in in given.items():
        if isinstance(original, torch.nn.Module) or (inspect.ismethod(original) and not _is_of_class(original)):
            advice = "Give its class, or the class's method. The stand-in then takes the object as its first argument."
            raise GradwrightError(codes.USAGE("`replace` has a single object, or its bound method", help=advice))
        found[applied_function(original) or getattr(original, "__func__", original)] = unwrap_op(stand_in)
    return found


def _is_of_class(method: Any) -> bool:
    return isinstance(method.__self__, type) or applied_function(method) is not None
