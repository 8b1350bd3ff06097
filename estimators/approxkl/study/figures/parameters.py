"""Figures with an estimator's own parameter on x, beside the estimators that have none varied."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from approxkl._core.text import listed, plural
from approxkl.plot.charts import Chart, Panel, Scale
from approxkl.study.figures.measures import RELATIVE_RMSE, measure_of, measured, usable_kl
from approxkl.study.figures.ranking import by_rmse
from approxkl.study.figures.results import Results, titles
from approxkl.study.files import Presentation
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
    swept, groups, measure = swept_parameters(results), list(groups), measure_of(column)
    charts: list[Chart] = []
    findings = []
    for x in swept:
        others = {name: key for name, key in results.varied.items() if name != x}
        panels, label = [], parameter_label(x)
        for title, rows in groups:
            mine, fixed = rows[rows[x].notna()], rows[rows[swept].isna().all(axis=1)]
            if mine.filter([column, f"exact_{column}"]).notna().any(axis=None):
                ends = [fixed.assign(**{x: end}) for end in (mine[x].min(), mine[x].max())]
                both = pd.concat([mine, *ends], ignore_index=True)
                data = measured(both, column, titles(both, "label", others), both[x], relative)
                panel = Panel(title, data, label, measure.words(relative), yscale=measure.scale)
                scale: Scale = "log" if is_geometric(mine[x]) else "linear"
                pairs = rows["pair"].unique() if "pair" in rows else ()
                panels.append(_without_infinities(replace(panel, xscale=scale, pairs=pairs)))
        name = f"vary-{slug(x)}"
        name += f"-{list(results.varied).index(x) + 1}" * any(one.name == name for one in charts)
        note = f"Estimators that do not depend on {label} are level."
        if panels:
            notes = [note] * any(panel.data["series"].nunique() > 1 for panel in panels)
            charts.append(results.chart(name, what, panels, *notes, **options))
        else:
            findings.append(
                f"{label} has no figure: that needs a known KL, and exact moments or replicates."
            )
    return Presentation(charts, findings)


def _without_infinities(panel: Panel) -> Panel:
    """Name in the title what is infinite: a sample of it looks finite, and would mislead."""
    data, is_infinite = panel.data, np.isinf(panel.data["exact"])
    if not is_infinite.any():
        return panel
    shares = is_infinite.groupby(data["series"], sort=False).mean()
    names = [name if share == 1 else f"part of {name}" for name, share in shares.items() if share]
    return replace(panel, title=f"{panel.title}; ∞ for {listed(names)}", data=data[~is_infinite])


def error_along_parameters(results: Results) -> Presentation:
    """Show a batch's RMSE along each swept parameter, and say where it is least."""
    if not (swept := swept_parameters(results)):
        return Presentation()
    results = results.largest
    table = results.table
    is_usable = usable_kl(table).notna()
    drawn = (results.part(is_usable) if is_usable.any() else results).some_points()
    groups = [(facet.title, facet.rows) for facet in drawn.points()]
    shown = along_parameters(drawn, groups, "rmse", RELATIVE_RMSE, relative=True)
    findings = list(shown.findings)
    for x in swept:
        rows = by_rmse(table[table[x].notna()])
        matters = rows[rows["has_lost"].groupby(rows["point"]).transform("any")]
        if count := matters["point"].nunique():
            finding = (
                f"{parameter_label(x)} changes the RMSE at {count} of "
                f"{plural(table['point'].nunique(), 'setting')}"
            )
            wins = matters[matters["is_best"]].groupby(x)["point"].nunique()
            if len(wins):
                best = " or ".join(map(plain, wins.index[wins == wins.max()]))
                often = "all" if wins.max() == count > 1 else wins.max()
                finding += f", and {best} is best or tied at {often} of those"
            if undecided := matters["point"][matters["is_undecided"]].nunique():
                finding += f"; the best is undecided at {undecided}"
            findings.append(f"{finding}.")
    return replace(shown, findings=findings)


def swept_parameters(results: Results) -> list[str]:
    return [column for column in results.varied if results.table[column].nunique() > 1]


def thinned(chart: Chart, variants: Iterable[list[str]]) -> Chart:
    """Keep a few of each estimator's variants, where each would be a series."""
    hidden = {
        name for names in variants for name in set(names) - set(spread_over(names, _MOST_VARIANTS))
    }
    if chart.panels[0].has_cells or not any(
        p.data["series"].isin(hidden).any() for p in chart.panels
    ):
        return chart
    return replace(
        chart,
        notes=[*chart.notes, f"Only {_MOST_VARIANTS} variants of an estimator are drawn."],
        panels=[replace(p, data=p.data[~p.data["series"].isin(hidden)]) for p in chart.panels],
    )
