"""Times forward and backward on a GPU, beside eager and torch.compile. `make bench-gpu` runs it, and prints a table."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn

import gradwright as gw

sys.path.insert(0, str(Path(__file__).with_name("speed")))
from functions import CASES, SIZES, Triangle
from networks import convnet, image_batch, seeded

DEVICE = "cuda:0"
FUNCTIONS = ("triangle", "arctangent", "learned_step", "mish", "rms_norm", "neuron")
ROUNDS, SECONDS_PER_TURN, WARM_UPS = 9, 0.02, 4
# By norm, since a last bit can flip a spike or a quantiser's step.
TOLERANCE = 0.02
OURS = "gradwright"
CONTENDERS = {
    "eager": lambda call: call,
    OURS: lambda call: gw.compile(call, backend="native"),
    "torch.compile": lambda call: torch.compile(call, dynamic=False),
    "reduce-overhead": lambda call: torch.compile(call, dynamic=False, mode="reduce-overhead"),
}


class SpikingNetwork(nn.Module):
    """Two layers of leaky integrate-and-fire neurons, as a loop over time. The reset passes no gradient."""

    def __init__(self, inputs=128, neurons=1024, classes=10):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(inputs, neurons), nn.Linear(neurons, neurons)])
        self.decode = nn.Linear(neurons, classes)

    def forward(self, x):
        for layer in self.layers:
            currents = layer(x)
            voltage, spikes = torch.zeros_like(currents[0]), []
            for current in currents.unbind():
                voltage = 0.9 * voltage + current
                spikes.append(Triangle.apply(voltage - 1.0))
                voltage = voltage * (1 - spikes[-1].detach())
            x = torch.stack(spikes)
        return self.decode(x.mean(0))


def on_device(arg):
    return arg.detach().to(DEVICE).requires_grad_(arg.requires_grad) if torch.is_tensor(arg) else arg


def function_cell(case, size):
    args = tuple(map(on_device, case.arguments(size)))
    sources = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
    seed = torch.randn_like(args[0])

    def applied(*given):
        return case.function.apply(*given)

    def step_of(name):
        call = CONTENDERS[name](case.function if name == OURS else applied)
        return lambda: torch.autograd.grad(call(*args), sources, seed)

    return step_of


def model_cell(make, x, labels):
    model, x, labels = seeded(make).to(DEVICE), x.to(DEVICE), labels.to(DEVICE)
    parameters = list(model.parameters())

    def step_of(name):
        call = CONTENDERS[name](model)
        return lambda: torch.autograd.grad(nn.functional.cross_entropy(call(x), labels), parameters)

    return step_of


def cells():
    """The whole steps come first, since they matter most if time runs out."""
    yield "spiking step", model_cell(SpikingNetwork, torch.randn(32, 32, 128), torch.randint(10, (32,)))
    yield "quantised step", model_cell(convnet, *image_batch())
    for label, size in reversed(SIZES.items()):
        for case in CASES:
            if case.name in FUNCTIONS:
                yield f"{case.name}, {label}", function_cell(case, size)


def seconds(step, repeats):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def race(step_of, names):
    """The median seconds of each contender. They take turns, after each has been checked against the first."""
    steps, expected = {}, None
    for name in names:
        step = step_of(name)
        for _ in range(WARM_UPS):
            gradients = torch.cat([gradient.flatten() for gradient in step()])
        expected = gradients if expected is None else expected
        if not (gradients - expected).norm() <= TOLERANCE * expected.norm():
            print(f"{name} is left out: its gradients differ from eager's", file=sys.stderr)
            continue
        steps[name] = step, max(1, round(SECONDS_PER_TURN / seconds(step, 3)))
    rounds = [{name: seconds(*each) for name, each in steps.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in steps}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-seconds", type=float, default=330, help="torch.compile is left out after this long")
    deadline = time.monotonic() + parser.parse_args().compile_seconds
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    torch.manual_seed(0)
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float32. Microseconds for forward and backward.\n"
    )
    print(f"| | {' | '.join(CONTENDERS)} | eager / {OURS} |\n|---|{'---:|' * (len(CONTENDERS) + 1)}")
    is_right = True
    for label, step_of in cells():
        names = list(CONTENDERS) if time.monotonic() < deadline else ["eager", OURS]
        # Otherwise its limit on recompiling would be reached, and it would quietly run as eager.
        torch.compiler.reset()
        times = race(step_of, names)
        is_right &= OURS in times
        texts = [f"{times[name] * 1e6:,.0f}" if name in times else "" for name in CONTENDERS]
        gain = f"{times['eager'] / times[OURS]:.2f}" if OURS in times else ""
        print(f"| {label} | {' | '.join(texts)} | {gain} |", flush=True)
    sys.exit(0 if is_right else "gradwright's gradients differ from eager's")


if __name__ == "__main__":
    main()
