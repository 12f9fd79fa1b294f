"""How long `gw.check` takes, on one CPU thread: the median of several calls, without the table of notes."""

import argparse
import statistics
import time

import torch

import gradwright as gw


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.nn.functional.softplus(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


class Float32Only(Softplus):
    @staticmethod
    def forward(ctx, x):
        return Softplus.forward(ctx, x.float())


class OffByAFactor(Softplus):
    @staticmethod
    def backward(ctx, grad):
        return 1.001 * Softplus.backward(ctx, grad)


class OneElementWrong(Softplus):
    @staticmethod
    def backward(ctx, grad):
        result = Softplus.backward(ctx, grad).contiguous()
        result.view(-1)[result.numel() // 3] = 0
        return result


class Spike(Softplus):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(x, gate)
        return x.relu() * gate

    @staticmethod
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        return grad * gate * (x > 0), (grad * x.relu()).sum(0)


# With whether the report should be ok.
CASES = {Softplus: True, Float32Only: True, Spike: True, Gate: True, OffByAFactor: False, OneElementWrong: False}


def seconds(function, shape):
    args = [torch.randn(size, requires_grad=True) for size in (shape, shape[1:])[: 1 + (function is Gate)]]
    start = time.perf_counter()
    report = gw.check(function, args)
    elapsed = time.perf_counter() - start
    assert report.ok == CASES[function], report
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"First call in the process, with our imports: {seconds(Softplus, (4, 5)):.2f} s\n")
    print("| Function | 20 elements | 1,000,000 elements |\n|---|---|---|")
    for function in CASES:
        times = [statistics.median(seconds(function, s) for _ in range(repeats)) for s in ((4, 5), (1000, 1000))]
        print(f"| `{function.__name__}` | {times[0]:.2f} s | {times[1]:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
