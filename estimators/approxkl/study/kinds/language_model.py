"""`kind = "language-model"`: estimators on recorded rollouts, against the recorded exact KL.

The table has two parts. On the *whole file*, each estimator is set beside the exact KL at the same
positions, which shows its bias. On *resampled* batches, it gets an RMSE and a coverage by size.

Prompts are resampled first, with replacement, and each brings its sequences, up to half a batch.
Such batches centre on an estimator's value for the whole file, which is off by chance even for an
unbiased one. That error is taken out, unless it is over three standard errors and so shows a bias.
A resampled row is reliable if the estimator is so on the whole file, and if a bias that the file is
too small to show could not be most of its RMSE.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd

from approxkl._arrays import Floats
from approxkl._core.text import listed
from approxkl.catalog.auto import t_quantile
from approxkl.catalog.estimator import Estimator
from approxkl.catalog.selection import as_estimators
from approxkl.estimators import k3_of
from approxkl.inference.diagnostics import diagnose, is_reliable
from approxkl.inference.inputs import Batch
from approxkl.inference.intervals import confidence_interval, t_interval, token_values
from approxkl.inference.sums import Sums
from approxkl.io.reading import EXAMPLE, read_rollouts
from approxkl.io.rollouts import Rollouts
from approxkl.plot.charts import Panel, points
from approxkl.simulation import scores
from approxkl.simulation.jobs import Job, Row, stream
from approxkl.study.families import Positive
from approxkl.study.figures.measures import measured
from approxkl.study.figures.parameters import along_parameters
from approxkl.study.figures.results import Presentation, Results, View
from approxkl.study.figures.summaries import by_rmse, name_of, standings, unused
from approxkl.study.kind import Study
from approxkl.study.lineup import Lineup
from approxkl.study.schema import SEVERAL, under, whole
from approxkl.tables.numbers import Number, measurement, number
from approxkl.tables.sheets import Sheet, sheet_of

_EXACT = "rao-blackwell"  # the estimator whose value at each position is the exact KL there
_WHOLE, _RESAMPLED = "whole file", "resampled"  # in the column `batch`
_THREE_SIGMA = 0.9973  # as a confidence
_MOST_FOLDS = 32  # of a jackknife


class LanguageModelStudy(Study):
    file: str | None = None  # beside the config; the bundled example if absent
    clamp: Positive = 10.0
    sequences: Annotated[list[Annotated[int, whole(2, 10_000)]], SEVERAL] = [4, 16, 64]
    replicates: Annotated[int, whole(2, 100_000)] = 400

    own_labels = "clamped k3"

    def data_files(self) -> Mapping[str, Path]:
        path = EXAMPLE if self.file is None else self._folder / self.file
        return {path.name: path}

    def admit(self, estimator: Estimator) -> None:
        if estimator.reads == "tokens" or estimator.reader:
            estimator.require_per_draw("recorded rollouts")

    def jobs(self, lineup: Lineup) -> Iterator[Job]:
        with under("file"):
            rollouts = read_rollouts(*self.data_files().values())
            if rollouts.exact_kl is None or rollouts.mask.ndim != 2:
                raise ValueError(
                    "it needs sequences with exact_kl, as `approxkl record` saves them"
                )
            prompts = _prompts(rollouts)
        clamped = Estimator("clamped k3", lambda d: np.minimum(k3_of(d.log_ratio), self.clamp))
        estimators = {
            **as_estimators(["k1", "k2", "k3"]),
            clamped.name: clamped,
            **as_estimators(["auto", _EXACT]),
            **lineup.estimators,
        }
        given = rollouts, prompts, estimators
        yield Job.of(partial(_whole_rows, *given), {"batch": _WHOLE})
        for size in self.sequences:
            yield Job.of(partial(_resampled_rows, self, *given, size), {"batch": _RESAMPLED})

    def views(self, results: Results) -> list[View]:
        models = "q is SmolLM2-135M-Instruct, and p is its base model."
        if self.file is not None:
            models = f"q and p are the policy and the reference in {Path(self.file).name}."
        size = _size_of(results)
        return [
            partial(_estimates, models=models, size=size),
            partial(_rmse, models=models, size=size, replicates=self.replicates),
            partial(_tables, title=self.title),
        ]


@dataclass(frozen=True)
class _Sample:
    """The tokens of some prompts, and the exact KL at each."""

    batch: Batch
    sums: Sums
    exact: Floats

    @classmethod
    def of(cls, rollouts: Rollouts, prompts: list[Floats]) -> "_Sample":
        rows = np.concatenate(prompts)
        groups = np.arange(len(prompts)).repeat(list(map(len, prompts)))
        batch = Batch.of(rollouts.logprob[rows], rollouts.ref_logprob[rows], rollouts.mask[rows])
        return cls(batch, Sums.of(batch, groups), batch.tokens(rollouts.exact_kl[rows]))

    def values(self, estimator: Estimator) -> Floats:
        """Return a value for each token; but a user's per-batch estimator has only one."""
        if estimator.reads == "tokens":
            return self.exact
        return token_values(estimator, self.batch, self.sums)

    def estimate(self, estimator: Estimator) -> tuple[Any, Any, Any]:
        """Return the value, and the ends of its 95% interval."""
        if estimator.adapts:
            found = confidence_interval(estimator, self.batch, self.sums)
            return found.value, found.low, found.high
        values, clusters = self.values(estimator), self.sums.clusters
        value, stderr = clusters.mean(values) if values.ndim else (values, math.nan)
        return scores.Answers.around(value, stderr, clusters.count)[:3]


