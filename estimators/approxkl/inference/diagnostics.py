"""Every reason to doubt an interval, and the one rule for trust.

A diagnostic is a function of the sums, or of the tokens' values. It flags one real batch and many
simulated ones alike. An estimate is reliable unless a flag invalidates it: the other flags are
notes. docs/estimating.md lists the codes.

A tail's weight is its Pareto shape k̂, the diagnostic of Vehtari and others: above ½, the variance
is infinite. A named estimator that relies on r is doubted from there, or from ⅓ if its λ is fitted.
"""

import operator
from collections.abc import Callable, Iterable
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from approxkl._arrays import Floats
from approxkl._core.rounding import short, with_error
from approxkl._core.text import listed, plural
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.catalog.fitting import Terms
from approxkl.inference.clusters import MISSING, Clusters
from approxkl.inference.inputs import Batch
from approxkl.inference.intervals import Interval, is_fitted
from approxkl.inference.sums import FLOAT32_NOISE, Excess, Sums
from approxkl.inference.tails import NO_SKEWNESS, NO_VARIANCE, pareto_k, variance_ess

_FEW_CLUSTERS = 30
# How far a mean may stray from 1, in normal errors. What relies on it gets the stricter limit.
_SUSPECT, _CLEAR = 3.0, 4.0
_IMPOSSIBLE_MEAN = 1e4  # by Markov's inequality, a ratio's mean gets here once in that many batches
# A mean weight below 1 means that tokens are missing, which may hold any KL. One above 1 only
# scales the estimate, and half-precision inference alone can put it at 1.002.
_HARMLESS_DEFICIT, _HARMLESS_EXCESS = 5e-4, 0.01
_MATERIAL_WEIGHT = 0.05  # the share of the variance that one weight must add, to matter
_MILD_WEIGHT = 8.0  # up to here it does not matter, though it is a large share of a small batch
_BEYOND_A_TOKEN = 100.0  # nats: a k1 above this shows a tail that no vocabulary bounds
_MATERIAL_TAIL = 0.2  # the standard errors by which one token must move k1, to matter


class Diagnostic(NamedTuple):
    code: str
    is_flagged: Floats | bool  # for each batch
    message: Callable[[], str]  # called only for one batch, and only if it is flagged
    invalidates: Floats | bool = True  # whether the interval may then be wrong


def is_warned(diagnostics: Iterable[Diagnostic]) -> Floats:
    return _any(one.is_flagged for one in diagnostics)


def is_reliable(diagnostics: Iterable[Diagnostic]) -> Floats:
    return ~_any(one.is_flagged & one.invalidates for one in diagnostics)


def _any(flags: Iterable[Floats | bool]) -> Floats:
    return np.asarray(reduce(operator.or_, flags, False))


def diagnose(
    estimator: Estimator, batch: Batch, sums: Sums, interval: Interval, on_policy: bool
) -> list[Diagnostic]:
    """Run every diagnostic that bears on this estimator. `on_policy` is as for `estimate`."""
    if estimator.is_auto:
        return diagnose_auto(sums, on_policy)
    return diagnose_t(estimator, batch.terms, sums, interval, on_policy)


@np.errstate(all="ignore")
def diagnose_auto(sums: Sums, on_policy: bool) -> list[Diagnostic]:
    found = _diagnose_data(sums)
    if sums.impossible:  # the KL is infinite, whatever the other tokens say
        return found
    found += _diagnose_ratio(sums, on_policy, uses_ratio=False)
    return [*found, heavy_k1_tail(sums), low_precision(sums)]


@np.errstate(all="ignore")
def diagnose_t(
    estimator: Estimator, terms: Terms, sums: Sums, interval: Interval, on_policy: bool
) -> list[Diagnostic]:
    found, values = _diagnose_data(sums), np.asarray(interval.values)
    if sums.impossible:
        return found
    uses_ratio = _uses_ratio(estimator, interval.coefficient)
    ratio_limit = np.where(is_fitted(estimator, interval.coefficient), NO_SKEWNESS, NO_VARIANCE)
    found += _diagnose_ratio(sums, on_policy, uses_ratio)
    found.append(heavy_tail(values, terms.ratio, sums, uses_ratio, ratio_limit))
    if estimator.coefficient != 0:  # rounding adds noise to k1, but no bias
        found.append(low_precision(sums, interval.stderr))
    if not estimator.is_blend:
        found.append(bias(estimator.title, values, interval.stderr, terms, sums))
    return found


