"""The KL from logits in the form that every kernel uses, and that form written for compilers.

A token's *gap* is ref_logits − logits. Let e be the gap less its mean under q, divided by the
temperature T. Then log p − log q = e − KL, and since p sums to 1,

    KL = log(1 + Σ q k3(e)),   T ∂KL/∂logits = −q e,   T ∂KL/∂ref_logits = p − q.

So only q needs a softmax. Gaps are measured from the gap between the two largest logits, which
leaves p/q at most exp(gap/T) times the size of the vocabulary. Two things could still overflow:

- Where q bans a token, the gap is huge and q is 0, while their term is p. A compiler selects
  p − q − q e there. The other kernels put a floor of about p exp(−DEPTH) under q, which is too
  little to show.
- Where p bans a token, the mean is hugely negative. So e is taken from a *centre*, which is the
  mean but no lower than −DEPTH. With m the mean of that e, KL = log(1 + Σ q k3(e) + m) − m.

Gaps stay in the units of the logits for as long as they can, since a ban by the least float
overflows when it is divided by T.
"""

import math
import sys
from typing import NamedTuple

from approxkl._arrays import Array, detach, namespace
from approxkl._kernels.for_numpy import series_coefficients

# By item size, in nats: exp(−DEPTH) is lost in rounding, and exp(2 DEPTH) does not overflow.
DEPTH = {4: 30, 8: 50}
LOG2_E = 1 / math.log(2)  # exp2 is quicker than exp, and torch's compiler does not store its result

_HIGHEST_LEVEL = 64  # nats; higher logits would round away their floors and weights
_SERIES = {4: series_coefficients(1, 6), 8: series_coefficients(1, 15)}  # of k3/e², up to |e| = 1
_RUN = 128  # terms that float32 may add one by one without losing a digit that matters
_HEADROOM = 2.0**-24  # lets a sum hold many tokens that are banned by the least float


class Anchors(NamedTuple):
    """What is subtracted from each side of a row first, so that its gaps lose no digits."""

    logits: Array
    ref_logits: Array
    top: Array  # the largest logit, less its anchor
    top_gap: Array  # between the two largest, less their anchors; NaN if either is not finite


def anchors_of(top: Array, ref_top: Array, temperature: float) -> Anchors:
    """Bring the two sides' largest logits to about one level, by moving them toward 0.

    Close numbers subtract exactly, and so does a whole number that brings one nearer to 0. So the
    anchors are whole, and 0 for sides that are level already. If that would leave the logits high,
    the anchors are the largest logits themselves, which is then exact for every likely token.
    """
    xp = namespace(top)
    level = xp.clip(xp.zeros_like(top), xp.minimum(top, ref_top), xp.maximum(top, ref_top))
    tops = xp.stack([top, ref_top])
    whole = xp.round(tops - level)
    is_low = xp.amax(xp.abs(tops - whole), 0) < _HIGHEST_LEVEL * temperature
    anchors = xp.where(is_low, whole, tops)
    left = tops - anchors
    return Anchors(*_stored(anchors[0], anchors[1], left[0], left[1] - left[0]))


def centre_of(mean: Array, temperature: float) -> Array:
    return namespace(mean).clip(mean, -DEPTH[mean.dtype.itemsize] * temperature, None)


def kl_of(k3_sum: Array, mean: Array, anchors: Anchors, temperature: float) -> Array:
    """Return the KL from Σ q k3(e) and the mean gap."""
    xp, m = namespace(mean), (mean - centre_of(mean, temperature)) / temperature
    # The sum cancels only if m is so large that the logarithm no longer matters.
    kl = xp.log1p(xp.clip(k3_sum + m, 0, 1e30)) - m
    # If p alone bans a token by −inf, the mean is −inf; or NaN, if q's share of it underflows.
    return unless_nan(xp.where(m > -math.inf, kl, math.inf), anchors)


def kl(logits: Array, ref_logits: Array, temperature: float) -> Array:
    """Return each row's KL, in steps that a compiler fuses into a few sums."""
    row = _Row.of(logits, ref_logits, temperature)
    xp, (q, p, gap) = namespace(logits), row.tokens(logits, ref_logits)
    # Keep these terms short. Past some length, torch's compiler halves its vectors in bfloat16.
    e = gap * (1 / temperature)
    far = p - q - q * gap * (1 / temperature)
    k3_sum = _sums(xp.where(xp.abs(e) < 1, q * _series(e), far)) / row.total
    mean = xp.where(row.is_finite, row.mean, -math.inf)
    return kl_of(k3_sum, mean, row.anchors, temperature)[..., 0]


def slopes(logits: Array, ref_logits: Array, temperature: float) -> tuple[Array, list[Array]]:
    """Return which rows have a finite KL, and the gradients in both sides, which are 0 elsewhere.

    They can be differentiated again.
    """
    row = _Row.of(logits, ref_logits, temperature)
    xp, (q, p, centred_gap) = namespace(logits), row.tokens(logits, ref_logits)
    gap = _gaps(logits, ref_logits, row.anchors) - row.anchors.top_gap
    slope = q * (row.mean - xp.where((q > 0) & (gap > -math.inf), gap, 0.0))
    is_near = xp.abs(centred_gap) < temperature
    e = xp.where(is_near, centred_gap, 0.0) / temperature  # no overflow reaches a second derivative
    p_less_q = xp.where(is_near, q * (e + _series(e)), p - q)
    excess = _sums(p_less_q) / row.total  # of p's sum over q's
    ref_slope = (p_less_q - q * excess) / (1 + excess)
    is_finite = row.is_finite & (row.mean / temperature > -math.inf)
    scale = 1 / (temperature * row.total)
    both = slope * (scale / temperature), ref_slope * scale
    return is_finite[..., 0], [
        unless_nan(xp.where(is_finite, one, 0.0), row.anchors) for one in both
    ]


class _Row(NamedTuple):
    top: Array
    ref_top: Array
    anchors: Anchors
    total: Array  # of q's weights, exp((logits − top)/T)
    mean: Array  # of the gaps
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
        terms = weight * xp.where(xp.abs(gap) < math.inf, gap - anchors.top_gap, 0.0) * _HEADROOM
        total, weighted = _sums(weight), _sums(xp.where(gap == -math.inf, gap, terms))
        is_finite = weighted > -math.inf
        mean = xp.where(is_finite, weighted, 0.0) / total / _HEADROOM
        return _Row(top, ref_top, anchors, total, mean, is_finite, temperature)

    def tokens(self, logits: Array, ref_logits: Array) -> tuple[Array, Array, Array]:
        """Return q and p but for their normalisers, and T e: the gaps less their centre."""
        xp, scale = namespace(logits), LOG2_E / self.temperature
        centre = centre_of(self.mean, self.temperature)
        centre, offset = _stored(centre, centre + self.anchors.top_gap)
        q = xp.exp2((logits - self.top) * scale)
        p = xp.exp2((ref_logits - self.ref_top - centre) * scale)
        gap = _gaps(logits, ref_logits, self.anchors) - offset
        return q, p, xp.where(logits - self.top > -math.inf, gap, 1e30)  # so that q × gap is 0


def unless_nan(values: Array, anchors: Anchors) -> Array:
    """Put NaN in the rows that are no distribution on either side."""
    xp = namespace(values)
    return xp.where(xp.isnan(anchors.top_gap), math.nan, values)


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
    """Make torch's compiler store these, as it does a stack, and not redo them for each token."""
    return list(namespace(numbers[0]).stack(numbers))
