"""Estimators of KL(q‖p) from one draw x of q, as functions of its two log-probabilities.

With r = p(x)/q(x), KL(q‖p) is the mean of −log r under q, and the mean of r − 1 is zero as long as
q covers p. Hence (Schulman, "Approximating KL Divergence", 2020):

    k1 = −log r              unbiased, but negative whenever p likes x more than q does
    k2 = ½(log r)²           never negative, but biased
    k3 = (r − 1) − log r     k1 plus a term of mean zero that makes it never negative

Each takes NumPy, torch or jax arrays and returns the same kind, in the broadcast shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from approxkl._arrays import (
    Array,
    as_arrays,
    as_floats,
    as_mask,
    cast,
    check_clip,
    detach,
    is_plain_torch,
    is_traced,
    namespace,
    nan_if_stray,
    quiet,
)
from approxkl._kernels import numpy_k3 as kernels


def k1(
    logprob: Array, ref_logprob: Array, *, mask: Array = None, clip: float | None = None
) -> Array:
    """Return −log r for each draw: unbiased, but negative wherever p likes x more than q does.

    Parameters
    ----------
    logprob, ref_logprob
        log q(x) and log p(x), for x drawn from q, as NumPy, torch or jax arrays. Half precision is
        computed in float32, and lists and integers in float64.
    mask
        Booleans or 0/1. Where it is 0, the result and its gradient are exactly 0.
    clip
        A symmetric bound on the log-ratio. It biases the estimate wherever it acts.

    Returns
    -------
    A value for each draw, as an array of the inputs' library and broadcast shape.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.k1([-1.0, -2.0], [-1.5, -1.0])
    array([ 0.5, -1. ])
    """
    return k1_of(log_ratio_of(logprob, ref_logprob, mask, clip))


def k2(
    logprob: Array, ref_logprob: Array, *, mask: Array = None, clip: float | None = None
) -> Array:
    """Return ½(log r)² for each draw: never negative, but biased.

    Parameters
    ----------
    logprob, ref_logprob
        log q(x) and log p(x), for x drawn from q, as NumPy, torch or jax arrays. Half precision is
        computed in float32, and lists and integers in float64.
    mask
        Booleans or 0/1. Where it is 0, the result and its gradient are exactly 0.
    clip
        A symmetric bound on the log-ratio. It biases the estimate wherever it acts.

    Returns
    -------
    A value for each draw, as an array of the inputs' library and broadcast shape.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.k2([-1.0, -2.0], [-1.5, -1.0])
    array([0.125, 0.5  ])
    """
    return k2_of(log_ratio_of(logprob, ref_logprob, mask, clip))


@kernels.for_plain_numpy
def k3(
    logprob: Array, ref_logprob: Array, *, mask: Array = None, clip: float | None = None
) -> Array:
    """Return (r − 1) − log r for each draw: never negative, and unbiased if q covers p.

    For a given log-ratio, its relative error is at most 1e-13 in float64 and 2e-6 in float32.

    Parameters
    ----------
    logprob, ref_logprob
        log q(x) and log p(x), for x drawn from q, as NumPy, torch or jax arrays. Half precision is
        computed in float32, and lists and integers in float64.
    mask
        Booleans or 0/1. Where it is 0, the result and its gradient are exactly 0.
    clip
        A symmetric bound on the log-ratio. It biases the estimate wherever it acts.

    Returns
    -------
    A value for each draw, as an array of the inputs' library and broadcast shape.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.k3([-1.0, -2.0, -3.0], [-1.5, -1.0, 0.0], mask=[1, 1, 0]).round(3)
    array([0.107, 0.718, 0.   ])
    """
    log_ratio = log_ratio_of(logprob, ref_logprob, mask, clip)
    expm1 = namespace(log_ratio).expm1
    return _mended(lambda d: expm1(d) - d, log_ratio)


def control_variate(
    logprob: Array,
    ref_logprob: Array,
    *,
    coefficient: float,
    mask: Array = None,
    clip: float | None = None,
) -> Array:
    """Return −log r + λ(r − 1) for each draw, which for any λ is unbiased if q covers p.

    Parameters
    ----------
    logprob, ref_logprob
        log q(x) and log p(x), for x drawn from q, as NumPy, torch or jax arrays. Half precision is
        computed in float32, and lists and integers in float64.
    coefficient
        λ: 0 gives k1, and 1 gives k3.
    mask
        Booleans or 0/1. Where it is 0, the result and its gradient are exactly 0.
    clip
        A symmetric bound on the log-ratio. It biases the estimate wherever it acts.

    Returns
    -------
    A value for each draw, as an array of the inputs' library and broadcast shape.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.control_variate([-1.0, -2.0], [-1.5, -1.0], coefficient=0.5).round(3)
    array([ 0.303, -0.141])
    """
    if not -math.inf < coefficient < math.inf:
        raise ValueError(f"coefficient must be a finite number, not {coefficient}")
    return control_variate_of(log_ratio_of(logprob, ref_logprob, mask, clip), float(coefficient))


def log_ratio_of(logprob: Array, ref_logprob: Array, mask: Array, clip: float | None) -> Array:
    """Return log r, clipped, and 0 where masked: every estimator is 0 there."""
    logprob, ref_logprob = as_floats(logprob, ref_logprob)
    xp = namespace(logprob)
    with quiet(xp):
        log_ratio = ref_logprob - logprob
        # Masking comes before exp: afterwards, 0 × inf would put NaN in the value or the gradient.
        if mask is not None:
            log_ratio = nan_if_stray(xp.where(as_mask(mask, like=log_ratio), log_ratio, 0.0), mask)
        return log_ratio if clip is None else _clipped(log_ratio, clip)


def _clipped(log_ratio: Array, clip: Array) -> Array:
    if not is_traced(clip):
        check_clip(clip)
        return namespace(log_ratio).clip(log_ratio, -float(clip), float(clip))
    log_ratio, clip = as_arrays(log_ratio, detach(clip))
    xp, clip = namespace(clip), cast(clip, log_ratio.dtype)
    clip = xp.where(clip > 0, clip, math.nan)  # a traced value cannot be refused
    return xp.clip(log_ratio, -clip, clip)


def k1_of(log_ratio: Array) -> Array:
    return 0.0 - log_ratio  # plain negation would give −0.0 at a tie


def k2_of(log_ratio: Array) -> Array:
    with quiet(namespace(log_ratio)):
        return 0.5 * log_ratio * log_ratio


def k3_of(log_ratio: Array) -> Array:
    expm1 = namespace(log_ratio).expm1
    return _mended(lambda d: expm1(d) - d, log_ratio)


def _mended(formula: Callable[[Array], Array], log_ratio: Array) -> Array:
    """Apply k3's formula, except near 0, where its terms cancel and a series takes over."""
    xp = namespace(log_ratio)
    if xp.__name__ == "numpy":
        return kernels.k3(log_ratio)  # the same two formulas, tuned
    if is_plain_torch(log_ratio):
        from approxkl._kernels.torch_k3 import K3

        return K3.apply(log_ratio)
    # Each formula sees only its own inputs, so that the other's overflow reaches no gradient.
    is_near = xp.abs(log_ratio) < 1
    near, far = xp.where(is_near, log_ratio, 0.0), xp.where(is_near, 0.0, log_ratio)
    finite = xp.where(far == math.inf, 1e4, far)  # which still gives inf, where inf − inf would not
    return xp.where(is_near, k3_series(near), formula(finite))


def k3_series(log_ratio: Array) -> Array:
    """Return k3 by Taylor's series, which keeps every digit for a log-ratio between −1 and 1."""
    last = 18 if log_ratio.dtype == namespace(log_ratio).float64 else 11
    series = 1 / math.factorial(last)
    for power in range(last - 1, 1, -1):
        series = series * log_ratio + 1 / math.factorial(power)
    return series * log_ratio * log_ratio


def control_variate_of(log_ratio: Array, coefficient: float) -> Array:
    if coefficient == 0:
        return k1_of(log_ratio)
    xp = namespace(log_ratio)
    with quiet(xp):
        # An infinite log-ratio is set aside, or the two terms could meet as inf − inf.
        finite = xp.where(xp.isinf(log_ratio), 0.0, log_ratio)
        blend = coefficient * k3_of(finite) - (1 - coefficient) * finite
        blend = xp.where(log_ratio == math.inf, math.copysign(math.inf, coefficient), blend)
        return xp.where(log_ratio == -math.inf, math.inf, blend)[()]
