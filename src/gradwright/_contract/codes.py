"""The codes of findings about a custom Function."""

from .._findings.codes import Code

OUTPUT_ON_CTX = Code("GW201", "leak")
INPUT_ON_CTX = Code("GW202", "silent-mutation", severity="warning")
INTERMEDIATE_ON_CTX = Code("GW203", "memory", severity="note")
UNDECLARED_WRITE = Code("GW204", "function-contract")
GRADIENT_OVERWRITTEN = Code("GW205", "function-contract")
SAVED_OVERWRITTEN = Code("GW206", "function-contract", severity="warning")
NOT_REPEATABLE = Code("GW207", "function-contract")
SHARED_STATE = Code(
    "GW208", "function-contract", "Keep it on ctx, which is new for each call. Tensors go in ctx.save_for_backward."
)
GRADIENT_COUNT = Code("GW209", "function-contract")
GRADIENT_SHAPE = Code("GW210", "function-contract")
LEGACY = Code("GW211", "function-contract")
NEVER_RUNS = Code("GW212", "function-contract")
LAYOUT = Code("GW213", "function-contract")
NONFINITE = Code("GW214", "nonfinite")
RAISES = Code("GW215", "function-contract")
WRONG_GRADIENT = Code("GW216", "wrong-gradient")
WRONG_JVP = Code("GW217", "wrong-gradient")
SECOND_ORDER = Code("GW218", "wrong-gradient")
SECOND_ORDER_NOTE = Code(SECOND_ORDER.number, "compatibility", severity="note")
SURROGATE = Code("GW219", "surrogate", severity="note")
UNDECIDED = Code("GW220", "undecided", severity="warning")
COMPATIBILITY = Code("GW221", "compatibility", severity="note")
PLACEHOLDER = Code("GW222", "late-value", severity="note")
LATE_MISUSED = Code("GW223", "late-value")
REDRAWN = Code("GW224", "function-contract")
