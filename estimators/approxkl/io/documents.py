"""Nested dicts and lists, as JSON and `torch.save` store them.

Somewhere in such a document are the rollouts, in one of two shapes: *arrays* by name, whose first
axis is the rows; or a list of *records*, each of which holds a token, a sequence or a batch.
Or else it holds servers' replies, which `reply_files` reads.
"""

import importlib
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import IO, Any, TextIO, TypeAlias

import numpy as np

from approxkl._core import checks
from approxkl._core.storage import as_text
from approxkl.io.columns import (
    Column,
    Table,
    Unloaded,
    check_bytes,
    column_of,
    is_list,
    refuse_pickles,
    table_of,
)
from approxkl.io.fields import NAMES, Fields, NoRollouts
from approxkl.io.reply_files import holds_replies, read_replies

BLOCK = 1_000_000  # tokens that are read at a time

Record: TypeAlias = dict[str, Any]

_SIDES = ("policy", "reference", "sampler")
# torch's unpickler puts items only into a true dict or list.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda *_: [],
    "builtins.bytes": lambda *_: b"",  # which pickle calls only for an empty string of them
}
_AN_ARRAY = "it begins a JSON array, not a record: name the file .json"
_CURE = "save a plain dict of tensors or arrays, with torch.save's defaults"


