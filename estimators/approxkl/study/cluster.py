"""Running parts on a Dask cluster. They merge here, in order, as they do in a local run.

Even one setting is split over the workers, but never one batch of a per-batch estimator. A lost
worker's parts are done again, and a user's file is sent along. Workers may join at any time. When
there is none, a run waits 10 s for a first one or 60 s for a new one, and then ends with an error.
"""

import logging
import math
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby, islice
from types import ModuleType
from typing import Any

import numpy as np

from approxkl._core import checks
from approxkl.simulation.jobs import Runner, State, Task
from approxkl.study.provenance import source_checksum

SECONDS_FOR_A_FIRST_WORKER = 10
SECONDS_FOR_A_NEW_WORKER = 60  # once all are lost, which a restart should mend within this time
_SECONDS_TO_CONNECT = 5
_SECONDS_BETWEEN_COUNTS = 0.5
_PARTS_A_TASK = 8  # a part takes milliseconds, and so does scheduling a task
_TASKS_A_THREAD = 4  # in flight: enough that no worker idles, and few enough for flat memory
_COMPARED = "Python", "NumPy", "the approxkl source with checksum"


@contextmanager
def on_cluster(
    address: str, modules: Iterable[ModuleType], say: Callable[[str], object]
) -> Iterator[Runner]:
    """Connect to a scheduler. The user's `modules` are sent along, so workers need no copy."""
    distributed = checks.require("distributed", extra="cluster", purpose="--scheduler")
    cloudpickle = checks.require("cloudpickle", extra="cluster", purpose="--scheduler")
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # we name the cause ourselves
    try:
        client = distributed.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError, RuntimeError, AssertionError) as error:
        raise ValueError(
            f"--scheduler: no Dask scheduler answers at {address} ({error}). Check the address, "
            "or start one with `dask scheduler`"
        ) from None

    def submissions(tasks: Iterable[Task]) -> Iterator[tuple[Any, list[int]]]:
        for job, of_one_job in groupby(tasks, lambda task: task[0]):
            remote = None
            while chunk := list(islice(of_one_job, _PARTS_A_TASK)):
                # Unlike scattered data, a task's result is made again if its worker dies.
                remote = remote or client.submit(
                    _Parcel, cloudpickle.dumps(job.run), identity(), pure=False
                )
                yield remote, [part for _, part in chunk]

    def threads(patience: float) -> int:
        """Count the workers' threads. If there are none, say so and wait; 0 means none came."""
        if count := sum(client.nthreads().values()):  # asked once, as the last may leave just now
            return int(count)
        say(f"{address} has no workers: waiting {patience:g} s for one")
        with suppress(TimeoutError):
            client.wait_for_workers(1, timeout=patience)
        return sum(client.nthreads().values())

    def runner(tasks: Iterable[Task]) -> Generator[State, None, None]:
        waiting, counted_at = submissions(tasks), -math.inf
        pending: deque[Any] = deque()
        try:
            while True:
                # Workers come and go, so the work in flight follows their number.
                if time.monotonic() - counted_at > _SECONDS_BETWEEN_COUNTS:
                    if not (ahead := _TASKS_A_THREAD * threads(SECONDS_FOR_A_NEW_WORKER)):
                        raise ConnectionError(f"no worker for {SECONDS_FOR_A_NEW_WORKER:g} s")
                    counted_at = time.monotonic()
                for one in islice(waiting, max(0, ahead - len(pending))):
                    pending.append(client.submit(_run, *one, pure=False))
                if not pending:
                    return
                with suppress(TimeoutError):
                    pending[0].exception(timeout=_SECONDS_BETWEEN_COUNTS)  # only waits
                if pending[0].done():
                    yield from pending.popleft().result()
        except (CancelledError, OSError, distributed.KilledWorker) as error:
            raise ConnectionError(
                f"the cluster at {address} failed ({error}): run again to resume"
            ) from None
        except ImportError as error:
            raise ValueError(
                f"--scheduler: a worker lacks a package ({error}): install it there"
            ) from None

    with client:
        if not threads(SECONDS_FOR_A_FIRST_WORKER):
            raise ValueError(
                f"--scheduler: {address} has no workers: start one with `dask worker {address}`"
            )
        yield runner


def identity() -> tuple[str, str, str]:
    """Return what must be equal on every worker, for a job to run and its draws to be the same."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return python, np.__version__, source_checksum()


class _Parcel:
    """A job that stays pickled until a worker runs it: another Python crashes on its bytecode."""

    def __init__(self, pickled: bytes, expected: tuple[str, str, str]) -> None:
        self.pickled, self.expected = pickled, expected

    def __reduce__(self) -> tuple[type["_Parcel"], tuple[bytes, tuple[str, str, str]]]:
        return _Parcel, (self.pickled, self.expected)  # so it passes between workers unopened

    @cached_property
    def run(self) -> Callable[[int], State]:
        for name, ours, theirs in zip(_COMPARED, self.expected, identity(), strict=True):
            if ours != theirs:
                raise ValueError(
                    f"--scheduler: a worker has {name} {theirs}, but this process has {ours}: "
                    "start every worker with the same Python, NumPy and approxkl as here"
                )
        run: Callable[[int], State] = pickle.loads(self.pickled)
        return run


def _run(parcel: _Parcel, parts: list[int]) -> list[State]:
    return [parcel.run(part) for part in parts]
