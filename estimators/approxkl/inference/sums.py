"""A few numbers for each sequence, from which `auto`'s interval and its diagnostics follow.

`estimate`, `Meter` and the simulations all come through here, which is why they agree. Each piece
of a batch gives `Subtotals`, in its arrays' own library: only NumPy's values are looked at, so that
no device has to wait. Those of all the pieces, joined on the host and clustered, are the `Sums`.
"""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from approxkl._arrays import (
    HIGHEST_SENTINEL,
    Array,
    Floats,
    cast,
    is_sentinel,
    namespace,
    quiet,
    to_numpy,
)
from approxkl._core.threads import in_slices
from approxkl.catalog.auto import BOUND, LARGEST_LOG_RATIO, Covariance, choose_coefficient
from approxkl.estimators import k3_of
from approxkl.inference import inputs, tails
from approxkl.inference.clusters import MISSING, Clusters, Labels, in_runs, numbered
from approxkl.inference.inputs import Batch

# Below this token mean of k3, log r is about 4e-5, as rounding leaves it after a float32 network.
FLOAT32_NOISE = 1e-9

_BLOCK = 1 << 17  # tokens: few enough for the cache, and enough that threads seldom wait for Python
_CAP = 50.0  # on an excess: low enough for a t test to have power, and above most honest values
# Calibrated on Student's t against a normal: the values that make k1's tail, as a multiple of the
# root of the tokens; and the nats below which a value is no outlier.
_TAIL_LENGTH, _TAIL_FLOOR = 1.5, 0.1


class Rows(NamedTuple):
    """For each sequence, on the last axis. The estimators are times their weights, if any."""

    tokens: Array
    k1: Array
    k3: Array
    bounded_k3: Array
    largest_k1: Array  # of one token, or 0 if none is positive
    largest_log_weight: Array


class Excess(NamedTuple):
    """Sums over all tokens of a ratio minus 1, whose mean is 0 if all is well."""

    total: Array
    squares: Array
    capped_total: Array
    capped_squares: Array


class Subtotals(NamedTuple):
    """What is kept of a piece of a batch. Every field after the second adds up over the pieces."""

    rows: Rows
    is_weighted: bool
    products: Array  # the sums of k1², k1·k3 and k3²
    ratio: Array  # the fields of an `Excess` of r
    weight: Array  # and of q/sampler
    # Only real log-probs have the last two. These are the counted tokens that p rules out, that
    # were left out as NaN or ±inf, and that hold a sentinel.
    strays: Array = (0, 0, 0)
    grids: Array = (0,) * 8  # the `grid_tally` of the policy, and then that of the reference


