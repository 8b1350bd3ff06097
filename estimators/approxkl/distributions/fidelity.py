"""How well condensed positions stand for the whole vocabulary, while both are at hand.

The KL is checked against the exact one. The spreads are checked against the histogram, whose cells
are so narrow that it loses next to nothing.
"""

from typing import NamedTuple

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.built_in import BUILT_IN
from approxkl.distributions.condensed import LISTED, Histogram, Outcomes, unrounded
from approxkl.distributions.finite import Positions, likeliest_of

# Every built-in for the KL that has a value for each draw.
CHECKED = ("k1", "k2", "k3", "capped", "binary", "two-sided")
CHECKED_HEADS = tuple(name for name in BUILT_IN if name.startswith("top-k/"))
_ROUNDING = 1e-9  # of a KL or a variance, after a float32 network: a difference below it is none


class Errors(NamedTuple):
    """Relative errors: in the KL, and the largest in any estimator's standard deviation."""

    kl: float
    spread: float

    @property
    def are_small(self) -> bool:
        return self.kl <= 0.005 and self.spread <= 0.02


@np.errstate(all="ignore")
def compared(histogram: Histogram, outcomes: Outcomes) -> Floats:
    """Return each estimator's mean and variance by position: before condensing, and then after."""
    (q, p), (*sides, log_count) = outcomes.masses(), unrounded(histogram)
    # Both get the same heads, since rounding may break a tie for the last place either way.
    likeliest = likeliest_of(q[:, :LISTED], p[:, :LISTED])
    whole = _positions(sides[0], sides[1], np.pad(log_count, [(0, 0), (LISTED, 0)]), likeliest)
    kept = _positions(q, p, outcomes.log_counts(), likeliest)
    estimators = [BUILT_IN[name].build() for name in (*CHECKED, *CHECKED_HEADS)]
    return np.array([[side.moments(one)[:2] for one in estimators] for side in (whole, kept)])


def _positions(q: Floats, p: Floats, log_count: Floats, likeliest: dict[str, Floats]) -> Positions:
    return Positions(q, p, q, np.where(q == p, 0.0, p - q), log_count, likeliest)


@np.errstate(all="ignore")
def errors_of(exact_kl: Floats, outcomes: Outcomes, moments: Floats) -> Errors:
    """Take the first two at every position, and what `compared` gave at some."""
    q, p = outcomes.masses()
    kl = np.where(q > -np.inf, np.exp(q) * (q - p), 0.0).sum(axis=-1).mean()
    means, variances = np.moveaxis(moments, 2, 0)
    # A spread is checked both with the position given, and without.
    noise = variances.mean(axis=-1)
    whole, kept = np.hstack([noise, noise + means.var(axis=-1)])
    return Errors(_largest_error(exact_kl.mean(dtype=float), kl), _largest_error(whole, kept, 0.5))


def _largest_error(whole: Floats, kept: Floats, power: float = 1) -> float:
    is_same = np.isclose(whole, kept, rtol=0, atol=_ROUNDING, equal_nan=True)
    return float(np.where(is_same, 0.0, np.abs((kept / whole) ** power - 1)).max())
