"""From rows of sequences, in one file or in several, to `Rollouts`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from approxkl._arrays import Floats, as_mask
from approxkl._core import checks
from approxkl._core.text import listed, plural
from approxkl.inference.groups import Labels, numbered
from approxkl.io.columns import Column, Table, check_size, joined
from approxkl.io.fields import MASKS, drawn_from, is_named_as
from approxkl.io.padding import is_scored
from approxkl.io.rollouts import Origin, Rollouts
from approxkl.io.sequences import labels_of

_ARGUMENTS = {
    "policy": "logprob",
    "reference": "ref_logprob",
    "mask": "mask",
    "sampler": "sampler_logprob",
    "exact": "exact_kl",
    "tokens": "tokens",
    "text": "text",
}
_UNLISTED = (*MASKS[1:], "on_policy", "format")


def assemble(table: Table, origin: Origin, group_size: int | None) -> Rollouts:
    lengths, rows = table["policy"].lengths, len(table["policy"])
    if lengths is not None:
        check_size("padded to its longest sequence, it", rows * int(lengths.max()))
    elif "group" not in table:
        origin = origin.noting(
            "no field says which sequence a token is in, so each is taken as a draw"
        )
    groups = labels_of(_by_prompt(table["group"])) if "group" in table else None
    if group_size is not None:
        groups, origin = _in_groups_of(group_size, rows, groups, origin)
    masks = " × ".join(origin.used[role] for role in MASKS if role in table)
    used = origin.used | {"mask": masks} if masks else origin.used  # type: ignore[operator]
    on_policy = _is_on_policy(table, origin)
    origin = replace(
        origin,
        used={role: name for role, name in used.items() if role not in _UNLISTED},
        lengths=lengths,
        sequences=labels_of(table["sequence"]) if "sequence" in table else None,
        positions=_padded(table["position"]) if "position" in table else None,
        stored_as={role: column.stored_as for role, column in table.items()},
        states={role: _padded(table[role]) for role in ("old", "updated") if role in table},
    )
    arrays = {name: _padded(table.pop(role)) for role, name in _ARGUMENTS.items() if role in table}
    rollouts = Rollouts(**arrays, groups=groups, on_policy=on_policy, origin=origin)
    for role in table.keys() & MASKS:  # afterwards, so that padding is found if no mask marks it
        rollouts.mask[~as_mask(_padded(table[role]), like=rollouts.logprob)] = False
    is_gap = not origin.has_reference and is_named_as("sampler", origin.used["policy"])
    return _without_unscored(rollouts) if is_gap else rollouts


def _is_on_policy(table: Table, origin: Origin) -> bool:
    if "on_policy" not in table or not table["on_policy"].values.all():
        return False
    return origin.used.get("sampler", origin.used["policy"]) == drawn_from(origin.found)


def _without_unscored(rollouts: Rollouts) -> Rollouts:
    """Where the sampler stands in for q, a token that it could not score has no gap."""
    is_unscored = rollouts.mask & ~is_scored(rollouts.logprob)
    if not is_unscored.any():
        return rollouts
    tokens = plural(int(is_unscored.sum()), "counted token")
    origin = rollouts.origin.noting(f"the sampler has no log-prob for {tokens}: they are left out")
    return replace(rollouts, mask=rollouts.mask & ~is_unscored, origin=origin)


def _in_groups_of(
    size: int, rows: int, saved: Floats | None, origin: Origin
) -> tuple[Floats, Origin]:
    if rows % checks.count("--group-size", size):
        raise ValueError(f"{rows:,} rows do not divide into groups of {size}")
    groups = np.arange(rows) // size
    if saved is None:
        return groups, origin
    # Pooling the saved groups is safe, but splitting one makes the error bars too small.
    pairs = set(zip(groups.tolist(), saved.tolist(), strict=True))
    if len(pairs) == len(set(saved.tolist())):
        return groups, origin
    name = origin.used["group"]
    said = (
        f"--group-size {size} disagrees with {name}, as when it is too small or rows are shuffled"
    )
    if "prompt_ids" in name:  # which can mean nothing else
        return saved, origin.noting(f"{said}, so {name} is used instead")
    return groups, origin.noting(f"{said}: if those are the prompts, the error bars are too small")


def pooled(parts: list[tuple[Table, Origin]]) -> tuple[Table, Origin]:
    """Join the files of one step, from its ranks or its micro-batches."""
    if len(parts) == 1:
        return parts[0]
    origins = [origin for _, origin in parts]
    notes = dict.fromkeys(note for origin in origins for note in origin.notes)
    paths = listed([one.path for one in origins], 4)
    found = tuple(dict.fromkeys(name for origin in origins for name in origin.found))
    whole = replace(origins[0], path=paths, found=found, notes=tuple(notes), files=len(parts))
    for role in dict.fromkeys(role for origin in origins for role in origin.used):
        names = [origin.used.get(role) for origin in origins]
        if len(set(names)) > 1 and role in ("policy", "reference", *MASKS):
            other = origins[next(i for i, name in enumerate(names) if name != names[0])]
            raise ValueError(
                f"{origins[0].path} and {other.path} are of one step, but differ in their field "
                f"for the {role.split()[0]}: audit them apart"
            )
        if None in names:
            whole = replace(whole, used={**whole.used, role: next(filter(None, names))})
            whole = whole.without(role, "some of a step's files lack it")
    for table, origin in parts:
        if table["policy"].lengths is not None:  # so that a finding leads to its file
            own = labels_of(table.get("sequence", Column(np.arange(len(table["policy"])))))
            name = Path(origin.path).name
            table["sequence"] = Column(np.array([f"{one} of {name}" for one in own], object))
    return joined([table for table, _ in parts]), whole


def _by_prompt(column: Column) -> Column:
    """Number the prompts, which each batch may have padded to a width of its own."""
    if column.lengths is None or not column.lengths.all() or np.ptp(column.lengths) == 0:
        return column
    if not isinstance(column.values[:1].tolist()[0], int):
        return column
    widths = np.unique(column.lengths)
    arrays = [_padded(column.take(column.lengths == width)).astype(int) for width in widths]
    numbers = np.empty(len(column), int)
    in_order = np.argsort(column.lengths, kind="stable")
    numbers[in_order] = numbered([Labels.of(ids, len(ids)) for ids in arrays])
    return Column(numbers)


def _padded(column: Column) -> Floats:
    values, lengths = column.values, column.lengths
    if lengths is None:
        return values
    if np.ptp(lengths) == 0:
        return values.reshape(lengths.size, lengths[0])
    padded = np.zeros((lengths.size, lengths.max()), values.dtype)
    padded[np.arange(lengths.max()) < lengths[:, None]] = values
    return padded
