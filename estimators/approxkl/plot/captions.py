"""A chart's caption, and the LaTeX float that carries it.

The chart gives the point and the setting. The key ("Lines are exact", and so on) is read off the
traces that are drawn, so it describes no mark that is absent, and omits none that is there.
"""

import math
import re
from collections.abc import Iterator

from matplotlib.figure import Figure
from matplotlib.text import Text

from approxkl.plot.charts import Chart, Panel
from approxkl.plot.panels import Trace, traces
from approxkl.plot.scales import with_scales
from approxkl.plot.style import Style

_OF_POINTS = ("lines", "points", "dots")  # the kinds of panel that need a key
_LEAST_POINTS = 7  # of printed text
_WIDEST_COLUMN = 3.6  # inches: a wider figure spans both columns
_WIDEST_PAGE = 7.2
_TYPABLE_FOLDER = re.compile(r"[^\s%#{}\\~^$&\"]+( [^\s%#{}\\~^$&\"]+)*")


def caption_of(chart: Chart) -> str:
    drawn = [(panel, traces(panel)) for panel in with_scales(chart.panels) if not panel.has_cells]
    series = [trace for _, mine in drawn for trace in mine]
    cells = [panel.data for panel in chart.panels if panel.has_cells]

    def in_cells(column: str) -> bool:
        return any(column in data and data[column].notna().any() for data in cells)

    parts = [chart.point, chart.what, chart.distributions]
    parts += [note for panel in chart.panels for note in panel.notes]
    parts += chart.notes
    if in_cells("measured") or any(trace.has_points for trace in series):
        parts += _key([t for panel, mine in drawn for t in mine if panel.kind in _OF_POINTS])
        parts.append(chart.sample)
    elif in_cells("exact") or any(trace.has_exact for trace in series):
        parts.append("All values are exact.")
    for panel, mine in drawn:
        if panel.kind != "steps":
            parts += _left_out(panel, mine)
    return " ".join(dict.fromkeys(filter(None, parts)))


def _key(series: list[Trace]) -> Iterator[str]:
    if any(trace.has_line for trace in series):
        yield "Lines are exact."
    measured = [trace for trace in series if trace.has_points]
    if not measured:
        return
    if any(trace.has_exact and not trace.has_line for trace in measured):
        yield "Large pale marks are exact."
    sentence = "Points are measured"
    are_intervals = {trace.has_intervals for trace in measured if trace.has_bars}
    if are_intervals == {True}:
        sentence += ", with 95% intervals"
    elif are_intervals == {False}:
        sentence += ", ± one standard error"
    if any(trace.has_hollows for trace in measured):
        sentence += ", and hollow where their error cannot be trusted"
    yield f"{sentence}."
    if any(trace.has_faint_line for trace in measured):
        yield "Faint lines only join points."


def _left_out(panel: Panel, series: list[Trace]) -> Iterator[str]:
    if any(trace.loses_values for trace in series):
        yield "A value of 0 or less has no place on a log scale, and is left out."
    low, high = panel.ylim or (-math.inf, math.inf)
    if any(((trace.exact < low) | (trace.exact > high)).any() for trace in series):
        yield "An exact line goes on beyond its panel."


def snippet_of(
    figure: Figure, caption: str, style: Style, *, name: str, folder: str, label: str
) -> str:
    """Return the float for a figure whose PDF will be `name` in `folder`."""
    width = figure.get_figwidth()
    is_wide = width > _WIDEST_COLUMN
    texts = [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]
    # It fits itself to the line, but would rather overhang it than print its text too small.
    least = min(width * _LEAST_POINTS / min(float(text.get_fontsize()) for text in texts), width)
    most = max(width, _WIDEST_PAGE) if is_wide and not style.width else width
    fitted = (
        rf"\ifdim\linewidth<{least:.3f}in {least:.3f}in"
        rf"\else\ifdim\linewidth>{most:.3f}in {most:.3f}in\else\linewidth\fi\fi"
    )
    if _TYPABLE_FOLDER.fullmatch(folder):
        path, where = f"{folder}/{name}.pdf", "the folder above its own"
    else:
        path, where = f"{name}.pdf", "its own folder"
    definitions = style.labels.definitions(caption)
    if definitions:
        definitions.insert(0, "% These stand in only for what amsmath and amssymb would define.")
    environment = "figure*" if is_wide else "figure"
    lines = [
        rf"% Needs the package graphicx, and {where} in \graphicspath.",
        rf"\begin{{{environment}}}[tp]",
        r"\centering",
        rf"\makebox[\linewidth]{{\includegraphics[width={fitted}]{{{path}}}}}",
        *definitions,
        rf"\caption{{{style.labels.latex(caption)}}}",
        rf"\label{{fig:{label}-{name}}}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"
