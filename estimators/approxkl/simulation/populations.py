"""Sources of batches as a trainer has them, in sequences or with weights, whose KL is known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import special

from approxkl._arrays import Floats
from approxkl.distributions.base import Pair, stream_key
from approxkl.distributions.categorical import CategoricalPair
from approxkl.distributions.markov import MarkovPair
from approxkl.distributions.tokens import Tokens
from approxkl.inference.sums import Sums

Draw: TypeAlias = Callable[[np.random.Generator, tuple[int, int]], Sums]  # of batches × clusters

_BLIND = 0.05  # e⁻³ is just below, so only what is expected under three times can pass it


@dataclass(frozen=True)
class Outcomes:
    """All that can be drawn, if it can be listed: tokens, or whole recorded clusters."""

    chance: Floats
    excess: Floats  # of its k1 over the KL
    in_a_cluster: float = 1.0

    @np.errstate(all="ignore")
    def is_blind(self, clusters: int) -> bool:
        """Tell whether one outcome's absence puts the KL above k1's interval in 5% of batches."""
        is_possible, size = self.chance > 0, clusters * self.in_a_cluster
        chance, excess = self.chance[is_possible], self.excess[is_possible]
        drop, squares = chance * excess / (1 - chance), chance * excess**2
        variance = ((squares.sum() - squares) / (1 - chance) - drop**2).clip(0)
        is_missed = special.ndtr(drop / np.sqrt(variance / size) - special.ndtri(0.975))
        return bool(((1 - chance) ** size * is_missed > _BLIND).any())


@dataclass(frozen=True)
class Population:
    draw: Draw
    key: int  # of its random streams
    unit: str
    width: int  # random numbers in a cluster
    truths: dict[str, float]  # by aggregate
    outcomes: Outcomes | None = None
    has_variance: bool = True  # without one, k1's mean rests on undrawn values at every size

    def is_blind(self, clusters: int) -> bool:
        return self.outcomes.is_blind(clusters) if self.outcomes else not self.has_variance


@np.errstate(all="ignore")
def of_pair(pair: Pair) -> Population:
    """Take a Markov pair token by token, and weight any pair's draws if it has a sampler."""
    key, is_stale = stream_key(pair.q, pair.p, pair.sampler), pair.sampler is not pair.q

    @np.errstate(all="ignore")
    def sums(mine: Floats, theirs: Floats, drawn_by: Floats, counted: Floats) -> Sums:
        log_ratio = np.where(mine > -np.inf, theirs - mine, 0.0)  # else its weight is 0
        return Sums.of_ratios(log_ratio, counted, mine - drawn_by if is_stale else None)

    if isinstance(pair, MarkovPair):
        tokens = Tokens(pair)
        truths = {"token-mean": tokens.kl, "seq-mean-token-sum": tokens.kl * tokens.length}
        chance = tokens.visits[:, None] * pair.sampler.probs / tokens.length
        outcomes = Outcomes(chance, _weighted_k1(pair) - tokens.kl, tokens.length)
        draw: Draw = lambda rng, shape: sums(*tokens.draw(rng, shape))  # noqa: E731
        return Population(draw, key, "sequence", pair.width, truths, outcomes)

    def draw_singly(rng: np.random.Generator, shape: tuple[int, int]) -> Sums:
        x = pair.sampler.sample(shape, rng=rng)
        q, p, sampler = (
            one._logprob_anywhere(x)[..., None] for one in (pair.q, pair.p, pair.sampler)
        )
        return sums(q, p, sampler, np.ones(q.shape, bool))

    listed = None
    if isinstance(pair, CategoricalPair):
        listed = Outcomes(pair.sampler.probs, _weighted_k1(pair) - pair.kl)
    has_variance = pair.known("k1").variance != np.inf
    truths = {"token-mean": pair.kl}
    return Population(draw_singly, key, "draw", pair.width, truths, listed, has_variance)


def _weighted_k1(pair: CategoricalPair | MarkovPair) -> Floats:
    return np.where(pair.q.probs > 0, -pair.log_ratio * pair.q.probs / pair.sampler.probs, 0.0)


def of_recording(log_ratio: Floats, counted: Floats, unit: str) -> Population:
    """Resample rows. The truth is then their own mean of k1, which is −E[log r] among them."""
    log_ratio, count = np.where(counted, log_ratio, 0.0), len(counted)
    k1, lengths = -log_ratio.sum(axis=1), counted.sum(axis=1)
    truths = {"token-mean": float(k1.sum() / lengths.sum())}
    outcomes = Outcomes(np.full(count, 1 / count), k1 - truths["token-mean"] * lengths)
    if unit == "sequence":
        truths["seq-mean-token-sum"] = float(k1.mean())

    def draw(rng: np.random.Generator, shape: tuple[int, int]) -> Sums:
        rows = rng.integers(count, size=shape)
        return Sums.of_ratios(log_ratio[rows], counted[rows])

    return Population(draw, count, unit, counted.shape[1], truths, outcomes)