def _uses_ratio(estimator: Estimator, coefficient: Floats) -> Floats | bool:
    """Tell whether values grow with r, as k3's do, so that r's tail and mean bear on them."""
    if estimator.is_blend:
        return np.asarray(coefficient != 0)
    if estimator.reads == "tokens":
        return False
    near, far = np.abs(estimator.values(Draws.at(np.array([10.0, 20.0]))))
    return not far <= 100 * near  # e¹⁰ times as large for k3, and 4 times for k2


# The data, whatever the estimator.


def _diagnose_data(sums: Sums) -> list[Diagnostic]:
    found = [
        masked_rows(sums),
        left_out(sums.unusable),
        sentinels(sums.sentinels),
        few_clusters(sums.clusters),
        unequal_lengths(sums.clusters),
    ]
    if sums.is_weighted:
        found += [weighted(sums), weight_mean(sums), heavy_weights(sums)]
    return [*found, not_finite(sums)]


def masked_rows(sums: Sums) -> Diagnostic:
    empty = sums.empty_rows
    return Diagnostic(
        "masked-rows",
        bool(empty),
        lambda: f"left out {len(empty)} fully masked row(s); the first is row {empty[0]}",
        invalidates=False,
    )


def left_out(count: int) -> Diagnostic:
    message = (
        f"left out {plural(count, 'counted token')} whose log-probs are NaN, +inf, or -inf for the "
        "side that drew them, or whose mask on a device is neither 0 nor 1. The estimate is for "
        "the other tokens"
    )
    return Diagnostic("nan", count > 0, lambda: message)


def sentinels(count: int) -> Diagnostic:
    message = (
        f"a stand-in for a log-prob, such as -9999, counts at {plural(count, 'position')}: score "
        "those tokens again, or mask them. If the reference truly bans them, the KL is infinite"
    )
    return Diagnostic("sentinel", count > 0, lambda: message)


def unlabelled_rows(groups: Floats) -> Diagnostic:
    count = int((groups == MISSING).sum())
    message = f"groups has no label for {plural(count, 'row')}, which count as one group"
    return Diagnostic("no-label", count > 0, lambda: message)


def few_clusters(clusters: Clusters) -> Diagnostic:
    count, unit = clusters.count, clusters.unit
    message = f"only {count} {unit}s: with so few clusters the error bar is itself uncertain"
    return Diagnostic("few-clusters", 1 < count < _FEW_CLUSTERS, lambda: message, invalidates=False)


def unequal_lengths(clusters: Clusters) -> Diagnostic:
    def message() -> str:
        return (
            f"seq-mean-token-mean is biased over unequal lengths, here {clusters.lengths.min()} to "
            f"{clusters.lengths.max()}: the weight 1/length depends on what was drawn. The value "
            "is what a trainer would log, but it is not the KL of a token. token-mean gives that"
        )

    return Diagnostic("unequal-lengths", np.ptp(clusters.scale, axis=-1) > 0, message)


def not_finite(sums: Sums) -> Diagnostic:
    if sums.impossible:
        message = "ref_logprob is -inf at a counted position, so the KL is infinite"
    else:
        message = (
            f"one {sums.clusters.unit} says nothing of its own error, so the error is infinite"
        )
    return Diagnostic(
        "not-finite", sums.impossible > 0 or sums.clusters.count == 1, lambda: message
    )


def low_precision(sums: Sums, stderr: Floats | float = np.inf) -> Diagnostic:
    """Give the `stderr` of an estimate whose interval does not allow for rounding."""
    k1, k3, added = sums.token_k1, sums.token_k3, sums.rounding_bias
    is_material = (k3 < 10 * added) | (stderr < 2 * added * sums.clusters.tokens_per_unit)
    # A frequent value is always rounded the same way, which can pass for mass outside q.
    is_material |= sums.has_shrunk & ((k1 - k3) ** 2 < 2 * added)

    def message() -> str:
        grids = listed([f"the {side} on {one.name}'s grid" for side, one in sums.roundings.items()])
        return (
            f"the values lie with {grids}. That rounding alone adds about {added:.2g} to k2 and "
            f"k3, against a token mean of {k3:.2g}. No formula restores the digits: take "
            "log_softmax in float32, and store it so"
        )

    return Diagnostic("low-precision", (k3 > FLOAT32_NOISE) & is_material, message)


# The weights q/sampler, whose mean is 1 under a true sampler.


def weighted(sums: Sums) -> Diagnostic:
    prefixes = "" if (sums.rows.tokens == 1).all() else ", but not which prefixes were reached"
    message = (
        f"weighted by q/sampler for stale draws, which corrects which token was drawn{prefixes}; "
        "no weight repairs a sampler that does not cover q"
    )
    return Diagnostic("weighted", True, lambda: message, invalidates=False)


