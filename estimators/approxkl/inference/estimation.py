"""`estimate`: one KL with an honest interval, from real log-probabilities."""

from __future__ import annotations

from approxkl._arrays import Array, Floats
from approxkl._core import checks
from approxkl._core.options import Aggregate
from approxkl.catalog.estimator import Estimator
from approxkl.catalog.selection import EstimatorLike, as_estimator
from approxkl.inference import intervals
from approxkl.inference.result import Estimate, concluded
from approxkl.inference.sample import Sample, gather


def estimate(
    logprob: Array,
    ref_logprob: Array,
    *,
    estimator: EstimatorLike = "auto",
    mask: Array = None,
    groups: Array = None,
    sampler_logprob: Array = None,
    aggregate: Aggregate = "token-mean",
    length: float | None = None,
    confidence: float = 0.95,
    on_policy: bool = False,
) -> Estimate:
    """Estimate KL(q‖p) from independent draws (1-D), or from sequences × tokens (2-D).

    Parameters
    ----------
    logprob, ref_logprob
        log q and log p of what was drawn, as NumPy, torch or jax arrays, or as lists of rows, which
        may differ in length.
    estimator
        "auto", whose interval assumes only that the mean of r is at most 1; another name, such as
        "k3", "fitted" or "leave-one-out"; a recipe or its name; a per-draw function; or a table
        such as `{"name": "capped", "cap": 4}`. All but "auto" get a t interval. A recipe gives
        only each token's value.
    mask
        Which positions count. The others may hold anything.
    groups
        A label for each row, or its prompt's token ids. Errors are then by group, not by row.
        Without it, runs of rows that are clearly alike are taken for groups.
    sampler_logprob
        The log-probs of the policy that really drew the tokens, if that was not q.
    aggregate, length
        How tokens become one number. "seq-mean-token-sum-norm" divides each sequence's sum by
        `length`.
    confidence
        Of the interval.
    on_policy
        Pass True if you know that these are draws of exactly the distribution that `logprob`
        scores, or `sampler_logprob` if that is given: with no top-p, top-k or temperature that the
        scores leave out. Otherwise a mean of r that is clearly below 1 is not reliable.

    Returns
    -------
    An `Estimate`. Trust its `interval` only if it is `reliable`. Its `warnings` give each doubt in
    words, and its `codes` as data.

    Examples
    --------
    >>> import approxkl as akl
    >>> real = akl.example_rollouts()
    >>> result = akl.estimate(real.logprob, real.ref_logprob, mask=real.mask, estimator="k1")
    >>> round(result.value, 2), result.unit
    (0.88, 'group')
    """
    chosen = as_estimator(estimator)
    if chosen.reads == "tokens":
        raise ValueError(
            f"{chosen.title} is for simulated Markov pairs. On real sequences, sum tokens with "
            "aggregate='seq-mean-token-sum', or use kl_from_logits for the exact KL of each"
        )
    if chosen.per_batch and not chosen.adapts:
        raise ValueError(
            f"{chosen.title} is per batch, so one batch gives it no error bar: give a function "
            "with a value for each draw, or measure this one with simulate"
        )
    confidence = checks.number("confidence", confidence, above=0, below=1)
    sample = gather(
        logprob, ref_logprob, mask, groups, sampler_logprob, aggregate, length, on_policy
    )
    return measure(sample, chosen, confidence)


def measure(sample: Sample, estimator: Estimator, confidence: float = 0.95) -> Estimate:
    return concluded(sample.evidence, judge(sample, estimator, confidence), estimator, confidence)


def judge(
    sample: Sample, estimator: Estimator, confidence: float = 0.95, values: Floats | None = None
) -> intervals.Verdict:
    """`values` are for an estimator that cannot get its own from the log-probs."""
    if estimator.is_bracketed:
        return intervals.bracketed(sample.evidence, confidence)
    if values is None and not estimator.is_blend:
        values = sample.values(estimator)
    return intervals.named(sample.evidence, sample.terms, estimator, values, confidence)
