"""A Markov pair read as a trainer reads it: token by token, on the sampler's own prefixes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from approxkl._arrays import Floats
from approxkl.distributions.markov import MarkovPair, steps_of


@dataclass(frozen=True)
class Tokens:
    pair: MarkovPair

    @cached_property
    def visits(self) -> Floats:
        """Return how often a sequence is expected at each row of the table."""
        return np.asarray(self.pair.sampler._visits().sum(axis=0))

    @property
    def length(self) -> float:
        return float(self.visits.sum())

    @property
    def kl(self) -> float:
        """Return the KL of the next token, averaged over all positions that are reached."""
        reached = self.visits > 0
        return float(self.visits[reached] @ self.pair._row_kl[reached]) / self.length

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[Floats, ...]:
        """Return each token's log-prob under q, p and the sampler, and the mask."""
        pair, size = self.pair, len(self.visits)
        steps = steps_of(pair.sampler.sample(shape, rng=rng), size)
        sides = (np.append(one.logprobs, 0.0)[steps] for one in (pair.q, pair.p, pair.sampler))
        return *sides, steps < size * size

    def means(self, values: Floats) -> dict[str, float]:
        """Return what two aggregates converge to, given a value for each step of the table."""
        chances = self.pair.sampler.probs
        gains = chances * np.where(self.pair.sampler._reachable(), values, 0.0)
        # For the sequences at each row: their chance, and their sum so far times that chance.
        alive, summed, by_sequence = 1.0 * (np.arange(len(chances)) == 0), 0 * self.visits, 0.0
        for length in range(1, self.pair.width + 1):
            alive, summed = alive @ chances, summed @ chances + alive @ gains
            by_sequence += (summed[0] if length < self.pair.width else summed.sum()) / length
            alive[0] = summed[0] = 0
        return {
            "token-mean": float(self.visits @ gains.sum(axis=1)) / self.length,
            "seq-mean-token-mean": float(by_sequence),
        }
