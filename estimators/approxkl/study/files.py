"""The files of one study."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from approxkl._core.storage import checksum
from approxkl.plot.charts import Chart
from approxkl.plot.labels import Labels
from approxkl.plot.snippets import captioned, figure_files
from approxkl.plot.style import Style
from approxkl.tables.escaping import to_csv
from approxkl.tables.numbers import Number, to_macros
from approxkl.tables.sheets import Sheet, headline_latex, to_latex, to_markdown

MANIFEST = "manifest.json"
FORMAT_VERSION = 1  # of a result folder


@dataclass(frozen=True)
class Presentation:
    charts: Sequence[Chart] = ()
    findings: Sequence[str] = ()
    headline: Sequence[Sheet] = ()  # a few rows, for the screen, the index and a paper
    sheets: Sequence[Sheet] = ()  # the whole table
    numbers: Mapping[str, Number] = field(default_factory=dict)
    # The view that made each chart, so that it can be drawn again from some of the rows.
    views: Mapping[str, Callable[..., "Presentation"]] = field(default_factory=dict)

    def __add__(self, other: "Presentation") -> "Presentation":
        return Presentation(
            [*self.charts, *other.charts],
            list(dict.fromkeys(filter(None, [*self.findings, *other.findings]))),
            [*self.headline, *other.headline],
            [*self.sheets, *other.sheets],
            {**self.numbers, **other.numbers},
        )


def Destination(name: str, label: str) -> tuple[str, str]:  # MOVED
    return name, label


def files_of(
    to: tuple[str, str],
    tables: Mapping[str, pd.DataFrame],
    shown: Presentation,
    about: Mapping[str, Any],
    labels: Labels | None = None,
    others: Mapping[str, str] | None = None,
) -> dict[str, bytes]:
    """Return each file's name and content. `tables` are by stem; `about` is for the manifest."""
    name, label = to  # MOVED
    texts = {f"{stem}.csv": to_csv(table) for stem, table in tables.items()} | dict(others or {})
    if shown.sheets:
        texts["table.md"] = "\n".join(map(to_markdown, shown.sheets))
        texts["table.tex"] = to_latex(shown.sheets, label)
    if shown.headline:
        texts["headline.md"] = "\n".join(map(to_markdown, shown.headline))
        texts["headline.tex"] = headline_latex(shown.headline, f"{label}-headline")
    if shown.numbers:
        texts["numbers.tex"] = to_macros(shown.numbers, label)
    files, captions = {file: text.encode() for file, text in texts.items()}, {}
    style = Style(labels=labels or Labels())
    for chart in shown.charts:
        figure = captioned(chart, style, name, label)
        files |= figure_files(chart, figure, style)
        captions[chart.name] = figure.caption
    manifest = {
        "version": FORMAT_VERSION,
        "generator": "approxkl",
        **about,
        "label": label,
        "findings": list(shown.findings),
        "headline": texts.get("headline.md", ""),
        "figures": captions,
        "files": {file: checksum(files[file]) for file in sorted(files)},
    }
    text = json.dumps(manifest, indent=1, ensure_ascii=False, allow_nan=False)
    return files | {MANIFEST: f"{text}\n".encode()}
