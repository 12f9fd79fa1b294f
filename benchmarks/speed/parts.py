"""The parts of the benchmark. Each yields rows of measurements."""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import networks
import torch
from contenders import CONTENDERS
from functions import CASES, SIZES, Triangle
from timing import race

import gradwright as gw


def _cases(options):
    return [case for case in CASES if options.k in case.name]


def _differentiable(args):
    return [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]


def _forward_and_backward(apply, args, sources, seed):
    output = apply(*args)
    return output, *torch.autograd.grad(output, sources, seed)


def _arguments(case, size):
    """The first is no leaf, as an activation isn't."""
    torch.manual_seed(0)
    first, *rest = case.arguments(size)
    return first.clone(), *rest


def functions(options):
    for case in _cases(options):
        for label in options.sizes:
            args = _arguments(case, SIZES[label])
            x, seed = args[0].detach(), torch.randn_like(args[0])
            ways = {name: make(case, args) for name, make in CONTENDERS.items() if name in options.contenders}
            steps = {
                name: functools.partial(_forward_and_backward, apply, args, _differentiable(args), seed)
                for name, apply in ways.items()
                if apply
            }
            seconds = race(steps, {"copy": lambda x=x, seed=seed: (x.clone(), seed.clone())})
            row = {"function": case.name, "size": label, "seconds": seconds}
            # The two copies move four arrays.
            copy = seconds.pop("copy")
            if label == "4 M" and not case.transcendental:
                row["bandwidth"] = (case.arrays / seconds["native"]) / (4 / copy)
            yield row


def _training_step(model, batch):
    # A rate of zero does the optimizer's work, and keeps the contenders' weights equal.
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.0)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss, *(parameter.grad for parameter in parameters)

    return step


def _peak_bytes(step):
    """The most that the tensors of one step take at a time, beyond those that were there before it."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def training(options):
    """Both compilers start from an empty cache, but for gradwright's runtime."""
    # Only this part needs those packages.
    import packages

    ways = {"eager": lambda model: model, "`gw.compile`": gw.compile, "`torch.compile`": torch.compile}
    subjects = [
        ("snnTorch network", packages.LeakyLayers, packages.frames_batch()),
        ("Brevitas perceptron", packages.four_bit_perceptron, packages.vector_batch()),
        ("recurrent spiking network", networks.SpikingNetwork, networks.spiking_batch()),
        ("quantised convnet", networks.convnet, networks.image_batch()),
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"GRADWRIGHT_CACHE_DIR": f"{folder}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        gw.compile(Triangle)(torch.ones(1))
        for name, make, batch in (subject for subject in subjects if options.k in subject[0]):
            steps = {key: _training_step(wrap(networks.seeded(make)), batch) for key, wrap in ways.items()}
            if make is networks.convnet:
                # Its gradients under `torch.compile` aren't eager's, even roughly.
                del steps["`torch.compile`"]
            first = {key: timeit.timeit(step, number=4) for key, step in steps.items()}
            seconds, peak = race(steps, roughly=["`torch.compile`"]), {key: _peak_bytes(steps[key]) for key in steps}
            yield {"model": name, "seconds": seconds, "first": first, "peak": peak}


def _bytes_held(apply, case):
    """What a call leaves allocated, once its caller has let go of the tensors and made the next call."""
    leaf, *rest = case.arguments(SIZES["65,536"])
    apply(leaf.clone(), *rest)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        node = apply(leaf.clone(), *rest).grad_fn
        apply(leaf.clone(), *rest)
    held = sum(event.self_cpu_memory_usage for event in profile.events())
    del node
    return held


def memory(options):
    for case in _cases(options):
        held = {name: _bytes_held(CONTENDERS[name](case, ()), case) for name in ("eager", "native")}
        yield {"function": case.name, "bytes": held}


class _Applying(torch.nn.Module):
    def __init__(self, function, rest):
        super().__init__()
        self.function, self.numbers = function, [arg for arg in rest if not torch.is_tensor(arg)]
        tensors = (torch.nn.Parameter(arg.detach(), arg.requires_grad) for arg in rest if torch.is_tensor(arg))
        self.tensors = torch.nn.ParameterList(tensors)

    def forward(self, x):
        return self.function.apply(x, *self.tensors, *self.numbers)


def _inference(model, x):
    with torch.no_grad():
        return (model(x),)


def files(options):
    subjects = []
    for case in _cases(options):
        x, *rest = case.arguments(SIZES["65,536"])
        if CONTENDERS["portable"](case, (x, *rest)):
            subjects.append((case.name, _Applying(case.function, rest), x, None))
    for name, make, batch in [
        ("recurrent spiking network", networks.SpikingNetwork, networks.spiking_batch()),
        ("quantised convnet", networks.convnet, networks.image_batch()),
    ]:
        subjects += [(name, networks.seeded(make), batch[0], batch)] * (options.k in name)
    for name, model, x, batch in subjects:
        with tempfile.TemporaryDirectory() as folder:
            gw.script(model, x, backend="portable").save(path := f"{folder}/model.pt")
            models = {"eager": model, "portable": torch.jit.load(path)}
        seed = torch.randn_like(x)
        steps = {
            key: _training_step(each, batch)
            if batch
            else functools.partial(_forward_and_backward, each, [x], _differentiable([x, *each.parameters()]), seed)
            for key, each in models.items()
        }
        inference = race({key: functools.partial(_inference, each, x) for key, each in models.items()})
        yield {"model": name, "inference": inference, "training": race(steps)}


def first_call(contender, name):
    """In a new process: prints the seconds from asking for the Function to be compiled to its first result."""
    (case,) = (case for case in CASES if case.name == name)
    args = case.arguments(SIZES["65,536"])
    start = time.perf_counter()
    CONTENDERS[contender](case, args)(*args)
    print(time.perf_counter() - start)


def builds(options):
    def run(contender, name, **folders):
        code = f"import parts; parts.first_call({contender!r}, {name!r})"
        environment = {**os.environ, **{key: str(folder) for key, folder in folders.items()}}
        return float(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment))

    def anew(name, cache):
        for library in cache.glob("*/lib*.so"):
            if "gradwright_runtime" not in library.name:
                library.unlink()
        return run("native", name, GRADWRIGHT_CACHE_DIR=cache)

    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder, "gradwright")
        yield {"runtime": run("native", "triangle", GRADWRIGHT_CACHE_DIR=cache)}
        for name in ("triangle", "rms_norm"):
            # Inductor keeps its precompiled header in the temporary folder, whatever its cache is.
            empty = Path(folder, name)
            empty.mkdir()
            seconds = {
                "torch.compile": run("torch.compile", name, TORCHINDUCTOR_CACHE_DIR=empty, TMPDIR=empty),
                "native": statistics.median(anew(name, cache) for _ in range(3)),
                "native, cached": run("native", name, GRADWRIGHT_CACHE_DIR=cache),
            }
            yield {"function": name, "seconds": seconds}


# The first two are run for each number of threads, and the others on one.
PARTS = {part.__name__: part for part in (functions, training, memory, files, builds)}
THREADED = ("functions", "training")
