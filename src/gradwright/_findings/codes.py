"""The codes of findings, each with the way out that usually applies."""

from dataclasses import dataclass

from .finding import NOWHERE, Finding, Location


@dataclass(frozen=True)
class Code:
    number: str
    kind: str
    help: str = ""
    severity: str = "error"

    def __call__(
        self,
        message: str,
        cause: Location | None = None,
        *,
        help: str = "",
        related: tuple[Location, ...] = (),
        severity: str = "",
    ) -> Finding:
        cause = None if cause == NOWHERE else cause
        return Finding(self.kind, self.number, severity or self.severity, message, cause, related, help or self.help)


ESCAPE = Code("GW101", "unsupported", "Compute this with torch operations, so that it can be recorded.")
SIDE_EFFECT = Code(
    "GW102", "unsupported", "Keep the state in a tensor, such as a buffer of the model, and update that in place."
)
IMPURE = Code("GW103", "unsupported", "Draw random numbers with torch, and pass any other changing value as an input.")
HOOK = Code(
    "GW104",
    "unsupported",
    "Move the hook's code into the backward of a torch.autograd.Function whose forward returns x.view_as(x).",
)
CONSTRUCT = Code("GW105", "unsupported", "Write this with plain torch operations on tensors and numbers.")
NOT_PORTABLE = Code("GW106", "unsupported", 'Use backend="auto" or backend="native".')
TOO_LARGE = Code("GW107", "unsupported", "Write the loop over a tensor's size, or as whole-tensor operations.")
SIGNATURE = Code("GW108", "unsupported", "Pass and return tensors, numbers, strings, None, and containers of those.")
EAGER_FAILS = Code("GW109", "bad-example", "Make the model run on this example in eager PyTorch first.")
MISMATCH = Code("GW110", "mismatch", "Look for state or values from outside torch that change between calls.")
BUILD = Code(
    "GW111",
    "build",
    "Install a C++20 compiler (Debian, Ubuntu: `apt install g++`; Fedora: `dnf install gcc-c++`;"
    " macOS: `xcode-select --install`), or set CXX to one.",
)
FILE = Code("GW112", "file", "")
USAGE = Code("GW113", "usage", "")
TORCH_CHANGED = Code("GW120", "torch", "")
