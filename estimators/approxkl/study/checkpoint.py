"""Running a study's jobs, so that an interrupted run resumes from its finished parts.

Finished parts are saved in `.approxkl/` every two seconds. They are reused only if the config, its
data files, our source, the libraries' versions, a user's file and the local modules that it imports
are all unchanged. A user's estimator must also give the same values on some fixed draws, which
shows a change in any data that it reads.
"""

import io
import json
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from glob import escape
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from approxkl._core.storage import checksum, replace_durably
from approxkl.catalog.functions import WIDE
from approxkl.catalog.readers import sample_values
from approxkl.simulation.jobs import Job, Row, Runner, State, Task, pack, unpack
from approxkl.study import provenance
from approxkl.study.folder import workspace
from approxkl.study.kind import Study
from approxkl.study.lineup import Lineup

SECONDS_BETWEEN_SAVES = 2.0

# It is told of parts done, and whether they were resumed.
Advance: TypeAlias = Callable[[int, bool], object]


@dataclass(frozen=True)
class Progress:
    """Whole jobs as rows, and the merged first parts of the next job."""

    rows: list[Row] = field(default_factory=list)
    jobs: int = 0
    parts: int = 0
    state: State = field(default_factory=dict)
    all_parts: int = 0


def path_for(out: Path, study: Study, lineup: Lineup, about: Mapping[str, Any]) -> Path | None:
    """Name a checkpoint by all that its rows depend on; or return None if that cannot be known."""
    # The closure of a function that was passed from Python may hold anything.
    has_unknown_code = not lineup.modules and any(callable(one.source) for one in lineup.requests)
    if has_unknown_code or not study.can_resume:
        return None
    sources = [checksum(Path(module.__file__ or "").read_bytes()) for module in lineup.modules]
    # A function may also read data of its own, which shows in its values.
    sources += [
        checksum(one.values(WIDE if one.per_batch else WIDE.map(np.ravel)).tobytes())
        for one in lineup.estimators.values()
        if one.reads == "log-probs" and not one.is_random
    ]
    sources += [
        checksum(sample_values(one).tobytes())
        for one in lineup.estimators.values()
        if one.reader and not one.is_random
    ]
    # Mending the prose must not cost the draws.
    about = {**about, "config": about["config"] | {"report": None}}
    identity = json.dumps([about, provenance.source_checksum(), sources]).encode()
    return workspace(out) / f"{study.stem}.{checksum(identity)}.npz"


def forget(out: Path, stem: str) -> None:
    """Delete a study's checkpoints, once there is nothing left to resume."""
    for path in workspace(out).glob(f"{escape(stem)}.{'?' * 64}.npz"):
        path.unlink(missing_ok=True)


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


def run_all(jobs: Iterable[Job], runner: Runner, path: Path | None, advance: Advance) -> list[Row]:
    """Return every job's rows. With a path, start from that checkpoint and keep it up to date."""
    done = restore(path)
    advance(done.all_parts, True)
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
                advance(1, False)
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
