"""`watch`: the KL inside TRL's GRPOTrainer. Only this file and trl_*.py know TRL's insides."""

from __future__ import annotations

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from approxkl._arrays import Array, to_numpy
from approxkl.io.recording import save
from approxkl.training.trl_logits import exact_kl, random_state
from approxkl.training.trl_sampler import SCORE, departures
from approxkl.training.window import MicroBatch, metrics

_OLDEST, _NEWEST = (0, 24), (1, 20)
_RELEASES = "TRL {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
_HOOKS = ("_compute_loss", SCORE, "_metrics", "log")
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
    _require_watchable(trainer)
    if dump is not None:
        dump = Path(dump).absolute()
        dump.mkdir(parents=True, exist_ok=True)
        if any(dump.glob("step_*.npz")):
            raise ValueError(f"{dump} holds the dumps of an earlier run: choose another folder")
    _Watcher(trainer, dump)


def _require_watchable(trainer: Any) -> None:
    if "GRPOTrainer" not in [kind.__name__ for kind in type(trainer).__mro__]:
        kind = type(trainer).__name__
        raise ValueError(
            f"watch takes a TRL GRPOTrainer, not a {kind}. In any other loop, use Meter"
        )
    from trl import __version__

    if not _OLDEST <= tuple(map(int, __version__.split(".")[:2])) <= _NEWEST:
        raise ValueError(f"watch wraps private methods of {_RELEASES}, and this is {__version__}")
    if missing := [name for name in _HOOKS if getattr(trainer, name, None) is None]:
        raise ValueError(f"this trainer lacks {missing[0]}, which watch needs: use {_RELEASES}")
    if isinstance(getattr(trainer._compute_loss, "__self__", None), _Watcher):
        raise ValueError("this trainer is watched already")
    if not trainer.beta:
        raise ValueError("with beta=0 there is no reference model: set beta above 0, even to 1e-9")
    is_liger = getattr(trainer, "use_liger_kernel", getattr(trainer, "use_liger_loss", False))
    if is_liger and hasattr(trainer, "compute_liger_loss"):
        raise ValueError("Liger's loss never shows the policy's log-probs: turn it off to watch")


class _Call(NamedTuple):
    """How the loss scored its micro-batch: the arguments after the model, and the result."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    logprob: Array


class _Watcher:
    def __init__(self, trainer: Any, dump: Path | None) -> None:
        from torch.utils.weak import WeakTensorKeyDictionary

        self.trainer, self.dump = trainer, dump
        self.temperature = trainer.temperature
        self.has_dropout = self.needs_logits = False  # once true they stay so, as draws are reused
        self.calls: list[_Call] | None = None  # a list only while a loss is being computed
        # By mode and slot. A second pass over a batch takes the first's slot: it has no new draws.
        self.window: dict[str, dict[int, list[MicroBatch | None]]] = defaultdict(dict)
        self.slots, self.serial = WeakTensorKeyDictionary(), count()
        self.saved, self.failures = Counter[int](), set[str]()
        self.inner: dict[str, Callable[..., Any]] = {}
        for name, outer in {"_compute_loss": self.loss, SCORE: self.score, "log": self.log}.items():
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
            self.calls.append(_Call(args, kwargs, outputs[0].detach()))
        return outputs

    def random_state(self) -> object:
        with self.guarded("read the random state"):
            return random_state(self.trainer)
        return object()  # equal to no other

    def loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        from accelerate.utils import gather_object

        calls: list[_Call] = []
        self.calls = calls
        try:
            loss = self.inner["_compute_loss"](model, inputs, *args, **kwargs)
        finally:
            self.calls = None
        # Every rank comes to both exchanges, even after a failure, or the others would hang.
        batch = None
        with self.guarded("measure a micro-batch"):
            if not self.needs_logits and (reasons := gather_object(self.reasons_for_logits())):
                self.needs_logits = True
                _LOGGER.info("approxkl takes the KL from logits, since %s", reasons[0])
            batch = self.measure(calls[0], inputs)
        with self.guarded("pool the ranks"):
            batches = gather_object([batch])
            slot = self.slots.setdefault(inputs["ref_per_token_logps"], next(self.serial))
            self.window[self.mode][slot] = batches
        return loss

    def reasons_for_logits(self) -> list[str]:
        if self.has_dropout:
            return ["the models draw random numbers, as dropout does"]
        with self.guarded("read the sampler's settings"):
            return list(departures(self.trainer, self.temperature))
        return ["the sampler's settings are unknown"]

    def measure(self, call: _Call, inputs: dict[str, Any]) -> MicroBatch:
        arrays = _arrays_of(call.logprob, inputs)
        if self.needs_logits:
            score = self.inner[SCORE]
            arrays["exact_kl"] = exact_kl(self.trainer, score, *call.args, **call.kwargs)
        else:
            arrays["on_policy"] = True
        with self.guarded("save a micro-batch"):
            self.save(arrays)
        rank = self.trainer.accelerator.process_index
        return MicroBatch.of(arrays, f"{rank}/{next(self.serial)}")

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


def _arrays_of(logprob: Array, inputs: dict[str, Any]) -> dict[str, Array]:
    arrays = {
        "logprob": logprob,
        "ref_logprob": inputs["ref_per_token_logps"],
        "mask": inputs["completion_mask"] * inputs.get("tool_mask", 1) != 0,
        "prompt_ids": inputs["prompt_ids"],
        "tokens": inputs["completion_ids"],
    }
    old = inputs.get("old_per_token_logps")
    if (engine := inputs.get("sampling_per_token_logps")) is None:
        return arrays if old is None else arrays | {"sampler_logprob": old}
    old = logprob if old is None else old
    # As in TRL, a token that vLLM could not score is taken as the old policy's draw.
    return arrays | {"sampler_logprob": engine.where(~engine.isnan(), old), "old_logprob": old}
