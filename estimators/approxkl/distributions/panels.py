"""Where to integrate: the line, cut into the first panels of a quadrature.

An adaptive rule left to itself steps over a narrow or distant peak, and reports success. So the
first panels follow each side's landmarks, and ladders of panels lead to every edge and tail.

Each log-density is surveyed first, to tell "no mass here" from "could not be computed". Libraries
return −inf for both, since many take the log of a density that has underflowed. Believing that
would make a finite KL infinite.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from approxkl._arrays import Floats
from approxkl.distributions.base import Distribution, Interval, Outline

_UNDERFLOW = (-800, -700)  # the logs of the last floats before 0, which have few digits
_LARGEST = 1e140  # log-density; beyond it, squares of log-ratios would overflow
_RUNG = math.sqrt(2)  # from one distance on a ladder to the next
_RUNGS_A_PANEL = 4
_REACH = 1e60  # towards infinity or an edge at 0, in units of the distributions' own size
_NEAREST = 2.0**-27  # to any other edge, relative to it: nearer, x itself is too coarse
_FARTHEST_COUNT = 2.0**26  # beyond it, log-probs of counts lose their digits
# Past its last rung, an end whose log-densities are straight in log distance is followed this far.
EXTENSION = 2.0**26
_EXTENSION_CUTS = [0.0, *2.0 ** np.arange(-2, math.log2(EXTENSION) + 1)]  # in e-folds


@dataclass(frozen=True)
class Density:
    """A log-density on the line, and what a survey found out about it."""

    logprob: Callable[[Floats], Floats]
    outline: Outline
    is_discrete: bool
    gaps: tuple[Interval, ...] = ()  # within the supports, where there is truly no mass
    lost: tuple[Interval, ...] = ()  # where it could not be computed
    underflows: bool = False  # whether it is the log of a density that runs out of floats

    @property
    def spread(self) -> float:
        low, high = np.quantile(self.outline.landmarks, [0.05, 0.95])
        return max(float(high - low), 1.0 if self.is_discrete else 1e-290)

    def is_zero(self, x: Floats) -> Floats:
        return np.asarray(~_within(x, self.outline.supports) | _within(x, self.gaps))

    def __call__(self, x: Floats) -> Floats:
        """Return the log-density: −inf where there is no mass, and NaN where it is unknown."""
        logs, is_asked = np.full(x.shape, -math.inf), ~self.is_zero(x)
        if is_asked.any():
            given = self.logprob(x[is_asked])
            is_known = np.abs(given) < _LARGEST
            if self.is_discrete:  # counts may have gaps anywhere
                is_known |= (given == -math.inf) & ~_within(x[is_asked], self.lost)
            if self.underflows:
                is_known &= ~_has_underflowed(given)
            logs[is_asked] = np.where(is_known, given, math.nan)
        return logs

    def support_only(self) -> "Density":
        """Return 0 wherever there is mass, so that an underflow no longer matters."""
        if not self.is_discrete:
            return replace(self, logprob=np.zeros_like)
        return replace(self, logprob=lambda x: np.where(self(x) == -math.inf, -math.inf, 0.0))

    def surveyed(self, scan: Floats) -> "Density":
        """Find the runs of these sorted points that have no density, and tell why."""
        if self.outline.is_complete:
            return self
        gaps: list[Interval] = []
        lost: list[Interval] = []
        underflows = False
        for low, high in self.outline.supports:
            x = scan[(scan > low) & (scan < high)]
            if not x.size:
                continue
            has_mass = self.logprob(x) > -math.inf
            before = np.flatnonzero(np.diff(has_mass))  # each change between mass and none
            ends, is_edge = [low, high], [True, True]
            if before.size:
                inside, outside = x[before + ~has_mass[before]], x[before + has_mass[before]]
                inside, outside = self._bisected(inside, outside)
                last = self.logprob(inside)
                ends, is_edge = [low, *outside, high], [True, *self._are_edges(outside, last), True]
                underflows |= bool(_has_underflowed(last).any())
            for run in range(int(has_mass[0]), before.size + 1, 2):  # every other run has none
                if not (is_edge[run] and is_edge[run + 1]):
                    lost.append((ends[run], ends[run + 1]))
                elif not self.is_discrete:
                    gaps.append((ends[run], ends[run + 1]))
        return replace(self, gaps=tuple(gaps), lost=tuple(lost), underflows=underflows)

    def _bisected(self, inside: Floats, outside: Floats) -> tuple[Floats, Floats]:
        """Narrow each bracket to the last point with mass and the first without.

        A root finder would give one point, on either side of the jump, and not always a count.
        """
        for _ in range(64):
            step = (outside - inside) / 2
            middle = inside + (np.trunc(step) if self.is_discrete else step)
            has_mass = self.logprob(middle) > -math.inf
            inside = np.where(has_mass, middle, inside)
            outside = np.where(has_mass, outside, middle)
        if not self.is_discrete:  # floats are so dense at 0 that no bracket closes there
            outside = np.where(inside == 0, 0.0, outside)
        return inside, outside

    def _are_edges(self, outside: Floats, last: Floats) -> Floats:
        """Tell where the mass really ends, given the last log-densities before those points."""
        marks = self.outline.landmarks
        # Rounding can wipe out a density just short of a known edge, or far out in a tail.
        from_edge = np.abs(outside[:, None] - np.ravel(self.outline.supports)).min(axis=1)
        is_near = np.abs(outside - np.median(marks)) < 100 * max(np.ptp(marks), self.spread)
        is_sound = ~_has_underflowed(last) & (last > -_LARGEST)
        return np.asarray((is_sound | (outside == 0)) & is_near & (from_edge > 1e-6 * self.spread))


def survey(*distributions: Distribution) -> list[Density]:
    """Look for each one's gaps wherever any has mass, and far beyond. A repeat is surveyed once."""
    assert distributions[0]._space
    is_discrete = distributions[0]._space.is_discrete
    distinct = {id(one): one for one in distributions}
    sides = {
        key: Density(one._logprob_anywhere, one._outline(), is_discrete)
        for key, one in distinct.items()
    }
    marks = _landmarks(list(sides.values()))
    far = (np.ptp(marks) or 1.0) * 2.0 ** np.arange(-20, 200)
    even, between = np.linspace(marks[0], marks[-1], 1024), (marks[1:] + marks[:-1]) / 2
    scan = np.concatenate([[0], marks, even, between, marks[0] - far, marks[-1] + far])
    if is_discrete:
        scan = marks[0] + np.round(scan - marks[0])
        scan = scan[np.abs(scan) <= _farthest_count(marks)]
    sides = {key: side.surveyed(np.unique(scan)) for key, side in sides.items()}
    return [sides[id(one)] for one in distributions]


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
        laws = zip(self.logs[:, 2], self.slopes, strict=True)
        logs = np.array([level + slope * beyond for level, slope in laws])
        return logs, self.log_distance[2] + math.copysign(1, self.step) * beyond


