"""torch.distributions objects. This module is imported only once one is given.

torch is made for training, not for exact answers, so three things are done here.

- A distribution is copied to float64 on the CPU. Widening each tensor is not enough: what torch
  derived in float32, such as normalised logits, is good to 1e-7, and a small KL is smaller.
- Where torch clamps a probability near 0 or 1, one of ours or of SciPy's takes its place.
- torch's own formulas for the KL are believed only once they have been checked.
"""

import copy
import math
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import distributions as td

from approxkl._arrays import Array, Floats, to_numpy
from approxkl.distributions.adapters import ONE_TURN, Mixture, from_scipy
from approxkl.distributions.base import Distribution, Interval, Shape, Space
from approxkl.distributions.categorical import Categorical
from approxkl.distributions.gaussian import MAX_DIMENSION, MultivariateNormal, Normal
from approxkl.distributions.quadrature import agree

_GENERATOR = threading.Lock()  # torch.distributions can draw only from the global one


def from_torch(given: Any) -> Distribution:
    """Return one of ours where that has closed forms, and otherwise a wrapper."""
    if given.batch_shape:
        raise ValueError(
            f"it is a batch of distributions, of shape {tuple(given.batch_shape)}: give one, or "
            "wrap it in torch.distributions.Independent to take the batch as one outcome"
        )
    copied = _in_float64(given)
    converted = _as_ours(copied) or FromTorch(copied)
    converted._freeze(_in_torch=copied)
    return converted


def _as_ours(copied: Any) -> Distribution | None:
    kind = type(copied)
    if kind is td.Normal:
        return Normal(copied.loc, copied.scale)
    if kind is td.Categorical:
        return Categorical(logits=copied.logits)
    if kind is td.Bernoulli and _is_from_probs(copied):
        return Categorical([1 - float(copied.probs), float(copied.probs)])
    if kind is td.Bernoulli:
        return Categorical(logits=[0, float(copied.logits)])
    if kind is td.ContinuousBernoulli:
        return ContinuousBernoulli(float(copied.logits))
    if kind is td.Geometric and not _is_from_probs(copied) and copied.logits > 10:
        # Its log_prob takes 1 − probs, which has few digits left there, and then none.
        return FromTorch(td.NegativeBinomial(1, logits=-copied.logits, validate_args=False))
    # torch's own log_prob clamps the zeros of the first, and refuses float64 for the second.
    if kind is td.Binomial and _is_from_probs(copied) and float(copied.probs) in (0, 1):
        return from_scipy(stats.binom(int(copied.total_count), float(copied.probs)))
    if kind.__name__ == "GeneralizedPareto":
        parameters = map(float, (copied.concentration, copied.loc, copied.scale))
        return from_scipy(stats.genpareto(*parameters))
    if kind is td.MixtureSameFamily and not copied.event_shape:
        weights = to_numpy(copied.mixture_distribution.probs)
        parts = (_in_float64(copied.component_distribution, at) for at in range(weights.size))
        return Mixture([from_torch(part) for part in parts], weights)
    if len(copied.event_shape) != 1 or copied.event_shape[0] > MAX_DIMENSION:
        return None
    if kind is td.MultivariateNormal:
        return MultivariateNormal(copied.loc, copied.scale_tril @ copied.scale_tril.T)
    if kind is td.LowRankMultivariateNormal:
        return MultivariateNormal(copied.loc, copied.covariance_matrix)
    if kind is td.Independent and type(copied.base_dist) is td.Normal:
        return MultivariateNormal(copied.mean, std=copied.stddev)
    return None


class FromTorch(Distribution):
    _given: Any

    def __init__(self, given: Any) -> None:
        space = Space(tuple(given.event_shape), given.support.is_discrete)
        self._freeze(_given=given, _space=space)

    def _sample(self, shape: Shape, rng: np.random.Generator) -> Floats:
        seed = int(rng.integers(1 << 63))
        with _GENERATOR, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return to_numpy(self._given.sample(shape)).astype(float)

    def logprob(self, x: Array) -> Floats:
        points = torch.tensor(to_numpy(x), dtype=torch.float64)
        with torch.no_grad():
            logs, is_inside = self._given.log_prob(points), self._given.support.check(points)
        if self._is_univariate:  # some claim too wide a support
            low, high = self._support
            is_inside = is_inside & (points >= low) & (points <= high)
        return np.where(to_numpy(is_inside), to_numpy(logs), -math.inf)

    @cached_property
    def _support(self) -> Interval:  # type: ignore[override]
        return _support_of(self._given)


def _support_of(given: Any) -> Interval:
    if isinstance(given, td.VonMises):
        return ONE_TURN
    if type(given).support is td.TransformedDistribution.support:
        ends = torch.tensor(_support_of(given.base_dist), dtype=torch.float64)
        for transform in given.transforms:
            ends = transform(ends)
        return min(ends.tolist()), max(ends.tolist())
    low = getattr(given.support, "lower_bound", -math.inf)
    return float(low), float(getattr(given.support, "upper_bound", math.inf))


class ContinuousBernoulli(Distribution):
    """A density on [0, 1] in proportion to exp(logit × x): an exponential from one of the ends.

    torch clamps its normaliser, and is wrong beyond a logit of 36.
    """

    logit: float
    _support = (0.0, 1.0)
    _space = Space((), is_discrete=False)

    def __init__(self, logit: float) -> None:
        self._freeze(logit=logit or 1e-100)  # 0 would give 0/0

    def _sample(self, shape: Shape, rng: np.random.Generator) -> Floats:
        rate, uniform = abs(self.logit), rng.random(shape)
        return self._from_peak(-np.log1p(uniform * math.expm1(-rate)) / rate)

    def logprob(self, x: Array) -> Floats:
        rate, x = abs(self.logit), to_numpy(x).astype(float)
        logs = math.log(rate / -math.expm1(-rate)) - rate * self._from_peak(x)
        return np.where((x >= 0) & (x <= 1), logs, -math.inf)

    def _from_peak(self, x: Floats) -> Floats:
        return 1 - x if self.logit > 0 else x


