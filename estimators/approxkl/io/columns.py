"""What every file format is read into: columns with one value, or one list, for each row."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from approxkl._arrays import Floats, to_numpy
from approxkl.io.fields import LABELS, MASKS, TOKENS, Fields

MAX_POSITIONS = 50_000_000

_SMALL: dict[str, type] = dict.fromkeys(MASKS, bool) | dict.fromkeys(
    ("position", "step", *LABELS), np.int32
)
_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "<na>")
_WORDS = dict.fromkeys(_MISSING, "nan") | {"true": "1", "false": "0", "yes": "1", "no": "0"}
_NUMPY_SCALAR = re.compile(r"np\.(?:\w+\((.+)\)|(true|false)_)")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:\.\d{3})+,\d+)")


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


Table: TypeAlias = dict[str, Column]  # by role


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


def table_of(fields: Fields, read: Callable[[str, str], Column]) -> Table:
    """Read each field in use, given its role and name. An optional one may fail, with a note."""
    table: Table = {}
    for role, name in list(fields.used.items()):
        try:
            column = read(role, name)
            rows = len(table.get("policy", column))
            is_shared = role in ("step", "on_policy", "format") and column.values.size > 0
            if is_shared and np.ptp(column.values * 1) == 0:
                column = Column(np.broadcast_to(column.values[0], rows))
            if role == "step" and column.lengths is not None:
                raise ValueError(f"{name} must be one number in every row")
            # Tokens that fit no row can still show that two files score different text.
            if len(column) != rows and not (fields.only and role in TOKENS):
                policy = fields.used["policy"]
                raise ValueError(f"{name} has {len(column):,} rows but {policy} has {rows:,}")
            column = _compact(role, column)
            if role in MASKS[1:] and column.values.dtype != bool:
                raise ValueError(f"{name} holds values other than 0 and 1, so it is no mask")
            table[role] = column
        except ValueError as error:
            if role in ("sequence", "position") and table["policy"].lengths is None:
                raise  # rows of tokens cannot be gathered without it
            fields.set_aside(role, error)
    return table


def _compact(role: str, column: Column) -> Column:
    """Hold counters in small types: in rows of tokens they would outweigh the log-probs."""
    values = column.values
    if role not in _SMALL or values.dtype.kind not in "iuf":
        return column
    with np.errstate(invalid="ignore"):
        small: Floats = values.astype(_SMALL[role])
    return replace(column, values=small) if np.array_equal(small, values) else column


def check_size(name: str, positions: int) -> None:
    if positions > MAX_POSITIONS:
        raise ValueError(
            f"{name} has {positions:,} positions, past the limit of {MAX_POSITIONS:,}: "
            "split the file, or save fewer sequences"
        )


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def column_of(role: str, name: str, data: Any, row_name: Callable[[int], str]) -> Column:
    """Read an array or a list. `row_name` says where a row is, for messages."""
    lengths, first = None, data if hasattr(data, "shape") else next(iter(data), None)
    stored_as = str(getattr(first, "dtype", "")).removeprefix("torch.")
    if hasattr(data, "shape") and stored_as == "object" and role not in LABELS:
        data, first = data.tolist(), data[0] if len(data) else None
    if isinstance(first, str) and first.startswith("[") and role not in LABELS:
        data = _lists_in(data, lambda row: f"{name} at {row_name(row)}")
    if hasattr(data, "shape"):
        data = data if isinstance(data, np.ndarray) else to_numpy(data)
        if data.ndim == 3 and 1 in data.shape[1:]:
            data = data.reshape(len(data), data.shape[1] * data.shape[2])
        if data.ndim > 2:
            raise ValueError(extra_axis(f"{name}, of shape {data.shape},"))
        lengths = np.full(len(data), data.shape[1]) if data.ndim == 2 else None
        data = data.ravel()
    elif any(map(is_list, data)):
        if (stray := next((i for i, row in enumerate(data) if not is_list(row)), None)) is not None:
            raise ValueError(f"{name} is not a list at {row_name(stray)}, as it is elsewhere")
        rows = [_items_of(row) for row in data]
        lengths, data = np.array(list(map(len, rows))), list(chain.from_iterable(rows))
    if role in LABELS:
        if not isinstance(data, np.ndarray):
            refuse_pickles(name, data)
            data = np.fromiter((v.item() if hasattr(v, "item") else v for v in data), object)
        return Column(data, lengths)

    def place(index: int) -> str:
        row = index if lengths is None else int(lengths.cumsum().searchsorted(index, "right"))
        return f"{name} at {row_name(row)}"

    return Column(_numbers(data, place), lengths, stored_as)


def refuse_pickles(name: str, values: Iterable[Any]) -> None:
    if Unloaded in set(map(type, values)):
        raise ValueError(
            f"{name} holds pickled objects, which are never loaded: save plain arrays, or JSON "
            "Lines for text and for rows of unequal lengths"
        )


def extra_axis(what: str) -> str:
    return (
        f"{what} has several values for each token: save only the drawn token's, "
        "without its id, the top tokens or the rest of the vocabulary"
    )


def _items_of(row: Any) -> Any:
    if len(row) == 1 and is_list(row[0]):  # a batch of one
        row = row[0]
    return row.tolist() if hasattr(row, "shape") else row


def _lists_in(cells: Iterable[Any], place: Callable[[int], str]) -> list[list[str]]:
    """Read lists that were written into cells, by Python, NumPy, JSON or a spreadsheet."""
    texts = []
    for row, cell in enumerate(cells):
        if not (text := str(cell).strip()).endswith("]") or "..." in text:
            raise ValueError(f"{place(row)} is a list cut short: save lists as Parquet or JSON")
        if "[" in (text := text.lstrip("[").rstrip("]").strip()):
            raise ValueError(extra_axis(place(row)))
        texts.append(text)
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


def _numbers(data: Sequence[Any] | Floats, place: Callable[[int], str]) -> Floats:
    if isinstance(data, np.ndarray) and data.dtype.kind not in "OUS":
        values = to_numpy(data)
        return values.astype(np.float32) if values.dtype.name.endswith("float16") else values
    try:
        return np.array(data, float).reshape(len(data))
    except (ValueError, TypeError, OverflowError):
        pass
    if (nested := next((at for at, item in enumerate(data) if is_list(item)), None)) is not None:
        raise ValueError(extra_axis(place(nested)))
    # Only words, and numbers as spreadsheets or NumPy's repr write them, come this far.
    cells = list(map(str, data))
    numbers, first_with = dict.fromkeys(cells, 0.0), dict[str, str]()
    for cell in numbers:
        text = cell.strip().replace("−", "-").lower()
        if found := _NUMPY_SCALAR.fullmatch(text):
            text = found[1] or found[2]
        if _GROUPED.fullmatch(text):
            text = text.replace(min(",.", key=text.find), "")
        for mark in ",.":
            if mark in text:
                first_with.setdefault(mark, cell)
        try:
            numbers[cell] = float(_WORDS.get(text, text).replace(",", "."))
        except ValueError:
            raise ValueError(
                f"{place(cells.index(cell))} is {cell[:40]!r}, which is no number"
            ) from None
    if len(first_with) == 2:
        comma, point = (cells.index(first_with[mark]) for mark in ",.")
        raise ValueError(
            f"{place(comma)} is {data[comma]!r} but {place(point)} is {data[point]!r}, so the "
            "decimal mark is ambiguous: use one mark, and no thousands separator"
        )
    return np.fromiter(map(numbers.__getitem__, cells), float, len(cells))


def joined(tables: Iterable[Table]) -> Table:
    """Join the roles that all have, a table at a time, so that only one copy is held."""
    tables = iter(tables)
    first = next(tables)
    if (second := next(tables, None)) is None:
        return dict(first)
    whole = {role: _Growing(column) for role, column in first.items()}
    for table in chain([second], tables):
        whole = {role: one for role, one in whole.items() if role in table}
        for role, one in whole.items():
            one.extend(role, table[role])
    return {role: one.column() for role, one in whole.items()}


class _Growing:
    """A column kept in a bytearray, or a list if it holds objects, since those grow in place."""

    def __init__(self, first: Column) -> None:
        self.first, self.dtype = first, first.values.dtype
        self.lengths: list[Any] = [first.lengths]
        self.items = self._stored(first.values)

    def _stored(self, values: Floats) -> Any:
        values = values.astype(self.dtype, copy=False)
        return values.tolist() if self.dtype.hasobject else bytearray(values.tobytes())

    def _values(self) -> Floats:
        read: Any = np.fromiter if self.dtype.hasobject else np.frombuffer
        return np.asarray(read(self.items, self.dtype))

    def extend(self, role: str, more: Column) -> None:
        if (self.first.lengths is None) != (more.lengths is None):
            raise ValueError(f"the {role} is a list in some rows and a single value in others")
        if (dtype := np.result_type(self.dtype, more.values)) != self.dtype:
            values, self.dtype = self._values(), dtype
            self.items = self._stored(values)
        self.items += self._stored(more.values)
        self.lengths.append(more.lengths)

    def column(self) -> Column:
        lengths = None if self.first.lengths is None else np.concatenate(self.lengths)
        return Column(self._values(), lengths, self.first.stored_as)
