"""Counted tokens that one field never scored, and filled with a padding value instead."""

from dataclasses import dataclass

import numpy as np

from approxkl._arrays import Floats
from approxkl._core.text import plural
from approxkl.auditing.findings import ENOUGH, Finding
from approxkl.inference.sentinels import is_sentinel

_SHORTEST = 4  # run
_CHANCE = 1e-3  # of so long a run in the whole batch, if the value were real
_SURPRISE = 0.5  # nats, below which the other field is fairly sure of a token too


@dataclass(frozen=True)
class Placeholder:
    role: str
    value: float
    marked: Floats  # booleans

    def finding(self, counted: Floats, outcome: str) -> Finding:
        count = int(self.marked.sum())
        where = (
            "every counted token"
            if count == counted.sum()
            else f"{plural(count, 'counted token')}, in runs, where the other field is not sure"
        )
        return Finding(
            "placeholder",
            f"The {self.role}'s log-prob is exactly {self.value:g} at {where}. That looks like a "
            f"filler for tokens that it never scored, such as a tool's output.{outcome} Mask "
            "them, or score them again.",
        )


def placeholder_in(values: Floats, other: Floats, counted: Floats, role: str) -> Placeholder | None:
    if counted.sum() < 2 * _SHORTEST or np.max(other, where=counted, initial=-np.inf) > 1e-3:
        return None  # a log-density may well be constant
    for is_filler in (values == 0, values == -1, values == 1, is_sentinel(values)):
        if (hits := is_filler & counted).sum() < _SHORTEST:
            continue
        marked = _in_long_runs(hits, counted)
        if marked.any() and _is_unreal(values, other, counted, marked):
            return Placeholder(role, float(values[marked][0]) + 0.0, marked)
    return None


def _in_long_runs(hits: Floats, counted: Floats) -> Floats:
    in_order = hits[counted]
    edges = np.flatnonzero(np.diff(in_order, prepend=False, append=False))
    lengths = edges[1::2] - edges[::2]
    # Short runs show how often the value is real.
    is_short = lengths < _SHORTEST
    rate = lengths[is_short].sum() / max(in_order.size - lengths[~is_short].sum(), 1)
    marked = np.zeros_like(hits)
    marked[hits] = (~is_short & (in_order.size * rate**lengths < _CHANCE)).repeat(lengths)
    return marked


def _is_unreal(values: Floats, other: Floats, counted: Floats, marked: Floats) -> bool:
    """A model is truly sure where its relatives are fairly sure, and is nearly sure more often."""
    there = np.fmin(-other[marked].astype(float), 10)
    if (other[marked] == values[marked]).mean() > 0.9:
        return False  # both fields have it
    elsewhere = np.fmin(-other[counted & ~marked][:ENOUGH].astype(float), 10)
    if values[marked][0] != 0 or not elsewhere.size:
        return bool(np.ptp(there) > 0)
    nearly = (counted & ~marked & (values > -1e-4) & (other < -_SURPRISE)).sum()
    is_surprised = there.mean() > max(elsewhere.mean(), _SURPRISE) / 2
    return bool(is_surprised and nearly < (there > _SURPRISE).sum() / 4)
