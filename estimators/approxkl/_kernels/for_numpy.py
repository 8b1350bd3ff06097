"""k3 and `kl_from_logits` tuned for NumPy: a block at a time, in the cache, on every core.

k3 is a series near 0 and a closed form elsewhere, and few values pay for both. A result depends on
its own input alone, never on the block or the thread that it fell into.

For logits, let e be ref_logits − logits, less its mean under q, which is the offset. Then
log p − log q = e − KL, and since p sums to 1,

    KL = log(1 + Σ q k3(e)).

Any row that this cannot vouch for goes to the careful formula in `logits`.
"""

import functools
import math
from collections.abc import Callable
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.introspect import opt_func_info

from approxkl._arrays import Array, Floats, check_broadcast, check_clip, checked_booleans, to_numpy
from approxkl._core.threads import in_slices

Block: TypeAlias = tuple[int | slice | EllipsisType, ...]

_K3_BLOCK_BYTES = 1 << 20
_LOGITS_IN_BLOCK = 1 << 16
_LOGITS_IN_FLIGHT = 1 << 21  # over all threads, which bounds the extra memory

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

# Rounding in e and in expm1(e) − e is about eps × (|offset| + |e|) for each token, which must be
# small beside |e| ≈ √(2 KL). So a row's KL must pass a floor, by item size, that grows as offset².
LEAST_KL, OFFSET_COST = {4: 1e-8, 8: 1e-12}, 25
LARGEST_E = 50  # beyond it, a weight that underflowed could matter


