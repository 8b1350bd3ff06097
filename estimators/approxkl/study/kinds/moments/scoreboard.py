"""`scoreboard`: every estimator's RMSE ÷ KL on every pair, with ties shown as ties."""

import numpy as np
import pandas as pd

from approxkl._core.text import listed, plural
from approxkl.plot.charts import Panel, points
from approxkl.study.figures.measures import RELATIVE_RMSE, usable_kl
from approxkl.study.figures.pivots import name_of, unused
from approxkl.study.figures.ranking import PAIRED, TIES, UNDECIDED_ROWS, by_rmse, ranked
from approxkl.study.figures.results import Results
from approxkl.study.files import Presentation
from approxkl.tables.numbers import Number, number
from approxkl.tables.sheets import BOLD, Sheet

_DARKEST = 30  # the multiple of the lowest RMSE at which the shading stops
_MARKS = {
    "≈": f"≈ marks a measured figure; the others are exact. {PAIRED}",
    "†": "† marks one whose error cannot be trusted, which is not ranked.",
    "‡": "‡ marks a pair whose tail the draws did not reach, so measured figures may be too low.",
}


def scored(rows: pd.DataFrame) -> pd.DataFrame:
    """Add each row's RMSE ÷ KL as `score` and `text`, and its `multiple` of the lowest."""
    rows = by_rmse(rows, usable_kl(rows))
    score, least = rows["score"], rows["least"]
    text = [
        "" if np.isnan(value) else "≈" * (not exact) + number(value, 2).text + "†" * (not trusted)
        for value, exact, trusted in zip(score, rows["is_exact"], rows["is_trusted"], strict=True)
    ]
    multiple = (score / least).mask(rows["is_best"] & (least == 0), 1.0).where(rows["is_trusted"])
    return rows.assign(multiple=multiple, text=text)


def cells(rows: pd.DataFrame, x: pd.Series, y: pd.Series, shade: pd.Series) -> pd.DataFrame:
    """Return a heat panel's data, from scored rows."""
    return points(
        rows["estimator"],
        x,
        exact=rows["score"].where(rows["is_exact"]),
        measured=rows["score"].where(~rows["is_exact"]),
        error=rows["score_se"].where(~rows["is_exact"]),
        reliable=rows["is_trusted"],
        y=y,
        shade=shade,
        text=rows["text"],
        is_marked=rows["is_best"],
    )


def scoreboard(results: Results) -> Presentation:
    table = scored(results.table)
    # Where an exact RMSE is over twice the measured one, the draws did not reach r's tail.
    is_unseen = (table["exact_rmse"] > 2 * table["rmse"]).groupby(table["point"]).transform("any")
    table["name"] = [results.grid_of(row["pair"]).title(row) for row in table.to_dict("records")]
    table["name"] += np.where(is_unseen, " ‡", "")
    written = "".join([*table["text"], *table["name"]])
    notes = [f"{BOLD} the lowest in its row, and ties."]
    notes += [UNDECIDED_ROWS, TIES] if table["is_undecided"].any() else [TIES]
    notes += [note for mark, note in _MARKS.items() if mark in written]
    panels = [
        Panel(
            f"{plural(size, 'draw')} in a batch",
            pd.concat(
                [cells(rows, rows["estimator"], rows["name"], rows["multiple"]), _last_row(rows)]
            ),
            "",
            "",
            pairs=rows["pair"].unique(),
            kind="heat",
            shade=("RMSE ÷ the lowest in its row", 1, _DARKEST),
        )
        for size, rows in table.groupby("samples")
    ]
    standings = [_standings(rows, size) for size, rows in table.groupby("samples")]
    chart = results.chart(
        "scoreboard",
        RELATIVE_RMSE,
        panels,
        *notes,
        columns=1,
        point=" ".join(standings[-1].findings),  # those of the largest batch
        heading="RMSE ÷ KL, shaded by how far it is from the best in its row",
    )
    shown = Presentation(
        [chart], headline=[_sheet(table, " ".join([RELATIVE_RMSE, *notes, chart.sample]))]
    )
    return sum(standings, shown)


