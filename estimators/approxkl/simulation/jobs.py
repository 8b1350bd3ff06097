"""Work that is cut into parts, and the threads that run them.

Parts are fixed by the work alone and merge in their own order, so a result never depends on
where they ran, on how many ran at once, or on whether the run was resumed.
"""

import json
import operator
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl._core.threads import usable_cpus

State: TypeAlias = dict[str, Floats]
Row: TypeAlias = dict[str, Any]

# A plain function spends its time in Python, where two threads only slow each other down.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True, eq=False)
class Job:
    """Some rows of a table, computed in parts that may run anywhere."""

    run: Callable[[int], State]  # computes one part, given its number
    rows: Callable[[State], list[Row]]  # of all parts, merged
    parts: int = 1
    merge: Callable[[State, State], State] = operator.or_

    @classmethod
    def of(cls, function: Callable[[], list[Row]], columns: Row | None = None) -> "Job":
        """Return a job of one part. `columns` are put in front of each of the function's rows."""
        job = cls(partial(_call, function), lambda state: unpack(state["rows"]))
        return job.then(lambda rows: [(columns or {}) | row for row in rows])

    def then(self, finish: Callable[[list[Row]], list[Row]]) -> "Job":
        """Return this job, with `finish` applied to its rows."""
        return replace(self, rows=lambda state: finish(self.rows(state)))


def _call(function: Callable[[], list[Row]], part: int) -> State:
    with _ONE_AT_A_TIME:
        rows = function()
    if not isinstance(rows, list):
        raise ValueError(f"a job's function must return a list of rows, not {type(rows).__name__}")
    return {"rows": pack(rows)}


def pack(rows: list[Row]) -> Any:
    """Return rows as an array of bytes, which a state or a checkpoint can hold."""
    return np.frombuffer(json.dumps(rows, default=lambda value: value.item()).encode(), np.uint8)


def unpack(packed: Any) -> list[Row]:
    return list(json.loads(packed.tobytes()))


Task: TypeAlias = tuple[Job, int]
Runner: TypeAlias = Callable[[Iterable[Task]], Generator[State, None, None]]


def stream(*key: int) -> np.random.Generator:
    """Return the random stream of one key, such as a seed, a pair's hash and a block's index."""
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(key[0], spawn_key=key[1:])))


def on_threads(workers: int | None) -> Runner:
    """Yield states in the tasks' order, with few in flight so that memory stays flat."""
    count = usable_cpus() if workers is None else checks.count("workers", workers, most=1024)

    def runner(tasks: Iterable[Task]) -> Generator[State, None, None]:
        # Freeing one large array makes glibc keep smaller ones, instead of faulting each in anew.
        np.empty(3 << 20)
        if count == 1:
            yield from (job.run(part) for job, part in tasks)
            return
        pool = ThreadPoolExecutor(count)
        pending: deque[tuple[Future[State], int]] = deque()  # each with the room that it takes
        try:
            for job, part in tasks:
                # A job's first part brings a pair into memory, which its other parts share.
                pending.append((pool.submit(job.run, part), 1 if part else 3))
                while sum(room for _, room in pending) > 4 * count:
                    yield pending.popleft()[0].result()
            while pending:
                yield pending.popleft()[0].result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C returns at once

    return runner


def complete(job: Job, runner: Runner) -> list[Row]:
    """Run all the parts, and return the rows. One part is not worth a thread."""
    if job.parts == 1:
        return job.rows(job.run(0))
    return job.rows(reduce(job.merge, runner((job, part) for part in range(job.parts))))
