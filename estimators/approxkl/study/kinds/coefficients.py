"""`kind = "control-variate"`: −log r + λ(r − 1) over a grid of λ, at the best λ, and fitted."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated

import pandas as pd
from pydantic import Field

from approxkl._arrays import Floats
from approxkl.catalog import fitting
from approxkl.catalog.built_in import with_coefficient
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.distributions.base import Pair
from approxkl.distributions.exact import best_coefficient
from approxkl.simulation.batches import SimulationJob
from approxkl.simulation.jobs import Job, Row
from approxkl.study.curves import curves, exact_row
from approxkl.study.figures.results import CURVES, Results
from approxkl.study.files import Presentation
from approxkl.study.kind import Listed, View
from approxkl.study.kinds import coefficients_figures as coefficients
from approxkl.study.kinds.moments.columns import exact_rmse
from approxkl.study.kinds.moments.config import Simulation
from approxkl.study.kinds.moments.draws import odd_kls
from approxkl.study.lineup import Lineup
from approxkl.study.pairs import Point
from approxkl.study.schema import SEVERAL, Count, whole


class ControlVariateStudy(Simulation):
    estimators: Annotated[list[Listed], SEVERAL] = ["k1", "k3", "fitted"]
    samples: Annotated[list[Count], SEVERAL] = [1024]
    replicates: Annotated[int, whole(2)] = 200
    coefficients: Annotated[list[float], SEVERAL, Field(max_length=100)] = [n / 4 for n in range(7)]

    @property
    def _on_grid(self) -> dict[str, float]:
        return {f"λ = {value:.12g}": value for value in self.coefficients}

    def jobs(self, lineup: Lineup) -> Iterator[Job]:
        for _, point, job in self.simulations(lineup):
            fixed = self._on_grid | {
                coefficients.BEST: best_coefficient(point.pair.q, point.pair.p)
            }
            more = [with_coefficient(name, v) for name, v in fixed.items() if not math.isnan(v)]
            estimators = {**job.estimators, **{one.name: one for one in (*more, _FIT)}}
            job = replace(job, estimators=estimators)
            job.check()
            yield job.job().then(partial(_finish, point, job))

    def side_tables(self, results: Results, lineup: Lineup) -> Mapping[str, pd.DataFrame]:
        return {CURVES: curves(results, self.by_name, partial(_exact_rows, lineup))}

    def _off_grid(self, results: Results) -> Results:
        return results.only(~results.table["estimator"].isin(self._on_grid))

    def views(self, results: Results) -> list[View]:
        return [
            odd_kls,
            partial(coefficients.variance, on_grid=self._on_grid),
            coefficients.coefficient,
            lambda part: coefficients.error(self._off_grid(part)),
            lambda part: self.on_added(self._off_grid(part)),
            self.tables,
        ]

    def headline(self, results: Results) -> Presentation:
        return super().headline(self._off_grid(results))


def _exact_rows(lineup: Lineup, pair: Pair, samples: int) -> list[Row]:
    best = best_coefficient(pair.q, pair.p)
    more = [] if math.isnan(best) else [with_coefficient(coefficients.BEST, best)]
    return [
        row | {"coefficient": one.coefficient} | exact_rmse(pair, one, row)
        for one in (*lineup.estimators.values(), *more)
        if (row := exact_row(pair, one, samples))
    ]


def _fitted_coefficient(draws: Draws) -> Floats:
    return fitting.fitted_coefficient(fitting.Terms.of(draws.log_ratio))


# Run as if it were an estimator, it gives the fitted λ's mean and error over the batches.
_FIT = Estimator("the fitted λ itself", _fitted_coefficient, per_batch=True)


def _finish(point: Point, job: SimulationJob, rows: list[Row]) -> list[Row]:
    *rows, fit = rows
    for row, estimator in zip(rows, job.estimators.values(), strict=False):
        row |= {"coefficient": estimator.coefficient, "coefficient_se": math.nan}
        if estimator.fit is fitting.ON_THE_BATCH:
            row |= {"coefficient": fit["mean"], "coefficient_se": fit["bias_se"]}
        row |= exact_rmse(job.pair, estimator, row)
    return [point.columns | row for row in rows]
