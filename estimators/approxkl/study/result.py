"""`StudyResult`: a study's table, and the way from it to a page."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from approxkl._core import checks
from approxkl.plot.captions import caption_of, details_of
from approxkl.plot.charts import Chart
from approxkl.plot.drawing import PaperFigure, draw_chart, figure_files
from approxkl.plot.style import Labels, Style
from approxkl.study.figures.results import Presentation, Results
from approxkl.study.kind import Study
from approxkl.study.presenting import chart_of, drafted, presented, report_of
from approxkl.study.redrawn import write_figure


@dataclass(frozen=True, repr=False)
class StudyResult:
    """What `run_study` and `read_study` return. The `table` is long and tidy.

    docs/api.md has its columns, and docs/results.md shows the rest at work.
    """

    table: pd.DataFrame
    _study: Study
    _results: Results
    _stem: str  # the name of its folder
    _label: str  # in LaTeX

    @cached_property
    def _draft(self) -> Presentation:
        return drafted(self._study, self._results)

    @cached_property
    def _shown(self) -> Presentation:
        return presented(self._study, self._results, self._draft)

    @property
    def findings(self) -> Sequence[str]:
        return self._shown.findings

    @property
    def headline(self) -> list[str]:
        """Return the study's short tables, as text."""
        return [str(sheet) for sheet in self._shown.headline]

    @property
    def numbers(self) -> dict[str, float]:
        """Return the numbers of numbers.tex by name. Each is a float whose `str` is rounded."""
        return dict(self._shown.numbers)

    @cached_property
    def figures(self) -> dict[str, PaperFigure]:
        """Return every figure as the study's files have it."""
        style = Style(labels=Labels(report_of(self._study).labels))
        charts = self._shown.charts
        return {chart.name: draw_chart(chart, style, self._stem, self._label) for chart in charts}

    def figure(
        self,
        name: str,
        *,
        pairs: Sequence[str] | None = None,
        estimators: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        width: float | None = None,
        font: str | None = None,
        font_size: float | None = None,
        labels: Mapping[str, str] | None = None,
        caption: str | None = None,
        out: str | os.PathLike[str] | None = None,
        save_as: str | None = None,
    ) -> PaperFigure:
        """Draw one figure again, for a paper. It honours matplotlib's rcParams.

        Parameters
        ----------
        name
            A key of `figures`.
        pairs, estimators
            The names of those to draw.
        where
            The values to keep of other columns, as in `{"samples": [64, 1024]}`.
        width
            In inches. By default, a column for one panel and a page for more.
        font, font_size
            A family, such as "serif", and a size in points.
        labels
            New names for series, titles and axes, as in `{"k3": "$k_3$"}`. Here $ starts maths.
        caption
            Your own, in place of the generated one. It is plain text, but for `$maths$`.
        out
            A folder for its .pdf, .png, .csv and .tex. By default nothing is saved.
        save_as
            The name of those files and of its LaTeX label, if not `name`.

        Returns
        -------
        A matplotlib Figure, which also has a `caption`, the `details` that this leaves out, and a
        LaTeX `snippet`.

        Notes
        -----
        `where` leaves alone a pair that lacks the column. Above 3.6 inches, the snippet spans both
        columns. Text never prints under 7 pt, so on a line of less than 2.85 or 5.5 inches a figure
        overhangs. If you choose pairs or estimators, the caption is generated from just those. Your
        own `caption` is not changed by `labels`, and moves the generated one to the details. Only
        files that this wrote, and that you have not edited, are replaced.

        A snippet's maths needs no more packages. A letter that the font lacks is taken from any
        installed font, or else written as its code point, with a warning.
        """
        chart = chart_of(name, self._study, self._results, self._draft, pairs, estimators, where)
        own = report_of(self._study).labels
        _check_used(Labels(labels or {}), chart, Labels(own))
        renamed = {key: (labels or {}).get(text, text) for key, text in own.items()}
        style = Style(
            width, font, font_size, Labels({**renamed, **(labels or {})}), honours_rc=True
        )
        if save_as is not None:
            if not re.fullmatch(r"\w[\w-]*", save_as, re.ASCII):
                raise ValueError(f"the name {save_as!r} must be of letters, digits, _ and - only")
            chart = replace(chart, name=save_as)
        place = self._stem if out is None else Path(out).name
        figure = draw_chart(chart, style, "" if place == ".." else place, self._label, caption)
        if out is not None:
            write_figure(Path(out), figure_files(chart, figure, style))
        return figure

    def __repr__(self) -> str:
        return "\n\n".join([*self.headline, *self.findings])


def _check_used(labels: Labels, chart: Chart, own: Labels) -> None:
    """Refuse a label for a name that the figure lacks, which is most likely a slip."""
    texts = [chart.heading, *chart.series]
    for panel in chart.panels:
        texts += [panel.title, panel.xlabel, panel.ylabel, panel.shade[0], *panel.names]
        texts += [*panel.levels, *panel.marks, *panel.spans]
        texts += [x for x in panel.data["x"].unique() if isinstance(x, str)]
    everything = "\n".join([*texts, *map(own.text, texts), caption_of(chart), details_of(chart)])
    for name in labels.by_name:
        if not Labels({name: ""}).found_in(everything):
            known = dict.fromkeys(own.text(text) for text in texts if text)
            raise ValueError(
                f"labels: nothing is called {name!r} here: {checks.suggestion(name, known)}"
            )
