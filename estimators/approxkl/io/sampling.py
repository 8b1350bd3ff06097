"""Drawing tokens from one model, and scoring them with it and with its references.

An estimate is right only if the tokens are draws of the very softmax that scores them. So they are
drawn here, and not by `generate`, which applies a model's own top-p and temperature.

The policy writes a *stretch* of a few positions, and each reference then reads that in one pass. So
only one stretch's logits are ever held, and only a few numbers for each position leave the device.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl.distributions.condensed import Histogram, histogram_of
from approxkl.io.models import Model
from approxkl.logits import kl_from_logits

_MOST_LOGITS, _LONGEST = 1 << 24, 16  # of each model in a stretch, and its positions
_BLOCK = 1 << 19  # logits that are scored at a time, so that the work stays in the cache
_CHECKED = 32  # positions that are scored again without the cache
# On average, at temperature 1. float32's rounding gives about 1e-5.
_PRECISE_ERROR, _ROUNDED_ERROR = 1e-3, 0.5
_NOISY = 4  # an error within so many times what a second row does to the first is not the cache's


class Softmax(NamedTuple):
    size: int  # of the vocabulary that all the models have
    temperature: float

    def logits(self, logits: Array) -> Array:
        logits = logits[..., : self.size]
        logits = logits if logits.itemsize >= 4 else logits.float()
        return logits if self.temperature == 1 else logits / self.temperature


class Stretch(NamedTuple):
    """The tokens that count in some positions of a batch, laid end to end."""

    rows: Floats
    positions: Floats
    tokens: Array
    logits: Iterator[Array]  # the policy's, and then each reference's, which is run only then


class Scores(NamedTuple):
    logprob: Floats
    ref_logprob: Floats
    exact_kl: Floats
    histogram: Histogram


class _Reading:
    """One model on its way through a batch. One without a cache reads all the text every time."""

    def __init__(self, model: Model, use_cache: bool = True) -> None:
        self.model, self.use_cache = model, use_cache and not model.has_virtual_tokens
        self.text: Array = None  # so far, with −1 for padding
        self.cache: dict[str, Any] = {}

    def read(self, ids: Array, last: int) -> Array:
        """Return the logits that follow the `last` of these ids."""
        import torch

        ids, model = ids.to(self.model.device), self.model
        self.text = ids if self.text is None else torch.cat([self.text, ids], 1)
        ids, attended = ids if self.cache else self.text, (self.text >= 0).long()
        # Some models, such as Bamba, would count from 0 at every step, whatever their cache holds.
        positions = (attended.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": last}
        given = {key: optional[key] for key in optional.keys() & model.keywords} | self.cache
        if model.is_transformer:  # the others get no padding, and Mamba misreads a whole mask
            given["attention_mask"] = attended
        with model.context():
            output = model.module(input_ids=ids.clamp(min=0), use_cache=self.use_cache, **given)
        if self.use_cache:  # its name depends on the release of transformers
            self.cache = {key: output[key] for key in output.keys() & {"cache", "past_key_values"}}
        return output.logits[:, -last:]

    def keep(self, rows: Floats) -> None:
        index = self.text.new_tensor(rows)
        self.text = self.text[index]
        for cache in self.cache.values():
            cache.reorder_cache(index)


def stretches(
    models: Sequence[Model],
    prompts: list[list[int]],
    uniforms: Floats,
    stops: list[int],
    softmax: Softmax,
) -> Iterator[Stretch]:
    """Complete each prompt. `uniforms` has a number for each token that a row may draw."""
    import torch

    width, device = max(map(len, prompts)), models[0].device
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    ids = torch.tensor([[-1] * (width - len(one)) + list(one) for one in distinct])
    readings = [_Reading(model) for model in models]
    own = np.array([distinct[tuple(prompt)] for prompt in prompts])
    firsts = [one.read(ids, 1)[:, 0].to(device) for one in readings]

    # In 16 bits, reading several tokens at once moves a model as far from itself as int8 weights
    # do. So one that has equalled the policy so far goes in step with it.
    has_twin = any(
        not model.is_precise and torch.equal(first, firsts[0])
        for model, first in zip(models[1:], firsts[1:], strict=True)
    )
    longest = 1 if has_twin or not all(model.is_transformer for model in models) else _LONGEST

    rows, position = np.arange(len(prompts)), 1
    latest = _draw(softmax.logits(firsts[0][own]), uniforms[:, 0])
    yield Stretch(rows, 0 * rows, latest, (softmax.logits(first[own]) for first in firsts))
    is_alive = ~np.isin(to_numpy(latest), stops)
    while is_alive.any() and position < uniforms.shape[1]:
        if position == 1 or not is_alive.all():
            for reading in readings:
                reading.keep(own[is_alive])
        rows, tokens, own = rows[is_alive], [latest[is_alive]], np.arange(is_alive.sum())
        length = max(1, _MOST_LOGITS // (rows.size * softmax.size))
        length, logits = min(length, longest, uniforms.shape[1] - position), []
        for at in range(position, position + length):
            logits.append(softmax.logits(readings[0].read(tokens[-1][:, None], 1)[:, 0]))
            tokens.append(_draw(logits[-1], uniforms[rows, at]))
        written = torch.stack(tokens, 1)
        goes_on = np.logical_and.accumulate(~np.isin(to_numpy(written), stops), axis=1)
        counts = goes_on[:, :-1]
        row, place = np.nonzero(counts)
        each = _each_models(logits, readings[1:], written[:, :-1], counts, softmax)
        yield Stretch(rows[row], position + place, written[:, 1:][counts], each)
        latest, is_alive, position = tokens[-1], goes_on[:, -1], position + length


def _each_models(
    logits: list[Array], references: list[_Reading], ids: Array, counts: Floats, softmax: Softmax
) -> Iterator[Array]:
    import torch

    def counted(values: Array) -> Array:
        return values.flatten(0, 1) if counts.all() else values[counts]

    stacked = torch.stack(logits, 1)
    logits.clear()
    yield counted(stacked)
    for reading in references:
        yield softmax.logits(counted(reading.read(ids, ids.shape[1])).to(ids.device))


def _draw(logits: Array, uniforms: Floats) -> Array:
    import torch

    # float32 sums could not tell a rare token from none. Apple's GPUs have nothing wider.
    wide = torch.float32 if logits.is_mps else torch.float64
    sums = logits.softmax(1).cumsum(1, dtype=wide)
    reach = sums[:, -1:] * sums.new_tensor(1 - uniforms)[:, None]
    return torch.searchsorted(sums, reach)[:, 0].clamp(max=logits.shape[1] - 1)


def scores_of(tokens: Array, logits: Array, ref_logits: Array) -> Scores:
    import torch

    blocks, rows = [], max(1, _BLOCK // logits.shape[1])
    for drawn, *sides in zip(*(x.split(rows) for x in (tokens, logits, ref_logits)), strict=True):
        q, p = (side.log_softmax(1) for side in sides)
        blocks.append((*(x.gather(1, drawn[:, None])[:, 0] for x in (q, p)), *histogram_of(q, p)))
    logprob, ref_logprob, *histogram = (to_numpy(torch.cat(x)) for x in zip(*blocks, strict=True))
    exact_kl = to_numpy(kl_from_logits(logits, ref_logits))
    return Scores(logprob, ref_logprob, exact_kl, Histogram(*histogram))


def check_cache(model: Model, ids: list[int], recorded: Floats, softmax: Softmax) -> None:
    """Score the end of one row again, alone and in one pass: a faulty cache raises no error."""
    import torch

    last = min(recorded.size, _CHECKED)

    def scored(*rows: list[int]) -> Floats:
        logits = _Reading(model, use_cache=False).read(torch.tensor(rows)[:, :-1], last)[0]
        return to_numpy(softmax.logits(logits).log_softmax(1)[range(last), ids[-last:]])

    def distance(one: Floats, other: Floats) -> float:
        return float(np.abs(np.subtract(one, other, where=one != other, out=np.zeros(last))).mean())

    alone = scored(ids)
    error = distance(alone, recorded[-last:])
    if error * softmax.temperature <= (_PRECISE_ERROR if model.is_precise else _ROUNDED_ERROR):
        return
    if not error < _NOISY * distance(alone, scored(ids, ids[::-1])):
        raise ValueError(
            f"{model.name} gives other log-probs with its cache than without, by {error:.2g} on "
            "average, so nothing was recorded: try batch_size=1, or another release of transformers"
        )
    warnings.warn(
        f"the log-probs of {model.name} depend on the rest of its batch, as when activations are "
        "quantised with one scale for a whole tensor: its KL is that of these batches",
        stacklevel=1,
    )
