"""Two next-token distributions in under a hundred numbers each, with their KL and moments intact.

Each side's 32 likeliest tokens are kept as they are. The others are pooled into 28 bins by their
log-ratio, and a bin stands for so many equally likely tokens. That is still a pair of whole
distributions, so every moment is a sum, and a token can be drawn afresh.

Pooling loses only the spread of the log-ratio within a bin. Far from p, k3's variance rests on a
few rare tokens, which bins of equal width would dilute. So a fine `Histogram` is taken first, on
the model's own device, and its cells are merged where that loses least.
"""

import math
from typing import NamedTuple

import numpy as np

from approxkl._arrays import Array, Floats, is_sentinel

HEAD = 32
LISTED, BINS = 2 * HEAD, 28  # columns for single tokens, and then for pooled ones
CELLS = 1024  # of a histogram
_COARSE = 128  # runs of its cells, at whose ends a bin may end
_REACH = 100.0  # log-ratios beyond it, as of banned tokens, get a run of their own at each end


class Histogram(NamedTuple):
    """Both distributions, with a row for each position."""

    listed: Array  # log q and log p of the likeliest tokens, on the second axis, or −inf
    tokens: Array  # their ids, or −1
    cells: Array  # of the other tokens: Σ q, Σ p, Σ q log q and their number, on the second axis


class Outcomes(NamedTuple):
    """Arrays whose last axis holds the outcomes of one position, as a recording stores them.

    float16 keeps three digits of each number. So it is given the log-ratio itself, which may be
    tiny, and the likelier side's log-mass, which is the one that must be right.
    """

    level: Floats  # log max(q, p), or −inf for a column that is not in use
    log_ratio: Floats
    log_count: Floats  # of the tokens in each bin
    tokens: Floats  # the ids in the first columns, or −1

    @np.errstate(all="ignore")
    def masses(self) -> Floats:
        """Return each outcome's log-mass in float64, under q and then under p."""
        return _unlike_sentinels(self._rounded() - self.log_totals()[..., None])

    def log_totals(self) -> Floats:
        """Return the log of each side's total, which rounding has moved from 1."""
        return np.asarray(np.log(np.exp(self._rounded()).sum(axis=-1)))

    def _rounded(self) -> Floats:
        level, d = self.level.astype(float), self.log_ratio.astype(float)
        return np.array([level - d.clip(min=0), level + d.clip(max=0)])

    def log_counts(self) -> Floats:
        return np.concatenate([np.zeros(self.tokens.shape), self.log_count], axis=-1)


def _unlike_sentinels(logprobs: Floats) -> Floats:
    """At a low temperature, a true log-prob may be rounded to a whole number such as −1,024."""
    looks_so = is_sentinel(logprobs) & (logprobs > -math.inf)
    return np.where(looks_so, np.nextafter(logprobs.clip(-1e9), 0), logprobs)


def histogram_of(logprob: Array, ref_logprob: Array) -> Histogram:
    """Take torch tensors of positions × vocabulary, and return tensors on their device."""
    import torch

    sides, (count, size) = (logprob, ref_logprob), logprob.shape
    tops = torch.cat([side.topk(min(HEAD, size), sorted=False).indices for side in sides], 1)
    tops = tops.sort().values
    is_repeat = tops.diff(prepend=tops[:, :1] - 1) == 0
    listed = torch.stack([side.gather(1, tops).masked_fill(is_repeat, -math.inf) for side in sides])
    order = listed[0].nan_to_num().masked_fill(is_repeat, -math.inf).neg().argsort(stable=True)
    listed = listed.gather(2, order.expand(2, -1, -1)).transpose(0, 1)
    tokens, spare = tops.masked_fill(is_repeat, -1).gather(1, order), (0, LISTED - order.shape[1])

    d = (ref_logprob - logprob).nan_to_num_(0.0)
    is_far = d.abs() > _REACH
    within, run = d.masked_fill(is_far, 0.0), CELLS // _COARSE
    low, high = within.amin(1, keepdim=True), within.amax(1, keepdim=True)
    scale = (CELLS - 2 * run - 1) / (high - low).clamp(min=1e-12)
    cell = d.sub_(low).mul_(scale).add_(run).clamp_(0, CELLS - 1).long().scatter_(1, tops, CELLS)

    # A mass that underflowed would pass for a ban. Apple's GPUs lack float64.
    wide = torch.float32 if logprob.is_mps else torch.float64
    q, p = (side.to(wide, copy=True).mul_(math.log2(math.e)).exp2_() for side in sides)
    weights = q, p, q * logprob.nan_to_num(), q.new_ones(1).expand_as(q)
    cells = [q.new_zeros(count, CELLS + 1).scatter_add_(1, cell, one) for one in weights]
    return Histogram(
        torch.nn.functional.pad(listed, spare, value=-math.inf),
        torch.nn.functional.pad(tokens, spare, value=-1).int(),
        torch.stack(cells, 1)[..., :CELLS],
    )


