"""`gw.compile`: picks what to make of its argument."""

import functools
from typing import Any

import torch

from .._backends.choice import check_backend
from .._findings import codes
from .._findings.errors import Unsupported
from .._objects.functions import uncompiled, unwrap_op
from .callables import CompiledCallable
from .modules import compile_module
from .op import Op


def compile(function: Any = None, *, backend: str = "auto") -> Any:
    """Compile a Function, or every Function that a model applies. It is also a decorator, with or without arguments.

    A `torch.autograd.Function` gives an `Op`. An `nn.Module` gives a module that shares all of its state with the
    original, and any other callable gives a callable. The original is left as it was.

    With `backend="auto"`, a Function that can't be compiled runs as it is, with one warning. With "native" or
    "portable" its first call raises `Unsupported` instead. With "python", a Function runs as it is, and is one operator
    to `torch.compile`.
    """
    check_backend(backend)
    if function is None:
        return functools.partial(compile, backend=backend)
    target = uncompiled(unwrap_op(function))
    if isinstance(target, type) and issubclass(target, torch.autograd.Function):
        if backend != "python":
            return Op(target, backend)
        # It imports torch.compile, which takes seconds.
        from .python_op import PythonOp

        return PythonOp(target)
    if backend == "python":
        message = 'backend="python" is for one Function: the others in a model gain nothing from it'
        advice = 'Put @gw.compile(backend="python") on the class of the Function that uses NumPy.'
        raise Unsupported(codes.USAGE(message, help=advice))
    if isinstance(target, staticmethod | classmethod):
        return type(target)(compile(target.__func__, backend=backend))
    if isinstance(target, type) or not callable(target):
        given = f"the class {target.__name__}" if isinstance(target, type) else f"a {type(target).__name__}"
        message = f"gw.compile takes a subclass of torch.autograd.Function, a module or a function, and got {given}"
        raise Unsupported(
            codes.USAGE(message, help="Compile an instance of a model, or put @gw.compile on its forward.")
        )
    if isinstance(target, torch.autograd.Function) and not isinstance(target, torch.nn.Module):
        name = type(target).__name__
        raise Unsupported(codes.USAGE(f"gw.compile got an instance of {name}", help=f"Pass the class: {name}."))
    if isinstance(target, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        message = "TorchScript doesn't call its Functions from Python, so gw.compile can't reach them"
        raise Unsupported(codes.USAGE(message, help='Compile the Python model, or ship it with backend="native".'))
    if isinstance(target, torch.nn.Module):
        return compile_module(target, backend)
    return CompiledCallable(target, backend)
