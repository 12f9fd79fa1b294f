"""Runs trials on a model and says what happened.

As a program, it does that to a shipped file in a process that has torch and nothing else of ours or the user's:

    python trial_runner.py MODEL TRIALS CALL

So it imports nothing from gradwright, and trials and results are plain data. Only for a file that runs Functions as
Python does it import their code, and gradwright to load them.
"""

import collections
import contextlib
import dataclasses
import functools
import gc
import importlib
import io
import json
import os
import random
import sys
import typing
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

# What the program prints when it has written a call to its file, and when a trial has no more calls.
CALL_DONE, TRIAL_DONE = b"gradwright: call done\n", b"gradwright: trial done\n"
# Its exit status if the file can't be loaded.
UNLOADABLE = 3


def _map(function: Callable[[torch.Tensor], Any], tree: Any, *, plain: bool = False) -> Any:
    """`_objects.trees.tree_map` for tensors. With `plain`, the containers become what a file returns in their place."""
    if isinstance(tree, dict):
        table = {key: _map(function, item, plain=plain) for key, item in tree.items()}
        return collections.OrderedDict(table) if type(tree) is collections.OrderedDict else table
    if dataclasses.is_dataclass(tree):
        tree = tuple(getattr(tree, field.name) for field in dataclasses.fields(tree))
    if hasattr(tree, "__dict__") and not (callable(tree) or isinstance(tree, torch.Tensor | tuple | list)):
        tree = tuple(_tensors(vars(tree)))
    if not isinstance(tree, tuple | list):
        return function(tree) if isinstance(tree, torch.Tensor) else tree
    items = [_map(function, item, plain=plain) for item in tree]
    if hasattr(tree, "_fields") and not plain:
        return type(tree)(*items)
    return items if type(tree) is list else tuple(items)


def _tensors(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _map(found.append, tree, plain=True)
    return found


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def copies(tree: Any) -> Any:
    return _map(lambda tensor: _copy(tensor).requires_grad_(tensor.requires_grad), tree)


def plain(tree: Any) -> Any:
    """`tree` without any class that another process would have to import."""
    return _map(lambda tensor: tensor, tree, plain=True)


def _accumulated(terms: list[torch.Tensor], sources: list[torch.Tensor], create_graph: bool) -> list[Any]:
    """The gradients by way of `.grad`, which is left as it was."""
    before = [source.grad for source in sources]
    try:
        for source in sources:
            source.grad = None
        torch.autograd.backward(terms, retain_graph=True, create_graph=create_graph)
        return [source.grad for source in sources]
    finally:
        for source, grad in zip(sources, before, strict=True):
            source.grad = grad


def _pull_back(outputs: list[Any], sources: list[torch.Tensor], create_graph: bool, accumulate: bool) -> list[Any]:
    """A gradient or None for each of `sources`. An output may be None too."""
    terms = []
    for number, output in enumerate(outputs, 1):
        if output is not None and output.requires_grad:
            weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(number), dtype=torch.float32)
            terms.append((output.to_dense() * weights.to(output.device, output.dtype)).sum().real)
    if not terms or not sources:
        return [None] * len(sources)
    if accumulate:
        return _accumulated(terms, sources, create_graph)
    # State that the model keeps may still need this graph in the next call.
    return list(torch.autograd.grad(terms, sources, retain_graph=True, create_graph=create_graph, allow_unused=True))


def _member(model: Any, path: list[str]) -> Any:
    return functools.reduce(getattr, path, model)


