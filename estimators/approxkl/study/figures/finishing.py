"""What every chart gets last: a size that a page can hold, a short caption, and its looks.

An estimator keeps its look from one figure to the next. Within a figure, no two series share a
colour, and their markers and dashes tell them apart in grey print too.

A figure has at most six panels, and its caption says if it shows a subset. A caption of over 70
words is shortened in steps: a generated point keeps its first sentence, then only the first pair is
defined, and then the pairs are only named. Words that a user wrote are never cut.
"""

import colorsys
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, product

import numpy as np
from matplotlib.colors import to_hex, to_rgb

from approxkl._core.text import listed
from approxkl.plot.captions import MOST_WORDS, caption_of, first_sentence
from approxkl.plot.charts import MOST_PANELS, Chart, Look, Panel
from approxkl.study.figures.parameters import thinned
from approxkl.study.figures.results import SUBSET, Results
from approxkl.study.grids import spread_over

_MOST_NAMES = 30  # down the side of a figure
_MOST_LISTED = 4  # pairs that a caption names
_BRIEF = 25  # words of definitions, which a caption keeps however long it is
_MOST_KEEPING_LOOKS = 7  # estimators in a study; with more, each chart shares out looks afresh

# Okabe and Ito's colour-blind-safe palette, then some of Paul Tol's.
_BLUE, _ORANGE, _GREEN, _RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
_PINK, _SKY, _BLACK, _GREY = "#CC79A7", "#56B4E9", "#000000", "#777777"
_INDIGO, _WINE, _OLIVE = "#332288", "#882255", "#999933"
_SPARE = (_INDIGO, _RED, _SKY, _WINE, _OLIVE, _PINK, "#661100", "#AA4499", _BLACK, _GREY)
_MARKERS = "oDsvPX<>h*p^"
_DASHED, _DOTTED, _DASH_DOT = (3.5, 1.8), (1, 1.4), (4.5, 1.4, 1, 1.4)
_LONG, _DASH_DOTS, _SHORT = (7, 2), (4.5, 1.3, 1, 1.3, 1, 1.3), (2, 2.4)
_DASHES = ((), _DASHED, _DOTTED, _DASH_DOT, _LONG, _DASH_DOTS, _SHORT)

_USUAL = {
    "k1": Look(_BLUE, "o", _DASHED),
    "k2": Look(_ORANGE, "s", _DOTTED, 1.2),
    "k3": Look(_GREEN, "^", (), 1.7),  # the subject of most figures, so the boldest
    "fitted": Look(_PINK, "D", _DASH_DOT),
    "auto": Look(_RED, "v", _LONG),
    "capped": Look(_OLIVE, "X", _DASH_DOTS),
    "leave-one-out": Look(_BLACK, "h", _SHORT),
    "best λ": Look(_GREY, "P", _DASH_DOTS),
    "token-k2": Look(_PINK, "D", _DASH_DOT),
    "token-k3": Look(_SKY, "v", _LONG),
    "clamped k3": Look(_SKY, "<", _SHORT),
    "rao-blackwell": Look(_BLACK, "P", _DASH_DOTS),
    "two-sided": Look(_INDIGO, "X", _SHORT),
    "top-k/k1": Look(_SKY, "D", _DOTTED),
    "top-k/k3": Look(_OLIVE, ">", _DASH_DOT),
    "top-k/auto": Look(_WINE, "*", (), 1.5),
    "top-k/bucket": Look(_PINK, "h", _LONG, 1.3),
    "top-k/truncated": Look(_RED, "v", _DASHED),
    "top-k/renormalised": Look(_INDIGO, "s", _DASH_DOT),
    "top-k/generalised": Look(_GREEN, "^", _DOTTED),
    "k1-loss": Look(_BLUE, "o", _DASHED),
    "k2-loss": Look(_ORANGE, "s", _DOTTED),
    "k3-loss": Look(_GREEN, "^", (), 1.5),
    "k3-ratio": Look(_RED, "v", _LONG),
    "k1-reward": Look(_INDIGO, "D", _DASH_DOT),
    "no penalty": Look(_BLACK, "P", _SHORT),
    "blind cell": Look(_BLACK, "X", _SHORT),
    "float64": Look(_GREY, "P", _DASH_DOT),
    "float32": Look(_INDIGO, "o"),
    "bfloat16": Look(_RED, "D", _DASHED),
    "float16": Look(_SKY, "s", _DOTTED),
}
# These are no estimators, and have no points.
_GUIDES = {
    "": Look(_INDIGO),  # a panel's only series
    "KL(q‖p)": Look("#C8C8C8", "", (), 4),
    "KL(p‖q)": Look("#222222", "", _DOTTED),
    "undecided": Look(_GREY, "$?$"),
    "optimum": Look("#555555", "", (), 0.7),
    "log r": Look("#222222", "", (), 1.3),
    "its tangent at 1, r − 1": Look("#666666", "", _LONG),
}


def finished(chart: Chart, results: Results, point: str = "") -> Chart:
    """Return a chart that is ready to draw. A `point` that a user wrote replaces its own.

    `results` are the whole study's, so that an estimator keeps its look in a part of it.
    """
    variants = {}
    if "label" in results.table:
        by_label = results.table.groupby("label", sort=False)["estimator"].unique()
        variants = {label: list(titles) for label, titles in by_label.items()}
    chart = _cut_to_size(thinned(chart, variants.values()))
    names = chart.series
    estimators = [title for titles in variants.values() for title in titles]
    if len(estimators) <= _MOST_KEEPING_LOOKS and set(estimators) & set(names):
        names = [*estimators, *names]
    chart = replace(chart, looks=looks_for(names, variants, results.added))
    return _with_short_caption(chart, results, point)


