"""Finding and reading configs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from approxkl._core import checks
from approxkl._core.text import open_text, read_toml
from approxkl.study.bundle import bundled, is_bundled
from approxkl.study.kind import CONFIG_VERSION, Study
from approxkl.study.kinds.arithmetic import ArithmeticStudy
from approxkl.study.kinds.coefficients import ControlVariateStudy
from approxkl.study.kinds.gradients import GradientsStudy
from approxkl.study.kinds.grpo import GrpoStudy
from approxkl.study.kinds.intervals import IntervalsStudy
from approxkl.study.kinds.language_model import LanguageModelStudy
from approxkl.study.kinds.moments.config import MomentsStudy
from approxkl.study.schema import as_data, under

Config: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

KINDS: dict[str, type[Study]] = {
    "moments": MomentsStudy,
    "control-variate": ControlVariateStudy,
    "intervals": IntervalsStudy,
    "arithmetic": ArithmeticStudy,
    "language-model": LanguageModelStudy,
    "gradients": GradientsStudy,
    "grpo": GrpoStudy,
}


@dataclass(frozen=True)
class Loaded:
    name: str  # of its folder of results
    source: str  # for messages
    study: Study
    text: str = ""  # of its file
    is_bundled: bool = False


def load(config: Config) -> Loaded:
    """Read a TOML file, a bundled study's name, or a dict of the same keys."""
    if isinstance(config, Mapping):
        with under("config"):
            return Loaded("study", "config", _study_of(as_data(config), "study"))
    path = Path(config)
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise ValueError(f"{path}: there is no such file")
        known = bundled()
        beside = path.with_name(f"{path.name}.toml") if path.name else path
        is_own = beside.is_file() and path.name not in known
        path = beside if is_own else known[checks.choice("study", str(config), known)]
    with under(str(path)):
        if path.stem.startswith(".") or path.stem.lower() == "readme.md":
            raise ValueError("its name cannot be that of a results folder: rename the file")
        study = _study_of(read_toml(path), path.stem).located(path.parent)
        with open_text(path) as file:
            text = file.read().replace("\r\n", "\n")
    return Loaded(path.stem, str(path), study, text, is_bundled(path))


def _study_of(keys: dict[str, Any], name: str) -> Study:
    checks.count("version", keys.get("version", 1))
    if keys.get("version", 1) > CONFIG_VERSION:
        raise ValueError(f"version: {keys['version']} is from a later approxkl: upgrade")
    with under("kind"):
        kind = checks.choice("kind", keys.get("kind", "moments"), KINDS)
    return KINDS[kind].read(keys | {"kind": kind, "title": keys.get("title") or name})
