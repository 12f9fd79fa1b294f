"""Picks the back end of each Function."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from .._findings import codes
from .._findings.errors import GradwrightError, Unsupported
from .._findings.finding import Location
from .._ir.facts import runs_autograd
from .._ir.graph import walk
from .._ir.program import Opaque, Program
from .native.host.generate import generate
from .native.libraries.library import Library
from .nested import twice_differentiable
from .portable import plan as portable

BACKENDS = ("auto", "portable", "native", "python")


@dataclass(frozen=True)
class Lowered:
    """The programs of one captured Function, each with its portable plan, native library or Python."""

    backend: str
    parts: tuple[tuple[Program, portable.Plan | Library | Opaque], ...]
    # What the parts were made from, where that is not those programs.
    sources: tuple[Program, ...] = ()

    def assumptions(self, stopper: str) -> list[str]:
        """`stopper` is the operator by which the format makes a portable Function's second derivative raise."""
        found = [text for program in self.sources or dict(self.parts) for text in program.assumptions]
        for _, part in self.parts:
            if isinstance(part, portable.Plan) and part.program.forward_only:
                found.append("a gradient through it raises an error about igamma; ship with order=1 to get one")
            elif isinstance(part, portable.Plan):
                found += portable.higher_assumptions(part.higher, stopper)
        return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Overwrites:
    """Where the model may overwrite an argument or result of a Function before its backward has run, if it may."""

    anyhow: Location | None = None
    # In a way that leaves the tensor's version as it is, as through `.data`.
    unversioned: Location | None = None


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise GradwrightError(codes.USAGE(f"there is no back end {backend!r}", help=f"Use one of {BACKENDS}."))


def uses_cuda(backend: str) -> bool:
    """Whether it has CUDA kernels. They have yet to pass `make test-gpu` on a GPU, so the user must ask for them."""
    return backend == "native"


def _portable(programs: Sequence[Program], order: int, overwrites: Overwrites) -> Lowered:
    first = programs[0]
    if all(map(portable.always_raises, programs)):
        raise Unsupported(
            codes.NOT_PORTABLE(f"the backward of {first.name} raises, and would do so in forward", first.location)
        )
    for node in (node for program in programs for node in walk(program.forward)):
        if runs_autograd(node):
            raise Unsupported(codes.NOT_PORTABLE(f"the forward of {first.name} uses autograd", node.location))
    plans = [portable.plan(program, order) for program in programs]
    if overwrites.anyhow and any(plan.misses_writes for plan in plans):
        reason = (
            f"this overwrites a tensor that {first.name} returns or keeps on ctx, and stock operators would miss it"
        )
        raise Unsupported(codes.NOT_PORTABLE(reason, overwrites.anyhow))
    if overwrites.unversioned and any(plan.copied for plan in plans):
        reason = f"this changes a tensor that the backward of {first.name} reads, and stock operators would miss it"
        raise Unsupported(codes.NOT_PORTABLE(reason, overwrites.unversioned))
    return Lowered("portable", tuple(zip(programs, plans, strict=True)))


def lower(
    programs: Sequence[Program],
    backend: str,
    order: int,
    overwrites: Overwrites | None = None,
    *,
    is_named: bool = True,
) -> Lowered:
    """Raises `Unsupported` if `backend` can't give the Function's derivatives up to `order`.

    It `is_named` if the user has asked for it.
    """
    if programs[0].opaque is not None:
        return Lowered("python", ((programs[0], programs[0].opaque),))
    write = functools.partial(generate, for_cuda=is_named and uses_cuda(backend))
    if order > 1 and any(program.nested_call for program in programs):
        made = [twice_differentiable(program, order) if program.nested_call else program for program in programs]
        if backend == "portable":
            where = next(program.nested_call for program in programs if program.nested_call)
            raise Unsupported(codes.NOT_PORTABLE("a second derivative passes through a Function in a backward", where))
        return Lowered("native", tuple(zip(programs, map(write, made), strict=True)), tuple(made))
    if backend != "native":
        try:
            return _portable(programs, order, overwrites or Overwrites())
        except Unsupported:
            if backend == "portable":
                raise
    return Lowered("native", tuple((program, write(program)) for program in programs))
