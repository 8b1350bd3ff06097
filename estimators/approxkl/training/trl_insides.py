"""What `watch` knows of the insides of TRL's trainers, over the releases that it supports.

The log-probs of the drawn tokens give the KL only if the trainer draws from exactly the
distribution that it scores. Samplers gain options with every release, so `departures` lists what is
known to be harmless, and takes all else to change the draws. `from_logits` then gets the KL from
logits, by a pass that leaves no trace on training.

`watch`'s tests pass against TRL 0.24.0 and 0.26.2, with transformers 4.57, and against 0.29.1,
1.0.0, 1.10.0, 1.14.2, 1.17.1 and 1.20.0. CI runs the last.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from approxkl._arrays import Array
from approxkl.io.models import (
    core_of,
    device_of,
    left_unchanged,
    load_models,
    shared_vocabulary,
    without_adapter,
)
from approxkl.logits import kl_from_logits

_OLDEST, _NEWEST = (0, 24), (1, 20)
_RELEASES = "TRL {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)

LOSS, SCORE = "_compute_loss", "_get_per_token_logps_and_entropies"
_GENERATION = (
    "_prepare_inputs",
    "_generate_and_score_completions",
    "_generate",
    "_generate_single_turn",
)
_OPTIONS = (
    "use_vllm",
    "use_transformers_paged",
    "use_transformers_continuous_batching",
    "rollout_func",
    "tools",
    "mask_truncated_completions",  # it keeps a token or not by what was drawn later
)
_HARMLESS = {
    "max_new_tokens",
    "max_length",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "use_cache",
    "disable_compile",
    "output_attentions",
    "output_hidden_states",
    "transformers_version",
    "_from_model_config",
}
_NEUTRAL: dict[str, list[object]] = {
    "do_sample": [True],
    "top_k": [0],
    "top_p": [1],
    "min_p": [0],
    "repetition_penalty": [1],
    "cache_implementation": ["dynamic", "static", "hybrid"],  # a quantised cache is not exact
}
_UNSET = {"do_sample": False, "top_k": 50, "temperature": 1.0}  # what transformers then takes

_MOST_LOGITS = 2**25  # of each model at a time, which is 134 MB in float32; but at least one row
_NOT_FOR_LOGITS = ("labels", "fused_lm_head", "support_ids", "output_router_logits")


def require_watchable(trainer: Any) -> None:
    if not {"GRPOTrainer", "RLOOTrainer"} & {kind.__name__ for kind in type(trainer).__mro__}:
        kind = type(trainer).__name__
        raise ValueError(
            f"watch takes TRL's GRPOTrainer or RLOOTrainer, not a {kind}. Elsewhere, use Meter"
        )
    from trl import __version__

    if not _OLDEST <= tuple(map(int, __version__.split(".")[:2])) <= _NEWEST:
        raise ValueError(f"watch wraps private methods of {_RELEASES}, and this is {__version__}")
    for name in (LOSS, SCORE, "_metrics", "log"):
        if getattr(trainer, name, None) is None:
            raise ValueError(f"this trainer lacks {name}, which watch needs: use {_RELEASES}")
    is_liger = getattr(trainer, "use_liger_kernel", getattr(trainer, "use_liger_loss", False))
    if is_liger and hasattr(trainer, "compute_liger_loss"):
        raise ValueError("Liger's loss never shows the policy's log-probs: turn it off to watch")


class Reference(NamedTuple):
    context: Callable[[], AbstractContextManager[Any]]  # which yields the model to run
    module: Any  # that model, if it is not the policy's own
    size: int | None = None  # of the vocabulary that both have


def reference_of(trainer: Any, given: Any) -> Reference | None:
    """Return the model that was given, or else the trainer's, or else the base of its adapter."""
    policy = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if given is None:
        if trainer.ref_model is not None:
            return Reference(lambda: nullcontext(trainer.ref_model), trainer.ref_model)
        if not getattr(policy, "peft_config", None):
            return None
        return Reference(partial(_without_adapter, trainer), None)
    if given is policy or given is trainer.model:
        raise ValueError("the reference is the very model that is trained: pass a copy of it")
    # A checkpoint gets the policy's type, so that the two can start equal.
    models = load_models([policy, given], trainer.accelerator.device, core_of(policy).dtype)
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)

    @contextmanager
    def context() -> Iterator[Any]:
        with models[1].context():
            yield models[1].module

    return Reference(context, models[1].module, shared_vocabulary(models, tokenizer)[1])


@contextmanager
def _without_adapter(trainer: Any) -> Iterator[Any]:
    from trl.trainer import utils

    model = trainer.accelerator.unwrap_model(trainer.model)
    has_own = "ref" in model.peft_config and hasattr(utils, "use_adapter")  # since TRL 0.27
    with utils.use_adapter(model, "ref") if has_own else without_adapter(model)():
        yield trainer.model


def arrays_of(logprob: Array, inputs: dict[str, Any]) -> dict[str, Array]:
    """Return the arrays that a loss's micro-batch has, under the names that a dump gives them."""
    old, engine = inputs.get("old_per_token_logps"), inputs.get("sampling_per_token_logps")
    arrays = {
        "logprob": logprob,
        "ref_logprob": inputs.get("ref_per_token_logps"),
        "mask": inputs["completion_mask"] * inputs.get("tool_mask", 1) != 0,
        "prompt_ids": inputs["prompt_ids"],
        "tokens": inputs["completion_ids"],
        "sampler_logprob": old,
    }
    if engine is not None:
        arrays |= {"sampler_logprob": engine, "old_logprob": logprob if old is None else old}
    return {name: array for name, array in arrays.items() if array is not None}


