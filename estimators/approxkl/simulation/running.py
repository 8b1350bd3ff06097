"""`simulate`: what estimators do on draws, beside what they do exactly."""

from __future__ import annotations

from numbers import Integral

import numpy as np
import pandas as pd

from approxkl._core import checks
from approxkl.catalog.selection import Chosen, as_estimators, baseline_among
from approxkl.distributions.base import Seed
from approxkl.distributions.pairing import DistributionLike, pair_of
from approxkl.simulation import jobs
from approxkl.simulation.batches import SimulationJob


def simulate(
    q: DistributionLike,
    p: DistributionLike,
    *,
    samples: int,
    estimators: Chosen = ("k1", "k2", "k3"),
    replicates: int = 1,
    sampler: DistributionLike = None,
    baseline: str | None = None,
    rng: Seed = None,
    workers: int | None = None,
    true_kl: float | None = None,
) -> pd.DataFrame:
    """Measure estimators of KL(q‖p) on the same draws, and return a row for each.

    Parameters
    ----------
    q, p
        The sampled side and the other one: ours, or from scipy.stats or torch.distributions, or any
        object with `.sample(shape, *, rng)` and `.logprob(x)`.
    samples, replicates
        The draws in one batch, and the number of batches. The columns about a batch's estimate,
        such as `rmse` and `coverage`, need more than one batch.
    estimators
        A list of names, recipes, functions of `(logprob, ref_logprob)` and tables such as `{"name":
        "capped", "cap": [2, 4]}`; or a dict that labels them. Mark a function that looks across
        draws with `per_batch`.
    sampler
        Where the draws come from, if not from q. They are not reweighted.
    baseline
        The label of the estimator that `mse_ratio` compares with.
    rng, workers
        A seed or a Generator, and the number of threads. One seed gives one result for any number
        of them.
    true_kl
        KL(q‖p), for a pair where it cannot be computed. Without it, what depends on it is NaN.

    Returns
    -------
    A DataFrame whose columns are described in docs/api.md. Where `reliable` is false, the row's
    error bars cannot be trusted.

    Examples
    --------
    >>> import approxkl as akl
    >>> table = akl.simulate(akl.Normal(0, 1), akl.Normal(1, 1), samples=100_000, rng=0)
    >>> table[["estimator", "exact_bias", "reliable"]]
      estimator  exact_bias  reliable
    0        k1       0.000      True
    1        k2       0.125      True
    2        k3       0.000      True
    """
    resolved = as_estimators(estimators)
    job = SimulationJob(
        pair_of(q, p, sampler, true_kl),
        checks.count("samples", samples),
        checks.count("replicates", replicates),
        resolved,
        None if baseline is None else baseline_among(baseline, resolved),
        _seed(rng),
    )
    return pd.DataFrame(jobs.complete(job.job(), jobs.on_threads(workers)))


def _seed(rng: Seed) -> int:
    if isinstance(rng, Integral):
        return checks.count("rng", rng, least=0)
    return int(np.random.default_rng(rng).integers(1 << 63))
