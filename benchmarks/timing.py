"""Timing contenders side by side."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def race(
    contenders: Mapping[str, Callable[[], object]], on_gpu: bool, rounds: int = 7
) -> dict[str, float]:
    """Return each one's median seconds. They take turns, so that a busy spell slows them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + (25 if on_gpu else rounds)):
        for name, contender in contenders.items():
            if not on_gpu:  # a pause would let a GPU's clock drop
                time.sleep(0.05)  # for the last one's threads to stop spinning
            start = time.perf_counter()
            contender()
            if on_gpu:
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken[1:]) for name, taken in seconds.items()}  # after warm-up


def gpu_megabytes(contender: Callable[[], object]) -> float:
    """Return the most memory that a call adds on the GPU, with its result and any gradient."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    contender()
    return float(torch.cuda.max_memory_allocated() - before) / 1e6