def weight_mean(sums: Sums) -> Diagnostic:
    weight, tokens = sums.weight, sums.tokens
    is_low = _z_score(weight.total, weight.squares, tokens) < -_CLEAR
    is_low &= weight.total < -_HARMLESS_DEFICIT * tokens

    def message() -> str:
        return (
            f"the mean of the weights q/sampler is {_mean_near_one(weight, tokens)}, not 1, so "
            "they do not correct the draws. The sampler may be truncated by top-p or top-k, or "
            "its log-probs may be shifted by a position, or be a constant filler"
        )

    return Diagnostic("weight-mean", is_low | weights_are_too_high(weight, tokens), message)


def weights_are_too_high(weight: Excess, tokens: Floats) -> Floats:
    return np.asarray(_is_above_one(weight, tokens) & (weight.total > _HARMLESS_EXCESS * tokens))


def heavy_weights(sums: Sums) -> Diagnostic:
    # A tail's shape says nothing of its size, and is unknown where rows are few or tied.
    weights = np.exp(sums.rows.largest_log_weight)
    shape, largest = pareto_k(weights), weights.max(axis=-1)
    least = np.select([shape > NO_VARIANCE, np.isnan(shape)], [_MATERIAL_WEIGHT, 1], np.inf)
    is_heavy = (largest > _MILD_WEIGHT) & ((largest - 1) ** 2 > least * sums.tokens)

    def message() -> str:
        return (
            f"the weights have a heavy tail, with a largest of {short(float(largest))} among "
            f"{sums.tokens:,.0f}: the interval can't be trusted"
        )

    return Diagnostic("heavy-weights", is_heavy, message)


# The ratio r, whose mean is at most 1 for draws of q.


def _diagnose_ratio(sums: Sums, on_policy: bool, uses_ratio: Floats | bool) -> list[Diagnostic]:
    # Wrong weights move every weighted mean, so one cause would be reported twice.
    applies = ~sums.is_mere_rounding & np.logical_not(weight_mean(sums).is_flagged)
    negative = negative_kl(sums, applies)
    return [
        negative,
        ratio_above_one(sums, applies & np.logical_not(negative.is_flagged)),
        ratio_below_one(sums, applies, on_policy, uses_ratio),
    ]


def negative_kl(sums: Sums, applies: Floats) -> Diagnostic:
    k1 = sums.k1
    # For true draws of q the product of all r has a mean of at most 1, so by Markov's inequality it
    # passes e¹⁰ once in 22,000 batches, whatever the distributions and however few the clusters.
    is_negative = sums.rows.k1.sum(axis=-1) <= -10
    is_clear = (sums.clusters.count == 1) | (-k1.value >= 3.5 * k1.stderr)

    def message() -> str:
        return (
            f"k1 is {k1.value:.4g} ± {k1.stderr:.2g}, clearly below zero, which no KL is: the "
            "tokens are likelier under the reference than under the policy. The two may be "
            "swapped, or the tokens may not be the policy's own draws (greedy, forced or stale "
            "decoding). These numbers cannot tell which. Check which is which, then the sampler"
        )

    return Diagnostic("negative-kl", applies & is_negative & is_clear, message)


def ratio_above_one(sums: Sums, applies: Floats) -> Diagnostic:
    def message() -> str:
        return (
            f"the mean of r is {_mean_near_one(sums.ratio, sums.tokens)}, but for draws of q it is "
            "at most 1 on average. The draws may be tempered, stale or forced, or the two sides "
            "swapped or misaligned. Or else a token that q likes far more than p does has not "
            "been drawn yet"
        )

    return Diagnostic("ratio-mean", applies & _is_above_one(sums.ratio, sums.tokens), message)


def ratio_below_one(
    sums: Sums, applies: Floats, on_policy: bool, uses_ratio: Floats | bool
) -> Diagnostic:
    """An estimator that uses the ratio is biased unless its mean is 1."""
    # Draws that may not be q's bias every estimator, and a low mean of r is their only sign.
    is_biased = np.logical_or(uses_ratio, not on_policy)
    z = _z_score(sums.ratio.total, sums.ratio.squares, sums.tokens)
    is_low = applies & (z < -np.where(is_biased, _SUSPECT, _CLEAR))

    def message() -> str:
        k1, k3 = (with_error(float(one.value), float(one.stderr)) for one in (sums.k1, sums.k3))
        mean = _mean_near_one(sums.ratio, sums.tokens)
        gap = f"the mean of r is {mean}, not 1, so k1 ({k1}) and k3 ({k3}) disagree"
        cause = "the draws miss some of p's mass, through truncation or a tail not yet reached"
        if on_policy:
            return f"{gap}: {cause}. k1 and auto allow for that, and k3 is low"
        return (
            f"{gap}. That has two readings, which these numbers cannot tell apart. If logprob is "
            f"that of the distribution really sampled, {cause}: then k1 is right and k3 is low, "
            "and on_policy=True (or --on-policy) says so. If the sampler used top-p, top-k or a "
            "temperature that logprob leaves out, as in TRL, then both are biased, and k1 can be "
            "far too high. The exact KL from logits is right on both"
        )

    return Diagnostic("ratio-mean", is_low, message, invalidates=is_biased)


