"""The mean of exact KLs from logits, whose only error is in which prefixes were drawn."""

import math

from approxkl._arrays import Floats
from approxkl.catalog.bracket import t_quantile
from approxkl.inference.aggregation import Clusters


def exact_mean(clusters: Clusters, values: Floats) -> tuple[float, float, tuple[float, float]]:
    """Return the mean, its error and its 95% interval, from each token's KL or each row's sum."""
    value, stderr = map(float, clusters.mean(values))
    reach = t_quantile(0.95, clusters.count) * stderr if stderr < math.inf else math.inf
    least = 0.0 if value >= 0 else -math.inf  # what was saved may be no KL
    return value, stderr, (max(value - reach, least), value + reach)
