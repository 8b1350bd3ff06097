"""Which rows share a prompt when no label says so: GRPO lays a prompt's completions side by side.

Rows of one prompt are more alike than rows of two. So each length of run is tried as a one-way
random-effects model, and the likeliest is taken if it clearly beats independent rows. Runs that are
taken by mistake cost some width. Runs that are missed would cost coverage.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from approxkl._arrays import Floats
from approxkl.inference.aggregation import Clusters

_ENOUGH = 1 << 13  # rows to look at; more would not change the choice
_FEWEST = 3  # runs
_ANY_UP_TO, _LONGEST = 32, 1024  # rows in a run; between these, it must divide the batch
# Twice the log-likelihood ratio that runs must reach. Draws are said to be independent, so it
# takes far more to overrule that. A batch seldom has a short last run, or fewer than eight.
_NEEDED = {"sequence": 3.5, "draw": 20.0}
_UNUSUAL, _USUAL_RUNS = 5.0, 8
_ROUNDING = 1e-9  # a relative spread that is no spread


def in_runs(clusters: Clusters, is_kept: Floats, row_sums: Sequence[Floats]) -> Clusters:
    """Group the rows by the runs that any of the sums show. `is_kept` marks them in the batch."""
    first = clusters.first(_ENOUGH)
    scores = [
        mean.parts / mean.parts.std()
        for mean in (first.aggregate(sums[:_ENOUGH]) for sums in row_sums)
        if _ROUNDING * abs(mean.value) < mean.stderr < np.inf
    ]
    # An empty row may be padding, or a masked completion that still has its place in a run.
    layouts = {clusters.count: np.arange(clusters.count), is_kept.size: np.flatnonzero(is_kept)}
    support = {
        (run, rows): _likelihood_ratio(scores, places[:_ENOUGH] // run)
        - _UNUSUAL * ((rows % run > 0) + (rows < _USUAL_RUNS * run))
        for rows, places in layouts.items()
        for run in range(2, min(rows // _FEWEST, _LONGEST) + 1)
        if run <= _ANY_UP_TO or rows % run == 0
    }
    if max(support.values(), default=0) < _NEEDED[clusters.unit]:
        return replace(clusters, run=1)
    run, rows = max(support, key=support.__getitem__)
    if rows >= 2 * _USUAL_RUNS * run and _cuts_runs(scores, layouts[rows][:_ENOUGH] // run):
        run *= 2  # a coarser grid cuts fewer
    cluster = np.unique(layouts[rows] // run, return_inverse=True)[1]
    return replace(clusters, cluster=cluster, unit="group", run=run)


def _cuts_runs(scores: list[Floats], blocks: Floats) -> bool:
    """Tell whether neighbours are alike across the blocks' ends too, as with unequal runs."""
    likeness = np.sum([one[1:] * one[:-1] for one in scores], axis=0)
    is_across = np.diff(blocks) > 0
    return bool(likeness[is_across].mean() > likeness[~is_across].mean() / 2)


def _likelihood_ratio(scores: list[Floats], blocks: Floats) -> float:
    """Return twice the log of it, for the standard scores that show these blocks best."""
    sizes = np.bincount(blocks)
    rows, runs = blocks.size, np.count_nonzero(sizes)
    if not (scores and _FEWEST <= runs < rows):
        return 0.0
    squares = max(float(np.bincount(blocks, one) ** 2 @ (1 / sizes.clip(1))) for one in scores)
    between, within = squares / (runs - 1), max(rows - squares, _ROUNDING) / (rows - runs)
    if between <= within:
        return 0.0
    total = rows / (rows - 1)
    return float((runs - 1) * math.log(total / between) + (rows - runs) * math.log(total / within))
