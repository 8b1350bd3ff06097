"""What single draws do: their bias, spread, sign and distribution."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from approxkl._core.text import listed
from approxkl.plot.charts import Panel, points
from approxkl.study.figures.measures import KL_LABEL, is_unbiased, usable_kl
from approxkl.study.figures.pivots import name_of, unused
from approxkl.study.figures.ranking import LOSS, TIES, WIN, ranked, standings, verdicts
from approxkl.study.figures.results import Facet, Results, beside, highest, overlaid
from approxkl.study.files import Presentation
from approxkl.tables.numbers import Number, extent, measurement, number, share

HISTOGRAM_DRAWS = 100_000
# The side tables that these figures read, and what the first can say of k3 in a range of x.
CROSSINGS, HISTOGRAMS = "table-crossings", "table-histograms"
NOISIER, INFINITE = "noisier than k1", "infinite variance"
_NOISY = 0.03  # a mean whose error is more than this share of the KL would look like bias
_MOST_NAMED = 4  # pairs in one sentence


def bias(results: Results) -> Presentation:
    drawn = results.largest.some_sweeps()
    table = drawn.table[usable_kl(drawn.table).notna()]
    is_right = is_unbiased(table).groupby(table["estimator"], sort=False).all()
    # Their lines would all lie on 1, and blend into a colour that is no one's. So they share one.
    right = list(is_right.index[is_right])
    level = f"no bias ({listed(right, _MOST_NAMED)}, exactly)" if right else "no bias"
    panels, notes = [], []
    for facet in drawn.sweeps():
        panel = facet.plot("mean", relative=True, levels={level: 1})
        data = panel.data.iloc[np.argsort(pd.factorize(panel.data["series"])[0], kind="stable")]
        is_noise = data["error"] > _NOISY * data["exact"].abs().clip(lower=1)
        data = data.assign(**{name: data[name].mask(is_noise) for name in ("measured", "error")})
        is_level = data["series"].isin(right)
        data = data.assign(exact=data["exact"].mask(is_level), alone=is_level.where(is_level))
        data = data[~is_level | data["measured"].notna()] if not is_level.all() else data
        panels.append(replace(panel, data=data, yscale="log" if _all_positive(drawn) else "linear"))
        notes += [
            "Beside an exact mean, a measured one is left out if its error is over 3%."
        ] * int(is_noise.any())
    what = "Each estimator's mean, as a multiple of the true KL."
    chart = drawn.chart("bias", what, panels, *notes, point=bias_finding(drawn))
    return Presentation([chart], [bias_finding(results.largest)])


def _all_positive(results: Results) -> bool:
    return not (results.table["exact_mean"].fillna(results.table["mean"]) <= 0).any()


def bias_finding(results: Results) -> str:
    rows = results.table[usable_kl(results.table).notna()]
    unbiased, unproven, biased = [], {}, []
    for name, mine in rows.groupby("estimator", sort=False):
        is_exact = mine["exact_bias"].notna()
        # Three errors, since many settings are searched for the worst.
        is_seen = ~is_exact & mine["reliable"] & (mine["bias"].abs() > 3 * mine["bias_se"])
        found = mine["exact_bias"].mask(is_unbiased(mine)).fillna(mine["bias"].where(is_seen))
        if worst := highest(mine.assign(found=found), found.abs() / mine["true_kl"]):
            biased.append(worst)
        elif is_exact.all():
            unbiased.append(name)
        elif mine["reliable"].any():
            unproven[name] = (3 * mine["bias_se"] / mine["true_kl"])[mine["reliable"]].max()
    sentences = [f"{listed(unbiased)} {'is' if len(unbiased) == 1 else 'are'} unbiased."] * bool(
        unbiased
    )
    if biased:
        worst = max(biased, key=lambda row: row["highest"])
        error = worst["bias_se"] / worst["true_kl"] if np.isnan(worst["exact_bias"]) else np.nan
        names = listed([row["estimator"] for row in biased], _MOST_NAMED + 1)
        who = f"{names} are biased; the worst, {worst['estimator']}," if biased[1:] else names
        sentences.append(
            f"{who} reads too {'low' if worst['found'] < 0 else 'high'} by up to "
            f"{_of_the_kl(worst['highest'], error)}, on {worst['phrase']}."
        )
    if unproven:
        sentences.append(
            f"No bias shows in {listed(list(unproven))} where the error can be trusted, though the "
            f"draws could hide {_of_the_kl(float(f'{max(unproven.values()):.2g}'), np.nan)}."
        )
    return " ".join(sentences)


def _of_the_kl(size: float, error: float) -> str:
    if size < 1.5:
        return f"{measurement(size, error, is_share=True)} of the KL"
    return f"{measurement(size, error)} times the KL" if size < np.inf else "an infinite amount"


def spread(results: Results) -> Presentation:
    results = results.largest
    drawn, panels, numbers = results.some_sweeps(), [], dict[str, Number]()
    for facet in drawn.sweeps():
        marks = [x for span in _spans(drawn, facet, NOISIER) for x in _inner_ends(facet, span)]
        panels.append(
            facet.plot(
                "std",
                relative=True,
                spans={"k3's variance is infinite": _spans(drawn, facet, INFINITE)},
                marks={"k3 and k1 are equally noisy": marks},
            )
        )
    for facet in results.sweeps():
        for kind, stem in ((NOISIER, "crossing"), (INFINITE, "infinite")):
            for x in (x for span in _spans(results, facet, kind) for x in _inner_ends(facet, span)):
                numbers[
                    unused(
                        name_of(stem, facet.grid.key(facet.place) if facet.grid else ""), numbers
                    )
                ] = number(x)
    what = "The standard deviation of one draw, as a multiple of the true KL."
    chart = drawn.chart("spread", what, panels, point=_k3_against_k1(drawn) or _quietest(drawn))
    return Presentation([chart], [_k3_against_k1(results), _least_noisy(results)], numbers=numbers)


def _spans(results: Results, facet: Facet, kind: str) -> list[tuple[float, float]]:
    """Return the ranges of a facet's x in which this holds of k3."""
    needed = {"k1", "k3"} if kind == NOISIER else {"k3"}
    if not (facet.is_along and needed <= set(facet.rows["estimator"])):
        return []
    first, last = facet.rows[facet.x].min(), facet.rows[facet.x].max()
    return [
        (max(row["from"], first), min(row["to"], last))
        for row in facet.within(results.side(CROSSINGS)).to_dict("records")
        if (row["k3"], row["x"]) == (kind, facet.x) and row["from"] <= last and row["to"] >= first
    ]


