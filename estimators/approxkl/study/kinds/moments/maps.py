"""`map`: each estimator's error over two parameters."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from approxkl.plot.charts import Panel
from approxkl.study.figures.measures import RELATIVE_RMSE
from approxkl.study.figures.parameters import parameter_label, swept_parameters
from approxkl.study.figures.ranking import TIES, standings
from approxkl.study.figures.results import SUBSET, Results, titles
from approxkl.study.files import Presentation
from approxkl.study.grids import spread_over
from approxkl.study.kinds.moments.scoreboard import cells, scored
from approxkl.tables.numbers import number

_MOST_SLICES = 2  # of a grid with more than two parameters


def error_map(results: Results) -> Presentation:
    results = results.largest
    least = 1 if swept_parameters(results) else 2
    mapped = [grid.pair for grid in results.grids if len(grid.axes) >= least]
    table = scored(results.table[results.table["pair"].isin(mapped)])
    table["text"] = [number(score, 2).text.replace("NaN", "") for score in table["score"]]
    panels = list(_panels(replace(results, table=table)))
    values = table["score"][(table["score"] > 0) & np.isfinite(table["score"])]
    if not panels or values.empty:
        return Presentation()
    # One scale serves all. It stops at 100 × the median, or a few outliers would flatten the rest.
    low = max(values.min(), values.median() / 100)
    shade = "RMSE ÷ KL", low, max(min(values.max(), 100 * values.median()), 2 * low)
    notes = [f"An outlined cell is the lowest of the estimators there, or a tie. {TIES}"]
    if table["is_undecided"].any():
        notes.append("Where none is outlined, it is undecided.")
    if any(panel.data["shade"].isna().any() for panel in panels):
        notes.append("A cell is grey if it cannot be trusted, or the KL is 0 or infinite.")
    if any(len(grid.places(skip=2)) > _MOST_SLICES for grid in results.grids):
        notes.append(SUBSET)
    chart = results.chart(
        "map", RELATIVE_RMSE, [replace(panel, shade=shade) for panel in panels], *notes
    )
    finding = standings(table, ["point"], "the lowest RMSE", "mapped setting")
    return Presentation([chart], [finding])


def _panels(results: Results) -> Iterator[Panel]:
    """Put a pair's second parameter on y; or, if it has only one, an estimator's own."""
    for grid in (grid for grid in results.grids if grid.axes):
        rows, (x, *rest) = results.table[results.table["pair"] == grid.pair], grid.axes
        slices: list[tuple[str, pd.DataFrame, str, str]] = []
        for place in spread_over(grid.places(skip=2), _MOST_SLICES) if rest else ():
            here = rows[(rows[list(place)] == list(place.values())).all(axis=1)] if place else rows
            where = grid.title(place)
            for name, mine in here.groupby("estimator", sort=False):
                slices.append((f"{name}: {where}", mine, rest[0].column, rest[0].title))
        for y in () if rest else swept_parameters(results):
            others = {column: key for column, key in results.varied.items() if column != y}
            here = rows[rows[y].notna()]
            for name, mine in here.groupby(np.array(titles(here, "label", others)), sort=False):
                slices.append((f"{name}: {grid.pair}", mine, y, parameter_label(y)))
        for title, mine, y, ylabel in slices:
            data = cells(mine, mine[x.column], mine[y], mine["score"].where(mine["is_trusted"]))
            yield Panel(title, data, x.title, ylabel, pairs=[grid.pair], kind="heat")
