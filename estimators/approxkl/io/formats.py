"""A reader for each file format, and the limit on its size.

A reader takes an open file and its `Fields`. It calls `pick` with the names that it finds, and then
yields tables, a block of rows at a time. Arrays and Parquet are read here; `documents` has JSON and
.pt, and `delimited` has CSV. No reader runs any code that a file holds.
"""

import gzip
import math
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl.io import documents
from approxkl.io.columns import (
    MAX_UNPACKED,
    MB,
    Column,
    Table,
    Unloaded,
    check_bytes,
    check_size,
    column_of,
    extra_axis,
    table_of,
)
from approxkl.io.delimited import read_delimited
from approxkl.io.fields import Fields, NoRollouts
from approxkl.io.rollouts import FORMAT_VERSION

Reader: TypeAlias = Callable[[IO[bytes], Fields], Iterator[Table]]

_MOST_NOTES = 10


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, fields: Fields, advance: Callable[[int], object]) -> Iterator[Table]:
    """Yield a file's rows, and tell `advance` of the bytes that they took."""
    with fields.in_errors():
        if path.is_dir():
            raise ValueError("it is a folder, not a file")
        if not path.is_file():
            raise ValueError("there is no such file")
        if format_of(path) not in FORMATS:
            raise ValueError(f"its format is unknown: save it as one of {', '.join(FORMATS)}")
        positions = 0
        for table in _blocks(path, fields, advance):
            positions += table["policy"].values.size
            check_size(table.name("policy"), positions)
            version = table["format"].values.max(initial=0) if "format" in table else 0
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"it has format version {version:g}, from a later approxkl: upgrade"
                )
            yield table
        if not positions:
            raise NoRollouts("it holds no tokens")
    del fields.notes[_MOST_NOTES:]


