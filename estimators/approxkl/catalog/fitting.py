"""Taking the λ of −log r + λ(r − 1) from the draws alone. The last axis holds the draws.

λ = 0 is k1 and λ = 1 is k3. The term r − 1 helps only when its sample mean behaves: its true
mean must be 0, and its tail must be light enough for the sample to have seen it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from approxkl._arrays import Floats
from approxkl.estimators import k3_of

ROUNDING = 1e-9  # the relative difference within which two values are one


@dataclass(frozen=True)
class Terms:
    """k1, k3 and r − 1 for each draw, each times its importance weight if there is one."""

    k1: Floats
    k3: Floats
    ratio: Floats

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, log_ratio: Floats, weight: Floats | None = None) -> "Terms":
        terms = -log_ratio, k3_of(log_ratio), np.expm1(log_ratio)
        if weight is not None:
            for term in terms:
                term *= weight
        return cls(*terms)

    @np.errstate(all="ignore")
    def blend(self, coefficient: Floats) -> Floats:
        """Return the values for a λ that is given for each draw, or as a column for each batch."""
        blend: Floats = coefficient * self.k3
        blend += (1 - coefficient) * self.k1
        np.copyto(blend, self.k1, where=(coefficient == 0) | np.isinf(self.k1))
        return blend


@dataclass(frozen=True)
class Fit:
    # From the terms, and each draw's cluster if draws are not independent, to `blend`'s λ.
    coefficients: Callable[[Terms, Floats | None], Floats]
    is_held_out: bool = False  # whether each draw's λ is independent of that draw


@np.errstate(all="ignore")
def varies(values: Floats) -> Floats:
    """Tell whether any two values of a batch differ by more than rounding."""
    low, high = values.min(axis=-1), values.max(axis=-1)
    return np.asarray(high - low > ROUNDING * np.maximum(high, -low))


@np.errstate(all="ignore")
def fitted_coefficient(terms: Terms) -> Floats:
    """Return the λ that gives these draws their least variance, or 0 where there is none."""
    centred = terms.ratio - terms.ratio.mean(axis=-1, keepdims=True)
    slope = -np.einsum("...i,...i", terms.k1, centred) / np.einsum("...i,...i", centred, centred)
    return np.where(np.isfinite(slope) & varies(terms.ratio), slope, 0.0)


@np.errstate(all="ignore")
def held_out_coefficients(terms: Terms, cluster: Floats | None) -> Floats:
    """Return for each draw the λ that is fitted on the other clusters, or 0 where there is none."""

    def on_others(values: Floats) -> Floats:
        # The sums before and after a place. Subtracting from the total would lose all to a spike.
        sums = values if cluster is None else np.bincount(cluster, values)
        others = np.zeros_like(sums)
        others[..., 1:] = sums[..., :-1].cumsum(axis=-1)
        others[..., :-1] += sums[..., :0:-1].cumsum(axis=-1)[..., ::-1]
        return others

    # The median centres the sums without carrying a spike into them.
    middle = np.median(terms.ratio, axis=-1, keepdims=True)
    first, ratio = terms.k1 - np.median(terms.k1, axis=-1, keepdims=True), terms.ratio - middle
    count, total, squares = (on_others(v) for v in (np.ones_like(ratio), ratio, ratio * ratio))
    spread = squares - total * total / count
    slope = (on_others(first) * total / count - on_others(first * ratio)) / spread
    rounding = 1e-12 * squares + (ROUNDING * middle) ** 2  # of these sums, and of the ratios
    slope = np.where(np.isfinite(slope) & (spread > rounding), slope, 0.0)
    return slope if cluster is None else slope[cluster]


ON_THE_BATCH = Fit(lambda terms, _: fitted_coefficient(terms)[..., None])
HELD_OUT = Fit(held_out_coefficients, is_held_out=True)
