"""Exact columns that a figure needs, beyond those of `simulate`."""

import math

import numpy as np

from approxkl.catalog.estimator import Estimator
from approxkl.distributions.base import Pair
from approxkl.distributions.categorical import CategoricalPair
from approxkl.distributions.exact import draws_for_rmse
from approxkl.distributions.gaussian import GaussianPair
from approxkl.distributions.markov import MarkovPair
from approxkl.distributions.pairing import pair_of
from approxkl.simulation.jobs import Row
from approxkl.study.kinds.moments.batches import TARGET
from approxkl.training.gradients import angle_between, expected_gradient


def exact_rmse(pair: Pair, estimator: Estimator, row: Row) -> Row:
    return {
        "exact_rmse": math.hypot(row["exact_bias"], row["exact_std"] / math.sqrt(row["samples"]))
    }


def exact_negative_batches(pair: Pair, estimator: Estimator, row: Row) -> Row:
    """Return the chance of a negative mean where it has a closed form."""
    from scipy import special

    size, chance = row["samples"], math.nan
    if row["exact_negative_fraction"] == 0 or size == 1:
        chance = row["exact_negative_fraction"]
    elif (
        estimator.closed_form == "k1"
        and isinstance(pair, GaussianPair)
        and not pair.form.square.any()
    ):
        chance = special.ndtr(pair.form.mean * math.sqrt(size) / row["exact_std"])
    elif (
        estimator.closed_form == "k1"
        and isinstance(pair, CategoricalPair)
        and pair.outcome_probs.size == 2
    ):
        low, high = np.sort(pair.outcomes.log_ratio)
        if -math.inf < low < high < math.inf:  # negative if the higher log-ratio comes often enough
            most = math.floor(-size * low / (high - low) + 1e-9)
            chance = float(special.bdtrc(min(most, size), size, row["exact_negative_fraction"]))
    return {"exact_negative_batches": chance}


def exact_draws_needed(pair: Pair, estimator: Estimator, row: Row) -> Row:
    variance = row["exact_std"] * row["exact_std"]
    return {
        "exact_draws_needed": float(
            draws_for_rmse(row["exact_bias"], variance, TARGET * row["true_kl"])
        )
    }


def exact_finite_batches(pair: Pair, estimator: Estimator, row: Row) -> Row:
    if not (isinstance(pair, CategoricalPair) and pair.kl == math.inf):
        return {}
    unseen = pair.outcome_probs[np.isfinite(pair.outcomes.log_ratio)].sum() ** row["samples"]
    return {"exact_finite_batches": unseen} if estimator.closed_form in ("k1", "k2", "k3") else {}


def exact_mean(pair: Pair, estimator: Estimator, row: Row) -> Row:
    return {"exact_mean": row["exact_bias"] + row["true_kl"], "mass_outside": pair.mass_outside}


def swapped_kl(pair: Pair, estimator: Estimator, row: Row) -> Row:
    return exact_mean(pair, estimator, row) | {"swapped_kl": pair_of(pair.p, pair.q).kl}


def token_gradient(pair: Pair) -> Row:
    """Compare the right per-token gradient, that of k2 as a loss, with the sequence KL's."""
    if not isinstance(pair, MarkovPair):
        return {}
    whole = expected_gradient(pair.q, pair.p, "k1", placement="reward")
    per_token = expected_gradient(pair.q, pair.p, "k2")
    return {
        "token_gradient_missed": np.linalg.norm(whole - per_token) / np.linalg.norm(whole),
        "token_gradient_angle": angle_between(per_token, whole),
    }
