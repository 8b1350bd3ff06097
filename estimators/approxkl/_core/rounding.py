"""Numbers for people: never more digits than the error supports."""

import math
from decimal import Decimal


def short(value: float, digits: int = 3) -> str:
    """Write a number to so many significant digits. NaN is written as nothing."""
    if math.isnan(value):
        return ""
    if math.isinf(value):
        return "-∞" if value < 0 else "∞"
    value = float(f"{value:.{digits}g}")
    if 10 ** min(digits, 3) <= abs(value) < 1e6:
        return f"{value:,.0f}"
    if value and not 1e-3 <= abs(value) < 1e6:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value + 0.0:.{digits}g}"


def percent(share: float) -> str:
    """Write a share, which rounds to 100% only if it is 1."""
    if not math.isfinite(share):
        return short(share)
    if 0.9995 <= share < 1:
        return "over 99.9%"
    return f"{short(100 * share, 3 if share >= 0.1 else 2)}%"


def with_error(value: float, error: float) -> str:
    """Keep two digits of the error, and the value's digits down to the same place."""
    if not (math.isfinite(value) and error > 0):
        return short(value, 4)
    if error == math.inf:
        return f"{short(value, 4)} ± ∞"
    if error < 1e-9 * abs(value):  # mere rounding
        return short(value, 6)
    place = int(f"{error:.1e}".split("e")[1]) - 1
    size = int(f"{max(abs(value), error):e}".split("e")[1])
    exponent = 0 if -3 <= size < 5 else size
    value, error = (float(Decimal(x).scaleb(-exponent)) for x in (value, error))
    decimals = exponent - place
    both = " ± ".join(f"{round(x, decimals) + 0.0:.{max(decimals, 0)}f}" for x in (value, error))
    return f"({both})e{exponent}" if exponent else both


def span(low: float, value: float, high: float) -> tuple[str, str, str]:
    """Write an interval and a value in it, with two digits of the value's distance to an end."""
    gaps = [gap for gap in (value - low, high - value) if 1e-9 * abs(value) < gap < math.inf]

    def written(number: float, gap: float) -> str:
        if not (0 < abs(number) < math.inf and gap):
            return short(number, 4) or "NaN"
        places = math.floor(math.log10(abs(number))) - math.floor(math.log10(gap))
        return short(number, min(max(places + 2, 2), 8))

    nearest = min(gaps, default=0)
    upper = high - value if high - value in gaps else nearest
    return written(low, nearest), written(value, nearest), written(high, upper)
