"""What each ATen operator is in ONNX, with eager's results on NaN, ties, negative integers and empty tensors."""

import importlib
import pkgutil

from .table import CONDITIONS, DECOMPOSITIONS, RULES

__all__ = ["CONDITIONS", "DECOMPOSITIONS", "RULES"]

# Importing each module here fills the tables.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
