"""From the tables of one training step, or of its shards, to the padded arrays of `Rollouts`."""

import math
from pathlib import Path

import numpy as np

from approxkl._arrays import UNKNOWN, Array, Floats, as_mask
from approxkl._core import checks
from approxkl._core.text import listed, writable
from approxkl.inference.clusters import Labels, numbered
from approxkl.io.columns import Column, Table, check_bytes, check_size, joined
from approxkl.io.fields import HEADS, MASKS, STATES, drawn_from, is_named_as
from approxkl.io.rollouts import (
    ARRAYS,
    HEAD_FIELDS,
    Origin,
    Rollouts,
    leave_out_unscored,
)
from approxkl.io.sequences import arrange_in_sequences, misfit


def assemble(shards: list[Table], group_size: int | None, step: float | None = None) -> Rollouts:
    """Pool the tables of one step. They are emptied, so that no rows are held twice."""
    for shard in shards:
        arrange_in_sequences(shard)
    table = _pooled(shards) if len(shards) > 1 else shards[0]
    if step is not None:
        table.fields.path += f", step {step}"
    with table.fields.in_errors():
        lengths = table["policy"].lengths
        if lengths is not None:
            check_size("padded to its longest sequence, it", lengths.size * int(lengths.max()))
        elif "group" not in table:
            table.note("no field says which sequence a token is in, so each is taken as a draw")
        groups, on_policy = _groups(table, group_size), _is_on_policy(table)
        arrays: dict[str, Array] = _heads(table)
        origin = _origin(table)
        arrays |= {name: table.pop(r).padded() for r, name in ARRAYS.items() if r in table}
        rollouts = Rollouts(**arrays, groups=groups, on_policy=on_policy, origin=origin)
        for role in table.keys() & MASKS:  # afterwards, so that padding is found if no mask has it
            rollouts.mask[~as_mask(table[role].padded(), like=rollouts.logprob)] = False
    table.clear()
    if not origin.has_reference and is_named_as("sampler", origin.used["policy"]):
        leave_out_unscored(rollouts)
    return rollouts


def _heads(table: Table) -> dict[str, Floats]:
    """Give the heads their last axis, whose length may differ between rows."""
    if not table.keys() >= {*HEADS}:
        return {}
    policy, (head, ref_head, in_head) = table["policy"], (table[role] for role in HEADS)
    tokens = np.ones(len(policy), int) if policy.lengths is None else policy.lengths
    sizes = 0 * tokens if head.lengths is None else head.lengths
    widths = sizes // tokens.clip(1)
    fits = not (misfit(ref_head, "", head, "") or misfit(in_head, "", policy, ""))
    if not (fits and widths.any() and np.array_equal(widths * tokens, sizes)):
        table.set_aside("head", "the heads and in_head do not line up with the tokens")
        return {}
    shape = tokens.size, tokens.max(), widths.max()
    check_bytes("padded, the array of heads", 16 * math.prod(shape))
    heads = np.full((2, *shape), UNKNOWN)
    row = np.s_[:, None, None]
    is_filled = (np.arange(shape[1])[:, None] < tokens[row]) & (np.arange(shape[2]) < widths[row])
    heads[:, is_filled] = head.values, ref_head.values
    heads = heads[:, :, 0] if policy.lengths is None else heads
    return dict(zip(HEAD_FIELDS, (*heads, in_head.padded()), strict=True))


