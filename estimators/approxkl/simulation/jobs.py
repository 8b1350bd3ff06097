"""Work that is cut into parts, and the threads that run them.

Parts are fixed by the work alone and merge in their own order, so a result never depends on
where they ran, on how many ran at once, or on whether the run was resumed.
"""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeAlias

import numpy as np

from approxkl._arrays import Floats
from approxkl._core import checks
from approxkl._core.threads import in_order, usable_cpus

State: TypeAlias = dict[str, Floats]
Row: TypeAlias = dict[str, Any]


class Job(Protocol):
    @property
    def parts(self) -> int: ...

    def run(self, part: int) -> State: ...

    def merge(self, done: State, following: State) -> State: ...

    def rows(self, done: State) -> list[Row]: ...


Task: TypeAlias = tuple[Job, int]
Runner: TypeAlias = Callable[[Iterable[Task]], Generator[State, None, None]]


def stream(*key: int) -> np.random.Generator:
    """Return the random stream of one key, such as a seed, a pair's hash and a block's index."""
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(key[0], spawn_key=key[1:])))


def on_threads(workers: int | None) -> Runner:
    count = usable_cpus() if workers is None else checks.count("workers", workers, most=1024)

    def runner(tasks: Iterable[Task]) -> Generator[State, None, None]:
        # Freeing one large array makes glibc keep smaller ones, instead of faulting each in anew.
        np.empty(3 << 20)
        if count == 1:
            yield from (job.run(part) for job, part in tasks)
            return
        pool = ThreadPoolExecutor(count)
        try:
            # A job's first part brings a pair into memory, which its other parts share.
            yield from in_order(
                lambda task: pool.submit(task[0].run, task[1]),
                tasks,
                4 * count,
                lambda task: 1 if task[1] else 3,
            )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C returns at once

    return runner


def complete(job: Job, runner: Runner) -> list[Row]:
    results = (
        runner((job, part) for part in range(job.parts)) if job.parts > 1 else iter([job.run(0)])
    )
    done = next(results)
    for following in results:
        done = job.merge(done, following)
    return job.rows(done)
