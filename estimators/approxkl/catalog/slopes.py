"""The derivative of a user's function: by autograd where that matters, or else numerically."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl.catalog.estimator import STEP, Draws, PerDraw, difference
from approxkl.catalog.probes import MILD, tried


@dataclass(frozen=True)
class Slope:
    name: str
    function: PerDraw
    values: Callable[[Draws], Floats]

    def __call__(self, draws: Draws) -> Floats:
        slope = self._method(draws)
        # Where p has no mass, a slope that has settled by a log-ratio of −40 is its own limit.
        if (is_lost := ~np.isfinite(slope) & (draws.log_ratio < -80)).any():
            near, far = self._method(Draws.at(np.array([-40.0, -80.0])))
            slope = np.where(is_lost & np.isclose(near, far), far, slope)
        return slope

    @cached_property
    def _method(self) -> Callable[[Draws], Floats]:
        numerical = partial(difference, self.values)
        fine = numerical(MILD)
        # A function may take NumPy arrays and still stop a gradient in torch or jax, which only
        # that library can see. If it uses one, that one has been imported.
        for library, autograd in (("torch", _by_torch), ("jax", _by_jax)):
            if library in sys.modules:
                exact = tried(partial(autograd, self.function), np.array)
                if exact is not None and not np.allclose(exact, fine, rtol=1e-7, atol=1e-8):
                    return partial(_on_draws, partial(autograd, self.function))
        # A kink may fall between two steps, but not for one draw in ten.
        coarse = numerical(MILD, 3 * STEP)
        if np.isclose(fine, coarse, rtol=1e-4, atol=1e-6, equal_nan=True).mean() < 0.9:
            raise ValueError(
                f"{self.name} rounds too coarsely to be differentiated numerically: compute it in "
                "float64, or write it in torch or jax"
            )
        return numerical


def _on_draws(function: PerDraw, draws: Draws) -> Floats:
    assert draws.logprobs
    return np.asarray(function(*draws.logprobs))


def _by_torch(function: PerDraw, logprob: Floats, ref_logprob: Floats) -> Floats:
    torch = sys.modules["torch"]
    policy = torch.tensor(logprob, requires_grad=True)
    with torch.enable_grad():
        total: Array = function(policy, torch.tensor(ref_logprob)).sum()
        if isinstance(total, torch.Tensor) and not total.requires_grad:  # all of it is detached
            return np.zeros_like(logprob)
        return to_numpy(torch.autograd.grad(total, policy)[0])


def _by_jax(function: PerDraw, logprob: Floats, ref_logprob: Floats) -> Floats:
    jax = sys.modules["jax"]
    with jax.enable_x64() if hasattr(jax, "enable_x64") else nullcontext():
        reference = jax.numpy.asarray(ref_logprob)
        return np.asarray(jax.grad(lambda x: function(x, reference).sum())(logprob), float)
