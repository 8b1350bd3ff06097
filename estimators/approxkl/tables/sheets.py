"""A table for people to read, in plain text, in Markdown and in LaTeX.

A `Sheet` holds cells that are already text, rounded by their errors, so every format shows the same
digits. LaTeX also has a page to fit: a long sheet is cut into parts, and a wide one shrinks.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import pandas as pd

from approxkl._core.rounding import short, with_error
from approxkl._core.text import aligned, printable, wrapped
from approxkl.tables.escaping import latex, markdown

_ROWS_A_PAGE = 42
_CHARACTERS_A_LINE = 92
# A long table is cut by these widths, and not by its digits, so that no draw or CPU moves a label.
_PLAIN, _WITH_ERROR = 8, 16
_CHARACTERS_A_COLUMN = 52  # of a two-column paper
_AT_FULL_SIZE = 36  # the characters that such a column surely holds in the paper's own type
BOLD = "Bold marks"  # in a caption
_FITTED = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{"
_NEEDS = "% Needs the packages booktabs and graphicx."


@dataclass(frozen=True)
class Sheet:
    caption: str
    header: list[str]
    rows: list[list[str]]
    keys: int  # the leading columns, which say what a row is
    bold: Collection[tuple[int, int]] = ()  # cells, by row and column
    with_errors: Collection[int] = ()  # the columns whose cells have them

    def __str__(self) -> str:
        caption = self.caption.replace(BOLD, "* marks")
        rows = _written(self, str, bold="{}*")
        return printable(f"{wrapped(caption, 0)}\n{aligned([self.header, *rows])}")


def _written(sheet: Sheet, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """Return the rows in one format. `bold` is the template of a bold cell."""
    rows = [list(map(escape, row)) for row in sheet.rows]
    for y, x in set(sheet.bold):
        rows[y][x] = bold.format(rows[y][x])
    return rows


def sheet_of(table: pd.DataFrame, caption: str, keys: Sequence[str]) -> Sheet:
    """Join each `x` with its `x_se`, drop empty columns, and state constant keys once."""
    all_columns, table = table.columns, table.dropna(axis="columns", how="all")
    keys = [key for key in keys if key in table]
    constant = [key for key in keys[:-1] if table[key].nunique(dropna=False) == 1]
    if constant:
        stated = ", ".join(f"{key} = {_cell(table[key].tolist()[0])}" for key in constant)
        caption += f" ({stated})"
    caption += "."
    if "reliable" in table and not table["reliable"].all():
        caption += " † The row's error bars cannot be trusted."
    keys = [key for key in keys if key not in constant]
    hidden = {*keys, *constant, "reliable", *(f"{name}_se" for name in table)}
    names = [*keys, *(name for name in table if name not in hidden)]
    rows = []
    for row in table.to_dict("records"):
        cells = [
            with_error(row[name], row[f"{name}_se"]) if f"{name}_se" in row else _cell(row[name])
            for name in names
        ]
        if not row.get("reliable", True):
            cells[len(keys) - 1] += " †"
        rows.append(cells)
    header = [name.replace("_", " ") for name in names]
    with_errors = [at for at, name in enumerate(names) if f"{name}_se" in all_columns]
    return Sheet(caption, header, rows, len(keys), with_errors=with_errors)


def _cell(value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        is_count = abs(value) < 1e12 and value == round(value)
        return f"{round(value):,}" if is_count else short(value, 4)
    return "" if value is None else str(value)


def to_markdown(sheet: Sheet) -> str:
    rule = "|" + "|".join([":--"] * sheet.keys + ["--:"] * (len(sheet.header) - sheet.keys)) + "|"
    rows = [list(map(markdown, sheet.header)), *_written(sheet, markdown, bold="**{}**")]
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([markdown(sheet.caption), "", head, rule, *body, ""])


def to_latex(sheets: Sequence[Sheet], label: str) -> str:
    """Write booktabs floats, cut by rows and by columns so that each fits a page."""
    floats = []
    for part, page in enumerate((page for sheet in sheets for page in _pages(sheet)), 1):
        if part % 10 == 0:  # LaTeX holds only so many floats
            floats.append(r"\clearpage")
        floats.append(_float(page, "table", "htbp", label, part))
    return "\n".join([_NEEDS, *floats])


def headline_latex(sheets: Sequence[Sheet], label: str) -> str:
    """Write each sheet whole: in a column if it fits one, and otherwise across the page."""
    floats = []
    for part, sheet in enumerate(sheets, 1):
        environment = "table*" if _width(sheet) > _CHARACTERS_A_COLUMN else "table"
        floats.append(_float(sheet, environment, "tp", label, part))
    return "\n".join([_NEEDS, *floats])


def _float(sheet: Sheet, environment: str, place: str, label: str, part: int) -> str:
    lines = [
        rf"\begin{{{environment}}}[{place}]",
        r"\centering",
        rf"\caption{{{latex(sheet.caption)}}}",
        rf"\label{{tab:{label}-{part}}}" if part > 1 else rf"\label{{tab:{label}}}",
        r"\medskip\footnotesize\setlength{\tabcolsep}{4pt}",
        _FITTED + "%",
        _tabular(sheet) + "}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def for_a_column(sheet: Sheet, notes: Sequence[str]) -> str:
    """Write a bare `tabular` if it fits a column, and else one that is tight and fits the line."""
    if _width(sheet) <= _AT_FULL_SIZE:
        return _tabular(sheet, notes)
    tight = r"\footnotesize\setlength{\tabcolsep}{3pt}\medmuskip=1mu "
    return rf"\noindent{_FITTED}{tight}{_tabular(sheet, notes)}}}"


def _tabular(sheet: Sheet, notes: Sequence[str] = ()) -> str:
    alignment = "l" * sheet.keys + "r" * (len(sheet.header) - sheet.keys)
    header = list(map(_latex_heading, sheet.header, alignment))
    rows = _written(sheet, _latex_cell, bold=r"{{\bfseries\boldmath {}}}")
    head, *body = (" & ".join(row) + r" \\" for row in [header, *rows])
    footer = [rf"\multicolumn{{{len(header)}}}{{l}}{{{latex(note)}}} \\" for note in notes]
    ruled = [r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *ruled, *footer, r"\end{tabular}"])


def _latex_heading(heading: str, side: str) -> str:
    lines = list(map(latex, _lines(heading)))
    return lines[0] if len(lines) == 1 else rf"\shortstack[{side}]{{" + r"\\".join(lines) + "}"


def _latex_cell(text: str) -> str:
    if not re.fullmatch(r"\(?-?[\d.,∞]+( ± [\d.∞]+)?\)?(e-?\d+)?", text):
        return latex(text)
    text = re.sub(r"e(-?\d+)", r"\\cdot10^{\1}", text).replace(",", "{,}")
    return "$" + text.replace("±", r"\pm").replace("∞", r"\infty") + "$"


def _lines(heading: str) -> list[str]:
    """Break a long heading at each space that is outside brackets."""
    return re.split(r" (?![^(]*\))", heading) if len(heading) > 11 else [heading]


def _column_width(heading: str, longest_cell: int) -> int:
    return 2 + max(*map(len, _lines(heading)), longest_cell)


def _width(sheet: Sheet) -> int:
    """Return its width in characters."""
    longest = (max(map(len, column)) for column in zip(*sheet.rows, strict=True))
    return sum(map(_column_width, sheet.header, longest))


def _pages(sheet: Sheet) -> Iterator[Sheet]:
    """Cut a sheet into blocks of columns, which all repeat its keys, and each block by rows."""
    keys = range(sheet.keys)
    room = _CHARACTERS_A_LINE
    for at in keys:
        longest = max(len(row[at].removesuffix(" †")) for row in sheet.rows)
        room -= _column_width(sheet.header[at], longest)
    blocks: list[list[int]] = [[]]
    used = 0
    for at in range(sheet.keys, len(sheet.header)):
        width = _column_width(sheet.header[at], _WITH_ERROR if at in sheet.with_errors else _PLAIN)
        if len(blocks[-1]) > 1 and used + width > room:
            blocks.append([])
            used = 0
        blocks[-1].append(at)
        used += width

    size = math.ceil(len(sheet.rows) / math.ceil(len(sheet.rows) / _ROWS_A_PAGE))
    parts = list(product(blocks, range(0, len(sheet.rows), size)))
    for part, (block, start) in enumerate(parts, 1):
        columns = [*keys, *block]
        rows = [[row[at] for at in columns] for row in sheet.rows[start : start + size]]
        caption = sheet.caption + (f" Part {part} of {len(parts)}." if len(parts) > 1 else "")
        yield Sheet(caption, [sheet.header[at] for at in columns], rows, sheet.keys)
