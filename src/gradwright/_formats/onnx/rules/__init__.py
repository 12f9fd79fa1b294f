"""What each ATen operator is in ONNX, with eager's results on NaN, ties, negative integers and empty tensors."""

from . import (
    arithmetic,
    bits,
    conditions,
    convolution,
    derivatives,
    grids,
    indexing,
    layers,
    linalg,
    reductions,
    resampling,
    shapes,
    special,
)
from .table import CONDITIONS, DECOMPOSITIONS, RULES

__all__ = ["CONDITIONS", "DECOMPOSITIONS", "RULES"]
# Importing these fills the tables.
_MODULES = (
    arithmetic,
    bits,
    conditions,
    convolution,
    derivatives,
    grids,
    indexing,
    layers,
    linalg,
    reductions,
    resampling,
    shapes,
    special,
)
