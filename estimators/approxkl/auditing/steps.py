"""Finding a run's steps in several files, a folder, or a file with a step column.

A run may be far larger than memory, so it is read and audited a step at a time. Files are pooled
only if their names say that they are shards of one step: to pool two seeds or two settings would
give a confident number that is true of neither.

A file's step is the first of these that it has. Paths are read from the folder that holds them all.

- Its `step` field, row by row.
- The number after "step", "iter" or "checkpoint" in its path.
- The one number that differs between the paths, as in dump_9_v2 and dump_10_v2.
- The next number that is free, so that final.npz beside step_20.npz is step 21.

Files are shards if their paths differ only in numbers that follow rank, mb, microbatch, shard,
part, worker, gpu or dp, and those numbers start at 0 or have no gap. So lora_rank8 and lora_rank16
are not. A step in which no token counts, and a file that lacks log-probs, are passed over with a
note.
"""

import os
import pickle
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, pairwise
from pathlib import Path
from typing import IO

import numpy as np

from approxkl._core.text import listed, writable
from approxkl.auditing.result import Audit, Run
from approxkl.io.assembling import assemble
from approxkl.io.columns import Table, joined
from approxkl.io.fields import Fields, NoRollouts
from approxkl.io.formats import FORMATS, format_of
from approxkl.io.reading import Choices, read_tables
from approxkl.io.rollouts import Rollouts

_STEP = re.compile(r"(?:step|(?<![a-z])iter(?:ation)?|checkpoint)[-_= ]?(\d+)", re.IGNORECASE)
_SHARD = re.compile(
    r"(?<![a-z])((?:rank|mb|micro[-_]?batch|shard|part|worker|gpu|dp)[-_= ]?)(\d+)", re.IGNORECASE
)


def audit_run(paths: list[Path], choices: Choices, audit: Callable[[Rollouts], Audit]) -> Run:
    files, others = files_in(paths)
    passed = dict.fromkeys(map(str, others), "it is hidden, or in no format that is read")
    cause: object = f"the formats are {', '.join(FORMATS)}"

    def pass_over(file: Path, error: NoRollouts) -> None:
        nonlocal cause
        if file in paths:  # it was asked for by name
            raise error
        passed[str(file)], cause = "it does not hold both sides' log-probs", error

    audits: list[tuple[str | float, Audit]] = []
    pools, masked = [], None
    for name, step, shards in _read_steps(files, choices, pass_over):
        rollouts = assemble(shards, choices.group_size, step)
        if rollouts.mask.any():
            audits.append((name if step is None else step, audit(rollouts)))
            if len(shards) > 1:
                pools.append(f"the files of a step are pooled, such as {rollouts.origin.path}")
        else:
            passed[rollouts.origin.path], masked = "every token in it is masked", rollouts
        del rollouts  # before the next step is read
    if not audits:
        if masked is not None:
            audit(masked)  # which raises, and says why
        raise ValueError(f"{paths[0]}: the folder holds no rollout files ({cause})")
    steps, notes = _in_order(audits)
    read = sum(str(file) not in passed for file in files)
    reasons = {writable(path): reason for path, reason in passed.items()}
    return Run(tuple(steps), read, reasons, (*notes, *pools[:1]))


