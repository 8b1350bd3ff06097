"""A tabular autoregressive policy, whose KL and moments are exact by dynamic programming."""

from __future__ import annotations

import math
from functools import cached_property
from itertools import product
from typing import Self, TypeAlias

import numpy as np

from approxkl._arrays import Array, Floats
from approxkl._core import checks
from approxkl.catalog.estimator import Draws
from approxkl.distributions.base import (
    Distribution,
    Pair,
    Seed,
    Shape,
    Space,
    Summary,
    parameter_array,
)
from approxkl.distributions.categorical import (
    Categorical,
    CategoricalPair,
    as_tokens,
    times_ratio,
    weighted,
)
from approxkl.estimators import k2_of, k3_of

MAX_TOKENS = 256
MAX_LENGTH = 4096
_MAX_ENUMERATED = 1 << 20

# A lower triangular matrix that acts on v = (1, d, k). Each entry is a table, with a value a step.
Move: TypeAlias = list[list[Floats]]


class MarkovPolicy(Distribution):
    """A distribution over sequences, in which each token depends on the one before.

    Token 0 ends a sequence. A sequence is `max_length` tokens along the last axis, padded with 0.

    Parameters
    ----------
    probs, logits
        One of the two, as a square table. Row 0 is the first token's distribution, and row i is the
        one that follows token i.
    max_length
        At which a sequence ends in any case.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.MarkovPolicy([[0, 1, 0], [0, 0, 1], [1, 0, 0]], max_length=4).sample(rng=0)
    array([1, 2, 0, 0])
    """

    probs: Floats
    logprobs: Floats
    max_length: int
    _rows: tuple[Categorical, ...]

    def __init__(self, probs: Array = None, *, logits: Array = None, max_length: int) -> None:
        if (probs is None) == (logits is None):
            raise ValueError("give either probs or logits")
        name, given = ("logits", logits) if probs is None else ("probs", probs)
        table = parameter_array(name, given, 2)
        if table.shape[0] != table.shape[1]:
            raise ValueError(
                f"{name} must have one row for each token, but its shape is {table.shape}"
            )
        checks.count("the number of tokens", len(table), most=MAX_TOKENS)
        rows = []
        for index, row in enumerate(table):
            try:
                rows.append(Categorical(**{name: row}))
            except ValueError as error:
                raise ValueError(f"row {index}: {error}") from None
        self._freeze(
            probs=np.array([row.probs for row in rows]),
            logprobs=np.array([row.logprobs for row in rows]),
            max_length=checks.count("max_length", max_length, most=MAX_LENGTH),
            _rows=tuple(rows),
            _space=Space((int(max_length),), is_discrete=True),
        )

    def sample(self, shape: Shape = (), *, rng: Seed = None) -> Floats:
        shape = np.broadcast_shapes(shape)
        rng, size = np.random.default_rng(rng), math.prod(shape)
        # Row i's cumulative sums are moved to [i, i + 1], so that one search serves every row.
        ladder = np.concatenate([index + row._cumulative for index, row in enumerate(self._rows)])
        tokens = np.zeros((self.max_length, size), np.intp)
        alive, state = np.arange(size), np.zeros(size, np.intp)
        for position in tokens:
            uniform = np.minimum(rng.random(alive.size), 1 - 1e-13)
            state = ladder.searchsorted(state + uniform, side="right") - state * len(self._rows)
            position[alive] = state
            alive, state = alive[state != 0], state[state != 0]
        return tokens.T.reshape(*shape, self.max_length)

    def logprob(self, x: Array) -> Floats:
        tokens = as_tokens(x, len(self._rows))
        if tokens.shape[-1:] != (self.max_length,):
            raise ValueError(f"sequences must be padded with 0 to {self.max_length} tokens")
        return np.asarray(_along(self.logprobs, steps_of(tokens, len(self._rows))))[()]

    def __repr__(self) -> str:
        return f"<MarkovPolicy with {self._size()}>"

    def _visits(self) -> Floats:
        """Return the chance of being at each row of the table, for each position."""
        visits = np.zeros((self.max_length, len(self._rows)))
        visits[0, 0] = 1
        for position in range(1, self.max_length):
            visits[position, 1:] = visits[position - 1] @ self.probs[:, 1:]
        return visits

    def _reachable(self) -> Floats:
        """Return which steps can happen, however small their chance."""
        possible, rows = self.logprobs > -math.inf, np.arange(len(self._rows)) == 0
        for _ in range(min(self.max_length, rows.size) - 1):
            rows = rows | possible[rows].any(axis=0)
        return np.asarray(possible & rows[:, None])

    def _entropy(self) -> float:
        return float(self._visits().sum(axis=0) @ [row._entropy() for row in self._rows])

    def _pair(self, p: Self, sampler: Self) -> MarkovPair:
        return MarkovPair(self, p, sampler)

    def _parameters(self) -> tuple[Array, ...]:
        return self.logprobs, self.max_length

    def _size(self) -> str:
        return f"{len(self._rows)} tokens and max_length {self.max_length}"


