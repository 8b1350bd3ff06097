"""`watch`: the KL and its interval, in the logs of TRL's GRPOTrainer.

It wraps three of the trainer's methods. Scoring shows the policy's log-probs. The loss reduces them
to a `MicroBatch`, which the ranks exchange. The log pools all of those since the last log.
"""

from __future__ import annotations

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl.inference.clusters import Clusters, Labels, numbered
from approxkl.inference.intervals import exact_mean
from approxkl.inference.meter import Meter, merged, readings
from approxkl.io.recording import save
from approxkl.training import trl_insides
from approxkl.training.trl_insides import LOSS, SCORE

Deferred: TypeAlias = Callable[[], Array]
_LOGGER = logging.getLogger("approxkl")


def watch(trainer: Any, *, dump: str | os.PathLike[str] | None = None) -> None:
    """Add the KL from the reference, with its 95% interval, to the logs of a TRL `GRPOTrainer`.

    Each log gains `approxkl/kl`, `low`, `high`, `k1`, `k3`, `mean_ratio`, `reliable` and
    `from_logits`. They pool all micro-batches and ranks since the last log, with errors by prompt.
    If the tokens may not be the policy's own draws, as under top-p, vLLM or dropout, the KL comes
    from logits, at the cost of a pass without gradients through each model. Training is unchanged.

    Parameters
    ----------
    trainer
        Of TRL 0.24 to 1.20, with `beta` above 0, before `train`. Call this on every rank.
    dump
        A folder in which to save each training micro-batch, for `approxkl audit FOLDER`.

    Returns
    -------
    Nothing. A trainer that cannot be watched raises here; a later failure is only logged.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.watch(trainer, dump="dumps")  # doctest: +SKIP
    >>> akl.watch("a string")
    Traceback (most recent call last):
    ValueError: watch takes a TRL GRPOTrainer, not a str. In any other loop, use Meter
    """
    trl_insides.require_watchable(trainer)
    if isinstance(getattr(trainer._compute_loss, "__self__", None), _Watcher):
        raise ValueError("this trainer is watched already")
    if dump is not None:
        dump = Path(dump).absolute()
        dump.mkdir(parents=True, exist_ok=True)
        if any(dump.glob("step_*.npz")):
            raise ValueError(f"{dump} holds the dumps of an earlier run: choose another folder")
    _Watcher(trainer, dump)


