"""`approxkl list` and `approxkl new`."""

import shlex
from argparse import Namespace
from pathlib import Path

from approxkl._core import checks
from approxkl._core.storage import read_toml
from approxkl._core.text import aligned, printable
from approxkl.study.bundle import STARTER, bundled


def list_studies(options: Namespace) -> None:
    rows = [[name, str(read_toml(path).get("title", ""))] for name, path in bundled().items()]
    print(printable(aligned(rows)))


def new(options: Namespace) -> None:
    path, known = Path(options.name.removesuffix(".toml") + ".toml"), bundled()
    source = STARTER if options.like is None else known[checks.choice("study", options.like, known)]
    try:
        with path.open("xb") as file:
            # A report's prose holds only for the data that it was written about.
            file.write(source.read_bytes().partition(b"\n[report]")[0])
    except FileExistsError:
        raise ValueError(f"{path} exists: choose another name") from None
    except FileNotFoundError:
        raise ValueError(f"{path}: there is no folder {path.parent}: make it first") from None
    print(f"Wrote {path}. Edit it, then: approxkl run {shlex.quote(str(path))}")
