"""What estimators converge to, beside the divergences that they might be taken for."""

import math
from typing import Any

import numpy as np
import pandas as pd

from approxkl.plot.charts import Panel, points
from approxkl.study.figures.measures import usable_kl
from approxkl.study.figures.results import Facet, Results, highest, overlaid
from approxkl.study.files import Presentation
from approxkl.tables.numbers import number, share

OUTCOMES = "table-outcomes"  # a side table


def mean(results: Results) -> Presentation:
    results = results.only(usable_kl(results.table).notna())
    if results.table.empty:
        return Presentation()
    drawn = results.largest.some_sweeps()
    panels = [
        facet.plot("mean", relative=True, yscale="linear", levels={"no bias": 1})
        for facet in drawn.sweeps()
    ]
    what = "What each estimator converges to, as a multiple of the true KL."
    chart = drawn.chart("mean", what, panels, point=_biased_k3(drawn.table))
    return Presentation([chart], [_biased_k3(results.table)])


def _biased_k3(table: pd.DataFrame) -> str:
    rows = table[table["estimator"] == "k3"]
    worst = highest(rows, (rows["exact_bias"] / usable_kl(rows)).abs())
    if not worst or worst["highest"] <= 1e-6:
        return ""
    is_outside = math.isclose(worst["mass_outside"], -worst["exact_bias"], rel_tol=1e-6)
    return (
        f"On {worst['phrase']}, the KL is {number(worst['true_kl'])} but k3 converges to "
        f"{number(worst['exact_mean'])}{', since it misses the mass of p outside q' * is_outside}."
    )


def directions(results: Results) -> Presentation:
    drawn = results.largest.some_sweeps()
    panels = [_beside_both(facet) for facet in drawn.sweeps()]
    rows = results.table[usable_kl(results.table).notna() & (results.table["swapped_kl"] > 0)]
    findings = [_biased_k3(results.table)]
    if most := highest(rows, np.log(rows["swapped_kl"] / rows["true_kl"]).abs()):
        findings.insert(
            0,
            f"The two directions differ most on {most['phrase']}, where KL(q‖p) is "
            f"{number(most['true_kl'])} and KL(p‖q) is {number(most['swapped_kl'])}.",
        )
    what = "What each estimator converges to, beside the KL in both directions."
    return Presentation([drawn.chart("directions", what, panels)], findings)


def _beside_both(facet: Facet) -> Panel:
    once = facet.with_curves.drop_duplicates(facet.x)
    lines = [
        points(name, once[facet.x], exact=once[column])
        for name, column in (("KL(q‖p)", "true_kl"), ("KL(p‖q)", "swapped_kl"))
    ]
    return facet.panel("mean, nats", pd.concat([facet.measure("mean"), *lines]), yscale="linear")


def surprisal(results: Results) -> Presentation:
    panels, outcomes = [], results.side(OUTCOMES)
    for pair, rows in outcomes.groupby("pair", sort=False) if len(outcomes) else ():
        names = [*(f"outcome {index}" for index in rows["outcome"]), "their sum"]
        values = [*rows["kl_term"], rows["true_kl"].iloc[0]]
        series = [*["an outcome's term"] * len(rows), "KL(q‖p), their sum"]
        data = points(series, names, exact=values, text=[number(one).text for one in values])
        options: Any = {"kind": "bars", "yscale": "linear", "has_own_scale": True}
        panel = Panel(pair, data, "", "nats", pairs=[pair], levels={"": 0}, **options)
        panels += [panel] * (pair in set(results.table["pair"]))
    what = (
        "Each outcome's term of KL(q‖p): how much more surprisal, or −log of its "
        "probability, it has "
        "under p than under q, weighted by q."
    )
    notes = ["Each panel has its own scale."] * (len(panels) > 1)
    heading = "q × (surprisal under p − surprisal under q)"
    return Presentation([results.chart("surprisal", what, panels, *notes, heading=heading)])


def sequence_gradient(results: Results) -> Presentation:
    if "token_gradient_missed" not in results.table:
        return Presentation()
    results = results.only(results.table["token_gradient_missed"].notna()).largest
    if results.table.empty:
        return Presentation()
    drawn, panels = results.some_sweeps(3), []
    labels = {"missed": "error ÷ the true norm", "angle": "angle, degrees"}
    for column, label in labels.items():
        row = []
        for facet in drawn.sweeps():
            rows = facet.with_curves.dropna(subset=f"token_gradient_{column}")
            data = points("", rows[facet.x], exact=rows[f"token_gradient_{column}"])
            row.append(facet.panel(label, data, yscale="linear", is_share=column == "missed"))
        is_alike = {(panel.xlabel, panel.kind) for panel in row} == {(row[0].xlabel, "lines")}
        panels += (
            [overlaid(row, "how far off it is" if column == "missed" else "how far it is turned")]
            if is_alike
            else row
        )
    what = "The expected gradient of a per-token KL loss, against that of the whole sequence's KL."
    chart = drawn.chart(
        "sequence-gradient",
        what,
        panels,
        point=_missed(drawn),
        heading="The gradient of a per-token KL loss, against that of the sequence's KL",
        columns=len(panels) // 2 * (len(panels) > 2),
    )
    return Presentation([chart], [_missed(results)])


def _missed(results: Results) -> str:
    worst = highest(results.table, results.table["token_gradient_missed"])
    if worst["highest"] < 1e-9:
        return "A per-token loss has the gradient of the whole sequence's KL here."
    return (
        f"A per-token loss misses up to {share(worst['highest'])} of the gradient of the whole "
        f"sequence's KL, on {worst['phrase']}."
    )
