"""The line, cut into panels for a quadrature over a sampler's outcomes.

An adaptive rule left to itself steps over a narrow or distant peak, and reports success. So the
first panels follow each side's landmarks, and ladders of panels lead to every edge and tail.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from approxkl._arrays import Floats
from approxkl.distributions.density import Density, Interval

_RUNG = math.sqrt(2)  # from one distance on a ladder to the next
_RUNGS_A_PANEL = 4
_REACH = 1e60  # towards infinity or an edge at 0, in units of the distributions' own size
_NEAREST = 2.0**-27  # to any other edge, relative to it: nearer, x itself is too coarse
_FARTHEST_COUNT = 2.0**26  # beyond it, log-probs of counts lose their digits
# Past its last rung, an end whose log-densities are straight in log distance is followed this far.
EXTENSION = 2.0**26


@dataclass(frozen=True)
class End:
    """An edge or a tail, seen at its three outermost rungs. The last axis goes outwards."""

    logs: Floats  # of the sampler, q and p
    log_distance: Floats  # from the edge, or from the middle of the distributions
    is_beyond_all: bool  # whether no side has a bulk further out

    @property
    def step(self) -> float:
        return float(self.log_distance[2] - self.log_distance[1])

    @property
    def slopes(self) -> Floats | None:
        """Return how the log-densities change for each e-fold outwards, if they are power laws."""
        inner, outer = np.nan_to_num(np.diff(self.logs) / np.abs(np.diff(self.log_distance))).T
        if not self.is_beyond_all or (np.abs(outer - inner) > 1e-4 * (1 + np.abs(outer))).any():
            return None
        # Richardson's step removes the first correction to a power law.
        return np.asarray(outer + (outer - inner) / math.expm1(abs(self.step)))

    def extended(self, beyond: Floats) -> tuple[Floats, Floats]:
        """Return the log-densities, and log |dx|, this many e-folds past the last rung."""
        assert self.slopes is not None
        logs = np.array(
            [at + s * beyond for at, s in zip(self.logs[:, 2], self.slopes, strict=True)]
        )
        return logs, self.log_distance[2] + math.copysign(1, self.step) * beyond


@dataclass(frozen=True)
class Line:
    sides: Sequence[Density]  # the sampler, q and p
    panels: Floats  # a row for each: from, to, and the end that it extends, or −1 for x itself
    ends: Sequence[End]

    @classmethod
    def of(cls, sides: Sequence[Density]) -> "Line":
        sampler, marks = sides[0], _landmarks(sides)
        cuts = _merged([edge for side in sides for edge in side.edges])
        panels: list[tuple[float, float, int]] = []
        ends: list[End] = []
        if sampler.is_discrete:  # a count's edges need no care, so only its tails are ends
            pieces = [
                (
                    min(s[0] for s in sampler.outline.supports),
                    max(s[1] for s in sampler.outline.supports),
                )
            ]
            marks = np.append(marks, np.add.outer(cuts, [-1, 0]))
        else:
            pieces = [
                piece
                for piece in pairwise([-math.inf, *cuts, math.inf])
                if not sampler.is_zero(_point_in(*piece))
            ]
        for piece in pieces:
            (down, low), (up, high) = (_ladder(sides, piece, side) for side in (0, 1))
            points = np.concatenate([down, marks, up])
            points = np.unique(points[(points >= down[-1]) & (points <= up[-1])])
            if sampler.is_discrete:  # a panel holds the counts between two midpoints
                points = np.append(points[0] - 0.5, points + 0.5)
            panels += [(*panel, -1) for panel in pairwise(points)]
            ends += filter(None, (low, high))
        folds = [0.0, *2.0 ** np.arange(-2, math.log2(EXTENSION) + 1)]
        for index, end in enumerate(ends):
            panels += [(*panel, index) for panel in pairwise(folds) if end.slopes is not None]
        return cls(sides, np.array(panels), ends)

    def logs(self, x: Floats) -> Floats:
        return _logs(self.sides, x)


def surveyed(sides: Sequence[Density]) -> list[Density]:
    """Look for each side's gaps wherever any side has mass, and far beyond."""
    marks = _landmarks(sides)
    far = (np.ptp(marks) or 1.0) * 2.0 ** np.arange(-20, 200)
    even = np.linspace(marks[0], marks[-1], 1024)
    scan = np.concatenate(
        [[0], marks, even, (marks[1:] + marks[:-1]) / 2, marks[0] - far, marks[-1] + far]
    )
    if sides[0].is_discrete:
        scan = marks[0] + np.round(scan - marks[0])
        scan = scan[np.abs(scan) <= _count_reach(marks)]
    return [side.surveyed(np.unique(scan)) for side in sides]


