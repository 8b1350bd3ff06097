"""k3 tuned for NumPy: a block at a time, in the cache, on every core.

k3 is a series near 0 and a closed form elsewhere, and few values pay for both. Where the closed
form is slow, k3 comes from a table. A result depends on its own input alone, never on the block or
the thread that it fell into.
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
Writer: TypeAlias = Callable[[Floats, Floats], Floats]  # of `out` and the log-ratios

_K3_BLOCK_BYTES = 1 << 20

# NumPy vectorises expm1 only with AVX-512. Elsewhere float64 takes a table. float32 has a
# fast exp, but that cancels further from 0, so its series must reach further.
HAS_FAST_EXPM1 = any(
    not loop["current"].startswith("baseline")
    for loop in opt_func_info("^expm1$", "float32").get("expm1", {}).values()
)

# By item size: the |d| below which the closed form would lose more than we promise, and the degree
# of the polynomial for k3/d² that is needed there.
SERIES, _SERIES_BESIDE_EXP = {4: (1 / 4, 4), 8: (1 / 64, 5)}, (1, 6)

_STEP, _END, _DEGREE = 1 / 256, 32, 3  # of the table, and of the series within half a step
# Adding this rounds a number to a step, and leaves the count of steps in the sum's last bits.
_ROUNDER = np.float64(1.5 * 2**52 * _STEP)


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
        k3_into = k3_writer(scratch.size, like.dtype)
        with np.errstate(all="ignore"):
            for block in blocks[start:stop]:
                out = result[block]
                log_ratio = log_ratio_in(block, scratch[: out.size].reshape(out.shape))
                k3_into(out.ravel(), log_ratio.ravel())

    in_slices(fill, len(blocks), like.size // len(blocks))
    return result[()]


def k3_writer(most: int, dtype: Any) -> Writer:
    """Return what writes k3 of a flat block into `out`. The caller silences NumPy's warnings."""
    if HAS_FAST_EXPM1 or np.dtype(dtype).itemsize == 4:
        return _by_two_forms
    # New arrays for each block would cost more in page faults than all the arithmetic.
    return functools.partial(_by_table, np.empty((3, most)))


def _by_two_forms(out: Floats, log_ratio: Floats) -> Floats:
    bound, degree = _SERIES_BESIDE_EXP if _takes_exp(out) else SERIES[out.itemsize]
    series = functools.partial(_series_into, bound=bound, degree=degree)
    size = np.abs(log_ratio, out=out)
    largest = size.max()
    if largest < bound:
        return series(out, log_ratio)
    # The formula that most values need runs on the whole block, and the other patches the rest.
    is_near = size < bound
    if 2 * np.count_nonzero(is_near) > is_near.size:
        _patch(series(out, log_ratio), log_ratio, ~is_near, closed_form_into)
    else:
        _patch(closed_form_into(out, log_ratio), log_ratio, is_near, series)
    if not largest < math.inf:
        out[log_ratio == math.inf] = math.inf  # inf − inf gave NaN
    return out


def _by_table(room: Floats, out: Floats, log_ratio: Floats) -> Floats:
    """Split d into the table's nearest entry a and the rest, t. Then

    k3(a + t) = k3(t) + a expm1(t) + k3(a) exp(t),   where expm1(t) = t + k3(t).
    """
    table, (entry, rest, index) = _table(), room[:, : out.size]
    np.add(log_ratio, _ROUNDER, out=entry)
    first = _ROUNDER.view(np.int64) - len(table) // 2
    index = np.subtract(entry.view(np.int64), first, out=index.view(np.int64))
    entry -= _ROUNDER
    _series_into(out, np.subtract(log_ratio, entry, out=rest), _STEP / 2, _DEGREE)
    rest += out
    out += np.multiply(entry, rest, out=entry)
    rest += 1
    out += np.multiply(table.take(index, mode="clip", out=entry), rest, out=entry)
    unsigned = index.view(np.uint64)  # in which a negative index is past the end too
    if unsigned.max() >= len(table):
        _patch(out, log_ratio, unsigned >= len(table), _by_two_forms)
    return out


@functools.cache
def _table() -> Floats:
    entries = np.arange(-_END, _END + _STEP, _STEP)
    return _by_two_forms(np.empty_like(entries), entries)


def _patch(out: Floats, log_ratio: Floats, is_chosen: Floats, into: Writer) -> None:
    (places,) = is_chosen.nonzero()
    if places.size:
        chosen = log_ratio.take(places, mode="wrap")  # "wrap" skips the bounds check
        out[places] = into(np.empty_like(chosen), chosen)


def closed_form_into(out: Floats, log_ratio: Floats) -> Floats:
    if _takes_exp(out):
        np.exp(log_ratio, out=out)
        out -= 1
    else:
        np.expm1(log_ratio, out=out)
    out -= log_ratio
    return out


def _takes_exp(values: Floats) -> bool:
    return values.itemsize == 4 and not HAS_FAST_EXPM1


def _series_into(out: Floats, log_ratio: Floats, bound: float, degree: int) -> Floats:
    highest, *others = series_coefficients(bound, degree)
    np.multiply(log_ratio, highest, out=out)
    for coefficient in others:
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
