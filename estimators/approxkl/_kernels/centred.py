"""The KL from logits in the form that every kernel uses, and that form written for compilers.

A token's *gap* is (ref_logits − logits)/T, and e is the gap less its mean under q. Then
log p − log q = e − KL, and since p sums to 1,

    KL = log(1 + Σ q k3(e)),   T ∂KL/∂logits = −q e,   T ∂KL/∂ref_logits = p − q.

So only q needs a softmax. Gaps are measured from the gap between the two largest logits, which
leaves p/q at most e^gap times the size of the vocabulary. Two things could still overflow:

- Where q bans a token, the gap is huge and q is 0, while their term is p. A compiler selects
  p − q − q e there. The other kernels raise q to p e^−REACH, which is too little to show.
- Where p bans a token, the mean is hugely negative. So e is taken from a *centre* that is no lower
  than −REACH. With m the mean of that e, KL = log(1 + Σ q k3(e) + m) − m.

So every row takes one path, with or without a ban, and however small its KL.
"""

import math
import sys
from typing import NamedTuple

from approxkl._arrays import Array, detach, namespace
from approxkl._kernels.for_numpy import series_coefficients

REACH = {4: 30, 8: 50}  # by item size
LOG2_E = 1 / math.log(2)  # exp2 is quicker than exp, and torch's compiler does not store its result

_HIGHEST_LEVEL = 64  # times the temperature
_SERIES = {4: series_coefficients(1, 6), 8: series_coefficients(1, 15)}  # of k3/e², up to |e| = 1
_RUN = 128  # terms that float32 may add one by one without losing a digit that matters
_HEADROOM = 2.0**-24  # lets a sum hold many tokens that are banned by the least float


class Anchors(NamedTuple):
    """What is subtracted from each row, in the units of the logits, so that its gaps are exact."""

    logits: Array
    ref_logits: Array
    top: Array  # the largest logit, less its anchor
    gap: Array  # between the largest logits, less their anchors. It is NaN if either is not finite


def anchors_of(top: Array, ref_top: Array, temperature: float) -> Anchors:
    """Level the two sides, given their largest logits.

    Close numbers subtract exactly, and so does a whole number that brings one nearer to 0.
    """
    xp = namespace(top)
    level = xp.clip(xp.zeros_like(top), xp.minimum(top, ref_top), xp.maximum(top, ref_top))
    tops = xp.stack([top, ref_top])
    whole = xp.round(tops - level)
    is_low = xp.amax(xp.abs(tops - whole), 0) < _HIGHEST_LEVEL * temperature
    anchors = xp.where(is_low, whole, tops)
    left = tops - anchors
    return Anchors(*_stored(anchors[0], anchors[1], left[0], left[1] - left[0]))


def centre_of(mean: Array) -> Array:
    return namespace(mean).clip(mean, -REACH[mean.dtype.itemsize], None)


def kl_of(spread: Array, mean: Array, anchors: Anchors) -> Array:
    """Return the KL from Σ q k3(e) and the mean gap."""
    xp, m = namespace(mean), mean - centre_of(mean)
    # The sum cancels only if m is so large that the logarithm no longer matters.
    kl = xp.log1p(xp.clip(spread + m, 0, 1e30)) - m
    # If p alone bans a token by −inf, the mean is −inf; or NaN, if q's share of it underflows.
    return _unless_nan(xp.where(mean > -math.inf, kl, math.inf), anchors)


def kl(logits: Array, ref_logits: Array, temperature: float) -> Array:
    """Return each row's KL, in steps that a compiler fuses into a few sums."""
    row = _Row.of(logits, ref_logits, temperature)
    xp, (q, p, e) = namespace(logits), row.tokens(logits, ref_logits)
    far = p - q - q * xp.where(xp.abs(e) < math.inf, e, 0.0)
    spread = _sums(xp.where(xp.abs(e) < 1, q * _series(e), far)) / row.total
    mean = xp.where(row.is_finite, row.mean / temperature, -math.inf)
    return kl_of(spread, mean, row.anchors)[..., 0]


