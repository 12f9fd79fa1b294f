"""Measures the leak of a Function that keeps its output on ctx."""

import gc
import weakref
from typing import Any

from .._contract.call import as_tuple
from .._contract.kept import kept_tensors, size_of
from .._findings.text import in_bytes
from .._torch_private.functions import storage_id
from .mapping import leaves_at
from .subject import Subject, context_of


def measured(subject: Subject) -> str:
    """What is still alive after a call's results are dropped, as a sentence."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with subject.arguments([x.clone() for x in leaves_at(subject.point)], keeps_leaves=True) as args:
            results = as_tuple(subject.function.apply(*args))
        ctx: Any = context_of(results)
        if ctx is None:
            return ""
        kept = {storage_id(tensor): (weakref.ref(tensor), size_of(tensor)) for _, tensor in kept_tensors(ctx)}
        node = weakref.ref(ctx)
        del args, results, ctx
        size = sum(size for tensor, size in kept.values() if tensor() is not None)
    finally:
        if collecting:
            gc.enable()
    gc.collect()
    if (survivor := node()) is not None:
        vars(survivor).clear()
    fate = "until the garbage collector runs" if survivor is None else "and gc.collect() doesn't free them"
    return f". Measured: {in_bytes(size)} stay alive once the results are dropped, {fate}"
