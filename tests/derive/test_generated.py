"""Programs that are generated from a seed, against eager: on their example, and on other sizes."""

import importlib.util
import random

import pytest
import torch
from deriving import Derived, assert_like_eager

import gradwright as gw
from gradwright._ir.interpret import GuardFailed

PRELUDE = """
import torch
from torch.nn.functional import dropout, linear
from support import Clip, Spike


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return (x * scale).round()

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        passed = grad.clone()
        passed[x.abs() > 1] = 0
        return passed * scale, (grad * x if ctx.needs_input_grad[1] else None)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * -0.5


def main(frames, start, row, scalar, weight):
"""
# `a` and `b` have the shape of a frame, and `c` may be smaller.
FORMS = """{a} + {c};{a} - {c};{a} * {c};{c} * {a} + {b};{a} / (1 + {c}.abs());{a} * 0.5;{a}.tanh();{a}.relu()
{a}.clamp(-1, 1);{a}.detach();{a}.clone();torch.maximum({a}, {c});torch.where({b} > 0, {a}, {c});Spike.apply({a} - {c})
Spike.apply({a});Scaled.apply({a}, {c});Reverse.apply({a});{a} - {b}.mean(1, keepdim=True);{a} * {b}.amax(0)
linear({a}, weight, row);{a} @ weight;{a}.reshape(-1).sigmoid().view_as({a});({a} > 0).double();{a} * {b}.sum()
{a} * (1 - Spike.apply({b}));{a} + torch.zeros_like({b});{a} * scalar.sigmoid()
dropout({a}, 0.3);{a} + torch.rand_like({b})"""
RARE = ("Clip.apply({a})", "{a}.cumsum(1)", "({a} + 1).mul_({c})", "({a} if {b}.sum() > 0 else {b} * 2)")


def source(seed):
    rng, names, lines = random.Random(seed), ["start"], []

    def expression():
        a, b = rng.choice(names[-3:]), rng.choice(names)
        form = rng.choice(RARE if rng.random() < 0.06 else FORMS.replace("\n", ";").split(";"))
        return form.format(a=a, b=b, c=rng.choice([*names, "row", "scalar"]))

    def statements(count, indent=""):
        for _ in range(count):
            if rng.random() < 0.05:
                lines.extend([f"{indent}with torch.no_grad():", f"{indent}    v{len(lines)} = {expression()} + 1"])
                names.append(f"v{len(lines) - 2}")
            else:
                lines.append(f"{indent}v{len(lines)} = {expression()}")
                names.append(f"v{len(lines) - 1}")

    statements(rng.randrange(4))
    outputs = []
    if rng.random() < 0.7:
        states = [f"state{index}" for index in range(rng.randint(1, 3))]
        firsts = [*names, "torch.zeros_like(start)", "torch.zeros_like(start)"]
        lines.extend(f"{state} = {rng.choice(firsts)}" for state in states)
        lines += ["items, total = [], torch.zeros_like(start)", "filled = torch.zeros_like(frames)"]
        lines += ["for t in range(len(frames)):", "    frame = frames[t]"]
        outer = [*names, *states]
        names += [*states, "frame"]
        for state in states:
            statements(rng.randint(1, 3), "    ")
            lines.append(f"    {state} = {rng.choice([f'{state} * 0.5 + {names[-1]}', names[-1], expression()])}")
        way = rng.choice(["items", "items", "total", "filled"])
        lines.append(
            {"items": "    items.append({})", "total": "    total += {}", "filled": "    filled[t] = {}"}[way].format(
                names[-1]
            )
        )
        outputs.append(f"torch.stack(items, {rng.randrange(3)})" if way == "items" else way)
        names[:] = outer
    statements(rng.randint(1, 6))
    outputs += [names[-1], rng.choice(names)]
    return PRELUDE + "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(outputs)}"])


def program(seed, folder):
    (path := folder / f"generated{seed}.py").write_text(source(seed))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.main


def arguments(seed, trips, batch, width):
    rng = random.Random(seed)
    shapes = (trips, batch, width), (batch, width), (width,), (), (width, width)
    # Halves make ties and kinks common.
    values = [torch.randint(-3, 4, shape, dtype=torch.float64) / 2 for shape in shapes]
    return [value.requires_grad_(rng.random() < 0.7) for value in values]


def run(seed, folder):
    main = program(seed, folder)
    derived = Derived(main, *arguments(seed, 5, 3, 4))
    assert_like_eager(derived, main, *arguments(seed, 5, 3, 4), rtol=1e-6, atol=1e-6)
    for sizes in ((7, 2, 3), (4, 1, 5), (2, 2, 2)):
        try:
            assert_like_eager(derived, main, *arguments(seed, *sizes), rtol=1e-6, atol=1e-6)
        except GuardFailed as error:
            assert "trips" in str(error)


@pytest.mark.parametrize("seed", range(40))
def test_the_derived_blocks(seed, tmp_path):
    run(seed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40, 300))
def test_more_derived_blocks(seed, tmp_path):
    run(seed, tmp_path)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))])
def test_the_built_units(seed, tmp_path):
    main = program(seed, tmp_path)
    compiled = gw.compile(main)
    for sizes in ((5, 3, 4), (7, 40, 33)):
        assert_like_eager(compiled, main, *arguments(seed, *sizes), rtol=1e-6, atol=1e-6)
    assert "not compiled" not in repr(compiled) or "nothing to fuse" in repr(compiled)
