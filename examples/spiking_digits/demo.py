"""Trains a compiled spiking network, ships it, and goes on training the file where the model's code doesn't exist."""

import io
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import torch
import training
from model import SpikingNet

import gradwright as gw


def stock_failure(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.jit.save(torch.jit.script(model), io.BytesIO())
        except RuntimeError as error:
            return "RuntimeError: " + str(error).strip().partition(". ")[0]
    return "It works in this version of PyTorch."


def step_times(models, pixels, labels):
    """The median seconds of forward + backward for each model. They take turns."""
    samples = [[] for _ in models]
    for _ in range(200):
        for model, times in zip(models, samples, strict=True):
            start = time.perf_counter()
            training.loss_of(model, pixels, labels).backward()
            times.append(time.perf_counter() - start)
    return map(statistics.median, samples)


def main():
    sys.stdout.reconfigure(line_buffering=True)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = SpikingNet()
    pixels, labels = (part[: training.BATCH] for part in training.digits()[0])
    print("1. Train a spiking network on handwritten digits. The first time, this builds the runtime: half a minute.")
    compiled = gw.compile(model)
    print(f"   accuracy after 1 epoch: {training.train(compiled, 1):.1%}")
    eager, fast = step_times([model, compiled], pixels, labels)
    print("   forward + backward of the whole network, on one thread:")
    print(f"   eager {eager * 1e3:.2f} ms, gw.compile {fast * 1e3:.2f} ms: {eager / fast:.1f}x as fast")
    print(f"\n2. Try stock torch.jit.save.\n   {stock_failure(model)}")

    with tempfile.TemporaryDirectory() as folder:
        print("\n3. Ship it with native operators.")
        path = os.path.join(folder, "digits.pt")
        shipment = gw.ship(model, pixels, path, backend="native")
        for function in shipment.functions:
            print(f"   {function.name}: {function.backend}")
        print(f"   equal to eager in {len(shipment.verified.matched)} trials, in a fresh process")

        print("\n4. Go on training the file, in a process that has none of the model's code.")
        shutil.copy(training.__file__, folder)
        subprocess.run([sys.executable, "training.py", "digits.pt", "20"], cwd=folder, check=True)


if __name__ == "__main__":
    main()
