"""Taking the reference from a second file, which must score the same tokens."""

from dataclasses import dataclass, replace

import numpy as np

from approxkl._arrays import Floats
from approxkl._core.text import plural
from approxkl.io.columns import Column, Table
from approxkl.io.fields import MASKS, TOKENS, is_named_as
from approxkl.io.rollouts import Origin
from approxkl.io.sequences import in_sequences, labels_of, misfit

_SAME = "both files must score the same tokens"


@dataclass(frozen=True)
class Side:
    """One file's rows of sequences. Its log-probs are the "policy", whichever side they are."""

    table: Table
    origin: Origin
    unfit: dict[str, tuple[str, Column]]  # named tokens that do not line up with the log-probs

    @classmethod
    def of(cls, saved: Table, origin: Origin) -> "Side":
        table, fitted = in_sequences(saved, origin)
        roles = [role for role in TOKENS if role in saved and role not in table]
        return cls(table, fitted, {r: (origin.used[r], saved[r]) for r in roles})


def with_reference(first: Side, second: Side) -> tuple[Table, Origin]:
    table, origin, other, its = first.table, first.origin, second.table, second.origin
    name = f"{its.used['policy']} in {its.path}"
    if cause := misfit(other["policy"], name, table["policy"], origin.used["policy"]):
        raise ValueError(f"{cause}: {_SAME}")
    if "sequence" in table and "sequence" in other:
        mine, theirs = (labels_of(one["sequence"]).tolist() for one in (table, other))
        if mine != theirs and set(mine) == set(theirs):
            raise ValueError(f"{its.path} has the sequences in another order: sort both alike")
    if not _compare_tokens(first, second):
        origin = origin.noting(f"that {its.path} scores the same tokens is unchecked: save them")
    if "exact" in table and any(is_named_as("reference", field) for field in origin.found):
        origin = origin.without("exact", "it is against the reference that was saved beside it")
    # A mask or a prompt belongs to the tokens, whichever file holds it.
    taken = [role for role in (*MASKS, "group") if role in other and role not in table]
    used = {"policy": origin.used["policy"], "reference": name, **origin.used}
    used |= {role: f"{its.used[role]} in {its.path}" for role in taken}
    origin = origin.noting(*(f"in {its.path}, {note}" for note in its.notes))
    table = table | {"reference": other["policy"]} | {role: other[role] for role in taken}
    return table, replace(origin, used=used)


def _compare_tokens(first: Side, second: Side) -> bool:
    """Raise where the files' tokens or masks differ. Return whether tokens were compared."""
    table, other = first.table, second.table

    def require_equal(name: str, mine: Column, theirs: Column, counted: Floats | bool) -> None:
        if (differs := _differs(mine.values, theirs.values) & counted).any():
            place = _place(int(differs.argmax()), mine, table["policy"])
            raise ValueError(
                f"{name} differs from that of {second.origin.path} in "
                f"{plural(int(differs.sum()), 'place')}, the first {place}: {_SAME}"
            )

    counted = table["mask"].values != 0 if "mask" in table else True
    shared = [role for role in (*TOKENS, *MASKS) if role in table and role in other]
    for role in shared:
        require_equal(first.origin.used[role], table[role], other[role], counted)
    if set(TOKENS) & set(shared):
        return True
    # Tokens may cover more than the log-probs do, or less, as when only one includes the prompt.
    for role, (name, mine) in first.unfit.items():
        if role in second.unfit and not misfit(theirs := second.unfit[role][1], name, mine, name):
            require_equal(name, mine, theirs, True)
            return True
    return False


def _differs(mine: Floats, theirs: Floats) -> Floats:
    if mine.dtype != theirs.dtype and not {mine.dtype.kind, theirs.dtype.kind} <= set("biuf"):
        mine, theirs = mine.astype(str), theirs.astype(str)
    return np.asarray(mine != theirs)


def _place(index: int, column: Column, policy: Column) -> str:
    if column.lengths is None:
        return f"at position {index}" if policy.lengths is None else f"in row {index}"
    row = column.lengths.cumsum().searchsorted(index, "right")
    return f"in row {row}, at position {index - column.lengths[:row].sum()}"
