"""Which config, data, code and libraries made a result."""

import functools
import math
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import approxkl
from approxkl._core.storage import checksum
from approxkl.study.kind import Study
from approxkl.study.lineup import Lineup

_LIBRARIES = ("numpy", "scipy", "pandas", "matplotlib", "ml-dtypes")


def described(study: Study, lineup: Lineup) -> dict[str, Any]:
    """Return the part of a manifest that is known before the study runs."""
    about = study.model_dump(include={"title", "question", "order", "seed"})
    about |= {"config": _for_json(study.resolved()), "estimators": lineup.described()}
    if lineup.vary:
        about["vary"] = lineup.vary
    inputs = {name: checksum(path.read_bytes()) for name, path in study.data_files().items()}
    return about | {"inputs": inputs, "versions": versions()}


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _for_json(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_for_json(one) for one in value]
    return "-inf" if value == -math.inf else value


@functools.cache
def versions() -> dict[str, str]:
    ours = {"approxkl": approxkl.__version__, "python": platform.python_version()}
    return ours | {name: metadata.version(name) for name in _LIBRARIES}


@functools.cache
def source_checksum() -> str:
    package = Path(approxkl.__file__).parent
    files = sorted([*package.rglob("*.py"), *package.rglob("*.npz")])
    return checksum(b"\0".join(file.read_bytes() for file in files))
