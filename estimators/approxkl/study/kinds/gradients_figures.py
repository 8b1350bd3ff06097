"""The figures and findings of a `gradients` study: tables of yes and no."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from approxkl._core.options import Placement, Weight
from approxkl._core.text import listed
from approxkl.plot.charts import Panel, points
from approxkl.study.figures.parameters import along_parameters
from approxkl.study.figures.pivots import Pivot
from approxkl.study.figures.results import Facet, Results, highest
from approxkl.study.files import Presentation
from approxkl.study.grids import spread_over
from approxkl.tables.escaping import slug
from approxkl.tables.numbers import number

USES: dict[tuple[Placement, Weight | None], str] = {
    ("loss", None): "as a loss",
    ("loss", "ratio"): "as a loss × ratio",
    ("loss", "detached"): "as a loss × detached ratio",
    ("reward", None): "in the reward",
    ("reward", "ratio"): "in the reward × ratio",
    ("reward", "detached"): "in the reward × detached ratio",
}
_EXACT = 1e-8  # a bias below this is rounding
_SHADE = "", 0.03, 8.0
_MOST_COLUMNS = 6
_HEADING = (
    "Is the expected gradient that of KL(q‖p)? If not, it is off by this multiple of its norm."
)
_KEY = (
    "A cell says yes, or else gives the bias of the expected gradient as a multiple of "
    "the true one's norm."
)


def _cells(rows: pd.DataFrame, x: pd.Series, y: pd.Series) -> pd.DataFrame:
    bias = rows["relative_bias"]
    is_right = bias < _EXACT
    text = [
        "yes" if yes else f"off by {number(b, 2)}" for yes, b in zip(is_right, bias, strict=True)
    ]
    shade = bias.clip(lower=0.07).mask(is_right, _SHADE[1])
    return points("", x, exact=bias, y=y, shade=shade, text=text, is_marked=is_right)


def _ends(facet: Facet) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the settings that a table shows: a sweep's first and last, or each unswept pair."""
    settings = [rows for _, rows in facet.rows.groupby("point")]
    for rows in spread_over(settings, 2 if facet.grid else _MOST_COLUMNS):
        row = rows.iloc[0]
        when = "on-policy" if row["staleness"] == 0 else "stale"
        is_sampler = bool(facet.grid and facet.grid.axes[0].column.startswith("sampler."))
        name = facet.grid.title(row) if facet.grid else row["pair"]
        yield f"{facet.title if is_sampler and row['staleness'] == 0 else name}, {when}", rows


def _choices_of(results: Results, recipes: Collection[str]) -> Results:
    table = results.table
    # In the reward, detaching the ratio changes nothing.
    is_repeat = (table["placement"] == "reward") & (table["weight"] == "detached")
    uses = [
        USES.get((p, None if w == "none" else w), "")
        for p, w in table[["placement", "weight"]].to_numpy()
    ]
    return replace(results, table=table.assign(use=uses)).only(
        ~table["penalty"].isin(recipes) & ~is_repeat
    )


def names_of(results: Results) -> dict[str, str]:
    """Return the name of each facet's figure, by the facet's title."""
    facets = results.some_sweeps(24).sweeps()
    return {
        f.phrase: "-".join(filter(None, ["choices", str(at), slug(f.title) * bool(f.grid)]))
        for at, f in enumerate(facets, 1)
    }


def choices(results: Results, recipes: Collection[str], names: dict[str, str]) -> Presentation:
    results, charts = _choices_of(results, recipes), []
    for facet in (facet for facet in results.sweeps() if facet.phrase in names):
        panels = [
            Panel(
                title,
                _cells(rows, rows["estimator"], rows["use"]),
                "",
                "",
                pairs=rows["pair"].unique(),
                kind="heat",
                shade=_SHADE,
            )
            for title, rows in _ends(facet)
        ]
        what = "Does each penalty have the gradient of KL(q‖p)? The ratio is q ÷ the sampler."
        drawn = replace(
            results, is_subset=results.is_subset or facet.rows["point"].nunique() > len(panels)
        )
        charts.append(
            drawn.chart(
                names[facet.phrase],
                what,
                panels,
                _KEY,
                point=_findings(facet.rows)[0],
                heading=_HEADING,
            )
        )
    return Presentation(charts, _findings(results.table))


