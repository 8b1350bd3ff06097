"""Values that servers and trainers write in place of a log-prob."""

from approxkl._arrays import Array, namespace

HIGHEST = -100  # the label that a loss ignores


def is_sentinel(values: Array) -> Array:
    """Tell which values are stand-ins such as −9999 or −1e10: very low, and round."""
    return (values == HIGHEST) | ((values <= -999) & (values == namespace(values).floor(values)))
