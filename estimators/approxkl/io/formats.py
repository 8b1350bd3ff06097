"""A reader for each file format. Each yields the fields in use, some rows at a time."""

import gzip
import json
import math
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TextIO, TypeAlias

import numpy as np

from approxkl._arrays import Floats
from approxkl._core import extras
from approxkl._core.text import as_text
from approxkl.io.columns import Column, Table, Unloaded, check_size, column_of, extra_axis, table_of
from approxkl.io.delimited import read_delimited
from approxkl.io.documents import read_arrays, read_document, read_records
from approxkl.io.fields import Fields, NoRollouts, not_used
from approxkl.io.pickles import load_torch

Reader: TypeAlias = Callable[[IO[bytes], Fields], Iterator[Table]]
_MB = 10**6
_MAX_UNPACKED = 2000 * _MB


def _npz(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    def header(name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        with archive.open(members[name]) as member:
            if np.lib.format.read_magic(member) == (1, 0):
                return np.lib.format.read_array_header_1_0(member)[::2]
            return np.lib.format.read_array_header_2_0(member)[::2]

    def load(name: str) -> Any:
        shape, dtype = header(name)
        check_size(name, math.prod(shape))
        _check_bytes(f"{name}, unpacked,", math.prod(shape) * dtype.itemsize, _MAX_UNPACKED)
        if dtype.kind == "V":
            raise ValueError(f"{name} lost its type, as bfloat16 does: save it as float32")
        with archive.open(members[name]) as member:
            return Unloaded() if dtype.hasobject else np.lib.format.read_array(member)

    with zipfile.ZipFile(file) as archive:
        members = {one.filename.removesuffix(".npy"): one for one in archive.infolist()}
        known = [name for name in members if fields.recognised([name])]
        lone = [name for name in known if header(name) == ((), np.dtype(object))]
        fields.notes += [not_used(name, "it is one pickled object, as None is") for name in lone]
        fields.pick(name for name in members if name not in lone)
        yield read_arrays(load, fields)


def _safetensors(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

    def load(name: str) -> Any:
        check_size(name, math.prod(tensors.get_slice(name).get_shape()))
        return tensors.get_tensor(name)

    safetensors = extras.require("safetensors", extra="formats", purpose="reading .safetensors")
    with safetensors.safe_open(file.name, framework="numpy") as tensors:
        fields.pick(tensors.keys())
        yield read_arrays(load, fields)


def _torch(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    if zipfile.is_zipfile(file.name):
        with zipfile.ZipFile(file.name) as archive:
            size = sum(member.file_size for member in archive.infolist())
        _check_bytes("unpacked, it", size, _MAX_UNPACKED)
    yield from read_document(load_torch(file), fields)


def _parquet(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    def read(role: str, name: str) -> Column:
        lengths, array = _flat(name, batch[name].combine_chunks())
        if "string" in str(array.type) and not array.type.num_fields:
            coded = array.cast("large_string").fill_null("").dictionary_encode()
            labels = coded.dictionary.to_numpy(zero_copy_only=False)
            values = labels[coded.indices.to_numpy()]  # which holds a repeated label once
        else:
            values = array.to_numpy(zero_copy_only=False)
        column = column_of(role, name, values, "value {}".format)
        return column if lengths is None else replace(column, lengths=lengths)

    parquet = extras.require("pyarrow.parquet", extra="formats", purpose="reading Parquet")
    from pyarrow import Table as ArrowTable

    source = parquet.ParquetFile(file, pre_buffer=False, buffer_size=_MB)
    schema, meta = (
        _unnested(ArrowTable.from_batches([], source.schema_arrow)).schema,
        source.metadata,
    )
    used = fields.pick(column.name for column in schema if column.type != "null")
    chunks = [
        meta.row_group(group).column(column)
        for group in range(meta.num_row_groups)
        for column in range(meta.num_columns)
    ]
    mine = [c for c in chunks if f"{c.path_in_schema}.".startswith(f"{used['policy']}.")]
    positions = sum(chunk.num_values for chunk in mine)
    check_size(used["policy"], positions)
    rows = max(1, 1_000_000 * meta.num_rows // max(positions, 1))
    for nested in source.iter_batches(batch_size=rows, columns=list(used.values())):
        batch = _unnested(ArrowTable.from_batches([nested]))
        yield table_of(fields, read)


def _flat(name: str, array: Any) -> tuple[Floats | None, Any]:
    """Return the length of each row's list, and their items. Axes of length 1 are dropped."""
    lengths = None
    while True:
        if sum(size > 1 for size in getattr(array.type, "shape", ())) > 1:
            raise ValueError(extra_axis(f"{name}, with rows of shape {array.type.shape},"))
        array = getattr(array, "storage", array)  # of an extension, such as fixed_shape_tensor
        if not hasattr(array, "value_lengths"):
            return lengths, array
        inner, array = array.value_lengths().fill_null(0).to_numpy(), array.flatten()
        if lengths is None or (lengths == 1).all():
            lengths = inner
        elif (inner != 1).any():
            raise ValueError(extra_axis(name))


def _unnested(table: Any) -> Any:
    """Give each member of a struct a column, named as in `batch.logprob`."""
    flat = table.flatten()
    return table if flat.column_names == table.column_names else _unnested(flat)


def _json(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    with as_text(file, errors="backslashreplace") as text:
        try:
            tables = read_document(json.load(text, object_pairs_hook=_without_repeats), fields)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise _broken_json(error, error.lineno) from None
            text.seek(0)
            tables = read_records(_records(text), fields)
        yield from tables


def _json_lines(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    with as_text(file, errors="backslashreplace") as text:
        yield from read_records(_records(text), fields)


def _records(text: TextIO) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text, 1):
        if number == 1 and line.startswith("["):
            raise ValueError("it begins a JSON array, not a record: name the file .json")
        if line := line.strip("\ufeff \t\r\n"):
            try:
                yield f"line {number}", json.loads(line, object_pairs_hook=_without_repeats)
            except json.JSONDecodeError as error:
                raise _broken_json(error, number) from None


def _broken_json(error: json.JSONDecodeError, line: int) -> ValueError:
    return ValueError(
        f"line {line} is not valid JSON ({error.msg}, column {error.colno}): "
        "fix that line, or save the file again if it was cut short"
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} appears twice in one record: keep one")
        record[key] = value
    return record


def _check_bytes(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"{what} is {size / _MB:,.0f} MB, past the limit of {limit // _MB:,} MB: split it"
        )


# The reader and the largest file, in bytes.
FORMATS: dict[str, tuple[Reader, int]] = {
    ".npz": (_npz, _MAX_UNPACKED),
    ".safetensors": (_safetensors, _MAX_UNPACKED),
    **dict.fromkeys((".pt", ".pth"), (_torch, _MAX_UNPACKED)),
    ".parquet": (_parquet, _MAX_UNPACKED),
    ".json": (_json, 250 * _MB),
    **dict.fromkeys((".jsonl", ".ndjson"), (_json_lines, 1000 * _MB)),
    **dict.fromkeys((".csv", ".tsv", ".txt"), (read_delimited, 1000 * _MB)),
}


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_tables(path: Path, fields: Fields, advance: Callable[[int], object]) -> Iterator[Table]:
    """Yield a file's rows, and tell `advance` of the bytes that they took."""
    if not path.is_file():
        raise ValueError("it is a folder, not a file" if path.is_dir() else "there is no such file")
    if format_of(path) not in FORMATS:
        raise ValueError(f"its format is unknown: save it as one of {', '.join(FORMATS)}")
    (reader, limit), size = FORMATS[format_of(path)], path.stat().st_size
    _check_bytes("it", size, limit)
    positions, done, held = 0, 0, []
    try:
        with _unzipped(path, limit) as plain, plain.open("rb") as file:
            for table in reader(file, fields) if (whole := plain.stat().st_size) else ():
                positions += table["policy"].values.size
                check_size(fields.used["policy"], positions)
                advance(step := max(0, size * file.tell() // whole - done))
                done += step
                held.append(table)
                while positions and held:  # a file without tokens yields nothing
                    yield held.pop(0)
    except (ValueError, ImportError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise ValueError(f"it cannot be read, and may be damaged or cut short ({error})") from error
    finally:
        advance(size - done)
    if not positions:
        raise NoRollouts("it holds no tokens")


@contextmanager
def _unzipped(path: Path, limit: int) -> Iterator[Path]:
    if path.suffix.lower() != ".gz":
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with gzip.open(path) as packed, (plain := Path(folder, "plain")).open("wb") as file:
            while file.write(packed.read(_MB)):
                _check_bytes("unpacked, its start", file.tell(), limit)
        yield plain
