"""`kind = "intervals"`: does `auto`'s interval hold, on draws, on sequences and with weights?

A *cell* is one setting at one batch size. Many batches are drawn in each, and `auto` is set beside
k1 and k3 for its coverage, its width, its error and its warnings. A cell is *blind* if a token that
moves the KL is seldom in a batch at all. No method can cover there, so summaries count such cells
apart, and figures mark them.

The figure "auto" of a `moments` study shows the same measures along its sweeps, and is here too.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import model_validator

from approxkl._core.text import plural
from approxkl.io.reading import example_rollouts
from approxkl.plot.charts import Chart, Panel, points
from approxkl.simulation.batches import SimulationJob
from approxkl.simulation.coverage import (
    ESTIMATORS,
    CoverageJob,
    Population,
    population_of_pair,
    population_of_recording,
)
from approxkl.simulation.jobs import Job, Row
from approxkl.study.figures.measures import KL_LABEL, measure_of, measured
from approxkl.study.figures.results import SUBSET, Presentation, Results, View, beside, highest
from approxkl.study.figures.routine import ColumnFigure, WholeTable
from approxkl.study.grids import Grid
from approxkl.study.kind import Listed
from approxkl.study.kinds.simulated import Simulation
from approxkl.study.lineup import Lineup
from approxkl.study.schema import SEVERAL, under, whole
from approxkl.tables.numbers import Number, measurement, number, share
from approxkl.tables.sheets import Sheet

Size = Annotated[int, whole(2, 10**7)]
_RECORDED = {"sequence": "real sequences", "group": "real prompts"}
_LEVEL = {"95%": 0.95}
_FLOOR = 0.25  # of a scale of ratios
_MOST_NAMED = 10  # blind cells that get a line each
_EACH_CELL = "for each setting and batch size (a cell)"
_BLIND = "blind cell"  # their series
_BLIND_MEANS = "A blind cell seldom draws a token that moves the KL."


class IntervalsStudy(Simulation):
    estimators: Annotated[list[Listed], SEVERAL] = list(ESTIMATORS)
    samples: Annotated[list[Size], SEVERAL] = [64, 256, 1024]
    clusters: Annotated[list[Size], SEVERAL] = [8, 16, 64]  # sequences or prompts in a batch
    replicates: Size = 1000
    recording: bool = False  # whether to resample the bundled one as well

    @model_validator(mode="after")
    def _can_be_compared(self) -> Self:
        if missing := [name for name in ESTIMATORS if name not in self.estimators]:
            raise ValueError(f"estimators: this kind needs {', '.join(missing)} among them")
        taken = {pair.name for pair in self.pairs} & set(_RECORDED.values())
        if self.recording and taken:
            raise ValueError(f"pairs: the recording's rows are called {min(taken)!r}: rename it")
        return self

    @property
    def grids(self) -> Sequence[Grid]:
        recorded = [Grid(name) for name in _RECORDED.values()] if self.recording else []
        return [*super().grids, *recorded]

    def jobs(self, lineup: Lineup) -> Iterator[Job]:
        for _, point in self.points(max(len(self.samples), len(self.clusters))):
            pair, population = point.pair, population_of_pair(point.pair)
            columns = point.columns | {"weighted": pair.sampler is not pair.q}
            sizes = self.samples if population.unit == "draw" else self.clusters
            with under(point.where):
                if not all(map(math.isfinite, population.truths.values())):
                    raise ValueError("coverage needs a KL that is known and finite")
                for size in sizes:
                    job: SimulationJob | CoverageJob
                    if population.unit == "draw" and not columns["weighted"]:
                        job = self.simulation(pair, size, lineup)
                    else:
                        job = CoverageJob(population, size, self.replicates, self.seed)
                    yield _cell(job, columns, population, size)
        if self.recording:
            for population in _recorded():
                columns = {"pair": _RECORDED[population.unit], "weighted": False}
                for size in self.clusters:
                    job = CoverageJob(population, size, self.replicates, self.seed)
                    yield _cell(job, columns, population, size)

    def with_derived_columns(self, results: Results) -> Results:
        return replace(results, table=with_ratios(super().with_derived_columns(results).table))

    def views(self, results: Results) -> list[View]:
        def added(part: Results) -> Presentation:  # only plain draws have such estimators
            return self.added_figures(part.only(_kinds_of_cell(part.table) == "draws"))

        return [_cells_as_points, added, self.tables]

    def tables(self, results: Results) -> Presentation:
        keys = ["unit", "weighted", "aggregate", "samples", "replicates", "estimator"]
        return _headline(results) + WholeTable(self.title, keys)(results)


def _cell(job: SimulationJob | CoverageJob, columns: Row, population: Population, size: int) -> Job:
    """Check a cell's job, and put in front of its rows the columns that say what it is."""
    job.check()

    def finish(rows: list[Row]) -> list[Row]:
        blind = population.is_blind(size)
        cell = {"unit": population.unit, "aggregate": "token-mean", "blind": blind}
        return [columns | cell | row for row in rows]

    return job.job().then(finish)


