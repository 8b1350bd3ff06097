"""Exact moments for any distributions over single numbers, with a verdict on whether they exist.

Each of a `Line`'s panels has Clenshaw and Curtis's 17 nodes, and is split until the last terms of
its Chebyshev series are negligible. For counts, a panel of up to 17 is summed, and a wider one is
integrated. All is in log space, since a density may underflow where an estimator overflows. How the
integrand falls at each end tells whether the integral diverges, which SciPy's `quad` cannot tell.

An estimator's value may overflow where its chance underflows. Its growth is then read off at
log-ratios from 40 to 80 and extended, so that a function which follows r keeps a finite mean.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial import chebyshev

from approxkl._arrays import Floats
from approxkl.catalog.estimator import Draws, Estimator, LogValues, log_values
from approxkl.distributions.base import Distribution, ExactnessWarning, Summary
from approxkl.distributions.finite import sum_over
from approxkl.distributions.panels import EXTENSION, Density, End, Line, survey

_TOLERANCE = 1e-6  # the relative error that is promised
_AIM = 1e-11  # for one panel's error, as a share of the whole
_ROUNDING = 1e-15  # of a log-ratio, which is a difference of two log-probs
_MOST_PANELS = 8000  # which only an integrand that is noisy from rounding reaches
_MOST_ROUNDS = 30
_OVERFLOW = 900  # a log scale at which no float can hold a panel's value
_LEVEL = -1e-6  # an integrand that falls more slowly than this, for each e-fold, diverges

_NODES = chebyshev.chebpts2(17)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, 16))
_WEIGHTS = chebyshev.chebval(1, chebyshev.chebint(_TO_SERIES, lbnd=-1))
_TO_SLOPES = chebyshev.chebval(_NODES, chebyshev.chebder(_TO_SERIES))


class Terms(NamedTuple):
    """An integrand at some points. A sign of NaN means that only a bound on the size is known."""

    sign: Floats
    log_size: Floats


Integrand: TypeAlias = Callable[[Floats], Terms]  # of the log-densities of the sampler, q and p


@dataclass(frozen=True)
class Quadrature:
    """Means over the sampler's draws. Each is good to the tolerance, or else it is NaN."""

    sampler: Density
    q: Density
    p: Density

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, sampler: Distribution, q: Distribution, p: Distribution) -> "Quadrature":
        return cls(*survey(sampler, q, p))

    @np.errstate(all="ignore")
    def mass(self) -> float:
        """Return the sampler's mass where every side is known. Unless it is 1, nothing holds."""
        if self.sampler.outline.is_complete:
            return float(np.exp(self._listed[0]).sum())
        return self._integral(lambda logs: Terms(np.ones(logs[0].size), logs[0]))

    def masses_of_p(self) -> tuple[float, float]:
        """Return p's whole mass, and its mass where q has none."""
        of_p = Quadrature(self.p, self.q.support_only(), self.p)
        outside = Estimator("no mass", lambda draws: -1.0 * (draws.log_ratio == math.inf))
        return of_p.mass(), 0.0 - of_p.mean(outside)

    def entropy(self) -> float:
        surprisal = Estimator("−log q", lambda draws: -np.asarray(draws.logprobs)[0])
        return self.mean(surprisal) if is_one(self.mass()) else math.nan

    @np.errstate(all="ignore")
    def mean(self, estimator: Estimator) -> float:
        if self.sampler.outline.is_complete:
            return self.summary(estimator).mean
        return self._integral(lambda logs: _power(log_values(estimator, _draws(logs)), logs, 1), 1)

    @np.errstate(all="ignore")
    def summary(self, estimator: Estimator, mean: float = math.nan) -> Summary:
        """Summarise an estimator, whose mean may be known already."""
        if self.sampler.outline.is_complete:
            summary = sum_over(estimator, _draws(self._listed), self._listed[0])
            return summary if math.isnan(mean) else summary._replace(mean=mean)
        if math.isnan(mean):
            mean = self.mean(estimator)

        def square(logs: Floats) -> Terms:
            # Even without the mean, the second moment about 0 tells whether the variance diverges.
            return _power(log_values(estimator, _draws(logs)).less(np.nan_to_num(mean)), logs, 2)

        def negative(logs: Floats) -> Terms:
            is_negative = log_values(estimator, _draws(logs)).sign < 0
            return Terms(is_negative.astype(float), np.where(is_negative, logs[0], -math.inf))

        variance = math.inf if math.isinf(mean) else self._integral(square, 2)
        if math.isnan(mean) and variance < math.inf:
            variance = math.nan
        elif math.sqrt(abs(variance)) < 1e-9 * abs(mean):  # constant, but for rounding
            variance = 0.0
        _warn_unless_converged(estimator, mean, variance)
        return Summary(mean, variance, min(self._integral(negative), 1.0))

    def _integral(self, integrand: Integrand, order: int = 0) -> float:
        """Integrate a moment of this order, which can be no better than the log-ratio's digits."""
        value, error, size = integrate(self._line, integrand)
        rounding = {0: 0.0, 1: _ROUNDING, 2: _ROUNDING * math.sqrt(size) + _ROUNDING**2}[order]
        return value if error <= _TOLERANCE * size + rounding else math.nan

    @cached_property
    def _line(self) -> Line:
        return Line(self.sampler, self.q, self.p)

    @cached_property
    def _listed(self) -> Floats:
        """Return the log-probs of the outcomes that count, for a sampler that lists them all."""
        x = self.sampler.outline.landmarks
        logs = np.array([self.sampler(x), self.q(x), self.p(x)])
        return np.asarray(logs[:, _counts(logs)])