def slopes(logits: Array, ref_logits: Array, temperature: float) -> list[Array]:
    """Return the gradients in both sides, which can be differentiated again. inf has none."""
    row = _Row.of(logits, ref_logits, temperature)
    xp, (q, p, e) = namespace(logits), row.tokens(logits, ref_logits)
    gap = _gaps(logits, ref_logits, row.anchors) - row.anchors.gap
    slope = q * (row.mean - xp.where((q > 0) & (gap > -math.inf), gap, 0.0))
    is_near = xp.abs(e) < 1
    near = xp.where(is_near, e, 0.0)  # so that no overflow reaches a second derivative
    surplus = xp.where(is_near, q * (near + _series(near)), p - q)
    excess = _sums(surplus) / row.total  # by which p is not normalised
    ref_slope = (surplus - q * excess) / (1 + excess)
    has_slope = row.is_finite & (row.mean / temperature > -math.inf)
    scale = 1 / (temperature * row.total)
    both = slope * (scale / temperature), ref_slope * scale
    return [_unless_nan(xp.where(has_slope, one, 0.0), row.anchors) for one in both]


class _Row(NamedTuple):
    top: Array
    ref_top: Array
    anchors: Anchors
    total: Array  # of q's weights, exp((logits − top)/T)
    mean: Array  # of the gaps, in the units of the logits
    is_finite: Array  # which it is unless p alone bans a token by −inf
    temperature: float

    @staticmethod
    def of(logits: Array, ref_logits: Array, temperature: float) -> "_Row":
        xp = namespace(logits)
        top, ref_top = (xp.amax(detach(side), -1)[..., None] for side in (logits, ref_logits))
        anchors = anchors_of(top, ref_top, temperature)
        weight = xp.exp2((logits - top) * (LOG2_E / temperature))
        gap = _gaps(logits, ref_logits, anchors)
        # A token that q bans has no weight. No inf is multiplied, or a gradient would get NaN.
        terms = weight * xp.where(xp.abs(gap) < math.inf, gap - anchors.gap, 0.0) * _HEADROOM
        total, weighted = _sums(weight), _sums(xp.where(gap == -math.inf, gap, terms))
        is_finite = weighted > -math.inf
        mean = xp.where(is_finite, weighted, 0.0) / total / _HEADROOM
        return _Row(top, ref_top, anchors, total, mean, is_finite, temperature)

    def tokens(self, logits: Array, ref_logits: Array) -> tuple[Array, Array, Array]:
        """Return q and p but for their normalisers, and e, which is the log of their ratio."""
        xp, scale = namespace(logits), LOG2_E / self.temperature
        centre = self.temperature * centre_of(self.mean / self.temperature)
        centre, offset = _stored(centre, centre + self.anchors.gap)
        q = xp.exp2((logits - self.top) * scale)
        p = xp.exp2((ref_logits - self.ref_top - centre) * scale)
        return q, p, (_gaps(logits, ref_logits, self.anchors) - offset) * (1 / self.temperature)


def _unless_nan(values: Array, anchors: Anchors) -> Array:
    xp = namespace(values)
    return xp.where(xp.isnan(anchors.gap), math.nan, values)


def _gaps(logits: Array, ref_logits: Array, anchors: Anchors) -> Array:
    return (ref_logits - anchors.ref_logits) - (logits - anchors.logits)


def _series(e: Array) -> Array:
    series, *others = _SERIES[e.dtype.itemsize]
    for coefficient in others:
        series = series * e + coefficient
    return series * e * e


def _sums(values: Array) -> Array:
    """Sum each row. On a CPU, XLA fuses the work before a product, but not that before a sum."""
    xp, length = namespace(values), values.shape[-1]
    is_xla_on_cpu = xp.__name__ == "jax.numpy" and sys.modules["jax"].default_backend() == "cpu"
    if not is_xla_on_cpu or not isinstance(length, int):  # under `jax.export` it is a symbol
        return values.sum(-1)[..., None]
    whole = length - length % _RUN
    runs = values[..., :whole].reshape(*values.shape[:-1], whole // _RUN, _RUN)
    sums = xp.matmul(runs, xp.ones(_RUN, values.dtype), precision="highest")
    return (sums.sum(-1) + values[..., whole:].sum(-1))[..., None]


def _stored(*numbers: Array) -> list[Array]:
    """Have a compiler compute these numbers once for each row, and not again for each token."""
    return list(namespace(numbers[0]).stack(numbers))
