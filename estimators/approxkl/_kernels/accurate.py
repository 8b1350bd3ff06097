"""Steps of the formulas that would lose digits if they were written plainly, for any library."""

import math

from approxkl._arrays import Array, detach, namespace


def k3_series(log_ratio: Array) -> Array:
    """Return k3 by Taylor's series, which keeps every digit, where |log r| < 1; and elsewhere 0."""
    xp = namespace(log_ratio)
    d = xp.where(xp.abs(log_ratio) < 1, log_ratio, 0.0)  # so that no overflow reaches a gradient
    last = 18 if d.dtype == xp.float64 else 11
    series = 1 / math.factorial(last)
    for power in range(last - 1, 1, -1):
        series = series * d + 1 / math.factorial(power)
    return series * d * d


def probs_and_log_ratio(
    logits: Array, ref_logits: Array, temperature: float
) -> tuple[Array, Array, Array]:
    """Return q, p and T (log p − log q), for each token of the vocabulary.

    Without the factor T, a ban by the least float could overflow.
    """
    q, top, log_total = _softmax(logits, temperature)
    p, ref_top, ref_log_total = _softmax(ref_logits, temperature)
    # Log-probs are rounded too coarsely for their difference, so that comes from the logits.
    gap, lost = _exact_difference(ref_logits, logits)
    shift, lost_shift = _exact_difference(ref_top, top)
    return q, p, (gap - shift) + (lost - lost_shift) - temperature * (ref_log_total - log_total)


def _softmax(logits: Array, temperature: float) -> tuple[Array, Array, Array]:
    """Return the probabilities, the largest logit, and −log of the largest probability."""
    xp = namespace(logits)
    top = xp.amax(detach(logits), -1)[..., None]
    weight = xp.exp((logits - top) / temperature)
    total = weight.sum(-1)[..., None]
    return weight / total, top, xp.log(total)


def _exact_difference(first: Array, second: Array) -> tuple[Array, Array]:
    """Return first − second, and what rounding took from it (Knuth's two-sum)."""
    difference = first - second
    recovered = difference - first
    return difference, detach((first - (difference - recovered)) - (second + recovered))
