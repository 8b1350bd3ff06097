"""Print the operations that `kl_from_logits` would launch on a GPU, and its memory on a CPU.

Each figure of memory is taken in a process of its own, and only on Linux.
"""

import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peers import usual_in_torch
from torch.utils._python_dispatch import TorchDispatchMode

import approxkl as akl

VOCABULARY, WIDTH = 151_936, 896  # as in Qwen2.5-0.5B
PAGE = Path(__file__).parents[1] / "docs/penalty.md"


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def launches(dtype: torch.dtype) -> str:
    """Count on meta tensors, which take a GPU's path."""
    logits, ref = torch.empty(2, 8, 4096, VOCABULARY, dtype=dtype, device="meta")
    with Launches() as forward:
        kl = akl.kl_from_logits(logits.requires_grad_(), ref).sum()
    with Launches() as backward:
        kl.backward()
    return f"{forward.count:,} forward and {backward.count:,} backward"


def megabytes(name: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(name + r":\s*(\d+)", status)[0]) * 1.024e-3


def beside_logits(function: Any, library: str, dtype: torch.dtype, backward: bool) -> str:
    """Return what a call adds to a process that holds the logits, less their gradient."""
    logits, ref = (torch.empty(256, VOCABULARY, dtype=dtype).normal_() for _ in range(2))
    sides = [side.numpy() if library == "NumPy" else side for side in (logits, ref)]
    logits.requires_grad_(backward)
    function(*(side[:2, :9] for side in sides))  # so that imports are not counted
    before = megabytes("VmRSS")
    kl = function(*sides)
    if backward:
        kl.sum().backward()
    return f"{megabytes('VmHWM') - before - backward * logits.nbytes / 1e6:.0f} MB"


def beside_hidden_states(in_chunks: bool, is_trained: bool) -> str:
    """Return what the KL of 768 positions adds, with its logits and its backward pass."""
    blocks, names = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL), {}
    exec(next(block for block in blocks if "def kl_in_chunks" in block), names)
    hidden, ref_hidden = torch.randn(2, 768, WIDTH)
    layer, ref_layer = (torch.nn.Linear(WIDTH, VOCABULARY, bias=False) for _ in range(2))
    layer.requires_grad_(is_trained), ref_layer.requires_grad_(False), hidden.requires_grad_()
    names["kl_in_chunks"](hidden, ref_hidden, torch.sin, torch.cos)  # for its imports
    before, start = megabytes("VmRSS"), time.perf_counter()
    if in_chunks:
        kl = names["kl_in_chunks"](hidden, ref_hidden, layer, ref_layer)
    else:
        kl = akl.kl_from_logits(layer(hidden), ref_layer(ref_hidden))
    kl.sum().backward()
    return f"{megabytes('VmHWM') - before:,.0f} MB, {time.perf_counter() - start:.1f} s"


def alone(function: Callable[..., str], *arguments: Any) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def print_memory() -> None:
    print("\n| Logits | `kl_from_logits` | `log_softmax` and `kl_div` |\n|:--|--:|--:|")
    ours = akl.kl_from_logits
    print(f"| NumPy, float32 | {alone(beside_logits, ours, 'NumPy', torch.float32, False)} | |")
    for dtype in (torch.float32, torch.bfloat16):
        for name, backward in (("forward", False), ("with backward", True)):
            added = (
                alone(beside_logits, f, "torch", dtype, backward) for f in (ours, usual_in_torch)
            )
            print(f"| {dtype}, {name} | {' | '.join(added)} |")
    print("\n| Output layer | Whole logits | In chunks |\n|:--|--:|--:|")
    for name, is_trained in (("Frozen", False), ("Trained", True)):
        added = (alone(beside_hidden_states, in_chunks, is_trained) for in_chunks in (False, True))
        print(f"| {name} | {' | '.join(added)} |")


if __name__ == "__main__":
    for dtype in (torch.float32, torch.bfloat16):
        print(f"\nOperations for 8 × 4,096 positions in {dtype}: {launches(dtype)}")
    if sys.platform == "linux":
        print_memory()
