"""A log-density on the line, in which "no mass here" is told from "could not be computed".

Libraries return −inf for both: many take the log of a density that has underflowed. Believing
that would make a finite KL infinite.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from approxkl._arrays import Floats
from approxkl.distributions.base import Distribution, Outline

_UNDERFLOW = (-800, -700)  # the logs of the last floats before 0, which have few digits
_LARGEST = 1e140  # beyond it, squares of log-ratios would overflow

Interval = tuple[float, float]


@dataclass(frozen=True)
class Density:
    logprob: Callable[[Floats], Floats]
    outline: Outline
    is_discrete: bool
    gaps: tuple[Interval, ...] = ()  # within the supports, where there is truly no mass
    lost: tuple[Interval, ...] = ()  # where it could not be computed
    underflows: bool = False  # whether it is the log of a density that runs out of floats

    @classmethod
    def of(cls, distribution: Distribution) -> "Density":
        assert distribution._space
        logprob, is_discrete = distribution._logprob_anywhere, distribution._space.is_discrete
        return cls(logprob, distribution._outline(), is_discrete)

    @property
    def spread(self) -> float:
        low, high = np.quantile(self.outline.landmarks, [0.05, 0.95])
        return max(float(high - low), float(self.is_discrete), 1e-290)

    @property
    def edges(self) -> list[float]:
        ends = [end for interval in (*self.outline.supports, *self.gaps) for end in interval]
        return [end for end in ends if math.isfinite(end)]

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
            if not (x := scan[(scan > low) & (scan < high)]).size:
                continue
            is_alive = self.logprob(x) > -math.inf
            before = np.flatnonzero(np.diff(is_alive))
            inside, outside = self._bisected(
                x[before + ~is_alive[before]], x[before + is_alive[before]]
            )
            ends, is_real = [low, *outside, high], [True, *self._are_edges(inside, outside), True]
            underflows |= bool(inside.size and _has_underflowed(self.logprob(inside)).any())
            for run in range(int(is_alive[0]), before.size + 1, 2):
                if not (is_real[run] and is_real[run + 1]):
                    lost.append((ends[run], ends[run + 1]))
                elif not self.is_discrete:
                    gaps.append((ends[run], ends[run + 1]))
        return replace(self, gaps=tuple(gaps), lost=tuple(lost), underflows=underflows)

    def _bisected(self, inside: Floats, outside: Floats) -> tuple[Floats, Floats]:
        for _ in range(64 if inside.size else 0):
            step = (outside - inside) / 2
            middle = inside + (np.trunc(step) if self.is_discrete else step)
            is_alive = self.logprob(middle) > -math.inf
            inside, outside = (
                np.where(is_alive, middle, inside),
                np.where(is_alive, outside, middle),
            )
        return inside, np.where(inside == 0, outside * self.is_discrete, outside)

    def _are_edges(self, inside: Floats, outside: Floats) -> Floats:
        """Tell where the mass really ends, given the last points that have a density."""
        if not inside.size:
            return inside
        last, marks = self.logprob(inside), self.outline.landmarks
        # Rounding can wipe out a density just short of a known edge, or far out in a tail.
        from_edge = np.abs(outside[:, None] - np.ravel(self.outline.supports)).min(axis=1)
        is_near = np.abs(outside - np.median(marks)) < 100 * max(np.ptp(marks), self.spread)
        is_sound = ~_has_underflowed(last) & (last > -_LARGEST)
        return np.asarray((is_sound | (outside == 0)) & is_near & (from_edge > 1e-6 * self.spread))


def _has_underflowed(logs: Floats) -> Floats:
    return (logs > _UNDERFLOW[0]) & (logs < _UNDERFLOW[1])


def _within(x: Floats, intervals: tuple[Interval, ...]) -> Floats:
    is_within = np.zeros(np.shape(x), bool)
    for low, high in intervals:
        is_within |= (x >= low) & (x <= high)
    return is_within
