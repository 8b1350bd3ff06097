"""Two sides' replies as one table: the tokens that both scored, and the heads that both list.

As a rule one server wrote a completion, and the other was given prompt and completion to score. So
the completion has to be found among the second one's tokens. Tokens are told apart by their ids
where both sides have them, and else by their text.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from approxkl._arrays import UNKNOWN, Floats
from approxkl._core.text import plural
from approxkl.io.columns import Column, Table, check_bytes
from approxkl.io.fields import Fields, NoRollouts
from approxkl.io.replies import Reply, Token

_SAME = "both sides must score the same tokens, in the same order"
_LONG, _CLOSING = 8, 3  # tokens: that match by no chance, and that a template may put after a reply


class _Match(NamedTuple):
    mine: list[Token]
    theirs: list[Token]
    prompt: list[Token]  # what came before them
    doubt: str = ""  # why they are not the policy's draws


def paired(fields: Fields, mine: list[Reply], theirs: list[Reply]) -> Table:
    if len(mine) != len(theirs):
        raise ValueError(
            f"the policy has {plural(len(mine), 'sequence')} and the reference {len(theirs):,}: "
            f"{_SAME}"
        )
    names, other_names = ([one.label for one in side] for side in (mine, theirs))
    if names != other_names and set(names) == set(other_names):
        raise ValueError(f"the reference has the prompts in another order: {_SAME}")
    matches = list(map(_match, mine, theirs))
    lengths = np.array([len(match.mine) for match in matches])
    q = [token for match in matches for token in match.mine]
    p = [token for match in matches for token in match.theirs]
    if not q:
        raise NoRollouts("it holds no tokens")
    sides = np.array([[token.logprob for token in side] for side in (q, p)])
    columns = {"policy": sides[0], "reference": sides[1], "mask": ~np.isnan(sides).any(axis=0)}
    if unscored := int((~columns["mask"]).sum()):
        fields.notes.append(f"left out {plural(unscored, 'token')} that a side did not score")
    if not any(_is_same(*pair) for pair in zip(q, p, strict=True)):
        fields.notes.append("that the sides score the same tokens is unchecked: save their ids")
    ids = [one.id if one.id is not None else other.id for one, other in zip(q, p, strict=True)]
    if None not in ids:
        columns["tokens"] = np.array(ids)
    texts = [one.text or other.text or "" for one, other in zip(q, p, strict=True)]
    if any(texts):
        columns["text"] = np.array(texts, object)
    columns |= _heads(q, p)
    table = Table(
        fields,
        {role: Column(x.ravel(), lengths * (x.size // len(q))) for role, x in columns.items()},
    )
    if (labels := _prompt_labels(mine, theirs, matches, fields.path)) is not None:
        table["group"], fields.used["group"] = Column(labels), "the prompt"
    fields.used |= dict.fromkeys(table.keys() - fields.used.keys(), "")  # of no field of the file
    fields.not_drawn = next(filter(None, (match.doubt for match in matches)), "")
    return table


def _match(q: Reply, p: Reply) -> _Match:
    doubt = q.sampler and f"the file names {q.sampler}, which its log-probs leave out"
    if q.prompt_text and p.prompt_text and q.prompt_text != p.prompt_text:
        raise ValueError(f"the prompt of {q.place} differs from the reference's: {_SAME}")
    if (at := _find(q, p.prompt)) is not None:
        return _Match(q.output, p.prompt[at : at + len(q.output)], p.prompt[:at], doubt)
    if (at := _find(p, q.prompt)) is not None:
        doubt = "the reference wrote them, and the policy was given them to score"
        return _Match(q.prompt[at : at + len(p.output)], p.output, q.prompt[:at], doubt)
    # A server that is asked to score a text writes one token too, of no interest.
    scored = [any(token.logprob <= 0 for token in side.prompt) for side in (q, p)]
    is_known = any(map(_is_same, q.output, p.output))
    are_written = len(q.output) > 1 or not any(scored) or (is_known and not all(scored))
    shared = min(len(q.prompt), len(p.prompt))
    prompts = q.prompt[len(q.prompt) - shared :], p.prompt[len(p.prompt) - shared :]
    if _agree(*prompts):
        if _agree(q.output, p.output) and are_written:
            return _Match(q.output, p.output, q.prompt or p.prompt, doubt)
        if all(scored):
            doubt = "they are a text that both sides were given to score"
            is_first = math.isnan(prompts[0][0].logprob + prompts[1][0].logprob)
            return _Match(prompts[0][is_first:], prompts[1][is_first:], [], doubt)
    if not (q.output or all(scored)):
        return _Match([], [], [])
    pairs = product(q.output or q.prompt, p.prompt + p.output)
    if (p.prompt or p.output) and all(_is_same(*pair) is None for pair in pairs):
        raise ValueError(
            f"the tokens of {q.place} cannot be found among the reference's, since the two sides "
            "have neither ids nor text in common: save ids or text for both, as by SGLang's "
            "return_text_in_logprobs"
        )
    raise ValueError(f"{_parting(q, p)}: {_SAME}")


def _find(writer: Reply, text: list[Token]) -> int | None:
    """Return where a reply's output starts in a scored text: the last place, if several."""
    length = len(writer.output)
    # A short output may well stand in the prompt too, as an option of a question does.
    first = 0 if length >= _LONG else max(len(text) - length - _CLOSING, 0)
    for at in range(len(text) - length, first - 1, -1) if length else ():
        there, shared = text[at : at + length], min(at, len(writer.prompt))
        if (
            _agree(writer.output, there)
            and any(map(_is_same, writer.output, there))
            and not math.isnan(there[-1].logprob)
            and _agree(writer.prompt[len(writer.prompt) - shared :], text[at - shared : at])
        ):
            return at
    return None


