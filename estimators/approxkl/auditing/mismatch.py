"""Whether the sampled estimates agree with a saved exact KL."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from approxkl._arrays import Floats
from approxkl._core.rounding import short
from approxkl._core.text import listed
from approxkl.auditing.findings import Finding
from approxkl.catalog.selection import as_estimator
from approxkl.inference.estimation import measure
from approxkl.inference.sample import Sample, gather
from approxkl.io.rollouts import Rollouts

# In standard errors. Less is needed once the mean of r shows that k1 or k3 must be off.
_CLEAR, _SUSPECT = 4.0, 3.0
_FEWEST = 100  # tokens, below which a mean is too far from normal
_SHOWS_A_TAIL = 2000  # tokens
_SLACK = 0.01  # of the exact KL, which may have been saved in 16 bits


@dataclass(frozen=True)
class Mismatch:
    """The token means of k1 and k3 that clearly differ from the exact one."""

    means: Mapping[str, float] = field(default_factory=dict)
    exact: float = math.nan

    @property
    def reaches_auto(self) -> bool:
        """Mass of p that q lacks makes k3 alone low, and `auto` allows for that."""
        return "k1" in self.means or self.means.get("k3", -math.inf) > self.exact

    def finding(self) -> Finding | None:
        if not self.means:
            return None
        said = listed([f"{name} is {self._described(mean)}" for name, mean in self.means.items()])
        cause = (
            "Fixed text does that, and so do top-p, top-k and a temperature, since those tokens "
            "are not drawn from all of q"
            if self.reaches_auto
            else "k3 is low where draws miss some of p's mass, as in a heavy tail or under top-p"
        )
        return Finding(
            "exact-mismatch",
            f"The sampled tokens disagree with the saved exact KL: its token mean is "
            f"{short(self.exact)}, but {said}. {cause}. Quote the exact KL, if it is of these two "
            "models.",
        )

    def _described(self, mean: float) -> str:
        if self.exact <= 0:
            return short(mean)
        way = "high" if mean > self.exact else "low"
        return f"{short(mean)} ({abs(mean / self.exact - 1):.0%} {way})"


def mismatch_in(rollouts: Rollouts, counted: Floats, sampler: Floats | None) -> Mismatch:
    if rollouts.exact_kl is None:
        return Mismatch()
    exact, reference = rollouts.exact_kl[counted].astype(float), rollouts.ref_logprob
    means = _off(gather(rollouts.logprob, reference, counted, None, sampler), exact)
    if means and (updated := rollouts.origin.states.get("updated")) is not None:
        # The exact KL may be that of the policy after its update.
        is_usable = (abs(updated[counted]) < math.inf).all()
        if is_usable and not _off(
            gather(updated, reference, counted, None, rollouts.logprob), exact
        ):
            return Mismatch()
    return Mismatch(means, float(exact.mean()))


def _off(sample: Sample, exact: Floats) -> dict[str, float]:
    """Given its prefix, a token's mean is its exact KL, so tokens need no clusters."""
    if sample.evidence.is_mere_rounding or sample.size < _FEWEST:
        return {}
    off, truth = {}, exact.mean()
    for name in ("k1", "k3"):
        values = getattr(sample.terms, name)
        mean, error = values.mean(), (values - exact).std() / math.sqrt(sample.size)
        codes = measure(sample, as_estimator(name)).codes
        allowed = (_SUSPECT if "ratio-mean" in codes else _CLEAR) * error
        allowed += _SLACK * truth + 2 * sample.evidence.added_by_rounding
        # A heavy tail makes the mean low in most batches, with too small an error. k3's shows
        # only in many tokens.
        may_be_low = "heavy-tail" in codes or (name == "k3" and sample.size < _SHOWS_A_TAIL)
        if abs(mean - truth) > allowed and (mean > truth or not may_be_low):
            off[name] = float(mean)
    return off
