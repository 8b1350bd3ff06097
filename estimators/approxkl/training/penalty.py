"""A KL penalty whose value and gradient are both those of KL(q‖p)."""

from __future__ import annotations

from approxkl._arrays import (
    Array,
    as_floats,
    as_mask,
    detach,
    is_plain_torch,
    may_exceed,
    namespace,
    nan_if_stray,
    quiet,
)
from approxkl.estimators import k3_of, log_ratio_of
from approxkl.training.pathwise import refuse_pathwise

# Past this log-ratio q has all but dropped a token, and weight × k3 is p/sampler to every digit.
_DROPPED = 40


def kl_penalty(
    logprob: Array,
    ref_logprob: Array,
    *,
    sampler_logprob: Array = None,
    mask: Array = None,
    clip: float | None = None,
) -> Array:
    """Return a loss term for each token, with k3's value and the gradient k1 × ∇log q.

    Its expected gradient is that of the **per-token** KL(q‖p), with the prefix held fixed. It is
    not the whole-sequence gradient, which also counts a token's effect on later prefixes. For
    that, pass each sequence's summed log-probs.

    Parameters
    ----------
    logprob, ref_logprob
        log q and log p of the drawn tokens. Only `logprob` receives a gradient. Reparameterised
        draws, as from `rsample`, are refused: `k1` and `k3` have the right gradient there.
    sampler_logprob
        The log-probs under which the tokens were drawn, if not q's. Value and gradient are then
        weighted by q/sampler, which is right provided that the sampler covers q.
    mask
        Booleans or 0/1. Where it is 0, the result and its gradient are exactly 0.
    clip
        A bound on the log-ratio. Beyond it the gradient keeps its size, and does not drop to 0.

    Returns
    -------
    A loss for each token, as an array of the inputs' library.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.kl_penalty([-1.0, -2.0], [-1.5, -1.0]).round(3)
    array([0.107, 0.718])
    """
    sampler = logprob if sampler_logprob is None else sampler_logprob
    logprob, ref_logprob, sampler = as_floats(logprob, ref_logprob, sampler)
    xp = namespace(logprob)
    ref_logprob = refuse_pathwise(logprob, ref_logprob)
    fixed, ref_logprob, sampler = detach(logprob), detach(ref_logprob), detach(sampler)
    counted = None if mask is None else as_mask(mask, like=fixed)
    with quiet(xp):
        log_ratio = log_ratio_of(fixed, ref_logprob, counted, clip)
        value, slope = k3_of(log_ratio), -log_ratio
        if sampler_logprob is not None:
            weight = xp.exp(log_ratio_of(sampler, fixed, counted, None))
            value, slope = weight * value, weight * slope
            if clip is None and may_exceed(log_ratio, _DROPPED):
                value = xp.where(log_ratio > _DROPPED, xp.exp(ref_logprob - sampler), value)
        # Differentiating (q/sampler) × k3 gives the same gradient, but as a difference of terms
        # the size of r, which loses every digit when r is large.
        return nan_if_stray(_with_slope(value, slope, logprob), mask)


def _with_slope(value: Array, slope: Array, logprob: Array) -> Array:
    """Return `value` with the gradient `slope` in `logprob`, or 0 where either is not finite."""
    if is_plain_torch(value, logprob):
        from approxkl._kernels.torch_k3 import WithSlope

        return WithSlope.apply(value, slope, logprob)
    xp, fixed = namespace(logprob), detach(logprob)
    has_slope = xp.isfinite(fixed) & xp.isfinite(slope) & (slope != 0)
    score = xp.where(has_slope, logprob - fixed, 0.0)  # which is 0 in value
    return value + xp.where(has_slope, slope, 0.0) * score
