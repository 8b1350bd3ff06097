"""A long table for people to read: rounded by its errors, in Markdown and in LaTeX."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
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
_BOLD_CELL = r"{{\bfseries\boldmath {}}}"
_FITTED = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{"
_NEEDS = "% Needs the packages booktabs and graphicx."
_DAGGER = " † The row's error bars cannot be trusted."


@dataclass(frozen=True)
class Sheet:
    caption: str
    header: list[str]
    rows: list[list[str]]
    keys: int  # the leading columns, which say what a row is
    bold: Collection[tuple[int, int]] = ()  # cells, by row and column
    with_errors: Collection[int] = ()  # the columns whose cells have them

    def __str__(self) -> str:
        rows = self.written(str, "{}*".format)
        caption = self.caption.replace(BOLD, "* marks")
        return printable(f"{wrapped(caption, 0)}\n{aligned([self.header, *rows])}")

    def written(
        self, write: Callable[[str], str], embolden: Callable[[str], str]
    ) -> list[list[str]]:
        return [
            [
                embolden(write(cell)) if (y, x) in self.bold else write(cell)
                for x, cell in enumerate(row)
            ]
            for y, row in enumerate(self.rows)
        ]


def sheet_of(table: pd.DataFrame, caption: str, keys: Sequence[str]) -> Sheet:
    """Join each `x` with its `x_se`, drop empty columns, and state constant keys once."""
    columns, table = table.columns, table.dropna(axis="columns", how="all")
    keys = [key for key in keys if key in table]
    constant = [key for key in keys[:-1] if table[key].nunique(dropna=False) == 1]
    if constant:
        stated = ", ".join(f"{key} = {_cell(table[key].tolist()[0])}" for key in constant)
        caption += f" ({stated})"
    keys = [key for key in keys if key not in constant]
    hidden = {*keys, *constant, "reliable", *(f"{name}_se" for name in table)}
    names = [*keys, *(name for name in table if name not in hidden)]
    rows = []
    for row in table.to_dict("records"):
        cells = [
            with_error(row[name], row[f"{name}_se"]) if f"{name}_se" in row else _cell(row[name])
            for name in names
        ]
        cells[len(keys) - 1] += " †" if not row.get("reliable", True) else ""
        rows.append(cells)
    is_flagged = "reliable" in table and not table["reliable"].all()
    header = [name.replace("_", " ") for name in names]
    with_errors = [at for at, name in enumerate(names) if f"{name}_se" in columns]
    caption += f".{_DAGGER}" if is_flagged else "."
    return Sheet(caption, header, rows, len(keys), with_errors=with_errors)


def _cell(value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        is_count = abs(value) < 1e12 and value == round(value)
        return f"{round(value):,}" if is_count else short(value, 4)
    return "" if value is None else str(value)


def to_markdown(sheet: Sheet) -> str:
    rule = "|" + "|".join([":--"] * sheet.keys + ["--:"] * (len(sheet.header) - sheet.keys)) + "|"
    rows = [list(map(markdown, sheet.header)), *sheet.written(markdown, "**{}**".format)]
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([markdown(sheet.caption), "", head, rule, *body, ""])


def to_latex(sheets: Sequence[Sheet], label: str, cited_parts: int = 0) -> str:
    """Write booktabs floats, cut by rows and by columns so that each fits a page."""
    pages, floats = [page for sheet in sheets for page in _pages(sheet)], []
    for part, page in enumerate(pages, 1):
        # The last part takes over the labels of any that an earlier release had beyond it.
        last = max(part, cited_parts) if part == len(pages) else part
        floats += [r"\clearpage"] * (part % 10 == 0)  # LaTeX holds only so many floats
        floats.append(_float(page, "table", "htbp", label, range(part, last + 1)))
    return "\n".join([_NEEDS, *floats])


def headline_latex(sheets: Sequence[Sheet], label: str) -> str:
    """Write each sheet whole: in a column if it fits one, and otherwise across the page."""
    floats = [
        _float(one, "table" + "*" * (sum(_widths(one)) > _CHARACTERS_A_COLUMN), "tp", label, [part])
        for part, one in enumerate(sheets, 1)
    ]
    return "\n".join([_NEEDS, *floats])


def _float(sheet: Sheet, environment: str, place: str, label: str, parts: Iterable[int]) -> str:
    lines = [
        rf"\begin{{{environment}}}[{place}]",
        r"\centering",
        rf"\caption{{{latex(sheet.caption)}}}",
        *(rf"\label{{tab:{label}{f'-{part}' * (part > 1)}}}" for part in parts),
        r"\medskip\footnotesize\setlength{\tabcolsep}{4pt}",
        _FITTED + "%",
        tabular(sheet) + "}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def for_a_column(sheet: Sheet, notes: Sequence[str]) -> str:
    """Write a bare `tabular` if it fits a column, and else one that is tight and fits the line."""
    if sum(_widths(sheet)) <= _AT_FULL_SIZE:
        return tabular(sheet, notes)
    tight = r"\footnotesize\setlength{\tabcolsep}{3pt}\medmuskip=1mu "
    return rf"\noindent{_FITTED}{tight}{tabular(sheet, notes)}}}"


def tabular(sheet: Sheet, notes: Sequence[str] = ()) -> str:
    alignment = "l" * sheet.keys + "r" * (len(sheet.header) - sheet.keys)
    header = [
        rf"\shortstack[{side}]{{" + r"\\".join(map(latex, _lines(heading))) + "}"
        if len(_lines(heading)) > 1
        else latex(heading)
        for side, heading in zip(alignment, sheet.header, strict=True)
    ]
    body = [" & ".join(row) + r" \\" for row in sheet.written(_latex_cell, _BOLD_CELL.format)]
    footer = [rf"\multicolumn{{{len(header)}}}{{l}}{{{latex(note)}}} \\" for note in notes]
    rules = [r"\toprule", " & ".join(header) + r" \\", r"\midrule", *body, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *rules, *footer, r"\end{tabular}"])


def _latex_cell(text: str) -> str:
    if not re.fullmatch(r"\(?-?[\d.,∞]+( ± [\d.∞]+)?\)?(e-?\d+)?", text):
        return latex(text)
    text = re.sub(r"e(-?\d+)", r"\\cdot10^{\1}", text).replace(",", "{,}")
    return "$" + text.replace("±", r"\pm").replace("∞", r"\infty") + "$"


def _lines(heading: str) -> list[str]:
    return re.split(r" (?![^(]*\))", heading) if len(heading) > 11 else [heading]


def _widths(sheet: Sheet) -> list[int]:
    return [
        2 + max(*map(len, _lines(heading)), *(len(row[at]) for row in sheet.rows))
        for at, heading in enumerate(sheet.header)
    ]


def _room(sheet: Sheet, column: int) -> int:
    if column < sheet.keys:
        return max(len(row[column].removesuffix(" †")) for row in sheet.rows)
    return _WITH_ERROR if column in sheet.with_errors else _PLAIN


def _pages(sheet: Sheet) -> Iterator[Sheet]:
    widths = [
        2 + max(*map(len, _lines(heading)), _room(sheet, at))
        for at, heading in enumerate(sheet.header)
    ]
    blocks: list[list[int]] = [[]]
    for at in range(sheet.keys, len(widths)):
        used = sum(widths[: sheet.keys]) + sum(widths[one] for one in blocks[-1])
        if len(blocks[-1]) > 1 and used + widths[at] > _CHARACTERS_A_LINE:
            blocks.append([])
        blocks[-1].append(at)
    pieces = -(-len(sheet.rows) // _ROWS_A_PAGE)
    size, total = -(-len(sheet.rows) // pieces), pieces * len(blocks)
    for index in range(total):
        block, piece = divmod(index, pieces)
        columns = [*range(sheet.keys), *blocks[block]]
        rows = [[row[at] for at in columns] for row in sheet.rows[piece * size :][:size]]
        caption = sheet.caption + (f" Part {index + 1} of {total}." if total > 1 else "")
        yield Sheet(caption, [sheet.header[at] for at in columns], rows, sheet.keys)
