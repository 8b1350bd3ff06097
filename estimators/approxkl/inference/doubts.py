"""Every reason to doubt an estimate that its sums can show, and the one rule for trust.

A doubt is grave if the interval may be wrong because of it. An estimate is reliable if no grave
doubt is raised. Each rule is written once, for one real batch and for many simulated ones alike.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from approxkl._arrays import Floats
from approxkl._core.rounding import short, with_error
from approxkl._core.text import listed, plural
from approxkl.catalog import tails
from approxkl.inference.evidence import FLOAT32_NOISE, Evidence
from approxkl.inference.sums import Excess, Sums

FEW_CLUSTERS = 30
# How far a mean may stray from 1, in normal errors. What relies on it gets the stricter limit.
_SUSPECT, _CLEAR = 3.0, 4.0
_IMPOSSIBLE_MEAN = 1e4  # by Markov's inequality, a ratio's mean gets here once in that many batches
# A mean weight below 1 means that tokens are missing, which may hold any KL. One above 1 only
# scales the estimate, and half-precision inference alone can put it at 1.002.
_HARMLESS_DEFICIT, _HARMLESS_EXCESS = 5e-4, 0.01
_MATERIAL_WEIGHT = 0.05  # the share of the variance that one weight must add, to matter
_BEYOND_A_TOKEN = 100.0  # nats: a k1 above this shows a tail that no vocabulary bounds
_MATERIAL_TAIL = 0.2  # the standard errors by which one token must move k1, to matter
_MILD_WEIGHT = 8.0  # up to here it does not matter, though it is a large share of a small batch


@dataclass(frozen=True)
class Doubt:
    code: str
    is_raised: Floats | bool  # for each batch
    say: Callable[[], str]  # only for one batch, and only if it is raised
    is_grave: bool = True


def about_the_data(evidence: Evidence) -> Iterator[Doubt]:
    """Yield the doubts that hold whatever the estimator."""
    sums, clusters, empty = evidence.sums, evidence.clusters, evidence.empty_rows
    yield Doubt(
        "masked-rows",
        bool(empty),
        lambda: f"left out {len(empty)} fully masked row(s); the first is row {empty[0]}",
        is_grave=False,
    )
    yield left_out(sums.unusable)
    yield Doubt(
        "sentinel",
        sums.sentinels > 0,
        lambda: (
            f"a stand-in for a log-prob, such as -9999, counts at "
            f"{plural(sums.sentinels, 'position')}: score those tokens again, or mask them. If the "
            "reference truly bans them, the KL is infinite"
        ),
    )
    yield Doubt(
        "few-clusters",
        1 < clusters.count < FEW_CLUSTERS,
        lambda: (
            f"only {clusters.count} {clusters.unit}s: with so few clusters the error bar is "
            "itself uncertain"
        ),
        is_grave=False,
    )
    yield Doubt(
        "unequal-lengths",
        clusters.weighs_by_length,
        lambda: (
            f"seq-mean-token-mean is biased over unequal lengths, here {clusters.lengths.min()} to "
            f"{clusters.lengths.max()}: the weight 1/length depends on what was drawn. The value "
            "is what a trainer would log, but it is not the KL of a token. token-mean gives that"
        ),
    )
    if sums.is_weighted:
        yield from _about_the_weights(evidence)
    yield not_finite(evidence)


def left_out(count: int) -> Doubt:
    return Doubt(
        "nan",
        count > 0,
        lambda: (
            f"left out {plural(count, 'counted token')} whose log-probs are NaN, +inf, or -inf "
            "for the side that drew them, or whose mask on a device is neither 0 nor 1. The "
            "estimate is for the other tokens"
        ),
    )


def not_finite(evidence: Evidence) -> Doubt:
    if evidence.sums.impossible:
        message = "ref_logprob is -inf at a counted position, so the KL is infinite"
        return Doubt("not-finite", True, lambda: message)
    unit = evidence.clusters.unit
    return Doubt(
        "not-finite",
        evidence.clusters.count == 1,
        lambda: f"one {unit} says nothing of its own error, so the error is infinite",
    )


def tail_of_k1(evidence: Evidence) -> Doubt:
    """`auto`'s upper end allows for a heavy tail, but not for one that runs this far."""
    tail, sums = evidence.tail, evidence.sums
    pull = tail.largest / sums.tokens * evidence.clusters.tokens_a_unit
    is_material = (tail.largest > _BEYOND_A_TOKEN) & (pull > _MATERIAL_TAIL * evidence.k1.stderr)
    return Doubt(
        "heavy-tail",
        tail.is_heavy & is_material & (not sums.sentinels),
        lambda: (
            f"k1 reaches {short(float(tail.largest))} in a tail so heavy that its variance may be "
            "infinite. The KL then rests on values that were not drawn, and the upper end may be "
            "too low"
        ),
    )