def blocks_of(shape: tuple[int, ...], most: int) -> list[Block]:
    """Return indices that cover `shape` in order, each with at most `most` items.

    No block is larger than the first. Each is a view, however the array is strided.
    """
    if math.prod(shape) <= most:
        return [(...,)]
    length, inner = shape[0], math.prod(shape[1:])
    if inner > most:
        within = blocks_of(shape[1:], most)
        return [(index, *block) for index in range(length) for block in within]
    step = math.ceil(length / math.ceil(length / (most // inner)))  # even, with no short last one
    return [(slice(start, start + step), ...) for start in range(0, length, step)]


def k3(logprob: Floats, ref_logprob: Floats, mask: Array, clip: float | None) -> Array:
    check_clip(clip)
    arrays = [logprob, ref_logprob]
    if mask is not None:
        arrays.append(to_numpy(mask))
        check_broadcast(np.broadcast(logprob, ref_logprob).shape, arrays[2].shape)
    if len({array.shape for array in arrays}) > 1:
        arrays = list(np.broadcast_arrays(*arrays))

    def log_ratio_in(block: Block, out: Floats) -> Floats:
        np.subtract(arrays[1][block], arrays[0][block], out=out)
        if mask is not None:  # as integers: NaN × 0 is NaN, and `where` is several times as slow
            bits = out.view(f"i{out.itemsize}")
            np.multiply(bits, checked_booleans(arrays[2][block]), out=bits)
        return out if clip is None else out.clip(-float(clip), float(clip), out=out)

    return _k3_by_blocks(arrays[0], log_ratio_in)


def k3_of(log_ratio: Array) -> Array:
    values = np.asarray(log_ratio)
    return _k3_by_blocks(values, lambda block, _: values[block])


def _k3_by_blocks(like: Floats, log_ratio_in: Callable[[Block, Floats], Floats]) -> Array:
    """Return k3 of the log-ratios that a function gives for each block, given room to work in."""
    result = np.empty(like.shape, like.dtype)
    if like.size == 0:
        return result
    blocks = blocks_of(like.shape, _K3_BLOCK_BYTES // like.itemsize)

    def fill(start: int, stop: int) -> None:
        scratch = np.empty(result[blocks[0]].size, like.dtype)
        with np.errstate(all="ignore"):
            for block in blocks[start:stop]:
                out = result[block]
                log_ratio = log_ratio_in(block, scratch[: out.size].reshape(out.shape))
                _k3_into(out.ravel(), log_ratio.ravel())

    in_slices(fill, len(blocks), like.size // len(blocks))
    return result[()]


def _k3_into(out: Floats, log_ratio: Floats) -> None:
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
    folded = taylor - taylor[-1] * chebyshev / chebyshev[-1]
    return list(folded[-2::-1].tolist())


def kl_of_rows(
    logits: Floats,
    ref_logits: Floats,
    counted: Floats,
    dtype: Any,
    careful: Callable[[Floats, Floats], Floats],
) -> Array:
    """Return the KL of each counted row, and 0 for the others."""
    vocabulary = logits.shape[-1]
    shape = (1, *counted.shape)  # the extra axis lets a single row be indexed like any other
    sides = [np.broadcast_to(side, (*shape, vocabulary)) for side in (logits, ref_logits)]
    rows = np.flatnonzero(counted)
    result = np.zeros(counted.size, dtype)
    step = max(1, _LOGITS_IN_BLOCK // vocabulary)

    def fill(start: int, stop: int) -> None:
        scratch = np.empty((3, min(step, stop - start), vocabulary), dtype)
        with np.errstate(all="ignore"):
            for first in range(start, stop, step):
                chosen = rows[first : min(first + step, stop)]
                # One row is indexed by integers, which gives a view instead of a copy.
                index = np.unravel_index(chosen if step > 1 else chosen[0], shape)
                q, p = (
                    side[index].reshape(-1, vocabulary).astype(dtype, copy=False) for side in sides
                )
                kl, is_sharp = _fast_kl(q, p, *scratch[:, : chosen.size])
                if not is_sharp.all():
                    kl[~is_sharp] = careful(q[~is_sharp].astype(float), p[~is_sharp].astype(float))
                result[chosen] = kl

    most_threads = max(2, _LOGITS_IN_FLIGHT // (4 * step * vocabulary))
    in_slices(fill, rows.size, vocabulary, most_threads)
    return result.reshape(counted.shape)[()]


def _fast_kl(
    q: Floats, p: Floats, weight: Floats, gap: Floats, excess: Floats
) -> tuple[Floats, Floats]:
    """Return each row's KL, and whether it kept its digits. The last three are room to work in."""
    np.subtract(q, q.max(axis=1, keepdims=True), out=weight)
    np.exp(weight, out=weight)
    total = _row_sums(weight)
    np.subtract(p, q, out=gap)
    offset = _row_sums(gap, weight) / total
    if np.isnan(offset).any():  # tokens that both sides ban have no weight: drop them
        gap[np.isneginf(q) & np.isneginf(p)] = 0
        offset = _row_sums(gap, weight) / total
    gap -= offset.astype(gap.dtype)[:, None]
    if HAS_FAST_EXPM1:
        np.expm1(gap, out=excess)
        excess -= gap
    else:
        _k3_into(excess.ravel(), gap.ravel())
    spread = _row_sums(excess, weight) / total
    kl = np.log1p(spread)
    floor = LEAST_KL[gap.itemsize] * np.maximum(1, OFFSET_COST * offset**2)
    return kl, (kl > floor) & (gap.max(axis=1) < LARGEST_E)


def _row_sums(values: Floats, weights: Floats | None = None) -> Floats:
    """Sum each row, in runs short enough that float32 keeps its digits and BLAS uses one thread."""
    rows, length = values.shape
    whole = length - length % 512
    runs, rest = values[:, :whole].reshape(rows, -1, 512), values[:, whole:]
    if weights is None:
        run_sums, rest_sums = np.einsum("ijk->ij", runs), rest.sum(axis=1)
    else:
        run_sums = np.vecdot(runs, weights[:, :whole].reshape(runs.shape))
        rest_sums = np.vecdot(rest, weights[:, whole:])
    return np.asarray(run_sums.sum(axis=1, dtype=float) + rest_sums)
