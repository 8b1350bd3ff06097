"""torch.distributions objects, copied to float64 on the CPU."""

import math
import sys
import threading
from dataclasses import replace
from typing import Any

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl.distributions import from_scipy
from approxkl.distributions.base import Distribution, Outline, Seed, Shape, Space
from approxkl.distributions.categorical import Categorical
from approxkl.distributions.continuous_bernoulli import ContinuousBernoulli
from approxkl.distributions.gaussian import MAX_DIMENSION, MultivariateNormal, Normal
from approxkl.distributions.mixture import Mixture
from approxkl.distributions.torch_copy import in_float64, is_from_probs

_GENERATOR = threading.Lock()  # torch.distributions can draw only from the global one


def convert(given: Any) -> Distribution:
    """Return one of ours where that has closed forms, and otherwise a wrapper."""
    if given.batch_shape:
        raise ValueError(
            f"it is a batch of distributions, of shape {tuple(given.batch_shape)}: give one, or "
            "wrap it in torch.distributions.Independent to take the batch as one outcome"
        )
    copied = in_float64(given)
    converted = _as_ours(copied) or FromTorch(copied)
    converted._freeze(_in_torch=copied)
    return converted


def _as_ours(copied: Any) -> Distribution | None:
    from scipy import stats

    known, kind = sys.modules["torch"].distributions, type(copied)
    if kind is known.Normal:
        return Normal(copied.loc, copied.scale)
    if kind is known.Categorical:
        return Categorical(logits=copied.logits)
    if kind is known.Bernoulli and is_from_probs(copied):
        return Categorical([1 - float(copied.probs), float(copied.probs)])
    if kind is known.Bernoulli:
        return Categorical(logits=[0, float(copied.logits)])
    if kind is known.ContinuousBernoulli:
        return ContinuousBernoulli(float(copied.logits))
    if kind is known.Geometric and not is_from_probs(copied) and copied.logits > 10:
        # Its log_prob takes 1 − probs, which has few digits left there, and then none.
        return FromTorch(known.NegativeBinomial(1, logits=-copied.logits, validate_args=False))
    # torch's own log_prob clamps the zeros of the first, and refuses float64 for the second.
    if kind is known.Binomial and is_from_probs(copied) and float(copied.probs) in (0, 1):
        return from_scipy.convert(stats.binom(int(copied.total_count), float(copied.probs)))
    if kind.__name__ == "GeneralizedPareto":
        parameters = map(float, (copied.concentration, copied.loc, copied.scale))
        return from_scipy.convert(stats.genpareto(*parameters))
    if kind is known.MixtureSameFamily and not copied.event_shape:
        weights = to_numpy(copied.mixture_distribution.probs)
        parts = (in_float64(copied.component_distribution, at) for at in range(weights.size))
        return Mixture([convert(part) for part in parts], weights)
    if len(copied.event_shape) != 1 or copied.event_shape[0] > MAX_DIMENSION:
        return None
    if kind is known.MultivariateNormal:
        return MultivariateNormal(copied.loc, copied.scale_tril @ copied.scale_tril.T)
    if kind is known.LowRankMultivariateNormal:
        return MultivariateNormal(copied.loc, copied.covariance_matrix)
    if kind is known.Independent and type(copied.base_dist) is known.Normal:
        return MultivariateNormal(copied.mean, std=copied.stddev)
    return None


def before_shared_transforms(*sides: Distribution) -> list[Any]:
    """Return the base distributions, if each side is one of them under the same bijections."""
    given = [side._in_torch for side in sides]
    if not all(hasattr(one, "transforms") for one in given):
        return []
    known = sys.modules["torch"].distributions
    is_shared = all(
        type(one).log_prob is known.TransformedDistribution.log_prob
        and one.transforms == given[0].transforms
        for one in given
    )
    is_bijection = all(transform.bijective for transform in given[0].transforms)
    return [one.base_dist for one in given] if is_shared and is_bijection else []


class FromTorch(Distribution):
    _given: Any

    def __init__(self, given: Any) -> None:
        self._freeze(
            _given=given, _space=Space(tuple(given.event_shape), given.support.is_discrete)
        )

    def sample(self, shape: Shape = (), *, rng: Seed = None) -> Floats:
        return _seeded(self._given, np.broadcast_shapes(shape), rng)

    def logprob(self, x: Array) -> Floats:
        import torch

        points = torch.tensor(to_numpy(x), dtype=torch.float64)
        with torch.no_grad():
            logs, is_inside = self._given.log_prob(points), self._given.support.check(points)
        if not self._given.event_shape:  # some claim too wide a support
            low, high = _support(self._given)
            is_inside = is_inside & (points >= low) & (points <= high)
        return np.where(to_numpy(is_inside), to_numpy(logs), -math.inf)

    def _outline(self) -> Outline:
        return replace(super()._outline(), supports=(_support(self._given),))


def _seeded(given: Any, shape: tuple[int, ...], rng: Seed) -> Floats:
    import torch

    seed = int(np.random.default_rng(rng).integers(1 << 63))
    with _GENERATOR, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return to_numpy(given.sample(shape)).astype(float)


def _support(given: Any) -> tuple[float, float]:
    import torch

    if isinstance(given, torch.distributions.VonMises):
        return from_scipy.ONE_TURN
    if type(given).support is torch.distributions.TransformedDistribution.support:
        ends = torch.tensor(_support(given.base_dist), dtype=torch.float64)
        for transform in given.transforms:
            ends = transform(ends)
        return min(ends.tolist()), max(ends.tolist())
    low = getattr(given.support, "lower_bound", -math.inf)
    return float(low), float(getattr(given.support, "upper_bound", math.inf))
