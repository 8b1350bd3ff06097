"""`run_study`: from a config to its table, its figures and its files."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from glob import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from approxkl._core.storage import checksum
from approxkl.catalog.probes import WIDE
from approxkl.catalog.selection import Chosen
from approxkl.plot.labels import Labels
from approxkl.plot.snippets import label_for
from approxkl.simulation import jobs
from approxkl.study import checkpoint, folder, provenance
from approxkl.study.added import AddedEstimators, from_python
from approxkl.study.files import Destination, files_of
from approxkl.study.lineup import Lineup
from approxkl.study.loading import Config, Loaded, load
from approxkl.study.presenting import Presenter
from approxkl.study.result import StudyResult
from approxkl.study.schema import under


def run_study(
    config: Config,
    *,
    out: str | os.PathLike[str] | None = None,
    estimators: Chosen | None = None,
    vary: Mapping[str, Iterable[float]] | None = None,
    workers: int | None = None,
) -> StudyResult:
    """Run a study from its config.

    Parameters
    ----------
    config
        A TOML file, the name of a bundled study, or a dict of the same keys. A dict may also hold
        NumPy arrays and distribution objects.
    out
        A results folder, in which the study gets a folder of its own. By default nothing is saved.
    estimators
        To run beside those that the config names: a list of functions, names and recipes, or a dict
        that labels them.
    vary
        Values to try for estimators' parameters, by "label.parameter". A function takes its
        parameters as keywords.
    workers
        The number of threads, which changes no result.

    Returns
    -------
    A `StudyResult`, with the `table`, the `figures` and `numbers` by name, and the `findings`.

    Examples
    --------
    >>> import approxkl as akl
    >>> pair = {"q": akl.Categorical([0.9, 0.1]), "p": akl.Categorical([0.2, 0.8])}
    >>> study = akl.run_study({"pairs": [pair]}, vary={"capped.cap": [2, 4]})
    >>> study.table["exact_bias"].round(2).tolist()[-2:]
    [-0.6, -0.4]
    """
    runner = jobs.on_threads(workers)
    plan = Plan.of(load(config), from_python(estimators, vary), None if out is None else Path(out))
    result = plan.finish(plan.compute(runner))
    plan.forget()
    return result


@dataclass(frozen=True)
class Plan:
    """A study that has passed every check, and where it goes."""

    loaded: Loaded
    added: AddedEstimators
    lineup: Lineup
    out: Path | None
    parts: int

    @classmethod
    def of(
        cls,
        loaded: Loaded,
        added: AddedEstimators,
        out: Path | None,
        checked: Callable[[], object] = lambda: None,
    ) -> Plan:
        """`checked` is called after each job, since a large grid takes a while."""
        parts = 0
        with under(loaded.source):
            lineup = loaded.study.lineup(added)
            for job in loaded.study.jobs(lineup):
                parts += job.parts
                checked()
        if out is not None:
            folder.prepare(out, loaded.name)
        return cls(loaded, added, lineup, out, parts)

    @cached_property
    def about(self) -> dict[str, Any]:
        study = self.loaded.study
        return {
            **study.model_dump(include={"title", "question", "order", "seed"}),
            "config": _spelled(study.resolved()),
            "estimators": self.added.described(),
            **({"vary": self.added.vary} if self.added.vary else {}),
            "inputs": {
                name: checksum(path.read_bytes()) for name, path in study.data_files().items()
            },
            "versions": provenance.versions(),
        }

    @cached_property
    def checkpoint(self) -> Path | None:
        if self.out is None or self.added.modules is None or not self.loaded.study.can_resume:
            return None
        sources = [
            checksum(Path(module.__file__ or "").read_bytes()) for module in self.added.modules
        ]
        # A function may also read data of its own, which shows in its values.
        sources += [
            checksum(one.values(WIDE if one.per_batch else WIDE.map(np.ravel)).tobytes())
            for one in self.lineup.estimators.values()
            if one.reads == "log-probs" and not one.is_random
        ]
        # Mending the prose must not cost the draws.
        about = self.about | {"config": self.about["config"] | {"report": None}}
        identity = json.dumps([about, provenance.source_checksum(), sources]).encode()
        return folder.workspace(self.out) / f"{self.loaded.name}.{checksum(identity)}.npz"

    def compute(
        self, runner: jobs.Runner, advance: Callable[[int, bool], object] = lambda *_: None
    ) -> pd.DataFrame:
        """Return the table. `advance` is told of parts done, and whether they were resumed."""
        done = checkpoint.restore(self.checkpoint)
        advance(done.all_parts, True)
        with under(self.loaded.source):
            work = self.loaded.study.jobs(self.lineup)
            rows = checkpoint.run_all(
                work, runner, done, self.checkpoint, lambda: advance(1, False)
            )
        table = pd.DataFrame(rows)
        swept = [axis.column for grid in self.loaded.study.grids for axis in grid.axes]
        first = [name for name in dict.fromkeys(["pair", "parameter", *swept]) if name in table]
        order = first + [name for name in table if name not in (*first, *self.lineup.varied)]
        if self.lineup.varied:  # an estimator's parameters stand beside its name
            at = order.index("estimator") + 1
            order[at:at] = self.lineup.varied
        return table[order]

    @np.errstate(all="ignore")
    def finish(self, table: pd.DataFrame) -> StudyResult:
        study, name = self.loaded.study, self.loaded.name
        is_changed = self.loaded.is_bundled and bool(self.added.requests or self.added.vary)
        roster = replace(study.roster(self.lineup), is_changed=is_changed)
        results = study.results(table, roster)
        sides = {s: one for s, one in study.side_tables(results, self.lineup).items() if len(one)}
        presenter = Presenter(study, results.with_side_tables(sides), roster)
        with under(self.loaded.source):
            shown, about = presenter.shown, presenter.for_the_index()
            labels = Labels(presenter.report.labels)
        destination = partial(Destination, name, cited_parts=presenter.report.cited_parts)

        def files_for(label: str) -> dict[str, bytes]:
            manifest = {**self.about, "roster": asdict(roster), **about}
            config = {"config.toml": self.loaded.text} if self.loaded.text else {}
            tables = {"table": table, **sides}
            return files_of(destination(label), tables, shown, manifest, labels, config)

        label = label_for(name) if self.out is None else folder.publish(self.out, name, files_for)
        return StudyResult(table, presenter, destination(label))

    def forget(self) -> None:
        """Delete this study's checkpoints, once there is nothing left to resume."""
        if self.out is not None:
            for path in folder.workspace(self.out).glob(
                f"{escape(self.loaded.name)}.{'?' * 64}.npz"
            ):
                path.unlink(missing_ok=True)


def _spelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spelled(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_spelled(one) for one in value]
    return "-inf" if value == -math.inf else value
