"""What the kinds of study that run `simulate` share: their keys, their jobs and some views.

Their table has a row for each estimator, at each setting of each pair and each batch size.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import numpy as np
import pandas as pd

from approxkl._core.text import listed, plural
from approxkl.catalog.estimator import Estimator
from approxkl.catalog.selection import baseline_among
from approxkl.distributions.base import Pair
from approxkl.simulation.batches import SimulationJob
from approxkl.simulation.jobs import Row
from approxkl.study.figures.measures import is_trusted, usable_kl, with_baseline
from approxkl.study.figures.parameters import error_along_parameters
from approxkl.study.figures.results import CELL, SUBSET, Presentation, Results
from approxkl.study.figures.routine import ColumnFigure, WholeTable
from approxkl.study.figures.summaries import LOSS, TIE, UNDECIDED, WIN, Pivot, by_ratio
from approxkl.study.grids import spread_over
from approxkl.study.kind import Listed, PairStudy
from approxkl.study.lineup import Lineup
from approxkl.study.pairs import PairConfig, Point
from approxkl.study.schema import SEVERAL, Count, under
from approxkl.tables.numbers import Number, extent

_MOST_SETTINGS, _MOST_ESTIMATORS = 12, 8  # in a headline
_MOST_QUOTED = 60  # settings in numbers.tex
_VERBS = {WIN: "beats", TIE: "ties with", LOSS: "loses to", UNDECIDED: "is undecided against"}


class Simulation(PairStudy):
    """The base of every kind that is built on `simulate`."""

    estimators: Annotated[list[Listed], SEVERAL] = ["k1", "k2", "k3"]
    samples: Annotated[list[Count], SEVERAL] = [100_000]
    replicates: Count = 1
    baseline: str | None = None

    def admit(self, estimator: Estimator) -> None:
        """Refuse one that reads more than any pair can supply."""
        if estimator.reader or estimator.needs_probabilities or estimator.reads == "tokens":
            points = (keys.at(keys.grid.places()[0]) for keys in self.pairs)
            first = next(points).pair.lacks(estimator)
            if first and all(point.pair.lacks(estimator) for point in points):
                raise ValueError(first)

    def baseline_of(self, lineup: Lineup) -> str:
        if self.baseline is None:
            k3 = "k3" if self.divergence == "kl" else f"{self.divergence}/k3"
            return k3 if k3 in lineup.estimators else next(iter(lineup.estimators))
        with under("baseline"):
            return baseline_among(self.baseline, lineup.estimators)

    def simulation(self, pair: Pair, size: int, lineup: Lineup) -> SimulationJob:
        """Return a job. An estimator that a user added joins if the pair has what it reads."""
        baseline, estimators = self.baseline_of(lineup), dict(lineup.estimators)
        says_reads = any(one.reader for one in estimators.values())
        for title, one in lineup.estimators.items():
            can_serve = not pair.lacks(one) and size >= pair.cost(one)
            if one.name in lineup.added and title != baseline and not can_serve:
                del estimators[title]
        return SimulationJob(
            pair, size, self.replicates, estimators, baseline, self.seed, says_reads
        )

    def simulations(self, lineup: Lineup) -> Iterator[tuple[PairConfig, Point, SimulationJob]]:
        """Yield a checked job for each setting and batch size."""
        for keys, point in self.points(len(self.samples)):
            for size in self.samples:
                job = self.simulation(point.pair, size, lineup)
                with under(point.where):
                    job.check()
                yield keys, point, job

    def with_derived_columns(self, results: Results) -> Results:
        table = results.table
        is_baseline, cell = table["estimator"] == results.baseline, list(table.filter(CELL))
        return replace(results, table=with_baseline(table, is_baseline, cell))

    def added_figures(self, results: Results, has_ratio: bool = False) -> Presentation:
        """Show the estimators that a user varied or added, whatever figures the config asks for."""
        shown = error_along_parameters(results)
        shown += _partly_run(results)
        if results.added and self.replicates > 1 and not has_ratio:
            shown += mse_ratio(results.only(results.table["label"].isin(results.added)))
        return shown

    def tables(self, results: Results) -> Presentation:
        keys = "divergence", "samples", "replicates", "estimator"
        return error_headline(results) + WholeTable(self.title, keys)(results)


def _partly_run(results: Results) -> Presentation:
    table = results.table
    counts, total = table.groupby("label", sort=False)["pair"].nunique(), table["pair"].nunique()
    findings = [
        f"{label} ran on {count} of the {total} pairs: the others cannot supply what it reads."
        for label, count in counts[counts.index.isin(results.added) & (counts < total)].items()
    ]
    return Presentation(findings=findings)


def exact_rmse(pair: Pair, estimator: Estimator, row: Row) -> Row:
    noise = row["exact_std"] / math.sqrt(row["samples"])
    return {"exact_rmse": math.hypot(row["exact_bias"], noise)}


def error_headline(results: Results) -> Presentation:
    """Tabulate the error at a few settings, and give the numbers of many."""
    results = results.largest
    table, size = results.table, results.table["samples"].iloc[0]
    noise = table["exact_std"] / np.sqrt(size)
    table = table.assign(exact_rmse=np.hypot(table["exact_bias"], noise))
    is_usable = usable_kl(table).notna() & table[["rmse", "exact_rmse"]].notna().any(axis=1)
    if is_usable.any():
        table = table[is_usable]
        pivot = Pivot("rmse", ["setting", "true_kl"], relative=True, best="min")
        caption = f"The RMSE of a batch of {plural(size, 'draw')}, as a multiple of the true KL."
    else:
        pivot = Pivot("mean", ["setting", "true_kl"], prefers_exact=False)
        caption = "Each estimator's mean, in nats."
    rows = _some(_some(table, "point", _MOST_SETTINGS), "estimator", _MOST_ESTIMATORS)
    if len(rows) < len(results.table):
        caption += f" {SUBSET}"
    numbers: dict[str, Number] = {}
    for column in (pivot.column, "std", "bias"):
        unranked = replace(pivot, column=column, best=None)
        _, _, quoted = unranked.sheet(_some(table, "point", _MOST_QUOTED))
        numbers |= quoted
    return Presentation(numbers=numbers) + pivot.headline(rows, caption, results.sample)


def _some(table: pd.DataFrame, column: str, most: int) -> pd.DataFrame:
    return table[table[column].isin(spread_over(table[column].unique().tolist(), most))]


def unusable_kls(results: Results) -> Presentation:
    """Say where the KL is such that no figure can be a multiple of it."""
    table, kl, findings = results.table, results.table["true_kl"], []
    cases = {
        "infinite on {}: q draws something that p rules out, or all but rules out": kl == np.inf,
        "0 on {}, so no error can be given as a multiple of it": kl == 0,
        "unknown on {}, so no bias can be measured there": kl.isna(),
    }
    for words, holds in cases.items():
        if holds.any():
            is_whole_pair = holds.groupby(table["pair"]).transform("all")
            places = table["phrase"].mask(is_whole_pair, "“" + table["pair"] + "”")[holds]
            findings.append(f"The KL is {words.format(listed(list(places.unique()), 3))}.")
    return Presentation(findings=findings)


def mse_ratio(results: Results) -> Presentation:
    """Show each estimator's mean squared error against the baseline's."""
    baseline = results.baseline
    figure = ColumnFigure(
        "mse-ratio",
        f"The mean squared error (MSE), as a multiple of {baseline}'s on the same draws.",
        "mse_ratio",
        keep=lambda table: table["estimator"] != baseline,
        label=f"MSE ÷ {baseline}'s",
        levels={f"as good as {baseline}": 1},
        finding=_against_baseline,
    )
    return figure(results)


def _against_baseline(results: Results) -> str:
    table, sentences = results.table, []
    table = table[is_trusted(table, "mse_ratio") & np.isfinite(table["mse_ratio"])]
    # Of an estimator's variants, the one that is typically best speaks for all.
    typical = table.groupby(["label", "estimator"], sort=False)["mse_ratio"].median()
    chosen = [title for _, title in typical.groupby("label", sort=False).idxmin()]
    for name, rows in table[table["estimator"].isin(chosen)].groupby("estimator", sort=False):
        ratio = rows["mse_ratio"]
        verdict = by_ratio(np.sqrt(ratio), rows["mse_ratio_se"] / ratio / 2, rows)
        counts = {verb: (verdict == key).sum() for key, verb in _VERBS.items()}
        (verb, count), *others = [(verb, count) for verb, count in counts.items() if count]
        where = f"at {count} of the {len(rows)} settings" if others else "at every setting"
        clauses = [f"{verb} {results.baseline} {where} whose error can be trusted"]
        clauses += [f"{verb} it at {count}" for verb, count in others]
        ends = extent(ratio.min(), ratio.max())
        sentences.append(f"{name} {listed(clauses)}, with {ends} times its mean squared error.")
    if any(_VERBS[TIE] in sentence for sentence in sentences):
        sentences.append("A tie is reliably within 5% in the RMSE.")
    return " ".join(sentences)
