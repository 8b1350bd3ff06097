"""From files to `Rollouts`.

`read_tables` reads one file, or two that hold a side each. `assemble` then takes one table, or one
for each shard of a training step, and pads its columns into arrays.
"""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from approxkl._arrays import Array, Floats, as_mask
from approxkl._core import checks
from approxkl._core.text import listed, plural, writable
from approxkl.distributions.condensed import Outcomes
from approxkl.inference.clusters import Labels, numbered
from approxkl.io.columns import Column, Table, check_bytes, check_size, joined
from approxkl.io.fields import HEADS, MASKS, STATES, TOKENS, Fields, drawn_from, is_named_as
from approxkl.io.formats import format_of, read_extras, read_file
from approxkl.io.matching import paired
from approxkl.io.replies import UNKNOWN
from approxkl.io.reply_files import Replies, as_replies
from approxkl.io.rollouts import (
    ARRAYS,
    HEAD_FIELDS,
    OUTCOME_FIELDS,
    Origin,
    Rollouts,
    leave_out_unscored,
)
from approxkl.io.sequences import arrange_in_sequences, misfit

# Made in this folder by: approxkl record --policy HuggingFaceTB/SmolLM2-135M-Instruct
#   --reference HuggingFaceTB/SmolLM2-135M --prompts smollm2_prompts.txt --completions 8
#   --max-tokens 48 --distributions 4 --out smollm2.npz
EXAMPLE = Path(__file__).with_name("smollm2.npz")

_SAME = "both files must score the same tokens"


@dataclass(frozen=True)
class Choices:
    """The arguments of `read_rollouts`, and a function to tell of each stretch of bytes read."""

    policy: str | None = None
    reference: str | None = None
    mask: str | None = None
    group: str | None = None
    group_size: int | None = None
    reference_file: Path | None = None
    advance: Callable[[int], object] = lambda _: None

    def __post_init__(self) -> None:
        if self.group is not None and self.group_size is not None:
            raise ValueError("give either a group field or a group size, not both")
        if (self.mask or "").count("*") >= len(MASKS):
            raise ValueError(f"at most {len(MASKS)} masks can be multiplied")


def read_rollouts(
    path: str | os.PathLike[str],
    *,
    policy: str | None = None,
    reference: str | None = None,
    mask: str | None = None,
    group: str | None = None,
    group_size: int | None = None,
    reference_file: str | os.PathLike[str] | None = None,
) -> Rollouts:
    """Read log-probs from .npz, .safetensors, .pt, Parquet, JSON, JSON Lines, CSV or TSV.

    Parameters
    ----------
    path
        The file. Its format follows from its suffix, which .gz may follow. JSON may also hold the
        replies of OpenAI's APIs, vLLM, SGLang or llama.cpp.
    policy, reference, mask, group
        The names of fields, where the usual ones in docs/audit.md are absent or not wanted.
        Masks are multiplied if joined by a star, as in "completion_mask*my_mask".
    group_size
        The number of consecutive sequences that share a prompt, in place of a `group` field.
    reference_file
        A second file that holds the reference's log-probs of the same tokens.

    Returns
    -------
    `Rollouts`, for `audit` or `estimate`.

    Examples
    --------
    >>> import approxkl as akl
    >>> import numpy as np
    >>> np.savez("batch.npz", logprob=[[-1.0, -2.0]], ref_logprob=[[-1.5, -1.0]])
    >>> akl.read_rollouts("batch.npz").logprob
    array([[-1., -2.]])
    """
    second = None if reference_file is None else Path(reference_file)
    return read_whole(Path(path), Choices(policy, reference, mask, group, group_size, second))


def example_rollouts() -> Rollouts:
    """Return completions of SmolLM2-135M-Instruct, scored against SmolLM2-135M.

    Returns
    -------
    `Rollouts` with a mask, groups, and the exact KL at each position.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.example_rollouts().mask.ndim
    2
    """
    return read_rollouts(EXAMPLE)


def read_whole(path: Path, choices: Choices) -> Rollouts:
    table = joined(read_tables(path, choices))
    steps = np.unique(table["step"].values).size if "step" in table else 1
    if steps > 1:
        table.note(f"{steps} steps are pooled; `approxkl audit` keeps them apart")
    rollouts = assemble([table], choices.group_size)
    found, used = set(rollouts.origin.found), rollouts.origin.used
    if format_of(path) != ".npz":
        return rollouts
    if (used["policy"], used["reference"]) == ("logprob", "ref_logprob") and {
        *OUTCOME_FIELDS
    } <= found:
        rollouts._set("outcomes", Outcomes(*read_extras(path, OUTCOME_FIELDS).values()))
    if (
        {"approxkl_format", "prompts"} <= found
        and used.get("group") == "group"
        and not choices.group_size
    ):
        rollouts._set("prompts", read_extras(path, ["prompts"])["prompts"])
    return rollouts


