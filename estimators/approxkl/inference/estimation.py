"""`estimate`: one KL with an honest interval, from real log-probabilities.

    inputs → sums → intervals → diagnostics → Estimate

Each step has a module of that name. `Meter` takes the first two a piece at a time, and the
simulations stop before the last, so all three agree.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from approxkl._arrays import Array
from approxkl._core import checks
from approxkl._core.checks import Aggregate
from approxkl._core.rounding import span
from approxkl._core.text import plural
from approxkl.catalog.estimator import Estimator
from approxkl.catalog.selection import EstimatorLike, as_estimator
from approxkl.inference.clusters import Clusters
from approxkl.inference.diagnostics import Diagnostic, diagnose, is_reliable
from approxkl.inference.inputs import Batch
from approxkl.inference.intervals import Interval, confidence_interval
from approxkl.inference.sums import Sums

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


def estimate(
    logprob: Array,
    ref_logprob: Array,
    *,
    estimator: EstimatorLike = "auto",
    mask: Array = None,
    groups: Array = None,
    sampler_logprob: Array = None,
    aggregate: Aggregate = "token-mean",
    length: float | None = None,
    confidence: float = 0.95,
    on_policy: bool = False,
) -> Estimate:
    """Estimate KL(q‖p) from independent draws (1-D), or from sequences × tokens (2-D).

    Parameters
    ----------
    logprob, ref_logprob
        log q and log p of what was drawn, as NumPy, torch or jax arrays, or as lists of rows, which
        may differ in length.
    estimator
        "auto", whose interval assumes only that the mean of r is at most 1; another name, such as
        "k3", "fitted" or "leave-one-out"; a recipe or its name; a per-draw function; or a table
        such as `{"name": "capped", "cap": 4}`. All but "auto" get a t interval. A recipe gives
        only each token's value.
    mask
        Which positions count. The others may hold anything.
    groups
        A label for each row, or its prompt's token ids. Errors are then by group, not by row.
        Without it, runs of rows that are clearly alike are taken for groups.
    sampler_logprob
        The log-probs of the policy that really drew the tokens, if that was not q.
    aggregate, length
        How tokens become one number. "seq-mean-token-sum-norm" divides each sequence's sum by
        `length`.
    confidence
        Of the interval.
    on_policy
        Pass True if you know that these are draws of exactly the distribution that `logprob`
        scores, or `sampler_logprob` if that is given: with no top-p, top-k or temperature that the
        scores leave out. Otherwise a mean of r that is clearly below 1 is not reliable.

    Returns
    -------
    An `Estimate`. Trust its `interval` only if it is `reliable`. Its `warnings` give each doubt in
    words, and its `codes` as data.

    Notes
    -----
    To say that all rows are independent, pass `groups=range(rows)`. The result's `reason` says
    which clusters were used. A NaN, or a `logprob` of −inf, raises an error. A `ref_logprob` of
    −inf gives inf, with a warning. Estimators that read a head, sequences or draws from p are
    refused, and so is a `per_batch` function. "leave-one-out" leaves out a whole cluster.

    These are the thresholds of the codes:

    - `ratio-mean`: the mean of r is over three standard errors below 1, or over four above. With
      `on_policy`, a low mean is only a note for "auto" and "k1", from four.
    - `sentinel`: a counted log-prob is −100, or a whole number from −999 down.
    - `low-precision`: 16-bit rounding could explain a tenth of k3, the gap between k1 and k3, or
      half of a named estimator's error. Less rounding only lowers "auto"'s lower end, and "k1"
      never gets this code.
    - `weight-mean`: the mean weight is over four standard errors from 1, and below 0.9995 or above
      1.01.
    - `heavy-weights`: a weight is above 8 and adds much to the variance, in a heavy tail.
    - `heavy-tail`: k1 passes 100 nats in a heavy tail; or a named estimator's variance rests on a
      handful of values, or on an r whose tail is heavy.

    A KL that rounding explains, as on a run's first step, raises no doubt about tails or the mean
    of r. That is a mean k3 below 1e-9, or below twice what 16-bit rounding adds.

    Examples
    --------
    >>> import approxkl as akl
    >>> real = akl.example_rollouts()
    >>> result = akl.estimate(real.logprob, real.ref_logprob, mask=real.mask, estimator="k1")
    >>> round(result.value, 2), result.unit
    (0.88, 'group')
    """
    chosen = as_estimator(estimator)
    if chosen.reads == "tokens":
        raise ValueError(
            f"{chosen.title} is for simulated Markov pairs. On real sequences, sum tokens with "
            "aggregate='seq-mean-token-sum', or use kl_from_logits for the exact KL of each"
        )
    chosen.require_no_more("an estimate from the drawn tokens")
    if chosen.per_batch and not chosen.adapts:
        raise ValueError(
            f"{chosen.title} is per batch, so one batch gives it no error bar: give a function "
            "with a value for each draw, or measure this one with simulate"
        )
    confidence = checks.number("confidence", confidence, above=0, below=1)

    batch = Batch.of(logprob, ref_logprob, mask, sampler_logprob)
    sums = Sums.of(batch, groups, aggregate, length)
    interval = confidence_interval(chosen, batch, sums, confidence)
    diagnostics = diagnose(chosen, batch, sums, interval, on_policy)
    return summarise(chosen, sums, interval, diagnostics, confidence)


def summarise(
    estimator: Estimator,
    sums: Sums,
    interval: Interval,
    diagnostics: Sequence[Diagnostic],
    confidence: float = 0.95,
) -> Estimate:
    """Put one batch's interval and diagnostics into plain numbers and words."""
    used, reason = estimator.title, f"{estimator.title} was asked for."
    if estimator.is_auto:
        used, reason = _auto_choice(sums)
        if 0 < interval.low == interval.value:
            reason += " Its mean is below the interval, so the value is raised to its lower end."
        if is_loose(float(interval.stderr), float(sums.k1.stderr)):
            reason += f" {LOOSE_END}"
    elif not estimator.is_blend:
        reason += " The interval is for its own mean, which is the KL only if it is unbiased."
    flagged = [diagnostic for diagnostic in diagnostics if diagnostic.is_flagged]
    return Estimate(
        value=float(interval.value),
        stderr=float(interval.stderr),
        interval=(float(interval.low), float(interval.high)),
        estimator=used,
        reason=f"{reason} {_independence(sums.clusters)}".strip(),
        warnings=tuple(diagnostic.message() for diagnostic in flagged),
        coefficient=float(interval.coefficient),
        confidence=confidence,
        clusters=sums.clusters.count,
        unit=sums.clusters.unit,
        codes=tuple(diagnostic.code for diagnostic in flagged),
        reliable=bool(is_reliable(flagged)),
    )


def headline(estimate: Estimate, subject: str = "KL(q‖p)") -> str:
    low, value, high = span(estimate.interval[0], estimate.value, estimate.interval[1])
    trust = "" if estimate.reliable else ", not reliable"
    return (
        f"{subject} is {low} to {high} ({100 * estimate.confidence:g}% interval{trust}); "
        f"best estimate {value}"
    )


def is_loose(stderr: float, k1_stderr: float) -> bool:
    """Tell whether `auto`'s upper end is much further from its value than its error suggests."""
    return _LOOSE * stderr < k1_stderr < math.inf


def _auto_choice(sums: Sums) -> tuple[str, str]:
    coefficient = float(sums.coefficient)
    used = {0.0: "k1", 1.0: "k3"}.get(coefficient, "fitted")
    what = f"a fitted λ of {coefficient:.3g}" if used == "fitted" else used
    if sums.has_shrunk:
        why = "the draws seem to miss some of p's mass, which would bias a larger λ"
    else:
        why = "no other λ has a clearly smaller variance"
    return used, f"auto chose {what}: {why}."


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
