"""The figures and findings of a `control-variate` study."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from approxkl._core.text import plural
from approxkl.plot.charts import Panel, points
from approxkl.study.figures.measures import RELATIVE_RMSE, measure_of, usable_kl
from approxkl.study.figures.ranking import LOSS, TIE, UNDECIDED, against, by_rmse, verdicts
from approxkl.study.figures.results import (
    CURVES,
    Facet,
    Results,
    beside,
    highest,
    kl_words,
    overlaid,
)
from approxkl.study.files import Presentation
from approxkl.tables.numbers import extent, number

BEST = "best λ"


def variance(results: Results, on_grid: Collection[str]) -> Presentation:
    """`on_grid` names the estimators that make up the grid of λ."""
    results = results.only(results.table["estimator"].isin([*on_grid, BEST]))
    if results.table.empty:
        return Presentation()
    drawn, by_pair = results.largest.some_points(), dict[str, list[Panel]]()
    for facet in drawn.points("coefficient", measure_of("coefficient").label):
        by_pair.setdefault(facet.rows["pair"].iloc[0], []).append(_parabola(facet))
    panels = []
    for pair, mine in by_pair.items():
        titles = [panel.title for panel in mine]
        mine = [
            replace(p, title=p.title + "′" * titles[:at].count(p.title))
            for at, p in enumerate(mine)
        ]
        panel = overlaid(mine, pair)
        is_best = panel.data.pop("is_best")
        lowest = panel.data[is_best].assign(series=BEST, measured=np.nan, error=np.nan)
        panels.append(
            replace(panel, data=pd.concat([panel.data[~is_best], lowest.assign(alone=True)]))
        )
    what = "The variance of one draw of −log r + λ(r − 1)."
    return Presentation([drawn.chart("variance", what, panels, point=_range(drawn, "coefficient"))])


def _parabola(facet: Facet) -> Panel:
    rows, per = facet.rows, usable_kl(facet.rows) ** 2
    data = points(
        "",
        rows["coefficient"],
        exact=rows["exact_std"] ** 2 / per,
        measured=rows["std"] ** 2 / per,
        error=2 * rows["std"] * rows["std_se"] / per,
        reliable=rows["reliable"],
        is_best=rows["estimator"] == BEST,
    )
    if data["x"].nunique() > 2 and np.isfinite(data["exact"]).all():
        # The variance is a quadratic in λ, which three exact values fix. The lowest is one of them.
        once = data.drop_duplicates("x")
        three = once.loc[once["exact"].sort_values().index[[0, len(once) // 2, -1]]]
        low = three["x"].iloc[0]
        reach = np.geomspace(0.004, 1, 30)
        between = np.concatenate(
            [low + (end - low) * reach for end in data["x"].agg(["min", "max"])]
        )
        curve = np.polyval(np.polyfit(three["x"] - low, three["exact"], 2), between - low)
        data = pd.concat([data, points("", between, exact=curve, is_best=False)])
    marks = {"λ = 0 is k1": [0], "λ = 1 is k3": [1]}
    panel = facet.panel("variance ÷ KL²", data, xscale="linear", yscale="log", marks=marks)
    return replace(panel, title=kl_words(rows))


def coefficient(results: Results) -> Presentation:
    def split(table: pd.DataFrame) -> pd.DataFrame:
        is_best, value = table["estimator"] == BEST, table["coefficient"]
        return table.assign(exact_coefficient=value.where(is_best), coefficient=value.mask(is_best))

    both = results.only(results.table["estimator"].isin([BEST, "fitted"])).largest
    if both.table.empty:
        return Presentation()
    curves = {CURVES: split(both.side(CURVES))} if len(both.side(CURVES)) else {}
    drawn = replace(both, table=split(both.table), side_tables=curves).some_sweeps()
    panels = [facet.plot("coefficient", levels={"k3's λ": 1}) for facet in drawn.sweeps()]
    what = "The λ that gives −log r + λ(r − 1) its least variance, and the mean of a fitted λ."
    chart = drawn.chart("coefficient", what, panels, point=_range(drawn, "exact_coefficient"))
    return Presentation(
        [chart], [f"{_range(both, 'coefficient')} {_ties(results.largest)}".strip()]
    )


def _range(results: Results, column: str) -> str:
    best = results.table[column][results.table["estimator"] == BEST].dropna()
    ends = extent(best.min(), best.max())
    return f"The best λ {'runs from' if ' to ' in ends else 'is'} {ends}." * bool(len(best))


def _ties(results: Results) -> str:
    rows = results.table
    cost = (beside(rows, "k3", "exact_std") / rows["exact_std"])[rows["estimator"] == BEST].dropna()
    if cost.empty:
        return ""
    ties = (verdicts(cost, 1.0) == TIE).sum()
    return (
        f"k3, whose λ is 1, comes within 5% of its spread at {ties} of "
        f"{plural(len(cost), 'setting')}."
    )


def error(results: Results) -> Presentation:
    drawn = results.largest.some_sweeps()
    panels = [facet.plot("rmse", relative=True) for facet in drawn.sweeps()]
    chart = drawn.chart("rmse", RELATIVE_RMSE, panels, point=_price_of_fitting(drawn))
    rows = results.largest.table
    cost = (rows["rmse"] / beside(rows, BEST, "exact_rmse"))[rows["estimator"] == "fitted"].max()
    numbers = {"fitting": number(cost, 2)} if cost < np.inf else {}
    return Presentation([chart], [_price_of_fitting(results.largest)], numbers=numbers)


def _price_of_fitting(results: Results) -> str:
    rows = by_rmse(results.table)
    least = beside(rows, BEST, "exact_rmse")
    is_known = (
        (rows["estimator"] == "fitted") & rows["is_trusted"] & least.between(0, np.inf, "neither")
    )
    cell = [rows["point"], rows["samples"]]
    side = against(rows, rows["estimator"] == BEST, cell, is_rmse=True)[is_known]
    if worst := highest(rows, (rows["rmse"] / least)[is_known][side == LOSS]):
        return (
            f"Fitting λ on each batch gives up to {number(worst['highest'], 2)} times the RMSE of "
            f"the best λ, on {worst['phrase']}."
        )
    if undecided := (side == UNDECIDED).sum():
        return (
            f"Fitting λ on each batch is undecided against the best λ at {undecided} of "
            f"{plural(len(side), 'setting')}, and loses at none."
        )
    verb = "ties with" if (side == TIE).all() else "is no worse than"
    return f"Fitting λ on each batch {verb} the best λ." if len(side) else ""