def about_the_ratio(evidence: Evidence, relies_on_it: Floats | bool) -> Iterator[Doubt]:
    """Judge the mean of r. An estimator relies on it if it is biased unless that mean is 1."""
    sums, k1, k3 = evidence.sums, evidence.k1, evidence.k3
    # Wrong weights move every weighted mean, so one cause would be reported twice.
    is_open = ~evidence.is_mere_rounding & ~_weights_are_off(evidence)
    # For true draws of q the product of all r has a mean of at most 1, so by Markov's inequality it
    # passes e¹⁰ once in 22,000 batches, whatever the distributions and however few the clusters.
    is_negative = is_open & (sums.rows.k1.sum(axis=-1) <= -10)
    is_negative &= (evidence.clusters.count == 1) | (-k1.value >= 3.5 * k1.stderr)
    yield Doubt(
        "negative-kl",
        is_negative,
        lambda: (
            f"k1 is {k1.value:.4g} ± {k1.stderr:.2g}, clearly below zero, which no KL is: the "
            "tokens are likelier under the reference than under the policy. The two may be "
            "swapped, or the tokens may not be the policy's own draws (greedy, forced or stale "
            "decoding). These numbers cannot tell which. Check which is which, then the sampler"
        ),
    )

    def opening() -> str:
        return f"the mean of r is {_near_one(sums.ratio.total / sums.tokens)}"

    def below() -> str:
        first, third = (with_error(float(one.value), float(one.stderr)) for one in (k1, k3))
        gap = f"{opening()}, not 1, so k1 ({first}) and k3 ({third}) disagree"
        cause = "the draws miss some of p's mass, through truncation or a tail not yet reached"
        if evidence.on_policy:
            return f"{gap}: {cause}. k1 and auto allow for that, and k3 is low"
        return (
            f"{gap}. That has two readings, which these numbers cannot tell apart. If logprob is "
            f"that of the distribution really sampled, {cause}: then k1 is right and k3 is low, "
            "and on_policy=True (or --on-policy) says so. If the sampler used top-p, top-k or a "
            "temperature that logprob leaves out, as in TRL, then both are biased, and k1 can be "
            "far too high. The exact KL from logits is right on both"
        )

    yield Doubt(
        "ratio-mean",
        is_open & ~is_negative & _is_above_one(sums.ratio, sums.tokens),
        lambda: (
            f"{opening()}, but for draws of q it is at most 1 on average. The draws may be "
            "tempered, stale or forced, or the two sides swapped or misaligned. Or else a token "
            "that q likes far more than p does has not been drawn yet"
        ),
    )
    score = np.where(is_open, _score(sums.ratio.total, sums.ratio.squares, sums.tokens), 0)
    # Draws that may not be q's bias every estimator, and a low mean of r is their only sign.
    is_biased = np.asarray(relies_on_it) | (not evidence.on_policy)
    yield Doubt("ratio-mean", (score < -_SUSPECT) & is_biased, below)
    yield Doubt("ratio-mean", (score < -_CLEAR) & ~is_biased, below, is_grave=False)


