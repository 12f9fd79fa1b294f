"""Where a NaN or inf was born, and what to do about it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..._findings.finding import Finding, Location
from .. import codes
from ..evidence import rewrite, values
from ..evidence.sites import Site, Stack, place, places
from ..wording import with_code

Reason = Literal["domain", "overflow", "data", "constant", "unknown"]

_LOGS = ("log", "log2", "log10")
ROWS = (
    "softmax",
    "log_softmax",
    "safe_softmax",
    "logsumexp",
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
)
_SPREADS = ("std", "var", "std_mean", "var_mean")
_GROWING = ("exp", "exp2", "expm1", "sinh", "cosh", "prod", "cumprod")
# These can make a NaN or inf from moderate numbers, in forward or in backward.
HAZARDS = frozenset(
    (
        *_LOGS,
        *ROWS,
        *_SPREADS,
        *_GROWING,
        *("log1p", "sqrt", "rsqrt", "pow", "div", "reciprocal", "acos", "asin", "acosh", "atanh", "atan2", "tan"),
        *("logit", "erfinv", "xlogy", "lgamma", "digamma", "hypot", "angle", "kl_div", "ctc_loss", "cdist", "logdet"),
        *(
            "linalg_eigh",
            "linalg_eig",
            "linalg_svd",
            "svd",
            "linalg_slogdet",
            "linalg_qr",
            "corrcoef",
            "cov",
            "normalize",
        ),
    )
)
# These can drop a NaN from forward and leave it in backward, where 0 * NaN is NaN.
HIDERS = frozenset(("nan_to_num", "where", "masked_fill", "masked_select", "nansum", "nanmean", "getitem", "index"))
_ELEMENTWISE = HAZARDS - {*ROWS, *_SPREADS, "prod", "cumprod", "cdist", "kl_div"} | {"add", "sub", "mul", "square"}
_UNINITIALISED = ("empty", "empty_like", "new_empty", "empty_strided", "Tensor", "FloatTensor")
_UNSEEN = (
    "Every operation in Python was followed, so it was made out of sight: in a hook, an extension, torch.func or "
    "TorchScript. Running with PYTORCH_JIT=0 opens up the last."
)


@dataclass(eq=False)
class Origin:
    what: str
    reason: Reason
    # The operation, or for data, the variable.
    operation: str
    stack: Stack
    step: int
    # The operands: "(0)", or " of float32[1]".
    operands: str = ""
    in_backward: bool = False
    # The inf from which this NaN was made.
    parent: "Origin | None" = None
    hidden_by: tuple[str, Site] | None = None
    # For data: where its variable was assigned, and whether we saw all that happened to it since.
    assigned: Location | None = None
    certain: bool = True
    # A Function of the user's, and where its backward is.
    function: Location | None = None
    dtype: str = ""
    # Whether a GradScaler had scaled the loss.
    scaled: bool = False
    # The numbers from `operand_values`.
    numbers: Sequence[float] = ()

    @property
    def first_operand(self) -> float:
        """NaN if it isn't known."""
        return self.numbers[0] if self.numbers and self.operands else math.nan

    @property
    def root(self) -> "Origin":
        """An inf is to blame for the NaN that it leads to, unless it was put there on purpose, as in a mask."""
        parent = self.parent.root if self.parent else None
        on_purpose = parent is None or parent.reason == "constant" or (parent.reason, parent.what) == ("data", "-inf")
        return self if parent is None or (on_purpose and self.operation in ROWS) else parent


def _number(value: Any) -> str:
    return "NaN" if value != value else f"{value:.4g}"


