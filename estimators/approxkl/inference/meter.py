"""`Meter`: `estimate` for a training loop, which sees its batch a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from approxkl._arrays import Array, Floats, detach, is_traced, namespace, to_numpy
from approxkl._core import checks
from approxkl._core.options import Aggregate
from approxkl._core.text import plural
from approxkl.catalog.selection import as_estimator
from approxkl.inference import doubts, intervals
from approxkl.inference.aggregation import Clusters
from approxkl.inference.batch import Batch
from approxkl.inference.doubts import Doubt
from approxkl.inference.evidence import Evidence
from approxkl.inference.groups import MISSING, Labels, numbered
from approxkl.inference.result import Estimate, concluded
from approxkl.inference.sums import Sums


@dataclass(frozen=True)
class _Update:
    sums: Sums
    labels: Labels | None
    unit: str

    @property
    def layout(self) -> str:
        rows = "draws (1-D)" if self.unit == "draw" else "sequences × tokens (2-D)"
        return f"{rows} with {self.labels.kind if self.labels else 'no groups'}"

    def on_host(self) -> _Update:
        return _Update(self.sums.on_host(), self.labels and self.labels.on_host(), self.unit)


class Meter:
    """Gather micro-batches, and give what `estimate` would give on all their rows together.

    It keeps a few numbers for each sequence, and it pickles, so that processes can exchange it.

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
        update = _Update(Sums.of(batch), labels, batch.unit)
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
        rows = sum(len(update.sums.rows.tokens) for update in self._updates)
        return f"Meter({plural(rows, 'row')})"


def merged(meters: Sequence[Meter]) -> Meter:
    _require_alike([update for meter in meters for update in meter._updates[:1]])
    whole = Meter()
    whole._updates = [update for meter in meters for update in meter._updates]
    return whole


def readings(meter: Meter) -> dict[str, float]:
    """Return what a trainer should log of a token mean: nothing, if no token counted."""
    if not (best := meter.result(on_policy=True)).clusters:
        return {}
    sums = Sums.joined([update.sums for update in meter._updates])
    totals = {"k1": sums.rows.k1.sum(), "k3": sums.rows.k3.sum()}
    # The sums leave out a token that p rules out, which makes both infinite.
    means = {name: math.inf if sums.impossible else x / sums.tokens for name, x in totals.items()}
    found = {"kl": best.value, "low": best.interval[0], "high": best.interval[1], **means}
    found |= {"mean_ratio": 1 + sums.ratio.total / sums.tokens, "reliable": best.reliable}
    return {name: float(value) for name, value in found.items()}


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
    sums, unit = Sums.joined([update.sums for update in updates]), updates[0].unit
    if not sums.tokens:
        return _nothing(unit, sums.unusable, confidence)
    labels = [update.labels for update in updates if update.labels]
    numbers = numbered(labels) if labels else None
    evidence = Evidence.of(sums, numbers, unit, aggregate, length, on_policy)
    verdict = intervals.bracketed(evidence, confidence)
    if numbers is not None:
        verdict = replace(verdict, doubts=(*verdict.doubts, _unlabelled(numbers)))
    return concluded(evidence, verdict, as_estimator("auto"), confidence)


def _unlabelled(numbers: Floats) -> Doubt:
    count = int((numbers == MISSING).sum())
    message = f"groups has no label for {plural(count, 'row')}, which count as one group"
    return Doubt("no-label", count > 0, lambda: message)


def _nothing(unit: str, unusable: int, confidence: float) -> Estimate:
    raised = [Doubt("empty", True, lambda: "no token has counted"), doubts.left_out(unusable)]
    raised = [doubt for doubt in raised if doubt.is_raised]
    return Estimate(
        value=math.nan,
        stderr=math.inf,
        interval=(0.0, math.inf),
        estimator="k1",
        reason="auto had nothing to choose from.",
        warnings=tuple(doubt.say() for doubt in raised),
        coefficient=0.0,
        confidence=confidence,
        clusters=0,
        unit=unit,
        codes=tuple(doubt.code for doubt in raised),
        reliable=False,
    )
