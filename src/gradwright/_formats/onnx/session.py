"""Opens an `.onnx` file in ONNX Runtime. This needs no torch."""

from pathlib import Path
from typing import Any

from ..._findings import codes
from ..._findings.errors import GradwrightError, summary


def open_session(path: Path, *, optimised: bool = True) -> Any:
    """Unless `optimised`, no constants are folded, so none of the file's operators run."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # It would log each error that it raises.
    options.log_severity_level = 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        advice = "Check the path, and that any file of weights is beside it."
        raise GradwrightError(codes.FILE(f"ONNX Runtime can't load {path}: {summary(error)}", help=advice)) from None
