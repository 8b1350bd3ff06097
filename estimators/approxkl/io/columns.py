"""The one shape that every format is read into: a table of columns, by role.

A column has one value for each row, or one list. Lists are stored flat, beside their lengths, so
that rows of unequal lengths need no padding until the very end. Large files arrive as several
tables, a block of rows in each, which `joined` puts together.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from approxkl._arrays import Floats, to_numpy
from approxkl.io.fields import HEADS, LABELS, MASKS, TOKENS, Fields, refusal

MAX_POSITIONS = 50_000_000
MB = 10**6
MAX_UNPACKED = 2000 * MB

Place: TypeAlias = Callable[[int], str]  # says where an index is in the file, for a message

_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "<na>")
_WORDS = dict.fromkeys(_MISSING, "nan") | {"true": "1", "false": "0", "yes": "1", "no": "0"}
_NUMPY_SCALAR = re.compile(r"np\.(?:\w+\((.+)\)|(true|false)_)")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:\.\d{3})+,\d+)")  # 1,234.5
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")


@dataclass(frozen=True)
class Column:
    values: Floats  # flat
    lengths: Floats | None = None  # of each row's list, if the rows hold lists
    stored_as: str = ""  # the type in the file, if it names one

    def __len__(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def take(self, is_kept: Floats) -> "Column":
        if self.lengths is None:
            return replace(self, values=self.values[is_kept])
        values = self.values[is_kept.repeat(self.lengths)]
        return replace(self, values=values, lengths=self.lengths[is_kept])

    def row_of(self, index: int) -> int:
        if self.lengths is None:
            return index
        return int(self.lengths.cumsum().searchsorted(index, "right"))

    def padded(self) -> Floats:
        values, lengths = self.values, self.lengths
        if lengths is None:
            return values
        if np.ptp(lengths) == 0:
            return values.reshape(lengths.size, lengths[0])
        padded = np.zeros((lengths.size, lengths.max()), values.dtype)
        padded[np.arange(lengths.max()) < lengths[:, None]] = values
        return padded

    def labels(self) -> Floats:
        """Return whole numbers if every row is written as one, and else the rows' own text."""
        if self.lengths is not None:  # a prompt saved as its tokens, or as a chat
            pieces = np.split(self.values, self.lengths.cumsum()[:-1])
            return np.array([str(piece.tolist()) for piece in pieces], object)
        if self.values.dtype.kind in "iu":
            return self.values
        texts = ["" if v is None or v != v else str(v).strip() for v in self.values.tolist()]
        if all(map(_WHOLE.fullmatch, set(texts))):
            return np.array([text.removesuffix(".0") for text in texts]).astype(int)
        return np.array(texts, object)


class Table(dict[str, Column]):
    """Columns by role. A table may fill most of the memory, so it is changed in place."""

    def __init__(self, fields: Fields, columns: Mapping[str, Column]) -> None:
        super().__init__(columns)
        self.fields = fields

    def name(self, role: str) -> str:
        return self.fields.used[role]

    def note(self, note: str) -> None:
        self.fields.notes.append(note)

    def set_aside(self, role: str, cause: object) -> None:
        self.fields.set_aside(role, cause)
        del self[role]

    def take(self, is_kept: Floats) -> dict[str, Column]:
        return {role: column.take(is_kept) for role, column in self.items()}


