"""What a batch's sums say, once it is settled how they are weighed and clustered."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog import bracket
from approxkl.catalog.bracket import Bracket, Choice, Mean, Spread
from approxkl.inference.aggregation import Clusters
from approxkl.inference.runs import in_runs
from approxkl.inference.sums import Sums
from approxkl.inference.upper_tail import UpperTail

# Below this token mean of k3, log r is about 4e-5, as rounding leaves it after a float32 network.
FLOAT32_NOISE = 1e-9


@dataclass(frozen=True)
class Evidence:
    """For one batch of real log-probs, or for simulated batches along the first axis."""

    sums: Sums
    clusters: Clusters
    empty_rows: tuple[int, ...] = ()
    on_policy: bool = True  # whether the draws are known to be q's, as simulated ones are

    @classmethod
    def of(
        cls,
        sums: Sums,
        groups: Floats | None,
        unit: str,
        aggregate: str,
        length: float | None,
        on_policy: bool,
        others: Sequence[Floats] = (),
    ) -> "Evidence":
        """Take one batch's sums, on the host, and each row's group as a number.

        Without groups, the rows are grouped by the runs that these sums show, or any `others`.
        """
        is_kept = sums.rows.tokens > 0
        sums, groups = sums.only(is_kept), None if groups is None else groups[is_kept]
        clusters = Clusters.of(sums.rows.tokens.astype(int), aggregate, length, groups, unit)
        if groups is None:
            # k1 sets the upper end and k3 the lower, and near p only k3 tells prompts apart.
            row_sums = sums.rows.k1, sums.rows.bounded_k3, *(one[is_kept] for one in others)
            clusters = in_runs(clusters, is_kept, row_sums)
        empty = np.flatnonzero(~is_kept).tolist() if unit == "sequence" else ()
        return cls(sums, clusters, tuple(empty), on_policy)

    @classmethod
    def of_draws(cls, log_ratio: Floats) -> "Evidence":
        """Take batches × independent draws."""
        sums = Sums.of_ratios(log_ratio[..., None], np.ones((*log_ratio.shape, 1), bool))
        return cls(sums, Clusters.of(np.ones(log_ratio.shape[-1], int), unit="draw"))

    @cached_property
    def k1(self) -> Mean:
        return self.clusters.aggregate(self.sums.rows.k1)

    @cached_property
    def k3(self) -> Mean:
        return self.clusters.aggregate(self.sums.rows.k3)

    @cached_property
    def tail(self) -> UpperTail:
        return UpperTail.of(self.sums.rows.largest_k1, self.sums.tokens)

    @cached_property
    def token_means(self) -> tuple[Floats, Floats]:
        """Return those of k1 and k3."""
        rows, tokens = self.sums.rows, self.sums.tokens
        return rows.k1.sum(axis=-1) / tokens, rows.k3.sum(axis=-1) / tokens

    @cached_property
    def added_by_rounding(self) -> float:
        """Return what 16-bit log-probs add to a token's k3, which is about (log r)²/2."""
        return sum(rounding.variance for rounding in self.sums.roundings.values()) / 2

    @property
    def is_mere_rounding(self) -> Floats:
        """Tell whether rounding explains the whole KL, as on a run's first step."""
        # What rounding adds to one batch scatters about its expected value.
        return np.asarray(self.token_means[1] <= max(FLOAT32_NOISE, 2 * self.added_by_rounding))

    @cached_property
    def choice(self) -> Choice:
        (k1, k3), tokens = self.token_means, self.sums.tokens
        with np.errstate(all="ignore"):
            pairs = zip(self.sums.products, (k1 * k1, k1 * k3, k3 * k3), strict=True)
            spread = Spread(*((total / tokens - square) / (tokens - 1) for total, square in pairs))
            return bracket.choose(k1 - k3, spread, tokens)

    def bracket(self, confidence: float) -> Bracket:
        found = self._bracket(confidence)
        unseen = self.tail.unseen_total(confidence) / self.sums.tokens * self.clusters.tokens_a_unit
        found = replace(found, high=np.maximum(found.high, self.k1.value + unseen))
        if not self.added_by_rounding:
            return found
        # √k3 is about a norm of log r, which rounding raises by at most its own norm.
        added = self.added_by_rounding * self.clusters.tokens_a_unit
        return replace(found, low=np.maximum(np.sqrt(found.low) - np.sqrt(added), 0) ** 2)

    @np.errstate(all="ignore")
    def _bracket(self, confidence: float) -> Bracket:
        means = [self.k1, self.k3, self.clusters.aggregate(self.sums.rows.bounded_k3)]
        given = self.choice.coefficient, self.sums.tokens, confidence
        if not self.clusters.is_sum:
            return bracket.bracket(means, *given)
        # A sum over a sequence is bracketed for each token, where the floor is known.
        size = self.clusters.tokens_a_unit
        means = [Mean(one.value / size, one.parts / size[..., None]) for one in means]
        found = bracket.bracket(means, *given, is_sum=True)
        return Bracket(*(size * one for one in vars(found).values()))
