"""`Estimate`: what `estimate` and `Meter` return, and how it explains itself."""

import math
from dataclasses import dataclass

from approxkl._core.rounding import span
from approxkl._core.text import plural
from approxkl.catalog.estimator import Estimator
from approxkl.inference.aggregation import Clusters
from approxkl.inference.evidence import Evidence
from approxkl.inference.intervals import Verdict

_LOOSE = 3.0  # an upper end is explained if k1's error is this many times the value's
LOOSE_END = (
    "The upper end is loose because it is k1's: p may have mass that no draw reached, which only "
    'k1 allows for. kl_from_logits gives the exact KL, and estimator="k3" a tight interval that '
    "assumes there is no such mass."
)


@dataclass(frozen=True)
class Estimate:
    """An estimate of KL(q‖p). Trust `interval` only if it is `reliable`; `warnings` say why not."""

    value: float
    stderr: float  # of the value; `auto`'s interval is not a multiple of it
    interval: tuple[float, float]
    estimator: str  # the one used: never "auto"
    reason: str  # why that one; and without groups, what was taken for independent
    warnings: tuple[str, ...]
    coefficient: float  # λ; NaN for an estimator that is not −log r + λ(r − 1)
    confidence: float
    clusters: int
    unit: str  # what the errors are clustered by: "draw", "sequence" or "group"
    codes: tuple[str, ...] = ()  # a short one for each warning, in order
    reliable: bool = True

    def __str__(self) -> str:
        return "\n".join(
            [
                f"{headline(self)}, over {plural(self.clusters, self.unit)}",
                self.reason,
                *(f"warning: {warning}" for warning in self.warnings),
            ]
        )


def headline(estimate: Estimate, subject: str = "KL(q‖p)") -> str:
    low, value, high = span(estimate.interval[0], estimate.value, estimate.interval[1])
    trust = "" if estimate.reliable else ", not reliable"
    return (
        f"{subject} is {low} to {high} ({100 * estimate.confidence:g}% interval{trust}); "
        f"best estimate {value}"
    )


def concluded(
    evidence: Evidence, verdict: Verdict, estimator: Estimator, confidence: float
) -> Estimate:
    """Put one batch's verdict into numbers and words."""
    used, reason = estimator.title, f"{estimator.title} was asked for."
    if estimator.is_bracketed:
        used, reason = _choice(evidence)
        if is_loose(float(verdict.stderr), float(evidence.k1.stderr)):
            reason += f" {LOOSE_END}"
    elif not estimator.is_blend:
        reason += " The interval is for its own mean, which is the KL only if it is unbiased."
    reason = f"{reason} {_independence(evidence.clusters)}".strip()
    raised = [doubt for doubt in verdict.doubts if doubt.is_raised]
    return Estimate(
        float(verdict.value),
        float(verdict.stderr),
        (float(verdict.low), float(verdict.high)),
        used,
        reason,
        tuple(doubt.say() for doubt in raised),
        float(verdict.coefficient),
        confidence,
        evidence.clusters.count,
        evidence.clusters.unit,
        tuple(doubt.code for doubt in raised),
        bool(verdict.is_reliable),
    )


def _independence(clusters: Clusters) -> str:
    if clusters.run is None:
        return ""
    if clusters.run > 1:
        return (
            f"No groups were given, but the rows are alike in runs of {clusters.run}, so each run "
            "was taken as one independent prompt."
        )
    if clusters.unit == "draw":
        return "Each draw was taken as independent."
    return (
        "No groups were given and no runs of rows show, so each row was taken as independent. If "
        "shuffled rows share prompts, the interval is for these prompts only."
    )


def _choice(evidence: Evidence) -> tuple[str, str]:
    coefficient = float(evidence.choice.coefficient)
    used = {0.0: "k1", 1.0: "k3"}.get(coefficient, "fitted")
    what = f"a fitted λ of {coefficient:.3g}" if used == "fitted" else used
    if evidence.choice.has_shrunk:
        why = "the draws seem to miss some of p's mass, which would bias a larger λ"
    else:
        why = "no other λ has a clearly smaller variance"
    return used, f"auto chose {what}: {why}."


def is_loose(stderr: float, k1_stderr: float) -> bool:
    """Tell whether `auto`'s upper end is much further from its value than its error suggests."""
    return _LOOSE * stderr < k1_stderr < math.inf
