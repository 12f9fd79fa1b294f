"""The exceptions of the public API."""

from .finding import Finding


class GradwrightError(Exception):
    """Base of our exceptions. `findings` says what is wrong, the root cause first."""

    # Pickles and tracebacks name it by its public home.
    __module__ = "gradwright"

    def __init__(self, *findings: Finding) -> None:
        self.findings = list(dict.fromkeys(findings))
        super().__init__(*self.findings)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.findings))


class Unsupported(GradwrightError):
    """A refusal: the result could not have matched eager PyTorch."""

    __module__ = "gradwright"


class Mismatch(GradwrightError):
    """A failed verification: the result did not match eager PyTorch."""

    __module__ = "gradwright"


def summary(error: BaseException) -> str:
    """One line for any exception. TorchScript puts the reason last, under a traceback of its own."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    if "TorchScript interpreter" in lines[0]:
        return lines[-1].removeprefix("builtins.")
    return f"{type(error).__name__}: {lines[0]}"


def drop_own_frame(error: BaseException) -> None:
    """Takes the caller out of the traceback, if it then uses a bare `raise`. Python 3.10 puts it back."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
