"""From a file's columns to a row for each sequence, with every per-token field lined up.

A file may have a row for each token, for each sequence, or for each pack of sequences. Tokens are
gathered and packs are split, since error bars need to know which tokens belong together. On the
way, numbers that only look like tokens' log-probs are caught: a spreadsheet's row of totals, or an
axis that runs over the vocabulary.
"""

from dataclasses import replace

import numpy as np

from approxkl._arrays import Floats
from approxkl._core.text import plural
from approxkl.io.columns import Column, Table
from approxkl.io.fields import MASKS, STATES, TOKENS
from approxkl.io.rollouts import is_scored

_PER_TOKEN = ("policy", "reference", *MASKS, "sampler", *STATES, "exact", *TOKENS, "position")
_SUMS = {"total", "totals", "grand total", "subtotal", "sum"}
_MEANS = {"mean", "average"}
_ENOUGH = 8  # rows, for a pattern in them to be no chance
_ROWS_SEEN = 64


def arrange_in_sequences(table: Table) -> None:
    """Give the table a row for each sequence, unless its rows are plain draws."""
    with table.fields.in_errors():
        _refuse_other_axis(table)
        _drop_first_token(table)
        _line_up(table)
        _drop_totals(table)
        if "group" in table and table["group"].lengths is None:
            try:
                _label_changes(table, "group")
            except ValueError as error:
                table.set_aside("group", error)
        flags = table.get("on_policy")
        if table["policy"].lengths is not None:
            _split_packs(table)
        elif "sequence" in table or "position" in table:
            _gather_tokens(table)
        if flags is not None:
            table["on_policy"] = Column(np.full(len(table["policy"]), (flags.values == 1).all()))


def _drop_first_token(table: Table) -> None:
    """Nothing predicts a row's first token, so fields that begin with it are one too long."""
    lengths = table["policy"].lengths
    if lengths is None:
        return
    longer = [
        role
        for role, column in table.items()
        if role in _PER_TOKEN and column.lengths is not None
        if np.array_equal(column.lengths, lengths + 1)
    ]
    firsts = (lengths + 1).cumsum() - (lengths + 1)
    if "mask" not in longer or table["mask"].values[firsts].any():  # no prompt begins the row
        return
    for role in longer:
        column = table[role]
        table[role] = replace(column, values=np.delete(column.values, firsts), lengths=lengths)
    table.note(
        f"each row's first entry is dropped from {', '.join(map(table.name, longer))}, to fit"
    )


def _line_up(table: Table) -> None:
    """Check that the per-token fields line up, and set aside the optional ones that do not."""
    lengths = table["policy"].lengths
    for role in [role for role in _PER_TOKEN if role in table]:
        is_factor = role in MASKS[1:] or (role == "mask" and "mask 2" in table)
        if is_factor and lengths is not None and table[role].values.size == lengths.size:
            table[role] = Column(table[role].values.repeat(lengths), lengths)  # one a sequence
        if cause := misfit(table[role], table.name(role), table["policy"], table.name("policy")):
            if role in ("reference", "mask"):
                raise ValueError(f"{cause}: save both for the same tokens, without the prompt's")
            table.set_aside(role, cause)


def misfit(column: Column, name: str, policy: Column, policy_name: str) -> str | None:
    """Say how a column fails to have a value for each of the policy's, if it does fail."""
    if (column.lengths is None) != (policy.lengths is None) or len(column) != len(policy):
        return f"{name} does not have one value for each token of {policy_name}"
    if column.lengths is None or policy.lengths is None or (column.lengths == policy.lengths).all():
        return None
    row = (column.lengths != policy.lengths).argmax()
    return (
        f"row {row} has {column.lengths[row]} values of {name} but {policy.lengths[row]} of "
        f"{policy_name}"
    )


