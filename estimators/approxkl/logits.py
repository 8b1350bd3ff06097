"""KL at each position from whole next-token distributions.

With d = log p − log q for each token of the vocabulary,

    KL(q‖p) = Σ q k3(d) = Σ (p − q − q d).

No term is negative, so nothing cancels however close the two distributions are. An error in the
normalisers moves every d alike, which changes the sum only by half its square. A token that q lacks
adds its share of p.
"""

import math

import numpy as np

from approxkl._arrays import (
    Array,
    as_arrays,
    as_mask,
    check_broadcast,
    detach,
    namespace,
    nan_if_stray,
    quiet,
    working_type,
)
from approxkl._core import checks
from approxkl._kernels import tuned_kl
from approxkl._kernels.accurate import k3_series, probs_and_log_ratio

_UNDERFLOW = -1000  # exp of less is 0 in every type


def kl_from_logits(
    logits: Array, ref_logits: Array, *, mask: Array = None, temperature: float = 1.0
) -> Array:
    """Return the exact KL(q‖p) over the last axis, which is the vocabulary.

    Summed along a sampled sequence, this is the Rao-Blackwell estimate of the sequence's KL.
    It is never negative, and in float32 is good to a relative 1e-3 down to a KL of 1e-7.

    Parameters
    ----------
    logits, ref_logits
        Of q and p, as NumPy, torch or jax arrays. A token is banned by −inf, or by a very low
        value such as −1e9. One that p alone bans by −inf makes the KL inf, which has no gradient.
    mask
        Booleans or 0/1, for each position. Where it is 0, the result and its gradient are 0.
    temperature
        A number between 1e-10 and 1e10, by which both sides' logits are divided. No copy of them
        is made. Under `jax.jit` it must be static. To learn it, divide the logits yourself.

    Returns
    -------
    The KL at each position, as an array of the inputs' library without their last axis.

    Notes
    -----
    A counted row that is all −inf raises an error, or gives NaN under a compiler. For the backward
    pass, eager torch keeps only the inputs and a few numbers for each row, so do not change the
    logits in place before then. Logits that were made under `torch.inference_mode` are copied to be
    kept, and those made under `torch.no_grad` are not.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.kl_from_logits([[0.0, 0.0], [2.0, 0.0]], [[0.0, 0.0], [0.0, 0.0]]).round(3)
    array([0.   , 0.328])
    """
    if namespace(temperature) is not np:  # whose gradient would be lost
        raise ValueError(
            "temperature must be a number, and not a torch or jax array: under jax.jit, pass "
            'static_argnames="temperature", and to learn it, divide the logits yourself'
        )
    temperature = checks.number("temperature", temperature, above=1e-10, below=1e10)
    arrays = as_arrays(logits, ref_logits)
    dtype = working_type((logits, ref_logits), arrays)
    logits, ref_logits = arrays
    counted = _counted_rows(logits, ref_logits, mask)
    kl, may_have_empty_row = tuned_kl(
        sum_of_k3, logits, ref_logits, counted, dtype, temperature, has_mask=mask is not None
    )
    if may_have_empty_row:
        _refuse_empty_rows(logits, ref_logits, counted)
    return nan_if_stray(kl, mask)


def sum_of_k3(logits: Array, ref_logits: Array, temperature: float = 1.0) -> Array:
    """Return Σ q k3(d) over the last axis, in any library and under any transform."""
    xp = namespace(logits)
    with quiet(xp):
        q, p, scaled_d = probs_and_log_ratio(logits, ref_logits, temperature)
        d = scaled_d / temperature
        # Where q is 0, d may be huge, and overflow in a gradient that is then multiplied by q.
        is_live = logits - xp.amax(detach(logits), -1)[..., None] > _UNDERFLOW * temperature
        finite = xp.where(is_live & (scaled_d > -math.inf), scaled_d, 0.0)
        terms = xp.where(xp.abs(d) < 1, q * k3_series(d), p - q - q * finite / temperature)
        # Where p alone bans a token the KL is infinite, even if q's share of it underflows.
        is_banned = ref_logits - logits == -math.inf
        kl = (terms + xp.where(is_banned, math.inf, xp.zeros_like(terms))).sum(-1)
        return xp.where(kl == math.inf, math.inf, kl)  # which has no gradient


def _counted_rows(logits: Array, ref_logits: Array, mask: Array) -> Array:
    """Check the shapes, and return booleans in the shape of the result."""
    if logits.shape[-1:] != ref_logits.shape[-1:] or logits.shape[-1:] in ((), (0,)):
        raise ValueError(
            "the last axis must be one vocabulary on both sides, but the shapes are "
            f"{tuple(logits.shape)} and {tuple(ref_logits.shape)}"
        )
    check_broadcast(logits.shape[:-1], ref_logits.shape[:-1])
    xp = namespace(logits)
    rows = xp.ones_like(logits[..., 0], dtype=bool) & xp.ones_like(ref_logits[..., 0], dtype=bool)
    return rows if mask is None else rows & as_mask(mask, like=rows)


def _refuse_empty_rows(logits: Array, ref_logits: Array, counted: Array) -> None:
    xp = namespace(logits)
    for name, side in (("logits", logits), ("ref_logits", ref_logits)):
        empty = xp.argwhere((xp.amax(side, -1) == -math.inf) & counted)
        if len(empty):
            raise ValueError(
                f"{name} is all −inf at position {tuple(empty[0].tolist())}, which is no "
                "distribution: mask that position"
            )