@np.errstate(all="ignore")
def unrounded(histogram: Histogram) -> tuple[Floats, Floats, Floats]:
    """Return each column's log-mass under q and under p, and the log of each cell's count."""
    mass, _, moment, count = np.moveaxis(histogram.cells, 1, 0)
    q, p = np.concatenate([histogram.listed, np.log(histogram.cells[:, :2])], 2).swapaxes(0, 1)
    # float32 leaves a total that is off by 1e-5, which may be more than the whole tail.
    q, p = (side - np.logaddexp.reduce(side, axis=1, keepdims=True) for side in (q, p))
    # So many equal tokens have the same entropy as those in the cell.
    log_count = np.where(mass > 0, np.log(mass) - moment / mass, np.log(count))
    return _unlike_sentinels(q), _unlike_sentinels(p), log_count.clip(0)


@np.errstate(all="ignore")
def condensed(histogram: Histogram) -> Outcomes:
    """Take a histogram that is on the host."""
    runs = histogram.cells.reshape(len(histogram.cells), 4, _COARSE, -1).sum(axis=-1, dtype=float)
    is_in_bin = _bins_of(runs[:, 0], runs[:, 1])[..., None] == np.arange(BINS)
    q, p, log_count = unrounded(histogram._replace(cells=runs @ is_in_bin))
    level = np.maximum(q, p)
    log_ratio = np.where(level > -math.inf, p - q, 0.0)
    level, log_ratio, log_count = (one.astype(np.float16) for one in (level, log_ratio, log_count))
    return Outcomes(level, log_ratio, log_count, histogram.tokens)


def _bins_of(q: Floats, p: Floats) -> Floats:
    """Number each run's bin, by merging again and again the two neighbours that lose least."""
    masses, rows = np.array([q, p]), np.arange(len(q))[:, None]
    totals = _moments(masses).sum(axis=2, keepdims=True)

    def loss_at(left: Floats) -> Floats:
        one, other = masses[:, rows, left], masses[:, rows, left + 1]
        lost = np.abs(_moments(one) + _moments(other) - _moments(one + other))
        # Tokens that one side bans stay apart from the others, however little mass they have.
        is_apart = ((one > 0) != (other > 0)).any(axis=0) & one.any(axis=0) & other.any(axis=0)
        return np.where(is_apart, math.inf, np.nan_to_num(lost / totals).sum(axis=0))

    starts, is_start = np.tile(np.arange(_COARSE), (len(q), 1)), np.ones(q.shape, bool)
    loss = loss_at(starts[:, :-1])
    while starts.shape[1] > BINS:
        at = loss.argmin(axis=1, keepdims=True)
        masses[:, rows, at] += masses[:, rows, at + 1]
        is_start[rows, starts[rows, at + 1]] = False
        is_kept = np.arange(starts.shape[1]) != at + 1
        masses = masses[:, is_kept].reshape(2, len(q), -1)
        starts, loss = (x.reshape(len(q), -1) for x in (starts[is_kept], loss[is_kept[:, 1:]]))
        beside = (at + np.array([-1, 0])).clip(0, loss.shape[1] - 1)
        loss[rows, beside] = loss_at(beside)
    return np.asarray(is_start.cumsum(axis=1) - 1)


def _moments(masses: Floats) -> Floats:
    """Return each outcome's part of the KL, and of k1's and k3's variance."""
    q, p = masses
    d = np.nan_to_num(np.log(p / q)).clip(-_REACH, _REACH)
    k3 = np.expm1(d) - d
    return np.array([q * k3, q * d**2, q * k3**2])