def _split_packs(table: Table) -> None:
    """Split a row wherever positions start again, or a mask that numbers sequences moves on."""
    lengths, mask = table["policy"].lengths, table.get("mask")
    if lengths is None or mask is None:
        return
    is_numbered = table.name("mask").endswith("response_masks")  # open-instruct's
    if not is_numbered and "position" not in table:
        return
    counted = np.flatnonzero(mask.values)
    row = np.arange(lengths.size).repeat(lengths)
    is_start = np.diff(row, prepend=-1) > 0
    if "position" in table:
        is_start[1:] |= np.diff(table["position"].values) < 0
    if is_numbered:
        numbers = mask.values[counted]
        is_start[counted[1:][numbers[1:] != numbers[:-1]]] = True
        table["mask"] = replace(mask, values=mask.values != 0)
    piece = is_start.cumsum() - 1
    is_kept = np.bincount(piece[counted], minlength=is_start.sum()) > 0
    rows = row[is_start][is_kept]
    if np.unique(rows).size == rows.size:
        if "position" not in table:
            table.note(
                "a row may be a pack of sequences, but counts as one; position_ids would split it"
            )
        return
    sizes = np.bincount(piece)
    for role, column in list(table.items()):
        if role in _PER_TOKEN:
            table[role] = replace(column, lengths=sizes).take(is_kept)
        elif role in ("step", "group"):
            table[role] = Column(column.labels()[rows])
        else:
            del table[role]
    table.note("rows that are packs are split into their sequences")


def _label_changes(table: Table, role: str) -> Floats:
    """Mark where a label differs from the one before. An empty label is an error."""
    values = table[role].values
    is_start = np.append(True, values[1:] != values[:-1])
    is_blank = Column(values[is_start]).labels() == ""
    if is_blank.any():
        row = np.flatnonzero(is_start)[is_blank.argmax()]
        raise ValueError(f"{table.name(role)} is empty in data row {row + 1}: fill it in")
    return is_start


def _gather_tokens(table: Table) -> None:
    """Gather rows of tokens into rows of sequences, in the file's order."""
    is_start = np.zeros(len(table["policy"]), bool)
    is_start[0] = True
    if "position" in table:
        position = table["position"].values
        if not np.isfinite(position).all():
            row = np.isfinite(position).argmin()
            raise ValueError(f"{table.name('position')} is empty in data row {row + 1}")
        is_start[1:] |= position[1:] <= position[:-1]
    # Sequences may be numbered afresh in each group or step.
    roles = [role for role in ("step", "group", "sequence") if role in table]
    for role in roles:
        is_start |= _label_changes(table, role)
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=is_start.size)
    labels = {role: Column(table[role].values[starts]).labels() for role in roles}
    order: Floats | slice = slice(None)
    if "sequence" in table:
        number = _numbered(list(labels.values()))
        if number.max() + 1 < starts.size:  # some sequence lies in several stretches
            key, firsts = number.repeat(lengths), np.unique(number, return_index=True)[1]
            labels = {role: values[firsts] for role, values in labels.items()}
            order, lengths = _order_of_scattered(table, key, labels["sequence"]), np.bincount(key)
    for role, column in list(table.items()):
        if role in _PER_TOKEN:
            table[role] = replace(column, values=column.values[order], lengths=lengths)
        elif role in labels:
            table[role] = Column(labels[role])
        else:
            del table[role]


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


def _order_of_scattered(table: Table, sequence: Floats, labels: Floats) -> Floats:
    """Sort rows by the number of their sequence, and then by position."""
    if "group" not in table and not _are_digits(labels):
        table.note(
            "the sequences' rows are scattered and their labels are text, so they are in the "
            "order of their first rows: --group-size is wrong if the rows were shuffled"
        )
    if "position" not in table:
        return sequence.argsort(kind="stable")
    position = table["position"].values
    order = np.lexsort([position, sequence])
    is_repeat = (np.diff(sequence[order]) == 0) & (np.diff(position[order]) == 0)
    if is_repeat.any():
        first, second = order[is_repeat.argmax() :][:2]
        raise ValueError(
            f"data rows {first + 1} and {second + 1} are both position {position[first]:g} of "
            f"sequence {labels[sequence[first]]}: delete one, or give each sequence its own label"
        )
    return np.asarray(order)


