"""`auto`: a value and an interval that assume only that the mean of r is at most 1.

E r = 1 − m, where m ≥ 0 is p's mass that the draws do not reach, and a sample often cannot tell m
from 0. So −log r + λ(r − 1) has the mean KL − λm. Any λ ≥ 0 gives a valid lower end, but only k1
gives a valid upper end. docs/maths.md derives each step. The last axis holds the clusters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from approxkl._arrays import Floats

LARGEST_LOG_RATIO = 30.0  # k3 is taken at no more than this, so that its square stays finite
BOUND = 1.0  # on each token's k3, for a lower end that no spike can drag down

_LARGEST_COEFFICIENT = 2.0
_SLACK = 1.05  # k3, or else k1, is kept unless fitting cuts the variance by more than this
_NEGLIGIBLE = 0.01  # a λ that has shrunk to this share of itself is 0
# λ starts to shrink when m is 1 + 1.2·√ln(the gain in variance) errors above 0, or at most 9. The
# more that λ gains, the more a needless retreat to k1 costs, so the more evidence it takes.
_PATIENCE, _MOST_PATIENCE = 1.2, 9.0


@dataclass(frozen=True)
class Mean:
    """A mean over tokens, and each cluster's part of its error. Those parts sum to 0."""

    value: Floats
    parts: Floats

    @classmethod
    def of_draws(cls, values: Floats) -> "Mean":
        mean = values.mean(axis=-1)
        return cls(mean, (values - mean[..., None]) / values.shape[-1])

    @np.errstate(all="ignore")
    def covariance(self, other: "Mean") -> Floats:
        count = self.parts.shape[-1]
        products = np.einsum("...i,...i", self.parts, other.parts)
        return np.asarray(products * count / np.float64(count - 1))

    @property
    def stderr(self) -> Floats:
        """It is infinite for one cluster, and for squares that overflow."""
        variance = self.covariance(self)
        return np.where(np.isnan(variance), np.inf, np.sqrt(variance))


@dataclass(frozen=True)
class Spread:
    """The covariances of the means of k1 and k3, which give the variance of any blend."""

    k1: Floats
    both: Floats
    k3: Floats

    @classmethod
    def of(cls, k1: Mean, k3: Mean) -> "Spread":
        return cls(k1.covariance(k1), k1.covariance(k3), k3.covariance(k3))

    def at(self, share: Floats) -> Floats:
        rest = 1 - share
        apart = rest**2 * self.k1 + share**2 * self.k3
        variance = apart + 2 * rest * share * self.both
        # With two outcomes, the best blend has no variance: what is left of it is rounding.
        return np.where(variance < 1e-10 * apart, 0.0, variance)

    @property
    def of_gap(self) -> Floats:
        """Return the variance of k1 − k3, which estimates m."""
        return np.asarray(self.k1 - 2 * self.both + self.k3).clip(0)


@dataclass(frozen=True)
class Choice:
    coefficient: Floats  # λ: 0 is k1 and 1 is k3
    has_shrunk: Floats  # toward k1, because m is evident


@dataclass(frozen=True)
class Bracket:
    value: Floats
    stderr: Floats  # of the value, if its λ were fixed; the interval does not follow from it
    low: Floats
    high: Floats


def t_quantile(confidence: float, clusters: int) -> float:
    from scipy import special

    return float(special.stdtrit(clusters - 1, (1 + confidence) / 2)) if clusters > 1 else np.inf


@np.errstate(all="ignore")
def choose(gap: Floats, spread: Spread, tokens: Floats) -> Choice:
    """Take λ from the token mean of k1 − k3, and from a spread that is by token.

    Given its prefix, each token's noise is new. So tokens can choose λ where clusters are too few.
    """
    from scipy import special

    best = np.nan_to_num((spread.k1 - spread.both) / spread.of_gap, posinf=0)
    best = best.clip(0, _LARGEST_COEFFICIENT)
    allowed = _SLACK * spread.at(best)
    best = np.select([(spread.k3 <= allowed) & (spread.k1 > 0), spread.k1 > allowed], [1, best], 0)

    gain = np.log(spread.k1 / spread.at(best)).clip(0)
    patience = np.fmin(1 + _PATIENCE * np.sqrt(gain), _MOST_PATIENCE)
    patience *= special.stdtrit(tokens - 1, 0.975) / special.ndtri(0.975)
    evidence = gap / np.sqrt(spread.of_gap)
    kept = np.where(evidence > patience, (patience / evidence) ** 2, 1)
    return Choice(best * kept * (kept > _NEGLIGIBLE), kept < 1)


@np.errstate(all="ignore")
def bracket(
    means: Sequence[Mean],
    coefficient: Floats,
    tokens: Floats,
    confidence: float,
    is_sum: bool = False,
) -> Bracket:
    """Combine the token means of k1, k3 and min(k3, BOUND), which are over so many tokens."""
    k1, k3, bounded = means
    clusters, spread = k1.parts.shape[-1], Spread.of(k1, k3)
    t = t_quantile(confidence, clusters)
    # An outcome that is expected this many times is still missed with a chance of 1 − confidence.
    unseen = -math.log1p(-confidence)

    def blend(share: Floats) -> Floats:
        return np.asarray((1 - share) * k1.value + np.where(share == 0, 0, share * k3.value))

    def lower_end(mean: Floats, variance: Floats, floor: Floats | int, of: Floats | int) -> Floats:
        """Allow for the noise, and for a few more `of` so many, at the lowest possible value."""
        unseen_pull = unseen * np.maximum(mean - floor, 0) / of
        return np.asarray(mean - np.hypot(t * np.sqrt(variance), unseen_pull))

    # A λ near 0 has almost no floor, so the lower end takes the λ at which what unseen tokens may
    # take away balances the bias λm.
    most_missing = np.maximum(k1.value - k3.value, 0) + t * np.sqrt(spread.of_gap)
    share = np.maximum(coefficient, unseen / (unseen + tokens * most_missing))
    low = lower_end(blend(share), spread.at(share), np.log(share) + 1 - share, tokens)
    if is_sum:  # a few clusters that were not drawn may be empty
        low = np.minimum(low, lower_end(blend(share), spread.at(share), 0, clusters))
    spike_proof = lower_end(bounded.value, bounded.covariance(bounded), 0, clusters)
    low = np.fmax(np.fmax(low, spike_proof), 0)
    value = np.maximum(blend(coefficient), low)

    # Wilson's score bound: a k1 that is skewed to the right has more variance at a higher mean.
    cubes = np.einsum("...i,...i,...i", k1.parts, k1.parts, k1.parts).clip(0)
    skew = t * t / 2 * np.nan_to_num(cubes / np.einsum("...i,...i", k1.parts, k1.parts))
    high = np.maximum(k1.value, value) + skew + np.hypot(skew, t * np.sqrt(spread.k1))
    stderr, high = (np.where(np.isnan(v), np.inf, v) for v in (spread.at(coefficient) ** 0.5, high))
    return Bracket(value, stderr, low, high)
