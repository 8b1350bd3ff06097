"""Running a study's jobs, so that an interrupted run resumes from its finished parts."""

import io
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from approxkl._core.storage import replace_durably
from approxkl.simulation.jobs import Job, Row, Runner, State, Task, pack, unpack

SECONDS_BETWEEN_SAVES = 2.0


@dataclass(frozen=True)
class Progress:
    """Whole jobs as rows, and the merged first parts of the next job."""

    rows: list[Row] = field(default_factory=list)
    jobs: int = 0
    parts: int = 0
    state: State = field(default_factory=dict)
    all_parts: int = 0


def restore(path: Path | None) -> Progress:
    """Read a checkpoint. Its name is a hash of config and code, so it needs no other version."""
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        if path is not None:
            with np.load(path) as file:
                jobs, parts, all_parts = file["counts"].tolist()
                state = {k.removeprefix("state "): file[k] for k in file if k.startswith("state ")}
                return Progress(unpack(file["rows"]), jobs, parts, state, all_parts)
    return Progress()


def save(path: Path, done: Progress) -> None:
    buffer = io.BytesIO()
    state: dict[str, Any] = {f"state {name}": values for name, values in done.state.items()}
    counts = [done.jobs, done.parts, done.all_parts]
    np.savez(buffer, rows=pack(done.rows), counts=counts, **state)
    replace_durably(path, buffer.getvalue())


def run_all(
    jobs: Iterable[Job],
    runner: Runner,
    done: Progress,
    path: Path | None,
    advance: Callable[[], object],
) -> list[Row]:
    waiting: deque[Job] = deque()

    def tasks(first_job: int, first_part: int) -> Iterator[Task]:
        for one in islice(jobs, first_job, None):
            waiting.append(one)
            yield from ((one, part) for part in range(first_part, one.parts))
            first_part = 0

    saved_at = time.monotonic()
    try:
        with closing(runner(tasks(done.jobs, done.parts))) as results:
            for state in results:
                done = _advanced(done, waiting[0], state)  # in one step, as Ctrl-C may come
                if not done.parts:
                    waiting.popleft()
                advance()
                if path and time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                    save(path, done)
                    saved_at = time.monotonic()
    finally:
        if path and done.all_parts:
            with suppress(OSError):  # it must not hide why the run stopped
                save(path, done)
    return done.rows


def _advanced(done: Progress, job: Job, following: State) -> Progress:
    state = job.merge(done.state, following) if done.parts else following
    if done.parts + 1 < job.parts:
        return Progress(done.rows, done.jobs, done.parts + 1, state, done.all_parts + 1)
    # Packing gives fresh rows the very types of restored ones.
    rows = unpack(pack(job.rows(state)))
    return Progress(done.rows + rows, done.jobs + 1, all_parts=done.all_parts + 1)
