"""`audit`: estimates from real log-probs, and findings that name what is wrong with them.

One cause should give one finding. So what is no log-prob is set aside first, then the sampler is
checked, and only the tokens that are left are searched for the rest.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from approxkl._arrays import Array, Floats
from approxkl._core.checks import Aggregate
from approxkl._core.text import plural
from approxkl.auditing import findings
from approxkl.auditing.alignment import misaligned
from approxkl.auditing.findings import Finding, estimate_from, marked_unreliable, placeholder_in
from approxkl.auditing.result import Audit, Bound, Gap
from approxkl.catalog.selection import as_estimator
from approxkl.inference.clusters import Clusters, Labels, numbered
from approxkl.inference.diagnostics import diagnose_auto
from approxkl.inference.estimation import Estimate, summarise
from approxkl.inference.heads import Heads, shows_whole_tail, with_heads
from approxkl.inference.inputs import Batch
from approxkl.inference.intervals import auto_interval, exact_mean, less_rounding, token_values
from approxkl.inference.sums import Sums
from approxkl.io.fields import is_named_as, refusal
from approxkl.io.rollouts import Rollouts, is_scored, place_of

_NAMED = ("k1", "k2", "k3")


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

    Notes
    -----
    The rows for k1, k2 and k3 are never weighted, and leave nothing out. A token that the sampler
    left as NaN has a weight of 1, and no part in the gap. A sampler whose mean weight is above 1,
    or that holds fillers, is not used. Without a reference, the audit is of the gap, or else of the
    old policy against the updated one. If all rows have one prompt, errors are by sequence.

    `not-drawn` needs no test if a reply names top-p, top-k, min-p or a temperature other than 1, or
    if the policy only scored the text. `on_policy` leaves it to the test. `placeholder` takes a
    filler everywhere, or in runs of four or more. `exact-mismatch` takes four standard errors, or
    three if the mean of r is off too. A low mean of r is a finding only in 500 tokens or more, of
    which none has five times that mean. A sentinel stays in the estimates, and its finding gives
    them without it.

    Examples
    --------
    >>> import approxkl as akl
    >>> found = akl.audit(akl.example_rollouts())
    >>> found.findings
    ()
    """
    return examine(rollouts, aggregate, length, densities, on_policy).audit


class Examined(NamedTuple):
    audit: Audit
    sums: Sums  # of the drawn tokens, as the recommended estimate weighs them
    counted: Floats  # the tokens in those sums


def examine(
    rollouts: Rollouts, aggregate: str, length: float | None, densities: bool, on_policy: bool
) -> Examined:
    if not isinstance(rollouts, Rollouts):
        raise ValueError("audit takes Rollouts: pass read_rollouts(path), or Rollouts(logprob, …)")
    try:
        with np.errstate(all="ignore"):
            return _examine(rollouts, aggregate, length, densities, on_policy or rollouts.on_policy)
    except ValueError as error:
        raise ValueError(refusal(rollouts.origin.path, error, rollouts.origin.found)) from None


