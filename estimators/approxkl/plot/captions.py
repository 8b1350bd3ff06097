"""A chart's caption. Its key is read off the data, so it describes only what is drawn."""

from collections.abc import Iterator

import pandas as pd

from approxkl.plot.charts import Chart, Panel
from approxkl.plot.marks import is_joined, visible
from approxkl.plot.scales import settled


def caption_of(chart: Chart) -> str:
    panels = settled(chart.panels)
    data = pd.concat([panel.data if panel.has_cells else visible(panel) for panel in panels])
    is_measured = data["measured"].notna().any()
    key = _key([panel for panel in panels if panel.kind in ("lines", "points", "dots")])
    method = (
        [*key, chart.sample] if is_measured else ["All values are exact."] * _has(data, "exact")
    )
    notes = [*(note for panel in panels for note in panel.notes), *chart.notes]
    parts = [chart.point, chart.what, chart.distributions, *notes, *method]
    return " ".join(dict.fromkeys(filter(None, [*parts, *_scales(panels)])))


def _has(data: pd.DataFrame, column: str) -> bool:
    return column in data and bool(data[column].notna().any())


def _key(panels: list[Panel]) -> Iterator[str]:
    series = [(p, rows) for p in panels for _, rows in visible(p).groupby("series")]
    lines = [is_joined(p, rows, "exact") for p, rows in series]
    if any(lines):
        yield "Lines are exact."
    for (_, rows), is_line in zip(series, lines, strict=True):
        if not is_line and _has(rows, "exact") and _has(rows, "measured"):
            yield "Large pale marks are exact."
    drawn = [rows.dropna(subset="measured") for _, rows in series if _has(rows, "measured")]
    if not drawn:
        return
    bars = {
        "with 95% intervals" if _has(rows, "low") else "± one standard error"
        for rows in drawn
        if _has(rows, "low") or _has(rows, "error")
    }
    sentence = ", ".join(["Points are measured", *(bars if len(bars) == 1 else [])])
    if not all(rows["reliable"].all() for rows in drawn):
        sentence += ", and hollow where their error cannot be trusted"
    yield f"{sentence}."
    if any(is_joined(p, r, "measured") and not _has(r, "exact") for p, r in series):
        yield "Faint lines only join points."


def _scales(panels: list[Panel]) -> Iterator[str]:
    for panel in (panel for panel in panels if not panel.has_cells and panel.kind != "steps"):
        values, shown = (data[["exact", "measured"]] for data in (panel.data, visible(panel)))
        if (shown.isna() & (values.abs() < float("inf"))).any(axis=None):
            yield "A value of 0 or less has no place on a log scale, and is left out."
        if (
            panel.ylim
            and (shown["exact"].dropna().clip(*panel.ylim) != shown["exact"].dropna()).any()
        ):
            yield "An exact line goes on beyond its panel."