def _recorded() -> Iterator[Population]:
    """Yield the bundled recording, to be resampled by sequence, and then by prompt."""
    real = example_rollouts()
    log_ratio = real.ref_logprob.astype(float) - real.logprob
    yield population_of_recording(log_ratio, real.mask, "sequence")
    order, prompts = np.argsort(real.groups, kind="stable"), np.unique(real.groups).size
    log_ratio, mask = (one[order].reshape(prompts, -1) for one in (log_ratio, real.mask))
    yield population_of_recording(log_ratio, mask, "group")


def with_ratios(table: pd.DataFrame) -> pd.DataFrame:
    """Add each row's width over k1's, and its RMSE over the better of k1's and k3's.

    The errors ignore that the draws are shared, which makes them too large.
    """

    def over(column: str, is_k1: pd.Series | bool) -> dict[str, pd.Series]:
        value, error = (
            np.where(is_k1, beside(table, "k1", name), beside(table, "k3", name))
            for name in (column, f"{column}_se")
        )
        ratio = table[column] / np.where(value > 1e-9 * table["true_kl"], value, np.nan)
        relative_error = np.hypot(table[f"{column}_se"] / table[column], error / value)
        return {f"{column}_ratio": ratio, f"{column}_ratio_se": ratio * relative_error}

    with np.errstate(all="ignore"):
        is_k3_better = beside(table, "k3", "rmse") < beside(table, "k1", "rmse")
        widths = over("width", True) if "width" in table else {}
        return table.assign(**widths, **over("rmse", ~is_k3_better))


_auto_figure = partial(ColumnFigure, series="samples", yscale="linear")
_COSTS = (
    _auto_figure(
        "width",
        "The mean width of auto's 95% interval over k1's.",
        "width_ratio",
        label="auto's width ÷ k1's",
        levels={"as wide as k1's": 1},
    ),
    _auto_figure(
        "rmse-ratio",
        "auto's root mean square error over the lower of k1's and k3's.",
        "rmse_ratio",
        label="auto's RMSE ÷ the lower of k1's and k3's",
        levels={"as good": 1},
    ),
    _auto_figure(
        "silent-misses",
        "How often auto's 95% interval misses the KL without a warning.",
        "silent_misses",
        label="auto's misses with no warning",
        levels={"5%": 0.05},
    ),
)
_WARNINGS = _auto_figure("warnings", "How often auto warns.", "warned")


def auto_along_sweeps(results: Results) -> Presentation:
    """Draw each pair along its parameter, which suits a few pairs."""
    auto = results.only(results.table["estimator"] == "auto").with_columns(reliable=True)
    figures = [figure for figure in (*_COSTS, _WARNINGS) if figure.column in auto.table]
    findings = list(_findings(auto.table.assign(unit="draw")))
    return Presentation([figure.chart(auto) for figure in figures], findings)


def _findings(auto: pd.DataFrame) -> Iterator[str]:
    if low := highest(auto, -auto["coverage"]):
        yield (
            "auto's 95% interval holds the KL at least "
            f"{measurement(low['coverage'], low['coverage_se'], is_share=True)} of the time; the "
            f"worst case is {low['phrase']}, in batches of {plural(low['samples'], low['unit'])}."
        )
    if most := highest(auto, auto["rmse_ratio"]):
        yield (
            f"Its RMSE is typically {auto['rmse_ratio'].median():.2f} times the better of k1's and "
            f"k3's, and at worst {number(most['highest'], 2)} times, on {most['phrase']}."
        )


