"""KL at each position from whole next-token distributions.

With d = log p − log q for each token of the vocabulary,

    KL(q‖p) = Σ q k3(d) = Σ (p − q − q d).

No term is negative, so nothing cancels however close the two distributions are. An error in the
normalisers moves every d alike, which changes the sum only by half its square. A token that q lacks
adds its share of p.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from approxkl._arrays import (
    Array,
    as_arrays,
    as_mask,
    cast,
    check_broadcast,
    detach,
    is_plain_torch,
    is_traced,
    namespace,
    nan_if_stray,
    quiet,
    working_type,
)
from approxkl._kernels import numpy_logits as logit_kernel
from approxkl.estimators import k3_series

Total: TypeAlias = Callable[[Array], Array]  # a sum over the last axis

_UNDERFLOW = -1000  # exp of less is 0 in every type


def kl_from_logits(logits: Array, ref_logits: Array, *, mask: Array = None) -> Array:
    """Return the exact KL(q‖p) over the last axis, which is the vocabulary.

    Summed along a sampled sequence, this is the Rao-Blackwell estimate of the sequence's KL.
    It is never negative, and in float32 is good to a relative 1e-3 down to a KL of 1e-7.

    Parameters
    ----------
    logits, ref_logits
        Of q and p, as NumPy, torch or jax arrays. −inf bans a token.
    mask
        Booleans or 0/1, for each position. Where it is 0, the result and its gradient are 0.

    Returns
    -------
    The KL at each position, as an array of the inputs' library without their last axis.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.kl_from_logits([[0.0, 0.0], [2.0, 0.0]], [[0.0, 0.0], [0.0, 0.0]]).round(3)
    array([0.   , 0.328])
    """
    arrays = as_arrays(logits, ref_logits)
    dtype = working_type((logits, ref_logits), arrays)
    xp, (logits, ref_logits) = namespace(*arrays), arrays
    if logits.shape[-1:] != ref_logits.shape[-1:] or logits.shape[-1:] in ((), (0,)):
        raise ValueError(
            "the last axis must be one vocabulary on both sides, but the shapes are "
            f"{tuple(logits.shape)} and {tuple(ref_logits.shape)}"
        )
    check_broadcast(logits.shape[:-1], ref_logits.shape[:-1])
    everywhere = xp.ones_like(logits[..., 0], dtype=bool) & xp.ones_like(
        ref_logits[..., 0], dtype=bool
    )
    counted = everywhere if mask is None else everywhere & as_mask(mask, like=everywhere)

    def readable(first: Array, second: Array, counted: Array | None) -> Array:
        sides = [cast(first, dtype), cast(second, dtype)]
        if counted is not None:
            sides = [xp.where(counted[..., None], side, 0.0) for side in sides]
        if xp.__name__ != "jax.numpy":
            return _readable(*sides)
        from approxkl._kernels.jax_logits import tuned

        return tuned(_readable, _compare)(*sides)

    if is_plain_torch(logits, ref_logits, counted):
        from approxkl._kernels.torch_logits import kl_of_rows

        result, may_have_empty = kl_of_rows(logits, ref_logits, counted, dtype, readable)
    else:
        if xp is np:
            result = logit_kernel.kl_of_rows(logits, ref_logits, counted, dtype, careful=_readable)
        else:
            result = readable(logits, ref_logits, None if mask is None else counted)
        may_have_empty = not is_traced(result) and xp.isnan(result).any()
    if may_have_empty:
        _refuse_empty_rows(logits, ref_logits, counted)
    return nan_if_stray(result, mask)


def _refuse_empty_rows(logits: Array, ref_logits: Array, counted: Array) -> None:
    xp = namespace(logits)
    for name, side in (("logits", logits), ("ref_logits", ref_logits)):
        empty = xp.argwhere((xp.amax(side, -1) == -math.inf) & counted)
        if len(empty):
            raise ValueError(
                f"{name} is all −inf at position {tuple(empty[0].tolist())}, which is no "
                "distribution: mask that position"
            )


def _sum(values: Array) -> Array:
    return values.sum(-1)


def _readable(logits: Array, ref_logits: Array, total: Total = _sum) -> Array:
    """The formula, for any library and under any transform. Tuned paths are tested against it."""
    xp = namespace(logits)
    with quiet(xp):
        q, p, d = _compare(logits, ref_logits, total)
        # Where q is 0, d may be huge, and overflow in a gradient that is then multiplied by q.
        is_live = logits - xp.amax(detach(logits), -1)[..., None] > _UNDERFLOW
        is_near, far = xp.abs(d) < 1, xp.where(is_live, xp.where(d > -math.inf, d, 0.0), 0.0)
        terms = xp.where(is_near, q * k3_series(xp.where(is_near, d, 0.0)), p - q - q * far)
        # Where p alone bans a token the KL is infinite, even if q's share of it underflows.
        is_banned = ref_logits - logits == -math.inf
        kl = total(terms + xp.where(is_banned, math.inf, xp.zeros_like(terms)))
        return xp.where(kl == math.inf, math.inf, kl)  # which has no gradient


def _compare(logits: Array, ref_logits: Array, total: Total) -> tuple[Array, Array, Array]:
    """Return q, p and d."""
    q, top, log_total = _softmax(logits, total)
    p, ref_top, ref_log_total = _softmax(ref_logits, total)
    # Log-probs are rounded too coarsely for their difference, so d comes from the logits.
    gap, lost = _exact_difference(ref_logits, logits)
    shift, lost_shift = _exact_difference(ref_top, top)
    return q, p, (gap - shift) + (lost - lost_shift) - (ref_log_total - log_total)


def _softmax(logits: Array, total: Total) -> tuple[Array, Array, Array]:
    """Return the probabilities, the largest logit, and −log of the largest probability."""
    xp = namespace(logits)
    top = xp.amax(detach(logits), -1)[..., None]
    log_total = xp.log(total(xp.exp(logits - top)))[..., None]
    # Dividing would save an exp, but a compiler would then store the first one's whole result.
    return xp.exp(logits - top - log_total), top, log_total


def _exact_difference(first: Array, second: Array) -> tuple[Array, Array]:
    """Return first − second, and what rounding took from it (Knuth's two-sum)."""
    difference = first - second
    recovered = difference - first
    return difference, detach((first - (difference - recovered)) - (second + recovered))
