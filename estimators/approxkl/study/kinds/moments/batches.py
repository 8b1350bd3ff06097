"""What a batch's estimate does: its error, its interval and its sign."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from approxkl._core.text import listed, plural
from approxkl.plot.charts import Panel, points
from approxkl.study.figures.measures import BATCH_LABEL, RELATIVE_RMSE, is_trusted, usable_kl
from approxkl.study.figures.ranking import (
    LOSS,
    TIE,
    TIES,
    UNDECIDED,
    WIN,
    by_ratio,
    by_rmse,
    standings,
)
from approxkl.study.figures.results import Facet, Results, highest, kl_words, overlaid
from approxkl.study.files import Presentation
from approxkl.study.kinds.moments.draws import ever_negative
from approxkl.tables.numbers import extent, measurement, number, share

TARGET = 0.1  # the relative RMSE for `draws-needed`
LEVEL = 0.95
_VERBS = {WIN: "beats", TIE: "ties with", LOSS: "loses to", UNDECIDED: "is undecided against"}


def _along_sizes(results: Results) -> tuple[Results, Iterator[Facet]]:
    """Return what is drawn and its facets: along the batch size, or the sweeps if there is one."""
    if results.table["samples"].nunique() > 1:
        return (drawn := results.some_points()), drawn.points()
    return (drawn := results.some_sweeps()), drawn.sweeps()


def _in_batches(results: Results) -> str:
    return f"In batches of {plural(results.table['samples'].max(), 'draw')}"


def rmse(results: Results) -> Presentation:
    (drawn, facets), panels = _along_sizes(results), []
    for facet in facets:
        sizes = facet.rows["samples"]
        k2 = facet.rows[(facet.rows["estimator"] == "k2") & (facet.x == "samples")].head(1)
        even = [
            n for n in (k2["exact_std"] / k2["exact_bias"]) ** 2 if sizes.min() <= n <= sizes.max()
        ]
        panels.append(facet.plot("rmse", relative=True, marks={"k2's bias equals its noise": even}))
    chart = drawn.chart("rmse", RELATIVE_RMSE, panels, point=_lowest_rmse(drawn))
    return Presentation([chart], [_lowest_rmse(results)])


def _lowest_rmse(results: Results) -> str:
    table = by_rmse(results.table)
    if table["estimator"].nunique() < 2:
        return ""
    contest = ["point", "samples"]
    unit = "case" if table["samples"].nunique() > 1 else "setting"
    sentence = standings(table, contest, "the lowest RMSE", unit)
    return f"{sentence} {TIES}" if table[table["is_best"]].duplicated(contest).any() else sentence


def best(results: Results) -> Presentation:
    drawn, panels = results.some_sweeps(), []
    for facet in drawn.sweeps():
        rows = by_rmse(facet.rows)
        order = pd.factorize(rows["estimator"])[0]  # so that the legend has the usual one
        rows = rows.iloc[np.argsort(order, kind="stable")]
        unsettled = rows[rows["is_undecided"]].drop_duplicates(["point", "samples"])
        unsettled = unsettled.assign(estimator=UNDECIDED, score=unsettled["least"], is_exact=False)
        if len(rows := pd.concat([rows[rows["is_best"]], unsettled])):
            exact, value = (rows["score"].where(rows["is_exact"] == side) for side in (True, False))
            sizes = rows["samples"]
            x, y = (rows[facet.x], sizes) if facet.is_along else (sizes, rows[facet.x])
            labels = (facet.xlabel, BATCH_LABEL) if facet.is_along else (BATCH_LABEL, "")
            data = points(rows["estimator"], x, exact=exact, measured=value, y=y)
            panels.append(
                Panel(facet.title, data, *labels, kind="map", pairs=rows["pair"].unique())
            )
    what = "The estimator whose RMSE is lowest, and any that tie with it."
    chart = drawn.chart(
        "best",
        what,
        panels,
        heading="Which estimator has the lowest RMSE?",
        point=_lowest_rmse(drawn).removesuffix(f" {TIES}"),
    )
    notes = [TIES, *chart.notes]
    return Presentation([replace(chart, notes=notes)], [_lowest_rmse(results)])


def coverage(results: Results) -> Presentation:
    drawn, facets = _along_sizes(results)
    panels = [f.plot("coverage", ylim=(-0.04, 1.04), levels={"95%": LEVEL}) for f in facets]
    what = "How often a batch's 95% interval holds the true KL."
    chart = drawn.chart("coverage", what, panels, point=_shortfalls(drawn.largest))
    return Presentation([chart], [_shortfalls(results.largest)])


def _shortfalls(results: Results) -> str:
    rows = results.table.dropna(subset="coverage")
    # Three errors, since many settings are searched for the worst.
    short = rows[rows["coverage"] < LEVEL - 3 * np.sqrt(LEVEL * (1 - LEVEL) / rows["replicates"])]
    if not (worst := highest(short, -short["coverage"])):
        return f"{_in_batches(results)}, no 95% interval clearly covers too seldom." * bool(
            len(rows)
        )
    held = measurement(worst["coverage"], worst["coverage_se"], is_share=True)
    return (
        f"{_in_batches(results)}, the 95% interval covers too seldom for "
        f"{listed(list(short['estimator'].unique()), 5)}. At worst it holds the KL {held} of the "
        f"time, for {worst['estimator']} on {worst['phrase']}."
    )


def negative_batches(results: Results) -> Presentation:
    negative, notes = ever_negative(results, "negative_batches")
    drawn, along = _along_sizes(negative)
    facets, names = list(along), drawn.table["estimator"].unique()
    label = (
        f"batches whose mean {names[0]} < 0" if len(names) == 1 else "batches with a mean below 0"
    )
    panels = [facet.plot("negative_batches", label=label) for facet in facets]
    if len(names) == 1 and facets[0].x == "samples":  # one panel holds a pair's settings
        by_pair: dict[str, list[Panel]] = {}
        for facet, panel in zip(facets, panels, strict=True):
            by_pair.setdefault(panel.pairs[0], []).append(
                replace(panel, title=kl_words(facet.rows))
            )
        if all(len({panel.title for panel in mine}) == len(mine) for mine in by_pair.values()):
            panels = [overlaid(mine, pair) for pair, mine in by_pair.items()]
    what = "The chance that a batch's mean is negative."
    chart = drawn.chart("negative-batches", what, panels, *notes, point=_negative(drawn.largest))
    return Presentation([chart], [_negative(results.largest)])


def _negative(results: Results) -> str:
    rows = results.table
    worst = highest(rows, rows["exact_negative_batches"].fillna(rows["negative_batches"]))
    if not worst or worst["highest"] < 0.001:
        return ""
    error = worst["negative_batches_se"] if np.isnan(worst["exact_negative_batches"]) else np.nan
    return (
        f"{_in_batches(results)}, the mean of {worst['estimator']} is negative "
        f"{measurement(worst['highest'], error, is_share=True)} of the time on {worst['phrase']}."
    )


def draws_needed(results: Results) -> Presentation:
    drawn = results.largest.some_sweeps()
    label = f"draws for a {share(TARGET)} error"
    panels = [facet.plot("draws_needed", label=label) for facet in drawn.sweeps()]
    what = f"The draws that bring the RMSE down to {share(TARGET)} of the KL."
    notes = ["A line ends where no number of draws will do."]
    notes *= int(np.isinf(drawn.table["exact_draws_needed"]).any())
    chart = drawn.chart("draws-needed", what, panels, *notes, point=_needs(drawn))
    return Presentation([chart], [_needs(results.largest)])


def _needs(results: Results) -> str:
    rows = results.table[usable_kl(results.table).notna()].dropna(subset="exact_draws_needed")
    sentences = []
    for end in filter(None, (highest(rows, -rows["true_kl"]), highest(rows, rows["true_kl"]))):
        needs = rows[rows["point"] == end["point"]].set_index("estimator")["exact_draws_needed"]
        finite = needs[needs < math.inf].sort_values(kind="stable")
        alike = finite.groupby(finite.map(lambda n: number(n, 2).text), sort=False)
        words = [
            f"{count}{' draws' * (not at)} with {' or '.join(same.index)}"
            for at, (count, same) in enumerate(alike)
        ]
        never = list(needs.index[needs == math.inf])
        sentences.append(
            f"At a KL of {number(end['true_kl'], 2)}, a {share(TARGET)} error "
            + (f"takes {listed(words)}{', and ' * bool(never)}" * bool(words))
            + f"is out of reach for {listed(never)}" * bool(never)
            + "."
        )
    return " ".join(dict.fromkeys(sentences))


def mse_ratio(results: Results) -> Presentation:
    others = results.only(results.table["estimator"] != results.baseline).largest
    if others.table.empty:
        return Presentation()
    drawn, label = others.some_sweeps(), f"MSE ÷ {results.baseline}'s"
    levels = {f"as good as {results.baseline}": 1}
    panels = [facet.plot("mse_ratio", label=label, levels=levels) for facet in drawn.sweeps()]
    what = f"The mean squared error (MSE), as a multiple of {results.baseline}'s on the same draws."
    chart = drawn.chart("mse-ratio", what, panels, point=_against_baseline(drawn))
    return Presentation([chart], [_against_baseline(others)])


def _against_baseline(results: Results) -> str:
    table, sentences = results.table, []
    table = table[is_trusted(table, "mse_ratio") & np.isfinite(table["mse_ratio"])]
    # Of an estimator's variants, the one that is typically best speaks for all.
    typical = table.groupby(["label", "estimator"], sort=False)["mse_ratio"].median()
    chosen = [title for _, title in typical.groupby("label", sort=False).idxmin()]
    for name, rows in table[table["estimator"].isin(chosen)].groupby("estimator", sort=False):
        ratio = rows["mse_ratio"]
        side = by_ratio(np.sqrt(ratio), rows["mse_ratio_se"] / ratio / 2, rows)
        found = [(verb, count) for key, verb in _VERBS.items() if (count := (side == key).sum())]
        ends = extent(ratio.min(), ratio.max())
        (verb, count), *others = found
        share_of = f"at {count} of the {len(rows)} settings" if others else "at every setting"
        clauses = [f"{verb} {results.baseline} {share_of} whose error can be trusted"]
        clauses += [f"{verb} it at {count}" for verb, count in others]
        sentences.append(f"{name} {listed(clauses)}, with {ends} times its mean squared error.")
    if any(_VERBS[TIE] in sentence for sentence in sentences):
        sentences.append("A tie is shown to be within 5% in the RMSE.")
    return " ".join(sentences)


def finite_batches(results: Results) -> Presentation:
    results = results.only(results.table["true_kl"] == math.inf)
    if results.table.empty:
        return Presentation()
    drawn = results.largest.some_sweeps()
    panels = [facet.plot("finite_batches") for facet in drawn.sweeps()]
    what = "How often a batch gives a finite estimate of an infinite KL."
    chart = drawn.chart("finite-batches", what, panels, point=_looks_finite(drawn))
    return Presentation([chart], [_looks_finite(results.largest)])


def _looks_finite(results: Results) -> str:
    worst = highest(results.table, results.table["finite_batches"])
    held = measurement(worst["highest"], worst["finite_batches_se"], is_share=True)
    return (
        f"{_in_batches(results)}, an infinite KL looks finite {held} of the time on "
        f"{worst['phrase']}."
    )
