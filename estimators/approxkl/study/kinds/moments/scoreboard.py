"""Grids of every estimator's RMSE ÷ KL, in which the lowest is marked, with any that tie."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from approxkl._core.text import listed, plural
from approxkl.plot.charts import Panel, points
from approxkl.simulation.jobs import Row
from approxkl.study.figures.measures import RELATIVE_RMSE, usable_kl
from approxkl.study.figures.parameters import parameter_label, swept_parameters
from approxkl.study.figures.results import SUBSET, Presentation, Results, cells, titles
from approxkl.study.figures.summaries import (
    LOSS,
    PAIRED,
    TIE,
    TIES,
    UNDECIDED,
    WIN,
    by_rmse,
    name_of,
    ranked,
    standings,
    unused,
)
from approxkl.study.grids import Grid, at, spread_over
from approxkl.study.kinds.moments.figure import Figure
from approxkl.study.kinds.simulated import exact_rmse
from approxkl.tables.numbers import Number, number
from approxkl.tables.sheets import BOLD, Sheet


def scored(rows: pd.DataFrame) -> pd.DataFrame:
    """Add each row's RMSE ÷ KL as `score` and `text`, and its `multiple` of the lowest."""
    rows = by_rmse(rows, usable_kl(rows))
    score, least = rows["score"], rows["least"]
    multiple = (score / least).mask(rows["is_best"] & (least == 0), 1.0).where(rows["is_trusted"])
    rows = rows.assign(multiple=multiple, verdict=_verdicts(rows))
    # Two digits will do, unless two figures with different verdicts would then read alike.
    alike = rows.groupby([*cells(rows), score.map(lambda one: number(one, 2).text)])
    is_unclear = (alike["verdict"].transform("nunique") > 1) & np.isfinite(score)
    digits = 2 + is_unclear.groupby(cells(rows)).transform("any")
    return rows.assign(text=list(map(_written, rows.to_dict("records"), digits)))


def _verdicts(rows: pd.DataFrame) -> pd.Series:
    """Say how each of these ranked rows stands against the best of the others."""
    is_alone = rows["is_best"].groupby(cells(rows)).transform("sum") == 1
    cases = [rows["is_best"] & is_alone, rows["is_best"], rows["has_lost"]]
    return pd.Series(np.select(cases, [WIN, TIE, LOSS], UNDECIDED), rows.index)


def _stored_verdicts(rows: list[Row]) -> list[Row]:
    table = pd.DataFrame(rows).assign(point=0)
    return [{"verdict": one} for one in _verdicts(by_rmse(table, usable_kl(table)))]


def _written(row: Row, digits: int) -> str:
    if np.isnan(row["score"]):
        return ""
    doubt = "†" if not row["is_trusted"] else "?" if row["verdict"] == UNDECIDED else ""
    return f"{'' if row['is_exact'] else '≈'}{number(row['score'], digits).text}{doubt}"


def _heat(rows: pd.DataFrame, x: pd.Series, y: pd.Series, shade: pd.Series) -> pd.DataFrame:
    """Return a heat panel's data, from scored rows."""
    return points(
        rows["estimator"],
        x,
        exact=rows["score"].where(rows["is_exact"]),
        measured=rows["score"].mask(rows["is_exact"]),
        error=rows["score_se"].mask(rows["is_exact"]),
        reliable=rows["is_trusted"],
        y=y,
        shade=shade,
        text=rows["text"],
        is_marked=rows["is_best"],
    )


# scoreboard: a row for each setting and a column for each estimator, at each batch size.

_SHADE = "RMSE ÷ the lowest in its row", 1, 30
_VERDICTS = {WIN: "wins", TIE: "ties", LOSS: "losses", UNDECIDED: "undecided"}
_MARKS = {
    "?": "? is undecided",
    "≈": "≈ is measured",
    "†": "† cannot be trusted",
    "‡": "‡ has a tail that was not drawn",
}
_METHOD = (
    f"Figures without ≈ are exact. {PAIRED} {TIES} A figure with † is not ranked, and beside ‡ "
    "the measured ones may be too low."
)
_MOST_LINES = 26  # of a headline, which beyond them gives only each estimator's record


