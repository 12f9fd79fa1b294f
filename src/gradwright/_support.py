"""One clear error for a torch whose private APIs are not the ones that we know. Importing this doesn't import torch."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

from ._findings import codes
from ._findings.errors import GradwrightError, Unsupported, summary
from ._findings.finding import Finding
from ._findings.text import neutral
from ._torch_private import changes
from ._version import __version__

_warned = threading.Event()


class TorchChanged(Unsupported):
    """A private API of PyTorch is gone, or behaves in another way."""


def changed(detail: str) -> Finding:
    oldest, newest = (f"{major}.{minor}" for major, minor in (changes.OLDEST, changes.NEWEST))
    message = (
        f"gradwright {__version__} is tested with torch {oldest} to {newest}, and torch {changes.torch_version()}"
        f" differs in something that it relies on: {detail}"
    )
    return codes.TORCH_CHANGED(message, help=f'Upgrade gradwright, or install a tested torch: "torch=={newest}.*".')


def change_behind(error: BaseException) -> Finding | None:
    """The change in torch that has led to `error`, if one has."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if isinstance(cause, TorchChanged):
            return cause.findings[0]
        if changes.is_from_a_change(cause):
            return changed(summary(cause))
        seen.append(cause)
        # Our own errors often hide their cause. Another's context may be something that was dealt with.
        cause = cause.__cause__ or (cause.__context__ if isinstance(cause, GradwrightError) else None)
    return None


def raise_if_from_change(error: BaseException) -> None:
    """For code that is about to blame `error` on the user's model."""
    if finding := change_behind(error):
        raise TorchChanged(finding) from error


@contextlib.contextmanager
def changes_explained() -> Iterator[None]:
    """Whatever a change in torch makes the block raise becomes `TorchChanged`."""
    try:
        yield
    except TorchChanged:
        raise
    except Exception as error:
        raise_if_from_change(error)
        raise


def require_torch(job: str) -> None:
    """Raises if "ship", "compile", "check" or "doctor" can't trust this torch. Its code must be imported already."""
    with changes_explained():
        if name := changes.missing_name():
            raise TorchChanged(changed(f"there is no {name}"))
        if not changes.is_tested_torch():
            from ._torch_private import rehearsal

            if reason := rehearsal.failure(job):
                raise TorchChanged(changed(reason))


def warn_of_change(finding: Finding, stacklevel: int) -> None:
    """Once for the process, however many Functions there are. `stacklevel` counts from the caller."""
    if not _warned.is_set():
        _warned.set()
        warnings.warn(neutral(f"gradwright runs the model as it is:\n{finding}"), stacklevel=stacklevel + 1)
