"""`audit`: estimates from real log-probs, and findings that name what is wrong with them."""

import math
from typing import Any

import numpy as np

from approxkl._arrays import Array, Floats
from approxkl._core.options import Aggregate
from approxkl.auditing import cautions, findings
from approxkl.auditing.alignment import misaligned
from approxkl.auditing.findings import Finding, distrusted
from approxkl.auditing.mismatch import Mismatch, mismatch_in
from approxkl.auditing.placeholders import Placeholder, placeholder_in
from approxkl.auditing.result import Audit
from approxkl.auditing.sampler import judged
from approxkl.catalog.selection import as_estimator
from approxkl.inference.estimation import measure
from approxkl.inference.exact import exact_mean
from approxkl.inference.groups import Labels, numbered
from approxkl.inference.result import Estimate
from approxkl.inference.sample import Sample, gather
from approxkl.io.rollouts import Rollouts, place_of


def audit(
    rollouts: Rollouts,
    *,
    aggregate: Aggregate = "token-mean",
    length: float | None = None,
    densities: bool = False,
    on_policy: bool = False,
) -> Audit:
    """Estimate the KL of some rollouts, and look for what could make that estimate wrong.

    Parameters
    ----------
    rollouts
        From `read_rollouts`, or made from your arrays.
    aggregate, length
        How tokens become one number. "seq-mean-token-sum-norm" divides each sequence's sum by
        `length`.
    densities
        Whether the values are log-densities of continuous actions, so that positive ones are no
        fault.
    on_policy
        As for `estimate`. Rollouts that say so themselves, as our recordings do, do not need it.

    Returns
    -------
    An `Audit`: print it, read its `findings`, or call `.to_dict()`.

    Examples
    --------
    >>> import approxkl as akl
    >>> found = akl.audit(akl.example_rollouts())
    >>> found.findings
    ()
    """
    if not isinstance(rollouts, Rollouts):
        raise ValueError("audit takes Rollouts: pass read_rollouts(path), or Rollouts(logprob, …)")
    try:
        with np.errstate(all="ignore"):
            return _audit(rollouts, aggregate, length, densities, on_policy or rollouts.on_policy)
    except ValueError as error:
        raise rollouts.origin.error(error) from None


def _audit(
    rollouts: Rollouts, aggregate: str, length: float | None, densities: bool, on_policy: bool
) -> Audit:
    _refuse_gaps(rollouts)
    sides, mask = (rollouts.logprob, rollouts.ref_logprob), rollouts.mask
    filler = None if densities else _placeholder(rollouts)
    scored = _without(mask, filler.marked) if filler else mask
    # A sentinel stays in the estimates, but must not set off every other finding.
    marked = cautions.sentinels_in(rollouts) & (~filler.marked if filler else True)
    clean = _without(scored, marked)
    groups, notes = _groups_of(rollouts)
    sampler = judged(rollouts, clean, groups, densities, on_policy)

    # A sample is several times the size of its file, so each is deleted before the next is made.
    def sample_of(counted: Floats, drawn_by: Floats | None = None) -> Sample:
        return gather(
            *sides, counted, groups, drawn_by, aggregate, length, on_policy, rollouts.exact_kl
        )

    auto = as_estimator("auto")
    sample = sample_of(mask)
    estimates = {name: measure(sample, as_estimator(name)) for name in ("k1", "k2", "k3")}
    summary, without = _summary(rollouts, sample), ""
    if clean is not mask:
        del sample
        sample = sample_of(clean)
        without = cautions.without_them(sample)
    spike = cautions.spike(rollouts, clean, sample)
    del sample

    sample = sample_of(clean, sampler.logprob)
    best = measure(sample, auto)
    doubted = cautions.of_doubts(best, sample)
    del sample
    recommended = best if clean is scored else measure(sample_of(scored, sampler.logprob), auto)

    policy, reference = (side[clean] for side in sides)
    wrong_kind = findings.not_logprobs(rollouts, policy, reference, densities)
    if max(policy.max(), reference.max()) > 1e-3 and not (wrong_kind or densities):
        notes += ("some values are positive, which is right for log-densities but not for tokens",)
    del policy, reference
    shifted, negative = misaligned(*sides, clean, "reference"), doubted.pop("negative-kl", None)
    filled = filler.finding(mask, without) if filler else None
    # With these, the two fields are no log-probs of the same tokens, and no interval holds.
    fatal = shifted or wrong_kind or (filled if scored is mask else None)
    off = Mismatch() if fatal or filled else mismatch_in(rollouts, clean, sampler.logprob)
    mismatch, sentinel = off.finding(), cautions.sentinel(rollouts, marked, without)
    off_auto = mismatch if off.reaches_auto else None
    found = [
        findings.padding(rollouts),
        filled,
        shifted,
        wrong_kind or negative,
        None if shifted else sampler.finding,  # a shifted policy is at odds with both
        off_auto,
        spike,
        sentinel,
        *sorted(doubted.values(), key=lambda finding: finding.code),
        _not_finite([recommended, *estimates.values()], summary["exact"]),
    ]
    return Audit(
        source=rollouts.origin.path,
        aggregate=aggregate,
        recommended=distrusted(recommended, fatal, sentinel, off_auto),
        estimates={
            name: distrusted(
                one, fatal or filled, sentinel, mismatch if name in off.means else None
            )
            for name, one in estimates.items()
        },
        findings=tuple(filter(None, found)),
        fields=dict(rollouts.origin.used),
        notes=rollouts.origin.notes + sampler.notes + notes,
        gap=sampler.gap,
        **summary,
    )


