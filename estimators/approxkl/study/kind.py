"""What every kind of study provides: its keys, its jobs, and how its table is shown."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias

import pandas as pd
from pydantic import BeforeValidator, Field, PrivateAttr, field_validator

from approxkl.catalog.estimator import Estimator
from approxkl.catalog.selection import Request
from approxkl.simulation.jobs import Job, Row
from approxkl.study.added import AddedEstimators
from approxkl.study.figures.results import Results
from approxkl.study.files import Presentation
from approxkl.study.grids import Grid
from approxkl.study.lineup import Lineup, Roster
from approxkl.study.pairs import MAX_POINTS, PairKeys, Point
from approxkl.study.prose import Report
from approxkl.study.schema import SEVERAL, Keys, Seed
from approxkl.tables.sheets import Sheet, sheet_of

CONFIG_VERSION = 1

View: TypeAlias = Callable[[Results], Presentation]


def _name_or_table(given: Any) -> Any:
    request = Request.of(given)
    if not isinstance(request.source, str):
        raise ValueError("a config names no code: pass a function as run_study's estimators=")
    return {"name": request.source, **request.grid} if request.grid else request.source


Listed = Annotated[Any, BeforeValidator(_name_or_table)]


class Study(Keys):
    version: int = CONFIG_VERSION
    kind: str = "moments"
    title: str = ""
    question: str = ""
    order: int = 100  # of its entry in the index
    seed: Seed = 0
    estimators: Annotated[list[Listed], SEVERAL] | None = None  # beside the kind's own
    report: Report | None = None

    _folder: Path = PrivateAttr(Path())  # of the config, where the files that it names are

    def jobs(self, lineup: Lineup) -> Iterator[Job]:
        """Yield the jobs whose rows make table.csv. Bad keys raise here, before any job runs."""
        raise NotImplementedError

    def side_tables(self, results: Results, lineup: Lineup) -> Mapping[str, pd.DataFrame]:
        """Compute any more tables that the views need, each under the stem of its file."""
        return {}

    def views(self, results: Results) -> list[View]:
        """Return the functions that turn tables into figures, findings and printed tables.

        A view may be given any subset of the rows. The one that prints the whole table may also
        give a headline, which is used if no other view gives one.
        """
        raise NotImplementedError

    def admit(self, estimator: Estimator) -> None:
        """Raise, with the reason, if an estimator cannot serve in this kind of study."""

    def with_derived_columns(self, results: Results) -> Results:
        """Add columns that follow from the stored ones, for views and `[report]` to read."""
        return results

    def baseline_of(self, lineup: Lineup) -> str | None:
        return None

    def lineup(self, added: AddedEstimators) -> Lineup:
        return Lineup.of(self.estimators or [], added).serving(self.admit)

    def roster(self, lineup: Lineup) -> Roster:
        added = sorted(lineup.added & lineup.titles.keys())
        return Roster(lineup.varied, added, lineup.left_out, self.baseline_of(lineup))

    def results(self, table: pd.DataFrame, roster: Roster) -> Results:
        results = Results.of(table, self.described_grids(), roster.varied, self.seed)
        results = replace(results, baseline=roster.baseline, added=roster.added)
        return self.with_derived_columns(results)

    @property
    def grids(self) -> Sequence[Grid]:
        return ()

    def described_grids(self) -> Sequence[Grid]:
        return self.grids

    @property
    def can_resume(self) -> bool:
        return True

    def resolved(self) -> Row:
        return self.model_dump(exclude_none=True)

    def located(self, folder: Path) -> Self:
        """Return the study as read from a config in this folder."""
        study = self.model_copy()
        study._folder = folder
        return study

    def data_files(self) -> Mapping[str, Path]:
        """Return the data files that the results depend on, by name."""
        return {}


class PairStudy(Study):
    pairs: Annotated[list[PairKeys], SEVERAL, Field(max_length=100)]

    @field_validator("pairs")
    @classmethod
    def _named(cls, pairs: list[PairKeys]) -> list[PairKeys]:
        names = [pair.name or f"pair {index + 1}" for index, pair in enumerate(pairs)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two pairs are called {repeated[0]!r}: give each its own name")
        return [pair.model_copy(update={"name": n}) for pair, n in zip(pairs, names, strict=True)]

    def points(self, jobs_each: int = 1) -> Iterator[tuple[PairKeys, Point]]:
        if (jobs := jobs_each * sum(len(grid.places()) for grid in self.grids)) > MAX_POINTS:
            raise ValueError(
                f"pairs: the sweeps and batch sizes make {jobs:,} cells, past the limit of "
                f"{MAX_POINTS:,}: split the study"
            )
        return ((pair, pair.at(place)) for pair in self.pairs for place in pair.grid.places())

    def lineup(self, added: AddedEstimators) -> Lineup:
        lineup = super().lineup(added)
        for column in lineup.varied.keys() & {a.column for grid in self.grids for a in grid.axes}:
            raise ValueError(f"{column} is both a pair's parameter and an estimator's: relabel it")
        return lineup

    @property
    def grids(self) -> Sequence[Grid]:
        return [pair.grid for pair in self.pairs]

    @property
    def can_resume(self) -> bool:
        """An object may hold anything, so nothing can tell that it is the same as last time."""
        return not any(pair.holds_objects() for pair in self.pairs)

    def resolved(self) -> Row:
        keys = self.model_copy(update={"pairs": []}).model_dump(exclude_none=True)
        return keys | {"pairs": [pair.resolved() for pair in self.pairs]}

    def located(self, folder: Path) -> Self:
        pairs = [pair.located(folder) for pair in self.pairs]
        return super().located(folder).model_copy(update={"pairs": pairs})

    def described_grids(self) -> Sequence[Grid]:
        words = {keys.name: keys.description for keys in self.pairs}
        return [replace(grid, description=words.get(grid.pair, "")) for grid in self.grids]

    @property
    def by_name(self) -> dict[str, PairKeys]:
        return {keys.name: keys for keys in self.pairs}

    def data_files(self) -> Mapping[str, Path]:
        return {name: path for pair in self.pairs for name, path in pair.data_files().items()}

    def sheets(self, results: Results, keys: list[str]) -> list[Sheet]:
        """Return the whole table, a sheet for each pair."""
        table = results.printed.drop(columns="parameter", errors="ignore")
        return [
            sheet_of(
                rows.drop(columns="pair"),
                f"{self.title}: {grid.pair}, seed {self.seed}",
                [*(axis.column for axis in grid.axes), *keys],
            )
            for grid in self.grids
            if len(rows := table[table["pair"] == grid.pair])
        ]
