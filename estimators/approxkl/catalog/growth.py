"""An estimator's values where floats cannot hold them.

q may give a draw e⁻¹⁰⁰⁰ where k3 is e¹⁰⁰⁰. Neither fits a float, but their product does. So a
value is kept as sign × exp(log_size + power × log r), and how it grows is read off where it fits.
"""

import math
from dataclasses import dataclass

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.estimator import Draws, Estimator

_FAR = np.array([40.0, 50.0, 60.0, 70.0, 80.0])  # log-ratios whose r still fits float32


@dataclass(frozen=True)
class LogValues:
    sign: Floats
    log_size: Floats
    power: Floats  # 0 wherever the value fits
    is_guess: Floats  # where it was extended along a law that holds only roughly

    def less(self, mean: float) -> "LogValues":
        """Subtract a number, which beside a value that overflowed is nothing."""
        fits = (self.power == 0) & (self.log_size < 700)
        gap = self.sign * np.exp(self.log_size) - mean
        log_size = np.where(fits, np.log(np.abs(gap)), self.log_size)
        return LogValues(
            np.where(fits, np.sign(gap), self.sign), log_size, self.power, self.is_guess
        )

    def log_terms(self, order: int, sampler: Floats, q: Floats, p: Floats) -> Floats:
        """Return log(sampler × |value|^order), from the three log-probs."""
        # The sampler and q cancel first: added to a masked logit, p's would be lost in rounding.
        power = order * self.power
        first, second = sampler - power * q, power * p
        # Where the two cancel, rounding must not make a divergent integral look finite.
        slack = 1e-15 * np.minimum(np.abs(first), np.abs(second))
        weight = np.where(power == 0, sampler, first + second + slack)
        return np.asarray(weight + order * self.log_size)


@np.errstate(all="ignore")
def log_values(estimator: Estimator, draws: Draws) -> LogValues:
    """Evaluate an estimator on one axis of draws."""
    values, d = np.array(estimator.values(draws), float), draws.log_ratio
    is_lost = ~np.isfinite(values) & np.isfinite(d)
    if is_lost.any():  # it may have taken exp of each log-prob apart
        values[is_lost] = estimator.values(Draws.at(d[is_lost]))
    sign, log_size = np.sign(values), np.log(np.abs(values))
    power, is_guess = np.zeros(d.shape), np.zeros(d.shape, bool)
    for side in (1, -1):
        if (far := ~np.isfinite(values) & np.isfinite(d) & (side * d > _FAR[-1])).any():
            seen = estimator.values(Draws.at(side * _FAR))
            level, rate, degree, is_exact = _law(np.log(np.abs(seen)))
            sign[far], power[far], is_guess[far] = np.sign(seen[-1]), side * rate, not is_exact
            log_size[far] = level + degree * np.log(side * d[far])
    return LogValues(sign, log_size, power, is_guess)


def _law(heights: Floats) -> tuple[float, float, float, bool]:
    """Fit log |value| = level + rate × d + degree × log d, and tell whether that is exact."""
    if not np.isfinite(heights).all():
        return math.nan, 0.0, 0.0, False
    basis = np.column_stack([np.ones(_FAR.size), np.log(_FAR), _FAR])
    # Round figures, since their error is multiplied by a d that may be 1e38.
    rate = round(float(np.linalg.lstsq(basis, heights)[0][2]), 2)
    degree = round(float(np.linalg.lstsq(basis[:, :2], heights - rate * _FAR)[0][1]), 2)
    levels = heights - rate * _FAR - degree * np.log(_FAR)
    return float(levels[-1]), rate, degree, bool(np.ptp(levels) < 1e-6)