def _in_float64(value: Any, component: int | None = None) -> Any:
    """Copy without the graph; one `component` alone, if that is given for a batch."""
    if isinstance(value, torch.Tensor):
        is_batch = component is not None and value.ndim and len(value) > 1
        copied = (value[component] if is_batch else value).detach().cpu().clone()
        return copied.double() if copied.is_floating_point() else copied
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).cpu().double()
    if type(value) in (list, tuple):
        return type(value)(_in_float64(part, component) for part in value)
    if not isinstance(value, td.Distribution | td.Transform):
        return None if isinstance(value, weakref.ref) else value
    state = dict(vars(value))
    if "_inv" in state and type(value).__name__ != "_InverseTransform":
        state["_inv"] = None  # a cached inverse, which points back at this transform
    clone = object.__new__(type(value))
    vars(clone).update({name: _in_float64(part, component) for name, part in state.items()})
    if isinstance(value, td.Distribution):
        clone._validate_args = False  # a point outside the support is no error here
        clone._batch_shape = value.batch_shape if component is None else value.batch_shape[1:]
        _derive_again(value, clone)
    return clone


def _is_from_probs(given: Any) -> bool:
    """Tell which of probs and logits was given. torch derives the other, and clamps its zeros."""
    state = vars(given)
    if "probs" not in state or "logits" not in state:
        return "probs" in state
    probs, logits = state["probs"], state["logits"]
    if (((probs == 0) & (logits > -40)) | ((probs == 1) & (logits > 1) & (logits < 16))).any():
        return True
    first = next(name for name in state if name in ("probs", "logits"))
    return bool(state.get("_param", state[first]) is probs)


def _derive_again(given: Any, clone: Any) -> None:
    """Work out in float64 what torch had derived from the parameters."""
    state = vars(clone)
    if isinstance(given, td.Categorical):
        logs = state["probs"].log() if _is_from_probs(given) else state["logits"]
        clone._param = clone.logits = logs.log_softmax(-1)
        clone.probs = clone.logits.exp()
    elif "probs" in state and "logits" in state:
        del state["logits" if _is_from_probs(given) else "probs"]
    elif isinstance(given, td.LowRankMultivariateNormal):
        state.clear()
        parts = _in_float64([given.loc, given.cov_factor, given.cov_diag])
        td.LowRankMultivariateNormal.__init__(clone, *parts, validate_args=False)


def shared_bases(*sides: Any) -> list[Any]:
    """Return the base distributions, if each side is one of them under the same bijections."""
    if not all(type(side).log_prob is td.TransformedDistribution.log_prob for side in sides):
        return []
    transforms = sides[0].transforms
    is_shared = all(side.transforms == transforms for side in sides)
    is_bijection = all(transform.bijective for transform in transforms)
    return [side.base_dist for side in sides] if is_shared and is_bijection else []


def checked_kl(q: Any, p: Any, exact: Callable[[Any, Any], float]) -> float:
    """Return the KL of two torch distributions, or NaN. `exact` gives it for single numbers.

    torch's formulas clamp probabilities, and some hold for only part of a family. Either fault
    shows at an extreme parameter or as an infinite KL, so a product is checked at those factors.
    """
    if any(type(side).log_prob is not _family(side).log_prob for side in (q, p)):
        return math.nan  # a subclass with a density of its own would get its parent's formula
    try:
        stated = td.kl_divergence(q, p).flatten()
    except NotImplementedError:
        return math.nan
    if isinstance(q, td.OneHotCategorical):
        return checked_kl(q._categorical, p._categorical, exact)
    is_shared = getattr(q, "transforms", None) == getattr(p, "transforms", ())
    if isinstance(q, td.Independent) or is_shared:
        return checked_kl(q.base_dist, p.base_dist, exact)
    if q.event_shape:  # a Gaussian, a Dirichlet or a Wishart, of which torch clamps nothing
        return float(stated.sum())
    sides = [(_family(side), _parameters(side)) for side in (q, p)]

    def of_factor(index: int) -> float:
        factors = (
            family(**{name: rows[index] for name, rows in parameters.items()}, validate_args=False)
            for family, parameters in sides
        )
        return exact(*factors)

    extremes = {int(stated.argmax())}
    for _, parameters in sides:
        for rows in parameters.values():
            extremes |= {int(place) // rows[0].numel() for place in (rows.argmin(), rows.argmax())}
    found = {index: of_factor(index) for index in extremes}
    if all(agree(kl, float(stated[index])) for index, kl in found.items()):
        return float(stated.sum())
    if any(map(math.isnan, found.values())):
        return math.nan
    return math.fsum(map(of_factor, range(len(stated))))


def _family(given: Any) -> Any:
    """Return the nearest class that is torch's own."""
    return next(k for k in type(given).__mro__ if k.__module__.startswith("torch.distributions"))


def _parameters(given: Any) -> dict[str, Any]:
    """Return the arguments that would make it again, with a row for each factor."""
    names = given.arg_constraints.keys() - {"logits" if _is_from_probs(given) else "probs"}
    axes = len(given.batch_shape)
    return {name: getattr(given, name)[None].flatten(0, axes) for name in names}
