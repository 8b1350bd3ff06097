"""Each estimator's RMSE over the lowest, with its paired error: both saw the same batches."""

import math
from collections.abc import Sequence

import numpy as np

from approxkl._arrays import Floats
from approxkl.simulation.jobs import Row
from approxkl.simulation.scores import Answers


@np.errstate(all="ignore")
def products(answers: Sequence[Answers], truth: float) -> Floats:
    """Sum, over the batches, the product of each two estimators' squared errors."""
    squares = (np.array([one.value for one in answers], float) - truth) ** 2
    return np.asarray(np.einsum("ib,jb->ij", squares, squares))


@np.errstate(all="ignore")
def with_rmse_over_best(rows: list[Row], sums: Floats, batches: int, apart: str = "") -> list[Row]:
    """Add the ratio to each row. Its error is the delta method's, from the sums of `products`.

    The estimator that is named `apart` is never taken for the best.
    """
    rmse = np.array([row["rmse"] for row in rows], float)
    best = int(np.argmin([math.inf if r["estimator"] == apart else _standing(r) for r in rows]))
    # The mean square of the difference between two squared errors, each in units of its own mean.
    scaled = sums / batches / np.outer(rmse**2, rmse**2)
    total = scaled.diagonal() + scaled[best, best]
    spread = total - 2 * scaled[best]
    spread[spread < 1e-12 * total] = 0  # two that agree leave only rounding
    ratio = rmse / (rmse[best] or math.nan)
    error = np.where(ratio == 0, 0, ratio / 2 * np.sqrt(spread / np.float64(batches - 1)))
    return [
        row | {"rmse_over_best": one, "rmse_over_best_se": its_error}
        for row, one, its_error in zip(rows, ratio, error, strict=True)
    ]


def _standing(row: Row) -> float:
    """Return the RMSE by which a row ranks, to few enough digits that the first of equals wins."""
    noise = row.get("exact_std", math.nan) / math.sqrt(row.get("samples", 1))
    exact = math.hypot(row.get("exact_bias", math.nan), noise)
    rmse = row["rmse"] if math.isnan(exact) else exact
    return float(f"{rmse:.6g}") if row["reliable"] and rmse < math.inf else math.inf
