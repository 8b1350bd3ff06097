"""`kl_from_logits` tuned for NumPy: a few rows at a time, in the cache, on every core.

Let e be ref_logits − logits, less its mean under q, which is the offset. Then
log p − log q = e − KL, and since p sums to 1,

    KL = log(1 + Σ q k3(e)).

Any row that this path cannot vouch for goes to the careful formula in `logits`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from approxkl._arrays import Array, Floats
from approxkl._core.threads import in_slices
from approxkl._kernels import numpy_k3 as kernels

_BLOCK = 1 << 16
_THREAD_BUDGET = 1 << 21  # logits in flight over all threads, which bounds the extra memory

# Rounding in e and in expm1(e) − e is about eps × (|offset| + |e|) for each token, which must be
# small beside |e| ≈ √(2 KL). So a row's KL must pass a floor, by item size, that grows as offset².
LEAST_KL, OFFSET_COST = {4: 1e-8, 8: 1e-12}, 25
LARGEST_E = 50  # beyond it, a weight that underflowed could matter


def kl_of_rows(
    logits: Floats,
    ref_logits: Floats,
    counted: Floats,
    dtype: Any,
    careful: Callable[[Floats, Floats], Floats],
) -> Array:
    vocabulary = logits.shape[-1]
    shape = (1, *counted.shape)  # the extra axis lets a single row be indexed like any other
    sides = [np.broadcast_to(side, (*shape, vocabulary)) for side in (logits, ref_logits)]
    rows = np.flatnonzero(counted)
    result = np.zeros(counted.size, dtype)
    step = max(1, _BLOCK // vocabulary)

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
                kl, trusted = _fast(q, p, *scratch[:, : chosen.size])
                if not trusted.all():
                    kl[~trusted] = careful(q[~trusted].astype(float), p[~trusted].astype(float))
                result[chosen] = kl

    in_slices(fill, rows.size, vocabulary, most=max(2, _THREAD_BUDGET // (4 * step * vocabulary)))
    return result.reshape(counted.shape)[()]


def _fast(
    q: Floats, p: Floats, weight: Floats, gap: Floats, excess: Floats
) -> tuple[Floats, Floats]:
    np.subtract(q, q.max(axis=1, keepdims=True), out=weight)
    np.exp(weight, out=weight)
    total = _sum(weight)
    np.subtract(p, q, out=gap)
    offset = _sum(gap, weight) / total
    if np.isnan(offset).any():  # tokens that both sides ban have no weight: drop them
        gap[np.isneginf(q) & np.isneginf(p)] = 0
        offset = _sum(gap, weight) / total
    gap -= offset.astype(gap.dtype)[:, None]
    if kernels.HAS_FAST_EXPM1:
        np.expm1(gap, out=excess)
        excess -= gap
    else:
        kernels.k3_into(excess.ravel(), gap.ravel())
    spread = _sum(excess, weight) / total
    kl = np.log1p(spread)
    floor = LEAST_KL[gap.itemsize] * np.maximum(1, OFFSET_COST * offset**2)
    return kl, (kl > floor) & (gap.max(axis=1) < LARGEST_E)


def _sum(values: Floats, weights: Floats | None = None) -> Floats:
    """Sum each row, in runs short enough that float32 keeps its digits and BLAS uses one thread."""
    rows, length = values.shape
    whole = length - length % 512
    runs, rest = values[:, :whole].reshape(rows, -1, 512), values[:, whole:]
    if weights is None:
        sums = np.einsum("ijk->ij", runs), rest.sum(axis=1)
    else:
        sums = (
            np.vecdot(runs, weights[:, :whole].reshape(runs.shape)),
            np.vecdot(rest, weights[:, whole:]),
        )
    return np.asarray(sums[0].sum(axis=1, dtype=float) + sums[1])
