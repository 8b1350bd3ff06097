"""Estimators of KL(q‖p) from one draw x of q, as functions of its two log-probabilities.

With r = p(x)/q(x), KL(q‖p) is the mean of −log r under q, and the mean of r − 1 is zero as long as
q covers p. Hence (Schulman, "Approximating KL Divergence", 2020):

    k1 = −log r              unbiased, but negative whenever p likes x more than q does
    k2 = ½(log r)²           never negative, but biased
    k3 = (r − 1) − log r     k1 plus a term of mean zero that makes it never negative

Each takes NumPy, torch or jax arrays and returns the same kind, in the broadcast shape. The
rest of the package often holds log r already, and then calls `k1_of`, `k2_of` and `k3_of`.
"""

import math

from approxkl._arrays import Array, as_floats, clipped, masked, namespace, quiet
from approxkl._kernels import kernels_for, tuned_k3
from approxkl._kernels.accurate import k3_series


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
    log_ratio = log_ratio_of(logprob, ref_logprob, mask, clip)
    return 0.0 - log_ratio  # plain negation would give −0.0 at a tie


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
    log_ratio = log_ratio_of(logprob, ref_logprob, mask, clip)
    with quiet(namespace(log_ratio)):
        return 0.5 * log_ratio * log_ratio


@tuned_k3  # NumPy and eager torch get the same from a faster path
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

    Notes
    -----
    As for k1 and k2, a Python number takes the arrays' type, and so does a list or a NumPy array
    beside tensors on a GPU. Shapes broadcast only one way: one of them must already be the
    result's. A `logprob` of −inf makes k1 −inf, and k2 and k3 inf. If both sides are −inf, each is
    NaN. `clip` bounds an infinite log-ratio like any other, and may be traced.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.k3([-1.0, -2.0, -3.0], [-1.5, -1.0, 0.0], mask=[1, 1, 0]).round(3)
    array([0.107, 0.718, 0.   ])
    """
    log_ratio = log_ratio_of(logprob, ref_logprob, mask, clip)
    xp = namespace(log_ratio)
    d = xp.where(log_ratio == math.inf, 1e4, log_ratio)  # still inf below, but never inf − inf
    # r − 1 is expm1(d). Near 0 the two terms cancel, so their series takes over.
    return xp.where(xp.abs(d) < 1, k3_series(d), xp.expm1(d) - d)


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


def log_ratio_of(
    logprob: Array, ref_logprob: Array, mask: Array = None, clip: float | None = None
) -> Array:
    """Return log r, clipped, and 0 where masked: every estimator is 0 there."""
    logprob, ref_logprob = as_floats(logprob, ref_logprob)
    with quiet(namespace(logprob)):
        # Masking comes before exp: afterwards, 0 × inf would put NaN in the value or the gradient.
        return clipped(masked(ref_logprob - logprob, mask), clip)


def k1_of(log_ratio: Array) -> Array:
    return 0.0 - log_ratio


def k2_of(log_ratio: Array) -> Array:
    with quiet(namespace(log_ratio)):
        return 0.5 * log_ratio * log_ratio


def k3_of(log_ratio: Array) -> Array:
    if kernels := kernels_for(log_ratio):
        return kernels.k3_of(log_ratio)
    return k3(namespace(log_ratio).zeros_like(log_ratio), log_ratio)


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
