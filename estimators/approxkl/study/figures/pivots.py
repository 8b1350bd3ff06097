"""A long table turned into a short one for display, with a name for each of its numbers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from approxkl._core.storage import checksum
from approxkl.study.figures.measures import is_trusted, measure_of, usable_kl
from approxkl.study.figures.ranking import PAIRED, UNDECIDED_ROWS, ranked
from approxkl.study.files import Presentation
from approxkl.study.grids import plain
from approxkl.tables.numbers import Number, measurement, number, share
from approxkl.tables.sheets import BOLD, Sheet

Best: TypeAlias = Literal["min", "max", "zero"]

_BEST = {"min": "the lowest", "max": "the highest", "zero": "the nearest to 0"}
_HEADINGS = {"true_kl": "KL", "samples": "draws", "setting": "pair", "beta": "β"}
_ROUNDING = 1e-9  # a bias of less than this share of the KL is written as 0


@dataclass(frozen=True)
class Pivot:
    column: str
    rows: Sequence[str]
    columns: str = "estimator"
    relative: bool = False
    best: Best | None = None
    prefers_exact: bool = True  # whether `exact_<column>` stands in wherever it is known
    digits: int = 3  # of an exact value

    def cells(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return each row's `value`, its `error`, and whether it `is_trusted`."""
        nothing = pd.Series(np.nan, table.index)
        exact = table.get(f"exact_{self.column}", nothing) if self.prefers_exact else nothing
        value = exact.fillna(table.get(self.column, nothing)).astype(float)
        error = table.get(f"{self.column}_se", nothing).where(exact.isna())
        if self.column.endswith(("bias", "mean")) and "true_kl" in table:
            value = value.mask(error.isna() & (value.abs() < _ROUNDING * usable_kl(table)), 0.0)
        per = usable_kl(table) if self.relative else 1
        trusted = exact.notna() | is_trusted(table, self.column)
        return pd.DataFrame({"value": value / per, "error": error / per, "is_trusted": trusted})

    def written(self, value: float, error: float) -> Number:
        is_share = measure_of(self.column).is_share and not self.relative
        if error > 0:
            return measurement(value, error, is_share=is_share)
        return share(value) if is_share else number(value, self.digits)

    @property
    def ranks(self) -> Best | None:
        """The least bias is the one nearest to 0, and not the most negative."""
        is_signed = self.column.endswith(("bias", "rounding_error"))
        return "zero" if is_signed and self.best == "min" else self.best

    def sheet(self, table: pd.DataFrame) -> tuple[Sheet, list[str], dict[str, Number]]:
        """Return the short table, the notes that its marks need, and its numbers."""
        cells = self.cells(table)
        line = table.groupby(list(self.rows), sort=False, dropna=False).ngroup()
        place, headings = pd.factorize(table[self.columns], use_na_sentinel=False)
        score = {"max": -cells["value"], "zero": cells["value"].abs()}.get(
            self.ranks or "", cells["value"]
        )
        scores = table.assign(score=score.where(cells["is_trusted"]), score_se=cells["error"])
        ranks = ranked(scores, line, is_rmse=self.column == "rmse" and self.best != "max")
        keys = table.loc[line.drop_duplicates().index, list(self.rows)].to_dict("records")
        rows = [[*map(_key, row, row.values()), *["–"] * len(headings)] for row in keys]
        header = [
            _HEADINGS.get(name, name if "." in name else name.replace("_", " "))
            for name in self.rows
        ]
        header += [_key(self.columns, heading) for heading in headings]
        stem, quoted = self.column + "-over-kl" * self.relative, self._quoted(table, line)
        bold, numbers, notes = [], dict[str, Number](), []
        for y, x, best, (value, error, trusted) in zip(
            line, place + len(self.rows), ranks["is_best"], cells.to_numpy(), strict=True
        ):
            if not np.isnan(value):
                written = self.written(value, error)
                rows[y][x] = written.text + "†" * (not trusted)
                bold += [(y, x)] * bool(best and self.best)
                name = name_of(stem, quoted[y], header[x])
                numbers[unused(name, numbers)] = Number(value, rows[y][x])
                notes += ["† Its error cannot be trusted."] * (not trusted)
        notes = notes[:1]
        if self.ranks and ranks["is_undecided"].any():
            notes.insert(0, UNDECIDED_ROWS)
        if self.ranks and (bold or UNDECIDED_ROWS in notes):
            notes.insert(0, f"{BOLD} {_BEST[self.ranks]}, and ties.")
        return Sheet("", header, rows, len(self.rows), bold), notes, numbers

    def _quoted(self, table: pd.DataFrame, line: pd.Series) -> list[str]:
        """Name each line by settings, and by no result or wording, which a later run may change."""
        is_of_a_pair = "key" in table and bool({"pair", "setting", "true_kl"} & set(self.rows))
        others = [name for name in self.rows if name not in ("pair", "setting", "true_kl")]
        columns = ["key", *others] if is_of_a_pair else list(self.rows)
        keys = table.loc[line.drop_duplicates().index, columns].to_dict("records")
        return [" ".join(map(_key, row, row.values())) for row in keys]

    def headline(self, table: pd.DataFrame, caption: str, sample: str = "") -> Presentation:
        sheet, notes, numbers = self.sheet(table)
        cells = self.cells(table).dropna(subset="value")
        if not numbers:
            return Presentation()
        method = "All values are exact."
        if (is_measured := cells["error"].notna() | ~cells["is_trusted"]).any():
            method = "Values are measured, ± one standard error."
            if not is_measured.all():
                marks = "±" if cells["error"][is_measured].notna().all() else "± or †"
                method = f"Values with {marks} are measured, and the others are exact."
            method = f"{method} {sample}".strip()
            if self.column == "rmse" and self.best:
                notes.append(PAIRED)
        caption = " ".join([caption, method, *notes])
        sheet = Sheet(caption, sheet.header, sheet.rows, sheet.keys, sheet.bold)
        return Presentation(headline=[sheet], numbers=numbers)


def _key(column: str, value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, str | bool | np.bool_):
        return str(value)
    return number(value, 2).text if column == "true_kl" or np.isinf(value) else plain(value)


def name_of(*parts: str) -> str:
    """Return a name such as "rmse/mean-shift-0.5/k3", which LaTeX and a person can both type."""
    plainer = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789", ",'")
    words = (p.lower().translate(plainer).replace("×10", "e").replace("−", "minus") for p in parts)
    return "/".join(
        "-".join(re.findall(r"[a-z0-9.]+", word)) or f"h{checksum(word.encode())[:6]}"
        for word in words
    )


def unused(name: str, taken: Mapping[str, Any]) -> str:
    names = (name + f"-{n}" * (n > 1) for n in range(1, len(taken) + 2))
    return next(one for one in names if one not in taken)
