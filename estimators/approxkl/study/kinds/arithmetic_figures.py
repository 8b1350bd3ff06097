"""The figures and findings of an `arithmetic` study."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from approxkl._core.text import listed
from approxkl.plot.charts import MOST_PANELS, Chart, Panel, points
from approxkl.study.figures.measures import measure_of, usable_kl
from approxkl.study.figures.parameters import along_parameters
from approxkl.study.figures.pivots import Pivot
from approxkl.study.figures.results import SUBSET, Facet, Results, highest
from approxkl.study.files import Presentation
from approxkl.tables.escaping import slug
from approxkl.tables.numbers import number, share

# The column behind each of a config's `measures`, and what a caption calls it.
MEASURES = {
    "negative": ("negative_fraction", "the share of negative values"),
    "zero": ("zero_fraction", "the share of values that are exactly 0"),
    "rounding": ("rounded_mean", "the mean as a multiple of what it is without rounding"),
    "bias": ("mean", "the mean as a multiple of the true KL"),
    "spread": ("std", "the standard deviation of one draw as a multiple of the true KL"),
    "overflow": ("overflow_fraction", "whether any value overflows"),
}
_BY_TYPE = ("negative", "rounding", "zero")  # these get a panel for each type, in this order
_TITLES = {"bias": "what it reports", "spread": "how noisy it is"}
_WIDEST_FIRST = ("float64", "float32", "bfloat16", "float16")
_ROUNDED = "mean ÷ unrounded mean"
_SPREADS = 1e-3, 1e5  # an unbounded k3 has a spread of 1e20 where a clamped one has 1e-20
_SPOILED = 0.1  # the change in a mean that counts as harm


def with_rounded_mean(table: pd.DataFrame) -> pd.DataFrame:
    unrounded = (table["mean"] - table["rounding_error"]).where(lambda mean: mean > 0)
    return table.assign(
        rounded_mean=table["mean"] / unrounded,
        rounded_mean_se=table["rounding_error_se"] / unrounded,
        replicates=1,
    )


@dataclass(frozen=True)
class Formulas:
    measures: Sequence[str]
    widened: Collection[str]  # the formulas that compute 16-bit inputs in float32
    stale: Collection[str]  # the pairs whose draws are not q's
    inputs: str  # what the figures have stored in each type
    names: Sequence[tuple[str, str]] = ()  # each facet's title, and its figure's name

    def named(self, results: Results) -> "Formulas":
        names: dict[str, str] = {}
        for index, facet in enumerate(self._rows(results).some_sweeps(4 * MOST_PANELS).sweeps(), 1):
            name = f"formulas-{(facet.grid and slug(_released_title(facet))) or f'pairs-{index}'}"
            names[_key(facet)] = name + f"-{index}" * (name in names.values())
        return replace(self, names=list(names.items()))

    def _rows(self, results: Results) -> Results:
        table = results.table
        return results.only((table["estimator"] != "product") & (table["inputs"] == self.inputs))

    def show(self, results: Results) -> Presentation:
        results, names = self._rows(results), dict(self.names)
        charts = [
            self._chart(results, f, names[_key(f)]) for f in results.sweeps() if _key(f) in names
        ]
        return Presentation(charts, [self._finding(results.table, one) for one in self.measures])

    def _chart(self, results: Results, facet: Facet, name: str) -> Chart:
        types = [kind for kind in _WIDEST_FIRST if kind in set(facet.rows["type"])]
        measures, notes, panels = list(self.measures), [], []
        if "overflow" in measures and set(facet.rows["pair"]) <= set(self.stale):
            measures = ["overflow"]  # such draws bias every formula, whatever its bounds
        by_type = [one for one in _BY_TYPE if one in measures]
        room = MOST_PANELS - len({"bias", "spread"} & set(measures))
        kinds = types[-3:] if len(types) * len(by_type) > room else types
        for measure in by_type[: room // len(kinds)]:
            panels += [(measure, _panel(facet, measure, kind)) for kind in kinds]
        panels += [(m, _panel(facet, m, types[0])) for m in measures if m in ("bias", "spread")]
        if "overflow" in measures:
            if panels:  # a table does not sit well among curves
                notes.append(self._finding(facet.rows, "overflow"))
            else:
                panels.append(("overflow", _overflows(facet)))
        if len(panels) < len(types) * len(by_type) or len(measures) < len(self.measures):
            notes.append(SUBSET)
        widened = [one for one in self.widened if one in set(facet.rows["estimator"])]
        if widened and {"float16", "bfloat16"} & set(types):
            notes.insert(
                0,
                f"Given 16-bit values, {listed(widened)} "
                f"compute{'s' * (len(widened) == 1)} in float32.",
            )
        shown = list(dict.fromkeys(MEASURES[measure][1] for measure, _ in panels))
        what = f"For each formula, {listed(shown)}."
        if any(measure not in _TITLES for measure, _ in panels):
            what += f" The type named holds the {self.inputs}."
        drawn = facet.rows[facet.rows["type"].isin(kinds)] if by_type else facet.rows
        heading = "Each formula" + f", on {facet.phrase}" * bool(facet.grid)
        columns = len(kinds) if by_type and len(kinds) > 1 else 0
        return results.chart(
            name,
            what,
            [panel for _, panel in panels],
            *notes,
            columns=columns,
            heading=heading,
            point=self._finding(drawn, panels[0][0]),
        )

    def _finding(self, table: pd.DataFrame, measure: str) -> str:
        names = table["estimator"]
        if measure == "negative" and (worst := highest(table, table["negative_fraction"])):
            never = list(names[~names.isin(names[table["negative_fraction"] > 0])].unique())
            if not worst["highest"]:
                return "No formula gave a negative value."
            kinds = table["type"][table["negative_fraction"] == worst["highest"]].unique()
            return (
                f"{worst['estimator']} is negative on up to {share(worst['highest'])} of draws, in "
                f"{listed(list(kinds))}."
            ) + f" {listed(never)} never gave a negative value." * bool(never)
        if measure == "rounding":
            harm = list(_harmed(table, "estimator"))
            return f"Rounding moves the mean by over 10% {listed(harm)}." * bool(harm)
        if measure == "bias":
            own = table[~table["pair"].isin(self.stale)]
            hidden = [
                f"{name} hides up to {share(row['highest'])}"
                for name, rows in own.groupby("estimator", sort=False)
                if (row := highest(rows, -rows["exact_bias"] / usable_kl(rows)))
                and row["highest"] > 1e-6
            ]
            return f"Of the true KL, {listed(hidden)}." * bool(hidden)
        if measure == "overflow":
            failing = table[table["overflow_fraction"] > 0].groupby("estimator", sort=False)["type"]
            clauses = [
                f"“{name}” overflows in {listed(list(kinds.unique()))}" for name, kinds in failing
            ]
            return f"{'; '.join(clauses)}." if clauses else "No drawn value overflows."
        return ""

    def varied(self, results: Results) -> Presentation:
        results = self._rows(results)
        if results.table.empty:
            return Presentation()
        kind = results.table["type"].iloc[-1]
        drawn = results.only(results.table["type"] == kind).some_points()
        groups = [(facet.title, facet.rows) for facet in drawn.points()]
        what = f"The mean in {kind}, as a multiple of the true KL."
        return along_parameters(drawn, groups, "mean", what, relative=True)

    def headline(self, results: Results) -> Presentation:
        """Tabulate the worst case of the first measure, for each formula in each type."""
        table = self._rows(results).table
        column = {"rounding": "rounding_error", "bias": "bias"}.get(self.measures[0])
        column = column or MEASURES[self.measures[0]][0]
        pivot = Pivot(column, ["estimator"], "type", relative=not measure_of(column).is_share)
        size = pivot.cells(table)["value"].abs().fillna(-1)
        worst = table.loc[size.groupby([table["estimator"], table["type"]], sort=False).idxmax()]
        caption = f"The worst {measure_of(column).words(pivot.relative)} over all settings."
        if not pivot.relative:
            caption = f"The largest share of {measure_of(column).label}, over all settings."
        sample = f"Each setting has {table['samples'].iloc[0]:,} draws; seed {results.seed}."
        if self.measures[0] in _BY_TYPE:
            sample += " The last digit of exp, and so each figure, depends on the CPU."
        return pivot.headline(worst, caption, sample)


def _key(facet: Facet) -> str:
    return facet.title if facet.grid else ""


def _released_title(facet: Facet) -> str:
    assert facet.grid
    return " ".join([facet.grid.pair, *(f"{column} {v:g}" for column, v in facet.place.items())])


def _panel(facet: Facet, measure: str, kind: str) -> Panel:
    title = kind if measure in _BY_TYPE else _TITLES[measure]
    facet = replace(facet, title=title, rows=facet.rows[facet.rows["type"] == kind])
    if measure == "rounding":
        return _rounded(facet, "estimator", ylim=(-1.3, 3.3), yscale="linear")
    if measure in _BY_TYPE:
        return facet.plot(MEASURES[measure][0])
    options: Any = {"yscale": "linear", "levels": {"no bias": 1}} if measure == "bias" else {}
    panel = facet.plot(MEASURES[measure][0], relative=True, **options)
    data = panel.data
    if not data["exact"].notna().all():
        return panel
    # A sample that misses the rare draws says nothing of a bound, and hides the exact lines.
    panel = replace(panel, data=data.assign(measured=np.nan, error=np.nan))
    is_wild = measure == "spread" and not data["exact"].between(*_SPREADS).all()
    if measure == "bias" and data["exact"].between(0, 1.001).all():
        return replace(panel, ylim=(0, 1.06))
    return replace(panel, ylim=_SPREADS) if is_wild else panel


def _rounded(facet: Facet, series: str, **options: object) -> Panel:
    facet = replace(facet, rows=facet.rows.assign(reliable=True))  # both means have the same draws
    return facet.plot(
        "rounded_mean", False, series, label=_ROUNDED, levels={"no harm": 1}, **options
    )


def _overflows(facet: Facet) -> Panel:
    worst = facet.rows.groupby(["estimator", "type"], sort=False)["overflow_fraction"].max()
    rows = worst.reset_index()
    fails = rows["overflow_fraction"] > 0
    data = points(
        "",
        rows["type"],
        measured=rows["overflow_fraction"],
        y=rows["estimator"],
        shade=np.where(fails, 6, 1),
        text=np.where(fails, "overflows", "finite"),
        is_marked=False,
    )
    return Panel("", data, "", "", pairs=facet.rows["pair"].unique(), kind="heat")


def _harmed(table: pd.DataFrame, by: str) -> Iterator[str]:
    gap = (table["rounded_mean"] - 1).abs()
    harmed = table[
        (gap > _SPOILED) & (gap > 2 * table["rounded_mean_se"]) & usable_kl(table).notna()
    ]
    for name, rows in harmed.groupby(by, sort=False):
        yield f"for {name} up to a KL of {number(rows['true_kl'].max(), 2)}"


def storage(results: Results) -> Presentation:
    table = results.table
    table = table[(table["inputs"] == "log-probs") & (table["type"] != "float64")]
    if table.empty:
        return Presentation()
    name = table["estimator"].iloc[0]
    results = replace(results, table=table[table["estimator"] == name])
    drawn = results.some_sweeps()
    panels = [_rounded(facet, "type") for facet in drawn.sweeps()]

    def finding(rows: pd.DataFrame) -> str:
        harm = list(_harmed(rows, "type"))
        return f"Storing the log-probs moves {name} by over 10% {listed(harm)}." * bool(harm)

    what = (
        f"The mean of {name} when the two log-probs are stored in each type, as a multiple of its "
        "mean without rounding."
    )
    chart = drawn.chart(
        "storage",
        what,
        panels,
        heading=f"The mean of {name}, from log-probs that were stored in each type",
        point=finding(drawn.table),
    )
    return Presentation([chart], [finding(results.table)])


def underflow(results: Results) -> Presentation:
    table = results.table[results.table["estimator"] == "product"]
    if table.empty:
        return Presentation()
    panels = [
        Panel(
            name,
            points(
                rows["type"],
                rows["length"],
                measured=rows["zero_fraction"],
                error=rows["zero_fraction_se"],
            ),
            "tokens multiplied",
            "products of probabilities at 0",
            pairs=[name],
            yscale="linear",
            is_share=True,
        )
        for name, rows in table.groupby("pair", sort=False)
    ]
    first = table[(table["pair"] == table["pair"].iloc[0]) & (table["zero_fraction"] >= 0.5)]
    lengths = [
        f"{rows['length'].min():,.0f} tokens in {kind}"
        for kind, rows in first.groupby("type", sort=False)
    ]
    finding = (
        f"On “{table['pair'].iloc[0]}”, most products of probabilities are 0 by {listed(lengths)}."
    ) * bool(lengths)
    logs = "stays finite" if not np.any(table["log_overflow_fraction"]) else "can overflow too"
    what = (
        "How often a product of q's probabilities, or densities, underflows to 0. The sum of "
        f"their logs {logs}."
    )
    sample = (
        f"Each has {table['samples'].iloc[0]:,} sequences of independent draws; seed "
        f"{results.seed}."
    )
    return Presentation(
        [results.chart("underflow", what, panels, point=finding, sample=sample)], [finding]
    )
