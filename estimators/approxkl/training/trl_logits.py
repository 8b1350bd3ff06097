"""The exact KL on a `GRPOTrainer`'s micro-batch, from a pass that leaves no trace on training."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from approxkl._arrays import Array
from approxkl.logits import kl_from_logits
from approxkl.training.trl_sampler import base_model, has_rotary_positions

_MOST_LOGITS = 2**25  # of each model at a time, which is 134 MB in float32; but at least one row
_NOT_FOR_LOGITS = ("labels", "fused_lm_head", "support_ids", "output_router_logits")


def exact_kl(
    trainer: Any, score: Callable[..., Any], ids: Array, attended: Array, width: int, **extra: Any
) -> Array:
    """Return KL(q‖p) at the last `width` positions. The arguments are those that `score` was given.

    TRL's `score` knows how to cut each kind of image input into rows. So it does the cutting, and
    calls `both_models` with each piece, in place of a model.
    """
    import torch

    base, pieces = base_model(trainer), []
    accepted = inspect.signature(type(base).forward).parameters

    def both_models(**given: Any) -> SimpleNamespace:
        inputs = {name: value for name, value in given.items() if name not in _NOT_FOR_LOGITS}
        inputs["use_cache"], mask = False, inputs["attention_mask"]
        if "logits_to_keep" in accepted:
            inputs["logits_to_keep"] = width + 1
        if "position_ids" in accepted and not has_rotary_positions(base):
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
    fork = torch.random.fork_rng(
        _accelerators(trainer), device_type=trainer.accelerator.device.type
    )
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
