"""k3 tuned for NumPy. The readable formula is `estimators.k3`; this one computes the same.

Blocks stay in the cache between passes, and few values pay for both formulas.
A result depends on its own input alone, never on the block or the thread that it fell into.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np
from numpy.lib.introspect import opt_func_info

from approxkl._arrays import (
    Array,
    Floats,
    as_floats,
    check_broadcast,
    check_clip,
    checked_booleans,
    namespace,
    to_numpy,
)
from approxkl._core.threads import in_slices
from approxkl._kernels.blocks import Block, blocks_of

Function = TypeVar("Function", bound=Callable[..., Array])

_BLOCK_BYTES = 1 << 20

# NumPy vectorises expm1 only with AVX-512. Elsewhere exp is up to eight times as fast, but it
# cancels further from 0, so the series must reach further.
HAS_FAST_EXPM1 = any(
    not loop["current"].startswith("baseline")
    for loop in opt_func_info("^expm1$", "float32").get("expm1", {}).values()
)

# By item size and that flag: the |d| below which the closed form would lose more than we promise,
# and the degree of the polynomial for k3/d² that is needed there.
SERIES = {
    (4, True): (1 / 4, 4),
    (8, True): (1 / 64, 5),
    (4, False): (1, 6),
    (8, False): (1 / 8, 7),
}


def for_plain_numpy(readable: Function) -> Function:
    """Send `k3`'s NumPy calls straight here, so that the log-ratio is made by blocks too."""

    @functools.wraps(readable)
    def tuned(
        logprob: Array, ref_logprob: Array, *, mask: Array = None, clip: float | None = None
    ) -> Array:
        if namespace(logprob, ref_logprob, clip) is not np:
            return readable(logprob, ref_logprob, mask=mask, clip=clip)
        check_clip(clip)
        arrays = as_floats(logprob, ref_logprob)
        if mask is not None:
            arrays.append(to_numpy(mask))
            check_broadcast(np.broadcast(*arrays[:2]).shape, arrays[2].shape)
        if len({array.shape for array in arrays}) > 1:
            arrays = list(np.broadcast_arrays(*arrays))
        return _by_blocks(arrays[0], functools.partial(_log_ratio, arrays, clip))

    return cast(Function, tuned)


def k3(log_ratio: Array) -> Array:
    """Return eᵈ − 1 − d."""
    values = np.asarray(log_ratio)
    return _by_blocks(values, lambda block, _: values[block])


def _by_blocks(like: Floats, log_ratio_in: Callable[[Block, Floats], Floats]) -> Array:
    """Return k3 of the log-ratios that a function gives for each block, given room to work in."""
    result = np.empty(like.shape, like.dtype)
    blocks = blocks_of(like.shape, _BLOCK_BYTES // like.itemsize) if like.size else []

    def fill(start: int, stop: int) -> None:
        scratch = np.empty(result[blocks[0]].size, like.dtype)
        with np.errstate(all="ignore"):
            for block in blocks[start:stop]:
                out = result[block]
                log_ratio = log_ratio_in(block, scratch[: out.size].reshape(out.shape))
                k3_into(out.ravel(), log_ratio.ravel())

    if blocks:
        in_slices(fill, len(blocks), like.size // len(blocks))
    return result[()]


def _log_ratio(arrays: list[Floats], clip: float | None, block: Block, out: Floats) -> Floats:
    logprob, ref_logprob, *mask = (array[block] for array in arrays)
    np.subtract(ref_logprob, logprob, out=out)
    if mask:  # as integers, since NaN × 0 is NaN, and `where` is several times as slow
        bits = out.view(f"i{out.itemsize}")
        np.multiply(bits, checked_booleans(mask[0]), out=bits)
    return out if clip is None else out.clip(-float(clip), float(clip), out=out)


def k3_into(out: Floats, log_ratio: Floats) -> None:
    """Write k3 of one flat block into `out`. The caller silences NumPy's warnings."""
    bound = SERIES[log_ratio.itemsize, HAS_FAST_EXPM1][0]
    size = np.abs(log_ratio, out=out)
    largest = size.max()
    if largest < bound:
        _series_into(out, log_ratio)
        return
    # The formula that most values need runs on the whole block, and the other patches the rest.
    is_near = size < bound
    if 2 * np.count_nonzero(is_near) > is_near.size:
        most, rest, patch = _series_into, _closed_form_into, (~is_near).nonzero()[0]
    else:
        most, rest, patch = _closed_form_into, _series_into, is_near.nonzero()[0]
    most(out, log_ratio)
    if patch.size:
        others = log_ratio.take(patch, mode="wrap")  # "wrap" skips the bounds check
        out[patch] = rest(np.empty_like(others), others)
    if not largest < math.inf:
        out[log_ratio == math.inf] = math.inf  # inf − inf gave NaN


def _closed_form_into(out: Floats, log_ratio: Floats) -> Floats:
    if HAS_FAST_EXPM1:
        np.expm1(log_ratio, out=out)
    else:
        np.exp(log_ratio, out=out)
        out -= 1
    out -= log_ratio
    return out


def _series_into(out: Floats, log_ratio: Floats) -> Floats:
    coefficients = series_coefficients(*SERIES[log_ratio.itemsize, HAS_FAST_EXPM1])
    np.multiply(log_ratio, coefficients[0], out=out)
    for coefficient in coefficients[1:]:
        out += coefficient
        out *= log_ratio
    out *= log_ratio
    return out


@functools.cache
def series_coefficients(bound: float, degree: int) -> list[float]:
    """Return Taylor's series of k3/d², highest power first, with its next term folded in.

    Chebyshev's polynomial says how to spread that term over the lower powers.
    """
    taylor = np.array([1 / math.factorial(power + 2) for power in range(degree + 2)])
    chebyshev = np.polynomial.chebyshev.cheb2poly([0] * (degree + 1) + [1])
    chebyshev /= float(bound) ** np.arange(degree + 2)
    return list((taylor - taylor[-1] * chebyshev / chebyshev[-1])[-2::-1].tolist())