def _blocks(path: Path, fields: Fields, advance: Callable[[int], object]) -> Iterator[Table]:
    reader, limit = FORMATS[format_of(path)]
    size, done = path.stat().st_size, 0
    check_bytes("it", size, limit)
    try:
        with _unzipped(path, limit) as plain, plain.open("rb") as file:
            plain_size = plain.stat().st_size
            if not plain_size:
                return
            for table in reader(file, fields):
                reached = max(done, size * file.tell() // plain_size)
                advance(reached - done)
                done = reached
                yield table
    except (ValueError, ImportError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise ValueError(f"it cannot be read, and may be damaged or cut short ({error})") from error
    finally:
        advance(size - done)


@contextmanager
def _unzipped(path: Path, limit: int) -> Iterator[Path]:
    if path.suffix.lower() != ".gz":
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "plain")
        with gzip.open(path) as packed, plain.open("wb") as file:
            while file.write(packed.read(MB)):
                check_bytes("unpacked, its start", file.tell(), limit)
        yield plain


def _npz(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    def header(name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        with archive.open(members[name]) as member:
            if np.lib.format.read_magic(member) == (1, 0):
                return np.lib.format.read_array_header_1_0(member)[::2]
            return np.lib.format.read_array_header_2_0(member)[::2]

    def load(name: str) -> Any:
        shape, dtype = header(name)
        check_size(name, math.prod(shape))
        check_bytes(f"{name}, unpacked,", math.prod(shape) * dtype.itemsize)
        if dtype.kind == "V":
            raise ValueError(f"{name} lost its type, as bfloat16 does: save it as float32")
        with archive.open(members[name]) as member:
            return Unloaded() if dtype.hasobject else np.lib.format.read_array(member)

    with zipfile.ZipFile(file) as archive:
        members = {one.filename.removesuffix(".npy"): one for one in archive.infolist()}
        for name in list(members):
            if fields.count_roles([name]) and header(name) == ((), np.dtype(object)):
                fields.note_unused(name, "it is one pickled object, as None is")
                del members[name]
        fields.pick(members)
        yield documents.read_arrays(load, fields)


def read_extras(path: Path, names: Iterable[str]) -> dict[str, Floats]:
    """Return arrays of a recording that have no row for each sequence, or one more axis."""
    try:
        with _unzipped(path, MAX_UNPACKED) as plain, np.load(plain) as arrays:
            check_bytes("unpacked, it", sum(one.file_size for one in arrays.zip.infolist()))
            return {name: arrays[name] for name in names}
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path}: its distributions or prompts cannot be read ({error})"
        ) from error


def _safetensors(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

    def load(name: str) -> Any:
        check_size(name, math.prod(tensors.get_slice(name).get_shape()))
        return tensors.get_tensor(name)

    safetensors = checks.require("safetensors", extra="formats", purpose="reading .safetensors")
    with safetensors.safe_open(file.name, framework="numpy") as tensors:
        fields.pick(tensors.keys())
        yield documents.read_arrays(load, fields)


def _parquet(file: IO[bytes], fields: Fields) -> Iterator[Table]:
    def unnested(*batches: Any, schema: Any = None) -> Any:
        """Give each member of a struct a column, named as in `batch.logprob`."""
        table = pyarrow.Table.from_batches(batches, schema)
        while any(map(pyarrow.types.is_struct, table.schema.types)):
            table = table.flatten()
        return table

    def read(role: str, name: str) -> Column:
        array, lengths = _arrow_items(name, block[name].combine_chunks())
        if "string" in str(array.type) and not array.type.num_fields:
            coded = array.cast("large_string").fill_null("").dictionary_encode()
            labels = coded.dictionary.to_numpy(zero_copy_only=False)
            values = labels[coded.indices.to_numpy()]  # which holds a repeated label once
        else:
            values = array.to_numpy(zero_copy_only=False)
        column = column_of(role, name, values, "value {}".format)
        return column if lengths is None else replace(column, lengths=lengths)

    parquet = checks.require("pyarrow.parquet", extra="formats", purpose="reading Parquet")
    import pyarrow

    source = parquet.ParquetFile(file, pre_buffer=False, buffer_size=MB)
    schema, meta = unnested(schema=source.schema_arrow).schema, source.metadata
    used = fields.pick(column.name for column in schema if column.type != "null")
    positions = sum(
        meta.row_group(group).column(index).num_values
        for index in range(meta.num_columns)
        if f"{meta.schema.column(index).path}.".startswith(f"{used['policy']}.")
        for group in range(meta.num_row_groups)
    )
    check_size(used["policy"], positions)
    rows = max(1, documents.BLOCK * meta.num_rows // max(positions, 1))
    for batch in source.iter_batches(batch_size=rows, columns=list(used.values())):
        block = unnested(batch)
        yield table_of(fields, read)


def _arrow_items(name: str, array: Any) -> tuple[Any, Floats | None]:
    """Return all the items, and how many each row has. Axes of length 1 are dropped."""
    lengths = None
    while True:
        if sum(size > 1 for size in getattr(array.type, "shape", ())) > 1:
            raise extra_axis(f"{name}, with rows of shape {array.type.shape},")
        array = getattr(array, "storage", array)  # of an extension, such as fixed_shape_tensor
        if not hasattr(array, "value_lengths"):
            return array, lengths
        inner, array = array.value_lengths().fill_null(0).to_numpy(), array.flatten()
        if lengths is None or (lengths == 1).all():
            lengths = inner
        elif (inner != 1).any():
            raise extra_axis(name)


# The reader and the largest file, in bytes.
FORMATS: dict[str, tuple[Reader, int]] = {
    ".npz": (_npz, MAX_UNPACKED),
    ".safetensors": (_safetensors, MAX_UNPACKED),
    **dict.fromkeys((".pt", ".pth"), (documents.read_torch, MAX_UNPACKED)),
    ".parquet": (_parquet, MAX_UNPACKED),
    ".json": (documents.read_json, 250 * MB),
    **dict.fromkeys((".jsonl", ".ndjson"), (documents.read_json_lines, 1000 * MB)),
    **dict.fromkeys((".csv", ".tsv", ".txt"), (read_delimited, 1000 * MB)),
}
