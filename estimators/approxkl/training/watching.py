"""`watch`: the KL and its interval, in the logs of TRL's GRPOTrainer or RLOOTrainer.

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
from approxkl.io.rollouts import save
from approxkl.training import trl_insides
from approxkl.training.trl_insides import LOSS, SCORE, Reference

Deferred: TypeAlias = Callable[[], dict[str, Array]]
_LOGGER = logging.getLogger("approxkl")
_NO_REFERENCE = (
    "approxkl has no reference, since beta is 0 and there is no adapter, so it logs no "
    "approxkl/kl. Pass reference= for that. It still logs approxkl/gap if an engine samples, and "
    "else approxkl/update if a batch is trained on after the policy has moved. Only such batches "
    "are dumped."
)


def watch(
    trainer: Any, *, dump: str | os.PathLike[str] | None = None, reference: Any = None
) -> None:
    """Add the KL from the reference, with its 95% interval, to the logs of a TRL trainer.

    Each log gains `approxkl/kl`, `low`, `high`, `k1`, `k3`, `mean_ratio`, `reliable` and
    `from_logits`. They pool all micro-batches and ranks since the last log, with errors by prompt.
    If the tokens may not be the policy's own draws, as under top-p, vLLM or dropout, or if the loss
    has no reference's log-probs, the KL comes from logits. That costs a pass without gradients
    through each model. With an engine such as vLLM, `approxkl/gap` is its KL from the trainer.
    Training is unchanged.

    Parameters
    ----------
    trainer
        A `GRPOTrainer` or `RLOOTrainer` of TRL 0.24 to 1.20, before `train`. Call this on every
        rank.
    dump
        A folder in which to save each training micro-batch, for `approxkl audit FOLDER`.
    reference
        A model, or its name or folder. By default the trainer's own; or with `beta=0`, the base
        model under its adapter. With none, only the figures that need none are logged.

    Returns
    -------
    Nothing. A trainer that cannot be watched raises here; a later failure is only logged.

    Notes
    -----
    The KL comes from logits in each of these cases, and the `approxkl` logger gives the reason at
    the level INFO:

    - A setting of the sampler is not known to be harmless, in the trainer's config or the model's
      own: top-p, top-k, min-p, a repetition penalty, `suppress_tokens` or `min_new_tokens`.
    - The tokens come from vLLM, continuous batching, `rollout_func`, tools or a subclass.
    - The model draws random numbers as it scores, as with dropout, which TRL leaves on.
    - The model has no rotary positions, as GPT-2 has not. TRL then counts left padding as positions
      when it scores, but not when it samples.
    - `mask_truncated_completions` is on, so the mask depends on later draws.
    - The loss has no reference's log-probs, as with `beta=0`, `reference=` or RLOO. k1, k3 and
      `mean_ratio` then come from that pass too.

    That pass holds each model's float32 logits for as many rows as fit in 134 MB, and at least one.
    A reference that is named is loaded in the policy's type. A loaded one stays where it is, and
    must not be the object that is trained.

    Tokens count under `completion_mask` × `tool_mask`. A batch that is trained on twice between two
    logs counts once, at its later pass. Evaluation is logged as `eval_approxkl/kl` and so on. A log
    of one prompt takes its errors by sequence. A figure that is not finite is left out, so that
    `trainer_state.json` stays valid JSON. A log that lacks a micro-batch, after a failure, is not
    reliable.

    k1 and k3 are weighted by q/sampler where TRL has the sampler's log-probs. With
    `logging_steps=1`, and no accumulation or vLLM, k3 is TRL's own `kl`. RLOO asks its engine for
    no log-probs, and so has no gap. With no reference and no engine, a batch that is trained on
    after the policy has moved logs `approxkl/update`, with `update_low`, `update_high` and
    `update_reliable`: the KL from the policy that drew it to the present one. That needs TRL's
    default sampler.

    `dump` gets files such as step_12_mb0_rank1.npz. Each holds `logprob`, `mask`, `prompt_ids`,
    `tokens` and `approxkl_format`, and those that apply of `ref_logprob`, `exact_kl`, `on_policy`,
    `sampler_logprob` and `old_logprob`. With neither a reference nor a sampler, nothing is saved. A
    folder that holds dumps is refused, so give a resumed run a new one.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.watch(trainer, dump="dumps")  # doctest: +SKIP
    >>> akl.watch("a string")
    Traceback (most recent call last):
    ValueError: watch takes TRL's GRPOTrainer or RLOOTrainer, not a str. Elsewhere, use Meter
    """
    trl_insides.require_watchable(trainer)
    if isinstance(getattr(trainer._compute_loss, "__self__", None), _Watcher):
        raise ValueError("this trainer is watched already")
    if dump is not None:
        dump = Path(dump).absolute()
        dump.mkdir(parents=True, exist_ok=True)
        if any(dump.glob("step_*.npz")):
            raise ValueError(f"{dump} holds the dumps of an earlier run: choose another folder")
    found = trl_insides.reference_of(trainer, reference)
    if found is None and trainer.accelerator.is_main_process:
        _LOGGER.warning(_NO_REFERENCE)
    _Watcher(trainer, dump, found, is_trainers=reference is None and bool(trainer.beta))


class _Watcher:
    def __init__(
        self, trainer: Any, dump: Path | None, reference: Reference | None, is_trainers: bool
    ) -> None:
        from torch.utils.weak import WeakTensorKeyDictionary

        self.trainer, self.dump, self.reference = trainer, dump, reference
        self.is_trainers = is_trainers  # whether the trainer scores with that reference itself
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
            models: tuple[Any, ...] = self.trainer, self.reference, self.inner[SCORE]
            exact = partial(trl_insides.from_logits, *models, *args, **kwargs)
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
                if self.reference:
                    _LOGGER.info("approxkl takes the KL from logits, since %s", reasons[0])
            batch = self.measure(inputs, *calls[0])
        with self.guarded("pool the ranks"):
            batches = gather_object([batch])
            slot = self.slots.setdefault(inputs["completion_ids"], next(self.serial))
            self.window[self.mode][slot] = batches
        return loss

    def reasons_for_logits(self) -> list[str]:
        if self.reference and not self.is_trainers:
            return ["the trainer does not score with that reference"]
        if self.has_dropout:
            return ["the models draw random numbers, as dropout does"]
        with self.guarded("read the sampler's settings"):
            return list(trl_insides.departures(self.trainer, self.temperature))
        return ["the sampler's settings are unknown"]

    def measure(self, inputs: dict[str, Any], logprob: Array, exact: Deferred) -> MicroBatch:
        arrays = trl_insides.arrays_of(logprob, inputs)
        if not self.needs_logits:
            arrays["on_policy"] = True
        elif self.reference:
            # The trainer's own log-probs stay, so that k1 and k3 show what its loss saw.
            has_both = self.is_trainers and "ref_logprob" in arrays
            arrays = exact() | arrays if has_both else arrays | exact()
        elif "old_logprob" in arrays:  # so that an audit of the dump is of the gap too
            arrays["logprob"] = arrays["old_logprob"]
        with self.guarded("save a micro-batch"):
            self.save(arrays)
        rank = self.trainer.accelerator.process_index
        return MicroBatch(arrays, f"{rank}/{next(self.serial)}")

    def save(self, arrays: dict[str, Array]) -> None:
        has_two_sides = arrays.keys() & {"ref_logprob", "sampler_logprob"}
        if self.dump is not None and self.mode == "train" and has_two_sides:
            step, rank = self.trainer.state.global_step + 1, self.trainer.accelerator.process_index
            path = self.dump / f"step_{step}_mb{self.saved[step]}_rank{rank}.npz"
            self.saved[step] += 1
            save({name: to_numpy(array) for name, array in arrays.items()}, path)

    def log(self, *args: Any, **kwargs: Any) -> Any:
        with self.guarded("log"):
            window = [one for ranks in self.window.pop(self.mode, {}).values() for one in ranks]
            # TRL asks vLLM for the log-probs that it really sampled. A user's function may not.
            is_vllms = getattr(self.trainer, "rollout_func", None) is None
            for name, value in metrics(window, is_vllms).items():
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
        logprob, old = arrays["logprob"], arrays.get("old_logprob")
        sampler: Array = arrays.get("sampler_logprob")
        # By figure: a meter by prompt, and one by row for a log whose rows all have one prompt.
        self.meters: dict[str, tuple[Meter, Meter]] = {}

        def measure(
            figure: str, q: Array, p: Array, counted: Array, drawn_by: Array = None
        ) -> None:
            self.meters[figure] = by_prompt, by_row = Meter(), Meter()
            by_prompt.update(q, p, counted, prompts, drawn_by)
            by_row.update(q, p, counted, [f"{name}/{row}" for row in range(len(mask))], drawn_by)

        if old is not None:  # an engine drew the tokens
            is_scored = ~sampler.isnan()
            measure("gap", sampler, old, mask & is_scored)
            sampler = sampler.where(is_scored, old)  # as TRL takes a token that vLLM did not score
        if "ref_logprob" in arrays:
            measure("kl", logprob, arrays["ref_logprob"], mask, sampler)
        elif sampler is not None and "on_policy" in arrays:
            measure("update", sampler, logprob, mask)
        self.prompts, self.tokens = Labels.of(prompts, len(mask)), to_numpy(mask.sum(1))
        self.exact_kl: Floats | None = None  # each row's sum, if it was taken from logits
        if exact is not None:
            self.exact_kl = to_numpy(exact).sum(axis=1, dtype=float, where=to_numpy(mask))


def metrics(window: Sequence[MicroBatch | None], is_engine_exact: bool) -> dict[str, float]:
    """Return the finite figures of these micro-batches. None is one that could not be measured."""
    found: dict[str, float] = {}
    for figure in ("kl", "gap", "update"):
        batches = [one for one in window if one is not None and figure in one.meters]
        own = _pooled(figure, batches, len(window), is_engine_exact or figure != "gap")
        if figure == "kl":
            found |= own
        elif own:
            found[figure] = own["kl"]
            found |= {f"{figure}_{name}": own[name] for name in ("low", "high", "reliable")}
    # The trainer writes its logs as JSON, which has no infinity and no NaN.
    return {name: float(value) for name, value in found.items() if math.isfinite(value)}


def _pooled(figure: str, batches: list[MicroBatch], due: int, on_policy: bool) -> dict[str, float]:
    exact = [batch for batch in batches if figure == "kl" and batch.exact_kl is not None]
    batches = exact or batches
    if not any(batch.tokens.any() for batch in batches):
        return {}
    tokens = np.concatenate([batch.tokens for batch in batches])
    counted = tokens > 0
    prompts = numbered([batch.prompts for batch in batches])[counted]
    has_one_prompt = bool(np.ptp(prompts) == 0)
    found = readings(merged([one.meters[figure][has_one_prompt] for one in batches]), on_policy)
    if exact:
        clusters = Clusters.of(tokens[counted], groups=None if has_one_prompt else prompts)
        sums = np.concatenate([batch.exact_kl for batch in exact])
        kl, _, (low, high) = exact_mean(clusters, sums[counted])
        found |= {"kl": kl, "low": low, "high": high, "reliable": math.isfinite(high)}
    if found:
        found["reliable"] = found["reliable"] and len(batches) == due
        found["from_logits"] = bool(exact)
    return found
