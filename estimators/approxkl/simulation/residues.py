"""What rounding leaves of a difference that is really 0.

Its digits vary with the CPU, so it must not pass for a bias or an error, nor decide a ranking.
"""

import math

import numpy as np

from approxkl.simulation.jobs import Row

_OF_A_MEAN = 1e-11  # a sum over many outcomes keeps about this share of the KL
_OF_A_SPREAD = 1e-6  # it is the root of such a difference, and so keeps half the digits


def without_residues(row: Row) -> Row:
    """Return a row of `simulate`'s columns, or of some of them, with 0 for each residue."""
    kl = row["true_kl"] if math.isfinite(row["true_kl"]) else 0.0
    floors = dict.fromkeys(("bias", "exact_bias", "rmse"), _OF_A_MEAN * kl)
    floors["exact_std"] = _OF_A_SPREAD**2 * kl
    for name in ("std", "rmse", "mse_ratio", "width"):
        floors[f"{name}_se"] = _OF_A_SPREAD * row.get(name, 0)
    row = row | {name: 0.0 for name, floor in floors.items() if abs(row.get(name, floor)) < floor}
    return row | {"rmse_se": 0.0} if row.get("rmse") == 0 else row


@np.errstate(all="ignore")
def without_residue_ratios(rows: list[Row], baseline: Row) -> list[Row]:
    """Take no ratio of residues: an estimator that has no error has 0 or ∞ times another's."""

    def mended(row: Row) -> Row:
        if row["rmse"] and baseline["rmse"]:
            return row
        ratio = np.divide(row["rmse"], baseline["rmse"])
        return row | {"mse_ratio": ratio, "mse_ratio_se": 0.0 if ratio == 0 else math.nan}

    return list(map(mended, rows))
