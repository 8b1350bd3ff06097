"""The one door: from any two distributions to a `Pair`."""

import math
import warnings
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl._core import checks
from approxkl.distributions import from_scipy, from_torch
from approxkl.distributions.base import (
    Distribution,
    ExactnessWarning,
    Outline,
    Pair,
    Seed,
    Shape,
    Space,
)
from approxkl.distributions.categorical import MAX_VOCABULARY
from approxkl.distributions.general import GeneralPair
from approxkl.distributions.integrals import agree
from approxkl.distributions.torch_kl import checked_kl

# Ours, a scipy.stats or torch.distributions object, or anything with `sample` and `logprob`.
DistributionLike: TypeAlias = Any


class _Custom(Distribution):
    """A user's object. Its draws reach its own `logprob` as they are, so they may be anything."""

    _given: Any
    _is_known_normalised = False

    def __init__(self, given: Any) -> None:
        self._freeze(_given=given)
        first, second = (self.logprob(self.sample((8,), rng=0)) for _ in range(2))
        if not np.array_equal(first, second, equal_nan=True):
            raise ValueError("its sample gives new draws for the same rng: draw from rng alone")

    def sample(self, shape: Shape = (), *, rng: Seed = None) -> Floats:
        draws: Floats = self._call(
            "sample", np.broadcast_shapes(shape), rng=np.random.default_rng(rng)
        )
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


def as_distribution(given: DistributionLike, name: str = "q") -> Distribution:
    if isinstance(given, Distribution):
        return given
    kind = given if isinstance(given, type) else type(given)
    full_name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    if library_name := getattr(getattr(given, "dist", None), "name", None):
        full_name = f"scipy.stats.{library_name}"  # a frozen one's class says nothing
    homes = {".".join(base.__module__.split(".")[:2]) for base in type(given).__mro__}
    try:
        if isinstance(given, type):
            raise ValueError("it is the class itself: call it with its parameters")
        if "torch.distributions" in homes and hasattr(given, "log_prob"):
            return from_torch.convert(given)
        if "scipy.stats" in homes and (hasattr(given, "rvs") or hasattr(given, "icdf")):
            return from_scipy.convert(given)
        if hasattr(given, "sample") and hasattr(given, "logprob"):
            return _Custom(given)
        raise ValueError(
            "it must be a distribution: one of approxkl's, such as approxkl.Normal, one from "
            "scipy.stats or torch.distributions, or an object with .sample(shape, *, rng) and "
            ".logprob(x)"
        )
    except ValueError as error:
        raise ValueError(f"{name} is a {full_name}, and {error}") from error.__cause__


def pair_of(
    q: DistributionLike,
    p: DistributionLike,
    sampler: DistributionLike = None,
    true_kl: float | None = None,
) -> Pair:
    is_own = sampler is None or sampler is q
    q, p = as_distribution(q, "q"), as_distribution(p, "p")
    sampler = q if is_own else as_distribution(sampler, "sampler")
    for name, side in (("p", p), ("sampler", sampler)):
        _require_same_outcomes(q, name, side)
    given = math.nan if true_kl is None else _checked_kl(true_kl)
    pair: Pair | None = q._pair(p, sampler) if type(q) is type(p) is type(sampler) else None
    if pair is None:
        bases = from_torch.before_shared_transforms(q, p, sampler)
        twin = pair_of(bases[0], bases[1], None if is_own else bases[2]) if bases else None
        sides = q._in_torch, p._in_torch
        has_formula = all(side is not None and side.event_shape for side in sides)
        by_formula = partial(checked_kl, *sides, _kl_of) if has_formula else None
        pair = GeneralPair(q, p, sampler, given, twin, by_formula)
    if true_kl is not None and not agree(pair.kl, given):
        message = f"true_kl is {given:.7g}, but the KL is exactly {pair.kl:.7g}, which is used"
        warnings.warn(message, ExactnessWarning, stacklevel=3)
    return pair


def _kl_of(q: DistributionLike, p: DistributionLike) -> float:
    return pair_of(q, p).kl


def warn_if_unknown(pair: Pair) -> None:
    """Say once why the KL, and so whatever depends on it, is NaN."""
    if math.isnan(pair.kl):
        warnings.warn(
            f"KL(q‖p) is unknown for this pair: {pair.obstacle}. What depends on it is NaN. If "
            "you know it, simulate, plot_values and a config's pair take true_kl",
            ExactnessWarning,
            stacklevel=3,
        )


def _checked_kl(true_kl: float) -> float:
    if true_kl != math.inf and checks.number("true_kl", true_kl) < 0:
        raise ValueError(f"true_kl must be 0 or more, not {true_kl}")
    return float(true_kl)


def _require_same_outcomes(q: Distribution, name: str, side: Distribution) -> None:
    if type(side) is type(q) and side._size() != q._size():
        raise ValueError(f"q has {q._size()} but {name} has {side._size()}: make the sizes equal")
    if not (q._space and side._space):
        return
    if q._space.is_discrete != side._space.is_discrete:
        kinds = ["discrete" if one.is_discrete else "continuous" for one in (q._space, side._space)]
        raise ValueError(
            f"q is {kinds[0]} but {name} is {kinds[1]}, so a probability would be divided by a "
            "density: use two of one kind"
        )
    if q._space.shape != side._space.shape:
        raise ValueError(
            f"q's outcomes have shape {q._space.shape} but {name}'s have {side._space.shape}: "
            "make the sizes equal"
        )
