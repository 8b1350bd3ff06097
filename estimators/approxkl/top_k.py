"""KL at each position from the log-probs of a few likely tokens, which are called the *head*.

Let Q and P be the masses that q and p leave to the other tokens, the *tail*. If the whole tail
were one outcome, the KL would be the *bucket*:

    Σ_head q log(q/p) + Q log(Q/P).

Pooling outcomes can only hide a difference, so that is `kl_lower_bound`. What it hides is Q times
the KL within the tail, where the ratio is r′ = r Q/P. The drawn token estimates that, if it fell in
the tail, by −log r′ + λ(r′ − 1). With that term the sum is `kl_top_k`. It is unbiased for any λ
that does not depend on the draw, so the head may choose it: 1 near p, and 0 far away. The head also
guesses that KL, so that the draw need only correct the guess.

An exact head with a sampled tail is from Lunjun Zhang and Jimmy Ba ("EMA Policy Gradient", arXiv
2602.04417), whose own form is `estimator="k1"`.

With T = 1 for a draw in the tail, and g that guess, the default is

    bucket + T·(−log r′ + λ(r′ − 1)) + g·(Q − T).

A small tail's mass is mostly rounding, which log(P/Q) would magnify. So the code takes r′ =
r·exp(−c), for a c near log(P/Q), in a form that is unbiased for any c and linear in Q and P:

    Σ_head q·k3(d) + (1 − λ exp(−c))·P + (λ − 1 − c + g)·Q + T·(−log r′ + λ(r′ − 1) − g).

Its gradient in q is Σ_head q(c − d)·∇log q + T(c − d)·∇log q, whose mean is the KL's for any λ.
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
from approxkl._heads import Sums, joined, rounding_of, sums_of
from approxkl._kernels import with_slope
from approxkl.estimators import log_ratio_of
from approxkl.penalty import kl_penalty

_LEAST_TAIL = 1e-6  # models compute in float32, so a tail below this cannot be told from none
_SMALL_TAIL = 0.1  # below it, the rounding of the log-probs may be much of a tail's mass
_BANNED = 1e5  # a mean of (log r)² that only a masked logit gives


def kl_top_k(
    logprob: Array,
    ref_logprob: Array,
    *,
    head_logprob: Array,
    head_ref_logprob: Array,
    in_head: Array,
    mask: Array = None,
    sampler_logprob: Array = None,
    estimator: Literal["auto", "k1", "k3"] = "auto",
) -> Array:
    """Estimate KL(q‖p) at each position: exact over a head of k tokens, sampled in the tail.

    The value is unbiased, and so is its gradient, which accounts for mass moving into and out of
    the head.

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
        How the tail is estimated. "auto" is quiet both near p and far from it. "k1" is Zhang and
        Ba's, which is noisy near p. "k3" is noisy far from p, and passes no gradient to the
        reference. Use "k1" if q bans tokens and no head in the call shows that, as when it is cut
        to more than k tokens: the others' values are then too low.

    Returns
    -------
    A value for each position, as an array of the inputs' library.

    Notes
    -----
    One banned token in any head makes the default use k1 for all the tails of that call. The
    gradient in q is right whether or not a ban is seen. The default refuses a finite sentinel, such
    as −9999, in p's head, and a head whose probabilities sum to over 1.02.

    Examples
    --------
    >>> import approxkl as akl
    >>> import numpy as np
    >>> q, p = np.log([[0.7, 0.2, 0.1]]), np.log([[0.5, 0.3, 0.2]])
    >>> head = {"head_logprob": q[:, :2], "head_ref_logprob": p[:, :2]}
    >>> akl.kl_top_k(q[:, 0], p[:, 0], **head, in_head=[True]).round(3)
    array([0.12])
    """
    estimator = checks.choice("estimator", estimator, ("auto", "k1", "k3"))
    sampler = logprob if sampler_logprob is None else sampler_logprob
    given = logprob, ref_logprob, sampler, head_logprob, head_ref_logprob
    arrays = as_arrays(*given)
    xp, dtype = namespace(*arrays), working_type(given, arrays)
    logprob, ref_logprob, sampler, head_logprob, head_ref_logprob = (cast(a, dtype) for a in arrays)
    if (
        head_logprob.ndim != logprob.ndim + 1
        or head_logprob.shape[-1:] != head_ref_logprob.shape[-1:]
    ):
        raise ValueError(
            "head_logprob must have the axes of logprob, and one more for the k tokens, which "
            "head_ref_logprob must have too"
        )
    check_broadcast(logprob.shape, ref_logprob.shape, sampler.shape)
    check_broadcast(head_logprob.shape, head_ref_logprob.shape)
    in_tail, counted = ~as_mask(in_head, like=logprob, name="in_head"), None
    if mask is not None:
        kept = as_mask(mask, like=logprob)
        check_broadcast(kept.shape, in_tail.shape, head_logprob.shape[:-1])
        in_tail, counted = in_tail & kept, kept[..., None]
    shapes = logprob.shape, ref_logprob.shape, sampler.shape, in_tail.shape
    check_broadcast(head_logprob.shape[:-1], max(shapes, key=math.prod))

    with quiet(xp):
        if estimator == "auto":
            head = sums_of(head_logprob, head_ref_logprob, counted, may_be_unknown=False)
            k = max(head_logprob.shape[-1], 1)
            drawn_by = None if sampler_logprob is None else sampler
            value = _auto(head, k, logprob, ref_logprob, drawn_by, in_tail)
            return nan_if_stray(nan_if_stray(value, in_head), mask)
        allowed = head_logprob != -math.inf
        counted = allowed if counted is None else allowed & counted
        if estimator == "k3":  # against a sampler's log-prob of 0, the weight is q itself
            terms = kl_penalty(
                head_logprob, detach(head_ref_logprob), sampler_logprob=0.0, mask=counted
            )
            tail = kl_penalty(logprob, detach(ref_logprob), sampler_logprob=sampler, mask=in_tail)
        else:
            head_k1 = -log_ratio_of(head_logprob, head_ref_logprob, counted)
            terms = xp.exp(xp.where(counted, head_logprob, 0.0)) * head_k1
            # On-policy, this is 1 in value and ∇log q in gradient.
            ratio = xp.exp(log_ratio_of(detach(sampler), logprob, in_tail))
            tail = -ratio * log_ratio_of(logprob, ref_logprob, in_tail)
        return nan_if_stray(nan_if_stray(terms.sum(-1) + tail, in_head), mask)


def _auto(
    head: Sums, k: int, logprob: Array, ref_logprob: Array, sampler: Array, in_tail: Array
) -> Array:
    """Return the head's sum, the drawn token's term, and what gives that term the right mean."""
    xp = namespace(logprob)
    tail, ref_tail = head.tail, head.ref_tail
    coefficient, shift, guess = _tuning(head.squares / k, tail, ref_tail, k)
    of_ref_tail = 1 - coefficient * xp.exp(-shift)
    of_tails = of_ref_tail * ref_tail + (coefficient - 1 - shift + guess) * tail
    exact = head.k3_plus(of_tails, lambda *_: (-shift, of_ref_tail))

    fixed = detach(logprob)
    within = xp.where(in_tail, ref_logprob - fixed - shift, 0.0)  # log r′
    largest = math.log(xp.finfo(within.dtype).max) - 1  # or else a λ of 0 could meet an inf
    drawn = coefficient * xp.expm1(xp.clip(within, None, largest)) - within - guess * in_tail
    slope = -detach(within)
    if sampler is not None:
        weight = xp.exp(xp.where(in_tail, fixed - detach(sampler), 0.0))
        drawn, slope = xp.where(weight > 0, weight * drawn, 0.0), weight * slope
    # As in `kl_penalty`, the slope in log q is k1's, and so has no r in it whatever λ is.
    return exact + drawn + with_slope(xp.zeros_like(slope), slope, logprob)


def _tuning(mean_square: Array, tail: Array, ref_tail: Array, k: int) -> tuple[Array, ...]:
    """Return λ, the log(P/Q) to use, and a guess at the KL within the tail. No choice adds a bias.

    `mean_square` is the head's mean of (log r)². r's tail is very heavy far from p, so λ must reach
    0 there. A small head is weak evidence of being near. docs/real-models.md says on which pairs
    the constants were chosen.
    """
    xp = namespace(tail)
    tail, ref_tail = (xp.clip(mass, _LEAST_TAIL, None) for mass in (tail, ref_tail))
    distance = (mean_square + xp.log(ref_tail / tail) ** 2) * (20 / k)
    # λ needs q to cover p. If any head shows a ban, as after top-p, then other tails hide some.
    coefficient = xp.clip(1 - distance * distance, 0.0, None) * (mean_square < _BANNED).all()
    # A shift that followed the masses' rounding would multiply that rounding by itself.
    shift = xp.log((ref_tail + _SMALL_TAIL) / (tail + _SMALL_TAIL))
    return coefficient, shift, xp.log1p(xp.clip(mean_square, None, 100.0)) / 2


def kl_lower_bound(
    head_logprob: Array,
    head_ref_logprob: Array,
    *,
    tokens: Array = None,
    ref_tokens: Array = None,
    mask: Array = None,
) -> Array:
    """Return a bound on KL(q‖p) from a few tokens' log-probs: never negative, never above the KL.

    It needs no draw, and has gradients for both sides. To distil, pass the teacher first.

    Parameters
    ----------
    head_logprob, head_ref_logprob
        log q and log p of some tokens, on a last axis, normalised over the whole vocabulary. A
        sentinel, such as −9999 or −inf, stands for a log-prob that is not known.
    tokens, ref_tokens
        The ids of those tokens, if each side lists its own. The tokens in both lists then count,
        and the lists may differ in length. A negative id is padding.
    mask
        Booleans or 0/1, for each position. Where it is 0, the result and its gradient are 0.

    Returns
    -------
    A value for each position, as an array of the inputs' library without their last axis.

    Notes
    -----
    A token that is unknown on either side joins the tail. Logits, probabilities, NaN and a token
    that is listed twice are refused: a head's probabilities must sum to at most 1.02.

    A tail's mass is 1 less the head's, which rounding can make 0 or negative. So the two masses are
    moved toward each other by that rounding, and neither is taken to be under 1e-6. Both steps can
    only lower the bound, and the gradient passes through them, so that a student can reopen a tail
    that it has closed. The rounding is known from the arrays' type, or from any head that sums to
    over 1. In bfloat16, the head's own rounding can still put the bound above the KL at single
    positions.

    Examples
    --------
    >>> import approxkl as akl
    >>> import numpy as np
    >>> q, p = np.log([0.7, 0.2]), np.log([0.3, 0.5])
    >>> akl.kl_lower_bound(q, p, tokens=[4, 9], ref_tokens=[9, 4]).round(3).item()
    0.085
    """
    given = head_logprob, head_ref_logprob
    arrays = as_arrays(*given)
    xp, dtype = namespace(*arrays), working_type(given, arrays)
    logprob, ref_logprob = (cast(array, dtype) for array in arrays)
    are_aligned = tokens is None and ref_tokens is None
    if not (logprob.ndim and ref_logprob.ndim) or (
        are_aligned and logprob.shape[-1] != ref_logprob.shape[-1]
    ):
        raise ValueError(
            f"the heads have shapes {tuple(logprob.shape)} and {tuple(ref_logprob.shape)}: put the "
            "same tokens on the last axis of both, or pass tokens and ref_tokens"
        )
    check_broadcast(logprob.shape[:-1], ref_logprob.shape[:-1])
    counted = None
    if mask is not None:
        counted = as_mask(mask, like=detach(logprob).sum(-1))[..., None]

    with quiet(xp):
        if not are_aligned:
            logprob, ref_logprob = joined(logprob, ref_logprob, tokens, ref_tokens, counted)
        head = sums_of(logprob, ref_logprob, counted, may_be_unknown=True)
        tail, ref_tail = _toward_each_other(head.tail, head.ref_tail, rounding_of(head, *arrays))
        log_ratio = xp.log(ref_tail / tail)
        pooled = tail * (xp.expm1(log_ratio) - log_ratio)  # a k3, like the head's terms

        def slopes(change: Array, ref_change: Array) -> tuple[Array, Array]:
            # They are not 0 where a mass was held up, or a student could not reopen its tail.
            ratio = (tail + change) / (ref_tail + ref_change)
            return xp.log(ratio), 1 - ratio

        return nan_if_stray(head.k3_plus(pooled, slopes), mask)


def _toward_each_other(tail: Array, ref_tail: Array, rounding: Array) -> tuple[Array, Array]:
    """Allow for the rounding of two masses in the way that can only lower the bound."""
    xp = namespace(tail)
    least = xp.clip(rounding, _LEAST_TAIL, None)
    tail, ref_tail = xp.clip(tail, least, None), xp.clip(ref_tail, least, None)
    step = xp.clip((ref_tail - tail) / 2, -rounding, rounding)
    return tail + step, ref_tail - step