def _groups_of(rollouts: Rollouts) -> tuple[Array, tuple[str, ...]]:
    """Return the groups, and a note if they were changed."""
    groups, rows = rollouts.groups, len(rollouts.mask)
    if groups is None or rows == 1 or numbered([Labels.of(groups, rows)]).any():
        return groups, ()
    return np.arange(rows), ("all rows have one prompt, so the intervals are for that prompt only",)


def _placeholder(rollouts: Rollouts) -> Placeholder | None:
    policy, reference, mask = rollouts.logprob, rollouts.ref_logprob, rollouts.mask
    found = placeholder_in(policy, reference, mask, "policy")
    return found or placeholder_in(reference, policy, mask, "reference")


def _without(counted: Floats, marked: Floats) -> Floats:
    """Return `counted` itself if none or all of it is marked."""
    rest = counted & ~marked
    return rest if marked.any() and rest.any() else counted


def _summary(rollouts: Rollouts, sample: Sample) -> dict[str, Any]:
    exact = interval = None
    if rollouts.exact_kl is not None:
        values = rollouts.exact_kl[rollouts.mask].astype(float)
        value, stderr, interval = exact_mean(sample.clusters, values)
        exact = value, stderr
    return {
        "tokens": sample.size,
        "sequences": sample.clusters.lengths.size,
        "signs": {name: _signs(sample, name) for name in ("k1", "k2", "k3")},
        "exact": exact,
        "exact_interval": interval,
        "mean_ratio": float(1 + sample.terms.ratio.mean()),
        "largest_log_ratio": float(max(-sample.terms.k1.min(), -sample.terms.k1.max(), key=abs)),
        "top_share": float(cautions.largest(sample.terms.k3)[1][-1]),
    }


def _refuse_gaps(rollouts: Rollouts) -> None:
    for role, key, is_usable in (
        ("policy", "logprob", np.isfinite(rollouts.logprob)),
        ("reference", "ref_logprob", rollouts.ref_logprob < math.inf),
    ):
        if (is_bad := rollouts.mask & ~is_usable).any():
            token = rollouts.describe_token(int(is_bad.argmax()))
            what = "missing or NaN" if math.isnan(token[key]) else token[key]
            raise ValueError(
                f"{rollouts.origin.used.get(role, key)} is {what} at {place_of(token)}, which "
                f"counts: score it again or mask it ({is_bad.sum():,} such in all)"
            )


def _signs(sample: Sample, name: str) -> tuple[float, float]:
    values = sample.values(as_estimator(name))
    lengths = sample.clusters.lengths
    sums = np.add.reduceat(values, lengths.cumsum() - lengths)
    return float((values < 0).mean()), float((sums < 0).mean())


def _not_finite(estimates: list[Estimate], exact: tuple[float, float] | None) -> Finding | None:
    if np.isfinite([*(exact or ()), *(x for e in estimates for x in (e.value, e.stderr))]).all():
        return None
    if any(one.interval[0] == math.inf for one in estimates):
        cause = "the reference's log-prob is -inf for a drawn token, so the KL is infinite"
    elif not all(math.isfinite(one.value) for one in estimates):
        cause = "r overflows for a token that the policy all but rules out, and k3 with it"
    elif estimates[0].clusters == 1:
        cause = f"one {estimates[0].unit} says nothing of its own error, so save more"
    elif not all(math.isfinite(one.stderr) for one in estimates):
        cause = "the square of r overflows, and k3's error with it"
    else:
        cause = "the saved exact KL is not finite"
    return Finding("not-finite", f"Some figures are infinite or undefined (null in JSON): {cause}.")
