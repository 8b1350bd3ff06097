"""Reading rollouts from a file, whole, or from many files a training step at a time."""

import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from approxkl._core.text import writable
from approxkl.io.assembly import assemble, pooled
from approxkl.io.columns import Table, joined
from approxkl.io.fields import MASKS, Fields, NoRollouts
from approxkl.io.formats import read_tables
from approxkl.io.pairing import Side, with_reference
from approxkl.io.rollouts import FORMAT_VERSION, Origin, Rollouts
from approxkl.io.sequences import in_sequences

# Made in this folder by: approxkl record --policy HuggingFaceTB/SmolLM2-135M-Instruct
#   --reference HuggingFaceTB/SmolLM2-135M --prompts smollm2_prompts.txt --completions 8
#   --max-tokens 48 --distributions 4 --out smollm2.npz
EXAMPLE = Path(__file__).with_name("smollm2.npz")
_MOST_NOTES = 10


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

    def fields(self) -> Fields:
        wanted = {"policy": self.policy, "group": self.group}
        wanted |= {} if self.reference_file else {"reference": self.reference}
        wanted |= dict(zip(MASKS, (self.mask or "").split("*"), strict=False))
        only: Any = "policy" if self.reference_file else None
        return Fields({role: name for role, name in wanted.items() if name}, only)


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
        The file. Its format follows from its suffix, which .gz may follow.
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


def read_whole(path: Path, choices: Choices) -> Rollouts:
    tables, origin_now = _opened(path, choices)
    table, origin = joined(tables), origin_now()
    if "step" in table and (steps := np.unique(table["step"].values).size) > 1:
        origin = origin.noting(f"{steps} steps are pooled; `approxkl audit` keeps them apart")
    return _assembled([(table, origin)], choices)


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


def read_steps(
    named: Iterable[tuple[str, list[Path]]],
    choices: Choices,
    passed_over: Callable[[Path, NoRollouts], None],
) -> Iterator[tuple[str | float, Rollouts]]:
    """Pool the files under each name, and yield it; or, last, each step that they name inside."""
    # Those steps may come in any order, so they wait on disk, in a file that only we can write.
    with tempfile.TemporaryFile() as waiting:
        offsets: dict[tuple[float, str], dict[Path, list[int]]] = defaultdict(dict)
        origins = {}
        for name, paths in named:
            parts = []
            for path in paths:
                try:
                    tables, origin_now = _opened(path, choices)
                    first = next(tables)
                except NoRollouts as error:
                    passed_over(path, error)
                    continue
                if "step" in first:
                    for step, piece in _by_step(chain([first], tables), origin_now()):
                        offsets[step, name].setdefault(path, []).append(waiting.tell())
                        pickle.dump(piece, waiting)
                    origins[path], piece = origin_now(), {}
                else:
                    parts.append((joined(chain([first], tables)), origin_now()))
                del first
            if parts:
                yield name, _assembled(parts, choices)
        for (step, _), files in sorted(offsets.items()):
            parts = [(joined(_waiting(waiting, at)), origins[path]) for path, at in files.items()]
            yield step, _assembled(parts, choices, f", step {step}")


def _waiting(file: IO[bytes], offsets: list[int]) -> Iterator[Table]:
    for offset in offsets:
        file.seek(offset)
        yield pickle.load(file)


def _by_step(tables: Iterable[Table], origin: Origin) -> Iterator[tuple[float, Table]]:
    for table in tables:
        if "step" not in table or not np.isfinite(steps := table["step"].values).all():
            raise origin.error(f"{origin.used['step']} must be one number in every row")
        for step in np.unique(steps).tolist():
            is_kept = steps == step
            piece = {role: column.take(is_kept) for role, column in table.items()}
            yield int(step) if step == int(step) else step, piece


def _opened(path: Path, choices: Choices) -> tuple[Iterator[Table], Callable[[], Origin]]:
    """Return a file's tables, and a function that says what reading them has found so far."""
    if choices.reference_file is None:
        return _tables(path, choices.fields(), choices)
    second = Fields({"policy": choices.reference} if choices.reference else {}, "reference")
    sides = []
    for file, fields in ((path, choices.fields()), (choices.reference_file, second)):
        tables, origin_now = _tables(file, fields, choices)
        table = joined(tables)
        with _naming(origin_now):
            sides.append(Side.of(table, origin_now()))
    with _naming(lambda: sides[0].origin):
        table, origin = with_reference(*sides)
    return iter([table]), lambda: origin


def _tables(
    path: Path, fields: Fields, choices: Choices
) -> tuple[Iterator[Table], Callable[[], Origin]]:
    def origin_now() -> Origin:
        name, notes = path.name if path == EXAMPLE else str(path), fields.notes[:_MOST_NOTES]
        used = {role: writable(field) for role, field in fields.used.items()}
        found = tuple(map(writable, fields.found)), used, tuple(map(writable, notes))
        return Origin(writable(name), *found, has_reference=fields.has_reference)

    def tables() -> Iterator[Table]:
        with _naming(origin_now):
            for table in read_tables(path, fields, choices.advance):
                if "format" in table and (version := table["format"].values.max()) > FORMAT_VERSION:
                    raise ValueError(
                        f"it has format version {version:g}, from a later approxkl: upgrade"
                    )
                yield table

    return tables(), origin_now


def _assembled(parts: list[tuple[Table, Origin]], choices: Choices, suffix: str = "") -> Rollouts:
    """Empty `parts`, so that the rows are not held twice."""
    ready = []
    while parts:
        table, origin = parts.pop(0)
        with _naming(lambda origin=origin: origin):  # type: ignore[misc]
            ready.append(in_sequences({r: c for r, c in table.items() if r in origin.used}, origin))
            asked = choices.fields().wanted.keys() & {"group", *MASKS}  # which else are optional
            if asked - ready[-1][0].keys():
                raise ValueError(ready[-1][1].notes[-1])
        table.clear()
    table, origin = pooled(ready)
    origin = replace(origin, path=origin.path + suffix, notes=tuple(dict.fromkeys(origin.notes)))
    with _naming(lambda: origin):
        return assemble(table, origin, choices.group_size)


@contextmanager
def _naming(origin_now: Callable[[], Origin]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        kind = NoRollouts if isinstance(error, NoRollouts) else ValueError
        raise kind(*origin_now().error(error).args) from None
