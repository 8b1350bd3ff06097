"""The files of one study."""

import json
from collections.abc import Mapping, Sequence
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

    def __add__(self, other: "Presentation") -> "Presentation":
        return Presentation(
            [*self.charts, *other.charts],
            list(dict.fromkeys(filter(None, [*self.findings, *other.findings]))),
            [*self.headline, *other.headline],
            [*self.sheets, *other.sheets],
            {**self.numbers, **other.numbers},
        )


@dataclass(frozen=True)
class Destination:
    name: str  # of the study's folder
    label: str  # in LaTeX
    cited_parts: int = 0  # of table.tex, whose labels must exist however it is cut


def files_of(
    to: Destination,
    tables: Mapping[str, pd.DataFrame],
    shown: Presentation,
    about: Mapping[str, Any],
    labels: Labels | None = None,
    others: Mapping[str, str] | None = None,
) -> dict[str, bytes]:
    """Return each file's name and content. `tables` are by stem; `about` is for the manifest."""
    texts = {f"{stem}.csv": to_csv(table) for stem, table in tables.items()} | dict(others or {})
    if shown.sheets:
        texts["table.md"] = "\n".join(map(to_markdown, shown.sheets))
        texts["table.tex"] = to_latex(shown.sheets, to.label, to.cited_parts)
    if shown.headline:
        texts["headline.md"] = "\n".join(map(to_markdown, shown.headline))
        texts["headline.tex"] = headline_latex(shown.headline, f"{to.label}-headline")
    if shown.numbers:
        texts["numbers.tex"] = to_macros(shown.numbers, to.label)
    files, captions = {file: text.encode() for file, text in texts.items()}, {}
    style = Style(labels=labels or Labels())
    for chart in shown.charts:
        figure = captioned(chart, style, to.name, to.label)
        files |= figure_files(chart, figure, style)
        captions[chart.name] = figure.caption
    manifest = {
        "version": FORMAT_VERSION,
        "generator": "approxkl",
        **about,
        "label": to.label,
        "findings": list(shown.findings),
        "headline": texts.get("headline.md", ""),
        "figures": captions,
        "files": {file: checksum(files[file]) for file in sorted(files)},
    }
    text = json.dumps(manifest, indent=1, ensure_ascii=False, allow_nan=False)
    return files | {MANIFEST: f"{text}\n".encode()}
