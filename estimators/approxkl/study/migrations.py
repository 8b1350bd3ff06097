"""Every step from what an earlier release stored to what this one reads.

Configs and result folders are at format version 1, which has been written in three ways:

- The first release (c27b096) stored no side tables, and no `roster` of its estimators.
- The second (ef4dae5) had the key `report.cited_parts`.
- Both left some columns out of a `language-model` table.

tests/stored/ holds a config and a folder of each kind from both.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from approxkl._core.rounding import short
from approxkl.study.figures.results import Results
from approxkl.study.kind import Study
from approxkl.study.kinds.language_model import ESTIMATES, RESAMPLING
from approxkl.study.kinds.moments.draws import HISTOGRAMS
from approxkl.study.prose import Report


def migrated_config(keys: dict[str, Any]) -> dict[str, Any]:
    """Drop `report.cited_parts`, which kept labels for parts that table.tex no longer had."""
    report = keys.get("report")
    if not isinstance(report, dict):
        return keys
    return keys | {"report": {key: one for key, one in report.items() if key != "cited_parts"}}


@np.errstate(all="ignore")
def migrated_folder(
    study: Study,
    manifest: Mapping[str, Any],
    table: pd.DataFrame,
    sides: Mapping[str, pd.DataFrame],
    read: Callable[[str], pd.DataFrame],
) -> tuple[Study, pd.DataFrame, Results]:
    """Return a stored config, its table and its `Results`, as a run would now give them.

    `read` gives any other CSV file of the folder.
    """
    if study.kind == "language-model":
        study, table = _language_model(study, table)
    if "roster" in manifest:
        return study, table, study.results(table, manifest["roster"]).with_side_tables(sides)

    table, lineup = _with_swept_keys(table, study), study.lineup()
    baseline = manifest["config"].get("baseline") or study.baseline_of(lineup)
    added = list(manifest.get("estimators", ()))
    results = study.results(table, {"varied": {}, "added": added, "baseline": baseline})
    # Side tables are exact, and so can be made again; all but the histograms, which took draws.
    if "values.csv" in manifest["files"]:
        figures = [name for name in manifest["config"]["figures"] if name != "values"]
        sides = study.model_copy(update={"figures": figures}).side_tables(results, lineup)
        sides = {**sides, HISTOGRAMS: _histograms(read("values.csv"), results)}
    else:
        sides = study.side_tables(results, lineup)
    return study, table, results.with_side_tables(sides)


def _language_model(study: Study, table: pd.DataFrame) -> tuple[Study, pd.DataFrame]:
    """Have the figures say what was measured then: errors but no intervals, and single rows."""
    report, labels = study.report or Report(), {}
    if "low" not in table:
        table = table.assign(low=np.nan, high=np.nan)
        labels[ESTIMATES] = "the estimate, ± one standard error"
    if "prompts" not in table:
        labels[RESAMPLING] = "Sequences are drawn singly."
    report = report.model_copy(update={"labels": labels | report.labels})
    return study.model_copy(update={"report": report}), table


def _with_swept_keys(table: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Restore a swept key, such as `std`, that a result of the same name overwrote."""
    table = table.copy()
    for grid in study.grids:
        is_of_pair = table["pair"] == grid.pair
        is_swept = is_of_pair & (table["estimator"] != "product")
        for axis in grid.axes:
            if axis.column.startswith("sweep."):
                rows_each = is_swept.sum() // len(axis.values)
                table.loc[is_swept, axis.column] = np.repeat(axis.values, rows_each)
                table.loc[is_of_pair, "parameter"] = axis.column
                is_its_sweep = table["parameter"] == axis.column
                table[axis.column] = table[axis.column].ffill().where(is_its_sweep)
    return table


def _histograms(drawn: pd.DataFrame, results: Results) -> pd.DataFrame:
    """Recover the bins from the figure's own CSV, whose panels are named by pair and KL."""
    names = {"series": "estimator", "x": "value", "measured": "share"}
    bins, pieces = drawn.dropna(subset="measured").rename(columns=names), {}
    for facet in results.points():
        pair, kl = facet.rows[["pair", "true_kl"]].iloc[0]
        title = f"{pair}, KL {short(kl, 2)}"
        rows = bins.loc[bins["panel"] == title, list(names.values())]
        if len(rows):
            pieces[title] = rows.assign(pair=pair, **facet.place)
    return pd.concat(pieces.values()) if pieces else pd.DataFrame()
