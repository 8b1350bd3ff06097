"""scipy.stats distributions: the frozen ones with `rvs`, and the newer random variables."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl.distributions.base import Distribution, Outline, Seed, Shape, Space
from approxkl.distributions.gaussian import MultivariateNormal, Normal
from approxkl.distributions.mixture import Mixture

ONE_TURN = (-math.pi, math.pi)  # where a von Mises is drawn; its formula repeats for ever


def convert(given: Any) -> Distribution:
    """Return one of ours where that has closed forms, and otherwise a wrapper."""
    name = type(getattr(given, "dist", given)).__name__
    if name == "Mixture":
        return Mixture([convert(one) for one in given.components], given.weights)
    if name == "multivariate_normal_frozen":
        if given.dim == 1:  # its draws are plain numbers
            return Normal(given.mean[0], math.sqrt(given.cov[0, 0]))
        return MultivariateNormal(given.mean, given.cov)
    wrapped = FromScipy(given)
    if name == "norm_gen":
        return Normal(given.mean(), given.std())
    if name in ("Normal", "StandardNormal"):
        return Normal(given.mean(), given.standard_deviation())
    return wrapped


class FromScipy(Distribution):
    _given: Any
    _name: str
    _support: tuple[float, float] | None  # None if an outcome is more than one number

    def __init__(self, given: Any) -> None:
        name, support = type(getattr(given, "dist", given)).__name__, None
        self._freeze(_given=given, _name=name)
        try:
            if hasattr(given, "support"):
                support = _checked_support(*given.support())
            if getattr(getattr(given, "dist", None), "name", "") == "vonmises":
                support = ONE_TURN
            shape = self._draw(2, np.random.default_rng(0)).shape[1:]
        except TypeError:
            raise ValueError(
                "it has no parameters yet: freeze it, as in scipy.stats.t(3)"
            ) from None
        # The newer interface offers both logpdf and logpmf, so only its class tells.
        is_discrete = not hasattr(given, "logpdf") or any(
            base.__name__ == "DiscreteDistribution" for base in type(given).__mro__
        )
        self._freeze(_support=support, _space=Space(shape, is_discrete))

    def sample(self, shape: Shape = (), *, rng: Seed = None) -> Floats:
        assert self._space
        shape = np.broadcast_shapes(shape)
        return self._draw(math.prod(shape), np.random.default_rng(rng)).reshape(
            shape + self._space.shape
        )

    def logprob(self, x: Array) -> Floats:
        assert self._space
        given, x = self._given, to_numpy(x).astype(float)
        shape = x.shape[: x.ndim - len(self._space.shape)]
        x = x.reshape(-1, *self._space.shape)
        if self._name == "laplace_gen":  # SciPy takes the log of a density that underflows
            scale = given.std() / math.sqrt(2)
            return np.reshape(-np.abs(x - given.mean()) / scale - math.log(2 * scale), shape)
        if self._name in ("dirichlet_frozen", "wishart_frozen", "invwishart_frozen"):
            x = np.maximum(x, 1e-308) if self._name == "dirichlet_frozen" else x  # as it may draw 0
            x = np.moveaxis(x, 0, -1)  # these take their draws along the last axis
        logs = given.logpmf(x) if self._space.is_discrete else given.logpdf(x)
        if self._support == ONE_TURN:
            logs = np.where(np.abs(x) <= math.pi, logs, -math.inf)
        return np.asarray(logs, float).reshape(shape)

    def _draw(self, size: int, rng: np.random.Generator) -> Floats:
        if hasattr(self._given, "rvs"):
            return np.asarray(self._given.rvs(size=size, random_state=rng))
        return np.asarray(self._given.sample(size, rng=rng))

    def _outline(self) -> Outline:
        family = getattr(self._given, "dist", self._given)
        if self._support and hasattr(family, "xk"):  # from rv_discrete(values=…)
            return Outline(family.xk + (self._support[0] - family.xk[0]), is_complete=True)
        outline = super()._outline()
        return replace(outline, supports=(self._support,)) if self._support else outline


def _checked_support(low: Any, high: Any) -> tuple[float, float]:
    if np.ndim(low):
        raise ValueError(
            "its parameters are arrays, so it is a batch of distributions: give one at a time, or "
            "MultivariateNormal(mean, std=std) for a diagonal Gaussian"
        )
    if not low <= high:
        raise ValueError("scipy.stats does not accept its parameters: check their ranges")
    return float(low), float(high)
