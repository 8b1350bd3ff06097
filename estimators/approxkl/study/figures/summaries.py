"""Summing up a long table: who is best, in a sentence and in a short table.

A comparison is a win, a loss, a tie or undecided. A tie must be shown, just as a win must: noise
that hides a difference makes it undecided. `verdicts` is the one place that says which, so that
findings, bold type and counts always agree.

If the paired errors say that one estimator loses and another ties, but the first has the lower
printed figure, that is undecided too. A figure whose error cannot be trusted takes no part.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from scipy import special

from approxkl._core.storage import checksum
from approxkl._core.text import listed, plural
from approxkl.study.figures.measures import is_trusted, measure_of, usable_kl
from approxkl.study.figures.results import Presentation
from approxkl.study.grids import plain
from approxkl.tables.numbers import Number, extent, measurement, number, share
from approxkl.tables.sheets import BOLD, Sheet

Best: TypeAlias = Literal["min", "max", "zero"]

WIN, LOSS, TIE, UNDECIDED = "win", "loss", "tie", "undecided"
TIES = "A tie is reliably within 5%."
PAIRED = "Measured RMSEs come from the same batches, so their comparison is paired."
UNDECIDED_ROWS = "An unmarked row is undecided."  # follows what says how the best is marked
_TIE_MARGIN = 0.05
_SCORE_ROUNDING = 1e-12  # of a contest's largest score: estimators with no error differ by this
_BIAS_ROUNDING = 1e-9  # a bias of less than this share of the KL is written as 0
_BEST = {"min": "the lowest", "max": "the highest", "zero": "the nearest to 0"}
_HEADINGS = {"true_kl": "KL", "samples": "draws", "setting": "pair", "beta": "β"}
_OF_A_PAIR = ("pair", "setting", "true_kl")  # the columns that name or describe one


def verdicts(score: pd.Series, rival: Any, error: Any = 0.0) -> pd.Series:
    """Compare scores, of which the lower is better, given the standard error of their difference.

    It is a tie if two errors each way stay within 5%, and else a win or a loss if they exclude 0.
    """
    gap, reach = score - rival, 2 * error
    cases = {
        "": gap.isna(),
        TIE: gap.abs() + reach <= _TIE_MARGIN * np.minimum(score.abs(), np.abs(rival)),
        WIN: gap < -reach,
        LOSS: gap > reach,
    }
    return pd.Series(np.select(list(cases.values()), list(cases), UNDECIDED), score.index)


def by_ratio(ratio: pd.Series, relative_error: pd.Series, rows: pd.DataFrame) -> pd.Series:
    """Compare RMSEs by their ratio, in a way that swapping them mirrors."""
    error = relative_error * np.sqrt(ratio)
    if "replicates" in rows:  # with few batches, Student's t reaches beyond two errors
        error *= np.fmax(special.stdtrit(rows["replicates"].astype(float) - 1, 0.975) / 2, 1)
    return verdicts(ratio, 1.0, error.mask(ratio.isin([0, np.inf]) | (relative_error == 0), 0))


def against(
    rows: pd.DataFrame, is_rival: pd.Series, contest: Any, is_rmse: bool = False
) -> pd.Series:
    """Return the verdict on each row's `score` and `score_se`, against its contest's rival.

    RMSEs that were measured on the same batches go by their paired error.
    """

    def rivals(column: pd.Series) -> pd.Series:
        return column.where(is_rival).groupby(contest).transform("first")

    score, error = rows["score"], rows["score_se"].fillna(0)
    if not is_rmse:
        error = np.hypot(error, rivals(error)).mask(np.isinf(score), 0)
        return verdicts(score, rivals(score), error).mask(is_rival, TIE)
    ratio = (score / rivals(score)).mask(score == rivals(score), 1)
    spread = (error / score).fillna(0)
    spread = np.hypot(spread, rivals(spread))
    if {"rmse_over_best", "rmse_over_best_se", "reliable"} <= set(rows):
        over = rows["rmse_over_best"].where(rows["reliable"].astype(bool) & np.isfinite(score))
        best, paired = rows["rmse"] / over, rows["rmse_over_best_se"] / over
        # Each is paired with the same best, so their ratio's error is at most the sum of theirs.
        paired = paired + rivals(paired)
        is_paired = np.isclose(best, rivals(best), atol=0) & (paired < spread)
        ratio, spread = ratio.mask(is_paired, over / rivals(over)), spread.mask(is_paired, paired)
    return by_ratio(ratio, spread, rows).mask(is_rival, TIE)


def ranked(rows: pd.DataFrame, contest: Any, is_rmse: bool = False) -> pd.DataFrame:
    """Set each row's `score` against the `least` of its contest. NaN takes no part.

    That one `is_best`, with its ties, unless a comparison is undecided. Then nothing is, and every
    row that has not lost `is_undecided`.
    """
    size = rows["score"].abs().where(np.isfinite).groupby(contest).transform("max")
    score = rows["score"].mask(rows["score"].abs() < _SCORE_ROUNDING * size.clip(upper=1), 0.0)
    place = score.where(np.isfinite).groupby(contest).rank(method="first")
    least = score.where(place == 1).groupby(contest).transform("first")
    found = against(rows.assign(score=score), place == 1, contest, is_rmse)
    # Paired figures may disagree with the exact ones. A loss can then read lower than a tie, and
    # the lowest can even be beaten.
    last_tie = score.where(found == TIE).groupby(contest).transform("max")
    found = found.mask((found == LOSS) & (score < last_tie), UNDECIDED)
    is_open = found.isin([UNDECIDED, WIN]).groupby(contest).transform("any")
    return rows.assign(
        least=least,
        has_lost=found == LOSS,
        is_best=(found == TIE) & ~is_open,
        is_undecided=found.isin([TIE, UNDECIDED, WIN]) & is_open,
    )


def by_rmse(
    rows: pd.DataFrame, per: Any = 1, cell: tuple[str, ...] = ("point", "samples")
) -> pd.DataFrame:
    """Rank the estimators in each cell by their RMSE, which is exact where it can be."""
    exact = rows.get("exact_rmse", pd.Series(np.nan, rows.index))
    score = exact.fillna(rows["rmse"]) / per
    error = (rows["rmse_se"] / per).where(exact.isna(), 0.0)
    trusted = exact.notna() | is_trusted(rows, "rmse")
    rows = rows.assign(score=score.where(trusted), score_se=error)
    return ranked(rows, [rows[key] for key in cell], is_rmse=True).assign(
        score=score, is_exact=exact.notna(), is_trusted=trusted
    )


def standings(rows: pd.DataFrame, contest: list[str], what: str, unit: str) -> str:
    """Say, of `ranked` rows, who wins how many contests, and how many are tied or undecided."""
    if "is_trusted" in rows and (rows["score"].notna() & ~rows["is_trusted"]).any():
        what += " that can be trusted"
    best = rows[rows["is_best"]].groupby(contest)
    teams, kls = best["estimator"].agg(tuple), best["true_kl"].first()
    undecided = rows[rows["is_undecided"]].groupby(contest)["estimator"].agg(tuple)
    total = len(teams) + len(undecided)
    if total == 0:
        return ""
    if teams.nunique() + undecided.nunique() == 1:
        end = " throughout." if total > 1 else "."
        if len(undecided):
            return f"Which of {listed(list(undecided.iloc[0]))} has {what} is undecided{end}"
        team = list(teams.iloc[0])
        return f"{listed(team)} {'tie for' if len(team) > 1 else 'has'} {what}{end}"

    # Only the first clause names `what`.
    is_alone = teams.map(len) == 1
    wins: list[str] = []
    for (name,), count in teams[is_alone].value_counts().items():
        win = f"{name} in {count}" if wins else f"{name} has {what} in {count}"
        where = kls[[team == (name,) for team in teams]]
        if where.notna().all():
            win += f" (KL {extent(where.min(), where.max())})"
        wins.append(win)
    clauses = [listed(wins)] if wins else []
    for others, one, many, link in (
        (teams[~is_alone], "is a tie", "are ties", "of"),
        (undecided, "is undecided", "are undecided", "between"),
    ):
        if others.empty:
            continue
        clause = f"{len(others)} {one if len(others) == 1 else many}"
        if not clauses:
            clause += f" for {what}"
        counts = others.value_counts()
        usually = "most often " if len(counts) > 1 else ""
        clauses.append(f"{clause}, {usually}{link} {listed(list(counts.index[0]))}")
    return f"Of {plural(total, unit)}, {'; '.join(clauses)}."


@dataclass(frozen=True)
class Pivot:
    """One `column` of a long table, as a short table with a name for each of its numbers."""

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
            zero = _BIAS_ROUNDING * usable_kl(table)
            value = value.mask(error.isna() & (value.abs() < zero), 0.0)
        per = usable_kl(table) if self.relative else 1
        trusted = exact.notna() | is_trusted(table, self.column)
        return pd.DataFrame({"value": value / per, "error": error / per, "is_trusted": trusted})

    def sheet(self, table: pd.DataFrame) -> tuple[Sheet, list[str], dict[str, Number]]:
        """Return the short table, the notes that its marks need, and its numbers."""
        cells = self.cells(table)
        line = table.groupby(list(self.rows), sort=False, dropna=False).ngroup()
        place, headings = pd.factorize(table[self.columns], use_na_sentinel=False)
        firsts = table.loc[line.drop_duplicates().index]
        header = [*map(_heading, self.rows), *(_key(self.columns, one) for one in headings)]
        rows = [keys + ["–"] * len(headings) for keys in _keys(firsts, self.rows)]
        is_best, notes = self._marked(table, cells, line)

        stem = f"{self.column}-over-kl" if self.relative else self.column
        quoted = [" ".join(keys) for keys in _keys(firsts, self._naming_columns(table))]
        bold, numbers = [], dict[str, Number]()
        for y, x, is_bold, (value, error, trusted) in zip(
            line, place + len(self.rows), is_best, cells.to_numpy(), strict=True
        ):
            if np.isnan(value):
                continue
            rows[y][x] = self._written(value, error) + ("" if trusted else "†")
            numbers[unused(name_of(stem, quoted[y], header[x]), numbers)] = Number(
                value, rows[y][x]
            )
            if is_bold:
                bold.append((y, x))
        if (cells["value"].notna() & ~cells["is_trusted"]).any():
            notes.append("† Its error cannot be trusted.")
        return Sheet("", header, rows, len(self.rows), bold), notes, numbers

    def headline(self, table: pd.DataFrame, caption: str, sample: str = "") -> Presentation:
        """Return the short table, with a caption that says which values are measured."""
        sheet, notes, numbers = self.sheet(table)
        if not numbers:
            return Presentation()
        cells = self.cells(table).dropna(subset="value")
        has_error = cells["error"].notna()
        is_measured = has_error | ~cells["is_trusted"]
        if is_measured.all():
            method = f"Values are measured, ± one standard error. {sample}"
        elif is_measured.any():
            marks = "±" if has_error[is_measured].all() else "± or †"
            method = f"Values with {marks} are measured, and the others are exact. {sample}"
        else:
            method = "All values are exact."
        if is_measured.any() and self.column == "rmse" and self.best:
            notes.append(PAIRED)
        sheet = replace(sheet, caption=" ".join([caption, method.strip(), *notes]))
        return Presentation(headline=[sheet], numbers=numbers)

    def _written(self, value: float, error: float) -> str:
        is_share = measure_of(self.column).is_share and not self.relative
        if error > 0:
            return measurement(value, error, is_share=is_share).text
        return (share(value) if is_share else number(value, self.digits)).text

    def _marked(
        self, table: pd.DataFrame, cells: pd.DataFrame, line: pd.Series
    ) -> tuple[pd.Series, list[str]]:
        """Return which cells are the best of their line, and the notes that say so."""
        best = self.best
        if best is None:
            return pd.Series(False, table.index), []
        if best == "min" and self.column.endswith(("bias", "rounding_error")):
            best = "zero"  # the least bias is not the most negative
        value = cells["value"].where(cells["is_trusted"])
        score = {"min": value, "max": -value, "zero": value.abs()}[best]
        is_rmse = self.column == "rmse" and best != "max"
        ranks = ranked(table.assign(score=score, score_se=cells["error"]), line, is_rmse)
        notes = [UNDECIDED_ROWS] if ranks["is_undecided"].any() else []
        if notes or (ranks["is_best"] & cells["value"].notna()).any():
            notes.insert(0, f"{BOLD} {_BEST[best]}, and ties.")
        return ranks["is_best"], notes

    def _naming_columns(self, table: pd.DataFrame) -> Sequence[str]:
        """Name a number by settings, and by no result or wording, which a later run may change."""
        others = [name for name in self.rows if name not in _OF_A_PAIR]
        return ["key", *others] if "key" in table and len(others) < len(self.rows) else self.rows


def _heading(column: str) -> str:
    return _HEADINGS.get(column, column if "." in column else column.replace("_", " "))


def _keys(table: pd.DataFrame, columns: Sequence[str]) -> list[list[str]]:
    rows = table[list(columns)].to_dict("records")
    return [[_key(column, value) for column, value in row.items()] for row in rows]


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
    """Return the name, with a number after it if it is taken."""
    free, count = name, 1
    while free in taken:
        count += 1
        free = f"{name}-{count}"
    return free