def _prompts(rollouts: Rollouts) -> list[Floats]:
    """Return each prompt's rows. Without two prompts to draw from, each row stands alone."""
    batch = Batch.of(rollouts.logprob, rollouts.ref_logprob, rollouts.mask)
    clusters = Sums.of(batch, rollouts.groups, exact_kl=rollouts.exact_kl).clusters
    rows, prompt = np.flatnonzero(rollouts.mask.any(axis=1)), clusters.cluster
    if prompt is None or clusters.count < 2:
        return list(rows[:, None])
    return np.split(rows[prompt.argsort(kind="stable")], np.bincount(prompt).cumsum()[:-1])


@np.errstate(all="ignore")
def _whole_rows(
    rollouts: Rollouts, prompts: list[Floats], estimators: Mapping[str, Estimator]
) -> list[Row]:
    sample, rows = _Sample.of(rollouts, prompts), []
    batch, sums, clusters = sample.batch, sample.sums, sample.sums.clusters
    truth = clusters.mean(sample.exact)[0]
    size = {"sequences": clusters.lengths.size, "tokens": int(sums.tokens)}
    for one in estimators.values():
        values = sample.values(one)
        if values.ndim == 0:
            row = {"reliable": False, "mean": float(values), "bias": values - truth}
            row["bias_se"] = _jackknife_error(one, rollouts, prompts)
        else:
            if one.is_blend:
                found = confidence_interval(one, batch, sums)
            else:
                found = t_interval(values, sums)
            diagnostics = diagnose(one, batch, sums, found, rollouts.on_policy)
            row = {
                # The row measures a bias, so one is no reason to distrust it.
                "reliable": bool(is_reliable(d for d in diagnostics if d.code != "biased")),
                "low": float(found.low),
                "high": float(found.high),
                "mean": float(found.value),
                "mean_se": float(found.stderr),
                "bias": float(found.value) - truth,
                "bias_se": clusters.mean(values - sample.exact)[1],
                "std": values.std(ddof=1),
                "negative_fraction": (values < 0).mean(),
            }
        rows.append({**size, **one.columns, "true_kl": truth, **row})
    return rows


def _jackknife_error(estimator: Estimator, rollouts: Rollouts, prompts: list[Floats]) -> float:
    """Return the error of a per-batch estimator's bias, by leaving out some prompts at a time."""
    folds, biases = min(len(prompts), _MOST_FOLDS), []
    if folds < 2:
        return math.nan
    for fold in range(folds):
        kept = _Sample.of(rollouts, [rows for at, rows in enumerate(prompts) if at % folds != fold])
        biases.append(kept.values(estimator) - kept.exact.mean())
    return float(np.std(biases) * math.sqrt(folds - 1))


