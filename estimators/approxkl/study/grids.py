"""A pair's swept parameters, and the words for a place among them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import product
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from approxkl.tables.numbers import number

Item = TypeVar("Item")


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
        return ", ".join(filter(None, [self.label, self.symbol]))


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

    def title(self, place: Mapping[str, Any], *, in_words: bool = False) -> str:
        """Name the pair at a place: by symbols, where a caption defines them, or in words."""
        values = [
            f"{axis.label if in_words else axis.symbol or axis.label} = {plain(place[axis.column])}"
            for axis in self.axes
            if axis.column in place
        ]
        is_told = bool(values) and values[0].startswith(f"{self.pair} = ")
        return ", ".join([self.pair, *values][is_told:])

    def key(self, place: Mapping[str, Any]) -> str:
        """Name the pair at a place by the config's values alone, which no rewording changes."""
        return " ".join(
            [self.pair, *(plain(place[a.column]) for a in self.axes if a.column in place)]
        )

    def phrase(self, place: Mapping[str, Any]) -> str:
        """Name the pair at a place as a sentence would."""
        values = [f"{a.label} at {plain(place[a.column])}" for a in self.axes if a.column in place]
        return f"“{self.pair}”" + (f" with {' and '.join(values)}" if values else "")


def plain(value: float) -> str:
    """Write a setting: a count whole, and anything else to the digits that tell it from 1."""
    if value == round(value):
        return number(value, 6).text
    return number(value, 3 + int(np.clip(-np.log10(abs(abs(value) - 1)), 0, 6))).text


def is_geometric(values: Sequence[float]) -> bool:
    """Tell whether values, such as 2, 4, 8, 16, are more evenly spaced on a log scale."""
    ordered = np.unique(values)
    if ordered.size < 2 or ordered[0] <= 0 or not np.isfinite(ordered).all():
        return False
    steps, ratios = (np.diff(v) for v in (ordered, np.log(ordered)))
    return bool(ratios.std() / ratios.mean() <= steps.std() / steps.mean())


def at(table: pd.DataFrame, pair: str | None, place: Mapping[str, float]) -> pd.DataFrame:
    if table.empty:
        return table
    is_here = table["pair"] == pair
    for column, value in place.items():
        is_here &= table.get(column, np.nan) == value
    return table[is_here]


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
