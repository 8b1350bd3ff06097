"""A chart's caption, its details, and the LaTeX float that carries both.

A caption gives the point and the setting in about 60 words, with all that the figure would mislead
without. The details have the rest: the distributions in full, the method and the seed.

The key ("Lines are exact", and so on) is read off the traces that are drawn, so it describes no
mark that is absent. A mark that the legend explains is left to the details.
"""

import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

from matplotlib.figure import Figure
from matplotlib.text import Text

from approxkl._core.text import listed
from approxkl.plot.charts import Chart, Panel
from approxkl.plot.panels import Trace, traces
from approxkl.plot.scales import with_scales
from approxkl.plot.style import Pieces, Style, as_latex
from approxkl.tables.escaping import maths_stand_ins

MOST_WORDS = 70  # beyond these, a caption gives up what it can to the details
_SEED = re.compile(r"; seed \d+")
_ABBREVIATION = re.compile(
    r"\W*([A-Z]|([A-Za-z]\.)+[A-Za-z]|(?i:vs|cf|al|etc|approx|resp|figs?|eqs?|sec|tab|ref))"
)
_FAINT = "Faint lines only join points."
_OF_POINTS = ("lines", "points", "dots")  # the kinds of panel that need a key
_LEAST_POINTS = 7  # of printed text
_WIDEST_COLUMN = 3.6  # inches: a wider figure spans both columns
_WIDEST_PAGE = 7.2
_TYPABLE_FOLDER = re.compile(r"[^\s%#{}\\~^$&\"]+( [^\s%#{}\\~^$&\"]+)*")

_Drawn: TypeAlias = list[tuple[Panel, list[Trace]]]


def caption_of(chart: Chart) -> str:
    drawn = _drawn(chart)
    parts = [chart.point, chart.what, chart.setting or chart.distributions]
    parts += [note for panel in chart.panels for note in panel.notes]
    parts += chart.notes
    is_measured = _has_values(chart, drawn, "measured")
    if is_measured:
        parts += _key(_of_points(drawn))
    elif _has_values(chart, drawn, "exact"):
        parts.append("All values are exact.")
    for panel, mine in drawn:
        if panel.kind != "steps":
            parts += _left_out(panel, mine)
    if is_measured and not chart.setting:
        longer = _joined([*parts, _SEED.sub("", chart.sample)])
        if len(longer.split()) <= MOST_WORDS:
            return longer
    return _joined(parts)


def details_of(chart: Chart) -> str:
    drawn, parts = _drawn(chart), [chart.distributions, *chart.details]
    series = _of_points(drawn)
    if any(trace.has_hollows for trace in series):
        parts.append("A point is hollow where its error cannot be trusted.")
    if any(trace.has_faint_line for trace in series):
        parts.append(_FAINT)
    if _has_values(chart, drawn, "measured"):
        parts.append(chart.sample)
    return _joined(parts)


def first_sentence(text: str) -> tuple[str, str]:
    """Return it, and the rest. The next may start in lower case, as with k3."""
    for stop in re.finditer(r"(\S*)\. ", text):
        if not _ABBREVIATION.fullmatch(stop[1]):
            return text[: stop.end() - 1], text[stop.end() :]
    return text, ""


def _joined(sentences: Iterable[str]) -> str:
    return " ".join(dict.fromkeys(filter(None, sentences)))


def _drawn(chart: Chart) -> _Drawn:
    return [(panel, traces(panel)) for panel in with_scales(chart.panels) if not panel.has_cells]


def _of_points(drawn: _Drawn) -> list[Trace]:
    return [trace for panel, mine in drawn for trace in mine if panel.kind in _OF_POINTS]


def _has_values(chart: Chart, drawn: _Drawn, column: Literal["exact", "measured"]) -> bool:
    cells = [panel.data for panel in chart.panels if panel.has_cells]
    if any(column in data and data[column].notna().any() for data in cells):
        return True
    series = [trace for _, mine in drawn for trace in mine]
    return any(trace.has_exact if column == "exact" else trace.has_points for trace in series)


def _key(series: list[Trace]) -> Iterator[str]:
    if any(trace.has_line for trace in series):
        yield "Lines are exact."
        if any(trace.has_faint_line for trace in series):  # or it would pass for an exact one
            yield _FAINT
    measured = [trace for trace in series if trace.has_points]
    if not measured:
        return
    if any(trace.has_exact and not trace.has_line for trace in measured):
        yield "Large pale marks are exact."
    subject = "Points are measured"
    if not any(one.has_line for one in series) and any(
        one.has_exact > one.has_points for one in series
    ):
        names = list(dict.fromkeys(trace.name for trace in measured))
        subject = f"Marks are exact, but those labelled {listed(names, 3)} are sampled"
    are_intervals = {trace.has_intervals for trace in measured if trace.has_bars}
    if are_intervals == {True}:
        yield f"{subject}, with 95% intervals."
    elif are_intervals == {False}:
        yield f"{subject}, ± one standard error."
    else:
        yield f"{subject}."


def _left_out(panel: Panel, series: list[Trace]) -> Iterator[str]:
    if any(trace.loses_values for trace in series):
        yield "Log scales omit values ≤ 0."
    low, high = panel.ylim or (-math.inf, math.inf)
    if any(((one.exact < low) | (one.exact > high)).any() for one in series if one.has_line):
        yield "Lines run beyond the axes."


def snippet_of(
    figure: Figure,
    caption: Pieces,
    details: Pieces,
    style: Style,
    *,
    name: str,
    folder: str,
    label: str,
) -> str:
    """Return the float for a figure whose PDF will be `name` in `folder`."""
    width = figure.get_figwidth()
    is_wide = width > _WIDEST_COLUMN
    texts = [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]
    # It fits itself to the line, but would rather overhang it than print its text too small.
    least = min(width * _LEAST_POINTS / min(float(text.get_fontsize()) for text in texts), width)
    least = math.ceil(1000 * least) / 1000  # as it is written
    most = max(width, _WIDEST_PAGE) if is_wide and not style.width else width
    fitted = (
        rf"\ifdim\linewidth<{least:.3f}in {least:.3f}in"
        rf"\else\ifdim\linewidth>{most:.3f}in {most:.3f}in\else\linewidth\fi\fi"
    )
    if _TYPABLE_FOLDER.fullmatch(folder):
        path, where = f"{folder}/{name}.pdf", "the folder above its own"
    else:
        path, where = f"{name}.pdf", "its own folder"
    definitions = maths_stand_ins(" ".join(piece for piece, is_maths in caption if is_maths))
    if definitions:
        definitions.insert(0, "% These stand in only for what amsmath and amssymb would define.")
    # They are in LaTeX too, so that they can be moved into the paper's text.
    comment = textwrap.wrap(as_latex(details), 98, break_long_words=False, break_on_hyphens=False)
    environment = "figure*" if is_wide else "figure"
    lines = [
        rf"% Needs the package graphicx, and {where} in \graphicspath.",
        rf"\begin{{{environment}}}[tp]",
        r"\centering",
        rf"\makebox[\linewidth]{{\includegraphics[width={fitted}]{{{path}}}}}",
        *definitions,
        rf"\caption{{{as_latex(caption)}}}",
        *(f"% {line}" for line in comment),
        rf"\label{{fig:{label}-{name}}}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"
