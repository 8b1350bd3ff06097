"""From a study's tables to all that is said and drawn of them. Nothing here samples."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from approxkl._core import checks
from approxkl.plot.charts import Chart
from approxkl.plot.labels import Labels
from approxkl.study.figures.finishing import finished
from approxkl.study.figures.results import Results
from approxkl.study.figures.selection import selected
from approxkl.study.files import Presentation
from approxkl.study.kind import Study, View
from approxkl.study.lineup import Roster
from approxkl.study.prose import FigureKeys, Report, filled
from approxkl.study.schema import under
from approxkl.tables.numbers import Number

Found = TypeVar("Found")


@dataclass(frozen=True)
class Presenter:
    study: Study
    results: Results
    roster: Roster

    @property
    def report(self) -> Report:
        return self.study.report or Report()

    @cached_property
    @np.errstate(all="ignore")
    def _whole(self) -> list[tuple[View, Presentation]]:
        return [(show, show(self.results)) for show in self.study.views(self.results)]

    @cached_property
    def _makers(self) -> dict[str, View]:
        return {c.name: show for show, shown in self._whole for c in shown.charts if c.panels}

    @cached_property
    @np.errstate(all="ignore")
    def _generated(self) -> Presentation:
        """Return everything but the charts and the prose."""
        shown = sum((one for _, one in self._whole if not one.sheets), Presentation())
        tables = sum((one for _, one in self._whole if one.sheets), Presentation())
        headline = Presentation(headline=shown.headline) if shown.headline else tables
        if self.report.headline and not self.roster.is_changed:
            with under("report.headline"):
                headline = self._found(self.report.headline.made_from)
        numbers: dict[str, Number] = {**tables.numbers, **shown.numbers, **headline.numbers}
        for name, quantity in self.report.numbers.items():
            try:
                with under(f"report.numbers.{name}"):
                    numbers[name] = self._found(quantity.found_in)
            except ValueError:
                if not self.roster.is_changed:  # or nothing quotes it
                    raise
        name_of = Labels(self.report.labels).text
        sheets = [
            replace(
                one,
                header=list(map(name_of, one.header)),
                rows=[list(map(name_of, row)) for row in one.rows],
            )
            for one in headline.headline
        ]
        return Presentation([], shown.findings, sheets, tables.sheets, numbers)

    def _found(self, find: Callable[[Results], Found]) -> Found:
        """Look among all rows; or, if added estimators make that ambiguous, the config's own."""
        try:
            return find(self.results)
        except ValueError:
            if self.roster.added:
                is_added = self.results.table["label"].isin(self.roster.added)
                with suppress(ValueError):
                    return find(self.results.only(~is_added))
            raise

    def _prose(self, key: str, text: str) -> str:
        with under(f"report.{key}"):
            return "" if self.roster.is_changed else filled(text, self._generated.numbers)

    @cached_property
    def shown(self) -> Presentation:
        answer = self._prose("answer", self.report.answer)
        findings = [*([answer] if answer else self._generated.findings), *self.roster.left_out]
        charts = [self.chart(name) for name in self._makers]
        return replace(self._generated, charts=charts, findings=findings)

    def for_the_index(self) -> dict[str, Any]:
        report = self.report
        with under("report"):
            for name in filter(None, [*report.figures, *(report.leading or ()), report.opening]):
                if name not in self._makers:
                    raise ValueError(
                        f"unknown figure {name!r}: {checks.suggestion(name, self._makers)}"
                    )
        advice = [{key: self._prose("advice", text) for key, text in row} for row in report.advice]
        entries = {
            "answer": self._prose("answer", report.answer),
            "advice": [] if self.roster.is_changed else advice,
            "opening": report.opening,
            "leading": report.leading,
        }
        return {key: value for key, value in entries.items() if value}

    @np.errstate(all="ignore")
    def chart(
        self,
        name: str,
        pairs: Sequence[str] | None = None,
        estimators: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> Chart:
        """Return a chart as the config has it, but for what is chosen here."""
        name = checks.choice("figure", name, self._makers)
        keys = self.report.figures.get(name, FigureKeys())
        is_own = pairs is None and estimators is None and not where
        if estimators is None and keys.estimators:
            estimators = [*keys.estimators, *self.roster.added]
        if pairs is None and not where:
            pairs, where = keys.pairs, keys.where
        with under(f"report.figures.{name}" if is_own else name):
            part, maker = selected(self.results, pairs, estimators, where), self._makers[name]
            shown = maker(part) if part.is_subset else next(s for m, s in self._whole if m is maker)
            charts = [chart for chart in shown.charts if chart.name == name and chart.panels]
            if not charts:
                raise ValueError(
                    "it shows nothing of what was chosen: choose more, or another figure"
                )
        chart = finished(charts[0], self.results)
        point = self._prose(f"figures.{name}.point", keys.point) if is_own else ""
        return replace(chart, point=point or chart.point)