def departures(trainer: Any, temperature: float) -> Iterator[str]:
    """Yield each reason to doubt the draws of a trainer that started at this temperature."""
    from transformers import GenerationMixin
    from trl import GRPOTrainer

    if not isinstance(trainer, GRPOTrainer):
        yield "RLOO keeps no log-probs of single tokens"
        return
    for name in _OPTIONS:
        if getattr(trainer, name, None):
            yield f"{name} is set"
    if trainer.temperature != temperature:  # which only some releases then use for scoring
        yield "the temperature has changed"
    for name in (*_GENERATION, SCORE):
        is_patched = name in _GENERATION and name in vars(trainer)
        if is_patched or getattr(type(trainer), name) is not getattr(GRPOTrainer, name):
            yield f"{name} is overridden"
    model = _base_model(trainer)
    if getattr(model.generate, "__func__", None) is not GenerationMixin.generate:
        yield "the model has a generate of its own"
    if not _has_rotary_positions(model):
        yield "TRL counts left padding as positions when it scores, but not when it samples"
    if not trainer.use_vllm:
        own = trainer.generation_config.to_diff_dict()
        # Releases differ on whether the model's settings replace those that TRL left at a default.
        for settings in (own, model.generation_config.to_diff_dict() | own):
            yield from _active(_UNSET | settings, temperature)


def _active(settings: dict[str, Any], temperature: float) -> Iterator[str]:
    neutral = _NEUTRAL | {"temperature": [temperature]}
    for name, value in settings.items():
        if name not in _HARMLESS and value not in (None, *neutral.get(name, ())):
            yield f"{name} is {value}"


def from_logits(
    trainer: Any,
    reference: Reference,
    score: Callable[..., Any],
    ids: Array,
    attended: Array,
    width: int,
    **extra: Any,
) -> dict[str, Array]:
    """Return both log-probs and the exact KL at the last `width` positions.

    The last arguments are those that `score` was given. It knows how to cut each kind of image
    input into rows. So it does the cutting, and calls `both_models` with each piece, as its model.
    """
    import torch
    from accelerate.utils import send_to_device

    base, pieces = _base_model(trainer), []
    accepted = inspect.signature(type(base).forward).parameters

    def both_models(**given: Any) -> SimpleNamespace:
        inputs = {name: value for name, value in given.items() if name not in _NOT_FOR_LOGITS}
        inputs["use_cache"], mask = False, inputs["attention_mask"]
        if "logits_to_keep" in accepted:
            inputs["logits_to_keep"] = width + 1
        if "position_ids" in accepted and not _has_rotary_positions(base):
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)  # as in generation

        def logits_of(model: Any) -> Array:
            own = inputs
            if model is reference.module and reference.size:  # the user's may be on any device
                own = send_to_device(inputs, device_of(model))
            with trainer.accelerator.autocast():
                logits = model(**own).logits[:, -width - 1 :]
            return logits.to(mask.device).float().div_(trainer.temperature)

        logits = logits_of(trainer.model)
        with reference.context() as model:
            sides = [side[:, :-1, : reference.size] for side in (logits, logits_of(model))]
        drawn = inputs["input_ids"][:, -width:, None].clamp(max=sides[0].shape[2] - 1)
        logprobs = (side.gather(2, drawn)[..., 0] - side.logsumexp(2) for side in sides)
        pieces.append((*logprobs, kl_from_logits(*sides, mask=mask[:, -width:])))
        return SimpleNamespace(logits=logits, log_probs=pieces[-1][0])  # releases read one or other

    # Not by `width`, which differs between ranks: sharded models need as many passes on each.
    longest = trainer.max_completion_length or _MOST_LOGITS
    rows = max(1, _MOST_LOGITS // (longest * base.config.get_text_config().vocab_size))
    extra = {name: value for name, value in extra.items() if not name.startswith("compute_")}
    score = getattr(trainer, "_full_logits_logps", score)  # TRL 1.14's way round Liger
    device_type = trainer.accelerator.device.type
    fork = torch.random.fork_rng(_accelerators(trainer), device_type=device_type)
    with left_unchanged([trainer.model, *filter(None, [reference.module])]), fork:
        score(both_models, ids, attended, width, **extra | {"batch_size": rows})
    columns = map(torch.cat, zip(*pieces, strict=True))
    return dict(zip(("logprob", "ref_logprob", "exact_kl"), columns, strict=True))


def random_state(trainer: Any) -> list[bytes]:
    """Return the state of each generator that the models can draw from."""
    import torch

    states = [torch.get_device_module(one).get_rng_state(one) for one in _accelerators(trainer)]
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *states)]


def _accelerators(trainer: Any) -> list[Any]:
    own = trainer.accelerator.device
    devices = dict.fromkeys([own, *(weights.device for weights in trainer.model.parameters())])
    return [device for device in devices if device.type == own.type != "cpu"]


def _base_model(trainer: Any) -> Any:
    """Return the policy as a transformers model, without a distributed wrapper or PEFT's."""
    return core_of(trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False))


def _has_rotary_positions(model: Any) -> bool:
    """Tell whether only the distance between tokens matters, and so left padding does not."""
    config = model.config.get_text_config()
    return any(getattr(config, name, None) for name in ("rope_parameters", "rope_theta"))
