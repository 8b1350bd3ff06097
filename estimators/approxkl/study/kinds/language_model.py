"""`kind = "language-model"`: estimators on recorded rollouts, against the recorded exact KL."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.bracket import t_quantile
from approxkl.catalog.estimator import Estimator
from approxkl.catalog.selection import as_estimators
from approxkl.estimators import k3_of
from approxkl.inference.estimation import judge
from approxkl.inference.sample import Sample, gather
from approxkl.io.reading import EXAMPLE, read_rollouts
from approxkl.io.rollouts import Rollouts
from approxkl.simulation import contests, scores
from approxkl.simulation.jobs import Job, Row, stream
from approxkl.study.families import Positive
from approxkl.study.figures.results import Results
from approxkl.study.files import Presentation
from approxkl.study.kind import Study, View
from approxkl.study.kinds import language_model_figures as language_model
from approxkl.study.kinds.language_model_figures import EXACT, RESAMPLED, WHOLE
from approxkl.study.lineup import Lineup
from approxkl.study.schema import SEVERAL, under, whole
from approxkl.tables.sheets import sheet_of

_CLEAR = 0.9973  # the confidence of three standard errors
_FOLDS = 32  # of a jackknife, at most


class LanguageModelStudy(Study):
    file: str | None = None  # beside the config; the bundled example if absent
    clamp: Positive = 10.0
    sequences: Annotated[list[Annotated[int, whole(2, 10_000)]], SEVERAL] = [4, 16, 64]
    replicates: Annotated[int, whole(2, 100_000)] = 400

    def data_files(self) -> Mapping[str, Path]:
        path = EXAMPLE if self.file is None else self._folder / self.file
        return {path.name: path}

    def admit(self, estimator: Estimator) -> None:
        if estimator.reads == "tokens":
            estimator.require_per_draw("recorded rollouts")

    def jobs(self, lineup: Lineup) -> Iterator[Job]:
        with under("file"):
            rollouts = read_rollouts(*self.data_files().values())
            if rollouts.exact_kl is None or rollouts.mask.ndim != 2:
                raise ValueError(
                    "it needs sequences with exact_kl, as `approxkl record` saves them"
                )
            gather(rollouts.logprob, rollouts.ref_logprob, rollouts.mask, rollouts.groups)
        clamped = Estimator("clamped k3", lambda d: np.minimum(k3_of(d.log_ratio), self.clamp))
        estimators = {
            **as_estimators(["k1", "k2", "k3"]),
            clamped.name: clamped,
            **as_estimators(["auto", EXACT]),
            **lineup.estimators,
        }
        yield Job.of(partial(_whole, rollouts, estimators), {"batch": WHOLE})
        for size in self.sequences:
            yield Job.of(partial(self._resampled, rollouts, estimators, size), {"batch": RESAMPLED})

    @np.errstate(all="ignore")
    def _resampled(
        self, rollouts: Rollouts, estimators: Mapping[str, Estimator], size: int
    ) -> list[Row]:
        """Score batches against the exact KL, less the error that the file has by chance.

        Batches centre on an estimator's value for the whole file, so that error would otherwise
        pass for a bias, which no size of batch removes.
        """
        rng, prompts = stream(self.seed, size), _prompts(rollouts)
        whole, batches, drawn = _whole(rollouts, estimators), [], 0
        for _ in range(self.replicates):
            batch = _drawn(prompts, size, rng)
            sample, exact = _sample(rollouts, batch)
            batches.append([_estimated(one, sample, exact) for one in estimators.values()])
            drawn += len(batch)
        is_biased = [
            _shows_bias(one, row, len(prompts))
            for one, row in zip(estimators.values(), whole, strict=True)
        ]
        chance = np.where(is_biased, 0.0, [row["bias"] for row in whole])
        centred = (np.array(batches) - chance[:, None]).transpose(1, 2, 0)
        cell = {"sequences": size, "prompts": drawn / self.replicates}
        rows = _scored([scores.Answers(*one) for one in centred], estimators, whole)
        for row, one, on_file, counts in zip(
            rows, estimators.values(), whole, is_biased, strict=True
        ):
            if counts:  # its bias is known only as well as the file knows it
                doubt = abs(on_file["bias"]) * on_file["bias_se"] / row["rmse"] ** 2
                for name in ("rmse", "mse_ratio", "rmse_over_best"):
                    more = doubt * row[name] * (2 if name == "mse_ratio" else 1)
                    row[f"{name}_se"] = np.hypot(row[f"{name}_se"], more)
            elif not one.is_blend and on_file["bias_se"] > row["rmse"]:
                row["reliable"] = False  # a bias that the file cannot show may be most of the error
        rows = scores.with_baseline_doubt(rows, list(estimators).index("k3"))
        return [cell | row for row in rows]

    def views(self, results: Results) -> list[View]:
        models = "q is SmolLM2-135M-Instruct, and p is its base model."
        if self.file is not None:
            models = f"q and p are the policy and the reference in {Path(self.file).name}."
        size = language_model.size_of(results)
        return [
            partial(language_model.estimates, models=models, size=size),
            partial(language_model.rmse, models=models, size=size, replicates=self.replicates),
            self.tables,
        ]

    def tables(self, results: Results) -> Presentation:
        table = results.printed
        whole, batches = (
            table[table["batch"] == b].drop(columns="batch") for b in (WHOLE, RESAMPLED)
        )
        sheets = [
            sheet_of(
                whole,
                f"{self.title}: the whole file",
                ["sequences", "tokens", "true_kl", "estimator"],
            ),
            sheet_of(
                batches,
                f"{self.title}: resampled batches, seed {self.seed}",
                ["true_kl", "sequences", "prompts", "estimator"],
            ),
        ]
        return replace(language_model.headline(results), sheets=sheets)


def _prompts(rollouts: Rollouts) -> list[Floats]:
    """Return each prompt's rows. Without two prompts to draw from, each row stands alone."""
    rows = np.flatnonzero(rollouts.mask.any(axis=1))
    arrays = rollouts.logprob, rollouts.ref_logprob, rollouts.mask, rollouts.groups
    whole = gather(*arrays, exact_kl=rollouts.exact_kl).clusters
    if whole.cluster is None or whole.count < 2:
        return list(rows[:, None])
    return np.split(
        rows[whole.cluster.argsort(kind="stable")], np.bincount(whole.cluster).cumsum()[:-1]
    )


