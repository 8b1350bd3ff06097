"""Distributions made from other objects: a user's own, one from scipy.stats, or several mixed.

Each wrapper gives the quadrature what the object knows of where its mass is, and mends what the
object would get wrong there. torch's are in `torch_adapter`, which alone imports torch.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl.distributions.base import Distribution, Interval, Outline, Shape, Space
from approxkl.distributions.categorical import MAX_VOCABULARY
from approxkl.distributions.gaussian import MultivariateNormal, Normal

ONE_TURN = (-math.pi, math.pi)  # where a von Mises is drawn; its formula repeats for ever


class Custom(Distribution):
    """A user's object. Its draws reach its own `logprob` as they are, so they may be anything."""

    _given: Any
    _is_known_normalised = False

    def __init__(self, given: Any) -> None:
        self._freeze(_given=given)
        first, second = (self.logprob(self.sample((8,), rng=0)) for _ in range(2))
        if not np.array_equal(first, second, equal_nan=True):
            raise ValueError("its sample gives new draws for the same rng: draw from rng alone")

    def _sample(self, shape: Shape, rng: np.random.Generator) -> Floats:
        draws: Floats = self._call("sample", shape, rng=rng)
        return draws

    def logprob(self, x: Array) -> Floats:
        logs = to_numpy(self._call("logprob", x)).astype(float)
        if logs.shape[:1] != (len(x),) or logs.ndim > 1:
            raise ValueError(
                f"logprob returned shape {logs.shape} for {len(x)} draws: give one for each"
            )
        return logs

    def _logprob_anywhere(self, x: Array) -> Floats:
        is_count = isinstance(x, np.ndarray) and self._space and self._space.is_discrete
        return self.logprob(x.astype(self._draw_type) if is_count else x)

    def _outline(self) -> Outline:
        """A table of counts cannot be asked about other counts, so see if those drawn are all."""
        if self._space and self._space.is_discrete:
            draws = to_numpy(self.sample((100_000,), rng=0)).astype(float)
            if np.ptp(draws) < MAX_VOCABULARY:
                counts = np.arange(draws.min(), draws.max() + 1)
                if abs(np.exp(self._logprob_anywhere(counts)).sum() - 1) < 1e-13:
                    return Outline(counts, is_complete=True)
        return super()._outline()

    @cached_property
    def _draw_type(self) -> Any:
        """Counts are passed as integers if they are drawn as such, since they may index a table."""
        return np.int64 if to_numpy(self.sample((2,), rng=0)).dtype.kind in "iu" else float

    @cached_property
    def _space(self) -> Space | None:
        try:
            return super()._space
        except ValueError:  # its outcomes are not numbers
            return None

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return getattr(self._given, method)(*arguments, **options)
        except Exception as error:
            name = f"{type(self._given).__name__}.{method}"
            raise ValueError(f"{name} failed: {type(error).__name__}: {error}") from error


class Mixture(Distribution):
    """A weighted mixture of distributions, of any families."""

    components: tuple[Distribution, ...]
    weights: Floats
    _space: Space

    def __init__(self, components: Sequence[Distribution], weights: Array) -> None:
        weights = np.array(weights, float)
        if weights.shape != (len(components),):
            raise ValueError(f"give one weight for each of the {len(components)} components")
        if not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
            raise ValueError("weights must be 0 or more, and not all 0")
        spaces = {one._space for one in components}
        if len(spaces) > 1 or None in spaces:
            raise ValueError("the components must have outcomes of one shape, all discrete or none")
        kept = tuple(one for one, weight in zip(components, weights, strict=True) if weight)
        self._freeze(
            components=kept,
            weights=weights[weights > 0] / weights.sum(),
            _space=spaces.pop(),
            _is_known_normalised=all(one._is_known_normalised for one in kept),
        )

    def _sample(self, shape: Shape, rng: np.random.Generator) -> Floats:
        which = np.asarray(rng.choice(len(self.components), shape, p=self.weights))
        draws = np.empty(which.shape + self._space.shape)
        for index, one in enumerate(self.components):
            is_chosen = which == index
            if is_chosen.any():
                draws[is_chosen] = to_numpy(one.sample((int(is_chosen.sum()),), rng=rng))
        return draws

    def logprob(self, x: Array) -> Floats:
        parts = zip(self.components, np.log(self.weights), strict=True)
        return np.asarray(np.logaddexp.reduce([one._logprob_anywhere(x) + w for one, w in parts]))

    def _outline(self) -> Outline:
        # Each component brings its own landmarks, however little weight it has.
        parts = [one._outline() for one in self.components]
        return Outline(
            np.unique(np.concatenate([part.landmarks for part in parts])),
            tuple(dict.fromkeys(support for part in parts for support in part.supports)),
            all(part.is_complete for part in parts),
        )