def operand_values(operation: str, operands: Sequence[Any], result: torch.Tensor) -> tuple[str, list[float]]:
    """As text and as numbers: the elements behind the first bad one, or else the shape and range of the input."""
    numbers = [v for v in operands[:2] if isinstance(v, int | float) or values.is_readable(v)]
    tensors = [v.detach() for v in operands if values.is_float(v)]
    if operation in _ELEMENTWISE and numbers and result.numel() and not result.is_complex():
        bad = result.detach().isnan() if values.worst(result) == "NaN" else ~result.detach().isfinite()
        index = tuple(bad.nonzero()[0].tolist())
        try:
            picked = [v.detach().expand(result.shape)[index].item() if torch.is_tensor(v) else v for v in numbers]
            return f"({', '.join(map(_number, picked))})", picked
        except RuntimeError:
            pass
    first = next((v for v in operands if isinstance(v, torch.Tensor)), None)
    if first is None:
        return "", []
    peak = max(map(values.largest, tensors), default=0.0)
    if operation in ROWS and any(tensor.isneginf().any() for tensor in tensors):
        return " of a row that is all -inf", [peak]
    return f" of {values.describe(first)}" + (f" with values up to {_number(peak)}" if peak else ""), [peak]


def classify(operation: str, what: str, numbers: Sequence[float], dtype: torch.dtype) -> Reason:
    """For a result that isn't finite, from operands that are."""
    peak = max(map(abs, numbers), default=0.0)
    if operation in _GROWING or peak > math.sqrt(torch.finfo(dtype).max) / 100:
        return "domain" if operation == "div" and numbers[-1] == 0 else "overflow"
    if operation == "div":
        return "domain" if not numbers or numbers[-1] == 0 else "overflow"
    if operation == "pow" and what != "NaN" and numbers and numbers[0] != 0:
        return "overflow"
    return "domain" if what == "NaN" or operation in HAZARDS else "overflow"


def _domain_advice(origin: Origin) -> str:
    name, site = origin.operation, origin.stack[0] if origin.stack else None
    tiny, near = ("1e-4", "1e-3") if origin.dtype == "float16" else ("1e-12", "1e-6")
    near = "1e-2" if origin.dtype == "bfloat16" else near

    def guard(index: int, wrap: Callable[[str], str]) -> str | None:
        return rewrite.guarded_operand(site, name, index, wrap)

    if origin.function is not None:
        return "Run gw.check on this Function with such values. Guard its backward where the derivative isn't finite."
    if name in (*_LOGS, "sqrt", "rsqrt", "pow") and origin.first_operand < 0 and not origin.hidden_by:
        return (
            "The operand is negative. If it is learnt, pass it through softplus or exp: a clamp would stop it for good."
        )
    if name in (*_LOGS, "sqrt", "rsqrt", "pow"):
        advice = "Keep the operand above zero." + (
            " For a softmax or sigmoid, use log_softmax or logsigmoid." if name == "log" else ""
        )
        return with_code(advice, guard(0, lambda x: f"{x}.clamp(min={tiny})"))
    if name in ("acos", "asin", "atanh", "erfinv"):
        edit = guard(0, lambda x: f"{x}.clamp(-1 + {near}, 1 - {near})")
        return with_code("Keep the operand strictly between -1 and 1.", edit)
    if name in ("div", "reciprocal") and not (len(origin.numbers) > 1 and origin.first_operand == 0):
        return "Skip the case of a zero divisor. For a count, use .clamp(min=1): an epsilon gives a huge result."
    if name == "div":
        edit = guard(1, lambda x: f"({x} + {'1e-4' if origin.dtype == 'float16' else '1e-8'})")
        return with_code("Keep the divisor away from zero, or skip the case in which it is zero.", edit)
    if name in _SPREADS and not origin.in_backward:
        edit = rewrite.with_keyword(site, [name], "correction", 0)
        return with_code("One value has no unbiased spread. Drop such a batch, or use the biased form.", edit)
    if name in ROWS:
        return "Leave one entry of each row unmasked, or mask with torch.finfo(dtype).min in place of -inf."
    if name == "ctc_loss":
        edit = rewrite.with_keyword(site, [name], "zero_infinity", True)
        advice = (
            "An input is shorter than its labels need: one frame for each, and one more between two equal ones. Look "
            "at the lengths after any downsampling, and drop such samples or give them no loss with zero_infinity=True."
        )
        return with_code(advice, edit)
    is_mean = name in ("mean", "nanmean", "median") or name.endswith(("loss", "cross_entropy", "with_logits"))
    if is_mean and origin.what == "NaN" and not origin.in_backward:
        return "The mean of nothing is NaN. Skip a batch that is empty or all ignored, or divide a sum by max(n, 1)."
    if name.startswith("linalg_") or name == "svd":
        return "This has no derivative at repeated or zero eigenvalues. Add a small, uneven diagonal to the matrix."
    return "Keep the operands where the operation and its derivative are finite."


