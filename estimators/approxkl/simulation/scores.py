"""From a job's tallies to the rows of `simulate`, each figure with its Monte Carlo error.

The errors of bias, MSE and coverage follow Morris, White and Crowther (Stat Med 2019). That of a
standard deviation uses the fourth moment: normal theory is several times too small for k3.
"""

from collections.abc import Mapping, Sequence
from math import inf, nan
from typing import NamedTuple

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.bracket import t_quantile
from approxkl.catalog.estimator import Estimator
from approxkl.distributions.base import UNKNOWN, Pair, Summary
from approxkl.inference.intervals import Verdict
from approxkl.simulation.jobs import Row, State
from approxkl.simulation.moments import NEGATIVE

ERRORS = (  # summed over batches
    *("square", "fourth", "paired", "finite"),
    *("covered", "warned", "silent", "unreliable", "width", "width_square"),
)
COLUMNS = (
    *("estimator", "samples", "replicates", "true_kl", "reliable"),
    *("mean", "bias", "bias_se", "std", "std_se", "negative_fraction", "negative_fraction_se"),
    *("exact_bias", "exact_std", "exact_negative_fraction"),
    *("rmse", "rmse_se", "coverage", "coverage_se", "negative_batches", "negative_batches_se"),
    *("mse_ratio", "mse_ratio_se"),
)


class Answers(NamedTuple):
    """What an estimator says of each batch."""

    value: Floats
    low: Floats | float
    high: Floats | float
    is_warned: Floats | bool = False
    is_reliable: Floats | bool = True

    @classmethod
    def around(cls, value: Floats, stderr: Floats | float, units: int) -> "Answers":
        """Give means of `units` independent values their 95% Student's t intervals."""
        reach = t_quantile(0.95, units) * stderr
        return cls(value, value - reach, value + reach)

    @classmethod
    def of(cls, one: Verdict) -> "Answers":
        return cls(one.value, one.low, one.high, one.is_warned, one.is_reliable)


@np.errstate(all="ignore")
def rows(
    done: State,
    estimators: Mapping[str, Estimator],
    pair: Pair,
    samples: int,
    replicates: int,
    baseline: str | None,
) -> list[Row]:
    errors = dict(zip(estimators, done["errors"], strict=True))
    any_warns = any(estimator.adapts for estimator in estimators.values())
    parameters = {column: nan for one in estimators.values() for column in one.columns}
    table = []
    for index, (name, estimator) in enumerate(estimators.items()):
        exact = pair.summary(estimator) or UNKNOWN
        units = done["estimates" if estimator.per_batch else "draws"][index]
        row: Row = parameters | dict.fromkeys(COLUMNS, nan) | estimator.columns
        row |= {"samples": samples, "replicates": replicates}
        row |= of_values(units, exact, pair.kl)
        if estimator.per_batch:  # it has no single draws to describe
            row |= dict.fromkeys(
                ("std", "std_se", "negative_fraction", "negative_fraction_se"), nan
            )
        if replicates > 1:
            row |= of_batches(errors[name], errors[baseline] if baseline else None, replicates)
            row |= share("negative_batches", done["estimates"][index, NEGATIVE], replicates)
        sums = dict(zip(ERRORS, errors[name], strict=True))
        if any_warns:
            row |= of_intervals(errors[name], replicates)
        if pair.kl == inf:
            row |= share("finite_batches", sums["finite"], replicates)
        table.append(row)
    return with_baseline_doubt(table, list(estimators).index(baseline)) if baseline else table


def with_baseline_doubt(table: list[Row], baseline: int) -> list[Row]:
    """Give no error for a ratio to a baseline whose own errors cannot be believed."""
    if table[baseline]["reliable"]:
        return table
    return [row | {"mse_ratio_se": nan} for row in table]


