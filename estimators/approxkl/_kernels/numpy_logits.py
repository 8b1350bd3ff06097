"""`kl_from_logits` tuned for NumPy, by the form in `centred`: a block at a time, in threads."""

from typing import Any

import numpy as np

from approxkl._arrays import Array, Floats
from approxkl._core.threads import in_slices
from approxkl._kernels import for_numpy
from approxkl._kernels.centred import DEPTH, Anchors, anchors_of, centre_of, kl_of
from approxkl._kernels.for_numpy import Writer, blocks_of, closed_form_into, k3_writer

_LOGITS_IN_BLOCK = 1 << 19
_MOST_THREADS = 4  # which bounds the extra memory
# By item size: the KL below which a row is done again, in float64 and with a k3 that never cancels.
_LEAST_KL = {4: 1e-8, 8: 1e-12}


def kl_of_rows(
    logits: Floats, ref_logits: Floats, counted: Floats, dtype: Any, temperature: float
) -> Array:
    """Return the KL of each counted row, and 0 for the others."""
    vocabulary = logits.shape[-1]
    sides = [np.broadcast_to(side, (*counted.shape, vocabulary)) for side in (logits, ref_logits)]
    blocks = blocks_of(counted.shape, max(1, _LOGITS_IN_BLOCK // vocabulary))
    size = sides[0][blocks[0]].size
    blocks = [block for block in blocks if counted[block].any()]
    numbers = np.zeros((6, *counted.shape, 1), dtype)

    def fill(start: int, stop: int) -> None:
        scratch = np.empty((3, size), dtype)
        k3_into = closed_form_into if for_numpy.HAS_FAST_EXPM1 else k3_writer(size, dtype)
        with np.errstate(all="ignore"):
            for block in blocks[start:stop]:
                q, p = (side[block].astype(dtype, copy=False) for side in sides)
                found = _measure(q, p, temperature, scratch[:, : q.size], k3_into)
                is_tiny = (found[0, ..., 0] < _LEAST_KL[q.itemsize]) & counted[block]
                if is_tiny.any():
                    q, p = q[is_tiny].astype(float), p[is_tiny].astype(float)
                    room, careful = np.empty((3, q.size)), k3_writer(q.size, float)
                    found[:, is_tiny] = _measure(q, p, temperature, room, careful)
                numbers[:, *block] = found

    in_slices(fill, len(blocks), size, _MOST_THREADS)
    k3_sum, mean, *anchors = numbers
    with np.errstate(all="ignore"):
        kl = kl_of(k3_sum, mean, Anchors(*anchors), temperature)
    return np.where(counted, kl[..., 0], 0)[()]


def _measure(
    logits: Floats, ref_logits: Floats, temperature: float, room: Floats, k3_into: Writer
) -> Floats:
    """Return each row's Σ q k3(e), its mean gap and its anchors, on a first axis."""
    weight, e, spare = room.reshape(3, *logits.shape)
    top, ref_top = (side.max(axis=-1, keepdims=True) for side in (logits, ref_logits))
    anchors, depth = anchors_of(top, ref_top, temperature), DEPTH[e.itemsize] * temperature
    np.subtract(logits, top, out=weight)
    if anchors.logits.any() or anchors.ref_logits.any():
        np.subtract(ref_logits, anchors.ref_logits, out=e)
        e -= np.subtract(logits, anchors.logits, out=spare)
    else:
        np.subtract(ref_logits, logits, out=e)
    e -= anchors.top_gap
    if not e.max() <= depth:  # which is also so of NaN, where both sides ban a token
        np.subtract(ref_logits, ref_top, out=spare)
        np.maximum(weight, np.subtract(spare, depth, out=spare), out=weight)
        np.fmin(e, depth, out=e)
    if temperature != 1:
        weight /= temperature
    np.exp(weight, out=weight)
    weight *= (1 / _row_sums(weight)).astype(e.dtype)
    mean, overflow = _row_sums(e, weight).astype(e.dtype), np.zeros(top.shape)
    e -= centre_of(mean, temperature)
    if temperature != 1:
        lowest = np.finfo(e.dtype).min * min(temperature / 2, 1)
        if not e.min() >= lowest:  # where k3 is a straight line, so that its two parts add
            overflow = _row_sums(np.maximum(lowest - e, 0), weight) / temperature
            np.maximum(e, lowest, out=e)
        e /= temperature
    k3_into(spare.ravel(), e.ravel())
    return np.stack([_row_sums(spare, weight) + overflow, mean, *anchors])


def _row_sums(values: Floats, weights: Floats | None = None) -> Floats:
    """Sum each row, in runs short enough that float32 keeps its digits and BLAS uses one thread."""
    *rows, length = values.shape
    whole = length - length % 512
    runs, rest = values[..., :whole].reshape(*rows, -1, 512), values[..., whole:]
    if weights is None:
        run_sums, rest_sums = np.einsum("...j->...", runs), rest.sum(axis=-1)
    else:
        run_sums = np.vecdot(runs, weights[..., :whole].reshape(runs.shape))
        rest_sums = np.vecdot(rest, weights[..., whole:])
    return np.asarray(run_sums.sum(axis=-1, dtype=float) + rest_sums)[..., None]
