"""A second forward, between a call and its backward, must not change that call's gradient."""

import ast
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._contract import codes, source
from .._contract.call import is_differentiable
from .._contract.observe import observing
from .._findings.finding import Finding
from .mapping import Gradients, noise
from .outcome import same
from .subject import Subject
from .watched import Watch


def _other_values(arg: Any) -> Any:
    if type(arg) is float:
        return 0.7 * arg or 0.3
    return 1.3 * arg * noise(arg, 1) if is_differentiable(arg) and not arg.is_sparse else arg


def _scaled(arg: Any) -> Any:
    """For a forward that needs its input to stay positive, or symmetric."""
    return 0.7 * arg if is_differentiable(arg) else arg


def _other_options(arg: Any) -> Any:
    return not arg if type(arg) is bool else max(arg - 1, 1 - arg) if type(arg) is int else arg


def _smaller(arg: Any) -> Any:
    return arg[1:] if isinstance(arg, torch.Tensor) and arg.dim() and len(arg) > 1 else arg


def _own_copy(arg: Any) -> Any:
    """State in an object that the caller passes is the caller's to keep apart."""
    with contextlib.suppress(Exception):
        return arg if isinstance(arg, torch.Tensor) else copy.deepcopy(arg)
    return arg


def _interrupted(subject: Subject, change: Callable[[Any], Any], cotangents: Gradients) -> Gradients | None:
    """The gradient of a call after which another was made. None if its backward then raises."""
    # Both calls see the same parameters.
    kept = subject.ties.reached_slots()
    other = subject.variant(tuple(arg if i in kept else change(_own_copy(arg)) for i, arg in enumerate(subject.args)))
    with subject.running(subject.point) as run:
        if _runs(other):
            subject.reseed()
            with contextlib.suppress(Exception):
                return run.pull_back(cotangents)
            return None
    # It may have stored half of its state before it failed, which would prove nothing.
    return _alone(subject, cotangents)


def _runs(subject: Subject) -> bool:
    with contextlib.suppress(Exception), subject.running(subject.point, seed=1, afresh=False):
        return True
    return False


def _alone(subject: Subject, cotangents: Gradients) -> Gradients:
    subject.state.restore()
    with subject.running(subject.point) as run:
        subject.reseed()
        return run.pull_back(cotangents)


def judge(subject: Subject) -> Iterator[Finding]:
    cotangents = subject.cotangents()
    expected = _alone(subject, cotangents)
    assigned = subject.state.changed()
    # Other sizes and options could crash an extension, so they are tried only where forward is seen to keep state.
    for change in (_other_values, _scaled, *((_other_options, _smaller) if assigned else ())):
        subject.state.restore()
        with observing(listener := Watch(subject.function), also=subject.function):
            found = _interrupted(subject, change, cotangents)
        if (found is not None and same(expected, found)) or not same(expected, _alone(subject, cotangents)):
            continue
        named = [finding for finding in listener.findings if finding.code == codes.SHARED_STATE.number]
        forward = subject.function.forward
        stores = (
            node
            for node in source.nodes(forward)
            for target in source.targets(node)
            if any(name and name in ast.unparse(target) for name in assigned)
        )
        message = f"{subject.name} keeps state outside ctx: a second forward changes the gradient of the first"
        yield named[0] if named else codes.SHARED_STATE(message, source.at(forward, next(stores, None)))
        return
