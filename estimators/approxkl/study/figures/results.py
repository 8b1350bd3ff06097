"""A study's tables, which are all that a figure may read, and the ways to take a part of them.

`Results` holds the tables. A figure narrows them to what a page has room for (`largest`,
`some_sweeps`, `some_points`), cuts those rows into a `Facet` for each panel (`sweeps`, `points`),
and joins the panels into a chart. A user narrows them with `selected`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from approxkl._core import checks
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
from approxkl.study.grids import (
    Grid,
    Place,
    at,
    is_geometric,
    settings_in,
    shared_out,
    spread_over,
    sweeps_in,
)
from approxkl.tables.numbers import Number, number
from approxkl.tables.sheets import Sheet

CURVES = "table-curves"  # a side table: exact values between the settings that were sampled
SUBSET = "Only some rows are shown."
CELL = ("point", "samples", "aggregate")  # estimators are compared where these agree
_EXAMPLES = 3  # of one pair's settings, in a figure that gives each its own curves
_NAMING = ("penalty", "estimator", "label")  # the columns that an estimator may be chosen by
_CLOSE = 1e-3  # so that a value of a sweep need not be written in full


@dataclass(frozen=True)
class Facet:
    """The rows of one panel, and what is on its x axis."""

    title: str
    rows: pd.DataFrame
    x: str  # a column
    xlabel: str
    grid: Grid | None  # None where each x is a pair's name
    place: Place = field(default_factory=dict)  # the parameters that are held fixed
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)  # its rows of that side table

    @property
    def is_along(self) -> bool:
        """Tell whether x is a number, and not a name."""
        return self.x != "setting"

    @property
    def phrase(self) -> str:
        return self.grid.phrase(self.place) if self.grid else ""

    @property
    def with_curves(self) -> pd.DataFrame:
        """Return the rows, and the exact ones that lie between them."""
        rows, more = self.rows, self.curves
        if more.empty or not self.is_along:
            return rows
        is_inside = more[self.x].between(rows[self.x].min(), rows[self.x].max())
        more = more[is_inside & more["estimator"].isin(rows["estimator"])]
        return pd.concat([rows, more.assign(reliable=True)], ignore_index=True)

    def measure(
        self, column: str, relative: bool = False, series: str = "estimator"
    ) -> pd.DataFrame:
        """Return a panel's data. A table without the column `series` has one, with no name."""
        rows = self.with_curves if f"exact_{column}" in self.curves else self.rows
        return measured(rows, column, rows.get(series, ""), rows[self.x], relative)

    def panel(self, ylabel: str, data: pd.DataFrame, **options: Any) -> Panel:
        """Return a panel of any data, with this facet's title and x axis."""
        usual = {"kind": "lines" if self.is_along else "dots", "pairs": self.rows["pair"].unique()}
        if self.is_along and self.x != "true_kl" and not is_geometric(self.rows[self.x]):
            usual["xscale"] = "linear"
        return Panel(self.title, data, self.xlabel, ylabel, **(usual | options))

    def plot(
        self, column: str, relative: bool = False, series: str = "estimator", **options: Any
    ) -> Panel:
        """Return the panel of a column, with its usual label and scale."""
        measure, data = measure_of(column), self.measure(column, relative, series)
        drawn = set(data["series"])
        missing = [name for name in dict.fromkeys(self.rows.get(series, ())) if name not in drawn]
        usual: dict[str, Any] = {"yscale": measure.scale, "is_share": measure.is_share}
        if relative and usable_kl(self.rows).isna().any():
            usual["notes"] = ["Nothing is drawn where the KL is 0, infinite or unknown."]
        elif missing:
            usual["notes"] = [f"There is no such value for {listed(missing)}."]
        label = options.pop("label", measure.words(relative))
        return self.panel(label, data, **(usual | options))

    def within(self, side_table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of another table that belong to this facet."""
        return at(side_table, self.grid.pair if self.grid else None, self.place)


@dataclass(frozen=True)
class Results:
    """A study's table and side tables. The table has some columns that its file does not.

    - `point` numbers the settings. `setting` names each for a table, `phrase` for a sentence, and
      `key` for a number in numbers.tex.
    - `estimator` holds titles, such as "capped (cap = 4)", and `label` the name that they share.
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
        sides = {stem: _titled(table, self.varied) for stem, table in tables.items()}
        return replace(self, side_tables=sides)

    def with_columns(self, **columns: Any) -> "Results":
        return replace(self, table=self.table.assign(**columns))

    def grid_of(self, pair: str) -> Grid:
        return next(grid for grid in self.grids if grid.pair == pair)

    def side(self, stem: str) -> pd.DataFrame:
        return self.side_tables.get(stem, pd.DataFrame())

    @property
    def printed(self) -> pd.DataFrame:
        """Return the table without the columns that only figures need, or that titles repeat."""
        hidden = {*self.varied, "rmse_over_best", "rmse_over_best_se"}
        return self.table[[c for c in self.stored if c in self.table and c not in hidden]]

    def only(self, is_kept: Any) -> "Results":
        """Keep the rows that a figure is about."""
        return replace(self, table=self.table[is_kept])

    def part(self, is_kept: pd.Series) -> "Results":
        """Keep some of the rows that a figure is about, which its caption will then admit."""
        return replace(self.only(is_kept), is_subset=self.is_subset or not is_kept.all())

    @property
    def largest(self) -> "Results":
        """Keep the largest batch size, which says most about single draws."""
        if "samples" not in self.table:
            return self
        return self.only(self.table["samples"] == self.table["samples"].max())

    @property
    def unswept(self) -> pd.DataFrame:
        return self.table[self.table["pair"].isin([g.pair for g in self.grids if not g.axes])]

    def some_sweeps(self, most: int = MOST_PANELS) -> "Results":
        """Keep as many sweeps as a figure has room for. The pairs without one count as one."""
        by_pair: dict[str | None, list[pd.Index]] = {}
        for sweep in sweeps_in(self.table, self.grids):
            by_pair.setdefault(sweep.grid.pair, []).append(sweep.rows.index)
        if len(self.unswept):
            by_pair[None] = [self.unswept.index]
        kept = [row for rows in shared_out(list(by_pair.values()), most) for row in rows]
        return self.part(self.table.index.to_series().isin(kept))

    def some_points(self, most: int = MOST_PANELS) -> "Results":
        """Keep a few settings of each pair."""
        by_pair = self.table.groupby("pair", sort=False)["point"].unique()
        kept = shared_out([spread_over(list(points), _EXAMPLES) for points in by_pair], most)
        return self.part(self.table["point"].isin(kept))

    def sweeps(self) -> Iterator[Facet]:
        """Yield a facet for each sweep, and then one for all the pairs without a sweep."""
        for sweep in sweeps_in(self.table, self.grids):
            grid, place, rows, x = sweep.grid, sweep.place, sweep.rows, sweep.along
            xlabel = KL_LABEL if x == "true_kl" else grid.axes[0].title
            size = {"samples": rows["samples"].max()} if "samples" in rows else {}
            curves = at(self.side(CURVES), grid.pair, {**place, **size})
            yield Facet(grid.title(place), rows, x, xlabel, grid, place, curves)
        if len(rows := self.unswept):
            title = "pairs without a sweep" if len(rows) < len(self.table) else ""
            yield Facet(title, rows, "setting", "pair", None)

    def points(self, x: str = "samples", xlabel: str = BATCH_LABEL) -> Iterator[Facet]:
        """Yield a facet for each setting of each pair."""
        for setting in settings_in(self.table, self.grids):
            grid, place, rows = setting.grid, setting.place, setting.rows
            title = grid.title(place)
            if "true_kl" in rows:
                is_told_by_kl = len(grid.axes) == 1 and grid.axes[0].is_by_kl
                title = f"{grid.pair if is_told_by_kl else title}, {kl_words(rows)}"
            curves = at(self.side(CURVES), grid.pair, place) if x == "samples" else rows[:0]
            yield Facet(title, rows, x, xlabel, grid, place, curves)

    @property
    def sample(self) -> str:
        """Say how much was drawn, for a caption."""
        if self.table.empty or not {"samples", "replicates"} <= set(self.table):
            return ""
        sizes, replicates = self.table["samples"], self.table["replicates"].iloc[0]
        draws = " to ".join(dict.fromkeys(f"{n:,}" for n in (sizes.min(), sizes.max())))
        batches = f"{replicates:,} batches of " if replicates > 1 else ""
        return f"Each setting has {batches}{draws} draws; seed {self.seed}."

    def chart(
        self, name: str, what: str, panels: Sequence[Panel], *notes: str, **options: Any
    ) -> Chart:
        """Return a chart whose caption says how much was drawn, and if rows were left out."""
        if self.is_subset:
            notes = (*notes, SUBSET)
        return Chart(name, what, panels, **{"sample": self.sample, "notes": notes, **options})


@dataclass(frozen=True)
class Presentation:
    """What a view makes of the tables. Those of several views are joined with +."""

    charts: Sequence[Chart] = ()
    findings: Sequence[str] = ()
    headline: Sequence[Sheet] = ()  # a few rows, for the screen, the index and a paper
    sheets: Sequence[Sheet] = ()  # the whole table
    numbers: Mapping[str, Number] = field(default_factory=dict)
    # The view that made each chart, so that it can be drawn again from some of the rows.
    views: Mapping[str, "View"] = field(default_factory=dict)

    def __add__(self, other: "Presentation") -> "Presentation":
        return Presentation(
            [*self.charts, *other.charts],
            list(dict.fromkeys(filter(None, [*self.findings, *other.findings]))),
            [*self.headline, *other.headline],
            [*self.sheets, *other.sheets],
            {**self.numbers, **other.numbers},
        )


View: TypeAlias = Callable[[Results], Presentation]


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
    """Return, for each row, an estimator's value on the same draws."""
    return rows[column].where(rows["estimator"] == estimator).groupby(cells(rows)).transform("max")


def cells(rows: pd.DataFrame) -> list[pd.Series]:
    """Return the keys by which to group the rows whose estimators had the same draws."""
    return [rows[key] for key in CELL if key in rows]


def can_overlay(panels: Sequence[Panel]) -> bool:
    """Tell whether panels all draw lines along the same x."""
    return all(panel.kind == "lines" and panel.xlabel == panels[0].xlabel for panel in panels)


def overlaid(panels: Sequence[Panel], title: str = "") -> Panel:
    """Join panels that have one series each, which then go by their panels' titles."""
    data = pd.concat([panel.data.assign(series=panel.title) for panel in panels], ignore_index=True)
    pairs = [pair for panel in panels for pair in panel.pairs]
    return replace(panels[0], title=title, data=data, pairs=pairs)


def selected(
    results: Results,
    pairs: Sequence[str] | None,
    estimators: Sequence[str] | None,
    where: Mapping[str, Any] | None,
) -> Results:
    """Return the part that a user chose for a figure, a table or a number."""
    table = results.table
    is_kept = matching(table, where or {})
    if pairs is not None:
        if "pair" not in table:
            raise ValueError("this kind of study has no pairs to choose from")
        is_kept &= matching(table, {"pair": pairs})
    if estimators is not None:
        names = table.filter(_NAMING)
        known = [name for name in pd.unique(names.to_numpy().T.ravel()) if isinstance(name, str)]
        wanted = [
            n if n in known else checks.choice("estimator", n, known) for n in _several(estimators)
        ]
        is_kept &= names.isin(wanted).any(axis=1)
    if not is_kept.any():
        raise ValueError("no row has all that was chosen: choose more")
    sides = dict(results.side_tables)
    for column in table.filter(["pair", "estimator"]):
        dropped = set(table[column]) - set(table[column][is_kept])
        for stem, side in sides.items():
            if column in side:
                sides[stem] = side[~side[column].isin(dropped)]
    return replace(results.part(is_kept), side_tables=sides)


def matching(table: pd.DataFrame, where: Mapping[str, Any]) -> pd.Series:
    """Tell which rows have one of each column's values. A row that lacks the column passes."""
    is_kept = pd.Series(True, table.index)
    for key, given in where.items():
        if key not in table:
            raise ValueError(f"unknown column {key!r}: {checks.suggestion(key, table.columns)}")
        is_found = table[key].isna()
        for value in _several(given):
            is_found |= _has_value(table[key], value)
        is_kept &= is_found
    return is_kept


def _has_value(column: pd.Series, value: Any) -> pd.Series:
    """Tell which rows have a value, or else the nearest number if it is close. Some row must."""
    is_same = column == value
    if column.dtype.kind == "f" and not isinstance(value, str) and not is_same.any():
        gap = (column - value).abs()
        is_same = (gap == gap.min()) & (gap <= _CLOSE * abs(value))
    if is_same.any():
        return is_same
    known = column.dropna().drop_duplicates()
    if column.dtype.kind in "if":
        known = known.sort_values().map("{:.6g}".format)
    hint = checks.suggestion(str(value), list(map(str, known[:30])))
    shown = f"{value:.12g}" if isinstance(value, float) else repr(value)
    raise ValueError(f"no row has {column.name} = {shown}: {hint}")


def _several(given: Any) -> list[Any]:
    return [given] if np.ndim(given) == 0 else list(given)