def read_document(document: Any, fields: Fields) -> Iterator[Table]:
    """Find the rollouts in nested dicts and lists: its own arrays, or a list of records in it."""
    document = _unnested({"": document}).get("", document)  # rows may be keyed by their numbers
    if isinstance(document, list | tuple):
        yield from _read_records(((f"record {i}", one) for i, one in enumerate(document)), fields)
        return
    if not isinstance(document, Mapping):
        raise NoRollouts("it holds no named fields: save a dict with logprob and ref_logprob")
    flat = _without_none(_unnested(document))
    if is_list(flat.get("columns")) and is_list(flat.get("data")):  # pandas' orient="split"
        flat = {"data": [dict(zip(flat["columns"], row, strict=True)) for row in flat["data"]]}
    sides_in = {
        name: fields.count_roles(_unnested(value[0]), _SIDES)
        for name, value in flat.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    most = max(sides_in.values(), default=0)
    if most <= fields.count_roles(flat, _SIDES):
        policy = fields.pick(flat)["policy"]
        if not is_list(flat[policy]):
            raise NoRollouts(f"{policy} is a single value, not a list of log-probs")
        yield read_arrays(flat.__getitem__, fields)
        return
    best, *others = (name for name, count in sides_in.items() if count == most)
    if others:
        raise ValueError(f"both {best} and {others[0]} hold rollouts: save each in its own file")
    shared = {name: value for name, value in flat.items() if not is_list(value)}
    records = [shared | one if isinstance(one, dict) else one for one in flat[best]]
    yield from read_document(records, fields)


def read_arrays(load: Callable[[str], Any], fields: Fields) -> Table:
    """Read fields whose first axis is the rows. A single value stands for every row."""
    rows = 0

    def read(role: str, name: str) -> Column:
        nonlocal rows
        data = load(name)
        refuse_pickles(name, [data])
        if role == "policy":
            if not is_list(data):
                raise ValueError(f"{name} is a single value, not a list of log-probs")
            rows = len(data)
        return column_of(role, name, data if is_list(data) else [data] * rows, "row {}".format)

    return table_of(fields, read)


def _read_records(records: Iterable[tuple[str, Any]], fields: Fields) -> Iterator[Table]:
    rows: list[tuple[str, Record]] = []

    def read(role: str, name: str) -> Column:
        return column_of(role, name, [row[name] for _, row in rows], lambda row: rows[row][0])

    size = 0
    for place, row in _rows(records, fields):
        rows.append((place, {name: row[name] for name in fields.used.values()}))
        policy = row[fields.used["policy"]]
        size += 10 + (len(policy) if is_list(policy) else 0)  # a row weighs about as ten tokens
        if size > BLOCK:
            yield table_of(fields, read)
            rows, size = [], 0
    if rows:
        yield table_of(fields, read)


def _rows(records: Iterable[tuple[str, Any]], fields: Fields) -> Iterator[tuple[str, Record]]:
    """Yield each token or sequence with its place. The first record decides the fields."""
    seen: set[str] = set()
    for place, nested in records:
        is_first = not fields.used
        if not isinstance(nested, dict):
            kind = NoRollouts if is_first else ValueError
            raise kind(f"{place} has no named fields: save logprob and ref_logprob in each")
        record = _unnested(nested)
        if _holds_lists(record, fields):  # else None is a token's missing value, not a field's
            record = _without_none(record)
        if is_first:
            fields.pick(record)
        elif not record.keys() <= seen:
            extra = ", ".join(name for name in record if name not in seen)
            for role in NAMES:
                if fields.count_roles(record, [role]) > fields.count_roles(seen, [role]):
                    fields.set_aside(role, f"{place} has {extra}, which the first record lacks")
        seen.update(record)
        for role, name in list(fields.used.items()):
            if name not in record:
                fields.set_aside(role, f"{place} lacks {name}, which the first record has")
        policy = record[fields.used["policy"]]
        if is_list(policy) and len(policy) and is_list(policy[0]):
            if is_first:
                _refuse_column_vector(record, fields, place)
            yield from ((place, row) for row in _rows_of_batch(record, fields, place))
        else:
            yield place, record


def _refuse_column_vector(batch: Record, fields: Fields, place: str) -> None:
    name, labels = fields.used["policy"], map(fields.used.get, ("group", "sequence"))
    has_labels = any(is_list(batch[label]) for label in labels if label)
    is_column = len(batch[name]) > 1 and all(is_list(row) and len(row) == 1 for row in batch[name])
    if is_column and not has_labels:
        raise ValueError(
            f"{name} at {place} has shape ({len(batch[name])}, 1): drop the last axis if "
            "it is one sequence, or add a list of groups if each token is its own"
        )


def _rows_of_batch(batch: Record, fields: Fields, place: str) -> list[Record]:
    count, columns = len(batch[fields.used["policy"]]), {}
    for role, name in list(fields.used.items()):
        column = batch[name]
        if not is_list(column):
            columns[name] = [column] * count
        elif len(column) == count:
            columns[name] = column
        elif role == "step" and len(column) == 1:
            columns[name] = [column[0]] * count
        else:
            fields.set_aside(role, f"{name} has {len(column)} rows at {place}, not {count}")
    return [{name: column[row] for name, column in columns.items()} for row in range(count)]


def _holds_lists(record: Record, fields: Fields) -> bool:
    if fields.used:
        return is_list(record.get(fields.used["policy"]))
    return bool(fields.count_roles([name for name in record if is_list(record[name])], _SIDES))


def _without_none(record: Record) -> Record:
    """Trainers set a field that they have no use for to None."""
    return {name: value for name, value in record.items() if value is not None}


def _unnested(record: Mapping[Any, Any], prefix: str = "") -> Record:
    """Name what is nested as in `batch.logprob`."""
    flat: Record = {}
    for key, value in record.items():
        if not isinstance(value, dict):
            flat[f"{prefix}{key}"] = value
        elif value and all(str(row).isdigit() for row in value):  # a column, as pandas saves it
            flat[f"{prefix}{key}"] = [value[row] for row in sorted(value, key=int)]
        else:
            flat |= _unnested(value, f"{prefix}{key}.")
    return flat


def read_json(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    with as_text(file, errors="backslashreplace") as text:
        try:
            document = json.load(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise _broken_json(error, error.lineno) from None
            text.seek(0)  # it is JSON Lines by another name
            yield from _read_lines(text, fields)
            return
        if _holds_replies(document, fields):
            yield read_replies([("", document)], fields)
        else:
            yield from read_document(document, fields)


def read_json_lines(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    with as_text(file, errors="backslashreplace") as text:
        yield from _read_lines(text, fields)


def _read_lines(text: TextIO, fields: Fields) -> Iterator[Table]:
    lines = _lines(text)
    for place, first in lines:
        records = chain([(place, first)], lines)
        if _holds_replies(first, fields):
            yield read_replies(records, fields)
        elif isinstance(first, list):
            raise ValueError(_AN_ARRAY)
        else:
            yield from _read_records(records, fields)


def _holds_replies(value: Any, fields: Fields) -> bool:
    """A trainer's dump may keep its server's reply beside its own fields, which then come first."""
    record = value[0] if isinstance(value, list) and value else value
    is_a_dump = isinstance(record, dict) and _holds_lists(_unnested(record), fields)
    return not is_a_dump and holds_replies(value)


def _lines(text: TextIO) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text, 1):
        if line := line.strip("\ufeff \t\r\n"):
            try:
                yield f"line {number}", json.loads(line, object_pairs_hook=_without_repeats)
            except json.JSONDecodeError as error:
                if number == 1 and line.startswith("["):
                    raise ValueError(_AN_ARRAY) from None
                raise _broken_json(error, number) from None


def _broken_json(error: json.JSONDecodeError, line: int) -> ValueError:
    return ValueError(
        f"line {line} is not valid JSON ({error.msg}, column {error.colno}): "
        "fix that line, or save the file again if it was cut short"
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    record: Record = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} appears twice in one record: keep one")
        record[key] = value
    return record


def read_torch(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    """Read what `torch.save` wrote, without running any of the file's code.

    torch's restricted unpickler builds the tensors. Every other class is replaced by a stand-in
    that only keeps its arguments, from which NumPy's arrays are then rebuilt.
    """
    torch = checks.require("torch", extra="torch", purpose="reading .pt")
    if torch.__version__ < "2.10":
        raise ValueError("torch before 2.10 can run code from a .pt file: upgrade it, or use .npz")
    _check_archive(file)
    try:
        with torch.serialization.safe_globals(_stand_ins(file.name, torch)):
            document = _rebuilt(torch.load(file, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        cause = error.__context__ or error  # without torch's advice to trust the file
        raise ValueError(f"torch cannot load it safely ({cause}): {_CURE}") from None
    return read_document(document, fields)


def _check_archive(file: IO[bytes]) -> None:
    start = file.read(2)
    file.seek(0)
    if zipfile.is_zipfile(file.name):
        with zipfile.ZipFile(file.name) as archive:
            check_bytes("unpacked, it", sum(member.file_size for member in archive.infolist()))
            names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            start = archive.open(names[0]).read(2) if names else b""
    if len(start) < 2 or not start.startswith(pickle.PROTO):
        raise ValueError("it is damaged or cut short, or torch.save did not write it")
    if start[1] > 3:
        raise ValueError(
            f"it has pickle protocol {start[1]}, which torch cannot load safely: {_CURE}"
        )


def _stand_ins(path: str, torch: Any) -> list[tuple[Callable[..., Any], str]]:
    if not zipfile.is_zipfile(path):  # torch cannot list the classes in its format of before 1.6
        return []
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint
    if any(name.startswith("torch._dynamo.") for name in foreign(path)):
        # Loading a jagged tensor imports this, which allows a class of its own. If that name had
        # a stand-in by then, the order of a set would decide between the two.
        importlib.import_module("torch._dynamo")
    return [(_STAND_INS.get(name, Unloaded), name) for name in foreign(path)]


def _rebuilt(value: Any) -> Any:
    """Rebuild NumPy's arrays and scalars, and turn jagged tensors and object arrays into lists."""
    match value:
        case dict():
            return {key: _rebuilt(one) for key, one in value.items()}
        case list() | tuple() if not set(map(type, value)) <= {float, int, bool, str}:
            return list(map(_rebuilt, value))
        case Unloaded(state=(1, (_,), Unloaded(), _, list(items))):
            return _rebuilt(items)
        case Unloaded(state=(1, shape, kind, is_fortran, bytes(data))) if dtype := _dtype_of(kind):
            order: Any = "F" if is_fortran else "C"
            return np.frombuffer(data, dtype).reshape(shape, order=order).copy()
        case Unloaded(arguments=(kind, bytes(data))) if dtype := _dtype_of(kind):
            return np.frombuffer(data, dtype)[0] if data else ""
    return list(value.unbind()) if getattr(value, "is_nested", False) else value


def _dtype_of(kind: Any) -> str | None:
    """Spell a pickled dtype, if it is one of numbers or text."""
    match kind:
        case Unloaded(arguments=(str(code), *_), state=(_, "<" | ">" | "|" as order, *_)):
            return order + code if re.fullmatch(r"[biufU]\d+", code) else None
    return None
