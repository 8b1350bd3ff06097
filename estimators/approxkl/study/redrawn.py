"""Writing a redrawn figure beside a paper, over no file that is not that figure's own."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from approxkl._core.storage import checksum, is_plain_file, replace_durably
from approxkl.study.folder import CURE

_LABEL = re.compile(rb"\\label{.*?}")


def write_figure(out: Path, files: Mapping[str, bytes]) -> None:
    """Write a redrawn figure. Its snippet signs its files, and only signed ones are replaced."""
    [snippet] = [name for name in files if name.endswith(".tex")]
    old = {name: (out / name).read_bytes() for name in files if is_plain_file(out / name)}
    signature, _, body = old.get(snippet, b"").partition(b"\n")
    for name in (name for name in files if os.path.lexists(out / name)):
        is_signed = name in old and _mark(body if name == snippet else old[name]) in signature
        if not is_signed and old.get(name) != files[name]:  # as after a failure part of the way
            raise ValueError(f"{out / name} was edited, or is no redrawn figure: {CURE} or --name")
    if body and _LABEL.findall(body) != _LABEL.findall(files[snippet]):
        raise ValueError(f"{out / snippet} is another study's figure: {CURE} or --name")
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file, not a folder: {CURE}")
    out.mkdir(parents=True, exist_ok=True)
    signature = b" ".join([b"% Written by approxkl.", *map(_mark, files.values())])
    for name, content in {**files, snippet: signature + b"\n" + files[snippet]}.items():
        replace_durably(out / name, content)


def _mark(content: bytes) -> bytes:
    return checksum(content)[:12].encode()
