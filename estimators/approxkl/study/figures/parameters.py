"""Figures with an estimator's own parameter on x, beside the estimators that have none varied."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from approxkl._core.text import listed, plural
from approxkl.plot.charts import Chart, Panel
from approxkl.study.figures.measures import RELATIVE_RMSE, measure_of, measured, usable_kl
from approxkl.study.figures.results import Presentation, Results, titles
from approxkl.study.figures.summaries import by_rmse
from approxkl.study.grids import is_geometric, plain, spread_over
from approxkl.tables.escaping import slug

_MOST_VARIANTS = 4  # of one estimator, in a figure that gives each a series


def parameter_label(column: str) -> str:
    label, _, parameter = column.rpartition(".")
    return f"{label}'s {parameter}"


def along_parameters(
    results: Results,
    groups: Iterable[tuple[str, pd.DataFrame]],
    column: str,
    what: str,
    *,
    relative: bool = False,
    **options: Any,
) -> Presentation:
    """Return a figure for each swept parameter, with a panel for each titled group of rows."""
    charts: list[Chart] = []
    groups, findings = list(groups), []
    for x in swept_parameters(results):
        label = parameter_label(x)
        panels = [
            _panel(results, title, rows, x, column, relative)
            for title, rows in groups
            if rows[rows[x].notna()].filter([column, f"exact_{column}"]).notna().any(axis=None)
        ]
        if not panels:
            findings.append(
                f"{label} has no figure: that needs a known KL, and exact moments or replicates."
            )
            continue
        name, note = f"vary-{slug(x)}", ""
        if any(chart.name == name for chart in charts):
            name += f"-{list(results.varied).index(x) + 1}"
        if any(panel.data["series"].nunique() > 1 for panel in panels):
            note = f"Estimators that do not depend on {label} are level."
        charts.append(results.chart(name, what, panels, note, **options))
    return Presentation(charts, findings)


def _panel(
    results: Results, title: str, rows: pd.DataFrame, x: str, column: str, relative: bool
) -> Panel:
    """Draw the estimator that has the parameter `x`, and a level line for each that varies none."""
    mine, fixed = rows[rows[x].notna()], rows[rows[swept_parameters(results)].isna().all(axis=1)]
    ends = [fixed.assign(**{x: end}) for end in (mine[x].min(), mine[x].max())]
    both = pd.concat([mine, *ends], ignore_index=True)
    others = {name: key for name, key in results.varied.items() if name != x}
    data = measured(both, column, titles(both, "label", others), both[x], relative)
    # Name in the title what is infinite: a sample of it looks finite, and would mislead.
    is_infinite = np.isinf(data["exact"])
    shares = is_infinite.groupby(data["series"], sort=False).mean()
    names = [name if share == 1 else f"part of {name}" for name, share in shares.items() if share]
    return Panel(
        f"{title}; ∞ for {listed(names)}" if names else title,
        data[~is_infinite],
        parameter_label(x),
        measure_of(column).words(relative),
        pairs=rows["pair"].unique() if "pair" in rows else (),
        xscale="log" if is_geometric(mine[x]) else "linear",
        yscale=measure_of(column).scale,
    )


def error_along_parameters(results: Results) -> Presentation:
    """Show a batch's RMSE along each swept parameter, and say where it is least."""
    if not (swept := swept_parameters(results)):
        return Presentation()
    results = results.largest
    is_usable = usable_kl(results.table).notna()
    drawn = (results.part(is_usable) if is_usable.any() else results).some_points()
    groups = [(facet.title, facet.rows) for facet in drawn.points()]
    shown = along_parameters(drawn, groups, "rmse", RELATIVE_RMSE, relative=True)
    return shown + Presentation(findings=[_best_value(results.table, x) for x in swept])


def _best_value(table: pd.DataFrame, x: str) -> str:
    rows = by_rmse(table[table[x].notna()])
    rows = rows[rows["has_lost"].groupby(rows["point"]).transform("any")]  # where x matters
    if rows.empty:
        return ""
    count, total = rows["point"].nunique(), plural(table["point"].nunique(), "setting")
    finding = f"{parameter_label(x)} changes the RMSE at {count} of {total}"
    wins = rows[rows["is_best"]].groupby(x)["point"].nunique()
    if len(wins):
        leaders = [plain(value) for value in wins.index[wins == wins.max()]]
        best = f"{listed(leaders)} {'is' if len(leaders) == 1 else 'are each'}"
        often = "all" if wins.max() == count > 1 else wins.max()
        finding += f", and {best} best or tied at {often} of those"
    if undecided := rows["point"][rows["is_undecided"]].nunique():
        finding += f"; the best is undecided at {undecided}"
    return f"{finding}."


def swept_parameters(results: Results) -> list[str]:
    """Return the columns of the estimators' parameters that have several values."""
    return [column for column in results.varied if results.table[column].nunique() > 1]


def thinned(chart: Chart, variants: Iterable[list[str]]) -> Chart:
    """Keep a few of each estimator's variants, where each would be a series."""
    hidden: set[str] = set()
    for names in variants:
        hidden |= set(names) - set(spread_over(names, _MOST_VARIANTS))
    if chart.panels[0].has_cells or hidden.isdisjoint(chart.series):
        return chart
    return replace(
        chart,
        notes=[*chart.notes, f"Only {_MOST_VARIANTS} variants of an estimator are drawn."],
        panels=[replace(p, data=p.data[~p.data["series"].isin(hidden)]) for p in chart.panels],
    )
