"""From a file's columns to a row for each sequence, with every per-token field lined up."""

import re
from dataclasses import replace

import numpy as np

from approxkl._arrays import Floats
from approxkl.io.columns import Column, Table
from approxkl.io.fields import MASKS
from approxkl.io.impostors import refuse_other_axis, without_totals
from approxkl.io.rollouts import Origin

_ESSENTIAL = ("reference", "mask")
PER_TOKEN = (
    "policy",
    "reference",
    *MASKS,
    "sampler",
    "old",
    "updated",
    "exact",
    "tokens",
    "text",
    "position",
)
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")


def in_sequences(table: Table, origin: Origin) -> tuple[Table, Origin]:
    """Return rows of sequences, unless the rows are plain draws."""
    refuse_other_axis(table, origin)
    table, origin = without_totals(*_fitting(*_without_first_token(table, origin)))
    if "group" in table and table["group"].lengths is None:
        try:
            _runs_of(table["group"].values, origin.used["group"])
        except ValueError as error:
            origin, _ = origin.without("group", error), table.pop("group")
    flags = table.get("on_policy")
    if table["policy"].lengths is not None:
        table, origin = _unpacked(table, origin)
    elif "sequence" in table or "position" in table:
        table, origin = _gathered(table, origin)
    if flags is not None:
        table["on_policy"] = Column(np.full(len(table["policy"]), (flags.values == 1).all()))
    return table, origin


def labels_of(column: Column) -> Floats:
    """Return whole numbers if every label is written as one, and else the labels' own text."""
    values = column.values
    if column.lengths is not None:  # a prompt saved as its tokens, or as a chat
        pieces = np.split(values, column.lengths.cumsum()[:-1])
        return np.array([str(piece.tolist()) for piece in pieces], object)
    if values.dtype.kind in "iu":
        return values
    texts = ["" if v is None or v != v else str(v).strip() for v in values.tolist()]
    if all(map(_WHOLE.fullmatch, set(texts))):
        return np.array([text.removesuffix(".0") for text in texts]).astype(int)
    return np.array(texts, object)


def _without_first_token(table: Table, origin: Origin) -> tuple[Table, Origin]:
    """Nothing predicts a row's first token, so fields that begin with it are one too long."""
    lengths, mask = table["policy"].lengths, table.get("mask")
    if lengths is None or mask is None or not np.array_equal(mask.lengths, lengths + 1):  # type: ignore[arg-type]
        return table, origin
    firsts = (lengths + 1).cumsum() - (lengths + 1)
    if mask.values[firsts].any():  # the row does not begin with a prompt
        return table, origin
    longer = {
        role: replace(column, values=np.delete(column.values, firsts), lengths=lengths)
        for role, column in table.items()
        if role in PER_TOKEN and column.lengths is not None
        if np.array_equal(column.lengths, lengths + 1)
    }
    names = ", ".join(origin.used[role] for role in longer)
    return table | longer, origin.noting(f"each row's first entry is dropped from {names}, to fit")


def _fitting(table: Table, origin: Origin) -> tuple[Table, Origin]:
    """Check that the per-token fields line up, and set aside the optional ones that do not."""
    table, lengths, names = dict(table), table["policy"].lengths, origin.used
    for role in [role for role in PER_TOKEN if role in table]:
        column = table[role]
        is_factor = role in MASKS[1:] or (role == "mask" and "mask 2" in table)
        if is_factor and lengths is not None and column.values.size == lengths.size:
            column = table[role] = Column(column.values.repeat(lengths), lengths)  # one a sequence
        if cause := misfit(column, names[role], table["policy"], names["policy"]):
            if role in _ESSENTIAL:
                raise ValueError(f"{cause}: save both for the same tokens, without the prompt's")
            origin, _ = origin.without(role, cause), table.pop(role)
    return table, origin


def misfit(column: Column, name: str, policy: Column, policy_name: str) -> str | None:
    if (column.lengths is None) != (policy.lengths is None) or len(column) != len(policy):
        return f"{name} does not have one value for each token of {policy_name}"
    if column.lengths is None or policy.lengths is None:
        return None
    if not (unequal := np.flatnonzero(column.lengths != policy.lengths)).size:
        return None
    row = unequal[0]
    return (
        f"row {row} has {column.lengths[row]} values of {name} but {policy.lengths[row]} of "
        f"{policy_name}"
    )


