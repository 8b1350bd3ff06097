"""Letters that a figure's font lacks: another font draws them, or their code points stand in."""

import re
import warnings

from matplotlib import get_cachedir, rcParams
from matplotlib.artist import Artist
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text

from approxkl.tables.escaping import code_point


def drawable(text: str) -> str:
    """Spell out each letter that no installed font has."""
    return text.translate({ord(c): code_point(c) for c in _foreign(text) if not _family_with(c)})


def lend_fonts(artist: Artist) -> None:
    """Give each text the fonts that it needs beyond its own, and warn of what none could draw."""
    texts = [] if rcParams["text.usetex"] else artist.findobj(Text)
    for text in texts:
        own, lacking = text.get_fontfamily(), _foreign(text.get_text())
        for family in own:
            lacking = [c for c in lacking if not _has(findfont(FontProperties(family=[family])), c)]
        if lent := list(dict.fromkeys(filter(None, map(_family_with, lacking)))):
            has_maths = "$" in text.get_text().replace(r"\$", "")  # which uses only the first font
            text.set_fontfamily([*lent, *own] if has_maths else [*own, *lent])
    codes = re.findall(
        r"\(U\+((?:10|[0-9A-F])?[0-9A-F]{4})\)", " ".join(t.get_text() for t in texts)
    )
    if missing := "".join(dict.fromkeys(chr(int(code, 16)) for code in codes)):
        warnings.warn(
            f"no font has the letters of {missing!r}, so the figure gives their code points. "
            f"Install one, and delete fontlist*.json in {get_cachedir()} for matplotlib to see it",
            stacklevel=2,
        )


def _foreign(text: str) -> list[str]:
    return [letter for letter in dict.fromkeys(text) if not letter.isascii()]


def _family_with(letter: str) -> str | None:
    # matplotlib's last resort has every letter, but only as a box.
    fonts = [
        one
        for one in fontManager.ttflist
        if (one.style, one.weight) == ("normal", 400) and not one.name.startswith("Last Resort")
    ]
    fonts.sort(key=lambda one: (one.name != "DejaVu Sans", one.name))  # every machine has that one
    return next((one.name for one in fonts if _has(one.fname, letter)), None)


def _has(path: str, letter: str) -> bool:
    try:
        return bool(get_font(path).get_char_index(ord(letter)))
    except OSError:  # it was uninstalled after matplotlib listed it
        return False
