"""How heavy a sample's tail is, and so whether its standard error means anything.

A Pareto tail of shape k has moments only up to order 1/k. The last axis holds the draws.
"""

import math

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.fitting import ROUNDING, varies

NO_VARIANCE = 1 / 2  # a Pareto tail of this shape or more has no variance
NO_SKEWNESS = 1 / 3  # nor, from here, the third moment that makes a mean near normal


@np.errstate(all="ignore")
def pareto_k(values: Floats, *, overwrite_input: bool = False) -> Floats:
    """Estimate the shape k of the right tail.

    This is the diagnostic of Vehtari et al. (JMLR 2024), by Zhang and Stephens's (2009) fit.
    It is NaN where the tail is too short, or too tied, to fit.
    """
    size = values.shape[-1]
    length = int(3 * math.sqrt(size)) if size > 225 else size // 5
    if length < 5:
        return np.full(values.shape[:-1], math.nan)
    if not overwrite_input:
        values = values.copy()
    values.partition(-length - 1, axis=-1)
    tail = np.sort(values[..., -length - 1 :], axis=-1)
    steps = np.diff(tail, axis=-1)
    is_tied = steps <= ROUNDING * np.abs(tail[..., -1:])  # or apart only by rounding
    excess = np.where(is_tied, 0, steps).cumsum(axis=-1)
    points = 30 + int(math.sqrt(length))
    spread = 1 - np.sqrt(points / (np.arange(points) + 0.5))
    quartile = excess[..., int(length / 4 + 0.5) - 1, None]
    rate = 1 / excess[..., -1:] + spread / (3 * quartile)
    shapes = np.log1p(-rate[..., None] * excess[..., None, :]).mean(axis=-1)
    likelihood = length * (np.log(-rate / shapes) - shapes - 1)
    weight = np.exp(likelihood - likelihood.max(axis=-1, keepdims=True))
    best = (weight * rate).sum(axis=-1, keepdims=True) / weight.sum(axis=-1, keepdims=True)
    shape = np.log1p(-best * excess).mean(axis=-1)
    distinct = np.count_nonzero(~is_tied, axis=-1)
    return np.where(distinct >= 5, (length * shape + 5) / (length + 10), math.nan)


@np.errstate(all="ignore")
def hill_bound(values: Floats, length: int, floor: float) -> Floats:
    """Return a shape that the right tail clearly has, from at most `length` positive values.

    Under a Pareto tail of shape k, j times Hill's (1975) estimate from the j largest values is k
    times a Gamma(j) variable. This is the highest of the 95% lower bounds, so it also sees a tail
    that only a few values reach. Adding `floor` keeps ratios of tiny values from counting.
    """
    from scipy import special

    length = min(length, values.shape[-1] - 1)
    if length < 1:
        return np.zeros(values.shape[:-1])
    top = -np.sort(np.partition(-values, length, axis=-1)[..., : length + 1], axis=-1)
    ranks = np.arange(1, length + 1)
    spacings = -np.diff(np.log(top + floor), axis=-1)
    bounds = (ranks * spacings).cumsum(axis=-1) / special.gammainccinv(ranks, 0.05)
    # A largest value that came twice is an outcome, and no tail.
    is_tail = (top[..., 1:] > 0) & (spacings[..., :1] > ROUNDING)
    return np.asarray(np.max(bounds, axis=-1, where=is_tail, initial=0))


@np.errstate(all="ignore")
def variance_ess(values: Floats) -> Floats:
    """Return the effective sample size of the variance, or 0 if no two values differ."""
    square = values - values.mean(axis=-1, keepdims=True)
    square *= square
    square /= square.max(axis=-1, keepdims=True)
    effective = square.sum(axis=-1) ** 2 / np.einsum("...i,...i", square, square)
    return np.where(varies(values) & np.isfinite(effective), effective, 0.0)
