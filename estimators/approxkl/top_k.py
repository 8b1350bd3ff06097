"""KL at each position from the log-probs of a few likely tokens, and of the token that was drawn.

The sum over the vocabulary splits into a head of k tokens, which is summed exactly, and a tail. The
drawn token estimates the tail, and counts as 0 if it fell in the head:

    KL(q‖p) = Σ_head q k1 + E_q[k1 × (x is in the tail)].

This is the estimator of Lunjun Zhang and Jimmy Ba ("EMA Policy Gradient", arXiv 2602.04417).
"""

import math
from typing import Literal

from approxkl._arrays import (
    Array,
    as_arrays,
    as_mask,
    cast,
    check_broadcast,
    detach,
    namespace,
    nan_if_stray,
    quiet,
    working_type,
)
from approxkl._core import checks
from approxkl.estimators import log_ratio_of
from approxkl.penalty import kl_penalty


def kl_top_k(
    logprob: Array,
    ref_logprob: Array,
    *,
    head_logprob: Array,
    head_ref_logprob: Array,
    in_head: Array,
    mask: Array = None,
    sampler_logprob: Array = None,
    estimator: Literal["k1", "k3"] = "k1",
) -> Array:
    """Estimate KL(q‖p) at each position: exact over a head of k tokens, sampled in the tail.

    The value is unbiased, and so is its gradient, because the tail term carries a differentiable
    ratio that accounts for mass moving into and out of the head.

    Parameters
    ----------
    logprob, ref_logprob
        Of the token drawn from q.
    head_logprob, head_ref_logprob
        Of k tokens chosen without looking at the draw, usually q's likeliest, on a last axis. They
        are normalised over the whole vocabulary, not over the head.
    in_head
        Whether the drawn token is one of those k.
    mask
        Booleans or 0/1. Where it is 0, the result and its gradient are exactly 0.
    sampler_logprob
        The drawn token's log-prob under the policy that drew it, if that was not q. The tail is
        then weighted by q/sampler.
    estimator
        What is summed over the head and sampled in the tail. "k1" is Zhang and Ba's. "k3" is far
        quieter while q is near p, but like k3 it is noisier far away and needs q to cover p; and
        like `kl_penalty` it passes no gradient to the reference.

    Returns
    -------
    A value for each position, as an array of the inputs' library.

    Examples
    --------
    >>> import approxkl as akl
    >>> import numpy as np
    >>> q, p = np.log([[0.7, 0.2, 0.1]]), np.log([[0.5, 0.3, 0.2]])
    >>> head = {"head_logprob": q[:, :2], "head_ref_logprob": p[:, :2]}
    >>> akl.kl_top_k(q[:, 0], p[:, 0], **head, in_head=[True]).round(3)
    array([0.154])
    """
    estimator = checks.choice("estimator", estimator, ("k1", "k3"))
    sampler = logprob if sampler_logprob is None else sampler_logprob
    given = logprob, ref_logprob, sampler, head_logprob, head_ref_logprob
    arrays = as_arrays(*given)
    xp, dtype = namespace(*arrays), working_type(given, arrays)
    logprob, ref_logprob, sampler, head_logprob, head_ref_logprob = (cast(a, dtype) for a in arrays)
    if head_logprob.ndim != logprob.ndim + 1:
        raise ValueError(
            "head_logprob must have the axes of logprob, and one more for the k tokens"
        )
    check_broadcast(logprob.shape, ref_logprob.shape, sampler.shape)
    in_tail = ~as_mask(in_head, like=logprob, name="in_head")
    counted = head_logprob != -math.inf
    if mask is not None:
        kept = as_mask(mask, like=logprob)
        check_broadcast(kept.shape, in_tail.shape, counted.shape[:-1])
        in_tail, counted = in_tail & kept, counted & kept[..., None]
    with quiet(xp):
        if estimator == "k3":  # against a sampler's log-prob of 0, the weight is q itself
            head = kl_penalty(
                head_logprob, detach(head_ref_logprob), sampler_logprob=0.0, mask=counted
            )
            tail = kl_penalty(logprob, detach(ref_logprob), sampler_logprob=sampler, mask=in_tail)
        else:
            head_k1 = -log_ratio_of(head_logprob, head_ref_logprob, counted)
            head = xp.exp(xp.where(counted, head_logprob, 0.0)) * head_k1
            # On-policy, this is 1 in value and ∇log q in gradient.
            ratio = xp.exp(log_ratio_of(detach(sampler), logprob, in_tail))
            tail = -ratio * log_ratio_of(logprob, ref_logprob, in_tail)
        check_broadcast(head.shape[:-1], tail.shape)
        return nan_if_stray(nan_if_stray(head.sum(-1) + tail, in_head), mask)
