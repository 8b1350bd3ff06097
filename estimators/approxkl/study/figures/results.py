"""A study's tables, and the facets that a figure cuts from them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from approxkl._core.text import listed, titled
from approxkl.plot.charts import MOST_PANELS, Chart, Panel
from approxkl.study.figures.measures import (
    BATCH_LABEL,
    KL_LABEL,
    measure_of,
    measured,
    usable_kl,
    with_means,
)
from approxkl.study.grids import Grid, at, is_geometric, shared_out, spread_over
from approxkl.tables.numbers import number

CURVES = "table-curves"  # a side table: exact values between the settings that were sampled
SUBSET = "This is a subset of the study, whose table has the rest."
_EXAMPLES = 3  # of one pair's settings, in a figure that gives each its own curves


@dataclass(frozen=True)
class Facet:
    """The rows of one panel."""

    title: str
    rows: pd.DataFrame
    x: str  # a column
    xlabel: str
    grid: Grid | None  # None where each x is a pair's name
    place: Mapping[str, float] = field(default_factory=dict)  # the parameters that are held fixed
    between: pd.DataFrame = field(default_factory=pd.DataFrame)  # exact rows for smooth curves

    @property
    def is_along(self) -> bool:
        """Tell whether x is a number, and not a name."""
        return self.x != "setting"

    @property
    def phrase(self) -> str:
        return self.grid.phrase(self.place) if self.grid else ""

    @property
    def with_curves(self) -> pd.DataFrame:
        rows, more, x = self.rows, self.between, self.rows[self.x]
        if more.empty or not self.is_along:
            return rows
        is_inside = more[self.x].between(x.min(), x.max())
        more = more[is_inside & more["estimator"].isin(rows["estimator"])]
        return pd.concat([rows, more.assign(reliable=True)], ignore_index=True)

    def measure(
        self, column: str, relative: bool = False, series: str = "estimator"
    ) -> pd.DataFrame:
        rows = self.with_curves if f"exact_{column}" in self.between else self.rows
        return measured(rows, column, rows[series], rows[self.x], relative)

    def panel(self, ylabel: str, data: pd.DataFrame, **options: Any) -> Panel:
        usual = {"kind": "lines" if self.is_along else "dots", "pairs": self.rows["pair"].unique()}
        if self.is_along and self.x != "true_kl" and not is_geometric(self.rows[self.x]):
            usual["xscale"] = "linear"
        return Panel(self.title, data, self.xlabel, ylabel, **(usual | options))

    def plot(
        self, column: str, relative: bool = False, series: str = "estimator", **options: Any
    ) -> Panel:
        """Return the panel of a column, with its usual label and scale."""
        measure = measure_of(column)
        usual = {"yscale": measure.scale, "is_share": measure.is_share}
        label = options.pop("label", measure.words(relative))
        data, notes = self.measure(column, relative, series), []
        drawn = set(data["series"])
        if relative and usable_kl(self.rows).isna().any():
            notes.append("Nothing is drawn where the KL is 0, infinite or unknown.")
        elif missing := [name for name in self.rows[series].unique() if name not in drawn]:
            notes.append(f"There is no such value for {listed(missing)}.")
        return self.panel(label, data, notes=notes, **(usual | options))

    def within(self, side_table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of another table that belong to this facet."""
        return at(side_table, self.grid.pair if self.grid else None, self.place)


