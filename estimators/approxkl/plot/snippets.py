"""A figure's four files, among them the LaTeX that puts it on a page."""

import re
from collections.abc import Collection

from approxkl._core.storage import checksum
from approxkl.plot.captions import caption_of
from approxkl.plot.charts import Chart
from approxkl.plot.drawing import PaperFigure, figure_of, render, smallest_font
from approxkl.plot.style import Style
from approxkl.tables.escaping import slug, to_csv

_LEAST_POINTS = 7
_WIDEST_COLUMN = 3.6  # inches: a wider figure spans both columns
_WIDEST_PAGE = 7.2


def label_for(name: str, taken: Collection[str] = ()) -> str:
    """Return a study's name in LaTeX labels: its slug, and a hash if that is not its alone."""
    plain = slug(name)

    def is_part_of(one: str, other: str) -> bool:  # tab:run-2 is the second table of `run`
        return bool(re.fullmatch(rf"{other}(-headline)?(-\d+)?", one))

    clashes = any(is_part_of(plain, other) or is_part_of(other, plain) for other in taken)
    if plain and name.isascii() and not clashes:
        return plain
    return f"{plain or 'study'}-h{checksum(name.encode(errors='replace'))[:6]}"


def captioned(chart: Chart, style: Style, folder: str, label: str) -> PaperFigure:
    """Draw a chart whose PDF will be in `folder`, of the study that has this label."""
    figure, caption = figure_of(chart, style), caption_of(chart)
    width = figure.get_figwidth()
    # It fits itself to the line, but would rather overhang it than print its text too small.
    least = min(width * _LEAST_POINTS / smallest_font(figure), width)
    is_wide = width > _WIDEST_COLUMN
    most = max(width, _WIDEST_PAGE) if is_wide and not style.width else width
    fitted = (
        rf"\ifdim\linewidth<{least:.3f}in {least:.3f}in"
        rf"\else\ifdim\linewidth>{most:.3f}in {most:.3f}in\else\linewidth\fi\fi"
    )
    is_typable = bool(re.fullmatch(r"[^\s%#{}\\~^$&\"]+( [^\s%#{}\\~^$&\"]+)*", folder))
    path = f"{folder}/" * is_typable + f"{chart.name}.pdf"
    where = "the folder above its own" if is_typable else "its own folder"
    environment = "figure*" if is_wide else "figure"
    if definitions := style.labels.definitions(caption):
        definitions.insert(0, "% These stand in only for what amsmath and amssymb would define.")
    lines = [
        rf"% Needs the package graphicx, and {where} in \graphicspath.",
        rf"\begin{{{environment}}}[tp]",
        r"\centering",
        rf"\makebox[\linewidth]{{\includegraphics[width={fitted}]{{{path}}}}}",
        *definitions,
        rf"\caption{{{style.labels.latex(caption)}}}",
        rf"\label{{fig:{label}-{chart.name}}}",
        rf"\end{{{environment}}}",
    ]
    figure.caption, figure.snippet = style.labels.text(caption), "\n".join(lines) + "\n"
    return figure


def figure_files(chart: Chart, figure: PaperFigure, style: Style) -> dict[str, bytes]:
    texts = {"csv": to_csv(chart.table()), "tex": figure.snippet}
    files = render(figure, style) | {suffix: text.encode() for suffix, text in texts.items()}
    return {f"{chart.name}.{suffix}": content for suffix, content in files.items()}
