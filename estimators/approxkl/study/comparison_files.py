"""The figure of a comparison, and the folder of `approxkl compare --out`."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from approxkl._core.text import printable
from approxkl.auditing.verdict import Comparison, Detail
from approxkl.inference.clusters import Clusters
from approxkl.inference.intervals import exact_mean
from approxkl.io.rollouts import place_of
from approxkl.plot.charts import Chart, Look, Panel, Scale, points
from approxkl.plot.drawing import draw_chart
from approxkl.plot.style import Style
from approxkl.study import folder, provenance
from approxkl.study.figures.results import Presentation
from approxkl.study.files import files_of
from approxkl.tables.sheets import sheet_of

NAME = "comparison"
_DIFFERENCE, _EQUAL = "second minus first", "equal KLs"
_LOOKS = Look("#0072B2", "o"), Look("#D55E00", "s")
_PLACES, _CONTEXT = 8, 24  # tokens that are shown, and the characters before each
_STRETCHES, _FEWEST = 8, 4  # of positions, at most; and the prompts that one needs to be shown


def plot_comparison(result: Comparison) -> Figure:
    """Draw two KLs with their difference, and show where they differ.

    Parameters
    ----------
    result
        From `compare`.

    Returns
    -------
    A matplotlib figure, with a `caption`. Its panels show the intervals; the KL along the text;
    each prompt, if the two are paired; and the places that differ most, if they share tokens.

    Examples
    --------
    >>> import approxkl as akl
    >>> real = akl.example_rollouts()
    >>> len(akl.plot_comparison(akl.compare(real, real)).axes)
    3
    """
    if not isinstance(result, Comparison):
        raise ValueError(f"pass what compare returns, not a {type(result).__name__}")
    return draw_chart(_chart(result), Style(), NAME, NAME)


def write_comparison(out: Path, result: Comparison) -> None:
    table = _intervals(result)
    sheets = [sheet_of(table, "Two KLs and their difference, with 95% intervals", ["name"])]
    findings = [result.verdict, result.method, *result.warnings]
    shown = Presentation([_chart(result)], findings, sheets, sheets)
    about = {"title": "Two KLs compared", NAME: result.to_dict(), "versions": provenance.versions()}
    tables = {"table": table}
    folder.publish(
        out, NAME, lambda label: files_of(NAME, label, tables, shown, about), "comparison"
    )


def _intervals(result: Comparison) -> pd.DataFrame:
    rows = [(one.name, one.value, *one.interval) for one in (result.first, result.second)]
    rows.append((_DIFFERENCE, result.value, *result.interval))
    return pd.DataFrame(rows, columns=["name", "value", "low", "high"]).assign(
        reliable=result.reliable
    )


def _chart(result: Comparison) -> Chart:
    names, table = [result.first.name, result.second.name], _intervals(result)
    ends = {"low": table["low"], "high": table["high"], "reliable": result.reliable}
    data = points(table["name"], table["name"], measured=table["value"], **ends)
    label = f"{result.aggregate}, nats"
    panels = [Panel("the two KLs", data, "", label, kind="dots", yscale="linear", levels={"": 0})]
    if result.paired > 1:
        panels.append(_by_prompt(result, names))
    if result.same_tokens and result.basis != "tokens":
        panels += _places(result, names)
    if result.details[0].counted.ndim == 2:
        panels.append(_along_the_text(result, names))
    looks = dict(zip(names, _LOOKS, strict=True))
    looks |= {_DIFFERENCE: Look("#000000", "D"), f"a {result.unit}": Look("#555555", "o")}
    return Chart(
        NAME,
        result.method,
        panels,
        heading=result.verdict,
        point=result.verdict,
        columns=2,
        looks=looks | {_EQUAL: Look("#999999")},
    )


def _by_prompt(result: Comparison, names: list[str]) -> Panel:
    first, second = (
        pd.Series(one.values).groupby(one.side.prompts.repeat(one.side.clusters.lengths)).mean()
        for one in result.details
    )
    both = pd.concat([first, second], axis=1, join="inner").to_numpy()
    low, high = both.min(), both.max()
    scale: Scale = "log" if 0 < 10 * low < high else "linear"
    room = 0.06 * (high - low or 1)
    ends = (low / 1.4, high * 1.4) if scale == "log" else (low - room, high + room)
    dots = points(f"a {result.unit}", both[:, 0], measured=both[:, 1], alone=1.0)
    data = pd.concat([dots, points(_EQUAL, ends, exact=ends)])
    labels = [f"a token's KL, {name}" for name in names]
    title = f"each {result.unit}"
    return Panel(title, data, *labels, xscale=scale, yscale=scale, xlim=ends, ylim=ends)


def _places(result: Comparison, names: list[str]) -> list[Panel]:
    """Show the prefixes after which the two differ most."""
    one = result.details[0]
    gaps = np.abs(result.details[1].values - one.values)
    places = np.flatnonzero(one.counted)
    shown: dict[str, int] = {}
    for index in np.argsort(-gaps, kind="stable")[: 100 * _PLACES]:
        if len(shown) < _PLACES and gaps[index] > 0:  # a prompt's completions start from one prefix
            shown.setdefault(_prefix(one, int(places[index])), index)
    if not shown:
        return []
    bars = [
        points(name, list(shown), measured=side.values[list(shown.values())])
        for name, side in zip(names, result.details, strict=True)
    ]
    title, label = "where they differ most", "KL of the next token, nats"
    return [Panel(title, pd.concat(bars), "", label, kind="bars", yscale="linear")]


def _prefix(detail: Detail, place: int) -> str:
    rollouts = detail.rollouts
    if rollouts.text is None or rollouts.mask.ndim == 1:
        return place_of(rollouts.describe_token(place))
    row, position = divmod(place, rollouts.mask.shape[1])
    text = "".join(map(str, rollouts.text[row, :position]))
    if rollouts.prompts is not None:
        text = f"{rollouts.prompts[rollouts.groups[row]]} | {text}"
    else:
        text = f"sequence {rollouts.describe_token(place)['sequence']} | {text}"
    text = printable(" ".join(text.split()))
    return text if len(text) <= _CONTEXT else f"…{text[-_CONTEXT:].lstrip()}"


def _along_the_text(result: Comparison, names: list[str]) -> Panel:
    rows = []
    for name, one in zip(names, result.details, strict=True):
        position = one.counted.cumsum(axis=1)[one.counted]
        stretch = (position - 1) // -(-position.max() // _STRETCHES)
        prompts = one.side.prompts.repeat(one.side.clusters.lengths)
        for is_in in (stretch == at for at in np.unique(stretch)):
            tokens = Clusters.of(np.ones(is_in.sum(), int), groups=prompts[is_in])
            if tokens.count >= min(_FEWEST, one.side.clusters.count):
                value, _, (low, high) = exact_mean(tokens, one.values[is_in])
                rows.append((name, position[is_in].mean(), value, low, high))
    means = pd.DataFrame(rows, columns=["series", "x", "measured", "low", "high"])
    data = points(**means, reliable=result.reliable)
    return Panel("along the text", data, "position", "a token's KL, nats", xscale="linear")
