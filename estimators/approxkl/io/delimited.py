"""CSV and TSV with a row for each token, as programs and spreadsheets save them.

pandas reads rows for as long as they are plain. From the first block that it cannot take,
a slower loop passes over what is harmless and names the line of anything else.
"""

import csv
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from typing import IO, Any, TextIO

from approxkl._core.text import as_text, plural
from approxkl.io.columns import Table, column_of, table_of
from approxkl.io.fields import LABELS, TOKENS, Fields, NoRollouts
from approxkl.io.impostors import is_total

_HEADER_WITHIN = 100  # lines
_CHUNK = 250_000  # rows
_QUOTING = "its tokens are not quoted: save it with pandas or Python's csv module"
_LONGEST_CELL = 2**31 - 1  # the most that the csv module takes everywhere
_LOGPROB = re.compile(r"\s*\[?([-−0]|nan|$)", re.IGNORECASE)  # how a cell of them begins


@dataclass(frozen=True)
class _Layout:
    skipped: int  # lines above the header
    delimiter: str
    is_spaced: bool  # whether a space follows each delimiter, and so is no part of a token
    header: tuple[str, ...] = ()
    has_row_names: bool = False  # in a first column that the header leaves out, as R does
    first_row: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [""] * self.has_row_names + list(self.header)

    def rows(self, text: TextIO) -> Iterator[tuple[int, list[str]]]:
        """Yield the header and then each row, with the line at which it begins."""
        text.seek(0)
        reader = csv.reader(
            islice(text, self.skipped, None),
            delimiter=self.delimiter,
            skipinitialspace=self.is_spaced,
            strict=True,
        )
        line = self.skipped + 1
        try:
            for row in reader:
                yield line, row
                line = self.skipped + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"line {line} has a quote that is broken ({error}): the file is cut short, or "
                f"else {_QUOTING}"
            ) from None


