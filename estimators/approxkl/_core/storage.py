"""Bytes on disk."""

import hashlib
import os
import uuid
from pathlib import Path


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_durably(path: Path, content: bytes) -> None:
    """Leave the old content or the new, whatever fails."""
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    try:
        write_durably(temporary, content)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()  # we write no links
