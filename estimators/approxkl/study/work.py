"""A study's jobs, each with the step that turns its result into rows of the table."""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from approxkl.simulation.jobs import Job, Row, State

# These calls spend their time in Python, where two threads only slow each other down.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Work:
    job: Job
    finish: Callable[[list[Row]], list[Row]]  # adds the study's own columns


@dataclass(frozen=True)
class Call:
    """A job of one part: a function that returns rows."""

    function: Callable[[], list[Row]]
    parts: int = 1

    def run(self, part: int) -> State:
        with _ONE_AT_A_TIME:
            return {"rows": pack(self.function())}

    def merge(self, done: State, following: State) -> State:
        raise NotImplementedError("one part has nothing to merge with")

    def rows(self, done: State) -> list[Row]:
        return unpack(done["rows"])


def pack(rows: list[Row]) -> Any:
    return np.frombuffer(json.dumps(rows, default=lambda value: value.item()).encode(), np.uint8)


def unpack(packed: Any) -> list[Row]:
    return list(json.loads(packed.tobytes()))


def call(function: Callable[[], list[Row]], labels: Row) -> Work:
    return Work(Call(function), lambda rows: [labels | row for row in rows])
