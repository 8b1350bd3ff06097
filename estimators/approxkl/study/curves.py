"""Exact values between the sampled settings, so that exact lines have no false corners.

They cost no draws, and go in the side table `CURVES`, where a figure finds them beside its rows.

They are skipped for pairs that would take seconds a value: over 300,000 outcomes, 1,000 dimensions,
or as large a Markov table × length.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd

from approxkl.catalog.estimator import Estimator
from approxkl.distributions.base import ExactnessWarning, Pair
from approxkl.distributions.categorical import CategoricalPair
from approxkl.distributions.markov import MarkovPair
from approxkl.distributions.pairing import GeneralPair
from approxkl.simulation.jobs import Row
from approxkl.simulation.scores import without_residues
from approxkl.study.figures.results import Results
from approxkl.study.grids import CURVE_POINTS, Place, between, settings_in, sweeps_in
from approxkl.study.pairs import PairConfig

Pairs: TypeAlias = Mapping[str, PairConfig]  # by name
RowsAt: TypeAlias = Callable[[Pair, int], list[Row]]  # exact rows, for a pair and a batch size
_Gap: TypeAlias = tuple[PairConfig, Place, list[int]]  # a setting, and batch sizes to compute there

_MOST_SWEEPS = 12  # that get a curve
_MOST_SETTINGS = 30  # that get a curve along the batch size
# A larger pair takes seconds for each value, so its line joins only the sampled settings.
_MOST_OUTCOMES, _MOST_DIMENSIONS = 300_000, 1000


def exact_row(pair: Pair, estimator: Estimator, samples: int) -> Row | None:
    """Return the exact columns of `simulate`'s row, if they are known."""
    if (exact := pair.summary(estimator)) is None:
        return None
    row = {
        "samples": samples,
        "true_kl": pair.truth,
        "exact_bias": exact.mean - pair.truth,
        "exact_std": math.sqrt(exact.variance),
        "exact_negative_fraction": exact.prob_negative,
    }
    return estimator.columns | without_residues(row)


@np.errstate(all="ignore")
def curves(
    results: Results, pairs: Pairs, rows_at: RowsAt, along_sizes: bool = False
) -> pd.DataFrame:
    """Fill the gaps of each sweep, and with `along_sizes` also those between the batch sizes."""
    sizes = sorted(results.table["samples"].unique().tolist())
    rows: list[Row] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ExactnessWarning)  # such a value only leaves a gap
        gaps = list(_within_sweeps(results, pairs, sizes[-1]))
        if along_sizes and len(sizes) > 1:
            gaps += _between_sizes(results, pairs, sizes)
        for keys, place, wanted in gaps:
            try:
                pair = keys.at(place).pair
                rows += [{"pair": keys.name, **place} | r for n in wanted for r in rows_at(pair, n)]
            except ValueError:  # as for a binomial's n, which has no values in between
                continue
    table = pd.DataFrame(rows)
    # Seven digits are more than a line can show, and keep the file small.
    computed = table.filter(regex="^(exact|token|true|swapped)_")
    return table.assign(**{name: table[name].map(lambda v: float(f"{v:.7g}")) for name in computed})


def _within_sweeps(results: Results, pairs: Pairs, size: int) -> Iterator[_Gap]:
    for sweep in sweeps_in(results.some_sweeps(_MOST_SWEEPS).table, results.grids):
        keys, axis = pairs[sweep.grid.pair], sweep.grid.axes[0]
        if not axis.is_ordered or sweep.rows.filter(like="exact_").isna().all(axis=None):
            continue
        ends = [keys.at({**sweep.place, axis.column: end(axis.values)}).pair for end in (min, max)]
        if any(map(is_costly, ends)):
            continue
        needs_quadrature = isinstance(ends[0], GeneralPair)
        points = CURVE_POINTS // 2 if needs_quadrature else CURVE_POINTS
        for value in between(axis.values, axis.is_whole, points):
            yield keys, {**sweep.place, axis.column: value}, [size]


def _between_sizes(results: Results, pairs: Pairs, sizes: list[int]) -> Iterator[_Gap]:
    if results.table["point"].nunique() > _MOST_SETTINGS:
        results = results.some_points()
    for setting in settings_in(results.table, results.grids):
        keys = pairs[setting.grid.pair]
        if not is_costly(keys.at(setting.place).pair):
            yield keys, setting.place, [int(size) for size in between(sizes, is_whole=True)]


def is_costly(pair: Pair) -> bool:
    if isinstance(pair, MarkovPair):
        return bool(pair.q.logprobs.size * pair.q.max_length > _MOST_OUTCOMES)
    if isinstance(pair, CategoricalPair):
        return bool(pair.q.probs.size > _MOST_OUTCOMES)
    return pair.width > _MOST_DIMENSIONS