def _with_short_caption(chart: Chart, results: Results, point: str) -> Chart:
    """Say all that fits. First a generated point loses its later sentences, then the setting."""
    settings = [chart.setting]
    if not chart.distributions:
        definitions = _definitions(chart, results)
        chart = replace(chart, distributions=" ".join(definitions.values()))
        if not chart.setting and len(chart.distributions.split()) > _BRIEF:
            settings += _shorter_settings(definitions)
    if point:
        openings = [replace(chart, point=point)]
    else:
        first, rest = first_sentence(chart.point)
        openings = [chart, replace(chart, point=first, details=[rest, *chart.details])]
    for setting, opening in product(settings, openings):
        chart = replace(opening, setting=setting)
        if len(caption_of(chart).split()) <= MOST_WORDS:
            break
    return chart


def _definitions(chart: Chart, results: Results) -> dict[str, str]:
    """Return a sentence for each pair that is drawn."""
    by_pair = {grid.pair: grid.description for grid in results.grids if grid.description}
    pairs = [pair for panel in chart.panels for pair in panel.pairs if pair in by_pair]
    return {pair: f"In “{pair}”, {by_pair[pair]}." for pair in pairs}


def _shorter_settings(definitions: Mapping[str, str]) -> list[str]:
    """Return one that defines only the first pair, and one that only names them."""
    first, *others = names = [f"“{pair}”" for pair in definitions]
    if not others:
        return [f"The pair is {first}."]
    verb = "pair is" if len(others) == 1 else "pairs are"
    rest = f"The other {verb} {listed(others, _MOST_LISTED)}."
    return [
        f"{next(iter(definitions.values()))} {rest}",
        f"The pairs are {listed(names, _MOST_LISTED)}.",
    ]


def _cut_to_size(chart: Chart) -> Chart:
    panels = spread_over(chart.panels, MOST_PANELS)
    most = _MOST_NAMES // (len(panels) if chart.columns == 1 else -(-len(panels) // 3))
    is_cut = len(panels) < len(chart.panels) or any(len(panel.names) > most for panel in panels)
    if not is_cut:
        return chart
    # A point that was made of everything may speak of what is now gone.
    panels = [_with_fewer_names(panel, most) for panel in panels]
    return replace(chart, panels=panels, point="", notes=[*chart.notes, SUBSET])


def _with_fewer_names(panel: Panel, most: int) -> Panel:
    if len(panel.names) <= most:
        return panel
    names = panel.data["y" if panel.has_cells else "x"].astype(str)
    return replace(panel, data=panel.data[names.isin(spread_over(panel.names, most))])


def looks_for(
    names: Iterable[str], variants: Mapping[str, Sequence[str]], added: Collection[str] = ()
) -> dict[str, Look]:
    """Return a look for each series. `variants` has the titles of each estimator, by its label.

    The look of an `added` one follows from its label, unless another series has it already.
    """
    label_of = {title: label for label, titles in variants.items() for title in titles}
    names = list(dict.fromkeys(names))
    labels = list(dict.fromkeys(label_of.get(name, name) for name in names))
    looks: dict[str, Look] = {}
    for label in sorted(labels, key=lambda label: (label not in _USUAL, label in added)):
        wish = _USUAL.get(label) or (_from_label(label) if label in added else None)
        looks[label] = _GUIDES.get(label) or _unlike(list(looks.values()), wish)
    for label in labels:
        if len(variants.get(label, ())) < 2:
            continue
        # The variants of one estimator take shades of its colour, from lighter to darker.
        titles = [name for name in names if label_of.get(name) == label]
        own = looks[label] if label in names else looks.pop(label)
        rgb = np.array(to_rgb(own.colour))
        for step, title in zip(np.linspace(-1, 1, len(titles)), titles, strict=True):
            towards = 1 if step < 0 else 0  # white or black
            shade = to_hex(rgb + 0.5 * abs(step) * (towards - rgb))
            wish = own if len(titles) == 1 else replace(own, colour=shade)
            looks[title] = _unlike(list(looks.values()), wish)
    return {name: looks.get(name) or looks[label_of[name]] for name in names}


def _from_label(label: str) -> Look:
    code = zlib.crc32(label.encode())
    return Look(_SPARE[code % 8], _MARKERS[4 + code // 8 % 7], _DASHES[3 + code // 56 % 4])


def _unlike(others: list[Look], wish: Look | None) -> Look:
    """Return the look that is nearest to a wish, and that shares nothing with the others."""
    wish = wish or Look(_SPARE[0], _MARKERS[0])
    others = [one for one in others if one.marker]
    colours = {one.colour.lower() for one in others}
    hues = (to_hex(colorsys.hsv_to_rgb(0.618034 * turn % 1, 0.7, 0.7)) for turn in count())
    colour = next(c for c in chain([wish.colour], _SPARE, hues) if c.lower() not in colours)
    # When markers or dashes run out, the pair of them is still unique.
    marker, dashes = min(
        product((wish.marker, *_MARKERS), (wish.dashes, *_DASHES)),
        key=lambda both: (
            sum((one.marker, one.dashes) == both for one in others),
            sum(one.marker == both[0] for one in others),
            sum(one.dashes == both[1] for one in others),
        ),
    )
    return Look(colour, marker, dashes, wish.weight)
