"""From names, folders, adapters and loaded models to models that can share one set of draws.

What the user has loaded is run as it is. Only checkpoints get a type and a device from us.
"""

import inspect
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from approxkl._core import checks

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class Model:
    name: str
    module: Any
    tokenizer: Any  # its own, or None
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # in which to run it

    @cached_property
    def core(self) -> Any:
        return core_of(self.module)

    @cached_property
    def config(self) -> Any:
        return self.core.config.get_text_config()

    @cached_property
    def device(self) -> Any:
        return device_of(self.module)

    @cached_property
    def keywords(self) -> set[str]:
        known = set(inspect.signature(self.core.forward).parameters)
        return known - {"position_ids"} if self.has_virtual_tokens else known

    @property
    def has_virtual_tokens(self) -> bool:
        """Prompt tuning and its like put them before every input, whatever the cache holds."""
        return bool(
            getattr(getattr(self.module, "active_peft_config", None), "is_prompt_learning", 0)
        )

    @property
    def room(self) -> float:
        """Return its number of positions. LongRoPE changes them all once a text is long."""
        rope = getattr(self.config, "rope_scaling", None) or {}
        name = "original_" if rope.get("rope_type", rope.get("type")) == "longrope" else ""
        name += "max_position_embeddings"
        return float(getattr(self.config, name, None) or rope.get(name, math.inf))

    @property
    def is_transformer(self) -> bool:
        """Tell whether it can take padded rows, and several tokens after those in its cache."""
        has_state = getattr(self.core, "_is_stateful", False)  # as transformers 4 says it
        kinds = set(getattr(self.config, "layer_types", None) or ())
        return "position_ids" in self.keywords and kinds <= _ATTENTION and not has_state

    @cached_property
    def is_precise(self) -> bool:
        """Tell whether it computes in 32 bits or more, with nothing quantised."""
        import torch

        return not torch.is_autocast_enabled(self.device.type) and all(
            type(one) is torch.Tensor and (one.itemsize >= 4 or one.dtype == torch.bool)
            for one in self.module.state_dict().values()
        )


def core_of(module: Any) -> Any:
    """Return the transformers model within `torch.compile`'s wrapper and PEFT's."""
    module = getattr(module, "_orig_mod", module)
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def device_of(module: Any) -> Any:
    """Return where a model's input goes. Weights that were offloaded seem to be on "meta"."""
    import torch

    return next((one.device for one in module.parameters() if not one.is_meta), torch.device("cpu"))


def load_models(given: Sequence[Any], device: Any, dtype: Any = None) -> list[Model]:
    """Load the checkpoints among these. By default, they join the first loaded model's device."""
    torch = checks.require("torch", extra="lm", purpose="recording")
    transformers = checks.require("transformers", extra="lm", purpose="recording")
    names = {os.fspath(one): None for one in given if isinstance(one, str | os.PathLike)}
    loaded = [one for one in given if not isinstance(one, str | os.PathLike)]
    for one in loaded:
        core = core_of(one)
        is_model = isinstance(core, transformers.PreTrainedModel) and core.can_generate()
        if not is_model or core.config.is_encoder_decoder:
            raise ValueError(
                "a model must be a name, a folder, or a causal language model of transformers or "
                f"PEFT, not a {type(one).__name__}"
            )

    bases = {name: _base_of(name) for name in names}
    configs = {name: _load(transformers.AutoConfig, base) for name, base in bases.items()}
    types = {name: config.dtype or torch.float32 for name, config in configs.items()}
    is_quantised = any(getattr(one, "quantization_config", None) for one in configs.values())
    # If the types differ, that is likely the very thing to measure, and casting would hide it.
    if dtype or (len(set(types.values())) == 1 and not (loaded or is_quantised)):
        types = dict.fromkeys(types, dtype or torch.float32)
    device = device or (device_of(loaded[0]) if loaded else "cpu")
    with torch.random.fork_rng([]):  # new layers are filled at random before they are loaded
        checkpoints = {name: _checkpoint(name, bases[name], types[name], device) for name in names}
    return [
        checkpoints[os.fspath(one)]
        if isinstance(one, str | os.PathLike)
        else _as_it_is(one, loaded)
        for one in given
    ]


def _load(kind: Any, name: str, **options: Any) -> Any:
    with _loading(name):
        return kind.from_pretrained(name, trust_remote_code=False, **options)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, the disk and the model's own code each have theirs
        cause = " ".join(line.strip() for line in str(error).strip().splitlines()[:2])
        raise ValueError(f"cannot load {name!r} by name or as a folder: {cause}") from error


def _base_of(name: str) -> str:
    """Return the checkpoint under a PEFT adapter, or else the name itself."""
    from transformers.utils import find_adapter_config_file

    with _loading(name):
        if find_adapter_config_file(name) is None:
            return name
    peft = checks.require("peft", extra="lm", purpose="loading an adapter")
    with _loading(name):
        return str(peft.PeftConfig.from_pretrained(name).base_model_name_or_path)