@np.errstate(all="ignore")
def _resampled_rows(
    study: LanguageModelStudy,
    rollouts: Rollouts,
    prompts: list[Floats],
    estimators: Mapping[str, Estimator],
    size: int,
) -> list[Row]:
    """Score batches against the exact KL, less the error that the file has by chance.

    Batches centre on an estimator's value for the whole file, so that error would otherwise pass
    for a bias, which no size of batch removes.
    """
    rng, count, baseline = stream(study.seed, size), study.replicates, list(estimators).index("k3")
    whole = _whole_rows(rollouts, prompts, estimators)
    truth, on_file = whole[0]["true_kl"], list(zip(estimators.values(), whole, strict=True))
    estimates, prompts_drawn = [], 0
    for _ in range(count):
        drawn = _draw_prompts(prompts, size, rng)
        sample = _Sample.of(rollouts, drawn)
        estimates.append([sample.estimate(one) for one in estimators.values()])
        prompts_drawn += len(drawn)

    is_biased = [_shows_bias(one, row, len(prompts)) for one, row in on_file]
    chance = np.where(is_biased, 0.0, [row["bias"] for row in whole])
    centred = (np.array(estimates) - chance[:, None]).transpose(1, 2, 0)
    answers = [scores.Answers(*one) for one in centred]
    sums = scores.error_sums(answers, truth, baseline)
    cell = {"sequences": size, "prompts": prompts_drawn / count}
    rows = [
        {**cell, **one.columns, "true_kl": truth, "reliable": file["reliable"]}
        | scores.of_batches(own, sums[baseline], count)
        for (one, file), own in zip(on_file, sums, strict=True)
    ]
    rows = scores.with_rmse_over_best(rows, scores.error_products(answers, truth), count, _EXACT)

    for row, (one, file), has_bias in zip(rows, on_file, is_biased, strict=True):
        if has_bias:  # which is known only as well as the file knows it
            relative = abs(file["bias"]) * file["bias_se"] / row["rmse"] ** 2
            for name, power in (("rmse", 1), ("mse_ratio", 2), ("rmse_over_best", 1)):
                row[f"{name}_se"] = np.hypot(row[f"{name}_se"], relative * row[name] * power)
        elif not one.is_blend and file["bias_se"] > row["rmse"]:
            row["reliable"] = False  # a bias that the file cannot show may be most of the error
    return scores.with_baseline_doubt(rows, baseline)