def from_scipy(given: Any) -> Distribution:
    """Return one of ours where that has closed forms, and otherwise a wrapper."""
    name = type(getattr(given, "dist", given)).__name__
    if name == "Mixture":
        return Mixture([from_scipy(one) for one in given.components], given.weights)
    if name == "multivariate_normal_frozen":
        if given.dim == 1:  # its draws are plain numbers
            return Normal(given.mean[0], math.sqrt(given.cov[0, 0]))
        return MultivariateNormal(given.mean, given.cov)
    wrapped = FromScipy(given, name)  # which checks a Gaussian's parameters too
    if name == "norm_gen":
        return Normal(given.mean(), given.std())
    if name in ("Normal", "StandardNormal"):
        return Normal(given.mean(), given.standard_deviation())
    return wrapped


class FromScipy(Distribution):
    """A frozen distribution, which has `rvs`, or one of the newer random variables."""

    _given: Any
    _name: str  # of its family's class
    _space: Space

    def __init__(self, given: Any, name: str) -> None:
        self._freeze(_given=given, _name=name)
        try:
            if hasattr(given, "support"):
                self._freeze(_support=_checked_support(*given.support()))
            shape = self._draw(2, np.random.default_rng(0)).shape[1:]
        except TypeError:
            message = "it has no parameters yet: freeze it, as in scipy.stats.t(3)"
            raise ValueError(message) from None
        if getattr(getattr(given, "dist", None), "name", "") == "vonmises":
            self._freeze(_support=ONE_TURN)
        # The newer interface offers both logpdf and logpmf, so only its class tells.
        bases = [base.__name__ for base in type(given).__mro__]
        is_discrete = not hasattr(given, "logpdf") or "DiscreteDistribution" in bases
        self._freeze(_space=Space(shape, is_discrete))

    def _sample(self, shape: Shape, rng: np.random.Generator) -> Floats:
        return self._draw(math.prod(shape), rng).reshape(shape + self._space.shape)

    def _draw(self, size: int, rng: np.random.Generator) -> Floats:
        if hasattr(self._given, "rvs"):
            return np.asarray(self._given.rvs(size=size, random_state=rng))
        return np.asarray(self._given.sample(size, rng=rng))

    def logprob(self, x: Array) -> Floats:
        given, x = self._given, to_numpy(x).astype(float)
        shape = x.shape[: x.ndim - len(self._space.shape)]
        x = x.reshape(-1, *self._space.shape)
        if self._name == "laplace_gen":  # SciPy takes the log of a density that underflows
            scale = given.std() / math.sqrt(2)
            return np.reshape(-np.abs(x - given.mean()) / scale - math.log(2 * scale), shape)
        if self._name == "dirichlet_frozen":  # it may draw a 0, which it then refuses
            x = np.maximum(x, 1e-308)
        if self._name in ("dirichlet_frozen", "wishart_frozen", "invwishart_frozen"):
            x = np.moveaxis(x, 0, -1)  # these take their draws along the last axis
        logs = given.logpmf(x) if self._space.is_discrete else given.logpdf(x)
        if self._support == ONE_TURN:
            logs = np.where(np.abs(x) <= math.pi, logs, -math.inf)
        return np.asarray(logs, float).reshape(shape)

    def _outline(self) -> Outline:
        family = getattr(self._given, "dist", self._given)
        if hasattr(family, "xk"):  # from rv_discrete(values=…)
            return Outline(family.xk + (self._support[0] - family.xk[0]), is_complete=True)
        return super()._outline()


def _checked_support(low: Any, high: Any) -> Interval:
    if np.ndim(low):
        raise ValueError(
            "its parameters are arrays, so it is a batch of distributions: give one at a time, or "
            "MultivariateNormal(mean, std=std) for a diagonal Gaussian"
        )
    if not low <= high:
        raise ValueError("scipy.stats does not accept its parameters: check their ranges")
    return float(low), float(high)