def _pooled(shards: list[Table]) -> Table:
    """Join the files of one step, from its ranks or its micro-batches."""
    files = [shard.fields for shard in shards]
    whole = files[0].copy()
    whole.path = listed([file.path for file in files], 4)
    whole.found = list(dict.fromkeys(name for file in files for name in file.found))
    whole.not_drawn = next(filter(None, (file.not_drawn for file in files)), "")
    whole.notes = [note for file in files for note in file.notes]
    for role in dict.fromkeys(role for file in files for role in file.used):
        names = [file.used.get(role) for file in files]
        unlike = [file.path for file in files if file.used.get(role) != names[0]]
        if unlike and role in ("policy", "reference", *MASKS):
            raise ValueError(
                f"{files[0].path} and {unlike[0]} are of one step, but differ in their field "
                f"for the {role.split()[0]}: audit them apart"
            )
        if None in names:
            whole.used.pop(role, None)
            whole.note_unused(next(filter(None, names)), "some of a step's files lack it")
    for shard in shards:
        if shard["policy"].lengths is not None:  # so that a finding leads to its file
            own = shard.get("sequence", Column(np.arange(len(shard["policy"])))).labels()
            name = Path(shard.fields.path).name
            shard["sequence"] = Column(np.array([f"{one} of {name}" for one in own], object))
    table = Table(whole, joined(shards))
    for shard in shards:
        shard.clear()
    return table


def _groups(table: Table, size: int | None) -> Floats | None:
    saved = _prompts(table["group"]) if "group" in table else None
    if size is None:
        return saved
    rows = len(table["policy"])
    if rows % checks.count("--group-size", size):
        raise ValueError(f"{rows:,} rows do not divide into groups of {size}")
    groups = np.arange(rows) // size
    if saved is None:
        return groups
    # Pooling the saved groups is safe, but splitting one makes the error bars too small.
    pairs = set(zip(groups.tolist(), saved.tolist(), strict=True))
    if len(pairs) == len(set(saved.tolist())):
        return groups
    name = table.name("group")
    said = (
        f"--group-size {size} disagrees with {name}, as when it is too small or rows are shuffled"
    )
    if "prompt_ids" in name:  # which can mean nothing else
        table.note(f"{said}, so {name} is used instead")
        return saved
    table.note(f"{said}: if those are the prompts, the error bars are too small")
    return groups


def _prompts(column: Column) -> Floats:
    """Label the prompts. If they are ids, each batch may have padded them to a width of its own."""
    lengths = column.lengths
    if lengths is None or not lengths.all() or np.ptp(lengths) == 0:
        return column.labels()
    if set(map(type, column.values.tolist())) != {int}:
        return column.labels()
    arrays = [column.take(lengths == width).padded().astype(int) for width in np.unique(lengths)]
    numbers = np.empty(len(column), int)
    numbers[lengths.argsort(kind="stable")] = numbered([Labels.of(ids, len(ids)) for ids in arrays])
    # By the text of each one's narrowest row, so that another file's label for it is the same.
    order, texts = lengths.argsort(kind="stable"), column.labels()
    narrowest = dict(zip(numbers[order[::-1]].tolist(), texts[order[::-1]], strict=True))
    return np.array([narrowest[number] for number in numbers.tolist()], object)


def _is_on_policy(table: Table) -> bool:
    if "on_policy" not in table or not table["on_policy"].values.all():
        return False
    return table.fields.used.get("sampler", table.name("policy")) == drawn_from(table.fields.found)


def _origin(table: Table) -> Origin:
    fields, unlisted = table.fields, (*MASKS[1:], *HEADS[1:], "on_policy", "format")
    used = {role: name for role, name in fields.used.items() if role not in unlisted}
    if masks := [table.name(role) for role in MASKS if role in table]:
        used["mask"] = " × ".join(masks)
    saved_doubt = "the file was saved with that finding" if "not_drawn" in fields.found else ""
    return Origin(
        path=writable(fields.path),
        found=tuple(fields.found),
        used={role: writable(name) for role, name in used.items() if name},
        notes=tuple(map(writable, dict.fromkeys(fields.notes))),
        lengths=table["policy"].lengths,
        sequences=table["sequence"].labels() if "sequence" in table else None,
        positions=table["position"].padded() if "position" in table else None,
        stored_as={role: column.stored_as for role, column in table.items()},
        states={role: table[role].padded() for role in STATES if role in table},
        has_reference=fields.has_reference,
        not_drawn=fields.not_drawn or saved_doubt,
    )
