"""The exact gradient of a penalty in q's logits, by enumeration.

One draw x gives the gradient c(x) × ∇log q(x), and ∇log q(x) is x's one-hot vector less q.
Estimator, placement and weight decide only the factor c.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl._core.checks import PLACEMENTS, WEIGHTS, Placement, Weight
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.catalog.functions import MILD
from approxkl.catalog.selection import EstimatorLike, as_estimator
from approxkl.distributions.base import ExactnessWarning
from approxkl.distributions.categorical import Categorical, CategoricalPair
from approxkl.distributions.markov import MarkovPair
from approxkl.distributions.pairing import DistributionLike, pair_of

_LARGEST = 80.0  # a log-ratio whose r fits even float32


@dataclass(frozen=True)
class Penalty:
    """An estimator as it is used in training."""

    estimator: Estimator
    placement: Placement = "loss"
    weight: Weight | None = None

    @classmethod
    def of(
        cls, estimator: Estimator, placement: Placement | None = None, weight: Weight | None = None
    ) -> Penalty:
        """Check that it can serve. What is not given is the recipe's own, or else a plain loss."""
        estimator.require_per_draw("a gradient")
        if estimator.is_random:
            raise ValueError(f"{estimator.title} is random, so it has no exact gradient")
        recipe = estimator.recipe
        if placement is None:
            placement = recipe.placement if recipe else "loss"
        placement = checks.choice("placement", placement, PLACEMENTS)
        if placement == "loss" and not recipe:
            estimator.slope(MILD)  # which raises if it has none
        if weight is not None:
            weight = checks.choice("weight", weight, WEIGHTS)
        elif recipe:
            weight = recipe.weight
        return cls(estimator, placement, weight)

    @property
    def corrects(self) -> bool:
        """Tell whether its weight is q/sampler in value, which makes up for stale draws."""
        return self.weight in ("ratio", "detached")

    def factor(self, draws: Draws, log_weight: Floats) -> Floats:
        """Return c, by which each draw's ∇log q is multiplied. `log_weight` is log(q/sampler)."""
        if self.placement == "monitor":
            return np.zeros_like(draws.log_ratio)
        if self.estimator.recipe:  # its clamp may come after its weight
            recipe = replace(self.estimator.recipe, weight=self.weight, float32=False)
            term = recipe.slope if self.placement == "loss" else recipe
            return np.asarray(term(0.0, draws.log_ratio, sampler_logprob=-log_weight))
        weight = np.exp(log_weight) if self.corrects else 1.0
        if self.placement == "reward":
            return weight * self.estimator.values(draws)
        slope = weight * self.estimator.slope(draws)
        if self.weight in (None, "detached"):
            return slope
        # For k3 the two terms are −r and r. Where r is huge, what is left of them is rounding.
        total = slope + weight * self.estimator.values(draws)
        return np.where(np.abs(total) < 1e-9 * np.abs(slope), 0.0, total)


def expected_gradient(
    q: DistributionLike,
    p: DistributionLike,
    estimator: EstimatorLike,
    *,
    placement: Placement | None = None,
    weight: Weight | None = None,
    sampler: DistributionLike = None,
) -> Floats:
    """Return the expected gradient of a KL penalty in q's logits, exactly.

    Parameters
    ----------
    q, p
        Categoricals, or Markov policies on q's own draws. For those, a loss is summed over the
        tokens, and a reward is charged to its token and all earlier ones; so k1 in the reward gives
        the gradient of the sequence KL.
    estimator
        A name such as "k3", a recipe or its name, a function of `(logprob, ref_logprob)`, or a
        table such as `{"name": "capped", "cap": 4}`. A function in torch or jax is differentiated
        by autograd, and one in NumPy numerically.
    placement
        As a "loss", weight × k is differentiated. As a "reward", it multiplies ∇log q. The default
        is a recipe's own placement, and otherwise "loss".
    weight
        q/sampler with a gradient ("ratio"), the same without one ("detached"), or 1 with the
        gradient of log q ("unit"). The default is a recipe's own weight, and otherwise none.
    sampler
        Where the draws come from, if not from q.

    Returns
    -------
    An array of the shape of q's logits.

    Examples
    --------
    >>> import approxkl as akl
    >>> q, p = akl.Categorical([0.8, 0.2]), akl.Categorical([0.5, 0.5])
    >>> akl.expected_gradient(q, p, akl.k3)  # q − p, which is the gradient of KL(p‖q)
    array([ 0.3, -0.3])
    """
    pair, penalty = pair_of(q, p, sampler), Penalty.of(as_estimator(estimator), placement, weight)
    if isinstance(pair, MarkovPair) and pair.sampler == pair.q:
        return _warn_of_nan(_over_sequences(pair, penalty))
    return _warn_of_nan(gradient_moments(pair, penalty)[0])


def gradient_variance(
    q: DistributionLike,
    p: DistributionLike,
    estimator: EstimatorLike,
    *,
    placement: Placement | None = None,
    weight: Weight | None = None,
    sampler: DistributionLike = None,
) -> Floats:
    """Return the variance of one draw's gradient of a KL penalty, exactly.

    Parameters
    ----------
    q, p
        Categoricals.
    estimator
        A name such as "k3", a recipe or its name, a function of `(logprob, ref_logprob)`, or a
        table such as `{"name": "capped", "cap": 4}`. A function in torch or jax is differentiated
        by autograd, and one in NumPy numerically.
    placement
        As a "loss", weight × k is differentiated. As a "reward", it multiplies ∇log q. The default
        is a recipe's own placement, and otherwise "loss".
    weight
        q/sampler with a gradient ("ratio"), the same without one ("detached"), or 1 with the
        gradient of log q ("unit"). The default is a recipe's own weight, and otherwise none.
    sampler
        Where the draws come from, if not from q.

    Returns
    -------
    An array with a variance for each of q's logits.

    Examples
    --------
    >>> import approxkl as akl
    >>> q, p = akl.Categorical([0.8, 0.2]), akl.Categorical([0.5, 0.5])
    >>> akl.gradient_variance(q, p, "k1")
    array([0.16, 0.16])
    """
    penalty = Penalty.of(as_estimator(estimator), placement, weight)
    return _warn_of_nan(gradient_moments(pair_of(q, p, sampler), penalty)[1])


