"""The number that a trainer would log for saved rollouts."""

import math
from dataclasses import dataclass

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.recipes import Recipe
from approxkl.inference.aggregation import Clusters
from approxkl.io.fields import is_named_as
from approxkl.io.rollouts import Rollouts


@dataclass(frozen=True)
class Logged:
    value: float = math.nan
    clamped: float = math.nan  # the share of the tokens
    lack: str = ""  # what the file lacks for this to be the trainer's very number

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.clamped)


@np.errstate(all="ignore")
def logged(recipe: Recipe, rollouts: Rollouts) -> Logged:
    fields, origin, lack = _fields_of(rollouts), rollouts.origin, ""
    # A reward is computed before the update, and a loss during it.
    old = fields.get("old", fields["policy"])
    is_old = is_named_as("old", origin.used.get("policy", ""))
    q, p = fields.get("updated", fields["policy"]), fields["reference"]
    if recipe.placement == "monitor" and fields.keys() & {"old", "updated"}:
        q, p = old, q
    elif not origin.has_reference and (
        recipe.placement != "monitor" or is_named_as("sampler", origin.used["policy"])
    ):
        side = "updated policy" if recipe.placement == "monitor" else "reference"
        return Logged(lack=f"The file lacks the {side}'s log-probs.")
    elif recipe.placement == "reward":
        q = old
    elif recipe.placement == "loss" and "updated" not in fields and is_old:
        lack = "The file lacks the updated policy's log-probs, so this is for a first pass."
    sampler = None
    if recipe.weight in ("ratio", "detached"):
        sampler, lack = _sampler_for(recipe, rollouts, fields, lack)
    values = recipe(q, p, sampler_logprob=sampler).astype(float)
    lengths = rollouts.mask.reshape(len(rollouts.mask), -1).sum(axis=1)
    length = np.atleast_2d(rollouts.mask).shape[1] if recipe.aggregate.endswith("-norm") else None
    if length:
        lack += f" The file lacks the fixed length, so this divides by its width, {length}."
    value = Clusters.of(lengths[lengths > 0], recipe.aggregate, length).mean(values)[0]
    return Logged(float(value), float(recipe.clamped(q, p).mean()), lack.strip())


def _sampler_for(
    recipe: Recipe, rollouts: Rollouts, fields: dict[str, Floats], lack: str
) -> tuple[Floats | None, str]:
    """Return the log-probs that the recipe's weight divides by, and what the file lacks."""
    if not recipe.samples_by_engine and fields.keys() & {"old", "updated"}:
        return fields.get("old", fields["policy"]), lack
    is_ours = rollouts.origin.used.get("sampler", "").endswith("sampler_logprob")
    if "sampler" in fields and (recipe.samples_by_engine or is_ours):
        return np.where(np.isnan(fields["sampler"]), fields["policy"], fields["sampler"]), lack
    if recipe.samples_by_engine:
        return None, f"{lack} The file lacks the engine's log-probs, so each weight is taken as 1."
    return (
        None,
        lack
        or "The file lacks the old policy's log-probs, so each weight is 1, as on a first pass.",
    )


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
