"""From files to `Rollouts`.

`read_tables` reads one file, or two that hold a side each. `assembling` makes arrays of its tables.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from approxkl._arrays import Floats
from approxkl._core.text import plural
from approxkl.distributions.condensed import Outcomes
from approxkl.io.assembling import assemble
from approxkl.io.columns import Column, Table, joined
from approxkl.io.fields import MASKS, TOKENS, Fields, is_named_as
from approxkl.io.formats import format_of, read_extras, read_file
from approxkl.io.matching import paired
from approxkl.io.reply_files import Replies, as_replies
from approxkl.io.rollouts import (
    OUTCOME_FIELDS,
    Rollouts,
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

    Notes
    -----
    A field's name is matched whatever its case and spacing. A nested one goes by its last part, as
    in `batch.logprob`, but under `ref`, `reference`, `teacher` or `base` it is never the policy. An
    optional field that cannot be read is set aside with a note. A saved `on_policy` is dropped if
    `policy` names another field than the one that drew the tokens. `group_size` overrides a field's
    groups, but never splits those of `prompt_ids`.

    Text may be UTF-8 or UTF-16. Cells may be parted by commas, semicolons, tabs, bars or spaces. A
    table may have decimal commas, an index column, title rows, empty rows, repeated headers and a
    last row of totals. Labels are text, so 1.1 and 1.10 differ, unless all are whole numbers. A
    text file that was cut at the end of a line, or inside its last number, is a valid shorter file.
    A .pt file may hold jagged tensors and NumPy's arrays, and a JSON line may hold a batch.

    These are refused: a NaN in a counted position; a short row; two fields that could fill one
    role; several values for each token; a quote mark that is not itself quoted; and pickle protocol
    4 or 5 in a .pt file, which torch cannot load safely.

    open-instruct's `response_masks` loses its first entry, which is one too many. Packed sequences
    are split if that mask numbers them, or `position_ids` is saved. slime's `samples` are read,
    with a teacher as the reference if there is no other.

    Tokens and masks that `reference_file` also holds must agree. An `exact_kl` that was saved
    beside another reference is set aside.

    Servers' replies are JSON Lines, or JSON with one reply or a list. A reply may be nested in a
    record, as in a batch's `response.body`, and a record may hold both a "policy" and a
    "reference". The tokens that the policy wrote count; or all but the first, if both sides only
    scored a text. Tokens are compared by id if both sides give ids, and else by text. A prompt is
    known from a field beside the reply, or from its tokens, or else the choices of one reply share
    one. A sentinel in a list of top log-probs is passed over. vLLM always lists the drawn token,
    which would bias a head, so its lists lose their last place. llama.cpp gives no log-prob for a
    token that ends within a character, and with `return_tokens` those are left out.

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

    Notes
    -----
    Both models are Hugging Face's, under the Apache-2.0 licence. `approxkl record` makes such a
    file from smollm2_prompts.txt, beside this module, with `--completions 8 --max-tokens 48
    --distributions 4`.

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
    if format_of(path) == ".npz":
        _add_recorded(rollouts, path, keeps_groups=not choices.group_size)
    return rollouts


def _add_recorded(rollouts: Rollouts, path: Path, keeps_groups: bool) -> None:
    """Add a recording's distributions and prompts, if its own sides and groups were read."""
    found, used = set(rollouts.origin.found), rollouts.origin.used
    keeps_sides = (used["policy"], used["reference"]) == ("logprob", "ref_logprob")
    if keeps_sides and found.issuperset(OUTCOME_FIELDS):
        rollouts._set("outcomes", Outcomes(*read_extras(path, OUTCOME_FIELDS).values()))
    if keeps_groups and used.get("group") == "group" and {"approxkl_format", "prompts"} <= found:
        rollouts._set("prompts", read_extras(path, ["prompts"])["prompts"])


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
