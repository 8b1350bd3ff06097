"""Work on several cores. Threads live for one call only, so a forked process inherits none."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# Starting a thread costs about as much as the arithmetic on this many numbers.
MIN_PER_THREAD = 1 << 17


def usable_cpus() -> int:
    """Count the CPUs that this process may use, by its affinity and its container's quota."""
    import joblib  # only work that is large enough for threads pays for this import

    return int(joblib.cpu_count())


def in_slices(work: Callable[[int, int], None], count: int, width: int = 1, most: int = 16) -> None:
    """Call `work(start, stop)` on slices that cover `count` items of `width` numbers each."""
    threads = min(count * width // MIN_PER_THREAD, count, most)
    if threads < 2 or (threads := min(threads, usable_cpus())) < 2:
        work(0, count)
        return
    edges = [count * index // threads for index in range(threads + 1)]
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(work, edges[1:-1], edges[2:])
        work(0, edges[1])
        list(others)
