"""What estimators converge to, beside the KL and the divergences that they might be taken for."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from approxkl._core.text import listed
from approxkl.catalog.estimator import Estimator
from approxkl.distributions.base import Pair, stream_key
from approxkl.distributions.categorical import CategoricalPair
from approxkl.distributions.markov import MarkovPair, Tokens
from approxkl.distributions.pairing import pair_of
from approxkl.estimators import k1_of, k3_of
from approxkl.inference.clusters import Clusters
from approxkl.plot.charts import Panel, Scale, points
from approxkl.simulation.jobs import Row, stream
from approxkl.study.curves import Pairs, is_costly
from approxkl.study.figures.measures import is_unbiased, measured, usable_kl
from approxkl.study.figures.results import (
    Facet,
    Presentation,
    Results,
    can_overlay,
    highest,
    overlaid,
)
from approxkl.study.figures.routine import ColumnFigure
from approxkl.study.grids import Place, between
from approxkl.study.kinds.moments.figure import Estimators, Figure
from approxkl.study.pairs import PairConfig
from approxkl.tables.numbers import measurement, number, share
from approxkl.training.gradients import angle_between, expected_gradient

# bias: each estimator's mean over the KL.

_NOISY = 0.03  # a mean whose error is more than this share of the KL would look like bias
_MOST_NAMED = 4  # estimators in a legend's entry


def _bias(results: Results) -> Presentation:
    results = results.largest
    drawn = results.some_sweeps()
    table = drawn.table[usable_kl(drawn.table).notna()]
    is_right = is_unbiased(table).groupby(table["estimator"], sort=False).all()
    # Their lines would all lie on 1, and blend into a colour that is no one's. So they share one.
    unbiased = list(is_right.index[is_right])
    level = f"no bias ({listed(unbiased, _MOST_NAMED)}, exactly)" if unbiased else "no bias"
    means = drawn.table["exact_mean"].fillna(drawn.table["mean"])
    yscale: Scale = "linear" if (means <= 0).any() else "log"
    panels, note = [], ""
    for facet in drawn.sweeps():
        panel = facet.plot("mean", relative=True, levels={level: 1}, yscale=yscale)
        data = panel.data.iloc[np.argsort(pd.factorize(panel.data["series"])[0], kind="stable")]
        is_noise = data["error"] > _NOISY * data["exact"].abs().clip(lower=1)
        if is_noise.any():
            note = "Beside an exact mean, a measured one is left out if its error is over 3%."
        is_level = data["series"].isin(unbiased)
        data = data.assign(
            exact=data["exact"].mask(is_level),
            measured=data["measured"].mask(is_noise),
            error=data["error"].mask(is_noise),
            alone=is_level.where(is_level),
        )
        if not is_level.all():
            data = data[~is_level | data["measured"].notna()]
        panels.append(replace(panel, data=data))
    what = "Each estimator's mean, as a multiple of the true KL."
    chart = drawn.chart("bias", what, panels, note, point=_who_is_biased(drawn))
    return Presentation([chart], [_who_is_biased(results)])


def _who_is_biased(results: Results) -> str:
    rows = results.table[usable_kl(results.table).notna()]
    unbiased, biased = [], []
    could_hide = {}  # for those that are neither, the bias that the draws would not have shown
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
            could_hide[name] = (3 * mine["bias_se"] / mine["true_kl"])[mine["reliable"]].max()
    sentences = []
    if unbiased:
        sentences.append(f"{listed(unbiased)} {'is' if len(unbiased) == 1 else 'are'} unbiased.")
    if biased:
        worst = max(biased, key=lambda row: row["highest"])
        error = worst["bias_se"] / worst["true_kl"] if np.isnan(worst["exact_bias"]) else np.nan
        who = listed([row["estimator"] for row in biased], _MOST_NAMED + 1)
        if len(biased) > 1:
            who += f" are biased; the worst, {worst['estimator']},"
        sentences.append(
            f"{who} reads too {'low' if worst['found'] < 0 else 'high'} by up to "
            f"{_of_the_kl(worst['highest'], error)}, on {worst['phrase']}."
        )
    if could_hide:
        most = float(f"{max(could_hide.values()):.2g}")
        sentences.append(
            f"No bias shows in {listed(list(could_hide))} where the error can be trusted, though "
            f"the draws could hide {_of_the_kl(most, np.nan)}."
        )
    return " ".join(sentences)


def _of_the_kl(size: float, error: float) -> str:
    if size < 1.5:
        return f"{measurement(size, error, is_share=True)} of the KL"
    return f"{measurement(size, error)} times the KL" if size < np.inf else "an infinite amount"


BIAS = Figure(_bias, curves="sweeps")

# mean: the same on a linear scale, for pairs on which k3 is biased too.


def _exact_mean(pair: Pair, estimator: Estimator, row: Row) -> Row:
    return {"exact_mean": row["exact_bias"] + row["true_kl"], "mass_outside": pair.mass_outside}


def _biased_k3(results: Results) -> str:
    rows = results.table[results.table["estimator"] == "k3"]
    worst = highest(rows, (rows["exact_bias"] / usable_kl(rows)).abs())
    if not worst or worst["highest"] <= 1e-6:
        return ""
    sentence = (
        f"On {worst['phrase']}, the KL is {number(worst['true_kl'])} but k3 converges to "
        f"{number(worst['exact_mean'])}"
    )
    if math.isclose(worst["mass_outside"], -worst["exact_bias"], rel_tol=1e-6):
        sentence += ", since it misses the mass of p outside q"
    return f"{sentence}."


MEAN = Figure(
    ColumnFigure(
        "mean",
        "What each estimator converges to, as a multiple of the true KL.",
        "mean",
        relative=True,
        keep=lambda table: usable_kl(table).notna(),
        yscale="linear",
        levels={"no bias": 1},
        finding=_biased_k3,
    ),
    columns=_exact_mean,
    curves="sweeps",
)

# directions: the means beside KL(q‖p) and KL(p‖q).


def _swapped_kl(pair: Pair, estimator: Estimator, row: Row) -> Row:
    return _exact_mean(pair, estimator, row) | {"swapped_kl": pair_of(pair.p, pair.q).kl}


def _directions(results: Results) -> Presentation:
    drawn, findings = results.largest.some_sweeps(), []
    rows = results.table[usable_kl(results.table).notna() & (results.table["swapped_kl"] > 0)]
    if most := highest(rows, np.log(rows["swapped_kl"] / rows["true_kl"]).abs()):
        findings.append(
            f"The two directions differ most on {most['phrase']}, where KL(q‖p) is "
            f"{number(most['true_kl'])} and KL(p‖q) is {number(most['swapped_kl'])}."
        )
    what = "What each estimator converges to, beside the KL in both directions."
    chart = drawn.chart("directions", what, [_beside_both(facet) for facet in drawn.sweeps()])
    return Presentation([chart], [*findings, _biased_k3(results)])


def _beside_both(facet: Facet) -> Panel:
    once = facet.with_curves.drop_duplicates(facet.x)
    own = points("KL(q‖p)", once[facet.x], exact=once["true_kl"])
    swapped = points("KL(p‖q)", once[facet.x], exact=once["swapped_kl"])
    data = pd.concat([facet.measure("mean"), own, swapped])
    return facet.panel("mean, nats", data, yscale="linear")


DIRECTIONS = Figure(_directions, columns=_swapped_kl, curves="sweeps")

# surprisal: the KL outcome by outcome, for each small categorical pair without a sweep.

_OUTCOMES = "table-outcomes"
_MOST_OUTCOMES = 12


def _outcomes(results: Results, pairs: Pairs, estimators: Estimators) -> Iterator[Row]:
    for name, keys in pairs.items():
        pair = None if keys.grid.axes else keys.at({}).pair
        if isinstance(pair, CategoricalPair) and pair.q.probs.size <= _MOST_OUTCOMES:
            sides = zip(pair.q.probs, pair.q.logprobs, pair.p.logprobs, strict=True)
            for index, (chance, logprob, ref_logprob) in enumerate(sides):
                yield {
                    "pair": name,
                    "true_kl": pair.kl,
                    "outcome": index,
                    "surprisal_q": -logprob,
                    "surprisal_p": -ref_logprob,
                    "kl_term": chance * (logprob - ref_logprob) if chance else 0.0,
                }


def _surprisal(results: Results) -> Presentation:
    if (outcomes := results.side(_OUTCOMES)).empty:
        return Presentation()
    outcomes = outcomes[outcomes["pair"].isin(results.table["pair"])]
    panels = [_terms(pair, rows) for pair, rows in outcomes.groupby("pair", sort=False)]
    what = (
        "Each outcome's term of KL(q‖p): how much more surprisal, or −log of its probability, it "
        "has under p than under q, weighted by q."
    )
    note = "Each panel has its own scale." if len(panels) > 1 else ""
    heading = "q × (surprisal under p − surprisal under q)"
    return Presentation([results.chart("surprisal", what, panels, note, heading=heading)])


def _terms(pair: str, rows: pd.DataFrame) -> Panel:
    names = [*(f"outcome {index}" for index in rows["outcome"]), "their sum"]
    values = [*rows["kl_term"], rows["true_kl"].iloc[0]]
    series = [*["an outcome's term"] * len(rows), "KL(q‖p), their sum"]
    data = points(series, names, exact=values, text=[number(one).text for one in values])
    panel = Panel(pair, data, "", "nats", pairs=[pair], kind="bars", levels={"": 0})
    return replace(panel, yscale="linear", has_own_scale=True)


SURPRISAL = Figure(_surprisal, side_tables={_OUTCOMES: _outcomes})

# sequence-gradient: the right per-token gradient, that of k2 as a loss, against the sequence KL's.

_MISSED, _ANGLE = "token_gradient_missed", "token_gradient_angle"


def _token_gradient(pair: Pair) -> Row:
    if not isinstance(pair, MarkovPair):
        return {}
    whole = expected_gradient(pair.q, pair.p, "k1", placement="reward")
    per_token = expected_gradient(pair.q, pair.p, "k2")
    return {
        _MISSED: np.linalg.norm(whole - per_token) / np.linalg.norm(whole),
        _ANGLE: angle_between(per_token, whole),
    }


def _sequence_gradient(results: Results) -> Presentation:
    if _MISSED not in results.table or results.table[_MISSED].isna().all():
        return Presentation()
    results = results.only(results.table[_MISSED].notna()).largest
    drawn = results.some_sweeps(3)
    panels = _exact_lines(drawn, _MISSED, "error ÷ the true norm", "how far off it is")
    panels += _exact_lines(drawn, _ANGLE, "angle, degrees", "how far it is turned")
    chart = drawn.chart(
        "sequence-gradient",
        "The expected gradient of a per-token KL loss, against that of the whole sequence's KL.",
        panels,
        point=_missed(drawn),
        heading="The gradient of a per-token KL loss, against that of the sequence's KL",
        columns=len(panels) // 2 if len(panels) > 2 else 0,
    )
    return Presentation([chart], [_missed(results)])


def _exact_lines(results: Results, column: str, label: str, title: str) -> list[Panel]:
    """Return a panel for each sweep, or one with this title if they can share it."""
    panels = []
    for facet in results.sweeps():
        rows = facet.with_curves.dropna(subset=column)
        data = points("", rows[facet.x], exact=rows[column])
        panels.append(facet.panel(label, data, yscale="linear", is_share=column == _MISSED))
    return [overlaid(panels, title)] if can_overlay(panels) else panels


def _missed(results: Results) -> str:
    worst = highest(results.table, results.table[_MISSED])
    if worst["highest"] < 1e-9:
        return "A per-token loss has the gradient of the whole sequence's KL here."
    return (
        f"A per-token loss misses up to {share(worst['highest'])} of the gradient of the whole "
        f"sequence's KL, on {worst['phrase']}."
    )


SEQUENCE_GRADIENT = Figure(_sequence_gradient, pair_columns=_token_gradient, curves="sweeps")

# aggregates: what averaging within each sequence first does to the KL of a token, on Markov pairs.

_AGGREGATES = "table-aggregates"
_SEQUENCES = 4000
_BY_SEQUENCE = "seq-mean-token-mean"
_TITLES = {"token-mean": "mean over all tokens", _BY_SEQUENCE: "mean by sequence first"}


@np.errstate(all="ignore")
def _aggregated(results: Results, pairs: Pairs, estimators: Estimators) -> Iterator[Row]:
    for keys in pairs.values():
        for place in keys.grid.places():
            yield from _token_means(keys, place, results.seed)
        if len(keys.grid.axes) != 1 or not keys.grid.axes[0].is_ordered:
            continue
        [axis] = keys.grid.axes
        ends = [keys.at({axis.column: end(axis.values)}).pair for end in (min, max)]
        if all(isinstance(pair, MarkovPair) and not is_costly(pair) for pair in ends):
            for value in between(axis.values, axis.is_whole):  # for smooth exact lines
                yield from _token_means(keys, {axis.column: value}, seed=None)


def _token_means(keys: PairConfig, place: Place, seed: int | None) -> Iterator[Row]:
    """Yield what a token's k1 and k3 average to. Without a seed, give only the exact values."""
    pair = keys.at(place).pair
    if not isinstance(pair, MarkovPair):
        return
    tokens = Tokens(pair)
    if not math.isfinite(tokens.kl):
        return
    if seed is not None:
        rng = stream(seed, stream_key(pair.q, pair.p, pair.sampler))
        logprob, ref_logprob, _, mask = tokens.draw(rng, (_SEQUENCES,))
        log_ratio = np.where(mask, ref_logprob - logprob, 0.0)
    for estimator, formula in (("k1", k1_of), ("k3", k3_of)):
        for aggregate, exact in tokens.means(formula(pair.log_ratio)).items():
            row = {"pair": keys.name, **place, "estimator": estimator, "aggregate": aggregate}
            row |= {"token_kl": tokens.kl, "exact_mean": exact}
            if seed is not None:
                clusters = Clusters.of(mask.sum(axis=1), aggregate)
                mean, error = clusters.mean(formula(log_ratio).sum(axis=1))
                row |= {"mean": float(mean), "mean_se": float(error)}
            yield row