def is_one(mass: float, is_known_normalised: bool = True) -> bool:
    """Where only draws show where the mass is, a shortfall may be a far mode that none reached."""
    return abs(mass - 1) < (_TOLERANCE / 2 if is_known_normalised else 1e-9)


def agree(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=1e-15)


def _counts(logs: Floats) -> Floats:
    """Tell where there is mass and all is known. `Quadrature.mass` tells if that is all of it."""
    return np.asarray((logs[0] > -math.inf) & ~np.isnan(logs).any(axis=0))


def _draws(logs: Floats) -> Draws:
    # Differences within the rounding of the log-probs are ties, not negative draws.
    log_ratio = logs[2] - logs[1]
    is_tie = np.abs(log_ratio) < _ROUNDING * np.minimum(1 + np.abs(logs[1]), 1e5)
    return Draws(np.where(is_tie, 0.0, log_ratio), (logs[1], logs[2]))


def _power(values: LogValues, logs: Floats, order: int) -> Terms:
    """Return the sampler's density times a power of the values."""
    log_size = values.log_terms(order, *logs)
    # A value that could not be computed is taken to be no larger than r, or than 1.
    is_lost = np.isnan(log_size)
    bound = logs[0] + order * np.fmax(logs[2] - logs[1], 0)
    sign = np.where(is_lost | (values.is_guess & (order == 1)), math.nan, values.sign**order)
    return Terms(sign, np.where(is_lost, bound, log_size))


def _warn_unless_converged(estimator: Estimator, mean: float, variance: float) -> None:
    name, value = ("variance", variance) if math.isfinite(mean) else ("mean", mean)
    if math.isnan(value):
        outcome = "did not converge, so it is NaN"
    elif math.isinf(value) and estimator.reads == "log-probs":  # it may be a user's slip
        outcome = "does not converge, or is beyond float64, so it is inf"
    else:
        return
    message = f"for {estimator.title}, the integral for the {name} {outcome}"
    warnings.warn(message, ExactnessWarning, stacklevel=6)


@np.errstate(all="ignore")
def integrate(line: Line, integrand: Integrand) -> tuple[float, float, float]:
    """Return an integral, its error, and the integral of the absolute value."""
    log_scale, *parts = _refined(line, integrand).T
    top = max(log_scale.max(), -1e300)
    if top >= _OVERFLOW:
        value, _, _, unsigned = (part[log_scale >= _OVERFLOW] for part in parts)
        signs = np.where(unsigned > 0, math.nan, np.sign(value))
        return float((signs * math.inf).sum()), 0.0, math.inf
    value, size, error, unsigned = parts * np.exp(log_scale - top)
    remainders = [_remainder(end, integrand, top) for end in line.ends]
    rest, rest_error = np.sum([(0.0, 0.0), *remainders], axis=0)
    if math.isinf(rest):
        return float(rest), 0.0, math.inf

    def unscaled(x: float) -> float:
        return float(np.sign(x) * np.exp(np.log(np.abs(x)) + top))

    # Panels' errors are independent, as rounding's are.
    total_error = np.sqrt(error @ error) + unsigned.sum() + rest_error
    return unscaled(value.sum() + rest), unscaled(total_error), unscaled(size.sum())


