"""Inference servers' saved replies, as the tokens that they scored.

All servers say the same things in other words. `SHAPES` has the path to each, in which * goes
through a list. docs/servers.md says against which releases the shapes were checked.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from approxkl._arrays import UNKNOWN


class Paths(NamedTuple):
    """From one choice of a reply to lists that have an item for each token."""

    entries: str  # a log-prob, or a record that holds one
    tops: str  # the likeliest tokens there
    ids: str = ""  # these two are for entries that lack them
    texts: str = ""
    is_prompt: bool = False


SHAPES = {
    "OpenAI's chat": Paths("logprobs.content.*", "logprobs.content.*.top_logprobs", "token_ids.*"),
    "OpenAI's completions": Paths(
        "logprobs.token_logprobs.*", "logprobs.top_logprobs.*", "token_ids.*", "logprobs.tokens.*"
    ),
    "OpenAI's responses": Paths(
        "output.*.content.*.logprobs.*", "output.*.content.*.logprobs.*.top_logprobs"
    ),
    "vLLM's prompt_logprobs": Paths(
        "prompt_logprobs.*", "prompt_logprobs.*", "prompt_token_ids.*", is_prompt=True
    ),
    "SGLang's output": Paths(
        "meta_info.output_token_logprobs.*", "meta_info.output_top_logprobs.*"
    ),
    "SGLang's input": Paths(
        "meta_info.input_token_logprobs.*", "meta_info.input_top_logprobs.*", is_prompt=True
    ),
    "llama.cpp's completion": Paths(
        "completion_probabilities.*",
        "completion_probabilities.*.top_logprobs|top_probs",
        "tokens.*",
    ),
}
_TEXTS = "text", "content", "message.content", "output.*.content.*.text"  # of a completion
# The kinds of value that mark a reply, even one that lacks log-probs.
_MARKS = {"choices": list, "meta_info": dict, "generation_settings": dict}
# Settings that a reply may repeat, each with its values that leave the draws alone.
_NEUTRAL = {"temperature": (1,), "top_p": (1,), "top_k": (0, -1), "min_p": (0,)}


class Token(NamedTuple):
    logprob: float = math.nan  # NaN where it was not scored, as a prompt's first never is
    id: int | None = None
    text: str | None = None  # None unless it tells this token from others
    top: tuple["Token", ...] = ()


@dataclass
class Reply:
    """One sequence: a reply, or one of its choices."""

    place: str  # in its file
    prompt: list[Token]  # as far as it shows them
    output: list[Token]
    prompt_text: str = ""  # as the server itself repeats it
    sampler: str = ""  # a setting that it names, and that its log-probs leave out
    label: str = ""  # of its prompt, if the file gives one


def replies_in(record: Any, name: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each reply in a record, with the keys that lead to it, as `response.body` does."""
    if not isinstance(record, Mapping):
        return
    is_marked = any(isinstance(record.get(key), kind) for key, kind in _MARKS.items())
    is_marked &= all(isinstance(one, Mapping) for one in _at(record, "choices.*"))
    is_marked |= record.get("object") == "response"
    if is_marked or any(_at(record, paths.entries) for paths in SHAPES.values()):
        yield name, record
        return
    for key, value in record.items():
        yield from replies_in(value, f"{name}.{key}".removeprefix("."))


def sequences_of(reply: Mapping[str, Any], place: str, shapes: dict[str, None]) -> list[Reply]:
    """Return a reply's choices, and add the names of the shapes that were read to `shapes`."""
    choices, sequences, echoes = reply.get("choices") or [{}], [], []
    for number, choice in enumerate(choices):
        if "delta" in choice:
            raise ValueError(f"{place} is a piece of a stream: save whole replies")
        at = f"choice {number} of {place}" if len(choices) > 1 else place
        whole = {**reply, **{key: value for key, value in choice.items() if value is not None}}
        parts = {}
        for name, paths in SHAPES.items():
            if tokens := _tokens(whole, paths, at):
                parts[paths.is_prompt], shapes[name] = tokens, None
        if not parts and any(one and isinstance(one, str) for x in _TEXTS for one in _at(whole, x)):
            raise ValueError(f"{at} has text but no log-probs: ask the server for them")
        prompt = parts.get(True) or [Token(id=one) for one in _at(whole, "prompt_token_ids.*")]
        said = str(whole.get("prompt") or "") if "completion_probabilities" in whole else ""
        sequences.append(Reply(at, prompt, parts.get(False, []), said, _sampler_of(whole)))
        if _at(whole, "logprobs.token_logprobs.*")[:1] == [None]:
            echoes.append(sequences[-1])
    for one, length in zip(echoes, _echoed(echoes, reply), strict=True):
        if not any(token.top for token in one.prompt):  # or else those have ids too
            one.prompt = one.output[:length]
        one.output = one.output[length:]
    return sequences


