"""Choosing scales and limits, which panels with the same label share, and writing the ticks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib import rcParams, ticker
from matplotlib.axis import Axis, XAxis

from approxkl._arrays import Floats
from approxkl.plot.charts import Panel, Scale
from approxkl.plot.style import Style, inches, line_height
from approxkl.tables.numbers import typeset

_LOG_FROM = {"log": 0.5, "auto": 1.25}  # the decades that values must span
_RUN_OFF = 100  # an exact line may leave the panel this far beyond the measured points
_MARGIN = 0.06
_DECIMALS = 1e-4, 1e5  # an axis with a tick beyond these has powers of ten throughout


def settled(panels: Sequence[Panel]) -> list[Panel]:
    """Return the panels with a linear or a log scale on each axis, and with limits."""
    result = []
    for panel in panels:
        if not panel.has_cells:
            peers = [p for p in panels if (p.ylabel, p.has_cells) == (panel.ylabel, False)]
            scale, limits = _of_values(panel, [panel] if panel.has_own_scale else peers)
            panel = replace(panel, yscale=scale, ylim=panel.ylim or limits)
        if panel.kind in ("lines", "points"):
            peers = [p for p in panels if (p.xlabel, p.kind) == (panel.xlabel, panel.kind)]
            x = _finite(*(p.data["x"] for p in peers))
            scale = _scale(panel.xscale, x)
            panel = replace(panel, xscale=scale, xlim=panel.xlim or _padded(x, scale))
        result.append(panel)
    return result


def _of_values(panel: Panel, peers: list[Panel]) -> tuple[Scale, tuple[float, float]]:
    data = pd.concat([one.data for one in peers])
    levels = [level for one in peers for level in one.levels.values()]
    values, seen = _finite(data["exact"], data["measured"], levels), _finite(data["measured"])
    scale = _scale(panel.yscale, values)
    if scale == "log":
        if (seen := seen[seen > 0]).size:
            values = values[values > 0].clip(seen.min() / _RUN_OFF, seen.max() * _RUN_OFF)
        return scale, _padded(_finite(values, levels), scale)
    ends = [data["measured"] + sign * data["error"] for sign in (-1, 1)]
    ends += [data[end] for end in ("low", "high") if end in data]
    zero = [0.0] * (panel.is_share or panel.kind == "bars")
    values = _finite(values, *ends, zero)
    low, high = _padded(values.clip(0, 1) if panel.is_share else values, scale)
    if panel.kind == "bars":  # they start at 0, and their figures need room
        room = (0.3 if panel.is_share else 0.7) * (high - low) * ("text" in data)
        return scale, (low if values.min() < 0 else 0, high + room)
    return scale, (low, high)


def _finite(*columns: object) -> Floats:
    values = np.concatenate([np.asarray(column, float) for column in columns])
    return np.asarray(values[np.isfinite(values)])


def _scale(wanted: Scale, values: Floats) -> Scale:
    positive = values[values > 0]
    if wanted == "linear" or not positive.size or (wanted == "auto" and (values <= 0).any()):
        return "linear"
    return "log" if np.ptp(np.log10(positive)) > _LOG_FROM[wanted] else "linear"


def _padded(values: Floats, scale: Scale) -> tuple[float, float]:
    at = np.log10(values[values > 0]) if scale == "log" else values.clip(-1e300, 1e300)
    low, high = (float(at.min()), float(at.max())) if at.size else (0.0, 1.0)
    is_flat = high - low <= 1e-6 * abs(high)  # or rounding would fill the panel
    margin = (0.1 * abs(high) or 0.1) if is_flat else _MARGIN * (high - low)
    if scale == "log":
        return 10 ** max(low - margin, -307), 10 ** min(high + margin, 307)
    return low - margin, high + margin


def set_ticks(axis: Axis, length: float, style: Style, *, is_share: bool = False) -> None:
    """Write an axis's ticks in one way throughout: as decimals, percentages or powers of ten."""
    low, high = sorted(axis.get_view_interval())
    spacing = line_height() * (3.1 if isinstance(axis, XAxis) else 1.7)
    for most in range(int(np.clip(length / spacing + 1, 3, 7)), 1, -1):
        if axis.get_scale() == "log":
            ticks = _log_ticks(low, high, most)
        else:
            nice = ticker.MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high)
            ticks = [t for t in nice if low <= t <= (min(high, 1.001) if is_share else high)]
        texts = _written(ticks, is_share)
        widest = max(map(inches, texts), default=0) if isinstance(axis, XAxis) else 0
        if (widest + 0.04) * (len(ticks) - 0.5) < length:
            break
    axis.set_major_locator(ticker.FixedLocator(ticks))
    lettered = list(map(style.letter, texts)) if rcParams["text.usetex"] else texts
    axis.set_major_formatter(ticker.FixedFormatter(lettered))
    axis.set_minor_locator(ticker.NullLocator())


def _written(ticks: list[float], is_share: bool) -> list[str]:
    shown = [float(f"{100 * tick if is_share else tick:.10g}") for tick in ticks]
    is_decimal = all(_DECIMALS[0] <= abs(tick) <= _DECIMALS[1] for tick in shown if tick)
    texts = [
        (f"{tick:,.12f}".rstrip("0").rstrip(".") if is_decimal else _as_power(tick))
        if tick
        else "0"
        for tick in shown
    ]
    return [typeset(text) + "%" * is_share for text in texts]


def _log_ticks(low: float, high: float, most: int) -> list[float]:
    first, last = int(np.floor(np.log10(low))), int(np.ceil(np.log10(high)))
    for factors in ((1, 2, 5), (1, 3), (1,)):
        ticks = [factor * 10.0**power for power in range(first, last + 1) for factor in factors]
        ticks = [tick for tick in ticks if low <= tick <= high]
        is_decimal = _DECIMALS[0] < 2 * low and high < 2 * _DECIMALS[1]
        if len(ticks) <= most and (is_decimal or last - first < 4):
            return ticks
    step = -(-len(ticks) // most)
    return [tick for tick in ticks if round(np.log10(tick)) % step == 0]


def _as_power(value: float) -> str:
    mantissa, exponent = f"{value:.6e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"
