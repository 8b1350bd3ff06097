"""The figures and findings of an `arithmetic` study.

`storage` and `underflow` pick their own rows. The others get the formulas' rows on one kind of
input, with two more columns: `is_widened`, for a formula that computes 16-bit inputs in float32,
and `is_stale`, for a pair whose draws are not q's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from approxkl._core.text import listed
from approxkl.plot.charts import MOST_PANELS, Chart, Panel, points
from approxkl.study.figures.measures import measure_of, usable_kl
from approxkl.study.figures.parameters import along_parameters
from approxkl.study.figures.results import SUBSET, Facet, Presentation, Results, highest
from approxkl.study.figures.routine import ColumnFigure
from approxkl.study.figures.summaries import Pivot
from approxkl.tables.escaping import slug
from approxkl.tables.numbers import number, share

TYPES = ("float64", "float32", "bfloat16", "float16")  # the widest first
# The column behind each of a config's `measures`, and what a caption calls it.
MEASURES = {
    "negative": ("negative_fraction", "the share of negative values"),
    "zero": ("zero_fraction", "the share of values that are exactly 0"),
    "rounding": ("rounding_error", "the mean divided by the unrounded mean"),
    "bias": ("bias", "the mean divided by the true KL"),
    "spread": ("std", "one draw's standard deviation divided by the true KL"),
    "overflow": ("overflow_fraction", "whether any value overflows"),
}
_BY_TYPE = ("negative", "rounding", "zero")  # these get a panel for each type, in this order
_IN_THE_WIDEST = {"bias": "what it reports", "spread": "how noisy it is"}  # and these have titles
_ROUNDED = "mean ÷ unrounded mean"
_SPREADS = 1e-3, 1e5  # an unbounded k3 has a spread of 1e20 where a clamped one has 1e-20
_HEADROOM = 300  # above a peak, so that the lines that pass it can be told from it
_HARM = 0.1  # the relative change in a mean that counts


def figure_names(results: Results) -> dict[str, str]:
    """Name each facet's figure, once for the whole study, so that a part of it keeps that name.

    A name is made of the config's own words, which no rewording of a title changes.
    """
    names: dict[str, str] = {}
    for index, facet in enumerate(results.some_sweeps(4 * MOST_PANELS).sweeps(), 1):
        fixed = [f"{column} {value:g}" for column, value in facet.place.items()]
        words = slug(" ".join([facet.grid.pair, *fixed])) if facet.grid else ""
        name = f"formulas-{words or f'pairs-{index}'}"
        names[facet.phrase] = f"{name}-{index}" if name in names.values() else name
    return names


def formulas(results: Results, measures: Sequence[str], names: Mapping[str, str]) -> Presentation:
    """Show each measure of each formula, with a figure for each sweep."""
    charts = [
        _chart(results, facet, measures, names[facet.phrase])
        for facet in results.sweeps()
        if facet.phrase in names
    ]
    return Presentation(charts, [_finding(results.table, measure) for measure in measures])


def _chart(results: Results, facet: Facet, wanted: Sequence[str], name: str) -> Chart:
    rows, measures = facet.rows, wanted
    if "overflow" in wanted and rows["is_stale"].all():
        measures = ["overflow"]  # such draws bias every formula, whatever its bounds
    types = [kind for kind in TYPES if kind in set(rows["type"])]
    by_type = [one for one in _BY_TYPE if one in measures]

    # If not all fit, the widest type gives way first, and then the last measures.
    room = MOST_PANELS - len(_IN_THE_WIDEST.keys() & measures)
    kinds = types[-3:] if len(types) * len(by_type) > room else types
    cells = [(measure, kind) for measure in by_type[: room // len(kinds)] for kind in kinds]
    cells += [(measure, types[0]) for measure in measures if measure in _IN_THE_WIDEST]
    shown = list(dict.fromkeys(measure for measure, _ in cells)) or ["overflow"]
    panels = [_panel(facet, *cell) for cell in cells] or [_overflow_panel(rows)]

    what = f"For each formula, {listed([MEASURES[measure][1] for measure in shown])}."
    if any(measure not in _IN_THE_WIDEST for measure in shown):
        what += f" The type named holds the {rows['inputs'].iloc[0]}."
    notes, details, widened = [], [], list(rows["estimator"][rows["is_widened"]].unique())
    if widened and {"float16", "bfloat16"} & set(types):
        verb = "computes" if len(widened) == 1 else "compute"
        notes.append(f"Given 16-bit values, {listed(widened)} {verb} in float32.")
    if "overflow" in measures and cells:  # its table would not sit well among curves
        details.append(_overflowing(rows))
    if len(panels) < len(types) * len(by_type) or len(measures) < len(wanted):
        notes.append(SUBSET)
    return results.chart(
        name,
        what,
        panels,
        *notes,
        details=details,
        columns=len(kinds) if by_type and len(kinds) > 1 else 0,
        heading=f"Each formula, on {facet.phrase}" if facet.grid else "Each formula",
        point=_finding(rows[rows["type"].isin(kinds)], shown[0]),
    )


def _panel(facet: Facet, measure: str, kind: str) -> Panel:
    rows = facet.rows[facet.rows["type"] == kind]
    facet = replace(facet, title=_IN_THE_WIDEST.get(measure, kind), rows=rows)
    if measure == "rounding":
        facet = replace(facet, rows=rows.assign(reliable=True))  # both means have the same draws
        axis = {"label": _ROUNDED, "ylim": (-1.3, 3.3), "yscale": "linear"}
        return facet.plot("rounded_mean", False, "estimator", levels={"no harm": 1}, **axis)
    if measure == "bias":
        panel = facet.plot("mean", relative=True, yscale="linear", levels={"no bias": 1})
    elif measure == "spread":
        panel = facet.plot("std", relative=True)
    else:
        return facet.plot(MEASURES[measure][0])
    exact = panel.data["exact"]
    if exact.isna().any():
        return panel
    # A sample that misses the rare draws says nothing of a bound, and hides the exact lines.
    panel = replace(panel, data=panel.data.assign(measured=np.nan, error=np.nan))
    if measure == "bias" and exact.between(0, 1.001).all():
        return replace(panel, ylim=(0, 1.06))
    if measure == "spread" and not exact.between(*_SPREADS).all():
        return replace(panel, ylim=(_SPREADS[0], _above_the_peaks(panel.data)))
    return panel


def _above_the_peaks(data: pd.DataFrame) -> float:
    """Return a limit that crops only lines that keep rising: a peak is where a bound sets in."""
    peaks = [_SPREADS[1]]
    for _, line in data.sort_values("x").groupby("series")["exact"]:
        if max(line.iloc[0], line.iloc[-1]) < line.max() < np.inf:
            peaks.append(_HEADROOM * line.max())
    return float(max(peaks))


def _overflow_panel(rows: pd.DataFrame) -> Panel:
    by_cell = rows.groupby(["estimator", "type"], sort=False, as_index=False)
    worst = by_cell["overflow_fraction"].max()
    fails = worst["overflow_fraction"] > 0
    data = points(
        "",
        worst["type"],
        measured=worst["overflow_fraction"],
        y=worst["estimator"],
        shade=np.where(fails, 6, 1),
        text=np.where(fails, "overflows", "finite"),
        is_marked=False,
    )
    return Panel("", data, "", "", pairs=rows["pair"].unique(), kind="heat")


def by_parameter(results: Results) -> Presentation:
    if results.table.empty:
        return Presentation()
    kind = results.table["type"].iloc[-1]
    drawn = results.only(results.table["type"] == kind).some_points()
    groups = [(facet.title, facet.rows) for facet in drawn.points()]
    what = f"The mean in {kind}, as a multiple of the true KL."
    return along_parameters(drawn, groups, "mean", what, relative=True)


def worst_cases(results: Results, measure: str) -> Presentation:
    """Tabulate the worst case of a measure, for each formula in each type."""
    table, column = results.table, MEASURES[measure][0]
    pivot = Pivot(column, ["estimator"], "type", relative=not measure_of(column).is_share)
    size = pivot.cells(table)["value"].abs().fillna(-1)
    worst = table.loc[size.groupby([table["estimator"], table["type"]], sort=False).idxmax()]
    if pivot.relative:
        caption = f"The worst {measure_of(column).words(True)} over all settings."
    else:
        caption = f"The largest share of {measure_of(column).label}, over all settings."
    sample = f"Each setting has {table['samples'].iloc[0]:,} draws; seed {results.seed}."
    if measure in _BY_TYPE:
        sample += " The last digit of exp, and so each figure, depends on the CPU."
    return pivot.headline(worst, caption, sample)


def storage(results: Results) -> Presentation:
    """Show what storing the log-probs in fewer bits does to the first formula."""
    table = results.table
    is_stored = (table["inputs"] == "log-probs") & (table["type"] != "float64")
    if not is_stored.any():
        return Presentation()
    name = table["estimator"][is_stored].iloc[0]
    results = results.only(is_stored & (table["estimator"] == name)).with_columns(reliable=True)
    figure = ColumnFigure(
        "storage",
        f"The mean of {name} when the two log-probs are stored in each type, as a multiple of its "
        "mean without rounding.",
        "rounded_mean",
        series="type",
        label=_ROUNDED,
        levels={"no harm": 1},
        finding=lambda part: _harm(part.table, f"Storing the log-probs moves {name}", "type"),
    )
    heading = f"The mean of {name}, from log-probs that were stored in each type"
    chart = replace(figure.chart(results), heading=heading)
    return Presentation([chart], [figure.finding(results)])


def underflow(results: Results) -> Presentation:
    table, panels = results.table[results.table["estimator"] == "product"], []
    if table.empty:
        return Presentation()
    labels = "tokens multiplied", "products of probabilities at 0"
    for pair, rows in table.groupby("pair", sort=False):
        zeros, error = rows["zero_fraction"], rows["zero_fraction_se"]
        data = points(rows["type"], rows["length"], measured=zeros, error=error)
        panels.append(Panel(pair, data, *labels, pairs=[pair], yscale="linear", is_share=True))
    logs = "can overflow too" if np.any(table["log_overflow_fraction"]) else "stays finite"
    what = (
        "How often a product of q's probabilities, or densities, underflows to 0. The sum of "
        f"their logs {logs}."
    )
    count, finding = table["samples"].iloc[0], _vanishing(table)
    sample = f"Each has {count:,} sequences of independent draws; seed {results.seed}."
    chart = results.chart("underflow", what, panels, point=finding, sample=sample)
    return Presentation([chart], [finding])


# The findings. Each is a sentence, or "" if there is nothing to say.


def _finding(table: pd.DataFrame, measure: str) -> str:
    if measure == "negative":
        return _negative(table)
    if measure == "rounding":
        return _harm(table, "Rounding moves the mean", "estimator")
    if measure == "bias":
        return _hidden(table[~table["is_stale"]])
    return _overflowing(table) if measure == "overflow" else ""


def _negative(table: pd.DataFrame) -> str:
    names, fraction = table["estimator"], table["negative_fraction"]
    worst = highest(table, fraction)
    if not worst:
        return ""
    if not worst["highest"]:
        return "No formula gave a negative value."
    kinds = listed(list(table["type"][fraction == worst["highest"]].unique()))
    text = (
        f"{worst['estimator']} is negative on up to {share(fraction.max())} of draws, in {kinds}."
    )
    if never := list(names[~names.isin(names[fraction > 0])].unique()):
        text += f" {listed(never)} never gave a negative value."
    return text


def _harm(table: pd.DataFrame, opening: str, by: str) -> str:
    gap = (table["rounded_mean"] - 1).abs()
    is_harmed = (gap > _HARM) & (gap > 2 * table["rounded_mean_se"]) & usable_kl(table).notna()
    reach = table[is_harmed].groupby(by, sort=False)["true_kl"].max()
    clauses = [f"for {name} up to a KL of {number(kl, 2)}" for name, kl in reach.items()]
    return f"{opening} by over {_HARM:.0%} {listed(clauses)}." if clauses else ""


def _hidden(table: pd.DataFrame) -> str:
    most = (-table["exact_bias"] / usable_kl(table)).groupby(table["estimator"], sort=False).max()
    clauses = [f"{name} hides up to {share(part)}" for name, part in most[most > 1e-6].items()]
    return f"Of the true KL, {listed(clauses)}." if clauses else ""


def _overflowing(table: pd.DataFrame) -> str:
    failing = table[table["overflow_fraction"] > 0].groupby("estimator", sort=False)["type"]
    clauses = [f"“{name}” overflows in {listed(list(kinds.unique()))}" for name, kinds in failing]
    return f"{'; '.join(clauses)}." if clauses else "No drawn value overflows."


def _vanishing(table: pd.DataFrame) -> str:
    pair = table["pair"].iloc[0]
    mostly = table[(table["pair"] == pair) & (table["zero_fraction"] >= 0.5)]
    shortest = mostly.groupby("type", sort=False)["length"].min()
    clauses = [f"{length:,.0f} tokens in {kind}" for kind, length in shortest.items()]
    if not clauses:
        return ""
    return f"On “{pair}”, most products of probabilities are 0 by {listed(clauses)}."
