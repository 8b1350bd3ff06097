"""What averaging within each sequence first does to the KL of a token."""

from dataclasses import replace

import pandas as pd

from approxkl.study.figures.measures import measured
from approxkl.study.figures.results import Results, highest
from approxkl.study.files import Presentation
from approxkl.tables.numbers import number

TABLE = "table-aggregates"
SEQUENCES = 4000
_BY_SEQUENCE = "seq-mean-token-mean"
_TITLES = {"token-mean": "mean over all tokens", _BY_SEQUENCE: "mean by sequence first"}


def show(results: Results) -> Presentation:
    table = results.side(TABLE)
    if len(table):
        # These are always of k1 and k3, which a study need not list.
        is_listed = table["estimator"].isin(results.table["estimator"]) | (not results.is_subset)
        table = table[
            (table["token_kl"] > 0) & is_listed & table["pair"].isin(results.table["pair"])
        ]
    if table.empty:
        return Presentation()
    table = table.assign(true_kl=table["token_kl"])
    drawn, panels = results.only(results.table["pair"].isin(table["pair"])).some_sweeps(3), []
    for facet in drawn.sweeps():
        rows = facet.within(table) if facet.grid else table[table["pair"].isin(facet.rows["pair"])]
        x, xlabel = (
            (facet.grid.axes[0].column, facet.grid.axes[0].title) if facet.grid else ("pair", "")
        )
        for aggregate, mine in rows.groupby("aggregate", sort=False):
            data = measured(mine, "mean", mine["estimator"], mine[x], relative=True)
            panel = facet.panel(
                "mean ÷ KL of a token", data, levels={"no bias": 1}, yscale="linear"
            )
            title = ", ".join(filter(None, [facet.title, _TITLES[aggregate]]))
            panels.append(replace(panel, title=title, xlabel=xlabel))
    what = (
        "A token's k1 and k3, averaged over all tokens (token-mean) or within each sequence first "
        f"({_BY_SEQUENCE}), as a multiple of the KL of a token."
    )
    sample = f"Each setting has {SEQUENCES:,} sequences; seed {results.seed}."
    chart = drawn.chart("aggregates", what, panels, sample=sample, columns=2)
    return Presentation([chart], [_finding(results, table)])


def _finding(results: Results, table: pd.DataFrame) -> str:
    rows = table[table["aggregate"] == _BY_SEQUENCE]
    rows = rows.dropna(subset="mean")
    worst = highest(rows, (rows["exact_mean"] / rows["token_kl"] - 1).abs())
    if not worst or worst["highest"] < 0.01:
        return ""
    grid = results.grid_of(worst["pair"])
    return (
        f"Averaging within each sequence first is biased: {worst['estimator']} reads "
        f"{number(worst['exact_mean'], 2)} where a token's KL is {number(worst['token_kl'])}, on "
        f"{grid.phrase(worst)}."
    )