def files_in(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the files to read, and the others that the folders hold."""
    files, others = [], []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        for file in sorted(file for file in path.rglob("*") if not file.is_dir()):
            is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if format_of(file) in FORMATS.keys() - {".txt"} and not is_hidden:
                files.append(file)
            else:
                others.append(file)
    return list(dict.fromkeys(files)), others


def _read_steps(
    files: list[Path], choices: Choices, pass_over: Callable[[Path, NoRollouts], None]
) -> Iterator[tuple[str, float | None, list[Table]]]:
    """Yield the name that some shards share, the step that they name inside, and their tables."""
    # The rows of a step may be anywhere in a file and in its shards. So those of a file with a step
    # column wait on disk, in a file that has no name and that only this process writes.
    with tempfile.TemporaryFile() as spool:
        waiting: dict[tuple[float, str], list[tuple[Fields, list[int]]]] = defaultdict(list)
        for name, paths in _shards(files).items():
            shards = []
            for path in paths:
                try:
                    tables = read_tables(path, choices)
                    first = next(tables)
                    if "step" in first:
                        for step, offsets in _spool(spool, first, tables).items():
                            waiting[step, name].append((first.fields, offsets))
                    else:
                        shards.append(joined(chain([first], tables)))
                    del first
                except NoRollouts as error:
                    pass_over(path, error)
            if shards:
                yield name, None, shards
        for step, name in sorted(waiting):
            yield name, step, [joined(_unspool(spool, *one)) for one in waiting[step, name]]


def _spool(spool: IO[bytes], first: Table, rest: Iterable[Table]) -> dict[float, list[int]]:
    """Write a file's rows a step apart, and return where each step's pieces are."""
    offsets, name = defaultdict(list), first.name("step")
    for table in chain([first], rest):
        if "step" not in table or not np.isfinite(table["step"].values).all():
            with table.fields.in_errors():
                raise ValueError(f"{name} must be one number in every row")
        for step in np.unique(table["step"].values).tolist():
            offsets[int(step) if step == int(step) else step].append(spool.tell())
            pickle.dump(table.take(table["step"].values == step), spool)
    first.clear()
    return offsets


def _unspool(spool: IO[bytes], fields: Fields, offsets: list[int]) -> Iterator[Table]:
    fields = fields.copy()  # so that each step has notes of its own
    for offset in offsets:
        spool.seek(offset)
        columns = pickle.load(spool)
        yield Table(fields, {role: columns[role] for role in columns if role in fields.used})


def _shards(files: list[Path]) -> dict[str, list[Path]]:
    """Put the shards of one step under one name, and give every other file its own."""
    alike = defaultdict(list)
    for file in sorted(files, key=lambda file: (_numbers_in(str(file)), file)):
        alike[_SHARD.sub(r"\1*", str(file))].append(file)
    named = {}
    for name, some in alike.items():
        if len(some) > 1 and _count_up(some):
            named[name] = some
        else:
            named |= {str(file): [file] for file in some}
    return named


def _count_up(files: list[Path]) -> bool:
    """Shards count from 0 or without a gap, unlike the settings in lora_rank8 and lora_rank16."""
    numbers = ([int(number) for _, number in _SHARD.findall(str(file))] for file in files)
    distinct = map(set, zip(*numbers, strict=True))
    return all(0 in one or max(one) - min(one) < len(one) for one in distinct)


def _in_order(
    audits: list[tuple[str | float, Audit]],
) -> tuple[list[tuple[float, Audit]], list[str]]:
    """Turn each path into a step, and say what the rows of a table would not show."""
    sources, notes = {path: one.source for path, one in audits if isinstance(path, str)}, []
    numbers, guessed = _steps_of(list(sources)) if sources else ({}, [])
    if guessed and len(audits) > 1:
        shown = listed([f"{sources[path]} as step {numbers[path]}" for path in guessed], 4)
        notes.append(f"for want of a step in its path, the table shows {shown}")
    steps = [(numbers[step] if isinstance(step, str) else step, one) for step, one in audits]
    steps.sort(key=lambda one: one[0])
    for (step, one), (following, other) in pairwise(steps):
        if step == following:
            notes.append(
                f"step {step} has a row for {one.source} and another for {other.source}, since "
                "they are not named as shards, such as rank0 and rank1: audit them apart to see "
                "each as a run"
            )
            break
    return steps, notes


def _steps_of(names: list[str]) -> tuple[dict[str, int], list[str]]:
    """Return a step for each path, and the paths that do not name theirs."""
    paths = [Path(name).absolute() for name in names]
    # A folder above the one that holds them all says nothing of these files, as in step3_rlhf/.
    above = Path(os.path.commonpath([path.parent for path in paths])).parent
    own = {name: str(path.relative_to(above)) for name, path in zip(names, paths, strict=True)}
    said = {n: list(map(int, _STEP.findall(own[n]))) for n in names if _STEP.search(own[n])}
    if not said:
        varying = _varying([_numbers_in(_SHARD.sub("", own[name])) for name in names])
        if len(varying) == 1 and len(set(varying[0])) == len(names):
            return dict(zip(names, varying[0], strict=True)), names
    steps = {name: numbers[-1] for name, numbers in said.items()}
    if varying := _varying(list(said.values())):  # as in step_5_iter_0 and step_6_iter_0
        steps = dict(zip(said, varying[-1], strict=True))
    others = [name for name in names if name not in steps]
    return steps | dict(zip(others, count(max(steps.values(), default=-1) + 1))), others


def _numbers_in(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _varying(numbers: list[list[int]]) -> list[tuple[int, ...]]:
    """Return, of the numbers that stand at one place in every path, those that differ."""
    if len(set(map(len, numbers))) > 1:
        return []
    return [column for column in zip(*numbers, strict=True) if len(set(column)) > 1]
