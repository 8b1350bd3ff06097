"""What the largest values of k1 say of those beyond them, which a t bound knows nothing of."""

import math
from dataclasses import dataclass

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog import tails

# Calibrated on Student's t against a normal: the values that make a tail, as a multiple of the root
# of the tokens; the nats below which a value is no outlier; and the heaviest shape to allow for.
_LENGTH, _FLOOR, _HEAVIEST = 1.5, 0.1, 7 / 8


@dataclass(frozen=True)
class UpperTail:
    largest: Floats
    shape: Floats  # of a Pareto tail, at least

    @classmethod
    def of(cls, row_maxima: Floats, tokens: Floats) -> "UpperTail":
        length = int(_LENGTH * math.sqrt(tokens.mean()))
        return cls(row_maxima.max(axis=-1), tails.hill_bound(row_maxima, length, _FLOOR))

    @property
    def is_heavy(self) -> Floats:
        return np.asarray(self.shape > tails.NO_VARIANCE)

    def unseen_total(self, confidence: float) -> Floats:
        """Return what the few tokens above the largest may add to a sum; 0 unless it is heavy."""
        count = -math.log1p(-confidence)  # the rule of three, at 95%
        mean = self.largest / (1 - np.minimum(self.shape, _HEAVIEST))
        return np.where(self.is_heavy, count * mean, 0)
