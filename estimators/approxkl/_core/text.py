"""Users' text, coming in and going out to a terminal."""

import io
import json
import math
import re
import textwrap
import tomllib
import unicodedata
from collections.abc import Mapping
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
            return tomllib.loads(text := file.read())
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


def writable(text: str) -> str:
    """Spell out a lone surrogate, such as half of an emoji, which no encoding can hold."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: list[str], most: float = math.inf) -> str:
    if len(words) > most:
        words = [*words[: int(most) - 1], f"{len(words) - int(most) + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def wrapped(text: str, indent: int = 2) -> str:
    return textwrap.fill(
        text, 100, subsequent_indent=" " * indent, break_on_hyphens=False, break_long_words=False
    )


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def titled(name: str, parameters: Mapping[str, float]) -> str:
    """Return a name such as "capped (cap = 4)"."""
    settings = ", ".join(f"{key} = {_as_typed(value)}" for key, value in parameters.items())
    return f"{name} ({settings})" if settings else name


def _as_typed(value: float) -> str:
    """Keep every digit of a number that someone typed, but not of one that was computed."""
    text = f"{value:.12g}"
    return text if len(text) <= 11 else f"{value:.6g}"
