"""Trouble that comes from the updates, with no one operation to blame."""

import ast
import math

import torch

from ..._findings.finding import Finding, Location
from .. import codes
from ..evidence import rewrite, source, values
from ..evidence.sites import Site, place, places
from ..run import Run
from ..training import Optimiser
from ..wording import with_code
from .origin import Origin


class Growth:
    """How far the loss and the weights have come from where they began."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._first_loss: dict[Site | None, float] = {}
        self._loss = (1.0, 1.0)
        # Of all leaves, for a loop that updates them by hand.
        self._first_norm: float | None = None

    def loss_seen(self, site: Site | None, loss: float) -> None:
        if math.isfinite(loss) and (site in self._first_loss or len(self._first_loss) < 64):
            first = self._first_loss.setdefault(site, max(abs(loss), 1e-3))
            self._loss = (first, abs(loss))

    def new_model(self) -> None:
        self._first_loss.clear()
        self._loss = (1.0, 1.0)

    def _leaves(self) -> list[torch.Tensor]:
        return list(filter(values.is_float, (leaf.reference() for leaf in list(self._run.training.leaves.values()))))

    def _norm(self) -> float:
        return math.hypot(*filter(math.isfinite, values.norms(self._leaves())))

    def begin(self) -> None:
        for optimiser in self._run.training.optimisers:
            if optimiser.first_norm is None:
                optimiser.first_norm = optimiser.norm()
        if self._first_norm is None:
            self._first_norm = self._norm()

    def _diverged(self, first: float, now: float, origin: Origin | None) -> bool:
        weights, loss = now / max(first, 1.0), self._loss[1] / self._loss[0]
        if origin is not None and origin.root.reason in ("domain", "data", "constant"):
            return weights > 1e4 or (weights > 100 and loss > 100)
        return weights > 100 or (weights > 3 and loss > 100)

    def _current(self) -> list[Optimiser]:
        """Without those of an earlier model that diverged."""
        leaves = self._run.training.leaves
        written_off = {key for key, leaf in list(leaves.items()) if leaf.written_off}
        return [o for o in self._run.training.optimisers if written_off.isdisjoint(map(id, o.parameters))]

    def diagnose(self, origin: Origin | None, symptom: str, severity: str = "") -> Finding | None:
        """None if the weights have not run away."""
        run = self._run
        grown = [(o, o.first_norm, max(o.norm(), o.peak_norm)) for o in self._current() if o.updates]
        candidates = [(o, first, now) for o, first, now in grown if first is not None]
        optimiser: Optimiser | None = None
        first, now = self._first_norm or 0.0, self._norm()
        if candidates:
            optimiser, first, now = max(candidates, key=lambda item: item[2] / max(item[1], 1.0))
        if not self._diverged(first, now, origin):
            return None
        evidence = f"the norm of the weights grew from {first:.3g} to {now:.3g}"
        if self._loss[1] > 10 * self._loss[0]:
            evidence += f" and the loss from {self._loss[0]:.3g} to {self._loss[1]:.3g}"
        root = origin.root if origin else None
        hider = (origin.hidden_by or origin.root.hidden_by) if origin else None
        hiding = source.find(run.user.files, lambda statement: statement.calls("nan_to_num", "nan_to_num_"))
        related = [
            place(root.stack, f"the first {root.what} is here") if root and root.reason != "unknown" else None,
            hider[1].at(f"{hider[0]} only hides it") if hider else hiding and hiding.at("nan_to_num only hides it"),
        ]
        advice = (
            "Lower the learning rate. If the inputs aren't scaled to about 1, or the loss is a sum, mend that first."
        )
        if optimiser is None:
            cause, who = self._manual_update(), "under this update"
        else:
            cause = optimiser.made_at or place(optimiser.last.stack if optimiser.last else ())
            rate = "" if optimiser.rate is None else f" at lr={optimiser.rate:.3g}"
            who = f"under {optimiser.kind}{rate}"
            related.insert(0, place(optimiser.last.stack, "the updates") if optimiser.last else None)
            advice = with_code(advice, self._lower_rate(optimiser, now / max(first, 1.0)))
        bare = source.find(
            run.user.files, lambda s: isinstance(s.node, ast.Expr) and source.last_name(s.node.value) == "zero_grad"
        )
        if (uncleared := run.ledger.first(codes.NOT_CLEARED.kind)) is not None:
            cause, advice = uncleared.cause, f"The cause is that {uncleared.message}. {uncleared.help}"
        elif bare is not None:
            cause, advice = bare.at(), "This lacks its parentheses, so each gradient adds to all before it."
        elif not source.find(
            run.user.files, lambda s: s.calls("zero_grad", "zero_", "grad", "fit", "train") or s.mentions("grad")
        ):
            advice = f"Nothing here calls zero_grad(), so each gradient adds to all before it. {advice}"
        message = f"training diverges {who}: {evidence}, and {symptom}"
        return codes.DIVERGENCE(message, cause, related=places(cause, *related), help=advice, severity=severity)

    def still_finite(self) -> Finding | None:
        """At the end of a run that never quite overflowed."""
        ran_away = self._loss[1] > 1e8 * self._loss[0] and self._norm() > 1e4 * max(self._first_norm or 0.0, 1.0)
        return self.diagnose(None, f"the run ended in step {self._run.step - 1}", "warning") if ran_away else None

    @staticmethod
    def _lower_rate(optimiser: Optimiser, growth: float) -> str | None:
        """Under plain descent the weights grow by about rate / stable rate in each update."""
        rate, made = optimiser.rate, optimiser.made_at
        statement = made and source.find(
            [made.file], lambda s: s.node.lineno <= made.line <= s.last_line and s.calls(optimiser.kind)
        )
        if not (rate and statement and any(k.arg == "lr" for k in statement.calls(optimiser.kind)[0].keywords)):
            return None
        lower = 10.0 ** math.floor(math.log10(rate / min(max(growth ** (1 / optimiser.updates), 1.0), 1e4) / 10))
        call = statement.calls(optimiser.kind)[0]
        return rewrite.replaced(statement, next(k.value for k in call.keywords if k.arg == "lr"), f"{lower:g}")

    def _manual_update(self) -> Location | None:
        leaves = self._leaves()
        writes = (write for leaf in leaves if leaf.requires_grad for write in self._run.writes.into(leaf)[:1])
        write = next(writes, None)
        statement = source.find(self._run.user.files, lambda s: s.mentions("grad") and any(source.stores_in(s)))
        return write.site.at() if write else statement.at() if statement else None

    def bad_update(self, weight: torch.Tensor) -> Finding:
        """For weights that stopped being finite although their gradients were."""
        run, name, what = self._run, self._run.training.name_of(weight), values.worst(weight)
        optimiser = run.training.owners().get(id(weight))
        if optimiser is None or optimiser.last is None:
            write = next(iter(run.writes.into(weight)), None)
            cause = write.site.at() if write else None
            before = "before any update" if run.step == 1 else "although its last gradient was finite"
            advice = "Look at how it is initialised, loaded or updated. torch.empty and torch.Tensor(n) give any bytes."
            return codes.BAD_UPDATE(f"`{name}` holds {what} in step {run.step}, {before}", cause, help=advice)
        message = f"{optimiser.kind} made `{name}` {what} by step {optimiser.last.step}, from a finite gradient"
        stepped = place(optimiser.last.stack, "the update")
        epsilon = min((group["eps"] for group in optimiser.groups if isinstance(group.get("eps"), float)), default=None)
        if epsilon is not None and (epsilon == 0 or (weight.dtype == torch.float16 and epsilon < 1e-4)):
            advice = "Keep the weights in float32 and use torch.autocast, or give the optimizer eps=1e-4."
            message += f": its eps={epsilon:g} is too small for {str(weight.dtype).removeprefix('torch.')}"
            return codes.BAD_UPDATE(message, optimiser.made_at or stepped, related=places(None, stepped), help=advice)
        advice = "Look at what changes the gradients, the rate or the weights around this line"
        advice += f", or {rerun}." if (rerun := run.rerun(run.step)) else "."
        return codes.BAD_UPDATE(message, place(optimiser.last.stack), help=advice)
