"""How the call of a Function gets into a `.pt2` file, for each back end."""

from collections.abc import Mapping

import torch

from ..._backends.choice import Lowered
from ..._backends.native.libraries import loading
from ..._backends.native.libraries.library import Library
from ..._ir.graph import Call, Kind
from ..._ir.program import Opaque
from ..._objects.trees import tree_map
from ..._torch_private.tracing import quiet_no_grad
from .portable import portable_call
from .python import python_call
from .replay.calls import Applied, CallSite, Style
from .replay.numbers import Held, hold


def _native_call(site: CallSite, library: Library) -> Applied:
    loading.load(library)
    operator = getattr(torch.ops.gradwright, f"{library.operator}_shaped").default
    args = [
        hold(arg).tensor
        if value.kind in (Kind.INT, Kind.FLOAT, Kind.BOOL)
        else tree_map(lambda item: item.tensor.item() if isinstance(item, Held) else item, arg)
        for value, arg in zip(site.program.inputs, site.args, strict=True)
    ]
    like, count = site.outlines(), len(site.program.outputs)
    with quiet_no_grad():
        results = operator(like, *args)
    return Applied(results[:count], results[count:])


def style_for(lowered: Mapping[Call, Lowered]) -> Style:
    def style(site: CallSite) -> Applied:
        part = dict(lowered[site.node].parts)[site.program]
        if isinstance(part, Opaque):
            return python_call(site, part)
        return _native_call(site, part) if isinstance(part, Library) else portable_call(site, part)

    return style