def _scoreboard(results: Results) -> Presentation:
    table = scored(results.table)
    # Where an exact RMSE is over twice the measured one, the draws did not reach r's tail.
    is_unseen = (table["exact_rmse"] > 2 * table["rmse"]).groupby(table["point"]).transform("any")
    table["mark"] = np.where(is_unseen, " ‡", "")
    table["name"] = [results.grid_of(row["pair"]).title(row) for row in table.to_dict("records")]
    table["name"] += table["mark"]
    written = "".join([*table["text"], *table["name"]])
    marks = [note for mark, note in _MARKS.items() if mark in written]
    key = "; ".join([f"{BOLD} a win or a tie", *marks]) + "."
    panels, summaries = [], []
    for size, rows in table.groupby("samples"):
        scores = _heat(rows, rows["estimator"], rows["name"], rows["multiple"])
        title, data = f"{plural(size, 'draw')} in a batch", pd.concat([scores, *_last_rows(rows)])
        pairs = rows["pair"].unique()
        panels.append(Panel(title, data, "", "", pairs=pairs, kind="heat", shade=_SHADE))
        summaries.append(_summary(rows, size) + _placed(rows, size, results.added))
    chart = results.chart(
        "scoreboard",
        "Cells give the RMSE ÷ KL.",
        panels,
        key,
        details=[_METHOD],
        columns=1,
        point=" ".join(summaries[-1].findings[:1]),  # those of the largest batch
        heading="RMSE ÷ KL, shaded by how far it is from the best in its row",
    )
    sheet = _sheet(table, f"{RELATIVE_RMSE} {key} {_METHOD}", chart.sample)
    return sum(summaries, Presentation([chart], headline=[sheet]))


def _worst_cases(rows: pd.DataFrame) -> pd.DataFrame:
    """Rank the estimators by their largest multiple of the lowest RMSE."""
    rows = rows.dropna(subset="multiple")
    relative_error = (rows["score_se"] / rows["score"]).fillna(0)
    is_least = rows["score"] == rows["least"]
    of_least = relative_error.where(is_least, 0).groupby(rows["point"]).transform("max")
    error = (rows["multiple"] * np.hypot(relative_error, of_least)).mask(is_least, 0)
    at_worst = rows.groupby("estimator", sort=False)["multiple"].idxmax()
    worst = rows.assign(score=rows["multiple"], score_se=error).loc[at_worst]
    # One that was not ranked somewhere has no known worst case, unless that is infinite.
    is_known = worst["estimator"].map(rows["estimator"].value_counts()) == rows["point"].nunique()
    score = worst["score"].where(is_known | np.isinf(worst["score"]))
    worst = worst.assign(score=score).set_index("estimator")
    return ranked(worst, worst["samples"])


def _record(rows: pd.DataFrame) -> pd.DataFrame:
    """Count each estimator's verdicts."""
    counts = pd.crosstab(rows["estimator"], rows["verdict"])
    return counts.reindex(index=rows["estimator"].unique(), columns=list(_VERDICTS), fill_value=0)


def _last_rows(rows: pd.DataFrame) -> list[pd.DataFrame]:
    if rows["point"].nunique() == 1 or rows["multiple"].isna().all():
        return []
    worst, record = _worst_cases(rows), _record(rows)
    text = [number(value, 2).text + ("×" if value < np.inf else "") for value in worst["multiple"]]
    more = {"y": "worst ÷ the lowest", "shade": worst["multiple"].to_numpy(), "text": text}
    counts = {"y": "win/tie/loss/undecided", "shade": np.nan, "is_marked": False}
    texts = ["/".join(map(str, one)) for one in record.to_numpy()]
    return [
        points(worst.index, worst.index, is_marked=worst["is_best"].to_numpy(), **more),
        points(record.index, record.index, text=texts, **counts),
    ]