def _echoed(echoes: list[Reply], reply: Mapping[str, Any]) -> list[int]:
    """Return the length of each prompt that `echo` has put before the output; or else of both."""
    lengths = [len(one.output) for one in echoes]
    if all(one.prompt for one in echoes):
        return [len(one.prompt) for one in echoes]
    [total] = _at(reply, "usage.prompt_tokens")
    if not (isinstance(total, int) and total > 0):
        return lengths
    if total <= min(lengths) and all(
        one.output[:total] == echoes[0].output[:total] for one in echoes
    ):
        return [total] * len(echoes)
    have_one_more = sum(lengths) == total + len(echoes)  # several prompts, with max_tokens=1
    return [length - have_one_more for length in lengths]


def _sampler_of(reply: Mapping[str, Any]) -> str:
    settings = reply.get("generation_settings") or reply
    if settings.get("post_sampling_probs"):
        return ""
    for name, neutral in _NEUTRAL.items():
        if isinstance(value := settings.get(name), int | float) and value not in neutral:
            return f"{name} {value:.3g}"
    return ""


def _at(value: Any, path: str) -> list[Any]:
    """Return all that a path leads to. A key that is missing gives None, and a list nothing."""
    found = [value] if path else []
    for step in path.split("."):
        if step == "*":
            found = [item for one in found if isinstance(one, list) for item in one]
        else:
            found = [_first(one, *step.split("|")) for one in found]
    return found


def _first(record: Any, *keys: str) -> Any:
    return (
        next((record[k] for k in keys if k in record), None) if isinstance(record, dict) else None
    )


def _tokens(choice: Mapping[str, Any], paths: Paths, place: str) -> list[Token]:
    entries, tokens = _at(choice, paths.entries), []
    others = [_at(choice, path) for path in (paths.tops, paths.ids, paths.texts)]
    # A list of another length is of other tokens, as ids that leave out an echoed prompt are.
    others = [one if len(one) == len(entries) else [None] * len(entries) for one in others]
    for position, (entry, listed, number, text) in enumerate(zip(entries, *others, strict=True)):
        try:
            top = _top(listed)
            if entry is listed and top:  # vLLM lists the prompt's own token first
                own = top[0] if number is None else {one.id: one for one in top}[number]
            else:
                own = _token(entry, number, text)
        except (TypeError, ValueError, KeyError, OverflowError):
            raise ValueError(
                f"token {position} of {place} is in no shape that a server writes: {entry!r:.80}"
            ) from None
        tokens.append(own._replace(top=top))
    return _with_gaps(tokens, _at(choice, paths.ids))


def _with_gaps(tokens: list[Token], ids: list[Any]) -> list[Token]:
    """llama.cpp gives no entry to a token that ends within a character, but may list its id."""
    whole, left = [], tokens[::-1]
    for number in ids:
        whole.append(left.pop() if left and left[-1].id == number else Token(id=number))
    return tokens if left or not tokens else whole


def _top(listed: Any) -> tuple[Token, ...]:
    if not isinstance(listed, dict):
        return tuple(map(_token, listed or ()))
    return tuple(
        _token(one, number=key) if isinstance(one, dict) else _token(one, text=key)
        for key, one in listed.items()
    )


def _token(entry: Any, number: Any = None, text: Any = None) -> Token:
    logprob = entry
    if isinstance(entry, list):  # SGLang's
        logprob, number, text = [*entry, None][:3]
    elif isinstance(entry, dict):
        if "prob" in entry:  # llama.cpp's, from after its sampler
            logprob = math.log(entry["prob"]) if entry["prob"] else UNKNOWN
        else:
            logprob = entry["logprob"]
        number, text = entry.get("id", number), entry.get("token", entry.get("decoded_token"))
        if entry.get("bytes"):
            text = (
                bytes(map(int, entry["bytes"])).decode(errors="replace")
                if _id_in(text) is None
                else text
            )
    if (spelled := _id_in(text)) is not None:
        number, text = spelled, None
    # Each server has its own way to spell a part of a character, and some leave special tokens out.
    if not text or "\ufffd" in text or text.startswith(("bytes:\\x", "\\x")):
        text = None
    # llama.cpp's sentinel, −3.4e38, becomes the others'.
    logprob = math.nan if logprob is None else max(float(logprob), UNKNOWN)
    return Token(logprob, None if number is None else int(number), text)


def _id_in(text: str | None) -> int | None:
    """Read what vLLM writes under `return_tokens_as_token_ids`."""
    spelled = (
        re.fullmatch(r"token_id:(\d+)", text) if text and text.startswith("token_id:") else None
    )
    return int(spelled[1]) if spelled else None
