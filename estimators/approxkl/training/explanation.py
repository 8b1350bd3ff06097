"""A recipe in words, and the number that its trainer would log for saved rollouts.

Each statement is computed from the recipe, so it holds for a user's too.

That number is computed in the file's type, from the old policy for a reward and the updated one for
a loss. The placement can change the average too: verl logs a token mean for a loss, but a mean of
sequence means for a reward.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.recipes import Recipe
from approxkl.distributions.categorical import Categorical
from approxkl.inference.clusters import Clusters
from approxkl.io.fields import is_named_as
from approxkl.io.rollouts import Rollouts
from approxkl.training.gradients import PROBE, describe_gradient, expected_gradient

_AGGREGATES = {
    "token-mean": "the mean over tokens",
    "seq-mean-token-mean": "the mean of each sequence's mean",
    "seq-mean-token-sum": "the mean of each sequence's sum",
    "seq-mean-token-sum-norm": "the mean of each sequence's sum over a fixed length",
}
_WEIGHTS = {"ratio": "q/sampler", "detached": "a detached q/sampler", "unit": "q/detach(q)"}

_STALE = Categorical([0.4, 0.45, 0.15])


def explain(recipe: Recipe) -> dict[str, str]:
    """Return a sentence or two under each heading that applies."""
    lines = {"Logs": _logs(recipe), "Gradient": _gradient(recipe), "Clamp": _clamp(recipe)}
    if not recipe.float32 and recipe.estimator == "k3" and recipe.form != "stable":
        lines["Type"] = "that of the log-probs, so 16-bit inputs lose a small KL in rounding."
    if recipe.releases:
        removed = f" The trainer was removed in {recipe.removed_in}." if recipe.removed_in else ""
        lines["Releases"] = f"{recipe.releases}.{removed}"
    if recipe.commit:
        lines["Source"] = f"commit {recipe.commit}. {recipe.note}"
    elif recipe.note:
        lines["Source"] = recipe.note
    return lines


def formula(recipe: Recipe) -> str:
    value = "|k1|" if recipe.estimator == "abs" else recipe.estimator
    steps = [f"k3 as {recipe.form}" if value == "k3" and recipe.form != "stable" else value]
    if recipe.float32:
        steps.append("in float32")
    if recipe.clip:
        steps.append(f"d clipped at ±{recipe.clip:g}")
    if recipe.weight:
        steps.append(f"times {_WEIGHTS[recipe.weight]}")
    if recipe.clamp:
        steps.append(f"result clamped at ±{recipe.clamp:g}")
    if recipe.k2_weight_cap:
        steps.append(f"with k2's gradient times min(q/sampler, {recipe.k2_weight_cap:g})")
    elif recipe.k2_gradient:
        steps.append("with k2's gradient")
    return ", ".join(steps)


def _logs(recipe: Recipe) -> str:
    bias = {
        "k1": "unbiased for KL(q‖p) where no clamp acts",
        "k3": "unbiased for KL(q‖p) where no clamp acts and q covers p",
    }.get(recipe.estimator, "biased for KL(q‖p)")
    return f"{_AGGREGATES[recipe.aggregate]} of {formula(recipe)}, where d = log r. It is {bias}."


def _gradient(recipe: Recipe) -> str:
    if recipe.placement == "monitor":
        return "none: it is only monitored."
    unclamped = replace(recipe, clip=None, clamp=None)
    fresh = expected_gradient(*PROBE, unclamped)
    descends = f"on-policy and for one token, it {describe_gradient(fresh)}."
    if recipe.placement == "reward":  # where the trainer's own objective corrects stale draws
        return f"in the reward, {descends}"
    stale = expected_gradient(*PROBE, unclamped, sampler=_STALE)
    effect = "do not change" if np.allclose(fresh, stale, rtol=0, atol=1e-5) else "bias"
    return f"as a loss, {descends} Stale draws {effect} that."


def _clamp(recipe: Recipe) -> str:
    low, high = clamp_range(recipe)
    if not np.isfinite([low, high]).all():
        return "none."
    is_flat = recipe.placement == "loss" and not recipe.k2_gradient
    effect = "under-reported and their penalty has no slope" if is_flat else "under-reported"
    return (
        f"bites above d = {high:.3g} (p is {np.exp(min(high, 700)):.3g} times q) and below "
        f"d = {low:.3g}. Those tokens are {effect}."
    )


def clamp_range(recipe: Recipe) -> tuple[float, float]:
    """Return the log-ratios between which neither the clip nor the clamp acts."""
    from scipy import optimize

    def edge(far: float) -> float:
        if not recipe.clamped(0.0, far):
            return far * np.inf
        return optimize.bisect(lambda d: 0.5 - recipe.clamped(0.0, d), 0, far, xtol=1e-9)

    return edge(-1e15), edge(1e15)


@dataclass(frozen=True)
class Logged:
    """What a trainer would log. Its numbers are NaN if the file lacks too much."""

    value: float = math.nan
    clamped: float = math.nan  # the share of the tokens
    lack: str = ""  # what the file lacks for this to be the trainer's very number

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.clamped)


@np.errstate(all="ignore")
def logged(recipe: Recipe, rollouts: Rollouts) -> Logged:
    """Compute the recipe on the log-probs that its trainer would take, in the file's own types."""
    fields, origin, lacks = _fields_of(rollouts), rollouts.origin, []
    is_monitor, policy_name = recipe.placement == "monitor", origin.used.get("policy", "")
    has_two_policies = "old" in fields or "updated" in fields
    old, updated = fields.get("old", fields["policy"]), fields.get("updated", fields["policy"])
    if is_monitor and has_two_policies:
        q, p = old, updated
    elif not origin.has_reference and not is_monitor:
        return Logged(lack="The file lacks the reference's log-probs.")
    elif not origin.has_reference and is_named_as("sampler", policy_name):
        return Logged(lack="The file lacks the updated policy's log-probs.")
    else:  # a reward is computed before the update, and a loss during it
        q, p = old if recipe.placement == "reward" else updated, fields["reference"]
    if recipe.placement == "loss" and "updated" not in fields and is_named_as("old", policy_name):
        lacks.append("the updated policy's log-probs, so this is for a first pass")

    sampler = None
    if recipe.weight in ("ratio", "detached"):
        is_ours = origin.used.get("sampler", "").endswith("sampler_logprob")
        if has_two_policies and not recipe.samples_by_engine:
            sampler = old
        elif "sampler" in fields and (recipe.samples_by_engine or is_ours):
            sampler = np.where(np.isnan(fields["sampler"]), fields["policy"], fields["sampler"])
        elif recipe.samples_by_engine:
            lacks.append("the engine's log-probs, so each weight is taken as 1")
        elif not lacks:
            lacks.append("the old policy's log-probs, so each weight is 1, as on a first pass")

    length = None
    if recipe.aggregate.endswith("-norm"):
        length = np.atleast_2d(rollouts.mask).shape[1]
        lacks.append(f"the fixed length, so this divides by its width, {length}")
    values = recipe(q, p, sampler_logprob=sampler).astype(float)
    lengths = rollouts.mask.reshape(len(rollouts.mask), -1).sum(axis=1)
    value = Clusters.of(lengths[lengths > 0], recipe.aggregate, length).mean(values)[0]
    lack = " ".join(f"The file lacks {what}." for what in lacks)
    return Logged(float(value), float(recipe.clamped(q, p).mean()), lack)


def _fields_of(rollouts: Rollouts) -> dict[str, Floats]:
    """Return the counted values by role, in the types that the file has them in."""
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

    sides = {"policy": rollouts.logprob, "reference": rollouts.ref_logprob}
    sides |= {"sampler": rollouts.sampler_logprob, **rollouts.origin.states}
    types = {role: name for role, name in rollouts.origin.stored_as.items() if "float" in name}
    return {
        role: values[rollouts.mask].astype(types.get(role, values.dtype))
        for role, values in sides.items()
        if values is not None
    }
