"""The settings at which a pair is run, and the rows of a table that belong to them.

A pair may sweep several parameters. Each is an `Axis`, and their product is its `Grid`. A *place*
gives values to some of them, as in `{"p.mean": 1.0}`, and a *setting* is a pair with a value for
every one. A *sweep* is a run of settings along the first axis, with the others held at a place.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise, product
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from approxkl.tables.numbers import number

Item = TypeVar("Item")
Place: TypeAlias = Mapping[str, float]  # values of swept parameters, by column

CURVE_POINTS = 24  # that make a line look smooth


@dataclass(frozen=True)
class Axis:
    """A swept parameter."""

    column: str
    label: str  # in words, such as "p's mean"
    values: Sequence[float]
    _: KW_ONLY
    symbol: str = ""  # such as μ, if the label is ours
    is_by_kl: bool = False  # whether figures put the KL on x in its place
    is_whole: bool = False
    is_ordered: bool = True  # a seed is not, so no line joins its values

    @property
    def title(self) -> str:
        return f"{self.label}, {self.symbol}" if self.symbol else self.label


@dataclass(frozen=True)
class Grid:
    """A pair's name, and the parameters over whose product it is run."""

    pair: str
    axes: Sequence[Axis] = ()
    description: str = ""  # of its distributions

    def places(self, skip: int = 0) -> list[dict[str, float]]:
        """Return each combination of values, by column, without the first `skip` axes."""
        axes = self.axes[skip:]
        columns = [axis.column for axis in axes]
        return [dict(zip(columns, at, strict=True)) for at in product(*(a.values for a in axes))]

    def _values(self, place: Mapping[str, Any]) -> list[tuple[Axis, str]]:
        return [(axis, plain(place[axis.column])) for axis in self.axes if axis.column in place]

    def title(self, place: Mapping[str, Any], *, in_words: bool = False) -> str:
        """Name the pair at a place: by symbols, where a caption defines them, or in words."""
        values = [
            f"{axis.label if in_words else axis.symbol or axis.label} = {value}"
            for axis, value in self._values(place)
        ]
        if values and values[0].startswith(f"{self.pair} = "):  # it is named after its parameter
            return ", ".join(values)
        return ", ".join([self.pair, *values])

    def key(self, place: Mapping[str, Any]) -> str:
        """Name the pair at a place by the config's values alone, which no rewording changes."""
        return " ".join([self.pair, *(value for _, value in self._values(place))])

    def phrase(self, place: Mapping[str, Any]) -> str:
        """Name the pair at a place as a sentence would."""
        values = " and ".join(f"{axis.label} at {value}" for axis, value in self._values(place))
        return f"“{self.pair}” with {values}" if values else f"“{self.pair}”"


@dataclass(frozen=True)
class Section:
    """The rows of a table that belong to one pair at one place: a sweep, or a single setting."""

    grid: Grid
    place: Place
    rows: pd.DataFrame

    @property
    def along(self) -> str:
        """Return the column that says how far along its sweep a row is."""
        axis = self.grid.axes[0]
        if not axis.is_ordered:
            return "setting"
        if axis.is_by_kl and "true_kl" in self.rows:
            # The KL can stand in for a parameter only if no KL comes up on two branches.
            kl = self.rows.sort_values(axis.column)["true_kl"]
            if np.isfinite(kl).all() and (kl.is_monotonic_increasing or kl.is_monotonic_decreasing):
                return "true_kl"
        return axis.column


def sweeps_in(table: pd.DataFrame, grids: Sequence[Grid]) -> Iterator[Section]:
    """Yield each sweep of which a table has rows."""
    for grid in grids:
        if grid.axes and len(mine := at(table, grid.pair, {})):
            for place in grid.places(skip=1):
                if len(rows := at(mine, grid.pair, place)):
                    yield Section(grid, place, rows)


def settings_in(table: pd.DataFrame, grids: Sequence[Grid]) -> Iterator[Section]:
    """Yield each setting of a table, whose column `point` numbers them."""
    by_pair = {grid.pair: grid for grid in grids}
    for _, rows in table.groupby("point"):
        grid = by_pair[rows["pair"].iloc[0]]
        yield Section(grid, {axis.column: rows[axis.column].iloc[0] for axis in grid.axes}, rows)


def at(table: pd.DataFrame, pair: str | None, place: Place) -> pd.DataFrame:
    """Return the rows of a pair at a place."""
    if table.empty:
        return table
    is_here = table["pair"] == pair
    for column, value in place.items():
        is_here &= table.get(column, np.nan) == value
    return table[is_here]


def plain(value: float) -> str:
    """Write a parameter: a count whole, and anything else to the digits that tell it from 1."""
    if value == round(value):
        return number(value, 6).text
    return number(value, 3 + int(np.clip(-np.log10(abs(abs(value) - 1)), 0, 6))).text


def is_geometric(values: Sequence[float]) -> bool:
    """Tell whether values, such as 2, 4, 8, 16, are more evenly spaced on a log scale."""
    ordered = np.unique(values)
    if ordered.size < 2 or ordered[0] <= 0 or not np.isfinite(ordered).all():
        return False
    steps, ratios = np.diff(ordered), np.diff(np.log(ordered))
    return bool(ratios.std() / ratios.mean() <= steps.std() / steps.mean())


def between(
    values: Sequence[float], is_whole: bool = False, points: int = CURVE_POINTS
) -> list[float]:
    """Return more values among these: evenly in each gap, or in its logarithm if it is wide."""
    ordered, more = sorted(values), []
    scaled = np.log(ordered) if is_geometric(ordered) else np.array(ordered, float)
    for (low, high), gap in zip(pairwise(ordered), np.diff(scaled), strict=True):
        count = math.ceil(points * max(1 / (scaled.size - 1), gap / np.ptp(scaled)) - 1e-6) + 1
        space = np.geomspace if 0 < 1.2 * low < high else np.linspace
        more += [round(v) if is_whole else float(f"{v:.9g}") for v in space(low, high, count)[1:-1]]
    return [value for value in dict.fromkeys(more) if value not in ordered]


def spread_over(items: Sequence[Item], most: int) -> list[Item]:
    """Return up to `most` items, evenly from the first to the last; or the middle one."""
    if most == 1:
        return list(items[len(items) // 2 :][:1])
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[place] for place in places]


def shared_out(groups: Sequence[Sequence[Item]], most: int) -> list[Item]:
    """Return up to `most` items, as equally from each group as can be."""
    turns = sorted((turn, index) for index, one in enumerate(groups) for turn in range(len(one)))
    taken = [index for _, index in turns[:most]]
    return [item for i, one in enumerate(groups) for item in spread_over(one, taken.count(i))]