def _worst_cases(rows: pd.DataFrame) -> pd.DataFrame:
    """Rank the estimators by their largest multiple of the lowest RMSE."""
    rows = rows.dropna(subset="multiple")
    spread = (rows["score_se"] / rows["score"]).fillna(0)
    is_least = rows["score"] == rows["least"]
    of_least = spread.where(is_least, 0).groupby(rows["point"]).transform("max")
    error = (rows["multiple"] * np.hypot(spread, of_least)).mask(is_least, 0)
    worst = rows.assign(score=rows["multiple"], score_se=error).loc[
        rows.groupby("estimator", sort=False)["multiple"].idxmax()
    ]
    # One that was not ranked somewhere has no known worst case.
    is_known = worst["estimator"].map(rows["estimator"].value_counts()) == rows["point"].nunique()
    worst = worst.assign(score=worst["score"].where(is_known)).set_index("estimator")
    return ranked(worst, worst["samples"])


def _last_row(rows: pd.DataFrame) -> pd.DataFrame:
    if rows["point"].nunique() == 1 or rows["multiple"].isna().all():
        return pd.DataFrame()
    worst = _worst_cases(rows)
    text = [number(value, 2).text + ("×" if value < np.inf else "") for value in worst["multiple"]]
    more = {"y": "worst ÷ the lowest", "shade": worst["multiple"].to_numpy(), "text": text}
    return points(worst.index, worst.index, is_marked=worst["is_best"].to_numpy(), **more)


def _sheet(table: pd.DataFrame, caption: str) -> Sheet:
    lines = [rows for _, rows in table.groupby(["samples", "point"])]
    texts = [
        [
            f"{row['samples']:,}",
            row["setting"] + " ‡" * row["name"].endswith("‡"),
            number(row["true_kl"], 2).text,
            *rows["text"],
        ]
        for rows in lines
        for row in [rows.iloc[0]]
    ]
    bold = [
        (y, 3 + int(x)) for y, rows in enumerate(lines) for x in np.flatnonzero(rows["is_best"])
    ]
    return Sheet(caption, ["draws", "pair", "KL", *table["estimator"].unique()], texts, 2, bold)


def _standings(rows: pd.DataFrame, size: int) -> Presentation:
    if (rows := rows.dropna(subset="score")).empty:
        return Presentation()
    by_estimator, numbers = rows.groupby("estimator", sort=False), dict[str, Number]()
    wins = by_estimator["is_best"].sum()
    worst, undecided = _worst_cases(rows), rows["point"][rows["is_undecided"]].nunique()
    numbers[name_of("undecided", str(size))] = number(undecided)
    for stem, figures in (("wins", wins), ("worst", worst["score"].dropna())):
        for name, value in figures.items():
            numbers[unused(name_of(stem, str(size), name), numbers)] = number(
                value, 2 + (stem == "wins")
            )
    for row in rows.to_dict("records"):
        name = name_of("rmse-over-kl", f"{row['key']} {size}", row["estimator"])
        numbers[unused(name, numbers)] = Number(row["score"], row["text"])
    unit = "pair" if rows["point"].nunique() == rows["pair"].nunique() else "setting"
    leaders, all_of_them = (
        list(wins.index[wins == wins.max()]),
        plural(rows["point"].nunique(), unit),
    )
    if wins.max():
        finding = (
            f"{listed(leaders)} {'is' if len(leaders) == 1 else 'are'} best or tied most often: on "
            f"{wins.max()} of {all_of_them}{f', with {undecided} undecided' if undecided else ''}."
        )
    elif undecided:
        finding = f"the lowest RMSE is undecided on {undecided} of {all_of_them}."
    else:
        return Presentation(numbers=numbers)
    if len(steady := worst["score"][worst["is_best"]]):
        finding += (
            f" The safest {'is' if len(steady) == 1 else 'are'} {listed(list(steady.index))}, with "
            f"at most {number(steady.max(), 2)} times the lowest RMSE."
        )
    return Presentation(findings=[f"With {plural(size, 'draw')}, {finding}"], numbers=numbers)
