"""Finding a run's steps in several files, a folder, or a file with a step column."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import count, pairwise
from pathlib import Path

from approxkl._core.text import listed, writable
from approxkl.auditing.result import Audit
from approxkl.auditing.run import Run
from approxkl.io.fields import NoRollouts
from approxkl.io.formats import FORMATS, format_of
from approxkl.io.reading import Choices, read_steps
from approxkl.io.rollouts import Rollouts

_STEP = re.compile(r"(?:step|(?<![a-z])iter(?:ation)?|checkpoint)[-_= ]?(\d+)", re.IGNORECASE)
_SHARD = re.compile(
    r"(?<![a-z])((?:rank|mb|micro[-_]?batch|shard|part|worker|gpu|dp)[-_= ]?)(\d+)", re.IGNORECASE
)


def files_in(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the files to read, and the others that the folders hold."""
    files, others = list[Path](), list[Path]()
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        for file in sorted(file for file in path.rglob("*") if not file.is_dir()):
            is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            is_known = format_of(file) in FORMATS.keys() - {".txt"}
            (files if is_known and not is_hidden else others).append(file)
    return list(dict.fromkeys(files)), others


def by_step(files: list[Path]) -> dict[str, list[Path]]:
    """Put the shards of one step under one name, and give every other file its own."""
    alike = defaultdict(list)
    for file in sorted(files, key=lambda file: (_numbers_in(file), file)):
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


def _numbers_in(name: object) -> list[int]:
    return list(map(int, re.findall(r"\d+", str(name))))


def _steps_of(names: list[str]) -> tuple[dict[str, int], list[str]]:
    """Return a step for each path, and the paths that do not name theirs."""
    paths = [Path(name).absolute() for name in names]
    # A folder above the one that holds them all says nothing of these files, as in step3_rlhf/.
    above = Path(os.path.commonpath([path.parent for path in paths])).parent
    own = {name: str(path.relative_to(above)) for name, path in zip(names, paths, strict=True)}
    said = {name: list(map(int, found)) for name in names if (found := _STEP.findall(own[name]))}
    if not said:
        varying = _varying([_numbers_in(_SHARD.sub("", own[name])) for name in names])
        if len(varying) == 1 and len(set(varying[0])) == len(names):
            return dict(zip(names, varying[0], strict=True)), names
    lasts = tuple(numbers[-1] for numbers in said.values())
    steps = dict(zip(said, [lasts, *_varying(list(said.values()))][-1], strict=True))
    others = [name for name in names if name not in steps]
    return steps | dict(zip(others, count(max(steps.values(), default=-1) + 1))), others


def _varying(numbers: list[list[int]]) -> list[tuple[int, ...]]:
    """Return, of the numbers that stand at one place in every path, those that differ."""
    if len(set(map(len, numbers))) > 1:
        return []
    return [column for column in zip(*numbers, strict=True) if len(set(column)) > 1]


def audit_run(paths: list[Path], choices: Choices, check: Callable[[Rollouts], Audit]) -> Run:
    files, others = files_in(paths)
    passed = dict.fromkeys(map(str, others), "it is hidden, or in no format that is read")

    def pass_over(file: Path, error: NoRollouts) -> None:
        if file in paths:  # it was asked for by name
            raise error
        passed[str(file)], causes[:] = "it does not hold both sides' log-probs", [error]

    audits: list[tuple[str | float, Audit]] = []
    causes: list[NoRollouts] = []
    pools: list[str] = []
    masked: list[Rollouts] = []  # the last step in which no token counts
    for step, rollouts in read_steps(by_step(files).items(), choices, pass_over):
        if rollouts.mask.any():
            audits.append((step, check(rollouts)))
            if rollouts.origin.files > 1:
                pools.append(f"the files of a step are pooled, such as {rollouts.origin.path}")
        else:
            passed[rollouts.origin.path], masked = "every token in it is masked", [rollouts]
        del rollouts  # before the next step is read
    if masked and not audits:
        check(masked[0])  # which raises, and says why
    if not audits:
        cause = causes[0] if causes else f"the formats are {', '.join(FORMATS)}"
        raise ValueError(f"{paths[0]}: the folder holds no rollout files ({cause})")
    steps, notes = _in_order(audits)
    read = sum(str(file) not in passed for file in files)
    passed = {writable(path): cause for path, cause in passed.items()}
    return Run(tuple(steps), read, passed, (*notes, *pools[:1]))


def _in_order(
    audits: list[tuple[str | float, Audit]],
) -> tuple[list[tuple[float, Audit]], list[str]]:
    """Give each audit its step, and say what the rows of a table would not show."""
    sources, notes = {step: one.source for step, one in audits if isinstance(step, str)}, []
    numbers, unnamed = _steps_of(list(sources)) if sources else ({}, [])
    if unnamed and len(audits) > 1:
        shown = listed([f"{sources[name]} as step {numbers[name]}" for name in unnamed], 4)
        notes.append(f"for want of a step in its path, the table shows {shown}")
    steps = [(numbers[step] if isinstance(step, str) else step, one) for step, one in audits]
    steps.sort(key=lambda one: one[0])
    notes += [
        f"step {step} has a row for {one.source} and another for {other.source}, since they are "
        "not named as shards, such as rank0 and rank1: audit them apart to see each as a run"
        for (step, one), (following, other) in pairwise(steps)
        if step == following
    ][:1]
    return steps, notes
