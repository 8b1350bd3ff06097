"""What the audit looks for. Each function returns a `Finding`, or None if all is well.

A fault means that the numbers are not what they are taken for, and healthy data gets none. Any
other finding is no proof of a fault, but changes how an estimate should be read. These see more
than an estimate's diagnostics do, since they have each token and the file that it came from.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from approxkl._arrays import Floats, is_sentinel
from approxkl._core.rounding import percent, short
from approxkl._core.text import listed, plural
from approxkl.catalog.selection import as_estimator
from approxkl.inference.diagnostics import diagnose, weights_are_too_high
from approxkl.inference.estimation import Estimate, summarise
from approxkl.inference.heads import Heads, check_draws
from approxkl.inference.inputs import Batch
from approxkl.inference.intervals import confidence_interval
from approxkl.inference.sums import Excess, Sums, sum_batch
from approxkl.io.rollouts import Rollouts, run_lengths

FAULTS = ("padding", "placeholder", "misaligned", "negative-kl", "not-logprobs")
TOP = 10  # tokens that a finding lists
_ENOUGH = 1_000_000  # tokens; more would not change a verdict on the data's shape


@dataclass(frozen=True)
class Finding:
    """`message` gives the evidence, the likely causes and what to do."""

    code: str
    message: str
    tokens: tuple[dict[str, Any], ...] = ()

    @property
    def is_fault(self) -> bool:
        return self.code in FAULTS


def estimate_from(name: str, batch: Batch, sums: Sums, on_policy: bool) -> Estimate:
    """Take the last steps of `estimate`, so that several estimators share the first."""
    estimator = as_estimator(name)
    interval = confidence_interval(estimator, batch, sums)
    diagnostics = diagnose(estimator, batch, sums, interval, on_policy)
    return summarise(estimator, sums, interval, diagnostics)


def marked_unreliable(estimate: Estimate, *findings: Finding | None) -> Estimate:
    """Add the findings that invalidate an estimate, and that its own diagnostics cannot see."""
    new = [one for one in findings if one and one.code not in estimate.codes]
    if not new:
        return estimate
    codes = (*estimate.codes, *(one.code for one in new))
    warnings = (*estimate.warnings, *(one.message for one in new))
    return replace(estimate, codes=codes, warnings=warnings, reliable=False)


# Values that are no log-probs.


def padding(rollouts: Rollouts) -> Finding | None:
    found = rollouts.padding
    if found is None:
        return None
    return Finding(
        "padding",
        f"There is no mask, but in {plural(found.sequences, 'sequence')} both fields end or begin "
        f"with a run of {' or '.join(found.values)}. Those {plural(found.positions, 'position')} "
        "look like padding and were left out. A trainer that counts them dilutes its KL. "
        "Save the mask, or name it with --mask.",
    )


def not_logprobs(
    rollouts: Rollouts, policy: Floats, reference: Floats, densities: bool
) -> Finding | None:
    """Judge the counted values of the two fields."""
    stride = -(-policy.size // _ENOUGH)
    policy, reference = policy[::stride].astype(float), reference[::stride].astype(float)
    names = [rollouts.origin.used.get(role, role) for role in ("policy", "reference")]
    positive = {
        name: values
        for name, values in zip(names, (policy, reference), strict=True)
        if (values > 1e-3).mean() > 0.01
    }
    if densities or not positive:
        return None
    low, high = min(map(np.min, positive.values())), max(map(np.max, positive.values()))
    values = next(iter(positive.values()))
    centred = values - values.mean()
    skew = (centred**3).mean() / max(centred.std(), 1e-30) ** 3
    # A log-density trails off below: a Gaussian's skew is −2/std. And r averages at most 1.
    least_skew = skew - 2 * math.sqrt(6 / values.size)
    is_unlike_a_density = skew > -0.5 and (
        least_skew * centred.std() > -1.5 or not rollouts.mask.all()
    )
    excess = np.expm1(np.minimum(reference - policy, 2))
    is_ratio_above_one = excess.mean() * math.sqrt(excess.size) > 6 * excess.std()
    is_one_field_positive = len(positive) == 1 and (values > 0).mean() > 0.5
    has_sure_tokens = any(x.max() <= 0 and (x > -0.1).mean() > 0.02 for x in (policy, reference))
    if low >= 0 and high <= 1 + 1e-3:
        look = "probabilities: take their log"
    elif low >= 0 and np.median(values) < 3 and skew > 0.5:
        look = "losses, which are negated log-probs, or like logits: negate or normalise them"
    elif (
        rollouts.tokens is not None
        or (is_unlike_a_density and 2 < np.median(values) < 60)
        or (is_one_field_positive and has_sure_tokens)
        or is_ratio_above_one
    ):
        look = "logits: apply log_softmax before gathering the sampled tokens"
    else:
        return None
    return Finding(
        "not-logprobs",
        f"The values of {listed(list(positive))} run from {low:.3g} to {high:.3g}, but a token's "
        f"log-prob is never above 0. They look like {look}. If they are log-densities of "
        "continuous actions, say so with --densities.",
    )


def sentinels_in(rollouts: Rollouts) -> Floats:
    """Mark the counted positions that hold a stand-in for a log-prob."""
    marked = np.zeros_like(rollouts.mask)
    for side in (rollouts.logprob, rollouts.ref_logprob):
        marked |= is_sentinel(side)
        positive = side[(side > 1e-3) & rollouts.mask]
        if (positive == 1).all() and (side[rollouts.mask] < 0).any():
            marked |= side == 1  # padding that the mask missed
    return np.asarray(marked & rollouts.mask)


def sentinel(rollouts: Rollouts, marked: Floats, without: str) -> Finding | None:
    if not marked.any():
        return None
    tokens = tuple(map(rollouts.describe_token, np.flatnonzero(marked)[:TOP].tolist()))
    return Finding(
        "sentinel",
        f"A stand-in for a log-prob is counted at {plural(marked.sum(), 'position')}.{without} "
        'Servers write such values for "not reported" or "impossible", and trainers for padding. '
        "Score those tokens again or mask them. If the reference truly bans them, the KL is "
        "infinite.",
        tokens,
    )


# Counted tokens that one field never scored, and filled with a padding value instead.

_SHORTEST = 4  # run
_CHANCE = 1e-3  # of so long a run in the whole batch, if the value were real
_SURPRISE = 0.5  # nats, below which the other field is fairly sure of a token too


class Placeholder(NamedTuple):
    role: str
    value: float
    marked: Floats  # booleans

    def finding(self, counted: Floats, outcome: str) -> Finding:
        count = int(self.marked.sum())
        where = f"{plural(count, 'counted token')}, in runs, where the other field is not sure"
        if count == counted.sum():
            where = "every counted token"
        return Finding(
            "placeholder",
            f"The {self.role}'s log-prob is exactly {self.value:g} at {where}. That looks like a "
            f"filler for tokens that it never scored, such as a tool's output.{outcome} Mask "
            "them, or score them again.",
        )


def placeholder_in(values: Floats, other: Floats, counted: Floats, role: str) -> Placeholder | None:
    if counted.sum() < 2 * _SHORTEST or np.max(other, where=counted, initial=-np.inf) > 1e-3:
        return None  # a log-density may well be constant
    for is_filler in (values == 0, values == -1, values == 1, is_sentinel(values)):
        hits = is_filler & counted
        if hits.sum() < _SHORTEST:
            continue
        marked = _in_long_runs(hits, counted)
        if marked.any() and _is_unreal(values, other, counted, marked):
            return Placeholder(role, float(values[marked][0]) + 0.0, marked)
    return None


def _in_long_runs(hits: Floats, counted: Floats) -> Floats:
    in_order = hits[counted]
    lengths = run_lengths(in_order)
    # Short runs show how often the value is real.
    is_short = lengths < _SHORTEST
    rate = lengths[is_short].sum() / max(in_order.size - lengths[~is_short].sum(), 1)
    marked = np.zeros_like(hits)
    marked[hits] = (~is_short & (in_order.size * rate**lengths < _CHANCE)).repeat(lengths)
    return marked


def _is_unreal(values: Floats, other: Floats, counted: Floats, marked: Floats) -> bool:
    """A model is truly sure where its relatives are fairly sure, and is nearly sure more often."""
    there = np.fmin(-other[marked].astype(float), 10)
    if (other[marked] == values[marked]).mean() > 0.9:
        return False  # both fields have it
    elsewhere = np.fmin(-other[counted & ~marked][:_ENOUGH].astype(float), 10)
    if values[marked][0] != 0 or not elsewhere.size:
        return bool(np.ptp(there) > 0)
    nearly = (counted & ~marked & (values > -1e-4) & (other < -_SURPRISE)).sum()
    is_surprised = there.mean() > max(elsewhere.mean(), _SURPRISE) / 2
    return bool(is_surprised and nearly < (there > _SURPRISE).sum() / 4)


# How to read the estimates.

# Under the heaviest tail that r can have, one token is this many times the next, or this many times
# the batch's size, in at most one batch of so many.
_APART = 300.0
_TAIL, _SHOWS_A_TAIL = 5.0, 500  # a tail takes r to so many times its mean, in so many tokens

# The warnings of an estimate that are findings, each in the words that an audit puts round it.
_FRAMES = {
    "negative-kl": "{}. The fields are chosen by --policy and --reference.",
    "heavy-tail": "Here {}. The exact KL from logits is free of that.",
    **dict.fromkeys(("ratio-mean", "low-precision", "weight-mean", "unequal-lengths"), "{}."),
}


def largest(values: Floats) -> tuple[Floats, Floats]:
    """Return the places of the top tokens, largest first, and their running share of the sum."""
    top = np.argpartition(values, -min(TOP, values.size))[-TOP:]
    top = top[np.argsort(-values[top], kind="stable")]
    if np.isinf(values[top[0]]):
        return top, np.isinf(values[top]).cumsum() / np.isinf(values).sum()
    return top, np.nan_to_num(values[top].cumsum() / values.sum())


def spike(rollouts: Rollouts, batch: Batch, sums: Sums) -> Finding | None:
    """Name the few tokens that stand far above the next, and carry most of k3."""
    if sums.is_mere_rounding or sums.tokens < 20:
        return None
    k3 = batch.terms.k3
    top, share = largest(k3)
    few, ranked = min(TOP - 1, max(1, k3.size // 100)), k3[top]
    stands_apart = ranked[:few] > _APART * np.minimum(ranked[1 : few + 1], k3.size)
    ends = np.flatnonzero(stands_apart & (share[:few] >= 0.5))
    if not ends.size:
        return None
    top = top[: ends[-1] + 1]
    others = k3.copy()
    others[top] = 0
    return Finding(
        "spike",
        f"{plural(top.size, 'token')} of {k3.size:,} {'carries' if top.size == 1 else 'carry'} "
        f"{percent(share[top.size - 1])} of k3, which is {sums.clusters.mean(others)[0]:.4g} from "
        "the rest. This is not broad drift. It may be a rare draw that the reference likes far "
        "more, or a token that was forced or scored wrongly. Look at each.",
        tuple(map(rollouts.describe_token, np.flatnonzero(batch.counted)[top].tolist())),
    )


def from_warnings(best: Estimate, batch: Batch, sums: Sums, on_policy: bool) -> dict[str, Finding]:
    """Return, by code, the findings among the warnings of the recommended estimate."""
    found = {}
    for code, warning in zip(best.codes, best.warnings, strict=True):
        if code in _FRAMES:
            message = _FRAMES[code].format(warning)
            found[code] = Finding(code, "T" + message[1:] if message[0] == "t" else message)
    if "ratio-mean" in found and sums.ratio.total <= 0:
        # In healthy data too, r's mean is below 1, for a tail that the draws have not yet reached.
        r = 1 + batch.terms.ratio
        has_no_tail = r.size >= _SHOWS_A_TAIL and r.max() < _TAIL * r.mean()
        if on_policy or not has_no_tail:
            del found["ratio-mean"]
    return found


def impossible_weights(rollouts: Rollouts, counted: Floats, sampler: Floats) -> Finding | None:
    """Truncation can put the mean weight below 1, but no true sampler puts it above."""
    totals = sum_batch(Batch.of(rollouts.logprob, rollouts.ref_logprob, counted, sampler))
    weight, tokens = Excess(*totals.weight), totals.rows.tokens.sum()
    if not weights_are_too_high(weight, tokens):
        return None
    mean = short(float(1 + weight.total / tokens), 4)
    return Finding(
        "weight-mean",
        f"The mean of the weights q/sampler is {mean}, but under a true sampler it is at most 1, "
        "so the sampler is not used. Its log-probs may be from before the temperature, as vLLM's "
        "are by default, or of other tokens.",
    )


def not_drawn(rollouts: Rollouts, heads: Heads | None, on_policy: bool) -> Finding | None:
    """Say so if q's own lists, or the file, show that the tokens are not q's draws."""
    test = heads and check_draws(heads.logprob, heads.head_logprob)
    if test and test.is_failed:
        kind, drawn, expected, _ = test.oddest
        cause = "greedy decoding, top-p, top-k or a temperature below 1"
        if drawn > expected:
            cause = "a fixed text, another model's text or a temperature above 1"
        why = (
            f"by q's own top log-probs, it would draw about {expected:,.0f} tokens {kind}, but "
            f"there are {drawn:,}, as after {cause}"
        )
    elif rollouts.origin.not_drawn and not on_policy:
        why = f"{rollouts.origin.not_drawn} (--on-policy says that q drew them all the same)"
    else:
        return None
    return Finding(
        "not-drawn",
        f"The tokens are not draws of q: {why}. So every sampled estimate is biased. "
        "kl_lower_bound and the exact KL still hold. For an estimate, sample at temperature 1, "
        "with no top-p or top-k.",
    )


def not_finite(estimates: Sequence[Estimate], exact: tuple[float, float] | None) -> Finding | None:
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


# Whether the sampled estimates agree with a saved exact KL.

# In standard errors. Less is needed once the mean of r shows that k1 or k3 must be off.
_CLEAR, _SUSPECT = 4.0, 3.0
_FEWEST = 100  # tokens, below which a mean is too far from normal
_SHOWS_K3S_TAIL = 2000  # tokens
_SLACK = 0.01  # of the exact KL, which may have been saved in 16 bits


def exact_mismatch(
    rollouts: Rollouts, counted: Floats, sampler: Floats | None
) -> dict[str, Finding]:
    """Return the finding under the name of each estimator that it invalidates: k1, k3 or auto."""
    if rollouts.exact_kl is None:
        return {}
    exact, reference = rollouts.exact_kl[counted].astype(float), rollouts.ref_logprob
    means = _means_unlike(exact, Batch.of(rollouts.logprob, reference, counted, sampler))
    if not means:
        return {}
    # The exact KL may be that of the policy after its update.
    updated = rollouts.origin.states.get("updated")
    if updated is not None and np.isfinite(updated[counted]).all():
        after_update = Batch.of(updated, reference, counted, rollouts.logprob)
        if not _means_unlike(exact, after_update):
            return {}

    truth, names = float(exact.mean()), list(means)
    # Mass of p that q lacks makes k3 alone low, and `auto` allows for that.
    if "k1" in means or means["k3"] > truth:
        names.append("auto")
        cause = (
            "Fixed text does that, and so do top-p, top-k and a temperature, since those tokens "
            "are not drawn from all of q"
        )
    else:
        cause = "k3 is low where draws miss some of p's mass, as in a heavy tail or under top-p"
    said = listed([f"{name} is {_compared(mean, truth)}" for name, mean in means.items()])
    message = (
        f"The sampled tokens disagree with the saved exact KL: its token mean is {short(truth)}, "
        f"but {said}. {cause}. Quote the exact KL, if it is of these two models."
    )
    return dict.fromkeys(names, Finding("exact-mismatch", message))


def _compared(mean: float, truth: float) -> str:
    if truth <= 0:
        return short(mean)
    return f"{short(mean)} ({abs(mean / truth - 1):.0%} {'high' if mean > truth else 'low'})"


def _means_unlike(exact: Floats, batch: Batch) -> dict[str, float]:
    """Return the token means of k1 and k3 that clearly differ from the exact one.

    Given its prefix, a token's mean is its exact KL, so tokens need no clusters.
    """
    sums = Sums.of(batch)
    if sums.is_mere_rounding or exact.size < _FEWEST:
        return {}
    means, truth = {}, exact.mean()
    for name, values in (("k1", batch.terms.k1), ("k3", batch.terms.k3)):
        mean, error = values.mean(), (values - exact).std() / math.sqrt(exact.size)
        codes = estimate_from(name, batch, sums, on_policy=True).codes
        allowed = (_SUSPECT if "ratio-mean" in codes else _CLEAR) * error
        allowed += _SLACK * truth + 2 * sums.rounding_bias
        # A heavy tail makes the mean low in most batches, with too small an error. k3's shows
        # only in many tokens.
        may_be_low = "heavy-tail" in codes or (name == "k3" and exact.size < _SHOWS_K3S_TAIL)
        if abs(mean - truth) > allowed and (mean > truth or not may_be_low):
            means[name] = float(mean)
    return means
