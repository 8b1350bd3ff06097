"""The caller's arrays, checked and brought to one shape. No log-prob is looked at."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from approxkl._arrays import Array, Floats, as_arrays, as_mask, namespace, nan_if_stray, to_numpy

Reader: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True)
class Batch:
    """Arrays of one library and one shape: draws (1-D), or sequences × tokens (2-D)."""

    logprob: Array
    ref_logprob: Array
    counted: Array  # booleans
    sampler_logprob: Array = None

    @classmethod
    def of(
        cls,
        logprob: Array,
        ref_logprob: Array,
        mask: Array = None,
        sampler_logprob: Array = None,
        read: Reader = to_numpy,
    ) -> "Batch":
        optional = {"mask": mask, "sampler_logprob": sampler_logprob}
        given = {"logprob": logprob, "ref_logprob": ref_logprob}
        given |= {name: values for name, values in optional.items() if values is not None}
        arrays = {name: padded(name, values, read) for name, values in given.items()}
        first, present = arrays["logprob"]
        if len(shape := tuple(first.shape)) not in (1, 2):
            raise ValueError(
                f"logprob must be draws (1-D) or sequences × tokens (2-D), but its shape is {shape}"
            )
        for name, (array, its_present) in arrays.items():
            if (its_shape := tuple(array.shape)) != shape:
                raise ValueError(f"logprob has shape {shape} but {name} has shape {its_shape}")
            if not np.array_equal(its_present, present):  # type: ignore[arg-type]
                raise ValueError(f"the rows of logprob and of {name} differ in their lengths")
        marks = arrays.pop("mask", (None,))[0]
        joined = dict(zip(arrays, as_arrays(*(one for one, _ in arrays.values())), strict=True))
        first = joined["logprob"] = nan_if_stray(joined["logprob"], marks)
        counted = namespace(first).ones_like(first, dtype=bool)
        for one in (marks, present):
            counted = counted if one is None else counted & as_mask(one, like=first)
        return cls(**joined, counted=counted)

    @property
    def unit(self) -> str:
        return "draw" if self.counted.ndim == 1 else "sequence"

    def map(self, change: Callable[[Array], Array]) -> "Batch":
        return Batch(*(None if one is None else change(one) for one in vars(self).values()))


def has_rows(values: Array) -> bool:
    """Tell a list of rows, or a column of them in a table, from an array or a flat list."""
    is_list = isinstance(values, list | tuple) or str(getattr(values, "dtype", "")) == "object"
    first = next(iter(values), None) if is_list else None
    return isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0


def padded(name: str, values: Array, read: Reader) -> tuple[Array, Floats | None]:
    """Return an array and, if it was made from rows of unequal lengths, the places they fill."""
    if not has_rows(values):
        return _read(name, values, read), None
    rows = [_read(f"row {index} of {name}", row, read) for index, row in enumerate(values)]
    if odd := [index for index, row in enumerate(rows) if row.ndim != 1]:
        raise ValueError(
            f"each row of {name} must be 1-D, but row {odd[0]} has the shape "
            f"{tuple(rows[odd[0]].shape)}"
        )
    lengths = np.array([len(row) for row in rows])
    filled = as_arrays(*([row for row in rows if len(row)] or rows))
    flat, place = namespace(*filled).concatenate(filled), np.arange(lengths.max())
    present = place < lengths[:, None]
    index = np.where(present, (lengths.cumsum() - lengths)[:, None] + place, 0)
    return flat[index], None if present.all() else present


def _read(name: str, values: Array, read: Reader) -> Array:
    try:
        return read(values)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
