"""Which rows are independent, and how their sums become one number with its error.

The tokens of a sequence are not independent, and nor are the sequences of one prompt. So errors are
by cluster: a draw, a sequence, or a group of sequences. Groups come from the caller's `Labels`, or
else from runs of neighbouring rows that are alike. Pooling two prompts by mistake costs some width,
while missing that rows share one would cost coverage, so both ways lean toward pooling.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from approxkl._arrays import Array, Floats, as_arrays, cast, namespace, to_numpy
from approxkl._core import checks
from approxkl._core.checks import AGGREGATIONS
from approxkl.catalog.auto import Mean
from approxkl.inference.inputs import Reader, has_rows, padded

MISSING = -1  # the number of a row that has no label

# Of the search for runs.
_ENOUGH = 1 << 13  # rows to look at; more would not change the choice
_FEWEST = 3  # runs
_ANY_UP_TO, _LONGEST = 32, 1024  # rows in a run; between these, it must divide the batch
# Twice the log-likelihood ratio that runs must reach. Draws are said to be independent, so it
# takes far more to overrule that. A batch seldom has a short last run, or fewer than eight.
_NEEDED = {"sequence": 3.5, "draw": 20.0}
_UNUSUAL, _USUAL_RUNS = 5.0, 8
_ROUNDING = 1e-9  # a relative spread that is no spread


@dataclass(frozen=True)
class Clusters:
    """How sequences, on the last axis, are weighed, and which of them are independent.

    Every aggregation is a ratio of sums over independent clusters, so one formula gives its error.
    """

    lengths: Floats  # of each sequence; none is 0
    scale: Floats  # multiplies each sequence's sum
    share: Floats  # each sequence's part of the denominator
    cluster: Floats | None  # each sequence's, numbered from 0; None if each is its own
    unit: str  # what a cluster is: a "draw", a "sequence" or a "group"
    is_sum: bool  # whether the aggregate grows with a sequence's length
    run: int | None = None  # where no labels were given: the rows in a run, or 1 if none shows

    @classmethod
    def of(
        cls,
        lengths: Floats,
        aggregate: str = "token-mean",
        length: float | None = None,
        groups: Floats | None = None,
        unit: str = "sequence",
    ) -> "Clusters":
        aggregate = checks.choice("aggregate", aggregate, AGGREGATIONS)
        scale = share = np.broadcast_to(1.0, lengths.shape)
        if aggregate == "token-mean":
            share = lengths
        elif aggregate == "seq-mean-token-mean":
            scale = 1 / lengths
        if aggregate == "seq-mean-token-sum-norm":
            if length is None:  # the array's width would make the result depend on padding
                raise ValueError(f"{aggregate} needs length=, the fixed length to divide by")
            scale = scale / checks.number("length", length, above=0)
        elif length is not None:
            raise ValueError(f"length applies only to seq-mean-token-sum-norm, not to {aggregate}")
        cluster = None if groups is None else np.unique(groups, return_inverse=True)[1]
        unit = unit if groups is None else "group"
        return cls(lengths, scale, share, cluster, unit, is_sum=not aggregate.endswith("-mean"))

    @property
    def count(self) -> int:
        return self.lengths.shape[-1] if self.cluster is None else int(self.cluster.max()) + 1

    @property
    def tokens_per_unit(self) -> Floats:
        """Return the aggregate of a 1 at each token: 1 for a mean, and a length for a sum."""
        return np.asarray((self.lengths * self.scale).sum(axis=-1) / self.share.sum(axis=-1))

    def of_tokens(self) -> Floats | None:
        """Return each token's cluster, or None if each token is its own."""
        if self.cluster is None and (self.lengths == 1).all():
            return None
        cluster = np.arange(self.lengths.size) if self.cluster is None else self.cluster
        return cluster.repeat(self.lengths)

    @np.errstate(all="ignore")
    def aggregate(self, values: Floats) -> Mean:
        """Take each sequence's sum, or else the values of all tokens, laid end to end."""
        if values.shape[-1] > self.lengths.shape[-1]:
            values = np.add.reduceat(values, self.lengths.cumsum() - self.lengths, axis=-1)
        influence = values * self.scale
        total = self.share.sum(axis=-1, keepdims=True)
        mean = influence.sum(axis=-1, keepdims=True) / total
        influence -= mean * self.share
        influence /= total
        if self.cluster is not None:
            influence = np.bincount(self.cluster, influence)
        return Mean(mean[..., 0], influence)

    def mean(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the aggregate and its standard error."""
        mean = self.aggregate(values)
        return mean.value, mean.stderr


def in_runs(clusters: Clusters, is_kept: Floats, row_sums: Sequence[Floats]) -> Clusters:
    """Group the rows by the runs that any of the sums show. `is_kept` marks them in the batch.

    GRPO lays a prompt's completions side by side. So each length of run is tried as a one-way
    random-effects model, and the likeliest is taken if it clearly beats independent rows.

    A length's support is twice that model's log-likelihood ratio, on the rows' residuals. If rows
    are alike across the ends of the runs too, as they are when runs are unequal, the length is
    doubled.
    """
    head = replace(
        clusters,
        lengths=clusters.lengths[:_ENOUGH],
        scale=clusters.scale[:_ENOUGH],
        share=clusters.share[:_ENOUGH],
    )
    means = [head.aggregate(sums[:_ENOUGH]) for sums in row_sums]
    scores = [
        mean.influence / mean.influence.std()
        for mean in means
        if _ROUNDING * abs(mean.value) < mean.stderr < np.inf
    ]
    # An empty row may be padding, or a masked completion that still has its place in a run.
    layouts = {clusters.count: np.arange(clusters.count), is_kept.size: np.flatnonzero(is_kept)}
    support = {}
    for rows, places in layouts.items():
        for run in range(2, min(rows // _FEWEST, _LONGEST) + 1):
            if run <= _ANY_UP_TO or rows % run == 0:
                is_cut_short, are_few = rows % run > 0, rows < _USUAL_RUNS * run
                penalty = _UNUSUAL * sum([is_cut_short, are_few])
                support[run, rows] = _likelihood_ratio(scores, places[:_ENOUGH] // run) - penalty
    if max(support.values(), default=0) < _NEEDED[clusters.unit]:
        return replace(clusters, run=1)
    run, rows = max(support, key=support.__getitem__)
    if rows >= 2 * _USUAL_RUNS * run and _cuts_runs(scores, layouts[rows][:_ENOUGH] // run):
        run *= 2  # a coarser grid cuts fewer
    cluster = np.unique(layouts[rows] // run, return_inverse=True)[1]
    return replace(clusters, cluster=cluster, unit="group", run=run)


def _cuts_runs(scores: list[Floats], blocks: Floats) -> bool:
    """Tell whether neighbours are alike across the blocks' ends too, as with unequal runs."""
    likeness = np.sum([one[1:] * one[:-1] for one in scores], axis=0)
    is_across = np.diff(blocks) > 0
    return bool(likeness[is_across].mean() > likeness[~is_across].mean() / 2)


def _likelihood_ratio(scores: list[Floats], blocks: Floats) -> float:
    """Return twice the log of it, for the standard scores that show these blocks best."""
    sizes = np.bincount(blocks)
    rows, runs = blocks.size, np.count_nonzero(sizes)
    if not (scores and _FEWEST <= runs < rows):
        return 0.0
    squares = max(float(np.bincount(blocks, one) ** 2 @ (1 / sizes.clip(1))) for one in scores)
    between, within = squares / (runs - 1), max(rows - squares, _ROUNDING) / (rows - runs)
    if between <= within:
        return 0.0
    total = rows / (rows - 1)
    return float((runs - 1) * math.log(total / between) + (rows - runs) * math.log(total / within))


class _Prompt(NamedTuple):
    """A row of token ids, reduced to a few hashes on its own device.

    Two batches may pad one prompt to different widths, so rows of an array also match if they
    differ only by one id repeated at one end. A list may hold unpadded rows, so there that id must
    also be 0, or stand twice at some row's end.
    """

    width: int
    whole: int  # a hash of the row
    first: int  # its first id
    after_first: int  # a hash of what follows the run of that id
    last: int
    before_last: int
    is_first_doubled: int
    is_last_doubled: int
    is_from_array: int


@dataclass(frozen=True)
class Labels:
    """A label for each row of one batch, or a `_Prompt` for each."""

    values: Array

    @classmethod
    def of(cls, groups: Array, rows: int, read: Reader = to_numpy) -> "Labels":
        is_list = has_rows(groups)
        if is_list or getattr(groups, "ndim", 1) == 2:
            try:
                ids, present = padded("groups", groups, read)
            except ValueError as error:
                raise ValueError(f"groups must hold labels or rows of token ids: {error}") from None
            if ids.shape[1] and "int" not in str(ids.dtype):
                raise ValueError(f"groups has rows, which must be of token ids, not of {ids.dtype}")
            values = _prompts(ids, present, not is_list) if ids.shape[1] else ids
        else:
            values = _labels(groups, read)
        if values.ndim not in (1, 2) or len(values) != rows or 0 in values.shape[1:]:
            raise ValueError(
                f"groups must have one label for each of the {rows} rows, or a row of prompt ids "
                f"for each, but its shape is {tuple(values.shape)}"
            )
        return cls(values)

    def on_host(self) -> "Labels":
        return self if namespace(self.values) is np else Labels(to_numpy(self.values))


def _labels(groups: Array, read: Reader) -> Array:
    """Return a copy, since buffers get reused, whose items are equal if their values are."""
    if isinstance(groups, list | tuple) and namespace(*groups[:1]) is not np:
        groups = namespace(groups[0]).stack(list(groups))
    if namespace(groups) is not np:
        return read(groups) + 0
    # An object array keeps a NaN among strings from becoming the label "nan".
    return np.frompyfunc(_hashable, 1, 1)(np.array(groups, object, ndmin=1))


def _hashable(label: object) -> object:
    label = label.tolist() if hasattr(label, "tolist") else label
    return label if isinstance(label, Hashable) else str(label)


def numbered(batches: Sequence[Labels]) -> Floats:
    """Give the rows of all the batches a number that is equal within a group, or MISSING."""
    labels = [
        _Prompt(*label) if isinstance(label, list) else label
        for batch in batches
        for label in batch.on_host().values.tolist()
    ]
    distinct = [label for label in dict.fromkeys(labels) if not _is_missing(label)]
    number: dict[Hashable, int] = {label: index for index, label in enumerate(distinct)}
    prompts = sorted(label for label in distinct if isinstance(label, _Prompt))  # narrowest first
    pads = {0} | {one.first for one in prompts if one.is_first_doubled}
    pads |= {one.last for one in prompts if one.is_last_doubled}
    known: dict[tuple[object, ...], int] = {}
    for one in prompts:
        ends = [("<", one.first, one.after_first), (">", one.last, one.before_last)]
        keys = [(one.whole,), *(end for end in ends if one.is_from_array or end[1] in pads)]
        matches = [*keys, *(key[-1:] for key in keys)]
        number[one] = next((known[key] for key in matches if key in known), number[one])
        known |= {key: number[one] for key in keys if key not in known}
    return np.array([number.get(label, MISSING) for label in labels], int)


def _is_missing(label: object) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas' NA has no truth value
        return True


def _prompts(ids: Array, present: Floats | None, is_from_array: bool) -> Array:
    """Return the fields of `_Prompt` as columns. Every library wraps int32 round alike."""
    xp, given = namespace(ids), ids
    ids = cast(given, xp.int32)
    if given.dtype.itemsize > 4:
        ids = ids + cast((given - cast(ids, given.dtype)) >> 32, xp.int32) * 0x2545F491
    kept = xp.ones_like(ids, dtype=bool) if present is None else as_arrays(ids, present)[1]

    def digest(is_kept: Array) -> Array:
        mixed = ids * 0x2C1B3C6D + cast(is_kept.cumsum(1), xp.int32) * 0x297A2D39
        for factor in (0x7FEB352D, 0x46CA68B5):
            mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF)) * factor
        return cast(((mixed ^ ((mixed >> 16) & 0xFFFF)) * is_kept).sum(1), xp.int32)

    width, whole = cast(kept.sum(1), xp.int32), digest(kept)
    none = 0 * width
    if present is not None:  # rows of unequal lengths are not padded
        return xp.stack([width, whole, none - 1, whole, none - 1, whole, none, none, none], 1)
    first, last = ids[:, :1], ids[:, -1:]
    is_after_first = (ids != first).cumsum(1) > 0
    others = cast(ids != last, xp.int32)
    is_before_last = others.cumsum(1) - others < others.sum(1)[:, None]
    ends = first[:, 0], digest(is_after_first), last[:, 0], digest(is_before_last)
    runs = (~is_after_first).sum(1), (~is_before_last).sum(1)
    doubled = (cast(run > 1, xp.int32) for run in runs)
    return xp.stack([width, whole, *ends, *doubled, none + int(is_from_array)], 1)
