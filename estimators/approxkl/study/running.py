"""`run_study`: config → every table → figures and text from the tables alone → files."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from approxkl.catalog.selection import Chosen, Request, requests_of
from approxkl.plot.style import Labels
from approxkl.simulation.jobs import Row, Runner, on_threads
from approxkl.study import checkpoint, provenance
from approxkl.study.bundle import is_bundled
from approxkl.study.config import Config, load
from approxkl.study.figures.results import Results
from approxkl.study.files import files_of
from approxkl.study.folder import prepare, publish
from approxkl.study.kind import Study
from approxkl.study.lineup import Lineup
from approxkl.study.presenting import drafted, index_entry, presented, report_of
from approxkl.study.result import StudyResult
from approxkl.study.schema import as_data, under
from approxkl.tables.escaping import label_for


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

    Notes
    -----
    A run replaces only the files that its manifest lists, and refuses to replace one that was
    edited. An audit and a study never replace each other. After a full disk, Ctrl-C or two runs at
    once, a study's files are wholly old or wholly new. A kill during the swap may leave some in
    `.approxkl/staging/`, and the next run puts the old ones back. A file that has taken the place
    of one then goes into a folder named `recovered-…`.

    An added estimator runs on the pairs that can supply what it reads. The kinds "arithmetic",
    "gradients" and "grpo" leave out a `per_batch` function. Its file's hash goes into the manifest.
    A config's own prose is still used beside it, but a bundled study's gives way to generated
    findings. A call with functions or distribution objects never resumes.

    A row's draws depend on the seed, its own pair and its batch size, and on no other row. In
    table.csv, text that a spreadsheet would run, such as =1+1, gets an apostrophe in front.

    In LaTeX labels, a study's name is in lower case with hyphens, so kl_0.1 gives
    fig:kl-0-1-spread. If that is not ASCII, or another study in the folder has it, a short hash is
    added. If the name holds % or #, put the study's own folder in the graphics path. For another
    divergence, a number's name has -over-js, -chi2, -hellinger, -tv or -kl-p-q in place of
    -over-kl.

    Examples
    --------
    >>> import approxkl as akl
    >>> pair = {"q": akl.Categorical([0.9, 0.1]), "p": akl.Categorical([0.2, 0.8])}
    >>> study = akl.run_study({"pairs": [pair]}, vary={"capped.cap": [2, 4]})
    >>> study.table["exact_bias"].round(2).tolist()[-2:]
    [-0.6, -0.4]
    """
    runner, study = on_threads(workers), load(config)
    requests = [] if estimators is None else requests_of(estimators)
    folder = None if out is None else Path(out)
    lineup, _ = checked(study, requests, as_data(vary or {}), (), folder)
    result = run(study, lineup, folder, runner)
    if folder:
        checkpoint.forget(folder, study.stem)
    return result


def checked(
    study: Study,
    requests: Sequence[Request],
    vary: Mapping[str, Any],
    modules: Sequence[ModuleType],
    out: Path | None,
    advance: Callable[[], object] = lambda: None,
) -> tuple[Lineup, int]:
    """Raise whatever can be known before any work. Return the estimators, and the parts to run."""
    parts = 0
    with under(study.source):
        lineup = study.lineup(requests, vary, modules)
        for job in study.jobs(lineup):
            parts += job.parts
            advance()
    if out:
        prepare(out, study.stem)
    return lineup, parts


def run(
    study: Study,
    lineup: Lineup,
    out: Path | None,
    runner: Runner,
    advance: checkpoint.Advance = lambda *_: None,
) -> StudyResult:
    """Compute every table, present them, and write the files if there is a folder for them."""
    about = provenance.described(study, lineup) if out else {}
    resume_from = checkpoint.path_for(out, study, lineup, about) if out else None
    roster = _roster(study, lineup)

    with under(study.source):
        rows = checkpoint.run_all(study.jobs(lineup), runner, resume_from, advance)
        table = _table(rows, study, lineup)
        with np.errstate(all="ignore"):
            results = study.results(table, roster)
            sides = _side_tables(study, results, lineup)
        results = results.with_side_tables(sides)

        draft = drafted(study, results)
        shown = presented(study, results, draft)
        about |= {"roster": roster, **index_entry(study, results, draft)}
        labels = Labels(report_of(study).labels)

    def files_for(label: str) -> dict[str, bytes]:
        config = {"config.toml": study.config_text} if study.config_text else {}
        return files_of(study.stem, label, {"table": table, **sides}, shown, about, labels, config)

    label = publish(out, study.stem, files_for) if out else label_for(study.stem)
    result = StudyResult(table, study, results, study.stem, label)
    vars(result).update(_draft=draft, _shown=shown)  # so that they are not made a second time
    return result


def _roster(study: Study, lineup: Lineup) -> dict[str, Any]:
    """Return what views must know of the estimators, as data that a manifest can hold."""
    is_ours = study.config_file is not None and is_bundled(study.config_file)
    return {
        "varied": lineup.varied,
        "added": lineup.added,
        "left_out": lineup.left_out,
        "baseline": study.baseline_of(lineup),
        "is_changed": is_ours and bool(lineup.requests or lineup.vary),
    }


def _table(rows: list[Row], study: Study, lineup: Lineup) -> pd.DataFrame:
    """Put the columns that name a pair first, and an estimator's parameters beside its name."""
    if not rows:
        cure = "" if lineup.estimators else ", and it has no `estimators`: list some"
        raise ValueError(f"its jobs gave no rows{cure}")
    table = pd.DataFrame(rows)
    if study.grids and "pair" not in table:
        raise ValueError("its rows do not name their pair: give each job its `point.columns`")
    first = [name for name in ["pair", "parameter", *study.swept_columns] if name in table]
    order = [name for name in dict.fromkeys([*first, *table]) if name not in lineup.varied]
    if lineup.varied:
        at = order.index("estimator") + 1
        order[at:at] = lineup.varied
    return table[order]


def _side_tables(study: Study, results: Results, lineup: Lineup) -> dict[str, pd.DataFrame]:
    """Return those that have rows. Their names keep them apart from the study's other files."""
    tables = study.side_tables(results, lineup)
    for stem in tables:
        if not re.fullmatch(r"table-[\w-]+", stem):
            raise ValueError(f"a side table's name must be like 'table-curves', not {stem!r}")
    return {stem: table for stem, table in tables.items() if len(table)}
