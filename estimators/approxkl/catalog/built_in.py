"""The estimators that have a name. Each is one definition, which every function and study finds.

A definition's keywords are the estimator's parameters, which users can set and sweep.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from approxkl._arrays import Array, Floats, namespace, quiet
from approxkl._core import checks
from approxkl.catalog import fitting
from approxkl.catalog.auto import auto_of
from approxkl.catalog.estimator import Definition, Draws, Estimator
from approxkl.catalog.fitting import Fit, Terms
from approxkl.estimators import control_variate_of, k1_of, k2_of, k3_of, log_ratio_of

Formula: TypeAlias = Callable[..., Array]

BUILT_IN: dict[str, Definition] = {}


def per_draw(
    name: str, slope: Formula | None = None, *, coefficient: float = math.nan
) -> Callable[[Formula], Formula]:
    """Define an estimator by a formula in the log-ratio.

    `slope` is its derivative in log q, which is otherwise taken numerically. `coefficient` is its
    λ, if it is −log r + λ(r − 1). A pair that has a closed form under `name` uses it, and others
    integrate.
    """

    def define(formula: Formula) -> Formula:
        def build(**parameters: float) -> Estimator:
            value = functools.partial(formula, **parameters)
            return Estimator(
                name,
                lambda draws: value(draws.log_ratio),
                closed_form=name,
                coefficient=coefficient,
                derivative=slope and (lambda draws: slope(draws.log_ratio, **parameters)),
                function=lambda logprob, ref: value(log_ratio_of(logprob, ref, None, None)),
            )

        BUILT_IN[name] = Definition(build, tuple(inspect.signature(formula).parameters)[1:])
        return formula

    return define


def fitted(name: str, fit: Fit) -> None:
    """Define an estimator by the way that it takes λ from a batch."""

    def values(draws: Draws) -> Floats:
        terms = Terms.of(draws.log_ratio)
        return np.asarray(terms.blend(fit.coefficients(terms, None)).mean(axis=-1))

    BUILT_IN[name] = Definition(lambda: Estimator(name, values, per_batch=True, fit=fit))


def over_tokens(name: str) -> None:
    """Define a sum over a sequence's tokens, which a Markov pair provides."""
    BUILT_IN[name] = Definition(
        lambda: Estimator(name, lambda d: d.token_sums[name], reads="tokens", closed_form=name)
    )


per_draw("k1", np.ones_like, coefficient=0.0)(k1_of)
per_draw("k2", np.negative)(k2_of)
per_draw("k3", lambda log_ratio: -np.expm1(log_ratio), coefficient=1.0)(k3_of)

_CAP = 10.0


def _capped_slope(log_ratio: Floats, cap: float = _CAP) -> Floats:
    return np.where(log_ratio > math.log(cap), 1.0, -np.expm1(log_ratio))


@per_draw("capped", _capped_slope)
def capped(log_ratio: Array, cap: float = _CAP) -> Array:
    """Return min(r, cap) − 1 − log r, which is k3 below the cap and falls like k1 above it."""
    xp, limit = namespace(log_ratio), math.log(checks.number("cap", cap, above=0))
    with quiet(xp):
        below = k3_of(xp.clip(log_ratio, -math.inf, limit))
        return xp.where(log_ratio > limit, (cap - 1) - log_ratio, below)


fitted("fitted", fitting.ON_THE_BATCH)
fitted("leave-one-out", fitting.HELD_OUT)
BUILT_IN["auto"] = Definition(
    lambda: Estimator("auto", lambda d: auto_of(d.log_ratio), per_batch=True, is_auto=True)
)

over_tokens("token-k2")
over_tokens("token-k3")
over_tokens("rao-blackwell")


def with_coefficient(name: str, coefficient: float) -> Estimator:
    """Return −log r + λ(r − 1) for a fixed λ."""
    return Estimator(
        name,
        lambda draws: control_variate_of(draws.log_ratio, coefficient),
        coefficient=coefficient,
    )
