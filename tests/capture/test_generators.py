"""Generators and other iterators are as lazy as in Python, and loops over them are still staged."""

import functools
import itertools
import sys
import threading
import types

import pytest
import torch
from support import assert_matches, capture, function, rand, recorded

import gradwright as gw

INPUTS = [(3, 4, 1.0), (1, 2, 1.0), (6, 5, 300.0), (4, 3, 0.01)]


def late_binding(ctx, x):
    terms = (x * k for k in (1, 2))
    x = x.clamp(max=100)
    return sum(terms)


def late_binding_over_rows(ctx, x):
    scale = x.new_ones(())
    rows = (row * scale for row in x)
    scale = x.abs().max().clamp(min=10) / 10
    return x + sum(rows)


def scaled_rows(rows, state):
    for row in rows:
        if row.sum() > 0:
            yield row * state[0]
        else:
            yield -row


def consumer_changes_what_the_generator_reads(ctx, x):
    state, total = [x.new_ones(())], x[0] * 0
    for row in scaled_rows(x, state):
        total = total + row
        state[0] = state[0] / 2
    return x + total


def each_item_is_used_before_it_is_overwritten(ctx, x):
    y = x.clone()
    return sum(y.mul_(2) for _ in range(3))


def any_stops_early(ctx, x):
    y = x.clone()
    return y * (1 + any(y.div_(4).abs().max() < 5 for _ in range(3)))


def all_stops_before_an_error(ctx, x):
    return x * (1 + all(x.size(0) > 2 if k == 0 else x[2].sum() > -1e9 for k in range(2)))


def all_of_many(ctx, x):
    parts = [x * k for k in range(40)]
    return x * (1 + all(part.abs().max() < 500 for part in iter(parts)))


def filtered_rows(ctx, x):
    total = x[0] * 0
    for index, row in enumerate(row * 2 for row in x if row.sum() > 0):
        total = total + row * index
    return x + total


def two_clauses(ctx, x):
    return x + sum(a * b for a in x for b in x)


def zipped(ctx, x):
    total = x[0] * 0
    for index, (a, b) in enumerate(zip((row.sin() for row in x), reversed(x), strict=False), x.size(1)):
        total = total + a * b * index
    return x + total


def leaves_early(ctx, x):
    total = x[0] * 0
    for row in (row.abs() for row in x):
        if total.sum() > 3:
            break
        total = total + row
    return x + total


def listed(ctx, x):
    return torch.stack(list(scaled_rows(x, [2.0])))


def running_sums(x):
    total = x[0] * 0
    return (total := total + row for row in x)


def assigns_in_a_scope_that_has_ended(ctx, x):
    return torch.stack([row * index for index, row in enumerate(running_sums(x))])


def used_up(ctx, x):
    rows = (row * 2 for row in x)
    return x + sum(rows) + sum(rows)


def halvings(x):
    while True:
        yield (x := x / 2)


def endless(ctx, x):
    first = next(x * k for k in itertools.count(2) if k % 3 == 0)
    a, b = itertools.islice(map(torch.sin, halvings(x)), 2)
    return first + a - b


def used_on_one_side_only(ctx, x):
    terms = (x * k for k in (1, 2))
    return sum(terms) if x.abs().max() > 50 else x.clone()


def is_a_real_generator(ctx, x):
    return x * isinstance((row for row in x), types.GeneratorType)


def a_message_with_an_effect(ctx, x):
    factors = iter((2, 3))
    print(f"skipped {next(factors)}", y := x + 1)
    return y * next(factors)


@pytest.mark.parametrize("engine", ["interpreter", "portable"])
@pytest.mark.parametrize(
    "forward",
    [
        late_binding,
        late_binding_over_rows,
        consumer_changes_what_the_generator_reads,
        each_item_is_used_before_it_is_overwritten,
        any_stops_early,
        all_stops_before_an_error,
        all_of_many,
        filtered_rows,
        two_clauses,
        zipped,
        leaves_early,
        listed,
        assigns_in_a_scope_that_has_ended,
        used_up,
        endless,
        used_on_one_side_only,
        is_a_real_generator,
        a_message_with_an_effect,
    ],
)
def test_one_recording_serves_other_sizes_and_values(forward, engine):
    fn = function(forward)
    apply = recorded(fn, engine, rand(3, 4))
    for rows, columns, scale in INPUTS:
        assert_matches(apply, fn.apply, rand(rows, columns, scale=scale))


def advanced_on_one_side(ctx, x):
    factors = iter((2.0, 3.0))
    if x.abs().max() < 50:
        x = x * sum(factors)
    return x + sum(factors)


def resumed_after_any(ctx, x):
    flags = (x.abs().max() < k for k in (50, 5000, 1e9))
    return x * (any(flags) + len(list(flags)))


def advanced_in_a_loop(ctx, x):
    factors = itertools.count(1)
    for _ in range(x.size(0) - 2):
        x = x * sum(itertools.islice(factors, 1))
    return x.clone()


def zipped_with_itself(ctx, x):
    rows = (row for row in x)
    return x + sum(a - b for a, b in zip(rows, rows, strict=False))


def zip_takes_one_more(ctx, x):
    y = x.clone()
    for a, b in zip((row.add_(1) for row in y), range(3), strict=False):
        a.mul_(b)
    return y


