"""Numbers that stand where tokens' log-probs do, and are something else."""

import numpy as np

from approxkl._arrays import Floats
from approxkl._core.text import plural
from approxkl.io.columns import Table
from approxkl.io.fields import TOKENS
from approxkl.io.padding import is_scored
from approxkl.io.rollouts import Origin

_SUMS = {"total", "totals", "grand total", "subtotal", "sum"}
_MEANS = {"mean", "average"}
_ENOUGH = 8  # rows, for a pattern in them to be no chance
_ROWS_SEEN = 64


def is_total(cell: object) -> bool:
    return _word(cell) in _SUMS | _MEANS


def _word(cell: object) -> str:
    return str(cell).strip(" :").lower()


def without_totals(table: Table, origin: Origin) -> tuple[Table, Origin]:
    """Leave out the rows that close a table of tokens with its sum or its mean."""
    size = len(table["policy"])
    if size < 2 or any(column.lengths is not None for column in table.values()):
        return table, origin
    sides = [table[role].values for role in ("policy", "reference") if role in table]
    labels = [table[r].values for r in TOKENS if r in table]

    def words(row: int) -> set[str]:
        return {_word(column[row]) for column in labels} & (_SUMS | _MEANS)

    def sums_up(row: int, tokens: int) -> bool:
        if not words(row) and tokens < _ENOUGH:
            return False
        filled, is_mean = [side for side in sides if not np.isnan(side[row])], words(row) & _MEANS
        return bool(filled) and all(_is_summary(s[row], s[:tokens], bool(is_mean)) for s in filled)

    for count in (2, 1):
        tokens = size - count
        if tokens and all(sums_up(row, tokens) for row in range(tokens, size)):
            is_kept = np.arange(size) < tokens
            table = {role: column.take(is_kept) for role, column in table.items()}
            note = f"passed over {plural(count, 'last row')}, with the sum or mean of the rest"
            return table, origin.noting(note)
    if words(size - 1) and size > _ENOUGH:  # a subtotal, or the sum of some rows only
        lower = np.flatnonzero(np.logical_or.reduce([side <= side[-1] for side in sides]))
        if all(map(words, lower.tolist())):
            raise ValueError(
                f"data row {size} is named like a total and lies below every token, but is not "
                "their sum: delete the rows of totals"
            )
    return table, origin


def _is_summary(value: float, above: Floats, is_mean: bool) -> bool:
    """Tell whether a value is the sum or the mean of those above it, as a spreadsheet rounds it."""
    is_finite = np.isfinite(above)
    total = above.sum(where=is_finite, dtype=float)
    if is_mean:
        return bool(abs(total / max(is_finite.sum(), 1) - value) <= 0.005)
    # Below every token, since one sentinel is nearly the sum of another and the rest.
    return bool(abs(total - value) < 1e-3 * abs(value) and (value < above).all(where=is_finite))


def refuse_other_axis(table: Table, origin: Origin) -> None:
    """Refuse tokens × something, which has the shape of sequences × tokens."""
    lengths = table["policy"].lengths
    if lengths is None or not lengths.size or np.ptp(lengths) or lengths[0] < 2:
        return
    if "mask" in table and table["mask"].values.size == lengths.sum():
        return  # which says that each entry is a token
    rows = table["policy"].values.reshape(lengths.size, -1)[:_ROWS_SEEN].astype(float)
    if what := _other_axis(rows):
        raise ValueError(
            f"each list in {origin.used['policy']} holds {what}, not a sequence: "
            "save only the drawn token's log-prob, or a mask of that shape if they are sequences"
        )


def _other_axis(rows: Floats) -> str | None:
    is_id = np.isfinite(rows) & (rows >= 0) & (rows == np.floor(rows))
    if (is_id.all(axis=0) & (rows > 1).any(axis=0)).any():
        return "a token's id beside its log-prob"
    rows = np.where(is_scored(rows), rows, -np.inf)
    is_varied = (rows < rows.max(axis=1, keepdims=True)) & np.isfinite(rows)
    if is_varied.any(axis=1).sum() < _ENOUGH or (rows > 0).any():
        return None
    mass = np.exp(rows).sum(axis=1)
    # Enough entries that their order is no chance, even if each row has only two.
    is_sorted = (rows[:, :-1] >= rows[:, 1:]).all() and np.isfinite(rows[:, 1:]).sum() >= 24
    if is_sorted and (mass < 1.01).all():
        return "a position's top log-probs, in falling order"
    return "the log-probs of a whole vocabulary" if (abs(mass - 1) < 0.01).all() else None