def _refined(line: Line, integrand: Integrand) -> Floats:
    """Split panels until the error of each is negligible, and return their `_on_panels`."""
    panels = line.panels
    results = _on_panels(line, panels, integrand)
    for _ in range(_MOST_ROUNDS):
        log_scale, *parts = results.T
        if not -math.inf < log_scale.max() < _OVERFLOW:
            break
        _, size, error, _ = parts * np.exp(log_scale - log_scale.max())
        low, high, _ = panels.T
        is_coarse = (error > _AIM * size.sum()) & (high - low > 256 * np.spacing(np.abs(high)))
        if not is_coarse.any() or len(panels) > _MOST_PANELS:
            break
        finer = _quartered(line, panels[is_coarse])
        panels = np.concatenate([panels[~is_coarse], finer])
        results = np.concatenate([results[~is_coarse], _on_panels(line, finer, integrand)])
    return results


def _quartered(line: Line, panels: Floats) -> Floats:
    low, high, end = panels.T[..., None]
    offsets = (high - low) * np.linspace(0, 1, 5)
    offsets = np.where(line.is_discrete & (end < 0), np.round(offsets), offsets)
    cuts = np.hstack([low + offsets[:, :-1], high])
    return np.column_stack([cuts[:, :-1].ravel(), cuts[:, 1:].ravel(), end.repeat(4)])


def _on_panels(line: Line, panels: Floats, integrand: Integrand) -> Floats:
    """Return a row for each panel: a log scale, and four numbers in that scale.

    They are the integral, that of the absolute value, the error, and the part of unknown sign.
    """
    low, high, end = panels.T[..., None]
    half = (high - low) / 2
    offsets = half * (_NODES + 1)
    is_count = line.is_discrete & (end < 0)
    is_summed = is_count & (high - low <= _NODES.size)
    ranks = np.where(is_summed, np.arange(_NODES.size), np.floor(offsets))
    x = low + np.where(is_count, np.minimum(ranks, high - low - 1) + 0.5, offsets)

    logs, log_dx = np.empty((3, *x.shape)), np.zeros(x.shape) + np.log(half)
    for index in np.unique(end).astype(int):
        rows = end[:, 0] == index
        if index < 0:
            logs[:, rows] = line.logs(x[rows])
        else:
            logs[:, rows], log_step = line.ends[index].extended(x[rows])
            log_dx[rows] += log_step
    sign, log_size = _terms(integrand, logs)
    log_size += log_dx
    peak = log_size.max(axis=1)
    sizes = np.where(log_size == math.inf, 1.0, np.nan_to_num(np.exp(log_size - peak[:, None])))
    values = np.nan_to_num(sign) * sizes

    # A node lands on a float or a count, not quite on its place: move its value there.
    placed = values - ((x - low) - offsets) / half * (values @ _TO_SLOPES)
    error = np.where(is_summed[:, 0], 0.0, np.abs(placed @ _TO_SERIES[-4:].T).max(axis=1))
    weights = np.where(is_summed, (ranks < high - low) / half, _WEIGHTS)
    parts = np.where(is_summed, values, placed), sizes, np.where(np.isnan(sign), sizes, 0.0)
    value, size, unsigned = ((weights * part).sum(axis=1) for part in parts)
    return np.column_stack([peak, value, size, error, unsigned])


def _terms(integrand: Integrand, logs: Floats) -> Terms:
    """Evaluate an integrand at the points that count. It is 0 at the others."""
    counts = _counts(logs)
    sign, log_size = np.zeros(counts.shape), np.full(counts.shape, -math.inf)
    if counts.any():
        sign[counts], log_size[counts] = integrand(logs[:, counts])
    return Terms(sign, log_size)


def _remainder(end: End, integrand: Integrand, top: float) -> tuple[float, float]:
    """Return what lies past an end's last panel, over eᵗᵒᵖ, and its error."""
    if end.slopes is None:
        step, folds = abs(end.step), abs(end.log_distance[2])
        logs, log_step = end.logs, end.log_distance
    else:
        step, folds = EXTENSION / 64, EXTENSION
        logs, log_step = end.extended(folds - step * np.array([2, 1, 0]))
    sign, log_size = _terms(integrand, logs)
    heights = log_size + log_step - top
    if not np.isfinite(heights).all():
        return 0.0, float(np.exp(heights[2])) * 1e3
    inner, outer = np.diff(heights) / np.abs(np.diff(log_step))
    # A factor such as (log r)² lifts the slope by less and less: look past it.
    if end.is_beyond_all and outer + min(0, outer - inner) / step * folds > _LEVEL:
        return sign[2] * math.inf, 0.0
    if outer >= 0:
        return 0.0, math.inf
    rest = float(np.exp(heights[2]) / -outer)
    share = min(1.0, abs(outer - inner) / step / outer**2) if end.is_beyond_all else 1.0
    return (0.0, rest) if np.isnan(sign[2]) else (sign[2] * rest, share * rest)
