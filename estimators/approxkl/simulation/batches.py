"""`simulate`: what estimators do on batches of draws, beside what they do exactly.

Draws come in blocks of a constant size, each from its own random stream, so memory is flat and the
number of workers changes no draw. A block holds several whole batches, or a piece of one large
batch. A few blocks in a row are one part of the job. Each part gives a state, and states merge:

    draws      a tally of each estimator's values on single draws
    estimates  a tally of its estimates, of which each batch gives one
    errors     the `scores.error_sums` of those estimates
    products   their `scores.error_products`
    open       as `draws`, for the pieces of a batch that is not yet whole
    pieces     how many of those there are
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Integral

import numpy as np
import pandas as pd

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl.catalog.built_in import usual_for
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.catalog.fitting import Terms
from approxkl.catalog.functions import growth_of
from approxkl.catalog.selection import Chosen, as_estimators, baseline_among
from approxkl.distributions.base import UNKNOWN, Pair, Seed, named, stream_key
from approxkl.distributions.pairing import DistributionLike, pair_of, warn_if_unknown
from approxkl.inference.diagnostics import diagnose_auto, diagnose_t
from approxkl.inference.intervals import auto_interval, blend_interval
from approxkl.inference.sums import Sums
from approxkl.simulation import scores
from approxkl.simulation.jobs import Job, Row, State, complete, on_threads, stream
from approxkl.simulation.moments import COUNT, M2, NEGATIVE, TOTAL, pool, tally
from approxkl.simulation.scores import Answers

BLOCK = 1 << 17  # random numbers; changing this changes every draw
_BLOCKS_PER_PART = 4
MAX_NUMBERS = 10**11
MAX_WHOLE_BATCH = 10**7
_MOST_WITNESSED = 10**7  # random numbers; fewer than the job took can only raise more doubt
_SUMS = ("errors", "products", "pieces")  # the rest of a state are tallies


def simulate(
    q: DistributionLike,
    p: DistributionLike,
    *,
    samples: int,
    estimators: Chosen | None = None,
    replicates: int = 1,
    sampler: DistributionLike = None,
    baseline: str | None = None,
    rng: Seed = None,
    workers: int | None = None,
    true_kl: float | None = None,
    divergence: str = "kl",
) -> pd.DataFrame:
    """Measure estimators of KL(q‖p) on the same draws, and return a row for each.

    Parameters
    ----------
    q, p
        The sampled side and the other one: ours, or from scipy.stats or torch.distributions, or any
        object with `.sample(shape, *, rng)` and `.logprob(x)`.
    samples, replicates
        The draws in one batch, and the number of batches. The columns about a batch's estimate,
        such as `rmse` and `coverage`, need more than one batch.
    estimators
        A list of names, recipes, functions of `(logprob, ref_logprob)` and tables such as `{"name":
        "capped", "cap": [2, 4]}`; or a dict that labels them. Mark a function that looks across
        draws with `per_batch`. By default they are k1, k2 and k3. One that reads a draw from each
        side gets half as many of each.
    sampler
        Where the draws come from, if not from q. They are not reweighted.
    baseline
        The label of the estimator that `mse_ratio` compares with.
    rng, workers
        A seed or a Generator, and the number of threads. One seed gives one result for any number
        of them.
    true_kl
        KL(q‖p), for a pair where it cannot be computed. Without it, what depends on it is NaN.
    divergence
        What to score against, if not KL(q‖p): a name that `f_divergence` takes. It also sets the
        default estimators, and `true_kl` is then its value, here and in the table.

    Returns
    -------
    A DataFrame whose columns are described in docs/api.md. Where `reliable` is false, the row's
    error bars cannot be trusted.

    Notes
    -----
    Some columns are added only where they apply:

    - `reads`, if an estimator reads more than the drawn token. A head is not charged for. One that
      takes two draws has its `std` scaled to one, so std / √samples is every row's standard error.
    - A parameter that was set, as in `capped.cap`; and `divergence`, if that is not the KL.
    - With "auto", "fitted" or "leave-one-out": the interval's mean `width`, and the shares of
      batches that are `warned` of, marked `unreliable`, or `silent_misses`, which miss with no
      warning.
    - `finite_batches`, if the KL is infinite.

    A row is not `reliable` in any of these cases. If the baseline's is not, `mse_ratio_se` is NaN.

    - The KL, the mean or the variance is infinite.
    - The exact standard deviation exceeds the measured one by half, or by a tenth and three errors.
    - Nothing is exact, and the measured one is 0 or uncertain by over a fifth.
    - Nothing is exact, the estimator grows with r, and so many draws would hide k3's exact spread.
      For a whole sequence's r, there must be (1 + χ²)² sequences, where χ² is that r's variance.

    Examples
    --------
    >>> import approxkl as akl
    >>> table = akl.simulate(akl.Normal(0, 1), akl.Normal(1, 1), samples=100_000, rng=0)
    >>> table[["estimator", "exact_bias", "reliable"]]
      estimator  exact_bias  reliable
    0        k1       0.000      True
    1        k2       0.125      True
    2        k3       0.000      True
    """
    pair = pair_of(q, p, sampler, true_kl, divergence)
    resolved = as_estimators(usual_for(pair.divergence) if estimators is None else estimators)
    job = SimulationJob(
        pair,
        checks.count("samples", samples),
        checks.count("replicates", replicates),
        resolved,
        None if baseline is None else baseline_among(baseline, resolved),
        _seed(rng),
        any(one.reader for one in resolved.values()),
    )
    return pd.DataFrame(complete(job.job(), on_threads(workers)))


def _seed(rng: Seed) -> int:
    if isinstance(rng, Integral):
        return checks.count("rng", rng, least=0)
    return int(np.random.default_rng(rng).integers(1 << 63))


@dataclass(frozen=True, eq=False)
class SimulationJob:
    """One pair at one batch size."""

    pair: Pair
    samples: int
    replicates: int
    estimators: Mapping[str, Estimator]
    baseline: str | None
    seed: int
    says_reads: bool = False  # whether the table has that column

    def job(self) -> Job:
        self.check()
        lane, span = self._lane
        lanes = self.replicates if self._pieces > 1 else 1
        return Job(self.run, self.rows, lanes * -(-lane // span), self.merge)

    def check(self) -> None:
        """Refuse, before any work, what could not be done."""
        numbers = self.samples * self.replicates * self.pair.width
        checks.count("samples × replicates × dimension", numbers, most=MAX_NUMBERS)
        if self._whole_batches:
            checks.count("samples, for a per-batch estimator,", self.samples, most=MAX_WHOLE_BATCH)
        for estimator in self.estimators.values():
            self.pair.require(estimator)
            if self.samples < self.pair.cost(estimator):
                raise ValueError(
                    f"one value of {estimator.title} takes {self.pair.cost(estimator):.3g} draws: "
                    "raise samples"
                )
            if estimator.per_batch and estimator.reader:
                checks.count(
                    f"samples, for {estimator.title},", self.samples, most=self._block_size
                )

    @cached_property
    def _key(self) -> int:
        return stream_key(self.pair.q, self.pair.p, self.pair.sampler)

    @cached_property
    def _whole_batches(self) -> bool:
        return any(one.per_batch and not one.reader for one in self.estimators.values())

    @cached_property
    def _block_size(self) -> int:
        return max(BLOCK // self.pair.width, 256 if self.pair.token_estimators else 1)

    @cached_property
    def _block_shape(self) -> tuple[int, int]:
        """Return the batches in a block, and the draws that it holds of each."""
        if self.pair.counts_pay(self.samples):
            return max(1, BLOCK // self.samples), self.samples
        return max(1, self._block_size // self.samples), min(self._block_size, self.samples)

    @cached_property
    def _pieces(self) -> int:
        """Return the blocks that one batch takes."""
        return -(-self.samples // self._block_shape[1])

    @cached_property
    def _baseline_index(self) -> int | None:
        return list(self.estimators).index(self.baseline) if self.baseline else None

    @cached_property
    def _lane(self) -> tuple[int, int]:
        """Return the length of a run of blocks that no part may straddle, and a part's length."""
        if self._pieces == 1:
            return -(-self.replicates // self._block_shape[0]), _BLOCKS_PER_PART
        return self._pieces, self._pieces if self._whole_batches else _BLOCKS_PER_PART

    def _blocks(self, part: int) -> range:
        """Return the numbers of a part's blocks. A lane is one large batch, or all small ones."""
        lane, span = self._lane
        lanes_before, place = divmod(part, -(-lane // span))
        start = lanes_before * lane
        return range(start + place * span, start + min((place + 1) * span, lane))

    @np.errstate(all="ignore")
    def run(self, part: int) -> State:
        blocks = map(self._draw, self._blocks(part))
        if self._pieces == 1:  # each block holds whole batches
            return _combined([self._score(tallies, draws) for tallies, draws in blocks])
        tallies, pieces = zip(*blocks, strict=True)
        pooled = pool(np.array(tallies))
        if self._whole_batches:  # the part is one whole batch
            return _combined([self._score(pooled, _joined(pieces))])
        return self._close_batch(
            self._empty() | {"open": pooled[0], "pieces": np.array(len(pieces))}
        )

    @np.errstate(all="ignore")
    def merge(self, done: State, following: State) -> State:
        return self._close_batch(_combined([done, following]))

    def _draw(self, block: int) -> tuple[Floats, Draws | None]:
        """Return a tally for each batch and estimator; and the draws, for per-batch estimators."""
        rng = stream(self.seed, self._key, self.samples, block)
        (batches, size), (group, piece) = self._block_shape, divmod(block, self._pieces)
        rows = min(batches, self.replicates - group * batches)
        width = min(size, self.samples - piece * size)
        if self.pair.counts_pay(self.samples):
            draws, counts = self.pair.count(rng, width, rows)
        else:
            logprobs = any(one.reads in ("log-probs", "head") for one in self.estimators.values())
            draws, counts = self.pair.draw(rng, rows * width, logprobs), None
            draws = draws.map(lambda values: values.reshape(rows, width))
        tallies = np.full((rows, len(self.estimators), 6), np.nan)
        whole = cache(lambda: draws if counts is None else _spelled_out(draws, counts, rng))
        for index, estimator in enumerate(self.estimators.values()):
            # Counts would give each outcome one random value, however often it came up.
            needs_each = estimator.is_random and counts is not None
            if needs_each or estimator.needs_own_draws:
                tallies[:, index] = self._on_own_draws(estimator, block, rows, piece * size, width)
            elif not estimator.per_batch:
                tallies[:, index] = tally(self.pair.values(estimator, draws), counts)
            elif estimator.reader:  # its estimate stands as the batch's one value
                tallies[:, index] = tally(self.pair.values(estimator, whole())[:, None])
        return tallies, whole() if self._whole_batches else None

    def _on_own_draws(
        self, estimator: Estimator, block: int, rows: int, start: int, width: int
    ) -> Floats:
        """Tally as many values as the batches' draws from `start` on would pay for."""
        cost, tallies = self.pair.cost(estimator), []
        # At no extra cost it gets the others' very draws, and otherwise ones apart from theirs.
        rng = stream(self.seed, self._key, self.samples, block, *([] if cost == 1 else [1]))
        count = int((start + width) / cost) - int(start / cost)
        for done in range(0, count, BLOCK):  # a block of counts may stand for any number of draws
            values = self.pair.drawn_values(estimator, rng, (rows, min(BLOCK, count - done)))
            tallies.append(tally(values.reshape(rows, -1)))
        return pool(np.array(tallies)) if tallies else np.zeros((rows, 6))

    def _score(self, tallies: Floats, draws: Draws | None) -> State:
        """Score whole batches against the truth."""
        answers, truth = [], self.pair.truth
        for estimator, own in zip(self.estimators.values(), tallies.swapaxes(0, 1), strict=True):
            if draws and estimator.per_batch and not estimator.reader:
                answers.append(_on_batches(estimator, draws))
                continue
            count = own[0, COUNT]
            stderr = np.sqrt(own[:, M2] / count / (count - 1))
            answers.append(Answers.around(own[:, TOTAL] / count, stderr, int(count)))
        return self._empty() | {
            "draws": pool(tallies),
            "estimates": tally(np.array([one.value for one in answers], float)),
            "errors": scores.error_sums(answers, truth, self._baseline_index),
            "products": scores.error_products(answers, truth),
        }

    def _empty(self) -> State:
        widths = {"open": 6, "draws": 6, "estimates": 6, "errors": len(scores.ErrorSums._fields)}
        widths["products"] = len(self.estimators)
        state = {name: np.zeros((len(self.estimators), width)) for name, width in widths.items()}
        return state | {"pieces": np.array(0)}

    def _close_batch(self, state: State) -> State:
        """Score the open batch, if its last piece has arrived."""
        if state["pieces"] != self._pieces:
            return state
        scored = self._score(state["open"][None], None)
        return _combined([state | {"open": scored["open"], "pieces": scored["pieces"]}, scored])

    @np.errstate(all="ignore")
    def rows(self, done: State) -> list[Row]:
        warn_if_unknown(self.pair)
        parameters = {column: np.nan for one in self.estimators.values() for column in one.columns}
        blank = parameters | dict.fromkeys(self._labels(next(iter(self.estimators.values()))))
        blank |= dict.fromkeys(scores.COLUMNS, np.nan)
        rows = [
            scores.without_residues(blank | self._row(done, index, estimator))
            for index, estimator in enumerate(self.estimators.values())
        ]
        if self.replicates == 1:
            return rows
        if self._baseline_index is not None:
            rows = scores.with_baseline_doubt(rows, self._baseline_index)
            rows = scores.without_residue_ratios(rows, self._baseline_index)
        return scores.with_rmse_over_best(rows, done["products"], self.replicates)

    def _labels(self, estimator: Estimator) -> Row:
        """Say what a row reads and what it estimates, unless every row is as usual in that."""
        labels: Row = {"reads": estimator.reading} if self.says_reads else {}
        if self.pair.divergence != "kl":
            labels["divergence"] = self.pair.divergence
        return labels

    def _row(self, done: State, index: int, estimator: Estimator) -> Row:
        exact, kl, count = self.pair.summary(estimator) or UNKNOWN, self.pair.truth, self.replicates
        row = estimator.columns | self._labels(estimator)
        row |= {"samples": self.samples, "replicates": count}
        if estimator.per_batch:  # it has no single draws to describe
            row |= scores.of_values(done["estimates"][index], exact, kl)
            for name in ("std", "negative_fraction"):
                row[name] = row[f"{name}_se"] = np.nan
        else:
            row |= scores.of_values(done["draws"][index], exact, kl, self.pair.cost(estimator))
        if row["reliable"] and np.isnan(exact.variance) and not estimator.adapts:
            row["reliable"] = not self._hides_a_tail(estimator)
        errors = done["errors"][index]
        if count > 1:
            baseline = done["errors"][self._baseline_index] if self.baseline else None
            row |= scores.of_batches(errors, baseline, count)
            row |= scores.share("negative_batches", done["estimates"][index, NEGATIVE], count)
        if any(one.adapts for one in self.estimators.values()):
            row |= scores.of_intervals(errors, count)
        if kl == np.inf:
            row |= scores.share("finite_batches", scores.ErrorSums(*errors).finite, count)
        return row

    def _hides_a_tail(self, estimator: Estimator) -> bool:
        """Tell whether values that grow with r have a tail that so many draws would not show.

        Nothing exact is known of this estimator, and its own draws cannot tell. But k3's can.
        """
        draws, is_of_sequences = self.samples * self.replicates, estimator.reads == "sequences"
        if is_of_sequences and growth_of(estimator) == "sequence":
            # A lognormal r shows its variance in about (1 + χ²)² draws.
            return (1 + self.pair.sequence_chi2) > math.sqrt(draws / self.pair.cost(estimator))
        witness = named("token-k3" if is_of_sequences and self.pair.width > 1 else "k3")
        if math.isnan((self.pair.summary(witness) or UNKNOWN).variance):
            return False
        size = max(2, min(draws, _MOST_WITNESSED // self.pair.width))
        job = SimulationJob(self.pair, size, 1, {"k3": witness}, None, self.seed)
        return not complete(job.job(), on_threads(1))[0]["reliable"] and bool(growth_of(estimator))


def _on_batches(estimator: Estimator, draws: Draws) -> Answers:
    """Do as `estimate` does, on each batch. A user's function gives only a value."""
    if not estimator.adapts:
        return Answers(estimator.values(draws), np.nan, np.nan)
    sums = Sums.of_draws(draws.log_ratio)
    if estimator.is_auto:
        return Answers.of(auto_interval(sums), diagnose_auto(sums, on_policy=True))
    terms = Terms.of(draws.log_ratio)
    interval = blend_interval(estimator, terms, sums)
    return Answers.of(interval, diagnose_t(estimator, terms, sums, interval, on_policy=True))


def _combined(states: list[State]) -> State:
    stacked = {name: np.array([state[name] for state in states]) for name in states[0]}
    return {name: v.sum(axis=0) if name in _SUMS else pool(v) for name, v in stacked.items()}


def _spelled_out(outcomes: Draws, counts: Floats, rng: np.random.Generator) -> Draws:
    """Turn counts into the draws that they stand for, in a random order."""
    index = np.tile(np.arange(counts.shape[1]), len(counts)).repeat(counts.ravel())
    index = rng.permuted(index.reshape(len(counts), -1), axis=1)
    return outcomes.map(lambda values: values[index])


def _joined(pieces: Sequence[Draws]) -> Draws:
    log_ratio = np.hstack([piece.log_ratio for piece in pieces])
    logprobs = [piece.logprobs for piece in pieces if piece.logprobs]
    if not logprobs:
        return Draws(log_ratio)
    logprob, ref_logprob = map(np.hstack, zip(*logprobs, strict=True))
    return Draws(log_ratio, (logprob, ref_logprob))