@dataclass(frozen=True)
class Results:
    """A table with more columns: each row's `point`, `key`, `setting`, `phrase` and `label`.

    `estimator` holds titles, such as "capped (cap = 4)", and `label` the name that they share.
    """

    table: pd.DataFrame
    grids: Sequence[Grid]
    varied: Mapping[str, str]  # the columns of estimators' parameters, and those parameters' names
    seed: int
    _: KW_ONLY
    stored: Sequence[str] = ()  # the columns that the table came with
    baseline: str | None = None
    added: Sequence[str] = ()  # the labels of estimators that the config does not list
    side_tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    left_out: Sequence[str] = ()  # a sentence for each added estimator that could not serve
    is_changed: bool = False  # a bundled study got other estimators than its prose speaks of
    is_subset: bool = False

    @classmethod
    def of(
        cls, table: pd.DataFrame, grids: Sequence[Grid], varied: Mapping[str, str], seed: int
    ) -> "Results":
        stored, by_pair = list(table), {grid.pair: grid for grid in grids}
        varied = {column: name for column, name in varied.items() if column in table}
        table = _titled(table, varied)
        if grids:
            keys = ["pair", *dict.fromkeys(axis.column for grid in grids for axis in grid.axes)]
            rows = table[keys].to_dict("records")
            table = table.assign(
                setting=[by_pair[row["pair"]].title(row, in_words=True) for row in rows],
                phrase=[by_pair[row["pair"]].phrase(row) for row in rows],
                key=[by_pair[row["pair"]].key(row) for row in rows],
                point=table.groupby(keys, sort=False, dropna=False).ngroup(),
            )
        return cls(table, grids, varied, seed, stored=stored)

    def with_side_tables(self, tables: Mapping[str, pd.DataFrame]) -> "Results":
        curves = {CURVES: _titled(tables[CURVES], self.varied)} if CURVES in tables else {}
        return replace(self, side_tables={**tables, **curves})

    def grid_of(self, pair: str) -> Grid:
        return next(grid for grid in self.grids if grid.pair == pair)

    def side(self, stem: str) -> pd.DataFrame:
        return self.side_tables.get(stem, pd.DataFrame())

    def only(self, is_kept: Any) -> "Results":
        return replace(self, table=self.table[is_kept])

    def part(self, is_kept: pd.Series) -> "Results":
        """Keep some rows, and remember that a caption must say so."""
        return replace(self.only(is_kept), is_subset=self.is_subset or not is_kept.all())

    @property
    def largest(self) -> "Results":
        """Keep the largest batch size, which says most about single draws."""
        return self.only(self.table["samples"] == self.table["samples"].max())

    @property
    def printed(self) -> pd.DataFrame:
        """Return the table without the columns that only figures need, or that titles repeat."""
        hidden = {*self.varied, "rmse_over_best", "rmse_over_best_se"}
        return self.table[[c for c in self.stored if c in self.table and c not in hidden]]

    @property
    def unswept(self) -> pd.DataFrame:
        return self.table[self.table["pair"].isin([g.pair for g in self.grids if not g.axes])]

    def sweeps(self) -> Iterator[Facet]:
        """Yield each pair along its first parameter, with a facet for each value of the others.

        Then yield the pairs without a sweep together.
        """
        for grid in (grid for grid in self.grids if grid.axes):
            first, mine = grid.axes[0], at(self.table, grid.pair, {})
            for place in grid.places(skip=1) if len(mine) else ():
                if len(rows := at(mine, grid.pair, place)):
                    x, xlabel = first.column, first.title
                    if not first.is_ordered:
                        x = "setting"
                    elif first.is_by_kl and _is_one_way(rows.sort_values(x)["true_kl"]):
                        x, xlabel = "true_kl", KL_LABEL
                    size = {"samples": rows["samples"].max()} if "samples" in rows else {}
                    between = at(self.side(CURVES), grid.pair, place | size)
                    yield Facet(grid.title(place), rows, x, xlabel, grid, place, between)
        if len(rows := self.unswept):
            title = "pairs without a sweep" * (len(rows) < len(self.table))
            yield Facet(title, rows, "setting", "pair", None)

    def points(self, x: str = "samples", xlabel: str = BATCH_LABEL) -> Iterator[Facet]:
        """Yield a facet for each setting of each pair."""
        for _, rows in self.table.groupby("point"):
            grid = self.grid_of(rows["pair"].iloc[0])
            place = {axis.column: rows[axis.column].iloc[0] for axis in grid.axes}
            is_told_by_kl = len(grid.axes) == 1 and grid.axes[0].is_by_kl
            title = f"{grid.title({} if is_told_by_kl else place)}, {kl_words(rows)}"
            between = at(self.side(CURVES), grid.pair, place) if x == "samples" else rows[:0]
            yield Facet(title, rows, x, xlabel, grid, place, between)

    def some_sweeps(self, most: int = MOST_PANELS) -> "Results":
        """Keep as many sweeps as a figure has room for."""
        by_pair: dict[str, list[Facet]] = {}
        for facet in self.sweeps():
            by_pair.setdefault(facet.grid.pair if facet.grid else "", []).append(facet)
        kept = [row for one in shared_out(list(by_pair.values()), most) for row in one.rows.index]
        return self.part(self.table.index.to_series().isin(kept))

    def some_points(self, most: int = MOST_PANELS) -> "Results":
        """Keep a few settings of each pair."""
        by_pair = self.table.groupby("pair", sort=False)["point"].unique()
        kept = shared_out([spread_over(list(points), _EXAMPLES) for points in by_pair], most)
        return self.part(self.table["point"].isin(kept))

    @property
    def sample(self) -> str:
        if "replicates" not in self.table or self.table.empty:
            return ""
        sizes, replicates = self.table["samples"], self.table["replicates"].iloc[0]
        draws = " to ".join(dict.fromkeys(f"{n:,}" for n in (sizes.min(), sizes.max())))
        size = f"{replicates:,} batches of " * bool(replicates > 1) + f"{draws} draws"
        return f"Each setting has {size}; seed {self.seed}."

    def chart(
        self, name: str, what: str, panels: Sequence[Panel], *notes: str, **options: Any
    ) -> Chart:
        options = {"sample": self.sample, "notes": [*notes, *[SUBSET] * self.is_subset]} | options
        return Chart(name, what, panels, **options)


