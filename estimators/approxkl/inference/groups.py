"""Which sequences share a prompt, from labels or from rows of token ids.

A row of ids is reduced to a few hashes on its own device. Two batches may pad one prompt to
different widths, so rows of an array also match if they differ only by one id repeated at one end.
A list may hold unpadded rows, so there that id must also be 0, or stand twice at some row's end.
A false match pools two prompts, which keeps the error honest. A missed one would shrink it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from approxkl._arrays import Array, Floats, as_arrays, cast, namespace, to_numpy
from approxkl.inference.batch import Reader, has_rows, padded

MISSING = -1  # the number of a row that has no label


class _Prompt(NamedTuple):
    width: int
    whole: int  # a hash of the row
    first: int  # its first id
    after_first: int  # a hash of what follows the run of that id
    last: int
    before_last: int
    is_first_doubled: int
    is_last_doubled: int
    is_from_array: int


@dataclass(frozen=True)
class Labels:
    """A label for each row of one batch, or a `_Prompt` for each."""

    values: Array

    @classmethod
    def of(cls, groups: Array, rows: int, read: Reader = to_numpy) -> "Labels":
        is_list = has_rows(groups)
        if is_list or getattr(groups, "ndim", 1) == 2:
            try:
                ids, present = padded("groups", groups, read)
            except ValueError as error:
                raise ValueError(f"groups must hold labels or rows of token ids: {error}") from None
            if ids.shape[1] and "int" not in str(ids.dtype):
                raise ValueError(f"groups has rows, which must be of token ids, not of {ids.dtype}")
            values = _prompts(ids, present, not is_list) if ids.shape[1] else ids
        else:
            values = _labels(groups, read)
        if values.ndim not in (1, 2) or len(values) != rows or 0 in values.shape[1:]:
            raise ValueError(
                f"groups must have one label for each of the {rows} rows, or a row of prompt ids "
                f"for each, but its shape is {tuple(values.shape)}"
            )
        return cls(values)

    @property
    def kind(self) -> str:
        return "labels" if self.values.ndim == 1 else "prompt ids"

    def on_host(self) -> "Labels":
        is_there = namespace(self.values) is np
        return self if is_there else replace(self, values=to_numpy(self.values))


def _labels(groups: Array, read: Reader) -> Array:
    """Return a copy, since buffers get reused, whose items are equal if their values are."""
    if isinstance(groups, list | tuple) and (xp := namespace(*groups[:1])) is not np:
        groups = xp.stack(list(groups))
    if namespace(groups) is not np:
        return read(groups) + 0
    # An object array keeps a NaN among strings from becoming the label "nan".
    return np.frompyfunc(_hashable, 1, 1)(np.array(groups, object, ndmin=1))


def _hashable(label: object) -> object:
    label = label.tolist() if hasattr(label, "tolist") else label
    return label if isinstance(label, Hashable) else str(label)


def numbered(batches: Sequence[Labels]) -> Floats:
    """Give the rows of all the batches a number that is equal within a group, or MISSING."""
    labels = [
        _Prompt(*label) if isinstance(label, list) else label
        for batch in batches
        for label in batch.on_host().values.tolist()
    ]
    distinct = [label for label in dict.fromkeys(labels) if not _is_missing(label)]
    number: dict[Hashable, int] = {label: index for index, label in enumerate(distinct)}
    prompts = sorted(label for label in distinct if isinstance(label, _Prompt))  # narrowest first
    pads = {0} | {one.first for one in prompts if one.is_first_doubled}
    pads |= {one.last for one in prompts if one.is_last_doubled}
    known: dict[tuple[object, ...], int] = {}
    for one in prompts:
        ends = [("<", one.first, one.after_first), (">", one.last, one.before_last)]
        keys = [(one.whole,), *(end for end in ends if one.is_from_array or end[1] in pads)]
        matches = [*keys, *(key[-1:] for key in keys)]
        number[one] = next((known[key] for key in matches if key in known), number[one])
        known |= {key: number[one] for key in keys if key not in known}
    return np.array([number.get(label, MISSING) for label in labels], int)


def _is_missing(label: object) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas' NA has no truth value
        return True


def _prompts(ids: Array, present: Floats | None, is_from_array: bool) -> Array:
    """Return the fields of `_Prompt` as columns. Every library wraps int32 round alike."""
    xp, given = namespace(ids), ids
    ids = cast(given, xp.int32)
    if given.dtype.itemsize > 4:
        ids = ids + cast((given - cast(ids, given.dtype)) >> 32, xp.int32) * 0x2545F491
    kept = xp.ones_like(ids, dtype=bool) if present is None else as_arrays(ids, present)[1]

    def digest(is_kept: Array) -> Array:
        mixed = ids * 0x2C1B3C6D + cast(is_kept.cumsum(1), xp.int32) * 0x297A2D39
        for factor in (0x7FEB352D, 0x46CA68B5):
            mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF)) * factor
        return cast(((mixed ^ ((mixed >> 16) & 0xFFFF)) * is_kept).sum(1), xp.int32)

    width, whole = cast(kept.sum(1), xp.int32), digest(kept)
    none = 0 * width
    if present is not None:  # rows of unequal lengths are not padded
        return xp.stack([width, whole, none - 1, whole, none - 1, whole, none, none, none], 1)
    first, last = ids[:, :1], ids[:, -1:]
    is_after_first = (ids != first).cumsum(1) > 0
    others = cast(ids != last, xp.int32)
    is_before_last = others.cumsum(1) - others < others.sum(1)[:, None]
    ends = first[:, 0], digest(is_after_first), last[:, 0], digest(is_before_last)
    runs = (~is_after_first).sum(1), (~is_before_last).sum(1)
    doubled = (cast(run > 1, xp.int32) for run in runs)
    return xp.stack([width, whole, *ends, *doubled, none + int(is_from_array)], 1)
