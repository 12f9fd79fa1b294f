"""Times contenders in turns, after checking each against the first."""

import gc
import statistics
import time

import torch

ROUNDS, SECONDS_PER_TURN = 15, 0.015
# A contender that takes longer than this gets a turn in every third round only.
SLOW = 0.1


def check(name, actual, expected):
    for a, b in zip(actual, expected, strict=True):
        # A sum that cancels keeps the rounding error of its terms.
        slack = 1e-5 * max(1.0, float(b.detach().abs().max()))
        torch.testing.assert_close(a, b, rtol=1e-4, atol=slack, msg=lambda text: f"{name} differs from eager: {text}")


def _seconds(step, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    return (time.perf_counter() - start) / repeats


def race(steps, unchecked=None, roughly=()):
    """The median seconds of each step. They take turns, so that a busy machine slows them alike.

    Each of `steps` returns a sequence of tensors, which must equal those of the first. Those named in `roughly` need
    only be within 2% in their joint norm, since their own rounding can flip a spike or a quantiser's step.
    """
    expected = next(iter(steps.values()))()
    for name, step in steps.items():
        # TorchScript has settled by the third call.
        for _ in range(3):
            actual = step()
        if name in roughly:
            got, wanted = (torch.cat([each.detach().flatten() for each in side]) for side in (actual, expected))
            assert (got - wanted).norm() <= 0.02 * wanted.norm(), name
        else:
            check(name, actual, expected)
    del actual, expected
    steps = steps | (unchecked or {})
    first = {name: min(_seconds(step, 1), _seconds(step, 1)) for name, step in steps.items()}
    times = {name: [] for name in steps}
    gc.collect()
    gc.freeze()
    for turn in range(ROUNDS):
        names = list(steps)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if first[name] < SLOW:
                # This one finds the caches and the allocator as the previous contender left them.
                steps[name]()
            if first[name] < SLOW or turn % 3 == 0:
                times[name].append(
                    _seconds(steps[name], max(2 if first[name] < SLOW else 1, int(SECONDS_PER_TURN / first[name])))
                )
    gc.unfreeze()
    return {name: statistics.median(samples) for name, samples in times.items()}
