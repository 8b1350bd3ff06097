"""Keeping text as text in LaTeX, Markdown and spreadsheets."""

import re
import unicodedata
from itertools import groupby

import pandas as pd

_SPELLED = {
    **{"‖": r"\|", "±": r"\pm", "×": r"\times", "÷": r"\div", "−": "-", "·": r"\cdot"},
    **{"≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "∞": r"\infty", "→": r"\to", "∇": r"\nabla"},
    **{"√": r"\surd", "°": r"{}^\circ", "†": r"\dagger", "½": r"\frac12", "∝": r"\propto"},
    **{"‡": r"\ddagger", "<": "<", ">": ">", "|": "|", "≠": r"\neq", "∑": r"\Sigma"},
    **{"ε": r"\varepsilon", "φ": r"\varphi", "ς": r"\varsigma", "ο": "o", "λ": r"\lambda"},
    **{"ϵ": r"\epsilon", "ϕ": r"\phi", "µ": r"\mu", "Λ": r"\Lambda", "∆": r"\Delta"},
    # LaTeX has no command for a Greek capital that looks like a Latin one.
    **{g: rf"\mathrm{{{one}}}" for g, one in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True)},
}
_MATH = {
    **{
        letter: "\\" + case(unicodedata.name(letter).split()[-1])
        for letters, case in (("αβγδζηθικμνξπρστυχψω", str.lower), ("ΓΔΘΞΠΣΥΦΨΩ", str.title))
        for letter in letters
    },
    **_SPELLED,
}
_LATEX = {
    **{symbol: f"${command}$" for symbol, command in _MATH.items()},
    **{symbol: f"\\{symbol}" for symbol in "#$%&_{}"},
    **{symbol: f"{{{symbol}}}" for symbol in "[]*`"},  # a row's `\\` would read the first three
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{
        '"': r"\texttt{\char34}",
        "–": r"\textendash{}",
        "—": r"\textemdash{}",
        "…": r"\ldots{}",
        "ß": r"\ss{}",
    },
    **{"‘": "`", "’": "'", "“": "``", "”": "''", "ø": r"\o{}", "æ": r"\ae{}", "ł": r"\l{}"},
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0308\u030a\u030c\u0327", "`'^~=\"rvc", strict=True)
)


def latex(text: str) -> str:
    """Write ASCII that pdflatex takes. A character that its fonts lack becomes its code point."""
    pieces = []
    for script, run in groupby(unicodedata.normalize("NFC", re.sub(r"\s+", " ", text)), _script):
        if script:
            plain = unicodedata.normalize("NFKC", "".join(run))
            inner = " ".join(_MATH.get(one) or rf"\mathrm{{{_one(one)}}}" for one in plain)
            pieces.append("${}" + script + "{" + re.sub(r"\\mathrm{(\d)} ?", r"\1", inner) + "}$")
        else:
            pieces += map(_one, run)
    return re.sub(r"(?<=-)(?=-)", "{}", "".join(pieces))


def _script(character: str) -> str:
    """Return _ for a subscript and ^ for a superscript."""
    tag = unicodedata.decomposition(character).partition(" ")[0]
    return {"<sub>": "_", "<super>": "^"}.get(tag, "")


def _one(character: str) -> str:
    base, *marks = list(unicodedata.normalize("NFD", character))
    if character in _LATEX:
        return _LATEX[character]
    if base.isascii() and base.isprintable() and all(mark in _ACCENTS for mark in marks):
        return "".join(f"\\{_ACCENTS[mark]}{{" for mark in marks) + base + "}" * len(marks)
    return code_point(character)


def code_point(character: str) -> str:
    return f"(U+{ord(character):04X})"


def markdown(text: str) -> str:
    text = re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", " ".join(text.split()))
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", text)  # or it would start a list


def slug(text: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", text.lower()))


def guarded(cell: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def to_csv(table: pd.DataFrame) -> str:
    words = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**{name: words[name].map(guarded) for name in words})
    return str(table.rename(columns=guarded).to_csv(index=False, lineterminator="\n"))