def _sheet(table: pd.DataFrame, caption: str, sample: str) -> Sheet:
    names, lines, bold = list(table["estimator"].unique()), [], []
    if "reads" in table:
        lines.append(["", "reads", "", *table.groupby("estimator")["reads"].first()[names]])
    is_short = len(table.groupby(["samples", "point"])) <= _MOST_LINES
    for size, of_size in table.groupby("samples"):
        for _, rows in of_size.groupby("point") if is_short else ():
            first, mine = rows.iloc[0], rows.set_index("estimator").reindex(names)
            keys = [f"{size:,}", first["setting"] + first["mark"], number(first["true_kl"], 2).text]
            bold += [(len(lines), len(keys) + int(x)) for x in np.flatnonzero(mine["is_best"] == 1)]
            lines.append([*keys, *mine["text"].fillna("–")])
        if of_size["point"].nunique() > 1:
            record = _record(of_size).reindex(names, fill_value=0)
            lines += [[f"{size:,}", w, "", *map(str, record[key])] for key, w in _VERDICTS.items()]
    if is_short:
        return Sheet(f"{caption} {sample}", ["draws", "pair", "KL", *names], lines, 2, bold)
    caption = f"How each estimator's RMSE stands against the best of the others. {TIES} {sample}"
    return Sheet(caption, ["draws", "verdict", *names], [[*one[:2], *one[3:]] for one in lines], 2)


def _placed(rows: pd.DataFrame, size: int, added: Sequence[str]) -> Presentation:
    """Give the record of each estimator that a user added, and name everyone's."""
    record, numbers, findings = _record(rows), dict[str, Number](), []
    for title, counts in record.iterrows():
        for verdict in _VERDICTS:
            name = name_of("verdicts", str(size), title, verdict)
            numbers[unused(name, numbers)] = number(counts[verdict])
        if title in set(rows["estimator"][rows["label"].isin(added)]):
            finding = f"With {plural(size, 'draw')}, against the best of the others, {title} "
            findings.append(f"{finding}{_in_words(counts)}.{_against_k3(rows, title)}")
    return Presentation(findings=findings, numbers=numbers)


def _against_k3(rows: pd.DataFrame, title: str) -> str:
    """The best of the others may read far more than it does, so give a plainer rival too."""
    both = rows[rows["estimator"].isin([title, "k3"])]
    if both["estimator"].nunique() < 2 or rows["estimator"].nunique() == 2:
        return ""
    both = by_rmse(both, usable_kl(both))
    is_contest = both["is_trusted"].groupby(cells(both)).transform("all")
    both = both.assign(verdict=_verdicts(both).where(is_contest, UNDECIDED))
    return f" Against k3 alone, it {_in_words(_record(both).loc[title])}."


def _in_words(counts: pd.Series) -> str:
    return (
        f"wins on {counts[WIN]}, ties on {counts[TIE]}, loses on {counts[LOSS]} and is undecided "
        f"on {counts[UNDECIDED]}"
    )


def _summary(rows: pd.DataFrame, size: int) -> Presentation:
    """Say who wins most often at one batch size, and whose worst case is the mildest."""
    if (rows := rows.dropna(subset="score")).empty:
        return Presentation()
    wins, worst = rows.groupby("estimator", sort=False)["is_best"].sum(), _worst_cases(rows)
    undecided = rows["point"][rows["is_undecided"]].nunique()
    numbers = {name_of("undecided", str(size)): number(undecided)}
    for stem, values, digits in (("wins", wins, 3), ("worst", worst["score"].dropna(), 2)):
        for name, value in values.items():
            numbers[unused(name_of(stem, str(size), name), numbers)] = number(value, digits)
    for row in rows.to_dict("records"):
        name = name_of("rmse-over-kl", f"{row['key']} {size}", row["estimator"])
        numbers[unused(name, numbers)] = Number(row["score"], row["text"])
    unit = "pair" if rows["point"].nunique() == rows["pair"].nunique() else "setting"
    total = plural(rows["point"].nunique(), unit)
    if wins.max():
        leaders = list(wins.index[wins == wins.max()])
        finding = (
            f"{listed(leaders)} {'is' if len(leaders) == 1 else 'are'} best or tied most often: on "
            f"{wins.max()} of {total}{f', with {undecided} undecided' if undecided else ''}."
        )
    elif undecided:
        finding = f"the lowest RMSE is undecided on {undecided} of {total}."
    else:
        return Presentation(numbers=numbers)
    if len(safest := worst["score"][worst["is_best"]]) and safest.max() > 1:
        finding += (
            f" The safest {'is' if len(safest) == 1 else 'are'} {listed(list(safest.index))}, with "
            f"at most {number(safest.max(), 2)} times the lowest RMSE."
        )
    return Presentation(findings=[f"With {plural(size, 'draw')}, {finding}"], numbers=numbers)


