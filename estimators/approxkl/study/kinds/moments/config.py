"""`kind = "moments"`: `simulate` on every pair, at every batch size."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Self

import numpy as np
import pandas as pd
from pydantic import model_validator

from approxkl._core.text import plural
from approxkl.catalog.estimator import Estimator
from approxkl.catalog.selection import baseline_among
from approxkl.distributions.base import Pair
from approxkl.simulation.batches import SimulationJob
from approxkl.simulation.jobs import Job, Row
from approxkl.study.curves import curves, exact_row
from approxkl.study.figures.measures import usable_kl, with_baseline
from approxkl.study.figures.parameters import error_along_parameters
from approxkl.study.figures.pivots import Pivot
from approxkl.study.figures.results import CURVES, SUBSET, Results
from approxkl.study.files import Presentation
from approxkl.study.grids import spread_over
from approxkl.study.kind import Listed, PairStudy, View
from approxkl.study.kinds.moments import auto as intervals
from approxkl.study.kinds.moments.batches import mse_ratio
from approxkl.study.kinds.moments.draws import odd_kls
from approxkl.study.kinds.moments.views import VIEWS, Figure
from approxkl.study.lineup import Lineup
from approxkl.study.pairs import PairKeys, Point
from approxkl.study.schema import SEVERAL, Count, one_of, under

_MOST_SETTINGS, _MOST_ESTIMATORS = 12, 8  # in a headline
_MOST_QUOTED = 60  # settings in numbers.tex


class Simulation(PairStudy):
    """The keys and jobs of every kind that is built on `simulate`."""

    estimators: Annotated[list[Listed], SEVERAL] = ["k1", "k2", "k3"]
    samples: Annotated[list[Count], SEVERAL] = [100_000]
    replicates: Count = 1
    baseline: str | None = None

    def baseline_of(self, lineup: Lineup) -> str:
        if self.baseline is None:
            return "k3" if "k3" in lineup.estimators else next(iter(lineup.estimators))
        with under("baseline"):
            return baseline_among(self.baseline, lineup.estimators)

    def simulations(self, lineup: Lineup) -> Iterator[tuple[PairKeys, Point, SimulationJob]]:
        baseline = self.baseline_of(lineup)
        for keys, point in self.points(len(self.samples)):
            for size in self.samples:
                job = SimulationJob(
                    point.pair, size, self.replicates, lineup.estimators, baseline, self.seed
                )
                with under(point.where):
                    job.check()
                yield keys, point, job

    def with_derived_columns(self, results: Results) -> Results:
        table = results.table
        cell = [key for key in ("point", "samples", "aggregate") if key in table]
        table = with_baseline(table, table["estimator"] == results.baseline, cell)
        return replace(results, table=intervals.compared(table) if self.compares_auto else table)

    @property
    def compares_auto(self) -> bool:
        return False

    def on_added(self, results: Results, has_ratio: bool = False) -> Presentation:
        """Return the figures that varied and added estimators get."""
        if results.table.empty:
            return Presentation()
        more, table = error_along_parameters(results), results.table
        if results.added and self.replicates > 1 and not has_ratio:
            more += mse_ratio(results.only(table["label"].isin(results.added)))
        return more

    def tables(self, results: Results) -> Presentation:
        sheets = self.sheets(results, ["samples", "replicates", "estimator"])
        return replace(self.headline(results), sheets=sheets)

    def headline(self, results: Results) -> Presentation:
        """Tabulate the error at a few settings, and give the numbers of many."""
        table = results.largest.table
        size, sample = table["samples"].iloc[0], results.largest.sample
        noise = table["exact_std"] / np.sqrt(size)
        table = table.assign(exact_rmse=np.hypot(table["exact_bias"], noise))
        is_usable = usable_kl(table).notna() & table[["rmse", "exact_rmse"]].notna().any(axis=1)
        pivot = Pivot("rmse", ["setting", "true_kl"], relative=True, best="min")
        caption = f"The RMSE of a batch of {plural(size, 'draw')}, as a multiple of the true KL."
        if is_usable.any():
            table = table[is_usable]
        else:
            pivot = Pivot("mean", ["setting", "true_kl"], prefers_exact=False)
            caption = "Each estimator's mean, in nats."
        rows = _some(_some(table, "point", _MOST_SETTINGS), "estimator", _MOST_ESTIMATORS)
        caption += f" {SUBSET}" * (len(rows) < len(results.largest.table))
        numbers = {
            name: one
            for column in (pivot.column, "std", "bias")
            for name, one in replace(pivot, column=column)
            .sheet(_some(table, "point", _MOST_QUOTED))[2]
            .items()
        }
        shown = pivot.headline(rows, caption, sample)
        return replace(shown, numbers={**numbers, **shown.numbers})


def _some(table: pd.DataFrame, column: str, most: int) -> pd.DataFrame:
    return table[table[column].isin(spread_over(table[column].unique().tolist(), most))]


class MomentsStudy(Simulation):
    figures: Annotated[list[Annotated[str, one_of("figure", VIEWS)]], SEVERAL] = [
        "bias",
        "spread",
        "sign",
    ]

    @model_validator(mode="after")
    def _figures_can_be_drawn(self) -> Self:
        names = {one for one in self.estimators if isinstance(one, str)}
        for name in self.figures:
            if VIEWS[name].needs_replicates and self.replicates == 1:
                raise ValueError(f"figures: {name} is about batches: set replicates, say to 200")
            if missing := set(VIEWS[name].needs_estimators) - names:
                raise ValueError(
                    f"figures: {name} needs {', '.join(sorted(missing))} in estimators"
                )
        given = {name for pair in self.pairs for name in pair.published}
        if stray := sorted(given - names):
            raise ValueError(f"published: {stray[0]!r} is not in estimators: add it there")
        if "published" in self.figures and not given:
            raise ValueError("figures: published needs a pair with a published table")
        return self

    def jobs(self, lineup: Lineup) -> Iterator[Job]:
        views = [VIEWS[name] for name in self.figures]
        if lineup.varied:  # their figure needs the column `exact_rmse`
            views.append(VIEWS["rmse"])
        is_swept = any(len(titles) > 1 for titles in lineup.titles.values())
        if "map" in self.figures and all(len(grid.axes) + is_swept < 2 for grid in self.grids):
            raise ValueError(
                "figures: map needs two parameters: give a pair a list of two sweeps, or one sweep "
                "and an estimator with several values of its own"
            )
        for keys, point, job in self.simulations(lineup):
            yield job.job().then(partial(_finish, keys, point, job, views))

    @property
    def compares_auto(self) -> bool:
        return "auto" in self.figures

    def side_tables(self, results: Results, lineup: Lineup) -> Mapping[str, pd.DataFrame]:
        views = [VIEWS[name] for name in self.figures]
        tables = {
            stem: pd.DataFrame(measure(results, self.by_name, lineup.estimators))
            for view in views
            for stem, measure in view.side_tables.items()
        }
        if smooth := [view for view in views if view.curves]:
            along_sizes = any(view.curves == "sizes" for view in smooth)
            rows_at = partial(_exact_rows, lineup.estimators.values(), smooth)
            tables[CURVES] = curves(results, self.by_name, rows_at, along_sizes)
        return tables

    def views(self, results: Results) -> list[View]:
        on_added = partial(self.on_added, has_ratio="mse-ratio" in self.figures)
        return [odd_kls, *(VIEWS[name].show for name in self.figures), on_added, self.tables]


def _exact_rows(
    estimators: Iterable[Estimator], views: list[Figure], pair: Pair, samples: int
) -> list[Row]:
    rows: list[Row] = []
    for estimator in estimators:
        if row := exact_row(pair, estimator, samples):
            for view in views:
                row |= view.columns(pair, estimator, row) | (
                    {} if rows else view.pair_columns(pair)
                )
            rows.append(row)
    return rows


@np.errstate(all="ignore")
def _finish(
    keys: PairKeys, point: Point, job: SimulationJob, views: list[Figure], rows: list[Row]
) -> list[Row]:
    for row, (title, estimator) in zip(rows, job.estimators.items(), strict=True):
        for view in views:
            row |= view.columns(job.pair, estimator, row)
            row |= view.pair_columns(job.pair) if row is rows[0] else {}
        if given := keys.published.get(title):
            row |= {"published_bias_over_kl": given.bias, "published_std_over_kl": given.std}
    return [point.columns | row for row in rows]
