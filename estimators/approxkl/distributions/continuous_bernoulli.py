"""The continuous Bernoulli. torch clamps its normaliser, and is wrong beyond a logit of 36."""

import math

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl.distributions.base import Distribution, Outline, Seed, Shape, Space


class ContinuousBernoulli(Distribution):
    """A density on [0, 1] in proportion to exp(logit × x): an exponential from one of the ends."""

    logit: float

    def __init__(self, logit: float) -> None:
        self._freeze(logit=logit or 1e-100, _space=Space((), False))  # 0 would give 0/0

    def sample(self, shape: Shape = (), *, rng: Seed = None) -> Floats:
        rate, uniform = abs(self.logit), np.random.default_rng(rng).random(shape)
        return self._from_peak(-np.log1p(uniform * math.expm1(-rate)) / rate)

    def logprob(self, x: Array) -> Floats:
        rate, x = abs(self.logit), to_numpy(x).astype(float)
        logs = math.log(rate / -math.expm1(-rate)) - rate * self._from_peak(x)
        return np.where((x >= 0) & (x <= 1), logs, -math.inf)

    def _from_peak(self, x: Floats) -> Floats:
        return 1 - x if self.logit > 0 else x

    def _outline(self) -> Outline:
        return Outline(super()._outline().landmarks, ((0.0, 1.0),))
