"""How per-token values become one number, and that number's error."""

from dataclasses import dataclass, replace

import numpy as np

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl._core.options import AGGREGATIONS
from approxkl.catalog.bracket import Mean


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
    def tokens_a_unit(self) -> Floats:
        """Return the aggregate of a 1 at each token: 1 for a mean, and a length for a sum."""
        return np.asarray((self.lengths * self.scale).sum(axis=-1) / self.share.sum(axis=-1))

    @property
    def weighs_by_length(self) -> Floats:
        """Tell whether a token counts for less in a longer sequence."""
        return np.asarray(np.ptp(self.scale, axis=-1) > 0)

    def first(self, rows: int) -> "Clusters":
        """Keep so many rows, each as a cluster of its own."""
        lengths, scale, share = (one[:rows] for one in (self.lengths, self.scale, self.share))
        return replace(self, lengths=lengths, scale=scale, share=share, cluster=None)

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
        parts = values * self.scale
        total = self.share.sum(axis=-1, keepdims=True)
        mean = parts.sum(axis=-1, keepdims=True) / total
        parts -= mean * self.share
        parts /= total
        if (cluster := self.cluster) is not None:
            parts = np.apply_along_axis(lambda row: np.bincount(cluster, row), -1, parts)
        return Mean(mean[..., 0], parts)

    def mean(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the aggregate and its standard error."""
        mean = self.aggregate(values)
        return mean.value, mean.stderr