def steps_of(tokens: Floats, vocabulary: int) -> Floats:
    """Index each step in the flattened table. Padding indexes one place past its end."""
    previous = np.zeros_like(tokens)
    previous[..., 1:] = tokens[..., :-1]
    steps = previous * vocabulary + tokens
    steps[..., 1:][np.logical_or.accumulate(tokens[..., :-1] == 0, axis=-1)] = vocabulary**2
    return np.asarray(steps)


def _along(table: Floats, steps: Floats) -> Floats:
    return np.asarray(np.append(table, 0.0)[steps].sum(axis=-1))


class MarkovPair(Pair):
    q: MarkovPolicy
    p: MarkovPolicy
    sampler: MarkovPolicy
    token_estimators = ("token-k2", "token-k3", "rao-blackwell")

    def __init__(self, q: MarkovPolicy, p: MarkovPolicy, sampler: MarkovPolicy) -> None:
        self.q, self.p, self.sampler, self.width = q, p, sampler, q.max_length
        rows = [
            CategoricalPair(mine, theirs, mine)
            for mine, theirs in zip(q._rows, p._rows, strict=True)
        ]
        self.log_ratio = np.array([row.log_ratio for row in rows])
        row_kl = np.array([row.kl for row in rows])
        self._token_values = {
            "token-k2": k2_of(self.log_ratio),
            "token-k3": k3_of(self.log_ratio),
            "rao-blackwell": np.broadcast_to(row_kl[:, None], self.log_ratio.shape),
        }
        self._row_kl = row_kl
        self._summaries: dict[str, Summary] = {}

    @cached_property
    def kl(self) -> float:
        reached = self.q._reachable().any(axis=1)
        if not np.isfinite(self._row_kl[reached]).all():
            return math.inf
        return float(self.q._visits().sum(axis=0)[reached] @ self._row_kl[reached])

    def draw(self, rng: np.random.Generator, size: int, logprobs: bool) -> Draws:
        steps = steps_of(self.sampler.sample(size, rng=rng), len(self.log_ratio))
        return Draws(
            _along(self.log_ratio, steps),
            (_along(self.q.logprobs, steps), _along(self.p.logprobs, steps)) if logprobs else None,
            {name: _along(values, steps) for name, values in self._token_values.items()},
        )

    def closed_form(self, name: str) -> Summary | None:
        if name not in ("k1", "k2", "k3", "ratio", *self.token_estimators):
            return None
        if name not in self._summaries:  # each takes seconds at the limits
            self._summaries[name] = self._summary(name)
        return self._summaries[name]

    @np.errstate(all="ignore")
    def _summary(self, statistic: str) -> Summary:
        reachable = self.sampler._reachable()
        step = np.where(reachable, self.log_ratio, 0.0)
        # With d the log-ratio so far, each statistic k moves to add + couple·d + keep·k.
        one, zero = reachable.astype(float), np.zeros(step.shape)
        moves = {
            "k1": (-step, zero, one),
            "k2": (k2_of(step), step, one),
            "k3": (k3_of(step), np.expm1(step), np.exp(step)),
            "ratio": (np.expm1(step), zero, np.exp(step)),
        } | {n: (np.where(reachable, v, 0.0), zero, one) for n, v in self._token_values.items()}
        follow_r = {"k3": (0, 1, 2), "ratio": (0, 2), "token-k3": (0,)}.get(statistic, ())

        def move(power: float) -> Move:
            weight = np.exp(power * self.sampler.logprobs) * reachable
            ratio = times_ratio(self.sampler, self.q, self.p, power)
            add, couple, keep = (
                weighted(part, weight, step, ratio if index in follow_r else None)
                for index, part in enumerate(moves[statistic])
            )
            drift = weight * np.where(np.isfinite(step), step, 0.0)
            return [[weight], [drift, weight], [add, couple, keep]]

        whole = move(1)
        prob_negative = self._prob_positive(step) if statistic == "k1" else 0.0
        if not np.isfinite(add := whole[2][0]).all():
            mean = float(add[~np.isfinite(add)].sum())
            return Summary(mean, abs(mean), prob_negative)
        mean, square = _moments_at_the_end(whole, move(0.5), self.width)
        variance = square - mean * mean if math.isfinite(square) else math.inf
        if self.sampler is self.q and statistic == "k1":
            mean = self.kl  # the plain sum cancels
        return Summary(mean, 0.0 if variance < 1e-14 * square else variance, prob_negative)

    def _prob_positive(self, step: Floats) -> float:
        """Enumerate the sequences for P(log r > 0), or give NaN if they are too many."""
        state, chance, total = np.zeros(1, np.intp), np.ones(1), 0.0
        # A sequence is positive only beyond the rounding of its own steps.
        step, log_ratio = step - 1e-14 * np.nan_to_num(np.abs(step)), np.zeros(1)
        for position in range(self.width):
            if state.size * len(step) > _MAX_ENUMERATED:
                return math.nan
            source, token = np.nonzero(self.sampler.probs[state])
            chance = chance[source] * self.sampler.probs[state[source], token]
            log_ratio = log_ratio[source] + step[state[source], token]
            ended = (token == 0) | (position == self.width - 1)
            total += chance[ended & (log_ratio > 0)].sum()
            state, chance, log_ratio = token[~ended], chance[~ended], log_ratio[~ended]
        return float(total)


def _moments_at_the_end(whole: Move, root: Move, length: int) -> tuple[float, float]:
    """Return E[k] and E[k²], from the move times each step's chance, and times its square root.

    Each E[vᵢvⱼ], kept for the sequences at each row, is linear in those one position earlier. First
    moments use `whole` alone, so that they stay finite when the second ones do not.
    """
    moments = [(i, j) for i in range(3) for j in range(i + 1)]
    links: dict[tuple[int, int], Floats] = {}  # from one moment to another
    for target, (i, j) in enumerate(moments):
        for a, b in product(range(i + 1), range(j + 1)):
            link = moments.index((max(a, b), min(a, b))), target
            links[link] = links.get(link, 0) + (root[i][a] * root[j][b] if j else whole[i][a])
    links = {link: table for link, table in links.items() if table.any()}
    now, ended = np.zeros((len(moments), len(whole[0][0]))), np.zeros(len(moments))
    now[0, 0] = 1
    for _ in range(length):
        before, now = now, np.zeros_like(now)
        for (source, target), table in links.items():
            now[target] += before[source] @ table
        ended += now[:, 0]
        now[:, 0] = 0
    ended += now.sum(axis=1)
    return float(ended[moments.index((2, 0))]), float(ended[moments.index((2, 2))])