@np.errstate(all="ignore")
def error_sums(answers: Sequence[Answers], truth: float, baseline: int | None) -> Floats:
    """Score each estimator's answers, and sum over the batches."""
    fields = np.array([np.broadcast_arrays(*one) for one in answers], float)
    value, low, high, warned, reliable = fields.swapaxes(0, 1)
    # The slack keeps a constant estimator, whose error bar is 0, from missing by rounding or
    # by the error of a quadrature.
    slack, width = 1e-9 * np.abs(value), high - low
    is_inside = (low - slack <= truth) & (truth <= high + slack)
    covered = np.where(np.isnan(width) | np.isnan(truth), nan, is_inside)
    square = (value - truth) ** 2
    paired = square * (nan if baseline is None else square[baseline])
    terms = square, square * square, paired, np.isfinite(value)
    trust = covered, warned, (1 - covered) * (1 - warned), 1 - reliable, width, width * width
    return np.array([term.sum(axis=1) for term in (*terms, *trust)]).T


@np.errstate(all="ignore")
def of_intervals(sums: Floats, count: int) -> Row:
    errors = dict(zip(ERRORS, sums, strict=True))
    width = errors["width"] / count
    spread = np.maximum(errors["width_square"] / count - width**2, 0)
    return {
        **share("warned", errors["warned"], count),
        **share("silent_misses", errors["silent"], count),
        **share("unreliable", errors["unreliable"], count),
        "width": width,
        "width_se": np.sqrt(spread / np.float64(count - 1)),
    }


def share(name: str, hits: float, count: float) -> Row:
    part = hits / count if count > 1 or name.endswith("_fraction") else nan
    return {name: part, f"{name}_se": np.sqrt(part * (1 - part) / count) if count > 1 else nan}


@np.errstate(all="ignore")
def of_values(tally: Floats, exact: Summary, kl: float) -> Row:
    count, total, m2, _, m4, negative = tally
    mean, variance = total / count, m2 / (count - 1) if count > 1 else nan
    if count > 1 and np.isnan(variance) and not np.isnan(mean):
        variance = inf  # an infinite value, or squares that overflowed
    if variance < (1e-12 * mean) ** 2:
        variance = 0.0  # equal values, whose mean was rounded
    variance_of_variance = (m4 / count - variance**2 * (count - 3) / (count - 1)) / count
    row = {
        "true_kl": kl,
        "mean": mean,
        "bias": mean - kl,
        "bias_se": np.sqrt(variance / count),
        "std": np.sqrt(variance),
        "std_se": np.sqrt(np.maximum(variance_of_variance, 0) / variance) / 2 if variance else 0.0,
        **share("negative_fraction", negative, count),
        "exact_bias": exact.mean - kl,
        "exact_std": np.sqrt(exact.variance),
        "exact_negative_fraction": exact.prob_negative,
    }
    return row | {"reliable": _is_reliable(row)}


def _is_reliable(row: Row) -> bool:
    """Tell whether `bias_se` can be believed."""
    exact, seen, error = row["exact_std"], row["std"], row["std_se"]
    if row["true_kl"] == inf or not np.isfinite([row["mean"], seen]).all():
        return False
    if np.isnan(exact):  # all there is to go by: does the variance rest on a handful of values?
        return bool(error <= 0.2 * seen and (seen > 0 or row["true_kl"] == 0))
    hidden = exact - seen - 1e-12 * abs(row["mean"])
    return not (hidden > 0.5 * seen or hidden > max(0.1 * seen, 3 * error))


@np.errstate(all="ignore")
def of_batches(sums: Floats, baseline_sums: Floats | None, count: int) -> Row:
    errors = dict(zip(ERRORS, sums, strict=True))
    mse = errors["square"] / count
    mse_se = np.sqrt(np.maximum(errors["fourth"] / count - mse**2, 0) / (count - 1))
    row = {"rmse": np.sqrt(mse), "rmse_se": mse_se / np.sqrt(mse) / 2 if mse else 0.0}
    row |= share("coverage", errors["covered"], count)
    if baseline_sums is not None:
        baseline = dict(zip(ERRORS, baseline_sums, strict=True))
        ratio = errors["square"] / baseline["square"]
        residual = errors["fourth"] - 2 * ratio * errors["paired"] + ratio**2 * baseline["fourth"]
        spread = np.sqrt(np.maximum(residual, 0) * count / (count - 1))
        row |= {"mse_ratio": ratio, "mse_ratio_se": spread / baseline["square"]}
    return row