def by_recipe(results: Results, recipes: Collection[str]) -> Presentation:
    results = results.only(results.table["penalty"].isin(recipes))
    ends = [
        end for facet in results.some_sweeps(_MOST_COLUMNS // 2).sweeps() for end in _ends(facet)
    ]
    if not ends:
        return Presentation()
    table = pd.concat([rows.assign(column=title) for title, rows in ends[:_MOST_COLUMNS]])
    bias = table.pivot_table("relative_bias", "penalty", "column", sort=False, dropna=False)
    # Recipes that agree share a row, and those that are right most often come first.
    alike = bias.map(lambda b: "" if b < _EXACT else number(b, 2).text).groupby(
        list(bias), sort=False
    )
    groups = sorted(
        (list(rows.index) for _, rows in alike),
        key=lambda g: (int((bias.loc[g[0]] >= _EXACT).sum()), bias.loc[g[0]].sum()),
    )
    rows = pd.concat(
        [table[table["penalty"] == g[0]].assign(names=", ".join(g)) for g in groups],
        ignore_index=True,
    )
    data = _cells(rows, rows["column"], rows["names"])
    panel = Panel("", data, "", "", pairs=rows["pair"].unique(), kind="heat", shade=_SHADE)
    what = (
        "Does each framework's recipe have the gradient of KL(q‖p)? Recipes that agree share a row."
    )
    drawn = results.part(results.table["point"].isin(table["point"]))
    right = results.table.groupby("penalty", sort=False)["relative_bias"].max() < _EXACT
    finding = (
        f"Of the recipes, {listed(list(right.index[right])) or 'none'} had the right "
        "gradient throughout."
    )
    return Presentation(
        [drawn.chart("recipes", what, [panel], _KEY, point=finding, heading=_HEADING)], [finding]
    )


def varied(results: Results, recipes: Collection[str]) -> Presentation:
    results = _choices_of(results, recipes)
    results = replace(
        results, table=results.table.rename(columns={"relative_bias": "exact_relative_bias"})
    )
    drawn = results.some_points(2)
    groups = [
        (f"{facet.title}: {USES[use]}", facet.rows[facet.rows["use"] == USES[use]])
        for facet in drawn.points("point")
        for use in (("loss", None), ("loss", "ratio"), ("reward", None))
    ]
    what = "The bias of a penalty's gradient, against that of KL(q‖p)."
    return along_parameters(drawn, groups, "relative_bias", what)


def headline(results: Results, recipes: Collection[str]) -> Presentation:
    table = _choices_of(results, recipes).table
    table = table.assign(draws=np.where(table["staleness"] == 0, "on-policy", "stale"))
    cell = [table[key] for key in ("draws", "use", "estimator")]
    worst = table.loc[table["relative_bias"].fillna(np.inf).groupby(cell, sort=False).idxmax()]
    worst = worst.assign(relative_bias=worst["relative_bias"].mask(lambda bias: bias < _EXACT, 0))
    caption = (
        "The largest bias of each penalty's expected gradient over all settings, as a multiple of "
        "the norm of the gradient of KL(q‖p). 0 is right."
    )
    return Pivot("relative_bias", ["draws", "use"], digits=2).headline(worst, caption)


def _findings(table: pd.DataFrame) -> list[str]:
    worst = table.groupby("penalty", sort=False)["relative_bias"].max()
    where = "even on stale draws" if (table["staleness"] > 0).any() else "on-policy"
    findings = [
        f"The gradient of KL(q‖p), {where}, comes from "
        f"{listed(list(worst.index[worst < _EXACT])) or 'no penalty here'}."
    ]
    grpo = table[(table["staleness"] == 0) & (table["penalty"] == "k3 as a loss")]
    if (most := highest(grpo, grpo["angle"])) and most["highest"] >= 0.5:
        findings.append(
            f"GRPO's k3 as a loss points up to {number(most['highest'], 2)}° away from it even "
            f"on-policy, on “{most['pair']}”."
        )
    return findings
