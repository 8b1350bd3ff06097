"""Exact answers, for any two distributions: in closed form, by a sum or by quadrature."""

import math
import statistics
import warnings
from dataclasses import dataclass

from approxkl._core import checks
from approxkl.catalog.estimator import MORE, Estimator
from approxkl.catalog.selection import EstimatorLike, as_estimator
from approxkl.distributions.base import ExactnessWarning, Pair
from approxkl.distributions.pairing import (
    DistributionLike,
    as_distribution,
    pair_of,
    warn_if_unknown,
)
from approxkl.distributions.quadrature import Quadrature


@dataclass(frozen=True)
class Moments:
    """What one draw of an estimator does. `bias` is its mean less the truth, such as KL(q‖p)."""

    mean: float
    bias: float
    variance: float
    prob_negative: float

    @property
    def std(self) -> float:
        return math.sqrt(self.variance)


def kl(q: DistributionLike, p: DistributionLike) -> float:
    """Return KL(q‖p) in nats: in closed form, or by a sum or a quadrature that is good to 1e-6.

    Parameters
    ----------
    q, p
        The sampled side and the other one: ours, or from scipy.stats or torch.distributions, or any
        object with `.sample(shape, *, rng)` and `.logprob(x)`.

    Returns
    -------
    A float that is never negative. It is inf where p misses part of q's support, and NaN, with a
    warning, where it cannot be computed. It is never sampled.

    Notes
    -----
    q and p may differ in family and in library, if their outcomes have one shape and are both
    discrete or both continuous. A torch distribution is copied to float64 on the CPU, and a batch
    must be wrapped in `Independent`. A von Mises lives on (−π, π). Your own object's `logprob` must
    be normalised, and `rng` must be its only source of chance. Its mass is found from its draws, so
    a far mode of weight below 1e-9 can go unnoticed.

    The KL is known for Gaussians, categoricals, Markov policies and real pairs; wherever an outcome
    is one number; for torch's distributions under the same bijections, such as tanh; and for
    vectors whose pair torch's `kl_divergence` knows. It is unknown if a density does not integrate
    to 1. Where another function takes `true_kl`, one that contradicts an exact value is set aside.

    Examples
    --------
    >>> import approxkl as akl
    >>> from scipy import stats
    >>> akl.kl(akl.Normal(0, 1), akl.Normal(1, 1))
    0.5
    >>> round(akl.kl(stats.beta(5, 5), stats.beta(2, 2)), 4)
    0.1802
    """
    pair = pair_of(q, p)
    warn_if_unknown(pair)
    return pair.kl


def entropy(q: DistributionLike, *, base: float = math.e) -> float:
    """Return the mean of −log q under q.

    Parameters
    ----------
    q
        Any distribution that `kl` takes.
    base
        Of the logarithm: 2 gives bits.

    Returns
    -------
    A float, in nats by default; or NaN, with a warning, where it cannot be computed.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.entropy(akl.Categorical([0.5, 0.5]), base=2)
    1.0
    """
    unit, q = math.log(checks.number("base", base, above=1)), as_distribution(q)
    nats: float | None = q._entropy()
    if nats is None:
        nats = Quadrature.of(q, q, q).entropy() if q._is_univariate else math.nan
    if math.isnan(nats):
        message = "the entropy cannot be integrated, so it is NaN"
        warnings.warn(message, ExactnessWarning, stacklevel=2)
    return nats / unit


def cross_entropy(q: DistributionLike, p: DistributionLike, *, base: float = math.e) -> float:
    """Return the mean of −log p under q, which is q's entropy plus KL(q‖p).

    Parameters
    ----------
    q, p
        The sampled side and the other one: ours, or from scipy.stats or torch.distributions, or any
        object with `.sample(shape, *, rng)` and `.logprob(x)`.
    base
        Of the logarithm: 2 gives bits.

    Returns
    -------
    A float, in nats by default.

    Examples
    --------
    >>> import approxkl as akl
    >>> round(akl.cross_entropy(akl.Categorical([1, 0]), akl.Categorical([0.25, 0.75]), base=2), 6)
    2.0
    """
    return entropy(q, base=base) + kl(q, p) / math.log(base)


def exact_moments(
    q: DistributionLike,
    p: DistributionLike,
    estimator: EstimatorLike,
    *,
    sampler: DistributionLike = None,
    divergence: str = "kl",
) -> Moments:
    """Return an estimator's mean, bias, variance and chance of being negative, without sampling.

    Parameters
    ----------
    q, p
        The sampled side and the other one: ours, or from scipy.stats or torch.distributions, or any
        object with `.sample(shape, *, rng)` and `.logprob(x)`.
    estimator
        A name such as "k3", a recipe or its name, a function of `(logprob, ref_logprob)`, or a
        table such as `{"name": "capped", "cap": 4}`. It must have a value for each draw.
    sampler
        Where the draws come from, if not from q. They are not reweighted.
    divergence
        What to score against, if not KL(q‖p): a name that `f_divergence` takes.

    Returns
    -------
    `Moments`. One that diverges is inf. One that cannot be computed is NaN, with a warning. Where
    an outcome is more than one number, only an estimator with a closed form has any. If a value
    takes a draw from each side, its variance is doubled, so that it is at equal cost.

    Notes
    -----
    For Gaussian vectors and Markov policies, k1, k2 and k3 have closed forms. A pure shift of the
    mean will do for other built-ins and recipes. For a Markov pair, k1's `prob_negative` is NaN
    beyond about a million possible sequences. Another divergence is exact where an outcome is one
    number, and for real pairs; KL(p‖q) and χ² are also exact for Gaussians and Markov policies.

    Examples
    --------
    >>> import approxkl as akl
    >>> from scipy import stats
    >>> akl.exact_moments(akl.Normal(0, 1), akl.Normal(1, 1), "k2").bias
    0.125
    >>> akl.exact_moments(stats.norm(), stats.t(3), "k3").variance
    inf
    """
    return _moments(pair_of(q, p, sampler, divergence=divergence), as_estimator(estimator))


