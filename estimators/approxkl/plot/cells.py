"""Panels of cells: shaded ones that carry their figures, and maps of who wins where."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.cm import ScalarMappable
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from approxkl.plot.charts import Look, Panel
from approxkl.plot.marks import pale
from approxkl.plot.style import Style, inches, line_height
from approxkl.tables.numbers import number

_TIE = "0.95"
_PADDING = 0.09  # inches, round a cell's text


def least_width(panel: Panel, style: Style) -> float:
    """Return the inches that a table's cells need. Cells along a number can do without text."""
    if panel.kind != "heat" or _is_numeric(panel.data["x"]):
        return 0.0
    return _cell_width(panel, style) * int(panel.data["x"].nunique())


def _cell_width(panel: Panel, style: Style) -> float:
    return _PADDING + max(inches(style.letter(text)) for text in panel.data["text"].unique())


def draw_heat(panel: Panel, ax: Axes, style: Style, size: tuple[float, float]) -> ScalarMappable:
    data, (_, low, high) = panel.data, panel.shade
    column, row = _placed(panel, ax, style, size)
    shades = np.full((row.max() + 1, column.max() + 1), np.nan)
    shades[row, column] = data["shade"].clip(low, high)
    edges = [np.arange(count + 1) - 0.5 for count in shades.shape[::-1]]
    warm = colors.ListedColormap(colormaps["YlOrBr"](np.linspace(0, 0.9, 128)))
    mesh = ax.pcolormesh(
        *edges,
        shades,
        norm=colors.LogNorm(low, high),
        cmap=warm.with_extremes(bad="0.85"),
        edgecolors="white",
        linewidth=0.5,
    )
    has_room = bool(panel.names) or size[0] >= _cell_width(panel, style) * shades.shape[1]
    for x, y, text, is_marked in zip(column, row, data["text"], data["is_marked"], strict=True):
        if is_marked:
            box = Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, lw=0.7, zorder=3, clip_on=False)
            ax.add_patch(box)
        if has_room or text == "∞":
            ink = "white" if shades[y, x] > low * (high / low) ** 0.72 else "black"
            font: Any = {"color": ink, "weight": "bold" if is_marked else "normal"}
            written = ax.text(x, y, style.letter(text), ha="center", va="center_baseline", **font)
            written.set_in_layout(False)
    return mesh


def outline_key(panel: Panel) -> dict[str, Any]:
    """Explain the outline, in a panel whose cells do not say in words what it means."""
    is_needed = panel.shade[0] and panel.data["is_marked"].any()
    key = Patch(fill=False, linewidth=0.7)
    return {"the lowest, or a tie": key} if is_needed else {}


def draw_map(
    panel: Panel, ax: Axes, looks: Mapping[str, Look], style: Style, size: tuple[float, float]
) -> dict[str, Any]:
    """Give each cell the marks of its series, on its one series's colour or on grey."""
    column, row = _placed(panel, ax, style, size)
    data = panel.data.assign(x=column, y=row)
    cell = data.groupby(["x", "y"])["series"]
    data = data.assign(count=cell.transform("size"), at=cell.cumcount())
    once = data[data["at"] == 0]
    fills = [
        pale(looks[name].colour, 0.3) if count == 1 else _TIE
        for name, count in zip(once["series"], once["count"], strict=True)
    ]
    ax.bar(once["x"], 1, 1, once["y"] - 0.5, color=fills, edgecolor="white", linewidth=0.6)
    legend: dict[str, Any] = {}
    for name, rows in data.groupby("series", sort=False):
        x = rows["x"] + 0.75 * ((rows["at"] + 0.5) / rows["count"] - 0.5)
        mark: Any = {"ls": "", "marker": looks[name].marker or "o", "color": looks[name].colour}
        ax.plot(x, rows["y"], **mark)
        legend[name] = Line2D([], [], **mark)
    ax.set(xlim=(-0.5, column.max() + 0.5), ylim=(-0.5, row.max() + 0.5))
    return legend | ({"a tie": Patch(color=_TIE)} if data["count"].max() > 1 else {})


def _placed(
    panel: Panel, ax: Axes, style: Style, size: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Give each value a cell of the same size: numbers in order, and names as they come."""
    ax.grid(False)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    column, columns = pd.factorize(panel.data["x"], sort=_is_numeric(panel.data["x"]))
    row, rows = pd.factorize(panel.data["y"], sort=not panel.names)
    if not panel.names:
        _number_ticks(ax.yaxis, rows, size[1], style)
    else:
        ax.set_ylim(len(rows) - 0.5, -0.5)
    if _is_numeric(panel.data["x"]):
        _number_ticks(ax.xaxis, columns, size[0], style)
    else:
        room = size[0] / len(columns)
        names = [style.letter(name, room - 0.04) for name in columns]
        names = [name.replace("-", "-\n", 1) if inches(name) > room else name for name in names]
        ax.set_xticks(range(len(names)), names)
        if max(map(inches, names)) > room:
            names = [style.letter(name) for name in columns]
            ax.set_xticks(range(len(names)), names, rotation=30, ha="right", rotation_mode="anchor")
        elif panel.names:  # a table's headings go on top
            ax.xaxis.tick_top()
    return np.asarray(column), np.asarray(row)


def _number_ticks(axis: Axis, values: pd.Index, length: float, style: Style) -> None:
    texts = [style.letter(number(v, 6 if v == round(v) else 2).text) for v in values]
    room = 0.08 + max(map(inches, texts)) if isinstance(axis, XAxis) else line_height()
    step = int(np.ceil(room * len(texts) / length))
    axis.set_ticks(np.arange(len(texts))[::step], texts[::step])


def _is_numeric(values: pd.Series) -> bool:
    return values.dtype.kind in "iuf"