def _unpacked(table: Table, origin: Origin) -> tuple[Table, Origin]:
    """Split a row wherever positions start again, or a mask that numbers sequences moves on."""
    lengths, mask = table["policy"].lengths, table.get("mask")
    is_for_packs = origin.used.get("mask", "").endswith("response_masks")  # open-instruct's
    if lengths is None or mask is None or not (is_for_packs or "position" in table):
        return table, origin
    counted = np.flatnonzero(mask.values)
    row = np.arange(lengths.size).repeat(lengths)
    is_start = np.diff(row, prepend=-1) > 0
    if "position" in table:
        is_start[1:] |= np.diff(table["position"].values) < 0
    if is_for_packs:
        numbers = mask.values[counted]
        is_start[counted[1:][numbers[1:] != numbers[:-1]]] = True
        table = table | {"mask": replace(mask, values=mask.values != 0)}
    piece = is_start.cumsum() - 1
    is_kept = np.bincount(piece[counted], minlength=is_start.sum()) > 0
    rows = row[is_start][is_kept]
    if np.unique(rows).size == rows.size:
        note = "a row may be a pack of sequences, but counts as one; position_ids would split it"
        return table, origin.noting(note) if is_for_packs and "position" not in table else origin
    sizes = np.bincount(piece)
    split = {r: replace(c, lengths=sizes).take(is_kept) for r, c in table.items() if r in PER_TOKEN}
    split |= {r: Column(labels_of(table[r])[rows]) for r in ("step", "group") if r in table}
    return split, origin.noting("rows that are packs are split into their sequences")


def _runs_of(values: Floats, name: str) -> Floats:
    """Mark where a label differs from the one before. An empty label is an error."""
    is_start = np.append(True, values[1:] != values[:-1])
    if (is_blank := labels_of(Column(values[is_start])) == "").any():
        row = np.flatnonzero(is_start)[is_blank.argmax()]
        raise ValueError(f"{name} is empty in data row {row + 1}: fill it in")
    return is_start


def _gathered(table: Table, origin: Origin) -> tuple[Table, Origin]:
    """Gather rows of tokens into rows of sequences, in the file's order."""
    size, position = len(table["policy"]), table["position"].values if "position" in table else None
    if position is not None and (is_bad := ~np.isfinite(position)).any():
        raise ValueError(f"{origin.used['position']} is empty in data row {is_bad.argmax() + 1}")
    # Sequences may be numbered afresh in each group or step.
    roles = [role for role in ("step", "group", "sequence") if role in table]
    is_start = np.zeros(size, bool)
    is_start[0] = True
    for role in roles:
        is_start |= _runs_of(table[role].values, origin.used[role])
    if position is not None:
        is_start[1:] |= position[1:] <= position[:-1]
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=size)
    labels = {role: labels_of(Column(table[role].values[starts])) for role in roles}
    order: Floats | slice = slice(None)
    if "sequence" in table and (number := _numbered(list(labels.values()))).max() + 1 < starts.size:
        key = number.repeat(lengths)  # some sequence lies in several stretches
        order = np.lexsort([key] if position is None else [position, key])
        lengths, firsts = np.bincount(key), np.unique(number, return_index=True)[1]
        labels = {role: values[firsts] for role, values in labels.items()}
        if position is not None:
            _refuse_repeats(order, key, position, labels["sequence"])
        if "group" not in table and not _are_digits(labels["sequence"]):
            origin = origin.noting(
                "the sequences' rows are scattered and their labels are text, so they are in the "
                "order of their first rows: --group-size is wrong if the rows were shuffled"
            )
    tokens = {r: c for r, c in table.items() if r in PER_TOKEN}
    table = {r: replace(c, values=c.values[order], lengths=lengths) for r, c in tokens.items()}
    return table | {role: Column(values) for role, values in labels.items()}, origin


def _numbered(labels: list[Floats]) -> Floats:
    """Number scattered sequences: by their labels if those are numbers, or else as they come."""
    keys = list(zip(*(values.tolist() for values in labels), strict=True))
    distinct = list(dict.fromkeys(keys))
    if all(map(_are_digits, labels)):
        distinct.sort(key=lambda key: tuple(map(int, key)))
    numbers = {key: number for number, key in enumerate(distinct)}
    return np.array([numbers[key] for key in keys])


def _are_digits(labels: Floats) -> bool:
    return labels.dtype.kind in "iu" or all(map(str.isdecimal, set(labels)))


def _refuse_repeats(order: Floats, key: Floats, position: Floats, labels: Floats) -> None:
    if (is_repeat := (np.diff(key[order]) == 0) & (np.diff(position[order]) == 0)).any():
        first, second = order[is_repeat.argmax() :][:2]
        raise ValueError(
            f"data rows {first + 1} and {second + 1} are both position {position[first]:g} of "
            f"sequence {labels[key[first]]}: delete one, or give each sequence its own label"
        )
