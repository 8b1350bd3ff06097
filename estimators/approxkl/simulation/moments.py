"""Moments that merge, so that any number of draws needs only one block in memory.

A tally is an array whose last axis holds a count, a sum, the sums of the second to fourth powers
of the deviations from the mean, and the number of negative values. Callers silence NumPy.
"""

import numpy as np

from approxkl._arrays import Floats

COUNT, TOTAL, M2, M3, M4, NEGATIVE = range(6)

# BLAS starts threads for longer dot products, and their number would change the rounding.
_RUN = 8192


def tally(values: Floats, counts: Floats | None = None) -> Floats:
    """Tally each row. With `counts`, the values are outcomes that came up that many times."""
    if counts is None:
        size, total = values.shape[-1], np.einsum("ij->i", values)
        negative = (values < 0).sum(axis=-1) if len(values) > 1 else np.count_nonzero(values < 0)
    else:
        values = np.where(counts > 0, values, 0.0)  # an infinite outcome that never came up
        size, total = counts.sum(axis=-1), _dot(values, counts)
        negative = (counts * (values < 0)).sum(axis=-1)
    result = np.empty((len(values), 6))
    result[:, COUNT], result[:, TOTAL], result[:, NEGATIVE] = size, total, negative
    deviation = values - (total / size)[:, None]
    square = deviation * deviation
    weighted = square if counts is None else square * counts
    result[:, M2] = np.einsum("ij->i", weighted)
    result[:, M3], result[:, M4] = _dot(weighted, deviation), _dot(weighted, square)
    return result


def pool(tallies: Floats) -> Floats:
    """Merge along the first axis, by moving each tally's moments to the common mean."""
    count, total, m2, m3, m4, negative = np.moveaxis(tallies, -1, 0)
    shift = np.where(count > 0, total / count - total.sum(axis=0) / count.sum(axis=0), 0.0)
    moved = (
        count,
        total,
        m2 + count * shift * shift,
        m3 + shift * (3 * m2 + count * shift * shift),
        m4 + shift * (4 * m3 + shift * (6 * m2 + count * shift * shift)),
        negative,
    )
    return np.stack([column.sum(axis=0) for column in moved], axis=-1)


def _dot(first: Floats, second: Floats) -> Floats:
    rows, length = first.shape
    if length <= _RUN:
        return np.asarray(np.vecdot(first, second))
    whole = length - length % _RUN
    runs = (side[:, :whole].reshape(rows, -1, _RUN) for side in (first, second))
    rest = np.vecdot(first[:, whole:], second[:, whole:])
    return np.asarray(np.vecdot(*runs).sum(axis=-1) + rest)