def _is_above_one(excess: Excess, tokens: Floats) -> Floats:
    """Test the capped excess, since a few huge values would swell the error as much as the mean."""
    z = _z_score(excess.capped_total, excess.capped_squares, tokens)
    return np.asarray((z > _CLEAR) | (excess.total > _IMPOSSIBLE_MEAN * tokens))


@np.errstate(all="ignore")
def _z_score(total: Floats, squares: Floats, tokens: Floats) -> Floats:
    """Return how far a ratio's mean is from 1, as a signed normal score; NaN for one token.

    Given its prefix, each token's ratio has mean 1, so tokens need no clusters.
    """
    from scipy import special

    mean = total / tokens
    t = mean * np.sqrt((tokens - 1) / np.maximum(squares / tokens - mean * mean, 0))
    return np.asarray(-np.sign(t) * special.ndtri(special.stdtr(tokens - 1, -np.abs(t))))


def _mean_near_one(excess: Excess, tokens: Floats) -> str:
    """Write a ratio's mean with enough digits to show that it is not 1."""
    above = float(excess.total / tokens)
    if abs(above) < 1e-3:
        return f"1 {'+' if above > 0 else '−'} {short(abs(above), 2)}"
    return short(1 + above, 4)


# The estimator's own values.


def heavy_k1_tail(sums: Sums) -> Diagnostic:
    """`auto`'s upper end allows for a heavy tail, but not for one that runs this far."""
    largest = sums.largest_k1
    influence = largest / sums.tokens * sums.clusters.tokens_per_unit
    is_material = (largest > _BEYOND_A_TOKEN) & (influence > _MATERIAL_TAIL * sums.k1.stderr)
    is_heavy = (sums.k1_shape > NO_VARIANCE) & is_material & (sums.sentinels == 0)

    def message() -> str:
        return (
            f"k1 reaches {short(float(largest))} in a tail so heavy that its variance may be "
            "infinite. The KL then rests on values that were not drawn, and the upper end may be "
            "too low"
        )

    return Diagnostic("heavy-tail", is_heavy, message)


def heavy_tail(
    values: Floats, ratio: Floats, sums: Sums, uses_ratio: Floats | bool, ratio_limit: Floats
) -> Diagnostic:
    """A t interval needs light tails: of its values, of k1, and of r if it uses that."""
    ess = variance_ess(values)
    distance = values - np.median(values, axis=-1, keepdims=True)
    shape = pareto_k(np.abs(distance, out=distance), overwrite_input=True)
    del distance  # it is as large as the batch
    # A tail without a variance always has a small effective size, which rules out most false alarms
    # from a noisy k̂. A very small one is enough alone, since one rare outcome has no shape to fit.
    are_values_heavy = ((shape > NO_VARIANCE) & (ess < 15)) | (ess < 4)
    is_heavy = are_values_heavy | heavy_k1_tail(sums).is_flagged
    ratio_shape = cache(lambda: pareto_k(ratio))  # it takes a pass over the tokens
    if np.any(uses_ratio):
        is_heavy = is_heavy | (uses_ratio & (ratio_shape() > ratio_limit))

    def message() -> str:
        k_hat = shape if are_values_heavy else ratio_shape()
        sign = f"the variance rests on about {ess:,.0f} of {values.size:,} values"
        if ess == 0:
            sign = "the values are all equal or they overflow, so they show no spread"
        elif k_hat > NO_SKEWNESS:
            sign = f"the tail is heavy (Pareto k̂ {k_hat:.2f}), and {sign}"
        return f"the interval can't be trusted: {sign}"

    return Diagnostic("heavy-tail", is_heavy & ~sums.is_mere_rounding, message)


def bias(name: str, values: Floats, stderr: Floats, terms: Terms, sums: Sums) -> Diagnostic:
    """Compare an estimator's values with `auto`'s blend, on the same draws."""
    blend = terms.blend(sums.coefficient[..., None])
    gap, error = sums.clusters.mean(np.subtract(values, blend, out=blend))
    return Diagnostic(
        "biased",
        (np.abs(gap) > np.maximum(3 * error, stderr / 2)) & ~sums.is_mere_rounding,
        lambda: f"{name} is biased, here by about {gap:.2g}: its interval is not one for the KL",
    )
