"""Whether log-probs went through a 16-bit type, which shows in their values whatever holds them."""

import math
from dataclasses import dataclass

import numpy as np

from approxkl._arrays import Array, Floats, cast, namespace

SIZE = 4  # numbers in a `tally`

# Significant bits: of round numbers such as −1.5, which show nothing, and of the two types.
_BITS = {"round": 5, "bfloat16": 8, "float16": 11}
_SAVED_AS_TEXT = 1e-6  # how far from its grid a value may be
_ENOUGH = 8  # values that need more bits than the next coarser grid has
# A grid's spacing at x is 1 to 2 times |x|/2^bits. This is that factor's mean square.
_SPACING = 1.5 / math.log(2)


@dataclass(frozen=True)
class Rounding:
    name: str  # of the type
    variance: float  # that it adds to a token's log-ratio, on average


def tally(logprob: Array, counted: Array) -> list[Array]:
    """Count the values that are off each grid, and sum their squares. Tallies can be added."""
    xp = namespace(logprob)
    # Most data is off every grid, and a glance shows it. Only a device is not looked at.
    if xp is np:
        glance = logprob.flat[:1024][counted.flat[:1024]]
        if _off_grids(glance.astype(float))[-1]:
            return [np.float64(1)] * SIZE
        logprob = logprob.astype(float)
    values = xp.where(counted, logprob, 0.0)
    counts = [cast(count, values.dtype) for count in _off_grids(values)]
    return [*counts, (values * values).sum()]


def _off_grids(values: Array) -> list[Array]:
    xp = namespace(values)
    whole, counts = 2 / float(xp.finfo(values.dtype).eps), []
    for bits in _BITS.values():
        # Veltkamp's split rounds to so many bits with plain arithmetic, which every device has.
        scaled = values * (whole / 2**bits + 1)
        counts.append((xp.abs(scaled - (scaled - values) - values) > _SAVED_AS_TEXT).sum())
    return counts


def rounding_of(tallied: Floats, tokens: float) -> Rounding | None:
    """Name the type whose grid all the values fit, if there is one."""
    *off, squares = tallied
    for (name, bits), coarser, own in zip(list(_BITS.items())[1:], off, off[1:], strict=False):
        if own == 0 and coarser >= _ENOUGH:
            return Rounding(name, _SPACING * squares / tokens / 4**bits / 12)
    return None
