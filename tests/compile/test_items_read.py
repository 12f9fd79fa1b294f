"""Between forward and backward, only a change to an item that backward reads raises."""

import types

import pytest
import torch
from fusing import from_text
from support import function, rand

import gradwright as gw

KEEP = "ctx.given = given\nreturn x.clone()"


def gradient_after(change, reading, place):
    """`reading` is an expression of `table`."""
    table = {"inner": {"gain": 2.0, "steps": 0}, "gains": [2.0, 5.0], "name": "gain", "steps": 0}
    spelling = {"argument": "ctx.given", "attribute": "ctx.given.table"}[place]
    fn = from_text("x, given", KEEP, f"table = {spelling}\nreturn grad * ({reading}), None")
    x = rand()
    output = gw.compile(fn, backend="native")(x, table if place == "argument" else types.SimpleNamespace(table=table))
    change(table)
    return torch.autograd.grad(output, x)[0].item()


def count(table):
    table["steps"] += 1
    table["inner"]["steps"] += 1
    table["gains"][1] = 7.0


def change_the_gain(table):
    table["inner"]["gain"] = table["gains"][0] = table["absent"] = 3.0


places = pytest.mark.parametrize("place", ["argument", "attribute"])


@places
@pytest.mark.parametrize(
    "reading",
    ["table['inner']['gain']", "table['inner'][table['name']]", "table['gains'][0]", "table.get('absent', 2)"],
)
def test_only_the_items_that_are_picked_count(reading, place):
    assert gradient_after(count, reading, place) == 2
    with pytest.raises(gw.Unsupported, match="changed after the compiled forward"):
        gradient_after(change_the_gain, reading, place)


@places
@pytest.mark.parametrize(
    "other",
    [
        "sum(table['inner'].values())",
        "(lambda gain, steps: steps)(**table['inner'])",
        "sum(table['gains'][1:])",
        "torch.tensor(table['gains']).sum()",
        "sum(map(table['inner'].get, ['steps']))",
        "sum(map(lambda key: table[key], ['steps']))",
        "sum(gain for gain in table['gains'])",
    ],
)
def test_any_other_use_reads_it_all(other, place):
    with pytest.raises(gw.Unsupported, match="changed after the compiled forward"):
        gradient_after(count, f"table['inner']['gain'] * table['gains'][0] + {other}", place)


def test_a_counter_beside_the_slope_in_a_global():
    settings, x = {"slope": 2.0, "steps": 0}, rand()
    op = gw.compile(function(lambda ctx, x: x.clone(), lambda ctx, grad: grad * settings["slope"]))
    output = op(x)
    settings["steps"] += 1
    assert torch.autograd.grad(output, x)[0] == 2 and op.backend == "native"


def test_an_inner_dict_that_forward_leaves_on_ctx():
    settings, x = {"inner": {"slope": 2.0}, "steps": 0}, rand()

    def forward(ctx, x):
        ctx.own = settings["inner"]
        return x.clone()

    output = gw.compile(function(forward, lambda ctx, grad: grad * ctx.own["slope"]))(x)
    settings["steps"] += 1
    assert torch.autograd.grad(output, x, retain_graph=True)[0] == 2
    settings["inner"]["slope"] = 3.0
    with pytest.raises(gw.Unsupported, match="changed after the compiled forward"):
        torch.autograd.grad(output, x)
