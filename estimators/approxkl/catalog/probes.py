"""Made-up draws, three batches of 64, on which a user's function is tried before any work."""

import warnings
from collections.abc import Callable

import numpy as np

from approxkl._arrays import Array, Floats
from approxkl.catalog.estimator import Draws, PerDraw

_LOGPROB = -np.linspace(0.5, 2.5, 3 * 64).reshape(3, 64)
_SCATTER = np.sin(np.arange(3 * 64) ** 2).reshape(3, 64)
MILD = Draws.of(_LOGPROB, _LOGPROB + _SCATTER / 4)
# Log-ratios from tiny to ±6, so that a bound that is set by the batch acts.
WIDE = Draws.of(_LOGPROB - 6, _LOGPROB - 6 + 6 * _SCATTER**3)


def tried(function: PerDraw, convert: Callable[[Floats], Array]) -> Array:
    """Return a function's result on converted log-probs, or None if it cannot take them."""
    assert MILD.logprobs
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return function(*map(convert, MILD.logprobs))
    except Exception:
        return None
