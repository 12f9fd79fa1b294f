"""What each format makes of each construct. Run as a program, this writes the table in docs/formats.md."""

import copy
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from manual_tables import Table
from support import Clip, Spike, assert_equal, function, observe, rand
from torch import nn

import gradwright as gw
from gradwright._formats.table import FORMATS
from gradwright._ship.verify.oracle import Oracle

PAGE = Path(__file__).parent.parent / "docs" / "formats.md"
HEADER = (
    "| Construct | `.pt` | `.pt2` | `.pt2`, `vjp` | `.onnx`, `vjp` | Limit and way out |\n|---|---|---|---|---|---|\n"
)


@dataclass
class Construct:
    """The model is converted for `example`, and then tried on `other`."""

    title: str
    model: Any
    way_out: str = ""
    example: Any = field(default=lambda: rand(3, 4))
    other: Any = field(default=lambda: rand(5, 6, scale=30))


def saving(backward, forward=lambda x: x.round()):
    def run(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    fn = function(run, lambda ctx, grad: backward(grad, *ctx.saved_tensors))
    return lambda x: fn.apply(x * 1)


def in_forward(forward):
    return saving(lambda grad, x: grad * x.cos(), forward)


@dataclass
class Settings:
    width: float
    shape: Any


class Configured(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, settings, mode):
        ctx.save_for_backward(x)
        ctx.settings = settings
        return Spike.apply(x) if mode == "spike" else x

    @staticmethod
    @torch.autograd.function.once_differentiable
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        slope = ctx.settings.shape(ctx.saved_tensors[0] / ctx.settings.width)
        return grad * slope if ctx.needs_input_grad[0] else None, None, None


class Sorted(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return tuple(x.sort(-1))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        return grad.gather(-1, ctx.saved_tensors[0].argsort(-1)) / 2


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.clamp_(min=0))
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


def masked(grad, x):
    grad = grad.clone()
    grad[x > 1] = grad[x > 1] * x[x > 1]
    return grad


def by_rows(grad, x):
    rows = grad.clone()
    for row in range(1, x.size(0)):
        rows[row] += rows[row - 1]
    return rows


def halved(values, x):
    peak = x.abs().max()
    while peak > 1:
        values, peak = values / 2, peak / 2
    return values


def recomputed(grad, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin(), x, grad)[0]


def over_time(x):
    voltage = torch.zeros_like(x[0])
    for frame in x:
        voltage = voltage / 2 + frame - Spike.apply(voltage)
    return voltage


def forces(x):
    return torch.autograd.grad((Spike.apply(x) * x.sin()).sum(), x, create_graph=True)[0]


def saliency(x):
    leaf = x.detach().requires_grad_()
    Spike.apply(leaf).sum().backward()
    return x * leaf.grad


def hooked(x):
    y = Spike.apply(x)
    if y.requires_grad:
        y.register_hook(lambda grad: grad * 2)
    return y * 3


class Keeps(nn.Module):
    def __init__(self, start, update):
        super().__init__()
        self.kept, self.update = start, update

    def forward(self, x):
        self.kept = self.update(self.kept, x.detach())
        return Spike.apply(x + self.kept)


_SETTINGS = Settings(2.0, torch.cos)
CONSTRUCTS = [
    Construct("A backward that is linear in its gradient", lambda x: Spike.apply(x)),
    Construct("A backward that isn't", lambda x: Clip.apply(x)),
    Construct(
        "Nested Functions, config objects, callables, `needs_input_grad`, `once_differentiable`, `custom_fwd`",
        lambda x: Configured.apply(x, _SETTINGS, "spike"),
    ),
    Construct("`setup_context`, several outputs", lambda x: Sorted.apply(x)),
    Construct("`mark_dirty`", lambda x: Dirty.apply(x * 2)),
    Construct("`.item()`, and `math` on it", saving(lambda grad, x: grad / math.sqrt(x.abs().max().item()))),
    Construct("Indexing by a mask", saving(masked)),
    Construct(
        "Random numbers",
        in_forward(lambda x: (x + torch.rand_like(x)).floor()),
        "Another engine would draw others. Pass them as an input.",
    ),
    Construct("`torch.autograd.grad` in backward", saving(recomputed)),
    Construct("A Function's `if` on values", saving(lambda grad, x: grad / x if x.max() > 10 else grad)),
    Construct(
        "A Function's `if` on sizes",
        in_forward(lambda x: x * 2 if x.size(0) > 4 else x * 3),
        'The side is the example\'s. `backend="native"` keeps both in a `.pt2`.',
    ),
    Construct("A loop over a size, in forward", in_forward(lambda x: by_rows(x, x))),
    Construct("A loop on values, in forward", in_forward(lambda x: halved(x, x))),
    Construct(
        "A loop over a size, in backward",
        saving(by_rows),
        'It is unrolled. `backend="native"` keeps it.',
    ),
    Construct("A loop on values, in backward", saving(halved)),
    Construct(
        "NumPy or SciPy in a Function",
        in_forward(lambda x: torch.from_numpy(np.sort(x.detach().numpy()))),
        'Use [`backend="python"`](python.md), except for ONNX.',
    ),
    Construct("The model's `if` on values", lambda x: Spike.apply(x) if x.max() > 10 else x * 2),
    Construct(
        "The model's loop over time",
        over_time,
        "It is unrolled, unless you [ask for any length](#loops-over-time).",
    ),
    Construct(
        "The model's loop on values",
        lambda x: halved(Spike.apply(x), x),
        "Move it into a Function, or leave out `vjp`.",
    ),
    Construct("`torch.autograd.grad` in the model (forces)", forces),
    Construct("`backward()` and `.grad` in the model", saliency, "Use `torch.autograd.grad`."),
    Construct("State of a fixed shape", Keeps(torch.zeros(()), lambda kept, x: kept + x.mean()), "Pass `state=`."),
    Construct(
        "State that takes the batch's shape",
        Keeps(None, lambda kept, x: x if kept is None else kept + x),
        "Pass `state=`.",
    ),
    Construct(
        "Another rank or dtype",
        lambda x: Spike.apply(x),
        "Ship a file for each, or ship to `.pt`.",
        other=lambda: rand(2, 3, 4, dtype=torch.float64),
    ),
    Construct("A gradient hook of plain tensor code", hooked),
]


def _converted(model, example, suffix, vjp, folder):
    """The loaded file, and whether it has native operators. This spares the fresh process that `ship` starts."""
    path = folder / f"model{suffix}"

    def verify_here(oracle, staged, libraries):
        return oracle.verify_saved(FORMATS[suffix], str(staged))

    with mock.patch.object(Oracle, "verify_fresh", verify_here):
        shipment = gw.ship(model, example, path, vjp=vjp)
    return gw.load(path), any(each.backend == "native" for each in shipment.functions)


def cell(construct, suffix, vjp, folder):
    """A wrong result fails here."""
    torch.manual_seed(0)
    model, example, other = copy.deepcopy(construct.model), construct.example(), construct.other()
    try:
        loaded, native = _converted(model, example, suffix, vjp, folder)
    except gw.Unsupported:
        return "refused"
    if vjp:
        torch.manual_seed(0)
        outputs = model(other)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        cotangent = torch.randn_like(outputs[0])
        expected = (*outputs, *torch.autograd.grad(outputs[0], other, cotangent))
    else:
        expected = observe(model, (other,))
    torch.manual_seed(0)
    try:
        actual = loaded(other.detach(), cotangent) if vjp else observe(loaded, (other,))
    except Exception:
        return "guarded"
    assert_equal(actual, expected, rtol=1e-4, atol=1e-4)
    return "native" if native else "yes"


def row(construct, folder):
    kinds = [(".pt", False), (".pt2", False), (".pt2", True), (".onnx", True)]
    cells = [cell(construct, suffix, vjp, folder) for suffix, vjp in kinds]
    assert bool(construct.way_out) == bool({"refused", "guarded"} & set(cells)), (construct.title, cells)
    return f"| {' | '.join([construct.title, *cells, construct.way_out])} |\n"


documented = Table(PAGE, HEADER).parts

if __name__ == "__main__":
    Table(PAGE, HEADER).write(row, CONSTRUCTS)
