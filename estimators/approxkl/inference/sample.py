# MOVED: this whole file is an adapter for study/kinds/language_model.py.
from dataclasses import dataclass
from typing import Any

from approxkl.inference.diagnostics import diagnose, is_reliable
from approxkl.inference.inputs import Batch
from approxkl.inference.intervals import confidence_interval, t_interval, token_values
from approxkl.inference.sums import Sums


class Sample:
    def __init__(self, batch: Batch, sums: Sums, on_policy: bool) -> None:
        self.batch, self.sums, self.on_policy = batch, sums, on_policy
        self.clusters, self.size = sums.clusters, int(sums.tokens)

    def values(self, estimator: Any) -> Any:
        return token_values(estimator, self.batch, self.sums)


@dataclass
class Verdict:
    value: Any
    stderr: Any
    low: Any
    high: Any
    doubts: Any

    @property
    def is_reliable(self) -> Any:
        return is_reliable(self.doubts)


def gather(
    q: Any, p: Any, mask: Any, groups: Any, on_policy: bool = True, exact_kl: Any = None
) -> Sample:
    batch = Batch.of(q, p, mask)
    return Sample(batch, Sums.of(batch, groups, exact_kl=exact_kl), on_policy)


def judge(sample: Sample, estimator: Any, values: Any = None) -> Verdict:
    batch, sums = sample.batch, sample.sums
    if values is None:
        one = confidence_interval(estimator, batch, sums)
    else:
        one = t_interval(values, sums)
    return Verdict(*one[:4], diagnose(estimator, batch, sums, one, sample.on_policy))
