"""An estimator's value and confidence interval, on one real batch or on many simulated ones.

`auto` needs only the sums, and its interval is one for the KL. Any other estimator needs a value
for each token, and gets Student's t interval for its own mean, with errors by cluster.

Two things widen `auto`'s interval here. If the log-probs lie on a 16-bit grid, whose rounding alone
has a mean k3 of ε, the lower end becomes (√low − √ε)², since √k3 is about a norm of log r. And
Wilson's bound needs a variance. So Hill's estimate of the Pareto shape is taken from the top j of
the rows' largest k1, for each j up to 1.5√N. k is the highest of their 95% lower bounds, but at
most ⅞. If k is above ½, then c = ln(1/α) tokens beyond the largest value L may be missing, whose
mean is L/(1 − k). The upper end is then at least k1's mean plus cL/(N(1 − k)).
"""

from typing import NamedTuple

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.auto import Mean, rule_of_three, skewed_margin, t_quantile, value_and_bounds
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.catalog.fitting import Terms
from approxkl.inference import tails
from approxkl.inference.clusters import Clusters
from approxkl.inference.inputs import Batch
from approxkl.inference.sums import Sums

_HEAVIEST = 7 / 8  # Pareto shape to allow for; calibrated on Student's t against a normal
_LEVERAGE = 2.0  # of the largest r on a fitted λ; calibrated on Gaussian pairs


class Interval(NamedTuple):
    value: Floats
    stderr: Floats  # of the value; `auto`'s ends do not follow from it
    low: Floats
    high: Floats
    coefficient: Floats  # λ, or its mean over the draws; NaN for an estimator that is no blend
    values: Floats | None = None  # the tokens' values, of which a t interval is taken


def confidence_interval(
    estimator: Estimator, batch: Batch, sums: Sums, confidence: float = 0.95
) -> Interval:
    if estimator.is_auto:
        return auto_interval(sums, confidence)
    if estimator.is_blend:
        return blend_interval(estimator, batch.terms, sums, confidence)
    return t_interval(token_values(estimator, batch, sums), sums, confidence)


@np.errstate(all="ignore")
def auto_interval(sums: Sums, confidence: float = 0.95) -> Interval:
    """Take `auto`'s bounds, and widen them for a heavy tail of k1 and for 16-bit rounding."""
    clusters, size = sums.clusters, sums.clusters.tokens_per_unit
    means = [sums.k1, sums.k3, clusters.aggregate(sums.rows.bounded_k3)]
    if clusters.is_sum:  # it is bounded for each token, where the floor is known
        means = [Mean(mean.value / size, mean.influence / size[..., None]) for mean in means]
    bounds = value_and_bounds(means, sums.coefficient, sums.tokens, confidence, clusters.is_sum)
    value, stderr, low, high = [size * x for x in bounds] if clusters.is_sum else bounds

    # A t bound knows nothing of the few tokens that a Pareto tail may hold above the largest seen.
    mean_beyond = sums.largest_k1 / (1 - np.minimum(sums.k1_shape, _HEAVIEST))
    unseen = np.where(sums.k1_shape > tails.NO_VARIANCE, rule_of_three(confidence) * mean_beyond, 0)
    high = np.maximum(high, sums.k1.value + unseen / sums.tokens * size)

    low = less_rounding(low, sums)
    return _unless_infinite(Interval(value, stderr, low, high, sums.coefficient), sums)


def less_rounding(low: Floats, sums: Sums) -> Floats:
    """√k3 is about a norm of log r, which 16-bit rounding raises by at most its own."""
    if not sums.rounding_bias:
        return low
    added = sums.rounding_bias * sums.clusters.tokens_per_unit
    return np.asarray(np.maximum(np.sqrt(low) - np.sqrt(added), 0) ** 2)


