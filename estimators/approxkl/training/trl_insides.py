"""What `watch` knows of the insides of TRL's `GRPOTrainer`, over the releases that it supports.

The log-probs of the drawn tokens give the KL only if the trainer draws from exactly the
distribution that it scores. Samplers gain options with every release, so `departures` lists what is
known to be harmless, and takes all else to change the draws. `exact_kl` then gets the KL from
logits, by a pass that leaves no trace on training.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from approxkl._arrays import Array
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
    if "GRPOTrainer" not in [kind.__name__ for kind in type(trainer).__mro__]:
        kind = type(trainer).__name__
        raise ValueError(
            f"watch takes a TRL GRPOTrainer, not a {kind}. In any other loop, use Meter"
        )
    from trl import __version__

    if not _OLDEST <= tuple(map(int, __version__.split(".")[:2])) <= _NEWEST:
        raise ValueError(f"watch wraps private methods of {_RELEASES}, and this is {__version__}")
    for name in (LOSS, SCORE, "_metrics", "log"):
        if getattr(trainer, name, None) is None:
            raise ValueError(f"this trainer lacks {name}, which watch needs: use {_RELEASES}")
    if not trainer.beta:
        raise ValueError("with beta=0 there is no reference model: set beta above 0, even to 1e-9")
    is_liger = getattr(trainer, "use_liger_kernel", getattr(trainer, "use_liger_loss", False))
    if is_liger and hasattr(trainer, "compute_liger_loss"):
        raise ValueError("Liger's loss never shows the policy's log-probs: turn it off to watch")


def arrays_of(logprob: Array, inputs: dict[str, Any]) -> dict[str, Array]:
    """Return the arrays of a loss's micro-batch, under the names that a dump gives them."""
    arrays = {
        "logprob": logprob,
        "ref_logprob": inputs["ref_per_token_logps"],
        "mask": inputs["completion_mask"] * inputs.get("tool_mask", 1) != 0,
        "prompt_ids": inputs["prompt_ids"],
        "tokens": inputs["completion_ids"],
    }
    old, engine = inputs.get("old_per_token_logps"), inputs.get("sampling_per_token_logps")
    if engine is None:
        return arrays if old is None else arrays | {"sampler_logprob": old}
    old = logprob if old is None else old
    # As in TRL, a token that vLLM could not score is taken as the old policy's draw.
    return arrays | {"sampler_logprob": engine.where(~engine.isnan(), old), "old_logprob": old}


def departures(trainer: Any, temperature: float) -> Iterator[str]:
    """Yield each reason to doubt the draws of a trainer that started at this temperature."""
    from transformers import GenerationMixin
    from trl import GRPOTrainer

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


def exact_kl(
    trainer: Any, score: Callable[..., Any], ids: Array, attended: Array, width: int, **extra: Any
) -> Array:
    """Return KL(q‖p) at the last `width` positions. The arguments are those that `score` was given.

    TRL's `score` knows how to cut each kind of image input into rows. So it does the cutting, and
    calls `both_models` with each piece, in place of a model.
    """
    import torch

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
            with trainer.accelerator.autocast():
                logits = model(**inputs).logits[:, -width - 1 :]
            return logits.float().div_(trainer.temperature)

        logits = logits_of(trainer.model)
        with _reference(trainer) as reference:
            ref_logits = logits_of(reference)
        counted = mask[:, -width:].to(logits.device)
        pieces.append(kl_from_logits(logits[:, :-1], ref_logits[:, :-1], mask=counted))
        return SimpleNamespace(logits=logits, log_probs=pieces[-1])  # releases read one or other

    # Not by `width`, which differs between ranks: sharded models need as many passes on each.
    longest = trainer.max_completion_length or _MOST_LOGITS
    rows = max(1, _MOST_LOGITS // (longest * base.config.get_text_config().vocab_size))
    extra = {name: value for name, value in extra.items() if not name.startswith("compute_")}
    score = getattr(trainer, "_full_logits_logps", score)  # TRL 1.14's way round Liger
    device_type = trainer.accelerator.device.type
    fork = torch.random.fork_rng(_accelerators(trainer), device_type=device_type)
    with torch.no_grad(), _in_eval_mode(trainer), fork:
        score(both_models, ids, attended, width, **extra | {"batch_size": rows})
    return torch.cat(pieces)


@contextmanager
def _reference(trainer: Any) -> Iterator[Any]:
    if trainer.ref_model is not None:
        yield trainer.ref_model
        return
    from trl.trainer import utils

    model = trainer.accelerator.unwrap_model(trainer.model)
    has_own = "ref" in model.peft_config and hasattr(utils, "use_adapter")  # since TRL 0.27
    with utils.use_adapter(model, "ref") if has_own else model.disable_adapter():
        yield trainer.model


@contextmanager
def _in_eval_mode(trainer: Any) -> Iterator[None]:
    """Set the flags alone: `train()` would also wake a part that the user keeps in eval mode."""
    models = [model for model in (trainer.model, trainer.ref_model) if model is not None]
    training = [module for model in models for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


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
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _has_rotary_positions(model: Any) -> bool:
    """Tell whether only the distance between tokens matters, and so left padding does not."""
    config = model.config.get_text_config()
    return any(getattr(config, name, None) for name in ("rope_parameters", "rope_theta"))
