"""`Estimator`: all that the rest of the package knows of an estimator."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from approxkl._arrays import Array, Floats, replaying_detach
from approxkl._core.text import titled
from approxkl.catalog.fitting import Fit
from approxkl.catalog.recipes import Recipe

PerDraw: TypeAlias = Callable[[Array, Array], Array]  # a function of (logprob, ref_logprob)

STEP = 1e-5  # of a central difference: its truncation and its rounding are both near 1e-11


@dataclass(frozen=True)
class Draws:
    """What estimators see of some draws. The arrays have one shape, and a batch is a row."""

    log_ratio: Floats
    logprobs: tuple[Floats, Floats] | None = None  # of q and p; only users' functions need them
    token_sums: Mapping[str, Floats] = field(default_factory=dict)  # for sequences

    @classmethod
    def of(cls, logprob: Floats, ref_logprob: Floats) -> "Draws":
        return cls(ref_logprob - logprob, (logprob, ref_logprob))

    @classmethod
    def at(cls, log_ratio: Floats) -> "Draws":
        """Return draws with these log-ratios, for which the likelier side has probability 1."""
        return cls(log_ratio, ((-log_ratio).clip(max=0), log_ratio.clip(max=0)))

    def map(self, change: Callable[[Floats], Floats]) -> "Draws":
        return Draws(
            change(self.log_ratio),
            self.logprobs and (change(self.logprobs[0]), change(self.logprobs[1])),
            {name: change(values) for name, values in self.token_sums.items()},
        )

    def raised(self, step: Floats) -> "Draws":
        """Return the draws as they would be if log q were higher by `step`."""
        logprobs = self.logprobs and (self.logprobs[0] + step, self.logprobs[1])
        return Draws(self.log_ratio - step, logprobs)


@dataclass(frozen=True, eq=False)
class Estimator:
    name: str  # for the table's `estimator` column; no logic reads it
    values: Callable[[Draws], Floats]  # one for each draw; or, if `per_batch`, for each row
    _: KW_ONLY
    reads: Literal["log-ratio", "log-probs", "tokens"] = "log-ratio"
    per_batch: bool = False
    is_random: bool = False
    varied: Mapping[str, float] = field(default_factory=dict)  # the parameters that were set

    # What is known of it, if anything.
    closed_form: str = ""  # the name under which a `Pair` may have its exact moments
    coefficient: float = math.nan  # λ, if it is −log r + λ(r − 1)
    fit: Fit | None = None  # how it takes λ from a batch, if it does
    is_bracketed: bool = False  # whether its value and interval are those of `bracket`
    derivative: Callable[[Draws], Floats] | None = None  # in log q
    unrounded: "Estimator | None" = None  # the same, without a framework's rounding
    function: PerDraw | None = None  # the same, on arrays of any type
    recipe: Recipe | None = None

    @property
    def columns(self) -> dict[str, str | float]:
        """Return the cells that identify its rows in a table."""
        parameters = {f"{self.name}.{key}": value for key, value in self.varied.items()}
        return {"estimator": self.name, **parameters}

    @property
    def title(self) -> str:
        return titled(self.name, self.varied)

    @property
    def adapts(self) -> bool:
        """Tell whether it takes λ from a batch, and gives that batch an interval."""
        return self.fit is not None or self.is_bracketed

    @property
    def is_blend(self) -> bool:
        """Tell whether it is −log r + λ(r − 1), for a λ that is fixed or fitted."""
        return self.adapts or not math.isnan(self.coefficient)

    def slope(self, draws: Draws) -> Floats:
        """Return the derivative of each value in log q."""
        return self.derivative(draws) if self.derivative else difference(self.values, draws)

    def require_per_draw(self, purpose: str) -> None:
        """Refuse, unless one draw's two log-probs are all that a value needs."""
        if self.per_batch:
            raise ValueError(
                f"{self.title} cannot serve for {purpose}: it gives one value for a whole batch, "
                "not one for each draw"
            )
        if self.reads == "tokens":
            raise ValueError(
                f"{self.title} cannot serve for {purpose}: it is a sum over the tokens of a "
                "Markov pair's sequences"
            )


def difference(values: Callable[[Draws], Floats], draws: Draws, step: float = STEP) -> Floats:
    """Return a central difference in log q, in which what `values` detaches is held fixed."""

    def over(steps: Floats) -> Floats:
        steps = np.exp2(np.log2(steps).round())  # a power of 2 is added without rounding
        above, below = replaying_detach(values, draws, [draws.raised(steps), draws.raised(-steps)])
        return np.asarray((above - below) / (2 * steps))

    size = np.abs(draws.log_ratio)
    slope = over((1e-8 * size).clip(step, 1e300))  # a step must not vanish beside a huge log-ratio
    if (is_near := (size < 2 * step) & (size > 0)).any():  # nor span a kink at 0, as |log r| has
        finer = over((size / 4).clip(1e-11, step))
        slope = np.where(is_near & (np.abs(finer - slope) > 1e-3), finer, slope)
    return slope
