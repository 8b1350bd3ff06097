"""How `auto` fares beside k1 and k3: its coverage, its width, its error and its doubts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from approxkl._core.text import plural
from approxkl.plot.charts import Chart, Panel, points
from approxkl.study.figures.measures import KL_LABEL, measure_of, measured
from approxkl.study.figures.results import Results, highest
from approxkl.study.files import Presentation
from approxkl.tables.numbers import measurement, number, share
from approxkl.tables.sheets import Sheet

_LEVEL = {"95%": 0.95}
_FLOOR = 0.25  # of a scale of ratios
_MOST_NAMED = 10  # blind cells that get a line each
# By file name: the column, its label, a guide, and what the figure shows.
_FIGURES: dict[str, tuple[Any, ...]] = {
    "width": (
        *("width_ratio", "auto's width ÷ k1's", {"as wide as k1's": 1}),
        "The mean width of auto's 95% interval, as a multiple of k1's",
    ),
    "rmse-ratio": (
        *("rmse_ratio", "auto's RMSE ÷ the lower of k1's and k3's", {"as good": 1}),
        "The root mean square error (RMSE) of auto, as a multiple of the better of k1's and k3's",
    ),
    "silent-misses": (
        *("silent_misses", "auto's misses with no warning", {"5%": 0.05}),
        "How often auto's 95% interval misses the KL without a warning",
    ),
    "warnings": ("warned", "batches with a warning", {}, "How often auto warns"),
}


def compared(table: pd.DataFrame) -> pd.DataFrame:
    """Add each row's width over k1's, and its RMSE over the better of k1's and k3's.

    The errors ignore that the draws are shared, which makes them too large.
    """
    cell = [table[key] for key in ("point", "samples", "aggregate") if key in table]

    def of(name: str, column: str) -> pd.Series:
        return table[column].where(table["estimator"] == name).groupby(cell).transform("max")

    def over(column: str, is_k1: pd.Series | bool) -> dict[str, pd.Series]:
        value, error = (
            np.where(is_k1, of("k1", name), of("k3", name)) for name in (column, f"{column}_se")
        )
        ratio = table[column] / np.where(value > 1e-9 * table["true_kl"], value, np.nan)
        both = np.hypot(table[f"{column}_se"] / table[column], error / value)
        return {f"{column}_ratio": ratio, f"{column}_ratio_se": ratio * both}

    with np.errstate(all="ignore"):
        is_k1_better = ~(of("k3", "rmse") < of("k1", "rmse"))
        widths = over("width", True) if "width" in table else {}
        return table.assign(**widths, **over("rmse", is_k1_better))


def along_sweeps(results: Results) -> Presentation:
    """Draw each pair along its parameter, which suits a few pairs."""
    table = results.table.assign(
        reliable=True, size=results.table["samples"].map("{:,} draws".format)
    )
    mine = replace(results, table=table[table["estimator"] == "auto"], side_tables={})
    drawn, charts = mine.some_sweeps(), []
    for name, (column, label, levels, what) in _FIGURES.items():
        if column in table:
            options = {"label": label, "levels": levels, "yscale": "linear"}
            panels = [facet.plot(column, False, "size", **options) for facet in drawn.sweeps()]
            charts.append(drawn.chart(name, f"{what}.", panels))
    return Presentation(charts, list(_findings(mine.table.assign(unit="draw"))))


def _kinds(table: pd.DataFrame) -> pd.Series:
    is_plain, is_sum = ~table["weighted"], table["aggregate"] != "token-mean"
    kinds = {
        "draws": is_plain & (table["unit"] == "draw"),
        "sequences, token mean": is_plain & ~is_sum,
        "sequences, summed": is_plain,
    }
    return pd.Series(np.select(list(kinds.values()), list(kinds), "weighted"), table.index)


def show(results: Results) -> Presentation:
    """Draw a point for each cell, which is a setting at a batch size, and keep blind ones apart."""
    table = results.table.assign(kind=_kinds(results.table), reliable=True)
    table = table[table["estimator"].isin(["auto", "k1", "k3"])]
    seen, blind = table[~table["blind"]], table[table["blind"]]
    mine = seen[seen["estimator"] == "auto"]
    sample = (
        "A cell is one setting at one batch size, and has "
        f"{results.table['replicates'].iloc[0]:,} batches; seed {results.seed}."
    )
    outside = "Blind cells, which no method can cover, are left out." * bool(len(blind))

    def chart(name: str, what: str, panels: list[Panel], *notes: str) -> Chart:
        return results.chart(name, what, panels, *notes, sample=sample)

    panels = [
        replace(
            _cloud(rows, "coverage", "coverage", "estimator"),
            title=name,
            levels=_LEVEL,
            ylim=(-0.04, 1.04),
        )
        for name, rows in seen.groupby("estimator")
    ]
    what = "How often a 95% interval holds the KL, whatever it warns, with a point for each cell."
    heading = "A point is one pair at one batch size" + "; blind cases are apart" * bool(len(blind))
    charts = [
        replace(
            chart("coverage", what, panels, outside),
            heading=heading,
            point=next(_findings(mine), ""),
        )
    ]
    for name, (column, label, levels, what) in _FIGURES.items() if len(mine) else ():
        if name == "warnings":
            what = "How often auto adds a warning, and how often it calls its interval unreliable."
            heading = "The share of auto's batches"
            charts.append(replace(chart(name, what, [_doubts(mine)], outside), heading=heading))
        else:
            panel = replace(_cloud(mine, column, label, "kind", is_named=True), levels=levels)
            gaps = "A cell is left out if the ratio would divide by 0." * bool(
                mine[column].isna().any()
            )
            write = share if panel.is_share else partial(number, digits=2)
            middle, most = (write(x) for x in mine[column].agg(["median", "max"]))
            point = f"{label}: {middle} in the median cell, and at most {most}." * bool(
                mine[column].count()
            )
            made = chart(name, f"{what}, with a point for each cell.", [panel], outside, gaps)
            charts.append(replace(made, point=point))
    if len(blind):
        what = (
            "Coverage in the blind cells, where a token or prompt that q likes, and that moves the "
            "KL, is expected fewer than three times in a batch."
        )
        heading = "Blind cases: the token that matters is seldom drawn at all"
        charts.append(replace(chart("blind", what, [_blind(results, blind)]), heading=heading))
    findings = list(_findings(mine))
    if len(worst := blind[blind["estimator"] == "auto"]):
        findings.append(
            f"In {plural(len(worst), 'blind cell')}, which no method can cover, its coverage "
            f"falls as low as {share(worst['coverage'].min())}."
        )
    return Presentation(charts, findings)


def _cloud(rows: pd.DataFrame, column: str, label: str, by: str, is_named: bool = False) -> Panel:
    """Error bars would bury a cloud of points, so it has none."""
    text = rows["pair"].where(is_named & (rows[column] == rows[column].max()))
    series = rows[by] if by != "estimator" else rows[by].iloc[0]
    data = points(series, rows["true_kl"], measured=rows[column], text=text, pair=rows["pair"])
    data.loc[data["text"].duplicated(), "text"] = None
    is_share = measure_of(column).is_share
    options: Any = {"kind": "points", "yscale": "linear" if is_share else "log", "xscale": "log"}
    if not is_share and data["measured"].min() < _FLOOR:  # as where auto has no error at all
        options["ylim"] = _FLOOR, 1.5 * max(data["measured"].max(), 1)
    return Panel(
        "", data, KL_LABEL, label, pairs=rows["pair"].unique(), is_share=is_share, **options
    )


def _doubts(mine: pd.DataFrame) -> Panel:
    names = {"warned": "with a note or warning", "unreliable": "marked unreliable"}
    shares = mine.groupby("kind", sort=False)[list(names)].mean().rename(columns=names).stack()
    kind, column = (shares.index.get_level_values(level) for level in (0, 1))
    values = shares.to_numpy()
    text = [share(value).text for value in values]
    data = points(
        "", column, measured=values, y=kind, shade=1 + 3 * values, text=text, is_marked=False
    )
    return Panel("", data, "", "", pairs=mine["pair"].unique(), kind="heat")


def _blind(results: Results, rows: pd.DataFrame) -> Panel:
    if (rows["estimator"] == "auto").sum() > _MOST_NAMED:
        return replace(_cloud(rows, "coverage", "coverage", "label"), levels=_LEVEL)
    sums = np.where(rows["aggregate"] == "token-mean", "", ", summed")
    titles = [results.grid_of(row["pair"]).title(row) for row in rows.to_dict("records")]
    names = (
        pd.Series(titles, rows.index)
        + rows["samples"].map(", {:,} ".format)
        + rows["unit"]
        + "s"
        + sums
    )
    data = measured(rows, "coverage", rows["estimator"], names)
    options: Any = {"kind": "dots", "yscale": "linear", "ylim": (0, 1.04), "is_share": True}
    return Panel("", data, "", "coverage", pairs=rows["pair"].unique(), levels=_LEVEL, **options)


def headline(results: Results) -> Presentation:
    table = results.table
    mine = table[(table["estimator"] == "auto") & ~table["blind"]]
    numbers = {
        "cells": number(len(mine), 6),
        "blind-cells": number(((table["estimator"] == "auto") & table["blind"]).sum(), 6),
    }
    if len(mine):
        numbers["unreliable"] = share(mine["unreliable"].mean())
    return Presentation(headline=[summary(table, results.seed)], numbers=numbers)


def summary(table: pd.DataFrame, seed: int) -> Sheet:
    """Sum up `auto`'s rows of a `compared` table, for each kind of cell."""
    mine = table[table["estimator"] == "auto"]
    seen = mine[~mine["blind"]]
    kinds = {
        "all but blind": seen,
        **dict(list(seen.groupby(_kinds(seen), sort=False))),
        "blind": mine[mine["blind"]],
    }
    header = ["cells", "count", "worst coverage", "median coverage", "unreliable batches"]
    header += ["median width", "90th-centile width", "median RMSE ratio", "worst RMSE ratio"]
    rows = [
        [
            name,
            f"{len(cells):,}",
            *(
                share(x).text
                for x in [*cells["coverage"].quantile([0, 0.5]), cells["unreliable"].mean()]
            ),
            *(f"{x:.2f}" for x in cells["width_ratio"].quantile([0.5, 0.9])),
            *(f"{x:.2f}" for x in cells["rmse_ratio"].quantile([0.5, 1])),
        ]
        for name, cells in kinds.items()
        if len(cells)
    ]
    caption = (
        "auto's 95% interval. Its width is over k1's, at the median and the 90th percentile of the "
        "cells, and its RMSE is over the better of k1's and k3's. Each cell has "
        f"{table['replicates'].iloc[0]:,} batches; seed {seed}."
    )
    return Sheet(caption, header, rows, 1)


def _findings(mine: pd.DataFrame) -> Iterator[str]:
    if low := highest(mine, -mine["coverage"]):
        yield (
            "auto's 95% interval holds the KL at least "
            f"{measurement(low['coverage'], low['coverage_se'], is_share=True)} of the time; the "
            f"worst case is {low['phrase']}, in batches of {plural(low['samples'], low['unit'])}."
        )
    if most := highest(mine, mine["rmse_ratio"]):
        yield (
            f"Its RMSE is typically {mine['rmse_ratio'].median():.2f} times the better of k1's and "
            f"k3's, and at worst {number(most['highest'], 2)} times, on {most['phrase']}."
        )