@np.errstate(all="ignore")
def blend_interval(
    estimator: Estimator, terms: Terms, sums: Sums, confidence: float = 0.95
) -> Interval:
    """Return the t interval of −log r + λ(r − 1), for a λ that is fixed or fitted."""
    clusters, fit = sums.clusters, estimator.fit
    if fit:
        coefficients = fit.coefficients(terms, clusters.of_tokens() if fit.is_held_out else None)
    else:
        coefficients = np.full((*terms.k1.shape[:-1], 1), estimator.coefficient)
    values, coefficient = terms.blend(coefficients), coefficients.mean(axis=-1)

    # A fit shrinks λ just when a large r turns up, which hides r's tail from the residuals. So
    # the error also counts the influence that the largest r would have had without that shrinking.
    hidden_error: Floats | float = 0.0
    if fit and not fit.is_held_out:
        is_largest = np.zeros(values.shape, bool)
        np.put_along_axis(is_largest, terms.ratio.argmax(axis=-1)[..., None], True, axis=-1)
        influence = _LEVERAGE * coefficient * clusters.aggregate(terms.k3 * is_largest).value
        hidden_error = np.where(is_fitted(estimator, coefficient), influence, 0)
    return t_interval(values, sums, confidence, hidden_error)._replace(coefficient=coefficient)


@np.errstate(all="ignore")
def t_interval(
    values: Floats, sums: Sums, confidence: float = 0.95, hidden_error: Floats | float = 0.0
) -> Interval:
    """Return Student's interval for the aggregate of each token's value."""
    value, stderr = sums.clusters.mean(values)
    stderr = np.hypot(stderr, hidden_error)
    margin = t_quantile(confidence, sums.clusters.count) * stderr
    low = np.where(margin < np.inf, value - margin, -np.inf)
    high = np.where(margin < np.inf, value + margin, np.inf)
    return _unless_infinite(Interval(value, stderr, low, high, np.array(np.nan), values), sums)


def _unless_infinite(interval: Interval, sums: Sums) -> Interval:
    """One token that p rules out settles the KL, whatever the others say."""
    if not sums.impossible:
        return interval
    inf = np.array(np.inf)
    return interval._replace(value=inf, stderr=inf, low=inf, high=inf)


def is_fitted(estimator: Estimator, coefficient: Floats) -> Floats:
    """Tell where λ came from the draws, and is neither k1's nor k3's."""
    return np.asarray((estimator.fit is not None) & (coefficient != 0) & (coefficient != 1))


@np.errstate(all="ignore")
def token_values(estimator: Estimator, batch: Batch, sums: Sums) -> Floats:
    """Return an estimator's value for each counted token, times its weight."""
    if estimator.is_auto:
        return batch.terms.blend(sums.coefficient[..., None])
    if estimator.fit:
        return batch.terms.blend(estimator.fit.coefficients(batch.terms, sums.clusters.of_tokens()))
    if estimator.reads == "log-probs":
        draws = Draws.of(batch.tokens(batch.logprob), batch.tokens(batch.ref_logprob))
    else:
        draws = Draws(batch.log_ratio())
    if estimator.per_batch:  # all the tokens are its one batch, so it has one value
        return np.asarray(estimator.values(draws.map(np.atleast_2d))[0])
    values, weight = estimator.values(draws), batch.weight()
    return values if weight is None else values * weight


def exact_mean(clusters: Clusters, values: Floats) -> tuple[float, float, tuple[float, float]]:
    """Return the mean of exact KLs, its error and its 95% interval.

    Take each token's KL or each row's sum. The only error is in which prefixes were drawn.
    """
    mean, t = clusters.aggregate(values), t_quantile(0.95, clusters.count)
    value, stderr = float(mean.value), float(mean.stderr)
    least = 0.0 if value >= 0 else -np.inf  # what was saved may be no KL
    high = value + margin_above(value, mean.influence, stderr, clusters.count)
    return value, stderr, (max(value - t * stderr, least), high)


def margin_above(excess: float, influence: Floats, stderr: float, clusters: int) -> float:
    """Return the way up to the end of a 95% interval for a mean over prompts.

    A few prompts hold much of a real KL, and a batch that lacks them looks both low and precise. So
    this allows for skew, and for three prompts, not drawn, that exceed the rest by `excess`.
    """
    if stderr == np.inf:
        return stderr
    skewed = skewed_margin(influence, stderr, t_quantile(0.95, clusters))
    return float(np.hypot(skewed, rule_of_three(0.95) * max(excess, 0) / clusters))
