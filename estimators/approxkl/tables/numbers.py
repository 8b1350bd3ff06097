"""Numbers as a paper prints them, and as one quotes them by name.

A `Number` is a float that remembers how it was rounded, so a finding, a table and a LaTeX macro all
print the same digits, while arithmetic on it keeps the full value.
"""

import re
from collections.abc import Mapping
from typing import Self

from approxkl._core.rounding import percent, short, with_error
from approxkl.tables.escaping import latex

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Number(float):
    """A float whose `str` has only the digits that can be believed, and its error if measured."""

    text: str

    def __new__(cls, value: float, text: str = "") -> Self:
        number = super().__new__(cls, value)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def typeset(rounded: str) -> str:
    """Turn "-1.5e-4" into "−1.5×10⁻⁴". NaN is spelled out, so that it cannot pass for a gap."""
    text = re.sub(r"e(-?\d+)", lambda power: "×10" + power[1].translate(_RAISED), rounded)
    return re.sub(r"(?<![\d.,])1×", "", text).replace("-", "−") or "NaN"


def number(value: float, digits: int = 3) -> Number:
    return Number(value, typeset(short(value, digits)))


def extent(least: float, most: float) -> str:
    """Return "0.5 to 12", or one number if both ends round alike."""
    return " to ".join(dict.fromkeys(number(end, 2).text for end in (least, most)))


def share(value: float) -> Number:
    return Number(value, typeset(percent(value)))


def measurement(value: float, error: float, *, is_share: bool = False) -> Number:
    if not error > 0:  # or NaN
        return share(value) if is_share else number(value)
    if is_share:
        return Number(value, f"({typeset(with_error(100 * value, 100 * error))})%")
    return Number(value, typeset(with_error(value, error)))


def to_macros(numbers: Mapping[str, Number], label: str) -> str:
    r"""Define `\aklnumber{label}{name}`. An unknown name is an error, and never a blank."""
    lines = [
        rf"% Quote a number as \aklnumber{{{label}}}{{NAME}}.",
        r"\providecommand{\aklnumber}[2]{\ifcsname akl/#1/#2\endcsname\csname akl/#1/#2\endcsname",
        r"  \else\PackageError{approxkl}{The study #1 has no number #2}{See its numbers.tex.}\fi}%",
    ]
    lines += [
        rf"\expandafter\gdef\csname akl/{label}/{name}\endcsname{{\mbox{{{latex(one.text)}}}}}%"
        for name, one in numbers.items()
    ]
    return "\n".join(lines) + "\n"
