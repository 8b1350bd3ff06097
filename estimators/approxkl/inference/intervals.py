"""One estimator's value and interval, with every doubt of them, on one batch or on many."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog import tails
from approxkl.catalog.bracket import t_quantile
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.catalog.fitting import Terms
from approxkl.inference import doubts
from approxkl.inference.doubts import Doubt
from approxkl.inference.evidence import Evidence

_PULL = 2.0  # calibrated on Gaussian pairs


@dataclass(frozen=True)
class Verdict:
    value: Floats
    stderr: Floats
    low: Floats
    high: Floats
    coefficient: Floats  # λ, or its mean over the draws; NaN for other estimators
    doubts: tuple[Doubt, ...]

    @property
    def is_warned(self) -> Floats:
        return self._any(list(self.doubts))

    @property
    def is_reliable(self) -> Floats:
        return ~self._any([one for one in self.doubts if one.is_grave])

    def _any(self, among: list[Doubt]) -> Floats:
        none = np.zeros(np.shape(self.value), bool)
        return np.asarray(reduce(np.logical_or, (one.is_raised for one in among), none))


@np.errstate(all="ignore")
def bracketed(evidence: Evidence, confidence: float = 0.95) -> Verdict:
    """Measure `auto`, which needs only sums."""
    found = evidence.bracket(confidence)
    raised = (
        *doubts.about_the_data(evidence),
        *doubts.about_the_ratio(evidence, relies_on_it=False),
        doubts.tail_of_k1(evidence),
        doubts.low_precision(evidence),
    )
    verdict = Verdict(**vars(found), coefficient=evidence.choice.coefficient, doubts=raised)
    return _infinite(evidence, verdict) if evidence.sums.impossible else verdict


@np.errstate(all="ignore")
def named(
    evidence: Evidence,
    terms: Terms,
    estimator: Estimator,
    values: Floats | None = None,
    confidence: float = 0.95,
) -> Verdict:
    """Give any other estimator its t interval. One that is no blend must bring its `values`."""
    clusters, fit = evidence.clusters, estimator.fit
    if fit:
        share = fit.coefficients(terms, clusters.of_tokens() if fit.is_held_out else None)
    else:
        share = np.full((*terms.k1.shape[:-1], 1), estimator.coefficient)
    coefficient = share.mean(axis=-1)
    if values is None:
        values, uses_ratio = terms.blend(share), coefficient != 0
    else:
        uses_ratio = np.full(coefficient.shape, _follows_ratio(estimator))
    value, stderr = clusters.mean(values)

    # A fit shrinks λ just when a large r turns up, which hides r's tail from the residuals. So
    # the error also counts the pull that the largest r would have had without that shrinking.
    is_fitted = uses_ratio & (coefficient != 1) & (fit is not None)
    if is_fitted.any() and not (fit and fit.is_held_out):
        is_largest = np.zeros(values.shape, bool)
        np.put_along_axis(is_largest, terms.ratio.argmax(axis=-1)[..., None], True, axis=-1)
        pull = _PULL * coefficient * clusters.mean(terms.k3 * is_largest)[0]
        stderr = np.where(is_fitted, np.hypot(stderr, pull), stderr)

    raised = [
        *doubts.about_the_data(evidence),
        *doubts.about_the_ratio(evidence, uses_ratio),
        _heavy_tail(evidence, terms, values, uses_ratio, is_fitted),
    ]
    if estimator.coefficient != 0:  # rounding adds noise to k1, but no bias
        raised.append(doubts.low_precision(evidence, stderr))
    if not estimator.is_blend:
        raised += _bias(evidence, terms, values, stderr, estimator.title)
    reach = t_quantile(confidence, clusters.count) * stderr
    low, high = (np.where(reach < np.inf, value + s * reach, s * np.inf) for s in (-1, 1))
    verdict = Verdict(value, stderr, low, high, coefficient, tuple(raised))
    return _infinite(evidence, verdict) if evidence.sums.impossible else verdict


def _infinite(evidence: Evidence, verdict: Verdict) -> Verdict:
    """One token that p rules out settles the KL, whatever the others say."""
    inf = np.array(np.inf)
    return Verdict(inf, inf, inf, inf, verdict.coefficient, tuple(doubts.about_the_data(evidence)))


def _follows_ratio(estimator: Estimator) -> bool:
    """Tell whether values grow with r, as k3's do, so that r's tail and mean bear on them."""
    if estimator.reads == "tokens":
        return False
    near, far = np.abs(estimator.values(Draws.at(np.array([10.0, 20.0]))))
    return not far <= 100 * near  # e¹⁰ times as large for k3, and 4 times for k2


def _heavy_tail(
    evidence: Evidence, terms: Terms, values: Floats, uses_ratio: Floats, is_fitted: Floats
) -> Doubt:
    tail = tails.Tail.of(values)
    is_heavy = tail.is_heavy | doubts.tail_of_k1(evidence).is_raised
    if uses_ratio.any():
        limit = np.where(is_fitted, tails.NO_SKEWNESS, tails.NO_VARIANCE)
        is_heavy = is_heavy | (uses_ratio & (terms.ratio_shape > limit))

    def say() -> str:
        shape = tail.shape if tail.is_heavy else terms.ratio_shape
        sign = f"the variance rests on about {tail.carriers:,.0f} of {values.size:,} values"
        if tail.carriers == 0:
            sign = "the values are all equal or they overflow, so they show no spread"
        elif shape > tails.NO_SKEWNESS:
            sign = f"the tail is heavy (Pareto k̂ {shape:.2f}), and {sign}"
        return f"the interval can't be trusted: {sign}"

    return Doubt("heavy-tail", is_heavy & ~evidence.is_mere_rounding, say)


def _bias(
    evidence: Evidence, terms: Terms, values: Floats, stderr: Floats, name: str
) -> Iterator[Doubt]:
    """Compare an estimator's values with `auto`'s blend, on the same draws."""
    blend = terms.blend(evidence.choice.coefficient[..., None])
    gap, error = evidence.clusters.mean(np.subtract(values, blend, out=blend))
    yield Doubt(
        "biased",
        (np.abs(gap) > np.maximum(3 * error, stderr / 2)) & ~evidence.is_mere_rounding,
        lambda: f"{name} is biased, here by about {gap:.2g}: its interval is not one for the KL",
    )
