"""Sampling from one Hugging Face causal model, and scoring with it and with another.

An estimate is right only if the tokens are draws of the very softmax that scores them. So they are
drawn here, a position at a time, and not by `generate`, which applies a model's own top-p and
temperature. Both whole distributions are then at hand, so the exact KL is saved too.
"""

import inspect
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from approxkl._arrays import Floats, to_numpy
from approxkl._core import checks
from approxkl._core.storage import open_text
from approxkl.io.columns import check_size
from approxkl.io.rollouts import FORMAT_VERSION
from approxkl.logits import kl_from_logits

_CACHE_ERROR = 1e-3  # on average, at temperature 1; float32's rounding gives about 1e-5


@dataclass(frozen=True)
class Recording:
    policy: str
    reference: str
    completions: int  # for each prompt
    max_tokens: int
    temperature: float  # of both models
    no_chat: bool  # or else prompts are wrapped in the policy's chat template, if it has one
    distributions: int  # positions at which to keep both whole distributions
    seed: int
    device: str


@dataclass(frozen=True)
class _Scorer:
    name: str
    model: Any
    size: int  # of the vocabulary that both models have
    settings: Recording

    def __call__(self, ids: Floats, start: int, last: int, **cache: Any) -> tuple[Floats, Any]:
        """Return the log-probs that follow the `last` of these ids, and the model's output."""
        import torch

        given = torch.tensor(ids, device=self.settings.device)
        positions = torch.arange(start, start + ids.shape[1], device=given.device)
        # Some models, such as Bamba, would count from 0 at every step, whatever their cache holds.
        optional = {"position_ids": positions.repeat(len(ids), 1), "logits_to_keep": last}
        known = optional.keys() & inspect.signature(self.model.forward).parameters
        output = self.model(input_ids=given, **{key: optional[key] for key in known}, **cache)
        logits = output.logits[:, -last:, : self.size].cpu().double()  # Apple's GPUs lack float64
        return to_numpy((logits / self.settings.temperature).log_softmax(-1)), output


def read_prompts(path: Path) -> list[str]:
    try:
        with open_text(path) as file:
            prompts = [line.strip() for line in file if line.strip()]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{path}: cannot read it as UTF-8 or UTF-16 text ({error})") from None
    if not prompts:
        raise ValueError(f"{path}: there are no prompts: write one on each line")
    return prompts


def record(
    prompts: list[str], settings: Recording, advance: Callable[[], object]
) -> dict[str, Floats]:
    checks.count("--completions", settings.completions)
    checks.count("--max-tokens", settings.max_tokens)
    checks.count("--distributions", settings.distributions, least=0, most=len(prompts))
    checks.count("--seed", settings.seed, least=0)
    checks.number("--temperature", settings.temperature, above=0)
    check_size("the recording", len(prompts) * settings.completions * settings.max_tokens)
    torch = checks.require("torch", extra="lm", purpose="recording")
    tokenizer, scorers = _load(settings, torch.float32)
    models = [scorer.model for scorer in scorers]
    encoded = [_encode(tokenizer, prompt, settings, models) for prompt in prompts]
    stops = {tokenizer.eos_token_id, *np.ravel(models[0].generation_config.eos_token_id).tolist()}
    rng = np.random.default_rng(settings.seed)
    groups, whole = [], []
    for index, ids in enumerate(encoded):
        with torch.inference_mode():
            arrays, logprobs = _complete(ids, scorers, stops - {None}, settings, rng)
            _check_without_cache(ids, scorers, arrays)
        groups.append(arrays | {"group": np.full(settings.completions, index)})
        if index < settings.distributions:
            whole.append(logprobs)
        advance()
    saved = {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}
    distinct, inverse = np.unique(saved["tokens"], return_inverse=True)
    text = np.array([tokenizer.decode([token]) for token in distinct.tolist()])
    saved["text"] = np.where(saved["mask"], text[inverse].reshape(saved["mask"].shape), "")
    if whole:
        saved["next_token_logprobs"] = np.array(whole, np.float16)
    return saved | {"prompts": np.array(prompts), "on_policy": np.array(True)}


def save(arrays: dict[str, Any], path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".approxkl-") as folder:
        new = Path(folder, "new.npz")
        np.savez_compressed(new, **arrays, approxkl_format=FORMAT_VERSION)
        if os.path.lexists(path):  # it was free when the work began
            aside = path.with_stem(f"{path.stem}{Path(folder).name}")
            os.replace(new, aside)
            raise ValueError(f"{path} has appeared meanwhile, so this was saved as {aside}")
        os.replace(new, path)