def _kinds_of_cell(table: pd.DataFrame) -> pd.Series:
    is_plain = ~table["weighted"]
    kinds = {
        "draws": is_plain & (table["unit"] == "draw"),
        "sequences, token mean": is_plain & (table["aggregate"] == "token-mean"),
        "sequences, summed": is_plain,
    }
    return pd.Series(np.select(list(kinds.values()), list(kinds), "weighted"), table.index)


def _cells_as_points(results: Results) -> Presentation:
    """Draw a point for each cell, against its KL, which suits many pairs."""
    table = results.table[results.table["estimator"].isin(["auto", "k1", "k3"])]
    table = table.sort_values("blind", kind="stable")  # so that no other point hides a blind one
    table = table.assign(kind=_kinds_of_cell(table).mask(table["blind"], _BLIND), reliable=True)
    auto, blind = table[table["estimator"] == "auto"], table[table["blind"]]
    findings = list(_findings(auto[~auto["blind"]]))
    charts = [_coverage(table, auto)]
    if len(auto):
        charts += [*(_cost(auto, figure) for figure in _COSTS), _warnings(auto)]
    if len(blind):
        charts = [replace(chart, notes=[_BLIND_MEANS, *chart.notes]) for chart in charts]
        charts.append(_blind(results, blind))
    if len(worst := auto[auto["blind"]]):
        findings.append(
            f"In {plural(len(worst), 'blind cell')}, which no method can cover, its coverage "
            f"falls as low as {share(worst['coverage'].min())}."
        )
    sample = f"Each cell has {results.table['replicates'].iloc[0]:,} batches; seed {results.seed}."
    subset = [SUBSET] if results.is_subset else []
    charts = [replace(chart, sample=sample, notes=[*chart.notes, *subset]) for chart in charts]
    return Presentation(charts, findings)


def _cloud(rows: pd.DataFrame, column: str, label: str, by: str, is_named: bool = False) -> Panel:
    """Error bars would bury a cloud of points, so it has none. Its highest may be named."""
    text = rows["pair"].where(is_named & (rows[column] == rows[column].max()))
    data = points(rows[by], rows["true_kl"], measured=rows[column], text=text, pair=rows["pair"])
    data.loc[data["text"].duplicated(), "text"] = None
    pairs = rows["pair"].unique()
    panel = Panel("", data, KL_LABEL, label, pairs=pairs, kind="points", xscale="log", yscale="log")
    if measure_of(column).is_share:
        return replace(panel, yscale="linear", is_share=True)
    if data["measured"].min() < _FLOOR:  # as where auto has no error at all
        return replace(panel, ylim=(_FLOOR, 1.5 * max(data["measured"].max(), 1)))
    return panel


def _coverage(table: pd.DataFrame, auto: pd.DataFrame) -> Chart:
    panels, table = [], table.assign(series=table["estimator"].mask(table["blind"], _BLIND))
    for name, rows in table.groupby("estimator"):
        panel = _cloud(rows, "coverage", "coverage", "series")
        panels.append(replace(panel, title=name, levels=_LEVEL, ylim=(-0.04, 1.04)))
    what = f"How often a 95% interval holds the KL, whatever it warns, {_EACH_CELL}."
    point = _extreme(auto, "coverage", "min", "auto's coverage", share)
    return Chart("coverage", what, panels, point=point)


def _cost(auto: pd.DataFrame, figure: ColumnFigure) -> Chart:
    label = str(figure.label)
    panel = replace(_cloud(auto, figure.column, label, "kind", is_named=True), levels=figure.levels)
    write = share if panel.is_share else partial(number, digits=2)
    point = _extreme(auto, figure.column, "max", label, write)
    notes = ["Undefined ratios are omitted."] if auto[figure.column].isna().any() else []
    what = f"{figure.caption.removesuffix('.')}, {_EACH_CELL}."
    return Chart(figure.name, what, [panel], point=point, notes=notes)


