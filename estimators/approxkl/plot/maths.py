"""A label's maths, as matplotlib reads it, for a LaTeX that may have no package for maths."""

import re

from approxkl.tables.escaping import latex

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


def portable(maths: str) -> str:
    """Rewrite the text and the characters that matplotlib takes in maths, and pdflatex does not."""

    def written(found: re.Match[str]) -> str:
        words, special, character = found.groups()
        if words is not None:
            return rf"{{\textrm{{{latex(words)}}}}}"
        if (symbol := latex(special or character)).startswith("$"):
            return f"{{{symbol.strip('$')}}}"
        return rf"{{\textrm{{{symbol}}}}}"

    return _TEXT_OR_CHARACTER.sub(written, maths)


def stand_ins(maths: str) -> list[str]:
    """Return a definition of each command, which counts only if no package has one."""
    return [
        rf"\providecommand{{\{name}}}" + _STAND_INS.get(name, rf"{{\mathrm{{{name}}}}}")
        for name in dict.fromkeys(
            re.findall(r"\\\\|\\([a-zA-Z]+)", _TEXT_OR_CHARACTER.sub("", maths))
        )
        if name
    ]