def _warn_of_nan(result: Floats) -> Floats:
    if np.isnan(result).any():
        message = "the penalty or its slope is not finite for a token that is drawn, so this is NaN"
        warnings.warn(message, ExactnessWarning, stacklevel=3)
    return result


def _weighted_factors(
    penalty: Penalty, log_ratio: Floats, logprob: Floats, ref_logprob: Floats, sampler: Floats
) -> tuple[Floats, Floats]:
    """Return sampler × c and sampler × c², for each token."""
    log_weight, chance = logprob - sampler, np.exp(sampler)
    factor = penalty.factor(Draws(log_ratio, (logprob, ref_logprob)), log_weight)
    first, second = chance * factor, chance * factor * factor
    is_far = ~np.isfinite(factor) & (log_ratio > _LARGEST) & (log_ratio < math.inf)
    if is_far.any():
        # Where r overflows, c is either far below r or in proportion to it. So take c where r
        # still fits, and let p carry the rest of r, without adding it to a masked logit.
        per_r = penalty.factor(Draws.at(np.array([_LARGEST])), np.zeros(1))[0] / math.exp(_LARGEST)
        drawn_by = logprob if penalty.corrects else sampler  # under q/sampler, the mean is q's own
        mass = np.exp((drawn_by - logprob) + ref_logprob)
        scaled = per_r * mass if abs(per_r) > 1e-4 else 0 * chance
        first = np.where(is_far, scaled, first)
        second = np.where(is_far, np.exp(2 * np.log(np.abs(scaled)) - sampler), second)
    is_drawn = sampler > -math.inf
    return np.where(is_drawn, first, 0.0), np.where(is_drawn, second, 0.0)


@np.errstate(all="ignore")
def gradient_moments(pair: object, penalty: Penalty) -> tuple[Floats, Floats]:
    """Return the mean and the variance of one draw's gradient, for each of q's logits."""
    if not isinstance(pair, CategoricalPair):
        raise ValueError(
            "gradients need a categorical pair; expected_gradient also takes Markov policies "
            "on-policy"
        )
    drawn, q = pair.sampler.logprobs > -math.inf, pair.q.probs
    if np.isneginf(pair.q.logprobs[drawn]).any():
        raise ValueError(
            "the sampler draws a token whose logit in q is -inf, where there is no gradient"
        )
    sides = pair.q.logprobs, pair.p.logprobs, pair.sampler.logprobs
    first, second = _weighted_factors(penalty, pair.log_ratio, *sides)
    mean = first - q * first.sum()
    if second.sum() == math.inf:  # every logit but a masked one feels that draw
        return mean, np.where((q > 0) | (second == math.inf), math.inf, second)
    square = (1 - q) ** 2 * second + q**2 * (second.sum() - second)
    return mean, np.maximum(square - mean**2, 0)


@np.errstate(all="ignore")
def _over_sequences(pair: MarkovPair, penalty: Penalty) -> Floats:
    """Sum the gradient from the last step back, so that a reward reaches the tokens before it."""
    q, possible = pair.q.probs, pair.q._reachable()
    sides = pair.q.logprobs, pair.p.logprobs, pair.q.logprobs
    own = np.where(possible, _weighted_factors(penalty, pair.log_ratio, *sides)[0], 0.0)
    gradient, to_come = np.zeros_like(q), np.zeros(len(q))
    for visits in pair.q._visits()[::-1]:
        charged = own + q * to_come
        gradient += visits[:, None] * (charged - q * charged.sum(axis=1, keepdims=True))
        if penalty.placement == "reward":
            to_come = charged.sum(axis=1)
            to_come[0] = 0  # token 0 ends the sequence
    return gradient


# A pair on which no usual clamp acts, and on which the candidates below differ.
PROBE = Categorical([0.5, 0.3, 0.2]), Categorical([0.3, 0.3, 0.4])


def describe_gradient(gradient: Floats) -> str:
    """Say what a gradient on `PROBE` descends, to complete "its gradient …"."""
    q, p = PROBE
    own, swapped = expected_gradient(q, p, "k1", placement="reward"), q.probs - p.probs
    candidates = {
        "descends KL(q‖p)": own,
        "descends KL(p‖q), not KL(q‖p)": swapped,
        "is zero on average, so it adds only noise": 0 * own,
        "descends KL(q‖p) − KL(p‖q), which is no divergence": own - swapped,
        "ascends KL(q‖p)": -own,
    }
    for meaning, candidate in candidates.items():
        if np.allclose(gradient, candidate, rtol=0, atol=1e-5):
            return meaning
    return "descends neither KL(q‖p) nor KL(p‖q)"


def angle_between(first: Floats, second: Floats) -> float:
    """Return degrees, or NaN if a vector is 0 but for rounding. Small angles keep their digits."""
    lengths = float(np.linalg.norm(first)), float(np.linalg.norm(second))
    if not 0 < 1e-10 * max(lengths) < min(lengths):
        return math.nan
    first, second = first / lengths[0], second / lengths[1]
    angle = 2 * math.atan2(np.linalg.norm(first - second), np.linalg.norm(first + second))
    return round(math.degrees(angle), 9)