def _load(settings: Recording, dtype: Any) -> tuple[Any, list[_Scorer]]:
    transformers = checks.require("transformers", extra="lm", purpose="recording")

    def load(kind: Any, name: str, **options: Any) -> Any:
        try:
            return kind.from_pretrained(name, trust_remote_code=False, **options)
        except Exception as error:  # the hub, the disk and the model's own code each have theirs
            cause = str(error).strip().splitlines()[0]
            raise ValueError(f"cannot load {name!r} by name or as a folder: {cause}") from error

    names = settings.policy, settings.reference
    tokenizers = [load(transformers.AutoTokenizer, name) for name in names]
    sizes = [load(transformers.AutoConfig, name).get_text_config().vocab_size for name in names]
    vocabulary = tokenizers[0].get_vocab()
    # Sizes may differ by rows that only pad the output layer, and stand for no token.
    cuts_a_token = sizes[0] != sizes[1] and min(sizes) <= max(vocabulary.values())
    if cuts_a_token or vocabulary != tokenizers[1].get_vocab():
        raise ValueError(
            f"{names[0]} and {names[1]} have different vocabularies (of {sizes[0]:,} and "
            f"{sizes[1]:,} tokens), so no KL joins them: choose models that share a tokenizer"
        )
    models = [load(transformers.AutoModelForCausalLM, name, dtype=dtype) for name in names]
    try:
        return tokenizers[0], [
            _Scorer(name, model.to(settings.device).eval(), min(sizes), settings)
            for name, model in zip(names, models, strict=True)
        ]
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use --device {settings.device}: {error}") from error


def _encode(tokenizer: Any, prompt: str, settings: Recording, models: list[Any]) -> list[int]:
    is_chat = bool(tokenizer.chat_template) and not settings.no_chat
    text = prompt
    if is_chat:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
    ids = list(tokenizer(text, add_special_tokens=not is_chat)["input_ids"])
    room = min(getattr(model.config, "max_position_embeddings", np.inf) for model in models)
    if not 0 < len(ids) <= room - settings.max_tokens + 1:
        raise ValueError(
            f"the prompt {prompt[:40]!r} has {len(ids)} tokens, and with --max-tokens they must "
            f"fit the models' {room} positions"
        )
    return ids


def _complete(
    ids: list[int],
    scorers: list[_Scorer],
    stops: set[int],
    settings: Recording,
    rng: np.random.Generator,
) -> tuple[dict[str, Floats], Floats]:
    """Draw one prompt's completions. Also return both distributions at one position."""
    shape = settings.completions, settings.max_tokens
    arrays = {name: np.zeros(shape, np.float32) for name in ("logprob", "ref_logprob", "exact_kl")}
    arrays |= {"tokens": np.zeros(shape, np.int32), "mask": np.zeros(shape, bool)}
    latest = np.tile(ids, (shape[0], 1))
    caches: list[dict[str, Any]] = [{}, {}]
    alive, rows = np.ones(shape[0], bool), np.arange(shape[0])
    for position in range(shape[1]):
        start = len(ids) + position - latest.shape[1]
        outputs = [
            score(latest, start, 1, use_cache=True, **cache)
            for score, cache in zip(scorers, caches, strict=True)
        ]
        caches = [_cache_of(output) for _, output in outputs]
        both = np.array([logprobs[:, 0] for logprobs, _ in outputs])
        tokens = (both[0] + rng.gumbel(size=both[0].shape)).argmax(axis=-1)  # a draw from q
        # Keep the first completion's distributions at one position, each as likely as another.
        if alive[0] and rng.integers(position + 1) == 0:
            kept = both[:, 0]
        now = {"logprob": both[0, rows, tokens], "ref_logprob": both[1, rows, tokens]}
        now |= {"exact_kl": kl_from_logits(*both), "tokens": tokens, "mask": alive}
        for name, values in now.items():
            arrays[name][alive, position] = values[alive]
        alive, latest = alive & ~np.isin(tokens, list(stops)), tokens[:, None]
        if not alive.any():
            break
    return arrays, kept


def _check_without_cache(ids: list[int], scorers: list[_Scorer], arrays: dict[str, Floats]) -> None:
    """Score the longest completion again in one pass, since a faulty cache raises no error."""
    row = arrays["mask"].sum(axis=1).argmax()
    tokens = arrays["tokens"][row][arrays["mask"][row]]
    whole, places = np.array([[*ids, *tokens[:-1].tolist()]]), np.arange(tokens.size)
    for score, field in zip(scorers, ("logprob", "ref_logprob"), strict=True):
        again = score(whole, 0, tokens.size, use_cache=False)[0][0, places, tokens]
        recorded = arrays[field][row, places]
        gap = np.subtract(again, recorded, where=again != recorded, out=np.zeros(tokens.size))
        error = np.abs(gap).mean()
        if not error * score.settings.temperature <= _CACHE_ERROR:
            raise ValueError(
                f"{score.name} gives other log-probs with its cache than without, by {error:.2g} "
                "on average, so nothing was saved: try another release of transformers"
            )


def _cache_of(output: Any) -> dict[str, Any]:
    """Return a model's cache under the keyword that it goes by in this transformers."""
    for name in ("cache", "past_key_values"):
        if name in output:
            return {name: output[name]}
    raise ValueError("a model returned no key-value cache, which recording needs")