def _checkpoint(name: str, base: str, dtype: Any, device: Any) -> Model:
    import transformers

    module = _load(transformers.AutoModelForCausalLM, base, dtype=dtype)
    tokenizer = _tokenizer_of(name) or _tokenizer_of(base)
    if base != name:
        import peft

        if tokenizer and len(tokenizer) > module.config.get_text_config().vocab_size:
            module.resize_token_embeddings(len(tokenizer), mean_resizing=False)  # as it was tuned
        with _loading(name):
            module = peft.PeftModel.from_pretrained(module, name)
    try:
        module.to(device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {device}: {error}") from error
    return Model(name, module, tokenizer)


def _as_it_is(module: Any, loaded: list[Any]) -> Model:
    path = core_of(module).name_or_path
    tokenizer = _tokenizer_of(path, local_files_only=True) if path else None
    # PEFT puts its layers into the base model itself, which would then equal the adapted one.
    adapted = [one for one in loaded if hasattr(one, "disable_adapter") and core_of(one) is module]
    context = without_adapter(adapted[0]) if adapted else nullcontext
    return Model(path or type(module).__name__, module, tokenizer, context)


def without_adapter(module: Any) -> Callable[[], AbstractContextManager[Any]]:
    """Return a context in which a model's adapter is off, be it PEFT's wrapper or transformers'."""
    if any(getattr(part, "merged_adapters", None) for part in module.modules()):
        raise ValueError(
            "the adapter is merged into its base model, which switching it off would change: "
            "load the base model apart"
        )

    @contextmanager
    def switched_off() -> Iterator[None]:
        module.disable_adapters()
        try:
            yield
        finally:
            module.enable_adapters()

    return getattr(module, "disable_adapter", switched_off)


def _tokenizer_of(name: str, **options: Any) -> Any:
    import transformers

    try:
        tokenizer = _load(transformers.AutoTokenizer, name, **options)
    except ValueError:
        return None
    # For a folder without one, transformers 5 makes one of nothing but special tokens.
    return tokenizer if tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens) else None


def shared_vocabulary(models: Sequence[Model], tokenizer: Any) -> tuple[Any, int]:
    """Return the tokenizer to use, and the number of logits that all the models have."""
    if isinstance(tokenizer, str | os.PathLike):
        import transformers

        tokenizer = _load(transformers.AutoTokenizer, os.fspath(tokenizer))
    tokenizer = tokenizer or next(filter(None, (model.tokenizer for model in models)), None)
    if tokenizer is None:
        raise ValueError("no model comes with a tokenizer: save one beside it, or pass tokenizer=")
    sizes = [model.config.vocab_size for model in models]
    # Sizes may differ by rows that only pad the output layer, and stand for no token of a text.
    needed = max(i for i in tokenizer.get_vocab().values() if i != tokenizer.pad_token_id)
    for model, size in zip(models, sizes, strict=True):
        cuts_a_token = size < max(sizes) and size <= needed
        if cuts_a_token or not _agree(tokenizer, model.tokenizer or tokenizer):
            raise ValueError(
                f"{model.name} and the tokenizer of {tokenizer.name_or_path or 'the prompts'} have "
                f"different vocabularies (of {size:,} and {len(tokenizer):,} tokens), so no KL "
                "joins them: choose models that share a tokenizer"
            )
    return tokenizer, min(sizes)


def _agree(first: Any, second: Any) -> bool:
    """Tell whether two tokenizers differ at most by tokens added to one, such as for padding."""
    for one, other in ((first, second), (second, first)):
        theirs, added = other.get_vocab(), one.get_added_vocab()
        for token, number in one.get_vocab().items():
            if theirs.get(token, number if token in added else None) != number:
                return False
    # Two added tokens may share a row only if one of them stands for nothing.
    names = {number: token for token, number in second.get_added_vocab().items()}
    pads = first.pad_token, second.pad_token
    return all(
        len(pair) == 1 or any(one in pads or re.search("reserved|unused", one) for one in pair)
        for token, number in first.get_added_vocab().items()
        for pair in [{token, names.get(number, token)}]
    )


@contextmanager
def left_unchanged(modules: Sequence[Any]) -> Iterator[None]:
    """Run without dropout or gradients, and then restore each flag as it was."""
    import torch

    # `train()` would also wake a part that the user keeps in eval mode.
    training = [part for module in modules for part in module.modules() if part.training]
    # PEFT sets these anew whenever it switches an adapter.
    flags = [(one, one.requires_grad) for module in modules for one in module.parameters()]
    for part in training:
        part.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for part in training:
            part.training = True
        for weights, flag in flags:
            if weights.requires_grad != flag:
                weights.requires_grad = flag