def _draw_prompts(prompts: list[Floats], size: int, rng: np.random.Generator) -> list[Floats]:
    """Draw prompts until they fill a batch. None takes over half, since an interval needs two."""
    batch, left = [], size
    while left:
        rows = rng.permutation(prompts[rng.integers(len(prompts))])[: min(left, size // 2)]
        batch.append(rows)
        left -= len(rows)
    return batch


def _shows_bias(estimator: Estimator, whole: Row, prompts: int) -> bool:
    if estimator.is_blend and not whole["reliable"]:  # r's tail explains more than its error says
        return not math.isfinite(whole["bias"])
    return not abs(whole["bias"]) <= t_quantile(_THREE_SIGMA, prompts) * whole["bias_se"]


# The figures.

ESTIMATES = "the estimate, with its 95% interval"
RESAMPLING = (
    "A batch is made of prompts that are picked with replacement, each with its completions. "
    "No pick supplies over half of it. "
    "An estimator's error on the whole file counts as bias only where it is clearly more than "
    "chance."
)
_NO_TAIL = "Resampling cannot show a tail that the file lacks."


def _estimates(results: Results, models: str, size: str) -> Presentation:
    rows = _part(results.table, _WHOLE)
    if rows.empty:
        return Presentation()
    names, truth = rows["estimator"], rows["true_kl"].iloc[0]
    ends = {"low": rows["low"], "high": rows["high"]}
    error = rows["mean_se"].where(rows["low"].isna())  # a row without an interval shows this
    means = points(
        names, names, measured=rows["mean"], error=error, reliable=rows["reliable"], **ends
    )

    def dots(title: str, data: pd.DataFrame, label: str, exact: float) -> Panel:
        return Panel(
            title, data, "", label, kind="dots", yscale="linear", levels={"exact KL": exact}
        )

    errors = measured(rows, "bias", names, names)
    panels = [
        dots(ESTIMATES, means, "mean over tokens, nats", truth),
        dots("its error, ± one standard error", errors, "estimate − exact KL, nats", 0),
    ]
    what = "Each estimate beside the exact KL at the same positions, from the whole vocabulary."
    sample = f"The file has {size}. Errors are by prompt if it names prompts."
    finding = _agreement(rows[names != _EXACT], truth)
    chart = results.chart(
        "estimates", what, panels, point=finding, distributions=models, sample=sample
    )
    return Presentation([chart], [finding])


def _agreement(rows: pd.DataFrame, truth: float) -> str:
    clauses = [f"The exact KL is {number(truth)} nats a token"]
    is_off = rows["reliable"] & (rows["bias"].abs() > 3 * rows["bias_se"])
    if near := list(rows["estimator"][rows["reliable"] & ~is_off]):
        verb = "agrees" if len(near) == 1 else "agree"
        clauses.append(f"{listed(near)} {verb} with it to three standard errors")
    for row in rows[is_off].to_dict("records"):
        clauses.append(
            f"{row['estimator']} misses it by {measurement(row['bias'], row['bias_se'])}"
        )
    if unreliable := list(rows["estimator"][~rows["reliable"]]):
        clauses.append(f"the error of {listed(unreliable)} cannot be trusted")
    return "; ".join(clauses) + "."


def _rmse(results: Results, models: str, size: str, replicates: int) -> Presentation:
    rows = _part(results.table, _RESAMPLED)
    if rows.empty:
        return Presentation()
    data = measured(rows, "rmse", rows["estimator"], rows["sequences"], relative=True)
    panel = Panel("", data, "sequences in a batch", "RMSE ÷ KL", xscale="log", yscale="log")
    what = (
        "The root mean square error (RMSE) of a batch's estimate, as a multiple of the "
        "file's exact KL."
    )
    sample = f"Each point has {replicates:,} batches resampled from {size}; seed {results.seed}."
    words: dict[str, Any] = {"distributions": models, "sample": sample, "details": [RESAMPLING]}
    finding = _lowest_error(rows[rows["estimator"] != _EXACT])
    chart = results.chart("rmse", what, [panel], _NO_TAIL, point=finding, **words)
    groups = [(f"{count} sequences", mine) for count, mine in rows.groupby("sequences")]
    varied = along_parameters(results, groups, "rmse", f"{what} {_NO_TAIL}", relative=True, **words)
    return Presentation([chart], [finding]) + varied


def _lowest_error(rows: pd.DataFrame) -> str:
    rows = rows[rows["sequences"] == rows["sequences"].max()]
    if len(rows) < 2:
        return ""
    rows = by_rmse(rows, rows["true_kl"], ("sequences",))
    who = standings(rows, ["sequences"], "the lowest error", "size")
    if not who:
        return ""
    return (
        f"{who} From the sampled tokens alone, in batches of {rows['sequences'].iloc[0]:,} "
        f"sequences, it is {number(100 * rows['least'].iloc[0], 2)}% of the KL."
    )


def _tables(results: Results, title: str) -> Presentation:
    whole, resampled = (_part(results.printed, batch) for batch in (_WHOLE, _RESAMPLED))
    sheets = [
        sheet_of(
            whole, f"{title}: the whole file", ["sequences", "tokens", "true_kl", "estimator"]
        ),
        sheet_of(
            resampled,
            f"{title}: resampled batches, seed {results.seed}",
            ["true_kl", "sequences", "prompts", "estimator"],
        ),
    ]
    return replace(_headline(results), sheets=sheets)


def _headline(results: Results) -> Presentation:
    rows, lines = _part(results.table, _WHOLE), []
    numbers: dict[str, Number] = {"exact-kl": number(rows["true_kl"].iloc[0])}
    for row in rows.to_dict("records"):
        line = [row["estimator"]]
        for column in ("mean", "bias"):
            found = measurement(row[column], row.get(f"{column}_se", 0))
            line.append(found.text if row["reliable"] else f"{found.text}†")
            numbers[unused(name_of(column, row["estimator"]), numbers)] = Number(found, line[-1])
        lines.append(line)
    caption = (
        f"Estimates of the KL of a token, in nats, from {_size_of(results)}, ± one standard error. "
        f"The exact KL is {numbers['exact-kl']}."
    )
    if not rows["reliable"].all():
        caption += " † Its error cannot be trusted."
    sheet = Sheet(caption, ["estimator", "estimate", "minus the exact KL"], lines, 1)
    return Presentation(headline=[sheet], numbers=numbers)


def _part(table: pd.DataFrame, batch: str) -> pd.DataFrame:
    return table[table["batch"] == batch].drop(columns="batch")


def _size_of(results: Results) -> str:
    row = _part(results.table, _WHOLE).iloc[0]
    return f"{row['tokens']:,.0f} tokens in {row['sequences']:,} sequences"