class _Watcher:
    def __init__(self, trainer: Any, dump: Path | None) -> None:
        from torch.utils.weak import WeakTensorKeyDictionary

        self.trainer, self.dump = trainer, dump
        self.temperature = trainer.temperature
        self.has_dropout = self.needs_logits = False  # once true they stay so, as draws are reused
        # Only while a loss is computed: the log-probs that it scored, and a way to their exact KL.
        self.calls: list[tuple[Array, Deferred]] | None = None
        # By mode and slot. A second pass over a batch takes the first's slot: it has no new draws.
        self.window: dict[str, dict[int, list[MicroBatch | None]]] = defaultdict(dict)
        self.slots, self.serial = WeakTensorKeyDictionary(), count()
        self.saved, self.failures = Counter[int](), set[str]()
        self.inner: dict[str, Callable[..., Any]] = {}
        for name, outer in {LOSS: self.loss, SCORE: self.score, "log": self.log}.items():
            self.inner[name] = getattr(trainer, name)
            setattr(trainer, name, outer)

    @property
    def mode(self) -> str:
        return "train" if self.trainer.model.training else "eval"

    def score(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        # Dropout has many names and hides in functions, but every kind draws random numbers.
        before = self.random_state()
        outputs = self.inner[SCORE](model, *args, **kwargs)
        self.has_dropout |= self.random_state() != before
        if self.calls is not None:
            exact = partial(trl_insides.exact_kl, self.trainer, self.inner[SCORE], *args, **kwargs)
            self.calls.append((outputs[0].detach(), exact))
        return outputs

    def random_state(self) -> object:
        with self.guarded("read the random state"):
            return trl_insides.random_state(self.trainer)
        return object()  # equal to no other

    def loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        from accelerate.utils import gather_object

        self.calls = []
        try:
            loss = self.inner[LOSS](model, inputs, *args, **kwargs)
        finally:
            calls, self.calls = self.calls, None
        # Every rank comes to both exchanges, even after a failure, or the others would hang.
        batch = None
        with self.guarded("measure a micro-batch"):
            reasons = [] if self.needs_logits else gather_object(self.reasons_for_logits())
            if reasons:
                self.needs_logits = True
                _LOGGER.info("approxkl takes the KL from logits, since %s", reasons[0])
            batch = self.measure(inputs, *calls[0])
        with self.guarded("pool the ranks"):
            batches = gather_object([batch])
            slot = self.slots.setdefault(inputs["ref_per_token_logps"], next(self.serial))
            self.window[self.mode][slot] = batches
        return loss

    def reasons_for_logits(self) -> list[str]:
        if self.has_dropout:
            return ["the models draw random numbers, as dropout does"]
        with self.guarded("read the sampler's settings"):
            return list(trl_insides.departures(self.trainer, self.temperature))
        return ["the sampler's settings are unknown"]

    def measure(self, inputs: dict[str, Any], logprob: Array, exact: Deferred) -> MicroBatch:
        arrays = trl_insides.arrays_of(logprob, inputs)
        if self.needs_logits:
            arrays["exact_kl"] = exact()
        else:
            arrays["on_policy"] = True
        with self.guarded("save a micro-batch"):
            self.save(arrays)
        rank = self.trainer.accelerator.process_index
        return MicroBatch(arrays, f"{rank}/{next(self.serial)}")

    def save(self, arrays: dict[str, Array]) -> None:
        if self.dump is not None and self.mode == "train":
            step, rank = self.trainer.state.global_step + 1, self.trainer.accelerator.process_index
            path = self.dump / f"step_{step}_mb{self.saved[step]}_rank{rank}.npz"
            self.saved[step] += 1
            save({name: to_numpy(array) for name, array in arrays.items()}, path)

    def log(self, *args: Any, **kwargs: Any) -> Any:
        with self.guarded("log"):
            window = [one for ranks in self.window.pop(self.mode, {}).values() for one in ranks]
            for name, value in metrics(window).items():
                self.trainer._metrics[self.mode][f"approxkl/{name}"] = [value]
        return self.inner["log"](*args, **kwargs)

    @contextmanager
    def guarded(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # said once, and not as a warning, which may be set to raise
            if task not in self.failures:
                _LOGGER.warning("approxkl could not %s, and training goes on: %r", task, error)
            self.failures.add(task)


class MicroBatch:
    """A few numbers for each row, which the ranks can exchange."""

    def __init__(self, arrays: dict[str, Array], name: str) -> None:
        """Take the arrays of a dump, and a name that no other micro-batch has."""
        mask, prompts, exact = arrays["mask"], arrays["prompt_ids"], arrays.get("exact_kl")
        sides, sampler = (arrays["logprob"], arrays["ref_logprob"]), arrays.get("sampler_logprob")
        self.by_prompt = Meter()
        self.by_prompt.update(*sides, mask, prompts, sampler)
        self.by_row = Meter()  # for a log whose rows all have one prompt
        self.by_row.update(*sides, mask, [f"{name}/{row}" for row in range(len(mask))], sampler)
        self.prompts, self.tokens = Labels.of(prompts, len(mask)), to_numpy(mask.sum(1))
        self.exact_kl: Floats | None = None  # each row's sum, if it was taken from logits
        if exact is not None:
            self.exact_kl = to_numpy(exact).sum(axis=1, dtype=float, where=to_numpy(mask))


def metrics(window: Sequence[MicroBatch | None]) -> dict[str, float]:
    """Return the finite figures of these micro-batches. None is one that could not be measured."""
    batches = [batch for batch in window if batch is not None]
    exact = [batch for batch in batches if batch.exact_kl is not None]
    batches = exact or batches
    if not any(batch.tokens.any() for batch in batches):
        return {}
    tokens = np.concatenate([batch.tokens for batch in batches])
    counted = tokens > 0
    prompts = numbered([batch.prompts for batch in batches])[counted]
    has_one_prompt = np.ptp(prompts) == 0
    found = readings(merged([one.by_row if has_one_prompt else one.by_prompt for one in batches]))
    if exact:
        clusters = Clusters.of(tokens[counted], groups=None if has_one_prompt else prompts)
        sums = np.concatenate([batch.exact_kl for batch in exact])
        kl, _, (low, high) = exact_mean(clusters, sums[counted])
        found |= {"kl": kl, "low": low, "high": high, "reliable": math.isfinite(high)}
    found["reliable"] = found.get("reliable", False) and len(batches) == len(window)
    found["from_logits"] = bool(exact)
    # The trainer writes its logs as JSON, which has no infinity and no NaN.
    return {name: float(value) for name, value in found.items() if math.isfinite(value)}
