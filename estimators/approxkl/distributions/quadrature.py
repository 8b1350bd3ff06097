"""Integrals over a `Line`, in log space, with a verdict on whether they exist.

Each panel has Clenshaw and Curtis's 17 nodes, and is split until the last terms of its Chebyshev
series are negligible. For counts, a panel of up to 17 is summed, and a wider one is integrated.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial import chebyshev

from approxkl._arrays import Floats
from approxkl.distributions.line import EXTENSION, End, Line

_AIM = 1e-11  # for one panel's error, as a share of the whole
_MOST_PANELS = 8000  # which only an integrand that is noisy from rounding reaches
_MOST_ROUNDS = 30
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


class Integral(NamedTuple):
    value: float
    error: float
    size: float  # the integral of the absolute value


@np.errstate(all="ignore")
def integrate(line: Line, integrand: Integrand) -> Integral:
    panels = line.panels
    results = _on_panels(line, panels, integrand)
    for _ in range(_MOST_ROUNDS):
        top = results[:, 0].max()
        if not -math.inf < top < 900:  # nothing at all, or more than a float can hold
            break
        _, size, error, _ = results[:, 1:].T * np.exp(results[:, 0] - top)
        low, high, _ = panels.T
        is_coarse = (error > _AIM * size.sum()) & (high - low > 256 * np.spacing(np.abs(high)))
        if not is_coarse.any() or len(panels) > _MOST_PANELS:
            break
        finer = _quartered(line, panels[is_coarse])
        panels = np.concatenate([panels[~is_coarse], finer])
        results = np.concatenate([results[~is_coarse], _on_panels(line, finer, integrand)])

    top = max(results[:, 0].max(), -1e300)
    if top >= 900:
        huge = results[results[:, 0] >= 900]
        value = float((np.where(huge[:, 4] > 0, math.nan, np.sign(huge[:, 1])) * math.inf).sum())
        return Integral(value, 0.0, math.inf)
    value, size, error, doubt = results[:, 1:].T * np.exp(results[:, 0] - top)
    rests = np.array([(0.0, 0.0), *(_rest(end, integrand, top) for end in line.ends)]).sum(axis=0)
    if math.isinf(rests[0]):
        return Integral(float(rests[0]), 0.0, math.inf)
    # Panels' errors are independent, as rounding's are.
    sums = value.sum() + rests[0], np.sqrt(error @ error) + doubt.sum() + rests[1], size.sum()
    return Integral(*(float(np.sign(x) * np.exp(np.log(np.abs(x)) + top)) for x in sums))


def _quartered(line: Line, panels: Floats) -> Floats:
    low, high, end = panels.T[..., None]
    offsets = (high - low) * np.linspace(0, 1, 5)
    offsets = np.where(line.sides[0].is_discrete & (end < 0), np.round(offsets), offsets)
    cuts = np.hstack([low + offsets[:, :-1], high])
    return np.column_stack([cuts[:, :-1].ravel(), cuts[:, 1:].ravel(), end.repeat(4)])


def _on_panels(line: Line, panels: Floats, integrand: Integrand) -> Floats:
    """Return for each panel a log scale; and in that scale its value, size, error and doubt."""
    low, high, end = panels.T[..., None]
    half = (high - low) / 2
    offsets = half * (_NODES + 1)
    is_count = line.sides[0].is_discrete & (end < 0)
    is_summed = is_count & (high - low <= _NODES.size)
    ranks = np.where(is_summed, np.arange(_NODES.size), np.floor(offsets))
    x = low + np.where(is_count, np.minimum(ranks, high - low - 1) + 0.5, offsets)

    logs, log_scale = np.empty((3, *x.shape)), np.zeros(x.shape) + np.log(half)
    for index in np.unique(end).astype(int):
        rows = end[:, 0] == index
        if index < 0:
            logs[:, rows] = line.logs(x[rows])
        else:
            logs[:, rows], log_step = line.ends[index].extended(x[rows])
            log_scale[rows] += log_step
    sign, log_size = (part.reshape(x.shape) for part in _terms(integrand, logs.reshape(3, -1)))
    peak = (log_size := log_size + log_scale).max(axis=1)
    sizes = np.where(log_size == math.inf, 1.0, np.nan_to_num(np.exp(log_size - peak[:, None])))
    values, doubts = np.nan_to_num(sign) * sizes, np.isnan(sign) * sizes

    # A node lands on a float or a count, not quite on its place: move its value there.
    placed = values - ((x - low) - offsets) / half * (values @ _TO_SLOPES)
    error = np.abs(placed @ _TO_SERIES[-4:].T).max(axis=1) * ~is_summed[:, 0]
    weights = np.where(is_summed, (ranks < high - low) / half, _WEIGHTS)
    parts = np.where(is_summed, values, placed), sizes, doubts
    value, size, doubt = ((weights * part).sum(axis=1) for part in parts)
    return np.column_stack([peak, value, size, error, doubt])


def _terms(integrand: Integrand, logs: Floats) -> Terms:
    """Evaluate where there is mass and all is known. The caller checks that this is all of it."""
    counts = (logs[0] > -math.inf) & ~np.isnan(logs).any(axis=0)
    sign, log_size = np.zeros(counts.size), np.full(counts.size, -math.inf)
    if counts.any():
        sign[counts], log_size[counts] = integrand(logs[:, counts])
    return Terms(sign, log_size)


def _rest(end: End, integrand: Integrand, top: float) -> tuple[float, float]:
    """Return what lies past an end's last panel, over eᵗᵒᵖ, and its error."""
    logs, log_step, folds = end.logs, end.log_distance, abs(end.log_distance[2])
    step = abs(end.step)
    if end.slopes is not None:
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
