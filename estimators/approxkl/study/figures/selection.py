"""Choosing the part of a study that a figure, a table or a number is of."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from approxkl._core import checks
from approxkl.study.figures.results import Results

_NAMING = ("penalty", "estimator", "label")  # the columns that an estimator may be chosen by
_CLOSE = 1e-3  # so that a value of a sweep need not be written in full


def matching(table: pd.DataFrame, where: Mapping[str, Any]) -> pd.Series:
    """Tell which rows have one of each column's values. A row that lacks the column passes."""
    is_kept = pd.Series(True, table.index)
    for key, given in where.items():
        if key not in table:
            raise ValueError(f"unknown column {key!r}: {checks.suggestion(key, table.columns)}")
        column, found = table[key], table[key].isna()
        for value in _several(given):
            is_same = column == value
            if column.dtype.kind == "f" and not isinstance(value, str) and not is_same.any():
                gap = (column - value).abs()
                is_same = (gap == gap.min()) & (gap <= _CLOSE * abs(value))
            if not is_same.any():
                known = column.dropna().drop_duplicates()
                if column.dtype.kind in "if":
                    known = known.sort_values().map("{:.6g}".format)
                hint = checks.suggestion(str(value), list(map(str, known[:30])))
                shown = f"{value:.12g}" if isinstance(value, float) else repr(value)
                raise ValueError(f"no row has {key} = {shown}: {hint}")
            found |= is_same
        is_kept &= found
    return is_kept


def selected(
    results: Results,
    pairs: Sequence[str] | None,
    estimators: Sequence[str] | None,
    where: Mapping[str, Any] | None,
) -> Results:
    table = results.table
    is_kept = matching(table, where or {})
    if pairs is not None:
        if "pair" not in table:
            raise ValueError("this kind of study has no pairs to choose from")
        is_kept &= matching(table, {"pair": pairs})
    if estimators is not None:
        names = table.filter(_NAMING)
        known = [name for name in pd.unique(names.to_numpy().T.ravel()) if isinstance(name, str)]
        wanted = [
            n if n in known else checks.choice("estimator", n, known) for n in _several(estimators)
        ]
        is_kept &= names.isin(wanted).any(axis=1)
    if not is_kept.any():
        raise ValueError("no row has all that was chosen: choose more")
    return results.part(is_kept)


def _several(given: Any) -> list[Any]:
    return [given] if np.ndim(given) == 0 else list(given)
