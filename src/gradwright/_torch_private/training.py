"""The private parts of sharding, compiling and graph nodes that the doctor's accounts of a run need."""

import math
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

# Looked up on dynamo's finished graph, just before that is handed to the compiler: (module, class, method).
GRAPH_HANDED_OVER = ("torch._dynamo.output_graph", "OutputGraph", "call_user_compiler")


def is_sharded(value: Any) -> bool:
    """Whether `value` is a DTensor."""
    module = sys.modules.get("torch.distributed.tensor._api")
    return type(value) is getattr(module, "DTensor", None)


def local_part(value: Any) -> Any:
    """This rank's piece of a DTensor, which can be read with no word to the other ranks. Anything else as it is."""
    return value._local_tensor if is_sharded(value) else value


def gathered_twin(value: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """For FSDP2's record of a parameter: the shard that optimizers have, and the whole that graphs have."""
    if type(value).__name__ != "FSDPParam" or "_unsharded_param" not in vars(value):
        return None
    return value.sharded_param, value._unsharded_param


def result_size(node: Any) -> int | None:
    """How many elements a node's only result has. None if it has several."""
    records = node._input_metadata
    return math.prod(records[0].shape) if len(records) == 1 and not records[0].is_nested_tensor else None


def result_dtype(node: Any) -> torch.dtype:
    return node._input_metadata[0].dtype  # type: ignore[no-any-return]


def is_compiled(node: Any) -> bool:
    return str(node.name()).startswith("CompiledFunction")


def compiled_function(graph: Any) -> CodeType:
    """The code that dynamo's `graph` was traced from."""
    return graph.root_tx.f_code  # type: ignore[no-any-return]


def traced_operations(graph: Any) -> Iterator[tuple[str, tuple[Any, ...], list[tuple[str, int]]]]:
    """The name and arguments of each operation in it, with its files and lines, the innermost first."""
    for node in graph.graph.nodes:
        if node.op in ("call_function", "call_method"):
            frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
            name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
            yield name, node.args, [(file, int(line)) for file, line in reversed(frames)]