def _inner_ends(facet: Facet, span: tuple[float, float]) -> list[float]:
    x = facet.rows[facet.x]
    return [end for end in span if not np.isclose(end, [x.min(), x.max()], 1e-9, 0).any()]


def _where(results: Results, kind: str, holds: pd.Series) -> Iterator[str]:
    for facet in results.sweeps():
        if not facet.is_along:
            yield from (f"on {one}" for one in facet.rows["phrase"][holds[facet.rows.index]])
        elif facet.grid and holds[facet.rows.index].any():
            name = "the KL" if facet.xlabel == KL_LABEL else facet.grid.axes[0].label
            for span in _spans(results, facet, kind):
                words = zip(("above", "below"), span, strict=True)
                ends = [f"{side} {number(x)}" for side, x in words if x in _inner_ends(facet, span)]
                yield f"on {facet.phrase}" + f" where {name} is {' and '.join(ends)}" * bool(ends)


def _k3_against_k1(results: Results) -> str:
    rows = results.table
    is_k3 = rows["estimator"] == "k3"
    ratio = (rows["exact_std"] / beside(rows, "k1", "exact_std")).where(is_k3)
    if ratio.isna().all():
        return ""
    side = verdicts(ratio, 1.0)
    noisier = list(_where(results, NOISIER, side == LOSS))
    infinite = list(_where(results, INFINITE, (ratio > 1) & np.isinf(rows["exact_std"])))
    if noisier:
        sentence = f"k3 is noisier than k1 {_several(noisier)}."
    elif (side == WIN).any():
        sentence = f"k3 is no noisier than k1, and at best has {share(ratio.min())} of its spread."
    else:
        sentence = "k3 and k1 are equally noisy, to within 5%."
    return sentence + f" Its variance is infinite {_several(infinite)}." * bool(infinite)


def _several(places: list[str]) -> str:
    if len(places) > _MOST_NAMED:
        places = [*places[: _MOST_NAMED - 1], f"in {len(places) - _MOST_NAMED + 1} more cases"]
    return ", and ".join(filter(None, [", ".join(places[:-1]), *places[-1:]]))


def _quietest(results: Results) -> str:
    rows = results.table[usable_kl(results.table).notna()]
    spread = (rows["exact_std"] / rows["true_kl"]).dropna()
    if rows["estimator"][spread.index].nunique() > 1:
        return standings(_by_noise(rows), ["point"], "the least noise", "setting")
    ends = extent(spread.min(), spread.max())
    return f"One draw's noise is {ends} times the KL." * bool(len(spread))


def odd_kls(results: Results) -> Presentation:
    """Say where the KL is such that no figure can be a multiple of it."""
    kl, findings = results.table["true_kl"], []
    states = {
        "infinite on {}: q draws something that p rules out, or all but rules out": kl == np.inf,
        "0 on {}, so no error can be given as a multiple of it": kl == 0,
        "unknown on {}, so no bias can be measured there": kl.isna(),
    }
    for words, holds in states.items():
        if holds.any():
            is_whole = holds.groupby(results.table["pair"]).transform("all")
            places = results.table["phrase"].mask(is_whole, "“" + results.table["pair"] + "”")[
                holds
            ]
            findings.append(f"The KL is {words.format(listed(list(places.unique()), 3))}.")
    return Presentation(findings=findings)


