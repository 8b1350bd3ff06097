"""How a figure is dressed: its width, its fonts and its lettering."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import matplotlib.style
from matplotlib import font_manager, rcParams
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from approxkl._core import checks
from approxkl.plot.glyphs import drawable
from approxkl.plot.labels import Labels

# In inches. At 8 pt, each may shrink to the narrowest page or column in use and still print 7 pt.
PAGE_WIDTH, COLUMN_WIDTH = 6.25, 3.25
_FALLBACK_FONT = "DejaVu Sans"  # it comes with matplotlib, and has ‖ and the superscripts
_SPACE = re.compile(r"(?<![=÷])\s(?!=)")  # at which a line may break
_OURS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": "medium",
    "axes.titlepad": 4,
    "axes.labelpad": 2.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.93",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.15,
    "lines.markersize": 3.8,
    "legend.frameon": False,
    "legend.handlelength": 2.4,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.3,
    "legend.labelspacing": 0.3,
    "legend.borderpad": 0.35,
    "hatch.linewidth": 0.5,
    "figure.dpi": 160,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    **{f"{axis}tick.major.{key}": 2.5 for axis in "xy" for key in ("size", "pad")},
    **{f"{axis}tick.major.width": 0.6 for axis in "xy"},
}


@dataclass(frozen=True)
class Style:
    width: float | None = None  # by default a column for one panel, and a page for more
    font: str | None = None
    font_size: float | None = None
    labels: Labels = field(default_factory=Labels)
    honours_rc: bool = False  # a run's own files ignore rcParams, so that their bytes repeat

    def __post_init__(self) -> None:
        if self.width is not None:
            checks.number("width, in inches,", self.width, above=1.5, below=50)
        if self.font_size is not None:
            checks.number("font_size, in points,", self.font_size, above=3, below=50)
        if self.font is not None:
            generic = ("serif", "sans-serif", "monospace")
            installed = sorted({one.name for one in font_manager.fontManager.ttflist})
            if str(self.font).lower() not in map(str.lower, [*generic, *installed]):
                cure = checks.suggestion(str(self.font), [*generic, *installed[:30]])
                raise ValueError(f"the font {self.font!r} is not installed: {cure}")

    def settings(self) -> dict[Any, Any]:
        """Return our rcParams, less those that the user has set, if theirs are honoured."""
        if not self.honours_rc:
            return _OURS
        ours = {k: v for k, v in _OURS.items() if rcParams[k] == matplotlib.rcParamsDefault[k]}
        family = [self.font] if self.font else list(rcParams["font.family"])
        if not rcParams["text.usetex"]:
            family.append(_FALLBACK_FONT)
        size = {"font.size": self.font_size} if self.font_size else {}
        if self.font not in (None, "sans-serif") and rcParams["mathtext.fontset"] == "dejavusans":
            faces = {"rm": "", "it": ":italic", "bf": ":bold", "cal": ":italic"}
            name = re.sub(r"([-:,\\])", r"\\\1", self.font or "")  # as a font pattern
            ours |= {f"mathtext.{face}": name + more for face, more in faces.items()}
            ours["mathtext.fontset"] = "custom"
        return ours | size | {"font.family": family}

    def context(self) -> Any:
        return matplotlib.style.context([*["default"] * (not self.honours_rc), self.settings()])

    def letter(self, text: str, room: float = 100, most_lines: int = 4) -> str:
        """Return text for matplotlib: relabelled, wrapped to `room` inches, and still text."""
        words = [""]
        for piece, is_maths in self.labels.pieces(text):
            first, *rest = [piece] if is_maths else _SPACE.split(_escaped(piece))
            words[-1:] = [words[-1] + first, *rest]
        lines: list[str] = []
        for word in filter(None, words):
            if lines and inches(f"{lines[-1]} {word}") <= room:
                lines[-1] += f" {word}"
            else:
                lines.append(word)
        if len(lines) > most_lines:
            lines[most_lines - 1 :] = [f"{lines[most_lines - 1]}{_escaped('…')}"]
        # A leading _ would hide a legend's entry.
        return "\u200b" * "".join(lines).startswith("_") + "\n".join(lines)


def _escaped(text: str) -> str:
    return Labels().latex(text) if rcParams["text.usetex"] else drawable(text).replace("$", r"\$")


def line_height() -> float:
    return 1.25 * float(rcParams["font.size"]) / 72


def inches(text: str) -> float:
    """Return about how wide lettered text prints in the current font."""
    font = font_manager.findfont(FontProperties())
    widths = (sum(_advance(letter, font) for letter in line) for line in text.split("\n"))
    return max(widths) * float(rcParams["font.size"]) / 72


@lru_cache(maxsize=4096)
def _advance(letter: str, path: str) -> float:
    """Return a letter's width, in ems. One that the font lacks counts as a whole em."""
    if letter in "$\\{}^":
        return 0.0
    if ord(letter) not in font_manager.get_font(path).get_charmap():
        return 1.0
    font = FontProperties(fname=path, size=1)
    framed, frame = (
        text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
        for text in (f"|{letter}|", "||")
    )
    return float(framed - frame)
