"""`auto`: a value and an interval that assume only that the mean of r is at most 1.

E r = 1 − m, where m ≥ 0 is p's mass that the draws do not reach, and a sample often cannot tell m
from 0. So the blend −log r + λ(r − 1) has the mean KL − λm. Any λ ≥ 0 gives a valid lower end, but
only k1 gives a valid upper end. The last axis holds the clusters.

Take N tokens in G clusters. Let x be the mean of k1, y(λ) that of the blend, V(λ) its variance by
cluster, and t Student's quantile. At the confidence 1 − α, an outcome that is expected c = ln(1/α)
times is missed with the chance α.

The value is y(λ), or the lower end if that is higher. λ starts as the one with the least variance,
and shrinks toward 0 as x − y(1), which estimates m, becomes evident. The constants of that rule
were tuned, and the value is not exactly unbiased.

A t bound from below misses when low values have not been drawn yet. But a blend with λ = b is least
at r = 1/b, where it is f = ln b + 1 − b. So c unseen tokens take at most c(y − f)/N from its mean:

    low = y(b) − √(t² V(b) + (c (y(b) − f) / N)²).

A small b has a deep floor, and a large one costs bM, where M is the upper t bound on m. The sum bM
− cf/N is least at b = c/(c + NM). One spike can still drag that bound to 0, so the same bound is
taken on min(k3, 1), whose mean is at most the KL.

The upper end is Wilson's score bound on k1. With u each cluster's part of x's error, a mean that is
higher by δ has about δ·Σu³/Σu² more variance. Solving δ² = t²(V(0) + δ·Σu³/Σu²) gives

    high = max(x, value) + a + √(a² + t² V(0)),   where a = t² max(Σu³, 0) / (2Σu²).

Given its prefix, each token's r has a mean of at most 1, so all this holds for sums over sequences
too. A sampler's weights leave the means as they are, and make the floor approximate.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from approxkl._arrays import Floats
from approxkl.estimators import k3_of

LARGEST_LOG_RATIO = 30.0  # k3 is taken at no more than this, so that its square stays finite
BOUND = 1.0  # on each token's k3, for a lower end that no spike can drag down

_LARGEST_COEFFICIENT = 2.0
_SLACK = 1.05  # k3, or else k1, is kept unless fitting cuts the variance by more than this
_NEGLIGIBLE = 0.01  # a λ that has shrunk to this share of itself is 0
# λ starts to shrink when m is 1 + 1.2·√ln(the gain in variance) errors above 0, or at most 9. The
# more that λ gains, the more a needless retreat to k1 costs, so the more evidence it takes.
_Z_SLOPE, _LARGEST_Z = 1.2, 9.0


class Mean(NamedTuple):
    """A mean over tokens, and each cluster's part of its error. Those parts sum to 0."""

    value: Floats
    influence: Floats

    @classmethod
    def of_draws(cls, values: Floats) -> "Mean":
        mean = values.mean(axis=-1)
        return cls(mean, (values - mean[..., None]) / values.shape[-1])

    @np.errstate(all="ignore")
    def covariance(self, other: "Mean") -> Floats:
        count = self.influence.shape[-1]
        products = np.einsum("...i,...i", self.influence, other.influence)
        return np.asarray(products * count / np.float64(count - 1))

    @property
    def stderr(self) -> Floats:
        """It is infinite for one cluster, and for squares that overflow."""
        variance = self.covariance(self)
        return np.where(np.isnan(variance), np.inf, np.sqrt(variance))


class Covariance(NamedTuple):
    """The covariance matrix of the means of k1 and k3, which gives the variance of any blend."""

    k1: Floats
    both: Floats
    k3: Floats

    @classmethod
    def of(cls, k1: Mean, k3: Mean) -> "Covariance":
        return cls(k1.covariance(k1), k1.covariance(k3), k3.covariance(k3))

    def of_blend(self, coefficient: Floats) -> Floats:
        rest = 1 - coefficient
        diagonal = rest**2 * self.k1 + coefficient**2 * self.k3
        variance = diagonal + 2 * rest * coefficient * self.both
        # With two outcomes, the best blend has no variance: what is left of it is rounding.
        return np.where(variance < 1e-10 * diagonal, 0.0, variance)

    @property
    def of_difference(self) -> Floats:
        """Return the variance of k1 − k3, which estimates m."""
        return np.asarray(self.k1 - 2 * self.both + self.k3).clip(0)


def t_quantile(confidence: float, clusters: int) -> float:
    from scipy import special

    return float(special.stdtrit(clusters - 1, (1 + confidence) / 2)) if clusters > 1 else np.inf