def _drawn(prompts: list[Floats], size: int, rng: np.random.Generator) -> list[Floats]:
    """Draw prompts until they fill a batch. None takes over half, since an interval needs two."""
    batch, left = [], size
    while left:
        rows = rng.permutation(prompts[rng.integers(len(prompts))])[: min(left, size // 2)]
        batch.append(rows)
        left -= len(rows)
    return batch


def _sample(rollouts: Rollouts, prompts: list[Floats]) -> tuple[Sample, Floats]:
    """Return these prompts' tokens, and the exact KL at each."""
    rows, groups = np.concatenate(prompts), np.arange(len(prompts)).repeat(list(map(len, prompts)))
    arrays = rollouts.logprob[rows], rollouts.ref_logprob[rows], rollouts.mask[rows]
    sample = gather(*arrays, groups, on_policy=rollouts.on_policy)
    return sample, rollouts.exact_kl[rows][sample.batch.counted].astype(float)


def _scored(
    answers: list[scores.Answers], estimators: Mapping[str, Estimator], whole: list[Row]
) -> list[Row]:
    truth, count, k3 = whole[0]["true_kl"], len(answers[0].value), list(estimators).index("k3")
    sums = scores.error_sums(answers, truth, k3)
    rows = [
        one.columns
        | {"true_kl": truth, "reliable": on_file["reliable"]}
        | scores.of_batches(mine, sums[k3], count)
        for one, on_file, mine in zip(estimators.values(), whole, sums, strict=True)
    ]
    return contests.with_rmse_over_best(rows, contests.products(answers, truth), count, EXACT)


def _shows_bias(estimator: Estimator, whole: Row, prompts: int) -> bool:
    if estimator.is_blend and not whole["reliable"]:  # r's tail explains more than its error says
        return not math.isfinite(whole["bias"])
    return not abs(whole["bias"]) <= t_quantile(_CLEAR, prompts) * whole["bias_se"]


def _values(estimator: Estimator, sample: Sample, exact: Floats) -> Floats:
    """Return a value for each token; but a user's per-batch estimator has only one."""
    return exact if estimator.reads == "tokens" else sample.values(estimator)


def _estimated(estimator: Estimator, sample: Sample, exact: Floats) -> tuple[Any, Any, Any]:
    """Return the value, and the ends of its 95% interval."""
    if estimator.adapts:
        found = judge(sample, estimator)
        return found.value, found.low, found.high
    values = _values(estimator, sample, exact)
    value, stderr = sample.clusters.mean(values) if values.ndim else (values, math.nan)
    return scores.Answers.around(value, stderr, sample.clusters.count)[:3]


@np.errstate(all="ignore")
def _whole(rollouts: Rollouts, estimators: Mapping[str, Estimator]) -> list[Row]:
    prompts = _prompts(rollouts)
    sample, exact = _sample(rollouts, prompts)
    truth, rows = sample.clusters.mean(exact)[0], []
    for one in estimators.values():
        tokens = _values(one, sample, exact)
        row: Row = {"sequences": sample.clusters.lengths.size, "tokens": sample.size}
        row |= one.columns | {"true_kl": truth}
        if not tokens.ndim:
            row |= {"reliable": False, "mean": float(tokens), "bias": tokens - truth}
            rows.append(row | {"bias_se": _jackknifed(one, rollouts, prompts)})
            continue
        found = judge(sample, one, values=None if one.is_blend else tokens)
        # The row measures a bias, so one is no reason to distrust it.
        found = replace(found, doubts=tuple(d for d in found.doubts if d.code != "biased"))
        row |= {
            "reliable": bool(found.is_reliable),
            "low": float(found.low),
            "high": float(found.high),
            "mean": float(found.value),
            "mean_se": float(found.stderr),
            "bias": float(found.value) - truth,
            "bias_se": sample.clusters.mean(tokens - exact)[1],
        }
        rows.append(row | {"std": tokens.std(ddof=1), "negative_fraction": (tokens < 0).mean()})
    return rows


def _jackknifed(estimator: Estimator, rollouts: Rollouts, prompts: list[Floats]) -> float:
    """Return the error of a per-batch estimator's bias, by leaving out some prompts at a time."""
    if (folds := min(len(prompts), _FOLDS)) < 2:
        return math.nan
    biases = []
    for fold in range(folds):
        kept = [rows for at, rows in enumerate(prompts) if at % folds != fold]
        sample, exact = _sample(rollouts, kept)
        biases.append(sample.values(estimator) - exact.mean())
    return float(np.std(biases) * math.sqrt(folds - 1))
