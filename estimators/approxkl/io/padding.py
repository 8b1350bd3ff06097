"""Finding the padding in log-probs that were saved without a mask."""

from dataclasses import dataclass

import numpy as np

from approxkl._arrays import Floats
from approxkl.inference.sentinels import is_sentinel

_PLAIN = (1.0, 0.0, -1.0, -100.0)


@dataclass(frozen=True)
class Padding:
    values: tuple[str, ...]
    positions: int
    sequences: int


def is_scored(values: Floats) -> Floats:
    return np.asarray(np.isfinite(values) & ~is_sentinel(values))


def infer_mask(
    logprob: Floats, ref_logprob: Floats, present: Floats
) -> tuple[Floats, Padding | None]:
    """Leave out the runs of a padding value, in both fields, at either end of each row."""
    mask, values = present.copy(), []
    lengths = present.sum(axis=1)
    rows = np.flatnonzero(lengths)
    # Rows that were saved at their own lengths have no padding, and may well end in a sure token.
    is_ragged = np.unique(lengths).size > max(1, lengths.size // 4) and not _in_batches(lengths)
    ends = np.concatenate([lengths[rows] - 1, 0 * rows])
    pairs = np.array([side[np.tile(rows, 2), ends] for side in (logprob, ref_logprob)]).T
    is_candidate = (np.isin(pairs, _PLAIN) | np.isnan(pairs) | is_sentinel(pairs)).all(axis=1)
    for first, second in {str(pair): pair for pair in pairs[is_candidate].tolist()}.values():
        matches = _equal(logprob, first) & _equal(ref_logprob, second) & present
        trailing = (
            np.logical_and.accumulate((matches | ~present)[:, ::-1], axis=1)[:, ::-1] & present
        )
        leading = np.logical_and.accumulate(matches, axis=1) & ~trailing
        inside = _run_lengths(matches & ~trailing & ~leading)
        # How often the value is real: at least as often as at the position where it is rarest.
        rate = (
            (matches.sum(axis=0) / np.maximum(present.sum(axis=0), 1)).min() if len(rows) > 8 else 0
        )
        could_be_real = first in (0, -1) and second in (0, -1)
        for runs in (trailing, leading):
            sizes = runs.sum(axis=1)
            if sizes.any() and (
                not could_be_real or (not is_ragged and _stand_out(sizes, inside, rate))
            ):
                mask &= ~runs
                values += [f"{first:g}", f"{second:g}"]
    left_out = present & ~mask
    padding = Padding(
        tuple(dict.fromkeys(values)), int(left_out.sum()), int(left_out.any(axis=1).sum())
    )
    return mask, padding if values else None


def _in_batches(lengths: Floats) -> bool:
    """Tell whether the rows come in stretches of one width, as from padded micro-batches."""
    is_as_next = np.diff(lengths) == 0
    return bool(is_as_next[:1].any() and (is_as_next[1:] | is_as_next[:-1]).all())


def _equal(values: Floats, value: float) -> Floats:
    return np.asarray(values == value if value == value else np.isnan(values))


def _run_lengths(matches: Floats) -> Floats:
    edges = np.flatnonzero(np.diff(matches.ravel(), prepend=False, append=False))
    return edges[1::2] - edges[::2]


def _stand_out(sizes: Floats, inside: Floats, rate: float) -> bool:
    """Tell whether runs at the ends are too long to be real, going by those inside the rows."""
    if sizes.sum() < 2 or (sizes.size > 1 and np.ptp(sizes) == 0 and sizes[0] < 4):
        return False  # every row closes with the same sure tokens
    if sizes.size * rate ** sizes.max() > 1e-4:
        return False
    if not inside.size:
        return True
    longest = inside.max()
    is_common = sizes.mean() > 3 * inside.mean() and sizes.sum() > 3 * longest
    return bool(sizes.max() > 2 * longest + 2 or is_common)
