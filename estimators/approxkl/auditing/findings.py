"""Findings that mean the numbers are not what they are taken for. Healthy data gets none."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from approxkl._arrays import Floats
from approxkl._core.text import listed, plural
from approxkl.inference.result import Estimate
from approxkl.io.rollouts import Rollouts

FAULTS = ("padding", "placeholder", "misaligned", "negative-kl", "not-logprobs")
ENOUGH = 1_000_000  # tokens; more would not change a verdict on the data's shape


@dataclass(frozen=True)
class Finding:
    """`message` gives the evidence, the likely causes and what to do."""

    code: str
    message: str
    tokens: tuple[dict[str, Any], ...] = field(default=())

    @property
    def is_fault(self) -> bool:
        return self.code in FAULTS


def distrusted(estimate: Estimate, *findings: Finding | None) -> Estimate:
    """Add the doubts that take more than an estimate's sums to see."""
    if not (new := [one for one in findings if one and one.code not in estimate.codes]):
        return estimate
    codes = (*estimate.codes, *(one.code for one in new))
    warnings = (*estimate.warnings, *(one.message for one in new))
    return replace(estimate, codes=codes, warnings=warnings, reliable=False)


def padding(rollouts: Rollouts) -> Finding | None:
    if (found := rollouts.padding) is None:
        return None
    return Finding(
        "padding",
        f"There is no mask, but in {plural(found.sequences, 'sequence')} both fields end or begin "
        f"with a run of {' or '.join(found.values)}. Those {plural(found.positions, 'position')} "
        "look like padding and were left out. A trainer that counts them dilutes its KL. "
        "Save the mask, or name it with --mask.",
    )


def not_logprobs(
    rollouts: Rollouts, policy: Floats, reference: Floats, densities: bool
) -> Finding | None:
    """Judge the counted values of the two fields."""
    stride = -(-policy.size // ENOUGH)
    policy, reference = policy[::stride].astype(float), reference[::stride].astype(float)
    names = [rollouts.origin.used.get(role, role) for role in ("policy", "reference")]
    positive = {
        name: values
        for name, values in zip(names, (policy, reference), strict=True)
        if (values > 1e-3).mean() > 0.01
    }
    if densities or not positive:
        return None
    low, high = min(map(np.min, positive.values())), max(map(np.max, positive.values()))
    values = next(iter(positive.values()))
    centred = values - values.mean()
    skew = (centred**3).mean() / max(centred.std(), 1e-30) ** 3
    # A log-density trails off below: a Gaussian's skew is −2/std. And r averages at most 1.
    least_skew = skew - 2 * math.sqrt(6 / values.size)
    is_unlike_a_density = skew > -0.5 and (
        least_skew * centred.std() > -1.5 or not rollouts.mask.all()
    )
    capped = np.expm1(np.minimum(reference - policy, 2))
    if low >= 0 and high <= 1 + 1e-3:
        look = "probabilities: take their log"
    elif low >= 0 and np.median(values) < 3 and skew > 0.5:
        look = "losses, which are negated log-probs, or like logits: negate or normalise them"
    elif (
        rollouts.tokens is not None
        or (is_unlike_a_density and 2 < np.median(values) < 60)
        or (
            len(positive) == 1 and (values > 0).mean() > 0.5 and _has_sure_tokens(policy, reference)
        )
        or capped.mean() * math.sqrt(capped.size) > 6 * capped.std()
    ):
        look = "logits: apply log_softmax before gathering the sampled tokens"
    else:
        return None
    return Finding(
        "not-logprobs",
        f"The values of {listed(list(positive))} run from {low:.3g} to {high:.3g}, but a token's "
        f"log-prob is never above 0. They look like {look}. If they are log-densities of "
        "continuous actions, say so with --densities.",
    )


def _has_sure_tokens(*fields: Floats) -> bool:
    return any(values.max() <= 0 and (values > -0.1).mean() > 0.02 for values in fields)
