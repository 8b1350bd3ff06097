"""Who is best. Every comparison is a win, a loss, a tie or undecided, and `verdicts` says which."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from approxkl._core.text import listed, plural
from approxkl.study.figures.measures import is_trusted
from approxkl.tables.numbers import extent

WIN, LOSS, TIE, UNDECIDED = "win", "loss", "tie", "undecided"
TIES = "A tie is shown to be within 5%."
PAIRED = "Measured RMSEs are compared on the same batches, so their shared luck cancels."
UNDECIDED_ROWS = "A row with none is undecided."  # follows what says how the best is marked
_MARGIN = 0.05
_ROUNDING = 1e-12  # of a contest's largest score: estimators without error differ by this much


def verdicts(score: pd.Series, rival: Any, error: Any = 0.0) -> pd.Series:
    """Compare scores, of which the lower is better, given the standard error of their difference.

    It is a tie if two errors each way stay within 5%, and else a win or a loss if they exclude 0.
    """
    gap, reach = score - rival, 2 * error
    cases = {
        "": gap.isna(),
        TIE: gap.abs() + reach <= _MARGIN * np.minimum(score.abs(), np.abs(rival)),
        WIN: gap < -reach,
        LOSS: gap > reach,
    }
    return pd.Series(np.select(list(cases.values()), list(cases), UNDECIDED), score.index)


def by_ratio(ratio: pd.Series, relative_error: pd.Series, rows: pd.DataFrame) -> pd.Series:
    """Compare RMSEs by their ratio, in a way that swapping them mirrors."""
    error = relative_error * np.sqrt(ratio) * _few(rows)
    return verdicts(ratio, 1.0, error.mask(ratio.isin([0, np.inf]) | (relative_error == 0), 0))


def _few(rows: pd.DataFrame) -> Any:
    """Return how much wider than two errors Student's t reaches, with this few batches."""
    if "replicates" not in rows:
        return 1.0
    return np.fmax(special.stdtrit(rows["replicates"].astype(float) - 1, 0.975) / 2, 1)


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
    ratio, spread = (
        (score / rivals(score)).mask(score == rivals(score), 1),
        (error / score).fillna(0),
    )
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
    score = rows["score"].mask(rows["score"].abs() < _ROUNDING * size.clip(upper=1), 0.0)
    place = score.where(np.isfinite).groupby(contest).rank(method="first")
    least = score.where(place == 1).groupby(contest).transform("first")
    found = against(rows.assign(score=score), place == 1, contest, is_rmse)
    # The lowest can be beaten only if the paired figures disagree with the exact ones.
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
    winners = rows[rows["is_best"]].groupby(contest)
    teams, kls = winners["estimator"].agg(tuple), winners["true_kl"].first()
    open_ones = rows[rows["is_undecided"]].groupby(contest)["estimator"].agg(tuple)
    if teams.nunique() + open_ones.nunique() < 2:
        throughout = " throughout" if len(teams) + len(open_ones) > 1 else ""
        if len(open_ones):
            return (
                f"Which of {listed(list(open_ones.iloc[0]))} has {what} is undecided{throughout}."
            )
        if teams.empty:
            return ""
        who = teams.iloc[0]
        return f"{listed(list(who))} {'tie for' if who[1:] else 'has'} {what}{throughout}."
    is_alone = teams.map(len) == 1
    wins = [
        f"{name} {'' if at else f'has {what} '}in {count}{_at(kls[[t == (name,) for t in teams]])}"
        for at, ((name,), count) in enumerate(teams[is_alone].value_counts().items())
    ]
    clauses = [listed(wins)] if wins else []
    for others, one, many, link in (
        (teams[~is_alone], "is a tie", "are ties", "of"),
        (open_ones, "is undecided", "are undecided", "between"),
    ):
        if len(others):
            counts = others.value_counts()
            clauses.append(
                f"{len(others)} {one if len(others) == 1 else many}"
                f"{'' if clauses else f' for {what}'}, {'most often ' if len(counts) > 1 else ''}"
                f"{link} {listed(list(counts.index[0]))}"
            )
    return f"Of {plural(len(teams) + len(open_ones), unit)}, {'; '.join(clauses)}."


def _at(kls: pd.Series) -> str:
    return f" (KL {extent(kls.min(), kls.max())})" if kls.notna().all() else ""