def _aggregates(results: Results) -> Presentation:
    if (table := results.side(_AGGREGATES)).empty:
        return Presentation()
    table = table[(table["token_kl"] > 0) & table["pair"].isin(results.table["pair"])]
    if results.is_subset:  # or else show both k1 and k3, which a study need not list
        table = table[table["estimator"].isin(results.table["estimator"])]
    if table.empty:
        return Presentation()
    table = table.assign(true_kl=table["token_kl"])
    drawn, panels = results.only(results.table["pair"].isin(table["pair"])).some_sweeps(3), []
    for facet in drawn.sweeps():
        if facet.grid:
            rows, x, xlabel = (
                facet.within(table),
                facet.grid.axes[0].column,
                facet.grid.axes[0].title,
            )
        else:
            rows, x, xlabel = table[table["pair"].isin(facet.rows["pair"])], "pair", ""
        for aggregate, mine in rows.groupby("aggregate", sort=False):
            data = measured(mine, "mean", mine["estimator"], mine[x], relative=True)
            panel = facet.panel("mean ÷ KL of a token", data, yscale="linear")
            title = ", ".join(filter(None, [facet.title, _TITLES[aggregate]]))
            panels.append(replace(panel, title=title, xlabel=xlabel, levels={"no bias": 1}))
    what = (
        "A token's k1 and k3, averaged over all tokens (token-mean) or within each sequence first "
        f"({_BY_SEQUENCE}), as a multiple of the KL of a token."
    )
    sample = f"Each setting has {_SEQUENCES:,} sequences; seed {results.seed}."
    chart = drawn.chart("aggregates", what, panels, sample=sample, columns=2)
    return Presentation([chart], [_bias_by_sequence(results, table)])


def _bias_by_sequence(results: Results, table: pd.DataFrame) -> str:
    rows = table[table["aggregate"] == _BY_SEQUENCE].dropna(subset="mean")
    worst = highest(rows, (rows["exact_mean"] / rows["token_kl"] - 1).abs())
    if not worst or worst["highest"] < 0.01:
        return ""
    return (
        f"Averaging within each sequence first is biased: {worst['estimator']} reads "
        f"{number(worst['exact_mean'], 2)} where a token's KL is {number(worst['token_kl'])}, on "
        f"{results.grid_of(worst['pair']).phrase(worst)}."
    )


AGGREGATES = Figure(_aggregates, side_tables={_AGGREGATES: _aggregated})
