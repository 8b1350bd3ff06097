"""Keeping text as text in LaTeX, Markdown and spreadsheets.

Names come from users, and may hold any character. The LaTeX that is written here is ASCII, and
compiles under pdflatex with no package for fonts or for maths.
"""

import re
import unicodedata
from collections.abc import Collection
from itertools import groupby

import pandas as pd

from approxkl._core.storage import checksum

_MATH = {
    **{
        letter: "\\" + case(unicodedata.name(letter).split()[-1])
        for letters, case in (("αβγδζηθικμνξπρστυχψω", str.lower), ("ΓΔΘΞΠΣΥΦΨΩ", str.title))
        for letter in letters
    },
    **{"‖": r"\|", "±": r"\pm", "×": r"\times", "÷": r"\div", "−": "-", "·": r"\cdot"},
    **{"≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "∞": r"\infty", "→": r"\to", "∇": r"\nabla"},
    **{"√": r"\surd", "°": r"{}^\circ", "†": r"\dagger", "½": r"\frac12", "∝": r"\propto"},
    **{"‡": r"\ddagger", "<": "<", ">": ">", "|": "|", "≠": r"\neq", "∑": r"\Sigma"},
    **{"ε": r"\varepsilon", "φ": r"\varphi", "ς": r"\varsigma", "ο": "o", "λ": r"\lambda"},
    **{"ϵ": r"\epsilon", "ϕ": r"\phi", "µ": r"\mu", "Λ": r"\Lambda", "∆": r"\Delta"},
    # LaTeX has no command for a Greek capital that looks like a Latin one.
    **{g: rf"\mathrm{{{one}}}" for g, one in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True)},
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
# What stands in for a command that takes arguments. Any other is written as its name.
_STAND_INS = {
    **dict.fromkeys(("mathbb", "mathfrak", "boldsymbol", "mathbfit"), r"[1]{\mathbf{#1}}"),
    **dict.fromkeys(("mathdefault", "mathregular"), r"[1]{\mathrm{#1}}"),
    **dict.fromkeys(("dfrac", "tfrac"), r"[2]{\frac{#1}{#2}}"),
    "mathscr": r"[1]{\mathcal{#1}}",
    "operatorname": r"[1]{\mathop{\mathrm{#1}}\nolimits}",
    "binom": r"[2]{{#1\choose#2}}",
    "genfrac": r"[6]{\frac{#5}{#6}}",
    "overset": r"[2]{\mathop{#2}\limits^{#1}}",
    "underset": r"[2]{\mathop{#2}\limits_{#1}}",
    "substack": r"[1]{{\shortstack{#1}}}",
    **dict.fromkeys(("lvert", "rvert"), "{|}"),
    **dict.fromkeys(("lVert", "rVert"), r"{\|}"),
}
_TEXT_OR_CHARACTER = re.compile(r"\\text\s*\{((?:\\.|[^\\}])*)\}|(?<!\\)([#%&])|([^\x00-\x7f])")


def latex(text: str) -> str:
    """Write ASCII that pdflatex takes. A character that its fonts lack becomes its code point."""
    pieces = []
    for script, run in groupby(unicodedata.normalize("NFC", re.sub(r"\s+", " ", text)), _script):
        if script:
            plain = unicodedata.normalize("NFKC", "".join(run))
            inner = " ".join(_MATH.get(c) or rf"\mathrm{{{_latex_character(c)}}}" for c in plain)
            pieces.append("${}" + script + "{" + re.sub(r"\\mathrm{(\d)} ?", r"\1", inner) + "}$")
        else:
            pieces += map(_latex_character, run)
    return re.sub(r"(?<=-)(?=-)", "{}", "".join(pieces))


def _script(character: str) -> str:
    """Return _ for a subscript and ^ for a superscript."""
    tag = unicodedata.decomposition(character).partition(" ")[0]
    return {"<sub>": "_", "<super>": "^"}.get(tag, "")


def _latex_character(character: str) -> str:
    if character in _LATEX:
        return _LATEX[character]
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isprintable() and all(mark in _ACCENTS for mark in marks):
        return "".join(f"\\{_ACCENTS[mark]}{{" for mark in marks) + base + "}" * len(marks)
    return code_point(character)


def code_point(character: str) -> str:
    return f"(U+{ord(character):04X})"


def latex_maths(maths: str) -> str:
    """Rewrite the text and the characters that matplotlib takes in maths, and pdflatex does not."""

    def written(found: re.Match[str]) -> str:
        words, special, character = found.groups()
        if words is not None:
            return rf"{{\textrm{{{latex(words)}}}}}"
        symbol = latex(special or character)
        return f"{{{symbol.strip('$')}}}" if symbol.startswith("$") else rf"{{\textrm{{{symbol}}}}}"

    return _TEXT_OR_CHARACTER.sub(written, maths)


def maths_stand_ins(maths: str) -> list[str]:
    """Return a definition of each command, which counts only if no package has one."""
    commands = re.findall(r"\\\\|\\([a-zA-Z]+)", _TEXT_OR_CHARACTER.sub("", maths))
    return [
        rf"\providecommand{{\{name}}}" + _STAND_INS.get(name, rf"{{\mathrm{{{name}}}}}")
        for name in dict.fromkeys(filter(None, commands))
    ]


def markdown(text: str) -> str:
    text = re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", " ".join(text.split()))
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", text)  # or it would start a list


def slug(text: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", text.lower()))


def label_for(name: str, taken: Collection[str] = ()) -> str:
    """Return a study's name in LaTeX labels: its slug, and a hash if that is not its alone."""
    plain = slug(name)

    def is_part_of(one: str, other: str) -> bool:  # tab:run-2 is the second table of `run`
        return bool(re.fullmatch(rf"{other}(-headline)?(-\d+)?", one))

    clashes = any(is_part_of(plain, other) or is_part_of(other, plain) for other in taken)
    if plain and name.isascii() and not clashes:
        return plain
    return f"{plain or 'study'}-h{checksum(name.encode(errors='replace'))[:6]}"


def guarded(cell: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def to_csv(table: pd.DataFrame) -> str:
    words = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**{name: words[name].map(guarded) for name in words})
    return str(table.rename(columns=guarded).to_csv(index=False, lineterminator="\n"))
