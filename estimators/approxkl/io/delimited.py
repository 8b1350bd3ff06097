"""CSV and TSV, as programs and spreadsheets save them.

The header is the line, and the delimiter the character, that together name the most fields.

pandas then reads the rows for as long as they are plain. It is six times as fast as the csv module,
but it fills a short row with blanks, takes a broken quote in silence and knows no line numbers. So
from the first block that shows any sign of those, the csv module checks every row.
"""

import csv
import re
from collections.abc import Generator, Iterator
from itertools import islice, product
from typing import IO, Any, TextIO

from approxkl._core.storage import as_text
from approxkl._core.text import plural
from approxkl.io.columns import Place, Table, column_of, table_of
from approxkl.io.fields import LABELS, TOKENS, Fields, NoRollouts
from approxkl.io.sequences import is_total

_HEADER_WITHIN = 100  # lines
_BLOCK = 250_000  # rows
_QUOTING = "its tokens are not quoted: save it with pandas or Python's csv module"
_LONGEST_CELL = 2**31 - 1  # the most that the csv module takes everywhere
_LOGPROB = re.compile(r"\s*\[?([-−0]|nan|$)", re.IGNORECASE)  # how a cell of them begins


def read_delimited(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        # Bytes of another encoding stay distinct as escapes, and numbers hold none.
        with as_text(file, errors="backslashreplace") as text:
            sheet = _Sheet(text, fields)
            done = yield from sheet.plain_blocks()
            if done is not None:
                yield from sheet.checked_blocks(done)
    finally:
        csv.field_size_limit(limit)


class _Sheet:
    """An open file, and how it is laid out."""

    def __init__(self, text: TextIO, fields: Fields) -> None:
        self.text, self.fields = text, fields
        top = list(islice(text, _HEADER_WITHIN))
        self.above, self.delimiter = _find_header(top, fields)
        # Whether a space follows each delimiter, and so is no part of a token.
        self.is_spaced = self.delimiter == " " or f"{self.delimiter} " in top[self.above]
        rows = (row for _, row in self.rows())
        self.names = [name.strip().removeprefix("# ") for name in next(rows)]  # np.savetxt's mark
        if self.delimiter == " " and self.names[0] == "#":
            del self.names[0]
        fields.pick(filter(None, self.names))
        if titles := sum(bool(line.strip(self.delimiter + " \r\n")) for line in top[: self.above]):
            fields.notes.append(f"passed over {plural(titles, 'line')} above the header")
        first = next(filter(None, rows), [""])
        if len(first) == 1 < len(self.names) == len(first[0].split()):
            # np.savetxt parts cells by spaces, whatever its header has.
            self.delimiter, self.is_spaced, first = " ", True, first[0].split()
        # R's header leaves out the column of row names. A decimal comma also adds a cell, but a
        # log-prob does not begin as a row's name does.
        if len(first) == len(self.names) + 1 and first[-1].strip() and first[0][:1] not in "-−0":
            self.names.insert(0, "")
        self.starts_plain = len(first) == len(self.names)
        self.roles = {self.names.index(name): role for role, name in fields.used.items()}
        # "Total" in the first column is a token only if that column may hold tokens.
        if 0 in self.roles:
            self.may_have_totals = self.roles[0] not in TOKENS
        else:
            self.may_have_totals = _is_number(first[0]) and "token" not in self.names[0].lower()

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the header and then each row, with the line at which it begins."""
        self.text.seek(0)
        lines, line = islice(self.text, self.above, None), self.above + 1
        reader = csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=True
        )
        try:
            for row in reader:
                yield line, row
                line = self.above + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"line {line} has a quote that is broken ({error}): the file is cut short, or "
                f"else {_QUOTING}"
            ) from None

    def plain_blocks(self) -> Generator[Table, None, int | None]:
        """Yield blocks of plain rows. Return how many rows were read, if others remain."""
        import pandas as pd

        if not self.starts_plain:
            return 0
        places, done = range(len(self.names)), 0
        labels = {at: object for at, role in self.roles.items() if role in LABELS}
        gaps = {at: ["nan", "NaN", ""] for at in places if at not in labels}
        if places[-1] in gaps:  # a blank there may be a short row, so it must stay text and be seen
            gaps[places[-1]].remove("")
        next(self.rows())
        blocks = pd.read_csv(
            self.text,
            sep=self.delimiter,
            skipinitialspace=self.is_spaced,
            names=places,
            index_col=False,
            dtype=labels,
            keep_default_na=False,
            na_values=gaps,
            skip_blank_lines=False,
            low_memory=False,
            chunksize=_BLOCK,
        )
        try:
            for block in blocks:
                if not all(self._is_plain(at, block[at]) for at in places):
                    return done
                columns = {at: block[at].to_numpy(labels.get(at, float)) for at in self.roles}
                yield self._table(columns, lambda row: f"data row {done + row + 1}")  # noqa: B023
                done += len(block)
        except pd.errors.ParserError:
            return done
        return None

    def _is_plain(self, at: int, column: Any) -> bool:
        """Tell that a column shows no short row, no total, and no rows inside a stray quote."""
        if column.dtype.kind in "biuf":
            return True
        if at in self.roles and self.roles[at] not in LABELS:
            return False
        cells, last = list(map(str, column.unique())), len(self.names) - 1
        if at == last and "" in cells:
            return False
        if at == 0 and self.may_have_totals and any(map(is_total, cells)):
            return False
        with_lines = (cell for cell in cells if "\n" in cell or "\r" in cell)
        return all(cell.count(self.delimiter) < last for cell in with_lines)

    def checked_blocks(self, done: int) -> Iterator[Table]:
        rows = self._checked_rows(done)
        while block := list(islice(rows, _BLOCK)):
            columns = {at: [row[at] for _, row in block] for at in self.roles}
            yield self._table(columns, lambda row: f"line {block[row][0]}")
            del block, columns  # before the next are read

    def _checked_rows(self, done: int) -> Iterator[tuple[int, list[str]]]:
        """Pass over what is harmless, and name the line of anything else."""
        names, policy = self.names, self.fields.used["policy"]
        width, policy_at = max(at for at, name in enumerate(names) if name) + 1, names.index(policy)
        for line, row in islice(self.rows(), 1 + done, None):
            if not any(map(str.strip, row)):
                continue
            if _holds_rows(row, self.delimiter, width, policy_at):
                raise ValueError(
                    f"a quote at line {line} takes in the rows after it, so {_QUOTING}"
                )
            if len(row) < width or "".join(row[len(names) :]).strip():
                raise ValueError(
                    f"line {line} has {plural(len(row), 'cell')} but the header has {width}: "
                    "the file is cut short, or that line is not a token's row"
                )
            if row[policy_at].strip() == policy:
                if [cell.strip() for cell in row] != names:
                    raise ValueError(f"line {line} is another header: save one table a file")
                self.fields.notes.append(f"passed over a repeated header at line {line}")
            elif self.may_have_totals and is_total(row[0]):
                raise ValueError(f"line {line} is a {row[0]!r} row, not a token: delete it")
            else:
                yield line, row

    def _table(self, columns: dict[int, Any], row_name: Place) -> Table:
        return table_of(
            self.fields,
            lambda role, name: column_of(role, name, columns[self.names.index(name)], row_name),
        )


def _find_header(lines: list[str], fields: Fields) -> tuple[int, str]:
    """Return the line and the delimiter that name the most fields, or else give the most cells."""
    best, header = (0, 0), None
    for delimiters in (",;\t|", " "):  # spaces only if all else fails, since titles have them too
        for (number, line), delimiter in product(enumerate(lines), delimiters):
            cells = [cell.strip(' "\r\n') for cell in line[:100_000].split(delimiter)]
            known = fields.count_roles(cells)
            score = (known, sum(cell[:1].isalpha() for cell in cells))
            if score > best and (known > best[0] or not known):
                best, header = score, (number, delimiter)
        if best > (0, 1):
            break
    if header is None:
        raise NoRollouts("no header was found: add a first line such as logprob,ref_logprob")
    return header


def _holds_rows(row: list[str], delimiter: str, width: int, policy_at: int) -> bool:
    """Tell whether several of a row's lines are each a row, as between two tokens that are `"`."""
    lines = delimiter.join(row).splitlines()
    if len(lines) == 1:
        return False
    whole = [cells for line in lines if len(cells := line.split(delimiter)) >= width]
    return sum(bool(_LOGPROB.match(cells[policy_at])) for cells in whole) > 1


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True
