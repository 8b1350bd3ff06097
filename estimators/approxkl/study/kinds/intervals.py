"""`kind = "intervals"`: does `auto`'s interval hold, on draws, on sequences and with weights?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Self

import numpy as np
from pydantic import model_validator

from approxkl.io.reading import example_rollouts
from approxkl.simulation import populations
from approxkl.simulation.batches import SimulationJob
from approxkl.simulation.coverage import ESTIMATORS, CoverageJob
from approxkl.simulation.jobs import Job, Row
from approxkl.simulation.populations import Population
from approxkl.study.figures.results import Results
from approxkl.study.files import Presentation
from approxkl.study.grids import Grid
from approxkl.study.kind import Listed, View
from approxkl.study.kinds.moments import auto as intervals
from approxkl.study.kinds.moments.config import Simulation
from approxkl.study.lineup import Lineup
from approxkl.study.schema import SEVERAL, under, whole

Size = Annotated[int, whole(2, 10**7)]
_RECORDED = {"sequence": "real sequences", "group": "real prompts"}


class IntervalsStudy(Simulation):
    estimators: Annotated[list[Listed], SEVERAL] = list(ESTIMATORS)
    samples: Annotated[list[Size], SEVERAL] = [64, 256, 1024]
    clusters: Annotated[list[Size], SEVERAL] = [8, 16, 64]
    replicates: Size = 1000
    recording: bool = False  # whether to resample the bundled one as well

    @model_validator(mode="after")
    def _can_be_compared(self) -> Self:
        if missing := [name for name in ESTIMATORS if name not in self.estimators]:
            raise ValueError(f"estimators: this kind needs {', '.join(missing)} among them")
        if taken := {pair.name for pair in self.pairs if self.recording} & {*_RECORDED.values()}:
            raise ValueError(f"pairs: the recording's rows are called {min(taken)!r}: rename it")
        return self

    @property
    def grids(self) -> Sequence[Grid]:
        return [*super().grids, *(Grid(name) for name in _RECORDED.values() if self.recording)]

    def jobs(self, lineup: Lineup) -> Iterator[Job]:
        baseline = self.baseline_of(lineup)
        for _, point in self.points(max(len(self.samples), len(self.clusters))):
            pair, population = point.pair, populations.of_pair(point.pair)
            columns = point.columns | {"weighted": pair.sampler is not pair.q}
            is_plain = population.unit == "draw" and not columns["weighted"]
            with under(point.where):
                if not all(map(math.isfinite, population.truths.values())):
                    raise ValueError("coverage needs a KL that is known and finite")
                for size in self.samples if population.unit == "draw" else self.clusters:
                    job: SimulationJob | CoverageJob = (
                        SimulationJob(
                            pair, size, self.replicates, lineup.estimators, baseline, self.seed
                        )
                        if is_plain
                        else CoverageJob(population, size, self.replicates, self.seed)
                    )
                    job.check()
                    yield job.job().then(partial(_finish, columns, population, size))
        for population in _recorded() if self.recording else ():
            columns = {"pair": _RECORDED[population.unit], "weighted": False}
            for size in self.clusters:
                job = CoverageJob(population, size, self.replicates, self.seed)
                job.check()
                yield job.job().then(partial(_finish, columns, population, size))

    @property
    def compares_auto(self) -> bool:
        return True

    def views(self, results: Results) -> list[View]:
        def on_added(part: Results) -> Presentation:  # only plain draws have such estimators
            return self.on_added(
                part.only((part.table["unit"] == "draw") & ~part.table["weighted"])
            )

        return [intervals.show, on_added, self.tables]

    def tables(self, results: Results) -> Presentation:
        keys = ["unit", "weighted", "aggregate", "samples", "replicates", "estimator"]
        return replace(intervals.headline(results), sheets=self.sheets(results, keys))


def _recorded() -> Iterator[Population]:
    real = example_rollouts()
    log_ratio = real.ref_logprob.astype(float) - real.logprob
    yield populations.of_recording(log_ratio, real.mask, "sequence")
    order, prompts = np.argsort(real.groups, kind="stable"), np.unique(real.groups).size
    log_ratio, mask = (one[order].reshape(prompts, -1) for one in (log_ratio, real.mask))
    yield populations.of_recording(log_ratio, mask, "group")


def _finish(columns: Row, population: Population, size: int, rows: list[Row]) -> list[Row]:
    cell = {"unit": population.unit, "aggregate": "token-mean", "blind": population.is_blind(size)}
    return [columns | cell | row for row in rows]