def rule_of_three(confidence: float) -> float:
    """Return how often an outcome is expected, if it is missed with a chance of 1 − confidence."""
    return -math.log1p(-confidence)


@np.errstate(all="ignore")
def choose_coefficient(missing: Floats, cov: Covariance, tokens: Floats) -> tuple[Floats, Floats]:
    """Return λ, and whether it has shrunk toward k1 because m is evident.

    `missing` is the token mean of k1 − k3, and `cov` is by token. Given its prefix, each token's
    noise is new, so tokens can choose λ where clusters are too few.
    """
    from scipy import special

    best = np.nan_to_num((cov.k1 - cov.both) / cov.of_difference, posinf=0)
    best = best.clip(0, _LARGEST_COEFFICIENT)
    allowed = _SLACK * cov.of_blend(best)
    best = np.select([(cov.k3 <= allowed) & (cov.k1 > 0), cov.k1 > allowed], [1, best], 0)

    log_gain = np.log(cov.k1 / cov.of_blend(best)).clip(0)
    threshold = np.fmin(1 + _Z_SLOPE * np.sqrt(log_gain), _LARGEST_Z)
    threshold *= special.stdtrit(tokens - 1, 0.975) / special.ndtri(0.975)
    z = missing / np.sqrt(cov.of_difference)
    shrinkage = np.where(z > threshold, (threshold / z) ** 2, 1)
    return best * shrinkage * (shrinkage > _NEGLIGIBLE), shrinkage < 1


@np.errstate(all="ignore")
def value_and_bounds(
    means: Sequence[Mean],
    coefficient: Floats,
    tokens: Floats,
    confidence: float,
    is_sum: bool = False,
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the value, its standard error if λ were fixed, and the lower and upper ends.

    `means` are the token means of k1, k3 and min(k3, BOUND), over so many `tokens`.
    """
    k1, k3, bounded = means
    clusters, cov = k1.influence.shape[-1], Covariance.of(k1, k3)
    t, unseen = t_quantile(confidence, clusters), rule_of_three(confidence)

    def blend(share: Floats) -> Floats:
        return np.asarray((1 - share) * k1.value + np.where(share == 0, 0, share * k3.value))

    def lower_bound(mean: Floats, variance: Floats, floor: Floats | int, n: Floats | int) -> Floats:
        """Allow for the noise, and for a few unseen values among n that lie at the floor."""
        allowance = unseen * np.maximum(mean - floor, 0) / n
        return np.asarray(mean - np.hypot(t * np.sqrt(variance), allowance))

    # A λ near 0 has almost no floor, so the lower end takes the λ at which what unseen tokens may
    # take away balances the bias λm.
    most_missing = np.maximum(k1.value - k3.value, 0) + t * np.sqrt(cov.of_difference)
    share = np.maximum(coefficient, unseen / (unseen + tokens * most_missing))
    low = lower_bound(blend(share), cov.of_blend(share), np.log(share) + 1 - share, tokens)
    if is_sum:  # a few clusters that were not drawn may be empty
        low = np.minimum(low, lower_bound(blend(share), cov.of_blend(share), 0, clusters))
    spike_proof = lower_bound(bounded.value, bounded.covariance(bounded), 0, clusters)
    low = np.fmax(np.fmax(low, spike_proof), 0)
    value = np.maximum(blend(coefficient), low)

    high = np.maximum(k1.value, value) + skewed_margin(k1.influence, np.sqrt(cov.k1), t)
    stderr = cov.of_blend(coefficient) ** 0.5
    stderr, high = (np.where(np.isnan(x), np.inf, x) for x in (stderr, high))
    return value, stderr, low, high


@np.errstate(all="ignore")
def skewed_margin(influence: Floats, stderr: Floats | float, t: float) -> Floats:
    """Return the way from a mean up to Wilson's score bound, which is t errors if there is no skew.

    Values that are skewed to the right have more variance at a higher mean.
    """
    u = influence
    cubes = np.einsum("...i,...i,...i", u, u, u).clip(0)
    skew = t * t / 2 * np.nan_to_num(cubes / np.einsum("...i,...i", u, u))
    return np.asarray(skew + np.hypot(skew, t * stderr))


def auto_of(log_ratio: Floats) -> Floats:
    """Return the value for each batch of independent draws, which lie on the last axis."""
    k3 = k3_of(log_ratio.clip(max=LARGEST_LOG_RATIO))
    means = [Mean.of_draws(values) for values in (-log_ratio, k3, k3.clip(max=BOUND))]
    size, missing = np.array(k3.shape[-1]), means[0].value - means[1].value
    coefficient, _ = choose_coefficient(missing, Covariance.of(*means[:2]), size)
    return value_and_bounds(means, coefficient, size, 0.95)[0]
