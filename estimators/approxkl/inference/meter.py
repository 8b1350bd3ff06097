"""`Meter`: `estimate` for a training loop, which sees its batch a piece at a time.

`update` takes the subtotals of each piece, on its own device. `result` joins them on the host, and
from there it follows `estimate`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from approxkl._arrays import Array, detach, is_traced, namespace, to_numpy
from approxkl._core import checks
from approxkl._core.checks import Aggregate
from approxkl._core.text import plural
from approxkl.catalog.selection import as_estimator
from approxkl.inference.clusters import Clusters, Labels, numbered
from approxkl.inference.diagnostics import diagnose_auto, left_out, unlabelled_rows
from approxkl.inference.estimation import Estimate, summarise
from approxkl.inference.inputs import Batch
from approxkl.inference.intervals import auto_interval
from approxkl.inference.sums import Excess, Subtotals, Sums, joined, on_host, sum_batch


@dataclass(frozen=True)
class _Update:
    totals: Subtotals
    labels: Labels | None
    unit: str

    @property
    def layout(self) -> str:
        rows = "draws (1-D)" if self.unit == "draw" else "sequences × tokens (2-D)"
        if self.labels is None:
            return f"{rows} with no groups"
        return f"{rows} with {'labels' if self.labels.values.ndim == 1 else 'prompt ids'}"

    def on_host(self) -> _Update:
        return _Update(on_host(self.totals), self.labels and self.labels.on_host(), self.unit)


class Meter:
    """Gather micro-batches, and give what `estimate` would give on all their rows together.

    It keeps a few numbers for each sequence, and it pickles, so that processes can exchange it.

    Notes
    -----
    Micro-batches may differ in width, and may split a group. Without `groups`, runs of alike rows
    are looked for in the order in which they came. Updates with and without `groups` cannot be
    mixed, and nor can 1-D and 2-D ones. Sums are in float64, but in float32 on an accelerator and
    under jax without x64. Call `update` outside `jax.jit`.

    `merge` returns a new meter, and a label must mean one prompt in both. Prompt ids may be padded
    on one side to any width, so [0, 0, 7, 8] and [0, 7, 8] are one prompt. So are [5, 7, 8] and [7,
    8], since 5 could be padding; such a false match only pools two clusters, which keeps the error
    honest. In a list of rows of equal lengths, the padding id must be 0, or stand twice at the end
    of some row.

    Examples
    --------
    >>> import approxkl as akl
    >>> real, meter = akl.example_rollouts(), akl.Meter()
    >>> for rows in (slice(0, 100), slice(100, None)):
    ...     meter.update(real.logprob[rows], real.ref_logprob[rows], real.mask[rows])
    >>> result = meter.result()
    >>> round(result.value, 1), result.reliable
    (0.9, True)
    """

    def __init__(self) -> None:
        self._updates: list[_Update] = []

    def update(
        self,
        logprob: Array,
        ref_logprob: Array,
        mask: Array = None,
        groups: Array = None,
        sampler_logprob: Array = None,
    ) -> None:
        """Add whole sequences, with arguments as for `estimate`.

        The sums are taken on the arrays' own device, with no graph, and nothing is read back. No
        log-prob can raise an error: an empty batch is passed over, and a NaN is left out and
        reported by `result`. A wrong shape does raise, and so does a mask that is not 0 or 1,
        unless it is on an accelerator: there it is reported like a NaN.
        """
        batch = Batch.of(logprob, ref_logprob, mask, sampler_logprob, _in_place)
        if 0 in batch.counted.shape:
            return
        labels = None if groups is None else Labels.of(groups, len(batch.counted), _in_place)
        update = _Update(sum_batch(batch), labels, batch.unit)
        _require_alike([*self._updates[:1], update])
        self._updates.append(update)

    def merge(self, other: Meter) -> Meter:
        """Return a meter that holds the rows of both, and leave them as they are."""
        if not isinstance(other, Meter):
            raise ValueError(f"merge takes another Meter, not a {type(other).__name__}")
        return merged([self, other])

    def result(
        self,
        *,
        aggregate: Aggregate = "token-mean",
        length: float | None = None,
        confidence: float = 0.95,
        on_policy: bool = False,
        reset: bool = False,
    ) -> Estimate:
        """Return `auto`'s estimate, with arguments as for `estimate`; NaN if no token counted.

        With `reset`, the meter is then emptied for the next step.
        """
        confidence = checks.number("confidence", confidence, above=0, below=1)
        Clusters.of(np.ones(1), aggregate, length)  # bad options must not wait for data
        self._updates = [update.on_host() for update in self._updates]
        estimate = _estimate(self._updates, aggregate, length, confidence, on_policy)
        if reset:
            self._updates = []
        return estimate

    def __getstate__(self) -> dict[str, Any]:
        return {"_updates": [update.on_host() for update in self._updates]}

    def __repr__(self) -> str:
        rows = sum(len(update.totals.rows.tokens) for update in self._updates)
        return f"Meter({plural(rows, 'row')})"


def merged(meters: Sequence[Meter]) -> Meter:
    _require_alike([update for meter in meters for update in meter._updates[:1]])
    whole = Meter()
    whole._updates = [update for meter in meters for update in meter._updates]
    return whole


def readings(meter: Meter, on_policy: bool) -> dict[str, float]:
    """Return what a trainer should log of a token mean: nothing, if no token counted."""
    best = meter.result(on_policy=on_policy)
    if not best.clusters:
        return {}
    totals = joined([update.totals for update in meter._updates])
    tokens, (impossible, _, _) = totals.rows.tokens.sum(), totals.strays
    return {
        "kl": best.value,
        "low": best.interval[0],
        "high": best.interval[1],
        # The sums leave out a token that p rules out, which makes both infinite.
        "k1": math.inf if impossible else float(totals.rows.k1.sum() / tokens),
        "k3": math.inf if impossible else float(totals.rows.k3.sum() / tokens),
        "mean_ratio": float(1 + Excess(*totals.ratio).total / tokens),
        "reliable": float(best.reliable),
    }


def _in_place(values: Array) -> Array:
    xp = namespace(values)
    if xp.__name__ == "jax.numpy" and is_traced(values):
        raise ValueError("a Meter cannot keep values that jax is tracing: update it outside jit")
    return to_numpy(values) if xp is np else detach(values)


def _require_alike(updates: list[_Update]) -> None:
    if len(layouts := dict.fromkeys(update.layout for update in updates)) > 1:
        raise ValueError(f"one Meter cannot hold both {' and '.join(layouts)}")


def _estimate(
    updates: list[_Update], aggregate: str, length: float | None, confidence: float, on_policy: bool
) -> Estimate:
    if not updates:
        return _nothing("sequence", 0, confidence)
    totals, unit = joined([update.totals for update in updates]), updates[0].unit
    if not totals.rows.tokens.any():
        _, unusable, _ = totals.strays
        return _nothing(unit, int(unusable), confidence)
    labels = [update.labels for update in updates if update.labels]
    groups = numbered(labels) if labels else None

    sums = Sums.clustered(totals, groups, unit, aggregate, length)
    interval = auto_interval(sums, confidence)
    diagnostics = diagnose_auto(sums, on_policy)
    if groups is not None:
        diagnostics.append(unlabelled_rows(groups))
    return summarise(as_estimator("auto"), sums, interval, diagnostics, confidence)


def _nothing(unit: str, unusable: int, confidence: float) -> Estimate:
    warnings = {"empty": "no token has counted"}
    if unusable:
        warnings["nan"] = left_out(unusable).message()
    return Estimate(
        value=math.nan,
        stderr=math.inf,
        interval=(0.0, math.inf),
        estimator="k1",
        reason="auto had nothing to choose from.",
        warnings=tuple(warnings.values()),
        coefficient=0.0,
        confidence=confidence,
        clusters=0,
        unit=unit,
        codes=tuple(warnings),
        reliable=False,
    )
