"""GRPO on a table of prompts × answers, small enough that reward, KL and optimum are exact.

A reward depends on the answer alone, so a group's counts of each answer carry all of its draws.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from approxkl._arrays import Floats
from approxkl.catalog.estimator import Draws
from approxkl.distributions.categorical import log_softmax
from approxkl.training.gradients import Penalty


@dataclass(frozen=True)
class Task:
    rewards: Floats  # prompts × answers
    ref_logprobs: Floats

    def score(self, logprobs: Floats) -> tuple[Floats, Floats]:
        """Return the exact reward and KL(q‖p), as means over the prompts."""
        q = np.exp(logprobs)
        reward = (q * self.rewards).sum(axis=-1).mean(axis=-1)
        kl = (q * (logprobs - self.ref_logprobs)).sum(axis=-1).mean(axis=-1)
        return reward, kl

    def optimum(self, beta: float) -> Floats:
        """Maximise reward − β·KL(q‖p), which gives q ∝ p·exp(reward/β)."""
        return log_softmax(self.ref_logprobs + self.rewards / beta)

    def swapped_optimum(self, beta: float) -> Floats:
        """Maximise reward − β·KL(p‖q), which gives q = β·p/(μ − reward) for some μ."""
        scaled = beta * np.exp(self.ref_logprobs)
        gap = self.rewards.max(-1, keepdims=True) - self.rewards
        # Bisect for μ less the best reward, at which q sums to 1.
        low, high = np.zeros_like(gap[:, :1]), np.full_like(gap[:, :1], beta)
        for _ in range(100):
            middle = (low + high) / 2
            is_too_low = (scaled / (middle + gap)).sum(axis=-1, keepdims=True) > 1
            low, high = np.where(is_too_low, middle, low), np.where(is_too_low, high, middle)
        return log_softmax(np.log(scaled / (high + gap)))


@dataclass(frozen=True)
class Trainer:
    penalty: Penalty | None
    normalise: bool  # divide advantages by the group's standard deviation
    group_size: int
    epochs: int  # steps on each batch
    clip: float  # PPO's ε
    learning_rate: float

    def train(self, task: Task, betas: Floats, rng: np.random.Generator) -> Iterator[Floats]:
        """Train a policy for each entry of `betas`, and yield their log-probs after each batch."""
        beta = betas[..., None, None]
        logprobs = task.ref_logprobs + 0 * beta
        while True:
            # A policy that has diverged stays NaN, whatever is drawn for it.
            counts = rng.multinomial(self.group_size, np.nan_to_num(np.exp(logprobs)))
            logprobs = self.update(task, beta, logprobs, counts / self.group_size)
            # Training can be chaotic, so the last digits, which vary with the CPU, must not stay.
            grid = self.learning_rate * 2**-20
            logprobs = log_softmax(np.round(logprobs / grid) * grid)
            yield logprobs

    @np.errstate(all="ignore")
    def update(self, task: Task, beta: Floats, old: Floats, drawn: Floats) -> Floats:
        """Ascend the clipped objective on one batch, in which `drawn` is each answer's share."""

        def mean(values: Floats) -> Floats:
            return np.asarray((drawn * values).sum(axis=-1, keepdims=True))

        def penalty(placement: str, logprobs: Floats) -> Floats | float:
            if self.penalty is None or self.penalty.placement != placement:
                return 0.0
            draws = Draws.of(logprobs, task.ref_logprobs + 0 * old)
            return np.where(drawn > 0, beta * self.penalty.factor(draws, logprobs - old), 0.0)

        reward = task.rewards - penalty("reward", old)
        advantage = reward - mean(reward)
        if self.normalise:  # by the sample's standard deviation, plus TRL's 1e-4
            advantage /= np.sqrt(mean(advantage**2) / (1 - 1 / self.group_size)) + 1e-4
        logprobs = old
        for _ in range(self.epochs):
            ratio = np.exp(logprobs - old)
            is_clipped = np.where(advantage > 0, ratio > 1 + self.clip, ratio < 1 - self.clip)
            gain = np.where(is_clipped, 0.0, ratio * advantage)
            pull = drawn * (gain - penalty("loss", logprobs))
            gradient = pull - np.exp(logprobs) * pull.sum(axis=-1, keepdims=True)
            logprobs = log_softmax(logprobs + self.learning_rate * gradient)
        return logprobs