class Unloaded:
    """Stands in for a pickled object, whose own class is never imported or run."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __repr__(self) -> str:
        return "a pickled object"


def check_size(name: str, positions: int) -> None:
    if positions > MAX_POSITIONS:
        raise ValueError(
            f"{name} has {positions:,} positions, past the limit of {MAX_POSITIONS:,}: "
            "split the file, or save fewer sequences"
        )


def check_bytes(what: str, size: int, limit: int = MAX_UNPACKED) -> None:
    if size > limit:
        raise ValueError(
            f"{what} is {size / MB:,.0f} MB, past the limit of {limit // MB:,} MB: split it"
        )


def refuse_pickles(name: str, values: Iterable[Any]) -> None:
    if Unloaded in set(map(type, values)):
        raise ValueError(
            f"{name} holds pickled objects, which are never loaded: save plain arrays, or JSON "
            "Lines for text and for rows of unequal lengths"
        )


def extra_axis(what: str) -> ValueError:
    return ValueError(
        f"{what} has several values for each token: save only the drawn token's, "
        "without its id, the top tokens or the rest of the vocabulary"
    )


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def table_of(fields: Fields, read: Callable[[str, str], Column]) -> Table:
    """Read each field in use, given its role and name. An optional one may fail, with a note."""
    table = Table(fields, {})
    for role, name in list(fields.used.items()):
        try:
            table[role] = _checked(role, read(role, name), table)
        except ValueError as error:
            if role in ("sequence", "position") and table["policy"].lengths is None:
                raise  # rows of tokens cannot be gathered without it
            fields.set_aside(role, error)
    return table


def _checked(role: str, column: Column, table: Table) -> Column:
    name, rows = table.name(role), len(table.get("policy", column))
    may_be_shared = role in ("step", "on_policy", "format") and column.values.size > 0
    if may_be_shared and (column.values == column.values[0]).all():
        column = Column(np.broadcast_to(column.values[0], rows))
    if role == "step" and column.lengths is not None:
        raise ValueError(f"{name} must be one number in every row")
    # Tokens that fit no row can still show that two files score different text.
    if len(column) != rows and not (table.fields.only and role in TOKENS):
        raise ValueError(f"{name} has {len(column):,} rows but {table.name('policy')} has {rows:,}")
    if role in (*MASKS, *LABELS, "position", "step") and column.values.dtype.kind in "iuf":
        # In rows of tokens, 64-bit counters would outweigh the log-probs.
        with np.errstate(invalid="ignore"):
            small: Floats = column.values.astype(bool if role in MASKS else np.int32)
        if np.array_equal(small, column.values):
            column = replace(column, values=small)
    if role in MASKS[1:] and column.values.dtype != bool:
        raise ValueError(f"{name} holds values other than 0 and 1, so it is no mask")
    return column


def column_of(role: str, name: str, data: Any, row_name: Place) -> Column:
    """Read an array or a list, whose first axis is the rows."""
    typed = data if hasattr(data, "shape") else next(iter(data), None)
    stored_as = str(getattr(typed, "dtype", "")).removeprefix("torch.")
    if role in HEADS and hasattr(data, "shape") and len(data.shape) == 3:
        data = data.reshape(len(data), -1)
    if role not in LABELS:
        if hasattr(data, "shape") and stored_as == "object":
            data = data.tolist()
        # Several cells decide, since the first may be in a row of units.
        top = [] if hasattr(data, "shape") else data[:9]
        lists = sum(isinstance(cell, str) and cell.startswith("[") for cell in top)
        if lists and 2 * lists >= len(top):
            data = _lists_in(data, lambda row: f"{name} at {row_name(row)}")
    flat = Column(*_flattened(name, data, row_name))
    if role not in LABELS:
        numbers = _numbers(flat.values, lambda index: f"{name} at {row_name(flat.row_of(index))}")
        return Column(numbers, flat.lengths, stored_as)
    if isinstance(flat.values, np.ndarray):
        return flat
    refuse_pickles(name, flat.values)
    labels = (value.item() if hasattr(value, "item") else value for value in flat.values)
    return Column(np.fromiter(labels, object), flat.lengths)


def _flattened(name: str, data: Any, row_name: Place) -> tuple[Any, Floats | None]:
    """Return all the items, and how many each row has if it is a list."""
    if hasattr(data, "shape"):
        data = data if isinstance(data, np.ndarray) else to_numpy(data)
        if data.ndim == 3 and 1 in data.shape[1:]:
            data = data.reshape(len(data), data.shape[1] * data.shape[2])
        if data.ndim > 2:
            raise extra_axis(f"{name}, of shape {data.shape},")
        return data.ravel(), np.full(len(data), data.shape[1]) if data.ndim == 2 else None
    if not any(map(is_list, data)):
        return data, None
    rows = []
    for index, row in enumerate(data):
        if not is_list(row):
            raise ValueError(f"{name} is not a list at {row_name(index)}, as it is elsewhere")
        if len(row) == 1 and is_list(row[0]):  # a batch of one
            row = row[0]
        rows.append(row.tolist() if hasattr(row, "shape") else row)
    return list(chain.from_iterable(rows)), np.array(list(map(len, rows)))


def _lists_in(cells: Iterable[Any], place: Place) -> list[list[str]]:
    """Read lists that were written into cells, by Python, NumPy, JSON or a spreadsheet."""
    texts = [str(cell).strip() for cell in cells]
    for row, text in enumerate(texts):
        if not text.startswith("["):
            raise ValueError(f"{place(row)} is {text[:40]!r}, but other rows hold lists")
        if not text.endswith("]") or "..." in text:
            raise ValueError(f"{place(row)} is a list cut short: save lists as Parquet or JSON")
        texts[row] = text.lstrip("[").rstrip("]").strip()
        if "[" in texts[row]:
            raise extra_axis(place(row))
    separator = r"[\s;,]+"
    if not any("." in text for text in texts):  # so a comma before a digit may be a decimal mark
        if any(re.search(r"[\s;]", text) for text in texts):
            separator = r"(?:[\s;]|,(?!\d))+"
        elif rows := [row for row, text in enumerate(texts) if re.search(r"[-−]\d+,\d", text)]:
            raise ValueError(
                f"in {place(rows[0])}, a comma may part two values or be a decimal mark: "
                "write numbers with a point"
            )
    return [list(filter(None, re.split(separator, text))) for text in texts]


def _numbers(data: Sequence[Any] | Floats, place: Place) -> Floats:
    if isinstance(data, np.ndarray) and data.dtype.kind not in "OUS":
        values = to_numpy(data)
        return values.astype(np.float32) if values.dtype.name.endswith("float16") else values
    try:
        return np.array(data, float).reshape(len(data))
    except (ValueError, TypeError, OverflowError):
        pass
    for index, item in enumerate(data):
        if is_list(item):
            raise extra_axis(place(index))
    # Only words, and numbers as spreadsheets or NumPy's repr write them, come this far.
    cells = list(map(str, data))
    numbers = dict.fromkeys(cells, 0.0)
    first_with: dict[str, str] = {}  # each decimal mark
    for cell in numbers:
        text = _bare_number(cell)
        for mark in ",.":
            if mark in text:
                first_with.setdefault(mark, cell)
        try:
            numbers[cell] = float(text.replace(",", "."))
        except ValueError:
            where = place(cells.index(cell))
            raise ValueError(f"{where} is {cell[:40]!r}, which is no number") from None
    if len(first_with) == 2:
        comma, point = (cells.index(first_with[mark]) for mark in ",.")
        raise ValueError(
            f"{place(comma)} is {data[comma]!r} but {place(point)} is {data[point]!r}, so the "
            "decimal mark is ambiguous: use one mark, and no thousands separator"
        )
    return np.fromiter(map(numbers.__getitem__, cells), float, len(cells))


def _bare_number(cell: str) -> str:
    """Spell a cell as Python does, but for its decimal mark."""
    text = cell.strip().replace("−", "-").lower()
    if scalar := _NUMPY_SCALAR.fullmatch(text):
        text = scalar[1] or scalar[2]
    if _GROUPED.fullmatch(text):
        text = text.replace(min(",.", key=text.find), "")
    return _WORDS.get(text, text)


def joined(tables: Iterable[Table]) -> Table:
    """Join the roles that all have, a table at a time, so that only one copy is held."""
    tables = iter(tables)
    first, second = next(tables), next(tables, None)
    if second is None:
        return first
    whole = {role: _Growing(column) for role, column in first.items()}
    for table in chain([second], tables):
        whole = {role: column for role, column in whole.items() if role in table}
        for role, column in whole.items():
            if (first[role].lengths is None) != (table[role].lengths is None):
                cause = f"the {role} is a list in some rows and a single value in others"
                raise ValueError(refusal(table.fields.path, cause, table.fields.found))
            column.extend(table[role])
    return Table(first.fields, {role: column.finished() for role, column in whole.items()})


class _Growing:
    """A column kept in a bytearray, or a list if it holds objects, since those grow in place.

    To concatenate the blocks instead would take half as much memory again.
    """

    def __init__(self, first: Column) -> None:
        self.dtype, self.stored_as = first.values.dtype, first.stored_as
        self.lengths: list[Any] = [first.lengths]
        self.items = self._stored(first.values)

    def _stored(self, values: Floats) -> Any:
        values = values.astype(self.dtype, copy=False)
        return values.tolist() if self.dtype.hasobject else bytearray(values.tobytes())

    def _values(self) -> Floats:
        read: Any = np.fromiter if self.dtype.hasobject else np.frombuffer
        return np.asarray(read(self.items, self.dtype))

    def extend(self, more: Column) -> None:
        if (dtype := np.result_type(self.dtype, more.values)) != self.dtype:
            values, self.dtype = self._values(), dtype
            self.items = self._stored(values)
        self.items += self._stored(more.values)
        self.lengths.append(more.lengths)

    def finished(self) -> Column:
        lengths = None if self.lengths[0] is None else np.concatenate(self.lengths)
        return Column(self._values(), lengths, self.stored_as)