class Sums:
    """One batch of real log-probs, or simulated batches along the first axis, on the host."""

    def __init__(self, totals: Subtotals, clusters: Clusters, empty_rows: Sequence[int] = ()):
        self.totals, self.rows = totals, totals.rows
        self.clusters, self.empty_rows = clusters, empty_rows
        self.tokens = tokens = np.asarray(self.rows.tokens.sum(axis=-1))
        self.ratio, self.weight = Excess(*totals.ratio), Excess(*totals.weight)
        self.is_weighted = totals.is_weighted
        self.impossible, self.unusable, self.sentinels = map(int, totals.strays)

        # As the caller aggregates them, with errors by cluster.
        self.k1, self.k3 = clusters.aggregate(self.rows.k1), clusters.aggregate(self.rows.k3)

        # By token, which is how `auto` chooses its λ.
        with np.errstate(all="ignore"):
            self.token_k1 = k1 = self.rows.k1.sum(axis=-1) / tokens
            self.token_k3 = k3 = self.rows.k3.sum(axis=-1) / tokens
            pairs = zip(totals.products, (k1 * k1, k1 * k3, k3 * k3), strict=True)
            cov = Covariance(*((total / tokens - square) / (tokens - 1) for total, square in pairs))
            self.coefficient, self.has_shrunk = choose_coefficient(k1 - k3, cov, tokens)

        # k1's upper tail, whose Pareto shape is at least this.
        length = int(_TAIL_LENGTH * math.sqrt(tokens.mean()))
        self.k1_shape = tails.hill_bound(self.rows.largest_k1, length, _TAIL_FLOOR)
        self.largest_k1 = self.rows.largest_k1.max(axis=-1)

        # The sides that went through a 16-bit type, and what that adds to k3, about (log r)²/2.
        tallies = {"policy": totals.grids[:4], "reference": totals.grids[4:]}
        found = {side: inputs.rounding_of(tally, tokens) for side, tally in tallies.items()}
        self.roundings = {side: rounding for side, rounding in found.items() if rounding}
        self.rounding_bias = sum(rounding.variance for rounding in self.roundings.values()) / 2
        # Rounding may explain the whole KL, as on a run's first step. What it adds to one batch
        # scatters about its expected value, hence the 2.
        self.is_mere_rounding = np.asarray(k3 <= max(FLOAT32_NOISE, 2 * self.rounding_bias))

    @classmethod
    def of(
        cls,
        batch: Batch,
        groups: Array = None,
        aggregate: str = "token-mean",
        length: float | None = None,
        exact_kl: Floats | None = None,
    ) -> "Sums":
        """Sum a whole batch, or refuse what it lacks. An `exact_kl` only helps to find runs."""
        if not batch.counted.any():
            cause = "the mask is all 0" if batch.counted.size else "logprob is empty"
            raise ValueError(f"no position counts: {cause}")
        totals, rows = sum_batch(batch), len(batch.counted)
        _, unusable, _ = totals.strays
        if unusable:
            inputs.refuse_unusable(batch)
        numbers, exact_sums = None, None
        if groups is not None:
            numbers = numbered([Labels.of(groups, rows)])
            if MISSING in numbers:
                raise ValueError(f"groups has no label at row {(numbers == MISSING).argmax()}")
        elif exact_kl is not None:
            exact_sums = np.where(batch.counted, exact_kl, 0.0).reshape(rows, -1).sum(1, float)
        return cls.clustered(totals, numbers, batch.unit, aggregate, length, exact_sums)

    @classmethod
    def clustered(
        cls,
        totals: Subtotals,
        groups: Floats | None,
        unit: str,
        aggregate: str,
        length: float | None,
        exact_sums: Floats | None = None,
    ) -> "Sums":
        """Drop the empty rows, and cluster the others by their groups' numbers, or else in runs."""
        is_kept, rows = totals.rows.tokens > 0, totals.rows
        if not is_kept.all():
            rows = Rows(*(column[is_kept] for column in rows))
        groups = None if groups is None else groups[is_kept]
        clusters = Clusters.of(rows.tokens.astype(int), aggregate, length, groups, unit)
        if groups is None:
            # k1 sets the upper end and k3 the lower, and near p only k3 tells prompts apart.
            row_sums = [rows.k1, rows.bounded_k3]
            if exact_sums is not None:
                row_sums.append(exact_sums[is_kept])
            clusters = in_runs(clusters, is_kept, row_sums)
        empty_rows = np.flatnonzero(~is_kept).tolist() if unit == "sequence" else []
        return cls(totals._replace(rows=rows), clusters, empty_rows)

    @classmethod
    def of_draws(cls, log_ratio: Floats) -> "Sums":
        """Take simulated batches × independent draws."""
        totals = sum_ratios(log_ratio[..., None], np.ones((*log_ratio.shape, 1), bool))
        return cls(totals, Clusters.of(np.ones(log_ratio.shape[-1], int), unit="draw"))


def sum_ratios(log_ratio: Array, counted: Array, log_weight: Array = None) -> Subtotals:
    """Sum over the last axis. Both logarithms must be 0 where a token does not count."""
    xp = namespace(log_ratio)
    with quiet(xp):
        capped = _at_most(log_ratio, LARGEST_LOG_RATIO)
        k3 = k3_of(capped)
        ratio, tokens = k3 + capped, cast(_row_sums(counted), log_ratio.dtype)
        if log_weight is None:
            largest_log_weight = xp.zeros_like(tokens)
            weight_excess = Excess(*[largest_log_weight.sum(-1)] * 4)
        else:
            log_weight = _at_most(log_weight, LARGEST_LOG_RATIO)
            weight, weight_excess = xp.exp(log_weight), _excess(xp.expm1(log_weight))
            log_ratio, k3, ratio = weight * log_ratio, weight * k3, weight * ratio
            largest_log_weight = xp.amax(xp.where(counted, log_weight, -math.inf), -1)
        least = log_ratio[..., 0] if log_ratio.shape[-1] == 1 else xp.amin(log_ratio, -1)
        rows = Rows(
            tokens,
            k1=-_row_sums(log_ratio),
            k3=_row_sums(k3),
            bounded_k3=_row_sums(_at_most(k3, BOUND)),
            largest_k1=-_at_most(least, 0),
            largest_log_weight=largest_log_weight,
        )
        products = _dot(log_ratio, log_ratio), -_dot(log_ratio, k3), _dot(k3, k3)
        return Subtotals(rows, log_weight is not None, products, _excess(ratio), weight_excess)


