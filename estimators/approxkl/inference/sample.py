"""Real log-probs on the host: their sums, and for named estimators their tokens too."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from approxkl._arrays import Array, Floats
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.catalog.fitting import Terms
from approxkl.inference.aggregation import Clusters
from approxkl.inference.batch import Batch
from approxkl.inference.evidence import Evidence
from approxkl.inference.groups import MISSING, Labels, numbered
from approxkl.inference.sums import Sums


@dataclass(frozen=True)
class Sample:
    """Values for each token are laid end to end, and are made only if something asks for them."""

    batch: Batch
    evidence: Evidence

    @property
    def clusters(self) -> Clusters:
        return self.evidence.clusters

    @property
    def size(self) -> int:
        return int(self.evidence.sums.tokens)

    @cached_property
    def terms(self) -> Terms:
        return Terms.of(self.log_ratio(), self._weight())

    def log_ratio(self) -> Floats:
        return self._counted(self.batch.ref_logprob) - self._counted(self.batch.logprob)

    @np.errstate(all="ignore")
    def values(self, estimator: Estimator) -> Floats:
        """Return an estimator's value for each token, times its weight."""
        if estimator.is_bracketed:
            return self.terms.blend(self.evidence.choice.coefficient[..., None])
        if estimator.fit:
            coefficients = estimator.fit.coefficients(self.terms, self.clusters.of_tokens())
            return self.terms.blend(coefficients)
        draws = Draws(self.log_ratio())
        if estimator.reads == "log-probs":
            draws = Draws.of(*map(self._counted, (self.batch.logprob, self.batch.ref_logprob)))
        if estimator.per_batch:  # all the tokens are its one batch
            return np.asarray(estimator.values(draws.map(np.atleast_2d))[0])
        values, weight = estimator.values(draws), self._weight()
        return values if weight is None else values * weight

    @np.errstate(over="ignore")
    def _weight(self) -> Floats | None:
        if (sampler := self.batch.sampler_logprob) is None:
            return None
        return np.asarray(np.exp(self._counted(self.batch.logprob) - self._counted(sampler)))

    def _counted(self, values: Floats) -> Floats:
        return np.asarray(values[self.batch.counted], float)


def gather(
    logprob: Array,
    ref_logprob: Array,
    mask: Array = None,
    groups: Array = None,
    sampler_logprob: Array = None,
    aggregate: str = "token-mean",
    length: float | None = None,
    on_policy: bool = True,
    exact_kl: Floats | None = None,
) -> Sample:
    """Check the arrays, and sum what counts. An `exact_kl` only helps to find runs of rows."""
    batch = Batch.of(logprob, ref_logprob, mask, sampler_logprob)
    if not batch.counted.any():
        cause = "the mask is all 0" if batch.counted.size else "logprob is empty"
        raise ValueError(f"no position counts: {cause}")
    sums = Sums.of(batch)
    if sums.unusable:
        _refuse_gaps(batch)
    numbers = None if groups is None else numbered([Labels.of(groups, len(batch.counted))])
    if numbers is not None and (numbers == MISSING).any():
        raise ValueError(f"groups has no label at row {(numbers == MISSING).argmax()}")
    others = []
    if exact_kl is not None and groups is None:
        others.append(
            np.where(batch.counted, exact_kl, 0.0).reshape(len(exact_kl), -1).sum(1, float)
        )
    evidence = Evidence.of(sums, numbers, batch.unit, aggregate, length, on_policy, others)
    return Sample(batch, evidence)


def _refuse_gaps(batch: Batch) -> None:
    for name in ("logprob", "ref_logprob", "sampler_logprob"):
        if (values := getattr(batch, name)) is None:
            continue
        is_usable = values < math.inf if name == "ref_logprob" else np.isfinite(values)
        if (is_bad := batch.counted & ~is_usable).any():
            *row, position = place = np.unravel_index(is_bad.argmax(), is_bad.shape)
            where = (f"row {row[0]}, " if row else "") + f"position {position}"
            what = {"nan": "NaN", "-inf": "-inf (so it cannot have been drawn)"}.get(
                str(values[place]), "+inf"
            )
            raise ValueError(
                f"{name} is {what} at {where}, which counts: mask it ({is_bad.sum()} such in all)"
            )
