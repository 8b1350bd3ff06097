"""The job that scores k1, k3 and `auto` on a `Population`, under each aggregate that it knows."""

from dataclasses import dataclass
from math import nan

import numpy as np

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl.inference.aggregation import Clusters
from approxkl.inference.evidence import Evidence
from approxkl.inference.intervals import bracketed
from approxkl.inference.sums import Sums
from approxkl.simulation import scores
from approxkl.simulation.batches import BLOCK, MAX_NUMBERS, MAX_WHOLE_BATCH
from approxkl.simulation.jobs import Job, Row, State, stream
from approxkl.simulation.populations import Population

ESTIMATORS = ("k1", "k3", "auto")


@dataclass(frozen=True, eq=False)
class CoverageJob:
    population: Population
    clusters: int
    replicates: int
    seed: int

    def job(self) -> Job:
        self.check()
        return Job(self.run, self.rows, self.parts, self.merge)

    def check(self) -> None:
        numbers = self.clusters * self.population.width
        checks.count("the tokens in a batch", numbers, most=MAX_WHOLE_BATCH)
        checks.count("the tokens in all batches", numbers * self.replicates, most=MAX_NUMBERS)

    @property
    def _batches_a_part(self) -> int:
        return max(1, BLOCK // (self.clusters * self.population.width))

    @property
    def parts(self) -> int:
        return -(-self.replicates // self._batches_a_part)

    def run(self, part: int) -> State:
        batches = min(self._batches_a_part, self.replicates - part * self._batches_a_part)
        rng = stream(self.seed, self.population.key, self.clusters, part)
        sums = self.population.draw(rng, (batches, self.clusters))
        return {name: self._scored(sums, name) for name in self.population.truths}

    def merge(self, done: State, following: State) -> State:
        return {name: done[name] + following[name] for name in done}

    def rows(self, done: State) -> list[Row]:
        rows = []
        for aggregate, truth in self.population.truths.items():
            for name, sums in zip(ESTIMATORS, done[aggregate], strict=True):
                row: Row = dict.fromkeys(scores.COLUMNS, nan)
                row |= {"estimator": name, "samples": self.clusters, "replicates": self.replicates}
                row |= {"true_kl": truth, "reliable": True, "aggregate": aggregate}
                row |= scores.of_batches(sums, None, self.replicates)
                rows.append(row | scores.of_intervals(sums, self.replicates))
        return rows

    @np.errstate(all="ignore")
    def _scored(self, sums: Sums, aggregate: str) -> Floats:
        evidence = Evidence(sums, Clusters.of(sums.rows.tokens, aggregate))
        answers = [
            scores.Answers.around(mean.value, mean.stderr, self.clusters)
            for mean in (evidence.k1, evidence.k3)
        ]
        answers.append(scores.Answers.of(bracketed(evidence)))
        return scores.error_sums(answers, self.population.truths[aggregate], None)
