"""`kind = "grpo"`: where GRPO ends up under each penalty, beside the closed-form optimum."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from approxkl._core import checks
from approxkl.catalog.estimator import Estimator
from approxkl.catalog.frameworks import RECIPES
from approxkl.catalog.selection import as_estimator
from approxkl.distributions.categorical import log_softmax
from approxkl.simulation.jobs import Job, Row, stream
from approxkl.study.families import Positive
from approxkl.study.figures.results import CURVES, Results
from approxkl.study.files import Presentation
from approxkl.study.kind import Study, View
from approxkl.study.kinds import grpo_figures as grpo
from approxkl.study.kinds.moments.curves import between
from approxkl.study.lineup import Lineup
from approxkl.study.schema import SEVERAL, Count, one_of, whole
from approxkl.tables.sheets import sheet_of
from approxkl.training.gradients import Penalty
from approxkl.training.grpo import Task, Trainer

_PLAIN = {
    "none": None,
    "k1-loss": Penalty(as_estimator("k1")),
    "k2-loss": Penalty(as_estimator("k2")),
    "k3-loss": Penalty(as_estimator("k3")),
    "k3-ratio": Penalty(as_estimator("k3"), weight="ratio"),
    "k1-reward": Penalty(as_estimator("k1"), "reward"),
}
PENALTIES = _PLAIN | {name: Penalty.of(as_estimator(name)) for name in RECIPES}
_LOOKS = 10  # at the policies during training


class GrpoStudy(Study):
    penalties: Annotated[list[Annotated[str, one_of("penalty", PENALTIES)]], SEVERAL] = list(_PLAIN)
    betas: Annotated[list[Positive], SEVERAL, Field(max_length=100)] = [0.05, 0.1, 0.2, 0.5, 1.0]
    normalise: Annotated[list[bool], SEVERAL] = [False, True]
    seeds: Annotated[int, whole(2)] = 8
    prompts: Count = 4
    answers: Annotated[int, whole(2)] = 8
    group_size: Annotated[int, whole(2, 10**6)] = 16
    batches: Annotated[int, whole(1, 10**6)] = 1000
    epochs: Annotated[int, whole(1, 100)] = 3
    clip: Positive = 0.2
    learning_rate: Positive = 0.3

    def admit(self, estimator: Estimator) -> None:
        Penalty.of(estimator)

    def task(self) -> Task:
        rng, shape = stream(self.seed), (self.prompts, self.answers)
        return Task(rng.random(shape), log_softmax(rng.standard_normal(shape)))

    def jobs(self, lineup: Lineup) -> Iterator[Job]:
        size = len(self.betas) * self.seeds * self.prompts * self.answers
        checks.count("betas × seeds × prompts × answers", size, most=10**6)
        steps = size * self.batches * self.epochs
        checks.count("betas × seeds × prompts × answers × batches × epochs", steps, most=10**10)
        chosen: dict[str, tuple[Penalty | None, Row]] = {
            n: (PENALTIES[n], {}) for n in self.penalties
        }
        for title, one in lineup.estimators.items():
            # A recipe has its own place. Any other estimator is tried in both.
            for penalty in [Penalty.of(one)] + ([] if one.recipe else [Penalty(one, "reward")]):
                columns = one.columns | {"placement": penalty.placement}
                chosen.setdefault(f"{title}-{penalty.placement}", (penalty, columns))
        for normalise, (name, (used, labels)) in product(self.normalise, chosen.items()):
            labels = {"normalise": normalise, "penalty": name} | labels
            yield Job.of(partial(self._rows, name, used, normalise), labels)

    @np.errstate(all="ignore")
    def _rows(self, name: str, penalty: Penalty | None, normalise: bool) -> list[Row]:
        task, betas = self.task(), [0.0] if name == "none" else self.betas
        trainer = Trainer(
            penalty,
            normalise,
            self.group_size,
            self.epochs,
            self.clip,
            self.learning_rate,
        )
        rng = stream(self.seed, zlib.crc32(name.encode()), normalise)
        policies = trainer.train(task, np.repeat(betas, self.seeds).reshape(-1, self.seeds), rng)
        looks, rows = set(np.geomspace(1, self.batches, _LOOKS).round()), []
        for batch, logprobs in enumerate(islice(policies, self.batches), 1):
            # An added estimator's failure is a result, and must not end the other penalties' run.
            if name in self.penalties and not np.isfinite(logprobs).all():
                raise ValueError(f"training under {name} diverged: lower learning_rate or betas")
            for beta, policy in zip(betas, logprobs, strict=True) if batch in looks else ():
                if batch == self.batches or name == "none":
                    row: Row = {"beta": beta, "batches": batch}
                    for column, values in zip(("reward", "kl"), task.score(policy), strict=True):
                        row |= {
                            column: values.mean(),
                            f"{column}_se": values.std(ddof=1) / math.sqrt(self.seeds),
                        }
                    rows.append(row | self._closed_forms(task, name, beta, normalise))
        return rows

    def _closed_forms(self, task: Task, name: str, beta: float, normalise: bool) -> Row:
        if not beta:
            return {}
        row: Row = dict(
            zip(("optimal_reward", "optimal_kl"), task.score(task.optimum(beta)), strict=True)
        )
        # Subtracting the group's mean shrinks the reward's gradient by (G − 1)/G, but not a loss's.
        felt = beta * self.group_size / (self.group_size - 1)
        fixed_points = {
            "k1-reward": partial(task.optimum, beta),
            **dict.fromkeys(("k2-loss", "k3-ratio"), partial(task.optimum, felt)),
            "k3-loss": partial(task.swapped_optimum, felt),
        }
        is_known = name in fixed_points and not normalise
        return row | {"predicted_kl": task.score(fixed_points[name]())[1] if is_known else math.nan}

    def with_derived_columns(self, results: Results) -> Results:
        return replace(results, table=grpo.with_ratios(results.table))

    def side_tables(self, results: Results, lineup: Lineup) -> Mapping[str, pd.DataFrame]:
        task, largest = self.task(), results.table["beta"].max()
        betas = np.geomspace(0.005, 2 * largest or 2, 60)
        rows = [(beta, *task.score(task.optimum(beta))) for beta in betas]
        fixed_points = pd.DataFrame(
            {"penalty": name, "beta": beta} | self._closed_forms(task, name, beta, False)
            for name in self.penalties
            for beta in between(self.betas)
        )
        return {
            grpo.OPTIMA: pd.DataFrame(rows, columns=["beta", "reward", "kl"], dtype=float),
            CURVES: fixed_points.dropna(),
        }

    @property
    def _figures(self) -> grpo.Training:
        return grpo.Training(
            f"The task has {self.prompts} prompts with {self.answers} answers each, uniform "
            "rewards and a random reference.",
            f"A value is the mean of {self.seeds} runs, each of {self.batches:,} batches with "
            f"{self.group_size} draws a prompt; seed {self.seed}.",
        )

    def views(self, results: Results) -> list[View]:
        figures = self._figures
        return [figures.frontier, figures.by_beta, figures.drift, figures.varied, self.tables]

    def tables(self, results: Results) -> Presentation:
        table = results.printed.drop(columns=["estimator", "placement"], errors="ignore")
        sheets = [
            sheet_of(
                rows.drop(columns="normalise"),
                f"{self.title}: {grpo.TITLES[normalise]}, seed {self.seed}",
                ["penalty", "beta", "batches"],
            )
            for normalise, rows in table.groupby("normalise")
        ]
        return replace(self._figures.headline(results), sheets=sheets)
