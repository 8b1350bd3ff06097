"""One pair at one batch size: the job behind `simulate`.

Draws come in blocks of a constant size, each from its own random stream. A block holds several
whole batches, or a piece of one large batch.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller

import numpy as np

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.catalog.fitting import Terms
from approxkl.distributions.base import Pair, stream_key
from approxkl.distributions.pairing import warn_if_unknown
from approxkl.inference import intervals
from approxkl.inference.evidence import Evidence
from approxkl.simulation import contests, scores
from approxkl.simulation.jobs import Job, Row, State, stream
from approxkl.simulation.moments import COUNT, M2, TOTAL, pool, tally
from approxkl.simulation.residues import without_residue_ratios, without_residues

BLOCK = 1 << 17  # random numbers; changing this changes every draw
_BLOCKS_PER_PART = 4
MAX_NUMBERS = 10**11
MAX_WHOLE_BATCH = 10**7
_SUMS = ("errors", "products")  # the rest of a state are tallies


@dataclass(frozen=True, eq=False)
class SimulationJob:
    pair: Pair
    samples: int
    replicates: int
    estimators: Mapping[str, Estimator]
    baseline: str | None
    seed: int

    def job(self) -> Job:
        self.check()
        return Job(self.run, self.rows, self.parts, self.merge)

    def check(self) -> None:
        """Refuse, before any work, what could not be done."""
        numbers = self.samples * self.replicates * self.pair.width
        checks.count("samples × replicates × dimension", numbers, most=MAX_NUMBERS)
        if self._whole_batches:
            checks.count("samples, for a per-batch estimator,", self.samples, most=MAX_WHOLE_BATCH)
        for estimator in self.estimators.values():
            self.pair.require(estimator)

    @cached_property
    def _key(self) -> int:
        return stream_key(self.pair.q, self.pair.p, self.pair.sampler)

    @cached_property
    def _whole_batches(self) -> bool:
        return any(estimator.per_batch for estimator in self.estimators.values())

    @cached_property
    def _block_shape(self) -> tuple[int, int]:
        """Return the batches in a block, and the draws that it holds of each."""
        if self.pair.counts_pay(self.samples):
            return max(1, BLOCK // self.samples), self.samples
        draws = max(BLOCK // self.pair.width, 256 if self.pair.token_estimators else 1)
        return max(1, draws // self.samples), min(draws, self.samples)

    @cached_property
    def _pieces(self) -> int:
        """Return the blocks that one batch takes."""
        return -(-self.samples // self._block_shape[1])

    @cached_property
    def _lane(self) -> tuple[int, int]:
        """Return the length of a run of blocks that no part may straddle, and a part's length."""
        if self._pieces > 1:
            return self._pieces, self._pieces if self._whole_batches else _BLOCKS_PER_PART
        return -(-self.replicates // self._block_shape[0]), _BLOCKS_PER_PART

    @property
    def parts(self) -> int:
        lane, span = self._lane
        return -(-lane // span) * (self.replicates if self._pieces > 1 else 1)

    def _blocks(self, part: int) -> Iterator[tuple[Draws, Floats | None, Draws | None]]:
        """Yield draws as batches × draws, or outcomes and their counts; and whole batches."""
        (lane, span), (batches, size) = self._lane, self._block_shape
        lanes_before, place = divmod(part, -(-lane // span))
        logprobs = any(estimator.reads == "log-probs" for estimator in self.estimators.values())
        pieces = []
        for index in range(place * span, min((place + 1) * span, lane)):
            block = lanes_before * lane + index
            rng = stream(self.seed, self._key, self.samples, block)
            group, piece = divmod(block, self._pieces)
            rows, width = (
                min(batches, self.replicates - group * batches),
                min(size, self.samples - piece * size),
            )
            counts = None
            if self.pair.counts_pay(self.samples):
                draws, counts = self.pair.count(rng, width, rows)
            else:
                draws = self.pair.draw(rng, rows * width, logprobs).map(
                    methodcaller("reshape", rows, width)
                )
            if self._whole_batches:
                pieces.append(draws if counts is None else _spelled_out(draws, counts, rng))
            if len(pieces) == self._pieces:
                whole, pieces = _joined(pieces), []
                yield draws, counts, whole
            else:
                yield draws, counts, None

    @np.errstate(all="ignore")
    def run(self, part: int) -> State:
        tallies, closed = [], []
        for draws, counts, whole in self._blocks(part):
            tallies.append(self._tally(draws, counts))
            if self._pieces == 1 or whole:
                closed.append(
                    self._close(pool(np.array(tallies)) if self._pieces > 1 else tallies[0], whole)
                )
                tallies = []
        if tallies:
            return self._settle(self._empty() | {"open": pool(np.array(tallies))[0]})
        return _combined(closed)

    @np.errstate(all="ignore")
    def merge(self, done: State, following: State) -> State:
        return self._settle(_combined([done, following]))

    def rows(self, done: State) -> list[Row]:
        warn_if_unknown(self.pair)
        rows = scores.rows(
            done, self.estimators, self.pair, self.samples, self.replicates, self.baseline
        )
        rows = list(map(without_residues, rows))
        if self.replicates == 1:
            return rows
        if self.baseline:
            rows = without_residue_ratios(rows, rows[list(self.estimators).index(self.baseline)])
        return contests.with_rmse_over_best(rows, done["products"], self.replicates)

    def _tally(self, draws: Draws, counts: Floats | None) -> Floats:
        """Return a tally for each batch and estimator. Per-batch estimators have none."""
        batches = len(draws.log_ratio if counts is None else counts)
        tallies = np.full((batches, len(self.estimators), 6), np.nan)
        for index, estimator in enumerate(self.estimators.values()):
            if not estimator.per_batch:
                tallies[:, index] = tally(estimator.values(draws), counts)
        return tallies

    def _empty(self) -> State:
        widths = {"open": 6, "draws": 6, "estimates": 6, "errors": len(scores.ERRORS)}
        widths["products"] = len(self.estimators)
        return {name: np.zeros((len(self.estimators), width)) for name, width in widths.items()}

    def _settle(self, state: State) -> State:
        """Close the open batch, if its last piece has arrived."""
        if state["open"][0, COUNT] != self.samples:
            return state
        return _combined(
            [state | {"open": self._empty()["open"]}, self._close(state["open"][None], None)]
        )

    def _close(self, tallies: Floats, whole: Draws | None) -> State:
        """Score finished batches against the true KL."""
        value = tallies[..., TOTAL].T / self.samples
        stderr = np.sqrt(tallies[..., M2].T / self.samples / (self.samples - 1))
        answers = [
            scores.Answers.around(*one, self.samples) for one in zip(value, stderr, strict=True)
        ]
        for index, estimator in enumerate(self.estimators.values()):
            if whole and estimator.per_batch:
                answers[index] = _on_batches(estimator, whole)
        baseline = list(self.estimators).index(self.baseline) if self.baseline else None
        return self._empty() | {
            "draws": pool(tallies),
            "estimates": tally(np.array([one.value for one in answers], float)),
            "errors": scores.error_sums(answers, self.pair.kl, baseline),
            "products": contests.products(answers, self.pair.kl),
        }


def _on_batches(estimator: Estimator, whole: Draws) -> scores.Answers:
    if not estimator.adapts:
        return scores.Answers(estimator.values(whole), np.nan, np.nan)
    evidence = Evidence.of_draws(whole.log_ratio)
    if estimator.is_bracketed:
        return scores.Answers.of(intervals.bracketed(evidence))
    return scores.Answers.of(intervals.named(evidence, Terms.of(whole.log_ratio), estimator))


def _combined(states: list[State]) -> State:
    stacked = {name: np.array([state[name] for state in states]) for name in states[0]}
    return {name: v.sum(axis=0) if name in _SUMS else pool(v) for name, v in stacked.items()}


def _spelled_out(outcomes: Draws, counts: Floats, rng: np.random.Generator) -> Draws:
    """Turn counts into the draws that they stand for, in a random order."""
    index = np.tile(np.arange(counts.shape[1]), len(counts)).repeat(counts.ravel())
    index = rng.permuted(index.reshape(len(counts), -1), axis=1)
    return outcomes.map(lambda values: values[index])


def _joined(pieces: list[Draws]) -> Draws:
    logprobs = [piece.logprobs for piece in pieces if piece.logprobs]
    return Draws(
        np.hstack([piece.log_ratio for piece in pieces]),
        (np.hstack([q for q, _ in logprobs]), np.hstack([p for _, p in logprobs]))
        if logprobs
        else None,
    )
