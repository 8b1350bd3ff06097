"""What figures need beyond the main table: measured here and stored, so that they only read."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.estimator import Estimator
from approxkl.distributions.base import Pair, stream_key
from approxkl.distributions.categorical import CategoricalPair
from approxkl.distributions.markov import MarkovPair
from approxkl.distributions.tokens import Tokens
from approxkl.estimators import k1_of, k3_of
from approxkl.inference.aggregation import Clusters
from approxkl.simulation.jobs import Row, stream
from approxkl.study.curves import is_costly
from approxkl.study.figures.measures import KL_LABEL
from approxkl.study.figures.results import Facet, Results, beside
from approxkl.study.grids import between, spread_over
from approxkl.study.kinds.moments.aggregates import SEQUENCES
from approxkl.study.kinds.moments.draws import HISTOGRAM_DRAWS, INFINITE, NOISIER
from approxkl.study.pairs import PairKeys

Pairs: TypeAlias = Mapping[str, PairKeys]
Estimators: TypeAlias = Mapping[str, Estimator]
Test: TypeAlias = Callable[[float, float], bool]  # of the exact standard deviations of k1 and k3

_MOST_OUTCOMES = 12
_HALVINGS = 15  # of the gap between two settings, which gives a crossing four digits
_HISTOGRAMS = 3  # of each pair
_TESTS: dict[str, Test] = {
    NOISIER: lambda first, third: third > first,
    INFINITE: lambda first, third: first < third == math.inf,
}


def crossings(results: Results, pairs: Pairs, estimators: Estimators) -> Iterator[Row]:
    """Yield the ranges of each sweep where k3 is noisier than k1, or has no variance."""
    for facet in results.largest.sweeps() if {"k1", "k3"} <= set(estimators) else ():
        for name, test in _TESTS.items() if facet.is_along else ():
            assert facet.grid
            where = {"pair": facet.grid.pair, **facet.place, "k3": name, "x": facet.x}
            for low, high in _ranges(facet, pairs[facet.grid.pair], test):
                yield where | {"from": low, "to": high}


def _ranges(facet: Facet, keys: PairKeys, test: Test) -> list[tuple[float, float]]:
    """Return the ranges of x where a test holds. Their ends are found by bisection."""
    axis = keys.grid.axes[0]

    def edge(inside: float, outside: float, x: float) -> float:
        for _ in range(_HALVINGS):
            middle = (inside + outside) // 2 if axis.is_whole else (inside + outside) / 2
            if middle in (inside, outside):
                break
            try:
                pair = keys.at({**facet.place, axis.column: middle}).pair
            except ValueError:  # as for a binomial's n, which has no values in between
                break
            if test(*(math.sqrt(pair.known(name).variance) for name in ("k1", "k3"))):
                inside, x = middle, pair.kl if facet.xlabel == KL_LABEL else middle
            else:
                outside = middle
        return x

    rows = facet.rows.assign(x=facet.rows[facet.x], first=beside(facet.rows, "k1", "exact_std"))
    rows = rows[rows["estimator"] == "k3"].sort_values("x")
    holds = list(map(test, rows["first"], rows["exact_std"]))
    steps = list(zip(rows[axis.column], rows["x"], holds, strict=True))
    ends = [steps[0][1]] if holds[0] else []
    for before, after in pairwise(steps):
        if before[2] != after[2]:
            inside, outside = (before, after) if before[2] else (after, before)
            ends.append(edge(inside[0], outside[0], inside[1]))
    ends += [steps[-1][1]] if holds[-1] else []
    return list(zip(ends[::2], ends[1::2], strict=True))


def histograms(results: Results, pairs: Pairs, estimators: Estimators) -> Iterator[Row]:
    per_draw = {title: one for title, one in estimators.items() if not one.per_batch}
    by_pair = results.table.groupby("pair", sort=False)["point"].unique()
    chosen = [point for points in by_pair for point in _typical(list(points))]
    for facet in results.only(results.table["point"].isin(chosen)).points():
        assert facet.grid
        pair = pairs[facet.grid.pair].at(facet.place).pair
        rng = stream(results.seed, stream_key(pair.q, pair.p))
        for row in histogram(pair, per_draw, HISTOGRAM_DRAWS, rng):
            yield {"pair": facet.grid.pair, **facet.place} | row


def _typical(points: list[int]) -> list[int]:
    """Return the middle of each third of a long sweep, and of a short one its ends and middle."""
    is_long = len(points) > 2 * _HISTOGRAMS
    return (
        spread_over(points, 2 * _HISTOGRAMS + 1)[1::2]
        if is_long
        else spread_over(points, _HISTOGRAMS)
    )


@np.errstate(all="ignore")
def histogram(pair: Pair, estimators: Estimators, size: int, rng: np.random.Generator) -> list[Row]:
    """Return the share of draws in each bin, for per-draw estimators on the same draws."""
    pieces: dict[str, list[Floats]] = {title: [] for title in estimators}
    step = max(1, (1 << 20) // pair.width)
    for start in range(0, size, step):
        draws = pair.draw(rng, min(step, size - start), True)
        for title, estimator in estimators.items():
            pieces[title].append(estimator.values(draws))
    drawn = {title: np.concatenate(piece) for title, piece in pieces.items()}
    finite = [v[np.isfinite(v)] for v in drawn.values() if np.isfinite(v).any()]
    ends = np.array([0.0, *(end for v in finite for end in np.quantile(v, [0.005, 0.995]))])
    width = np.ptp(ends) / 60 or 1.0
    # An edge at 0 keeps negative values apart, and an empty bin closes each end.
    edges = width * np.arange(np.floor(ends.min() / width) - 1, ends.max() / width + 2)
    return [
        {"estimator": title, "value": edge + width / 2, "share": count / size}
        for title, values in drawn.items()
        for edge, count in zip(edges, np.histogram(values, edges)[0], strict=False)
    ]


@np.errstate(all="ignore")
def aggregates(results: Results, pairs: Pairs, estimators: Estimators) -> Iterator[Row]:
    """Yield what a token's k1 and k3 average to under two aggregates, for Markov pairs."""
    for name, keys in pairs.items():
        for place in keys.grid.places():
            yield from (
                {"pair": name, **place} | row for row in _means(keys.at(place).pair, results.seed)
            )
        if len(axes := keys.grid.axes) == 1 and axes[0].is_ordered:  # for smooth exact lines
            ends = [keys.at({axes[0].column: end(axes[0].values)}).pair for end in (min, max)]
            is_cheap = all(isinstance(pair, MarkovPair) and not is_costly(pair) for pair in ends)
            for value in between(axes[0].values, axes[0].is_whole) if is_cheap else ():
                place = {axes[0].column: value}
                yield from (
                    {"pair": name, **place} | row for row in _means(keys.at(place).pair, None)
                )


