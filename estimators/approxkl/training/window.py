"""What `watch` keeps of a micro-batch, and what it logs of all those since the last log."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl.inference.aggregation import Clusters
from approxkl.inference.exact import exact_mean
from approxkl.inference.groups import Labels, numbered
from approxkl.inference.meter import Meter, merged, readings


@dataclass(frozen=True)
class MicroBatch:
    """A few numbers for each row, which the ranks can exchange."""

    by_prompt: Meter
    by_row: Meter  # for a log whose rows all have one prompt
    prompts: Labels
    tokens: Floats
    exact_kl: Floats | None  # each row's sum, if it was taken from logits

    @classmethod
    def of(cls, arrays: dict[str, Array], name: str) -> MicroBatch:
        """Take the arrays of a dump, and a name that no other micro-batch has."""
        mask, prompts, exact = arrays["mask"], arrays["prompt_ids"], arrays.get("exact_kl")
        sides, sampler = (arrays["logprob"], arrays["ref_logprob"]), arrays.get("sampler_logprob")
        by_prompt, by_row = Meter(), Meter()
        by_prompt.update(*sides, mask, prompts, sampler)
        by_row.update(*sides, mask, [f"{name}/{row}" for row in range(len(mask))], sampler)
        if exact is not None:
            exact = to_numpy(exact).sum(axis=1, dtype=float, where=to_numpy(mask))
        return cls(by_prompt, by_row, Labels.of(prompts, len(mask)), to_numpy(mask.sum(1)), exact)


def metrics(window: Sequence[MicroBatch | None]) -> dict[str, float]:
    """Return the finite figures of these micro-batches. None is one that could not be measured."""
    batches = [batch for batch in window if batch is not None]
    if exact := [batch for batch in batches if batch.exact_kl is not None]:
        batches = exact
    if not any(batch.tokens.any() for batch in batches):
        return {}
    tokens = np.concatenate([batch.tokens for batch in batches])
    counted = tokens > 0
    prompts = numbered([batch.prompts for batch in batches])[counted]
    has_one_prompt = np.ptp(prompts) == 0
    found = readings(merged([one.by_row if has_one_prompt else one.by_prompt for one in batches]))
    if exact:
        clusters = Clusters.of(tokens[counted], groups=None if has_one_prompt else prompts)
        sums = np.concatenate([batch.exact_kl for batch in exact])
        kl, _, (low, high) = exact_mean(clusters, sums[counted])
        found |= {"kl": kl, "low": low, "high": high, "reliable": math.isfinite(high)}
    found["reliable"] = found.get("reliable", False) and len(batches) == len(window)
    found["from_logits"] = bool(exact)
    # The trainer writes its logs as JSON, which has no infinity and no NaN.
    return {name: float(value) for name, value in found.items() if math.isfinite(value)}
