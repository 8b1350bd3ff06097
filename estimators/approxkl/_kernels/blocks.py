"""Cut an array into blocks that fit a cache. Each is a view, however the array is strided."""

import math
from types import EllipsisType
from typing import TypeAlias

Block: TypeAlias = tuple[int | slice | EllipsisType, ...]


def blocks_of(shape: tuple[int, ...], most: int) -> list[Block]:
    """Return indices that cover `shape` in order, each with at most `most` items.

    No block is larger than the first.
    """
    if math.prod(shape) <= most:
        return [(...,)]
    length, inner = shape[0], math.prod(shape[1:])
    if inner > most:
        within = blocks_of(shape[1:], most)
        return [(index, *block) for index in range(length) for block in within]
    step = math.ceil(length / math.ceil(length / (most // inner)))  # even, with no short last one
    return [(slice(start, start + step), ...) for start in range(0, length, step)]
