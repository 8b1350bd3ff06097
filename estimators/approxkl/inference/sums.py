"""A few numbers for each sequence, from which `auto`'s estimate and every doubt of it follow.

`estimate`, `Meter` and the simulations all come through here, which is why they agree. The sums are
taken in the arrays' own library. Only NumPy's values are looked at, so that no device has to wait.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from approxkl._arrays import Array, Floats, cast, namespace, quiet, to_numpy
from approxkl._core.threads import in_slices
from approxkl.catalog.bracket import BOUND, LARGEST_LOG_RATIO
from approxkl.estimators import k3_of
from approxkl.inference import precision, sentinels
from approxkl.inference.batch import Batch

_BLOCK = 1 << 17  # tokens: few enough for the cache, and enough that threads seldom wait for Python
_CAP = 50.0  # on an excess: low enough for a t test to have power, and above most honest values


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


class Products(NamedTuple):
    """Sums over all tokens of k1², k1·k3 and k3²."""

    k1: Array
    both: Array
    k3: Array


@dataclass(frozen=True)
class Sums:
    rows: Rows
    products: Products
    ratio: Excess  # of r
    weight: Excess  # of q/sampler
    is_weighted: bool
    # Only real log-probs have these: the counted tokens that p rules out, that were left out as NaN
    # or ±inf, and that hold a sentinel; then a `precision.tally` of the policy and the reference.
    checks: Array = None

    @classmethod
    def of_ratios(cls, log_ratio: Array, counted: Array, log_weight: Array = None) -> "Sums":
        """Sum over the last axis. Both logarithms must be 0 where a token does not count."""
        xp, dtype = namespace(log_ratio), log_ratio.dtype
        with quiet(xp):
            capped = _at_most(log_ratio, LARGEST_LOG_RATIO)
            k3 = k3_of(capped)
            ratio, tokens = k3 + capped, cast(_along(counted), dtype)
            largest = xp.zeros_like(tokens)
            excess = Excess(*[largest.sum(-1)] * 4)
            if log_weight is not None:
                log_weight = _at_most(log_weight, LARGEST_LOG_RATIO)
                weight, excess = xp.exp(log_weight), _excess(xp.expm1(log_weight))
                log_ratio, k3, ratio = weight * log_ratio, weight * k3, weight * ratio
                largest = xp.amax(xp.where(counted, log_weight, -math.inf), -1)
            bounded = _at_most(k3, BOUND)
            least = log_ratio[..., 0] if log_ratio.shape[-1] == 1 else xp.amin(log_ratio, -1)
            largest_k1 = -_at_most(least, 0)
            rows = Rows(
                tokens, -_along(log_ratio), _along(k3), _along(bounded), largest_k1, largest
            )
            products = Products(_dot(log_ratio, log_ratio), -_dot(log_ratio, k3), _dot(k3, k3))
            return cls(rows, products, _excess(ratio), excess, log_weight is not None)

    @classmethod
    def of(cls, batch: Batch) -> "Sums":
        """Take real log-probs, whatever they hold."""
        batch = batch.map(lambda array: array.reshape(len(array), -1))
        if namespace(batch.counted) is not np:
            return _of_block(batch)
        count, width = batch.counted.shape
        step = max(1, _BLOCK // width)
        blocks = [batch.map(lambda v, at=at: v[at : at + step]) for at in range(0, count, step)]  # type: ignore[misc]
        done: dict[int, Sums] = {}

        def fill(start: int, stop: int) -> None:
            done.update({index: _of_block(blocks[index]) for index in range(start, stop)})

        in_slices(fill, len(blocks), step * width)
        return cls.joined([done[index] for index in range(len(blocks))])

    @classmethod
    @np.errstate(all="ignore")
    def joined(cls, parts: Sequence["Sums"]) -> "Sums":
        """Join sums that are on the host."""
        return cls(
            Rows(*map(np.concatenate, zip(*(part.rows for part in parts), strict=True))),
            Products(*np.sum([part.products for part in parts], axis=0)),
            Excess(*np.sum([part.ratio for part in parts], axis=0)),
            Excess(*np.sum([part.weight for part in parts], axis=0)),
            any(part.is_weighted for part in parts),
            np.sum([part.checks for part in parts], axis=0),
        )

    def on_host(self) -> "Sums":
        if (xp := namespace(self.checks)) is np:
            return self

        def moved(fields: Sequence[Array]) -> Floats:
            return to_numpy(xp.stack(list(fields))).astype(float)

        return Sums(
            Rows(*moved(self.rows)),
            Products(*moved(self.products)),
            Excess(*moved(self.ratio)),
            Excess(*moved(self.weight)),
            self.is_weighted,
            moved(self.checks),
        )

    def only(self, is_kept: Floats) -> "Sums":
        """Drop sequences that have no tokens."""
        if is_kept.all():
            return self
        return replace(self, rows=Rows(*(column[is_kept] for column in self.rows)))

    @property
    def tokens(self) -> Floats:
        return np.asarray(self.rows.tokens.sum(axis=-1))

    @property
    def impossible(self) -> int:
        return 0 if self.checks is None else int(self.checks[0])

    @property
    def unusable(self) -> int:
        return 0 if self.checks is None else int(self.checks[1])

    @property
    def sentinels(self) -> int:
        return 0 if self.checks is None else int(self.checks[2])

    @property
    def roundings(self) -> dict[str, precision.Rounding]:
        """Return the sides whose values went through a 16-bit type."""
        tallies = () if self.checks is None else self.checks[3:].reshape(2, precision.SIZE)
        found = (precision.rounding_of(tallied, float(self.tokens)) for tallied in tallies)
        return {side: one for side, one in zip(("policy", "reference"), found, strict=False) if one}


def _of_block(batch: Batch) -> Sums:
    xp, dtype = namespace(batch.counted), _summing_type(batch.logprob)
    with quiet(xp):
        if xp is np and batch.sampler_logprob is None and (sums := _of_finite_block(batch)):
            return sums
        logprob, ref_logprob = cast(batch.logprob, dtype), cast(batch.ref_logprob, dtype)
        log_ratio, log_weight = ref_logprob - logprob, None
        is_usable = batch.counted & (log_ratio < math.inf) & (logprob < math.inf)
        if batch.sampler_logprob is not None:
            log_weight = logprob - cast(batch.sampler_logprob, dtype)
            is_usable = is_usable & xp.isfinite(log_weight)
            log_weight = xp.where(is_usable, log_weight, 0.0)
        is_finite = is_usable & (log_ratio > -math.inf)
        sums = Sums.of_ratios(xp.where(is_finite, log_ratio, 0.0), is_usable, log_weight)
        strays = is_usable ^ is_finite, batch.counted ^ is_usable, _has_sentinel(batch, is_finite)
        checks = [cast(xp.asarray(xp.count_nonzero(one)), dtype) for one in strays]
        for side in (logprob, ref_logprob):
            checks += precision.tally(side, is_finite)
        return replace(sums, checks=xp.stack(checks))


def _of_finite_block(batch: Batch) -> Sums | None:
    """Spare NumPy the passes that set NaN and ±inf aside, if one sum shows that there is none."""
    sides, counted = (batch.ref_logprob, batch.logprob), batch.counted
    log_ratio = np.subtract(*sides, dtype=float)
    log_ratio *= counted
    if not np.isfinite(log_ratio.sum()):
        return None
    tallies = [number for side in sides[::-1] for number in precision.tally(side, counted)]
    checks = 0, 0, np.count_nonzero(_has_sentinel(batch, counted)), *tallies
    return replace(Sums.of_ratios(log_ratio, counted), checks=np.array(checks, float))


def _has_sentinel(batch: Batch, counted: Array) -> Array:
    xp = namespace(counted)
    marked = xp.zeros_like(counted)
    for side in (batch.logprob, batch.ref_logprob, batch.sampler_logprob):
        if side is not None and not (xp is np and side.min() > sentinels.HIGHEST):
            marked = marked | (sentinels.is_sentinel(side) & counted)
    return marked


def _summing_type(array: Array) -> Array:
    """Return float64, unless it would be new to an accelerator, where it is slow or absent."""
    xp = namespace(array)
    if xp.__name__ == "jax.numpy":
        return xp.result_type(float)
    is_on_device = xp.__name__ == "torch" and array.device.type != "cpu"
    return xp.float32 if is_on_device and array.dtype != xp.float64 else xp.float64


def _along(values: Array) -> Array:
    return (
        values[..., 0] if values.shape[-1] == 1 else values.sum(-1)
    )  # NumPy's short sums are slow


def _dot(first: Array, second: Array) -> Array:
    if namespace(first) is np:
        return np.einsum("...ij,...ij", first, second)
    return (first * second).sum((-2, -1))  # a matrix product may be rounded to 16 bits


def _at_most(values: Array, bound: float) -> Array:
    xp = namespace(values)
    return values if xp is np and values.max() <= bound else xp.clip(values, -math.inf, bound)


def _excess(excess: Array) -> Excess:
    whole = excess.sum((-2, -1)), _dot(excess, excess)
    if (capped := _at_most(excess, _CAP)) is excess:
        return Excess(*whole, *whole)
    return Excess(*whole, capped.sum((-2, -1)), _dot(capped, capped))