SCOREBOARD = Figure(
    _scoreboard, columns=exact_rmse, verdicts=_stored_verdicts, needs_replicates=True
)

# map: a panel for each estimator, over two parameters.

_MOST_SLICES = 2  # of a grid with more than two parameters


def _map(results: Results) -> Presentation:
    results = results.largest
    fewest_axes = 1 if swept_parameters(results) else 2
    grids = [grid for grid in results.grids if len(grid.axes) >= fewest_axes]
    table = scored(results.table[results.table["pair"].isin([grid.pair for grid in grids])])
    table["text"] = [number(score, 2).text.replace("NaN", "") for score in table["score"]]
    values = table["score"][(table["score"] > 0) & np.isfinite(table["score"])]
    # One scale serves all. It stops at 100 × the median, or a few outliers would flatten the rest.
    low = max(values.min(), values.median() / 100)
    shade = "RMSE ÷ KL", low, max(min(values.max(), 100 * values.median()), 2 * low)
    panels = []
    for grid in grids:
        x = grid.axes[0]
        for title, rows, y, ylabel in _slices(replace(results, table=table), grid):
            data = _heat(rows, rows[x.column], rows[y], rows["score"].where(rows["is_trusted"]))
            panel = Panel(title, data, x.title, ylabel, pairs=[grid.pair], kind="heat", shade=shade)
            panels.append(panel)
    if not panels or values.empty:
        return Presentation()
    notes = [f"An outlined cell is the lowest of the estimators there, or a tie. {TIES}"]
    if table["is_undecided"].any():
        notes.append("Where none is outlined, it is undecided.")
    if any(panel.data["shade"].isna().any() for panel in panels):
        notes.append("A cell is grey if it cannot be trusted, or the KL is 0 or infinite.")
    if any(len(grid.places(skip=2)) > _MOST_SLICES for grid in grids):
        notes.append(SUBSET)
    finding = standings(table, ["point"], "the lowest RMSE", "mapped setting")
    return Presentation([results.chart("map", RELATIVE_RMSE, panels, *notes)], [finding])


def _slices(results: Results, grid: Grid) -> Iterator[tuple[str, pd.DataFrame, str, str]]:
    """Yield the title and the rows of each of a pair's panels, and the column and label of its y.

    That is the pair's second parameter; or, if it has only one, an estimator's own.
    """
    if len(grid.axes) > 1:
        axis = grid.axes[1]
        for place in spread_over(grid.places(skip=2), _MOST_SLICES):
            for name, rows in at(results.table, grid.pair, place).groupby("estimator", sort=False):
                yield f"{name}: {grid.title(place)}", rows, axis.column, axis.title
        return
    for y in swept_parameters(results):
        others = {column: key for column, key in results.varied.items() if column != y}
        here = at(results.table, grid.pair, {}).dropna(subset=y)
        for name, rows in here.groupby(np.array(titles(here, "label", others)), sort=False):
            yield f"{name}: {grid.pair}", rows, y, parameter_label(y)


MAP = Figure(_map, columns=exact_rmse)