def _call(model: Any, trial: dict[str, Any], seen: dict[str, Any]) -> None:
    sources: dict[str, torch.Tensor] = {}
    made: dict[int, torch.Tensor] = {}
    leaves = iter(trial["leaves"])

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        is_leaf = next(leaves)
        if id(tensor) not in made:
            copy = made[id(tensor)] = _copy(tensor)
            if tensor.requires_grad and trial["grad"] == "on":
                sources[f"input {len(sources)}"] = copy.requires_grad_()
                made[id(tensor)] = copy if is_leaf else copy.clone()
        return made[id(tensor)]

    args, kwargs = _map(fresh, (trial["args"], trial["kwargs"]))
    modes: dict[str, Any] = {"on": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
    with modes[trial["grad"]]():
        output = (model if trial["method"] == "forward" else getattr(model, trial["method"]))(*args, **kwargs)
    seen["outputs"], seen["arguments afterwards"] = _map(_copy, (output, (args, kwargs)), plain=True)
    members = {".".join(path): _member(model, path) for path in trial["members"]}
    seen["state"] = {name: _copy(tensor) for name, tensor in members.items()}
    sources.update({name: tensor for name, tensor in members.items() if tensor.requires_grad and tensor.is_leaf})
    current = _tensors(output)
    for order in range(1, trial["order"] + 1 if trial["grad"] == "on" else 0):
        with torch.enable_grad():
            current = _pull_back(current, list(sources.values()), order < trial["order"], trial["accumulate"])
        grads = dict(zip(sources, _map(torch.Tensor.detach, current), strict=True))
        seen["gradients" if order == 1 else f"order-{order} gradients"] = grads


def _observed_call(model: Any, trial: dict[str, Any], number: int) -> dict[str, Any]:
    torch.default_generator.manual_seed(number)
    random.seed(number)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(number)
    seen: dict[str, Any] = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _call(model, trial, seen)
    except Exception as error:
        # TorchScript appends a traceback to an error that Python code raised.
        lines = [line for line in str(error).partition("\nAt:\n")[0].splitlines() if line.strip()] or [""]
        in_script = "TorchScript interpreter" in lines[0]
        seen["error"] = lines[-1].removeprefix("builtins.") if in_script else f"{type(error).__name__}: {lines[0]}"
    return seen


def observe(model: Any, trial: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """What each call gave, one at a time, since that is twice the size of the weights. An "error" ends the trial."""
    for number in range(trial["calls"]):
        seen = _observed_call(model, trial, number)
        yield seen
        if "error" in seen:
            return


def observe_file(load: Callable[[], Any], trial: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each trial gets the model as it was saved, and the default dtype of a fresh process."""

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        unoptimised = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        try:
            with contextlib.nullcontext() if trial["optimised"] else unoptimised:
                yield
        finally:
            torch.set_default_dtype(default)

    with settings():
        model = load()
        if trial["training"] is not None:
            model.train(trial["training"])
    calls = observe(model, trial)
    while True:
        # Eager may run between two calls, with the user's own settings.
        with settings():
            seen = next(calls, None)
        if seen is None:
            return
        yield seen


def exported_loader(source: Any) -> Callable[[], Any]:
    """Loading is slow, so all trials get one module, with its tensors put back as they were saved."""
    module = torch.export.load(source).module()
    tables = [
        (owner, owner.named_parameters(recurse=False), owner.named_buffers(recurse=False)) for owner in module.modules()
    ]
    saved = [
        (owner, name, t, _copy(t), t.requires_grad) for owner, *named in tables for table in named for name, t in table
    ]

    def load() -> Any:
        for owner, name, tensor, values, requires_grad in saved:
            if isinstance(tensor, torch.nn.Parameter):
                tensor.data.copy_(values)
            else:
                setattr(owner, name, _copy(values).requires_grad_(requires_grad))
        return module

    return load


def onnx_loader(source: str | bytes) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    def run(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        feeds = {given.name: t.detach().cpu().numpy() for given, t in zip(session.get_inputs(), tensors, strict=True)}
        return tuple(map(torch.as_tensor, session.run(None, feeds)))

    return lambda: run


def loader(suffix: str, source: str | bytes) -> Callable[[], Any]:
    """A function that gives the model as it was saved. `source` is a file's path, or its bytes."""

    def opened() -> Any:
        return io.BytesIO(source) if isinstance(source, bytes) else source

    if suffix == ".onnx":
        importlib.import_module("onnx").checker.check_model(source)
        return onnx_loader(source)
    return exported_loader(opened()) if suffix == ".pt2" else lambda: torch.jit.load(opened())


def why_unloadable(error: Exception, path: str = "the file") -> str:
    reason = str(error).replace(path, "the file").strip().partition("\n")[0]
    return f"{type(error).__name__}: {reason}"


def _hurry() -> None:
    """A third of the time of loading a `.pt2` goes into reading the annotations of the same few classes."""
    gc.set_threshold(50_000)
    read = typing.get_type_hints
    known: dict[tuple[type, int], Any] = {}

    def remembered(subject: Any, *args: Any, **options: Any) -> Any:
        if args or options.keys() != {"globalns"} or not subject.__module__.startswith("torch."):
            return read(subject, *args, **options)
        key = subject, id(options["globalns"])
        return known.get(key) or known.setdefault(key, read(subject, **options))

    typing.get_type_hints = remembered  # type: ignore[assignment]


def main(path: str, trials_path: str, call_path: str) -> None:
    warnings.simplefilter("ignore")
    _hurry()
    with contextlib.suppress(FileNotFoundError), open(f"{path}.ops/manifest.json", encoding="utf-8") as file:
        for name in json.load(file)["libraries"]:
            torch.ops.load_library(os.path.join(f"{path}.ops", name))
    job = torch.load(trials_path, weights_only=True)
    for library in job["libraries"]:
        torch.ops.load_library(library)
    torch.set_num_threads(job["threads"])
    if job["imports"]:
        sys.path[:0] = job["imports"]
        gradwright = importlib.import_module("gradwright")
        try:
            gradwright.load(path)
        except gradwright.GradwrightError as error:
            sys.exit(error.findings[0].message)
    else:
        sys.modules["gradwright"] = None  # type: ignore[assignment]
    try:
        load = loader(os.path.splitext(path)[1], path)
    except Exception as error:
        print(why_unloadable(error, path), file=sys.stderr)
        sys.exit(UNLOADABLE)
    for trial in job["trials"]:
        for seen in observe_file(load, trial):
            torch.save(seen, call_path)
            os.write(1, CALL_DONE)
            # The next call must not overwrite this one before it has been read.
            if not os.read(0, 1):
                return
        os.write(1, TRIAL_DONE)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Python then skips its search for cycles on the way out.
    gc.freeze()