class Line:
    """A sampler's outcomes, as panels and ends.

    A panel is a row: from, to, and the index of the end that it extends, or −1 for x itself.
    """

    def __init__(self, sampler: Density, q: Density, p: Density) -> None:
        self.sampler, self.q, self.p = sides = sampler, q, p
        self.is_discrete = sampler.is_discrete
        self.landmarks = marks = _landmarks(sides)
        self.spread = min(side.spread for side in sides)
        self._size = max(float(np.abs(marks).max()), self.spread)
        edges = _edges(sides)
        if self.is_discrete:  # a count's edges need no care, so only its tails are ends
            lows, highs = zip(*sampler.outline.supports, strict=True)
            pieces = [(min(lows), max(highs))]
            marks = np.append(marks, np.add.outer(edges, [-1, 0]))
        else:
            between = pairwise([-math.inf, *edges, math.inf])
            pieces = [piece for piece in between if not sampler.is_zero(_middle(*piece))]
        panels: list[tuple[float, float, int]] = []
        self.ends: list[End] = []
        for piece in pieces:
            (down, low_end), (up, high_end) = self._ladder(piece, -1), self._ladder(piece, 1)
            cuts = np.concatenate([down, marks, up])
            cuts = np.unique(cuts[(cuts >= down[-1]) & (cuts <= up[-1])])
            if self.is_discrete:  # a panel holds the counts between two midpoints
                cuts = np.append(cuts[0] - 0.5, cuts + 0.5)
            panels += [(*panel, -1) for panel in pairwise(cuts)]
            self.ends += filter(None, (low_end, high_end))
        for index, end in enumerate(self.ends):
            if end.slopes is not None:
                panels += [(*panel, index) for panel in pairwise(_EXTENSION_CUTS)]
        self.panels = np.array(panels)

    def logs(self, x: Floats) -> Floats:
        """Return the log-densities of the sampler, q and p."""
        q, p = self.q(x), self.p(x)
        if self.sampler is self.q:
            return np.array([q, q, p])
        # Far out, log p − log q may be all rounding, where only q's own draws would be too rare.
        is_rounding = np.isfinite(q) & (1e-16 * np.abs(q) > 1e-7 * np.maximum(np.abs(p - q), 1))
        sampler = p if self.sampler is self.p else self.sampler(x)
        return np.array([sampler, np.where(is_rounding, math.nan, q), p])

    def _ladder(self, piece: Interval, outwards: int) -> tuple[Floats, End | None]:
        """Return cuts that lead to one end of a piece, as far as every density is known."""
        end = piece[1] if outwards > 0 else piece[0]
        if math.isinf(end):
            origin, x = self._rungs_to_tail(piece, outwards)
        elif self.is_discrete:
            return np.array([end]), None
        else:
            origin, x = end, self._rungs_to_edge(piece, end, outwards)
        stop, stride, is_beyond_all = self._last_known(x), 8, True
        if stop < x.size - 1:  # some density gives out before the last rung
            finer = origin + np.geomspace(x[stop] - origin, x[stop + 1] - origin, 65)
            if self.is_discrete:
                finer = origin + np.round(finer - origin)
            last = self._last_known(finer)
            # Unless it was about to underflow, rounding failed, and the points before are noisy.
            is_rounding = self.logs(finer[[last]]).min() > -400
            if is_rounding:
                stop, stride = max(stop - 24, 0), 4
            else:
                x[stop], stride = finer[last], 1
            marks = self.landmarks[(self.landmarks > piece[0]) & (self.landmarks < piece[1])]
            is_past = outwards * x[stop] > (outwards * marks).max(initial=-math.inf)
            is_beyond_all = is_past or (is_rounding and math.isfinite(end))
        cuts = np.append(x[:stop:_RUNGS_A_PANEL], x[stop])
        if stop < 2 * stride:
            return cuts, None
        x = x[[stop - 2 * stride, stop - stride, stop]]
        return cuts, End(self.logs(x), np.log(np.abs(x - origin)), is_beyond_all)

    def _rungs_to_tail(self, piece: Interval, outwards: int) -> tuple[float, Floats]:
        """Return the sampler's median, or the piece's nearest point, and rungs that lead away."""
        median = np.quantile(self.sampler.outline.landmarks, 0.5, method="lower")
        origin, first = float(np.clip(median, *piece)), self.spread / 256
        if self.is_discrete:
            distances = np.unique(np.ceil(_distances(first, _farthest_count(self.landmarks))))
        else:
            distances = _distances(first, min(self._size * _REACH, 1e300))
        return origin, origin + outwards * distances

    def _rungs_to_edge(self, piece: Interval, edge: float, outwards: int) -> Floats:
        width = min(piece[1] - piece[0], self._size + abs(edge))
        finest = min(self.spread, width)
        # A library rounds x against the support's other edge too, as in (x − loc) / scale.
        largest = max(abs(end) for end in piece if math.isfinite(end))
        if largest == 0 or (edge == 0 and outwards < 0):
            nearest = max(finest / _REACH, 1e-300)
        else:
            nearest = max(min(_NEAREST * largest, 2.0**-20 * finest), 64 * math.ulp(edge))
        return np.asarray(edge - outwards * _distances(max(width / 2, 256 * nearest), nearest))

    def _last_known(self, x: Floats) -> int:
        """A single bad point in the middle is not the end, so count from the last good one."""
        return int(np.flatnonzero(~np.isnan(self.logs(x)).any(axis=0)).max(initial=0))


