"""The columns that say what a row is, in any table of ours that a user hands back."""

from collections.abc import Sequence

import pandas as pd

from approxkl.study.figures.measures import with_baseline, with_means
from approxkl.study.figures.results import titles
from approxkl.study.grids import plain

_COUNTS = ("samples", "sequences", "beta", "batches", "length")
_NOT_KEYS = ("parameter", "reliable", "baseline_reliable", "blind")


def tidied(table: pd.DataFrame, kept: Sequence[str] = ()) -> pd.DataFrame:
    """Fold each estimator's parameters into its name, but for the columns that are `kept`."""
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"table must be a DataFrame, such as a study's .table, not {table!r:.40}")
    if table.empty:
        raise ValueError("the table has no rows: check how it was filtered")
    table = with_means(table.reset_index(drop=True))
    if "estimator" not in table:
        return table
    names = tuple(f"{name}." for name in table["estimator"].unique())
    varied = {c: c.rpartition(".")[2] for c in table if str(c).startswith(names) and c not in kept}
    table = table.assign(estimator=titles(table, "estimator", varied)).drop(columns=list(varied))
    if cell := [*table.filter(["true_kl"]), *(k for k in keys_of(table) if k != "estimator")]:
        is_baseline = table.get("mse_ratio", 0 * table.index.to_series()) == 1
        table = with_baseline(table, is_baseline, cell) if "reliable" in table else table
    return table


def swept_in(table: pd.DataFrame) -> list[str]:
    """Return the columns of swept parameters. A study's table has them just after `parameter`."""
    named, found = set(table.get("parameter", ())), list[str]()
    for before, column in zip([None, *table], table, strict=False):
        follows = before in ("parameter", *found)
        is_placed = follows and "parameter" in table and column not in ("true_kl", "samples")
        if table[column].dtype.kind in "iuf" and (
            is_placed or column in named or "." in str(column)
        ):
            found.append(column)
    return found


def keys_of(table: pd.DataFrame) -> list[str]:
    swept = swept_in(table)
    return [
        column
        for column in table
        if column not in _NOT_KEYS
        and (table[column].dtype.kind not in "iuf" or column in swept or column in _COUNTS)
    ]


def in_words(table: pd.DataFrame, columns: Sequence[str]) -> pd.Series:
    """Name each row by these columns: text as it is, and a number with its column's name."""

    def words(column: str, value: object) -> str:
        if isinstance(value, str) or pd.isna(value):
            return value if isinstance(value, str) else ""
        return f"{column} = {value if isinstance(value, bool) else plain(float(str(value)))}"

    rows = table[list(columns)].to_dict("records") if columns else [{}] * len(table)
    return pd.Series(
        [", ".join(filter(None, map(words, r, r.values()))) for r in rows], table.index
    )
