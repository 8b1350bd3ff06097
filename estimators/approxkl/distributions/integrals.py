"""Exact moments for any three distributions over single numbers, by a sum or a quadrature."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.catalog.growth import LogValues, log_values
from approxkl.distributions.base import Distribution, ExactnessWarning, Summary
from approxkl.distributions.categorical import sum_over
from approxkl.distributions.density import Density
from approxkl.distributions.line import Line, surveyed
from approxkl.distributions.quadrature import Integrand, Terms, integrate

TOLERANCE = 1e-6
_ROUNDING = 1e-15  # of a log-ratio, which is a difference of two log-probs
_OUTSIDE = Estimator("no mass", lambda draws: -1.0 * (draws.log_ratio == math.inf))


@dataclass(frozen=True)
class Integrals:
    sampler: Density
    q: Density
    p: Density

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, sampler: Distribution, q: Distribution, p: Distribution) -> "Integrals":
        once = {id(side): side for side in (sampler, q, p)}
        found = dict(zip(once, surveyed([Density.of(s) for s in once.values()]), strict=True))
        return cls(found[id(sampler)], found[id(q)], found[id(p)])

    @np.errstate(all="ignore")
    def mass(self) -> float:
        """Return the sampler's mass where every side is known. Unless it is 1, nothing holds."""
        if self.sampler.outline.is_complete:
            return float(np.exp(self._listed[0]) @ ~np.isnan(self._listed).any(axis=0))
        return _accepted(self._line, lambda logs: Terms(np.ones(logs[0].size), logs[0]))

    @np.errstate(all="ignore")
    def masses_of_p(self) -> tuple[float, float]:
        """Return p's whole mass, and its mass where q has none."""
        of_p = Integrals(self.p, self.q.support_only(), self.p)
        return of_p.mass(), 0.0 - of_p.mean(_OUTSIDE)

    def entropy(self) -> float:
        surprisal = Estimator("−log q", lambda draws: -np.asarray(draws.logprobs)[0])
        return self.mean(surprisal) if is_whole(self.mass()) else math.nan

    @np.errstate(all="ignore")
    def mean(self, estimator: Estimator) -> float:
        if self.sampler.outline.is_complete:
            return self._summed(estimator).mean
        return _accepted(self._line, lambda logs: _power(_values(estimator, logs), logs, 1), 1)

    @np.errstate(all="ignore")
    def summary(self, estimator: Estimator, mean: float = math.nan) -> Summary:
        """Summarise an estimator, whose mean may be known already."""
        if self.sampler.outline.is_complete:
            summary = self._summed(estimator)
            return summary if math.isnan(mean) else summary._replace(mean=mean)
        mean = self.mean(estimator) if math.isnan(mean) else mean

        def square(logs: Floats) -> Terms:
            # Even without the mean, the second moment about 0 tells whether the variance diverges.
            return _power(_values(estimator, logs).less(np.nan_to_num(mean)), logs, 2)

        def negative(logs: Floats) -> Terms:
            is_negative = _values(estimator, logs).sign < 0
            return Terms(1.0 * is_negative, np.where(is_negative, logs[0], -math.inf))

        variance = math.inf if math.isinf(mean) else _accepted(self._line, square, 2)
        if variance < math.inf:
            variance = 0.0 if math.sqrt(abs(variance)) < 1e-9 * abs(mean) else variance + 0 * mean
        _report(estimator, {"mean": mean, "variance": variance})
        return Summary(mean, variance, min(_accepted(self._line, negative), 1.0))

    @cached_property
    def _line(self) -> Line:
        return Line.of((self.sampler, self.q, self.p))

    @cached_property
    def _listed(self) -> Floats:
        sides = self.sampler, self.q, self.p
        logs = np.array([side(self.sampler.outline.landmarks) for side in sides])
        return np.asarray(logs[:, logs[0] > -math.inf])

    def _summed(self, estimator: Estimator) -> Summary:
        logs = self._listed[:, ~np.isnan(self._listed).any(axis=0)]
        return sum_over(estimator, _draws(logs), logs[0])


def is_whole(mass: float, is_known_normalised: bool = True) -> bool:
    """Where only draws show where the mass is, a shortfall may be a far mode that none reached."""
    return abs(mass - 1) < (TOLERANCE / 2 if is_known_normalised else 1e-9)


def agree(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=TOLERANCE, abs_tol=1e-15)


def _draws(logs: Floats) -> Draws:
    # Differences within the rounding of the log-probs are ties, not negative draws.
    log_ratio = logs[2] - logs[1]
    is_tie = np.abs(log_ratio) < _ROUNDING * np.minimum(1 + np.abs(logs[1]), 1e5)
    return Draws(np.where(is_tie, 0.0, log_ratio), (logs[1], logs[2]))


def _values(estimator: Estimator, logs: Floats) -> LogValues:
    return log_values(estimator, _draws(logs))


def _power(values: LogValues, logs: Floats, order: int) -> Terms:
    log_size = values.log_terms(order, *logs)
    # A value that could not be computed is taken to be no larger than r, or than 1.
    is_lost = np.isnan(log_size)
    bound = logs[0] + order * np.fmax(logs[2] - logs[1], 0)
    sign = np.where(is_lost | (values.is_guess & (order == 1)), math.nan, values.sign**order)
    return Terms(sign, np.where(is_lost, bound, log_size))


def _accepted(line: Line, integrand: Integrand, order: int = 0) -> float:
    """Return an integral, or NaN unless it is good to the tolerance or to the inputs' rounding."""
    value, error, size = integrate(line, integrand)
    rounding = (0.0, _ROUNDING, _ROUNDING * math.sqrt(size) + _ROUNDING**2)[order]
    return value if error <= TOLERANCE * size + rounding else math.nan


def _report(estimator: Estimator, moments: dict[str, float]) -> None:
    for name, value in moments.items():
        if math.isnan(value):
            message = "did not converge, so it is NaN"
        elif math.isinf(value) and estimator.reads == "log-probs":  # it may be a user's slip
            message = "does not converge, or is beyond float64, so it is inf"
        else:
            continue
        warnings.warn(
            f"for {estimator.title}, the integral for the {name} {message}",
            ExactnessWarning,
            stacklevel=6,
        )
        return