def low_precision(evidence: Evidence, stderr: Floats | float = np.inf) -> Doubt:
    """Give the `stderr` of an estimate whose interval does not allow for rounding."""
    (k1, k3), added = evidence.token_means, evidence.added_by_rounding
    is_material = (k3 < 10 * added) | (stderr < 2 * added * evidence.clusters.tokens_a_unit)
    # A frequent value is always rounded the same way, which can pass for mass outside q.
    is_material |= evidence.choice.has_shrunk & ((k1 - k3) ** 2 < 2 * added)

    def say() -> str:
        sides = evidence.sums.roundings.items()
        grids = listed([f"the {side} on {rounding.name}'s grid" for side, rounding in sides])
        return (
            f"the values lie with {grids}. That rounding alone adds about {added:.2g} to k2 and "
            f"k3, against a token mean of {k3:.2g}. No formula restores the digits: take "
            "log_softmax in float32, and store it so"
        )

    return Doubt("low-precision", (k3 > FLOAT32_NOISE) & is_material, say)


def _about_the_weights(evidence: Evidence) -> Iterator[Doubt]:
    sums, are_off = evidence.sums, _weights_are_off(evidence)
    prefixes = "" if (sums.rows.tokens == 1).all() else ", but not which prefixes were reached"
    yield Doubt(
        "weighted",
        True,
        lambda: (
            f"weighted by q/sampler for stale draws, which corrects which token was drawn{prefixes}"
            "; no weight repairs a sampler that does not cover q"
        ),
        is_grave=False,
    )
    yield Doubt(
        "weight-mean",
        are_off,
        lambda: (
            f"the mean of the weights q/sampler is {_near_one(sums.weight.total / sums.tokens)}, "
            "not 1, so they do not correct the draws. The sampler may be truncated by top-p or "
            "top-k, or its log-probs may be shifted by a position, or be a constant filler"
        ),
    )
    # A tail's shape says nothing of its size, and is unknown where rows are few or tied.
    weights = np.exp(sums.rows.largest_log_weight)
    shape, largest = tails.pareto_k(weights), weights.max(axis=-1)
    least = np.select([shape > tails.NO_VARIANCE, np.isnan(shape)], [_MATERIAL_WEIGHT, 1], np.inf)
    yield Doubt(
        "heavy-weights",
        (largest > _MILD_WEIGHT) & ((largest - 1) ** 2 > least * sums.tokens),
        lambda: (
            f"the weights have a heavy tail, with a largest of {short(float(largest))} among "
            f"{sums.tokens:,.0f}: the interval can't be trusted"
        ),
    )


def _weights_are_off(evidence: Evidence) -> Floats:
    weight, tokens = evidence.sums.weight, evidence.sums.tokens
    is_below = _score(weight.total, weight.squares, tokens) < -_CLEAR
    is_below &= weight.total < -_HARMLESS_DEFICIT * tokens
    return np.asarray(is_below | weights_are_too_high(evidence.sums))


def weights_are_too_high(sums: Sums) -> Floats:
    is_material = sums.weight.total > _HARMLESS_EXCESS * sums.tokens
    return np.asarray(_is_above_one(sums.weight, sums.tokens) & is_material)


def _is_above_one(excess: Excess, tokens: Floats) -> Floats:
    """Test the capped excess, since a few huge values would swell the error as much as the mean."""
    score = _score(excess.capped_total, excess.capped_squares, tokens)
    return np.asarray((score > _CLEAR) | (excess.total > _IMPOSSIBLE_MEAN * tokens))


@np.errstate(all="ignore")
def _score(total: Floats, squares: Floats, tokens: Floats) -> Floats:
    """Return how far a ratio's mean is from 1, as a signed normal score; NaN for one token.

    Given its prefix, each token's ratio has mean 1, so tokens need no clusters.
    """
    from scipy import special

    mean = total / tokens
    t = mean * np.sqrt((tokens - 1) / np.maximum(squares / tokens - mean * mean, 0))
    return np.asarray(-np.sign(t) * special.ndtri(special.stdtr(tokens - 1, -np.abs(t))))


def _near_one(excess: Floats) -> str:
    """Write 1 + excess with enough digits to show that it is not 1."""
    if abs(excess) < 1e-3:
        return f"1 {'+' if excess > 0 else '−'} {short(abs(float(excess)), 2)}"
    return short(1 + float(excess), 4)
