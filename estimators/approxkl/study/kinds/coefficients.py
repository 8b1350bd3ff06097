"""`kind = "control-variate"`: −log r + λ(r − 1) over a grid of λ, at the best λ, and fitted.

λ = 0 is k1, and λ = 1 is k3. The variance is a parabola in λ, whose lowest point is known exactly
for each pair. The figures show that parabola, how its lowest point moves along a sweep, and what it
costs to fit λ on each batch in place of knowing it.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
import pandas as pd
from pydantic import Field

from approxkl._arrays import Floats
from approxkl._core.text import plural
from approxkl.catalog import fitting
from approxkl.catalog.built_in import with_coefficient
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.distributions.base import Pair
from approxkl.distributions.exact import best_coefficient
from approxkl.plot.charts import Panel, points
from approxkl.simulation.batches import SimulationJob
from approxkl.simulation.jobs import Job, Row
from approxkl.study.curves import curves, exact_row
from approxkl.study.figures.measures import RELATIVE_RMSE, measure_of, usable_kl
from approxkl.study.figures.results import (
    CURVES,
    Facet,
    Presentation,
    Results,
    View,
    beside,
    cells,
    highest,
    kl_words,
    overlaid,
)
from approxkl.study.figures.routine import ColumnFigure, WholeTable
from approxkl.study.figures.summaries import LOSS, TIE, UNDECIDED, against, by_rmse, verdicts
from approxkl.study.kind import Listed
from approxkl.study.kinds.simulated import Simulation, error_headline, exact_rmse, unusable_kls
from approxkl.study.lineup import Lineup
from approxkl.study.pairs import Point
from approxkl.study.schema import SEVERAL, Count, whole
from approxkl.tables.numbers import extent, number

BEST = "best λ"  # the name of the estimator that has it


class ControlVariateStudy(Simulation):
    own_labels: ClassVar[str] = f"{BEST}|λ = .*"

    estimators: Annotated[list[Listed], SEVERAL] = ["k1", "k3", "fitted"]
    samples: Annotated[list[Count], SEVERAL] = [1024]
    replicates: Annotated[int, whole(2)] = 200
    coefficients: Annotated[list[float], SEVERAL, Field(max_length=100)] = [n / 4 for n in range(7)]

    @property
    def _on_grid(self) -> dict[str, float]:
        """Return each λ of the grid, by the name of its estimator."""
        return {f"λ = {value:.12g}": value for value in self.coefficients}

    def jobs(self, lineup: Lineup) -> Iterator[Job]:
        on_grid = [with_coefficient(name, value) for name, value in self._on_grid.items()]
        for _, point, job in self.simulations(lineup):
            more = {one.name: one for one in (*on_grid, *_at_best(point.pair), _FIT)}
            job = replace(job, estimators={**job.estimators, **more})
            job.check()
            yield job.job().then(partial(_finish, point, job))

    def side_tables(self, results: Results, lineup: Lineup) -> Mapping[str, pd.DataFrame]:
        return {CURVES: curves(results, self.by_name, partial(_exact_rows, lineup))}

    def views(self, results: Results) -> list[View]:
        def parabolas(part: Results) -> Results:
            return part.only(part.table["estimator"].isin([*self._on_grid, BEST]))

        def off_grid(part: Results) -> Results:
            return part.only(~part.table["estimator"].isin(self._on_grid))

        return [
            unusable_kls,
            lambda part: _variance(parabolas(part)),
            _coefficient,
            lambda part: _error(off_grid(part)),
            lambda part: self.added_figures(off_grid(part)),
            lambda part: error_headline(off_grid(part)) + WholeTable(self.title)(part),
        ]


def _at_best(pair: Pair) -> list[Estimator]:
    """Return the estimator with the best λ, or none if that is not known."""
    best = best_coefficient(pair.q, pair.p)
    return [] if math.isnan(best) else [with_coefficient(BEST, best)]


def _fitted_coefficient(draws: Draws) -> Floats:
    return fitting.fitted_coefficient(fitting.Terms.of(draws.log_ratio))


# Run as if it were an estimator, it gives the fitted λ's mean and error over the batches.
_FIT = Estimator("the fitted λ itself", _fitted_coefficient, per_batch=True)


def _finish(point: Point, job: SimulationJob, rows: list[Row]) -> list[Row]:
    *rows, fit = rows
    for row, estimator in zip(rows, job.estimators.values(), strict=False):
        if estimator.fit is fitting.ON_THE_BATCH:
            row |= {"coefficient": fit["mean"], "coefficient_se": fit["bias_se"]}
        else:
            row |= {"coefficient": estimator.coefficient, "coefficient_se": math.nan}
        row |= exact_rmse(job.pair, estimator, row)
    return [point.columns | row for row in rows]


def _exact_rows(lineup: Lineup, pair: Pair, samples: int) -> list[Row]:
    rows = []
    for one in (*lineup.estimators.values(), *_at_best(pair)):
        if row := exact_row(pair, one, samples):
            rows.append(row | {"coefficient": one.coefficient} | exact_rmse(pair, one, row))
    return rows


def _variance(results: Results) -> Presentation:
    """Draw a panel for each pair, with a parabola for each of a few settings."""
    if results.table.empty:
        return Presentation()
    drawn = results.largest.some_points()
    by_pair: dict[str, list[Facet]] = {}
    for facet in drawn.points("coefficient", measure_of("coefficient").label):
        by_pair.setdefault(facet.rows["pair"].iloc[0], []).append(facet)
    panels = []
    for pair, facets in by_pair.items():
        kls = [kl_words(facet.rows) for facet in facets]
        names = [kl + "′" * kls[:at].count(kl) for at, kl in enumerate(kls)]  # so that none repeats
        panel = overlaid(list(map(_parabola, facets, names)), pair)
        is_best = panel.data.pop("is_best")
        lowest = panel.data[is_best].assign(series=BEST, measured=np.nan, error=np.nan, alone=True)
        panels.append(replace(panel, data=pd.concat([panel.data[~is_best], lowest])))
    what = "The variance of one draw of −log r + λ(r − 1)."
    chart = drawn.chart("variance", what, panels, point=_range_of_best(drawn, "coefficient"))
    return Presentation([chart])


def _parabola(facet: Facet, name: str) -> Panel:
    rows, kl_squared = facet.rows, usable_kl(facet.rows) ** 2
    data = points(
        "",
        rows["coefficient"],
        exact=rows["exact_std"] ** 2 / kl_squared,
        measured=rows["std"] ** 2 / kl_squared,
        error=2 * rows["std"] * rows["std_se"] / kl_squared,
        reliable=rows["reliable"],
        is_best=rows["estimator"] == BEST,
    )
    if data["x"].nunique() > 2 and np.isfinite(data["exact"]).all():
        # The variance is a quadratic in λ, which three exact values fix. The lowest is one of them.
        once = data.drop_duplicates("x")
        three = once.loc[once["exact"].sort_values().index[[0, len(once) // 2, -1]]]
        low, steps = three["x"].iloc[0], np.geomspace(0.004, 1, 30)
        x = np.concatenate([low + (end - low) * steps for end in data["x"].agg(["min", "max"])])
        curve = np.polyval(np.polyfit(three["x"] - low, three["exact"], 2), x - low)
        data = pd.concat([data, points("", x, exact=curve, is_best=False)])
    marks = {"λ = 0 is k1": [0], "λ = 1 is k3": [1]}
    panel = facet.panel("variance ÷ KL²", data, xscale="linear", yscale="log", marks=marks)
    return replace(panel, title=name)


def _coefficient(results: Results) -> Presentation:
    def split(table: pd.DataFrame) -> pd.DataFrame:
        """Tell the best λ, which is exact, from the fitted one, which is measured."""
        is_best, value = table["estimator"] == BEST, table["coefficient"]
        return table.assign(exact_coefficient=value.where(is_best), coefficient=value.mask(is_best))

    figure = ColumnFigure(
        "coefficient",
        "The λ that gives −log r + λ(r − 1) its least variance, and the mean of a fitted λ.",
        "coefficient",
        keep=lambda table: table["estimator"].isin([BEST, "fitted"]),
        levels={"k3's λ": 1},
        finding=partial(_range_of_best, column="exact_coefficient"),
    )
    sides = {stem: split(table) for stem, table in results.side_tables.items() if len(table)}
    shown = figure(replace(results, table=split(results.table), side_tables=sides))
    finding = " ".join([*shown.findings, _k3_against_best(results.largest)])
    return replace(shown, findings=[finding.strip()])


def _range_of_best(results: Results, column: str) -> str:
    best = results.table[column][results.table["estimator"] == BEST].dropna()
    if best.empty:
        return ""
    ends = extent(best.min(), best.max())
    return f"The best λ {'runs from' if ' to ' in ends else 'is'} {ends}."


def _k3_against_best(results: Results) -> str:
    rows = results.table
    cost = (beside(rows, "k3", "exact_std") / rows["exact_std"])[rows["estimator"] == BEST].dropna()
    if cost.empty:
        return ""
    ties, total = (verdicts(cost, 1.0) == TIE).sum(), plural(len(cost), "setting")
    return f"k3, whose λ is 1, comes within 5% of its spread at {ties} of {total}."


def _error(results: Results) -> Presentation:
    figure = ColumnFigure("rmse", RELATIVE_RMSE, "rmse", relative=True, finding=_cost_of_fitting)
    rows = results.largest.table
    cost = (rows["rmse"] / beside(rows, BEST, "exact_rmse"))[rows["estimator"] == "fitted"].max()
    return replace(figure(results), numbers={"fitting": number(cost, 2)} if cost < np.inf else {})


def _cost_of_fitting(results: Results) -> str:
    rows = by_rmse(results.table)
    least = beside(rows, BEST, "exact_rmse")
    is_fitted = rows["estimator"] == "fitted"
    is_known = is_fitted & rows["is_trusted"] & least.between(0, np.inf, "neither")
    if not is_known.any():
        return ""
    verdict = against(rows, rows["estimator"] == BEST, cells(rows), is_rmse=True)[is_known]
    if worst := highest(rows, (rows["rmse"] / least)[is_known][verdict == LOSS]):
        return (
            f"Fitting λ on each batch gives up to {number(worst['highest'], 2)} times the RMSE of "
            f"the best λ, on {worst['phrase']}."
        )
    if undecided := (verdict == UNDECIDED).sum():
        return (
            f"Fitting λ on each batch is undecided against the best λ at {undecided} of "
            f"{plural(len(verdict), 'setting')}, and loses at none."
        )
    verb = "ties with" if (verdict == TIE).all() else "is no worse than"
    return f"Fitting λ on each batch {verb} the best λ."