def _examine(
    rollouts: Rollouts, aggregate: str, length: float | None, densities: bool, on_policy: bool
) -> Examined:
    _refuse_gaps(rollouts)
    sides, mask = (rollouts.logprob, rollouts.ref_logprob), rollouts.mask
    groups, notes = _groups_of(rollouts)

    # A placeholder is left out of the recommended estimate. A sentinel stays in the estimates, but
    # must not set off every other finding.
    filler = None
    if not densities:
        filler = placeholder_in(*sides, mask, "policy")
        filler = filler or placeholder_in(rollouts.ref_logprob, rollouts.logprob, mask, "reference")
    scored, sentinels = mask, findings.sentinels_in(rollouts)
    if filler:
        scored, sentinels = _without(mask, filler.marked), sentinels & ~filler.marked
    clean = _without(scored, sentinels)
    sampler = _check_sampler(rollouts, clean, groups, densities, on_policy)
    heads = rollouts.heads(scored)
    stray = None if sampler.logprob is not None else findings.not_drawn(rollouts, heads, on_policy)

    # A batch's terms are several times the size of its file, so each is deleted before the next.
    def summed(counted: Floats, drawn_by: Floats | None = None) -> tuple[Batch, Sums]:
        batch = Batch.of(*sides, counted, drawn_by)
        return batch, Sums.of(batch, groups, aggregate, length, rollouts.exact_kl)

    batch, sums = summed(mask)
    estimates = {name: estimate_from(name, batch, sums, on_policy) for name in _NAMED}
    summary, without = _summary(rollouts, batch, sums), ""
    if clean is not mask:
        del batch, sums
        batch, sums = summed(clean)
        without = f" Without them k1 is {sums.k1.value:.4g} and k3 is {sums.k3.value:.4g}."
    spike = findings.spike(rollouts, batch, sums)
    if sampler.logprob is not None:
        del batch, sums
        batch, sums = summed(clean, sampler.logprob)
    best = estimate_from("auto", batch, sums, on_policy)
    cautions = findings.from_warnings(best, batch, sums, on_policy)
    if stray:
        cautions.pop("ratio-mean", None)  # which has the same cause
    del batch
    counted, bound = clean, None
    if heads and heads.is_shared().any():
        bound = _bound(heads, summed(scored)[1].clusters, sums)
    if bound and sampler.logprob is None and rollouts.has_usable_heads:
        best = _narrowed(sums, rollouts.heads(clean), bound, on_policy)
    elif clean is not scored:
        counted, (batch, sums) = scored, summed(scored, sampler.logprob)
        best = estimate_from("auto", batch, sums, on_policy)
        del batch

    policy, reference = (side[clean] for side in sides)
    wrong_kind = findings.not_logprobs(rollouts, policy, reference, densities)
    if max(policy.max(), reference.max()) > 1e-3 and not (wrong_kind or densities):
        notes += ("some values are positive, which is right for log-densities but not for tokens",)
    del policy, reference
    shifted, negative = misaligned(*sides, clean, "reference"), cautions.pop("negative-kl", None)
    filled = filler.finding(mask, without) if filler else None
    sentinel = findings.sentinel(rollouts, sentinels, without)
    # With these, the two fields are no log-probs of the same tokens, and no interval holds.
    fatal = shifted or wrong_kind or (filled if scored is mask else None)
    mismatch = {} if fatal or filled else findings.exact_mismatch(rollouts, clean, sampler.logprob)
    found = [
        findings.padding(rollouts),
        filled,
        shifted,
        wrong_kind or negative,
        None if shifted else sampler.finding,  # a shifted policy is at odds with both
        None if fatal else stray,
        None if stray else mismatch.get("auto"),
        spike,
        sentinel,
        *(cautions[code] for code in sorted(cautions)),
        findings.not_finite([best, *estimates.values()], summary["exact"]),
    ]
    result = Audit(
        source=rollouts.origin.path,
        aggregate=aggregate,
        recommended=marked_unreliable(best, fatal, stray, sentinel, mismatch.get("auto")),
        estimates={
            name: marked_unreliable(one, fatal or filled, stray, sentinel, mismatch.get(name))
            for name, one in estimates.items()
        },
        findings=tuple(filter(None, found)),
        fields=dict(rollouts.origin.used),
        notes=rollouts.origin.notes + sampler.notes + notes,
        gap=sampler.gap,
        lower_bound=None if fatal else bound,
        **summary,
    )
    return Examined(result, sums, counted)


def _bound(heads: Heads, clusters: Clusters, sums: Sums) -> Bound:
    value, stderr, (low, high) = exact_mean(clusters, heads.lower_bounds())
    return Bound(value, stderr, (float(less_rounding(np.array(low), sums)), high))


def _narrowed(sums: Sums, heads: Any, bound: Bound, on_policy: bool) -> Estimate:
    """Return `auto`'s estimate with the heads summed exactly, and nowhere below their bound."""
    exact = with_heads(sums, heads)
    interval = auto_interval(exact)
    interval = interval._replace(
        value=np.maximum(interval.value, bound.value),
        low=np.maximum(interval.low, bound.interval[0]),
        high=np.maximum(interval.high, bound.interval[1]),
    )
    # A mean of r below 1 may be a sign of truncation, unless the lists show that there is none.
    diagnostics = diagnose_auto(sums, on_policy or shows_whole_tail(heads))
    best = summarise(as_estimator("auto"), exact, interval, diagnostics)
    return replace(best, reason=f"The top log-probs are summed, and for the rest {best.reason}")


def _refuse_gaps(rollouts: Rollouts) -> None:
    for role, key, is_usable in (
        ("policy", "logprob", np.isfinite(rollouts.logprob)),
        ("reference", "ref_logprob", rollouts.ref_logprob < math.inf),
    ):
        is_bad = rollouts.mask & ~is_usable
        if is_bad.any():
            token = rollouts.describe_token(int(is_bad.argmax()))
            what = "missing or NaN" if math.isnan(token[key]) else token[key]
            raise ValueError(
                f"{rollouts.origin.used.get(role, key)} is {what} at {place_of(token)}, which "
                f"counts: score it again or mask it ({is_bad.sum():,} such in all)"
            )


