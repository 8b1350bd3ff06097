"""Which code and libraries made a result."""

import functools
import platform
from importlib import metadata
from pathlib import Path

import approxkl
from approxkl._core.storage import checksum

_LIBRARIES = ("numpy", "scipy", "pandas", "matplotlib", "ml-dtypes")


def versions() -> dict[str, str]:
    ours = {"approxkl": approxkl.__version__, "python": platform.python_version()}
    return ours | {name: metadata.version(name) for name in _LIBRARIES}


@functools.cache
def source_checksum() -> str:
    package = Path(approxkl.__file__).parent
    files = sorted([*package.rglob("*.py"), *package.rglob("*.npz")])
    return checksum(b"\0".join(file.read_bytes() for file in files))
