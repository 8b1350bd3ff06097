"""`record`: one model's draws, scored by it and by any number of references.

`models` loads them, `sampling` runs them and `recorder` keeps what they give. Both whole
distributions are at hand, so that includes the exact KL and the distributions, condensed.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl._core.storage import open_text
from approxkl.distributions.base import Seed
from approxkl.distributions.condensed import Outcomes
from approxkl.io.columns import check_bytes
from approxkl.io.models import Model, left_unchanged, load_models, shared_vocabulary
from approxkl.io.recorder import Arrays, Recorder, condensing_note
from approxkl.io.rollouts import OUTCOME_FIELDS, Origin, Rollouts
from approxkl.io.sampling import Softmax, stretches

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_BYTES_A_POSITION = 800  # unpacked, at most
_MOST_ROWS, _MOST_TOKENS = 64, 1 << 14  # in a batch, by default


def record(
    policy: Any,
    reference: Any,
    prompts: Iterable[Prompt],
    *,
    tokenizer: Any = None,
    completions: int = 8,
    max_tokens: int = 64,
    temperature: float = 1.0,
    chat: bool = True,
    rng: Seed = None,
    device: Any = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Any:
    """Sample from a language model, and score its draws with it and with one or more references.

    Parameters
    ----------
    policy, reference
        Causal models of transformers: a name, a folder, a PEFT adapter, or a model that is loaded.
        That one runs as it is, and is left unchanged. `reference` may be a dict of several, by
        label, which all score the same draws.
    prompts
        Texts, or chats as lists of messages.
    tokenizer
        By default the policy's own, or else a reference's.
    completions, max_tokens
        How many to draw for each prompt, and their greatest length.
    temperature
        Of all the models. There is no top-p or top-k, whatever their own defaults.
    chat
        Whether to put a text in the tokenizer's chat template, if there is one.
    rng
        A seed or a NumPy Generator. torch's random state is not used.
    device
        For the models that are not loaded yet. By default a loaded one's, or else the CPU.
    batch_size
        Completions that are drawn at once. By default up to 64, and fewer if they are long.
    progress
        Whether to show a progress bar.

    Returns
    -------
    `Rollouts` with the exact KL at each position, for `audit`, `compare` and `real_pair`. For a
    dict of references, a dict of those.

    Notes
    -----
    Dropout is off meanwhile. A merged adapter is refused as its own reference. A model without a
    tokenizer takes another's. A token that was added to only one, such as a pad token in a spare
    row, is no mismatch. If the output layers differ in size, the extra rows are dropped, and they
    may hold no token but that one.

    The end of one completion in each batch is scored again, alone and without the key-value cache.
    If that disagrees, nothing is recorded. But a model whose output depends on the rest of its
    batch, as after `quantize_dynamic`, is recorded with a warning.

    About 67 MB of logits are held for each model, however long the completions are. The key-value
    caches do grow, so a batch has at most 16,384 tokens: lower `batch_size` if that is too much.
    Three cases are slow. A model with state-space layers reads one position at a time. One without
    a cache, or with prompt tuning, reads the whole text again for each token. And a 16-bit
    reference that seems to be the policy itself is run a position at a time, or rounding would put
    it at a KL of 0.001 from itself.

    Examples
    --------
    >>> import approxkl as akl
    >>> run = akl.record("distilgpt2", "gpt2", ["Once upon a time"], rng=0)  # doctest: +SKIP
    >>> akl.record("distilgpt2", "gpt2", "Once upon a time")
    Traceback (most recent call last):
    ValueError: prompts must be a list of texts or of chats, with at least one
    """
    settings = Settings(completions, max_tokens, temperature, chat, rng, device, batch_size)
    references = reference if isinstance(reference, Mapping) else {"": reference}
    found = recordings(policy, references, prompts, settings, tokenizer, progress)
    runs = {label: _rollouts_of(str(label), arrays) for label, arrays in found.items()}
    return runs if references is reference else runs[""]


@dataclass
class Settings:
    completions: int
    max_tokens: int
    temperature: float
    chat: bool
    rng: Seed
    device: Any
    batch_size: int | None
    distributions: int = 0  # prompts, at one position of which both whole distributions are kept

    def __post_init__(self) -> None:
        self.completions = checks.count("completions", self.completions)
        self.max_tokens = checks.count("max_tokens", self.max_tokens)
        self.temperature = checks.number("temperature", self.temperature, above=0)
        if self.batch_size is not None:
            self.batch_size = checks.count("batch_size", self.batch_size)


def read_prompts(path: Path) -> list[str]:
    try:
        with open_text(path) as file:
            prompts = [line.strip() for line in file if line.strip()]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{path}: cannot read it as UTF-8 or UTF-16 text ({error})") from None
    if not prompts:
        raise ValueError(f"{path}: there are no prompts: write one on each line")
    return prompts


def recordings(
    policy: Any,
    references: Mapping[Any, Any],
    given: Iterable[Prompt],
    settings: Settings,
    tokenizer: Any = None,
    progress: bool = True,
) -> dict[Any, Arrays]:
    from tqdm import tqdm

    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    prompts = list(given) if is_list else []
    if not (prompts and all(map(_is_prompt, prompts))):
        raise ValueError("prompts must be a list of texts or of chats, with at least one")
    if not references:
        raise ValueError("the dict of references is empty")
    checks.count("--distributions", settings.distributions, least=0, most=len(prompts))
    shape = len(prompts) * settings.completions, settings.max_tokens
    check_bytes("the recording", shape[0] * shape[1] * _BYTES_A_POSITION)
    uniforms = np.random.default_rng(settings.rng).random(shape)

    models = load_models([policy, *references.values()], settings.device)
    for at, label in enumerate(references, 1):
        if label and isinstance(label, str):
            models[at] = replace(models[at], name=label)
    tokenizer, size = shared_vocabulary(models, tokenizer)
    softmax = Softmax(size, settings.temperature)
    encoded = [_encode(tokenizer, prompt, settings, models, size) for prompt in prompts]
    rows = [ids for ids in encoded for _ in range(settings.completions)]
    ends = [tokenizer.eos_token_id, *np.ravel(models[0].core.generation_config.eos_token_id)]
    stops = [token for token in ends if token is not None]

    recorder = Recorder(models, shape, settings.completions, settings.distributions)
    bar = tqdm(desc="recording", total=uniforms.size, unit="token", disable=not progress)
    with left_unchanged([model.module for model in models]), bar:
        for batch in _batches(rows, models, settings):
            end = bar.n + batch.size * settings.max_tokens
            own = [rows[row] for row in batch]
            for stretch in stretches(models, own, uniforms[batch], stops, softmax):
                recorder.add(stretch._replace(rows=batch[stretch.rows]))
                bar.update(stretch.rows.size)
                del stretch  # with its logits, before the next one's are made
            recorder.check(batch, rows, softmax)
            bar.update(end - bar.n)
    texts = np.array([str(prompt) for prompt in prompts])
    _, first, inverse = np.unique(texts, return_index=True, return_inverse=True)
    group = first[inverse].repeat(settings.completions)  # a prompt that is given twice is one
    shared = {"group": group, "prompts": texts, "on_policy": np.array(True)}
    found = recorder.finished(tokenizer.decode)
    return {label: arrays | shared for label, arrays in zip(references, found, strict=True)}


def _is_prompt(prompt: object) -> bool:
    is_chat = isinstance(prompt, list | tuple) and all(isinstance(one, Mapping) for one in prompt)
    return is_chat or isinstance(prompt, str)


def _encode(
    tokenizer: Any, prompt: Prompt, settings: Settings, models: list[Model], size: int
) -> list[int]:
    text, name = prompt, f"the prompt {str(prompt)[:40]!r}"
    is_chat = not isinstance(prompt, str) or (settings.chat and bool(tokenizer.chat_template))
    if is_chat:
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"{name} does not fit the chat template: {error}") from error
    ids = list(tokenizer(text, add_special_tokens=not is_chat)["input_ids"])
    room = min(model.room for model in models)
    if not 0 < len(ids) <= room - settings.max_tokens + 1:
        raise ValueError(
            f"{name} has {len(ids)} tokens, but needs at least one, and with "
            f"{settings.max_tokens} more it must fit the models' {room:.0f} positions"
        )
    if max(ids) >= size:
        raise ValueError(f"{name} has the token {max(ids)}, but a model has only {size:,} tokens")
    return ids


def _batches(rows: list[list[int]], models: list[Model], settings: Settings) -> list[Floats]:
    """Put rows of like lengths together, or of equal lengths if a model can take no padding."""
    lengths = np.array(list(map(len, rows)))
    order = np.argsort(-lengths, kind="stable")  # so that a lack of memory shows at once
    runs = [order]
    if not all(model.is_transformer for model in models):
        runs = np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1)
    fitting = max(1, _MOST_TOKENS // (lengths.max() + settings.max_tokens))
    most = settings.batch_size or min(_MOST_ROWS, fitting)
    return [batch for run in runs for batch in np.array_split(run, -(-run.size // most))]


def _rollouts_of(label: str, arrays: Arrays) -> Rollouts:
    is_pair = OUTCOME_FIELDS[0] in arrays
    names = "logprob", "ref_logprob", "mask", "exact_kl", "tokens", "text", "prompts"
    return Rollouts(
        **{name: arrays[name].copy() for name in names},  # so that references share no array
        groups=arrays["group"].copy(),
        on_policy=True,
        outcomes=Outcomes(*(arrays[name] for name in OUTCOME_FIELDS)) if is_pair else None,
        origin=Origin(path=label, notes=() if is_pair else (condensing_note(arrays),)),
    )
