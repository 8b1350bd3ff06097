"""One panel's ink: exact values are lines, and measured ones are points with error bars."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from approxkl.plot.charts import Look, Panel
from approxkl.plot.style import Style

OFF_SCALE, HOLLOW = "off the scale", "its error cannot be trusted"
_HATCHES = ("", "/////", ".....", "xxxxx")
_SIZES = dict.fromkeys("^v<>PX", 1.2) | {"*": 1.5, "D": 0.85, "s": 0.9}  # to look alike
_ROW = 0.8  # the share of a row that its bars or dots take


def pale(colour: str, ink: float = 0.35) -> tuple[float, float, float]:
    red, green, blue = (1 - ink * (1 - part) for part in to_rgb(colour))
    return red, green, blue


def visible(panel: Panel) -> pd.DataFrame:
    """Return a settled panel's data, with NaN for what its scales cannot show."""
    data = panel.data.assign(**panel.data.select_dtypes(float).mask(np.isinf))
    is_infinite = np.isinf(panel.data["exact"].astype(float)).groupby(data["series"].to_numpy())
    if (is_alone := is_infinite.transform("all").to_numpy()).any():  # no line can be right for it
        data["alone"] = np.where(is_alone, 1.0, data.get("alone", np.nan))
    is_placed = data["x"] > 0 if panel.xscale == "log" else data["x"].notna()
    least = 0 if panel.yscale == "log" else -np.inf
    return data.assign(
        **{
            name: data[name].where(is_placed & (data[name] > least))
            for name in ("exact", "measured")
        }
    )


def is_joined(panel: Panel, series: pd.DataFrame, column: str) -> bool:
    is_alone = "alone" in series and series["alone"].notna().any()
    return bool(panel.kind == "lines" and not is_alone and series[column].count() > 1)


def draw(panel: Panel, ax: Axes, looks: Mapping[str, Look], style: Style) -> dict[str, Any]:
    """Draw a settled panel, and return its legend's entries."""
    data, legend = visible(panel), dict[str, Any]()
    if panel.is_sideways:
        ax.set(xscale=panel.yscale, xlim=panel.ylim, ylim=(len(panel.names) - 0.5, -0.5))
        ax.grid(False, axis="y")
        # The series of one name stand side by side within its row.
        within = data.groupby("x")["series"]
        offset = (within.cumcount() + 0.5) / within.transform("size") - 0.5
        data = data.assign(x=data["x"].astype(str).map(panel.names.index) + _ROW * offset)
    else:
        ax.set(yscale=panel.yscale, ylim=panel.ylim)
        ax.set(**({"xscale": panel.xscale, "xlim": panel.xlim} if panel.xlim else {}))
    groups = data.groupby("series", sort=False)
    for index, (name, rows) in enumerate(groups):
        if rows[["exact", "measured"]].isna().all(axis=None):
            continue
        if panel.kind == "bars":
            height = _ROW / panel.data["x"].value_counts().max()
            legend[name] = _bars(ax, rows, looks[name], height, _HATCHES[index % 4], style)
        elif panel.kind == "steps":
            legend[name] = _steps(ax, rows, looks[name])
        else:
            # Earlier series have larger points, so that one lying on another hides none.
            size = rcParams["lines.markersize"] * (1.15 - 0.3 * index / max(2, groups.ngroups - 1))
            legend[name] = _series(ax, panel, rows, looks[name], size)
            _annotate(ax, rows, style)
    if not legend:
        ax.text(0.5, 0.5, "nothing to show", transform=ax.transAxes, ha="center", color="0.4")
    if panel.kind != "bars" and not data["reliable"][data["measured"].notna()].all():
        hollow: Any = {"ls": "", "marker": "o", "mfc": "white", "mew": 0.7, "color": "0.3"}
        legend[HOLLOW] = Line2D([], [], **hollow)
    return legend | _guides(panel, ax) | _off_scale(panel, ax, data, looks)


def _stroke(look: Look) -> dict[str, Any]:
    return {
        "color": look.colour,
        "linestyle": (0, look.dashes) if look.dashes else "-",
        "linewidth": rcParams["lines.linewidth"] * look.weight,
        "solid_capstyle": "butt",
        "zorder": 2.4 - look.weight / 10,
    }


def handle_for(look: Look) -> Line2D:
    return Line2D([], [], marker=look.marker, **_stroke(look))


