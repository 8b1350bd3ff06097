"""The difference of two KLs, with an interval in which what their prompts share cancels.

A prompt that is hard for one model is hard for the other. So a prompt's parts of the two errors are
subtracted before they are squared, and a prompt that only one side has keeps its part whole.

From drawn tokens, only k1 has the KL as its mean, and `auto`'s blend has at most that. So each end
of the interval takes k1 for the KL that it needs from above, and may take the blend for the other.

Each end has the margin of `intervals.margin_above`. The prompts that were not drawn are taken to
exceed the rest by the difference, if that points the end's way; or if larger, by one side's KL
times the share of the error that pairing leaves.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.auto import Mean, t_quantile
from approxkl.inference.clusters import Clusters
from approxkl.inference.intervals import margin_above

_POWER = 2.8  # standard errors, at which a 95% interval decides four times in five


class Side(NamedTuple):
    """One KL. The arrays have a value for each sequence."""

    clusters: Clusters
    prompts: Floats  # a number that is the same on both sides for the same prompt
    unbiased: Floats  # the sums of the exact KL, or of k1
    quiet: Floats  # of a quieter estimator, whose mean is at most the KL


class Difference(NamedTuple):
    value: float
    stderr: float
    low: float
    high: float


@np.errstate(all="ignore")
def difference(first: Side, second: Side) -> Difference:
    """Return the second KL minus the first."""
    size = max(first.prompts.max(), second.prompts.max()) + 1
    counts = [np.unique(side.prompts).size for side in (first, second)]

    def mean(side: Side, sums: Floats, count: int) -> Mean:
        by_row = replace(side.clusters, cluster=None).aggregate(sums)
        parts = np.bincount(side.prompts, by_row.influence, size)
        return Mean(by_row.value, parts * np.sqrt(count / np.float64(count - 1)))

    def quietest(*pairs: tuple[Mean, Mean]) -> tuple[float, Floats, float]:
        found = [(float(b.value - a.value), b.influence - a.influence) for a, b in pairs]
        errors = np.fmin([np.linalg.norm(parts) for _, parts in found], np.inf)  # NaN is inf
        return *found[errors.argmin()], float(errors.min())

    (a, quiet_a), (b, quiet_b) = (
        (mean(side, side.unbiased, count), mean(side, side.quiet, count))
        for side, count in zip((first, second), counts, strict=True)
    )
    value, _, stderr = quietest((a, b), (quiet_a, quiet_b))
    if stderr == math.inf:
        return Difference(value, stderr, -math.inf, math.inf)
    # A prompt that was not drawn may be hard for one side alone, unless the two move together.
    apart = np.fmin(stderr / np.linalg.norm([quiet_a.influence, quiet_b.influence]), 1)
    centre, parts, error = quietest((a, b), (a, quiet_b))
    unseen = max(-value, float(apart * quiet_a.value))
    low = min(centre, value) - margin_above(unseen, -parts, error, min(counts))
    centre, parts, error = quietest((a, b), (quiet_a, b))
    unseen = max(value, float(apart * quiet_b.value))
    high = max(centre, value) + margin_above(unseen, parts, error, min(counts))
    return Difference(value, stderr, low, high)


def clusters_needed(count: int, distance: float, margin: float) -> int | None:
    """Return about how many would shrink an interval's margin well below a distance, if any would.

    The margin is that of a 95% interval from `count` clusters.
    """
    if not (distance > 0 and math.isfinite(margin) and margin / distance < 1e100):
        return None
    needed = count * (_POWER * margin / t_quantile(0.95, count) / distance) ** 2
    return max(round(float(f"{needed:.2g}")), 2 * count)
