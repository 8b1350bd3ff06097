"""Distributions over the tokens 0 … V − 1. Everything exact is a sum over them, in log space."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl._core import checks
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.catalog.growth import log_values
from approxkl.distributions.base import (
    Distribution,
    Outline,
    Pair,
    Seed,
    Shape,
    Space,
    Summary,
    parameter_array,
    warn_if_undefined,
)
from approxkl.estimators import k1_of, k2_of, k3_of

MAX_VOCABULARY = 1_000_000
_EPS = float(np.finfo(float).eps)
# Huge logits, as from a mask or a tiny temperature, are exact: they are not rounded small ones.
_LARGEST_OFFSET = 1e4  # between the two sides' logits; beyond it their difference loses digits
_LARGEST_TIE = 1e-10
_VALUES: dict[str, Callable[[Floats], Floats]] = {
    "k1": k1_of,
    "k2": k2_of,
    "k3": k3_of,
    "ratio": np.expm1,
}


class Categorical(Distribution):
    """A distribution over the tokens 0 … V − 1.

    Parameters
    ----------
    probs
        One for each token. Zeros are allowed. If they sum to 1 within 1e-4, they are renormalised
        in float64.
    logits
        In place of `probs`. −inf bans a token, and a huge negative number makes it very rare.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.Categorical([0.5, 0.3, 0.2]).truncated(top_k=2)
    Categorical([0.625, 0.375, 0.   ])
    """

    probs: Floats
    logprobs: Floats
    _given: Floats  # as passed, since normalising rounds away the difference of a close pair
    _from_logits: bool
    _space = Space((), is_discrete=True)

    def __init__(self, probs: Array = None, *, logits: Array = None) -> None:
        if (probs is None) == (logits is None):
            raise ValueError("give either probs or logits")
        from_logits = probs is None
        given = (
            parameter_array("logits", logits, 1)
            if from_logits
            else parameter_array("probs", probs, 1)
        )
        checks.count("the number of outcomes", given.size, most=MAX_VOCABULARY)
        with np.errstate(all="ignore"):
            if from_logits:
                if not math.isfinite(given.max()):
                    raise ValueError(
                        "logits must be finite or -inf, and at least one must be finite"
                    )
                logprobs = log_softmax(given)
                probs = np.exp(logprobs)
            else:
                if not (given >= 0).all():
                    raise ValueError(
                        f"probs must be 0 or more, but one is {given[~(given >= 0)][0]}"
                    )
                if not abs(given.sum() - 1) <= 1.000001e-4:
                    raise ValueError(
                        f"probs sum to {given.sum():.6g}, not 1: divide them by their sum, or "
                        "give logits"
                    )
                probs = given / given.sum()
                logprobs = np.log(probs)
        self._freeze(probs=probs, logprobs=logprobs, _given=given, _from_logits=from_logits)

    def sample(self, shape: Shape = (), *, rng: Seed = None) -> Floats:
        return self._cumulative.searchsorted(np.random.default_rng(rng).random(shape), side="right")

    def logprob(self, x: Array) -> Floats:
        return np.asarray(self.logprobs[as_tokens(x, self.probs.size)])[()]

    def tempered(self, temperature: float) -> Categorical:
        """Return the distribution whose logits are these, divided by the temperature."""
        temperature = checks.number("temperature", temperature, above=0)
        if temperature == 1:
            return self
        with np.errstate(over="ignore"):
            logits = (self.logprobs - self.logprobs.max()) / temperature
        # Overflow must not ban a token that is merely unlikely.
        lowest = np.where(self.logprobs > -math.inf, np.finfo(float).min, -math.inf)
        return Categorical(logits=np.maximum(logits, lowest))

    def truncated(self, *, top_k: int | None = None, top_p: float | None = None) -> Categorical:
        """Keep the `top_k` likeliest tokens, then the fewest of those that hold a share `top_p`.

        Of tied tokens, the earlier is kept.
        """
        kept = np.argsort(-self.logprobs, kind="stable")
        if top_k is not None:
            kept = kept[: checks.count("top_k", top_k)]
        if top_p is not None and top_p != 1:
            mass = self.probs[kept].cumsum()
            # The slack lets 0.7 + 0.2 reach 0.9.
            needed = checks.number("top_p", top_p, above=0, below=1) * mass[-1] * (1 - 1e-12)
            kept = kept[: mass.searchsorted(needed) + 1]
        logits = np.full(self.probs.size, -math.inf)
        logits[kept] = self.logprobs[kept]
        return Categorical(logits=logits)

    def __repr__(self) -> str:
        return f"Categorical({np.array2string(self.probs, separator=', ', threshold=8)})"

    @cached_property
    def _cumulative(self) -> Floats:
        cumulative = self.probs.cumsum()
        return np.asarray(cumulative / cumulative[-1])

    def _entropy(self) -> float:
        return 0.0 - float((self.probs * np.where(self.probs > 0, self.logprobs, 0)).sum())

    def _pair(self, p: Self, sampler: Self) -> CategoricalPair:
        return CategoricalPair(self, p, sampler)

    def _logprob_anywhere(self, x: Array) -> Floats:
        x = to_numpy(x)
        is_token = (x >= 0) & (x < self.probs.size) & (x == np.round(x))
        return np.where(
            is_token, self.logprobs[np.where(is_token, x, 0).astype(np.intp)], -math.inf
        )

    def _outline(self) -> Outline:
        tokens = np.flatnonzero(self.logprobs > -math.inf).astype(float)
        return Outline(tokens, ((tokens[0], tokens[-1]),), is_complete=True)

    def _parameters(self) -> tuple[Array, ...]:
        return (self.logprobs,)

    def _size(self) -> str:
        return f"{self.probs.size} outcomes"


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def as_tokens(x: Array, vocabulary: int) -> Floats:
    tokens = to_numpy(x)
    if (
        stray := tokens[~((tokens >= 0) & (tokens < vocabulary) & (tokens == np.round(tokens)))]
    ).size:
        raise ValueError(f"outcomes are whole numbers from 0 to {vocabulary - 1}, not {stray[0]}")
    return tokens.astype(np.intp)


class CategoricalPair(Pair):
    q: Categorical
    p: Categorical
    sampler: Categorical

    def __init__(self, q: Categorical, p: Categorical, sampler: Categorical) -> None:
        self.q, self.p, self.sampler = q, p, sampler
        in_q = q.logprobs > -math.inf
        self._outside = float(p.probs[~in_q].sum())
        with np.errstate(all="ignore"):
            self.log_ratio = _log_ratio(q, p, self.mass_outside)
            # k3's mean, which sums non-negative terms, falls short of the KL by just that mass.
            d = self.log_ratio[in_q]
            k3_mean = weighted(k3_of(d), q.probs[in_q], d, p.probs[in_q]).sum()
        self._kl = float(k3_mean) + self.mass_outside
        self._count = int(np.count_nonzero(sampler.logprobs > -math.inf))  # of outcomes
        self._all = Draws(self.log_ratio, (q.logprobs, p.logprobs))

    # Drawing token by token needs none of the next three, and each is as large as the vocabulary.

    @cached_property
    def _drawn(self) -> Floats:
        # Likeliest last: a multinomial gives the last outcome whatever rounding has left over.
        drawn = np.flatnonzero(self.sampler.logprobs > -math.inf)
        top = self.sampler.probs[drawn].argmax()
        return np.append(np.delete(drawn, top), drawn[top])

    @cached_property
    def outcomes(self) -> Draws:
        return self._all.map(lambda values: values[self._drawn])

    @cached_property
    def outcome_probs(self) -> Floats:
        return np.asarray(self.sampler.probs[self._drawn])

    @property
    def kl(self) -> float:
        return self._kl

    @property
    def mass_outside(self) -> float:
        return self._outside

    def closed_form(self, name: str) -> Summary | None:
        if name not in _VALUES:
            return None
        log_ratio, root_probs = (
            self.outcomes.log_ratio,
            np.exp(self.sampler.logprobs[self._drawn] / 2),
        )
        with np.errstate(all="ignore"):
            values = _VALUES[name](log_ratio)
            whole, root = (
                times_ratio(self.sampler, self.q, self.p, power)[self._drawn]
                if name in ("k3", "ratio")
                else None
                for power in (1, 0.5)
            )
            mean = float(weighted(values, self.outcome_probs, log_ratio, whole).sum())
            if self.sampler is self.q and name == "k1":
                mean = self.kl  # the plain sum cancels
            if self.sampler is self.q and name == "ratio":
                mean = -self.mass_outside
            scaled = weighted(values, root_probs, log_ratio, root)
            variance = _variance(scaled, root_probs, mean)
        is_negative = {"k1": log_ratio > 0, "ratio": log_ratio < 0}.get(name, False)
        negative = float((self.outcome_probs * is_negative).sum())
        return warn_if_undefined(Summary(mean, variance, min(1.0, negative)))

    def integrate(self, estimator: Estimator) -> Summary:
        return sum_over(estimator, self.outcomes, self.sampler.logprobs[self._drawn])

    def draw(self, rng: np.random.Generator, size: int, logprobs: bool) -> Draws:
        tokens = self.sampler.sample(size, rng=rng)
        return (self._all if logprobs else Draws(self.log_ratio)).map(lambda values: values[tokens])

    def counts_pay(self, size: int) -> bool:
        return size >= 2 * self._count

    def count(self, rng: np.random.Generator, size: int, batches: int) -> tuple[Draws, Floats]:
        return self.outcomes, rng.multinomial(size, self.outcome_probs, size=batches)


def _log_ratio(q: Categorical, p: Categorical, mass_outside: float) -> Floats:
    """Return log r for each token, to a relative accuracy even where it is tiny."""
    log_ratio: Floats = p.logprobs - q.logprobs
    shared = np.isfinite(log_ratio)
    q_probs, p_probs, q_given, p_given = (v[shared] for v in (q.probs, p.probs, q._given, p._given))
    rough = log_ratio[shared]
    if min(q_probs.sum(), p_probs.sum()) > 0.5:
        # Take the difference of what was given, which is log r plus a constant, then find the
        # constant from Σ q (r − 1) = Σ (p − q).
        gap = rough
        if q._from_logits and p._from_logits:
            gap = p_given - q_given
        elif not q._from_logits and not p._from_logits:
            change = (p_given - q_given) / q_given
            gap = np.where(
                np.abs(change) < 0.5, np.log1p(change), np.log(p_given) - np.log(q_given)
            )
        top = q_probs.argmax()
        gap = (gap - gap[top]) + rough[top] if abs(gap[top]) < _LARGEST_OFFSET else rough
        surplus = np.where(gap > 1, p_probs - q_probs, q_probs * np.expm1(gap)).sum()
        surplus += mass_outside - q.probs[~shared].sum()
        rough = gap - math.log1p(surplus / (1 - mass_outside))
    # Differences within the rounding of the inputs are ties, not negative draws.
    noise = 1.0
    for side in (q, p):
        logs = np.abs((side._given if side._from_logits else side.logprobs)[shared])
        noise = noise + logs + (side.probs[shared] * logs).sum()
    is_tie = np.abs(rough) <= np.minimum(2 * _EPS * noise, _LARGEST_TIE)
    log_ratio[shared] = np.where(is_tie, 0.0, rough)
    return log_ratio


def times_ratio(sampler: Any, q: Any, p: Any, power: float) -> Floats:
    """Return samplerᵖᵒʷᵉʳ × r for each token, where the one may underflow and the other overflow.

    The sampler and q cancel first: added to a masked logit, p's would be lost in rounding.
    """
    return np.asarray(np.exp((power * sampler.logprobs - q.logprobs) + p.logprobs))


def weighted(
    values: Floats, weight: Floats, log_ratio: Floats, weighted_ratio: Floats | None = None
) -> Floats:
    """Return weight × values. `weighted_ratio` stands in for it where values that follow r do."""
    # A value that merely overflowed cannot outweigh a weight that underflowed.
    is_lost = (weight == 0) & np.isfinite(log_ratio)
    product = np.where(is_lost, 0.0, np.where(np.isinf(values), values, weight * values))
    if weighted_ratio is None:
        return product
    return np.where((log_ratio > 50) & (log_ratio < math.inf), weighted_ratio, product)


@np.errstate(all="ignore")
def sum_over(estimator: Estimator, outcomes: Draws, logprobs: Floats) -> Summary:
    """Summarise an estimator on a list of outcomes, which have these log-probs of being drawn."""
    assert outcomes.logprobs
    values, root = estimator.values(outcomes), np.exp(logprobs / 2)
    scaled = np.where(np.isinf(values), values, root * values)
    terms = np.where(np.isinf(values), values, root * scaled)
    is_negative = values < 0
    if (lost := ~np.isfinite(values) & np.isfinite(outcomes.log_ratio)).any():
        far = outcomes.map(lambda values: values[lost])
        assert far.logprobs
        extended = log_values(estimator, far)
        first, second = (extended.log_terms(n, logprobs[lost], *far.logprobs) for n in (1, 2))
        sign = np.where(extended.is_guess & (first > -40), math.nan, extended.sign)
        terms[lost], scaled[lost] = sign * np.exp(first), sign * np.exp(second / 2)
        is_negative[lost] = extended.sign < 0
    mean, negative = float(terms.sum()), float(np.exp(logprobs[is_negative]).sum())
    return warn_if_undefined(Summary(mean, _variance(scaled, root, mean), min(1.0, negative)))


def _variance(scaled: Floats, root: Floats, mean: float) -> float:
    """Return the variance from √weight × value and √weight."""
    if not math.isfinite(mean):
        return abs(mean)
    deviation = scaled - root * mean
    return (
        0.0
        if (np.abs(deviation) <= 4 * _EPS * np.abs(scaled)).all()
        else float((deviation**2).sum())
    )