def _titled(table: pd.DataFrame, varied: Mapping[str, str]) -> pd.DataFrame:
    if "estimator" not in table:
        return table
    return with_means(table).assign(
        label=table["estimator"], estimator=titles(table, "estimator", varied)
    )


def titles(rows: pd.DataFrame, names: str, varied: Mapping[str, str]) -> list[str]:
    """Return a column of estimators' names, each with the values of its parameters."""
    varied = {column: key for column, key in varied.items() if column in rows}
    return [
        titled(row[names], {key: row[c] for c, key in varied.items() if not np.isnan(row[c])})
        for row in rows[[names, *varied]].to_dict("records")
    ]


def kl_words(rows: pd.DataFrame) -> str:
    kl = rows["true_kl"].iloc[0]
    return "KL unknown" if np.isnan(kl) else f"KL {number(kl, 2)}"


def highest(rows: pd.DataFrame, values: pd.Series) -> Any:
    """Return the row with the highest value, which it holds as "highest"; or None."""
    values = values.dropna()
    return {**rows.loc[values.idxmax()], "highest": values.max()} if len(values) else None


def beside(rows: pd.DataFrame, estimator: str, column: str) -> pd.Series:
    """Return, for each row, an estimator's value at the same point and batch size."""
    keys = [rows["point"], rows["samples"]]
    return rows[column].where(rows["estimator"] == estimator).groupby(keys).transform("max")


def overlaid(panels: Sequence[Panel], title: str = "") -> Panel:
    """Join panels that have one series each, which then go by their panels' titles."""
    data = pd.concat([panel.data.assign(series=panel.title) for panel in panels], ignore_index=True)
    pairs = [pair for panel in panels for pair in panel.pairs]
    return replace(panels[0], title=title, data=data, pairs=pairs)


def _is_one_way(kl: pd.Series) -> bool:
    """Tell whether the KL can stand in for a parameter: no KL may come up on two branches."""
    return bool(
        np.isfinite(kl).all() and (kl.is_monotonic_increasing or kl.is_monotonic_decreasing)
    )