def read_tables(path: Path, choices: Choices) -> Iterator[Table]:
    """Yield a file's rows, a block at a time, with the reference's beside them."""
    asked = {"policy": choices.policy, "reference": choices.reference, "group": choices.group}
    asked |= zip(MASKS, (choices.mask or "").split("*"), strict=False)
    wanted = {role: name for role, name in asked.items() if name}
    name, other = path.name if path == EXAMPLE else str(path), choices.reference_file
    if other is None:
        yield from read_file(path, Fields(name, wanted), choices.advance)
        return
    its_wanted = {"policy": wanted.pop("reference")} if "reference" in wanted else {}
    first = read_file(path, Fields(name, wanted, only="policy"), choices.advance)
    second = read_file(other, Fields(str(other), its_wanted, only="reference"), choices.advance)
    sides = joined(first), joined(second)
    has_replies = any(isinstance(side, Replies) for side in sides)
    yield _with_replies(*sides) if has_replies else _with_reference(*sides)


def _with_replies(table: Table, other: Table) -> Table:
    fields, path = table.fields, other.fields.path
    for side in (table, other):
        if not isinstance(side, Replies):
            arrange_in_sequences(side)
    with fields.in_errors():
        sides = as_replies(table), as_replies(other)
        fields.used = {
            "policy": table.name("policy"),
            "reference": f"{other.name('policy')} in {path}",
        }
        fields.notes += [f"in {path}, {note}" for note in other.fields.notes]
        return paired(fields, *sides)


def _with_reference(table: Table, other: Table) -> Table:
    """Add the log-probs of a second file, which were read as its "policy"."""
    # Tokens that do not line up with the log-probs are about to be set aside.
    tokens = {r: (table.name(r), table[r], other[r]) for r in TOKENS if r in table and r in other}
    arrange_in_sequences(table)
    arrange_in_sequences(other)
    fields, path = table.fields, other.fields.path
    name = f"{other.name('policy')} in {path}"
    with fields.in_errors():
        if cause := misfit(other["policy"], name, table["policy"], table.name("policy")):
            raise ValueError(f"{cause}: {_SAME}")
        if "sequence" in table and "sequence" in other:
            mine, theirs = table["sequence"].labels().tolist(), other["sequence"].labels().tolist()
            if mine != theirs and set(mine) == set(theirs):
                raise ValueError(f"{path} has the sequences in another order: sort both alike")
        if not _compare_tokens(table, other, tokens):
            table.note(f"that {path} scores the same tokens is unchecked: save them")
    if "exact" in table and any(is_named_as("reference", field) for field in fields.found):
        table.set_aside("exact", "it is against the reference that was saved beside it")
    table["reference"] = other["policy"]
    fields.used = {"policy": table.name("policy"), "reference": name} | fields.used
    for role in (*MASKS, "group"):  # which belong to the tokens, whichever file holds them
        if role in other and role not in table:
            table[role], fields.used[role] = other[role], f"{other.name(role)} in {path}"
    fields.notes += [f"in {path}, {note}" for note in other.fields.notes]
    return table


def _compare_tokens(
    table: Table, other: Table, as_saved: dict[str, tuple[str, Column, Column]]
) -> bool:
    """Raise where the files' tokens or masks differ. Return whether tokens were compared."""

    def require_equal(name: str, mine: Column, theirs: Column, counted: Floats | bool) -> None:
        a, b = mine.values, theirs.values
        if a.dtype != b.dtype and not {a.dtype.kind, b.dtype.kind} <= set("biuf"):
            a, b = a.astype(str), b.astype(str)
        differs = (a != b) & counted
        if not differs.any():
            return
        index = int(differs.argmax())
        if mine.lengths is not None:
            row = mine.row_of(index)
            place = f"in row {row}, at position {index - mine.lengths[:row].sum()}"
        else:
            place = f"at position {index}" if table["policy"].lengths is None else f"in row {index}"
        raise ValueError(
            f"{name} differs from that of {other.fields.path} in "
            f"{plural(int(differs.sum()), 'place')}, the first {place}: {_SAME}"
        )

    counted = table["mask"].values != 0 if "mask" in table else True
    shared = [role for role in (*TOKENS, *MASKS) if role in table and role in other]
    for role in shared:
        require_equal(table.name(role), table[role], other[role], counted)
    if set(TOKENS) & set(shared):
        return True
    # Tokens may cover more than the log-probs do, or less, as when they include the prompt.
    for role, (name, mine, theirs) in as_saved.items():
        if role not in table and role not in other and not misfit(theirs, name, mine, name):
            require_equal(name, mine, theirs, True)
            return True
    return False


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