def is_total(cell: object) -> bool:
    return _word(cell) in _SUMS | _MEANS


def _word(cell: object) -> str:
    return str(cell).strip(" :").lower()


def _drop_totals(table: Table) -> None:
    """Leave out the rows that close a table of tokens with its sum or its mean."""
    size = len(table["policy"])
    if size < 2 or any(column.lengths is not None for column in table.values()):
        return
    sides = [table[role].values for role in ("policy", "reference") if role in table]
    texts = [table[role].values for role in TOKENS if role in table]

    def titles(row: int) -> set[str]:
        return {_word(text[row]) for text in texts if is_total(text[row])}

    def sums_up(row: int, tokens: int) -> bool:
        filled = [side for side in sides if not np.isnan(side[row])]
        if not filled or (tokens < _ENOUGH and not titles(row)):
            return False
        is_mean = bool(titles(row) & _MEANS)
        return all(_is_summary(side[row], side[:tokens], is_mean) for side in filled)

    for count in (2, 1):
        tokens = size - count
        if tokens and all(sums_up(row, tokens) for row in range(tokens, size)):
            table.update(table.take(np.arange(size) < tokens))
            table.note(f"passed over {plural(count, 'last row')}, with the sum or mean of the rest")
            return
    if titles(size - 1) and size > _ENOUGH:  # a subtotal, or the sum of some rows only
        lower = np.flatnonzero(np.logical_or.reduce([side <= side[-1] for side in sides]))
        if all(map(titles, lower.tolist())):
            raise ValueError(
                f"data row {size} is named like a total and lies below every token, but is not "
                "their sum: delete the rows of totals"
            )


def _is_summary(value: float, above: Floats, is_mean: bool) -> bool:
    """Tell whether a value is the sum or the mean of those above it, as a spreadsheet rounds it."""
    is_finite = np.isfinite(above)
    total = above.sum(where=is_finite, dtype=float)
    if is_mean:
        return bool(abs(total / max(is_finite.sum(), 1) - value) <= 0.005)
    # Below every token, since one sentinel is nearly the sum of another and the rest.
    return bool(abs(total - value) < 1e-3 * abs(value) and (value < above).all(where=is_finite))


def _refuse_other_axis(table: Table) -> None:
    """Refuse tokens × something, which has the shape of sequences × tokens."""
    lengths = table["policy"].lengths
    if lengths is None or np.ptp(lengths) or lengths[0] < 2:
        return
    if "mask" in table and table["mask"].values.size == lengths.sum():
        return  # which says that each entry is a token
    if what := _other_axis(table["policy"].padded()[:_ROWS_SEEN].astype(float)):
        raise ValueError(
            f"each list in {table.name('policy')} holds {what}, not a sequence: "
            "save only the drawn token's log-prob, or a mask of that shape if they are sequences"
        )


def _other_axis(rows: Floats) -> str | None:
    is_id = np.isfinite(rows) & (rows >= 0) & (rows == np.floor(rows))
    if (is_id.all(axis=0) & (rows > 1).any(axis=0)).any():
        return "a token's id beside its log-prob"
    rows = np.where(is_scored(rows), rows, -np.inf)
    is_varied = (rows < rows.max(axis=1, keepdims=True)) & np.isfinite(rows)
    if is_varied.any(axis=1).sum() < _ENOUGH or (rows > 0).any():
        return None
    mass = np.exp(rows).sum(axis=1)
    # Enough entries that their order is no chance, even if each row has only two.
    is_sorted = (rows[:, :-1] >= rows[:, 1:]).all() and np.isfinite(rows[:, 1:]).sum() >= 24
    if is_sorted and (mass < 1.01).all():
        return "a position's top log-probs, in falling order"
    return "the log-probs of a whole vocabulary" if (abs(mass - 1) < 0.01).all() else None