def _is_same(one: Token, other: Token) -> bool | None:
    """Return None if that cannot be told."""
    if one.id is not None and other.id is not None:
        return one.id == other.id
    return one.text == other.text if one.text and other.text else None


def _agree(mine: Sequence[Token], theirs: Sequence[Token]) -> bool:
    return len(mine) == len(theirs) and False not in map(_is_same, mine, theirs)


def _parting(q: Reply, p: Reply) -> str:
    """Say where two sides part, when they are lined up as well as can be."""
    whole, starts = p.prompt + p.output, range(len(p.prompt), -1, -1)
    mine = q.prompt + q.output
    if not p.prompt:
        mine = q.output

    def agreed(start: int) -> int:
        verdicts = list(map(_is_same, mine, whole[start : start + len(mine)]))
        return verdicts.index(False) if False in verdicts else len(verdicts)

    start = max(starts, key=agreed)
    at, names = agreed(start), []
    for tokens in (mine[at:], whole[start + at :]):
        known = tokens and (tokens[0].text or tokens[0].id)
        names.append(repr(known) if tokens else "no more")
    return (
        f"the tokens of {q.place} differ from the reference's at position {at}, where the policy "
        f"has {names[0]} and the reference {names[1]}"
    )


def _prompt_labels(
    mine: list[Reply], theirs: list[Reply], matches: list[_Match], path: str
) -> Floats | None:
    """Label the prompts by the first thing that tells all of them, if anything does."""
    shown = [
        [token.text if token.id is None else token.id for token in m.prompt[1:]] for m in matches
    ]
    # The choices of one reply share a prompt. A label of the path matches no other file's.
    replies = [f"{one.place.rpartition(' of ')[2]} of {path}" for one in mine]
    for labels in (
        [one.label for one in mine],
        # A server may show only a prompt's last tokens, which are its template's.
        [str(prompt) if prompt else "" for prompt in shown] if shown[1:] != shown[:-1] else [],
        [one.label for one in theirs if not one.prompt],
        replies if len(set(replies)) < len(replies) else [],
    ):
        if len(labels) == len(mine) and all(
            x for x, m in zip(labels, matches, strict=True) if m.mine
        ):
            return np.array([label or "none" for label in labels], object)
    return None


def _heads(q: list[Token], p: list[Token]) -> dict[str, Floats]:
    """Return q's lists, with p's log-prob of each token that it lists too."""
    # A list of the drawn token alone is that of greedy text, unless some are too unlikely for that.
    is_greedy = all(len(one.top) == 1 and _is_drawn(one.top[0], one) for one in q if one.top)
    is_greedy &= bool(np.mean([one.logprob < math.log(0.01) for one in q]) < 0.005)
    tops = [
        [list(one.top) for one in side] if is_greedy else _without_added(side) for side in (q, p)
    ]
    width = max(map(len, tops[0]))
    if not width:
        return {}
    check_bytes("the array of heads", 16 * len(q) * width)
    heads, in_head = np.full((2, len(q), width), UNKNOWN), np.zeros(len(q), bool)
    for at, (drawn, mine, theirs) in enumerate(zip(q, *tops, strict=True)):
        by_id = all(token.id is not None for token in (*mine, *theirs))
        keys = [[token.id if by_id else token.text for token in top] for top in (mine, theirs)]
        counts = Counter(chain(*keys))  # two tokens may be spelled alike
        known = {
            key: one.logprob for key, one in zip(keys[1], theirs, strict=True) if counts[key] == 2
        }
        for column, (key, token) in enumerate(zip(keys[0], mine, strict=True)):
            other = UNKNOWN if key is None else known.get(key, UNKNOWN)
            heads[:, at, column] = token.logprob, other
            in_head[at] |= _is_drawn(token, drawn) and min(token.logprob, other) > UNKNOWN
    heads[np.isnan(heads)] = UNKNOWN
    return {"head": heads[0], "ref head": heads[1], "in head": in_head}


def _is_drawn(listed: Token, drawn: Token) -> bool:
    is_same = _is_same(listed, drawn)
    return listed.logprob == drawn.logprob if is_same is None else is_same


def _without_added(side: list[Token]) -> list[list[Token]]:
    """Return each position's top tokens, as they would be whichever token had been drawn.

    vLLM and OpenAI's completions always list the drawn token, beyond the others or in place of the
    last. A head that depended on the draw would bias the estimate, so all then lose that place.
    """
    tops = [sorted(one.top, key=lambda top: (-top.logprob, _is_drawn(top, one))) for one in side]
    width = max(map(len, tops))
    marks = [[_is_drawn(token, one) for token in top] for top, one in zip(tops, side, strict=True)]
    is_added = all(map(any, filter(None, marks))) and any(
        one[-1:] == [True] and len(one) == width for one in marks
    )
    return [top[: width - is_added] for top in tops]
