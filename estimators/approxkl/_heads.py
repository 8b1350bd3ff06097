"""From two lists of log-probs to the few sums that `top_k.py` needs, for any array library.

This is where lists are joined by their ids, sentinels are set aside, and bad input is refused.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from approxkl._arrays import (
    UNKNOWN,
    Array,
    as_arrays,
    cast,
    detach,
    is_at_hand,
    is_sentinel,
    namespace,
    taken_along,
)
from approxkl._kernels import tuned_head_sums
from approxkl._kernels.accurate import k3_series

# A term's derivatives in Q and in P, given how far those two have moved.
Slopes: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]

_MOST_MASS = 1.02  # of a head: more than any rounding of log-probs could give
_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11}  # relative, of a stored log-prob


class Sums(NamedTuple):
    """Each array has a value for each position, and no gradient."""

    tail: Array  # Q
    ref_tail: Array  # P
    squares: Array  # Σ (log r)² over the head, unless tokens may be unknown
    # Returns Σ q k3(log r) over the head, plus a term in Q and P, with the gradient of both.
    k3_plus: Callable[[Array, Slopes], Array]


def sums_of(logprob: Array, ref_logprob: Array, counted: Array, may_be_unknown: bool) -> Sums:
    """Sum the heads where they are `counted`. A token with a sentinel may join the tail."""
    sides = logprob, ref_logprob
    tuned = tuned_head_sums(*sides, counted, not may_be_unknown)
    if tuned is None:
        sides = _cleaned(*sides, counted, may_be_unknown)
        tuned = tuned_head_sums(*sides, None, not may_be_unknown)
    mass, ref_mass, squares, k3_plus = tuned or _by_formula(*sides)
    if tuned:
        _require_logprobs(mass, ref_mass)
    return Sums(1 - mass, 1 - ref_mass, squares, k3_plus)


def _cleaned(
    logprob: Array, ref_logprob: Array, counted: Array, may_be_unknown: bool
) -> tuple[Array, Array]:
    """Return both sides with `UNKNOWN` for each token to leave out, which then adds to no sum."""
    xp = namespace(logprob)
    if counted is not None:
        logprob, ref_logprob = (xp.where(counted, one, UNKNOWN) for one in (logprob, ref_logprob))
    if may_be_unknown:
        is_unknown = is_sentinel(logprob) | is_sentinel(ref_logprob)
        is_unknown = is_unknown & (xp.maximum(logprob, ref_logprob) < 0.1)  # or it is to be refused
        return xp.where(is_unknown, UNKNOWN, logprob), xp.where(is_unknown, UNKNOWN, ref_logprob)
    # −inf says that the KL is infinite, but any other stand-in would pass for a large KL.
    is_unknown = is_sentinel(ref_logprob) & (ref_logprob > -math.inf) & ~is_sentinel(logprob)
    if is_at_hand(is_unknown) and is_unknown.any():
        place = tuple(xp.argwhere(is_unknown)[0].tolist())
        raise ValueError(
            f"head_ref_logprob holds a sentinel at {place}, so the KL cannot be estimated there: "
            "score that token, mask the position, or use kl_lower_bound"
        )
    return logprob, xp.where(is_unknown, math.nan, ref_logprob)


def _by_formula(
    logprob: Array, ref_logprob: Array
) -> tuple[Array, Array, Array, Callable[[Array, Slopes], Array]]:
    """Return Σ q, Σ p and Σ (log r)² over the last axis, and `Sums.k3_plus`."""
    xp = namespace(logprob)
    q, p = xp.exp(logprob), xp.exp(ref_logprob)
    in_q, in_p = logprob > -math.inf, ref_logprob > -math.inf
    d = xp.where(in_q & in_p, ref_logprob - logprob, 0.0)
    terms = xp.where(in_q & (xp.abs(d) < 1), q * k3_series(d), p - q - q * d)
    k3 = xp.where(in_q & ~in_p, math.inf, terms).sum(-1)
    live = q.sum(-1), p.sum(-1)
    mass, ref_mass = map(detach, live)
    k3 = _refusing(k3, mass, ref_mass)

    def k3_plus(term: Array, slopes: Slopes) -> Array:
        # The changes are 0 in value. Slopes taken halfway along them give second derivatives too.
        change, ref_change = mass - live[0], ref_mass - live[1]
        slope, ref_slope = slopes(change / 2, ref_change / 2)
        return k3 + term + slope * change + ref_slope * ref_change

    return mass, ref_mass, xp.where(in_q == in_p, detach(d) ** 2, math.inf).sum(-1), k3_plus


def rounding_of(sums: Sums, *given: Array) -> Array:
    """Return by how much Q and P may be off, from the type of the `given` heads and their sums."""
    xp, tails = namespace(sums.tail), (sums.tail, sums.ref_tail)
    least = 8 * float(xp.finfo(sums.tail.dtype).eps)
    if not math.prod(sums.tail.shape):
        return xp.full_like(sums.tail, least)
    # A head whose sum passes 1 shows how all were rounded, as by a server or an earlier cast.
    excess = -xp.nan_to_num(xp.minimum(*tails))
    rounding = xp.clip(xp.where(excess < _MOST_MASS - 1, excess, 0.0).max(), least, None)
    for head in given:
        if relative := _ROUNDING.get(str(head.dtype).removeprefix("torch.")):
            # A probability is off by its log-prob's error.
            x = xp.nan_to_num(cast(detach(head), sums.tail.dtype)).clip(-80, 0)
            rounding = xp.maximum(rounding, -relative * (xp.exp(x) * x).sum(-1))
    return rounding


def _refusing(values: Array, mass: Array, ref_mass: Array) -> Array:
    """Raise if a head cannot be log-probs; or, if that cannot be seen yet, make its value NaN."""
    if is_at_hand(mass):
        _require_logprobs(mass, ref_mass)
        return values
    is_valid = (mass <= _MOST_MASS) & (ref_mass <= _MOST_MASS)
    return values * cast(namespace(mass).where(is_valid, 1.0, math.nan), values.dtype)


def _require_logprobs(mass: Array, ref_mass: Array) -> None:
    xp = namespace(mass)
    for name, total in (("head_logprob", mass), ("head_ref_logprob", ref_mass)):
        if math.prod(total.shape) and not float(total.max()) <= _MOST_MASS:
            place = tuple(xp.argwhere(~(total <= _MOST_MASS))[0].tolist())
            raise ValueError(
                f"{name} cannot be log-probs: at position {place} its probabilities sum to "
                f"{float(total[place]):.3g}. Take log_softmax over the whole vocabulary first, "
                "and mask any padding"
            )


def joined(
    logprob: Array, ref_logprob: Array, tokens: Array, ref_tokens: Array, counted: Array
) -> tuple[Array, Array]:
    """Line up the log-probs of the tokens that both sides list, with sentinels in between."""
    if tokens is None or ref_tokens is None:
        raise ValueError("give both tokens and ref_tokens, or neither")
    xp, keys, values = namespace(logprob), [], []
    rows = xp.broadcast_shapes(
        *(one.shape[:-1] for one in (logprob, ref_logprob, counted) if one is not None)
    )
    lists = ("tokens", logprob, tokens), ("ref_tokens", ref_logprob, ref_tokens)
    for is_p, (name, side, given) in enumerate(lists):
        ids = as_arrays(side, given)[1]
        if ids.shape != side.shape or "int" not in str(ids.dtype):
            raise ValueError(
                f"{name} must hold a whole number for each log-prob, in the shape "
                f"{tuple(side.shape)}, but it holds {ids.dtype} in the shape {tuple(ids.shape)}"
            )
        ids = cast(ids, xp.int32)
        is_listed = (ids >= 0) & ~is_sentinel(side) & (True if counted is None else counted)
        is_listed = xp.broadcast_to(is_listed, (*rows, side.shape[-1]))
        keys.append(xp.where(is_listed, 2 * ids + is_p, -1))
        values.append(xp.where(is_listed, side, UNKNOWN))
    # A token that only one side lists is about to be dropped, so each list is checked whole.
    masses = [xp.exp(detach(side)).sum(-1) for side in values]

    # In the order of their keys, a token's two entries are neighbours.
    key, value = xp.concatenate(keys, -1), xp.concatenate(values, -1)
    order = xp.argsort(key, -1)
    key, value = taken_along(key, order), taken_along(value, order)
    first, second = key[..., :-1], key[..., 1:]
    is_repeated = ((first == second) & (first >= 0)).any(-1)
    if is_at_hand(is_repeated) and is_repeated.any():
        place = tuple(xp.argwhere(is_repeated)[0].tolist())
        raise ValueError(
            f"a token is listed twice at position {place}: give padding a negative id or a "
            "sentinel, and leave out a drawn token that a server has added to the list"
        )
    check = _refusing(cast(xp.where(is_repeated, math.nan, 0.0), value.dtype), *masses)
    is_shared = (second == first + 1) & (first % 2 == 0)
    logprob = xp.where(is_shared, value[..., :-1], UNKNOWN) + check[..., None]
    return logprob, xp.where(is_shared, value[..., 1:], UNKNOWN)