def _series(ax: Axes, panel: Panel, rows: pd.DataFrame, look: Look, size: float) -> Line2D:
    has_exact, has_points = (rows[name].notna().any() for name in ("exact", "measured"))
    marker, is_line = look.marker or "o", is_joined(panel, rows, "exact")
    joins_points = is_joined(panel, rows, "measured")
    size *= _SIZES.get(marker, 1)
    if panel.ylim and not panel.is_sideways:  # a point beyond them gets only an arrow
        rows = rows.assign(measured=rows["measured"].where(rows["measured"].between(*panel.ylim)))
    if panel.kind == "lines":
        rows = rows.sort_values("order" if "order" in rows else "x", kind="stable")
    if is_line:
        ax.plot(rows["x"], rows["exact"], **_stroke(look))
    elif has_exact:
        x, y = (rows["exact"], rows["x"]) if panel.is_sideways else (rows["x"], rows["exact"])
        ink: Any = (
            {"color": pale(look.colour)} if has_points else {"color": look.colour, "zorder": 4}
        )
        ax.plot(x, y, ls="", marker=marker, markersize=(2 if has_points else 1.5) * size, **ink)
    elif joins_points:  # only a guide for the eye
        ax.plot(rows["x"], rows["measured"], color=pale(look.colour, 0.6), linewidth=0.6)
    for is_reliable, part in rows.dropna(subset="measured").groupby("reliable"):
        x, y = part["x"], part["measured"]
        x_error, y_error = (
            part[e].fillna(0) if e in part and part[e].notna().any() else None
            for e in ("x_error", "error")
        )
        if "low" in part:
            y_error = np.nan_to_num([y - part["low"], part["high"] - y]).clip(0)
        if panel.is_sideways:
            x, y, x_error, y_error = y, x, y_error, x_error
        ax.errorbar(
            x,
            y,
            xerr=x_error,
            yerr=y_error,
            fmt=marker,
            color=look.colour,
            markersize=size,
            markerfacecolor=look.colour if is_reliable else "white",
            markeredgewidth=0.7,
            elinewidth=0.7,
            zorder=3,
        )
    stroke: dict[str, Any] = _stroke(look) | ({} if is_line else {"linestyle": ""})
    return Line2D([], [], marker=marker if has_points or not is_line else "", **stroke)


def _annotate(ax: Axes, rows: pd.DataFrame, style: Style) -> None:
    """Write beside a point, on the side of the panel that has more room."""
    for row in rows.dropna(subset="text").itertuples() if "text" in rows else ():
        at = row.x, row.exact if np.isnan(row.measured) else row.measured
        right, top = (ax.transData + ax.transAxes.inverted()).transform(at) > 0.5
        ax.annotate(
            style.letter(row.text),
            at,
            (-4 if right else 4, 0) if top else (0, 6),
            textcoords="offset points",
            ha=("right" if right else "left") if top else "center",
            va="center" if top else "bottom",
            color="0.25",
        ).set_in_layout(False)


def _bars(
    ax: Axes, rows: pd.DataFrame, look: Look, height: float, hatch: str, style: Style
) -> Patch:
    lengths, errors = rows["exact"].fillna(rows["measured"]), rows["error"].fillna(0)
    fill: Any = {"facecolor": pale(look.colour, 0.55), "edgecolor": look.colour, "hatch": hatch}
    ax.barh(rows["x"], lengths, 0.9 * height, linewidth=0.6, **fill)
    if errors.any():
        ax.errorbar(lengths, rows["x"], xerr=errors, fmt="none", color="0.1", elinewidth=0.7)
    for y, end, text in zip(rows["x"], lengths + errors, rows.get("text", ()), strict=False):
        ax.annotate(
            style.letter(text),
            (max(end, 0), y),
            (3, 0),
            textcoords="offset points",
            va="center_baseline",
        ).set_in_layout(False)
    return Patch(linewidth=0.6, **fill)


def _steps(ax: Axes, rows: pd.DataFrame, look: Look) -> Line2D:
    heights = rows["measured"].fillna(ax.get_ylim()[0] / 10)  # an empty bin runs off a log scale
    ax.step(rows["x"], heights, where="mid", **_stroke(look))
    return Line2D([], [], **_stroke(look))


def _guides(panel: Panel, ax: Axes) -> dict[str, Any]:
    legend: dict[str, Any] = {}
    for name, level in panel.levels.items():
        line = ax.axvline if panel.is_sideways else ax.axhline
        legend[name] = line(level, color="0.6", linewidth=0.8, zorder=1.6)
    for (name, places), dashes in zip(panel.marks.items(), (":", "--", "-."), strict=False):
        for place in places:
            legend[name] = ax.axvline(place, color="0.2", linestyle=dashes, linewidth=0.8)
    for name, spans in panel.spans.items():
        for span in spans:
            legend[name] = ax.axvspan(*span, color="0.87", linewidth=0, zorder=0)
    return legend


def _off_scale(
    panel: Panel, ax: Axes, data: pd.DataFrame, looks: Mapping[str, Look]
) -> dict[str, Any]:
    """Put an arrow at the edge for each point beyond it, so that none goes missing."""
    legend: dict[str, Any] = {}
    for edge, side in zip(panel.ylim or (), (-1, 1), strict=False):
        beyond = data[side * (data["measured"] - edge) > 0] if not panel.is_sideways else data[:0]
        arrow: Any = {"marker": "$↑$" if side > 0 else "$↓$", "ls": "", "markeredgewidth": 0.3}
        for turn, (name, rows) in enumerate(beyond.groupby("series", sort=False)):
            at = [0.5 + (0.45 - 0.09 * turn) * side] * len(rows)  # one above another
            along = ax.get_xaxis_transform()
            ax.plot(rows["x"], at, transform=along, color=looks[name].colour, ms=6, **arrow)
            legend[OFF_SCALE] = Line2D([], [], color="0.3", ms=6, **arrow)
    return legend
