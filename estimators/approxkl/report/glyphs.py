"""Letters that a figure's font lacks: another font draws them, or their code points stand in."""

import warnings

from matplotlib import font_manager, get_cachedir, rcParams
from matplotlib.artist import Artist
from matplotlib.text import Text

from approxkl.report.escaping import code_point


def drawable(text: str) -> str:
    """Spell out, with a warning, each letter that no installed font has."""
    if missing := [one for one in _foreign(text) if not _family_with(one)]:
        warnings.warn(
            f"no font has the letters of {''.join(missing)!r}, so figures give their code points. "
            f"Install one, and delete fontlist*.json in {get_cachedir()} for matplotlib to see it",
            stacklevel=2,
        )
    return text.translate({ord(one): code_point(one) for one in missing})


def lend_fonts(artist: Artist) -> None:
    """Give each text the fonts that it needs beyond its own."""
    for text in () if rcParams["text.usetex"] else artist.findobj(Text):
        own = text.get_fontfamily()
        paths = [font_manager.findfont(font_manager.FontProperties(family=[one])) for one in own]
        lacking = [c for c in _foreign(text.get_text()) if not any(_has(p, c) for p in paths)]
        if lent := list(dict.fromkeys(filter(None, map(_family_with, lacking)))):
            has_maths = "$" in text.get_text().replace(r"\$", "")  # which uses only the first font
            text.set_fontfamily([*lent, *own] if has_maths else [*own, *lent])


def _foreign(text: str) -> list[str]:
    return [letter for letter in dict.fromkeys(text) if not letter.isascii()]


def _family_with(letter: str) -> str | None:
    families = {one.name for one in font_manager.fontManager.ttflist}
    # matplotlib's own come first, since every machine has them. Its last resort has only boxes.
    for family in sorted(families, key=lambda name: (not name.startswith("DejaVu"), name)):
        font = font_manager.findfont(font_manager.FontProperties(family=[family]))
        if not family.startswith("Last Resort") and _has(font, letter):
            return family
    return None


def _has(path: str, letter: str) -> bool:
    return bool(font_manager.get_font(path).get_char_index(ord(letter)))
