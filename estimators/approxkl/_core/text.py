"""Words for a terminal: lists, plurals, columns and safe characters."""

import math
import textwrap
from collections.abc import Mapping


def writable(text: str) -> str:
    """Spell out a lone surrogate, such as half of an emoji, which no encoding can hold."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: list[str], most: float = math.inf) -> str:
    """Return "a, b and c"; or, of more than `most` words, "a, b and 5 more"."""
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