def read_delimited(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        # Bytes of another encoding stay distinct as escapes, and numbers hold none.
        with as_text(file, errors="backslashreplace") as text:
            layout = _layout_of(text, fields)
            if (done := (yield from _plain_rows(text, layout, fields))) is not None:
                yield from _other_rows(text, layout, fields, done)
    finally:
        csv.field_size_limit(limit)


def _layout_of(text: TextIO, fields: Fields) -> _Layout:
    top = list(islice(text, _HEADER_WITHIN))
    skipped, delimiter = _find_header(top, fields)
    layout = _Layout(skipped, delimiter, delimiter == " " or f"{delimiter} " in top[skipped])
    rows = layout.rows(text)
    names = next(rows)[1]
    header = [name.strip().removeprefix("# ") for name in names]  # np.savetxt's comment mark
    if delimiter == " " and header[0] == "#":
        del header[0]
    fields.pick(filter(None, header))
    if titles := sum(bool(line.strip(delimiter + " \r\n")) for line in top[:skipped]):
        fields.notes.append(f"passed over {plural(titles, 'line')} above the header")
    first: list[str] = next((row for _, row in rows if row), [])
    if len(first) == 1 < len(header) == len(first[0].split()):
        # np.savetxt parts cells by spaces, whatever its header has.
        layout, first = replace(layout, delimiter=" ", is_spaced=True), first[0].split()
    # A decimal comma also adds a cell, but a log-prob does not begin as a row's name does.
    is_named = len(first) == len(header) + 1 and first[-1].strip() != ""
    is_named = is_named and first[0][:1] not in "-−0"
    return replace(layout, header=tuple(header), has_row_names=is_named, first_row=tuple(first))


def _find_header(lines: list[str], fields: Fields) -> tuple[int, str]:
    """Return the line and the delimiter that name the most fields, or else give the most cells."""
    best, header = (0, 0), None
    for delimiters in (",;\t|", " "):  # spaces only if all else fails, since titles have them too
        for (number, line), delimiter in product(enumerate(lines), delimiters):
            cells = [cell.strip(' "\r\n') for cell in line[:100_000].split(delimiter)]
            known = fields.recognised(cells)
            score = (known, sum(cell[:1].isalpha() for cell in cells))
            if score > best and (known > best[0] or not known):
                best, header = score, (number, delimiter)
        if best > (0, 1):
            break
    if header is None:
        raise NoRollouts("no header was found: add a first line such as logprob,ref_logprob")
    return header


def _plain_rows(
    text: TextIO, layout: _Layout, fields: Fields
) -> Generator[Table, None, int | None]:
    """Yield blocks of plain rows. Return how many rows were read, if others remain."""
    import pandas as pd

    places = range(len(layout.names))
    if len(layout.first_row) != len(places):
        return 0
    roles = {layout.names.index(name): role for role, name in fields.used.items()}
    labels = [at for at, role in roles.items() if role in LABELS]
    # pandas fills a short row with blanks, so one in the last column must stay text, and be seen.
    gaps = {at: ["nan", "NaN"] + [""] * (at != places[-1]) for at in places if at not in labels}
    next(layout.rows(text))
    done = 0
    blocks = pd.read_csv(
        text,
        sep=layout.delimiter,
        skipinitialspace=layout.is_spaced,
        names=places,
        index_col=False,
        dtype=dict.fromkeys(labels, object),
        keep_default_na=False,
        na_values=gaps,
        skip_blank_lines=False,
        low_memory=False,
        chunksize=_CHUNK,
    )
    while True:
        try:
            block = next(blocks)
        except StopIteration:
            return None
        except pd.errors.ParserError:
            return done
        for at in [at for at in places if block[at].dtype.kind not in "biuf"]:
            is_numeric = at in roles and at not in labels
            if is_numeric or _needs_care(list(map(str, block[at].unique())), at, layout, fields):
                return done
        columns = {at: block[at].to_numpy(object if at in labels else float) for at in roles}
        yield _table(columns.__getitem__, layout, fields, partial(_data_row, done))
        done += len(block)


def _data_row(before: int, index: int) -> str:
    return f"data row {before + index + 1}"


def _needs_care(cells: list[str], at: int, layout: _Layout, fields: Fields) -> bool:
    """Tell whether a column's text may show a short row, a total, or rows inside a stray quote."""
    last = len(layout.names) - 1
    if at == last and "" in cells:
        return True
    if at == 0 and _may_label_totals(layout, fields) and any(map(is_total, cells)):
        return True
    return any(
        ("\n" in cell or "\r" in cell) and cell.count(layout.delimiter) >= last for cell in cells
    )


def _other_rows(text: TextIO, layout: _Layout, fields: Fields, done: int) -> Iterator[Table]:
    def table() -> Table:
        return _table(
            lambda at: [r[at] for r in rows], layout, fields, lambda i: f"line {lines[i]}"
        )

    names, policy = layout.names, fields.used["policy"]
    width, policy_at = max(at for at, name in enumerate(names) if name) + 1, names.index(policy)
    may_label_totals = _may_label_totals(layout, fields)
    rows: list[list[str]] = []
    lines: list[int] = []
    for line, row in islice(layout.rows(text), 1 + done, None):
        if not any(map(str.strip, row)):
            continue
        if _holds_rows(row, layout.delimiter, width, policy_at):
            raise ValueError(f"a quote at line {line} takes in the rows after it, so {_QUOTING}")
        if len(row) < width or "".join(row[len(names) :]).strip():
            raise ValueError(
                f"line {line} has {plural(len(row), 'cell')} but the header has {width}: "
                "the file is cut short, or that line is not a token's row"
            )
        if row[policy_at].strip() == policy:
            fields.notes.append(f"passed over a repeated header at line {line}")
            if [cell.strip() for cell in row] != names:
                raise ValueError(f"line {line} is another header: save one table a file")
            continue
        if may_label_totals and is_total(row[0]):
            raise ValueError(f"line {line} is a {row[0]!r} row, not a token: delete it")
        rows.append(row)
        lines.append(line)
        if len(rows) == _CHUNK:
            yield table()
            rows, lines = [], []
    if rows:
        yield table()


def _holds_rows(row: list[str], delimiter: str, width: int, policy_at: int) -> bool:
    """Tell whether several of a row's lines are each a row, as between two tokens that are `"`."""
    lines = delimiter.join(row).splitlines()
    if len(lines) == 1:
        return False
    whole = [cells for line in lines if len(cells := line.split(delimiter)) >= width]
    return sum(bool(_LOGPROB.match(cells[policy_at])) for cells in whole) > 1


def _may_label_totals(layout: _Layout, fields: Fields) -> bool:
    """Tell whether "total" in the first column would be no token: it holds ids or numbers."""
    role = next((role for role, name in fields.used.items() if name == layout.names[0]), None)
    if role is None:
        return _is_number("".join(layout.first_row[:1])) and "token" not in layout.names[0].lower()
    return role not in TOKENS


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _table(
    cells_at: Callable[[int], Any], layout: _Layout, fields: Fields, row_name: Callable[[int], str]
) -> Table:
    return table_of(
        fields,
        lambda role, name: column_of(role, name, cells_at(layout.names.index(name)), row_name),
    )