def _moments(pair: Pair, estimator: Estimator) -> Moments:
    pair.require(estimator)
    if estimator.per_batch or estimator.is_random:
        cause = "is random" if estimator.is_random else "is per batch, not per draw"
        raise ValueError(f"{estimator.title} {cause}, so it has no exact moments: use simulate")
    summary = pair.summary(estimator)
    if summary is None and estimator.reader:
        raise ValueError(
            f"{estimator.title} reads {MORE[estimator.reads]}, whose combinations cannot all be "
            "listed for this pair, so it has no exact moments: use simulate"
        )
    if summary is None:
        raise ValueError(
            f"{estimator.title} has no closed form for this pair, whose outcomes have too many "
            "dimensions to integrate over: use simulate"
        )
    warn_if_unknown(pair)
    if pair.obstacle and not math.isnan(pair.truth):
        message = f"the KL is known, but other exact moments are NaN: {pair.obstacle}"
        warnings.warn(message, ExactnessWarning, stacklevel=3)
    return Moments(summary.mean, summary.mean - pair.truth, summary.variance, summary.prob_negative)


def best_coefficient(q: DistributionLike, p: DistributionLike) -> float:
    """Return the λ for which `control_variate` is unbiased with the least variance.

    That is (KL(q‖p) + KL(p‖q)) / χ²(p‖q). It is 0, which gives k1, where χ² is infinite or the
    supports differ, since any other λ then has an infinite variance or a bias.

    Parameters
    ----------
    q, p
        The sampled side and the other one: ours, or from scipy.stats or torch.distributions, or any
        object with `.sample(shape, *, rng)` and `.logprob(x)`.

    Returns
    -------
    A float; or NaN, with a warning, where it cannot be computed.

    Examples
    --------
    >>> import approxkl as akl
    >>> round(akl.best_coefficient(akl.Normal(0, 1), akl.Normal(1, 1)), 3)
    0.582
    """
    pair, swapped = pair_of(q, p), pair_of(p, q)
    chi2 = pair.known("ratio").variance
    if math.inf in (pair.kl, swapped.kl, chi2):
        return 0.0
    if math.isnan(pair.kl + swapped.kl + chi2):
        cause = pair.obstacle or swapped.obstacle or "χ²(p‖q) could not be computed"
        warnings.warn(f"the best λ is unknown, and so NaN: {cause}", ExactnessWarning, stacklevel=2)
        return math.nan
    return (pair.kl + swapped.kl) / chi2 if chi2 else 1.0


def samples_needed(
    q: DistributionLike,
    p: DistributionLike,
    estimator: EstimatorLike,
    *,
    relative_error: float,
    confidence: float | None = None,
    divergence: str = "kl",
) -> float:
    """Return the draws that bring an estimator's RMSE down to a share of the KL.

    Parameters
    ----------
    q, p
        The sampled side and the other one: ours, or from scipy.stats or torch.distributions, or any
        object with `.sample(shape, *, rng)` and `.logprob(x)`.
    estimator
        A name such as "k3", a recipe or its name, a function of `(logprob, ref_logprob)`, or a
        table such as `{"name": "capped", "cap": 4}`.
    relative_error
        That share, such as 0.1.
    confidence
        If given, the bias plus a normal interval's half-width must fit instead of the RMSE. That
        assumes that the mean is near normal.
    divergence
        What to score against, if not KL(q‖p): a name that `f_divergence` takes.

    Returns
    -------
    A whole number; inf where no number of draws will do; or NaN, with a warning, where the moments
    are unknown.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.samples_needed(akl.Normal(0, 1), akl.Normal(1, 1), "k1", relative_error=0.1)
    400
    """
    pair = pair_of(q, p, divergence=divergence)
    moments = _moments(pair, as_estimator(estimator))
    allowed = checks.number("relative_error", relative_error, above=0) * pair.truth
    if confidence is None:
        return draws_for_rmse(moments.bias, moments.variance, allowed)
    level = checks.number("confidence", confidence, above=0, below=1)
    z = statistics.NormalDist().inv_cdf((1 + level) / 2)
    return draws_for_rmse(0, z * z * moments.variance, allowed - abs(moments.bias))


def draws_for_rmse(bias: float, variance: float, rmse: float) -> float:
    """Return the fewest draws n for which bias² + variance / n is within rmse²."""
    if math.isnan(variance):
        return math.nan
    if variance == 0 and abs(bias) <= rmse < math.inf:
        return 1
    if not abs(bias) < rmse < math.inf:
        return math.inf
    draws = variance / (rmse - bias) / (rmse + bias)
    return draws if draws == math.inf else max(1, math.ceil(draws * (1 - 1e-12)))
