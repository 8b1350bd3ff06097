"""torch's own formulas for the KL, which are believed only once they have been checked.

They clamp a probability near 0 or 1, and some hold for only part of a family. Either fault shows at
an extreme parameter or as an infinite KL, so a product of many factors is checked at those.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

from approxkl.distributions.integrals import agree
from approxkl.distributions.torch_copy import is_from_probs


def checked_kl(q: Any, p: Any, exact: Callable[[Any, Any], float]) -> float:
    """Return the KL of two torch distributions, or NaN. `exact` gives it for single numbers."""
    known = sys.modules["torch"].distributions
    if any(type(side).log_prob is not _family(side).log_prob for side in (q, p)):
        return math.nan  # a subclass with a density of its own would get its parent's formula
    try:
        stated = known.kl_divergence(q, p).flatten()
    except NotImplementedError:
        return math.nan
    if isinstance(q, known.OneHotCategorical):
        return checked_kl(q._categorical, p._categorical, exact)
    is_shared = getattr(q, "transforms", None) == getattr(p, "transforms", ())
    if isinstance(q, known.Independent) or is_shared:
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
    for rows in (rows for _, parameters in sides for rows in parameters.values()):
        extremes |= {int(place) // rows[0].numel() for place in (rows.argmin(), rows.argmax())}
    found = {index: of_factor(index) for index in extremes}
    if all(agree(kl, float(stated[index])) for index, kl in found.items()):
        return float(stated.sum())
    if any(map(math.isnan, found.values())):
        return math.nan
    return math.fsum(map(of_factor, range(len(stated))))


def _family(given: Any) -> Any:
    return next(k for k in type(given).__mro__ if k.__module__.startswith("torch.distributions"))


def _parameters(given: Any) -> dict[str, Any]:
    """Return the arguments that would make it again, with a row for each factor."""
    names = given.arg_constraints.keys() - {"logits" if is_from_probs(given) else "probs"}
    axes = len(given.batch_shape)
    return {name: getattr(given, name)[None].flatten(0, axes) for name in names}