def _landmarks(sides: Sequence[Density]) -> Floats:
    return np.unique(np.concatenate([side.outline.landmarks for side in sides]))


def _logs(sides: Sequence[Density], x: Floats) -> Floats:
    once = {id(side): side for side in sides}
    logs = {key: side(x) for key, side in once.items()}
    sampler, q, p = (logs[id(side)] for side in sides)
    if sides[0] is not sides[1]:
        # Far out, log p − log q may be all rounding, where only q's own draws would be too rare.
        rounding = 1e-16 * np.abs(q)
        q = np.where(np.isfinite(q) & (rounding > 1e-7 * np.maximum(np.abs(p - q), 1)), math.nan, q)
    return np.array([sampler, q, p])


def _count_reach(marks: Floats) -> float:
    return min(max(_FARTHEST_COUNT, 16 * float(np.abs(marks).max())), 2.0**52)


def _merged(edges: list[float]) -> list[float]:
    """Take edges that differ only by rounding as one."""
    steps = pairwise([-math.inf, *sorted(edges)])
    return [edge for before, edge in steps if edge - before > 4 * math.ulp(edge)]


def _point_in(low: float, high: float) -> Floats:
    far = 1e300
    return np.array(max(low, -far) / 2 + min(high, far) / 2)


def _rungs(sides: Sequence[Density], piece: Interval, which: int) -> tuple[float, Floats]:
    """Return an origin, and points at distances from it that lead to one end of a piece."""
    end, outwards, marks = piece[which], 2 * which - 1, _landmarks(sides)
    sampler, spread = sides[0], min(side.spread for side in sides)
    size = max(float(np.abs(marks).max()), spread)
    if math.isfinite(end):
        width = min(piece[1] - piece[0], size + abs(end))
        # A library rounds x against the support's other edge too, as in (x − loc) / scale.
        coarse = max(abs(edge) for edge in piece if math.isfinite(edge)) if end or which else 0
        nearest = min(_NEAREST * coarse, 2.0**-20 * min(spread, width))
        nearest = (
            max(nearest, 64 * math.ulp(end)) if coarse else max(min(spread, width) / _REACH, 1e-300)
        )
        origin, first, last = end, max(width / 2, 256 * nearest), nearest
    else:
        origin = float(np.clip(np.quantile(sampler.outline.landmarks, 0.5, method="lower"), *piece))
        first, last = (
            spread / 256,
            _count_reach(marks) if sampler.is_discrete else min(size * _REACH, 1e300),
        )
    rungs = math.ceil(abs(math.log(last) - math.log(first)) / math.log(_RUNG)) + 1
    distance = np.geomspace(first, last, rungs)
    if sampler.is_discrete:
        distance = np.unique(np.ceil(distance))
    return origin, origin + (-outwards if math.isfinite(end) else outwards) * distance


def _ladder(sides: Sequence[Density], piece: Interval, which: int) -> tuple[Floats, End | None]:
    """Return cuts that lead to one end of a piece, as far as every density is known."""
    end, outwards, marks = piece[which], 2 * which - 1, _landmarks(sides)
    if math.isfinite(end) and sides[0].is_discrete:
        return np.array([end]), None
    marks = marks[(marks > piece[0]) & (marks < piece[1])]
    origin, x = _rungs(sides, piece, which)
    stop, stride, is_beyond_all = _last_known(sides, x), 8, True
    if stop < x.size - 1:
        finer = origin + np.geomspace(x[stop] - origin, x[stop + 1] - origin, 65)
        finer = origin + np.round(finer - origin) if sides[0].is_discrete else finer
        last = _last_known(sides, finer)
        # Unless a density was about to underflow, rounding failed, and the points before are noisy.
        if is_rounding := _logs(sides, finer[[last]]).min() > -400:
            stop, stride = max(stop - 24, 0), 4
        else:
            x[stop], stride = finer[last], 1
        is_past = outwards * x[stop] > (outwards * marks).max(initial=-math.inf)
        is_beyond_all = is_past or (is_rounding and math.isfinite(end))
    cuts, outermost = (
        np.append(x[:stop:_RUNGS_A_PANEL], x[stop]),
        stop - stride * np.arange(3)[::-1],
    )
    if outermost[0] < 0:
        return cuts, None
    x = x[outermost]
    return cuts, End(_logs(sides, x), np.log(np.abs(x - origin)), is_beyond_all)


def _last_known(sides: Sequence[Density], x: Floats) -> int:
    """A single bad point in the middle is not the end, so count from the last good one."""
    return int(np.flatnonzero(~np.isnan(_logs(sides, x)).any(axis=0)).max(initial=0))
