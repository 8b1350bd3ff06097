"""Whether an audit shows a KL to be below a limit, or above it, or cannot tell."""

import math
from dataclasses import dataclass
from typing import Literal

from approxkl._core.rounding import short, span
from approxkl._core.text import listed, wrapped
from approxkl.auditing.result import Audit
from approxkl.inference.differences import clusters_needed

UNITS = {"group": "prompt", "sequence": "sequence", "draw": "draw"}


@dataclass(frozen=True)
class Gate:
    max_kl: float
    verdict: Literal["below", "above", "undecided"]
    interval: tuple[float, float]
    reliable: bool
    needed: int | None  # clusters in all, of the recommended estimate's unit, if more would decide
    message: str

    def __str__(self) -> str:
        return wrapped(self.message)


def gate(audit: Audit, limit: float) -> Gate:
    best, bound = audit.recommended, audit.lower_bound
    # Padding has been left out already. The other faults may have spoiled any figure.
    faults = [one.code for one in audit.findings if one.is_fault and one.code != "padding"]
    value, (low, high), source = best.value, best.interval, "the sampled tokens"
    doubts = [] if best.reliable else [code for code in best.codes if code != "few-clusters"]
    is_rounded = "low-precision" in doubts  # which may raise the bound too
    if audit.exact and audit.exact_interval:
        value, (low, high), source = audit.exact[0], audit.exact_interval, "the exact KL"
        doubts = faults if 0 <= value < math.inf else ["not-finite"]
    elif doubts and bound and bound.interval[0] > limit and not (faults or is_rounded):
        value, low, high, source = bound.value, bound.interval[0], math.inf, "kl_lower_bound"
        doubts = []

    ends, maximum = span(low, value, high), short(limit, 6)
    said = f"By {source} it is {ends[0]} to {ends[2]} (95% interval)"
    if not doubts and (high < limit or low > limit):
        verdict: Literal["below", "above"] = "below" if high < limit else "above"
        message = f"The KL is {verdict} {maximum}. {said}."
        return Gate(limit, verdict, (low, high), True, None, message)

    needed, unit = None, UNITS[best.unit]
    if best.clusters == 1:
        advice = f". One {unit} says nothing of its own error, so save a few dozen"
    elif doubts:
        advice = f", but that is not reliable ({listed(doubts)}): mend that before you save more"
    else:
        margin = high - value if value < limit else value - low
        needed = clusters_needed(best.clusters, abs(value - limit), margin)
        advice = f". Its best estimate is {maximum} itself, so no amount of data may decide"
        if needed:
            advice = (
                f". If it is {ends[1]}, about {needed:,} {unit}s would decide, where there are "
                f"{best.clusters:,}"
            )
    message = f"Whether the KL is below {maximum} is undecided. {said}{advice}."
    return Gate(limit, "undecided", (low, high), not doubts, needed, message)