def _means(pair: Pair, seed: int | None) -> Iterator[Row]:
    """Without a seed, give only the exact values."""
    if not isinstance(pair, MarkovPair) or not math.isfinite((tokens := Tokens(pair)).kl):
        return
    if seed is not None:
        rng = stream(seed, stream_key(pair.q, pair.p, pair.sampler))
        logprob, ref_logprob, _, mask = tokens.draw(rng, (SEQUENCES,))
        log_ratio = np.where(mask, ref_logprob - logprob, 0.0)
    for estimator, formula in (("k1", k1_of), ("k3", k3_of)):
        for aggregate, exact in tokens.means(formula(pair.log_ratio)).items():
            row = {
                "estimator": estimator,
                "aggregate": aggregate,
                "token_kl": tokens.kl,
                "exact_mean": exact,
            }
            if seed is not None:
                clusters = Clusters.of(mask.sum(axis=1), aggregate)
                mean, error = clusters.mean(formula(log_ratio).sum(axis=1))
                row |= {"mean": float(mean), "mean_se": float(error)}
            yield row


def outcomes(results: Results, pairs: Pairs, estimators: Estimators) -> Iterator[Row]:
    """Yield the KL outcome by outcome, for each small categorical pair without a sweep."""
    for name, keys in pairs.items():
        pair = None if keys.grid.axes else keys.at({}).pair
        if isinstance(pair, CategoricalPair) and pair.q.probs.size <= _MOST_OUTCOMES:
            sides = zip(pair.q.probs, pair.q.logprobs, pair.p.logprobs, strict=True)
            for index, (chance, mine, theirs) in enumerate(sides):
                row = {"pair": name, "true_kl": pair.kl, "outcome": index}
                row |= {"surprisal_q": -mine, "surprisal_p": -theirs}
                yield row | {"kl_term": chance * (mine - theirs) if chance else 0.0}