def _overflow_advice(origin: Origin) -> str:
    if origin.operation in _GROWING:
        return "Stay in log space, with logsumexp, log_softmax or softplus, or subtract the maximum first."
    if origin.dtype == "float16":
        return "float16 ends at 65,504. Compute this in float32 or bfloat16" + (
            ", or scale with a GradScaler." if origin.in_backward and not origin.scaled else "."
        )
    return "Scale the inputs down, or normalise them before this operation."


def finding(first: Origin, reaches: str, step: int, rerun: str | None, severity: str = "") -> Finding:
    """`reaches` is like "the loss". `rerun` says how to follow that step closely, unless the user has."""
    origin = first.root
    ending = f"it reaches {reaches} in step {step}"
    hider = first.hidden_by or origin.hidden_by
    made_nan = place(first.stack, f"{first.operation} makes a NaN of it") if first is not origin else None
    mask = origin.parent if origin.parent and origin.parent.reason == "constant" else None
    related = (
        made_nan,
        place(mask.stack, f"the {mask.what} comes from here") if mask else None,
        hider[1].at(f"{hider[0]} hides it in forward only: in backward, 0 * {origin.what} is NaN") if hider else None,
    )
    if origin.reason == "data":
        cause = origin.assigned or place(origin.stack)
        advice = "Drop or fill in such values where the data is loaded."
        return codes.BAD_DATA(
            f"{origin.operation} holds {origin.what}{origin.operands}, and {ending}",
            cause,
            related=places(cause, place(origin.stack, "it is used here") if origin.assigned else None, *related),
            help=f"{advice} If torch computed them, {rerun} to see where." if rerun and not origin.certain else advice,
            severity=severity,
        )
    cause = origin.function or place(origin.stack)
    if origin.reason == "unknown":
        message = f"{origin.what} is already there at {origin.operation}, and {ending}"
        advice = (
            f"This step was not followed closely. To find the operation that made it, {rerun}." if rerun else _UNSEEN
        )
        return codes.UNTRACED(message, cause, related=places(cause, *related), help=advice, severity=severity)
    called = place(origin.stack, "called here") if origin.function else None
    subject = f"{'the gradient of ' if origin.in_backward else ''}{origin.operation}{origin.operands}"
    if origin.reason == "overflow":
        code, message, advice = codes.OVERFLOW, f"{subject} overflows {origin.dtype}", _overflow_advice(origin)
    elif origin.operation in _UNINITIALISED:
        code, message, advice = (
            codes.DOMAIN,
            f"uninitialised memory holds {origin.what}",
            "Use torch.zeros, or an nn.init.",
        )
    elif origin.reason == "constant":
        advice = "Leave these entries out, or replace them with finite numbers, before any arithmetic on them."
        code, message = codes.DOMAIN, f"this line writes {origin.what}"
    else:
        code, message, advice = codes.DOMAIN, f"{subject} is {origin.what}", _domain_advice(origin)
    if hider:
        advice = f"Hiding it afterwards comes too late for backward. {advice}"
    return code(
        f"{message}, and {ending}", cause, related=places(cause, called, *related), help=advice, severity=severity
    )
