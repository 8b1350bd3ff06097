"""A pair of any two distributions, known only by their draws and log-probs."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.built_in import BUILT_IN
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.distributions.base import (
    RATIO,
    UNKNOWN,
    Distribution,
    ExactnessWarning,
    Pair,
    Summary,
)
from approxkl.distributions.integrals import Integrals, agree, is_whole

_SMALL_KL = 1e-2  # below it k1's terms cancel, and k3's do not


@dataclass(frozen=True)
class _Truth:
    kl: float = math.nan
    mass_outside: float = math.nan
    integrals: Integrals | None = None
    obstacle: str = ""


@dataclass
class GeneralPair(Pair):
    q: Distribution
    p: Distribution
    sampler: Distribution
    given_kl: float = math.nan
    # The pair before a bijection that all sides share, such as tanh. Its log-ratio is the same.
    _twin: Pair | None = None
    _by_formula: Callable[[], float] | None = None  # the KL, where it cannot be integrated
    _summaries: dict[str, Summary] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.width = max(math.prod(self.q._space.shape), 1) if self.q._space else 1

    @cached_property
    def kl(self) -> float:
        if self._twin:
            found = self._twin.kl
        else:
            found = self._by_formula() if self._by_formula else self._truth.kl
        return self.given_kl if math.isnan(found) or agree(self.given_kl, found) else found

    @property
    def mass_outside(self) -> float:
        return self._twin.mass_outside if self._twin else self._truth.mass_outside

    @property
    def obstacle(self) -> str:
        return self._twin.obstacle if self._twin else self._truth.obstacle

    def closed_form(self, name: str) -> Summary | None:
        """On q's own draws, three means follow from the KL and from p's mass outside q."""
        if self._twin:
            return self._twin.closed_form(name)
        outside = self.mass_outside
        means = {"k1": self.kl, "k3": self.kl - outside, "ratio": 0.0 - outside}
        if name not in means or self.sampler is not self.q:
            return None
        if name not in self._summaries:
            estimator = RATIO if name == "ratio" else BUILT_IN[name].build()
            integrals = self._truth.integrals
            self._summaries[name] = (
                integrals.summary(estimator, means[name])
                if integrals
                else UNKNOWN._replace(mean=means[name])
            )
        return self._summaries[name]

    def integrate(self, estimator: Estimator) -> Summary | None:
        if self._twin and estimator.reads == "log-ratio":
            return self._twin.integrate(estimator)
        return self._truth.integrals.summary(estimator) if self._truth.integrals else UNKNOWN

    @np.errstate(all="ignore")
    def draw(self, rng: np.random.Generator, size: int, logprobs: bool) -> Draws:
        x = self.sampler.sample((size,), rng=rng)
        sides = self.q._logprob_anywhere(x), self.p._logprob_anywhere(x)
        is_odd = ~(sides[1] < math.inf) | ~(np.abs(sides[0]) < math.inf)
        if is_odd.any() and self.q._space == ((), False):
            sides = self._off_the_edges(np.asarray(x, float), sides, is_odd)
        elif self.sampler is self.q and not np.isfinite(sides[0]).all():
            message = "some draws were rounded onto an edge, where q's log-prob is not finite"
            warnings.warn(
                f"{message}: the measured columns are lost", ExactnessWarning, stacklevel=2
            )
        return Draws.of(*sides)

    def _off_the_edges(
        self, x: Floats, sides: tuple[Floats, Floats], is_odd: Floats
    ) -> tuple[Floats, Floats]:
        """Move draws that were rounded onto an edge, where a density is 0 or inf, just inside."""
        is_odd &= ~np.isfinite(self.sampler._logprob_anywhere(x)) | np.isposinf(sides).any(axis=0)
        if not is_odd.any():
            return sides
        warnings.warn(
            "some draws were rounded onto an edge of the support, and were moved just inside it: "
            "the measured columns may be biased, but the exact ones are not",
            ExactnessWarning,
            stacklevel=2,
        )
        marks = self.sampler._outline().landmarks
        step = np.maximum(2 * np.spacing(np.abs(x)), 1e-307) * np.sign(marks.mean() - x)
        x = np.where(is_odd, x + step, x)
        return self.q._logprob_anywhere(x), self.p._logprob_anywhere(x)

    @cached_property
    def _truth(self) -> _Truth:
        if not all(
            side._space and not side._space.shape for side in (self.q, self.p, self.sampler)
        ):
            return _Truth(obstacle="an outcome is more than one number, so it cannot be integrated")
        try:
            return self._integrated()
        except ValueError as error:  # a user's logprob may refuse points that it would not draw
            return _Truth(obstacle=f"it cannot be integrated, since {error}")

    def _integrated(self) -> _Truth:
        drawn = Integrals.of(self.sampler, self.q, self.p)
        own = drawn if self.sampler is self.q else Integrals(drawn.q, drawn.q, drawn.p)
        mass, outside = own.masses_of_p()
        if not is_whole(mass, self.p._is_known_normalised):
            outside = math.nan
        # A library's p may be beyond the quadrature where q has no mass, and still give the KL.
        is_sound = not math.isnan(outside) or (self.p._is_known_normalised and math.isnan(mass))
        for one, side in ((own, self.q), (drawn, self.sampler)):
            is_sound = is_sound and is_whole(one.mass(), side._is_known_normalised)
        if not is_sound:
            return _Truth(
                obstacle="a density does not integrate to 1: it is not normalised, or it "
                "underflows or loses its digits where the other has mass"
            )
        kl = own.mean(BUILT_IN["k1"].build())
        if not kl > _SMALL_KL and (other := own.mean(BUILT_IN["k3"].build()) + outside) < math.inf:
            kl = other
        if not kl > -1e-12:
            return _Truth(obstacle="its integral did not converge")
        return _Truth(max(kl, 0.0), outside, drawn)
