"""Print each case's time beside its peers'. An argument keeps the cases whose names hold it.

The cases that name torch run on a GPU if there is one, and then show the memory that a call adds.
"""

import platform
import sys
from importlib import metadata

import torch
from cases import CASES, DEVICE, POSITIONS, Contenders
from timing import gpu_megabytes, race

from approxkl._core.threads import usable_cpus
from approxkl._kernels.for_numpy import HAS_FAST_EXPM1


def row(name: str, contenders: Contenders) -> str:
    on_gpu = DEVICE == "cuda" and "torch" in name
    seconds = race(contenders, on_gpu)
    costs = {
        who: f"{1e3 * taken:.2f} ms ({gpu_megabytes(contenders[who]):,.0f} MB)"
        if on_gpu
        else f"{1e3 * taken:.0f} ms"
        for who, taken in seconds.items()
    }
    ours, floor = costs.pop("approxkl"), costs.pop("floor", "")
    peers = "; ".join(
        f"{peer} {cost}, {seconds[peer] / seconds['approxkl']:.2f}×" for peer, cost in costs.items()
    )
    return f"| {name} | {ours} | {peers} | {floor} |"


libraries = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", "torch", "jax"))
machine = f"{usable_cpus()} {platform.machine()} CPUs, Python {platform.python_version()}"
print(f"\n{machine}, {libraries}, {'with' if HAS_FAST_EXPM1 else 'without'} AVX-512 in NumPy\n")
if DEVICE == "cuda":
    print(f"torch runs on {torch.cuda.get_device_name()}, with {POSITIONS:,} positions of logits\n")
print("| Work | approxkl | Peers: their time, and its ratio to ours | Floor |\n|:--|--:|:--|--:|")
for name, case in CASES.items():
    if all(word in name for word in sys.argv[1:]):
        print(row(name, case()), flush=True)
