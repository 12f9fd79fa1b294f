"""What the doctor costs: step time beside a plain run and detect_anomaly, and its own memory over 10,000 steps.

Run it with `make bench-doctor`. Each timed run is 300 steps from a fresh model, the first deep steps included.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import statistics
import time
import tracemalloc
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import gradwright as gw

STEPS, TURN = 300, 10


class Recurrent(nn.Module):
    """A gated cell, written out, over 32 time steps."""

    def __init__(self, width=32):
        super().__init__()
        self.gates, self.candidate = nn.Linear(8 + width, width), nn.Linear(8 + width, width)
        self.out, self.width = nn.Linear(width, 4), width

    def forward(self, series):
        state = series.new_zeros(series.size(0), self.width)
        for x in series.unbind(1):
            both = torch.cat([x, state], 1)
            gate = torch.sigmoid(self.gates(both))
            state = gate * state + (1 - gate) * torch.tanh(self.candidate(both))
        return self.out(state)


class Transformer(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Embedding(100, width)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 128, batch_first=True) for _ in range(2)))
        self.out = nn.Linear(width, 4)

    def forward(self, tokens):
        return self.out(self.layers(self.embed(tokens)).mean(1))


def convnet():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(*block(3, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 16, 4))


MODELS = {
    "RNN cell loop": (Recurrent, lambda: torch.randn(16, 32, 8)),
    "transformer": (Transformer, lambda: torch.randint(100, (16, 32))),
    "convnet": (convnet, lambda: torch.randn(64, 3, 16, 16)),
    # The same networks on a quarter of the data, where the doctor's fixed cost weighs more.
    "transformer, tiny batch": (Transformer, lambda: torch.randint(100, (8, 16))),
    "convnet, tiny batch": (convnet, lambda: torch.randn(16, 3, 16, 16)),
}
CONTENDERS = {"plain": contextlib.nullcontext, "doctor": gw.watch, "detect_anomaly": torch.autograd.detect_anomaly}


def steps(build, batch):
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    while True:
        x = batch()
        loss = F.cross_entropy(model(x), torch.randint(4, (len(x),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss


def contend(contender, model, turns):
    """Runs TURN steps whenever it is told to, and answers with the time so far. Entering and leaving count."""
    for _, _ in zip(range(5), steps(*MODELS[model]), strict=False):
        pass
    seconds = 0.0
    turns.recv()
    start = time.perf_counter()
    with CONTENDERS[contender]() as report:
        for step, loss in zip(range(1, STEPS + 1), steps(*MODELS[model]), strict=False):  # noqa: B007
            if step % TURN == 0 and step < STEPS:
                seconds += time.perf_counter() - start
                turns.send(None)
                turns.recv()
                start = time.perf_counter()
    turns.send((seconds + time.perf_counter() - start, loss.item(), report and report.findings))


def race(model):
    """The contenders take short turns, each in a process of its own, so that a busy machine slows all alike."""
    context, pipes, results = multiprocessing.get_context("fork"), {}, {}
    for contender in CONTENDERS:
        pipes[contender], theirs = context.Pipe()
        context.Process(target=contend, args=(contender, model, theirs), daemon=True).start()
    time.sleep(1)
    for _ in range(STEPS // TURN):
        for contender, pipe in pipes.items():
            pipe.send(None)
            results[contender] = pipe.recv()
    assert len({loss for _, loss, _ in results.values()}) == 1, "the results differ"
    assert not results["doctor"][2], results["doctor"][2]
    return {contender: seconds for contender, (seconds, _, _) in results.items()}


def speed(rounds):
    print(f"| Model | Plain step | Doctor | `detect_anomaly` |\n|{'---|' * 4}")
    for model in MODELS:
        runs = [race(model) for _ in range(rounds)]
        ratios = [statistics.median(run[key] / run["plain"] for run in runs) for key in list(CONTENDERS)[1:]]
        plain = statistics.median(run["plain"] for run in runs) / STEPS
        print(f"| {model} | {plain * 1000:.1f} ms | {ratios[0]:.2f}x | {ratios[1]:.2f}x |", flush=True)


def memory():
    tracemalloc.start()
    with gw.watch():
        loop = steps(lambda: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), lambda: torch.randn(4, 8))
        for step in range(1, 10_001):
            next(loop)
            if step in (1000, 2000, 5000, 10_000):
                gc.collect()
                print(f"Python memory after {step:,} steps: {tracemalloc.get_traced_memory()[0] / 1000:.0f} kB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="each ratio is the median of this many (default: 5)")
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    # Imports are no part of a step.
    next(steps(*MODELS["convnet"]))
    warnings.filterwarnings("ignore", "Anomaly Detection")
    speed(parser.parse_args().rounds)
    memory()
