"""From the records of a file to the replies of each side, which `matching` then joins."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from approxkl._core.text import listed
from approxkl.io.columns import Column, Table
from approxkl.io.fields import MASKS, Fields, NoRollouts, is_of_the_reference
from approxkl.io.matching import paired
from approxkl.io.replies import Reply, Token, replies_in, sequences_of


class Replies(Table):
    """One side's replies. Its only column says how many tokens they hold."""

    def __init__(self, fields: Fields, replies: list[Reply]) -> None:
        lengths = np.array([len(one.prompt) + len(one.output) for one in replies])
        super().__init__(fields, {"policy": Column(np.zeros(lengths.sum(), bool), lengths)})
        self.replies = replies


def read_replies(records: Iterable[tuple[str, Any]], fields: Fields) -> Table:
    """Read records that each hold one side's reply, or both sides' under names of their own."""
    sides: list[list[Reply]] = [[], []]
    shapes: list[dict[str, None]] = [{}, {}]
    names: list[str] = []
    for place, record in (one for whole in records for one in _records(*whole, fields)):
        found = dict(replies_in(record))
        if not found:
            raise ValueError(f"{place} holds no reply: {record!r:.100}")
        names = names or _sides_in(list(found), fields)
        label = _label_of(record, fields)
        for name, side, its_shapes in zip(names, sides, shapes, strict=False):
            if name not in found:
                raise ValueError(f"{place} lacks the reply that the first has: {record!r:.100}")
            for reply in sequences_of(found[name], place, its_shapes):
                reply.label = label
                side.append(reply)
    for role, name, its_shapes in zip(("policy", "reference"), names, shapes, strict=False):
        if not its_shapes:
            raise NoRollouts("its replies hold no log-probs: ask the server for them")
        fields.used[role] = ", as ".join(filter(None, [name, listed(list(its_shapes))]))
    return Replies(fields, sides[0]) if fields.only else paired(fields, *sides)


def holds_replies(value: Any) -> bool:
    """Tell whether a JSON value is a reply, holds some, or is a server's error in place of one."""
    if isinstance(value, list):
        return any(map(holds_replies, value[:1]))
    if not isinstance(value, Mapping):
        return False
    lists = (one for one in value.values() if isinstance(one, list))
    is_error = isinstance(value.get("error"), Mapping)
    return is_error or any(replies_in(value)) or any(any(replies_in(*x[:1])) for x in lists if x)


def _records(place: str, value: Any, fields: Fields) -> Iterator[tuple[str, Any]]:
    """Unpack lists of replies, and dicts of them by id. What stands beside a list is for all."""
    beside: Mapping[str, Any] = {}
    items = value if isinstance(value, list) else None
    if isinstance(value, Mapping):
        found = dict(replies_in(value))
        lists = [one for one in value.values() if isinstance(one, list) and holds_replies(one)]
        if not found and len(lists) == 1:
            beside, items = value, lists[0]
        elif len(found) == len(value) > 2 and not fields.wanted.keys() & {"policy", "reference"}:
            items = None if any(map(is_of_the_reference, found)) else list(value.values())
    if items is None:
        yield place or "the reply", value
    for number, one in enumerate(items or ()):
        at = f"reply {number} on {place}" if place else f"reply {number}"
        label = _label_of(beside, fields) if beside else ""
        yield at, {fields.wanted.get("group", "group"): label, **one} if label else one


def _sides_in(names: list[str], fields: Fields) -> list[str]:
    """Return the name of the policy's reply and then the reference's, or that of the only side."""
    if len(names) == 1:
        if fields.only:
            return names
        raise NoRollouts(
            "it holds one side's replies: give the other's with --reference-file (or to compare, "
            '--policy-file), or save each pair on a line, as {"policy": …, "reference": …}'
        )
    chosen = []
    for role in [fields.only] if fields.only else ["policy", "reference"]:
        wanted = fields.wanted.get("policy" if fields.only else role)
        fits = [name for name in names if is_of_the_reference(name) == (role == "reference")]
        fits = [name for name in names if name == wanted] if wanted else fits
        if len(fits) != 1 or fits[0] in chosen:
            raise ValueError(f"of the replies {listed(names)}, choose the {role} with --{role}")
        chosen += fits
    return chosen


def _label_of(record: Any, fields: Fields) -> str:
    """Return what a record says of its prompt, beside the reply or in a saved request."""
    if not isinstance(record, Mapping):
        return ""
    beside = {**record, **request} if isinstance(request := record.get("request"), dict) else record
    names = [name for name in beside if fields.count_roles([name], ["group"]) or name == "messages"]
    names = [name for name in names if beside[name] is not None]
    if "group" in fields.wanted and fields.wanted["group"] not in beside:
        raise ValueError(f"there is no field {fields.wanted['group']!r} for --group")
    return str(beside[fields.wanted.get("group", names[0])]) if names else ""


def as_replies(table: Table) -> list[Reply]:
    """Return a side's sequences, also from a file of arrays whose rows are lined up."""
    if isinstance(table, Replies):
        return table.replies
    lengths = table["policy"].lengths
    if lengths is None:
        raise ValueError(f"{table.fields.path} needs a row for each sequence, to match replies")
    is_counted = np.logical_and.reduce([table[r].values != 0 for r in MASKS if r in table])
    values = np.where(is_counted, table["policy"].values, np.nan).tolist()
    names = next((table[r].values.tolist() for r in ("tokens", "text") if r in table), None)
    tokens = [
        Token(value, text=name or None) if isinstance(name, str) else Token(value, id=name)
        for value, name in zip(values, names or [None] * len(values), strict=True)
    ]
    labels = table["group"].labels().tolist() if "group" in table else [""] * lengths.size
    for role in table.keys() & {"sampler", "exact"}:
        table.fields.note_unused(table.name(role), "the other side is a server's replies")
    sampler = "a sampler" if "sampler" in table else ""  # whose draws would need weights
    replies = []
    for row, (end, length) in enumerate(zip(lengths.cumsum(), lengths, strict=True)):
        own = tokens[end - length : end]
        scored = [at for at, token in enumerate(own) if not math.isnan(token.logprob)]
        own = own[scored[0] : scored[-1] + 1] if scored else []
        replies.append(Reply(f"row {row}", [], own, "", sampler, str(labels[row])))
    return replies