def appends_to_what_it_runs_over(ctx, x):
    rows, total = [row for row in x], x[0] * 0  # noqa: C416
    for row in rows:
        total = total + row
        if row.abs().max() > 50:
            rows.append(row / 100)
    return x + total


@pytest.mark.parametrize(
    "forward",
    [
        advanced_on_one_side,
        resumed_after_any,
        advanced_in_a_loop,
        zipped_with_itself,
        zip_takes_one_more,
        appends_to_what_it_runs_over,
    ],
)
def test_a_position_that_depends_on_the_inputs_is_guarded(forward):
    fn, x = function(forward), rand(3, 4)
    apply = recorded(fn, "interpreter", x)
    assert_matches(apply, fn.apply, x)
    with pytest.raises(RuntimeError, match="assuming that"):
        apply(rand(6, 5, scale=300))


def test_a_search_without_an_end_is_followed_for_a_while():
    fn = function(lambda ctx, x: x * any(x.abs().max() < k for k in itertools.count()))
    apply = recorded(fn, "interpreter", rand(3))
    assert_matches(apply, fn.apply, rand(5, scale=30))
    with pytest.raises(RuntimeError, match="assuming that"):
        apply(torch.tensor([1e6]))


def test_a_loop_without_an_end_is_refused(monkeypatch):
    monkeypatch.setattr("gradwright._capture.python.loops.MAX_ITERATIONS", 500)
    with pytest.raises(gw.Unsupported, match="runs more than"):
        capture(function(lambda ctx, x: x * len(sorted(k for k in itertools.count()))), rand(3))


def test_any_of_sizes_needs_no_branch():
    (program,) = capture(function(lambda ctx, x: x * any(n % 2 == 1 for n in x.shape)), rand(3, 4)).programs
    assert not any(node.blocks for node in program.forward.nodes)


@pytest.mark.parametrize("take", [next, lambda items: sum(itertools.islice(items, 1)), lambda items: items.__next__()])
def test_an_iterator_from_outside_is_refused_and_left_alone(take):
    steps = enumerate(itertools.count(5))
    numbers = map(sum, steps)
    with pytest.raises(gw.Unsupported, match="this iterator"):
        capture(function(lambda ctx, x: x * take(numbers)), rand(3))
    assert next(steps) == (0, 5)


def test_a_generator_that_backward_would_use_up_is_refused():
    def forward(ctx, x):
        ctx.factors = (k for k in (2, 3))
        return x.clone()

    with pytest.raises(gw.Unsupported, match="second backward"):
        capture(function(forward, lambda ctx, grad: grad * sum(ctx.factors)), rand(3))


def test_what_c_code_reads_from_the_items_is_watched():
    options = [types.SimpleNamespace(rank=1, gain=2.0), types.SimpleNamespace(rank=2, gain=3.0)]
    op = gw.compile(
        function(lambda ctx, x: x * max((o for o in options), key=lambda o: o.rank).gain), backend="portable"
    )
    assert op(torch.ones(1)).item() == 3
    options[0].rank = 5
    assert op(torch.ones(1)).item() == 2


def test_a_lock_is_released_when_a_recording_starts_over():
    lock = threading.Lock()

    def forward(ctx, x):
        assert not lock.locked()
        with lock:
            return x * {"a": 1, "b": 2}["a" if x.sum() > 0 else "b"]

    capture(function(forward), rand(3))
    assert not lock.locked()


def test_a_keyword_that_is_given_twice_is_an_error():
    def forward(ctx, x):
        if x.abs().max() > 50:
            return x.clamp(min=0, **{"min": 1})
        return x.clone()

    with pytest.raises(RuntimeError, match="assuming that"):
        recorded(function(forward), "interpreter", rand(3))(torch.tensor([100.0]))


def test_an_exit_on_the_side_not_taken_does_not_end_the_process():
    def forward(ctx, x):
        if x.isnan().any():
            sys.exit(1)
        return x.clone()

    with pytest.raises(RuntimeError, match="assuming that"):
        recorded(function(forward), "interpreter", rand(3))(torch.tensor([torch.nan]))


gain = 3.0


def shadows_a_global(ctx, x):
    rows = [gain * 2 for gain in x]
    return torch.stack(rows) * gain * functools.reduce(lambda a, b: a + gain, (1, 2))


def test_the_variable_of_a_comprehension_stays_inside_it():
    fn = function(shadows_a_global)
    assert_matches(recorded(fn, "interpreter", rand(3, 4)), fn.apply, rand(5, 2))


GENERIC = """
def doubled[T](x: T) -> T:
    return x * 2 if x.abs().max() > 50 else x

class Scaler[T]:
    def scale[U](self, x: U) -> U:
        return x * len(T.__name__ + U.__name__)

def forward(ctx, x):
    def halved[T: float, *Rest](y: T, by: T = 2) -> T:
        return y / by if y.abs().max() > 50 else y + 1

    return halved(Scaler().scale(doubled(x)))
"""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters came with Python 3.12")
def test_generic_functions_are_interpreted(tmp_path):
    (tmp_path / "generic.py").write_text(GENERIC)
    scope = {"__name__": "generic"}
    exec(compile(GENERIC, str(tmp_path / "generic.py"), "exec"), scope)
    fn = function(scope["forward"])
    assert_matches(recorded(fn, "interpreter", rand(3)), fn.apply, rand(5, scale=300))