def _extreme(
    auto: pd.DataFrame, column: str, worst: str, label: str, write: Callable[[float], Number]
) -> str:
    """Give a column's median and worst value. One sentence has all, so that none is cut alone."""
    seen, blind = (auto[column][auto["blind"] == one].dropna() for one in (False, True))
    clauses = []
    if len(seen):
        clauses.append(f"{write(seen.median())} typically and {write(seen.agg(worst))} at worst")
    if len(blind):
        clauses.append(f"in blind cells, {write(blind.agg(worst))} at worst")
    return f"{label}: {'; '.join(clauses)}." if clauses else ""


def _warnings(auto: pd.DataFrame) -> Chart:
    names = {"warned": "with a note or warning", "unreliable": "marked unreliable"}
    shares = auto.groupby("kind", sort=False)[list(names)].mean().rename(columns=names).stack()
    kind, column = (shares.index.get_level_values(level) for level in (0, 1))
    values = shares.to_numpy()
    text = [share(value).text for value in values]
    data = points(
        "", column, measured=values, y=kind, shade=1 + 3 * values, text=text, is_marked=False
    )
    panel = Panel("", data, "", "", pairs=auto["pair"].unique(), kind="heat")
    what = "How often auto warns or calls its interval unreliable, by kind of cell."
    details = ["A cell is one setting at one batch size."]
    return Chart("warnings", what, [panel], heading="The share of auto's batches", details=details)


def _blind(results: Results, rows: pd.DataFrame) -> Chart:
    if (rows["estimator"] == "auto").sum() > _MOST_NAMED:
        panel = _cloud(rows, "coverage", "coverage", "label")
    else:
        names = [_name_of_cell(results, row) for row in rows.to_dict("records")]
        data = measured(rows, "coverage", rows["estimator"], names)
        scale: Any = {"yscale": "linear", "ylim": (0, 1.04), "is_share": True}
        panel = Panel("", data, "", "coverage", pairs=rows["pair"].unique(), kind="dots", **scale)
    what = (
        "Coverage in the blind cells: those where a batch expects under three of a token or prompt "
        "that q likes, and that moves the KL."
    )
    heading = "Blind cases: the token that matters is seldom drawn at all"
    return Chart("blind", what, [replace(panel, levels=_LEVEL)], heading=heading)


def _name_of_cell(results: Results, row: Row) -> str:
    name = f"{results.grid_of(row['pair']).title(row)}, {row['samples']:,} {row['unit']}s"
    return name if row["aggregate"] == "token-mean" else f"{name}, summed"


def _headline(results: Results) -> Presentation:
    auto = results.table[results.table["estimator"] == "auto"]
    seen = auto[~auto["blind"]]
    numbers = {"cells": number(len(seen), 6), "blind-cells": number(auto["blind"].sum(), 6)}
    if len(seen):
        numbers["unreliable"] = share(seen["unreliable"].mean())
    if auto["blind"].any():
        numbers["unreliable-blind"] = share(auto["unreliable"][auto["blind"]].mean())
    return Presentation(headline=[summary(results.table, results.seed)], numbers=numbers)


def summary(table: pd.DataFrame, seed: int) -> Sheet:
    """Sum up `auto`'s rows for each kind of cell, in a table that has been given its ratios."""
    auto = table[table["estimator"] == "auto"]
    seen, blind = auto[~auto["blind"]], auto[auto["blind"]]
    by_kind = seen.groupby(_kinds_of_cell(seen), sort=False)
    header = ["cells", "count", "worst coverage", "median coverage", "unreliable batches"]
    header += ["median width", "90th-centile width", "median RMSE ratio", "worst RMSE ratio"]
    lines = []
    for name, rows in [("all but blind", seen), *by_kind, ("blind", blind)]:
        if len(rows):
            shares = [*rows["coverage"].quantile([0, 0.5]), rows["unreliable"].mean()]
            widths = rows["width_ratio"].quantile([0.5, 0.9])
            ratios = [f"{x:.2f}" for x in (*widths, *rows["rmse_ratio"].quantile([0.5, 1]))]
            lines.append([name, f"{len(rows):,}", *(share(x).text for x in shares), *ratios])
    caption = (
        "auto's 95% interval. Its width is divided by k1's, and its RMSE by the better of k1's "
        "and k3's. A cell is one pair at one batch size, and has "
        f"{table['replicates'].iloc[0]:,} batches; seed {seed}."
    )
    return Sheet(caption, header, lines, 1)
