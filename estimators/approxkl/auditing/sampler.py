"""A saved sampler: how far it is from the trainer, and whether it may weight the draws."""

from dataclasses import dataclass, replace

import numpy as np

from approxkl._arrays import Array, Floats
from approxkl._core.rounding import short
from approxkl._core.text import plural
from approxkl.auditing.alignment import misaligned
from approxkl.auditing.findings import Finding, distrusted
from approxkl.auditing.placeholders import placeholder_in
from approxkl.auditing.result import Gap
from approxkl.catalog.selection import as_estimator
from approxkl.inference.doubts import weights_are_too_high
from approxkl.inference.estimation import measure
from approxkl.inference.sample import gather
from approxkl.io.fields import is_named_as
from approxkl.io.padding import is_scored
from approxkl.io.rollouts import Rollouts


@dataclass(frozen=True)
class Sampler:
    logprob: Floats | None = None  # None unless it may weight the draws
    gap: Gap | None = None
    finding: Finding | None = None  # why it may not
    notes: tuple[str, ...] = ()


def judged(
    rollouts: Rollouts, counted: Floats, groups: Array, densities: bool, on_policy: bool
) -> Sampler:
    policy, saved = rollouts.logprob, rollouts.sampler_logprob
    if saved is None:
        is_the_gap = is_named_as("sampler", rollouts.origin.used.get("policy", ""))
        if is_the_gap and is_named_as("policy", rollouts.origin.used.get("reference", "")):
            return Sampler(gap=_gap(policy, rollouts.ref_logprob, counted, groups, on_policy))
        return Sampler()
    scored = counted & is_scored(saved) & (densities | (saved < 1))
    if not scored.any():
        return Sampler(notes=("the sampler is not used: it has no log-prob for any counted token",))
    notes: tuple[str, ...] = ()
    if missing := int(counted.sum() - scored.sum()):
        tokens = plural(missing, "counted token")
        notes = (f"the sampler has no log-prob for {tokens}: they get a weight of 1, and no gap",)
    trainer = rollouts.origin.states.get("old", policy)
    trainer = trainer if np.isfinite(trainer[scored]).all() else policy
    gap = _gap(saved, trainer, scored, groups, on_policy)
    weighing = np.asarray(
        np.where(scored, saved, policy) if (scored != rollouts.mask).any() else saved
    )
    filler = None if densities else placeholder_in(saved, trainer, scored, "sampler")
    finding = (
        misaligned(trainer, saved, scored & ~filler.marked if filler else scored, "sampler")
        or (filler and filler.finding(scored, " The sampler is not used."))
        or _impossible_weights(rollouts, weighing, counted)
    )
    if finding is None:
        return Sampler(weighing, gap, notes=notes)
    gap = replace(gap, estimate=distrusted(gap.estimate, finding), k3=distrusted(gap.k3, finding))
    return Sampler(None, gap, finding, notes)


def _gap(sampler: Floats, trainer: Floats, scored: Floats, groups: Array, on_policy: bool) -> Gap:
    sample = gather(sampler, trainer, scored, groups, on_policy=on_policy)
    sums, tokens = sample.evidence.sums, sample.size
    total = tokens - sums.impossible + sums.ratio.total
    squares = total + sums.ratio.total + sums.ratio.squares  # those sums are of weight − 1
    auto, k3 = (measure(sample, as_estimator(name)) for name in ("auto", "k3"))
    return Gap(auto, k3, float(total / tokens), float(total**2 / squares), tokens)


def _impossible_weights(rollouts: Rollouts, sampler: Floats, counted: Floats) -> Finding | None:
    """Truncation can put the mean weight below 1, but no true sampler puts it above."""
    sums = gather(rollouts.logprob, rollouts.ref_logprob, counted, None, sampler).evidence.sums
    if not weights_are_too_high(sums):
        return None
    mean = short(float(1 + sums.weight.total / sums.tokens), 4)
    return Finding(
        "weight-mean",
        f"The mean of the weights q/sampler is {mean}, but under a true sampler it is at most 1, "
        "so the sampler is not used. Its log-probs may be from before the temperature, as vLLM's "
        "are by default, or of other tokens.",
    )
