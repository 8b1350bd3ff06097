"""Exact values between the sampled settings, so that exact lines have no false corners."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import pandas as pd

from approxkl.catalog.estimator import Estimator
from approxkl.distributions.base import ExactnessWarning, Pair
from approxkl.distributions.categorical import CategoricalPair
from approxkl.distributions.general import GeneralPair
from approxkl.distributions.markov import MarkovPair
from approxkl.simulation.jobs import Row
from approxkl.simulation.residues import without_residues
from approxkl.study.figures.results import Results
from approxkl.study.grids import is_geometric
from approxkl.study.pairs import PairKeys

RowsAt: TypeAlias = Callable[[Pair, int], list[Row]]  # exact rows, for a pair and a batch size

_POINTS = 24  # on a curve, at least
_MOST_CURVES = 12  # along sweeps
_MOST_SETTINGS = 30  # that get a curve along the batch size
# A larger pair takes seconds for each value, so its line joins only the sampled settings.
_MOST_OUTCOMES, _MOST_DIMENSIONS = 300_000, 1000


def between(values: Sequence[float], is_whole: bool = False, points: int = _POINTS) -> list[float]:
    """Return more values among these: evenly in each gap, or in its logarithm if it is wide."""
    ordered, more = sorted(values), []
    at = np.log(ordered) if is_geometric(ordered) else np.array(ordered, float)
    for (low, high), gap in zip(pairwise(ordered), np.diff(at), strict=True):
        count = math.ceil(points * max(1 / (at.size - 1), gap / np.ptp(at)) - 1e-6) + 1
        space = np.geomspace if 0 < 1.2 * low < high else np.linspace
        more += [round(v) if is_whole else float(f"{v:.9g}") for v in space(low, high, count)[1:-1]]
    return [value for value in dict.fromkeys(more) if value not in ordered]


def exact_row(pair: Pair, estimator: Estimator, samples: int) -> Row | None:
    if (exact := pair.summary(estimator)) is None:
        return None
    row = {
        "samples": samples,
        "true_kl": pair.kl,
        "exact_bias": exact.mean - pair.kl,
        "exact_std": math.sqrt(exact.variance),
        "exact_negative_fraction": exact.prob_negative,
    }
    return estimator.columns | without_residues(row)


@np.errstate(all="ignore")
def curves(
    results: Results, pairs: Mapping[str, PairKeys], rows_at: RowsAt, along_sizes: bool = False
) -> pd.DataFrame:
    rows: list[Row] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ExactnessWarning)  # such a value only leaves a gap
        for keys, place, sizes in _places(results, pairs, along_sizes):
            try:
                pair = keys.at(place).pair
                rows += [{"pair": keys.name, **place} | r for n in sizes for r in rows_at(pair, n)]
            except ValueError:  # as for a binomial's n, which has no values in between
                continue
    table = pd.DataFrame(rows)
    # Seven digits are more than a line can show, and keep the file small.
    computed = [
        name for name in table if name.startswith(("exact_", "token_", "true_", "swapped_"))
    ]
    return table.assign(**{name: table[name].map(lambda v: float(f"{v:.7g}")) for name in computed})


def _places(
    results: Results, pairs: Mapping[str, PairKeys], along_sizes: bool
) -> Iterator[tuple[PairKeys, Mapping[str, float], list[int]]]:
    sizes = sorted(results.table["samples"].unique().tolist())
    for facet in results.some_sweeps(_MOST_CURVES).sweeps():
        if (
            facet.grid
            and facet.is_along
            and facet.rows.filter(like="exact_").notna().any(axis=None)
        ):
            keys, axis = pairs[facet.grid.pair], facet.grid.axes[0]
            ends = [
                keys.at({**facet.place, axis.column: end(axis.values)}).pair for end in (min, max)
            ]
            points = _POINTS // 2 if isinstance(ends[0], GeneralPair) else _POINTS  # it integrates
            if not any(map(is_costly, ends)):
                for value in between(axis.values, axis.is_whole, points):
                    yield keys, {**facet.place, axis.column: value}, sizes[-1:]
    if along_sizes and len(sizes) > 1:
        is_few = results.table["point"].nunique() <= _MOST_SETTINGS
        for facet in (results if is_few else results.some_points()).points():
            keys = pairs[facet.rows["pair"].iloc[0]]
            if not is_costly(keys.at(facet.place).pair):
                yield keys, facet.place, [int(size) for size in between(sizes, is_whole=True)]


def is_costly(pair: Pair) -> bool:
    if isinstance(pair, MarkovPair):
        return bool(pair.q.logprobs.size * pair.q.max_length > _MOST_OUTCOMES)
    if isinstance(pair, CategoricalPair):
        return bool(pair.q.probs.size > _MOST_OUTCOMES)
    return pair.width > _MOST_DIMENSIONS