def sum_batch(batch: Batch) -> Subtotals:
    """Sum real log-probs, whatever they hold. NumPy's go in blocks of rows, on threads."""
    batch = batch.map(lambda array: array.reshape(len(array), -1))
    if namespace(batch.counted) is not np:
        return _sum_block(batch)
    count, width = batch.counted.shape
    step = max(1, _BLOCK // width)
    blocks = [batch.map(itemgetter(slice(at, at + step))) for at in range(0, count, step)]
    done: dict[int, Subtotals] = {}

    def fill(start: int, stop: int) -> None:
        done.update({index: _sum_block(blocks[index]) for index in range(start, stop)})

    in_slices(fill, len(blocks), step * width)
    return joined([done[index] for index in range(len(blocks))])


@np.errstate(all="ignore")
def joined(pieces: Sequence[Subtotals]) -> Subtotals:
    """Join subtotals that are on the host."""
    rows, is_weighted, *totals = zip(*pieces, strict=True)
    columns = map(np.concatenate, zip(*rows, strict=True))
    return Subtotals(Rows(*columns), any(is_weighted), *(np.sum(each, axis=0) for each in totals))


def on_host(piece: Subtotals) -> Subtotals:
    rows, is_weighted, *totals = piece
    xp = namespace(rows.tokens)
    if xp is np:
        return piece
    columns, *totals = (to_numpy(xp.stack(list(each))).astype(float) for each in (rows, *totals))
    return Subtotals(Rows(*columns), is_weighted, *totals)


def _sum_block(batch: Batch) -> Subtotals:
    xp, dtype, counted = namespace(batch.counted), _summing_type(batch.logprob), batch.counted
    with quiet(xp):
        if xp is np and batch.sampler_logprob is None:
            # Spare NumPy the passes that set NaN and ±inf aside, if one sum shows there is none.
            log_ratio = np.subtract(batch.ref_logprob, batch.logprob, dtype=float)
            log_ratio *= counted
            if np.isfinite(log_ratio.sum()):
                strays = 0, 0, np.count_nonzero(_has_sentinel(batch, counted))
                grids = _grid_tallies(batch.logprob, batch.ref_logprob, counted)
                return sum_ratios(log_ratio, counted)._replace(strays=strays, grids=grids)

        logprob, ref_logprob = cast(batch.logprob, dtype), cast(batch.ref_logprob, dtype)
        log_ratio, log_weight = ref_logprob - logprob, None
        is_usable = counted & (log_ratio < math.inf) & (logprob < math.inf)
        if batch.sampler_logprob is not None:
            log_weight = logprob - cast(batch.sampler_logprob, dtype)
            is_usable = is_usable & xp.isfinite(log_weight)
            log_weight = xp.where(is_usable, log_weight, 0.0)
        is_finite = is_usable & (log_ratio > -math.inf)
        totals = sum_ratios(xp.where(is_finite, log_ratio, 0.0), is_usable, log_weight)
        marks = is_usable ^ is_finite, counted ^ is_usable, _has_sentinel(batch, is_finite)
        return totals._replace(
            strays=[cast(xp.asarray(xp.count_nonzero(marked)), dtype) for marked in marks],
            grids=_grid_tallies(logprob, ref_logprob, is_finite),
        )


def _grid_tallies(logprob: Array, ref_logprob: Array, counted: Array) -> list[Array]:
    return inputs.grid_tally(logprob, counted) + inputs.grid_tally(ref_logprob, counted)


def _has_sentinel(batch: Batch, counted: Array) -> Array:
    xp = namespace(counted)
    marked = xp.zeros_like(counted)
    for side in (batch.logprob, batch.ref_logprob, batch.sampler_logprob):
        if side is not None and not (xp is np and side.min() > HIGHEST_SENTINEL):
            marked = marked | (is_sentinel(side) & counted)
    return marked


def _summing_type(array: Array) -> Array:
    """Return float64, unless it would be new to an accelerator, where it is slow or absent."""
    xp = namespace(array)
    if xp.__name__ == "jax.numpy":
        return xp.result_type(float)
    is_on_device = xp.__name__ == "torch" and array.device.type != "cpu"
    return xp.float32 if is_on_device and array.dtype != xp.float64 else xp.float64


def _row_sums(values: Array) -> Array:
    if values.shape[-1] == 1:  # NumPy's short sums are slow
        return values[..., 0]
    return values.sum(-1)


def _dot(first: Array, second: Array) -> Array:
    if namespace(first) is np:
        return np.einsum("...ij,...ij", first, second)
    return (first * second).sum((-2, -1))  # a matrix product may be rounded to 16 bits


def _at_most(values: Array, bound: float) -> Array:
    xp = namespace(values)
    return values if xp is np and values.max() <= bound else xp.clip(values, -math.inf, bound)


def _excess(excess: Array) -> Excess:
    whole = excess.sum((-2, -1)), _dot(excess, excess)
    capped = _at_most(excess, _CAP)
    if capped is excess:
        return Excess(*whole, *whole)
    return Excess(*whole, capped.sum((-2, -1)), _dot(capped, capped))