def _groups_of(rollouts: Rollouts) -> tuple[Array, tuple[str, ...]]:
    """Return the groups, and a note if they were changed."""
    groups, rows = rollouts.groups, len(rollouts.mask)
    if groups is None or rows == 1 or numbered([Labels.of(groups, rows)]).any():
        return groups, ()
    return np.arange(rows), ("all rows have one prompt, so the intervals are for that prompt only",)


def _without(counted: Floats, marked: Floats) -> Floats:
    """Return `counted` itself if none or all of it is marked."""
    rest = counted & ~marked
    return rest if marked.any() and rest.any() else counted


def _summary(rollouts: Rollouts, batch: Batch, sums: Sums) -> dict[str, Any]:
    """Return the fields of `Audit` that describe all the counted tokens."""
    terms, exact, interval = batch.terms, None, None
    if rollouts.exact_kl is not None:
        value, stderr, interval = exact_mean(sums.clusters, batch.tokens(rollouts.exact_kl))
        exact = value, stderr
    return {
        "tokens": int(sums.tokens),
        "sequences": sums.clusters.lengths.size,
        "signs": {name: _negative_shares(name, batch, sums) for name in _NAMED},
        "exact": exact,
        "exact_interval": interval,
        "mean_ratio": float(1 + terms.ratio.mean()),
        "largest_log_ratio": float(max(-terms.k1.min(), -terms.k1.max(), key=abs)),
        "top_share": float(findings.largest(terms.k3)[1][-1]),
    }


def _negative_shares(name: str, batch: Batch, sums: Sums) -> tuple[float, float]:
    values, lengths = token_values(as_estimator(name), batch, sums), sums.clusters.lengths
    by_sequence = np.add.reduceat(values, lengths.cumsum() - lengths)
    return float((values < 0).mean()), float((by_sequence < 0).mean())


class _Sampler(NamedTuple):
    logprob: Floats | None = None  # None unless it may weight the draws
    gap: Gap | None = None
    finding: Finding | None = None  # why it may not
    notes: tuple[str, ...] = ()


def _check_sampler(
    rollouts: Rollouts, counted: Floats, groups: Array, densities: bool, on_policy: bool
) -> _Sampler:
    """Measure how far a saved sampler is from the trainer, and tell if it may weight the draws."""
    policy, saved = rollouts.logprob, rollouts.sampler_logprob
    if saved is None:
        is_the_gap = is_named_as("sampler", rollouts.origin.used.get("policy", ""))
        if is_the_gap and is_named_as("policy", rollouts.origin.used.get("reference", "")):
            return _Sampler(gap=_gap(policy, rollouts.ref_logprob, counted, groups, on_policy))
        return _Sampler()
    scored = counted & is_scored(saved) & (densities | (saved < 1))
    if not scored.any():
        return _Sampler(
            notes=("the sampler is not used: it has no log-prob for any counted token",)
        )
    notes: tuple[str, ...] = ()
    if missing := int(counted.sum() - scored.sum()):
        tokens = plural(missing, "counted token")
        notes = (f"the sampler has no log-prob for {tokens}: they get a weight of 1, and no gap",)
    trainer = rollouts.origin.states.get("old", policy)
    trainer = trainer if np.isfinite(trainer[scored]).all() else policy
    gap = _gap(saved, trainer, scored, groups, on_policy)
    # Outside what the sampler scored, it is taken for the policy, so the weight is 1.
    completed = saved
    if (scored != rollouts.mask).any():
        completed = np.asarray(np.where(scored, saved, policy))
    filler = None if densities else placeholder_in(saved, trainer, scored, "sampler")
    if filler:
        finding = misaligned(trainer, saved, scored & ~filler.marked, "sampler")
        finding = finding or filler.finding(scored, " The sampler is not used.")
    else:
        finding = misaligned(trainer, saved, scored, "sampler")
        finding = finding or findings.impossible_weights(rollouts, counted, completed)
    if finding is None:
        return _Sampler(completed, gap, notes=notes)
    estimate, k3 = (marked_unreliable(one, finding) for one in (gap.estimate, gap.k3))
    return _Sampler(None, replace(gap, estimate=estimate, k3=k3), finding, notes)


def _gap(sampler: Floats, trainer: Floats, scored: Floats, groups: Array, on_policy: bool) -> Gap:
    batch = Batch.of(sampler, trainer, scored)
    sums = Sums.of(batch, groups)
    tokens = int(sums.tokens)
    total = tokens - sums.impossible + sums.ratio.total
    squares = total + sums.ratio.total + sums.ratio.squares  # those sums are of weight − 1
    auto, k3 = (estimate_from(name, batch, sums, on_policy) for name in ("auto", "k3"))
    return Gap(auto, k3, float(total / tokens), float(total**2 / squares), tokens)