def _distances(first: float, last: float) -> Floats:
    rungs = math.ceil(abs(math.log(last) - math.log(first)) / math.log(_RUNG)) + 1
    return np.geomspace(first, last, rungs)


def _landmarks(sides: Sequence[Density]) -> Floats:
    return np.unique(np.concatenate([side.outline.landmarks for side in sides]))


def _edges(sides: Sequence[Density]) -> list[float]:
    """Return where any side's mass starts or stops. Edges that differ only by rounding are one."""
    intervals = [interval for side in sides for interval in (*side.outline.supports, *side.gaps)]
    edges = sorted(end for interval in intervals for end in interval if math.isfinite(end))
    steps = pairwise([-math.inf, *edges])
    return [edge for before, edge in steps if edge - before > 4 * math.ulp(edge)]


def _farthest_count(landmarks: Floats) -> float:
    return min(max(_FARTHEST_COUNT, 16 * float(np.abs(landmarks).max())), 2.0**52)


def _middle(low: float, high: float) -> Floats:
    return np.array(max(low, -1e300) / 2 + min(high, 1e300) / 2)


def _has_underflowed(logs: Floats) -> Floats:
    return (logs > _UNDERFLOW[0]) & (logs < _UNDERFLOW[1])


def _within(x: Floats, intervals: tuple[Interval, ...]) -> Floats:
    is_within = np.zeros(np.shape(x), bool)
    for low, high in intervals:
        is_within |= (x >= low) & (x <= high)
    return is_within