def _least_noisy(results: Results) -> str:
    """Rank only the estimators that are unbiased at every setting."""
    rows = results.table[usable_kl(results.table).notna()]
    rows = rows[is_unbiased(rows).groupby(rows["estimator"]).transform("all")]
    rows = rows.dropna(subset="exact_std")
    if set(rows["estimator"]) <= {"k1", "k3"} or rows["estimator"].nunique() < 2:
        return ""
    rows = _by_noise(rows)
    sentence = standings(rows, ["point"], "the least noise without bias", "setting")
    return f"{sentence} {TIES}" if rows["point"][rows["is_best"]].duplicated().any() else sentence


def _by_noise(rows: pd.DataFrame) -> pd.DataFrame:
    return ranked(rows.assign(score=rows["exact_std"], score_se=0.0), rows["point"])


def ever_negative(results: Results, column: str) -> tuple[Results, list[str]]:
    """Leave out the estimators whose line would lie on 0, with a note that says so."""
    table = results.table
    is_seen = (table[[column, f"exact_{column}"]] > 0).any(axis=1)
    is_kept = is_seen.groupby(table["estimator"]).transform("any")
    never = list(table["estimator"][~is_kept & table[column].notna()].unique())
    if not is_kept.any():
        return results, []
    verb = "was never negative, and is" if len(never) == 1 else "were never negative, and are"
    return results.only(is_kept), [f"{listed(never)} {verb} not drawn."] * bool(never)


def sign(results: Results) -> Presentation:
    negative, notes = ever_negative(results.largest, "negative_fraction")
    drawn = negative.some_sweeps()
    names = drawn.table["estimator"].unique()
    label = f"draws on which {names[0]} < 0" if len(names) == 1 else "draws below 0"
    panels = [
        f.plot("negative_fraction", label=label, levels={"half": 0.5}) for f in drawn.sweeps()
    ]
    if len(names) == 1 and len({(panel.xlabel, panel.kind == "lines") for panel in panels}) == 1:
        panels = [overlaid(panels)] if panels[0].kind == "lines" and panels[1:] else panels
    what = "The share of single draws whose value is negative."
    chart = drawn.chart("sign", what, panels, *notes, point=_signs(drawn))
    return Presentation([chart], [_signs(results.largest)])


def _signs(results: Results) -> str:
    table = results.table.dropna(subset="negative_fraction")
    shares = table["exact_negative_fraction"].fillna(table["negative_fraction"])
    most = shares.groupby(table["estimator"], sort=False).max()
    never, ever = list(most.index[most == 0]), most[most > 0]
    if ever.empty:
        return f"No draw of {' or '.join(never)} is negative." * bool(never)
    worst, others = ever.idxmax(), list(ever.index.drop(ever.idxmax()))
    limit = "up to " * (shares[table["estimator"] == worst].nunique() > 1)
    sentence = f"{worst} is negative on {limit}{share(ever.max())} of draws"
    sentence += f", and {listed(never)} on none" * bool(never)
    return f"{sentence}." + f" {listed(others, _MOST_NAMED)} can be negative too." * bool(others)


def values(results: Results) -> Presentation:
    bins, table = results.side(HISTOGRAMS), results.table
    facets = [facet for facet in results.points() if len(facet.within(bins))]
    drawn = results.part(table["point"].isin([facet.rows["point"].iloc[0] for facet in facets]))
    drawn, panels = drawn.some_points() if facets else drawn, []
    for facet in drawn.points():
        mine = facet.within(bins)
        mine = mine[mine["estimator"].isin(facet.rows["estimator"])]
        panel = histogram(facet.title, mine, facet.rows["true_kl"].iloc[0])
        panels.append(replace(panel, pairs=facet.rows["pair"].unique()))
    what = "Histograms of single draws, without the outermost 0.5% on each side."
    sample = f"Each panel has {HISTOGRAM_DRAWS:,} draws; seed {results.seed}."
    return Presentation([drawn.chart("values", what, panels, sample=sample)])


def histogram(title: str, bins: pd.DataFrame, kl: float) -> Panel:
    """Draw rows of `estimator`, `value` and `share`."""
    data = (
        points(bins["estimator"], bins["value"], measured=bins["share"])
        if len(bins)
        else points("", [0.0])
    )
    return Panel(
        title,
        data,
        "value of one draw, nats",
        "share of draws",
        kind="steps",
        xscale="linear",
        yscale="log",
        marks={"true KL": [kl] if data["x"].min() < kl < data["x"].max() else []},
    )
