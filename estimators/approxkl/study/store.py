"""`read_study`: a study from the folder that a run wrote, in this release or an earlier one."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from approxkl._core.storage import checksum, open_text
from approxkl._core.text import listed
from approxkl.study.config import load
from approxkl.study.files import FORMAT_VERSION, MANIFEST
from approxkl.study.migrations import migrated_folder
from approxkl.study.result import StudyResult
from approxkl.study.schema import under
from approxkl.tables.escaping import guarded, label_for

# A name such as "1" or "NA" must come back as the text that it was.
_TEXT = dict.fromkeys(("pair", "parameter", "estimator", "penalty", "panel", "series"), str)


def read_study(folder: str | os.PathLike[str]) -> StudyResult:
    """Open a study's stored results, with nothing sampled again.

    Parameters
    ----------
    folder
        One study's folder, such as "results/gaussian". Neither its config nor the code of any added
        estimator is needed.

    Returns
    -------
    A `StudyResult`, as from `run_study`. Its `figure` draws for a paper.

    Notes
    -----
    The folder needs its manifest.json and its tables. A table that was edited is refused, though a
    change of encoding or line ends does no harm.

    Examples
    --------
    >>> import approxkl as akl
    >>> pair = {"name": "shift", "q": akl.Normal(0, 1), "p": akl.Normal(1, 1)}
    >>> _ = akl.run_study({"pairs": [pair], "figures": "spread"}, out="results")
    >>> study = akl.read_study("results/study")
    >>> print(study.numbers["std-over-kl/shift/k3"])
    1.7
    >>> study.figure("spread", estimators=["k1", "k3"], width=3.3).get_figwidth().item()
    3.3
    """
    path = Path(folder)
    with under(str(path)):
        manifest = _manifest(path)
        study = load(manifest["config"])
        names = {grid.pair for grid in study.grids} | set(manifest.get("estimators", ()))
        names |= set(manifest.get("roster", {}).get("varied", ()))
        read = partial(_table, path, manifest, names)
        table = read("table.csv")
        sides = {
            file.removesuffix(".csv"): read(file)
            for file in manifest["files"]
            if file.startswith("table-") and file.endswith(".csv")
        }
        study, table, results = migrated_folder(study, manifest, table, sides, read)
    name = path.resolve().name
    return StudyResult(table, study, results, name, label_for(manifest.get("label", name)))


def _manifest(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).is_file():
        if not path.is_dir():
            raise ValueError("there is no such folder")
        within = sorted(str(one.parent) for one in path.glob(f"*/{MANIFEST}"))
        example = f", such as {listed(within, 3)}" if within else ""
        raise ValueError(f"it has no {MANIFEST}: name one study's folder{example}")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except ValueError as error:
        raise ValueError(
            f"{MANIFEST} is damaged ({error}): restore it, or run the study again"
        ) from None
    needed = {"version": int, "files": dict, "generator": str}
    if not (
        isinstance(manifest, dict)
        and all(isinstance(manifest.get(k), t) for k, t in needed.items())
    ):
        raise ValueError(f"its {MANIFEST} was not written by approxkl, or has lost keys")
    if manifest["version"] > FORMAT_VERSION:
        raise ValueError("it was written by a later approxkl: upgrade")
    if not isinstance(manifest.get("config"), dict):
        raise ValueError("it holds no study, as an audit's folder does not: read its table.csv")
    return manifest


def _table(path: Path, manifest: Mapping[str, Any], names: set[str], file: str) -> pd.DataFrame:
    """Read a table, if only its encoding or its line ends have changed since the run."""
    cure = "restore it, or run the study again"
    if Path(file).name != file or not (path / file).is_file():
        raise ValueError(f"{file} is missing: {cure}")
    with open_text(path / file, errors="replace") as opened:
        given = opened.read()
    unix = given.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n") + "\n"
    whole = [t for t in (given, unix) if checksum(t.encode()) == manifest["files"].get(file)]
    if not whole:
        raise ValueError(f"{file} was edited, so its figures would not be the run's: {cure}")
    options: Any = {"keep_default_na": False, "na_values": [""], "low_memory": False}
    table, texts = (
        pd.read_csv(io.StringIO(whole[0]), dtype=kind, **options) for kind in (_TEXT, str)
    )
    # Python's own parser, since a swept value must come back equal to the config's to the last bit.
    table = table.assign(**{name: texts[name].map(float) for name in table.select_dtypes(float)})

    def unguarded(cell: Any) -> Any:
        """Undo the quote that keeps a spreadsheet from taking text for a formula."""
        if isinstance(cell, str) and cell not in names and guarded(cell[1:]) == cell:
            return cell[1:]
        return cell

    table = table.rename(columns=unguarded)
    return table.assign(**{name: table[name].map(unguarded) for name in table.filter(list(_TEXT))})
