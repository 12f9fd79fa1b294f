"""The ways in which a tensor's data leaves PyTorch. Each is refused, and none may harm the process.

Code that has a tensor's memory may pass it to a C kernel, which trusts its caller. So such code goes on only with what
eager would have given it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._findings import codes
from ..._objects.trees import tree_map
from ..recorder import Recorder, Refused
from ..symbols import Sym, Symbolic

# The methods and attributes that give an address. Nothing but a kernel has a use for one, so capture ends there.
ADDRESSES = frozenset(
    """data_ptr const_data_ptr storage untyped_storage _typed_storage __dlpack__ __cuda_array_interface__
    _cdata""".split()  # noqa: SIM905
)
# The methods that give the values, perhaps in the tensor's own memory.
VALUES = frozenset(("numpy", "tolist", "apply_", "map_", "map2_", "__array__", "__reduce_ex__"))


def stop_at_address(recorder: Recorder, spelling: str) -> BaseException:
    return recorder.stop(codes.ESCAPE, f"{spelling} hands a tensor's memory to code that can't be recorded")


def call_outside(recorder: Recorder, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make a call that has been refused, so that capture can go on and find what else is wrong.

    It gets the examples themselves. They live as long as the recording does, and later code sees what it writes.
    """

    def example(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return recorder.example(leaf).detach()
        return leaf.example if type(leaf) is Sym else leaf.concrete() if isinstance(leaf, Symbolic) else leaf

    # A write that was left out may have been the one that made room in a workspace.
    missed_a_write = any(finding.code == codes.SIDE_EFFECT.number for finding in recorder.findings)
    if recorder.may_be_off_path or missed_a_write:
        raise Refused
    return function(*tree_map(example, list(args)), **tree_map(example, kwargs))
