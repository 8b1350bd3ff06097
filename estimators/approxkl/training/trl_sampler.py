"""Whether a `GRPOTrainer` draws its tokens from exactly the distribution that it scores.

Only then can the log-probs of the drawn tokens give the KL. Samplers gain options with every
release, so this lists what is known to be harmless, and takes all else to change the draws.
"""

from collections.abc import Iterator
from typing import Any

SCORE = "_get_per_token_logps_and_entropies"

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
    model = base_model(trainer)
    if getattr(model.generate, "__func__", None) is not GenerationMixin.generate:
        yield "the model has a generate of its own"
    if not has_rotary_positions(model):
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


def base_model(trainer: Any) -> Any:
    """Return the policy as a transformers model, without a distributed wrapper or PEFT's."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_rotary_positions(model: Any) -> bool:
    """Tell whether only the distance between tokens matters, and so left padding does not."""
    config = model.config.get_text_config()
    return any(getattr(config, name, None) for name in ("rope_parameters", "rope_theta"))
