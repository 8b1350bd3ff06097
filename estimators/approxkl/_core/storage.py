"""Files: reading the text that users wrote, and writing bytes that survive a crash."""

import hashlib
import io
import json
import os
import re
import tomllib
import unicodedata
import uuid
from pathlib import Path
from typing import IO, Any, TextIO

_MAX_TOML = 20_000_000


def open_text(path: Path, *, errors: str = "strict") -> TextIO:
    """Open UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return as_text(path.open("rb"), errors=errors)


def as_text(file: IO[bytes], *, errors: str = "strict") -> TextIO:
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding=encoding, errors=errors, newline="")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_TOML:
            raise ValueError(f"it is past the limit of {_MAX_TOML:,} bytes: generate long lists")
        with open_text(path) as file:
            text = file.read()
        return tomllib.loads(text)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ValueError("it is not Unicode text: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid TOML: {error}. {_toml_cure(text, str(error))}") from None


def _toml_cure(text: str, error: str) -> str:
    """Name the character at fault if it only looks like ASCII, as text pasted from a page may."""
    if at := re.search(r"at line (\d+), column (\d+)", error):
        found = text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :][:1]
        if not found.isascii():
            name = unicodedata.name(found, "unnamed").lower()
            return f"The character there is U+{ord(found):04X}, {name}: type it again in ASCII"
    return "Fix that line"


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
